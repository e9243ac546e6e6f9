"""Upsampling and downsampling of sequences and images, matching PyTorch's `interpolate`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal, TypeAlias

import jax.numpy as jnp
import numpy as np

from jaxnn._core import checks, padded
from jaxnn._core.arrays import append_axes, upcast
from jaxnn._core.types import Array, Inputs, OutputsAndState, Params, State
from jaxnn._model.context import Context
from jaxnn._model.fields import set_fields
from jaxnn._model.traits import Traits
from jaxnn.layers._sequences import Lengths, SequenceLayer, split_lengths, with_lengths

ResizeMethod: TypeAlias = Literal["nearest", "linear", "bilinear", "trilinear", "cubic", "bicubic"]

# Maps each accepted name to the name that the layer stores.
_CANONICAL_METHODS = {
    "nearest": "nearest",
    "cubic": "cubic",
    "bicubic": "cubic",
    "linear": "linear",
    "bilinear": "linear",
    "trilinear": "linear",
}
# The inputs between which an output is interpolated, as offsets from the nearest input to its left.
_NEIGHBOUR_OFFSETS = {"linear": (0, 1), "cubic": (-1, 0, 1, 2)}


class Resize(SequenceLayer):
    """A layer that resizes the spatial axes of `(batch, *spatial, features)` by interpolation.

    Each spatial size becomes `floor(size * scale)`. As with the defaults of PyTorch's
    `interpolate`, values sit at the centres of their pixels (`align_corners=False`), and there is
    no antialiasing. The layer has no params.

    Args:
        scale: The scale factor: one number, or one per spatial axis.
        method: `"nearest"`, `"linear"` or `"cubic"`. PyTorch's names `"bilinear"`, `"trilinear"`
            and `"bicubic"` work too.

    >>> Resize(2).apply({}, [[[1.0], [3.0]]]).ravel().tolist()
    [1.0, 1.0, 3.0, 3.0]
    """

    scale: float | Sequence[float] | np.ndarray
    method: ResizeMethod = "nearest"

    def __post_init__(self) -> None:
        checks.choice("method", self.method, _CANONICAL_METHODS)
        scales = tuple(
            checks.number("scale", scale, "finite and above 0")
            for scale in np.ravel(self.scale).tolist()
        )
        set_fields(
            self,
            scale=scales if np.ndim(self.scale) else scales[0],
            method=_CANONICAL_METHODS[self.method],
        )

    def traits(self) -> Traits:
        return Traits()  # The default traits declare that examples are computed independently.

    def forward(self, params: Params, state: State, x: Inputs, context: Context) -> OutputsAndState:
        spatial_ndim = np.size(self.scale) if np.ndim(self.scale) else None  # None allows any rank.
        # For padded sequences, `context.padded` supplies the lengths. Otherwise they are None.
        x, lengths = split_lengths(context.padded(x), spatial_ndim)
        scales = np.broadcast_to(self.scale, x.ndim - 2).tolist()

        y = upcast(x)
        for axis, scale in enumerate(scales, start=1):
            y = _resize_axis(y, axis, scale, self.method, lengths if axis == 1 else None)
        if lengths is not None and scales[0] != 1:
            lengths = jnp.take(_make_size_table(x.shape[1], scales[0]), lengths, mode="clip")
        outputs = with_lengths(y.astype(x.dtype), lengths)  # This zeroes the new padding.
        return padded.strip_lengths(outputs), state

    def output_steps(self, real_steps: Array) -> Array | None:
        # Maps the `(batch, time)` mask of non-padding time steps from the inputs to the outputs.
        time_scale = np.ravel(self.scale)[0]
        if time_scale == 1:
            return real_steps
        new_sizes = _make_size_table(real_steps.shape[1], time_scale)
        steps = jnp.arange(new_sizes[-1])[None]
        return steps < jnp.asarray(new_sizes)[real_steps.sum(axis=1), None]


def _resize_axis(x: Array, axis: int, scale: float, method: str, lengths: Lengths) -> Array:
    """Resizes one axis. `lengths` is given only for the time axis of padded sequences."""
    old_size = x.shape[axis]
    new_size = _make_size_table(old_size, scale)[-1]
    if new_size == 0:
        raise ValueError(
            f"a scale of {scale} leaves nothing of an axis of size {old_size}. Use a larger scale."
        )
    if method == "nearest":
        # As in PyTorch, the input position is computed in float32.
        index = np.floor(np.arange(new_size, dtype=np.float32) * np.float32(1 / scale))
        return _take_clamped(x, index, axis, lengths)

    source = (np.arange(new_size) + 0.5) / scale - 0.5  # Each output's position among the inputs.
    weight_shape = [new_size if i == axis else 1 for i in range(x.ndim)]
    y = jnp.zeros((), x.dtype)
    for offset in _NEIGHBOUR_OFFSETS[method]:
        index = np.floor(source) + offset
        weight = _interpolation_weight(abs(source - index), method).reshape(weight_shape)
        y = y + weight.astype(x.dtype) * _take_clamped(x, index, axis, lengths)
    return y


def _take_clamped(x: Array, index: np.ndarray, axis: int, lengths: Lengths) -> Array:
    """Indexes `x` along `axis`. An index beyond either end of a sequence gives that end's value."""
    index = index.clip(0, x.shape[axis] - 1).astype(np.int32)
    if lengths is None:
        return jnp.take(x, index, axis=axis)
    last_step = jnp.asarray(lengths, jnp.int32)[:, None] - 1
    index_per_sequence = jnp.minimum(index[None], last_step).clip(0)
    return jnp.take_along_axis(x, append_axes(index_per_sequence, x.ndim), axis=1)


def _interpolation_weight(distance: np.ndarray, method: str) -> np.ndarray:
    """Returns the weight of an input at this distance from the position being interpolated."""
    if method == "linear":
        return 1 - distance
    # The two polynomials of the cubic kernel of Keys (1981), with a = -0.75.
    near, far = [1.25, -2.25, 0, 1], [-0.75, 3.75, -6, 3]
    return np.where(distance <= 1, np.polyval(near, distance), np.polyval(far, distance))


def _make_size_table(max_size: int, scale: float) -> np.ndarray:
    """Returns a table whose element `n` is `floor(n * scale)`, for `n` from 0 to `max_size`."""
    return np.floor(np.arange(max_size + 1) * scale).astype(np.int32)
