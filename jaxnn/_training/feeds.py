"""How arrays reach the loop: all on the device, or in blocks that the host gathers."""

from collections.abc import Iterator
from typing import NamedTuple, Protocol

import jax
import numpy as np
from jax.sharding import PartitionSpec

from jaxnn._backend import devices, tuning
from jaxnn._core.arrays import narrow, structs
from jaxnn._core.types import Leaf, PyTree
from jaxnn._core.weights import in_users_units
from jaxnn._data import batches
from jaxnn._data.rows import Rows
from jaxnn._scoring import totals
from jaxnn._training import loop
from jaxnn._training.plan import Plan, Run

History = dict[str, np.ndarray]  # The epoch axis is the first.


class Position(NamedTuple):
    epoch: int
    step: int  # Within the epoch.


class Feed(Protocol):
    def advance(
        self, runs: Run, start: Position, budget: int
    ) -> tuple[Run, Position, int, History]:
        """Takes up to `budget` steps. Also gives their number, and the closed epochs' figures."""


def too_large(rows: Rows | None) -> bool:
    on_host = [array for array in rows.arrays if not isinstance(array, jax.Array)] if rows else []
    size = sum(array.size * array.dtype.itemsize for array in structs(on_host))
    return size > tuning.RESIDENT_BYTES


def place_runs(plan: Plan, tree: PyTree) -> PyTree:
    return devices.place(tree, plan.mesh, devices.SPLIT if plan.group else devices.WHOLE)


def closed(plan: Plan, runs: Run, validation: totals.Total | None) -> tuple[Run, History]:
    """Ends an epoch from the host."""
    given = validation and place_runs(plan, totals.for_device(validation))
    runs, figures = loop.streamed_close(plan)(runs, given)
    history = {name: devices.to_host(own)[None] for name, own in figures.items()}
    return runs, _in_users_units(plan, history, validation.exponent if validation else None)


def _in_users_units(plan: Plan, history: History, exponent: Leaf) -> History:
    if exponent and "confusion_matrix" in (metric.name for metric in plan.task.named_metrics):
        name = "val_confusion_matrix"
        return history | {name: np.asarray(in_users_units(history[name], exponent))}
    return history


def _scalars(*numbers: int) -> list[np.int32]:
    return [np.int32(number) for number in numbers]


def _pieces(plan: Plan, rows: Rows, size: int | None, whole: int) -> Iterator[Rows]:
    for piece in batches.pieces(rows, plan.row_mesh, size, whole=whole):
        yield piece if plan.row_mesh else devices.place(piece, plan.mesh)


class Resident:
    """Keeps the data on the device, so that one call can run many epochs."""

    def __init__(self, plan: Plan, train: loop.Data, validation: Rows | None) -> None:
        self.plan, self.exponent = plan, validation and validation.exponent
        even = plan.fills or not plan.rows % devices.shares(plan.row_mesh)
        # Where batches are drawn, any device may need any row.
        rows = next(_pieces(plan, train.rows, plan.rows, not (plan.is_full_batch and even)))
        self.train = train._replace(rows=rows)
        self.validation = validation and next(
            _pieces(plan, validation, validation.size, bool(plan.validation_batch))
        )

    def advance(
        self, runs: Run, start: Position, budget: int
    ) -> tuple[Run, Position, int, History]:
        arguments = self.train, self.validation, *_scalars(*start, budget)
        runs, *rest = loop.advance(self.plan)(runs, *arguments)
        epoch, step, history = jax.tree.map(devices.to_host, rest)
        count = int(epoch) - start.epoch
        history = _in_users_units(
            self.plan, {k: v[:count] for k, v in history.items()}, self.exponent
        )
        return (
            runs,
            Position(int(epoch), int(step)),
            count * self.plan.steps + int(step) - start.step,
            history,
        )


class Gathered:
    """Gathers a block of batches on the host for each call, in the order `Resident` would use."""

    def __init__(self, plan: Plan, train: loop.Data, validation: Rows | None) -> None:
        rows = train.rows.map(lambda a: devices.to_host(a) if isinstance(a, jax.Array) else a)
        self.plan, self.train, self.validation = plan, train._replace(rows=rows), validation

    def advance(
        self, runs: Run, start: Position, budget: int
    ) -> tuple[Run, Position, int, History]:
        plan, (epoch, step), rows = self.plan, start, self.train.rows
        fitting = batches.piece_rows(rows) // (plan.batch * runs.stopped.size)
        size = max(1, min(fitting, loop.block_steps(plan, runs.stopped.size)))
        count = min(size, budget, plan.steps - step)
        order = devices.to_host(loop.streamed_rows(plan, size)(runs, *_scalars(epoch, step)))
        spec = devices.SPLIT if plan.group else PartitionSpec(None, devices.AXIS)
        spec = devices.WHOLE if plan.slots % devices.shares(plan.row_mesh) else spec
        block = self.train._replace(
            rows=devices.place(rows.map(lambda a: narrow(a[order])), plan.mesh, spec)
        )
        runs = jax.block_until_ready(loop.streamed_steps(plan)(runs, block, *_scalars(step, count)))
        if step + count < plan.steps:
            return runs, Position(epoch, step + count), count, {}
        total = None
        if self.validation is not None:
            for number, piece in enumerate(
                _pieces(plan, self.validation, None, plan.validation_batch or 0)
            ):
                part = loop.streamed_validation(plan)(runs, piece, np.int32(number))
                total = totals.add(total, totals.Total(part, int(self.validation.exponent or 0)))
        runs, history = closed(plan, runs, total)
        return runs, Position(epoch + 1, 0), count, history
