"""Transposed convolution, which upsamples in one to three dimensions, with the channels last.

Inputs are arrays, or a `Padded`: sequences padded to one length, together with their true lengths.
The first spatial axis is then time. A `WindowAxis` describes one spatial axis of the convolution
that is being transposed: `span` is the kernel's size, `stride` its step, and `before` the number of
zeros that the convolution puts in front of its input.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import KW_ONLY
from typing import overload

from jaxnn._backend import convolution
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
from jaxnn._model.context import Context
from jaxnn._model.fields import set_fields
from jaxnn._model.traits import Traits
from jaxnn.layers._convolution import ConvolutionBase, check_conv_arguments
from jaxnn.layers._dense import add_bias
from jaxnn.layers._sequences import keep_bad_lengths, with_lengths


@overload
def conv_transpose(
    params: ParamDict,
    x: ArrayLike,
    *,
    stride: Sizes = 1,
    padding: Padding = "same",
    output_padding: Sizes = 0,
) -> Array: ...
@overload
def conv_transpose(
    params: ParamDict,
    x: Padded,
    *,
    stride: Sizes = 1,
    padding: Padding = "same",
    output_padding: Sizes = 0,
) -> Padded: ...
def conv_transpose(
    params: ParamDict,
    x: ArrayLike | Padded,
    *,
    stride: Sizes = 1,
    padding: Padding = "same",
    output_padding: Sizes = 0,
) -> Array | Padded:
    """Computes a transposed convolution, the adjoint of `conv`, and adds a bias.

    Each input position adds a scaled copy of the kernel to the outputs. In one dimension,
    `y[t * stride + k] += x[t] @ weight[k]`, and `padding` then crops the ends of `y`.

    Args:
        params: `weight` of shape `(*kernel, in, out)` and, optionally, `bias` of shape `(out,)`.
        x: An array or a `Padded` of shape `(batch, *spatial, in)`.
        stride: The distance between the kernel's copies: one number, or one per spatial axis.
        padding: `"same"`, `"valid"`, or a number of positions to crop from both ends.
            `ConvTranspose` gives the output size for each choice.
        output_padding: The number of positions added at the end of each spatial axis. It must be
            less than the stride.

    Returns:
        Outputs of shape `(batch, *new_spatial, out)`, as a `Padded` if `x` is a `Padded`.

    >>> conv_transpose({"weight": np.ones((2, 1, 1))}, [[[1.0], [2.0]]], stride=2).ravel().tolist()
    [1.0, 1.0, 2.0, 2.0]
    """
    x, lengths, weight, bias = check_conv_arguments(params, x, groups=1)
    axes = _make_window_axes(weight.shape[:-2], stride, padding)
    output_paddings = _check_output_padding(output_padding, axes, padding)
    sizes = tuple(
        _output_size(size, axis, padding, extra)
        for size, axis, extra in zip(x.shape[1:-1], axes, output_paddings, strict=True)
    )
    if not all(sizes):
        raise ValueError(
            f"padding={padding!r} leaves nothing of inputs of shape {x.shape}. Use less padding."
        )

    # The convolution that is being transposed maps `out` channels to `in`, hence the swap.
    y = add_bias(convolution.convolve_transposed(x, weight.swapaxes(-1, -2), axes, sizes), bias)
    if lengths is not None:
        new_lengths = _output_size(lengths, axes[0], padding, output_paddings[0])
        lengths = keep_bad_lengths(new_lengths, lengths, x.shape[1])
    return with_lengths(y, lengths)


class ConvTranspose(ConvolutionBase):
    """A transposed convolution layer, the adjoint of `Conv`, which upsamples by `stride`.

    It maps `(batch, *spatial, in_features)` to `(batch, *new_spatial, out_features)`. Its params
    are `weight` of shape `(*kernel, in_features, out_features)` and `bias` of shape
    `(out_features,)`. As in PyTorch, the kernel is not flipped.

    Args:
        in_features: The number of input channels.
        out_features: The number of output channels.
        kernel: The kernel's size along 1 to 3 spatial axes, such as `(4, 4)` for images.
        stride: The distance between the kernel's copies: one number, or one per spatial axis.
        padding: `"same"` gives outputs of size `size * stride`, and `"valid"` of size
            `(size - 1) * stride + kernel`. A number crops that many positions from both ends of
            the `"valid"` outputs.
        output_padding: The number of positions added at the end of each spatial axis, which must
            be less than the stride. A strided `Conv` maps several input sizes to the same output
            size, and this option selects which of those sizes to restore.
        use_bias: Whether to add a bias, which starts at zero.
        weight_init: The weight's initializer: a name or a `(name, scale)` pair. `init_dense` lists
            the names.

    Raises:
        ValueError: The inputs have the wrong rank or number of channels, or `padding` is
            `"causal"`.

    >>> layer = ConvTranspose(16, 3, (4, 4), stride=2)
    >>> layer.apply(layer.init(jax.random.key(0)), np.ones((5, 7, 7, 16))).shape
    (5, 14, 14, 3)
    """

    _: KW_ONLY
    output_padding: Sizes = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_output_padding(self.output_padding, self._window_axes(), self.padding)
        set_fields(self, output_padding=windows.canonicalize_option(self.output_padding))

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
        )
        return context.unpadded(y), state

    def output_steps(self, real_steps: Array) -> Array | None:
        # Maps the `(batch, time)` mask of non-padding time steps from the inputs to the outputs.
        axes = self._window_axes()
        output_paddings = _check_output_padding(self.output_padding, axes, self.padding)
        output_length = functools.partial(
            _output_size, axis=axes[0], padding=self.padding, output_padding=output_paddings[0]
        )
        return windows.resize_step_mask(real_steps, output_length)

    def _window_axes(self) -> tuple[WindowAxis, ...]:
        return _make_window_axes(tuple(self.kernel), self.stride, self.padding)

    def _weight_shape(self) -> Shape:
        return *self.kernel, self.in_features, self.out_features


def _output_size(
    size: AnyArray, axis: WindowAxis, padding: Padding, output_padding: int
) -> AnyArray:
    """Returns the output size along one axis, for an integer `size` or an array of lengths."""
    if padding == "same":
        return size * axis.stride
    output_size = (size - 1) * axis.stride + axis.span - 2 * axis.before + output_padding
    return windows.zero_if_empty(output_size, input_size=size)  # Also clips negative sizes to 0.


def _make_window_axes(kernel: Shape, stride: Sizes, padding: Padding) -> tuple[WindowAxis, ...]:
    """Checks the stride and the padding, and returns a `WindowAxis` for each spatial axis."""
    if padding == "causal":
        raise ValueError(
            'padding="causal" is not supported, because the transpose of a causal convolution '
            'reads later steps. Use "same".'
        )
    return windows.window_axes(kernel, stride, padding)


def _check_output_padding(
    output_padding: Sizes, axes: Sequence[WindowAxis], padding: Padding
) -> Shape:
    """Checks `output_padding`, and returns it as one number per spatial axis."""
    per_axis = windows.per_axis_sizes("output_padding", output_padding, len(axes), minimum=0)
    if any(per_axis) and padding == "same":
        raise ValueError(
            'output_padding cannot be used with padding="same", which determines the output size. '
            'Use padding="valid" or a number.'
        )
    if any(extra >= axis.stride for extra, axis in zip(per_axis, axes, strict=True)):
        raise ValueError(f"output_padding must be less than stride, but got {output_padding}.")
    return per_axis
