"""A convolution as patches times a matrix.

On CPU the gradient of `lax.conv` inside a loop, such as `fit`'s, is several times slower than this.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxnn._backend.cpu import rules as cpu_rules
from jaxnn._core.types import Array
from jaxnn._core.windows import WindowAxis


def framed(x: Array, windows: Sequence[WindowAxis], fill: float = 0) -> Array:
    gaps = [(0, 0, 0), *((axis.before, axis.after, 0) for axis in windows), (0, 0, 0)]
    return jax.lax.pad(x, np.asarray(fill, x.dtype), gaps) if np.any(gaps) else x


def taps(x: Array, window: WindowAxis, along: int) -> list[Array]:
    """For each place in the window, the entries of the `framed` x that fall there."""
    count = (x.shape[along] - window.span) // window.stride + 1
    if window.stride == window.span > 1:  # The gradient is then a stack, not a sum of paddings.
        whole = jax.lax.slice_in_dim(x, 0, count * window.span, axis=along)
        whole = whole.reshape(*x.shape[:along], count, window.span, *x.shape[along + 1 :])
        return list(jnp.unstack(whole, axis=along + 1))[:: window.dilation]
    starts, length = range(0, window.span, window.dilation), (count - 1) * window.stride + 1
    return [jax.lax.slice_in_dim(x, i, i + length, window.stride, along) for i in starts]


def _patches(x: Array, windows: Sequence[WindowAxis]) -> Array:
    """Each window's entries side by side on the last axis, in the order of a weight's."""
    x = framed(x, windows)
    for along, window in reversed(list(enumerate(windows, 1))):
        if window.taps <= cpu_rules.FEW_TAPS:
            x = jnp.concatenate(taps(x, window, along), axis=-1)
        else:
            starts = np.arange(0, x.shape[along] - window.span + 1, window.stride)
            index = starts[:, None] + np.arange(0, window.span, window.dilation)
            x = jnp.moveaxis(jnp.take(x, index, along, mode="clip"), along + 1, -2)
            x = x.reshape(*x.shape[:-2], x.shape[-2] * x.shape[-1])
    return x


def product(x: Array, weight: Array, windows: Sequence[WindowAxis]) -> Array:
    *kernel, each, out = weight.shape
    groups, size = x.shape[-1] // each, math.prod(kernel)
    if groups > 1 and each == 1 and size <= cpu_rules.FEW_TAPS:  # Depthwise: shifted sums.
        shifts = [framed(jnp.repeat(x, out // groups, axis=-1), windows)]
        for along, window in enumerate(windows, 1):
            shifts = list(itertools.chain(*(taps(shift, window, along) for shift in shifts)))
        factors = weight.reshape(size, *(1,) * (x.ndim - 1), out)
        return functools.reduce(jnp.add, map(jnp.multiply, shifts, factors))
    first = windows[0]
    has_three_lines = (
        len(kernel) > 1 and first.taps == first.span == 3 and first.stride == groups == 1
    )
    if has_three_lines and cpu_rules.gains_from_pairs(first.count(x.shape[1]), size * each):
        return _in_pairs(x, weight, windows)
    patches = _patches(x, windows)
    rows = math.prod(patches.shape[:-1])
    if groups == 1:
        y = patches.reshape(rows, size * each) @ weight.reshape(size * each, out)
    else:
        pair = patches.reshape(rows, size, groups, each), weight.reshape(size, each, groups, -1)
        y = jnp.einsum("rkgi,kigo->rgo", *pair)
    return y.reshape(*patches.shape[:-1], out)


def _in_pairs(x: Array, weight: Array, windows: Sequence[WindowAxis]) -> Array:
    """Two lines of outputs from four products in place of six (Winograd, 1980), for 3 taps."""
    first, lines = windows[0], windows[0].count(x.shape[1])
    x = framed(x, [first._replace(after=first.after + lines % 2), *windows[1:]])
    x = x.reshape(len(x), -1, 2, *x.shape[2:])
    a, b, c, d = x[:, :-1, 0], x[:, :-1, 1], x[:, 1:, 0], x[:, 1:, 1]
    others = [axis._replace(before=0, after=0) for axis in windows[1:]]
    u, v, w = weight
    pairs = [(a - c, u), (b + c, (u + v + w) / 2), (c - b, (u - v + w) / 2), (b - d, w)]

    def part(values: Array, factors: Array) -> Array:
        patches = _patches(jax.lax.collapse(values, 0, 2), others)
        y = jax.lax.collapse(patches, 0, -1) @ jax.lax.collapse(factors, 0, -1)
        return y.reshape(*values.shape[:2], *patches.shape[1:-1], -1)

    p, q, r, s = (part(*pair) for pair in pairs)
    return jax.lax.collapse(jnp.stack([p + q + r, q - r - s], axis=2), 1, 3)[:, :lines]


def by_rows(function: Callable[[Array], Array], x: Array, elements: int) -> Array:
    """`function(x)`, in tiles whose patches stay in cache and are not kept for the gradient."""
    size = cpu_rules.patch_rows(len(x), elements)
    if size >= len(x):
        return function(x)
    count = len(x) // size
    y = jax.lax.map(jax.checkpoint(function), x[: count * size].reshape(count, size, *x.shape[1:]))
    y = y.reshape(count * size, *y.shape[2:])
    return jnp.concatenate([y, function(x[len(y) :])]) if len(y) < len(x) else y


def by_patches(x: Array, weight: Array, windows: Sequence[WindowAxis]) -> Array:
    counts = map(WindowAxis.count, windows, x.shape[1:])
    elements = math.prod(counts) * math.prod(weight.shape[:-2]) * x.shape[-1]
    return by_rows(functools.partial(product, weight=weight, windows=windows), x, elements)
