"""First weights with the bits of JAX's initializers, in a fraction of their compile time."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxnn._core.arrays import is_traced
from jaxnn._core.types import Array, Shape

_SIZES = 2**14, 2**18
_SPREAD = 0.87962566103423978  # Of a standard normal that is cut at -2 and 2.


def scaled_normal(key: Array, shape: Shape, dtype: DTypeLike, variance: float) -> Array | None:
    """A truncated normal. None: it is for JAX to draw.

    Outside `jit`, each new shape compiles for a third of a second. A threefry draw is the start of
    any longer one, so a single program serves all small shapes.
    """
    size = math.prod(shape)
    if (
        size > _SIZES[-1]
        or is_traced(key)
        or key.committed
        or "threefry2x32" not in str(jax.random.key_impl(key))
        or not jax.threefry_partitionable.value
        or jax.dtypes.canonicalize_dtype(dtype) != np.float32
    ):
        return None
    drawn = jax.random.truncated_normal(key, -2, 2, (_SIZES[size > _SIZES[0]],), np.float32)
    if is_traced(drawn):
        return None
    scale = np.sqrt(np.float32(variance)) / np.float32(_SPREAD)
    return jax.device_put(np.asarray(drawn)[:size].reshape(shape) * scale)


def zeros_on_same_device(array: Array, size: int) -> Array:
    if is_traced(array) or array.committed:
        return jnp.zeros(size, array.dtype)
    return jax.device_put(np.zeros(size, array.dtype))
