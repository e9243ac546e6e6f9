"""Computes the sliding windows of convolution and pooling: their padding and their output sizes.

Inputs have shape `(batch, *spatial, features)`, and each spatial axis has one `WindowAxis`. For
sequences, the first spatial axis is time. The functions from `output_lengths` on compute how a
window changes the length of each sequence in a batch that is padded to one length.
"""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from jaxnn._core import checks
from jaxnn._core.types import AnyArray, NumpyOrJaxArray, Shape

Sizes: TypeAlias = int | Sequence[int]  # One size for all spatial axes, or one size per axis.
# The name of a padding scheme, or the amount of padding: one number for all sides, or for each
# spatial axis a number or a pair `(before, after)`.
Padding: TypeAlias = Literal["same", "valid", "causal"] | int | Sequence[Sizes]
PaddingMode: TypeAlias = Literal["zeros", "reflect", "circular"]


class WindowAxis(NamedTuple):
    """The geometry of a sliding window along one spatial axis.

    Attributes:
        kernel_size: The number of inputs that one window reads.
        stride: The distance between consecutive windows.
        dilation: The distance between the inputs that one window reads.
        before: The amount of padding at the start of the axis.
        after: The amount of padding at the end of the axis.
        overhang: How much of `after` a pool's `ceil_mode` has added, to fit a last, partial window.
    """

    kernel_size: int
    stride: int
    dilation: int
    before: int
    after: int
    overhang: int = 0

    @property
    def span(self) -> int:
        """The number of positions that one window covers, including the gaps of a dilation."""
        return (self.kernel_size - 1) * self.dilation + 1

    def count(self, size: AnyArray) -> AnyArray:
        """Returns the output size for an input `size`, which is an int or an array of lengths."""
        return zero_if_empty((size + self.before + self.after - self.span) // self.stride + 1, size)

    @property
    def keeps_size(self) -> bool:
        """Whether the output size always equals the input size."""
        return self.stride == 1 and self.before + self.after == self.span - 1

    @property
    def min_input_size(self) -> int:
        """The smallest input size that gives any output."""
        return max(1, self.span - self.before - self.after)


def zero_if_empty(output_size: AnyArray, input_size: AnyArray) -> AnyArray:
    """Returns `output_size` (an int or array), but 0 where it is negative or the input is empty."""
    if isinstance(input_size, int):
        return max(output_size, 0) if input_size else 0
    return output_size.clip(0) * (input_size > 0).astype(output_size.dtype)


def per_axis_sizes(name: str, value: object, rank: int, *, minimum: int = 1) -> Shape:
    """Validates an option such as `stride`, and returns one int for each of `rank` spatial axes."""
    sizes = tuple(value) if isinstance(value, Sequence) else (value,) * rank
    if len(sizes) != rank:
        raise ValueError(f"{name} must be one number or {rank} of them, but got {value!r}.")
    return tuple(checks.integer(name, size, minimum=minimum) for size in sizes)


def check_window_shape(name: str, value: object) -> Shape:
    """Validates the shape of a kernel or pooling window, and returns it as 1 to 3 ints."""
    if not isinstance(value, Sequence) or isinstance(value, str):
        raise TypeError(
            f"{name} must be a tuple with a size for each axis, such as (3,) for sequences or "
            f"(3, 3) for images, but got {value!r}."
        )
    if not 1 <= len(value) <= 3:
        raise ValueError(f"{name} must have 1 to 3 sizes, but got {value!r}.")
    return per_axis_sizes(name, value, len(value))


def canonicalize_option(value: Any) -> Any:
    """Converts a validated option to the hashable form that a layer stores, with Python ints."""
    if value is None or isinstance(value, str):
        return value
    return tuple(map(canonicalize_option, value)) if isinstance(value, Sequence) else int(value)


def window_axes(
    kernel: Shape, stride: Sizes, padding: Padding, dilation: Sizes = 1
) -> tuple[WindowAxis, ...]:
    """Validates the options of a convolution or pooling, and returns one `WindowAxis` per axis.

    The amount of padding never depends on the input size. The outputs for a sequence are therefore
    the same, whatever length its batch was padded to.
    """
    rank = len(kernel)
    strides = per_axis_sizes("stride", stride, rank)
    dilations = per_axis_sizes("dilation", dilation, rank)
    if not isinstance(padding, str):
        pads = _padding_pairs(padding, rank)
    elif padding == "valid":
        pads = [(0, 0)] * rank
    else:
        checks.choice("padding", padding, ["same", "valid", "causal"])
        spans = [(size - 1) * gap + 1 for size, gap in zip(kernel, dilations, strict=True)]
        pads = list(map(_same_padding, spans, strides))
        if padding == "causal":
            pads[0] = spans[0] - 1, 0
    return tuple(map(WindowAxis, kernel, strides, dilations, *zip(*pads, strict=True)))


def _same_padding(span: int, stride: int) -> Shape:
    """Returns the padding `(before, after)` that gives `ceil(size / stride)` outputs."""
    # With more than `span - stride` in front, the last window could end before the inputs do.
    before = min((span - 1) // 2, max(span - stride, 0))
    return before, span - 1 - before


def _padding_pairs(padding: object, rank: int) -> list[Shape]:
    """Validates padding that is given in numbers, and returns `(before, after)` for each axis."""
    per_axis = padding if isinstance(padding, Sequence) else (padding,) * rank
    if len(per_axis) != rank:
        raise ValueError(
            f"padding must be one number, or {rank} of them, or a pair (before, after) for each "
            f"spatial axis, such as {((1, 2),) * rank}, but got {padding!r}."
        )
    return [per_axis_sizes("an axis's padding", sides, 2, minimum=0) for sides in per_axis]


def check_window_fits(name: str, windows: Sequence[WindowAxis], shape: Shape) -> None:
    """Raises if inputs of this `shape` are too small to give any output along some axis."""
    if not all(axis.count(size) for axis, size in zip(windows, shape[1:], strict=False)):
        raise ValueError(
            f"the {name} spans {tuple(axis.span for axis in windows)}, but inputs of shape {shape} "
            f"have spatial size {shape[1:-1]}, which is too small even with padding. "
            f'Use padding="same" or a smaller {name}. '
            "If the channels come first, use moveaxis(x, 1, -1)."
        )


def output_lengths(lengths: NumpyOrJaxArray, time: WindowAxis) -> AnyArray:
    """Returns each sequence's length after `time`, the window along the time axis, is applied.

    A sequence that is too short for one window gets length 1. The layer puts NaN in that time
    step, so that the problem is noticed even in compiled code, which cannot raise.
    """
    return time.count(lengths) + is_too_short(lengths, time).astype(lengths.dtype)


def is_too_short(lengths: NumpyOrJaxArray, time: WindowAxis) -> AnyArray:
    """Returns, for each sequence, whether it is not empty but too short for one window."""
    return (lengths > 0) & (time.count(lengths) == 0)


def output_steps(real_steps: AnyArray, time: WindowAxis) -> AnyArray:
    """Returns the outputs' padding mask after the window `time` is applied.

    `real_steps` is the inputs' mask: booleans of shape `(batch, time)`, false in the padding.
    """
    if time.keeps_size:
        return real_steps
    lengths = output_lengths(real_steps.sum(axis=1, dtype=np.int32), time)
    return np.arange(time.count(real_steps.shape[1]), dtype=np.int32)[None] < lengths[:, None]
