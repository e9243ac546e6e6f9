"""Convolution: XLA's own on an accelerator, and on CPU patches times a matrix for derivatives.

On CPU the gradient of `lax.conv` inside a loop, such as `fit`'s, is several times slower.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxnn._backend import tuning
from jaxnn._backend.batching import mapped_axis_first
from jaxnn._core.arrays import widen
from jaxnn._core.types import Array, PyTree
from jaxnn._core.windows import Axis


def framed(x: Array, windows: Sequence[Axis], fill: float = 0) -> Array:
    gaps = [(0, 0, 0), *((axis.before, axis.after, 0) for axis in windows), (0, 0, 0)]
    return jax.lax.pad(x, np.asarray(fill, x.dtype), gaps) if np.any(gaps) else x


def taps(x: Array, window: Axis, along: int) -> list[Array]:
    """For each place in the window, the entries of the `framed` x that fall there."""
    count = (x.shape[along] - window.span) // window.stride + 1
    if window.stride == window.span > 1:  # The gradient is then a stack, not a sum of paddings.
        whole = jax.lax.slice_in_dim(x, 0, count * window.span, axis=along)
        whole = whole.reshape(*x.shape[:along], count, window.span, *x.shape[along + 1 :])
        return list(jnp.unstack(whole, axis=along + 1))[:: window.dilation]
    starts, length = range(0, window.span, window.dilation), (count - 1) * window.stride + 1
    return [jax.lax.slice_in_dim(x, i, i + length, window.stride, along) for i in starts]


def _patches(x: Array, windows: Sequence[Axis]) -> Array:
    """Each window's entries side by side on the last axis, in the order of a weight's."""
    x = framed(x, windows)
    for along, window in reversed(list(enumerate(windows, 1))):
        if window.taps <= tuning.FEW_TAPS:
            x = jnp.concatenate(taps(x, window, along), axis=-1)
        else:
            starts = np.arange(0, x.shape[along] - window.span + 1, window.stride)
            index = starts[:, None] + np.arange(0, window.span, window.dilation)
            x = jnp.moveaxis(jnp.take(x, index, along, mode="clip"), along + 1, -2)
            x = x.reshape(*x.shape[:-2], x.shape[-2] * x.shape[-1])
    return x


def _product(x: Array, weight: Array, windows: Sequence[Axis]) -> Array:
    *kernel, each, out = weight.shape
    groups, size = x.shape[-1] // each, math.prod(kernel)
    if groups > 1 and each == 1 and size <= tuning.FEW_TAPS:  # Depthwise: shifted sums.
        shifts = [framed(jnp.repeat(x, out // groups, axis=-1), windows)]
        for along, window in enumerate(windows, 1):
            shifts = list(itertools.chain(*(taps(shift, window, along) for shift in shifts)))
        factors = weight.reshape(size, *(1,) * (x.ndim - 1), out)
        return functools.reduce(jnp.add, map(jnp.multiply, shifts, factors))
    patches = _patches(x, windows)
    rows = math.prod(patches.shape[:-1])
    if groups == 1:
        y = patches.reshape(rows, size * each) @ weight.reshape(size * each, out)
    else:
        pair = patches.reshape(rows, size, groups, each), weight.reshape(size, each, groups, -1)
        y = jnp.einsum("rkgi,kigo->rgo", *pair)
    return y.reshape(*patches.shape[:-1], out)


def _by_rows(function: Callable[[Array], Array], x: Array, elements: int) -> Array:
    """`function(x)`, in tiles whose patches stay in cache and are not kept for the gradient."""
    size = tuning.patch_rows(len(x), elements)
    if size >= len(x):
        return function(x)
    count = len(x) // size
    y = jax.lax.map(jax.checkpoint(function), x[: count * size].reshape(count, size, *x.shape[1:]))
    y = y.reshape(count * size, *y.shape[2:])
    return jnp.concatenate([y, function(x[len(y) :])]) if len(y) < len(x) else y


def _xla(x: Array, weight: Array, windows: Sequence[Axis]) -> Array:
    letters = "XYZ"[: len(windows)]
    return jax.lax.conv_general_dilated(
        x,
        weight,
        [axis.stride for axis in windows],
        [(axis.before, axis.after) for axis in windows],
        rhs_dilation=[axis.dilation for axis in windows],
        dimension_numbers=(f"N{letters}C", f"{letters}IO", f"N{letters}C"),
        feature_group_count=x.shape[-1] // weight.shape[-2],
    )


def _by_patches(x: Array, weight: Array, windows: Sequence[Axis]) -> Array:
    counts = map(Axis.count, windows, x.shape[1:])
    elements = math.prod(counts) * math.prod(weight.shape[:-2]) * x.shape[-1]
    return _by_rows(functools.partial(_product, weight=weight, windows=windows), x, elements)


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def _on_cpu(x: Array, weight: Array, windows: Sequence[Axis]) -> Array:
    """XLA's own is the quickest forward pass, for the plain kind that it has a kernel for."""
    is_plain = x.dtype == np.float32 and x.shape[-1] == weight.shape[-2]
    return mapped_axis_first((_xla if is_plain else _by_patches)(x, weight, windows))


@_on_cpu.defjvp
def _on_cpu_jvp(windows: Sequence[Axis], primals: PyTree, tangents: PyTree) -> PyTree:
    by_patches = functools.partial(_by_patches, windows=windows)
    return jax.jvp(lambda *operands: mapped_axis_first(by_patches(*operands)), primals, tangents)


def convolve(x: Array, weight: Array, windows: tuple[Axis, ...]) -> Array:
    """For `x` of shape `(batch, *sizes, in)` and `weight` of `(*kernel, in // groups, out)`."""
    return (_xla if tuning.is_plain(x) else _convolve)(x, weight, windows)


@functools.partial(jax.jit, static_argnums=2)
def _convolve(x: Array, weight: Array, windows: tuple[Axis, ...]) -> Array:
    def on(cpu: bool) -> Array:
        if not cpu:
            return _xla(x, weight, windows)
        # A CPU gains nothing from 16 bits, and would sum the weight's gradient in them.
        return _on_cpu(widen(x), widen(weight), windows).astype(x.dtype)

    return tuning.for_platform(on, None)


def adjoint(y: Array, weight: Array, windows: tuple[Axis, ...], sizes: tuple[int, ...]) -> Array:
    """The transpose of `convolve` for inputs of these `sizes`, applied to `y`."""
    if not tuning.is_plain(y):
        return _adjoint(y, weight, windows, sizes)
    like = jax.ShapeDtypeStruct((y.shape[0], *sizes, weight.shape[-2]), y.dtype)
    return jax.linear_transpose(lambda x: _xla(x, weight, windows), like)(y)[0]


@functools.partial(jax.jit, static_argnums=(2, 3))
def _adjoint(y: Array, weight: Array, windows: tuple[Axis, ...], sizes: tuple[int, ...]) -> Array:
    def transposed(function: Callable[..., Array], weight: Array, y: Array) -> Array:
        x = jnp.zeros_like(y, shape=(len(y), *sizes, weight.shape[-2]))
        return jax.vjp(lambda x: function(x, weight, windows), x)[1](y)[0]

    elements = math.prod(y.shape[1:-1]) * math.prod(weight.shape[:-1])
    tuned = functools.partial(transposed, _product, widen(weight))
    return tuning.for_platform(
        lambda cpu: (
            _by_rows(tuned, widen(y), elements).astype(y.dtype)
            if cpu
            else transposed(_xla, weight, y)
        ),
        None,
    )
