"""`evaluate_batches`, for a data set that arrives batch by batch."""

import functools
from collections.abc import Iterable, Iterator

import jax
import numpy as np
from jax.sharding import Mesh

from jaxnn._backend import devices
from jaxnn._backend.compiling import compiled
from jaxnn._core import checks, padded
from jaxnn._core.arrays import abstract_like, abstract_with_rows, is_traced
from jaxnn._core.errors import entry_point, error_prefix
from jaxnn._core.types import Array, Inputs, Loss, MetricValues, Params, State, Unchecked
from jaxnn._data import batches as batching
from jaxnn._data import process_shards
from jaxnn._data.rows import Rows, as_batch, with_scaled_weights
from jaxnn._engine import data_checks, scoring
from jaxnn._engine.model_trace import Variables, trace_model
from jaxnn._engine.planner import takes_padding_rows
from jaxnn._engine.target import Target
from jaxnn._engine.task import MetricsOption, MetricSums, Task, make_task
from jaxnn._evaluation import host_sums
from jaxnn._evaluation.host_sums import HostSums
from jaxnn._evaluation.sending import on_mesh, pieces_for
from jaxnn._model import structure
from jaxnn._model.function import Model
from jaxnn._model.structure import model_traits


@entry_point
def evaluate_batches(
    model: Model,
    params: Params,
    batches: Iterable[Unchecked],
    *,
    state: State = None,
    loss: Loss | None = None,
    metrics: MetricsOption = None,
    batch_size: int | None = None,
    mesh: Mesh | None = None,
    key: Array | None = None,
) -> MetricValues:
    """`evaluate` for any iterable of `(x, y)` or `(x, y, weights)`, such as a data loader.

    The results are those of the whole data set, however uneven the batches. Where the model and
    the loss have traits that allow it, the rows and the steps of a `Padded` are filled up, so
    few shapes are compiled. Other code gets each batch as it is.

    On a mesh that spans processes, each process passes its own share of the batches, which may be
    empty, and all get the same results.

    >>> from jaxnn import Sequential
    >>> stream = [([[3.0, 1.0]], [0]), ([[2.0, 0.0]] * 3, [1] * 3)]
    >>> float(evaluate_batches(Sequential([]), [], stream)["accuracy"])
    0.25
    """
    task = make_task(model, loss, metrics)
    variables = Variables(params, state, checks.optional_key(key))
    batch_size = checks.optional_count("batch_size", batch_size)
    everywhere = Target.of(None, params, mesh)
    target, rows = everywhere, checked_batches(batches, task)
    # Each process works alone on its own devices, so that uneven shares cannot wait on each other.
    # Sharded params need all the processes for every batch.
    alone = everywhere.mesh if everywhere.layout is None else None
    if devices.spans_processes(alone) and alone:
        target = Target.on(alone.local_devices[0], alone.local_mesh)
        variables = scoring.with_piece_key(variables, 2**24 * jax.process_index())
    elif devices.spans_processes(everywhere.mesh):
        rows = process_shards.gather_batches(rows, everywhere.mesh)
    with devices.use_mesh(target.mesh):
        with devices.raise_in_all_processes(alone):
            total = BatchScorer(task, target, batch_size).total(on_mesh(variables, target), rows)
        total = functools.reduce(host_sums.add, devices.gather_from_processes(total, alone))
        if total is None:
            raise ValueError("the data set is empty: the batches hold no rows, or are used up.")
        results = compiled(Task.metrics, task)(host_sums.for_device(total))
        return host_sums.as_reported(task, results, total.exponent)


def checked_batches(batches: Iterable[Unchecked], task: Task) -> Iterator[Rows]:
    for number, batch in enumerate(batches):
        yield as_batch(f"batch {number}", batch, ragged=task.takes_ragged_rows)


class BatchScorer:
    """Adds up the metric sums of batches. User code is traced once for each shape of batch."""

    def __init__(self, task: Task, target: Target, batch_size: int | None = None) -> None:
        self.task, self.target, self.batch_size = task, target, batch_size
        self._compiled = functools.cache(functools.partial(compiled, scoring.metric_sums, task))

    def total(self, variables: Variables, batches: Iterable[Rows]) -> HostSums | None:
        task, total, first, pieces = self.task, None, None, 0
        for number, rows in enumerate(batches):
            if not rows.size:
                continue
            # The host cannot line up scales that it cannot see, so traced weights keep their own.
            rows, exponent = (rows, 0) if is_traced(rows.weights) else with_scaled_weights(rows)
            with error_prefix(f"batch {number}"):
                first = first or rows
                if takes_padding_rows(trace_model(task.body, variables, first), task):
                    rows = _with_padding_rows(
                        with_common_length(task, variables, rows, first), first
                    )
                of_batch = functools.partial(self._sums_by_piece, variables, rows, pieces)
                for sums in self.target.run(of_batch):
                    total, pieces = host_sums.add(total, HostSums(sums, int(exponent))), pieces + 1
        return total

    def _sums_by_piece(
        self, variables: Variables, rows: Rows, first_number: int, target: Target
    ) -> list[MetricSums]:
        task, size = self.task, self.batch_size
        plan = scoring.choose_plan(task.body, task, target, variables, rows, size, may_sort=False)
        data_checks.check_values(task, plan.trace, variables, rows)
        scoring.check_fits_in_memory(plan)
        parts = [
            self._compiled(plan)(scoring.with_piece_key(variables, number), piece)
            for number, piece in enumerate(pieces_for(plan, rows), first_number)
        ]
        losses = [part["loss"]["loss"].stacked for part in parts]
        if not is_traced(losses) and np.isnan(np.asarray(losses)).any():
            data_checks.show_labels_to_user_loss(task, plan.trace, rows)
        return parts


def _with_padding_rows(rows: Rows, first: Rows) -> Rows:
    """Up to the first batch's size or a power of 2, so that few shapes are compiled."""
    size = batching.padded_size(rows.size, first.size)
    return batching.pad_rows(rows.ready(), size) if size <= batching.piece_rows(rows) else rows


def with_common_length(task: Task, variables: Variables, rows: Rows, first: Rows) -> Rows:
    """Pads sequences further, if that cannot show: to the first batch's length or a power of 2."""
    is_safe = model_traits(task.body).ignores_masked_rows and not task.has_user_loss
    if not is_safe or not padded.has_padding(rows.x):
        return rows

    def longer(entry: Inputs, usual: Inputs) -> Inputs:
        if not (padded.is_padded(entry) and padded.is_padded(usual)):
            return entry
        time = batching.padded_size(entry.values.shape[1], usual.values.shape[1])
        return batching.pad_time_axis(entry, time)

    def outputs_for(x: Inputs) -> Inputs:
        """Traced with as many rows as the first batch, whose trace is at hand."""
        like_the_first = rows._replace(x=abstract_with_rows(x, first.size))
        return trace_model(task.body, variables, like_the_first).outputs_for(abstract_like(x))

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
        before = padded.abstract_with_length(after, rows.x.values.shape[1])  # This spares a trace.
    elif structure.is_built_in(task.body) and padded.is_padded(x) and not padded.is_padded(after):
        before = after
    else:
        before = outputs_for(rows.x)
    if not padded.is_padded(after):
        return rows._replace(x=x) if before == after else rows
    for kind in task.kinds:  # Targets of another length must not come to fit.
        kind.check(before, *abstract_like((rows.y, rows.weights)))

    def as_long_as_outputs(array: Inputs) -> Inputs:
        has_steps = array is not None and padded.strip_lengths(array).ndim > 1
        return batching.pad_time_axis(array, after.values.shape[1]) if has_steps else array

    return rows._replace(
        x=x, y=as_long_as_outputs(rows.y), weights=as_long_as_outputs(rows.weights)
    )
