"""Reductions over windows.

`lax.reduce_window` has a slow gradient on CPU, and fails under some transformations.
"""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxnn._backend.cpu.convolution import framed, taps
from jaxnn._backend.vmap_rules import mapped_axis_first
from jaxnn._core.plain_mode import in_plain_mode
from jaxnn._core.types import Array, PyTree
from jaxnn._core.windows import WindowAxis


def _reduce(
    combine: Callable[[Array, Array], Array], fill: float, x: Array, axes: Sequence[WindowAxis]
) -> Array:
    x = framed(x, axes, fill)
    for along, axis in reversed(list(enumerate(axes, 1))):
        x = functools.reduce(combine, taps(x, axis, along))
    return x


def _plain(
    combine: Callable[[Array, Array], Array], fill: float, x: Array, axes: Sequence[WindowAxis]
) -> Array:
    """With no padding or slices, which converters to ONNX cannot take with a symbolic batch."""
    for along, axis in reversed(list(enumerate(axes, 1))):
        size = x.shape[along]
        starts = np.arange(-axis.before, size + axis.after - axis.span + 1, axis.stride)
        places = []
        for steps in starts + np.arange(axis.span)[:, None]:
            exists = np.expand_dims(
                (steps >= 0) & (steps < size), [i for i in range(x.ndim) if i != along]
            )
            taken = jnp.take(x, steps.clip(0, size - 1), axis=along)
            places.append(
                taken if exists.all() else jnp.where(exists, taken, np.asarray(fill, x.dtype))
            )
        x = functools.reduce(combine, places)
    return x


def window_sums(x: Array, axes: Sequence[WindowAxis]) -> Array:
    return _plain(jnp.add, 0, x, axes) if in_plain_mode() else _reduce(jnp.add, 0, x, axes)


def window_maxima(x: Array, axes: Sequence[WindowAxis]) -> Array:
    return _plain(_larger, -np.inf, x, axes) if in_plain_mode() else largest(x, axes)


def _larger(a: Array, b: Array) -> Array:
    """Of equal entries, the first has the derivative."""
    return jnp.where((b > a) | jnp.isnan(b), b, a)


@jax.custom_jvp
def _maximum(a: Array, b: Array) -> Array:
    """`_larger`, with a test so cheap that XLA repeats it for the gradient.

    It would otherwise keep a mask of bytes, whose loops are not vectorized for few channels.
    """
    return jnp.maximum(a, b)


@_maximum.defjvp
def _maximum_jvp(primals: PyTree, tangents: PyTree) -> PyTree:
    return _maximum(*primals), jnp.where(primals[1] > primals[0], tangents[1], tangents[0])


_first_largest = functools.partial(_reduce, _maximum, -np.inf)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def largest(x: Array, axes: Sequence[WindowAxis]) -> Array:
    """Of equal entries, the first has the derivative."""
    if any(axis.stride != axis.span for axis in axes):
        return mapped_axis_first(_first_largest(x, axes))
    x = framed(x, axes, -np.inf)  # Windows side by side are a reshape, and twice as quick.
    pairs = [(size // axis.span, axis.span) for size, axis in zip(x.shape[1:], axes, strict=False)]
    whole = x[:, *(slice(count * span) for count, span in pairs)]
    split = whole.reshape(x.shape[0], *np.ravel(pairs).tolist(), x.shape[-1])
    return mapped_axis_first(split.max(axis=range(2, split.ndim - 1, 2)))


@largest.defjvp
def _largest_jvp(axes: Sequence[WindowAxis], primals: PyTree, tangents: PyTree) -> PyTree:
    return jax.jvp(lambda x: mapped_axis_first(_first_largest(x, axes)), primals, tangents)
