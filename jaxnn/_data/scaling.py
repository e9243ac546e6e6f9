"""Standardizes features to mean 0 and standard deviation 1.

Outside `jit`, the arithmetic is done by NumPy in float64. That preserves features such as
timestamps, whose variation is tiny compared with their mean.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias, overload

import jax.numpy as jnp
import numpy as np

from jaxnn._core import checks, sums
from jaxnn._core.arrays import append_axes, as_numpy_or_jax, is_float, is_traced, nan_where, upcast
from jaxnn._core.containers import reject_tree
from jaxnn._core.inputs import as_inputs
from jaxnn._core.padded import Padded
from jaxnn._core.types import AnyArray, Array, DataLike, NumpyOrJaxArray

# The arrays "mean" and "scale", each with one value per feature.
Scaler: TypeAlias = dict[str, np.ndarray]
# The largest rounding error that is accepted under `jit`, as a fraction of the feature's scale.
_MAX_ROUNDING_ERROR = 0.02


def fit_scaler(x: DataLike | Padded) -> Scaler:
    """Computes the mean and standard deviation of each feature, for use with `standardize`.

    NaN values and the padding of a `Padded` batch of sequences are ignored. A feature that is
    constant, up to rounding, gets scale 1. A feature that is always NaN gets mean 0 and scale 1.

    Args:
        x: The training inputs, of shape `(rows, ..., features)`.

    Returns:
        A dict with `"mean"` and `"scale"` (the standard deviation), which are float64 NumPy arrays
        of shape `(features,)`.

    Raises:
        TypeError: If it is called under `jit`.
        ValueError: If a value is infinite.

    >>> import jaxnn
    >>> jaxnn.fit_scaler(np.array([[1.0, 100.0], [5.0, 300.0]]))
    {'mean': array([  3., 200.]), 'scale': array([  2., 100.])}
    """
    if is_traced(x):
        raise TypeError(
            "fit_scaler runs in NumPy, so it cannot be traced. Call it outside jit, and call "
            "jaxnn.standardize inside."
        )
    reject_tree("x", x)
    data = _padding_to_nan(as_inputs("x", x)) if isinstance(x, Padded) else as_numpy_or_jax("x", x)
    values = np.asarray(data, np.float64)
    if values.ndim < 2 or not len(values):
        raise ValueError(f"x must have shape (rows, ..., features), but has shape {values.shape}.")
    if np.isinf(values).any():
        index = np.argwhere(np.isinf(values))[0].tolist()
        raise ValueError(f"x{index} is infinite. Fix the value, or set it to NaN if it is missing.")
    values = values.reshape(-1, values.shape[-1])
    present = ~np.isnan(values)
    count = np.maximum(present.sum(axis=0), 1)
    # Subtracting each column's first value gives a constant column a deviation of exactly 0.
    offset = np.nan_to_num(values[present.argmax(axis=0), np.arange(values.shape[1])])
    shifted = np.where(present, values - offset, 0)
    # Dividing by the largest magnitude keeps the squares from overflowing or underflowing.
    magnitude = abs(shifted).max(axis=0)
    magnitude[magnitude == 0] = 1
    shifted /= magnitude
    mean = shifted.sum(axis=0) / count
    std = np.sqrt(np.square(shifted - mean).sum(axis=0, where=present) / count)
    mean, std = offset + mean * magnitude, std * magnitude
    is_float32 = is_float(data) and data.dtype.itemsize == 4
    tolerance = np.finfo(np.float32).eps if is_float32 else 8 * np.finfo(np.float64).eps
    return {"mean": mean, "scale": np.where(std > tolerance * abs(mean), std, 1.0)}


def _padding_to_nan(x: Padded) -> np.ndarray:
    _check_has_feature_axis(x)
    values = np.asarray(x.values)
    return np.where(append_axes(np.asarray(x.real_steps), values.ndim), values, np.nan)


def _check_has_feature_axis(x: Padded) -> None:
    if x.values.ndim < 3:
        raise ValueError(
            f"a Padded needs a feature axis here, but its values have shape {x.values.shape}. "
            "Use values[..., None]."
        )


@overload
def standardize(scaler: Mapping[str, NumpyOrJaxArray], x: Array) -> Array: ...
@overload
def standardize(
    scaler: Mapping[str, NumpyOrJaxArray], x: np.ndarray | Sequence[Any]
) -> np.ndarray: ...
@overload
def standardize(scaler: Mapping[str, NumpyOrJaxArray], x: DataLike) -> AnyArray: ...
@overload
def standardize(scaler: Mapping[str, NumpyOrJaxArray], x: Padded) -> Padded: ...
def standardize(
    scaler: Mapping[str, NumpyOrJaxArray], x: DataLike | Padded
) -> NumpyOrJaxArray | Padded:
    """Computes `(x - mean) / scale` for each feature, and replaces NaN by 0.

    Fit the scaler on the training data alone, and use that same scaler for validation and test
    data. A NaN counts as a missing value, and 0 is the mean of a standardized feature.

    Args:
        scaler: The result of `fit_scaler`. A scaler from `tabular.train` has two more keys. Results
            are then clipped to `[-scaler["limit"], scaler["limit"]]`, and NaN is replaced by
            `scaler["missing"]` instead of 0.
        x: An array or a `Padded`, of shape `(..., features)`.

    Returns:
        The standardized features, with the shape of `x`. A JAX array gives a JAX array, a `Padded`
        gives a `Padded`, and other data gives a float64 NumPy array.

    Raises:
        ValueError: Under `jit`, if a feature's mean is so large that rounding would hide its
            variation. If the scaler is traced too, that feature becomes NaN instead.

    >>> import jaxnn
    >>> scaler = jaxnn.fit_scaler(np.array([[1.0, 100.0], [5.0, 300.0]]))
    >>> print(jaxnn.standardize(scaler, np.array([[7.0, 150.0], [np.nan, 300.0]])))
    [[ 2.  -0.5]
     [ 0.   1. ]]
    """
    if isinstance(x, Padded):
        sequences: Padded = as_inputs("x", x)
        _check_has_feature_axis(sequences)
        scaled = standardize(scaler, sequences.values)
        # Set the padding, where `real_steps` is false, back to 0.
        return Padded(sums.apply_mask(sequences.real_steps, scaled), sequences.lengths)
    checks.dict_keys("scaler", scaler, ["mean", "scale"], optional=["limit", "missing"])
    reject_tree("x", x)
    x = as_numpy_or_jax("x", x)
    checks.feature_count(x.shape, len(scaler["mean"]))
    if is_traced((x, scaler)):
        return _standardize_traced(scaler, x)
    limit, missing = scaler.get("limit", np.inf), scaler.get("missing", 0)
    values = np.asarray(x, np.float64)
    mean, scale = np.asarray(scaler["mean"]), np.asarray(scaler["scale"])
    result = np.clip((values - mean) / scale, -np.asarray(limit), np.asarray(limit))
    result = np.where(np.isnan(values), np.asarray(missing), result)
    # Upcasting an empty slice gives the dtype, float32 or wider, without converting `x`.
    return result if isinstance(x, np.ndarray) else jnp.asarray(result, upcast(x[:0]).dtype)


def _standardize_traced(scaler: Mapping[str, NumpyOrJaxArray], x: NumpyOrJaxArray) -> Array:
    """Standardizes with JAX operations, which usually have only float32 precision."""
    x = upcast(x)
    rounding_error = jnp.finfo(x.dtype).eps * abs(scaler["mean"])
    is_imprecise = rounding_error > _MAX_ROUNDING_ERROR * scaler["scale"]
    if not is_traced(is_imprecise) and is_imprecise.any():
        raise ValueError(
            f"under jit the features are {x.dtype}, and the mean of feature "
            f"{is_imprecise.argmax()} is so large that rounding hides its variation. Call "
            "jaxnn.standardize outside jit, on NumPy data."
        )

    def broadcast(value: NumpyOrJaxArray | float) -> Array:
        return jnp.broadcast_to(jnp.asarray(value, x.dtype), x.shape)

    mean, scale = broadcast(scaler["mean"]), broadcast(scaler["scale"])
    limit, missing = broadcast(scaler.get("limit", np.inf)), broadcast(scaler.get("missing", 0))
    # NaN is replaced before the arithmetic too, so that it cannot reach a gradient.
    result = ((jnp.where(jnp.isnan(x), mean, x) - mean) / scale).clip(-limit, limit)
    result = jnp.where(jnp.isnan(x), missing, result)
    return nan_where(result, jnp.broadcast_to(is_imprecise, x.shape))
