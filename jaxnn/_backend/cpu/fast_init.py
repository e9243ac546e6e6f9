"""Creates initial params that exactly equal those of JAX's initializers, with less compilation."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxnn._core.arrays import is_traced
from jaxnn._core.types import Array, Shape

# The only two sample sizes that `scaled_normal` compiles for.
_SMALL_SAMPLE_SIZE, _LARGE_SAMPLE_SIZE = 2**14, 2**18
# The standard deviation of a standard normal that is truncated to the range from -2 to 2.
_TRUNCATED_STD = 0.87962566103423978


def scaled_normal(key: Array, shape: Shape, dtype: DTypeLike, variance: float) -> Array | None:
    """Samples a truncated normal, or returns None if the caller must use JAX's initializer.

    Outside `jit`, JAX compiles for a third of a second for each new shape. But with the threefry
    generator, a sample is a prefix of any longer sample from the same key. So this generates a
    sample of a fixed size and slices it on the host.
    """
    size = math.prod(shape)
    if (
        size > _LARGE_SAMPLE_SIZE
        or is_traced(key)
        or key.committed  # The key is pinned to a device, where the result must be too.
        or "threefry2x32" not in str(jax.random.key_impl(key))
        or not jax.threefry_partitionable.value  # Otherwise a sample is not a prefix.
        or jax.dtypes.canonicalize_dtype(dtype) != np.float32
    ):
        return None
    sample_size = _SMALL_SAMPLE_SIZE if size <= _SMALL_SAMPLE_SIZE else _LARGE_SAMPLE_SIZE
    sample = jax.random.truncated_normal(key, -2, 2, (sample_size,), np.float32)
    if is_traced(sample):  # This is under `jit`, with a key that was closed over.
        return None
    scale = np.sqrt(np.float32(variance)) / np.float32(_TRUNCATED_STD)
    return jax.device_put(np.asarray(sample)[:size].reshape(shape) * scale)


def zeros_on_same_device(array: Array, size: int) -> Array:
    """Returns a vector of `size` zeros in the dtype of `array`, without compiling if possible."""
    if is_traced(array) or array.committed:
        return jnp.zeros(size, array.dtype)
    return jax.device_put(np.zeros(size, array.dtype))
