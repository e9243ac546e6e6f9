"""Puts training and validation data on the device, if there is room for it."""

from collections.abc import Iterator

import jax

from jaxnn._backend import devices, tuning
from jaxnn._core.arrays import abstract_like, total_bytes
from jaxnn._data import batches
from jaxnn._data.rows import Rows
from jaxnn._training.chunk import Dataset
from jaxnn._training.placement import Placement
from jaxnn._training.setup import Setup


def fits_on_device(rows: Rows, placement: Placement) -> bool:
    most = tuning.resident_bytes(devices.free_bytes(placement.mesh, rows.arrays))
    on_host = abstract_like([array for array in rows.arrays if not isinstance(array, jax.Array)])
    return rows.is_ragged or total_bytes(on_host) <= min(
        devices.gather_from_processes(most, placement.mesh)
    )


def pieces(rows: Rows, placement: Placement, size: int | None, whole: int) -> Iterator[Rows]:
    """`batches.pieces`, on the run's devices."""
    for piece in batches.pieces(rows, placement.row_mesh, size, whole=whole):
        yield piece if placement.row_mesh else devices.place(piece, placement.mesh)


def on_device(rows: Rows, placement: Placement, *, is_sharded: bool) -> Dataset:
    """Sharded rows get padding rows where needed. Otherwise each device has all the rows."""
    return Dataset(next(pieces(rows, placement, rows.size, whole=int(not is_sharded))))


def training_data(setup: Setup) -> Dataset | None:
    """None: it stays on the host. A full batch must go to the device in any case."""
    rows, placement = setup.train, setup.placement
    if setup.batch_size < rows.size:  # Any device may need any row.
        return (
            on_device(rows, placement, is_sharded=False)
            if fits_on_device(rows, placement)
            else None
        )
    is_even = setup.pads_batches or not rows.size % devices.num_shards(placement.row_mesh)
    return on_device(rows, placement, is_sharded=is_even and not rows.is_ragged)
