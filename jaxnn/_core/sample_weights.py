"""Validates sample weights, and rescales extreme weights so that float32 can sum them.

Weights such as 1e300 or 1e-300 overflow or underflow in float32. Dividing all weights by a power
of two fixes that without any rounding, and does not change a weighted mean.

Every public function passes its weights through `rescale`. So this is also where the derivative
with respect to a weight of 0, which later code cannot compute, is made NaN.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxnn._core import value_checks
from jaxnn._core.arrays import as_numpy_or_jax, is_float, nan_where, upcast
from jaxnn._core.inputs import as_inputs
from jaxnn._core.padded import is_padded
from jaxnn._core.types import AnyArray, Array, NumpyOrJaxArray

# If the largest weight is between 2**-50 and 2**50, sums are safe, and nothing is rescaled.
_MAX_SAFE_EXPONENT = 50
# Smaller positive weights are raised to this value. In float32 they could otherwise become 0,
# and a weight of 0 would exclude the example altogether.
_MIN_POSITIVE_WEIGHT = 2.0**-120


def as_weights(weights: Any) -> NumpyOrJaxArray | None:
    """Converts the user's weights to an array, and raises if any is negative or not finite.

    The weights may be a `Padded` batch of sequences, whose padding then gets weight 0.
    """
    if weights is None:
        return None
    if is_padded(weights):
        weights = as_inputs("weights", weights)
        weights = weights.filled(np.zeros((), weights.dtype))
    data = as_numpy_or_jax("weights", weights)
    if data.dtype != bool:
        value_checks.check_values("weights", data, value_checks.WEIGHT_RULE)
    return data


def check_and_rescale(weights: object) -> tuple[AnyArray, int | Array]:
    """Validates the user's weights, and returns `weights / 2**exponent` and `exponent`."""
    return rescale(as_weights(weights))


def rescale(weights: NumpyOrJaxArray | None) -> tuple[AnyArray, int | Array]:
    """Returns `weights / 2**exponent` and `exponent`, which is 0 unless the weights are extreme."""
    if weights is None or not is_float(weights) or not weights.size:
        return weights, 0
    if isinstance(weights, jax.Array):
        return _rescale_on_device(weights)
    exponent = int(np.frexp(np.float64(weights.max()))[1])
    if abs(exponent) <= _MAX_SAFE_EXPONENT:
        exponent = 0
    return divide_by_power_of_two(weights, exponent), exponent


def divide_by_power_of_two(weights: np.ndarray, exponent: int) -> np.ndarray:
    """Returns `weights / 2**exponent`, keeping positive weights large enough for float32."""
    is_positive = weights > 0
    if not exponent and float(weights.min(where=is_positive, initial=1)) >= _MIN_POSITIVE_WEIGHT:
        return weights
    scaled = np.ldexp(weights.astype(np.float64), -exponent)
    return np.maximum(scaled, np.where(is_positive, _MIN_POSITIVE_WEIGHT, 0.0))


@jax.jit
def _rescale_on_device(weights: Array) -> tuple[Array, Array]:
    weights = upcast(weights)
    exponent = jnp.frexp(jax.lax.stop_gradient(weights).max())[1]
    exponent = jnp.where(abs(exponent) > _MAX_SAFE_EXPONENT, exponent, 0)
    # `2**-exponent` may itself be out of range, so it is applied as two factors. The barrier keeps
    # XLA from multiplying the factors together.
    half = exponent // 2
    first, second = (jnp.ldexp(jnp.ones((), weights.dtype), -e) for e in (half, exponent - half))
    scaled = jax.lax.optimization_barrier(weights * first) * second
    is_too_small = (weights > 0) & (scaled < _MIN_POSITIVE_WEIGHT)
    scaled = jnp.where(is_too_small, _MIN_POSITIVE_WEIGHT, scaled)
    return _with_nan_derivative_at_zero(scaled), exponent


@jax.custom_jvp
def _with_nan_derivative_at_zero(weights: Array) -> Array:
    """Returns `weights`, with a derivative of NaN for each that is 0 or was raised to the minimum.

    The derivative with respect to a weight depends on its row's loss. A row of weight 0 is replaced
    or left out before its loss is computed, so autodiff would give a plausible wrong number.
    """
    return weights


@_with_nan_derivative_at_zero.defjvp
def _nan_at_zero_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    (weights,), (tangent,) = primals, tangents
    slope = jnp.where(weights > _MIN_POSITIVE_WEIGHT, 1, jnp.nan).astype(tangent.dtype)
    return _with_nan_derivative_at_zero(weights), tangent * slope


def undo_rescaling(sums: NumpyOrJaxArray, exponent: int | NumpyOrJaxArray) -> NumpyOrJaxArray:
    """Multiplies sums of rescaled weights by `2**exponent`. Overflow or underflow gives NaN."""
    if not is_float(sums) or (isinstance(exponent, int) and not exponent):
        return sums
    restored = jnp.ldexp(sums, jnp.broadcast_to(exponent, sums.shape))
    return nan_where(restored, jnp.isinf(restored) | ((restored == 0) & (sums != 0)))
