"""Layers that only rearrange each row."""

import math
from collections.abc import Sequence

from jaxnn._core import checks
from jaxnn._core.types import Inputs, OutputsAndState, Params, State
from jaxnn._model.context import Context
from jaxnn._model.fields import set_fields
from jaxnn._model.layer import Layer
from jaxnn._model.traits import Traits


class Flatten(Layer, _built_in=True):
    """Joins every axis but the first, which holds the rows. It refuses padded sequences.

    >>> Flatten().apply({}, np.zeros((5, 2, 3))).shape
    (5, 6)
    """

    def traits(self) -> Traits:
        return Traits()

    def forward(self, params: Params, state: State, x: Inputs, context: Context) -> OutputsAndState:
        if x.ndim < 2:
            raise ValueError(f"expected inputs of shape (rows, ...), but got shape {x.shape}.")
        _refuse_padding(context)
        return x.reshape(x.shape[0], math.prod(x.shape[1:])), state


class Reshape(Layer, _built_in=True):
    """Gives each row the shape `shape`, in which one size may be -1. It refuses padded sequences.

    >>> Reshape((2, -1)).apply({}, np.zeros((5, 6))).shape
    (5, 2, 3)
    """

    shape: Sequence[int]

    def __post_init__(self) -> None:
        if not isinstance(self.shape, Sequence):
            raise TypeError(f"shape must be a tuple, such as (28, 28, 1), but got {self.shape!r}.")
        sizes = tuple(checks.count("each size of shape", size, least=-1) for size in self.shape)
        if 0 in sizes or sizes.count(-1) > 1:
            raise ValueError(f"shape takes sizes above 0 and at most one -1, but got {sizes}.")
        set_fields(self, shape=sizes)

    def traits(self) -> Traits:
        return Traits()

    def forward(self, params: Params, state: State, x: Inputs, context: Context) -> OutputsAndState:
        _refuse_padding(context)
        size = math.prod(x.shape[1:])
        shape = [size // -math.prod(self.shape) if each == -1 else each for each in self.shape]
        if not x.ndim or math.prod(shape) != size:
            raise ValueError(
                f"a row of shape {x.shape[1:]} cannot take the shape {self.shape}, which leaves "
                "out the axis of rows."
            )
        return x.reshape(x.shape[0], *shape), state


def _refuse_padding(context: Context) -> None:
    if context.real_steps is not None:
        raise ValueError(
            "it would mix padding with real steps. Remove the time axis first, with GlobalPool."
        )
