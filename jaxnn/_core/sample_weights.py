"""Brings weights of any finite scale into the range in which float32 can sum them."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxnn._core import value_checks
from jaxnn._core.arrays import as_numpy_or_jax, is_float, nan_where, upcast
from jaxnn._core.inputs import as_inputs
from jaxnn._core.padded import is_padded
from jaxnn._core.types import AnyArray, Array, NumpyOrJaxArray, Unchecked

# Within 2**50 of 1, sums neither overflow nor vanish. Such weights are left as they are.
_ORDINARY = 50
_SMALLEST = 2.0**-120


def checked_weights(weights: Unchecked) -> AnyArray:
    """The weights as an array. A negative or non-finite one raises."""
    if weights is None:
        return None
    if is_padded(weights):
        weights = as_inputs("weights", weights)
        weights = weights.filled(np.zeros((), weights.dtype))
    data = as_numpy_or_jax("weights", weights)
    if data.dtype != bool:
        value_checks.check_values("weights", data, value_checks.WEIGHT)
    return data


def check_and_rescale(weights: Unchecked) -> tuple[AnyArray, AnyArray]:
    return rescale(checked_weights(weights))


def rescale(data: AnyArray) -> tuple[AnyArray, AnyArray]:
    """The weights divided by `2**exponent`, and that exponent. Dividing so rounds nothing."""
    if data is None or not is_float(data) or not data.size:
        return data, 0
    if isinstance(data, jax.Array):
        return _rescaled(data)
    exponent = int(np.frexp(np.float64(data.max()))[1])
    exponent *= abs(exponent) > _ORDINARY
    return divide_by_power_of_two(data, exponent), exponent


def divide_by_power_of_two(weights: np.ndarray, exponent: int) -> np.ndarray:
    """`weights / 2**exponent`, in which a live weight stays live in float32."""
    live = weights > 0
    if not exponent and float(weights.min(where=live, initial=1)) >= _SMALLEST:
        return weights
    return np.maximum(np.ldexp(weights.astype(np.float64), -exponent), _SMALLEST * live)


@jax.jit
def _rescaled(weights: Array) -> tuple[Array, Array]:
    weights = upcast(weights)
    exponent = jnp.frexp(jax.lax.stop_gradient(weights).max())[1]
    exponent = jnp.where(abs(exponent) > _ORDINARY, exponent, 0)
    half = exponent // 2  # The whole power may be out of range itself.
    first, second = (jnp.ldexp(jnp.ones((), weights.dtype), -e) for e in (half, exponent - half))
    scaled = jax.lax.optimization_barrier(weights * first) * second
    return jnp.where((weights > 0) & (scaled < _SMALLEST), _SMALLEST, scaled), exponent


def undo_rescaling(sums: NumpyOrJaxArray, exponent: AnyArray) -> NumpyOrJaxArray:
    """Sums of rescaled weights at their own scale, or NaN where their type cannot hold that."""
    if not is_float(sums) or (isinstance(exponent, int) and not exponent):
        return sums
    restored = jnp.ldexp(sums, jnp.broadcast_to(exponent, sums.shape))
    return nan_where(restored, jnp.isinf(restored) | ((restored == 0) & (sums != 0)))
