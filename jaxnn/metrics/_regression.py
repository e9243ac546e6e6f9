"""Regression metrics, computed from a model's predictions for an entire data set at once.

The result is NaN if an example with nonzero weight has a NaN, or if all weights are 0. The
predictions or the targets may be a `Padded` (sequences padded to one length, together with their
true lengths). Each time step then counts as one example. The formulas are in `_definitions.py`.
"""

from __future__ import annotations

import numpy as np

from jaxnn._core.arrays import append_axes, is_concrete, to_jax_dtype
from jaxnn._core.input_specs import REGRESSION
from jaxnn._core.types import AnyArray, Array
from jaxnn.losses._functions import ArrayOrPadded
from jaxnn.metrics._names import compute_metric, metric_by_name


def rmse(
    predictions: ArrayOrPadded, targets: ArrayOrPadded, *, weights: ArrayOrPadded | None = None
) -> Array:
    """Returns the root of the mean squared error.

    With several outputs, the mean covers all of them. This is the root of scikit-learn's
    `mean_squared_error`, whereas its `root_mean_squared_error` averages one root per output.

    Args:
        predictions: Shape `(..., outputs)` or `(batch,)`.
        targets: The true values, with the shape of `predictions`.
        weights: Sample weights of shape `(...)` or a prefix of it, such as `(batch,)`.

    Returns:
        A scalar, in the units of the targets.

    >>> float(rmse([1.0, 7.0], [0.0, 0.0]))
    5.0
    """
    return _compute("rmse", predictions, targets, weights)


def mae(
    predictions: ArrayOrPadded, targets: ArrayOrPadded, *, weights: ArrayOrPadded | None = None
) -> Array:
    """Returns the mean absolute error, over all examples and outputs.

    Args:
        predictions: Shape `(..., outputs)` or `(batch,)`.
        targets: The true values, with the shape of `predictions`.
        weights: Sample weights of shape `(...)` or a prefix of it, such as `(batch,)`.

    Returns:
        A scalar, in the units of the targets.

    >>> float(mae([1.0, 7.0], [0.0, 0.0]))
    4.0
    """
    return _compute("mae", predictions, targets, weights)


def r2(
    predictions: ArrayOrPadded, targets: ArrayOrPadded, *, weights: ArrayOrPadded | None = None
) -> Array:
    """Returns R², which is 1 minus the mean squared error divided by the targets' variance.

    As in scikit-learn, several outputs give the mean of their scores, and constant targets score 1
    if they are predicted exactly, and otherwise 0. Unlike there, the predictions come first.

    Args:
        predictions: Shape `(..., outputs)` or `(batch,)`.
        targets: The true values, with the shape of `predictions`.
        weights: Sample weights of shape `(...)` or a prefix of it, such as `(batch,)`.

    Returns:
        A scalar, which is 1 for exact predictions, 0 for predicting the targets' mean, and negative
        for anything worse.

    >>> float(r2([1.0, 2.0, 4.0], [1.0, 2.0, 3.0]))
    0.5
    """
    return _compute("r2", predictions, targets, weights)


def _compute(name: str, *arguments: ArrayOrPadded | None) -> Array:
    predictions, targets, weights = REGRESSION.check_and_unpad(*arguments)
    is_wide = isinstance(targets, np.ndarray) and targets.dtype.itemsize > 4 and targets.size
    if is_wide and is_concrete(predictions) and is_concrete(weights):
        # Rounding to float32 would lose the differences between large values, such as timestamps.
        # So first shift both arrays, in a way that does not change the metric.
        shift = _first_weighted_row(targets, weights) if name == "r2" else targets
        shift = np.nan_to_num(shift.astype(float), posinf=0, neginf=0)
        predictions, targets = np.asarray(predictions, float) - shift, targets - shift
    metric = metric_by_name(name, logits=False)
    return compute_metric(metric, *map(to_jax_dtype, (predictions, targets, weights)))


def _first_weighted_row(targets: np.ndarray, weights: AnyArray) -> np.ndarray:
    """Returns the targets of the first example with nonzero weight, of shape `(outputs,)`."""
    has_weight = append_axes(np.asarray(True if weights is None else weights) != 0, targets.ndim)
    outputs = targets.shape[-1] if targets.ndim > 1 else 1
    first = np.broadcast_to(has_weight, targets.shape).argmax() // outputs
    return np.asarray(targets.reshape(-1, outputs)[first])
