"""Max and average pooling over sliding windows, and global pooling, with the channels last.

Inputs are arrays, or a `Padded`: sequences padded to one length, together with their true lengths.
Neither that padding nor the padding added by the `padding` option enters a maximum or a mean. A
`WindowAxis` describes how the window slides along one spatial axis: its size and stride, and the
padding added `before` and `after` the input. For sequences, the first spatial axis is time.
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
    x: ArrayLike, window: Sizes, *, stride: Sizes | None = None, padding: Padding = "valid"
) -> Array: ...
@overload
def max_pool(
    x: Padded, window: Sizes, *, stride: Sizes | None = None, padding: Padding = "valid"
) -> Padded: ...
def max_pool(
    x: ArrayLike | Padded, window: Sizes, *, stride: Sizes | None = None, padding: Padding = "valid"
) -> Array | Padded:
    """Returns the maximum of each sliding window. In a tie, the first element gets the gradient.

    Args:
        x: An array or a `Padded` of shape `(batch, *spatial, features)`.
        window: The window's size: one number, or one per spatial axis.
        stride: The distance between windows. None uses the window's size.
        padding: `"valid"`, `"same"`, `"causal"`, or a number of positions for both sides. `Conv`
            describes each choice. The added positions are never the maximum.

    Returns:
        Outputs of shape `(batch, *new_spatial, features)`, as a `Padded` if `x` is a `Padded`.

    >>> max_pool(np.array([[[-1.0], [-2.0], [-3.0]]]), (2,), padding="same").ravel().tolist()
    [-1.0, -3.0]
    """
    x, lengths, axes = _check_arguments(x, window, stride, padding)
    y = pooling.window_maxima(_fill_padding(x, lengths, -np.inf), axes)
    return attach_window_lengths(y, x, lengths, time=axes[0])


@overload
def avg_pool(
    x: ArrayLike, window: Sizes, *, stride: Sizes | None = None, padding: Padding = "valid"
) -> Array: ...
@overload
def avg_pool(
    x: Padded, window: Sizes, *, stride: Sizes | None = None, padding: Padding = "valid"
) -> Padded: ...
def avg_pool(
    x: ArrayLike | Padded, window: Sizes, *, stride: Sizes | None = None, padding: Padding = "valid"
) -> Array | Padded:
    """Returns the mean of each sliding window, leaving any padding out of the mean.

    Args:
        x: An array or a `Padded` of shape `(batch, *spatial, features)`.
        window: The window's size: one number, or one per spatial axis.
        stride: The distance between windows. None uses the window's size.
        padding: `"valid"`, `"same"`, `"causal"`, or a number of positions for both sides. `Conv`
            describes each choice.

    Returns:
        Outputs of shape `(batch, *new_spatial, features)`, as a `Padded` if `x` is a `Padded`.

    >>> avg_pool(np.array([[[1.0], [2.0], [4.0]]]), (2,), padding="same").ravel().tolist()
    [1.5, 4.0]
    """
    x, lengths, axes = _check_arguments(x, window, stride, padding)
    sums = pooling.window_sums(upcast(x), axes)
    # Pooling an array of ones counts the elements of each window that are not padding.
    batch = 1 if lengths is None else x.shape[0]
    ones = jnp.ones((batch, *x.shape[1:-1], 1), sums.dtype)
    counts = pooling.window_sums(_fill_padding(ones, lengths, 0), axes)
    y = sums / jnp.maximum(counts, 1)
    return attach_window_lengths(y.astype(x.dtype), x, lengths, time=axes[0])


class _Pool(SequenceLayer):
    """Base class of `MaxPool` and `AvgPool`, with the fields and window logic that they share."""

    window: Sizes
    _: KW_ONLY
    stride: Sizes | None = None
    padding: Padding = "valid"

    def __post_init__(self) -> None:
        self._time_axis()  # Raises if the window, stride or padding is invalid.
        for name in ("window", "stride", "padding"):
            set_fields(self, **{name: windows.canonicalize_option(getattr(self, name))})

    def output_steps(self, real_steps: Array) -> Array | None:
        # Maps the `(batch, time)` mask of non-padding time steps from the inputs to the outputs.
        return windows.output_steps(real_steps, self._time_axis())

    def _time_axis(self) -> WindowAxis:
        """Returns how the window slides along the first spatial axis."""
        # There is no input here, so the number of spatial axes comes from the longest option.
        options = self.window, self.stride or 1, self.padding
        spatial_ndim = max(np.size(option) for option in options)
        return _make_window_axes(self.window, self.stride, self.padding, spatial_ndim)[0]

    def _prepare_advance(
        self, carry: PyTree, x: Array | Padded, context: Context
    ) -> tuple[Array, Array, tuple[WindowAxis, ...], PyTree]:
        """Sets up `advance`, which continues a sequence with new time steps, as generation does.

        Args:
            carry: The previous call's last inputs, under `"inputs"`, or None on the first call.
            x: The new time steps.
            context: Its `position` is the number of time steps that each sequence already has.

        Returns:
            The earlier and the new time steps concatenated, a mask that is False at positions
            before the start of a sequence, the window axes to pool with, and the next carry.
        """
        new_steps, lengths, axes = _check_arguments(x, self.window, self.stride, self.padding)
        time, *other_axes = axes
        if time.after or not time.keeps_size:  # Needs no lookahead, and one output per input.
            raise not_causal_error(self)
        history = None if carry is None else carry["inputs"]
        extended, new_history = prepend_history(new_steps, lengths, history, time.before)
        offsets = np.arange(-time.before, new_steps.shape[1], dtype=np.int32)
        positions = context.position[:, None] + offsets[None]
        mask = append_axes(positions >= 0, extended.ndim)
        mask = jnp.broadcast_to(mask, (*extended.shape[:-1], 1))
        return extended, mask, (time._replace(before=0), *other_axes), {"inputs": new_history}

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
        padding: `"valid"`, `"same"`, `"causal"`, or a number of positions for both sides. `Conv`
            describes each choice. The added positions are never the maximum.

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
        y = max_pool(context.padded(x), self.window, stride=self.stride, padding=self.padding)
        return context.unpadded(y), state

    def advance(
        self, params: Params, state: State, carry: PyTree, x: Inputs, context: Context
    ) -> tuple[Inputs, PyTree]:
        extended, mask, axes, carry = self._prepare_advance(carry, context.padded(x), context)
        y = pooling.window_maxima(jnp.where(mask, extended, -np.inf), axes)
        return _copy_lengths(x, y), carry


class AvgPool(_Pool):
    """A layer that takes the mean of each sliding window. It has no params.

    It maps `(batch, *spatial, features)` to `(batch, *new_spatial, features)`.

    Args:
        window: The window's size along 1 to 3 spatial axes, such as `(2, 2)`. A single number
            applies to every spatial axis.
        stride: The distance between windows. None uses the window's size.
        padding: `"valid"`, `"same"`, `"causal"`, or a number of positions for both sides. `Conv`
            describes each choice. The added positions are left out of the mean.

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
        extended, mask, axes, carry = self._prepare_advance(carry, context.padded(x), context)
        sums = pooling.window_sums(upcast(extended), axes)
        y = sums / pooling.window_sums(mask.astype(sums.dtype), axes)
        return _copy_lengths(x, y.astype(extended.dtype)), carry


def global_pool(x: ArrayLike | Padded, kind: PoolKind) -> Array:
    """Reduces all time steps or pixels of each example to one feature vector.

    Args:
        x: An array or a `Padded` of shape `(batch, ..., features)`. Padding is ignored.
        kind: `"mean"` or `"max"` of all positions, or the `"first"` or `"last"` position.

    Returns:
        An array of shape `(batch, features)`. A sequence of length 0 gives zeros.

    >>> from jaxnn import pad
    >>> global_pool(pad([[[1.0], [3.0]], [[5.0]]]), "last").tolist()
    [[3.0], [5.0]]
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
    x: ArrayLike | Padded, window: Sizes, stride: Sizes | None, padding: Padding
) -> tuple[Array, Lengths, tuple[WindowAxis, ...]]:
    """Checks the arguments, and returns `x` as a float array, its lengths and the window axes."""
    spatial_ndim = (
        len(windows.check_window_shape("window", window)) if isinstance(window, Sequence) else None
    )
    x, lengths = split_lengths(x, spatial_ndim)
    axes = _make_window_axes(window, stride, padding, x.ndim - 2)
    windows.check_window_fits("window", axes, x.shape)
    return x, lengths, axes


def _make_window_axes(
    window: Sizes, stride: Sizes | None, padding: Padding, spatial_ndim: int
) -> tuple[WindowAxis, ...]:
    """Checks the pooling options, and returns a `WindowAxis` for each spatial axis."""
    if not isinstance(window, Sequence):
        window = (window,) * spatial_ndim
    shape = windows.check_window_shape("window", window)
    axes = windows.window_axes(shape, shape if stride is None else stride, padding)
    if any(axis.before >= axis.span for axis in axes):
        raise ValueError(
            f"padding={padding} would fill a whole window of {shape}. Use less padding."
        )
    return axes


def _fill_padding(x: Array, lengths: Lengths, value: float) -> Array:
    """Returns `x` with `value` at the time steps past each sequence's length."""
    if lengths is None:
        return x
    return jnp.where(append_axes(Padded(x, lengths).real_steps, x.ndim), x, value)


def _copy_lengths(x: Array | Padded, y: Array) -> Array | Padded:
    """Returns `y` as a `Padded` with the lengths of `x`, or unchanged if `x` is a plain array."""
    return with_lengths(y, x.lengths if isinstance(x, Padded) else None)
