"""The training loop on the device: `run_chunk`, and the `Loop` that traces and compiles it.

The host has decided the schedule, and this code only follows it. The schedule is an argument and
not a shape, so one compiled function serves any number of steps, and where one chunk ends and the
next begins has no effect on the result.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxnn._backend import loops, tuning
from jaxnn._backend.compiling import compiled
from jaxnn._core import sums
from jaxnn._core.arrays import structs, total_size
from jaxnn._core.caching import memoize_by_shape
from jaxnn._core.tracing import Traced, trace
from jaxnn._core.types import Array, Leaf, PyTree, Results, Shape
from jaxnn._data.rows import Rows
from jaxnn._training import reports, threads
from jaxnn._training.chunk import Chunk, Dataset
from jaxnn._training.learner import Learner
from jaxnn._training.placement import Placement
from jaxnn._training.reports import Monitor
from jaxnn._training.run import Constants, Run, with_frozen, without_frozen
from jaxnn._training.setup import Setup
from jaxnn._training.step import StepConfig, gradient_of_half, take_step
from jaxnn._training.validation import Validation

_REPORTED_BY_STEPS = "step", "seconds", "rows_per_second", "flops_per_second"
RunChunk = Callable[[Run, Chunk], tuple[Run, Results | None]]


class LoopConfig(NamedTuple):
    """What is fixed in the loop, apart from the user's code."""

    placement: Placement
    monitor: Monitor
    metric_shapes: tuple[tuple[str, Shape], ...]  # Of each metric in the history.
    skips_validations: bool  # Whether some reports come without validation.
    most_reports: int  # In one chunk.
    unroll: int  # The steps that the device takes between two tests of whether to go on.


def run_chunk(
    config: LoopConfig,
    step: Traced | None,
    short_step: Traced | None,
    validate: Traced | None,
    run: Run,
    chunk: Chunk,
    constants: Constants,
) -> tuple[Run, Results | None]:
    """Takes the chunk's steps and makes its reports.

    Args:
        config: What is fixed in the loop.
        step: `take_step`, traced for the chunk's batches.
        short_step: The same for the short batch at the end of an epoch, if there is one.
        validate: Gives the validation metrics of a report, if there are any.
        run: The run so far.
        chunk: The data and the schedule.
        constants: The numbers among the options.

    Returns:
        The new run, and the metrics with one entry for each segment. Without a report, that is NaN.
    """
    before, segments = run, chunk.segments

    def train_on(i: Leaf, run: Run, *, is_short: bool = False) -> Run:
        batch = chunk.batch(i, config.placement.row_mesh, is_short=is_short)
        traced: PyTree = short_step if is_short else step
        learner, new_sums, is_accepted = traced(
            run.learner, constants, batch, ~run.stopped, chunk.halves
        )
        return run._replace(
            learner=config.placement.constrain(learner),
            sums={name: sums.add_to_total(run.sums[name], new_sums[name]) for name in run.sums},
            steps=run.steps + is_accepted.astype(jnp.int32),
            stopped=~is_accepted,
            diverged=run.diverged | (~run.stopped & ~is_accepted),
        )

    def report(run: Run, *, validates: bool = True) -> tuple[Run, Results]:
        validation = None
        if validates and validate is not None:
            validation = validate(run.validation_variables, *_validation_inputs(chunk))
        run, metrics = reports.make_report(config.monitor, run, constants, validation)
        return run, _no_metrics(config) | metrics

    def run_segment(j: Array, state: tuple[Run, Results]) -> tuple[Run, Results]:
        assert segments is not None
        run, history = state
        if segments.bounds is None:  # Each step is a whole epoch.
            run, metrics = report(train_on(segments.first + j, run))
        else:
            start, stop = segments.bounds[j], segments.bounds[j + 1]
            if segments.ends_short is not None:
                stop -= segments.ends_short[j]
            run = loops.repeat(train_on, start, stop, run, until=_has_stopped, unroll=config.unroll)
            if segments.ends_short is not None:
                take_short = functools.partial(train_on, stop, is_short=True)
                run = jax.lax.cond(segments.ends_short[j], take_short, lambda run: run, run)
            if segments.reports is None:
                return run, history
            kinds = [lambda run: (run, _no_metrics(config)), report]  # As `chunk.py` numbers them.
            kinds += [functools.partial(report, validates=False)] * config.skips_validations
            run, metrics = jax.lax.switch(segments.reports[j], kinds, run)
        return run, {name: history[name].at[j].set(metrics[name]) for name in history}

    history: PyTree = None
    if segments is not None:
        if segments.bounds is None or segments.reports is not None:
            history = _no_metrics(config, config.most_reports)
        run, history = loops.repeat(
            run_segment,
            0,
            segments.count,
            (run, history),
            until=lambda state: _has_stopped(state[0]),
            unroll=config.unroll if segments.bounds is None else 1,
        )
    elif chunk.data is not None:
        run = train_on(0, run)
    else:
        run, metrics = report(run)
        history = {name: value[None] for name, value in metrics.items()}

    reached = chunk.positions[(segments.first if segments else 0) + run.steps - before.steps]
    return run._replace(position=jnp.where(before.stopped, before.position, reached)), history


def _has_stopped(run: Run) -> Array:
    return run.stopped


def _no_metrics(config: LoopConfig, *leading: int) -> Results:
    return {
        name: jnp.full((*leading, *shape), jnp.nan, float) for name, shape in config.metric_shapes
    }


def _validation_inputs(chunk: Chunk) -> tuple[PyTree, Leaf]:
    return chunk.held_out or chunk.validation_sums, chunk.weight_exponent


def _run_chunk_as_placed(config: LoopConfig, *arguments: PyTree) -> tuple[Run, Results | None]:
    """`run_chunk` for the run as the host holds it: placed, and without its frozen params."""
    step, short_step, validate, run, chunk, constants = arguments

    def of_run(own: PyTree, chunk: Chunk, constants: Constants) -> PyTree:
        chunk = dataclasses.replace(chunk, index=own[1], validation_sums=own[2])
        return run_chunk(config, step, short_step, validate, own[0], chunk, constants)

    own = with_frozen(run, constants.frozen_params), chunk.index, chunk.validation_sums
    shared = dataclasses.replace(chunk, index=None, validation_sums=None)
    if chunk.held_out is not None:  # A fold's rows are gathered once, outside the loop.
        shared = dataclasses.replace(shared, held_out=Dataset(chunk.held_out.whole()))
    if chunk.data is not None and chunk.index is None:
        shared = dataclasses.replace(shared, data=Dataset(chunk.data.whole()))
    run, history = config.placement.each_run(of_run, own, shared, constants)
    return config.placement.constrain(without_frozen(run, constants.frozen_params)), history


class Loop:
    """Traces the user's code once for each shape of batch, and finds the compiled `run_chunk`.

    The traces are what runs, and they are the key of the compile cache. So a changed global always
    takes effect, and a rebuilt optimizer or loss that computes the same compiles nothing.
    """

    _has_user_code = True  # So the traces last only for this call of `fit`.

    def __init__(self, setup: Setup, first_batch: Rows, validation: Validation) -> None:
        self.setup, self.validation, options = setup, validation, setup.options
        step_sums = self._trace_step(first_batch)[0].outputs[1]
        self.sum_shapes = {name: step_sums[name].shape for name in ("loss", *step_sums)}
        # A sum has its weight beside it, and the loss's may be several sums that add up.
        shapes = {name: shape[:-1] for name, shape in self.sum_shapes.items()} | {"loss": ()}
        self.tracked = [name for name in shapes if name not in setup.loss_names]
        _refuse_reserved_names(setup, list(shapes), self.tracked)
        self.metric_shapes = shapes | validation.metric_shapes
        scalars = {name: () for name in shapes if not shapes[name] and name not in self.tracked}
        size = total_size([jax.ShapeDtypeStruct(s, float) for s in self.metric_shapes.values()])
        self.config = LoopConfig(
            setup.placement,
            reports.choose_monitor(setup.task, options, scalars | validation.metric_shapes),
            tuple(self.metric_shapes.items()),
            skips_validations=options.reports_per_validation > 1,
            most_reports=tuning.reports_in_a_call(size * setup.placement.runs),
            unroll=setup.unroll,
        )

    def run_chunk(self, run: Run, chunk: Chunk) -> tuple[Run, Results | None]:
        """Starts the chunk on the device, and returns at once. A large `run` is donated."""
        return self._compiled_for(chunk=chunk)(run, chunk)

    @memoize_by_shape
    def _compiled_for(self, *, chunk: Chunk) -> RunChunk:
        setup, step, short_step, validate = self.setup, None, None, None
        index, validation_sums = setup.placement.first_run((chunk.index, chunk.validation_sums))
        chunk = dataclasses.replace(chunk, index=index, validation_sums=validation_sums)
        if chunk.data is not None:
            step, half_step = self._trace_step(_abstract_batch(chunk, is_short=False))
            if half_step is not None and chunk.halves is None:
                return threads.TwoThreads(self.run_chunk, self._trace_step, setup.constants)
        if chunk.short_batch:
            short_step, _ = self._trace_step(_abstract_batch(chunk, is_short=True))
        if chunk.held_out is not None or chunk.validation_sums is not None:
            validate = self.validation.trace(*_validation_inputs(chunk))
        fixed = self.config, step, short_step, validate
        function = compiled(_run_chunk_as_placed, *fixed, donate=setup.is_large)
        return lambda run, chunk: function(run, chunk, setup.constants)

    def _trace_step(self, batch: Rows) -> tuple[Traced, Traced | None]:
        config, learner = self.setup.step_config(batch), self.setup.first_learner.outputs
        return _trace_step(config, learner=learner, constants=self.setup.constants, batch=batch)


@memoize_by_shape
def _trace_step(
    config: StepConfig, *, learner: Learner, constants: Constants, batch: Rows
) -> tuple[Traced, Traced | None]:
    """`take_step` for such batches. If two threads share it, also `gradient_of_half`."""
    half_step, halves = None, None
    if config.objective.plan.two_threads:
        half = jax.ShapeDtypeStruct((), jnp.int32)
        half_step = trace(functools.partial(gradient_of_half, config), learner, batch, half)
        halves = half_step.outputs, half_step.outputs
    arguments = *structs((learner, constants, batch)), jax.ShapeDtypeStruct((), bool), halves
    return trace(functools.partial(take_step, config), *arguments), half_step


def _refuse_reserved_names(setup: Setup, names: list[str], tracked: list[str]) -> None:
    for name in (*names, *setup.task.names):
        if setup.options.steps and name in _REPORTED_BY_STEPS:
            raise ValueError(f"a run by steps reports {name!r} itself. Rename your own metric.")
        if name in tracked and name in setup.task.names:
            raise ValueError(f"track gives {name!r}, which is a name of the history. Rename it.")


def _abstract_batch(chunk: Chunk, *, is_short: bool) -> Rows:
    return jax.eval_shape(lambda chunk: chunk.batch(0, is_short=is_short), chunk)
