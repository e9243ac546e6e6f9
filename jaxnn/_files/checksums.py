"""The checksums of a `CheckpointFolder`. No process has all of a sharded tensor, to hash it."""

import hashlib
import json
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np

from jaxnn._backend import devices
from jaxnn._core.types import AnyArray, Array, Json


def of_record(record: Json) -> str:
    text = json.dumps(record | {"checksum": None}, sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()


def of_tensors(tensors: Mapping[str, AnyArray]) -> dict[str, int]:
    """Each is computed where the tensor lies, and does not depend on how that is sharded."""
    sums = {name: _weighted_sum(_sendable(tensor)) for name, tensor in tensors.items()}
    return {name: int(devices.to_host(total)) for name, total in sums.items()}


def _sendable(tensor: AnyArray) -> AnyArray:
    """JAX would round a host array of 64 bits, so such an array goes as its 32-bit words."""
    if isinstance(tensor, jax.Array) or tensor.dtype.itemsize <= 4:
        return tensor
    return np.ascontiguousarray(np.asarray(tensor)[..., None]).view(np.uint32)


@jax.jit
def _weighted_sum(tensor: Array) -> Array:
    """The sum of the mixed words, modulo 2**32. A change to any one word changes it."""
    if tensor.dtype != bool:
        bits = 8 * min(4, tensor.dtype.itemsize)
        tensor = jax.lax.bitcast_convert_type(tensor, jnp.dtype(f"uint{bits}"))
    index = jnp.zeros(tensor.shape, jnp.uint32)
    for axis, size in enumerate(tensor.shape):
        index = index * size + jax.lax.broadcasted_iota(jnp.uint32, tensor.shape, axis)
    # Each step can be undone. The shift keeps two flipped sign bits from cancelling.
    words = tensor.astype(jnp.uint32)
    words = (words ^ (words >> 16)) * (2 * index + 1)
    words ^= words >> 15
    # For a plain sum, XLA on CPU first writes `words` to memory, which takes four times as long.
    halves, zeros, axes = (words & 0xFFFF, words >> 16), (np.uint32(0),) * 2, range(words.ndim)
    low, high = jax.lax.reduce(halves, zeros, lambda a, b: (a[0] + b[0], a[1] + b[1]), tuple(axes))
    return low + (high << 16)
