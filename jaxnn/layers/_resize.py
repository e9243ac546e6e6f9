"""Enlarges or shrinks sequences and images, as PyTorch's `interpolate` does by default."""

import jax.numpy as jnp
import numpy as np

from jaxnn._core import checks, padded
from jaxnn._core.arrays import append_axes, upcast
from jaxnn._core.types import AnyArray, Array, Inputs, OutputsAndState, Params, State, Unchecked
from jaxnn._model.context import Context
from jaxnn._model.fields import set_fields
from jaxnn._model.traits import Traits
from jaxnn.layers._sequences import SequenceLayer, pack, unpack

_METHODS = {"nearest": "nearest", "cubic": "cubic", "bicubic": "cubic"}
_METHODS |= dict.fromkeys(("linear", "bilinear", "trilinear"), "linear")


class Resize(SequenceLayer, _built_in=True):
    """Turns `(batch, *sizes, features)` into sizes of `floor(size * scale)`.

    Each entry stands at the middle of its cell, and nothing is blurred before shrinking.

    Args:
        scale: One number, or one for each axis.
        method: `"nearest"`, `"linear"` or `"cubic"`. Names such as `"bilinear"` work too.

    >>> Resize(2).apply({}, [[[1.0], [3.0]]]).ravel().tolist()
    [1.0, 1.0, 3.0, 3.0]
    """

    scale: Unchecked
    method: str = "nearest"

    def __post_init__(self) -> None:
        checks.choice("method", self.method, _METHODS)
        each = [
            checks.number("scale", s, "finite and above 0") for s in np.ravel(self.scale).tolist()
        ]
        set_fields(
            self,
            scale=tuple(each) if np.ndim(self.scale) else each[0],
            method=_METHODS[self.method],
        )

    def traits(self) -> Traits:
        return Traits()

    def output_steps(self, real_steps: Array) -> Array | None:
        if (scale := np.ravel(self.scale)[0]) == 1:
            return real_steps
        sizes = _new_sizes(real_steps.shape[1], scale)
        return jnp.arange(sizes[-1])[None] < jnp.asarray(sizes)[real_steps.sum(axis=1), None]

    def forward(self, params: Params, state: State, x: Inputs, context: Context) -> OutputsAndState:
        is_one = not np.ndim(self.scale)
        x, lengths = unpack(context.padded(x), None if is_one else len(self.scale))
        y = upcast(x)
        for axis, scale in enumerate([self.scale] * (x.ndim - 2) if is_one else self.scale, 1):
            y = _along(y, axis, scale, self.method, lengths if axis == 1 else None)
        if lengths is not None and (scale := np.ravel(self.scale)[0]) != 1:
            lengths = jnp.take(_new_sizes(x.shape[1], scale), lengths, mode="clip")
        return padded.strip_lengths(pack(y.astype(x.dtype), lengths)), state


def _new_sizes(size: int, scale: float) -> np.ndarray:
    """What each size up to this one becomes."""
    return np.floor(np.arange(size + 1) * scale).astype(np.int32)


def _along(x: Array, axis: int, scale: float, method: str, lengths: AnyArray) -> Array:
    """Beyond either end of a sequence, its entry at that end repeats."""
    if not (size := _new_sizes(x.shape[axis], scale)[-1]):
        raise ValueError(f"a scale of {scale} leaves nothing of an axis of size {x.shape[axis]}.")

    def at(index: np.ndarray) -> Array:
        index = index.clip(0, x.shape[axis] - 1).astype(np.int32)
        if lengths is None:
            return jnp.take(x, index, axis=axis)
        within = jnp.minimum(index[None], jnp.asarray(lengths, jnp.int32)[:, None] - 1).clip(0)
        return jnp.take_along_axis(x, append_axes(within, x.ndim), axis=1)

    if method == "nearest":
        return at(np.floor(np.arange(size, dtype=np.float32) * np.float32(1 / scale)))
    source = (np.arange(size) + 0.5) / scale - 0.5
    neighbours = [np.floor(source) + i for i in ((0, 1) if method == "linear" else (-1, 0, 1, 2))]
    shape = [size if i == axis else 1 for i in range(x.ndim)]
    weights = (_weight(abs(source - index), method).reshape(shape) for index in neighbours)
    return sum(
        (w.astype(x.dtype) * at(i) for w, i in zip(weights, neighbours, strict=True)),
        jnp.zeros((), x.dtype),
    )


def _weight(distance: np.ndarray, method: str) -> np.ndarray:
    """The cubic is that of Keys (1981), with a = -0.75."""
    if method == "linear":
        return 1 - distance
    near, far = [1.25, -2.25, 0, 1], [-0.75, 3.75, -6, 3]
    return np.where(distance <= 1, np.polyval(near, distance), np.polyval(far, distance))
