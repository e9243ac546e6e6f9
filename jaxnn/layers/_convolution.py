"""Convolution in one to three dimensions, with the channels last.

Inputs are arrays, or a `Padded`: sequences padded to one length, together with their true lengths.
The first spatial axis is then time. A `WindowAxis` describes how the kernel slides along one
spatial axis: its size, stride and dilation, and the padding `before` and `after` the input.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import KW_ONLY
from typing import get_args, overload

import jax.numpy as jnp
import numpy as np

from jaxnn._backend import convolution
from jaxnn._backend.eager import jit_eager_calls
from jaxnn._core import checks, windows
from jaxnn._core.arrays import append_axes
from jaxnn._core.padded import Padded
from jaxnn._core.types import (
    Array,
    ArrayLike,
    Inputs,
    OutputsAndState,
    ParamDict,
    Params,
    PyTree,
    State,
)
from jaxnn._core.windows import Padding, PaddingMode, Sizes, WindowAxis
from jaxnn._model.advancing import not_causal_error
from jaxnn._model.boundary import api_boundary
from jaxnn._model.context import Context
from jaxnn._model.fields import check_integer_fields, set_fields
from jaxnn._model.traits import Traits
from jaxnn.layers import _initializers as initializers
from jaxnn.layers._dense import add_bias, init_weight_and_bias, promote_dense_arguments
from jaxnn.layers._initializers import WeightInit
from jaxnn.layers._sequences import (
    Lengths,
    SequenceLayer,
    attach_window_lengths,
    prepend_history,
    split_lengths,
    with_lengths,
)


@api_boundary
def init_conv(
    key: Array,
    in_features: int | np.integer,
    out_features: int | np.integer,
    kernel: Sequence[int],
    *,
    groups: int = 1,
    weight_init: WeightInit = "he_normal",
    use_bias: bool = True,
) -> dict[str, Array]:
    """Creates the params of `conv`.

    Args:
        key: A random key.
        in_features: The number of input channels.
        out_features: The number of output channels.
        kernel: The kernel's size along 1 to 3 spatial axes, such as `(3,)` for sequences and
            `(3, 3)` for images.
        groups: The number of groups of channels that are convolved separately. Pass the same
            number to `conv`.
        weight_init: The weight's initializer, as in `init_dense`.
        use_bias: Whether to include a bias, which starts at zero.

    Returns:
        A dict with `weight` of shape `(*kernel, in // groups, out)` and, if `use_bias`, `bias` of
        shape `(out,)`.

    >>> params = init_conv(jax.random.key(0), 3, 16, (5, 5))
    >>> params["weight"].shape, params["bias"].shape
    ((5, 5, 3, 16), (16,))
    """
    inputs, outputs, groups = _check_channels(in_features, out_features, groups)
    shape = *windows.check_window_shape("kernel", kernel), inputs // groups, outputs
    weight_init = initializers.check_weight_init(weight_init)
    return init_weight_and_bias(key, shape, weight_init, checks.flag("use_bias", use_bias))


@overload
def conv(
    params: ParamDict,
    x: ArrayLike,
    *,
    stride: Sizes = 1,
    padding: Padding = "same",
    dilation: Sizes = 1,
    groups: int = 1,
    padding_mode: PaddingMode = "zeros",
) -> Array: ...
@overload
def conv(
    params: ParamDict,
    x: Padded,
    *,
    stride: Sizes = 1,
    padding: Padding = "same",
    dilation: Sizes = 1,
    groups: int = 1,
    padding_mode: PaddingMode = "zeros",
) -> Padded: ...
@jit_eager_calls(2)
def conv(
    params: ParamDict,
    x: ArrayLike | Padded,
    *,
    stride: Sizes = 1,
    padding: Padding = "same",
    dilation: Sizes = 1,
    groups: int = 1,
    padding_mode: PaddingMode = "zeros",
) -> Array | Padded:
    """Convolves `x` with a kernel and adds a bias. As in PyTorch, the kernel is not flipped.

    In one dimension, `y[t]` is `bias` plus the sum over `k` of
    `x[t * stride + k * dilation] @ weight[k]`, where `x` includes the padding.

    Args:
        params: `weight` of shape `(*kernel, in // groups, out)` and, optionally, `bias` of shape
            `(out,)`, as from `init_conv`.
        x: An array or a `Padded` of shape `(batch, *spatial, in)`.
        stride: The distance between windows: one number, or one per spatial axis.
        padding: `"same"`, `"valid"`, `"causal"`, a number for all sides, or for each spatial axis
            a number or a pair `(before, after)`, as in `Conv`.
        dilation: The distance between the kernel's elements.
        groups: The number of groups of channels that are convolved separately.
        padding_mode: What the padding holds: `"zeros"`, `"reflect"` or `"circular"`, as in `Conv`.

    Returns:
        Outputs of shape `(batch, *new_spatial, out)`, as a `Padded` if `x` is a `Padded`.

    >>> params = {"weight": np.ones((2, 1, 1))}  # Adds up two adjacent time steps.
    >>> x = np.array([1.0, 2.0, 4.0]).reshape(1, 3, 1)  # (batch, time, channels)
    >>> conv(params, x, padding="valid").ravel().tolist()
    [3.0, 6.0]
    >>> conv(params, x, padding="causal").ravel().tolist()
    [1.0, 3.0, 6.0]
    """
    checks.choice("padding_mode", padding_mode, get_args(PaddingMode))
    x, lengths, weight, bias = check_conv_arguments(params, x, groups)
    axes = windows.window_axes(weight.shape[:-2], stride, padding, dilation)
    windows.check_window_fits("kernel", axes, x.shape)

    y = add_bias(_pad_and_convolve(x, lengths, weight, axes, padding_mode), bias)
    # If `x` was a `Padded`, so is the result, with the lengths that the convolution gives.
    return attach_window_lengths(y, x, lengths, time=axes[0])


class ConvolutionBase(SequenceLayer):
    """Base class of `Conv` and `ConvTranspose`, with the fields that they share."""

    in_features: int
    out_features: int
    kernel: Sequence[int]
    _: KW_ONLY
    stride: Sizes = 1
    padding: Padding = "same"
    use_bias: bool = True
    weight_init: WeightInit = "he_normal"
    dilation: Sizes = 1
    groups: int = 1

    def __post_init__(self) -> None:
        set_fields(self, weight_init=initializers.check_weight_init(self.weight_init))
        check_integer_fields(self, "in_features", "out_features", "groups")
        _check_channels(self.in_features, self.out_features, self.groups)
        set_fields(self, kernel=windows.check_window_shape("kernel", self.kernel))
        self._window_axes()  # Raises if the stride, padding or dilation is invalid.
        set_fields(
            self,
            stride=windows.canonicalize_option(self.stride),
            padding=windows.canonicalize_option(self.padding),
            dilation=windows.canonicalize_option(self.dilation),
            use_bias=checks.flag("use_bias", self.use_bias),
        )

    def output_steps(self, real_steps: Array) -> Array | None:
        # Maps the `(batch, time)` mask of non-padding time steps from the inputs to the outputs.
        return windows.output_steps(real_steps, self._window_axes()[0])

    def _window_axes(self) -> tuple[WindowAxis, ...]:
        """Returns how the kernel slides along each spatial axis. The first axis is time."""
        raise NotImplementedError

    def _limits_length(self) -> bool:
        """Returns whether a non-empty sequence can be too short for the kernel."""
        return self._window_axes()[0].min_input_size > 1


class Conv(ConvolutionBase):
    """A convolution layer for sequences, images or volumes, with the channels last.

    It maps `(batch, *spatial, in_features)` to `(batch, *new_spatial, out_features)`. Its params
    are `weight` of shape `(*kernel, in_features // groups, out_features)` and `bias` of shape
    `(out_features,)`.

    Args:
        in_features: The number of input channels.
        out_features: The number of output channels.
        kernel: The kernel's size along 1 to 3 spatial axes, such as `(3,)` for sequences and
            `(3, 3)` for images.
        stride: The distance between windows: one number, or one per spatial axis.
        padding: How many positions to add around the inputs.

            - `"same"` gives outputs of size `ceil(size / stride)`. For a kernel that covers
              `span = (kernel - 1) * dilation + 1` positions, it adds `span - 1`. Of those,
              `min((span - 1) // 2, max(span - stride, 0))` go before the inputs, so that the last
              window reaches the end of the inputs.
            - `"causal"` is like `"same"`, but puts all padding of the first spatial axis before the
              inputs, so that no output depends on a later time step.
            - `"valid"` adds none.
            - A number adds that many on all sides.
            - A tuple has a number or a pair `(before, after)` for each spatial axis, such as
              `((1, 2), (0, 1))`.
        dilation: The distance between the kernel's elements.
        groups: The number of groups of channels that are convolved separately.
            `groups=in_features` gives a depthwise convolution.
        use_bias: Whether to add a bias, which starts at zero.
        weight_init: The weight's initializer, as in `init_dense`.
        padding_mode: What the padding holds. With two positions on each side of `a b c`, `"zeros"`
            gives `0 0 a b c 0 0`, `"reflect"` gives `c b a b c b a`, and `"circular"` gives
            `b c a b c a b`. Longer padding continues the pattern. Each sequence of a `Padded` is
            continued at its own end. Only zeros keep a layer causal.

    Raises:
        ValueError: The inputs have the wrong rank or number of channels, or a sequence or an image
            is smaller than the kernel even with `padding`. If a `Padded` has traced lengths, a
            sequence that is too short gives NaN instead.

    >>> layer = Conv(3, 16, (3, 3), stride=2)
    >>> params = layer.init(jax.random.key(0))
    >>> layer.apply(params, np.ones((5, 7, 8, 3))).shape  # (batch, height, width, channels)
    (5, 4, 4, 16)
    """

    _: KW_ONLY
    padding_mode: PaddingMode = "zeros"

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.choice("padding_mode", self.padding_mode, get_args(PaddingMode))

    def init(self, key: Array) -> Params:
        sizes = self.in_features, self.out_features, self.kernel
        return init_conv(
            key, *sizes, groups=self.groups, weight_init=self.weight_init, use_bias=self.use_bias
        )

    def traits(self) -> Traits:
        return Traits()  # The default traits declare that examples are computed independently.

    def forward(self, params: Params, state: State, x: Inputs, context: Context) -> OutputsAndState:
        # `x` arrives as a plain array. The context attaches any lengths, and removes them again.
        y = conv(
            params,
            context.padded(x),
            stride=self.stride,
            padding=self.padding,
            dilation=self.dilation,
            groups=self.groups,
            padding_mode=self.padding_mode,
        )
        return context.unpadded(y), state

    def advance(
        self, params: Params, state: State, carry: PyTree, x: Inputs, context: Context
    ) -> tuple[Inputs, PyTree]:
        # Continues a sequence with the new time steps `x`, as generation does. `carry` holds the
        # previous call's last inputs, which replace the zeros that padding would put before `x`.
        time, *other_axes = self._window_axes()
        if time.after or not time.keeps_size:  # Needs no lookahead, and one output per input.
            raise not_causal_error(self)
        if time.before and self.padding_mode != "zeros":  # The padding copies later time steps.
            raise not_causal_error(self)
        x, lengths, weight, bias = check_conv_arguments(params, context.padded(x), self.groups)
        history = None if carry is None else carry["inputs"]
        x, new_history = prepend_history(x, lengths, history, time.before)
        axes = time._replace(before=0), *other_axes
        y = add_bias(_pad_and_convolve(x, None, weight, axes, self.padding_mode), bias)
        new_carry = {"inputs": new_history} if time.before else None
        return context.unpadded(with_lengths(y, lengths)), new_carry

    def _window_axes(self) -> tuple[WindowAxis, ...]:
        return windows.window_axes(tuple(self.kernel), self.stride, self.padding, self.dilation)


def check_conv_arguments(
    params: ParamDict, x: ArrayLike | Padded, groups: int, *, transposed: bool = False
) -> tuple[Array, Lengths, Array, Array | None]:
    """Checks shapes, and returns `(x, lengths, weight, bias)` with the floats in a common dtype."""
    checks.dict_keys("params", params, ["weight"], optional=["bias"])
    shape, groups = np.shape(params["weight"]), checks.integer("groups", groups)
    if not 3 <= len(shape) <= 5 or shape[-2 if transposed else -1] % groups:
        channels = "in, out // groups" if transposed else "in // groups, out"
        raise ValueError(
            f"weight must have shape (*kernel, {channels}), with 1 to 3 sizes in the kernel, and "
            f"in and out multiples of groups={groups}, but has shape {shape}."
        )
    x, lengths = split_lengths(x, spatial_ndim=len(shape) - 2)
    checks.feature_count(x.shape, shape[-2] if transposed else shape[-2] * groups)
    x, weight, bias = promote_dense_arguments(params, x)
    return x, lengths, weight, bias


def _check_channels(in_features: object, out_features: object, groups: int) -> tuple[int, int, int]:
    """Checks that the channels divide into groups, and returns the arguments as Python ints."""
    inputs = checks.integer("in_features", in_features)
    outputs = checks.integer("out_features", out_features)
    groups = checks.integer("groups", groups)
    checks.divides("groups", groups, "in_features", inputs)
    checks.divides("groups", groups, "out_features", outputs)
    return inputs, outputs, groups


def _pad_and_convolve(
    x: Array, lengths: Lengths, weight: Array, axes: tuple[WindowAxis, ...], mode: PaddingMode
) -> Array:
    """Convolves `x`, which has zeros past each length, with the padding that `axes` asks for."""
    if mode == "zeros":
        return convolution.convolve(x, weight, axes)
    pads = [(axis.before, axis.after) for axis in axes]
    if lengths is not None:
        x, pads[0] = _pad_each_sequence(x, jnp.asarray(lengths), axes[0], mode), (0, 0)
    x = jnp.pad(x, [(0, 0), *pads, (0, 0)], "wrap" if mode == "circular" else "reflect")
    return convolution.convolve(x, weight, tuple(axis._replace(before=0, after=0) for axis in axes))


def _pad_each_sequence(x: Array, lengths: Array, time: WindowAxis, mode: PaddingMode) -> Array:
    """Pads the time axis by reflecting or repeating each sequence at its own end."""
    steps = np.arange(-time.before, x.shape[1] + time.after, dtype=np.int32)[None]
    # Reflecting `a b c` repeats `a b c b`.
    period = jnp.maximum(lengths if mode == "circular" else 2 * lengths - 2, 1)[:, None]
    phase = jnp.mod(steps, period)
    sources = phase if mode == "circular" else jnp.minimum(phase, period - phase)
    return jnp.take_along_axis(x, append_axes(sources, x.ndim), axis=1)
