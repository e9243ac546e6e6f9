"""Checks the validation data, and scores it for each report.

Data that fits on the device is scored within the compiled loop. For larger data and for a loader,
the host adds up the metric sums piece by piece, and the loop only turns them into metrics.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator

import jax
import numpy as np

from jaxnn._backend import devices
from jaxnn._backend.compiling import compiled
from jaxnn._core import padded
from jaxnn._core.arrays import abstract_like
from jaxnn._core.caching import memoize_by_shape
from jaxnn._core.errors import error_prefix
from jaxnn._core.tracing import Traced, trace
from jaxnn._core.types import AnyArray, Array, MetricValues, Params, PyTree, Shape, Unchecked
from jaxnn._data.rows import Rows, as_batch, require_nonempty, with_scaled_weights
from jaxnn._engine import cost, data_checks, masking, scoring
from jaxnn._engine.model_trace import ModelTrace, Variables, trace_model
from jaxnn._engine.plan import Plan
from jaxnn._engine.planner import takes_padding_rows
from jaxnn._engine.target import Target
from jaxnn._engine.task import MetricSums, Task
from jaxnn._evaluation import host_sums
from jaxnn._evaluation.evaluate_batches import BatchScorer
from jaxnn._evaluation.host_sums import HostSums
from jaxnn._model.structure import model_traits
from jaxnn._training import datasets
from jaxnn._training.chunk import Chunk, Dataset
from jaxnn._training.options import Options
from jaxnn._training.placement import Placement
from jaxnn._training.run import Run, with_frozen
from jaxnn._training.setup import Setup


class Validation:
    """A run's validation. This base class is for a run that has none."""

    rows: Rows | None = None  # The data, if it is given as arrays.
    is_on_device = True  # Whether a report needs nothing from the host.

    def __init__(self, setup: Setup) -> None:
        self.setup, self.metric_shapes = setup, dict[str, Shape]()

    def attach(self, chunk: Chunk, run: Run) -> Chunk:
        """The chunk, with what its reports need in order to validate `run`."""
        return chunk

    def trace(self, inputs: Dataset | MetricSums, weight_exponent: AnyArray) -> Traced:
        """The function from the variables, and from what `attach` gives, to the metrics."""
        function = compiled(_metrics_of_sums, self.setup.task)
        return trace(function, self.setup.variables, inputs, weight_exponent)

    def _with_sums(self, chunk: Chunk, total: HostSums) -> Chunk:
        sums = self.setup.placement.place(host_sums.for_device(total))
        exponent = np.int32(total.exponent)
        return dataclasses.replace(chunk, validation_sums=sums, weight_exponent=exponent)


class ArrayValidation(Validation):
    """For validation data that is given as arrays. Its weights were divided by `2**exponent`."""

    def __init__(self, setup: Setup, rows: Rows, exponent: AnyArray) -> None:
        super().__init__(setup)
        self.rows: Rows = rows
        self.exponent = int(exponent)
        self.on_device: Dataset | None = None  # None: the host sends it piece by piece.
        with _in_validation(setup.options):
            self.plan = _choose_plan(setup, rows)
        self.metric_shapes = _metric_shapes(setup.task, self.plan.trace, rows=rows)
        self._sums_of_piece = compiled(_sums_of_each_run, setup.task, self.plan, setup.placement)

    @classmethod
    def of(cls, setup: Setup, given: Unchecked) -> "ArrayValidation":
        """Checks the user's `validation=`."""
        if _is_list_of_batches(given):
            raise TypeError(
                "validation must be (x, y) or (x, y, weights). Join its batches into one, or use "
                "fit_batches, which takes a list of them."
            )
        task, ragged = setup.task, setup.task.takes_ragged_rows
        rows, exponent = with_scaled_weights(
            require_nonempty(as_batch("validation", given, ragged=ragged))
        )
        if rows.weights is not None and not devices.to_host(rows.weights).any():
            raise ValueError(
                "every weight of the validation data is 0, so it has nothing to score."
            )
        with _in_validation(setup.options):
            traced = trace_model(task.body, setup.variables, rows)
            data_checks.check_shapes(task, traced, rows)
            data_checks.check_values(task, traced, setup.variables, rows)
            masking.check_finite(traced, rows, traced.outputs_for(rows.x))
            data_checks.show_labels_to_user_loss(task, traced, rows)
        return cls(setup, rows, exponent)

    def placed_if_it_fits(self) -> Dataset | None:
        rows, placement = self.rows, self.setup.placement
        if not datasets.fits_on_device(rows, placement):
            return None
        return datasets.on_device(rows, placement, is_sharded=not self.plan.is_sharded_by_compiler)

    @property
    def is_on_device(self) -> bool:  # type: ignore[override]
        return self.on_device is not None

    def attach(self, chunk: Chunk, run: Run) -> Chunk:
        if self.on_device is not None:
            exponent = np.int32(self.exponent)
            return dataclasses.replace(chunk, held_out=self.on_device, weight_exponent=exponent)
        tiling, setup, total = self.plan.tiling, self.setup, None
        whole = (
            (tiling.rows or self.rows.size) if tiling.exact else self.plan.is_sharded_by_compiler
        )
        for number, piece in enumerate(datasets.pieces(self.rows, setup.placement, None, whole)):
            sums = self._sums_of_piece(run, setup.constants.frozen_params, piece, np.int32(number))
            total = host_sums.add(total, HostSums(sums, self.exponent))
        assert total is not None
        return self._with_sums(chunk, total)

    def trace(self, inputs: Dataset | MetricSums, weight_exponent: AnyArray) -> Traced:
        if not isinstance(inputs, Dataset):
            return super().trace(inputs, weight_exponent)
        function = compiled(_metrics_of_rows, self.setup.task, self.plan)
        held_out = Dataset(abstract_like(jax.eval_shape(Dataset.whole, inputs)))
        return trace(function, self.setup.variables, held_out, weight_exponent)


class LoaderValidation(Validation):
    """For validation data that comes in batches. `read()` gives them all, for each report."""

    is_on_device = False

    def __init__(self, setup: Setup, read: Callable[[], Iterator[Rows]]) -> None:
        super().__init__(setup)
        self._read, self._scorer = read, BatchScorer(setup.task, setup.target)
        # No batch of it has been read yet, so a training batch shows the shapes of the metrics.
        rows = setup.as_trained_on(setup.train)
        with _in_validation(setup.options):
            traced = trace_model(setup.task.body, setup.variables, rows)
            self.metric_shapes = _metric_shapes(setup.task, traced, rows=rows)

    def attach(self, chunk: Chunk, run: Run) -> Chunk:
        variables = with_frozen(run, self.setup.constants.frozen_params).validation_variables
        with _in_validation(self.setup.options):
            total = self._scorer.total(variables, self._read())
            if total is None or not total.sums["loss"]["loss"].weight.any():
                raise ValueError("the batches hold no rows of weight above 0, or are used up.")
        return self._with_sums(chunk, total)


def for_arrays(setup: Setup, given: Unchecked) -> Validation:
    """The validation on the user's `(x, y)`, `(x, y, weights)` or None."""
    if given is None:
        return Validation(setup)
    validation = ArrayValidation.of(setup, given)
    validation.on_device = validation.placed_if_it_fits()
    return validation


def _choose_plan(setup: Setup, rows: Rows) -> Plan:
    """Code that may compare rows is validated on batches like those that it trains on."""
    task, size, mesh = setup.task, setup.options.batch_size, setup.placement.row_mesh
    traced = trace_model(task.body, setup.variables, rows)
    compares_rows = not task.loss_is_rowwise or traced.extras_of_the_batch
    if setup.is_loader and compares_rows and not model_traits(task.body).mixes_rows:
        size = setup.batch_size
    if takes_padding_rows(traced, task) and not cost.estimate(traced).samples:
        size = setup.validation_tile
    size = None if rows.is_ragged else size
    target, may_sort = (
        Target.on(setup.target.device, mesh, setup.target.layout),
        setup.may_sort_rows,
    )
    plan = scoring.choose_plan(
        task.body, task, target, setup.variables, rows, size, may_sort=may_sort and not mesh
    )
    scoring.check_fits_in_memory(plan)
    return plan


@memoize_by_shape
def _metric_shapes(task: Task, traced: ModelTrace, *, rows: Rows) -> dict[str, Shape]:
    """The shape of each metric of a validation on such rows, by its name in the history."""

    def metrics(*arguments: PyTree) -> MetricValues:
        return task.metrics(task.metric_sums(*arguments))

    weights = (rows.weights, rows.term_weights) if rows.term_weights else (None,)
    results = trace(metrics, traced.outputs, rows.y, *weights).outputs | traced.extras.logs
    shapes = {name: array.shape for name, array in results.items()}
    shapes |= dict.fromkeys(traced.extras.losses, ())
    return {f"val_{name}": shapes[name] for name in task.in_order(sorted(shapes))}


def _metrics_of_rows(
    task: Task, plan: Plan, variables: Variables, held_out: Dataset, exponent: Array
) -> MetricValues:
    return host_sums.as_reported(
        task, scoring.metrics(task, plan, variables, held_out.rows), exponent
    )


def _metrics_of_sums(task: Task, _: Variables, sums: MetricSums, exponent: Array) -> MetricValues:
    return host_sums.as_reported(task, task.metrics(sums), exponent)


def _sums_of_each_run(
    task: Task,
    plan: Plan,
    placement: Placement,
    run: Run,
    frozen_params: Params,
    piece: Rows,
    number: Array,
) -> MetricSums:
    def of_run(run: Run, piece: Rows, number: Array) -> MetricSums:
        variables = scoring.with_piece_key(run.validation_variables, number)
        return scoring.metric_sums(task, plan, variables, piece)

    return placement.each_run(of_run, with_frozen(run, frozen_params), piece, number)


@contextlib.contextmanager
def _in_validation(options: Options) -> Iterator[None]:
    """Says that an error is about the validation data."""
    try:
        with error_prefix("in validation"):
            yield
    except (ValueError, TypeError, LookupError, AttributeError) as error:
        if options.augment is None:
            raise
        raise ValueError(
            f"{error} (Validation skips augment, so give it in the form that the model and the "
            "loss take.)"
        ) from error


def _is_list_of_batches(value: Unchecked) -> bool:
    """Whether it holds pairs of arrays of different shapes, which cannot be the rows of an x."""
    first = value[0] if isinstance(value, tuple | list) and value else None
    if not isinstance(first, tuple | list) or len(first) not in (2, 3):
        return False
    is_plain = all(hasattr(array, "shape") and not padded.is_padded(array) for array in first[:2])
    if is_plain and isinstance(first, list):
        return bool(first[0].shape != first[1].shape)
    return bool(np.ndim(first[0])) if is_plain else isinstance(first[0], dict | padded.Padded)
