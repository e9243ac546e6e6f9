"""`evaluate_batches`, for a data set that arrives batch by batch."""

import functools
from collections.abc import Iterable, Iterator

import jax
import numpy as np
from jax.sharding import Mesh

from jaxnn._backend import devices
from jaxnn._core import checks, padded
from jaxnn._core.arrays import is_traced, resized, structs
from jaxnn._core.errors import entry_point, naming
from jaxnn._core.types import Array, Figures, Inputs, Loss, Params, State, Unchecked
from jaxnn._core.weights import in_users_units
from jaxnn._data import batches as batching
from jaxnn._data import shares
from jaxnn._data.rows import Rows, as_batch
from jaxnn._engine import data_checks, plan, scoring, versions
from jaxnn._engine.model_traces import Trained, trace
from jaxnn._engine.plan import Job
from jaxnn._engine.route import Target
from jaxnn._engine.task import Metrics, Task, Totals, make_task
from jaxnn._evaluation import totals
from jaxnn._evaluation.evaluate import reported
from jaxnn._evaluation.sending import on_mesh, pieces_for
from jaxnn._evaluation.totals import Total
from jaxnn._model import structure
from jaxnn._model.function import Model
from jaxnn._model.structure import promises


@entry_point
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
    batch_size = checks.optional_count("batch_size", batch_size)
    everywhere = Target.of(None, params, mesh)
    target, rows = everywhere, checked_batches(batches, task)
    # Each process works alone on its own devices, so that uneven shares cannot wait on each other.
    # Sharded params need all the processes for every batch.
    alone = everywhere.mesh if everywhere.layout is None else None
    if devices.spans_processes(alone) and alone:
        target = Target.on(alone.local_devices[0], alone.local_mesh)
        trained = scoring.for_piece(trained, 2**24 * jax.process_index())
    elif devices.spans_processes(everywhere.mesh):
        rows = shares.of_all_processes(rows, everywhere.mesh)
    with devices.using(target.mesh):
        with devices.failing_together(alone):
            total = tally_batches(task, target, on_mesh(trained, target), rows, batch_size)
        total = functools.reduce(totals.add, devices.gather(total, alone))
        if total is None:
            raise ValueError("the data set is empty: the batches hold no rows, or are used up.")
        sums = totals.for_device(total)
        digests = versions.Digests()
        if task.user_metrics:
            digests.add_function(task.figures, task.functions, sums)
        return reported(task, scoring.finish(task, digests.version())(sums), total.exponent)


def checked_batches(batches: Iterable[Unchecked], task: Task) -> Iterator[Rows]:
    for number, batch in enumerate(batches):
        yield as_batch(f"batch {number}", batch, ragged=promises(task.body).mixes_rows)


def tally_batches(
    task: Task,
    target: Target,
    trained: Trained,
    batches: Iterable[Rows],
    batch_size: int | None = None,
) -> Total | None:
    total, first, calls = None, None, 0
    for number, rows in enumerate(batches):
        if not rows.size:
            continue
        if is_traced(rows.exponent):  # The host cannot line up scales that it cannot see.
            rows = rows._replace(weights=in_users_units(rows.weights, rows.exponent), exponent=None)
        exponent = 0 if rows.exponent is None else int(rows.exponent)
        with naming(f"batch {number}"):
            if first is None:
                first, trained = rows, versions.for_scoring(task.body, task, trained, rows)
            if _takes_filler(task, trained, first):
                rows = _filled_up(with_common_length(task, trained, rows, first), first)
            traced = trace(task.body, trained, rows)
            data_checks.check_shapes(task, traced, trained.version, rows)
            data_checks.check_values(task, traced, trained, rows)
            job = Job(task.body, task, trained, rows, target, most_rows=batch_size)
            for sums in target.run(functools.partial(_tally_pieces, job, calls)):
                if not is_traced(sums) and np.isnan(np.asarray(sums["loss"]["loss"].stacked)).any():
                    data_checks.show_labels_to_user_loss(task, traced, trained.version, rows)
                total, calls = totals.add(total, Total(sums, exponent)), calls + 1
    return total


def _takes_filler(task: Task, trained: Trained, first: Rows) -> bool:
    return plan.takes_filler(trace(task.body, trained, first), task)


def _filled_up(rows: Rows, first: Rows) -> Rows:
    """To the first batch's size or a power of 2, so that few shapes are compiled."""
    size = batching.bucket(rows.size, first.size)
    return batching.filled(rows.ready(), size) if size <= batching.piece_rows(rows) else rows


def _tally_pieces(job: Job, first_number: int, target: Target) -> list[Totals]:
    route = scoring.route_that_fits(job._replace(target=target))
    tally = scoring.compiled_tally(job.task, route)
    return [
        tally(scoring.for_piece(job.trained, number), piece)
        for number, piece in enumerate(pieces_for(route, job.rows), first_number)
    ]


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
        return trace(task.body, trained, rows._replace(x=resized(x, first.size))).outputs_for(
            structs(x)
        )

    x = jax.tree.map(longer, rows.x, first.x, is_leaf=padded.is_padded)
    try:
        after = outputs_for(x)
    except (TypeError, ValueError):  # It takes no longer ones, or a plain array has their steps.
        return rows
    if (
        padded.is_padded(x)
        and padded.is_padded(after)
        and after.values.shape[1] == x.values.shape[1]
    ):
        before = padded.with_length(after, rows.x.values.shape[1])  # This spares a trace.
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
