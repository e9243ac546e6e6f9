"""Sums and maxima over sliding windows, for the pooling layers.

These are built from slices, because `lax.reduce_window` has a slow gradient on CPU and fails under
some transformations. Throughout, `x` has shape `(batch, *spatial, features)`, and `windows` has
the window size (`span`), stride and padding (`before` and `after`) of each spatial axis.

In "plain mode", which is on for example during export, layers use their simplest formula.
"""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxnn._backend.cpu.convolution import pad_spatial, window_slices
from jaxnn._core.plain_mode import in_plain_mode
from jaxnn._core.types import Array, PyTree
from jaxnn._core.windows import WindowAxis


def window_sums(x: Array, windows: Sequence[WindowAxis]) -> Array:
    """Returns the sum of each window."""
    if in_plain_mode():
        return _reduce_by_gathers(jnp.add, 0, x, windows)
    return _reduce_by_slices(jnp.add, 0, x, windows)


def window_maxima(x: Array, windows: Sequence[WindowAxis]) -> Array:
    """Returns the maximum of each window. In a tie, the first element gets all the gradient."""
    if in_plain_mode():
        return _reduce_by_gathers(_maximum_by_select, -np.inf, x, windows)
    return _reduce_by_slices(_maximum, -np.inf, x, windows)


def _reduce_by_slices(
    combine: Callable[[Array, Array], Array], fill: float, x: Array, windows: Sequence[WindowAxis]
) -> Array:
    """Reduces each window with `combine`, one axis at a time. The padding has the value `fill`."""
    x = pad_spatial(x, windows, fill)
    for axis, window in reversed(list(enumerate(windows, 1))):
        x = functools.reduce(combine, window_slices(x, window, axis))
    return x


def _reduce_by_gathers(
    combine: Callable[[Array, Array], Array], fill: float, x: Array, windows: Sequence[WindowAxis]
) -> Array:
    """Computes the same as `_reduce_by_slices`, but without `pad` or `slice` operations.

    Converters to ONNX cannot handle those operations when the batch size is symbolic.
    """
    for axis, window in reversed(list(enumerate(windows, 1))):
        size = x.shape[axis]
        starts = np.arange(-window.before, size + window.after - window.span + 1, window.stride)
        other_axes = [i for i in range(x.ndim) if i != axis]
        operands = []
        for offset in range(window.span):
            indices = starts + offset
            in_bounds = np.expand_dims((indices >= 0) & (indices < size), other_axes)
            values = jnp.take(x, indices.clip(0, size - 1), axis=axis)
            if not in_bounds.all():
                values = jnp.where(in_bounds, values, np.asarray(fill, x.dtype))
            operands.append(values)
        x = functools.reduce(combine, operands)
    return x


def _maximum_by_select(a: Array, b: Array) -> Array:
    """Works like `jnp.maximum`, except that in a tie `a` gets all the gradient."""
    return jnp.where((b > a) | jnp.isnan(b), b, a)


@jax.custom_jvp
def _maximum(a: Array, b: Array) -> Array:
    """Computes the same as `_maximum_by_select`, with a faster gradient.

    The comparison in this derivative is so cheap that XLA recomputes it in the backward pass. For
    `_maximum_by_select`, XLA saves a mask of bytes, which does not vectorize with few channels.
    """
    return jnp.maximum(a, b)


@_maximum.defjvp
def _maximum_jvp(primals: PyTree, tangents: PyTree) -> PyTree:
    (a, b), (a_dot, b_dot) = primals, tangents
    return _maximum(a, b), jnp.where(b > a, b_dot, a_dot)
