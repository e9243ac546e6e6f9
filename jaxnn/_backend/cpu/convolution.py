"""Computes a convolution on CPU as a matmul of the input's patches with the weight (im2col).

Inside a compiled loop, such as the training loop, the gradient of `lax.conv` on CPU is several
times slower than this. Throughout, `x` has shape `(batch, *spatial, in)` and `weight` has shape
`(*kernel, in // groups, out)`. `windows` has a `WindowAxis` for each spatial axis: its `span` is
the kernel's extent after dilation, `before` and `after` are the padding, and `count(input_size)` is
the output size.
"""

import functools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxnn._backend.cpu import rules as cpu_rules
from jaxnn._core.types import Array
from jaxnn._core.windows import WindowAxis


def tiled_conv(x: Array, weight: Array, windows: Sequence[WindowAxis]) -> Array:
    """Computes `conv_by_matmul` a few examples at a time, so that the patches stay in cache."""
    output_sizes = map(WindowAxis.count, windows, x.shape[1:])
    patch_elements = math.prod(output_sizes) * math.prod(weight.shape[:-2]) * x.shape[-1]
    conv = functools.partial(conv_by_matmul, weight=weight, windows=windows)
    return map_tiles(conv, x, patch_elements)


def map_tiles(function: Callable[[Array], Array], x: Array, patch_elements: int) -> Array:
    """Computes `function(x)` in tiles, which are slices of the batch whose patches fit in cache.

    `patch_elements` is the size of one example's patches, which the backward pass recomputes.
    """
    tile_size = cpu_rules.conv_tile_size(len(x), patch_elements)
    if tile_size >= len(x):
        return function(x)
    num_tiles = len(x) // tile_size
    tiles = x[: num_tiles * tile_size].reshape(num_tiles, tile_size, *x.shape[1:])
    y = jax.lax.map(jax.checkpoint(function), tiles)
    y = y.reshape(num_tiles * tile_size, *y.shape[2:])
    return jnp.concatenate([y, function(x[len(y) :])]) if len(y) < len(x) else y


def conv_by_matmul(x: Array, weight: Array, windows: Sequence[WindowAxis]) -> Array:
    """Convolves the entire batch at once, without using `lax.conv`."""
    *kernel_shape, in_per_group, out_features = weight.shape
    groups, kernel_size = x.shape[-1] // in_per_group, math.prod(kernel_shape)
    if groups > 1 and in_per_group == 1 and kernel_size <= cpu_rules.MAX_SLICED_KERNEL_SIZE:
        return _depthwise_conv(x, weight, windows)
    patch_size = kernel_size * in_per_group
    patches = _extract_patches(x, windows)
    num_patches = math.prod(patches.shape[:-1])
    if groups == 1:
        y = patches.reshape(num_patches, patch_size) @ weight.reshape(patch_size, out_features)
    else:
        y = jnp.einsum(  # r: patch, k: kernel element, g: group, i: input, o: output channel.
            "rkgi,kigo->rgo",
            patches.reshape(num_patches, kernel_size, groups, in_per_group),
            weight.reshape(kernel_size, in_per_group, groups, -1),
        )
    return y.reshape(*patches.shape[:-1], out_features)


def _depthwise_conv(x: Array, weight: Array, windows: Sequence[WindowAxis]) -> Array:
    """Computes a depthwise convolution as a weighted sum of shifted copies of `x`."""
    out_features = weight.shape[-1]
    shifted = [pad_spatial(jnp.repeat(x, out_features // x.shape[-1], axis=-1), windows)]
    for axis, window in enumerate(windows, 1):
        shifted = [view for array in shifted for view in window_slices(array, window, axis)]
    factors = weight.reshape(len(shifted), *(1,) * (x.ndim - 1), out_features)
    return functools.reduce(jnp.add, map(jnp.multiply, shifted, factors))


def _extract_patches(x: Array, windows: Sequence[WindowAxis]) -> Array:
    """Flattens each window of `x` onto the last axis, in the order of the weight's elements."""
    x = pad_spatial(x, windows)
    for axis, window in reversed(list(enumerate(windows, 1))):
        if window.kernel_size <= cpu_rules.MAX_SLICED_KERNEL_SIZE:
            x = jnp.concatenate(window_slices(x, window, axis), axis=-1)
        else:
            starts = np.arange(0, x.shape[axis] - window.span + 1, window.stride)
            indices = starts[:, None] + np.arange(0, window.span, window.dilation)
            x = jnp.moveaxis(jnp.take(x, indices, axis, mode="clip"), axis + 1, -2)
            x = x.reshape(*x.shape[:-2], x.shape[-2] * x.shape[-1])
    return x


def pad_spatial(x: Array, windows: Sequence[WindowAxis], fill: float = 0) -> Array:
    """Adds the padding that `windows` specifies to the spatial axes of `x`."""
    padding = [(0, 0, 0), *((window.before, window.after, 0) for window in windows), (0, 0, 0)]
    return jax.lax.pad(x, np.asarray(fill, x.dtype), padding) if np.any(padding) else x


def window_slices(x: Array, window: WindowAxis, axis: int) -> list[Array]:
    """Returns slices of `x` along `axis`. Slice `i` holds element `i` of every window.

    `x` must already be padded.
    """
    num_windows = (x.shape[axis] - window.span) // window.stride + 1
    if window.stride == window.span > 1:
        # Without gaps or overlap, a reshape suffices. Its gradient is a stack, not a sum of pads.
        covered = jax.lax.slice_in_dim(x, 0, num_windows * window.span, axis=axis)
        split = covered.reshape(*x.shape[:axis], num_windows, window.span, *x.shape[axis + 1 :])
        return list(jnp.unstack(split, axis=axis + 1))[:: window.dilation]
    length = (num_windows - 1) * window.stride + 1
    offsets = range(0, window.span, window.dilation)
    return [jax.lax.slice_in_dim(x, i, i + length, window.stride, axis) for i in offsets]
