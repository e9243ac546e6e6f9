"""Convolution: XLA's own on an accelerator, and on CPU patches times a matrix for derivatives."""

import functools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxnn._backend import devices, tuning
from jaxnn._backend.cpu.convolution import by_patches, by_rows, product
from jaxnn._backend.vmap_rules import mapped_axis_first
from jaxnn._core.arrays import upcast
from jaxnn._core.plain_mode import in_plain_mode
from jaxnn._core.types import Array, PyTree
from jaxnn._core.windows import WindowAxis


def _xla(x: Array, weight: Array, windows: Sequence[WindowAxis]) -> Array:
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


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def _on_cpu(x: Array, weight: Array, windows: Sequence[WindowAxis]) -> Array:
    """XLA's own is the quickest forward pass, for the plain kind that it has a kernel for."""
    has_kernel = x.dtype == np.float32 and x.shape[-1] == weight.shape[-2]
    return mapped_axis_first((_xla if has_kernel else by_patches)(x, weight, windows))


@_on_cpu.defjvp
def _on_cpu_jvp(windows: Sequence[WindowAxis], primals: PyTree, tangents: PyTree) -> PyTree:
    tuned = functools.partial(by_patches, windows=windows)
    return jax.jvp(lambda *operands: mapped_axis_first(tuned(*operands)), primals, tangents)


def _is_tiling(x: Array, weight: Array, windows: Sequence[WindowAxis]) -> bool:
    """Whether the windows lie side by side and cover `x`, as a vision transformer's patches do."""
    sides = zip(windows, weight.shape, x.shape[1:], strict=False)
    covers = all(
        a.stride == a.span == size > 1 and not (a.before or a.after or length % size)
        for a, size, length in sides
    )
    return covers and x.shape[-1] == weight.shape[-2] and not devices.has_explicit_sharding(x)


def _of_tiles(x: Array, weight: Array, windows: Sequence[WindowAxis]) -> Array:
    """One matmul. As a convolution, the weight's gradient would be a slow, dilated one."""
    pairs = [(length // a.span, a.span) for a, length in zip(windows, x.shape[1:], strict=False)]
    split = x.reshape(x.shape[0], *np.ravel(pairs).tolist(), x.shape[-1])
    within = [*range(2, split.ndim - 1, 2), split.ndim - 1]
    return jnp.tensordot(split, weight, (within, list(range(weight.ndim - 1))))


def convolve(x: Array, weight: Array, windows: tuple[WindowAxis, ...]) -> Array:
    """For `x` of shape `(batch, *sizes, in)` and `weight` of `(*kernel, in // groups, out)`."""
    return (_xla if in_plain_mode(x) else _convolve)(x, weight, windows)


@functools.partial(jax.jit, static_argnums=2)
def _convolve(x: Array, weight: Array, windows: tuple[WindowAxis, ...]) -> Array:
    def on(cpu: bool) -> Array:
        if not cpu:
            return (_of_tiles if _is_tiling(x, weight, windows) else _xla)(x, weight, windows)
        # A CPU gains nothing from 16 bits, and would sum the weight's gradient in them.
        return _on_cpu(upcast(x), upcast(weight), windows).astype(x.dtype)

    return tuning.for_platform(on, None)


def convolve_transposed(
    y: Array, weight: Array, windows: tuple[WindowAxis, ...], sizes: tuple[int, ...]
) -> Array:
    """The transpose of `convolve` for inputs of these `sizes`, applied to `y`."""
    if not in_plain_mode(y):
        return _adjoint(y, weight, windows, sizes)
    like = jax.ShapeDtypeStruct((y.shape[0], *sizes, weight.shape[-2]), y.dtype)
    return jax.linear_transpose(lambda x: _xla(x, weight, windows), like)(y)[0]


@functools.partial(jax.jit, static_argnums=(2, 3))
def _adjoint(
    y: Array, weight: Array, windows: tuple[WindowAxis, ...], sizes: tuple[int, ...]
) -> Array:
    def transposed(function: Callable[..., Array], weight: Array, y: Array) -> Array:
        x = jnp.zeros_like(y, shape=(len(y), *sizes, weight.shape[-2]))
        return jax.vjp(lambda x: function(x, weight, windows), x)[1](y)[0]

    elements = math.prod(y.shape[1:-1]) * math.prod(weight.shape[:-1])
    tuned = functools.partial(transposed, product, upcast(weight))
    return tuning.for_platform(
        lambda cpu: (
            by_rows(tuned, upcast(y), elements).astype(y.dtype)
            if cpu
            else transposed(_xla, weight, y)
        ),
        None,
    )
