"""Batches of which each process reads its own share. No process is ever left waiting."""

from collections.abc import Iterable, Iterator

import jax
import numpy as np
from jax.sharding import Mesh

from jaxnn._backend import devices
from jaxnn._core.types import PyTree
from jaxnn._data.rows import Rows, as_rows


def synchronized(batches: Iterator[Rows], mesh: Mesh | None) -> Iterator[Rows]:
    """The same batches. An error, early end or other shape in one process is an error in all."""
    if not devices.spans_processes(mesh):
        yield from batches
        return
    while True:
        with devices.raise_in_all_processes(mesh):
            batch = next(batches, None)
        outlines = devices.gather_from_processes(_outline(batch), mesh)
        if len(set(outlines)) > 1:
            each = ", ".join(f"process {i} has {text}" for i, text in enumerate(outlines))
            raise ValueError(
                f"every process must give a batch of the same shape at each step, but {each}. "
                "Tiling the shares to one number of equal batches, and pad them to one length."
            )
        if batch is None:
            return
        yield batch


def _outline(batch: Rows | None) -> str:
    if batch is None:
        return "no more batches"
    return str(tuple(jax.tree.map(lambda a: f"{a.dtype}{list(a.shape)}", batch.ready().as_given())))


def concatenate_shards(share: Rows | None, mesh: Mesh | None) -> Rows | None:
    """The shares of all processes, end to end and on the host. None: no process has one."""
    mine = share and share.without_padding_rows().map(np.asarray).as_given()
    every: list[PyTree] = [
        one for one in devices.gather_from_processes(mine, mesh) if one is not None
    ]
    return as_rows(*jax.tree.map(lambda *arrays: np.concatenate(arrays), *every)) if every else None


def gather_batches(batches: Iterable[Rows], mesh: Mesh | None) -> Iterator[Rows]:
    """Every process's batches, in each process and in one order. The shares may be uneven."""
    mine = iter(batches)
    while True:
        with devices.raise_in_all_processes(mesh):
            batch = next(mine, None)
            batch = batch and batch.map(np.asarray)
        if not (every := list(filter(None, devices.gather_from_processes(batch, mesh)))):
            return
        yield from every
