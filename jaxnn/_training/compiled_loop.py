"""Traces the user's code for one training call, and finds the compiled `loop.run_chunk` for it.

Each call of `fit` traces its step anew, once for each shape of batch. That jaxpr is what runs, and
it is the key of the compile cache. So a changed global always takes effect, and a rebuilt optimizer
or loss that computes the same as before compiles nothing.
"""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxnn._backend import tuning
from jaxnn._backend.compiling import compiled
from jaxnn._core.arrays import abstract_like, total_size
from jaxnn._core.caching import memoize_by_shape
from jaxnn._core.tracing import Traced, trace
from jaxnn._core.types import MetricValues, PyTree
from jaxnn._data.rows import Rows
from jaxnn._training import reports, threads
from jaxnn._training.chunk import Chunk, Dataset
from jaxnn._training.learner import Learner
from jaxnn._training.loop import Loop, LoopConfig, run_chunk
from jaxnn._training.run import Constants, Run, with_frozen, without_frozen
from jaxnn._training.setup import Setup
from jaxnn._training.step import StepConfig, gradient_of_half, take_step
from jaxnn._training.validation import Validation

_REPORTED_BY_STEPS = "step", "seconds", "rows_per_second", "flops_per_second"
RunChunk = Callable[[Run, Chunk], tuple[Run, MetricValues | None]]


class CompiledLoop:
    """Calling it starts `run_chunk` on the device, and returns at once. A large run is donated.

    Attributes:
        sum_shapes: The shape of each entry of `Run.sums`.
        metric_shapes: The shape of each metric of the history, in the history's order.
        tracked: The names that the user's `track` gives.
    """

    _has_user_code = True  # For `memoize_by_shape`: keep nothing beyond this call of `fit`.

    def __init__(self, setup: Setup, first_batch: Rows, validation: Validation) -> None:
        self.setup, self.validation, options = setup, validation, setup.options
        step, _ = self._trace_step(first_batch)
        _, step_sums, _ = step.outputs
        self.sum_shapes = {name: step_sums[name].shape for name in ("loss", *step_sums)}
        # The last axis of a sum holds the weighted sum and the weight. The loss is always a scalar,
        # even if it has a sum for each of its terms.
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
            validates_every_report=options.reports_per_validation == 1,
            most_reports=tuning.reports_per_call(size * setup.placement.runs),
            unroll=setup.unroll,
        )

    def __call__(self, run: Run, chunk: Chunk) -> tuple[Run, MetricValues | None]:
        return self._compiled_for(chunk=chunk)(run, chunk)

    @memoize_by_shape
    def _compiled_for(self, *, chunk: Chunk) -> RunChunk:
        setup, step, short_step, validate = self.setup, None, None, None
        index, validation_sums = setup.placement.first_run((chunk.index, chunk.validation_sums))
        chunk = dataclasses.replace(chunk, index=index, validation_sums=validation_sums)
        if chunk.data is not None:
            step, half_step = self._trace_step(_abstract_batch(chunk, is_short=False))
            if half_step is not None and chunk.halves is None:
                # The threads compute the gradients, and call this object again to finish each step.
                return threads.TwoThreads(self, self._trace_step, setup.constants)
        if chunk.short_batch:
            short_step, _ = self._trace_step(_abstract_batch(chunk, is_short=True))
        if chunk.held_out is not None or chunk.validation_sums is not None:
            validate = self.validation.trace(*chunk.validation_inputs)
        fixed = self.config, step, short_step, validate
        function = compiled(_run_chunk_as_placed, *fixed, donate=setup.is_large)
        return lambda run, chunk: function(run, chunk, setup.constants)

    def _trace_step(self, batch: Rows) -> tuple[Traced, Traced | None]:
        config, learner = self.setup.step_config(batch), self.setup.first_learner.outputs
        return _trace_step(config, learner=learner, constants=self.setup.constants, batch=batch)


def _run_chunk_as_placed(
    config: LoopConfig,
    step: Traced | None,
    short_step: Traced | None,
    validate: Traced | None,
    run: Run,
    chunk: Chunk,
    constants: Constants,
) -> tuple[Run, MetricValues | None]:
    """`run_chunk` for the run as the host holds it: on its devices, without its frozen params.

    For `fit`, `placement.each_run` is a plain call. For `sweep` it is a `vmap`, so the arrays that
    belong to one run are passed apart from those that all the runs share.
    """

    def of_one_run(own: PyTree, shared: Chunk, constants: Constants) -> PyTree:
        run, index, validation_sums = own
        chunk = dataclasses.replace(shared, index=index, validation_sums=validation_sums)
        return run_chunk(Loop(config, step, short_step, validate, constants), run, chunk)

    own = with_frozen(run, constants.frozen_params), chunk.index, chunk.validation_sums
    shared = dataclasses.replace(chunk, index=None, validation_sums=None)
    # Data that is always taken whole is gathered once, outside the loop.
    if chunk.held_out is not None:
        shared = dataclasses.replace(shared, held_out=Dataset(chunk.held_out.whole()))
    if chunk.data is not None and chunk.index is None:
        shared = dataclasses.replace(shared, data=Dataset(chunk.data.whole()))
    run, history = config.placement.each_run(of_one_run, own, shared, constants)
    return config.placement.constrain(without_frozen(run, constants.frozen_params)), history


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
    arguments = *abstract_like((learner, constants, batch)), jax.ShapeDtypeStruct((), bool), halves
    return trace(functools.partial(take_step, config), *arguments), half_step


def _refuse_reserved_names(setup: Setup, names: list[str], tracked: list[str]) -> None:
    for name in (*names, *setup.task.names):
        if setup.options.steps and name in _REPORTED_BY_STEPS:
            raise ValueError(f"a run by steps reports {name!r} itself. Rename your own metric.")
        if name in tracked and name in setup.task.names:
            raise ValueError(f"track gives {name!r}, which is a name of the history. Rename it.")


def _abstract_batch(chunk: Chunk, *, is_short: bool) -> Rows:
    return jax.eval_shape(lambda chunk: chunk.batch(0, is_short=is_short), chunk)
