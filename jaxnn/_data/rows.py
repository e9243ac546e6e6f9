"""The door. Data is converted here, once, into `Rows`, and the code behind it trusts them."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

from jaxnn._core.arrays import narrow
from jaxnn._core.inputs import as_inputs, named
from jaxnn._core.padded import is_padded
from jaxnn._core.types import Inputs, Leaf, Unchecked
from jaxnn._core.weights import accept_weights
from jaxnn._data.sliced import Sliced, as_source


class Rows(NamedTuple):
    """Arrays with the same first axis."""

    x: Inputs
    y: Inputs = None
    weights: Leaf = None  # The user's, over 2**exponent.
    real: Leaf = None  # False for the rows that only fill up a batch. None: there are none.
    exponent: Leaf = None

    @property
    def arrays(self) -> list[Leaf]:
        return jax.tree.leaves(self[:4])

    @property
    def size(self) -> int:
        return int(self.arrays[0].shape[0])

    @property
    def on_host(self) -> bool:
        return not all(isinstance(array, jax.Array) for array in self.arrays)

    @property
    def row_elements(self) -> int:
        return max(1, sum(math.prod(array.shape[1:]) for array in self.arrays))

    def map(self, function: Callable[[Leaf], Leaf]) -> "Rows":
        """`function` of each array. The exponent has no rows, and is left behind."""
        return Rows(*jax.tree.map(function, self[:4]))

    def cut(self, start: int, stop: int) -> "Rows":
        return self.map(lambda array: array[start:stop])

    def ready(self) -> "Rows":
        """The rows as `jit` can take them: read, and in its dtypes."""
        if not self.on_host:
            return Rows(*self[:4])
        return self.map(lambda array: narrow(array[:] if isinstance(array, Sliced) else array))


def as_rows(x: Unchecked, y: Unchecked = None, weights: Unchecked = None) -> Rows:
    weights, exponent = accept_weights(weights)
    rows = Rows(
        as_inputs("x", x, as_source),
        None if y is None else as_inputs("y", y, as_source),
        weights,
        exponent=None if isinstance(exponent, int) and not exponent else exponent,
    )
    shapes = [
        (name, (entry.values if is_padded(entry) else entry).shape)
        for field, tree in zip(("x", "y", "weights"), rows, strict=False)
        for name, entry in named(field, tree)
    ]
    first, size = shapes[0]
    for name, shape in shapes:
        if not size or shape[:1] != size[:1]:
            raise ValueError(
                f"x, y and weights need one entry for each row on their first axis, but {first} "
                f"has shape {size}" + ("." if name == first else f" and {name} {shape}.")
            )
    return rows


def as_batch(name: str, arrays: Unchecked) -> Rows:
    if not isinstance(arrays, tuple | list) or len(arrays) not in (2, 3):
        raise TypeError(f"{name} must be (x, y) or (x, y, weights). Without targets, y is None.")
    return as_rows(*arrays)


def refuse_empty(rows: Rows) -> Rows:
    if not rows.size:
        raise ValueError(f"the data set is empty: x has shape {np.shape(rows.arrays[0])}.")
    return rows
