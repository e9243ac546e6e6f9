"""Checksums that detect damage in a `CheckpointFolder`, a checkpoint of sharded tensors.

No single process holds all of a sharded tensor, so a tensor cannot be hashed with `hashlib`. Its
checksum is instead a position-weighted sum, which the devices compute together.
"""

import hashlib
import json
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np

from jaxnn._backend import devices
from jaxnn._core.types import Array, Json, NumpyOrJaxArray


def record_checksum(record: Json) -> str:
    """Returns the SHA-256 of a checkpoint's JSON metadata, ignoring its own "checksum" field."""
    text = json.dumps(record | {"checksum": None}, sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()


def tensor_checksums(tensors: Mapping[str, NumpyOrJaxArray]) -> dict[str, int]:
    """Computes each tensor's checksum on its own devices. Sharding does not affect the result."""
    sums = {name: _weighted_sum(_split_64bit(tensor)) for name, tensor in tensors.items()}
    return {name: int(devices.to_host(total)) for name, total in sums.items()}


def _split_64bit(tensor: NumpyOrJaxArray) -> NumpyOrJaxArray:
    """Views a 64-bit NumPy array as 32-bit words, since JAX would round it to 32 bits."""
    if isinstance(tensor, jax.Array) or tensor.dtype.itemsize <= 4:
        return tensor
    if np.iscomplexobj(tensor):  # The same layout as in `_weighted_sum`.
        return _split_64bit(np.stack([tensor.real, tensor.imag], axis=-1))
    return np.ascontiguousarray(np.asarray(tensor)[..., None]).view(np.uint32)


@jax.jit
def _weighted_sum(tensor: Array) -> Array:
    """Scrambles each 32-bit word with its position, and sums the results modulo 2**32.

    Changing any single word changes the sum.
    """
    if jnp.iscomplexobj(tensor):
        tensor = jnp.stack([tensor.real, tensor.imag], axis=-1)
    if tensor.dtype != bool:
        bits = 8 * min(4, tensor.dtype.itemsize)
        tensor = jax.lax.bitcast_convert_type(tensor, jnp.dtype(f"uint{bits}"))
    flat_index = jnp.zeros(tensor.shape, jnp.uint32)
    for axis, size in enumerate(tensor.shape):
        flat_index = flat_index * size + jax.lax.broadcasted_iota(jnp.uint32, tensor.shape, axis)
    # Each operation is invertible, so different words stay different. The shifts keep two flipped
    # sign bits from cancelling in the sum.
    words = tensor.astype(jnp.uint32)
    words = (words ^ (words >> 16)) * (2 * flat_index + 1)
    words ^= words >> 15
    # Sum the two 16-bit halves in one reduction. For a plain `words.sum()`, XLA on CPU first writes
    # `words` to memory, which takes four times as long.
    halves, zeros, axes = (words & 0xFFFF, words >> 16), (np.uint32(0),) * 2, range(words.ndim)
    low, high = jax.lax.reduce(halves, zeros, lambda a, b: (a[0] + b[0], a[1] + b[1]), tuple(axes))
    return low + (high << 16)
