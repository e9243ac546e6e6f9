"""The two ways in which data reaches the loop: all on the device, or streamed from the host."""

from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import PartitionSpec

from jaxnn import _devices, _tuning
from jaxnn._arrays import narrow
from jaxnn._evaluation import data, totals
from jaxnn._evaluation.data import Rows
from jaxnn._training import loop
from jaxnn._training.loop import Plan, Run


class Position(NamedTuple):
    epoch: int
    step: int  # Within the epoch.


# The runs, where they stand, and the figures of the epochs just closed, with the epoch axis first.
Advanced = tuple[Run, Position, dict[str, np.ndarray]]


def too_large(rows: Rows | None) -> bool:
    on_host = [array for array in rows or () if isinstance(array, np.ndarray)]
    size = sum(array.size * array.dtype.itemsize for array in data.structs(on_host))
    return size > _tuning.RESIDENT_BYTES


def _scalars(*values: int) -> list[np.int32]:
    return [np.int32(value) for value in values]


def _piece(plan: Plan, rows: Rows, size: int | None = None) -> Any:
    for piece, count in data.pieces(rows, plan.row_mesh, size):
        yield piece if plan.row_mesh else _devices.place(piece, plan.mesh), count


class Resident:
    """Keeps the data on the device, so that one call can run many epochs."""

    def __init__(self, plan: Plan, train: Rows, validation: Rows | None) -> None:
        self.plan = plan
        if plan.steps == 1:
            self.train = next(_piece(plan, train, plan.rows))[0]
        else:  # Any device may need any row.
            self.train = _devices.place(train.map(narrow), plan.mesh)
        self.validation = validation and next(_piece(plan, validation, len(validation.x)))

    def advance(self, runs: Run, start: Position, budget: int) -> Advanced:
        arguments = self.train, self.validation, *_scalars(*start, budget)
        runs, *rest = loop.advance(self.plan, runs, *arguments)
        epoch, step, history = jax.tree.map(_devices.to_host, rest)
        closed = {name: values[: epoch - start.epoch].copy() for name, values in history.items()}
        return runs, Position(int(epoch), int(step)), closed


class Streamed:
    """Gathers a block of batches on the host for each call, in the order `Resident` would use."""

    def __init__(self, plan: Plan, train: Rows, validation: Rows | None) -> None:
        self.plan, self.train, self.validation = plan, train.map(_devices.to_host), validation

    def advance(self, runs: Run, start: Position, budget: int) -> Advanced:
        plan, (epoch, step) = self.plan, start
        fitting = data.piece_rows(self.train) // (plan.batch * runs.stopped.size)
        size = max(1, min(fitting, loop.block_steps(plan, runs.stopped.size)))
        count = min(size, budget, plan.steps - step)
        order = _devices.to_host(loop.streamed_rows(plan, size, runs, *_scalars(epoch, step)))
        spec = _devices.SPLIT if plan.group else PartitionSpec(None, _devices.AXIS)
        batches = _devices.place(self.train.map(lambda a: narrow(a[order])), plan.mesh, spec)
        runs = jax.block_until_ready(
            loop.streamed_steps(plan, runs, batches, *_scalars(step, count))
        )
        if step + count < plan.steps:
            return runs, Position(epoch, step + count), {}
        total = None
        for piece in _piece(plan, self.validation) if self.validation else ():
            total = totals.add(total, loop.streamed_validation(plan, runs, *piece))
        runs, figures = loop.streamed_close(
            plan, runs, place_runs(plan, jax.tree.map(narrow, total))
        )
        return (
            runs,
            Position(epoch + 1, 0),
            {k: _devices.to_host(v)[None] for k, v in figures.items()},
        )


def place_runs(plan: Plan, tree: Any) -> Any:
    return _devices.place(tree, plan.mesh, _devices.SPLIT if plan.group else _devices.WHOLE)
