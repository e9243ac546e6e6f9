"""ROC AUC, which sorts all the scores and so is no sum over rows."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxnn import _devices, _sums, _values
from jaxnn._arrays import as_data, narrow, poison, widen
from jaxnn._types import Array, ArrayLike


def roc_auc(scores: ArrayLike, labels: ArrayLike, *, weights: ArrayLike | None = None) -> Array:
    """The exact chance that a positive row outscores a negative one. Ties count half.

    Args:
        scores: Shape `(rows,)`, on any scale.
        labels: 0 or 1, of the same shape. As in scikit-learn, one class alone gives NaN.
        weights: One for each row.

    >>> float(roc_auc([6.0, 7.0, 8.0, 9.0], [0, 0, 1, 1]))
    1.0
    """
    scores, labels = as_data("scores", scores), as_data("labels", labels)
    if scores.ndim != 1 or labels.shape != scores.shape:
        raise ValueError(
            f"roc_auc takes scores and labels of shape (rows,), but got {scores.shape} and "
            f"{labels.shape}. Pass the positive class's column, such as probs[:, 1]."
        )
    checked = _values.accept_weights(weights, scores.shape)
    _values.refuse("labels", labels, _values.ZERO_OR_ONE, checked)
    missing = scores != scores
    if isinstance(scores, np.ndarray) and scores.dtype.itemsize > 4:
        # Rounding to 32 bits would make ties. Ranks keep the order.
        scores = np.unique(scores, return_inverse=True)[1]
    return _roc_auc(narrow(scores), missing, narrow(labels), checked)


@jax.jit
def _roc_auc(*arrays: Array | None) -> Array:
    return _devices.unpinned(_area, *arrays)


def _area(scores: Array, missing: Array, labels: Array, weights: Array | None) -> Array:
    weights, labels = _sums.row_weights(weights, scores.shape), widen(labels)
    bad = ((missing | _values.ZERO_OR_ONE.is_bad(labels)) & _sums.is_live(weights)).any()
    scores, labels, weights = jax.lax.sort((scores, labels, weights), num_keys=1)
    negative, positive = (_sums.weighted(labels == value, weights) for value in (0, 1))
    below = jnp.cumulative_sum(negative, include_initial=True)
    strictly, or_tied = (
        below[jnp.searchsorted(scores, scores, side)] for side in ("left", "right")
    )
    beaten = _sums.ratio(strictly + or_tied, 2 * below[-1], empty=jnp.nan)
    return poison(_sums.ratio((positive * beaten).sum(), positive.sum(), empty=jnp.nan), bad)
