"""Checks the validation data, and evaluates it for each report (each item of the history).

Data that fits on the device is evaluated inside the compiled training loop. For larger data and for
a loader, the host adds up the metric sums over pieces (slices that fit on the device), and the loop
only turns the sums into metrics. Either way, the loop gets its inputs through a `Chunk`, the
argument that describes the work of one compiled call.

A `Run` is the state of the training loop, and a sweep trains several runs at once. A `Task` is the
model with its loss and metrics. `Rows` holds inputs, targets and sample weights. Extreme sample
weights are divided by `2**exponent`, so that their sums neither overflow nor underflow.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator

import jax
import numpy as np

from jaxnn._backend import devices
from jaxnn._backend.compiling import Compiled, MemoryUse, compiled, memory_use
from jaxnn._core.arrays import abstract_like
from jaxnn._core.caching import memoize_by_shape
from jaxnn._core.errors import error_prefix
from jaxnn._core.sums import ScoredRows
from jaxnn._core.tracing import Traced, trace
from jaxnn._core.types import AnyArray, Array, MetricValues, Params, PyTree, Shape
from jaxnn._data.rows import Rows, as_batch, is_one_batch, require_nonempty, rescale_sample_weights
from jaxnn._engine import cost, data_checks, masking, memory, scoring
from jaxnn._engine.hardware import Hardware
from jaxnn._engine.model_trace import ModelTrace, Variables, trace_model
from jaxnn._engine.plan import Plan
from jaxnn._engine.planner import allows_padding_rows
from jaxnn._engine.task import MetricSums, Task
from jaxnn._evaluation import host_sums
from jaxnn._evaluation.evaluate_batches import BatchScorer
from jaxnn._evaluation.host_sums import HostSums
from jaxnn._model.structure import model_traits
from jaxnn._training import device_data
from jaxnn._training.chunk import Chunk, DeviceData
from jaxnn._training.options import Options
from jaxnn._training.placement import DevicePlacement
from jaxnn._training.run import Run, with_frozen
from jaxnn._training.setup import Setup


class Validation:
    """The interface for validating a run. This base class stands for no validation data."""

    rows: Rows | None = None  # The data, if it is given as arrays.

    def __init__(self, setup: Setup) -> None:
        self.setup, self.metric_shapes = setup, dict[str, Shape]()

    @property
    def is_on_device(self) -> bool:
        """Whether the compiled loop can validate without help from the host."""
        return True

    def attach(self, chunk: Chunk, run: Run) -> Chunk:
        """Returns `chunk` with the data or the metric sums that it needs to validate `run`."""
        return chunk

    def approve_pieces(self, run: Run) -> None:
        """Compiles the pass over data on the host, with the first plan that fits in memory."""

    def make_room(self, loop_use: MemoryUse) -> bool:
        """Takes a smaller plan if validation is why the compiled loop does not fit in memory.

        Returns:
            Whether the plan has changed.
        """
        return False

    def trace(self, inputs: DeviceData | MetricSums, weight_exponent: np.int32 | None) -> Traced:
        """Traces the function from the model's variables and the attached inputs to the metrics."""
        function = compiled(_metrics_from_sums, self.setup.task)
        return trace(function, self.setup.variables, inputs, weight_exponent)

    def _attach_sums(self, chunk: Chunk, total: HostSums) -> Chunk:
        sums = self.setup.placement.place(host_sums.to_jax_dtypes(total))
        exponent = np.int32(total.exponent)
        return dataclasses.replace(chunk, validation_sums=sums, weight_exponent=exponent)


class ArrayValidation(Validation):
    """Validation on arrays, whose sample weights have been divided by `2**exponent`."""

    def __init__(self, setup: Setup, rows: Rows, exponent: AnyArray) -> None:
        super().__init__(setup)
        self.rows: Rows = rows
        self.exponent = int(exponent)
        # The data on the device, or None if the host sends it in pieces for each report.
        self.device_rows: DeviceData | None = None
        with _explain_validation_errors(setup.options):
            self.plan = _choose_plan(setup, rows)
        self.metric_shapes = _metric_shapes(setup.task, self.plan.trace, rows=rows)
        self._compute_sums: Compiled = None  # `approve_pieces` sets it.
        self._fits_alone = False  # Whether `make_room` has already approved the plan.

    def place_if_it_fits(self) -> DeviceData | None:
        """Places the data on the device and returns it, or returns None if it is too large."""
        rows, placement = self.rows, self.setup.placement
        if not device_data.fits_on_device(rows, placement):
            return None
        return device_data.place_rows(
            rows, placement, is_sharded=not self.plan.is_sharded_by_compiler
        )

    @property
    def is_on_device(self) -> bool:
        return self.device_rows is not None

    def attach(self, chunk: Chunk, run: Run) -> Chunk:
        if self.device_rows is not None:
            exponent = np.int32(self.exponent)
            return dataclasses.replace(
                chunk, validation_data=self.device_rows, weight_exponent=exponent
            )
        self.approve_pieces(run)
        frozen_params, total = self.setup.constants.frozen_params, None
        for piece_index, piece in enumerate(self._iter_pieces(self.plan)):
            sums = self._compute_sums(run, frozen_params, piece, np.int32(piece_index))
            total = host_sums.add(total, HostSums(sums, self.exponent))
        assert total is not None
        return self._attach_sums(chunk, total)

    def _iter_pieces(self, plan: Plan) -> Iterator[Rows]:
        if plan.tiling.exact:  # Padding rows are not allowed, so a piece must not split a batch.
            multiple = plan.tiling.rows or self.rows.size
        else:  # 0 asks for pieces that are padded and sharded, and 1 for replicated pieces.
            multiple = int(plan.is_sharded_by_compiler)
        return device_data.iter_pieces(
            self.rows, self.setup.placement, size=None, unpadded_multiple=multiple
        )

    def approve_pieces(self, run: Run) -> None:
        if self._compute_sums is not None:
            return
        setup = self.setup

        def prepare(plan: Plan) -> tuple[Compiled, MemoryUse]:
            function = compiled(_metric_sums_per_run, setup.task, plan, setup.placement)
            arguments = setup.constants.frozen_params, next(self._iter_pieces(plan)), np.int32(0)
            return function, memory_use(function, run, *arguments)

        with error_prefix("in validation"):
            self.plan, self._compute_sums = memory.approve(
                self.plan, prepare, lambda _: setup.train_fewer_runs_at_once()
            )

    def make_room(self, loop_use: MemoryUse) -> bool:
        setup, before = self.setup, self.plan

        def prepare(plan: Plan) -> tuple[None, MemoryUse]:
            # The pass is compiled alone, but has to fit next to all of the loop's arrays.
            lowered = scoring.lower(setup.task.model, setup.task, plan, abstract_like(self.rows))
            use = MemoryUse.from_compiled(lowered.compile())
            return None, use._replace(arrays=loop_use.arrays)

        if not self._fits_alone:
            with error_prefix("in validation"):
                self.plan, _ = memory.approve(self.plan, prepare)
            self._fits_alone = True
        return self.plan is not before

    def trace(self, inputs: DeviceData | MetricSums, weight_exponent: np.int32 | None) -> Traced:
        if not isinstance(inputs, DeviceData):
            return super().trace(inputs, weight_exponent)
        function = compiled(_metrics_from_rows, self.setup.task, self.plan)
        data = DeviceData(abstract_like(jax.eval_shape(DeviceData.all_rows, inputs)))
        return trace(function, self.setup.variables, data, weight_exponent)


class LoaderValidation(Validation):
    """Validation on a source of batches. `read_batches()` is called once per validation."""

    def __init__(self, setup: Setup, read_batches: Callable[[], Iterator[Rows]]) -> None:
        super().__init__(setup)
        self._read_batches, self._scorer = read_batches, BatchScorer(setup.task, setup.hardware)
        # No validation batch has been read yet, so a training batch provides the metrics' shapes.
        rows = setup.after_augment(setup.train_data)
        with _explain_validation_errors(setup.options):
            traced = trace_model(setup.task.model, setup.variables, rows)
            self.metric_shapes = _metric_shapes(setup.task, traced, rows=rows)

    @property
    def is_on_device(self) -> bool:
        return False

    def attach(self, chunk: Chunk, run: Run) -> Chunk:
        variables = with_frozen(run, self.setup.constants.frozen_params).validation_variables
        with _explain_validation_errors(self.setup.options):
            total = self._scorer.total(variables, self._read_batches())
            # The keys are the metric "loss", and then its term "loss", which is the objective.
            if total is None or not total.sums["loss"]["loss"].weight.any():
                raise ValueError("the batches hold no rows of weight above 0, or are used up.")
        return self._attach_sums(chunk, total)


def check_validation_arrays(setup: Setup, validation_data: object) -> ArrayValidation:
    """Checks the user's `validation=(x, y)` against the model. The data is not placed yet."""
    if isinstance(validation_data, tuple | list) and not is_one_batch(
        validation_data, setup.trace.x
    ):
        raise TypeError(
            "validation must be (x, y) or (x, y, weights). Join its batches into one, or use "
            "fit_batches, which takes a list of them."
        )
    # Ragged arrays differ in their number of rows, like a graph's nodes and edges.
    task, ragged = setup.task, setup.task.takes_ragged_rows
    rows, exponent = rescale_sample_weights(
        require_nonempty(as_batch("validation", validation_data, ragged=ragged))
    )
    if rows.weights is not None and not devices.to_host(rows.weights).any():
        raise ValueError("every weight of the validation data is 0, so it has nothing to score.")
    with _explain_validation_errors(setup.options):
        traced = trace_model(task.model, setup.variables, rows)
        data_checks.check_shapes(task, traced, rows)
        data_checks.check_values(task, traced, setup.variables, rows)
        masking.check_finite(traced, rows, traced.outputs_for(rows.x))
        data_checks.check_labels_in_user_loss(task, traced, rows)
    return ArrayValidation(setup, rows, exponent)


def make_array_validation(setup: Setup, validation_data: object) -> Validation:
    """Returns the `Validation` for `(x, y)`, `(x, y, weights)` or None."""
    if validation_data is None:
        return Validation(setup)
    validation = check_validation_arrays(setup, validation_data)
    validation.device_rows = validation.place_if_it_fits()
    return validation


def _choose_plan(setup: Setup, rows: Rows) -> Plan:
    """Chooses how to run the model on the validation data, such as how many rows at a time.

    A model or loss that may compare the rows (examples) of a batch with each other gets batches of
    the training size.
    """
    task, size, mesh = setup.task, setup.options.batch_size, setup.placement.row_mesh
    traced = trace_model(task.model, setup.variables, rows)
    # `batch_level_extras` are losses or logs that layers add, and that may combine several rows.
    compares_rows = not task.loss_is_rowwise or traced.batch_level_extras
    if setup.uses_loader and compares_rows and not model_traits(task.model).mixes_rows:
        size = setup.batch_size
    if allows_padding_rows(traced, task) and not cost.estimate(traced).uses_randomness:
        size = setup.validation_tile_size  # Any size is correct. None lets the plan choose.
    size = None if rows.is_ragged else size
    hardware = Hardware.from_device(setup.hardware.device, mesh, setup.hardware.param_sharding)
    hardware = hardware._replace(memory=setup.hardware.memory)  # A sweep's `row_mesh` may be None.
    may_sort = setup.may_use_buckets and not mesh  # Sorting sequences by length skips padding.
    return scoring.choose_plan(
        task.model, task, hardware, setup.variables, rows, size, may_sort=may_sort
    )


@memoize_by_shape
def _metric_shapes(task: Task, traced: ModelTrace, *, rows: Rows) -> dict[str, Shape]:
    """Returns the shape of each validation metric, by its key in the history."""

    def metrics(*arguments: PyTree) -> MetricValues:
        ranked = task.statistics(task.ranking_metrics, *arguments)
        ranked = {name: ScoredRows.from_batch(*arrays) for name, arrays in ranked.items()}
        return task.metrics(task.metric_sums(*arguments) | ranked)

    weights = (rows.weights, rows.term_weights) if rows.term_weights else (None,)
    results = trace(metrics, traced.outputs, rows.y, *weights).outputs | traced.extras.logs
    shapes = {name: array.shape for name, array in results.items()}
    shapes |= dict.fromkeys(traced.extras.losses, ())
    return {f"val_{name}": shapes[name] for name in task.order_names(sorted(shapes))}


def _metrics_from_rows(
    task: Task, plan: Plan, variables: Variables, data: DeviceData, exponent: Array
) -> MetricValues:
    return host_sums.finalize_results(
        task, scoring.metrics(task, plan, variables, data.rows), exponent
    )


def _metrics_from_sums(task: Task, _: Variables, sums: MetricSums, exponent: Array) -> MetricValues:
    return host_sums.finalize_results(task, task.metrics(sums), exponent)


def _metric_sums_per_run(
    task: Task,
    plan: Plan,
    placement: DevicePlacement,
    run: Run,
    frozen_params: Params,
    piece: Rows,
    piece_index: Array,
) -> MetricSums:
    """Computes the metric sums for one piece of the validation data, once per run."""

    def for_one_run(run: Run, piece: Rows, piece_index: Array) -> MetricSums:
        variables = scoring.with_piece_key(run.validation_variables, piece_index)
        return scoring.metric_sums(task, plan, variables, piece)

    return placement.map_runs(for_one_run, with_frozen(run, frozen_params), piece, piece_index)


@contextlib.contextmanager
def _explain_validation_errors(options: Options) -> Iterator[None]:
    """Adds to an error's message that it concerns the validation data."""
    try:
        with error_prefix("in validation"):
            yield
    except (ValueError, TypeError, LookupError, AttributeError) as error:
        if options.augment is None:
            raise
        raise ValueError(
            f"{error} (Validation skips augment=, so give the validation data in the form that "
            "the model and the loss take.)"
        ) from error
