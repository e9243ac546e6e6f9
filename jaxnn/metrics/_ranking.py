"""The metrics that depend on the order of a binary classifier's scores.

Unlike the other metrics, they sort all scores at once, so they are not sums over batches.
"""

from __future__ import annotations

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from jaxnn._core import sums, value_checks
from jaxnn._core.arrays import (
    append_axes,
    call_with_auto_axes,
    is_concrete,
    is_float,
    nan_where,
    to_jax_dtype,
)
from jaxnn._core.containers import is_tree
from jaxnn._core.input_specs import REGRESSION
from jaxnn._core.inputs import as_inputs
from jaxnn._core.sums import ScoredRows
from jaxnn._core.types import AnyArray, Array, NumpyOrJaxArray
from jaxnn.losses._functions import ArrayOrPadded
from jaxnn.metrics._definitions import binary_rows

# Takes scores in ascending order, and each one's weight as a positive and as a negative example.
Formula = Callable[[Array, Array, Array], Array]

# The largest fraction of (positive, negative) pairs that may tie at a score of exactly 0 or 1.
_MAX_SATURATED_FRACTION = 1e-3


def roc_auc(
    scores: ArrayOrPadded, labels: ArrayOrPadded, *, weights: ArrayOrPadded | None = None
) -> Array:
    """Returns the exact area under the ROC curve of a binary classifier.

    This is the probability that a random positive example scores higher than a random negative
    example, with ties counting as one half.

    Args:
        scores: Shape `(batch,)`, on any scale. For shape `(..., outputs)`, the result is the mean
            of the outputs' areas.
        labels: 0 or 1, with the shape of `scores`. As in scikit-learn, the result is NaN if only
            one class occurs.
        weights: Sample weights of shape `(...)` or a prefix of it, such as `(batch,)`.

    Returns:
        A scalar from 0 to 1. Random scores give about 0.5.

    Raises:
        ValueError: The scores look like probabilities that have saturated at 0 or 1.

    >>> float(roc_auc([6.0, 7.0, 8.0, 9.0], [0, 1, 0, 1]))  # 3 of the 4 pairs are in order.
    0.75
    """
    arguments = _check_arguments(scores, "labels", labels, weights)
    if all(map(is_concrete, arguments)):
        _check_not_saturated(*arguments)
    return _compute(area_under_roc, *arguments)


def average_precision(
    scores: ArrayOrPadded, targets: ArrayOrPadded, *, weights: ArrayOrPadded | None = None
) -> Array:
    """Returns the area under the precision-recall curve, without interpolation.

    This is the mean, over the positive examples, of the precision among all examples that score at
    least as high. Prefer logits to probabilities, which tie once they round to 0 or 1.

    Args:
        scores: Shape `(batch,)`, on any scale. For shape `(..., outputs)`, the result is the mean
            of the outputs' average precisions.
        targets: 0 or 1, with the shape of `scores`. As in scikit-learn, an output with no positive
            example scores 0.
        weights: Sample weights of shape `(...)` or a prefix of it, such as `(batch,)`.

    Returns:
        A scalar from 0 to 1.

    >>> float(average_precision([3.0, 2.0, 1.0, 0.0], [1, 0, 0, 1]))  # The mean of 1/1 and 2/4.
    0.75
    """
    return _compute(mean_precision, *_check_arguments(scores, "targets", targets, weights))


def area_under_roc(scores: Array, positives: Array, negatives: Array) -> Array:
    """Averages, over the positive examples, the fraction of negatives that score lower."""
    cumulative = jnp.cumulative_sum(negatives, include_initial=True)
    below = cumulative[jnp.searchsorted(scores, scores, "left")]
    below_or_tied = cumulative[jnp.searchsorted(scores, scores, "right")]
    # The mean of `below` and `below_or_tied` counts each tie as one half.
    fraction_below = sums.fraction(below + below_or_tied, 2 * cumulative[-1], empty=jnp.nan)
    return sums.fraction((positives * fraction_below).sum(), positives.sum(), empty=jnp.nan)


def mean_precision(scores: Array, positives: Array, negatives: Array) -> Array:
    """Averages, over the positive examples, the precision with their score as the threshold."""
    first_tied = jnp.searchsorted(scores, scores, "left")
    true_positives, false_positives = (
        jax.lax.cumsum(weights, reverse=True)[first_tied] for weights in (positives, negatives)
    )
    precisions = sums.fraction(true_positives, true_positives + false_positives, empty=0.0)
    return sums.fraction((positives * precisions).sum(), positives.sum(), empty=0.0)


def finalize_ranking(rows: ScoredRows, *, formula: Formula) -> Array:
    """Sorts each output's scores, and returns the mean of `formula` over the outputs."""

    def for_output(scores: Array, targets: Array, weights: Array) -> Array:
        is_invalid = jnp.isnan(scores) | value_checks.ZERO_OR_ONE_RULE.is_bad(targets)
        is_undefined = (is_invalid & sums.nonzero_mask(weights)).any() | ~(weights.sum() > 0)
        scores, targets, weights = jax.lax.sort((scores, targets, weights), num_keys=1)
        positives, negatives = (sums.apply_weights(targets == k, weights) for k in (1, 0))
        return nan_where(formula(scores, positives, negatives), is_undefined)

    # Auto axes let the sort work on arrays that are sharded over devices.
    return call_with_auto_axes(jax.vmap(for_output), rows.scores, rows.targets, rows.weights).mean()


def _check_arguments(
    scores: ArrayOrPadded, name: str, targets: ArrayOrPadded, weights: ArrayOrPadded | None
) -> tuple[AnyArray, AnyArray, AnyArray]:
    """Returns the arguments as arrays, with weight 0 in any padding. `name` names the targets."""
    outputs, truth = as_inputs("scores", scores), as_inputs(name, targets)
    if not (is_tree(outputs) or is_tree(truth)) and outputs.shape != truth.shape:
        raise ValueError(
            f"the scores and the {name} must have the same shape, but have {outputs.shape} and "
            f"{truth.shape}. Pass the positive class's column, such as probs[:, 1]."
        )
    # `REGRESSION` checks only the shapes, which leaves the values to the stricter rule below.
    outputs, truth, row_weights = REGRESSION.check_and_unpad(outputs, truth, weights)
    value_checks.check_values(name, truth, value_checks.ZERO_OR_ONE_RULE, row_weights)
    return outputs, truth, row_weights


def _compute(formula: Formula, scores: AnyArray, targets: AnyArray, weights: AnyArray) -> Array:
    if isinstance(scores, np.ndarray) and scores.dtype.itemsize > 4:
        # Rounding 64-bit scores to 32 bits would create ties. Their ranks keep the exact order.
        # A rank cannot be NaN, so the row of a NaN score gets an invalid target instead.
        targets = (np if isinstance(targets, np.ndarray) else jnp).where(
            np.isnan(scores), np.nan, targets
        )
        scores = np.unique(scores, return_inverse=True)[1].reshape(scores.shape)
    return _compute_on_device(formula, *map(to_jax_dtype, (scores, targets, weights)))


@functools.partial(jax.jit, static_argnums=0)
def _compute_on_device(formula: Formula, *arrays: AnyArray) -> Array:
    rows = call_with_auto_axes(lambda *a: ScoredRows.from_batch(*binary_rows(*a)), *arrays)
    return finalize_ranking(rows, formula=formula) if rows.scores.size else jnp.array(jnp.nan)


def _check_not_saturated(
    scores: NumpyOrJaxArray, labels: NumpyOrJaxArray, weights: NumpyOrJaxArray | None
) -> None:
    """Raises if the scores look like probabilities that lost their order by rounding to 0 or 1."""
    scores, labels = np.asarray(scores), np.asarray(labels)
    has_weight = append_axes(np.asarray(True if weights is None else weights) != 0, scores.ndim)
    if not is_float(scores) or (has_weight & ((scores < 0) | (scores > 1))).any():
        return

    def count_pairs(is_counted: np.ndarray) -> float:
        """Returns the number of pairs of one negative and one positive label of the same output."""
        row_axes = tuple(range(scores.ndim - 1)) or None
        counts = (((labels == k) & is_counted).sum(row_axes, dtype=float) for k in (0, 1))
        return float(np.multiply(*counts).sum())

    all_pairs = count_pairs(has_weight)
    tied_pairs = count_pairs(has_weight & (scores == 0)) + count_pairs(has_weight & (scores == 1))
    if tied_pairs > _MAX_SATURATED_FRACTION * all_pairs:
        raise ValueError(
            f"{tied_pairs / all_pairs:.1%} of the pairs tie at a score of exactly 0 or 1. If the "
            "scores are probabilities, they have saturated and lost their order: pass the output "
            "of predict(..., logits=True) instead. If the ties are intended, as for hard decisions "
            "or a decision tree, pass integers or scores on another scale, such as scores + 1."
        )
