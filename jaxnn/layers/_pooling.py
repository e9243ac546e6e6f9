"""Pools. Neither a pool's own padding nor a sequence's ever counts."""

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY

import jax.numpy as jnp
import numpy as np

from jaxnn._backend import pooling
from jaxnn._core import checks, padded, windows
from jaxnn._core.arrays import append_axes, upcast
from jaxnn._core.types import AnyArray, Array, Inputs, OutputsAndState, Params, PyTree, State
from jaxnn._core.windows import Padding, Sizes, WindowAxis
from jaxnn._model.advancing import not_causal_error
from jaxnn._model.context import Context
from jaxnn._model.fields import set_fields
from jaxnn._model.traits import Traits
from jaxnn.layers._sequences import (
    SequenceLayer,
    after_earlier_steps,
    pack,
    pack_windows,
    steps_of,
    unpack,
)

_KINDS = ["mean", "max", "first", "last"]


def max_pool(
    x: Inputs, window: Sizes, *, stride: Sizes | None = None, padding: Padding = "valid"
) -> Inputs:
    """The largest entry of each window. The options are those of `MaxPool`.

    Of equal entries, the first gets the gradient. `x` is an array or a `Padded` of shape
    `(batch, *sizes, features)`.

    >>> max_pool(np.array([[[-1.0], [-2.0], [-3.0]]]), (2,), padding="same").ravel().tolist()
    [-1.0, -3.0]
    """
    x, lengths, axes = _operands(x, window, stride, padding)
    y = pooling.window_maxima(_masked(x, lengths, -np.inf), axes)
    return pack_windows(y, lengths, axes[0])


def avg_pool(
    x: Inputs, window: Sizes, *, stride: Sizes | None = None, padding: Padding = "valid"
) -> Inputs:
    """The mean of each window's real entries. The arguments are those of `max_pool`.

    >>> avg_pool(np.array([[[1.0], [2.0], [4.0]]]), (2,), padding="same").ravel().tolist()
    [1.5, 4.0]
    """
    x, lengths, axes = _operands(x, window, stride, padding)
    total = pooling.window_sums(upcast(x), axes)
    ones = jnp.ones((1 if lengths is None else x.shape[0], *x.shape[1:-1], 1), total.dtype)
    y = total / jnp.maximum(pooling.window_sums(_masked(ones, lengths, 0), axes), 1)
    return pack_windows(y.astype(x.dtype), lengths, axes[0])


def global_pool(x: Inputs, kind: str) -> Array:
    """Reduces an array or a `Padded` of shape `(batch, ..., features)` to `(batch, features)`.

    `kind` is `"mean"`, `"max"`, `"first"` or `"last"`. A sequence of length 0 gives zeros.

    >>> from jaxnn import pad
    >>> global_pool(pad([[[1.0], [3.0]], [[5.0]]]), "last").tolist()
    [[3.0], [5.0]]
    """
    checks.choice("kind", kind, _KINDS)
    x, lengths = unpack(x, None)
    each = math.prod(x.shape[2:-1])
    if not x.shape[1] * each:
        return jnp.zeros((x.shape[0], x.shape[-1]), x.dtype)
    entries = x.reshape(x.shape[0], x.shape[1] * each, x.shape[-1])
    count = (jnp.full(x.shape[0], x.shape[1]) if lengths is None else jnp.asarray(lengths)) * each
    if kind == "mean":
        total = upcast(entries).sum(axis=1)
        return (total / jnp.maximum(count, 1)[:, None].astype(total.dtype)).astype(x.dtype)
    if kind == "max":
        real = _masked(entries, None if lengths is None else count, -np.inf)
        top = jnp.take_along_axis(real, real.argmax(axis=1, keepdims=True), axis=1)[:, 0]
        return jnp.where(count[:, None] > 0, top, 0)
    if kind == "first" or lengths is None:
        return entries[:, 0 if kind == "first" else -1]
    return jnp.take_along_axis(entries, append_axes(jnp.maximum(count - 1, 0), 3), axis=1)[:, 0]


def _axes(
    window: Sizes, stride: Sizes | None, padding: Padding, rank: int
) -> tuple[WindowAxis, ...]:
    shape = windows.extent("window", window if isinstance(window, Sequence) else (window,) * rank)
    axes = windows.window_axes(shape, shape if stride is None else stride, padding)
    if any(axis.before >= axis.span for axis in axes):
        raise ValueError(f"padding={padding} would fill a whole window of {shape}. Use less.")
    return axes


def _operands(
    x: Inputs, window: Sizes, stride: Sizes | None, padding: Padding
) -> tuple[Array, AnyArray, tuple[WindowAxis, ...]]:
    rank = len(windows.extent("window", window)) if isinstance(window, Sequence) else None
    x, lengths = unpack(x, rank)
    axes = _axes(window, stride, padding, x.ndim - 2)
    windows.check_window_fits("window", axes, x.shape)
    return x, lengths, axes


def _masked(x: Array, lengths: AnyArray, fill: float) -> Array:
    return x if lengths is None else jnp.where(append_axes(steps_of(x, lengths), x.ndim), x, fill)


def _with_lengths_of(x: Inputs, y: Array) -> Inputs:
    return pack(y, x.lengths if padded.is_padded(x) else None)


class _Pool(SequenceLayer, _built_in=True):
    window: Sizes
    _: KW_ONLY
    stride: Sizes | None = None
    padding: Padding = "valid"

    def __post_init__(self) -> None:
        self._time()
        for name in ("window", "stride", "padding"):
            set_fields(self, **{name: windows.canonical(getattr(self, name))})

    def _time(self) -> WindowAxis:
        rank = max(np.size(sizes) for sizes in (self.window, self.stride or 1, self.padding))
        return _axes(self.window, self.stride, self.padding, rank)[0]

    def output_steps(self, real_steps: Array) -> Array | None:
        return windows.output_steps(real_steps, self._time())

    def _after_earlier_steps(
        self, carry: PyTree, x: Inputs, context: Context
    ) -> tuple[Array, Array, tuple[WindowAxis, ...], PyTree]:
        """The earlier and the new steps, which of them exist, the windows and the next carry."""
        new, lengths, (time, *others) = _operands(x, self.window, self.stride, self.padding)
        if time.after or not time.keeps_size:
            raise not_causal_error(self)
        both, latest = after_earlier_steps(new, lengths, carry and carry["inputs"], time.before)
        steps = (
            context.position[:, None] + np.arange(-time.before, new.shape[1], dtype=np.int32)[None]
        )
        exists = jnp.broadcast_to(append_axes(steps >= 0, both.ndim), (*both.shape[:-1], 1))
        return both, exists, (time._replace(before=0), *others), {"inputs": latest}

    def _limits_length(self) -> bool:
        return self._time().shortest > 1


class MaxPool(_Pool, _built_in=True):
    """The largest entry of each window of `(batch, *sizes, features)`. It has no params.

    Args:
        window: 1 to 3 sizes, such as `(2, 2)`. A single number holds for every axis.
        stride: The distance between windows. None is the window.
        padding: As in `Conv`. It never counts.

    Raises:
        ValueError: The inputs have another rank, or a sequence or an image is smaller than the
            window after padding.

    >>> MaxPool((2, 2)).apply({}, np.ones((5, 28, 28, 3))).shape
    (5, 14, 14, 3)
    """

    def traits(self) -> Traits:
        return Traits()

    def forward(self, params: Params, state: State, x: Inputs, context: Context) -> OutputsAndState:
        y = max_pool(context.padded(x), self.window, stride=self.stride, padding=self.padding)
        return context.unpadded(y), state

    def advance(
        self, params: Params, state: State, carry: PyTree, x: Inputs, context: Context
    ) -> tuple[Inputs, PyTree]:
        both, exists, axes, carry = self._after_earlier_steps(carry, context.padded(x), context)
        return _with_lengths_of(
            x, pooling.window_maxima(jnp.where(exists, both, -np.inf), axes)
        ), carry


class AvgPool(_Pool, _built_in=True):
    """The mean of each window, with the options of `MaxPool`. Padding never counts.

    >>> AvgPool((3,), stride=1, padding="same").apply({}, np.ones((1, 3, 1))).ravel().tolist()
    [1.0, 1.0, 1.0]
    """

    def traits(self) -> Traits:
        return Traits()

    def forward(self, params: Params, state: State, x: Inputs, context: Context) -> OutputsAndState:
        y = avg_pool(context.padded(x), self.window, stride=self.stride, padding=self.padding)
        return context.unpadded(y), state

    def advance(
        self, params: Params, state: State, carry: PyTree, x: Inputs, context: Context
    ) -> tuple[Inputs, PyTree]:
        both, exists, axes, carry = self._after_earlier_steps(carry, context.padded(x), context)
        total = pooling.window_sums(upcast(both), axes)
        y = total / pooling.window_sums(exists.astype(total.dtype), axes)
        return _with_lengths_of(x, y.astype(both.dtype)), carry


class GlobalPool(SequenceLayer, _built_in=True):
    """Reduces `(batch, ..., features)` to `(batch, features)`, over the real steps alone.

    Args:
        kind: `"mean"`, `"max"`, `"first"` or `"last"`. After a reverse `LSTM` or `GRU`, it is the
            first step that has seen the whole sequence.

    Raises:
        ValueError: The inputs have no axis between the batch and the features.

    >>> GlobalPool("mean").apply({}, np.ones((5, 7, 7, 3))).shape
    (5, 3)
    """

    kind: str

    def __post_init__(self) -> None:
        checks.choice("kind", self.kind, _KINDS)

    def output_steps(self, real_steps: Array) -> Array | None:
        return None

    def traits(self) -> Traits:
        return Traits()

    def forward(self, params: Params, state: State, x: Inputs, context: Context) -> OutputsAndState:
        return global_pool(context.padded(x), self.kind), state
