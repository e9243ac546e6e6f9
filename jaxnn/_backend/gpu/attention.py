"""cuDNN's fused attention, and when it can be used."""

import functools

import jax

from jaxnn._core.types import Array, Unchecked


def has_cudnn(device: Unchecked) -> bool:
    is_cuda = device.platform == "gpu" and "cuda" in device.client.platform_version.lower()
    return is_cuda and float(device.compute_capability) >= 8


def fits_cudnn(q: Array, k: Array) -> bool:
    """For arrays of shape `(batch, time, heads, features)`."""
    fits = q.dtype.itemsize == 2 and q.shape[-1] % 8 == 0 and q.shape[-1] <= 128
    return fits and q.shape[1] == k.shape[1] and q.shape[1] % 2 == 0


# It has only a first derivative in reverse mode.
fused = functools.partial(jax.nn.dot_product_attention, implementation="cudnn")
