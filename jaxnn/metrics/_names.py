"""`Metric`, and the built-in metrics by name."""

import dataclasses
import functools
import re
from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxnn._core import checks, input_specs
from jaxnn._core.arrays import call_with_auto_axes
from jaxnn._core.input_specs import InputSpec
from jaxnn._core.types import AnyArray, Array, Inputs, PyTree
from jaxnn.metrics import _definitions as definitions
from jaxnn.metrics._definitions import mean


@dataclasses.dataclass(frozen=True)
class Metric:
    """A metric of your own, for `evaluate`, `evaluate_batches`, `fit` and `sweep`.

    Args:
        name: The figure's key in the results.
        statistics: `(outputs, targets, weights) -> pytree` of a fixed shape, which is summed over
            tiles, batches and devices. `outputs` are those of `apply`. `weights` are floats of
            the loss's shape. Weigh every term: tiles are filled up with rows of weight 0. A
            `Padded` stays one, unless this is proven to be a weighted sum over the steps, or has
            the attribute `traits = Traits(stepwise=True)`.
        finalize: `total -> figure`.
        higher_is_better: Which way the figure improves. `monitor` needs it to be set.

    >>> mean_error = Metric(
    ...     "mean_error",
    ...     lambda outputs, targets, w: ((w * (outputs - targets)[:, 0]).sum(), w.sum()),
    ...     lambda total: total[0] / total[1],
    ... )
    """

    name: str
    statistics: Callable[[Inputs, Inputs, AnyArray], PyTree]
    finalize: Callable[[PyTree], Array]
    higher_is_better: bool | None = None

    def __post_init__(self) -> None:
        if not (
            isinstance(self.name, str) and callable(self.statistics) and callable(self.finalize)
        ):
            raise TypeError(f"a Metric takes a name and two functions, but got {self!r}.")
        if self.higher_is_better is not None:
            checks.flag("higher_is_better", self.higher_is_better)


def _by_class(name: str, score: str, average: str | None) -> Metric:
    finalize = functools.partial(definitions.class_score, score=score, average=average)
    return Metric(name, definitions.class_counts, finalize, True)


def _catalogue(*, logits: bool) -> dict[str, Metric]:
    partial = functools.partial
    metrics = [
        Metric("accuracy", definitions.hits, mean, True),
        _by_class("balanced_accuracy", "recall", "balanced"),
        Metric(
            "binary_accuracy",
            partial(definitions.binary_hits, threshold=0.0 if logits else 0.5),
            mean,
            True,
        ),
        Metric("confusion_matrix", definitions.confusion, definitions.matrix),
        Metric("brier_score", partial(definitions.brier, logits=logits), mean, False),
        calibration(15, logits=logits),
        Metric(
            "perplexity",
            partial(definitions.surprises, logits=logits),
            lambda t: jnp.exp(mean(t)),
            False,
        ),
        Metric(
            "rmse", partial(definitions.errors, squared=True), lambda t: jnp.sqrt(mean(t)), False
        ),
        Metric("mae", partial(definitions.errors, squared=False), mean, False),
        Metric("r2", definitions.explained, definitions.r2, True),
    ]
    for score in ("precision", "recall", "f1"):
        metrics.append(_by_class(f"class_{score}", score, None))
        metrics += [_by_class(f"{how}_{score}", score, how) for how in ("macro", "weighted")]
    return {metric.name: metric for metric in metrics}


@functools.cache
def calibration(bins: int, *, logits: bool) -> Metric:
    statistics = functools.partial(definitions.calibration, logits=logits, bins=bins)
    return Metric("calibration_error", statistics, definitions.calibration_gap, False)


@functools.cache
def metric_by_name(name: str, *, logits: bool) -> Metric:
    """The built-in metric of that name, for outputs that are logits or else probabilities."""
    if top := re.fullmatch(r"top_([1-9]\d*)_accuracy", name):
        return Metric(name, functools.partial(definitions.top_k_hits, k=int(top[1])), mean, True)
    if name == "roc_auc":
        raise ValueError(
            "roc_auc needs every score at once. Call jaxnn.roc_auc on predict's output."
        )
    catalogue = _catalogue(logits=logits)
    checks.choice("a metric's name", name, [*catalogue, "top_5_accuracy"])
    return catalogue[name]


@functools.cache
def multilabel_variant(name: str, *, logits: bool) -> Metric | None:
    """The form of a metric such as `macro_f1` for binary targets. None: it has none."""
    if not (parts := re.fullmatch(r"(class|macro|weighted)_(precision|recall|f1)", name)):
        return None
    # As in scikit-learn, the macro average is over all labels, even those that never occur.
    average = {"class": None, "macro": "labels"}.get(parts[1], parts[1])
    statistics = functools.partial(definitions.label_counts, threshold=0.0 if logits else 0.5)
    return dataclasses.replace(_by_class(name, parts[2], average), statistics=statistics)


def input_spec_of(metric: Metric) -> InputSpec:
    """For a built-in metric."""
    if getattr(metric.statistics, "func", None) in (
        definitions.binary_hits,
        definitions.label_counts,
    ):
        return input_specs.BINARY_LOGITS
    if metric.name in ("rmse", "mae", "r2"):
        return input_specs.REGRESSION
    return input_specs.CLASS_LOGITS


@functools.partial(jax.jit, static_argnums=0)
def compute(
    metric: Metric, outputs: Array, targets: Array, weights: AnyArray, **options: AnyArray
) -> Array:
    statistics = functools.partial(metric.statistics, **options)
    return metric.finalize(call_with_auto_axes(statistics, outputs, targets, weights))
