"""The training loop on the device. `run_chunk` is the one function that gets compiled.

- A `Run` is the loop's carry: the params, the optimizer's state, and the counters and sums.
- A `Chunk` is the work of one call: data, the rows of each step, and a schedule from the host.
- A report is one entry of the history. It has the mean metrics of the steps since the last report
  and the validation metrics, and it may stop the run early. Usually each epoch ends in one.
- A segment is a stretch of steps that may end in a report. A schedule is a list of segments.

The schedule is an argument and not a shape. So one compiled function serves any number of steps,
and where one chunk ends and the next begins has no effect on the result.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxnn._backend import loops
from jaxnn._core import sums
from jaxnn._core.tracing import Traced
from jaxnn._core.types import AnyArray, Array, MetricValues, Shape
from jaxnn._training.chunk import NO_REPORT, REPORT, REPORT_WITHOUT_VALIDATION, Chunk, Segments
from jaxnn._training.placement import Placement
from jaxnn._training.reports import Monitor, make_report
from jaxnn._training.run import Constants, Run


class LoopConfig(NamedTuple):
    placement: Placement  # The devices, and how the params are sharded over them.
    monitor: Monitor  # The metric that decides on early stopping.
    metric_shapes: tuple[tuple[str, Shape], ...]  # Of each metric in the history.
    validates_every_report: bool
    most_reports: int  # In one chunk.
    unroll: int  # The steps that the device takes between two tests of whether to go on.


class Loop(NamedTuple):
    """What the loop is made of. The user's code is in it as jaxprs, not as Python functions."""

    config: LoopConfig
    step: Traced | None  # `step.take_step`, traced for the chunk's batches.
    short_step: Traced | None  # The same for the smaller last batch of an epoch, if there is one.
    validate: Traced | None  # Gives the validation metrics, if there are any.
    constants: Constants  # Such as the patience.


def run_chunk(loop: Loop, run: Run, chunk: Chunk) -> tuple[Run, MetricValues | None]:
    """Takes the chunk's steps and makes its reports.

    Returns:
        The new run, and the metrics with a leading axis of segments. They are NaN for a segment
        without a report, and None if the chunk cannot have any report.
    """
    before, history = run, None
    if chunk.segments is not None:  # Many steps on a data set of arrays.
        run, history = _run_segments(loop, run, chunk, chunk.segments)
    elif chunk.data is not None:  # One batch from a loader.
        run = _train_on(loop, chunk, 0, run)
    else:  # One report, for which the host has prepared the validation.
        run, metrics = _report(loop, chunk, run)
        history = {name: value[None] for name, value in metrics.items()}

    # The host has listed the place in the data after each step. The run may have stopped early.
    first_step = chunk.segments.first if chunk.segments else 0
    position = chunk.positions[first_step + run.steps - before.steps]
    return run._replace(position=jnp.where(before.stopped, before.position, position)), history


def _run_segments(
    loop: Loop, run: Run, chunk: Chunk, segments: Segments
) -> tuple[Run, MetricValues | None]:
    train_on = functools.partial(_train_on, loop, chunk)
    report = functools.partial(_report, loop, chunk)
    report_of_kind: dict[int, Callable[[Run], tuple[Run, MetricValues]]]
    report_of_kind = {NO_REPORT: lambda run: (run, _nan_metrics(loop)), REPORT: report}
    if not loop.config.validates_every_report:
        report_of_kind[REPORT_WITHOUT_VALIDATION] = functools.partial(report, validates=False)

    def run_segment(j: Array, run: Run) -> tuple[Run, MetricValues | None]:
        start, stop = segments.bounds[j], segments.bounds[j + 1]
        if chunk.short_batch:  # That batch has a shape of its own, so it is taken apart.
            stop -= segments.ends_short[j]
        run = loops.fori_loop_until(
            train_on, start, stop, run, _has_stopped, unroll=loop.config.unroll
        )
        if chunk.short_batch:
            take_short = functools.partial(train_on, stop, is_short=True)
            run = jax.lax.cond(segments.ends_short[j], take_short, lambda run: run, run)
        if segments.reports is None:  # The host will send the reports as chunks of their own.
            return run, None
        return jax.lax.switch(segments.reports[j], list(report_of_kind.values()), run)

    def run_full_batch_epoch(j: Array, run: Run) -> tuple[Run, MetricValues | None]:
        """The same for one step and a report, without the tests at which a GPU would wait."""
        return report(train_on(segments.first + j, run))

    is_full_batch = segments.bounds is None  # Then each segment is an epoch of one step.

    def turn(j: Array, carry: tuple[Run, MetricValues | None]) -> tuple[Run, MetricValues | None]:
        run, metrics = (run_full_batch_epoch if is_full_batch else run_segment)(j, carry[0])
        return run, jax.tree.map(lambda column, value: column.at[j].set(value), carry[1], metrics)

    has_reports = is_full_batch or segments.reports is not None
    history = _nan_metrics(loop, loop.config.most_reports) if has_reports else None
    unroll = loop.config.unroll if is_full_batch else 1
    return loops.fori_loop_until(
        turn, 0, segments.count, (run, history), lambda carry: carry[0].stopped, unroll=unroll
    )


def _train_on(loop: Loop, chunk: Chunk, i: AnyArray, run: Run, *, is_short: bool = False) -> Run:
    """Takes the chunk's step `i`. A step that is refused for not being finite stops the run."""
    take_step, placement = loop.short_step if is_short else loop.step, loop.config.placement
    assert take_step is not None
    batch = chunk.batch(i, placement.row_mesh, is_short=is_short)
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
    loop: Loop, chunk: Chunk, run: Run, *, validates: bool = True
) -> tuple[Run, MetricValues]:
    validation = None
    if validates and loop.validate is not None:
        validation = loop.validate(run.validation_variables, *chunk.validation_inputs)
    run, metrics = make_report(loop.config.monitor, run, loop.constants, validation)
    return run, _nan_metrics(loop) | metrics


def _has_stopped(run: Run) -> Array:
    return run.stopped


def _nan_metrics(loop: Loop, *leading: int) -> MetricValues:
    shapes = loop.config.metric_shapes
    return {name: jnp.full((*leading, *shape), jnp.nan, float) for name, shape in shapes}
