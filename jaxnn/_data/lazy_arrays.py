"""Arrays that stay in their file until a piece is needed, such as h5py's and zarr's."""

import dataclasses
import math

import jax
import numpy as np

from jaxnn._backend import tuning
from jaxnn._core.arrays import as_numpy_or_jax
from jaxnn._core.types import AnyArray, Shape, Unchecked


@dataclasses.dataclass(frozen=True, eq=False)
class Sliced:
    """Rows of a source that has only `shape`, `dtype` and slicing. Indexing reads them."""

    source: Unchecked
    chosen: np.ndarray | None = None  # The source's row for each row. None: all, in order.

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
        return int(self.source.shape[0]) if self.chosen is None else len(self.chosen)

    def __array__(self, dtype: np.dtype | None = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self[:], dtype)

    def __getitem__(self, rows: slice | np.ndarray) -> np.ndarray:
        if self.chosen is not None:
            rows = self.chosen[rows]
        if isinstance(self.source, np.ndarray):
            return self.source[rows]
        wanted = np.arange(*rows.indices(len(self))) if isinstance(rows, slice) else rows
        order = np.argsort(wanted, axis=None)
        ascending, row = wanted.ravel()[order], max(1, math.prod(self.shape[1:]))
        result = np.empty((len(order), *self.shape[1:]), self.dtype)
        # One read takes in rows that lie close together, up to a bounded span.
        near = max(tuning.SKIPPED_ELEMENTS // row, (getattr(self.source, "chunks", None) or [1])[0])
        span = max(1, tuning.PIECE_ELEMENTS // row)
        starts = np.flatnonzero((np.diff(ascending) > near) | (np.diff(ascending // span) > 0)) + 1
        for slots, close in zip(np.split(order, starts), np.split(ascending, starts), strict=True):
            if len(close):
                read = self.source[int(close[0]) : int(close[-1]) + 1]
                result[slots] = as_numpy_or_jax("the data", read)[close - close[0]]
        return result.reshape(wanted.shape + self.shape[1:])


def as_source(name: str, value: Unchecked) -> AnyArray:
    """`as_numpy_or_jax`, but an array that is not in memory stays where it is."""
    if isinstance(value, jax.Array | np.ndarray):
        return as_numpy_or_jax(name, value)
    in_memory = ("__array_interface__", "__dlpack__", "to_numpy")
    lazy = isinstance(getattr(value, "dtype", None), np.dtype) and hasattr(value, "__getitem__")
    if not lazy or any(hasattr(type(value), method) for method in in_memory) or not value.shape:
        return as_numpy_or_jax(name, value)
    as_numpy_or_jax(name, np.zeros(0, value.dtype))
    return value if isinstance(value, Sliced) else Sliced(value)


def view(array: AnyArray, rows: np.ndarray) -> AnyArray:
    """`array[rows]`, with no copy unless the array is as small as a column."""
    return (
        Sliced(array, rows)
        if isinstance(array, np.ndarray) and array.ndim > 1
        else subset(array, rows)
    )


def subset(array: AnyArray, rows: np.ndarray) -> AnyArray:
    """`array[rows]`, which is not read yet if `array` is not."""
    if not isinstance(array, Sliced):
        return array[rows]
    return Sliced(array.source, rows if array.chosen is None else array.chosen[rows])
