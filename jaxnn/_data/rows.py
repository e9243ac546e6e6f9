"""Validates the user's inputs, targets and sample weights, and bundles them as `Rows`.

A row is one example: one index along the first axis of every array. Each public function converts
its data once, with `as_rows`, and the code after that assumes that a `Rows` is valid.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.tree_util import tree_flatten, tree_leaves, tree_unflatten

from jaxnn._core.arrays import abstract_like, abstract_with_rows, is_concrete, to_jax_dtype
from jaxnn._core.containers import is_input_tree, is_tree
from jaxnn._core.errors import error_prefix
from jaxnn._core.inputs import as_inputs, named_arrays
from jaxnn._core.padded import spoil_bad_rows
from jaxnn._core.sample_weights import as_weights, rescale
from jaxnn._core.types import AnyArray, Inputs, PyTree
from jaxnn._data.lazy_arrays import LazyArray, as_array_or_lazy

_HOST_ARRAYS = np.ndarray, np.generic, LazyArray
_GRAPH_HINT = " If they are the nodes and edges of graphs, give a layer Traits(rowwise=False)."
_SEQUENCE_HINT = (
    " A list of arrays is stacked, with each as one row. A tuple of arrays is kept apart, as "
    "several inputs or targets."
)
_ONE_ROW_HINT = " A single row needs a batch axis too, as in x[None]."
_DICT_HINT = ' For a dict, yield a pair such as (batch["image"], batch["label"]).'


class Rows(NamedTuple):
    """A data set or a batch. All arrays have the same number of rows, unless `is_ragged` is true.

    Attributes:
        x: The inputs: an array, a `Padded` batch of sequences, or a pytree of those.
        y: The targets, in the same forms, or None.
        weights: The sample weights, or None.
        real: Booleans that are false for padding rows, which only extend a batch to a fixed size.
            None means that there are no padding rows.
        term_weights: For a loss with several named terms, the sample weights of each term or
            built-in metric that has its own. `weights` is then only a placeholder of all True.
    """

    x: Inputs
    y: Inputs = None
    weights: AnyArray = None
    real: AnyArray = None
    term_weights: dict[str, AnyArray] | None = None

    @property
    def arrays(self) -> list[AnyArray]:
        """The arrays of all fields, as a flat list."""
        return tree_leaves(self)

    @property
    def size(self) -> int:
        """The number of rows, taken from the first of `weights`, `y` and `x` that is not None."""
        return int(tree_leaves((self.weights, self.y, self.x))[0].shape[0])

    @property
    def is_ragged(self) -> bool:
        """Whether the arrays differ in their first axis, as the nodes and edges of a graph do.

        Ragged data is never cut into batches.
        """
        return len({array.shape[0] for array in self.arrays}) > 1

    @property
    def on_host(self) -> bool:
        """Whether any array is in host memory or in a file, rather than on a device."""
        return any(isinstance(array, _HOST_ARRAYS) for array in jax.tree.leaves(self))

    @property
    def row_elements(self) -> int:
        """The number of elements per row, summed over all arrays."""
        return max(1, sum(math.prod(array.shape[1:]) for array in self.arrays))

    def map(self, function: Callable[[AnyArray], AnyArray]) -> "Rows":
        """Applies `function` to every array."""
        arrays, structure = tree_flatten(self)  # `jax.tree.map` takes twice as long.
        return tree_unflatten(structure, [function(array) for array in arrays])

    def without_real_mask(self) -> "Rows":
        """Drops the mask `real`. The arrays themselves keep all their rows."""
        return self._replace(real=None)

    def as_tuple(self) -> tuple[Inputs, Inputs, PyTree]:
        """Returns `(x, y, weights)` in the form that `as_rows` takes."""
        return self.x, self.y, self.term_weights or self.weights

    def has_weight_in_all_terms(self) -> np.ndarray:
        """Returns, for each row, whether all of its weights in `term_weights` are nonzero.

        Such a row counts in every loss term, so none of the row's targets may be NaN.
        """
        by_term = (np.asarray(w).reshape(self.size, -1) for w in (self.term_weights or {}).values())
        return np.all([weights.all(axis=1) for weights in by_term], axis=0)

    def abstract(self, size: int) -> "Rows":
        """Returns the shapes and dtypes of a batch of at most `size` of these rows."""
        rows = self.without_real_mask()
        if self.is_ragged:
            return abstract_like(rows)
        return abstract_with_rows(rows, min(size, self.size))

    def cut(self, start: int, stop: int) -> "Rows":
        """Returns the rows `start:stop`."""
        return self.map(lambda array: array[start:stop])

    def load_and_cast(self) -> "Rows":
        """Prepares the rows for `jit`: reads any `LazyArray` from disk, and casts the dtypes."""
        return self.map(
            lambda array: to_jax_dtype(array[:] if isinstance(array, LazyArray) else array)
        )


def as_rows(x: object, y: object = None, weights: object = None, *, ragged: bool = False) -> Rows:
    """Validates and converts the user's data. Host data stays on the host.

    Args:
        x: The inputs.
        y: The targets, or None.
        weights: Sample weights, a dict of sample weights per loss term, or None.
        ragged: Whether the arrays may have different numbers of rows.
    """
    return check_row_counts(convert_rows(x, y, weights), x, y, ragged=ragged)


def convert_rows(x: object, y: object, weights: object) -> Rows:
    """Does the part of `as_rows` that depends on the values, and not only on the shapes."""
    if weights is not None and isinstance(weights, Mapping):
        return _convert_rows_with_term_weights(x, y, weights)
    weights = as_weights(weights)
    x = as_inputs("x", x, as_array_or_lazy)
    if y is None:  # Without targets, a model's outputs already show a bad length as NaN.
        return Rows(x, None, weights)
    return Rows(spoil_bad_rows(x), spoil_bad_rows(as_inputs("y", y, as_array_or_lazy)), weights)


def check_row_counts(rows: Rows, x: object, y: object, *, ragged: bool) -> Rows:
    """Returns `rows`, or raises if an array has no first axis, or another number of rows.

    `x` and `y` are the data as the user passed them, from which an error takes its hints.
    """
    sizes = {array.shape[:1] for array in tree_leaves(rows)}
    if () in sizes or (len(sizes) > 1 and not ragged):
        _raise_for_row_counts(rows, x, y, ragged)
    return rows


def _raise_for_row_counts(rows: Rows, x: object, y: object, ragged: bool) -> None:
    """Names the first array that has no rows, or another number than the first array."""
    shapes = [
        (name, array.shape)
        for field, tree in zip(("x", "y", "weights"), rows.as_tuple(), strict=True)
        for name, array in named_arrays(field, tree)
    ]
    first_name, first_shape = shapes[0]
    for name, shape in shapes:
        if not shape or (shape[:1] != first_shape[:1] and not ragged):
            other = "" if name == first_name else f" and {name} {shape}"
            hint = _GRAPH_HINT if shape and is_tree(rows.x) else ""
            hint += "" if shape else _ONE_ROW_HINT
            hint += _SEQUENCE_HINT if _is_sequence_of_arrays(x) or _is_sequence_of_arrays(y) else ""
            raise ValueError(
                "x, y and weights need one entry for each row on their first axis, but "
                f"{first_name} has shape {first_shape}{other}.{hint}"
            )


def _is_sequence_of_arrays(value: object) -> bool:
    return isinstance(value, list | tuple) and any(getattr(item, "shape", ()) for item in value[:1])


def _convert_rows_with_term_weights(x: object, y: object, weights: Mapping[str, object]) -> Rows:
    if set(weights) <= {"loss"}:  # The term "loss" is the main loss, so these are ordinary weights.
        return convert_rows(x, y, weights.get("loss"))
    by_term = {}
    for name, term in weights.items():
        with error_prefix(f"weights[{name!r}]"):
            # None is not allowed in the dict. A scalar in its place makes `as_rows` raise.
            rows = as_rows(x, y, np.zeros(()) if term is None else term, ragged=True)
            rows, exponent = rescale_sample_weights(rows)
            if is_concrete(exponent) and exponent:
                raise ValueError("a term's largest weight must lie between 1e-15 and 1e15.")
        by_term[name] = rows.weights
    return rows._replace(weights=np.ones(rows.size, bool), term_weights=by_term)


def rescale_sample_weights(rows: Rows) -> tuple[Rows, AnyArray]:
    """Divides extreme weights by `2**exponent`, so that float32 can sum them.

    This does not change a weighted mean. Each public function calls it once on its data.

    Returns:
        The rows with the new weights, and `exponent`, which is 0 for ordinary weights.
    """
    if rows.weights is None:
        return rows, 0
    weights, exponent = rescale(rows.weights)
    return rows._replace(weights=weights), exponent


def as_batch(name: str, arrays: object, *, ragged: bool = False) -> Rows:
    """Converts a tuple `(x, y)` or `(x, y, weights)`, which error messages call `name`."""
    if not isinstance(arrays, tuple | list) or len(arrays) not in (2, 3):
        raise TypeError(
            f"{name} must be (x, y) or (x, y, weights). Without targets, y is None."
            + (_DICT_HINT if isinstance(arrays, Mapping) else "")
        )
    return as_rows(*arrays, ragged=ragged)


def is_one_batch(value: Any, x: Inputs) -> bool:
    """Returns whether `value` is one batch `(x, y)` or `(x, y, weights)`, not several batches.

    `((a, b), (c, d))` may be two batches, or one whose inputs and targets are both pairs. The
    model's inputs `x` decide: it is one batch if `(a, b)` is nested in tuples no deeper than `x`.
    """
    if not _has_batch_length(value):
        return False
    return not all(map(_could_be_batch, value)) or _tuple_depth(value[0]) <= _tuple_depth(x)


def _has_batch_length(value: object) -> bool:
    return isinstance(value, tuple | list) and len(value) in (2, 3)


def _could_be_batch(value: Any) -> bool:
    """Returns whether `value` has the form of a batch. A short list of numbers does not."""
    if not _has_batch_length(value):
        return False
    return is_input_tree(value[0]) or bool(getattr(value[0], "shape", ()))


def _tuple_depth(value: object) -> int:
    """Counts the tuples and lists around the first item of `value` that is neither."""
    return 1 + _tuple_depth(value[0]) if isinstance(value, tuple | list) and value else 0


def require_nonempty(rows: Rows) -> Rows:
    """Returns `rows`, or raises if there are no rows."""
    if not rows.size:
        raise ValueError(f"the data set is empty: x has shape {np.shape(rows.arrays[0])}.")
    return rows


def reject_batch_size_for_ragged(batch_size: int | None) -> None:
    """Raises unless `batch_size` is None. Call it for data whose `is_ragged` is true."""
    if batch_size is not None:
        raise ValueError(
            "the arrays differ in their numbers of rows, as a graph's nodes and edges do, so they "
            "cannot be cut into batches or folds. Pass them as one full batch, or make the batches "
            "yourself for fit_batches or evaluate_batches."
        )
