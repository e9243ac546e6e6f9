"""Each metric as statistics that add up over rows, and a final step from their total."""

import dataclasses
import functools
import re
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxnn import _checks, _classes, _devices, _sums, _values
from jaxnn._arrays import as_array, is_traced, pad_dims, poison, wide_float, widen
from jaxnn._types import Array, PyTree, Scalar
from jaxnn._values import TARGET, Kind


@dataclasses.dataclass(frozen=True)
class Metric:
    """A metric of your own, for `evaluate`, `evaluate_batches`, `fit` and `sweep`.

    Args:
        name: The figure's key in the results.
        statistics: `(outputs, targets, weights) -> pytree` of a fixed shape, which is summed over
            tiles, batches and devices. `outputs` are those of `apply`. `weights` are floats of
            the loss's shape. Weigh every term: tiles are filled up with rows of weight 0.
        finalize: `total -> figure`.

    >>> mean_error = Metric(
    ...     "mean_error",
    ...     lambda outputs, targets, w: ((w * (outputs - targets)[:, 0]).sum(), w.sum()),
    ...     lambda total: total[0] / total[1],
    ... )
    """

    name: str
    statistics: Callable[[Array, Array, Any], PyTree]
    finalize: Callable[[PyTree], Array]

    def __post_init__(self) -> None:
        if not (
            isinstance(self.name, str) and callable(self.statistics) and callable(self.finalize)
        ):
            raise TypeError(f"a Metric takes a name and two functions, but got {self!r}.")


def _row_weights(kind: Kind, outputs: Array, targets: Array, weights: Array | None) -> Array:
    rows = kind.rows(outputs.shape, targets.shape)
    if weights is not None:
        _checks.prefix("weights", weights.shape, rows)
    return _sums.row_weights(weights, rows)


def _read_classes(scores: Array, labels: Array, weights: Array | None) -> tuple[Array, ...]:
    """Each row's true class, whether the row is bad, and its weight."""
    weights = _row_weights(_values.CLASS_LOGITS, scores, labels, weights)
    if labels.ndim < scores.ndim:
        true, bad = _values.class_indices(labels, scores.shape[-1])
    else:
        true, bad = _classes.argmax(widen(labels)), _values.bad_distributions(widen(labels))
    return true, bad | _classes.has_nan(scores), weights


def _mean_parts(values: Array, bad: Array, weights: Array) -> Array:
    return _sums.mean_parts(poison(widen(values), bad), weights)


def mean(total: Array) -> Array:
    return _sums.ratio(total[0], total[1], empty=jnp.nan)


def hits(scores: Array, labels: Array, weights: Array | None) -> Array:
    true, bad, weights = _read_classes(scores, labels, weights)
    return _mean_parts(_classes.argmax(scores) == true, bad, weights)


def top_k_hits(scores: Array, labels: Array, weights: Array | None, *, k: Any) -> Array:
    true, bad, weights = _read_classes(scores, labels, weights)
    classes = scores.shape[-1]
    if not is_traced(k) and k > classes:
        raise ValueError(f"k is {k}, but the outputs have only {classes} classes.")

    def ahead(score: Array, index: Array, own: Array, true: Array) -> Array:
        return ((score > own) | ((score == own) & (index < true))).astype(jnp.int32)

    rank = _classes.total(ahead, scores, _classes.pick(scores, true), true)
    return _mean_parts(rank < k, bad | (k < 1) | (k > classes) | (k % 1 != 0), weights)


def binary_hits(
    scores: Array, targets: Array, weights: Array | None, *, threshold: Scalar
) -> Array:
    weights = _row_weights(_values.BINARY_LOGITS, scores, targets, weights)
    scores, targets = widen(scores), widen(targets)
    right = (scores > jnp.asarray(threshold, scores.dtype)) == (targets > 0.5)
    bad = TARGET.is_bad(targets) | jnp.isnan(scores) | jnp.isnan(threshold)
    return _mean_parts(right, bad, jnp.broadcast_to(pad_dims(weights, right.ndim), right.shape))


def _bad_rows(bad: Array, weights: Array) -> Array:
    return ((bad | jnp.isnan(weights)) & _sums.is_live(weights)).any().astype(jnp.int32)


def confusion(scores: Array, labels: Array, weights: Array | None) -> tuple[Array, Array]:
    true, bad, weights = _read_classes(scores, labels, weights)
    classes = scores.shape[-1]
    if classes**2 >= 2**31:
        raise ValueError(f"a confusion matrix of {classes} classes is too large. Use f1_score.")
    cells = jnp.where(bad, 0, true) * classes + _classes.argmax(scores)
    matrix = _sums.bin_sums(cells, weights, classes**2).reshape(classes, classes)
    return matrix, _bad_rows(bad, weights)


def matrix(total: tuple[Array, Array]) -> Array:
    cells, bad = total
    return jnp.where(bad > 0, -1 if cells.dtype.kind == "i" else jnp.nan, cells)


def class_counts(scores: Array, labels: Array, weights: Array | None) -> tuple[Array, ...]:
    """For each class, the weight of its hits, misses and false alarms. It needs no K x K table."""
    true, bad, weights = _read_classes(scores, labels, weights)
    classes, predicted = scores.shape[-1], _classes.argmax(scores)
    slots = 2 * jnp.where(bad, 0, true) + (predicted != true).astype(jnp.int32)
    outcomes = _sums.bin_sums(slots, weights, 2 * classes)
    alarms = _sums.bin_sums(jnp.where(predicted == true, classes, predicted), weights, classes + 1)
    return outcomes[::2], outcomes[1::2], alarms[:classes], _bad_rows(bad, weights)


def class_score(total: tuple[Array, ...], *, score: str, average: str | None) -> Array:
    right, missed, alarms = map(widen, total[:3])
    actual, predicted = right + missed, right + alarms
    whole = {"precision": predicted, "recall": actual, "f1": (actual + predicted) / 2}[score]
    scores = _sums.ratio(right, whole, empty=0.0)
    if average is not None:
        shares = {"macro": actual + predicted > 0, "balanced": actual > 0, "weighted": actual}
        scores = mean(_sums.mean_parts(scores, shares[average]))
    return poison(scores, (total[3] > 0) | (actual.sum() == 0))


def _probabilities(scores: Array, *, logits: bool) -> tuple[Array, Array]:
    """The probabilities that `scores` stand for, and which rows hold none."""
    scores = widen(scores)
    if logits:
        top = _classes.largest(scores)
        total = _classes.total(lambda z, _, top: jnp.exp(z - top), scores, top)
        return jnp.exp(scores - top[..., None]) / total[..., None], jnp.isnan(total)
    return scores, _classes.total(lambda p, _: TARGET.is_bad(p).astype(jnp.int32), scores) > 0


def brier(scores: Array, labels: Array, weights: Array | None, *, logits: bool) -> Array:
    true, bad, weights = _read_classes(scores, labels, weights)
    probs, invalid = _probabilities(scores, logits=logits)
    if labels.ndim < scores.ndim:
        labels = _classes.one_hot(true, probs)
    dtype = wide_float(probs, labels)
    errors = probs.astype(dtype) - labels.astype(dtype)
    errors = jnp.where(_sums.is_live(weights)[..., None], errors, 0)
    squares = _classes.total(lambda error, _: jnp.square(error), errors)
    return _mean_parts(squares / 2 if scores.shape[-1] == 2 else squares, bad | invalid, weights)


def calibration(
    scores: Array, labels: Array, weights: Array | None, *, logits: bool, bins: int
) -> tuple[Array, Array]:
    true, bad, weights = _read_classes(scores, labels, weights)
    probs, invalid = _probabilities(scores, logits=logits)
    confidence = _classes.largest(probs)
    gaps = poison((_classes.argmax(scores) == true).astype(probs.dtype) - confidence, bad | invalid)
    # Rounding in the product can be one bin off, so the edges themselves settle it.
    edges = as_array("edges", [i / bins for i in range(bins)]).astype(probs.dtype)
    nearest = jnp.clip(jnp.nan_to_num(confidence * bins + 0.5).astype(jnp.int32), 0, bins - 1)
    index = jnp.maximum(nearest - (confidence <= edges[nearest]).astype(jnp.int32), 0)
    gaps = _sums.weighted(gaps, weights)
    return _sums.bin_sums(index, gaps, bins), weights.sum(dtype=gaps.dtype)


def calibration_gap(total: tuple[Array, Array]) -> Array:
    return _sums.ratio(abs(total[0]).sum(), total[1], empty=jnp.nan)


def by_class(name: str, score: str, average: str | None) -> Metric:
    return Metric(name, class_counts, functools.partial(class_score, score=score, average=average))


def _catalogue(*, logits: bool) -> dict[str, Metric]:
    partial = functools.partial
    metrics = [
        Metric("accuracy", hits, mean),
        by_class("balanced_accuracy", "recall", "balanced"),
        Metric("binary_accuracy", partial(binary_hits, threshold=0.0 if logits else 0.5), mean),
        Metric("confusion_matrix", confusion, matrix),
        Metric("brier_score", partial(brier, logits=logits), mean),
        Metric("calibration_error", partial(calibration, logits=logits, bins=15), calibration_gap),
    ]
    for score in ("precision", "recall", "f1"):
        metrics.append(by_class(f"class_{score}", score, None))
        metrics += [by_class(f"{how}_{score}", score, how) for how in ("macro", "weighted")]
    return {metric.name: metric for metric in metrics}


@functools.cache
def named(name: str, *, logits: bool) -> Metric:
    """The built-in metric of that name, for outputs that are logits or else probabilities."""
    if top := re.fullmatch(r"top_([1-9]\d*)_accuracy", name):
        return Metric(name, functools.partial(top_k_hits, k=int(top[1])), mean)
    if name == "roc_auc":
        raise ValueError(
            "roc_auc needs every score at once. Call jaxnn.roc_auc on predict's output."
        )
    catalogue = _catalogue(logits=logits)
    _checks.choice("a metric's name", name, [*catalogue, "top_5_accuracy"])
    return catalogue[name]


def named_kind(name: str) -> Kind:
    return _values.BINARY_LOGITS if name == "binary_accuracy" else _values.CLASS_LOGITS


@functools.partial(jax.jit, static_argnums=0)
def compute(metric: Metric, outputs: Array, targets: Array, weights: Any, **options: Any) -> Array:
    statistics = functools.partial(metric.statistics, **options)
    return metric.finalize(_devices.unpinned(statistics, outputs, targets, weights))
