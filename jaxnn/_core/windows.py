"""Where the windows of a convolution or a pool lie, along the axes between batch and features."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from jaxnn._core import checks
from jaxnn._core.types import AnyArray, Shape, Unchecked

Sizes: TypeAlias = int | Sequence[int]  # One for every axis, or one for each.
Padding: TypeAlias = str | Sizes


class WindowAxis(NamedTuple):
    taps: int
    stride: int
    dilation: int
    before: int
    after: int

    @property
    def span(self) -> int:
        return (self.taps - 1) * self.dilation + 1

    def count(self, size: AnyArray) -> AnyArray:
        """How many windows fit `size` entries, or each of an array of lengths."""
        return zero_if_empty((size + self.before + self.after - self.span) // self.stride + 1, size)

    @property
    def keeps_size(self) -> bool:
        return self.stride == 1 and self.before + self.after == self.span - 1

    @property
    def shortest(self) -> int:
        """The fewest entries that give a window."""
        return max(1, self.span - self.before - self.after)


def zero_if_empty(count: AnyArray, size: AnyArray) -> AnyArray:
    """`count`, but 0 where that is negative or `size` is 0."""
    if isinstance(size, int):
        return max(count, 0) if size else 0
    return count.clip(0) * (size > 0).astype(count.dtype)


def per_axis_sizes(name: str, value: Unchecked, rank: int, *, least: int = 1) -> Shape:
    each = tuple(value) if isinstance(value, Sequence) else (value,) * rank
    if len(each) != rank:
        raise ValueError(f"{name} must be one number or {rank} of them, but got {value!r}.")
    return tuple(checks.count(name, size, least=least) for size in each)


def extent(name: str, value: Unchecked) -> Shape:
    if not isinstance(value, Sequence) or isinstance(value, str):
        raise TypeError(
            f"{name} must be a tuple with a size for each axis, such as (3,) for sequences or "
            f"(3, 3) for images, but got {value!r}."
        )
    if not 1 <= len(value) <= 3:
        raise ValueError(f"{name} must have 1 to 3 sizes, but got {value!r}.")
    return per_axis_sizes(name, value, len(value))


def canonical(value: Unchecked) -> Unchecked:
    """A checked option as a layer stores it."""
    if isinstance(value, str | None):
        return value
    return tuple(map(int, value)) if isinstance(value, Sequence) else int(value)


def window_axes(
    kernel: Shape, stride: Sizes, padding: Padding, dilation: Sizes = 1
) -> tuple[WindowAxis, ...]:
    """The padding depends on no input size, so neither does a result on how far it was padded."""
    rank = len(kernel)
    strides, dilations = (
        per_axis_sizes("stride", stride, rank),
        per_axis_sizes("dilation", dilation, rank),
    )
    reaches = [(taps - 1) * gap for taps, gap in zip(kernel, dilations, strict=True)]
    if isinstance(padding, str):
        checks.choice("padding", padding, ["same", "valid", "causal"])
        pads = [(0, 0) if padding == "valid" else (r // 2, r - r // 2) for r in reaches]
        pads[0] = (reaches[0], 0) if padding == "causal" else pads[0]
    else:
        pads = [(size, size) for size in per_axis_sizes("padding", padding, rank, least=0)]
    return tuple(map(WindowAxis, kernel, strides, dilations, *zip(*pads, strict=True)))


def check_window_fits(name: str, windows: Sequence[WindowAxis], shape: Shape) -> None:
    if not all(axis.count(size) for axis, size in zip(windows, shape[1:], strict=False)):
        raise ValueError(
            f"the {name} spans {tuple(axis.span for axis in windows)}, which is more than the "
            f'{shape[1:-1]} of inputs of shape {shape} with its padding. Use padding="same" or a '
            f"smaller {name}. If the channels come first, use moveaxis(x, 1, -1)."
        )


def output_lengths(lengths: AnyArray, time: WindowAxis) -> AnyArray:
    """A sequence that is too short for one window gets a single step, which holds NaN."""
    return time.count(lengths) + is_too_short(lengths, time).astype(lengths.dtype)


def is_too_short(lengths: AnyArray, time: WindowAxis) -> AnyArray:
    return (lengths > 0) & (time.count(lengths) == 0)


def output_steps(real_steps: AnyArray, time: WindowAxis) -> AnyArray:
    if time.keeps_size:
        return real_steps
    lengths = output_lengths(real_steps.sum(axis=1, dtype=np.int32), time)
    return np.arange(time.count(real_steps.shape[1]), dtype=np.int32)[None] < lengths[:, None]


def steps_for_lengths(real_steps: AnyArray, count: Callable[[AnyArray], AnyArray]) -> AnyArray:
    """The real steps, where `count` gives the new length for each old one."""
    lengths = count(real_steps.sum(axis=1, dtype=np.int32))
    return np.arange(count(real_steps.shape[1]), dtype=np.int32)[None] < lengths[:, None]
