"""The `Metric` class, and the lookup of built-in metrics by the names that `metrics=` accepts."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Callable
from functools import cache, partial

import jax

from jaxnn._core import checks, input_specs
from jaxnn._core.arrays import call_with_auto_axes
from jaxnn._core.input_specs import InputSpec
from jaxnn._core.types import AnyArray, Array, Inputs, PyTree, Scalar
from jaxnn.metrics import _definitions as definitions
from jaxnn.metrics._definitions import finalize_mean
from jaxnn.metrics._ranking import area_under_roc, finalize_ranking, mean_precision

# The metrics that sort all scores at once, with their formulas.
RANKING_METRICS = {"roc_auc": area_under_roc, "average_precision": mean_precision}
# The functions that take `average=`, each with the word that follows the average in its names.
AVERAGED_METRICS = {"precision": "precision", "recall": "recall", "f1_score": "f1", "iou": "iou"}


@dataclasses.dataclass(frozen=True)
class Metric:
    """A custom metric for `evaluate`, `evaluate_batches`, `fit` and `sweep`.

    Those functions process the data a batch at a time, so a metric is defined in two steps.
    `statistics` reduces one batch to sums. jaxnn adds those sums over all batches and devices, and
    `finalize` turns the total into the metric's value.

    For padded sequences, `statistics` gets its outputs and targets as a `Padded`, with their
    lengths. If the function is a weighted sum over time steps, it gets plain arrays instead. jaxnn
    detects that by tracing the function, or you can declare it by giving the function the attribute
    `traits = Traits(stepwise=True)`.

    Args:
        name: The metric's key in the results.
        statistics: A function `(outputs, targets, weights) -> sums`, where `sums` is a pytree of
            arrays whose shapes do not depend on the number of examples. `outputs` is what the
            model's `apply` returns. `weights` holds the sample weights, as floats with the shape of
            the loss, such as `(batch,)`. Multiply every summand by its weight, because a batch may
            be padded with extra examples of weight 0.
        finalize: A function from the total of the sums to the metric's value.
        higher_is_better: Whether larger values are better. It must be set for the metric to be
            used as the `monitor` of training.

    >>> from jaxnn import Dense, evaluate, squared_error
    >>> def error_sums(outputs, targets, weights):
    ...     return (weights * (outputs - targets)[:, 0]).sum(), weights.sum()
    >>> mean_error = Metric("mean_error", error_sums, lambda total: total[0] / total[1])
    >>> model, params = Dense(1, 1, use_bias=False), {"weight": np.array([[2.0]])}
    >>> x = y = np.array([[1.0], [2.0]])  # The model predicts 2 and 4.
    >>> results = evaluate(model, params, x, y, loss=squared_error, metrics=[mean_error])
    >>> float(results["mean_error"])
    1.5
    """

    name: str
    statistics: Callable[[Inputs, Inputs, AnyArray], PyTree]
    finalize: Callable[[PyTree], Array]
    higher_is_better: bool | None = None

    def __post_init__(self) -> None:
        has_functions = callable(self.statistics) and callable(self.finalize)
        if not (isinstance(self.name, str) and has_functions):
            raise TypeError(f"a Metric takes a name and two functions, but got {self!r}.")
        if self.higher_is_better is not None:
            checks.flag("higher_is_better", self.higher_is_better)


@partial(jax.jit, static_argnums=0)
def compute_metric(
    metric: Metric, outputs: Array, targets: Array, weights: Array | None, **options: Scalar
) -> Array:
    """Computes a metric on the full data at once. `options` are passed to its `statistics`."""
    statistics = partial(metric.statistics, **options)
    # With explicit sharding, JAX would refuse to index or scatter along a sharded batch axis.
    return metric.finalize(call_with_auto_axes(statistics, outputs, targets, weights))


# The next three functions are cached so that equal arguments give the same `Metric` object, and
# so reuse its compiled code. `logits` is whether the outputs are logits rather than probabilities.


@cache
def metric_by_name(name: str, *, logits: bool) -> Metric:
    """Returns the built-in metric with this name. Raises if there is none."""
    if match := re.fullmatch(r"top_([1-9]\d*)_accuracy", name):
        statistics = partial(definitions.top_k_accuracy_sums, k=int(match[1]))
        return Metric(name, statistics, finalize_mean, higher_is_better=True)
    if name == "top_k_accuracy":
        raise ValueError('top_k_accuracy needs its k. Pass a name such as "top_5_accuracy".')
    if score := AVERAGED_METRICS.get("f1_score" if name == "f1" else name):
        raise ValueError(
            f'{name} needs an average. Pass "macro_{score}", "weighted_{score}", or '
            f'"class_{score}" for one value per class.'
        )
    if name.endswith("_f1_score"):  # The function's name in full.
        short = metric_by_name(name.removesuffix("_score"), logits=logits)
        return dataclasses.replace(short, name=name)
    metrics = _make_built_in_metrics(logits=logits)
    checks.choice("a metric's name", name, [*metrics, "top_5_accuracy"])  # Raises if unknown.
    return metrics[name]


@cache
def get_calibration_metric(bins: int, *, logits: bool) -> Metric:
    """Returns the expected calibration error with this number of confidence bins."""
    statistics = partial(definitions.calibration_error_sums, logits=logits, bins=bins)
    finalize = definitions.finalize_calibration_error
    return Metric("calibration_error", statistics, finalize, higher_is_better=False)


@cache
def multilabel_variant(name: str, *, logits: bool) -> Metric | None:
    """Returns the version of a metric such as `macro_f1` for binary or multi-label targets.

    Returns None for any metric that has no such version.
    """
    if name in RANKING_METRICS:
        metric = metric_by_name(name, logits=logits)
        return dataclasses.replace(metric, statistics=partial(definitions.binary_rows))
    match = re.fullmatch(
        r"(class|macro|weighted)_(precision|recall|f1|iou)(?:(?<=f1)_score)?", name
    )
    if match is None:
        return None
    prefix, score = match.groups()
    # As in scikit-learn, the macro average is over all labels, even those that never occur.
    average = {"class": None, "macro": "all", "weighted": "weighted"}[prefix]
    statistics = partial(definitions.multilabel_sums, threshold=0.0 if logits else 0.5)
    return dataclasses.replace(_make_class_metric(name, score, average), statistics=statistics)


def get_metric_input_spec(metric: Metric) -> InputSpec:
    """Returns the kinds of outputs and targets that a built-in metric expects."""
    function = getattr(metric.statistics, "func", None)  # The function inside a `partial`.
    binary = definitions.binary_accuracy_sums, definitions.multilabel_sums, definitions.binary_rows
    if function in binary:
        return input_specs.BINARY_LOGITS
    if metric.name in ("rmse", "mae", "r2"):
        return input_specs.REGRESSION
    return input_specs.CLASS_LOGITS


def _make_built_in_metrics(*, logits: bool) -> dict[str, Metric]:
    """Returns every built-in metric except `top_<k>_accuracy`, by name."""
    metrics = [
        Metric("accuracy", definitions.accuracy_sums, finalize_mean, higher_is_better=True),
        _make_class_metric("balanced_accuracy", "recall", average="balanced"),
        Metric(
            "binary_accuracy",
            partial(definitions.binary_accuracy_sums, threshold=0.0 if logits else 0.5),
            finalize_mean,
            higher_is_better=True,
        ),
        Metric(
            "confusion_matrix",
            definitions.confusion_matrix_sums,
            definitions.finalize_confusion_matrix,
        ),
        Metric(
            "brier_score",
            partial(definitions.brier_score_sums, logits=logits),
            finalize_mean,
            higher_is_better=False,
        ),
        get_calibration_metric(15, logits=logits),  # 15 bins.
        Metric(
            "perplexity",
            partial(definitions.perplexity_sums, logits=logits),
            definitions.finalize_perplexity,
            higher_is_better=False,
        ),
        Metric(
            "rmse",
            partial(definitions.error_sums, squared=True),
            definitions.finalize_rmse,
            higher_is_better=False,
        ),
        Metric(
            "mae",
            partial(definitions.error_sums, squared=False),
            finalize_mean,
            higher_is_better=False,
        ),
        Metric("r2", definitions.r2_sums, definitions.finalize_r2, higher_is_better=True),
    ]
    for name, formula in RANKING_METRICS.items():
        statistics = partial(definitions.two_class_rows, logits=logits)
        finalize = partial(finalize_ranking, formula=formula)
        metrics.append(Metric(name, statistics, finalize, higher_is_better=True))
    for score in AVERAGED_METRICS.values():
        metrics.append(_make_class_metric(f"class_{score}", score, average=None))
        for average in ("macro", "weighted"):
            metrics.append(_make_class_metric(f"{average}_{score}", score, average))
    return {metric.name: metric for metric in metrics}


def _make_class_metric(name: str, score: str, average: str | None) -> Metric:
    """Returns a metric such as recall or F1. `finalize_class_score` describes the options."""
    finalize = partial(definitions.finalize_class_score, score=score, average=average)
    return Metric(name, definitions.multiclass_sums, finalize, higher_is_better=True)
