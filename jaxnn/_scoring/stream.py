"""`evaluate_batches`, for a data set that arrives batch by batch."""

import dataclasses
import functools
import math
from collections.abc import Iterable

import jax
import numpy as np
from jax.sharding import Mesh

from jaxnn._backend import devices
from jaxnn._core import checks, padded
from jaxnn._core.arrays import is_traced, resized, structs
from jaxnn._core.types import Array, Figures, Inputs, Loss, Params, State, Unchecked
from jaxnn._core.weights import in_users_units
from jaxnn._data import batches as batching
from jaxnn._data.rows import Rows, as_batch
from jaxnn._layers.base import naming
from jaxnn._layers.function import Function, Model
from jaxnn._scoring import admission, tiles, totals
from jaxnn._scoring.admission import Trained
from jaxnn._scoring.task import Metrics, Task, make_task
from jaxnn._scoring.tiles import Tiling
from jaxnn._scoring.totals import Total
from jaxnn._scoring.whole import make_tiling, on_mesh, pieces_for, reported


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

    The figures are those of the whole data set, however uneven the batches. For a built-in loss,
    the rows and the steps of a `Padded` are filled up to the first batch's number or to a power of
    two, so few shapes are compiled. A loss of your own gets each batch as it is.

    On a mesh that spans processes, each process passes its own share of the batches, which may be
    empty, and all get the same figures.

    >>> from jaxnn import Sequential
    >>> stream = [([[3.0, 1.0]], [0]), ([[2.0, 0.0]] * 3, [1] * 3)]
    >>> float(evaluate_batches(Sequential([]), [], stream)["accuracy"])
    0.25
    """
    task, trained = (
        make_task(model, loss, metrics),
        Trained(params, state, checks.optional_key(key)),
    )
    everywhere = devices.working_mesh(mesh, None)
    # Each process works alone on its own devices, so that uneven shares cannot wait on each other.
    tiling = make_tiling(batch_size, everywhere and everywhere.local_mesh, None, params)
    if devices.spans_processes(everywhere):
        trained = tiles.for_piece(trained, 2**24 * jax.process_index())
    with devices.using(tiling.mesh):
        with devices.failing_together(everywhere):
            total = tally_batches(task, tiling, on_mesh(trained, tiling), batches)
        total = functools.reduce(totals.add, devices.gather(total, everywhere))
        if total is None:
            raise ValueError("the data set is empty: the batches hold no rows, or are used up.")
        return reported(task, tiles.finish(task)(totals.for_device(total)), total.exponent)


def tally_batches(
    task: Task, tiling: Tiling, trained: Trained, batches: Iterable[Unchecked]
) -> Total | None:
    total, first, calls = None, None, 0
    for number, batch in enumerate(batches):
        rows = as_batch(f"batch {number}", batch)
        if not rows.size:
            continue
        first = first or rows
        if is_traced(rows.exponent):  # The host cannot line up scales that it cannot see.
            rows = rows._replace(weights=in_users_units(rows.weights, rows.exponent), exponent=None)
        own = (
            dataclasses.replace(tiling, batch_size=tiling.batch_size or rows.size)
            if task.has_own_loss
            else tiling
        )
        with naming(f"batch {number}"):
            rows = with_common_length(task, trained, rows, first)
            admission.check_shapes(task, trained, rows)
            admission.check_values(task, trained, rows)
            size = min(batching.bucket(rows.size, first.size), batching.piece_rows(rows))
            for piece in pieces_for(task, own, trained, rows, size):
                if not task.has_own_loss and piece.real is None:  # The same program as with filler.
                    piece = piece._replace(real=np.ones(piece.size, bool))
                sums = tiles.compiled_tally(task, own)(tiles.for_piece(trained, calls), piece)
                if not is_traced(sums) and math.isnan(np.asarray(sums["loss"]["loss"])[0]):
                    admission.try_own_loss(task, trained, rows)
                exponent = 0 if rows.exponent is None else int(rows.exponent)
                total, calls = totals.add(total, Total(sums, exponent)), calls + 1
    return total


def with_common_length(task: Task, trained: Trained, rows: Rows, first: Rows) -> Rows:
    """Pads sequences further: to the first batch's length, or else to a power of two."""
    if task.has_own_loss or not padded.has_padding(rows.x):
        return rows

    def longer(own: Inputs, usual: Inputs) -> Inputs:
        if not (padded.is_padded(own) and padded.is_padded(usual)):
            return own
        return batching.lengthened(own, batching.bucket(own.values.shape[1], usual.values.shape[1]))

    x = jax.tree.map(longer, rows.x, first.x, is_leaf=padded.is_padded)
    # With as many rows as the first batch, whose trace is at hand.
    after = resized(
        admission.outputs_like(task.body, trained, Rows(resized(x, first.size))), rows.size
    )
    by_layers = padded.is_padded(x) and not isinstance(task.body, Function)
    if by_layers and not padded.is_padded(after):
        return rows._replace(x=x)
    if by_layers and after.values.shape[1] == x.values.shape[1]:  # This spares a trace.
        shape = (*rows.x.values.shape[:2], *after.values.shape[2:])
        before = padded.Padded(after.values.update(shape=shape), after.lengths)
    else:
        before = admission.outputs_like(task.body, trained, Rows(rows.x))
    if not padded.is_padded(after):
        return rows._replace(x=x) if before == after else rows
    for kind in task.kinds:  # Targets of another length must not come to fit.
        kind.check(before, *structs(rows[1:3]))
    y, weights = (
        own
        if own is None or padded.plain(own).ndim < 2
        else batching.lengthened(own, after.values.shape[1])
        for own in rows[1:3]
    )
    return rows._replace(x=x, y=y, weights=weights)
