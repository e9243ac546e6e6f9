"""Defines `evaluate_batches`, which computes a model's loss and metrics from a data loader.

Every new batch shape costs a compilation. So where it cannot change the results, batches are padded
to a few common sizes, both in their number of rows (examples) and in their sequence length.
A large batch is sent to the device in slices, called pieces.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Sequence

import jax
import numpy as np
from jax.sharding import Mesh

from jaxnn._backend import devices
from jaxnn._backend.compiling import compiled
from jaxnn._core import checks, padded
from jaxnn._core.arrays import abstract_like, abstract_with_rows, is_traced
from jaxnn._core.errors import error_prefix
from jaxnn._core.types import Array, Inputs, Loss, Params, State
from jaxnn._data import batches as batching
from jaxnn._data import process_shards
from jaxnn._data.rows import Rows, as_batch, rescale_sample_weights
from jaxnn._engine import data_checks, scoring
from jaxnn._engine.hardware import Hardware
from jaxnn._engine.model_trace import Variables, trace_model
from jaxnn._engine.planner import allows_padding_rows
from jaxnn._engine.task import MetricsOption, MetricSums, Task, make_task
from jaxnn._evaluation import host_sums
from jaxnn._evaluation.host_sums import HostSums
from jaxnn._evaluation.transfer import approve_pieces, place_variables
from jaxnn._model.boundary import api_boundary
from jaxnn._model.function import Model
from jaxnn._model.structure import is_built_in, model_traits

# Offsets the index from which each process derives its random keys, so that no two share a key.
_KEY_INDICES_PER_PROCESS = 2**24


@api_boundary
def evaluate_batches(
    model: Model,
    params: Params,
    batches: Iterable[Sequence[Inputs]],
    *,
    state: State = None,
    loss: Loss | None = None,
    metrics: MetricsOption = None,
    batch_size: int | np.integer | None = None,
    mesh: Mesh | None = None,
    key: Array | None = None,
) -> dict[str, Array]:
    """Computes a model's mean loss and metrics over an iterable of batches, such as a data loader.

    The results equal those of `evaluate` on the concatenated data, however uneven the batches are.

    JAX compiles again for each new shape, so jaxnn pads the batches to a few common sizes, with
    extra rows and time steps that do not count. It does so only if the layers and the loss are
    built in, or declare with `Traits` that padding is safe. Other code gets each batch unchanged.

    Args:
        model: A `Layer`, or a pure function `(params, x) -> outputs`.
        params: The model's parameters.
        batches: Yields `(x, y)` or `(x, y, weights)`, each of shape `(rows, ...)`. On a mesh that
            spans several processes, each process passes its own shard of the batches, which may be
            empty, and every process gets the same results.
        state: The model's state, such as batch norm's running statistics. Leave it out if the model
            has none.
        loss: A function `loss(outputs, y)` with one value per row, as in `evaluate`. The default is
            cross-entropy.
        metrics: Metric functions, names or `Metric` objects, as in `evaluate`. The default suits
            the loss.
        batch_size: The maximum number of a batch's rows to compute at once, as in `evaluate`.
        mesh: A `jax.sharding.Mesh`, to use several devices. Each batch is sharded over its first
            axis.
        key: A random key, for layers that sample at inference.

    Returns:
        A dict with the mean `"loss"` and each metric by name, as in `evaluate`.

    >>> import jaxnn
    >>> key, model = jax.random.key(0), jaxnn.Dense(2, 2)
    >>> x, y = np.array([[1.0, 0.0], [0.0, 1.0], [2.0, 0.0], [0.0, 2.0]]), np.array([0, 1, 0, 1])
    >>> results = jaxnn.evaluate_batches(model, model.init(key), [(x[:3], y[:3]), (x[3:], y[3:])])
    >>> print(f"loss {results['loss']:.2f}, accuracy {results['accuracy']:.2f}")
    loss 0.70, accuracy 0.50
    """
    task = make_task(model, loss, metrics)  # Bundles the three, and fills in their defaults.
    variables = Variables(params, state, checks.optional_key(key))
    max_rows = checks.optional_integer("batch_size", batch_size)
    global_hardware = Hardware.from_arrays(x=None, params=params, mesh=mesh)
    hardware, batch_rows = global_hardware, validate_batches(batches, task)
    # With replicated params, each process works on its local devices only. A process with more
    # batches than the others then never waits for them. Sharded params need every process for
    # every batch.
    replicated_mesh = global_hardware.mesh if global_hardware.param_sharding is None else None
    if devices.spans_processes(replicated_mesh) and replicated_mesh:
        hardware = Hardware.from_device(
            replicated_mesh.local_devices[0], replicated_mesh.local_mesh
        )._replace(memory=global_hardware.memory)
        key_index = _KEY_INDICES_PER_PROCESS * jax.process_index()
        variables = scoring.with_piece_key(variables, key_index)
    elif devices.spans_processes(global_hardware.mesh):
        batch_rows = process_shards.gather_batches(batch_rows, global_hardware.mesh)
    with devices.unset_user_mesh(hardware.mesh):
        with devices.raise_in_all_processes(replicated_mesh):
            scorer = BatchScorer(task, hardware, max_rows)
            local_total = scorer.total(place_variables(variables, hardware), batch_rows)
        process_totals = devices.gather_from_processes(local_total, replicated_mesh)
        total = functools.reduce(host_sums.add, process_totals)
        if total is None:
            raise ValueError("the data set is empty: the batches hold no rows, or are used up.")
        results = compiled(Task.metrics, task)(host_sums.to_jax_dtypes(total))
        return host_sums.finalize_results(task, results, total.exponent)


def validate_batches(batches: Iterable[object], task: Task) -> Iterator[Rows]:
    """Validates each of the user's batches, and yields it as `Rows`."""
    for index, batch in enumerate(batches):
        yield as_batch(f"batch {index}", batch, ragged=task.takes_ragged_rows)


class BatchScorer:
    """Accumulates over batches the sums from which the mean loss and metrics are computed.

    It traces the user's code once for each batch shape.
    """

    def __init__(self, task: Task, hardware: Hardware, batch_size: int | None = None) -> None:
        self.task, self.hardware, self.batch_size = task, hardware, batch_size
        self._compile = functools.cache(functools.partial(compiled, scoring.metric_sums, task))

    def total(self, variables: Variables, batches: Iterable[Rows]) -> HostSums | None:
        """Returns the sums over all the batches, or None if they hold no rows."""
        task, first_batch, num_pieces = self.task, None, 0
        totals: list[HostSums | None] = []  # Of 2**k pieces each, largest first.
        for index, rows in enumerate(batches):
            if not rows.size:
                continue
            # Extreme sample weights are divided by `2**exponent`. The host needs a concrete
            # exponent to add up the sums, so traced weights are not rescaled.
            rows, exponent = (rows, 0) if is_traced(rows.weights) else rescale_sample_weights(rows)
            with error_prefix(f"batch {index}"):
                first_batch = first_batch or rows
                if allows_padding_rows(trace_model(task.model, variables, first_batch), task):
                    rows = pad_to_common_length(task, variables, rows, first_batch)
                    rows = _add_padding_rows(rows, first_batch)
                sum_pieces = functools.partial(self._sum_pieces, variables, rows, num_pieces)
                for sums in self.hardware.run(sum_pieces):  # Calls `sum_pieces(hardware)`.
                    totals.append(host_sums.add(None, HostSums(sums, int(exponent))))
                    num_pieces += 1
                    # A ranking metric's `+` concatenates, so a running total takes quadratic time.
                    while len(totals) > num_pieces.bit_count():
                        totals[-2:] = [host_sums.add(*totals[-2:])]
        return functools.reduce(host_sums.add, totals, None)

    def _sum_pieces(
        self, variables: Variables, rows: Rows, first_piece_index: int, hardware: Hardware
    ) -> list[MetricSums]:
        """Returns the sums for each piece of a batch."""
        task, size = self.task, self.batch_size
        # The plan says how to run the model on these shapes, such as how many rows at a time.
        plan = scoring.choose_plan(
            task.model, task, hardware, variables, rows, size, may_sort=False
        )
        data_checks.check_values(task, plan.trace, variables, rows)
        sum_piece, pieces = approve_pieces(plan, self._compile, variables, rows)
        piece_sums = [
            sum_piece(scoring.with_piece_key(variables, index), piece)
            for index, piece in enumerate(pieces, first_piece_index)
        ]
        # `sums["loss"]` has the sums of each term of the loss, and the term "loss" is the total.
        losses = [sums["loss"]["loss"].stacked for sums in piece_sums]
        if not is_traced(losses) and np.isnan(np.asarray(losses)).any():
            data_checks.check_labels_in_user_loss(task, plan.trace, rows)  # Raises for a bad label.
        return piece_sums


def _add_padding_rows(rows: Rows, first_batch: Rows) -> Rows:
    """Pads a batch's rows to a power of 2, unless it is very large or the size of the first."""
    size = batching.padded_size(rows.size, first_batch.size)
    return (
        batching.pad_rows(rows.load_and_cast(), size)
        if size <= batching.max_piece_rows(rows)
        else rows
    )


def pad_to_common_length(task: Task, variables: Variables, rows: Rows, first_batch: Rows) -> Rows:
    """Pads a batch's time axis to a power of 2, unless it has the length of the first batch's.

    Returns the batch unchanged if more padding could affect the results.
    """
    is_safe = model_traits(task.model).ignores_masked_rows and not task.has_user_loss
    if not is_safe or not padded.has_padding(rows.x):
        return rows

    def pad_input(value: Inputs, first_value: Inputs) -> Inputs:
        if not (padded.is_padded(value) and padded.is_padded(first_value)):
            return value
        length = batching.padded_size(value.values.shape[1], first_value.values.shape[1])
        return batching.pad_time_axis(value, length)

    def eval_output_shapes(x: Inputs) -> Inputs:
        # Trace with the first batch's number of rows, since that trace is likely to be cached.
        resized = rows._replace(x=abstract_with_rows(x, first_batch.size))
        return trace_model(task.model, variables, resized).outputs_for(abstract_like(x))

    x = jax.tree.map(pad_input, rows.x, first_batch.x, is_leaf=padded.is_padded)
    try:
        new_outputs = eval_output_shapes(x)
    except (TypeError, ValueError):
        # The model has a maximum length, or a plain input array shares the sequences' time axis.
        return rows
    # The first two cases infer the output shapes of the original batch without another trace.
    has_padded_outputs = padded.is_padded(new_outputs)
    if padded.is_padded(x) and has_padded_outputs and new_outputs.shape[1] == x.shape[1]:
        old_outputs = padded.abstract_with_length(new_outputs, rows.x.values.shape[1])
    elif is_built_in(task.model) and padded.is_padded(x) and not has_padded_outputs:
        old_outputs = new_outputs
    else:
        old_outputs = eval_output_shapes(rows.x)
    if not has_padded_outputs:
        return rows._replace(x=x) if old_outputs == new_outputs else rows
    # Check the targets before padding them, which would hide a wrong length.
    for spec in task.expected_inputs:
        spec.check(old_outputs, *abstract_like((rows.y, rows.weights)))

    def pad_like_outputs(array: Inputs) -> Inputs:
        has_time_axis = array is not None and padded.strip_lengths(array).ndim > 1
        return batching.pad_time_axis(array, new_outputs.shape[1]) if has_time_axis else array

    return rows._replace(x=x, y=pad_like_outputs(rows.y), weights=pad_like_outputs(rows.weights))
