"""A data set's arrays, and the pieces in which they reach the device."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jaxnn import _devices, _tuning
from jaxnn._arrays import as_data, is_traced, narrow
from jaxnn._types import ArrayLike, PyTree


class Rows(NamedTuple):
    """Arrays with the same first axis."""

    x: Any
    y: Any = None
    weights: Any = None

    def map(self, function: Any) -> "Rows":
        return Rows(*(None if array is None else function(array) for array in self))

    @property
    def on_host(self) -> bool:
        return any(isinstance(array, np.ndarray) for array in self)

    @property
    def row_elements(self) -> int:
        return max(1, sum(math.prod(array.shape[1:]) for array in self if array is not None))


def as_rows(x: ArrayLike, y: ArrayLike | None = None, weights: ArrayLike | None = None) -> Rows:
    rows = Rows(
        as_data("x", x),
        None if y is None else as_data("y", y),
        None if weights is None else as_data("weights", weights),
    )
    size = rows.x.shape[:1]
    for name, array in zip(Rows._fields, rows, strict=True):
        if array is not None and (not size or array.shape[:1] != size):
            raise ValueError(
                f"x, y and weights need one entry for each row on their first axis, but x has "
                f"shape {rows.x.shape}" + ("." if name == "x" else f" and {name} {array.shape}.")
            )
    return rows


def as_labelled_rows(name: str, arrays: Any) -> Rows:
    if not isinstance(arrays, tuple | list) or len(arrays) not in (2, 3) or arrays[1] is None:
        raise TypeError(f"{name} must be (x, y) or (x, y, weights), with labels in y.")
    return as_rows(*arrays)


def refuse_empty(rows: Rows) -> Rows:
    if not rows.x.shape[0]:
        raise ValueError(f"the data set is empty: x has shape {rows.x.shape}.")
    return rows


def structs(tree: PyTree) -> PyTree:
    """The shapes and dtypes that `tree` will have under `jit`."""

    def struct(leaf: Any) -> jax.ShapeDtypeStruct:
        dtype = leaf.dtype if hasattr(leaf, "dtype") else jnp.result_type(leaf)
        if isinstance(dtype, np.dtype):
            dtype = jax.dtypes.canonicalize_dtype(dtype.newbyteorder("="))
        return jax.ShapeDtypeStruct(np.shape(leaf), dtype)

    return jax.tree.map(struct, tree)


def fill_up(array: Any, size: int) -> Any:
    """Repeats the last row up to `size` rows. A real row is safe input for any layer."""
    if len(array) == size:
        return array
    xp = np if isinstance(array, np.ndarray) else jnp
    return xp.pad(array, [(0, size - len(array))] + [(0, 0)] * (array.ndim - 1), mode="edge")


def piece_rows(rows: Rows) -> int:
    return max(1, _tuning.PIECE_ELEMENTS // rows.row_elements)


def pieces(rows: Rows, mesh: Mesh | None, size: int | None = None) -> Iterator[tuple[Rows, Any]]:
    """Pieces of one size, each with its number of real rows, or None if no piece is filled up.

    Data that is already on the device is a single piece.
    """
    count = rows.x.shape[0]
    if size is None:
        size = -(-count // -(-count // piece_rows(rows))) if rows.on_host else count
    size = _devices.round_up(size, mesh)
    for start in range(0, count, size):
        piece = rows if size >= count else rows.map(lambda a, at=start: a[at : at + size])
        if mesh is not None and count % size:
            piece = piece.map(_paddable)
        piece = piece.map(lambda array: fill_up(narrow(array), size))
        if mesh is not None:
            piece = _devices.place(piece, mesh, _devices.SPLIT)
        yield piece, np.int32(min(size, count - start)) if count % size else None


def _paddable(array: Any) -> Any:
    # JAX will not pad an axis that is split over Explicit devices.
    spread = isinstance(array, jax.Array) and not is_traced(array) and len(array.devices()) > 1
    return _devices.to_host(array) if spread else array
