"""Convolution in one to three dimensions, with the channels last.

Inputs are arrays, or a `Padded`: sequences padded to one length, together with their true lengths.
The first spatial axis is then time. A `WindowAxis` describes how the kernel slides along one
spatial axis: its size, stride and dilation, and the zeros added `before` and `after` the input.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import KW_ONLY
from typing import overload

import numpy as np

from jaxnn._backend import convolution
from jaxnn._core import checks, windows
from jaxnn._core.padded import Padded
from jaxnn._core.types import (
    Array,
    ArrayLike,
    Inputs,
    OutputsAndState,
    ParamDict,
    Params,
    PyTree,
    Shape,
    State,
)
from jaxnn._core.windows import Padding, Sizes, WindowAxis
from jaxnn._model.advancing import not_causal_error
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


@overload
def conv(
    params: ParamDict,
    x: ArrayLike,
    *,
    stride: Sizes = 1,
    padding: Padding = "same",
    dilation: Sizes = 1,
    groups: int = 1,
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
) -> Padded: ...
def conv(
    params: ParamDict,
    x: ArrayLike | Padded,
    *,
    stride: Sizes = 1,
    padding: Padding = "same",
    dilation: Sizes = 1,
    groups: int = 1,
) -> Array | Padded:
    """Convolves `x` with a kernel and adds a bias. As in PyTorch, the kernel is not flipped.

    In one dimension, `y[t]` is `bias` plus the sum over `k` of
    `x[t * stride + k * dilation] @ weight[k]`, where `x` includes the zeros that `padding` adds.

    Args:
        params: `weight` of shape `(*kernel, in // groups, out)` and, optionally, `bias` of shape
            `(out,)`.
        x: An array or a `Padded` of shape `(batch, *spatial, in)`.
        stride: The distance between windows: one number, or one per spatial axis.
        padding: `"same"`, `"valid"`, `"causal"`, or a number of zeros for both sides. `Conv`
            describes each choice.
        dilation: The distance between the kernel's elements.
        groups: The number of groups of channels that are convolved separately.

    Returns:
        Outputs of shape `(batch, *new_spatial, out)`, as a `Padded` if `x` is a `Padded`.

    >>> conv({"weight": np.ones((2, 1, 1))}, [[[1.0], [2.0]]], padding="causal").tolist()
    [[[1.0], [3.0]]]
    """
    x, lengths, weight, bias = check_conv_arguments(params, x, checks.integer("groups", groups))
    axes = windows.window_axes(weight.shape[:-2], stride, padding, dilation)
    windows.check_window_fits("kernel", axes, x.shape)

    y = add_bias(convolution.convolve(x, weight, axes), bias)
    # If `x` was a `Padded`, so is the result, with the lengths that the convolution gives.
    return attach_window_lengths(y, x, lengths, time=axes[0])


class ConvolutionBase(SequenceLayer):
    """Base class of `Conv` and `ConvTranspose`, with the fields and params that they share."""

    in_features: int
    out_features: int
    kernel: Sequence[int]
    _: KW_ONLY
    stride: Sizes = 1
    padding: Padding = "same"
    use_bias: bool = True
    weight_init: WeightInit = "he_normal"

    def __post_init__(self) -> None:
        set_fields(self, weight_init=initializers.check_weight_init(self.weight_init))
        check_integer_fields(self, "in_features", "out_features")
        set_fields(self, kernel=windows.check_window_shape("kernel", self.kernel))
        self._window_axes()  # Raises if the stride, padding or dilation is invalid.
        set_fields(
            self,
            stride=windows.canonicalize_option(self.stride),
            padding=windows.canonicalize_option(self.padding),
            use_bias=checks.flag("use_bias", self.use_bias),
        )

    def init(self, key: Array) -> Params:
        return init_weight_and_bias(key, self._weight_shape(), self.weight_init, self.use_bias)

    def _window_axes(self) -> tuple[WindowAxis, ...]:
        """Returns how the kernel slides along each spatial axis. The first axis is time."""
        raise NotImplementedError

    def _weight_shape(self) -> Shape:
        raise NotImplementedError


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
        padding: The zeros added around the inputs. `"same"` gives outputs of size
            `ceil(size / stride)`. It adds `(kernel - 1) * dilation` zeros, half before and half
            after, with any odd one after. `"causal"` is like `"same"`, but puts all zeros of the
            first spatial axis before the inputs. `"valid"` adds no zeros. A number adds that many
            zeros on both sides.
        dilation: The distance between the kernel's elements.
        groups: The number of groups of channels that are convolved separately.
            `groups=in_features` gives a depthwise convolution.
        use_bias: Whether to add a bias, which starts at zero.
        weight_init: The weight's initializer: a name or a `(name, scale)` pair. `init_dense` lists
            the names.

    Raises:
        ValueError: The inputs have the wrong rank or number of channels, or a sequence or an image
            is smaller than the kernel even with `padding`. If a `Padded` has traced lengths, a
            sequence that is too short gives NaN instead.

    >>> layer = Conv(3, 16, (3, 3), stride=2)
    >>> layer.apply(layer.init(jax.random.key(0)), np.ones((5, 7, 8, 3))).shape
    (5, 4, 4, 16)
    """

    _: KW_ONLY
    dilation: Sizes = 1
    groups: int = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        check_integer_fields(self, "groups")
        set_fields(self, dilation=windows.canonicalize_option(self.dilation))
        checks.divides("groups", self.groups, "in_features", self.in_features)
        checks.divides("groups", self.groups, "out_features", self.out_features)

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
        )
        return context.unpadded(y), state

    def output_steps(self, real_steps: Array) -> Array | None:
        # Maps the `(batch, time)` mask of non-padding time steps from the inputs to the outputs.
        return windows.output_steps(real_steps, self._window_axes()[0])

    def advance(
        self, params: Params, state: State, carry: PyTree, x: Inputs, context: Context
    ) -> tuple[Inputs, PyTree]:
        # Continues a sequence with the new time steps `x`, as generation does. `carry` holds the
        # previous call's last inputs, which replace the zeros that padding would put before `x`.
        time, *other_axes = self._window_axes()
        if time.after or not time.keeps_size:  # Needs no lookahead, and one output per input.
            raise not_causal_error(self)
        x, lengths, weight, bias = check_conv_arguments(params, context.padded(x), self.groups)
        history = None if carry is None else carry["inputs"]
        x, new_history = prepend_history(x, lengths, history, time.before)
        y = add_bias(convolution.convolve(x, weight, (time._replace(before=0), *other_axes)), bias)
        new_carry = {"inputs": new_history} if time.before else None
        return context.unpadded(with_lengths(y, lengths)), new_carry

    def _window_axes(self) -> tuple[WindowAxis, ...]:
        return windows.window_axes(tuple(self.kernel), self.stride, self.padding, self.dilation)

    def _weight_shape(self) -> Shape:
        return *self.kernel, self.in_features // self.groups, self.out_features

    def _limits_length(self) -> bool:
        """Returns whether a non-empty sequence can be too short for the kernel."""
        return self._window_axes()[0].min_input_size > 1


def check_conv_arguments(
    params: ParamDict, x: ArrayLike | Padded, groups: int
) -> tuple[Array, Lengths, Array, Array | None]:
    """Checks shapes, and returns `(x, lengths, weight, bias)` with the floats in a common dtype."""
    checks.dict_keys("params", params, ["weight"], optional=["bias"])
    shape = np.shape(params["weight"])
    if not 3 <= len(shape) <= 5 or shape[-1] % groups:
        raise ValueError(
            f"weight must have shape (*kernel, in // groups, out), with 1 to 3 sizes in the kernel "
            f"and out a multiple of groups={groups}, but has shape {shape}."
        )
    x, lengths = split_lengths(x, spatial_ndim=len(shape) - 2)
    checks.feature_count(x.shape, shape[-2] * groups)
    x, weight, bias = promote_dense_arguments(params, x)
    return x, lengths, weight, bias
