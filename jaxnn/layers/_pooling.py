"""Max and average pooling over sliding windows, and global pooling, with the channels last.

Inputs are arrays, or a `Padded`: sequences padded to one length, together with their true lengths.
Each sequence gives the outputs that it would give alone. A `WindowAxis` describes how the window
slides along one spatial axis: its size and stride, and the padding added `before` and `after` the
input. For sequences, the first spatial axis is time.
`attach_window_lengths` computes the outputs' lengths, and returns a `Padded` if there are any.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY
from typing import Literal, TypeAlias, get_args, overload

import jax.numpy as jnp
import numpy as np

from jaxnn._backend import pooling
from jaxnn._backend.eager import jit_eager_calls
from jaxnn._core import checks, padded, windows
from jaxnn._core.arrays import append_axes, is_concrete, upcast
from jaxnn._core.padded import Padded
from jaxnn._core.types import Array, ArrayLike, Inputs, OutputsAndState, Params, PyTree, State
from jaxnn._core.windows import Padding, Sizes, WindowAxis
from jaxnn._model.advancing import not_causal_error
from jaxnn._model.context import Context
from jaxnn._model.fields import set_fields
from jaxnn._model.traits import Traits
from jaxnn.layers._sequences import (
    Lengths,
    SequenceLayer,
    attach_window_lengths,
    prepend_history,
    split_lengths,
    with_lengths,
)

PoolKind: TypeAlias = Literal["mean", "max", "first", "last"]


@overload
def max_pool(
    x: ArrayLike,
    window: Sizes,
    *,
    stride: Sizes | None = None,
    padding: Padding = "valid",
    ceil_mode: bool = False,
) -> Array: ...
@overload
def max_pool(
    x: Padded,
    window: Sizes,
    *,
    stride: Sizes | None = None,
    padding: Padding = "valid",
    ceil_mode: bool = False,
) -> Padded: ...
@jit_eager_calls(1)
def max_pool(
    x: ArrayLike | Padded,
    window: Sizes,
    *,
    stride: Sizes | None = None,
    padding: Padding = "valid",
    ceil_mode: bool = False,
) -> Array | Padded:
    """Returns the maximum of each sliding window. In a tie, the first element gets the gradient.

    Args:
        x: An array or a `Padded` of shape `(batch, *spatial, features)`.
        window: The window's size: one number, or one per spatial axis.
        stride: The distance between windows. None uses the window's size.
        padding: `"valid"`, `"same"`, `"causal"`, a number for all sides, or for each spatial axis
            a number or a pair `(before, after)`, as in `Conv`. The added positions are never the
            maximum.
        ceil_mode: Whether to keep a last window that runs past the end, as in `MaxPool`.

    Returns:
        Outputs of shape `(batch, *new_spatial, features)`, as a `Padded` if `x` is a `Padded`.

    >>> x = np.array([1.0, 3.0, 2.0, 6.0]).reshape(1, 4, 1)  # (batch, time, features)
    >>> max_pool(x, 2).ravel().tolist()
    [3.0, 6.0]
    """
    x, lengths, axes = _check_arguments(x, window, stride, padding, ceil_mode)
    y = pooling.window_maxima(_fill_padding(x, lengths, -np.inf), axes)
    return attach_window_lengths(y, x, lengths, time=axes[0])


@overload
def avg_pool(
    x: ArrayLike,
    window: Sizes,
    *,
    stride: Sizes | None = None,
    padding: Padding = "valid",
    ceil_mode: bool = False,
    count_include_pad: bool = False,
) -> Array: ...
@overload
def avg_pool(
    x: Padded,
    window: Sizes,
    *,
    stride: Sizes | None = None,
    padding: Padding = "valid",
    ceil_mode: bool = False,
    count_include_pad: bool = False,
) -> Padded: ...
@jit_eager_calls(1)
def avg_pool(
    x: ArrayLike | Padded,
    window: Sizes,
    *,
    stride: Sizes | None = None,
    padding: Padding = "valid",
    ceil_mode: bool = False,
    count_include_pad: bool = False,
) -> Array | Padded:
    """Returns the mean of each sliding window. By default, padding is left out of the mean.

    Args:
        x: An array or a `Padded` of shape `(batch, *spatial, features)`.
        window: The window's size: one number, or one per spatial axis.
        stride: The distance between windows. None uses the window's size.
        padding: `"valid"`, `"same"`, `"causal"`, a number for all sides, or for each spatial axis
            a number or a pair `(before, after)`, as in `Conv`.
        ceil_mode: Whether to keep a last window that runs past the end, as in `MaxPool`.
        count_include_pad: Whether the positions that `padding` adds count as zeros in the mean.
            Positions beyond them, which only `ceil_mode` reaches, never count.

    Returns:
        Outputs of shape `(batch, *new_spatial, features)`, as a `Padded` if `x` is a `Padded`.

    >>> x = np.array([1.0, 3.0, 2.0, 6.0]).reshape(1, 4, 1)  # (batch, time, features)
    >>> avg_pool(x, 2).ravel().tolist()
    [2.0, 4.0]
    """
    x, lengths, axes = _check_arguments(x, window, stride, padding, ceil_mode)
    end = x.shape[1] if lengths is None else append_axes(jnp.asarray(lengths), x.ndim)
    y = _window_means(x, axes, checks.flag("count_include_pad", count_include_pad), 0, end)
    return attach_window_lengths(y, x, lengths, time=axes[0])


class _Pool(SequenceLayer):
    """Base class of `MaxPool` and `AvgPool`, with the fields and window logic that they share."""

    window: Sizes
    _: KW_ONLY
    stride: Sizes | None = None
    padding: Padding = "valid"
    ceil_mode: bool = False

    def __post_init__(self) -> None:
        self._time_axis()  # Raises if the window, stride or padding is invalid.
        for name in ("window", "stride", "padding"):
            set_fields(self, **{name: windows.canonicalize_option(getattr(self, name))})
        set_fields(self, ceil_mode=checks.flag("ceil_mode", self.ceil_mode))

    def output_steps(self, real_steps: Array) -> Array | None:
        # Maps the `(batch, time)` mask of non-padding time steps from the inputs to the outputs.
        return windows.output_steps(real_steps, self._time_axis())

    def _time_axis(self) -> WindowAxis:
        """Returns how the window slides along the first spatial axis."""
        # There is no input here, so the number of spatial axes comes from an option with one entry
        # per axis.
        options = self.window, self.stride, self.padding
        per_axis = [o for o in options if isinstance(o, Sequence) and not isinstance(o, str)]
        return _make_window_axes(*options, self.ceil_mode, len(per_axis[0]) if per_axis else 1)[0]

    def _prepare_advance(
        self, carry: PyTree, x: Array | Padded, context: Context
    ) -> tuple[Array, Array, tuple[WindowAxis, ...], PyTree]:
        """Sets up `advance`, which continues a sequence with new time steps, as generation does.

        Args:
            carry: The previous call's last inputs, under `"inputs"`, or None on the first call.
            x: The new time steps.
            context: Its `position` is the number of time steps that each sequence already has.

        Returns:
            The earlier and the new time steps concatenated, the index among them at which each
            sequence starts, of shape `(batch, 1, ...)`, the window axes, and the next carry.
        """
        options = self.window, self.stride, self.padding, self.ceil_mode
        new_steps, lengths, (time, *other_axes) = _check_arguments(x, *options)
        if time.after or not time.keeps_size:  # Needs no lookahead, and one output per input.
            raise not_causal_error(self)
        history = None if carry is None else carry["inputs"]
        extended, new_history = prepend_history(new_steps, lengths, history, time.before)
        start = append_axes(time.before - context.position, extended.ndim)
        return extended, start, (time._replace(before=0), *other_axes), {"inputs": new_history}

    def _limits_length(self) -> bool:
        """Returns whether a non-empty sequence can be too short for the window."""
        return self._time_axis().min_input_size > 1


class MaxPool(_Pool):
    """A layer that takes the maximum of each sliding window. It has no params.

    It maps `(batch, *spatial, features)` to `(batch, *new_spatial, features)`.

    Args:
        window: The window's size along 1 to 3 spatial axes, such as `(2, 2)`. A single number
            applies to every spatial axis.
        stride: The distance between windows. None uses the window's size.
        padding: `"valid"`, `"same"`, `"causal"`, a number for all sides, or for each spatial axis
            a number or a pair `(before, after)`, as in `Conv`. The added positions are never the
            maximum. If `window` is a single number, `((1, 2),)` uses one pair for every axis, and
            `("causal", (1, 2))` uses it for every axis after a causal first one.
        ceil_mode: Whether to round the output size up, by keeping a last window that runs past the
            end of the padding. As in PyTorch, a window must start before the end of the inputs.
            `"same"` and `"causal"` round up already, so they are not affected.

    Raises:
        ValueError: The inputs have the wrong rank, or a sequence or an image is smaller than the
            window even with `padding`.

    >>> MaxPool((2, 2)).apply({}, np.ones((5, 28, 28, 3))).shape
    (5, 14, 14, 3)
    """

    def traits(self) -> Traits:
        return Traits()  # The default traits declare that examples are computed independently.

    def forward(self, params: Params, state: State, x: Inputs, context: Context) -> OutputsAndState:
        # `x` arrives as a plain array. The context attaches any lengths, and removes them again.
        y = max_pool(
            context.padded(x),
            self.window,
            stride=self.stride,
            padding=self.padding,
            ceil_mode=self.ceil_mode,
        )
        return context.unpadded(y), state

    def advance(
        self, params: Params, state: State, carry: PyTree, x: Inputs, context: Context
    ) -> tuple[Inputs, PyTree]:
        extended, start, axes, carry = self._prepare_advance(carry, context.padded(x), context)
        has_started = _indices_along(extended, axis=1) >= start
        y = pooling.window_maxima(jnp.where(has_started, extended, -np.inf), axes)
        return _copy_lengths(x, y), carry


class AvgPool(_Pool):
    """A layer that takes the mean of each sliding window. It has no params.

    It maps `(batch, *spatial, features)` to `(batch, *new_spatial, features)`.

    Args:
        window: The window's size along 1 to 3 spatial axes, such as `(2, 2)`. A single number
            applies to every spatial axis.
        stride: The distance between windows. None uses the window's size.
        padding: `"valid"`, `"same"`, `"causal"`, a number for all sides, or for each spatial axis
            a number or a pair `(before, after)`, as in `Conv`.
        ceil_mode: Whether to keep a last window that runs past the end, as in `MaxPool`.
        count_include_pad: Whether the positions that `padding` adds count as zeros in the mean.
            Positions beyond them, which only `ceil_mode` reaches, never count.

    >>> AvgPool((2, 2)).apply({}, np.ones((5, 28, 28, 3))).shape
    (5, 14, 14, 3)
    """

    _: KW_ONLY
    count_include_pad: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        set_fields(self, count_include_pad=checks.flag("count_include_pad", self.count_include_pad))

    def traits(self) -> Traits:
        return Traits()

    def forward(self, params: Params, state: State, x: Inputs, context: Context) -> OutputsAndState:
        y = avg_pool(
            context.padded(x),
            self.window,
            stride=self.stride,
            padding=self.padding,
            ceil_mode=self.ceil_mode,
            count_include_pad=self.count_include_pad,
        )
        return context.unpadded(y), state

    def advance(
        self, params: Params, state: State, carry: PyTree, x: Inputs, context: Context
    ) -> tuple[Inputs, PyTree]:
        extended, start, axes, carry = self._prepare_advance(carry, context.padded(x), context)
        y = _window_means(extended, axes, self.count_include_pad, start, extended.shape[1])
        return _copy_lengths(x, y), carry


@jit_eager_calls(1)
def global_pool(x: ArrayLike | Padded, kind: PoolKind) -> Array:
    """Reduces all time steps or pixels of each example to one feature vector.

    Args:
        x: An array or a `Padded` of shape `(batch, ..., features)`. Padding is ignored.
        kind: `"mean"` or `"max"` of all positions, or the `"first"` or `"last"` position.

    Returns:
        An array of shape `(batch, features)`. A sequence of length 0 gives zeros.

    >>> from jaxnn import pad
    >>> sequences = pad([[[1.0], [3.0]], [[5.0]]])  # Lengths 2 and 1, with one feature.
    >>> global_pool(sequences, "mean").tolist()
    [[2.0], [5.0]]
    """
    checks.choice("kind", kind, get_args(PoolKind))
    x, lengths = split_lengths(x, spatial_ndim=None)  # The padding now holds zeros.
    y = _pool_positions(x, lengths, kind)
    if is_concrete(lengths):  # `split_lengths` has checked them, or there are none.
        return y
    return padded.nan_rows(y, padded.is_bad_length(lengths, x.shape[1]))


def _pool_positions(x: Array, lengths: Lengths, kind: PoolKind) -> Array:
    """Computes `global_pool` for an array with zeros in its padding."""
    batch, time, features = x.shape[0], x.shape[1], x.shape[-1]
    positions_per_step = math.prod(x.shape[2:-1])  # 1 for a sequence, and the width for an image.
    if not time * positions_per_step:
        return jnp.zeros((batch, features), x.dtype)
    x = x.reshape(batch, time * positions_per_step, features)
    num_steps = jnp.full(batch, time) if lengths is None else jnp.asarray(lengths)
    counts = num_steps * positions_per_step

    if kind == "mean":
        sums = upcast(x).sum(axis=1)
        return (sums / jnp.maximum(counts, 1)[:, None].astype(sums.dtype)).astype(x.dtype)
    if kind == "max":
        x = _fill_padding(x, None if lengths is None else counts, -np.inf)
        # Unlike `max`, indexing by `argmax` gives the entire gradient to the first of any ties.
        maxima = jnp.take_along_axis(x, x.argmax(axis=1, keepdims=True), axis=1)[:, 0]
        return jnp.where(counts[:, None] > 0, maxima, 0)
    if kind == "first":
        return x[:, 0]
    if lengths is None:
        return x[:, -1]
    last_index = jnp.maximum(counts - 1, 0)
    return jnp.take_along_axis(x, append_axes(last_index, 3), axis=1)[:, 0]


class GlobalPool(SequenceLayer):
    """A layer that reduces `(batch, ..., features)` to `(batch, features)`, ignoring any padding.

    Args:
        kind: `"mean"` or `"max"` of all positions, or the `"first"` or `"last"` position. After an
            `LSTM` or `GRU` that runs in reverse, use `"first"`, since the output at the first time
            step has seen the entire sequence.

    Raises:
        ValueError: The inputs have no axis between the batch and the features.

    >>> GlobalPool("mean").apply({}, np.ones((5, 7, 7, 3))).shape
    (5, 3)
    """

    kind: PoolKind

    def __post_init__(self) -> None:
        checks.choice("kind", self.kind, get_args(PoolKind))

    def traits(self) -> Traits:
        return Traits()

    def forward(self, params: Params, state: State, x: Inputs, context: Context) -> OutputsAndState:
        return global_pool(context.padded(x), self.kind), state

    def output_steps(self, real_steps: Array) -> Array | None:
        return None  # The outputs have no time axis.


def _check_arguments(
    x: ArrayLike | Padded, window: Sizes, stride: Sizes | None, padding: Padding, ceil_mode: bool
) -> tuple[Array, Lengths, tuple[WindowAxis, ...]]:
    """Checks the arguments, and returns `x` as a float array, its lengths and the window axes."""
    spatial_ndim = (
        len(windows.check_window_shape("window", window)) if isinstance(window, Sequence) else None
    )
    x, lengths = split_lengths(x, spatial_ndim)
    axes = _make_window_axes(window, stride, padding, ceil_mode, x.ndim - 2)
    windows.check_window_fits("window", axes, x.shape)
    return x, lengths, axes


def _make_window_axes(
    window: Sizes, stride: Sizes | None, padding: Padding, ceil_mode: bool, spatial_ndim: int
) -> tuple[WindowAxis, ...]:
    """Checks the pooling options, and returns a `WindowAxis` for each spatial axis."""
    if not isinstance(window, Sequence):
        match padding:  # One pair may stand for any number of axes, as the window's size does.
            case [[before, after]]:
                padding = ((before, after),) * spatial_ndim
            case ["causal", [before, after]]:
                time = checks.integer("window", window) - 1, 0
                padding = time, *((before, after),) * (spatial_ndim - 1)
        window = (window,) * spatial_ndim
    shape = windows.check_window_shape("window", window)
    axes = windows.window_axes(shape, shape if stride is None else stride, padding)
    if any(max(axis.before, axis.after) >= axis.span for axis in axes):
        raise ValueError(
            f"padding={padding} would fill a whole window of {shape}. Use less padding."
        )
    if checks.flag("ceil_mode", ceil_mode) and padding not in ("same", "causal"):
        return tuple(map(_round_up, axes))
    return axes


def _round_up(axis: WindowAxis) -> WindowAxis:
    """Extends the end of an axis so that a partial window fits, if it starts within the inputs."""
    after = min(axis.after + axis.stride - 1, axis.span - 1)
    return axis._replace(after=after, overhang=after - axis.after)


def _window_means(
    x: Array, axes: Sequence[WindowAxis], include_pad: bool, start: Array | int, end: Array | int
) -> Array:
    """Returns each window's mean. The time steps outside `range(start, end)` must hold zeros."""
    sums = pooling.window_sums(upcast(x), axes)
    bounds = [(start, end), *((0, size) for size in x.shape[2:-1])]
    counts = []  # For each spatial axis, how many of each window's positions count.
    for i, (axis, (low, high)) in enumerate(zip(axes, bounds, strict=True), 1):
        if include_pad:
            low, high = -axis.before, high + axis.after - axis.overhang
        first = _indices_along(sums, axis=i) * axis.stride - axis.before
        count = jnp.minimum(first + axis.span, high) - jnp.maximum(first, low)
        counts.append(jnp.maximum(count, 1).astype(sums.dtype))
    return (sums / math.prod(counts)).astype(x.dtype)


def _indices_along(x: Array, axis: int) -> np.ndarray:
    """Returns 0, 1, 2 and so on along one axis of `x`, in a shape that broadcasts with `x`."""
    other_axes = [i for i in range(x.ndim) if i != axis]
    return np.expand_dims(np.arange(x.shape[axis], dtype=np.int32), other_axes)


def _fill_padding(x: Array, lengths: Lengths, value: float) -> Array:
    """Returns `x` with `value` at the time steps past each sequence's length."""
    if lengths is None:
        return x
    return jnp.where(append_axes(Padded(x, lengths).real_steps, x.ndim), x, value)


def _copy_lengths(x: Array | Padded, y: Array) -> Array | Padded:
    """Returns `y` as a `Padded` with the lengths of `x`, or unchanged if `x` is a plain array."""
    return with_lengths(y, x.lengths if isinstance(x, Padded) else None)
