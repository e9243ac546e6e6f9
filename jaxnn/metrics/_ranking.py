"""ROC AUC, which sorts all the scores and so is no sum over rows."""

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
from jaxnn._core.types import AnyArray, Array, ArrayLike


def roc_auc(scores: ArrayLike, labels: ArrayLike, *, weights: ArrayLike | None = None) -> Array:
    """The exact chance that a positive row outscores a negative one. Ties count half.

    Args:
        scores: Shape `(rows,)`, on any scale.
        labels: 0 or 1, of the same shape. As in scikit-learn, one class alone gives NaN.
        weights: One for each row.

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
    checked = to_jax_dtype(check_and_rescale(weights)[0])
    if checked is not None:
        checks.leading_shape("weights", checked.shape, scores.shape)
    value_checks.check_values("labels", labels, value_checks.ZERO_OR_ONE, checked)
    if all(map(is_concrete, (scores, labels, checked))):
        _refuse_saturated(np.asarray(scores), np.asarray(labels), checked)
    missing = scores != scores
    if isinstance(scores, np.ndarray) and scores.dtype.itemsize > 4:
        # Rounding to 32 bits would make ties. Ranks keep the order.
        scores = np.unique(scores, return_inverse=True)[1]
    return _roc_auc(to_jax_dtype(scores), missing, to_jax_dtype(labels), checked)


def _refuse_saturated(scores: np.ndarray, labels: np.ndarray, weights: AnyArray) -> None:
    if weights is not None:
        scores, labels = (array[np.asarray(weights) != 0] for array in (scores, labels))
    if not is_float(scores) or ((scores < 0) | (scores > 1)).any():
        return
    pairs = (labels == 0).sum(dtype=float) * (labels == 1).sum(dtype=float)
    ends = (labels[scores == end] for end in (0, 1))
    tied = sum((at_end == 0).sum(dtype=float) * (at_end == 1).sum(dtype=float) for at_end in ends)
    if tied > 1e-3 * pairs:
        raise ValueError(
            f"{tied / pairs:.1%} of the pairs tie at a score of exactly 0 or 1. If these are "
            "probabilities, they have saturated and lost their order: rank predict(..., "
            "logits=True) instead. If the ties are meant, as for decisions or the leaves of a "
            "tree, pass integers or scores on another scale, such as scores + 1."
        )


@jax.jit
def _roc_auc(*arrays: Array | None) -> Array:
    return call_with_auto_axes(_area, *arrays)


def _area(scores: Array, missing: Array, labels: Array, weights: Array | None) -> Array:
    weights, labels = sums.row_weights(weights, scores.shape), upcast(labels)
    bad = ((missing | value_checks.ZERO_OR_ONE.is_bad(labels)) & sums.nonzero_mask(weights)).any()
    scores, labels, weights = jax.lax.sort((scores, labels, weights), num_keys=1)
    negative, positive = (sums.apply_weights(labels == value, weights) for value in (0, 1))
    below = jnp.cumulative_sum(negative, include_initial=True)
    strictly, or_tied = (
        below[jnp.searchsorted(scores, scores, side)] for side in ("left", "right")
    )
    beaten = sums.fraction(strictly + or_tied, 2 * below[-1], empty=jnp.nan)
    return nan_where(sums.fraction((positive * beaten).sum(), positive.sum(), empty=jnp.nan), bad)
