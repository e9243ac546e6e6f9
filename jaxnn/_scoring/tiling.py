"""Decides how scoring may cut a data set, so that the cuts never show in the result."""

import dataclasses

import jax
from jax.sharding import Mesh

from jaxnn._backend import devices, tuning
from jaxnn._backend.layouts import Layout
from jaxnn._core import checks
from jaxnn._core.arrays import is_traced
from jaxnn._core.types import Inputs, Leaf, Params
from jaxnn._data.rows import Rows
from jaxnn._layers.protocol import Layer
from jaxnn._layers.structure import promises
from jaxnn._scoring import buckets, row_trials
from jaxnn._scoring.footprint import Footprint, footprint
from jaxnn._scoring.model_traces import Trained
from jaxnn._scoring.task import Task

ALL_ROWS = 2**31 - 1


@dataclasses.dataclass(frozen=True)
class Tiling:
    """How rows go through a model.

    Args:
        batch_size: The most rows in a tile. None is tuned for the back end.
        cpu: Whether they run on CPU. None: lowering will tell.
        mesh: The devices.
        exact: Whether tiles have exactly `batch_size` rows, then the rest, and never any filler.
        layout: That of sharded params.
        by_length: The lengths that tiles of padded sequences are cut to.
    """

    batch_size: int | None = None
    cpu: bool | None = None
    mesh: Mesh | None = None
    exact: bool = False
    layout: Layout | None = None
    by_length: buckets.Buckets = ()

    @property
    def is_unsplit(self) -> bool:
        """Whether the compiler shares out each tile. Otherwise each device tiles its own rows."""
        return self.exact or self.layout is not None

    def in_batches_of(self, size: int) -> "Tiling":
        return dataclasses.replace(self, batch_size=size, exact=True)


def requested(batch_size: int | None, mesh: Mesh | None, x: Leaf, params: Params) -> Tiling:
    layout = Layout.of(params, mesh) if jax.device_count() > 1 else None
    mesh = devices.working_mesh(layout.mesh if layout else mesh, x)
    if mesh is not None:
        cpu: bool | None = devices.is_cpu(mesh)
    else:
        cpu = tuning.on_cpu(
            x if isinstance(x, jax.Array) and (is_traced(x) or x.committed) else params
        )
    return Tiling(checks.optional_count("batch_size", batch_size), cpu, mesh, layout=layout)


def tuned_rows(model: Layer, trained: Trained, x: Inputs, cpu: bool) -> int:
    return _rows_for(footprint(model, trained, x), cpu)


def _rows_for(row: Footprint, cpu: bool) -> int:
    return tuning.tile_rows(row.widest, cpu=cpu, positions=row.positions, convolves=row.convolves)


def takes_filler(model: Layer, trained: Trained, x: Inputs) -> bool:
    """Whether other rows are known to change nothing at inference, not even a random draw."""
    if promises(model).declared:
        return promises(model).ignores_masked_rows
    is_apart = row_trials.is_known_apart(model, trained, x, training=False)
    return is_apart and not row_trials.samples(model, trained, x)


def safe(tiling: Tiling, model: Layer, task: Task | None, trained: Trained, rows: Rows) -> Tiling:
    """`tiling`, as far as the model and the task's loss allow it."""
    loss_is_rowwise = task is None or task.loss_is_rowwise
    if rows.is_ragged:
        refuse_batches_of_ragged(tiling.batch_size)
        return tiling.in_batches_of(ALL_ROWS)
    model_is_rowwise = takes_filler(model, trained, rows.x)
    if model_is_rowwise and loss_is_rowwise:
        return _with_buckets(tiling, model, trained, rows)
    if tiling.batch_size:
        return tiling.in_batches_of(tiling.batch_size)
    try:
        tile = tuned_rows(model, trained, rows.x, tiling.cpu is not False)
    except Exception:  # It takes only some numbers of rows.
        return tiling.in_batches_of(ALL_ROWS)
    may_tile = tile < rows.size and (
        model_is_rowwise
        or (
            not row_trials.samples(model, trained, rows.x)
            and row_trials.model_keeps_rows_apart(model, trained, rows.x, tile, training=False)
        )
    )
    if may_tile and task is not None and not loss_is_rowwise:
        may_tile = row_trials.loss_keeps_rows_apart(task, trained, rows, tile)
    return tiling.in_batches_of(tile if may_tile else ALL_ROWS)


def _with_buckets(tiling: Tiling, model: Layer, trained: Trained, rows: Rows) -> Tiling:
    if not tiling.cpu or tiling.is_unsplit:
        return tiling

    def tile_rows(row: Footprint, _time: int) -> int:
        return min(tiling.batch_size or rows.size, _rows_for(row, cpu=True))

    return dataclasses.replace(tiling, by_length=buckets.choose(model, trained, rows, tile_rows))


def refuse_batches_of_ragged(batch_size: int | None) -> None:
    if batch_size is not None:
        raise ValueError(
            "the arrays differ in their numbers of rows, as nodes and edges do, so they cannot be "
            "cut into batches or folds. Pass them whole, or make the batches yourself for "
            "fit_batches or evaluate_batches."
        )
