"""Data is checked and converted here, once, into `Rows`. All later code trusts them."""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax
import numpy as np

from jaxnn._core.arrays import abstract_like, abstract_with_rows, is_concrete, to_jax_dtype
from jaxnn._core.errors import error_prefix
from jaxnn._core.inputs import as_inputs, named_arrays
from jaxnn._core.sample_weights import checked_weights, rescale
from jaxnn._core.types import AnyArray, Inputs, Unchecked
from jaxnn._data.lazy_arrays import Sliced, as_source

_HOST_ARRAYS = np.ndarray, np.generic, Sliced
_GRAPH_HINT = " If they are the nodes and edges of graphs, give a layer Traits(rowwise=False)."
_DICT_HINT = ' For a dict, yield a pair such as (batch["image"], batch["label"]).'


class Rows(NamedTuple):
    """Arrays with the same first axis, unless they are ragged."""

    x: Inputs
    y: Inputs = None
    weights: AnyArray = None
    real: AnyArray = None  # False for the padding rows that fill up a batch. None: there are none.
    # For the terms of the loss that have their own. `weights` is then true for every row.
    term_weights: dict[str, AnyArray] | None = None

    @property
    def arrays(self) -> list[AnyArray]:
        return jax.tree.leaves(self)

    @property
    def size(self) -> int:
        return int(jax.tree.leaves((self.weights, self.y, self.x))[0].shape[0])

    @property
    def is_ragged(self) -> bool:
        """Whether the arrays differ in length, as a graph's nodes and edges do. They stay whole."""
        return len({array.shape[0] for array in self.arrays}) > 1

    @property
    def on_host(self) -> bool:
        return any(isinstance(array, _HOST_ARRAYS) for array in jax.tree.leaves(self))

    @property
    def row_elements(self) -> int:
        return max(1, sum(math.prod(array.shape[1:]) for array in self.arrays))

    def map(self, function: Callable[[AnyArray], AnyArray]) -> "Rows":
        return jax.tree.map(function, self)

    def without_padding_rows(self) -> "Rows":
        """The same arrays, without the mask that marks padding rows."""
        return self._replace(real=None)

    def as_given(self) -> tuple[Inputs, Inputs, Unchecked]:
        """What `as_rows` makes these rows of."""
        return self.x, self.y, self.term_weights or self.weights

    def live_in_all_terms(self) -> np.ndarray:
        """The rows in which no term's weight is 0, so that none of their targets may be NaN."""
        each = (np.asarray(w).reshape(self.size, -1) for w in (self.term_weights or {}).values())
        return np.all([weights.all(axis=1) for weights in each], axis=0)

    def abstract(self, size: int) -> "Rows":
        """The shapes and dtypes of a batch of at most `size` of the rows."""
        rows = self.without_padding_rows()
        return (
            abstract_like(rows)
            if self.is_ragged
            else abstract_with_rows(rows, min(size, self.size))
        )

    def cut(self, start: int, stop: int) -> "Rows":
        return self.map(lambda array: array[start:stop])

    def ready(self) -> "Rows":
        """The rows as `jit` can take them: read, and in its dtypes."""
        if not self.on_host:
            return self
        return self.map(
            lambda array: to_jax_dtype(array[:] if isinstance(array, Sliced) else array)
        )


def as_rows(
    x: Unchecked, y: Unchecked = None, weights: Unchecked = None, *, ragged: bool = False
) -> Rows:
    """`ragged` allows arrays of different lengths."""
    if isinstance(weights, Mapping):
        return _with_term_weights(x, y, weights, ragged)
    weights = checked_weights(weights)
    rows = Rows(
        as_inputs("x", x, as_source),
        None if y is None else as_inputs("y", y, as_source),
        weights,
    )
    shapes = [
        (name, entry.shape)
        for field, tree in zip(("x", "y", "weights"), rows, strict=False)
        for name, entry in named_arrays(field, tree)
    ]
    first, size = shapes[0]
    for name, shape in shapes:
        if not shape or (shape[:1] != size[:1] and not ragged):
            raise ValueError(
                f"x, y and weights need one entry for each row on their first axis, but {first} "
                f"has shape {size}"
                + ("." if name == first else f" and {name} {shape}.")
                + (_GRAPH_HINT if shape and isinstance(rows.x, dict) else "")
            )
    return rows


def _with_term_weights(x: Unchecked, y: Unchecked, weights: Unchecked, ragged: bool) -> Rows:
    if set(weights) <= {"loss"}:
        return as_rows(x, y, weights.get("loss"), ragged=ragged)
    by_term = {}
    for name, given in weights.items():
        with error_prefix(f"weights[{name!r}]"):
            rows = as_rows(x, y, np.zeros(()) if given is None else given, ragged=ragged)
            rows, exponent = with_scaled_weights(rows)
            if is_concrete(exponent) and exponent:
                raise ValueError("a term's largest weight must lie between 1e-15 and 1e15.")
        by_term[name] = rows.weights
    every_row = np.ones(rows.size, bool)
    return rows._replace(weights=every_row, term_weights=by_term)


def with_scaled_weights(rows: Rows) -> tuple[Rows, AnyArray]:
    """The rows with weights that float32 can sum, and the power of 2 that those were divided by.

    Each entry point does this once. A weighted mean does not change.
    """
    if rows.weights is None:
        return rows, 0
    weights, exponent = rescale(rows.weights)
    return rows._replace(weights=weights), exponent


def as_batch(name: str, arrays: Unchecked, *, ragged: bool = False) -> Rows:
    if not isinstance(arrays, tuple | list) or len(arrays) not in (2, 3):
        raise TypeError(
            f"{name} must be (x, y) or (x, y, weights). Without targets, y is None."
            + (_DICT_HINT if isinstance(arrays, Mapping) else "")
        )
    return as_rows(*arrays, ragged=ragged)


def is_one_batch(value: Unchecked) -> bool:
    """Tells `(x, y)` from a short list of such pairs."""
    if not isinstance(value, tuple | list) or len(value) not in (2, 3):
        return False
    x = value[0]
    if not isinstance(x, tuple | list) or len(x) not in (2, 3):
        return True
    # A list of two or three rows is an x. A pair of whole arrays is a batch.
    is_whole_array = hasattr(x[0], "shape") and np.ndim(x[0]) > 0
    return not (is_whole_array or isinstance(x[0], Mapping))


def require_nonempty(rows: Rows) -> Rows:
    if not rows.size:
        raise ValueError(f"the data set is empty: x has shape {np.shape(rows.arrays[0])}.")
    return rows


def reject_batch_size_for_ragged(batch_size: int | None) -> None:
    if batch_size is not None:
        raise ValueError(
            "the arrays differ in their numbers of rows, as nodes and edges do, so they cannot be "
            "cut into batches or folds. Pass them whole, or make the batches yourself for "
            "fit_batches or evaluate_batches."
        )
