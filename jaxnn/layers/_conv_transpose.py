"""Transposed convolution, which upsamples in one to three dimensions, with the channels last.

Inputs are arrays, or a `Padded`: sequences padded to one length, together with their true lengths.
The first spatial axis is then time. A `WindowAxis` describes one spatial axis of the convolution
that is being transposed. The padding of that convolution, `before` and `after`, is what the
transpose crops from its outputs. A negative `after` adds positions instead.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import KW_ONLY
from typing import overload

import numpy as np

from jaxnn._backend import convolution
from jaxnn._backend.eager import jit_eager_calls
from jaxnn._core import windows
from jaxnn._core.padded import Padded
from jaxnn._core.types import (
    AnyArray,
    Array,
    ArrayLike,
    Inputs,
    OutputsAndState,
    ParamDict,
    Params,
    Shape,
    State,
)
from jaxnn._core.windows import Padding, Sizes, WindowAxis
from jaxnn._model.boundary import api_boundary
from jaxnn._model.context import Context
from jaxnn._model.fields import set_fields
from jaxnn._model.traits import Traits
from jaxnn.layers._convolution import ConvolutionBase, check_conv_arguments, init_conv
from jaxnn.layers._dense import add_bias
from jaxnn.layers._initializers import WeightInit
from jaxnn.layers._sequences import attach_window_lengths


@api_boundary
def init_conv_transpose(
    key: Array,
    in_features: int | np.integer,
    out_features: int | np.integer,
    kernel: Sequence[int],
    *,
    groups: int = 1,
    weight_init: WeightInit = "he_normal",
    use_bias: bool = True,
) -> dict[str, Array]:
    """Creates the params of `conv_transpose`.

    Args:
        key: A random key.
        in_features: The number of input channels.
        out_features: The number of output channels.
        kernel: The kernel's size along 1 to 3 spatial axes, such as `(4, 4)` for images.
        groups: The number of groups of channels that are convolved separately. Pass the same
            number to `conv_transpose`.
        weight_init: The weight's initializer, as in `init_dense`.
        use_bias: Whether to include a bias, which starts at zero.

    Returns:
        A dict with `weight` of shape `(*kernel, in, out // groups)` and, if `use_bias`, `bias` of
        shape `(out,)`.

    >>> params = init_conv_transpose(jax.random.key(0), 16, 3, (4, 4))
    >>> params["weight"].shape, params["bias"].shape
    ((4, 4, 16, 3), (3,))
    """
    sizes = in_features, out_features, kernel
    params = init_conv(key, *sizes, groups=groups, weight_init=weight_init, use_bias=use_bias)
    if groups == 1:
        return params
    # An initializer takes the fan-in from the shape, so the weight is sampled in `conv`'s layout.
    by_group = params["weight"].reshape(*kernel, in_features // groups, groups, -1)
    return params | {"weight": by_group.swapaxes(-3, -2).reshape(*kernel, in_features, -1)}


@overload
def conv_transpose(
    params: ParamDict,
    x: ArrayLike,
    *,
    stride: Sizes = 1,
    padding: Padding = "same",
    output_padding: Sizes = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Array: ...
@overload
def conv_transpose(
    params: ParamDict,
    x: Padded,
    *,
    stride: Sizes = 1,
    padding: Padding = "same",
    output_padding: Sizes = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Padded: ...
@jit_eager_calls(2)
def conv_transpose(
    params: ParamDict,
    x: ArrayLike | Padded,
    *,
    stride: Sizes = 1,
    padding: Padding = "same",
    output_padding: Sizes = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Array | Padded:
    """Computes a transposed convolution, the adjoint of `conv`, and adds a bias.

    Each input position adds a scaled copy of the kernel to the outputs. In one dimension,
    `y[t * stride + k * dilation] += x[t] @ weight[k]`, and `padding` then crops the ends of `y`.

    Args:
        params: `weight` of shape `(*kernel, in, out // groups)` and, optionally, `bias` of shape
            `(out,)`, as from `init_conv_transpose`.
        x: An array or a `Padded` of shape `(batch, *spatial, in)`.
        stride: The distance between the kernel's copies: one number, or one per spatial axis.
        padding: `"same"`, `"valid"`, or the positions to crop: a number for all sides, or for each
            spatial axis a number or a pair `(before, after)`, as in `ConvTranspose`.
        output_padding: The number of positions added at the end of each spatial axis. It must be
            less than the stride or the dilation.
        dilation: The distance between the kernel's elements.
        groups: The number of groups of channels that are convolved separately.

    Returns:
        Outputs of shape `(batch, *new_spatial, out)`, as a `Padded` if `x` is a `Padded`.

    >>> params = {"weight": np.ones((2, 1, 1))}  # Copies each input to two outputs.
    >>> x = np.array([1.0, 2.0]).reshape(1, 2, 1)  # (batch, time, channels)
    >>> conv_transpose(params, x, stride=2).ravel().tolist()
    [1.0, 1.0, 2.0, 2.0]
    """
    x, lengths, weight, bias = check_conv_arguments(params, x, groups, transposed=True)
    axes = _make_window_axes(weight.shape[:-2], stride, padding, output_padding, dilation)
    transposed = [_TransposedAxis(*axis) for axis in axes]
    sizes = [axis.count(size) for axis, size in zip(transposed, x.shape[1:-1], strict=True)]
    if not all(sizes):
        raise ValueError(
            f"padding={padding!r} leaves nothing of inputs of shape {x.shape}. Use less padding."
        )

    # The convolution that is being transposed maps `out` channels to `in`, hence the swap.
    shape = *sizes, weight.shape[-1] * int(groups)
    y = add_bias(convolution.convolve_transposed(x, weight.swapaxes(-1, -2), axes, shape), bias)
    return attach_window_lengths(y, x, lengths, time=transposed[0])


class ConvTranspose(ConvolutionBase):
    """A transposed convolution layer, the adjoint of `Conv`, which upsamples by `stride`.

    It maps `(batch, *spatial, in_features)` to `(batch, *new_spatial, out_features)`. Its params
    are `weight` of shape `(*kernel, in_features, out_features // groups)` and `bias` of shape
    `(out_features,)`. As in PyTorch, the kernel is not flipped.

    Args:
        in_features: The number of input channels.
        out_features: The number of output channels.
        kernel: The kernel's size along 1 to 3 spatial axes, such as `(4, 4)` for images.
        stride: The distance between the kernel's copies: one number, or one per spatial axis.
        padding: `"same"` gives outputs of size `size * stride`, and `"valid"` of size
            `(size - 1) * stride + (kernel - 1) * dilation + 1`. A number crops that many positions
            from all sides of the `"valid"` outputs. A tuple has a number or a pair
            `(before, after)` for each spatial axis.
        output_padding: The number of positions added at the end of each spatial axis, which must
            be less than the stride or the dilation. A strided `Conv` maps several input sizes to
            the same output size, and this option selects which of those sizes to restore.
        dilation: The distance between the kernel's elements.
        groups: The number of groups of channels that are convolved separately.
        use_bias: Whether to add a bias, which starts at zero.
        weight_init: The weight's initializer, as in `init_dense`.

    Raises:
        ValueError: The inputs have the wrong rank or number of channels, or `padding` is
            `"causal"`.

    >>> layer = ConvTranspose(16, 3, (4, 4), stride=2)
    >>> params = layer.init(jax.random.key(0))
    >>> layer.apply(params, np.ones((5, 7, 7, 16))).shape
    (5, 14, 14, 3)
    """

    _: KW_ONLY
    output_padding: Sizes = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        set_fields(self, output_padding=windows.canonicalize_option(self.output_padding))

    def init(self, key: Array) -> Params:
        sizes = self.in_features, self.out_features, self.kernel
        return init_conv_transpose(
            key, *sizes, groups=self.groups, weight_init=self.weight_init, use_bias=self.use_bias
        )

    def traits(self) -> Traits:
        return Traits()  # The default traits declare that examples are computed independently.

    def forward(self, params: Params, state: State, x: Inputs, context: Context) -> OutputsAndState:
        # `x` arrives as a plain array. The context attaches any lengths, and removes them again.
        y = conv_transpose(
            params,
            context.padded(x),
            stride=self.stride,
            padding=self.padding,
            output_padding=self.output_padding,
            dilation=self.dilation,
            groups=self.groups,
        )
        return context.unpadded(y), state

    def _window_axes(self) -> tuple[WindowAxis, ...]:
        options = self.stride, self.padding, self.output_padding, self.dilation
        axes = _make_window_axes(tuple(self.kernel), *options)
        return tuple(_TransposedAxis(*axis) for axis in axes)


class _TransposedAxis(WindowAxis):
    """A `WindowAxis` whose input and output sizes are those of the transposed convolution."""

    def count(self, size: AnyArray) -> AnyArray:
        output_size = (size - 1) * self.stride + self.span - self.before - self.after
        return windows.zero_if_empty(output_size, input_size=size)

    @property
    def min_input_size(self) -> int:
        return max(1, (self.before + self.after - self.span) // self.stride + 2)


def _make_window_axes(
    kernel: Shape, stride: Sizes, padding: Padding, output_padding: Sizes, dilation: Sizes
) -> tuple[WindowAxis, ...]:
    """Checks the options, and returns a `WindowAxis` for each spatial axis."""
    if padding == "causal":
        raise ValueError(
            'padding="causal" is not supported, because the transpose of a causal convolution '
            'reads later steps. Use "same".'
        )
    axes = windows.window_axes(kernel, stride, padding, dilation)
    extras = windows.per_axis_sizes("output_padding", output_padding, len(axes), minimum=0)
    if padding == "same":
        if any(extras):
            raise ValueError(
                'output_padding cannot be used with padding="same", which determines the output '
                'size. Use padding="valid" or a number.'
            )
        extras = tuple(axis.stride - 1 for axis in axes)  # This gives `size * stride` outputs.
    pairs = list(zip(axes, extras, strict=True))
    if any(extra >= max(axis.stride, axis.dilation) for axis, extra in pairs):
        raise ValueError(
            f"output_padding must be less than stride or dilation, but got {output_padding}."
        )
    return tuple(axis._replace(after=axis.after - extra) for axis, extra in pairs)
