"""The area under the ROC curve.

Unlike the other metrics, it sorts all scores at once, so it cannot be accumulated over batches.
"""

from __future__ import annotations

import jax
import jax.numpy as jnp
import numpy as np

from jaxnn._core import checks, sums, value_checks
from jaxnn._core.arrays import (
    as_numpy_or_jax,
    call_with_auto_axes,
    is_concrete,
    is_float,
    nan_where,
    to_jax_dtype,
    upcast,
)
from jaxnn._core.sample_weights import check_and_rescale
from jaxnn._core.types import Array, ArrayLike, NumpyOrJaxArray

# The largest fraction of (positive, negative) pairs that may tie at a score of exactly 0 or 1.
_MAX_SATURATED_FRACTION = 1e-3


def roc_auc(scores: ArrayLike, labels: ArrayLike, *, weights: ArrayLike | None = None) -> Array:
    """Returns the exact area under the ROC curve of a binary classifier.

    This is the probability that a random positive example scores higher than a random negative
    example, with ties counting as one half.

    Args:
        scores: Shape `(batch,)`, on any scale.
        labels: 0 or 1, with the shape of `scores`. As in scikit-learn, the result is NaN if only
            one class occurs.
        weights: Sample weights of shape `(batch,)`.

    Raises:
        ValueError: The scores look like probabilities that have saturated at 0 or 1.

    >>> float(roc_auc([6.0, 7.0, 8.0, 9.0], [0, 0, 1, 1]))
    1.0
    """
    scores, labels = as_numpy_or_jax("scores", scores), as_numpy_or_jax("labels", labels)
    if scores.ndim != 1 or labels.shape != scores.shape:
        raise ValueError(
            f"roc_auc takes scores and labels of shape (rows,), but got {scores.shape} and "
            f"{labels.shape}. Pass the positive class's column, such as probs[:, 1]."
        )
    # Extreme weights are scaled by a power of two, which does not change the area.
    weights = to_jax_dtype(check_and_rescale(weights)[0])
    if weights is not None:
        checks.leading_shape("weights", weights.shape, scores.shape)
    value_checks.check_values("labels", labels, value_checks.ZERO_OR_ONE_RULE, weights)
    if all(map(is_concrete, (scores, labels, weights))):
        _check_not_saturated(np.asarray(scores), np.asarray(labels), weights)

    is_nan = scores != scores  # Unlike `jnp.isnan`, this leaves a NumPy array on the host.
    if isinstance(scores, np.ndarray) and scores.dtype.itemsize > 4:
        # Rounding 64-bit scores to 32 bits would create ties. Their ranks keep the exact order.
        scores = np.unique(scores, return_inverse=True)[1]
    return _roc_auc(to_jax_dtype(scores), is_nan, to_jax_dtype(labels), weights)


@jax.jit
def _roc_auc(*arrays: Array | None) -> Array:
    # Auto axes let the sort work on arrays that are sharded over devices.
    return call_with_auto_axes(_compute_area, *arrays)


def _compute_area(scores: Array, is_nan: Array, labels: Array, weights: Array | None) -> Array:
    """Averages, over the positive examples, the fraction of negatives that score lower."""
    # Without weights, every example counts once. `upcast` gives at least float32.
    weights, labels = sums.row_weights(weights, scores.shape), upcast(labels)
    is_invalid = is_nan | value_checks.ZERO_OR_ONE_RULE.is_bad(labels)
    any_invalid = (is_invalid & sums.nonzero_mask(weights)).any()

    scores, labels, weights = jax.lax.sort((scores, labels, weights), num_keys=1)
    negative_weights = sums.apply_weights(labels == 0, weights)
    positive_weights = sums.apply_weights(labels == 1, weights)
    cumulative_negatives = jnp.cumulative_sum(negative_weights, include_initial=True)
    below = cumulative_negatives[jnp.searchsorted(scores, scores, "left")]
    below_or_tied = cumulative_negatives[jnp.searchsorted(scores, scores, "right")]
    # The mean of `below` and `below_or_tied` counts each tie as one half.
    fraction_below = sums.fraction(
        below + below_or_tied, 2 * cumulative_negatives[-1], empty=jnp.nan
    )
    area = sums.fraction(
        (positive_weights * fraction_below).sum(), positive_weights.sum(), empty=jnp.nan
    )
    return nan_where(area, any_invalid)


def _check_not_saturated(
    scores: np.ndarray, labels: np.ndarray, weights: NumpyOrJaxArray | None
) -> None:
    """Raises if the scores look like probabilities that lost their order by rounding to 0 or 1."""
    if weights is not None:
        has_weight = np.asarray(weights) != 0
        scores, labels = scores[has_weight], labels[has_weight]
    if not is_float(scores) or ((scores < 0) | (scores > 1)).any():
        return
    all_pairs = _count_pairs(labels)
    tied_pairs = _count_pairs(labels[scores == 0]) + _count_pairs(labels[scores == 1])
    if tied_pairs > _MAX_SATURATED_FRACTION * all_pairs:
        raise ValueError(
            f"{tied_pairs / all_pairs:.1%} of the pairs tie at a score of exactly 0 or 1. If the "
            "scores are probabilities, they have saturated and lost their order: pass the output "
            "of predict(..., logits=True) instead. If the ties are intended, as for hard decisions "
            "or a decision tree, pass integers or scores on another scale, such as scores + 1."
        )


def _count_pairs(labels: np.ndarray) -> float:
    """Returns the number of pairs of one negative and one positive label."""
    return (labels == 0).sum(dtype=float) * (labels == 1).sum(dtype=float)
