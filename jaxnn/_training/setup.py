"""Checks a training call's model, data and options against each other, and plans the step."""

import functools
import math
import zlib

import jax
import jax.numpy as jnp
import numpy as np

from jaxnn._backend import devices, param_sharding, tuning
from jaxnn._backend.compiling import compiled
from jaxnn._core import jaxprs, padded
from jaxnn._core.arrays import (
    abstract_like,
    abstract_with_rows,
    append_axes,
    is_traced,
    to_jax_dtype,
    total_bytes,
)
from jaxnn._core.caching import memoize_by_shape
from jaxnn._core.errors import error_prefix
from jaxnn._core.tracing import Traced, trace
from jaxnn._core.types import AnyArray, Array, Inputs, Params, PyTree, Shape, State
from jaxnn._data.digests import data_digest
from jaxnn._data.rows import Rows, reject_batch_size_for_ragged
from jaxnn._engine import data_checks, masking
from jaxnn._engine.model_trace import ModelTrace, Variables, keeps_rows_apart, trace_model
from jaxnn._engine.plan import Plan
from jaxnn._engine.planner import Planner, takes_padding_rows
from jaxnn._engine.target import Target
from jaxnn._model.structure import frozen_leaves
from jaxnn._training import compile_step, optimizers
from jaxnn._training.augmentation import Augmentation
from jaxnn._training.frozen import check_no_hidden_frozen
from jaxnn._training.learner import MakeOptimizer, first_learner
from jaxnn._training.objective import Objective
from jaxnn._training.placement import Placement
from jaxnn._training.progress import Progress
from jaxnn._training.run import Constants, Run, new_run, without_frozen
from jaxnn._training.schedule import Schedule
from jaxnn._training.start import Start
from jaxnn._training.step import StepConfig
from jaxnn.losses import _penalties as penalties


class Setup:
    """All that stays fixed while a model trains.

    Args:
        start: The model, the options and the first params.
        make_optimizer: Makes the optimizer from the run's hyperparams, if it has any.
        train: The training data, or a loader's first batch.
        is_loader: Whether `train` is only a first batch.
    """

    _has_user_code = True  # So what it memoizes lasts only for this call of `fit`.
    may_sort_rows = True  # Whether the plan may sort padded sequences into buckets of length.
    validation_tile: int | None = None  # The most rows to validate at once. None is tuned.

    def __init__(
        self, start: Start, make_optimizer: MakeOptimizer, train: Rows, *, is_loader: bool = False
    ) -> None:
        self.start, self.task, self.options = start, start.task, start.options
        self.make_optimizer, self.train, self.is_loader = make_optimizer, train, is_loader
        self.variables = abstract_like(Variables(start.params, start.state, self.options.key))
        self.batch_size = self._checked_batch_size()
        mesh = start.mesh or devices.working_mesh(None, train.arrays[0])
        device = mesh.devices.flat[0] if mesh else devices.device_of((train.x, start.params))
        self.target = Target.on(device, mesh, start.layout)
        self.schedule = Schedule(self.options, mesh)

    def prepare(self) -> None:
        """Checks the data, traces the user's code for its shapes, and chooses the plan."""
        task, batch = self.task, self.as_trained_on(self.train).abstract(self.batch_size)
        with error_prefix("in batch 0" if self.is_loader else "in the training data"):
            self.trace = self._trace_model(batch)
            data_checks.check_shapes(task, self.trace, batch)
            self.loss_terms = trace(task.loss_terms, self.trace.outputs, batch.y)
        check_no_hidden_frozen(self.trace)
        added = self.trace.extras
        self.loss_names = {"loss", *self.loss_terms.outputs, *added.losses, *added.logs}
        by_term = batch.term_weights
        self.term_factors = by_term and task.factors(self.trace.outputs, batch.y, by_term)
        self.pads_batches = takes_padding_rows(self.trace, task) and self.options.augment is None
        self.first_learner = self._trace_first_learner()
        self.may_skip_batches = optimizers.may_skip(
            self.first_learner.outputs.train_state.opt_state
        )
        self.check_training_data()
        self.plan = self._plan_for(
            batch, None if self.is_loader else self.as_trained_on(self.train)
        )
        self.placement = self._placement()
        constants = devices.place(self._constants(), None)
        self.frozen_params = constants.frozen_params  # As the user has them.
        self.constants = param_sharding.place(constants, self.target.layout, self.target.mesh)

    def _checked_batch_size(self) -> int:
        rows, size = self.train.size, self.options.batch_size
        if is_traced(self.train):
            raise TypeError(
                "fit and sweep compile their own loop. Under jit or vmap, use train_step."
            )
        if self.train.is_ragged:
            reject_batch_size_for_ragged(size)
        if rows >= 2**31 - 2**24:
            raise ValueError(f"training takes fewer than 2**31 - 2**24 rows, but got {rows}.")
        if self.options.drop_last and rows < (size or 0):
            raise ValueError(
                f"drop_last would leave no batch: batch_size is above the {rows} rows."
            )
        return min(rows, size or rows)

    def _trace_model(self, batch: Rows) -> ModelTrace:
        return trace_model(self.task.body, self.variables, batch, training=True)

    def _trace_first_learner(self) -> Traced:
        terms = (len(self.term_factors),) if self.term_factors else ()
        fixed = self.task.body, self.make_optimizer, self.options.ema is not None
        function = functools.partial(first_learner, *fixed, (*terms, 2) if self.is_loader else None)
        return trace(function, *abstract_like(self._learner_arguments()))

    def _learner_arguments(self) -> tuple[Params, State, Array, dict[str, AnyArray]]:
        return self.start.for_learner, self.start.state, self.options.key, {}

    def as_trained_on(self, rows: Rows) -> Rows:
        """The rows that the model will get. An array that `augment` reshapes is only abstract."""
        if self.options.augment is None:
            return rows
        batch = rows.abstract(self.options.batch_size or rows.size)
        with error_prefix("in the training data"):
            new = self._augmented(batch=batch)

        def whole(arrays: Inputs, before: Inputs, after: Inputs) -> Inputs:
            if jax.tree.flatten(after) == jax.tree.flatten(before):
                return arrays
            return after if rows.is_ragged else abstract_with_rows(after, rows.size)

        return rows._replace(x=whole(rows.x, batch.x, new.x), y=whole(rows.y, batch.y, new.y))

    @memoize_by_shape
    def _augmented(self, *, batch: Rows) -> Rows:
        assert self.options.augment is not None
        return trace(Augmentation(self.options.augment), batch, self.variables.key).outputs

    def check_training_data(self) -> None:
        with error_prefix("in batch 0" if self.is_loader else "in the training data"):
            self.check_rows(self.train)

    def check_rows(self, rows: Rows, *, is_validated_too: bool = False) -> None:
        """Refuses training data that would spoil training."""
        trained_on = self.as_trained_on(rows)
        traced = self._trace_model(trained_on.abstract(self.options.batch_size or rows.size))
        data_checks.check_shapes(self.task, traced, trained_on)
        data_checks.check_values(self.task, traced, self.variables, trained_on)
        if is_validated_too or not self.may_skip_batches:
            masking.check_finite(traced, rows, traced.outputs_for(trained_on.x))
        data_checks.show_labels_to_user_loss(self.task, traced, trained_on)

    @functools.cached_property
    def frozen_beside(self) -> tuple[int, ...]:
        """The leaves of the params that stay out of the `Run`. `after_step` may change any."""
        params = self.variables.params
        return () if self.options.after_step else frozen_leaves(self.task.body, params)

    @functools.cached_property
    def run_bytes(self) -> int:
        """Of one run's params and optimizer state."""
        now = self.first_learner.outputs.train_state
        leaves = enumerate(jax.tree.leaves(now.params))
        return total_bytes(([a for i, a in leaves if i not in self.frozen_beside], now.opt_state))

    @functools.cached_property
    def is_large(self) -> bool:
        """Whether the run is updated in place, because a copy would cost too much."""
        return tuning.is_updated_in_place(self.run_bytes * self.placement.runs)

    @property
    def unroll(self) -> int:
        """The steps that the device takes between two tests of whether to go on."""
        return tuning.steps_between_waits(cpu=bool(self.target.cpu), is_large=self.is_large)

    def _placement(self) -> Placement:
        return Placement(self.target.mesh, self.target.layout)

    def _planner(self, batch: Rows, epoch: Rows | None) -> Planner:
        return Planner(
            self._trace_model(batch),
            self.task,
            batch,
            self.target,
            most_rows=self.options.micro_batch_size,
            # One epoch's work chooses the buckets, so a run resumed for more epochs is the same.
            lengths_from=epoch if self.may_sort_rows else None,
            # The gradients of two halves would add two copies to a large model's memory.
            may_use_threads=not tuning.is_updated_in_place(self.run_bytes),
        )

    def _plan_for(self, batch: Rows, epoch: Rows | None) -> Plan:
        plan = self._planner(batch, epoch).plan()
        plan = compile_step.with_step(self.objective(plan), self.make_optimizer(), batch)
        compile_step.refuse_if_too_large(plan)
        return plan

    def objective(self, plan: Plan) -> Objective:
        processes = devices.num_processes(self.target.mesh) if self.options.per_process else 1
        penalty = penalties.for_model(self.options.penalty, self.task.body)
        plan = plan._lowered_by(None)  # The compile cache must not keep the optimizer alive.
        return Objective(self.task, penalty, plan, usual_rows=self.batch_size * processes)

    def step_config(self, batch: Rows) -> StepConfig:
        """A loader's batch may have a shape that calls for another plan than the first one's."""
        options, plan, augment = self.options, self.plan, None
        if self.is_loader:
            plan = self._planner(self.as_trained_on(batch).abstract(batch.size), None).plan()
        if options.augment is not None:
            has_weights = self.train.weights is not None
            reads_masked_rows = has_weights and not keeps_rows_apart(self.trace, 2, False)
            augment = Augmentation(options.augment, reads_masked_rows)
        return StepConfig(
            self.objective(plan),
            self.make_optimizer,
            augment,
            options.track,
            options.after_step,
            self.placement.row_mesh,
            self.is_large,
        )

    def judge(self, monitor: str | None, validation: Rows | None) -> int | None:
        """With patience, a hash of the metric, data and loss that decide on the best params."""
        if self.options.patience is None:
            return None
        train = None if self.is_loader else self.train
        data = validation if f"{monitor}".startswith("val_") else train
        basis = monitor, data_digest(data), jaxprs.digest(self.loss_terms.jaxpr)
        return zlib.crc32(repr(basis).encode()) >> 1

    def first_run(self, sum_shapes: dict[str, Shape], progress: Progress) -> Run:
        fixed = self.placement, tuple(sum_shapes.items()), self.options.patience is not None
        arguments = self.placement.place((self._learner_arguments(), progress, self.frozen_params))
        return self.placement.place(compiled(_first_run, self.first_learner, *fixed)(*arguments))

    def _constants(self) -> Constants:
        options, frozen = self.options, self.frozen_beside
        leaves, structure = jax.tree.flatten(self.start.params)
        only_frozen = [leaf if i in frozen else None for i, leaf in enumerate(leaves)]
        weights = jax.tree.leaves((self.train.weights, self.train.term_weights))
        needs_mean = self.batch_size < self.train.size and any(w.dtype != bool for w in weights)
        patience = (options.patience or 0) * options.reports_per_validation
        decay, number = options.ema or 0.0, jnp.result_type(float).type
        return Constants(
            frozen_params=jax.tree.unflatten(structure, only_frozen) if frozen else None,
            mean_weight=self._mean_weight() if needs_mean else None,
            patience=np.int32(min(patience, 2**31 - 1)),
            min_delta=number(options.min_delta),
            ema_rate=number(1 - decay),
            log_ema_decay=number(math.log(decay) if decay else -math.inf),
        )

    def _mean_weight(self) -> AnyArray:
        by_term, weights = self.train.term_weights, self.train.weights
        if not (by_term and self.term_factors):
            return self._mean_over("loss", weights)
        return np.array([self._mean_over(n, by_term.get(n, weights)) for n in self.term_factors])

    def _mean_over(self, name: str, weights: AnyArray) -> AnyArray:
        """Over a term's nonzero weights. A sequence's weight counts once for each time step."""
        weights, train = devices.to_host(weights).astype(np.float64), self.train
        entries = (weights > 0).astype(np.float64)
        if padded.is_padded(term := self.loss_terms.outputs[name]):
            outputs = self.trace.outputs_for(self.as_trained_on(train).x)
            for sequence in filter(padded.is_padded, padded.leaves((outputs, train.y))):
                is_known = not isinstance(sequence.lengths, jax.ShapeDtypeStruct)
                if is_known and sequence.shape[1] == term.shape[1]:
                    real = np.arange(term.shape[1]) < devices.to_host(sequence.lengths)[:, None]
                    counts = real if weights.ndim > 1 else real.sum(axis=1)
                    entries = (entries > 0) * append_axes(counts, entries.ndim)
        return to_jax_dtype(np.asarray((weights * entries).sum() / max(1, entries.sum())))


def _first_run(
    learner_from: Traced,
    placement: Placement,
    sum_shapes: tuple[tuple[str, Shape], ...],
    keeps_best: bool,
    arguments: PyTree,
    progress: Progress,
    frozen_params: Params,
) -> Run:
    _, _, key, _ = arguments
    run = new_run(learner_from(*arguments), key, dict(sum_shapes), keeps_best, progress)
    return placement.constrain(without_frozen(run, frozen_params))
