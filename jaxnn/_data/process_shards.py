"""Coordinates batches in a multi-process run, where each process loads its own shard of the data.

The processes must make the same sequence of collective calls. If one process raised or ran out of
batches while the others carried on, the others would hang. These functions prevent that.

A `Rows` is a batch: its inputs, targets and sample weights, with one row per example.
"""

from collections.abc import Iterable, Iterator

import jax
import numpy as np
from jax.sharding import Mesh

from jaxnn._backend import devices
from jaxnn._core.types import PyTree
from jaxnn._data.rows import Rows, as_rows


def synchronize_batches(batches: Iterator[Rows], mesh: Mesh | None) -> Iterator[Rows]:
    """Yields this process's batches, and checks before each batch that all processes agree.

    Every process raises if any process raises, ends early, or has a batch of another shape.
    """
    if not devices.spans_processes(mesh):
        yield from batches
        return
    while True:
        with devices.raise_in_all_processes(mesh):
            batch = next(batches, None)
        shapes = devices.gather_from_processes(_describe_shapes(batch), mesh)
        if len(set(shapes)) > 1:
            details = ", ".join(f"process {i} has {text}" for i, text in enumerate(shapes))
            raise ValueError(
                f"every process must give a batch of the same shape at each step, but {details}. "
                "Give every process the same number of equally large batches, and pad sequences "
                "to the same length."
            )
        if batch is None:
            return
        yield batch


def _describe_shapes(batch: Rows | None) -> str:
    if batch is None:
        return "no more batches"
    return str(
        tuple(jax.tree.map(lambda a: f"{a.dtype}{list(a.shape)}", batch.load_and_cast().as_tuple()))
    )


def concatenate_shards(shard: Rows | None, mesh: Mesh | None) -> Rows | None:
    """Concatenates the rows of all processes on the host. Returns None if no process has rows."""
    # The mask `real`, which marks the rows that are not padding, is dropped.
    local = None if shard is None else shard.without_real_mask().map(np.asarray).as_tuple()
    shards: list[PyTree] = [
        arrays for arrays in devices.gather_from_processes(local, mesh) if arrays is not None
    ]
    if not shards:
        return None
    return as_rows(*jax.tree.map(lambda *arrays: np.concatenate(arrays), *shards))


def gather_batches(batches: Iterable[Rows], mesh: Mesh | None) -> Iterator[Rows]:
    """Yields the batches of all processes, in the same order in every process.

    The processes may have different numbers of batches, and batches of different sizes.
    """
    local_batches = iter(batches)
    while True:
        with devices.raise_in_all_processes(mesh):
            batch = next(local_batches, None)
            batch = None if batch is None else batch.map(np.asarray)
        gathered = list(filter(None, devices.gather_from_processes(batch, mesh)))
        if not gathered:
            return
        yield from gathered
