"""`evaluate_batches`, for a data set that arrives batch by batch."""

import json
import math
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from jaxnn import _devices
from jaxnn._arrays import is_readable, is_traced, narrow
from jaxnn._evaluation import data, tiles, totals
from jaxnn._evaluation.data import Rows
from jaxnn._evaluation.task import Metrics, Task, make_task
from jaxnn._evaluation.whole import finish, make_tiling, on_mesh
from jaxnn._models.running import Model
from jaxnn._types import Array, Loss, Params, PyTree, State

_SMALLEST_PIECE = 32


def evaluate_batches(
    model: Model,
    params: Params,
    batches: Iterable[Any],
    *,
    state: State = None,
    loss: Loss | None = None,
    metrics: Metrics = None,
    batch_size: int | None = None,
    mesh: Mesh | None = None,
) -> dict[str, Array]:
    """`evaluate` for any iterable of `(x, y)` or `(x, y, weights)`, such as a data loader.

    The figures are those of the whole data set, however uneven the batches. Batches are filled up
    to the first one's size or to a power of two, so few shapes are compiled.

    On a mesh that spans processes, each process passes its own share of the batches, which may be
    empty, and all get the same figures.
    """
    task = make_task(model, loss, metrics)
    everywhere = _devices.working_mesh(mesh, None)
    # Each process works alone on its own devices, so that uneven shares cannot wait on each other.
    tiling = make_tiling(batch_size, everywhere and everywhere.local_mesh, None, params)
    total, first = None, None
    with _devices.using(tiling.mesh):
        with _devices.failing_together(everywhere):
            shared = on_mesh((params, state), tiling)
            for number, batch in enumerate(batches):
                rows = data.as_labelled_rows(f"batch {number}", batch)
                if len(rows.x):
                    first = first or data.structs(rows)
                    try:
                        total = _add_batch(total, task, tiling, shared, rows, first.x.shape[0])
                    except ValueError as error:
                        raise ValueError(f"batch {number}: {error}") from error
        if _devices.spans_processes(everywhere):
            total = _add_processes(total, task, shared, first, everywhere)
        if total is None:
            raise ValueError("the data set is empty: the batches hold no rows, or are used up.")
        return finish(task, total)


def _add_batch(
    total: PyTree,
    task: Task,
    tiling: tiles.Tiling,
    shared: tuple[Params, State],
    rows: Rows,
    usual: int,
) -> PyTree:
    task.refuse_bad_labels(*shared, rows)
    count = len(rows.x)
    size = count if count == usual else max(_SMALLEST_PIECE, 1 << (count - 1).bit_length())
    size = min(size, data.piece_rows(rows))
    if size != count:  # Filling up on the device would compile for each count.
        rows = rows.map(lambda array: np.asarray(array) if is_readable(array) else array)
    for piece, real in data.pieces(rows, tiling.mesh, size):
        real = np.int32(len(piece.x)) if real is None else real
        part = tiles.tally(task, tiling, *shared, piece, real)
        if not is_traced(part) and math.isnan(np.asarray(part["loss"])[0]):
            task.try_own_loss(*shared, rows)
        total = totals.add(total, part)
    return total


def _add_processes(
    total: PyTree, task: Task, shared: tuple[Params, State], first: Any, mesh: Mesh | None
) -> PyTree:
    """Sums the totals of all processes. One with no rows learns their shapes from another."""
    text = json.dumps([a and [a.shape, a.dtype.name] for a in first]) if first else ""
    texts = [text for text in _devices.gather(np.array(text, "S1024"), mesh) if text]
    if not texts:
        return None
    if total is None:
        like = Rows(*(a and jax.ShapeDtypeStruct(*a) for a in json.loads(texts[0])))
        shapes = tiles.tally.eval_shape(task, tiles.Tiling(), *data.structs(shared), like, None)
        total = totals.add(None, jax.tree.map(lambda a: np.zeros(a.shape, a.dtype), shapes))

    def add(leaf: np.ndarray) -> Any:
        # Counts are integers only if no process had weights. Float64 holds either exactly.
        whole, values = _devices.gather((leaf.dtype.kind == "i", leaf.astype(np.float64)), mesh)
        return narrow(np.asarray(values.sum(axis=0), np.int64 if whole.all() else np.float64))

    return jax.tree.map(add, total)
