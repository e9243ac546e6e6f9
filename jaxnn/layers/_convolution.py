"""Convolution and its transpose, in one to three dimensions, with the channels last."""

import functools
from collections.abc import Sequence
from dataclasses import KW_ONLY

import numpy as np

from jaxnn._backend import convolution
from jaxnn._core import checks, windows
from jaxnn._core.types import AnyArray, Array, Inputs, OutputsAndState, Params, PyTree, Shape, State
from jaxnn._core.windows import Padding, Sizes, WindowAxis
from jaxnn._model.advancing import not_causal_error
from jaxnn._model.context import Context
from jaxnn._model.fields import check_count_fields, set_fields
from jaxnn._model.traits import Traits
from jaxnn.layers import _initializers as initializers
from jaxnn.layers._dense import dense_operands, weight_and_bias, with_bias
from jaxnn.layers._initializers import WeightInit
from jaxnn.layers._sequences import SequenceLayer, after_earlier_steps, pack, pack_windows, unpack


def conv(
    params: Params,
    x: Inputs,
    *,
    stride: Sizes = 1,
    padding: Padding = "same",
    dilation: Sizes = 1,
    groups: int = 1,
) -> Inputs:
    """Slides a kernel over `x`, unflipped. The options are those of `Conv`.

    Args:
        params: `weight` of shape `(*kernel, in // groups, out)` and, optionally, `bias`.
        x: An array or a `Padded` of shape `(batch, *sizes, in)`.

    Returns:
        The same kind, of shape `(batch, *new sizes, out)`.

    >>> conv({"weight": np.ones((2, 1, 1))}, [[[1.0], [2.0]]], padding="causal").tolist()
    [[[1.0], [3.0]]]
    """
    x, lengths, weight, bias = _operands(params, x, checks.count("groups", groups))
    axes = windows.window_axes(weight.shape[:-2], stride, padding, dilation)
    windows.check_window_fits("kernel", axes, x.shape)
    y = with_bias(convolution.convolve(x, weight, axes), bias)
    return pack_windows(y, lengths, axes[0])


def conv_transpose(
    params: Params,
    x: Inputs,
    *,
    stride: Sizes = 1,
    padding: Padding = "same",
    output_padding: Sizes = 0,
) -> Inputs:
    """The adjoint of `conv`: each entry of `x` adds a copy of the kernel to the outputs.

    Args:
        params: `weight` of shape `(*kernel, in, out)` and, optionally, `bias`.
        x: An array or a `Padded` of shape `(batch, *sizes, in)`.
        stride: As in `ConvTranspose`.
        padding: As in `ConvTranspose`.
        output_padding: As in `ConvTranspose`.

    >>> conv_transpose({"weight": np.ones((2, 1, 1))}, [[[1.0], [2.0]]], stride=2).ravel().tolist()
    [1.0, 1.0, 2.0, 2.0]
    """
    x, lengths, weight, bias = _operands(params, x, 1)
    axes = _transposed_axes(weight.shape[:-2], stride, padding)
    extras = _output_padding(output_padding, axes, padding)
    sizes = tuple(map(functools.partial(_spread, padding), axes, extras, x.shape[1:]))
    if not all(sizes):
        raise ValueError(f"padding={padding!r} leaves nothing of inputs of shape {x.shape}.")
    y = with_bias(convolution.convolve_transposed(x, weight.swapaxes(-1, -2), axes, sizes), bias)
    return pack(y, None if lengths is None else _spread(padding, axes[0], extras[0], lengths))


def _operands(
    params: Params, x: Inputs, groups: int
) -> tuple[Array, AnyArray, Array, Array | None]:
    checks.dict_keys("params", params, ["weight"], optional=["bias"])
    shape = np.shape(params["weight"])
    if not 3 <= len(shape) <= 5 or shape[-1] % groups:
        raise ValueError(
            f"weight must have shape (*kernel, in // groups, out), with 1 to 3 sizes in the kernel "
            f"and out a multiple of groups={groups}, but has shape {shape}."
        )
    x, lengths = unpack(x, len(shape) - 2)
    checks.feature_count(x.shape, shape[-2] * groups)
    x, weight, bias = dense_operands(params, x)
    return x, lengths, weight, bias


def _transposed_axes(kernel: Shape, stride: Sizes, padding: Padding) -> tuple[WindowAxis, ...]:
    if padding == "causal":
        raise ValueError('the adjoint of a "causal" convolution reads later steps. Use "same".')
    return windows.window_axes(kernel, stride, padding)


def _output_padding(option: Sizes, axes: Sequence[WindowAxis], padding: Padding) -> Shape:
    extras = windows.per_axis_sizes("output_padding", option, len(axes), least=0)
    if any(extras) and padding == "same":
        raise ValueError('output_padding needs padding="valid" or a number: "same" fixes the size.')
    if any(extra >= axis.stride for extra, axis in zip(extras, axes, strict=True)):
        raise ValueError(f"output_padding must be below the stride, but got {option}.")
    return extras


def _spread(padding: Padding, axis: WindowAxis, extra: int, size: AnyArray) -> AnyArray:
    """The size after a transposed convolution."""
    if padding == "same":
        return size * axis.stride
    return windows.zero_if_empty(
        (size - 1) * axis.stride + axis.span - 2 * axis.before + extra, size
    )


class _Convolution(SequenceLayer, _built_in=True):
    in_features: int
    out_features: int
    kernel: Sequence[int]
    _: KW_ONLY
    stride: Sizes = 1
    padding: Padding = "same"
    use_bias: bool = True
    weight_init: WeightInit = "he_normal"

    def __post_init__(self) -> None:
        set_fields(self, weight_init=initializers.checked(self.weight_init))
        check_count_fields(self, "in_features", "out_features")
        set_fields(self, kernel=windows.extent("kernel", self.kernel))
        self._time()
        set_fields(
            self,
            stride=windows.canonical(self.stride),
            padding=windows.canonical(self.padding),
            use_bias=checks.flag("use_bias", self.use_bias),
        )

    def _time(self) -> WindowAxis:
        return _transposed_axes(tuple(self.kernel), self.stride, self.padding)[0]

    def _weight_shape(self) -> Shape:
        return *self.kernel, self.in_features, self.out_features

    def init(self, key: Array) -> Params:
        return weight_and_bias(key, self._weight_shape(), self.weight_init, self.use_bias)


class Conv(_Convolution, _built_in=True):
    """A convolution from `(batch, *sizes, in_features)` to `(batch, *new sizes, out_features)`.

    Its params are `weight` of shape `(*kernel, in_features // groups, out_features)`, and `bias`.

    Args:
        in_features: The channels of the inputs, which come last.
        out_features: The channels of the outputs.
        kernel: 1 to 3 sizes, such as `(3,)` for sequences and `(3, 3)` for images.
        stride: The distance between windows: one number, or one for each axis.
        padding: `"same"` gives `ceil(size / stride)`, with `(span - 1) // 2` zeros before and the
            rest after. `"causal"` puts them all before on the first axis. `"valid"` adds none, and
            a number adds that many on both sides.
        dilation: The distance between a kernel's entries.
        groups: How many parts of the channels are convolved apart. `in_features` is depthwise.
        use_bias: Whether to add a bias.
        weight_init: As in `init_dense`.

    Raises:
        ValueError: The inputs have another rank or other channels, or a sequence or an image is
            smaller than the kernel after its padding. With traced lengths, that row gives NaN.

    >>> layer = Conv(3, 16, (3, 3), stride=2)
    >>> layer.apply(layer.init(jax.random.key(0)), np.ones((5, 7, 8, 3))).shape
    (5, 4, 4, 16)
    """

    _: KW_ONLY
    dilation: Sizes = 1
    groups: int = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count_fields(self, "groups")
        set_fields(self, dilation=windows.canonical(self.dilation))
        checks.divides("groups", self.groups, "in_features", self.in_features)
        checks.divides("groups", self.groups, "out_features", self.out_features)

    def _time(self) -> WindowAxis:
        return windows.window_axes(tuple(self.kernel), self.stride, self.padding, self.dilation)[0]

    def _weight_shape(self) -> Shape:
        return *self.kernel, self.in_features // self.groups, self.out_features

    def output_steps(self, real_steps: Array) -> Array | None:
        return windows.output_steps(real_steps, self._time())

    def traits(self) -> Traits:
        return Traits()

    def forward(self, params: Params, state: State, x: Inputs, context: Context) -> OutputsAndState:
        options: PyTree = {"dilation": self.dilation, "groups": self.groups}
        y = conv(params, context.padded(x), stride=self.stride, padding=self.padding, **options)
        return context.unpadded(y), state

    def advance(
        self, params: Params, state: State, carry: PyTree, x: Inputs, context: Context
    ) -> tuple[Inputs, PyTree]:
        time, *others = windows.window_axes(
            tuple(self.kernel), self.stride, self.padding, self.dilation
        )
        if time.after or not time.keeps_size:
            raise not_causal_error(self)
        new, lengths, weight, bias = _operands(params, context.padded(x), self.groups)
        both, latest = after_earlier_steps(new, lengths, carry and carry["inputs"], time.before)
        y = with_bias(convolution.convolve(both, weight, (time._replace(before=0), *others)), bias)
        return context.unpadded(pack(y, lengths)), {"inputs": latest} if time.before else None

    def _limits_length(self) -> bool:
        return self._time().shortest > 1


class ConvTranspose(_Convolution, _built_in=True):
    """The adjoint of `Conv`, which enlarges by `stride`. The kernel is unflipped, as in PyTorch.

    Its params are `weight` of shape `(*kernel, in_features, out_features)`, and `bias`.

    Args:
        in_features: The channels of the inputs, which come last.
        out_features: The channels of the outputs.
        kernel: 1 to 3 sizes.
        stride: The distance between the kernel's copies: one number, or one for each axis.
        padding: `"same"` gives `size * stride`, and `"valid"` `(size - 1) * stride + kernel`. A
            number cuts that many entries from both ends of the latter.
        output_padding: Entries added at the end of each axis, fewer than the stride. It picks among
            the sizes that a strided `Conv` maps to one.
        use_bias: Whether to add a bias.
        weight_init: As in `init_dense`.

    Raises:
        ValueError: The inputs have another rank or width, or the padding is `"causal"`.

    >>> layer = ConvTranspose(16, 3, (4, 4), stride=2)
    >>> layer.apply(layer.init(jax.random.key(0)), np.ones((5, 7, 7, 16))).shape
    (5, 14, 14, 3)
    """

    _: KW_ONLY
    output_padding: Sizes = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        self._extras()
        set_fields(self, output_padding=windows.canonical(self.output_padding))

    def _extras(self) -> Shape:
        axes = _transposed_axes(tuple(self.kernel), self.stride, self.padding)
        return _output_padding(self.output_padding, axes, self.padding)

    def output_steps(self, real_steps: Array) -> Array | None:
        spread = functools.partial(_spread, self.padding, self._time(), self._extras()[0])
        return windows.steps_for_lengths(real_steps, spread)

    def traits(self) -> Traits:
        return Traits()

    def forward(self, params: Params, state: State, x: Inputs, context: Context) -> OutputsAndState:
        y = conv_transpose(
            params,
            context.padded(x),
            stride=self.stride,
            padding=self.padding,
            output_padding=self.output_padding,
        )
        return context.unpadded(y), state
