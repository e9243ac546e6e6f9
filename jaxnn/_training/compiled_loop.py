"""Traces the user's code for one training call, and compiles `loop.run_chunk` around it.

Each call of `fit` traces its training step again, once per batch shape. The resulting jaxpr is both
what runs and the key of the compile cache. So a changed global variable always takes effect, while
a rebuilt optimizer or loss that computes the same thing causes no recompilation.

A chunk is the work of one compiled call: some training steps, and the reports between them. A
report is one item of the history that `fit` returns, such as an epoch's metrics.
A "short" step trains on an epoch's smaller last batch.

Before a chunk's function runs, the memory that the compiler reports for it must be approved. That
covers everything in the call: the step, validation, the data, and every copy of the params.
"""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxnn._backend import tuning
from jaxnn._backend.compiling import MemoryUse, compiled, memory_use
from jaxnn._core.arrays import abstract_like, total_size
from jaxnn._core.caching import Shapes, memoize, memoize_by_shape
from jaxnn._core.tracing import Traced, trace
from jaxnn._core.types import MetricValues, PyTree
from jaxnn._data.rows import Rows
from jaxnn._engine import memory
from jaxnn._engine.plan import NO_CAPS, MemoryCaps, Plan
from jaxnn._training import reports, threads
from jaxnn._training.chunk import Chunk, DeviceData, make_report_chunk
from jaxnn._training.learner import LearnerState
from jaxnn._training.loop import LoopConfig, TracedLoop, run_chunk
from jaxnn._training.run import DataPosition, LoopConstants, Run, with_frozen, without_frozen
from jaxnn._training.setup import Setup
from jaxnn._training.step import StepConfig, half_batch_gradient, take_step
from jaxnn._training.validation import Validation

# The metrics that `fit` reports itself when it is called with `steps=`.
_NAMES_RESERVED_WITH_STEPS = "step", "seconds", "rows_per_second", "flops_per_second"
RunChunk = Callable[[Run, Chunk], tuple[Run, MetricValues | None]]


class CompiledLoop:
    """A callable that starts a chunk of training steps on the device, and returns without waiting.

    It maps a `Run` (the pytree that training changes) and a `Chunk` to the new run and the metrics
    of the chunk's reports. The buffers of a large run are donated.

    Attributes:
        sum_shapes: Each metric's running sums in `Run.sums`, as `ShapeDtypeStruct`s.
        metric_shapes: The shape of each metric in the history, in the history's order.
        tracked: The names of the metrics that the user's `track` function returns.
    """

    # This object holds the user's functions, whose globals may change. The flag tells `memoize` to
    # keep its results only until this call of `fit` returns.
    _has_user_code = True

    def __init__(self, setup: Setup, first_batch: Rows, validation: Validation) -> None:
        self.setup, self.validation, options = setup, validation, setup.options
        step, _ = self._trace_step(first_batch)
        _, step_sums, _ = step.outputs
        self.sum_shapes = {name: abstract_like(step_sums[name]) for name in ("loss", *step_sums)}
        # The last axis of a sum holds the weighted sum and the weight. The loss is always a scalar,
        # even if it has a sum for each of its terms.
        built_in = {
            metric.name: jax.eval_shape(metric.finalize, step_sums[metric.name]).shape
            for metric in setup.training_metrics
        }
        shapes = {
            name: built_in[name] if name in built_in else like.shape[:-1]
            for name, like in self.sum_shapes.items()
        } | {"loss": ()}
        self.tracked = [name for name in shapes if name not in {*setup.loss_names, *built_in}]
        _check_reserved_names(setup, list(shapes), self.tracked)
        self.metric_shapes = shapes | validation.metric_shapes
        scalars = {name: () for name in shapes if not shapes[name] and name not in self.tracked}
        report_size = total_size(
            [jax.ShapeDtypeStruct(s, float) for s in self.metric_shapes.values()]
        )
        self.config = LoopConfig(
            setup.placement,
            reports.choose_monitor(
                setup.task, options, scalars | built_in | validation.metric_shapes
            ),
            setup.training_metrics,
            tuple(self.metric_shapes.items()),
            validates_every_report=options.reports_per_validation == 1,
            max_reports=tuning.reports_per_call(report_size * setup.placement.num_runs),
            unroll=setup.unroll,
        )

    def __call__(self, run: Run, chunk: Chunk) -> tuple[Run, MetricValues | None]:
        is_first = not self._functions_by_shape()
        function = self._get_compiled(run, chunk)
        if is_first and chunk.validation_data is None and self.validation.rows is not None:
            # Validation runs in separate calls. Find out now if they do not fit, before any step.
            if self.validation.is_on_device:
                report = make_report_chunk(DataPosition(), validates=True)
                self._get_compiled(run, self.validation.attach(report, run))
            else:
                self.validation.approve_pieces(run)
        return function(run, chunk)

    @memoize
    def _functions_by_shape(self) -> dict[Shapes, RunChunk]:
        """Returns the approved functions. As an attribute, they would make a reference cycle."""
        return {}

    def _get_compiled(self, run: Run, chunk: Chunk) -> RunChunk:
        """Returns the compiled function for chunks with the same shapes as `chunk`."""
        functions, shapes = self._functions_by_shape(), Shapes(chunk)
        if shapes not in functions:
            functions[shapes] = self._approve(run, chunk)
        return functions[shapes]

    def _approve(self, run: Run, chunk: Chunk) -> RunChunk:
        """Compiles the function for `chunk`, with the first plans that fit in memory."""
        setup, validation = self.setup, self.validation
        # In a sweep, which trains many runs at once, the batches' row indices and the validation
        # sums have a leading axis of runs. Drop it, since the step is traced for a single run.
        shapes: Chunk = abstract_like(chunk)
        index, sums = setup.placement.take_first_run((shapes.index, shapes.validation_sums))
        shapes = dataclasses.replace(shapes, index=index, validation_sums=sums)

        def prepare(plan: Plan) -> tuple[RunChunk, MemoryUse]:
            return self._compile(run, chunk, shapes, plan.info.caps)

        def make_room(use: MemoryUse) -> bool:
            if setup.train_fewer_runs_at_once():
                return True
            return chunk.validation_data is not None and validation.make_room(use)

        # Without a gradient to compute, there is no smaller plan for the step.
        if chunk.data is None or chunk.halves is not None:
            last = setup.plan.info._replace(smaller_plan=lambda *_: None)
            return memory.approve(dataclasses.replace(setup.plan, info=last), prepare, make_room)[1]
        batch = _abstract_batch(shapes, is_short=False)
        plan, function = memory.approve(setup.plan_step(batch), prepare, make_room)
        is_usual_batch = not (setup.uses_loader and self._functions_by_shape())
        if is_usual_batch and plan.info.caps != setup.plan.info.caps:
            setup.plan = setup.with_lowering(plan, setup.after_augment(batch).abstract(batch.size))
        return function

    def _compile(
        self, run: Run, chunk: Chunk, shapes: Chunk, caps: MemoryCaps
    ) -> tuple[RunChunk, MemoryUse]:
        """Returns the function for `chunk`, and its memory. `shapes` is the chunk of one run."""
        setup, step, short_step, validate = self.setup, None, None, None
        if chunk.data is not None:
            batch = _abstract_batch(shapes, is_short=False)
            step, half_gradient_fn = self._trace_step(batch, caps)
            if half_gradient_fn is not None and chunk.halves is None:
                # Two host threads each compute the gradient of half a batch. They then call this
                # object again, with the results in `chunk.halves`, to finish the step.
                two_threads = threads.TwoThreads(self, self._trace_step, setup.constants)
                return two_threads, two_threads.memory_use(run, batch)
        if chunk.short_batch_size:
            short_step, _ = self._trace_step(_abstract_batch(shapes, is_short=True), caps)
        if chunk.validation_data is not None or chunk.validation_sums is not None:
            validate = self.validation.trace(*shapes.validation_inputs)
        static_args = self.config._replace(placement=setup.placement), step, short_step, validate
        function = compiled(_run_chunk_on_devices, *static_args, donate=setup.is_large)
        use = memory_use(function, run, chunk, setup.constants)
        return lambda run, chunk: function(run, chunk, setup.constants), use

    def _trace_step(self, batch: Rows, caps: MemoryCaps = NO_CAPS) -> tuple[Traced, Traced | None]:
        config = self.setup.make_step_config(batch, caps)
        learner = self.setup.learner_init.outputs  # The abstract params and optimizer state.
        return _trace_step(config, learner=learner, constants=self.setup.constants, batch=batch)


def _run_chunk_on_devices(
    config: LoopConfig,
    step: Traced | None,
    short_step: Traced | None,
    validate: Traced | None,
    run: Run,
    chunk: Chunk,
    constants: LoopConstants,
) -> tuple[Run, MetricValues | None]:
    """Puts the frozen params into `run`, calls `run_chunk`, and takes them out again.

    For `fit`, `placement.map_runs` is a plain call. For `sweep` it is a `vmap`, so the arrays that
    differ between runs are passed separately from the arrays that all runs share.
    """

    def for_one_run(per_run: PyTree, shared: Chunk, constants: LoopConstants) -> PyTree:
        run, index, validation_sums = per_run
        chunk = dataclasses.replace(shared, index=index, validation_sums=validation_sums)
        return run_chunk(TracedLoop(config, step, short_step, validate, constants), run, chunk)

    per_run = with_frozen(run, constants.frozen_params), chunk.index, chunk.validation_sums
    shared = dataclasses.replace(chunk, index=None, validation_sums=None)
    # In a sweep, data may be indices into a shared array. If every step or report needs all of its
    # rows (`index` is None in full-batch training), `all_rows` looks them up once, before the loop.
    if chunk.validation_data is not None:
        shared = dataclasses.replace(
            shared, validation_data=DeviceData(chunk.validation_data.all_rows())
        )
    if chunk.data is not None and chunk.index is None:
        shared = dataclasses.replace(shared, data=DeviceData(chunk.data.all_rows()))
    run, history = config.placement.map_runs(for_one_run, per_run, shared, constants)
    return config.placement.constrain(without_frozen(run, constants.frozen_params)), history


@memoize_by_shape
def _trace_step(
    config: StepConfig, *, learner: LearnerState, constants: LoopConstants, batch: Rows
) -> tuple[Traced, Traced | None]:
    """Traces `take_step`, and also `half_batch_gradient` if two threads split each batch."""
    half_gradient_fn, half_gradients = None, None
    if config.objective.plan.two_threads:
        half = jax.ShapeDtypeStruct((), jnp.int32)  # Which half of the batch: 0 or 1.
        half_gradient_fn = trace(
            functools.partial(half_batch_gradient, config), learner, batch, half
        )
        half_gradients = half_gradient_fn.outputs, half_gradient_fn.outputs
    is_running = jax.ShapeDtypeStruct((), bool)
    arguments = *abstract_like((learner, constants, batch)), is_running, half_gradients
    return trace(functools.partial(take_step, config), *arguments), half_gradient_fn


def _check_reserved_names(setup: Setup, names: list[str], tracked: list[str]) -> None:
    """Raises if one of the user's metrics would overwrite a built-in key of the history."""
    for name in (*names, *setup.task.names):
        if setup.options.steps and name in _NAMES_RESERVED_WITH_STEPS:
            raise ValueError(f"with steps=, fit reports {name!r} itself. Rename your own metric.")
        if name in tracked and name in setup.task.names:
            raise ValueError(
                f"track= returns {name!r}, a name that the history reserves. Rename it."
            )


def _abstract_batch(chunk: Chunk, *, is_short: bool) -> Rows:
    return jax.eval_shape(lambda chunk: chunk.batch(0, is_short=is_short), chunk)
