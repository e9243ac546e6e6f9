"""Scores rows, or gives their outputs, by following a plan. These functions get compiled."""

import functools
from collections.abc import Callable

import jax
import numpy as np

from jaxnn._backend import devices
from jaxnn._core import masked_rows, padded, sums
from jaxnn._core.arrays import abstract_like, abstract_with_rows, call_with_auto_axes, is_traced
from jaxnn._core.caching import memoize_by_shape
from jaxnn._core.types import AnyArray, Inputs, MetricValues, PyTree
from jaxnn._data import batches
from jaxnn._data.rows import Rows
from jaxnn._engine import buckets, cost, data_checks
from jaxnn._engine.forward import Forward, Pass
from jaxnn._engine.model_trace import Variables, trace_model
from jaxnn._engine.plan import Plan
from jaxnn._engine.planner import Planner
from jaxnn._engine.target import Target
from jaxnn._engine.task import MetricSums, Task, side_output_sums
from jaxnn._engine.tiles import key_for, over_tiles
from jaxnn._model.layer import Layer
from jaxnn._model.param_checks import checked_state


def metrics(task: Task, plan: Plan, variables: Variables, rows: Rows) -> MetricValues:
    return task.metrics(metric_sums(task, plan, variables, rows))


def metric_sums(task: Task, plan: Plan, variables: Variables, rows: Rows) -> MetricSums:
    def of_shard(variables: Variables, rows: Rows) -> MetricSums:
        if rows.weights is not None:
            params = masked_rows.mask_gradient(
                sums.nonzero_mask(rows.weights).any(), variables.params
            )
            variables = variables._replace(params=params)
        forward = _forward_on_tiles(task.body, plan, variables, rows)

        def of_tile(tile: Rows, number: AnyArray, time: int | None) -> tuple[MetricSums, None]:
            (scores, weights, _, added), y = forward(tile, number, time), tile.y
            if time is not None:
                steps = plan.output_steps
                scores, y, weights = buckets.for_loss(task, steps, tile, scores, weights)
            totals = task.metric_sums(scores, y, weights, tile.term_weights)
            totals["loss"] |= side_output_sums(added, weights, tile.size)
            return totals, None

        return over_tiles(of_tile, rows, plan.tiling, compensated=True)[0]

    return _on_each_device(of_shard, task.body, plan, variables, rows, summed=True)


def outputs(model: Layer, plan: Plan, variables: Variables, rows: Rows) -> Inputs:
    def of_shard(variables: Variables, rows: Rows) -> Inputs:
        forward = _forward_on_tiles(model, plan, variables, rows)

        def of_tile(tile: Rows, number: AnyArray, time: int | None) -> tuple[None, Inputs]:
            return None, padded.strip_lengths(forward(tile, number, time).outputs)

        return over_tiles(of_tile, rows, plan.tiling)[1]

    return _on_each_device(of_shard, model, plan, variables, rows, summed=False)


def _forward_on_tiles(
    model: Layer, plan: Plan, variables: Variables, rows: Rows
) -> Callable[[Rows, AnyArray, int | None], Pass]:
    forward = Forward(model, plan, rows, training=False)

    def on_tile(tile: Rows, number: AnyArray, time: int | None) -> Pass:
        tile = devices.shard_rows(tile, plan.target.mesh if plan.is_sharded_by_compiler else None)
        return forward(variables._replace(key=key_for(variables.key, number)), tile, time=time)

    return on_tile


def _on_each_device(
    function: Callable[[Variables, Rows], PyTree],
    model: Layer,
    plan: Plan,
    variables: Variables,
    rows: Rows,
    *,
    summed: bool,
) -> PyTree:
    """Runs `function` on each device's shard of the rows, and sums or joins the results."""
    variables = variables._replace(state=checked_state(model, variables.params, variables.state))
    if plan.target.mesh is None or plan.is_sharded_by_compiler:
        return call_with_auto_axes(function, variables, rows)

    def on_device(variables: Variables, rows: Rows) -> PyTree:
        result = function(variables, rows)
        return sums.sum_across_devices(result, devices.BATCH_AXIS) if summed else result

    result_spec = devices.WHOLE if summed else devices.SPLIT
    specs: PyTree = {"in_specs": (devices.WHOLE, devices.SPLIT), "out_specs": result_spec}
    sharded = jax.shard_map(on_device, mesh=plan.target.mesh, check_vma=False, **specs)
    return sharded(variables, rows)


def with_piece_key(variables: Variables, number: AnyArray) -> Variables:
    """With the key of the host's piece `number`, which differs from those of the first's tiles."""
    return variables._replace(key=key_for(variables.key, -number))


def choose_plan(
    model: Layer,
    task: Task | None,
    target: Target,
    variables: Variables,
    rows: Rows,
    batch_size: int | None,
    *,
    may_sort: bool = True,
) -> Plan:
    """Checks that the shapes fit each other, and plans the pass.

    With `may_sort`, the lengths of padded sequences may call for buckets. Any other plan depends
    only on shapes, so it is made once.
    """
    fixed = model, task, target, batch_size, batches.piece_size(rows, target.mesh)
    if may_sort and padded.has_padding(rows.x) and not is_traced(variables):
        return _checked_plan(*fixed, variables=variables, rows=rows, lengths_from=rows)
    return _checked_plan_by_shape(*fixed, variables=variables, rows=rows)


def _checked_plan(
    model: Layer,
    task: Task | None,
    target: Target,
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
    plan = Planner(trace, task, rows, target, batch_size, piece_rows, lengths_from).plan()
    return plan._lowered_by(functools.partial(_lowered, model, task, plan, abstract_like(rows)))


_checked_plan_by_shape = memoize_by_shape(_checked_plan)


def _lowered(model: Layer, task: Task | None, plan: Plan, rows: Rows) -> jax.stages.Lowered:
    """The pass over all the rows, as if they were on the device."""
    rows, target = rows.without_padding_rows(), plan.target
    size = devices.round_up_to_shards(rows.size, target.mesh)
    if size != rows.size and not plan.is_sharded_by_compiler:
        rows = abstract_with_rows(rows, size)._replace(real=jax.ShapeDtypeStruct((size,), np.bool_))
    rows = target.abstract(rows, devices.WHOLE if plan.is_sharded_by_compiler else devices.SPLIT)
    run = functools.partial(metrics, task) if task else functools.partial(outputs, model)
    return jax.jit(functools.partial(run, plan)).lower(target.abstract(plan.trace.variables), rows)


def check_fits_in_memory(plan: Plan) -> None:
    """Raises if the plan takes all rows at once, and they cannot fit in memory."""
    if plan.tiling.rows is not None or plan.target.device is None:
        return
    memory, row = devices.memory_bytes(plan.target.device), cost.estimate(plan.trace)
    # XLA may never hold the widest array, so the estimate only tells when to ask the compiler.
    if not memory or 16 * plan.trace.rows * row.total <= memory:
        return
    # The compiler does not count what one of its libraries allocates for a matmul.
    needed = row.largest_undeclared_bytes // devices.num_shards(plan.target.mesh)
    if needed > memory or (needed := plan.memory) > memory:
        raise ValueError(
            f"all {plan.trace.rows:,} rows go through the model at once, since "
            f"{plan.background.reasons['tiles']}. That needs {needed / 2**30:,.1f} GiB, but the "
            f"device has {memory / 2**30:,.1f}. If your layers and loss compute each row alone, "
            "declare that with Traits(). Otherwise pass batch_size, and the code gets batches of "
            "that size."
        )
