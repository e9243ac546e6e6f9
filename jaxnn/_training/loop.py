"""The device side of the training loop: `run_chunk`, which `compiled_loop.py` compiles.

- A `Run` is the loop state: the `learner` (params and optimizer state), counters and metric sums.
- A `Chunk` is the work of one call: the data, each step's batch, and a schedule from the host.
- A report is one item of the history. It has the mean metrics of the steps since the last report
  and the validation metrics, and it may stop the run early. Usually each epoch ends in a report.
- An interval is a series of steps that may end in a report. A schedule is a list of intervals.

The schedule is passed as arrays of a fixed shape. So one compiled function serves any number of
steps, and the boundaries between chunks have no effect on the result.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxnn._backend import loops
from jaxnn._core import sums
from jaxnn._core.tracing import Traced
from jaxnn._core.types import Array, MetricValues, Shape
from jaxnn._training.chunk import NO_REPORT, REPORT, REPORT_WITHOUT_VALIDATION, Chunk, Intervals
from jaxnn._training.placement import DevicePlacement
from jaxnn._training.reports import Monitor, make_report
from jaxnn._training.run import LoopConstants, Run
from jaxnn.metrics._names import Metric


class LoopConfig(NamedTuple):
    """The static, hashable configuration of the compiled loop."""

    placement: DevicePlacement  # The devices, and how the params are sharded over them.
    monitor: Monitor  # The metric that decides on early stopping.
    metrics: tuple[Metric, ...]  # The built-in metrics that each training step has sums for.
    # The name and shape of each metric in the history.
    metric_shapes: tuple[tuple[str, Shape], ...]
    validates_every_report: bool
    max_reports: int  # The maximum number of reports in one chunk.
    unroll: int  # The number of training steps between two checks of the loop condition.


class TracedLoop(NamedTuple):
    """The inputs of the compiled loop, in which the user's code is already traced to jaxprs."""

    config: LoopConfig
    step: Traced | None  # `step.take_step`, traced for the chunk's batches.
    # `take_step` for an epoch's smaller last batch, if there is one.
    short_step: Traced | None
    validate: Traced | None  # Computes the validation metrics, if there are any.
    constants: LoopConstants  # Numeric options, such as the patience.


def run_chunk(loop: TracedLoop, run: Run, chunk: Chunk) -> tuple[Run, MetricValues | None]:
    """Takes the chunk's training steps and makes its reports.

    Returns:
        The new run, and metrics of shape `(intervals, ...)`. They are NaN for an interval without a
        report, and None if the chunk cannot have any report.
    """
    before, history = run, None
    if chunk.intervals is not None:  # Many steps, on arrays or on a loader's stacked batches.
        run, history = _run_intervals(loop, run, chunk, chunk.intervals)
    elif chunk.data is not None:  # One step, as on a single batch from a loader.
        run = _run_step(loop, chunk, i=0, run=run)
    else:  # No training steps, only one report.
        run, metrics = _report(loop, chunk, run)
        history = {name: value[None] for name, value in metrics.items()}  # One interval.

    # `chunk.positions[i]` is the `(epoch, step, row)` in the data before step `i`. The run may have
    # stopped early, so index it by the steps actually taken. An already stopped run does not move.
    first_step = chunk.intervals.first if chunk.intervals else 0
    position = chunk.positions[first_step + run.steps - before.steps]
    return run._replace(position=jnp.where(before.stopped, before.position, position)), history


def _run_intervals(
    loop: TracedLoop, run: Run, chunk: Chunk, intervals: Intervals
) -> tuple[Run, MetricValues | None]:
    """Loops over the chunk's intervals, until they end or the run stops."""
    run_step = functools.partial(_run_step, loop, chunk)
    report = functools.partial(_report, loop, chunk)
    report_branches: dict[int, Callable[[Run], tuple[Run, MetricValues]]]
    report_branches = {NO_REPORT: lambda run: (run, _nan_metrics(loop)), REPORT: report}
    if not loop.config.validates_every_report:
        report_branches[REPORT_WITHOUT_VALIDATION] = functools.partial(report, validates=False)

    def run_interval(j: Array, run: Run) -> tuple[Run, MetricValues | None]:
        start, stop = intervals.bounds[j], intervals.bounds[j + 1]
        # An epoch's smaller last batch has a different shape, so it runs after the inner loop.
        if chunk.short_batch_size:
            stop -= intervals.ends_short[j]  # True (1) if the interval ends with that batch.
        run = loops.fori_loop_until(
            run_step, start, stop, run, _has_stopped, unroll=loop.config.unroll
        )
        if chunk.short_batch_size:
            short_step = functools.partial(run_step, stop, is_short=True)
            run = jax.lax.cond(intervals.ends_short[j], short_step, lambda run: run, run)
        if intervals.reports is None:  # The host will send the reports as chunks of their own.
            return run, None
        return jax.lax.switch(intervals.reports[j], list(report_branches.values()), run)

    def run_full_batch_epoch(j: Array, run: Run) -> tuple[Run, MetricValues | None]:
        """Takes one step and reports. It avoids `cond` and `switch`, which stall a GPU."""
        return report(run_step(intervals.first + j, run))

    # Without bounds, each interval is an epoch of a single step.
    is_full_batch = intervals.bounds is None

    def body(j: Array, state: tuple[Run, MetricValues | None]) -> tuple[Run, MetricValues | None]:
        run, history = state
        run, metrics = run_full_batch_epoch(j, run) if is_full_batch else run_interval(j, run)
        return run, jax.tree.map(lambda column, value: column.at[j].set(value), history, metrics)

    has_reports = is_full_batch or intervals.reports is not None
    history = _nan_metrics(loop, loop.config.max_reports) if has_reports else None
    unroll = loop.config.unroll if is_full_batch else 1
    return loops.fori_loop_until(
        body,
        0,
        intervals.count,
        (run, history),
        lambda state: state[0].stopped,
        unroll=unroll,
    )


def _run_step(
    loop: TracedLoop, chunk: Chunk, i: int | Array, run: Run, *, is_short: bool = False
) -> Run:
    """Takes the chunk's step `i`. A step that is rejected as non-finite stops the run."""
    take_step, placement = loop.short_step if is_short else loop.step, loop.config.placement
    assert take_step is not None
    # `row_mesh` holds the devices that the batch is sharded over, if any.
    batch = chunk.batch(i, placement.row_mesh, is_short=is_short)
    # `chunk.halves` has the gradients of the batch's two halves, if host threads computed them.
    learner, step_sums, is_accepted = take_step(
        run.learner, loop.constants, batch, ~run.stopped, chunk.halves
    )
    return run._replace(
        learner=placement.constrain(learner),  # Sharded params stay sharded.
        sums={name: sums.kahan_add(run.sums[name], step_sums[name]) for name in run.sums},
        steps=run.steps + is_accepted.astype(jnp.int32),
        stopped=~is_accepted,
        diverged=run.diverged | (~run.stopped & ~is_accepted),
    )


def _report(
    loop: TracedLoop, chunk: Chunk, run: Run, *, validates: bool = True
) -> tuple[Run, MetricValues]:
    """Validates and makes a report. Metrics that were not computed are NaN."""
    validation = None
    if validates and loop.validate is not None:
        # The inputs are the validation data or, if it is too large, metric sums from the host.
        validation = loop.validate(run.validation_variables, *chunk.validation_inputs)
    run, metrics = make_report(
        loop.config.monitor, loop.config.metrics, run, loop.constants, validation
    )
    return run, _nan_metrics(loop) | metrics


def _has_stopped(run: Run) -> Array:
    return run.stopped


def _nan_metrics(loop: TracedLoop, *leading: int) -> MetricValues:
    """Returns NaN for every metric of the history, with extra leading axes of these sizes."""
    shapes = loop.config.metric_shapes
    return {name: jnp.full((*leading, *shape), jnp.nan, float) for name, shape in shapes}
