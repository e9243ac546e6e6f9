"""Cuts rows into pieces, and fills them up so that few shapes are compiled."""

from collections.abc import Iterator

import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jaxnn._backend import devices, tuning
from jaxnn._core import padded
from jaxnn._core.arrays import is_traced
from jaxnn._core.padded import Padded
from jaxnn._core.types import AnyArray
from jaxnn._data.rows import Rows

_SMALLEST_BUCKET = 32


def batch_positions(start: AnyArray, size: int, stop: AnyArray) -> tuple[AnyArray, AnyArray]:
    """The positions in a batch of `size` from `start`, and which of them are real.

    This is how every batch is filled up: the last row before `stop` repeats, since a real row is
    safe input for any layer.
    """
    xp = jnp if is_traced((start, stop)) else np
    positions = start + xp.arange(size, dtype=np.int32)
    return xp.minimum(positions, stop - 1), positions < stop


def pad_rows(rows: Rows, size: int) -> Rows:
    (index, real), was_real = batch_positions(0, size, rows.size), rows.real
    if size != rows.size:
        # On the host, because JAX would compile for each count, or refuse on an Explicit axis.
        rows = rows.map(lambda a: (a if is_traced(a) else devices.to_host(a))[index])
    return rows._replace(real=real if was_real is None else was_real[index] & real)


def piece_rows(rows: Rows) -> int:
    return max(1, tuning.PIECE_ELEMENTS // rows.row_elements)


def piece_size(rows: Rows, mesh: Mesh | None) -> int:
    """The one size of the pieces in which rows cross to the device."""
    count = rows.size
    return devices.round_up_to_shards(
        -(-count // -(-count // piece_rows(rows))) if rows.on_host else count, mesh
    )


def pieces(
    rows: Rows, mesh: Mesh | None, size: int | None = None, *, whole: int = 0
) -> Iterator[Rows]:
    """The rows in pieces that are ready for the device. Data that is there already is one piece.

    Args:
        rows: The data.
        mesh: Where to place the pieces.
        size: The rows in each. None is as many as may cross to the device at once.
        whole: If 0, every piece is filled up to one size, and split over the mesh. Otherwise there
            is no filler, and only the last piece is no multiple of this.
    """
    count = rows.size
    size = piece_size(rows, None) if size is None else size
    size = size + -size % whole if whole else devices.round_up_to_shards(size, mesh)
    for start in range(0, count, size):
        piece = rows if size >= count else rows.cut(start, start + size)
        piece = pad_rows(piece.ready(), size) if count % size and not whole else piece.ready()
        if mesh is not None:
            piece = devices.place(piece, mesh, devices.WHOLE if whole else devices.SPLIT)
        yield piece


def padded_size(count: int, usual: int | None = None) -> int:
    """The size to fill up to: the usual one, or else a power of two."""
    return count if count == usual else max(_SMALLEST_BUCKET, 1 << (count - 1).bit_length())


def padded_batch_size(rows: int, usual: int, largest: int) -> int:
    """The rows to fill a batch up to. They never pass the largest batch so far, which fits."""
    return min(padded_size(rows, usual), largest)


def pad_time_axis(array: AnyArray, time: int) -> AnyArray:
    """`array` with zeros after its steps, up to `time`."""
    if padded.is_padded(array):
        return Padded(pad_time_axis(array.values, time), array.lengths)
    if array.shape[1] >= time:
        return array
    gaps = [(0, 0), (0, time - array.shape[1])] + [(0, 0)] * (array.ndim - 2)
    return jnp.pad(array, gaps) if is_traced(array) else np.pad(devices.to_host(array), gaps)
