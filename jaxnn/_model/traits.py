"""`Traits`: what code promises about itself."""

import dataclasses
import functools

from jaxnn._core import checks
from jaxnn._core.types import Unchecked


@dataclasses.dataclass(frozen=True, kw_only=True)
class Traits:
    """What a layer or a loss promises about its own code. `testing.check_layer` verifies it.

    Giving any traits says that the code keeps the laws for layers, so padding never shows in it.
    A container speaks only of the code around its parts.

    Args:
        rowwise: True: each row is computed alone, so a batch may be split into tiles or filled
            up. None: rows interact, but only those in `context.mask`, as in batch norm. False:
            rows interact by design, as the nodes of a graph do, so they arrive as you gave them.
        stepwise: Whether each step of a sequence is computed alone.
        float32: Whether the layer computes in float32 even inside a `LowPrecision`.
        stacked: How many leading axes the layer adds to its parts' params, as `Repeat` adds one.
        frozen: Whether training leaves the params and statistics of its parts alone.

    >>> from jaxnn import Layer
    >>> class Doubled(Layer):
    ...     def traits(self):
    ...         return Traits(stepwise=True)
    ...
    ...     def forward(self, params, state, x, context):
    ...         return 2 * x, state
    """

    rowwise: bool | None = True
    stepwise: bool = False
    float32: bool = False
    stacked: int = 0
    frozen: bool = False

    def __post_init__(self) -> None:
        checks.count("stacked", self.stacked, least=0)
        for name in ("rowwise", "stepwise", "float32", "frozen"):
            if name != "rowwise" or self.rowwise is not None:
                object.__setattr__(self, name, checks.flag(name, getattr(self, name)))


def function_traits(function: Unchecked) -> Traits | None:
    """What a loss, or a plain function in a model's place, promises in its attribute `traits`."""
    traits = getattr(function, "traits", None)
    if not isinstance(traits, Traits):
        return function_traits(function.func) if isinstance(function, functools.partial) else None
    is_copied = traits is getattr(getattr(function, "__wrapped__", None), "traits", None)
    return None if is_copied else traits
