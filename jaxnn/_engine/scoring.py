"""Inference: plans a pass over a data set, and computes its metrics or the model's outputs.

`choose_plan` runs on the host and returns a `Plan`, which holds the execution choices. `metrics`,
`metric_sums` and `outputs` follow that plan, and are compiled by their callers. They loop over
tiles, which are slices of the rows (examples) that are small enough for the cache or for memory.

A `Task` is a model with its loss and metrics. `Variables` holds the params, state and random key.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax

from jaxnn._backend import devices
from jaxnn._core import masked_rows, padded, sums
from jaxnn._core.arrays import call_with_auto_axes, is_traced
from jaxnn._core.caching import memoize_by_shape
from jaxnn._core.types import Array, Inputs, MetricValues, PyTree
from jaxnn._data import batches
from jaxnn._data.rows import Rows
from jaxnn._engine import buckets, data_checks
from jaxnn._engine.forward import Forward, ForwardResult
from jaxnn._engine.hardware import Hardware
from jaxnn._engine.model_trace import Variables, trace_model
from jaxnn._engine.plan import Plan
from jaxnn._engine.planner import Planner
from jaxnn._engine.task import MetricSums, Task, side_output_sums
from jaxnn._engine.tiles import derive_key, map_tiles
from jaxnn._model.layer import Layer
from jaxnn._model.param_checks import check_params_and_state


def metrics(task: Task, plan: Plan, variables: Variables, rows: Rows) -> MetricValues:
    """Computes the mean loss and the metrics over `rows`."""
    return task.metrics(metric_sums(task, plan, variables, rows))


def metric_sums(task: Task, plan: Plan, variables: Variables, rows: Rows) -> MetricSums:
    """Computes the sums behind the loss and the metrics, which can be added across batches."""

    def sum_shard(variables: Variables, rows: Rows) -> MetricSums:
        if rows.weights is not None:
            # Rows of sample weight 0 may hold NaN, so the model gets a valid row in their place.
            # If every weight is 0, there is no such row, so stop the gradient instead.
            params = masked_rows.mask_gradient(
                sums.nonzero_mask(rows.weights).any(), variables.params
            )
            variables = variables._replace(params=params)
        forward = _make_tile_forward(task.model, plan, variables, rows)

        def sum_tile(
            tile: Rows, index: int | Array, length: int | None
        ) -> tuple[MetricSums, PyTree]:
            scores, weights, _, side_outputs = forward(tile, index, length)
            # Side outputs are the auxiliary losses and logs that layers add.
            y, added = tile.y, side_output_sums(side_outputs, scores, tile, weights)
            if length is not None:  # The tile's sequences were truncated, to skip their padding.
                full_lengths = plan.output_steps  # The outputs' time axes without truncation.
                scores, y, weights = buckets.align_loss_inputs(
                    task, full_lengths, tile, scores, weights
                )
            totals = task.metric_sums(scores, y, weights, tile.term_weights)
            totals["loss"] |= added
            ranked = task.statistics(task.ranking_metrics, scores, y, weights, tile.term_weights)
            return totals, ranked

        # `map_tiles` sums the first result of each tile, and concatenates the second.
        # A last tile that overlaps the one before would overwrite its rows with padding rows.
        tiling = plan.tiling._replace(exact=True) if task.ranking_metrics else plan.tiling
        totals, ranked = map_tiles(sum_tile, rows, tiling, compensated=True)
        return totals | {name: sums.ScoredRows.from_batch(*a) for name, a in ranked.items()}

    return _run_on_shards(sum_shard, task.model, plan, variables, rows, sum_results=True)


def outputs(model: Layer, plan: Plan, variables: Variables, rows: Rows) -> Inputs:
    """Computes the model's outputs for `rows`, with a plain array in place of each `Padded`."""

    def run_shard(variables: Variables, rows: Rows) -> Inputs:
        forward = _make_tile_forward(model, plan, variables, rows)

        def run_tile(tile: Rows, index: int | Array, length: int | None) -> tuple[None, Inputs]:
            return None, padded.strip_lengths(forward(tile, index, length).outputs)

        return map_tiles(run_tile, rows, plan.tiling)[1]

    return _run_on_shards(run_shard, model, plan, variables, rows, sum_results=False)


def _make_tile_forward(
    model: Layer, plan: Plan, variables: Variables, rows: Rows
) -> Callable[[Rows, int | Array, int | None], ForwardResult]:
    """Returns the forward pass as a function of (tile, tile index, truncated length or None)."""
    forward = Forward(model, plan, rows, training=False)

    def forward_tile(tile: Rows, index: int | Array, length: int | None) -> ForwardResult:
        tile = devices.shard_rows(tile, plan.hardware.mesh if plan.is_sharded_by_compiler else None)
        return forward(variables._replace(key=derive_key(variables.key, index)), tile, time=length)

    return forward_tile


def _run_on_shards(
    function: Callable[[Variables, Rows], PyTree],
    model: Layer,
    plan: Plan,
    variables: Variables,
    rows: Rows,
    *,
    sum_results: bool,
) -> PyTree:
    """Runs `function` on each device's shard of the rows, and sums or concatenates the results."""
    variables = variables._replace(
        state=check_params_and_state(model, variables.params, variables.state)
    )
    if plan.hardware.mesh is None or plan.is_sharded_by_compiler:
        return call_with_auto_axes(function, variables, rows)

    def run_shard(variables: Variables, rows: Rows) -> PyTree:
        result = function(variables, rows)
        return sums.sum_across_devices(result, devices.BATCH_AXIS) if sum_results else result

    specs: dict[str, Any] = {
        "in_specs": (devices.REPLICATED, devices.SHARDED_LEADING_AXIS),
        "out_specs": devices.REPLICATED if sum_results else devices.SHARDED_LEADING_AXIS,
    }
    sharded = jax.shard_map(run_shard, mesh=plan.hardware.mesh, check_vma=False, **specs)
    return sharded(variables, rows)


def with_piece_key(variables: Variables, index: int | Array) -> Variables:
    """Returns `variables` with the random key for one piece of a data set.

    A piece is a slice that the host sends to the device at once. Its index is negated, so that the
    keys of later pieces differ from those of the first piece's tiles.
    """
    return variables._replace(key=derive_key(variables.key, -index))


def choose_plan(
    model: Layer,
    task: Task | None,
    hardware: Hardware,
    variables: Variables,
    rows: Rows,
    batch_size: int | None,
    *,
    may_sort: bool = True,
) -> Plan:
    """Checks that the shapes fit together, and returns the plan for an inference pass.

    The plan comes from an estimate, so the caller must pass it to `memory.approve` before it runs.

    With `may_sort`, padded sequences may be sorted into buckets of similar length, so the plan
    depends on their lengths. Any other plan depends only on shapes, and is cached.
    """
    static_args = model, task, hardware, batch_size, batches.piece_size(rows, hardware.mesh)
    if may_sort and padded.has_padding(rows.x) and not is_traced(variables):
        return _check_and_plan(*static_args, variables=variables, rows=rows, lengths_from=rows)
    return _cached_check_and_plan(*static_args, variables=variables, rows=rows)


def _check_and_plan(
    model: Layer,
    task: Task | None,
    hardware: Hardware,
    batch_size: int | None,
    piece_rows: int,
    *,
    variables: Variables,
    rows: Rows,
    lengths_from: Rows | None = None,
) -> Plan:
    trace = trace_model(model, variables, rows)
    if task is not None:
        data_checks.check_shapes(task, trace, rows)
    return Planner(trace, task, rows, hardware, batch_size, piece_rows, lengths_from).plan()


_cached_check_and_plan = memoize_by_shape(_check_and_plan)


def lower(model: Layer, task: Task | None, plan: Plan, rows: Rows) -> jax.stages.Lowered:
    """Lowers the inference pass as if all the rows were on the device at once."""
    rows, hardware = rows.without_real_mask(), plan.hardware
    size = devices.round_up_to_shards(rows.size, hardware.mesh)
    if size != rows.size and not plan.is_sharded_by_compiler:
        rows = batches.abstract_padded_rows(rows, size)  # The shards need equal sizes.
    rows = hardware.abstract(
        rows, devices.REPLICATED if plan.is_sharded_by_compiler else devices.SHARDED_LEADING_AXIS
    )
    run = functools.partial(metrics, task) if task else functools.partial(outputs, model)
    return jax.jit(functools.partial(run, plan)).lower(
        hardware.abstract(plan.trace.variables), rows
    )
