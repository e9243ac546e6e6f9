"""Places training and validation data on the device, if there is enough memory.

`Rows` is a data set, in which a row is one example. `placement.mesh` holds the training devices,
and `placement.row_mesh` is the mesh that batches are sharded over, or None if they are not sharded.
"""

from collections.abc import Iterator

import jax

from jaxnn._backend import devices, tuning
from jaxnn._core.arrays import abstract_like, total_bytes
from jaxnn._data import batches
from jaxnn._data.rows import Rows
from jaxnn._training.chunk import DeviceData
from jaxnn._training.placement import DevicePlacement
from jaxnn._training.setup import Setup


def fits_on_device(rows: Rows, placement: DevicePlacement) -> bool:
    """Returns whether the data can stay on the device for the entire run, in every process."""
    max_bytes = tuning.max_dataset_bytes_on_device(devices.free_bytes(placement.mesh, rows.arrays))
    on_host = abstract_like([array for array in rows.arrays if not isinstance(array, jax.Array)])
    if rows.is_ragged:  # Arrays of different lengths, such as a graph's, cannot be split.
        return True
    return total_bytes(on_host) <= min(devices.gather_from_processes(max_bytes, placement.mesh))


def iter_pieces(
    rows: Rows, placement: DevicePlacement, size: int | None, unpadded_multiple: int
) -> Iterator[Rows]:
    """Yields the data in pieces of about `size` rows, placed on the training devices.

    If `size` is None, it is chosen automatically. If `unpadded_multiple` is 0, the pieces are
    padded to one size and sharded. Otherwise they are replicated and unpadded, and the size of each
    piece but the last is a multiple of that number.
    """
    for piece in batches.pieces(
        rows, placement.row_mesh, size, unpadded_multiple=unpadded_multiple
    ):
        yield piece if placement.row_mesh else devices.place(piece, placement.mesh)


def place_rows(rows: Rows, placement: DevicePlacement, *, is_sharded: bool) -> DeviceData:
    """Places all rows on the devices: sharded, with padding rows if needed, or else replicated."""
    # One piece holds all the rows. `unpadded_multiple` is 0 to shard it, and 1 to replicate it.
    return DeviceData(
        next(iter_pieces(rows, placement, rows.size, unpadded_multiple=int(not is_sharded)))
    )


def place_training_data(setup: Setup) -> DeviceData | None:
    """Places the training data on the devices. Returns None if it must stay on the host."""
    rows, placement = setup.train_data, setup.placement
    if setup.batch_size < rows.size:
        if not fits_on_device(rows, placement):
            return None
        # After shuffling, any device may need any row.
        return place_rows(rows, placement, is_sharded=False)
    # Full-batch training needs all the data on the devices, however large it is.
    # Padding rows, if the model allows them, make any size divide evenly.
    divides_evenly = setup.pads_batches or not rows.size % devices.num_shards(placement.row_mesh)
    return place_rows(rows, placement, is_sharded=divides_evenly and not rows.is_ragged)
