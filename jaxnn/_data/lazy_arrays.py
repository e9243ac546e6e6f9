"""Reads arrays that live in a file, such as h5py and zarr arrays, only a few rows at a time."""

import dataclasses
import math
from typing import Any

import jax
import numpy as np

from jaxnn._backend import tuning
from jaxnn._core.arrays import as_numpy_or_jax
from jaxnn._core.types import AnyArray, Shape


@dataclasses.dataclass(frozen=True, eq=False)
class LazyArray:
    """A selection of another array's rows, which are read only when this object is indexed.

    Attributes:
        source: The underlying array. It only needs `shape`, `dtype` and `source[start:stop]`.
        indices: The selected rows of `source`, or None for all rows in their order.
    """

    source: AnyArray
    indices: np.ndarray | None = None

    @property
    def shape(self) -> Shape:
        return len(self), *self.source.shape[1:]

    @property
    def dtype(self) -> np.dtype:
        return self.source.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __len__(self) -> int:
        return int(self.source.shape[0]) if self.indices is None else len(self.indices)

    def __array__(self, dtype: np.dtype | None = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self[:], dtype)

    def __getitem__(self, rows: slice | np.ndarray) -> np.ndarray:
        """Reads the rows at a slice or at an array of indices, with few reads of the source."""
        if self.indices is not None:
            rows = self.indices[rows]
        if isinstance(self.source, np.ndarray):
            return self.source[rows]
        wanted = np.arange(*rows.indices(len(self))) if isinstance(rows, slice) else rows
        order = np.argsort(wanted, axis=None)
        ascending = wanted.ravel()[order]
        result = np.empty((len(order), *self.shape[1:]), self.dtype)
        splits = self._find_read_boundaries(ascending)
        # Each read covers one `group` of source rows, which go to the rows `slots` of `result`.
        for slots, group in zip(np.split(order, splits), np.split(ascending, splits), strict=True):
            if len(group):
                block = self.source[int(group[0]) : int(group[-1]) + 1]
                result[slots] = as_numpy_or_jax("the data", block)[group - group[0]]
        return result.reshape(wanted.shape + self.shape[1:])

    def _find_read_boundaries(self, ascending: np.ndarray) -> np.ndarray:
        """Returns the positions in the sorted row indices `ascending` where a new read starts.

        Nearby rows share one read, since reading through a small gap is cheaper than a new read.
        To bound memory, no read spans more than `PIECE_ELEMENTS` elements, unless one row does.
        """
        row_elements = max(1, math.prod(self.shape[1:]))
        rows_per_file_chunk = (getattr(self.source, "chunks", None) or [1])[0]
        max_gap = max(tuning.MAX_SKIPPED_ELEMENTS // row_elements, rows_per_file_chunk)
        max_rows = max(1, tuning.PIECE_ELEMENTS // row_elements)
        starts_new_read = (np.diff(ascending) > max_gap) | (np.diff(ascending // max_rows) > 0)
        return np.flatnonzero(starts_new_read) + 1


def as_array_or_lazy(name: str, value: Any) -> AnyArray:
    """Converts `value` to a NumPy or JAX array, or to a `LazyArray` if it is not in memory.

    `name` is the name of `value` in error messages.
    """
    if isinstance(value, jax.Array | np.ndarray) or not _is_lazy(value):
        return as_numpy_or_jax(name, value)
    as_numpy_or_jax(name, np.zeros(0, value.dtype))  # Raises if the dtype is not a real number.
    return value if isinstance(value, LazyArray) else LazyArray(value)


def _is_lazy(value: Any) -> bool:
    """Returns whether `value` looks like an array, but offers no direct access to its memory."""
    has_dtype = isinstance(getattr(value, "dtype", None), np.dtype)
    if not (has_dtype and hasattr(value, "__getitem__")):
        return False
    memory_accessors = ("__array_interface__", "__dlpack__", "to_numpy")
    return not any(hasattr(type(value), name) for name in memory_accessors) and bool(value.shape)


def take_rows_lazily(array: AnyArray, rows: np.ndarray) -> AnyArray:
    """Selects rows like `take_rows`, but also avoids copying a NumPy array of two or more axes."""
    if isinstance(array, np.ndarray) and array.ndim > 1:
        return LazyArray(array, rows)
    return take_rows(array, rows)


def take_rows(array: AnyArray, rows: np.ndarray) -> AnyArray:
    """Returns `array[rows]`. For a `LazyArray`, the result is lazy too, and nothing is read."""
    if not isinstance(array, LazyArray):
        return array[rows]
    return LazyArray(array.source, rows if array.indices is None else array.indices[rows])
