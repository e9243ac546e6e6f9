"""Upsampling and downsampling of sequences and images, matching PyTorch's `interpolate`.

Each spatial axis is resized on its own. Every output is a weighted sum of a few nearby inputs,
whose indices and weights depend only on sizes, and are computed with NumPy in float64.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY
from typing import Literal, NamedTuple, TypeAlias, get_args

import jax.numpy as jnp
import numpy as np

from jaxnn._backend.eager import jit_eager_calls
from jaxnn._backend.resizing import weighted_sums
from jaxnn._core import checks, padded, windows
from jaxnn._core.arrays import append_axes, upcast
from jaxnn._core.padded import Padded
from jaxnn._core.types import Array, ArrayLike, Inputs, OutputsAndState, Params, State
from jaxnn._core.windows import Sizes
from jaxnn._model.context import Context
from jaxnn._model.fields import set_fields
from jaxnn._model.traits import Traits
from jaxnn.layers._sequences import Lengths, SequenceLayer, split_lengths, with_lengths

ResizeMethod: TypeAlias = Literal[
    "nearest", "floor", "linear", "bilinear", "trilinear", "cubic", "bicubic"
]
_METHOD_ALIASES = {"bilinear": "linear", "trilinear": "linear", "bicubic": "cubic"}
_KERNEL_RADIUS = {"linear": 1, "cubic": 2}  # In inputs, on each side of an output.


class _Options(NamedTuple):
    method: str
    align_corners: bool
    antialias: bool


@jit_eager_calls(1)
def resize(
    x: ArrayLike,
    size: Sizes,
    *,
    method: ResizeMethod = "nearest",
    align_corners: bool = False,
    antialias: bool = False,
) -> Array:
    """Resizes the spatial axes of sequences, images or volumes, as PyTorch's `interpolate` does.

    Args:
        x: An array of shape `(batch, *spatial, features)`. For a `Padded`, use `Resize(scale)`.
        size: The new size: one number, or one per spatial axis.
        method: `"nearest"` takes the input under the centre of each output cell, which is PyTorch's
            `"nearest-exact"`. `"floor"` takes the input under its first corner, which is PyTorch's
            `"nearest"`. `"linear"` and `"cubic"` interpolate, and are also named `"bilinear"`,
            `"trilinear"` and `"bicubic"`.
        align_corners: Whether the first and last outputs of an axis lie on its first and last
            inputs. Otherwise each value sits at the centre of its cell, and the cells' edges align.
        antialias: Whether to average over all the inputs that an output covers when shrinking, as
            Pillow does. This and `align_corners` need a method that interpolates.

    Returns:
        Outputs of shape `(batch, *size, features)`.

    >>> resize([[[0.0], [3.0]]], 4, method="linear", align_corners=True).ravel().tolist()
    [0.0, 1.0, 2.0, 3.0]
    >>> resize(np.ones((5, 28, 28, 3)), (14, 20)).shape
    (5, 14, 20, 3)
    """
    options = _check_options(method, align_corners, antialias)
    if isinstance(x, Padded):
        raise _padded_error("a fixed size")
    array, _ = split_lengths(x, spatial_ndim=len(size) if isinstance(size, Sequence) else None)
    y = upcast(array)
    for axis, new_size in enumerate(windows.per_axis_sizes("size", size, y.ndim - 2), start=1):
        y = _resize_axis(y, axis, new_size, y.shape[axis] / new_size, options)
    return y.astype(array.dtype)


class Resize(SequenceLayer):
    """A layer that upsamples or downsamples sequences, images or volumes. It has no params.

    It maps `(batch, *spatial, features)` to `(batch, *new_spatial, features)`.

    Args:
        scale: The scale factor: one number, or one per spatial axis. Each size becomes
            `size * scale`, rounded down. So does the length of each sequence of a `Padded`.
        method: `"nearest"`, `"floor"`, `"linear"` or `"cubic"`, as in `resize`.
        size: The new size, instead of a `scale`: one number, or one per spatial axis.
        align_corners: Whether the first and last outputs lie on the first and last inputs, as in
            `resize`.
        antialias: Whether to average over all the inputs that an output covers when shrinking.

    Raises:
        ValueError: The input is a `Padded`, and the layer has a `size` or `align_corners`.

    >>> Resize(2).apply({}, [[[1.0], [3.0]]]).ravel().tolist()
    [1.0, 1.0, 3.0, 3.0]
    """

    scale: float | Sequence[float] | np.ndarray | None = None
    method: ResizeMethod = "nearest"
    _: KW_ONLY
    size: Sizes | None = None
    align_corners: bool = False
    antialias: bool = False

    def __post_init__(self) -> None:
        options = _check_options(self.method, self.align_corners, self.antialias)
        set_fields(self, **options._asdict())
        if (self.scale is None) == (self.size is None):
            raise ValueError("give one of scale and size, as in Resize(2) or Resize(size=(8, 8)).")
        if self.scale is None:
            windows.per_axis_sizes("size", self.size, np.size(self.size or 1))  # Raises if invalid.
            set_fields(self, size=windows.canonicalize_option(self.size))
            return
        scales = np.ravel(self.scale).tolist()
        scales = [checks.number("scale", scale, "finite and above 0") for scale in scales]
        set_fields(self, scale=tuple(scales) if np.ndim(self.scale) else scales[0])

    def traits(self) -> Traits:
        return Traits()  # The default traits declare that examples are computed independently.

    def forward(self, params: Params, state: State, x: Inputs, context: Context) -> OutputsAndState:
        x = context.padded(x)  # For padded sequences, this attaches the lengths.
        options = _Options(self.method, self.align_corners, self.antialias)
        if self.scale is None:
            return resize(x, self.size or (), **options._asdict()), state
        x, lengths = split_lengths(x, np.size(self.scale) if np.ndim(self.scale) else None)
        scales = np.broadcast_to(self.scale, x.ndim - 2).tolist()
        if lengths is not None and self.align_corners and scales[0] != 1:
            raise _padded_error("align_corners")

        y = upcast(x)
        for axis, scale in enumerate(scales, start=1):
            old_size = y.shape[axis]
            new_size = int(self._scaled_sizes(old_size, scale)[-1])
            if new_size == 0:
                raise ValueError(
                    f"a scale of {scale} leaves nothing of an axis of size {old_size}. Use a "
                    "larger scale."
                )
            y = _resize_axis(y, axis, new_size, 1 / scale, options, lengths if axis == 1 else None)
        if lengths is not None and scales[0] != 1:
            lengths = jnp.take(self._scaled_sizes(x.shape[1], scales[0]), lengths, mode="clip")
        outputs = with_lengths(y.astype(x.dtype), lengths)  # This zeroes the new padding.
        return padded.strip_lengths(outputs), state

    def output_steps(self, real_steps: Array) -> Array | None:
        # Maps the `(batch, time)` mask of non-padding time steps from the inputs to the outputs.
        if self.scale is None:
            return None  # A layer with a `size` takes no padded sequences.
        time_scale = np.ravel(self.scale)[0]
        if time_scale == 1:
            return real_steps
        new_sizes = self._scaled_sizes(real_steps.shape[1], time_scale)
        steps = jnp.arange(new_sizes[-1])[None]
        return steps < jnp.asarray(new_sizes)[real_steps.sum(axis=1), None]

    def _scaled_sizes(self, max_size: int, scale: float) -> np.ndarray:
        """Returns a table of `n * scale`, rounded down, for `n` from 0 to `max_size`."""
        # Without the factor, `49 * (32 / 49)` would be just below 32, and give 31.
        return np.floor(np.arange(max_size + 1) * scale * (1 + 2**-50)).astype(np.int32)


def _resize_axis(
    x: Array, axis: int, new_size: int, step: float, options: _Options, lengths: Lengths = None
) -> Array:
    """Resizes one axis, with `step` inputs between one output and the next.

    `lengths` is given only for the time axis of padded sequences.
    """
    old_size, outputs = x.shape[axis], np.arange(new_size)
    if old_size == 0:
        raise ValueError(f"inputs of shape {x.shape} have an empty axis, which cannot be resized.")
    if step == 1:
        return x
    if lengths is not None and not options.antialias:  # Repeat each sequence's last time step.
        last_step = jnp.asarray(lengths, jnp.int32)[:, None] - 1
        steps = jnp.minimum(np.arange(old_size, dtype=np.int32)[None], last_step).clip(0)
        x = jnp.take_along_axis(x, append_axes(steps, x.ndim), axis=1)

    def clamp(positions: np.ndarray) -> np.ndarray:
        return np.floor(positions).clip(0, old_size - 1).astype(np.int32)

    if options.method == "floor":  # As in PyTorch, the position is computed in float32.
        return jnp.take(x, clamp(outputs.astype(np.float32) * np.float32(step)), axis=axis)
    if options.method == "nearest":  # A centre on the edge of two cells takes the second.
        return jnp.take(x, clamp((outputs + 0.5) * step * (1 + 2**-50)), axis=axis)

    index, weights = _neighbours(old_size, new_size, step, options)
    y = weighted_sums(x, axis, clamp(index), weights)
    if lengths is not None and options.antialias:  # The padding is zero, so it only lacks weight.
        is_real = append_axes(Padded(x, lengths).real_steps, x.ndim).astype(x.dtype)
        totals = weighted_sums(is_real, axis, clamp(index), weights)
        y /= jnp.where(totals == 0, 1, totals)
    return y


def _neighbours(
    old_size: int, new_size: int, step: float, options: _Options
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the indices of each output's inputs and their weights, as `(new_size, inputs)`."""
    if options.align_corners:
        step = (old_size - 1) / (new_size - 1) if new_size > 1 else 0
    positions = np.arange(new_size)[:, None] * step  # Of each output, among the inputs.
    if options.antialias or not options.align_corners:  # As in PyTorch, if both are set.
        positions = positions + (step - 1) / 2
    width = max(step, 1) if options.antialias else 1  # The kernel grows to cover an output's cell.
    radius = math.ceil(_KERNEL_RADIUS[options.method] * width)
    index = np.floor(positions) + np.arange(1 - radius, 1 + radius)
    if not options.antialias:
        return index, _kernel(positions - index, options.method, slope=-0.75)
    weights = _kernel((positions - index) / width, options.method, slope=-0.5)
    weights *= (index >= 0) & (index < old_size)
    return index, weights / weights.sum(axis=1, keepdims=True)


def _kernel(offset: np.ndarray, method: str, slope: float) -> np.ndarray:
    """Returns the weight of an input at this offset from the position being interpolated.

    The cubic kernel is that of Keys (1981), and `slope` is its slope at a distance of 1.
    """
    distance = np.minimum(abs(offset), _KERNEL_RADIUS[method])
    if method == "linear":
        return 1 - distance
    near = np.polyval([slope + 2, -slope - 3, 0, 1], distance)
    return np.where(distance <= 1, near, slope * np.polyval([1, -5, 8, -4], distance))


def _check_options(method: str, align_corners: bool, antialias: bool) -> _Options:
    checks.choice("method", method, get_args(ResizeMethod))
    flags = checks.flag("align_corners", align_corners), checks.flag("antialias", antialias)
    options = _Options(_METHOD_ALIASES.get(method, method), *flags)
    if any(flags) and options.method not in _KERNEL_RADIUS:
        raise ValueError(
            f'align_corners and antialias need method="linear" or "cubic", but got {method!r}.'
        )
    return options


def _padded_error(option: str) -> ValueError:
    return ValueError(
        f"{option} would stretch each padded sequence by its own factor, which is not supported. "
        "Use Resize(scale) without align_corners, or resize the sequences before padding them."
    )
