"""`evaluate_batches`, for a data set that arrives batch by batch."""

import dataclasses
import functools
import math
from collections.abc import Iterable, Iterator

import jax
import numpy as np
from jax.sharding import Mesh

from jaxnn._backend import devices
from jaxnn._core import checks, padded
from jaxnn._core.arrays import is_traced, resized, structs
from jaxnn._core.errors import naming
from jaxnn._core.resizing import with_length
from jaxnn._core.types import Array, Figures, Inputs, Loss, Params, State, Unchecked
from jaxnn._core.weights import in_users_units
from jaxnn._data import batches as batching
from jaxnn._data import shares
from jaxnn._data.rows import Rows, as_batch
from jaxnn._layers import structure
from jaxnn._layers.function import Model
from jaxnn._layers.structure import promises
from jaxnn._scoring import data_checks, tiles, totals, versions
from jaxnn._scoring import tiling as tilings
from jaxnn._scoring.arrays import on_mesh, pieces_for, reported
from jaxnn._scoring.model_traces import Trained, outputs_like
from jaxnn._scoring.task import Metrics, Task, make_task
from jaxnn._scoring.tiling import Tiling
from jaxnn._scoring.totals import Total


def evaluate_batches(
    model: Model,
    params: Params,
    batches: Iterable[Unchecked],
    *,
    state: State = None,
    loss: Loss | None = None,
    metrics: Metrics = None,
    batch_size: int | None = None,
    mesh: Mesh | None = None,
    key: Array | None = None,
) -> Figures:
    """`evaluate` for any iterable of `(x, y)` or `(x, y, weights)`, such as a data loader.

    The figures are those of the whole data set, however uneven the batches. Where the model and
    the loss have traits that allow it, the rows and the steps of a `Padded` are filled up, so
    few shapes are compiled. Other code gets each batch as it is.

    On a mesh that spans processes, each process passes its own share of the batches, which may be
    empty, and all get the same figures.

    >>> from jaxnn import Sequential
    >>> stream = [([[3.0, 1.0]], [0]), ([[2.0, 0.0]] * 3, [1] * 3)]
    >>> float(evaluate_batches(Sequential([]), [], stream)["accuracy"])
    0.25
    """
    task = make_task(model, loss, metrics)
    trained = Trained(params, state, checks.optional_key(key))
    everywhere = tilings.requested(batch_size, mesh, None, params)
    tiling, rows = everywhere, checked_batches(batches, task)
    # Each process works alone on its own devices, so that uneven shares cannot wait on each other.
    # Sharded params need all the processes for every batch.
    alone = everywhere.mesh if everywhere.layout is None else None
    if devices.spans_processes(alone) and alone:
        tiling = dataclasses.replace(everywhere, mesh=alone.local_mesh)
        trained = tiles.for_piece(trained, 2**24 * jax.process_index())
    elif devices.spans_processes(everywhere.mesh):
        rows = shares.of_all_processes(rows, everywhere.mesh)
    with devices.using(tiling.mesh):
        with devices.failing_together(alone):
            total = tally_batches(task, tiling, on_mesh(trained, tiling), rows)
        total = functools.reduce(totals.add, devices.gather(total, alone))
        if total is None:
            raise ValueError("the data set is empty: the batches hold no rows, or are used up.")
        sums = totals.for_device(total)
        version = (
            versions.version_of(lambda _, sums: task.figures(sums), task.functions, sums)
            if task.user_metrics
            else None
        )
        return reported(task, tiles.finish(task, version)(sums), total.exponent)


def checked_batches(batches: Iterable[Unchecked], task: Task) -> Iterator[Rows]:
    for number, batch in enumerate(batches):
        yield as_batch(f"batch {number}", batch, ragged=promises(task.body).mixes_rows)


def tally_batches(
    task: Task, tiling: Tiling, trained: Trained, batches: Iterable[Rows]
) -> Total | None:
    total, first, calls, may_fill = None, None, 0, False
    for number, rows in enumerate(batches):
        if not rows.size:
            continue
        if is_traced(rows.exponent):  # The host cannot line up scales that it cannot see.
            rows = rows._replace(weights=in_users_units(rows.weights, rows.exponent), exponent=None)
        with naming(f"batch {number}"):
            if first is None:
                first, trained = rows, versions.for_scoring(task, trained, rows)
                data_checks.check_shapes(task, trained, rows)
                may_fill = task.loss_is_rowwise and tilings.takes_filler(task.body, trained, rows.x)
            rows = with_common_length(task, trained, rows, first)
            size = min(batching.bucket(rows.size, first.size), batching.piece_rows(rows))
            batch_tiling = tiling if may_fill else _as_it_is(tiling, rows)
            data_checks.check_shapes(task, trained, rows)
            data_checks.check_values(task, trained, rows)
            for piece in pieces_for(batch_tiling, rows, size):
                if may_fill and piece.real is None:  # The same program as with filler.
                    piece = piece._replace(real=np.ones(piece.size, bool))
                tally = tiles.compiled_tally(task, batch_tiling)
                sums = tally(tiles.for_piece(trained, calls), piece)
                if not is_traced(sums) and math.isnan(np.asarray(sums["loss"]["loss"].stacked)[0]):
                    data_checks.try_user_loss(task, trained, rows)
                exponent = 0 if rows.exponent is None else int(rows.exponent)
                total, calls = totals.add(total, Total(sums, exponent)), calls + 1
    return total


def _as_it_is(tiling: Tiling, rows: Rows) -> Tiling:
    if rows.is_ragged:
        tilings.refuse_batches_of_ragged(tiling.batch_size)
    return tiling.in_batches_of(tiling.batch_size or tilings.ALL_ROWS)


def with_common_length(task: Task, trained: Trained, rows: Rows, first: Rows) -> Rows:
    """Pads sequences further, if that cannot show: to the first batch's length or a power of 2."""
    is_safe = promises(task.body).ignores_masked_rows and not task.has_user_loss
    if not is_safe or not padded.has_padding(rows.x):
        return rows

    def longer(entry: Inputs, usual: Inputs) -> Inputs:
        if not (padded.is_padded(entry) and padded.is_padded(usual)):
            return entry
        time = batching.bucket(entry.values.shape[1], usual.values.shape[1])
        return batching.lengthened(entry, time)

    def outputs_for(x: Inputs) -> Inputs:
        """Traced with as many rows as the first batch, whose trace is at hand."""
        return resized(outputs_like(task.body, trained, resized(x, first.size)), rows.size)

    x = jax.tree.map(longer, rows.x, first.x, is_leaf=padded.is_padded)
    try:
        after = outputs_for(x)
    except Exception:  # The model takes no longer sequences, or a plain array has their steps.
        return rows
    if (
        padded.is_padded(x)
        and padded.is_padded(after)
        and after.values.shape[1] == x.values.shape[1]
    ):
        before = with_length(after, rows.x.values.shape[1])  # This spares a trace.
    elif structure.is_built_in(task.body) and padded.is_padded(x) and not padded.is_padded(after):
        before = after
    else:
        before = outputs_for(rows.x)
    if not padded.is_padded(after):
        return rows._replace(x=x) if before == after else rows
    for kind in task.kinds:  # Targets of another length must not come to fit.
        kind.check(before, *structs((rows.y, rows.weights)))

    def as_long_as_outputs(array: Inputs) -> Inputs:
        has_steps = array is not None and padded.plain(array).ndim > 1
        return batching.lengthened(array, after.values.shape[1]) if has_steps else array

    return rows._replace(
        x=x, y=as_long_as_outputs(rows.y), weights=as_long_as_outputs(rows.weights)
    )
