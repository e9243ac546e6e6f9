"""Cuts a data set into pieces for the device, and pads batches so that few shapes are compiled.

A row is one example. A piece is a slice of a data set's rows that is sent to the device at once.
JAX compiles a function again for each new shape, so a short batch or piece is extended with padding
rows. `Rows` holds the inputs, targets and sample weights, and its mask `real` is false for padding.
"""

from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, PartitionSpec

from jaxnn._backend import devices, tuning
from jaxnn._core import padded
from jaxnn._core.arrays import abstract_with_rows, is_traced, needs_cast
from jaxnn._core.padded import Padded
from jaxnn._core.types import AnyArray, Array, Inputs, PyTree
from jaxnn._data.rows import Rows

_MIN_PADDED_SIZE = 32


def batch_positions(start: int | Array, size: int, stop: int | Array) -> tuple[AnyArray, AnyArray]:
    """Returns `size` row indices from `start`, and booleans that are false for padding rows.

    Indices from `stop` on are padding. They repeat the row `stop - 1`, because a real row is valid
    input for any layer, which a row of zeros may not be.
    """
    xp = jnp if is_traced((start, stop)) else np
    positions = start + xp.arange(size, dtype=np.int32)
    return xp.minimum(positions, stop - 1), positions < stop


def pad_rows(rows: Rows, size: int) -> Rows:
    """Appends padding rows up to a total of `size` rows."""
    was_real = rows.real
    if size == rows.size:
        return rows._replace(real=np.ones(size, bool)) if was_real is None else rows
    index, is_real = batch_positions(0, size, rows.size)
    # Index on the host. JAX would compile for each number of rows, and it raises for rows that are
    # sharded over an `Explicit` mesh axis.
    rows = rows.map(lambda a: (a if is_traced(a) else devices.to_host(a))[index])
    return rows._replace(real=is_real if was_real is None else was_real[index] & is_real)


def abstract_padded_rows(rows: Rows, size: int) -> Rows:
    """Returns the shapes and dtypes of `size` such rows, with the mask that `pad_rows` adds."""
    return abstract_with_rows(rows, size)._replace(real=jax.ShapeDtypeStruct((size,), np.bool_))


def batch_spec(batch: Rows, mesh: Mesh | None) -> PartitionSpec:
    """Shards a batch if its rows divide evenly among the devices, and replicates it otherwise."""
    divides_evenly = not (batch.is_ragged or batch.size % devices.num_shards(mesh))
    return devices.SHARDED_LEADING_AXIS if divides_evenly else devices.REPLICATED


def rows_with_weight(rows: Rows) -> np.ndarray:
    """Returns, for each row, whether any of its sample weights is nonzero."""
    if rows.weights is None:
        return np.ones(rows.size, bool)
    return np.asarray(devices.to_host(rows.weights).reshape(rows.size, -1).any(axis=1))


def require_full_batch(num_rows: int, batch_size: int) -> None:
    """Raises if `drop_last=True` would drop the only batch."""
    if num_rows < batch_size:
        raise ValueError(
            f"drop_last=True would leave no batch, since batch_size exceeds the {num_rows} rows."
        )


def with_casts(function: Callable[..., PyTree], like: Rows) -> Callable[..., PyTree]:
    """Makes the jitted `function(first, rows)` take rows of the same types as `like`."""
    if not any(map(needs_cast, like.arrays)):
        return function
    return lambda first, rows: function(first, rows.load_and_cast())


def max_piece_rows(rows: Rows) -> int:
    """Returns the maximum number of rows to send to the device at once."""
    return max(1, tuning.PIECE_ELEMENTS // rows.row_elements)


def piece_size(rows: Rows, mesh: Mesh | None) -> int:
    """Returns the rows per piece, for the fewest equal pieces that are small enough to send."""
    size = rows.size
    if rows.on_host:
        num_pieces = _ceil_divide(size, max_piece_rows(rows))
        size = _ceil_divide(size, num_pieces)
    return devices.round_up_to_shards(size, mesh)


def _ceil_divide(a: int, b: int) -> int:
    return -(-a // b)


def pieces(
    rows: Rows, mesh: Mesh | None, size: int | None = None, *, unpadded_multiple: int = 0
) -> Iterator[Rows]:
    """Yields the data set in pieces that a jitted function can take.

    Args:
        rows: The data set.
        mesh: The devices to place the pieces on, or None to leave the transfer to `jit`.
        size: The number of rows per piece. By default, host data is cut into pieces that are small
            enough to send at once, and data that is already on the device is a single piece.
        unpadded_multiple: If nonzero, no piece is padded, every piece but the last has a
            multiple of this many rows, and the pieces are replicated over `mesh`. If 0, all pieces
            are padded to the same size and sharded over `mesh`.
    """
    count, pads_and_shards = rows.size, not unpadded_multiple
    size = piece_size(rows, None) if size is None else size
    size = (
        _ceil_divide(size, unpadded_multiple) * unpadded_multiple
        if unpadded_multiple
        else devices.round_up_to_shards(size, mesh)
    )
    for start in range(0, count, size):
        piece = rows if size >= count else rows.cut(start, start + size)
        piece = piece.load_and_cast()
        if pads_and_shards and count % size:  # Full pieces get a mask too, so that all look alike.
            piece = pad_rows(piece, size)
        if mesh is not None:
            piece = devices.place(
                piece, mesh, devices.SHARDED_LEADING_AXIS if pads_and_shards else devices.REPLICATED
            )
        yield piece


def padded_size(size: int, usual: int | None = None) -> int:
    """Rounds `size` up to a power of two, at least 32, unless it is the `usual` batch size.

    Code for the usual size is compiled anyway, so padding such a batch would save nothing.
    """
    return size if size == usual else max(_MIN_PADDED_SIZE, 1 << (size - 1).bit_length())


def padded_batch_size(rows: int, usual: int, largest: int) -> int:
    """Returns `padded_size`, but at most the `largest` batch so far, known to fit in memory."""
    return min(padded_size(rows, usual), largest)


def pad_time_axis(array: Inputs, time: int) -> Inputs:
    """Appends zeros along axis 1 of an array or a `Padded`, up to `time` steps."""
    if padded.is_padded(array):
        return Padded(pad_time_axis(array.values, time), array.lengths)
    if array.shape[1] >= time:
        return array
    widths = [(0, 0), (0, time - array.shape[1])] + [(0, 0)] * (array.ndim - 2)
    return jnp.pad(array, widths) if is_traced(array) else np.pad(devices.to_host(array), widths)
