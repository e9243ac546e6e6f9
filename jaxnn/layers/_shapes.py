"""`Flatten` and `Reshape`, which change the shape of each example and keep the batch axis."""

from __future__ import annotations

import math
from collections.abc import Sequence

from jaxnn._core import checks
from jaxnn._core.containers import reject_tree
from jaxnn._core.types import Inputs, OutputsAndState, Params, State
from jaxnn._model.context import Context
from jaxnn._model.fields import set_fields
from jaxnn._model.layer import Layer
from jaxnn._model.traits import Traits


class Flatten(Layer):
    """A layer that merges all axes after the batch axis into one. It has no params.

    It maps `(batch, ...)` to `(batch, size)`, where `size` is the number of values in one example.

    Raises:
        ValueError: The inputs are padded sequences, or have fewer than two axes.

    >>> Flatten().apply({}, np.zeros((5, 2, 3))).shape
    (5, 6)
    """

    def traits(self) -> Traits:
        return Traits()  # The default traits declare that examples are computed independently.

    def forward(self, params: Params, state: State, x: Inputs, context: Context) -> OutputsAndState:
        reject_tree("x", x)
        if x.ndim < 2:
            raise ValueError(f"expected inputs of shape (batch, ...), but got shape {x.shape}.")
        _check_not_padded(context)
        return x.reshape(x.shape[0], math.prod(x.shape[1:])), state


class Reshape(Layer):
    """A layer that reshapes each example, from `(batch, ...)` to `(batch, *shape)`.

    Args:
        shape: The new shape of one example, without the batch axis. One size may be -1, and is
            then inferred.

    Raises:
        ValueError: The inputs are padded sequences, or their size does not match `shape`.

    >>> Reshape((2, -1)).apply({}, np.zeros((5, 6))).shape
    (5, 2, 3)
    """

    shape: Sequence[int]

    def __post_init__(self) -> None:
        if not isinstance(self.shape, Sequence):
            raise TypeError(f"shape must be a tuple, such as (28, 28, 1), but got {self.shape!r}.")
        sizes = tuple(checks.integer("each size of shape", size, minimum=-1) for size in self.shape)
        if 0 in sizes or sizes.count(-1) > 1:
            raise ValueError(f"shape needs sizes above 0 and at most one -1, but got {sizes}.")
        set_fields(self, shape=sizes)

    def traits(self) -> Traits:
        return Traits()

    def forward(self, params: Params, state: State, x: Inputs, context: Context) -> OutputsAndState:
        reject_tree("x", x)
        _check_not_padded(context)
        example_size = math.prod(x.shape[1:])
        known_size = math.prod(size for size in self.shape if size != -1)
        shape = [example_size // known_size if size == -1 else size for size in self.shape]
        if x.ndim == 0 or math.prod(shape) != example_size:
            raise ValueError(
                f"an example of shape {x.shape[1:]} cannot take the shape {self.shape}. Give the "
                "shape of one example, without the batch axis."
            )
        return x.reshape(x.shape[0], *shape), state


def _check_not_padded(context: Context) -> None:
    """Raises if the inputs are sequences of different lengths that were padded to one length."""
    if context.real_steps is not None:  # This mask of time steps is set only for padded inputs.
        raise ValueError(
            "reshaping padded sequences would mix the padding with the data. Remove the time axis "
            "first, with GlobalPool."
        )
