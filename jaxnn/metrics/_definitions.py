"""Each metric as statistics that add up over rows, and a final step from their total."""

import functools

import jax.numpy as jnp

from jaxnn._backend import class_axis
from jaxnn._core import checks, input_specs, masked_rows, sums, value_checks
from jaxnn._core.arrays import (
    accumulation_dtype,
    append_axes,
    as_array,
    is_traced,
    nan_where,
    upcast,
)
from jaxnn._core.input_specs import InputSpec
from jaxnn._core.types import AnyArray, Array, Scalar
from jaxnn._core.value_checks import TARGET
from jaxnn.losses._functions import (
    absolute_error,
    categorical_cross_entropy,
    softmax_cross_entropy,
    squared_error,
)
from jaxnn.losses._means import loss_sums


def _row_weights(kind: InputSpec, outputs: Array, targets: Array, weights: Array | None) -> Array:
    rows = kind.rows(outputs.shape, targets.shape)
    if weights is not None:
        checks.leading_shape("weights", weights.shape, rows)
    return sums.row_weights(weights, rows)


def _read_classes(scores: Array, labels: Array, weights: Array | None) -> tuple[Array, ...]:
    """Each row's true class, whether the row is bad, and its weight."""
    weights = _row_weights(input_specs.CLASS_LOGITS, scores, labels, weights)
    if labels.ndim < scores.ndim:
        true, bad = value_checks.class_indices(labels, scores.shape[-1])
    else:
        true, bad = (
            class_axis.argmax(upcast(labels)),
            value_checks.bad_distributions(upcast(labels)),
        )
    return true, bad | class_axis.has_nan(scores), weights


def _mean_parts(terms: Array, bad: Array, weights: Array) -> Array:
    return sums.weighted_sum_and_weight(nan_where(upcast(terms), bad), weights)


def mean(total: Array) -> Array:
    return sums.fraction(total[0], total[1], empty=jnp.nan)


def hits(scores: Array, labels: Array, weights: Array | None) -> Array:
    true, bad, weights = _read_classes(scores, labels, weights)
    return _mean_parts(class_axis.argmax(scores) == true, bad, weights)


def top_k_hits(scores: Array, labels: Array, weights: Array | None, *, k: AnyArray) -> Array:
    true, bad, weights = _read_classes(scores, labels, weights)
    count = scores.shape[-1]
    if not is_traced(k) and k > count:
        raise ValueError(f"k is {k}, but the outputs have only {count} classes.")

    def ahead(score: Array, index: Array, true_score: Array, true: Array) -> Array:
        return ((score > true_score) | ((score == true_score) & (index < true))).astype(jnp.int32)

    rank = class_axis.sum_over_classes(ahead, scores, class_axis.score_at_label(scores, true), true)
    return _mean_parts(rank < k, bad | (k < 1) | (k > count) | (k % 1 != 0), weights)


def binary_hits(
    scores: Array, targets: Array, weights: Array | None, *, threshold: Scalar
) -> Array:
    weights = _row_weights(input_specs.BINARY_LOGITS, scores, targets, weights)
    scores, targets = upcast(scores), upcast(targets)
    right = (scores > jnp.asarray(threshold, scores.dtype)) == (targets > 0.5)
    bad = TARGET.is_bad(targets) | jnp.isnan(scores) | jnp.isnan(threshold)
    return _mean_parts(right, bad, jnp.broadcast_to(append_axes(weights, right.ndim), right.shape))


def _bad_rows(bad: Array, weights: Array) -> Array:
    return ((bad | jnp.isnan(weights)) & sums.nonzero_mask(weights)).any().astype(jnp.int32)


def confusion(scores: Array, labels: Array, weights: Array | None) -> tuple[Array, Array]:
    true, bad, weights = _read_classes(scores, labels, weights)
    count = scores.shape[-1]
    if count**2 >= 2**31:
        raise ValueError(f"a confusion matrix of {count} classes is too large. Use f1_score.")
    cells = jnp.where(bad, 0, true) * count + class_axis.argmax(scores)
    matrix = sums.bin_sums(cells, weights, count**2).reshape(count, count)
    return matrix, _bad_rows(bad, weights)


def matrix(total: tuple[Array, Array]) -> Array:
    cells, bad = total
    return jnp.where(bad > 0, -1 if cells.dtype.kind == "i" else jnp.nan, cells)


def class_counts(scores: Array, labels: Array, weights: Array | None) -> tuple[Array, ...]:
    """For each class, the weight of its hits, misses and false alarms. It needs no K x K table."""
    true, bad, weights = _read_classes(scores, labels, weights)
    count, predicted = scores.shape[-1], class_axis.argmax(scores)
    slots = 2 * jnp.where(bad, 0, true) + (predicted != true).astype(jnp.int32)
    outcomes = sums.bin_sums(slots, weights, 2 * count)
    alarms = sums.bin_sums(jnp.where(predicted == true, count, predicted), weights, count + 1)
    return outcomes[::2], outcomes[1::2], alarms[:count], _bad_rows(bad, weights)


def label_counts(
    scores: Array, targets: Array, weights: Array | None, *, threshold: float
) -> tuple[Array, ...]:
    """`class_counts` where each output is a label of its own, and a row may have several."""
    weights = _row_weights(input_specs.BINARY_LOGITS, scores, targets, weights)
    scores, targets = (upcast(array).reshape(weights.size, -1) for array in (scores, targets))
    found, true, weights = scores > threshold, targets > 0.5, weights.reshape(-1, 1)
    outcomes = found & true, ~found & true, found & ~true
    counts = (jnp.where(outcome, weights, jnp.zeros_like(weights)).sum(0) for outcome in outcomes)
    return *counts, _bad_rows(TARGET.is_bad(targets) | jnp.isnan(scores), weights)


def class_score(total: tuple[Array, ...], *, score: str, average: str | None) -> Array:
    right, missed, alarms = map(upcast, total[:3])
    actual, predicted = right + missed, right + alarms
    whole = {"precision": predicted, "recall": actual, "f1": (actual + predicted) / 2}[score]
    scores = sums.fraction(right, whole, empty=0.0)
    if average is not None:
        shares = {"macro": actual + predicted > 0, "balanced": actual > 0, "weighted": actual}
        shares["labels"] = jnp.ones_like(actual, bool)
        scores = mean(sums.weighted_sum_and_weight(scores, shares[average]))
    return nan_where(scores, (total[3] > 0) | (actual.sum() == 0))


def _probabilities(scores: Array, *, logits: bool) -> tuple[Array, Array]:
    """The probabilities that `scores` stand for, and which rows hold none."""
    scores = upcast(scores)
    if logits:
        top = class_axis.max_score(scores)
        total = class_axis.sum_over_classes(lambda z, _, top: jnp.exp(z - top), scores, top)
        return jnp.exp(scores - top[..., None]) / total[..., None], jnp.isnan(total)
    return scores, class_axis.sum_over_classes(
        lambda p, _: TARGET.is_bad(p).astype(jnp.int32), scores
    ) > 0


def brier(scores: Array, labels: Array, weights: Array | None, *, logits: bool) -> Array:
    true, bad, weights = _read_classes(scores, labels, weights)
    probs, invalid = _probabilities(scores, logits=logits)
    if labels.ndim < scores.ndim:
        labels = class_axis.one_hot(true, probs)
    dtype = accumulation_dtype(probs, labels)
    gaps = jnp.where(
        sums.nonzero_mask(weights)[..., None], probs.astype(dtype) - labels.astype(dtype), 0
    )
    squares = class_axis.sum_over_classes(lambda gap, _: jnp.square(gap), gaps)
    return _mean_parts(squares / 2 if scores.shape[-1] == 2 else squares, bad | invalid, weights)


def calibration(
    scores: Array, labels: Array, weights: Array | None, *, logits: bool, bins: int
) -> tuple[Array, Array]:
    true, bad, weights = _read_classes(scores, labels, weights)
    probs, invalid = _probabilities(scores, logits=logits)
    confidence = class_axis.max_score(probs)
    gaps = nan_where(
        (class_axis.argmax(scores) == true).astype(probs.dtype) - confidence, bad | invalid
    )
    # Rounding in the product can be one bin off, so the edges themselves settle it.
    edges = as_array("edges", [i / bins for i in range(bins)]).astype(probs.dtype)
    nearest = jnp.clip(jnp.nan_to_num(confidence * bins + 0.5).astype(jnp.int32), 0, bins - 1)
    index = jnp.maximum(nearest - (confidence <= edges[nearest]).astype(jnp.int32), 0)
    gaps = sums.apply_weights(gaps, weights)
    return sums.bin_sums(index, gaps, bins), weights.sum(dtype=gaps.dtype)


def calibration_gap(total: tuple[Array, Array]) -> Array:
    return sums.safe_divide(abs(total[0]).sum(), total[1], empty=jnp.nan)


def surprises(scores: Array, labels: Array, weights: Array | None, *, logits: bool) -> Array:
    unclipped = functools.partial(categorical_cross_entropy, clip=None)
    loss = softmax_cross_entropy if logits else unclipped
    return loss_sums(loss, scores, labels, weights)["loss"].stacked


def errors(outputs: Array, targets: Array, weights: Array | None, *, squared: bool) -> Array:
    loss = squared_error if squared else absolute_error
    return loss_sums(loss, outputs, targets, weights)["loss"].stacked


def explained(outputs: Array, targets: Array, weights: Array | None) -> tuple[Array, sums.Moments]:
    """For each column, the squared errors and the spread of the targets."""
    weights = _row_weights(input_specs.REGRESSION, outputs, targets, weights).ravel()
    dtype = accumulation_dtype(outputs, targets, weights)
    columns = targets.shape[-1] if targets.ndim > 1 else 1
    outputs, targets = (array.astype(dtype).reshape(-1, columns) for array in (outputs, targets))

    def total(terms: Array) -> Array:
        return sums.apply_weights(terms, weights[:, None]).sum(axis=0)

    weight = total(jnp.ones_like(targets))
    member = jnp.where(
        weight != 0, masked_rows.first_unmasked_row(targets, sums.nonzero_mask(weights))[0], 0
    )
    offset = sums.safe_divide(total(targets - member[None]), weight, empty=0.0)
    squares = total(jnp.square(targets - member[None] - offset[None]))
    return total(jnp.square(outputs - targets)), sums.Moments(weight, member, offset, squares)


def r2(total: tuple[Array, sums.Moments]) -> Array:
    """As in scikit-learn: the mean over columns, where a constant one scores 1 or 0."""
    missed, spread = total
    constant = nan_where((missed == 0).astype(missed.dtype), ~jnp.isfinite(missed))
    scores = jnp.where(
        spread.squares == 0, constant, 1 - sums.safe_divide(missed, spread.squares, empty=0)
    )
    return nan_where(scores.mean(), spread.weight[0] == 0)
