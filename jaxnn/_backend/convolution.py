"""Chooses the fastest implementation of a convolution for the platform.

An accelerator uses XLA's convolution. On CPU its gradient is slow, so derivatives use im2col
instead, which copies the input's patches into a matrix and multiplies that by the weight.

Throughout, `windows` has the kernel size, stride, dilation and padding of each spatial axis.
"""

import functools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxnn._backend import devices, tuning
from jaxnn._backend.cpu import convolution as cpu_convolution
from jaxnn._backend.vmap_rules import move_vmap_axis_first
from jaxnn._core.arrays import upcast
from jaxnn._core.plain_mode import in_plain_mode
from jaxnn._core.types import Array, PyTree, Shape
from jaxnn._core.windows import WindowAxis


def convolve(x: Array, weight: Array, windows: tuple[WindowAxis, ...]) -> Array:
    """Convolves `x` with `weight`.

    `x` has shape `(batch, *spatial, in)`, and `weight` has shape `(*kernel, in // groups, out)`.
    """
    if in_plain_mode(x):  # Optimizations are turned off.
        return _xla_conv(x, weight, windows)
    return _convolve(x, weight, windows)


def convolve_transposed(
    y: Array, weight: Array, windows: tuple[WindowAxis, ...], shape: Shape
) -> Array:
    """Applies the linear transpose of `convolve` to `y`. Each row of the result has `shape`."""
    if not in_plain_mode(y):
        return _convolve_transposed(y, weight, windows, shape)
    abstract_x = jax.ShapeDtypeStruct((y.shape[0], *shape), y.dtype)
    return jax.linear_transpose(lambda x: _xla_conv(x, weight, windows), abstract_x)(y)[0]


@functools.partial(jax.jit, static_argnums=2)
def _convolve(x: Array, weight: Array, windows: tuple[WindowAxis, ...]) -> Array:
    def run(cpu: bool) -> Array:
        if cpu:  # A CPU gains nothing from 16 bits, and would sum the weight's gradient in 16 bits.
            return _cpu_conv(upcast(x), upcast(weight), windows).astype(x.dtype)
        if _is_patch_embedding(x, weight, windows):
            return _patch_embedding(x, weight, windows)
        return _xla_conv(x, weight, windows)

    return tuning.for_platform(run, None)  # None traces both cases, and lowering picks one.


@functools.partial(jax.jit, static_argnums=(2, 3))
def _convolve_transposed(
    y: Array, weight: Array, windows: tuple[WindowAxis, ...], shape: Shape
) -> Array:
    def apply_transpose(conv: Callable[..., Array], weight: Array, y: Array) -> Array:
        x = jnp.zeros_like(y, shape=(len(y), *shape))
        _, vjp = jax.vjp(lambda x: conv(x, weight, windows), x)
        return vjp(y)[0]

    patch_elements = math.prod(y.shape[1:-1]) * math.prod(weight.shape[:-2]) * shape[-1]
    on_cpu = functools.partial(apply_transpose, cpu_convolution.conv_by_matmul, upcast(weight))

    def run(cpu: bool) -> Array:
        if cpu:  # Runs on tiles: slices of the batch whose patches fit in the cache.
            return cpu_convolution.map_tiles(on_cpu, upcast(y), patch_elements).astype(y.dtype)
        return apply_transpose(_xla_conv, weight, y)

    return tuning.for_platform(run, None)


def _xla_conv(x: Array, weight: Array, windows: Sequence[WindowAxis]) -> Array:
    spatial = "XYZ"[: len(windows)]
    return jax.lax.conv_general_dilated(
        x,
        weight,
        [axis.stride for axis in windows],
        [(axis.before, axis.after) for axis in windows],
        rhs_dilation=[axis.dilation for axis in windows],
        dimension_numbers=(f"N{spatial}C", f"{spatial}IO", f"N{spatial}C"),
        feature_group_count=x.shape[-1] // weight.shape[-2],
    )


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def _cpu_conv(x: Array, weight: Array, windows: Sequence[WindowAxis]) -> Array:
    """Convolves on CPU. Derivatives always use im2col."""
    # For the forward pass alone, XLA is fastest where it has a kernel: float32 without groups.
    xla_has_kernel = x.dtype == np.float32 and x.shape[-1] == weight.shape[-2]
    conv = _xla_conv if xla_has_kernel else cpu_convolution.tiled_conv
    # Under `vmap`, a function and its JVP rule must put the mapped axis in the same place.
    return move_vmap_axis_first(conv(x, weight, windows))


@_cpu_conv.defjvp
def _cpu_conv_jvp(windows: Sequence[WindowAxis], primals: PyTree, tangents: PyTree) -> PyTree:
    def conv(x: Array, weight: Array) -> Array:
        return move_vmap_axis_first(cpu_convolution.tiled_conv(x, weight, windows))

    return jax.jvp(conv, primals, tangents)


def _is_patch_embedding(x: Array, weight: Array, windows: Sequence[WindowAxis]) -> bool:
    """Returns whether the windows cover `x` exactly once, as a vision transformer's patches do."""
    for axis, kernel_size, size in zip(windows, weight.shape, x.shape[1:], strict=False):
        are_adjacent = axis.stride == axis.span == kernel_size > 1
        # Padding at the end that no window reaches, as "same" adds, makes no difference.
        if not are_adjacent or axis.before or axis.count(size) * kernel_size != size:
            return False
    return x.shape[-1] == weight.shape[-2] and not devices.has_explicit_sharding(x)


def _patch_embedding(x: Array, weight: Array, windows: Sequence[WindowAxis]) -> Array:
    """Convolves with one matmul. XLA would compute the weight's gradient by a slow dilated conv."""
    # Each spatial axis is split in two: which patch, and the position within the patch.
    split_sizes = []
    for axis, size in zip(windows, x.shape[1:], strict=False):
        split_sizes += [size // axis.span, axis.span]
    patches = x.reshape(x.shape[0], *split_sizes, x.shape[-1])
    contracted_axes = [*range(2, patches.ndim - 1, 2), patches.ndim - 1]
    return jnp.tensordot(patches, weight, (contracted_axes, list(range(weight.ndim - 1))))
