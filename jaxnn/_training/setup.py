"""Checks a training call's model, data and options against each other, and plans the step.

A plan is the set of execution choices for a call, such as how many rows (examples) to process at
once. A task is the model with its loss and metrics. A `Run` is the pytree that training changes,
and its "learner" holds the params and optimizer state. Everything else lives in the `Setup`.
"""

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
from jaxnn._core.types import AnyArray, Array, Inputs, Params, PyTree, State
from jaxnn._data.batches import require_full_batch
from jaxnn._data.digests import data_digest
from jaxnn._data.rows import Rows, reject_batch_size_for_ragged
from jaxnn._engine import data_checks, masking, memory
from jaxnn._engine.hardware import Hardware
from jaxnn._engine.model_trace import ModelTrace, Variables, is_row_independent, trace_model
from jaxnn._engine.plan import NO_CAPS, MemoryCaps, Plan
from jaxnn._engine.planner import Planner, allows_padding_rows
from jaxnn._model.structure import frozen_leaves
from jaxnn._training import compile_step, optimizers
from jaxnn._training.arguments import CheckedArgs
from jaxnn._training.augmentation import Augmentation
from jaxnn._training.frozen import check_no_hidden_frozen
from jaxnn._training.learner import MakeOptimizer, init_learner
from jaxnn._training.objective import Objective
from jaxnn._training.placement import DevicePlacement
from jaxnn._training.progress import Progress
from jaxnn._training.run import LoopConstants, Run, init_run, without_frozen
from jaxnn._training.schedule import Schedule
from jaxnn._training.step import StepConfig
from jaxnn.losses import _penalties as penalties


class Setup:
    """Everything that stays fixed while a model trains: the data, the plan and the devices.

    Call `prepare` before use. It sets the attributes below.

    Args:
        args: The checked model, options and initial params.
        make_optimizer: Builds the optimizer from the hyperparameters that a sweep varies, if any.
        train_data: The training data, or a loader's first batch.
        uses_loader: Whether `train_data` is only a loader's first batch.

    Attributes:
        trace: The model, traced for one training batch.
        loss_terms: The traced loss. A loss may return a dict of named components, its "terms".
        loss_names: The names of the loss, its terms, and the losses and logs that layers add.
        objective_terms: The terms that the loss adds up, if any term has its own sample weights.
        pads_batches: Whether short batches may be padded with extra rows to the usual size.
        learner_init: `learner.init_learner`, traced. Its `outputs` are an abstract `LearnerState`.
        may_skip_batches: Whether the optimizer can skip a batch, so that the data may hold NaN.
        plan: The execution choices for a training step. `CompiledLoop` replaces it with a smaller
            plan if it does not fit in memory.
        placement: The devices, and how the params are sharded over them.
        frozen_params: The frozen params on their original devices, to return in the result.
        constants: The values that the compiled loop only reads, placed on its devices.
    """

    # This object holds the user's functions, whose globals may change. The flag tells
    # `memoize_by_shape` to keep its results only until this call of `fit` returns.
    _has_user_code = True
    # Whether the plan may group sequences into buckets of similar length.
    may_use_buckets = True
    # The maximum number of rows in a tile, the slice that is validated at once. None is automatic.
    validation_tile_size: int | None = None

    def __init__(
        self,
        args: CheckedArgs,
        make_optimizer: MakeOptimizer,
        train_data: Rows,
        *,
        uses_loader: bool = False,
    ) -> None:
        self.args, self.task, self.options = args, args.task, args.options
        self.make_optimizer = make_optimizer
        # The default metrics are for validation only, so that they do not slow down the steps.
        self.training_metrics = () if self.options.metrics is None else self.task.summed_metrics
        self.train_data, self.uses_loader = train_data, uses_loader
        self.variables = abstract_like(Variables(args.params, args.state, self.options.key))
        self.batch_size = self._check_batch_size()
        mesh = args.mesh or devices.working_mesh(mesh=None, data=train_data.arrays[0])
        device = mesh.devices.flat[0] if mesh else devices.device_of((train_data.x, args.params))
        self.hardware = Hardware.from_device(device, mesh, args.layout)
        self.schedule = Schedule(self.options, mesh)

    def prepare(self) -> None:
        """Checks the data, traces the user's code for its shapes, and chooses the plan."""
        task, batch = self.task, self.after_augment(self.train_data).abstract(self.batch_size)
        with error_prefix("in batch 0" if self.uses_loader else "in the training data"):
            self.trace = self._trace_model(batch)
            data_checks.check_shapes(task, self.trace, batch)
            self.loss_terms = trace(task.loss_terms, self.trace.outputs, batch.y)
        check_no_hidden_frozen(self.trace)  # Raises if a `Frozen` layer's params would be trained.
        added = self.trace.extras  # The losses and logs that layers add.
        self.loss_names = {"loss", *self.loss_terms.outputs, *added.losses, *added.logs}
        term_weights = batch.term_weights
        self.objective_terms = term_weights and task.objective_terms(
            self.trace.outputs, batch.y, term_weights
        )
        self.pads_batches = allows_padding_rows(self.trace, task) and self.options.augment is None
        self.learner_init = self._trace_learner_init()
        self.may_skip_batches = optimizers.may_skip(self.learner_init.outputs.train_state.opt_state)
        self.check_training_data()
        self.plan = self._choose_plan(
            batch, None if self.uses_loader else self.after_augment(self.train_data)
        )
        self.placement = self._make_placement()
        constants = devices.place(self._make_constants(), mesh=None)
        self.frozen_params = constants.frozen_params
        self.constants = param_sharding.place(
            constants, self.hardware.param_sharding, self.hardware.mesh
        )

    def _check_batch_size(self) -> int:
        rows, size = self.train_data.size, self.options.batch_size
        if is_traced(self.train_data):
            raise TypeError(
                "fit and sweep compile their own loop. Under jit or vmap, use train_step."
            )
        if self.train_data.is_ragged:  # The arrays differ in their number of rows, as in a graph.
            reject_batch_size_for_ragged(size)
        if rows >= 2**31 - 2**24:  # Row indices are int32.
            raise ValueError(f"training takes fewer than 2**31 - 2**24 rows, but got {rows}.")
        if self.options.drop_last and size:
            require_full_batch(rows, size)
        return min(rows, size or rows)

    def _trace_model(self, batch: Rows) -> ModelTrace:
        return trace_model(self.task.model, self.variables, batch, training=True)

    def _trace_learner_init(self) -> Traced:
        terms_axis = (len(self.objective_terms),) if self.objective_terms else ()
        # For a loader, each loss term keeps a running sum and count of its sample weights.
        weights_seen_shape = (*terms_axis, 2) if self.uses_loader else None
        static_args = self.task.model, self.make_optimizer, self.options.ema is not None
        function = functools.partial(init_learner, *static_args, weights_seen_shape)
        return trace(function, *abstract_like(self._learner_arguments()))

    def _learner_arguments(self) -> tuple[Params, State, Array, dict[str, AnyArray]]:
        """Returns `init_learner`'s array arguments: `initial`, `state`, `key`, `hyperparams`."""
        hyperparams: dict[str, AnyArray] = {}  # Only a sweep has any.
        return self.args.initial_for_learner, self.args.state, self.options.key, hyperparams

    def after_augment(self, rows: Rows, batch_size: int | None = None) -> Rows:
        """Returns `rows` with the shapes and dtypes that the model receives after `augment`.

        If `augment` changes the shape or dtype of `x` or `y`, or the shape of the sample weights,
        that field becomes abstract. Pass `batch_size` if `rows` joins a loader's batches.
        """
        if self.options.augment is None:
            return rows
        batch = rows.abstract(batch_size or self.options.batch_size or rows.size)
        with error_prefix("in the training data"):
            new = self._trace_augment(batch=batch)

        def with_new_shapes(arrays: Inputs, before: Inputs, after: Inputs) -> Inputs:
            if jax.tree.flatten(after) == jax.tree.flatten(before):
                return arrays
            return after if rows.is_ragged else abstract_with_rows(after, rows.size)

        x, y = with_new_shapes(rows.x, batch.x, new.x), with_new_shapes(rows.y, batch.y, new.y)
        old_weights, new_weights = (
            (batch.weights, batch.term_weights),
            (new.weights, new.term_weights),
        )
        if jax.tree.map(np.shape, old_weights) == jax.tree.map(np.shape, new_weights):
            return rows._replace(x=x, y=y)
        # The labels become abstract too, since it is no longer known which of them have weight 0.
        y, (weights, term_weights) = with_new_shapes(None, None, (new.y, new_weights))
        return rows._replace(x=x, y=y, weights=weights, term_weights=term_weights)

    @memoize_by_shape
    def _trace_augment(self, *, batch: Rows) -> Rows:
        assert self.options.augment is not None
        return trace(Augmentation(self.options.augment), batch, self.variables.key).outputs

    def check_training_data(self) -> None:
        with error_prefix("in batch 0" if self.uses_loader else "in the training data"):
            self.check_rows(self.train_data)

    def check_rows(
        self, rows: Rows, *, batch_size: int | None = None, is_validation_data_too: bool = False
    ) -> None:
        """Raises if the data has wrong shapes, invalid labels or non-finite values.

        Non-finite values are allowed if the optimizer can skip the batches that contain them,
        unless the rows are also used as validation data.
        """
        batch_size = batch_size or self.options.batch_size or rows.size
        trained_on = self.after_augment(rows, batch_size)
        traced = self._trace_model(trained_on.abstract(batch_size))
        data_checks.check_shapes(self.task, traced, trained_on)
        data_checks.check_values(self.task, traced, self.variables, trained_on)
        if is_validation_data_too or not self.may_skip_batches:
            masking.check_finite(traced, rows, traced.outputs_for(trained_on.x))
        data_checks.check_labels_in_user_loss(self.task, traced, trained_on)

    @functools.cached_property
    def frozen_indices_outside_run(self) -> tuple[int, ...]:
        """The leaf indices of the frozen params that are stored outside the `Run`, as constants.

        It is empty if the user gave an `after_step` function, which must receive all the params.
        """
        params = self.variables.params
        return () if self.options.after_step else frozen_leaves(self.task.model, params)

    @functools.cached_property
    def run_bytes(self) -> int:
        """The size in bytes of one run's params and optimizer state."""
        train_state = self.learner_init.outputs.train_state
        leaves = enumerate(jax.tree.leaves(train_state.params))
        return total_bytes(
            (
                [a for i, a in leaves if i not in self.frozen_indices_outside_run],
                train_state.opt_state,
            )
        )

    @functools.cached_property
    def is_large(self) -> bool:
        """Whether the run is too large to copy, so that its buffers are donated to each call."""
        return tuning.is_too_large_to_copy(self.run_bytes * self.placement.num_runs)

    @property
    def unroll(self) -> int:
        """The number of steps that the device takes between two checks of the loop condition."""
        return tuning.steps_per_stop_check(cpu=bool(self.hardware.cpu), is_large=self.is_large)

    def _make_placement(self) -> DevicePlacement:
        return DevicePlacement(self.hardware.mesh, self.hardware.param_sharding)

    def _make_planner(self, batch: Rows, epoch_data: Rows | None) -> Planner:
        """Returns a planner for `batch`. The sequence lengths in `epoch_data` set the buckets."""
        return Planner(
            self._trace_model(batch),
            self.task,
            batch,
            self.hardware,
            max_rows=self.options.micro_batch_size,
            # Buckets come from one epoch's data, so asking for more epochs does not change them.
            lengths_from=epoch_data if self.may_use_buckets else None,
            # Two threads would each hold a full gradient, too much memory for a large model.
            may_use_threads=not tuning.is_too_large_to_copy(self.run_bytes),
        )

    def _choose_plan(self, batch: Rows, epoch_data: Rows | None) -> Plan:
        return self.with_lowering(self._make_planner(batch, epoch_data).plan(), batch)

    def with_lowering(self, plan: Plan, batch: Rows) -> Plan:
        """Returns `plan` with a way to compile its step, so that it can report its memory."""
        objective = self.make_objective(plan)
        return compile_step.attach_step_lowering(objective, self.make_optimizer(), batch)

    def plan_step(self, batch: Rows, caps: MemoryCaps = NO_CAPS) -> Plan:
        """Returns the plan for a training step on `batch`, within `caps`.

        A loader's batches vary in shape, so each shape gets its own plan. So does a short last
        batch if the plan may rest on a proof, which holds only for the sizes that it was made for.
        """
        if not self.uses_loader:
            caps = self.plan.info.caps if caps == NO_CAPS else caps
            may_use_proof = self.options.micro_batch_size or batch.weights is not None
            needs_proof = may_use_proof and not allows_padding_rows(self.trace, self.task)
            if caps == NO_CAPS and not (needs_proof and batch.size < self.batch_size):
                return self.plan
        batch = self.after_augment(batch).abstract(batch.size)
        return self._make_planner(batch, epoch_data=None).with_caps(caps).plan()

    def train_fewer_runs_at_once(self) -> bool:
        """Saves memory in a sweep, and returns whether it could."""
        return False

    def make_objective(self, plan: Plan) -> Objective:
        processes = devices.num_processes(self.hardware.mesh) if self.options.per_process else 1
        penalty = penalties.bind_model(self.options.penalty, self.task.model)
        # Drop the plan's function for lowering a step. It refers to the optimizer, which the
        # compile cache would then keep alive.
        plan = plan._with_lowering(None)
        return Objective(
            self.task, penalty, plan, self.batch_size * processes, self.training_metrics
        )

    def make_step_config(self, batch: Rows, caps: MemoryCaps = NO_CAPS) -> StepConfig:
        """Returns the static configuration of a training step on `batch`."""
        options, plan, augment = self.options, self.plan_step(batch, caps), None
        if options.augment is not None:
            has_weights = self.train_data.weights is not None
            # A model whose rows affect each other may read rows of weight 0 on purpose.
            # 2 and False are `tile_size` and `derivatives`. A memoized function takes no keywords.
            reads_masked_rows = has_weights and not is_row_independent(self.trace, 2, False)
            augment = Augmentation(options.augment, reads_masked_rows)
        return StepConfig(
            self.make_objective(plan),
            self.make_optimizer,
            augment,
            options.track,  # The user's function that computes extra metrics in each step.
            options.after_step,
            self.placement.row_mesh,  # The devices that a batch is sharded over.
            self.is_large,
        )

    def hash_stopping_criterion(self, monitor: str | None, validation: Rows | None) -> int | None:
        """Returns a hash of the metric, data and loss that select the best params.

        `monitor` names the metric. A call that continues this one keeps its best params only if
        the hashes match. Returns None without early stopping (`patience`).
        """
        if self.options.patience is None:
            return None
        train_data = None if self.uses_loader else self.train_data
        data = validation if f"{monitor}".startswith("val_") else train_data
        ingredients = monitor, data_digest(data), jaxprs.digest(self.loss_terms.jaxpr)
        return zlib.crc32(repr(ingredients).encode()) >> 1  # The shift makes it fit int32.

    def init_run(self, sum_shapes: dict[str, PyTree], progress: Progress) -> Run:
        """Returns the run before its first step, placed on the devices.

        `sum_shapes` has each metric's abstract running sums. `progress` is what an earlier call
        of `fit` saved in order to continue, such as its position in the data.
        """
        static_args = self.placement, tuple(sum_shapes.items()), self.options.patience is not None
        arguments = self.placement.place((self._learner_arguments(), progress, self.frozen_params))
        init = compiled(_init_run, self.learner_init, *static_args)
        memory.approve_call(self.plan, lambda _: init, *arguments)  # The state alone may not fit.
        return self.placement.place(init(*arguments))

    def _make_constants(self) -> LoopConstants:
        options, frozen = self.options, self.frozen_indices_outside_run
        leaves, structure = jax.tree.flatten(self.args.params)
        only_frozen = [leaf if i in frozen else None for i, leaf in enumerate(leaves)]
        weights = jax.tree.leaves((self.train_data.weights, self.train_data.term_weights))
        is_minibatch = self.batch_size < self.train_data.size
        needs_mean = is_minibatch and any(w.dtype != bool for w in weights)
        patience = (options.patience or 0) * options.reports_per_validation
        decay, to_float = options.ema or 0.0, jnp.result_type(float).type
        return LoopConstants(
            frozen_params=jax.tree.unflatten(structure, only_frozen) if frozen else None,
            mean_weight=self._mean_weight() if needs_mean else None,
            patience=np.int32(min(patience, 2**31 - 1)),
            min_delta=to_float(options.min_delta),
            ema_rate=to_float(1 - decay),
            log_ema_decay=to_float(math.log(decay) if decay else -math.inf),
        )

    def _mean_weight(self) -> AnyArray:
        """Returns the mean nonzero sample weight, or one mean per separately weighted loss term."""
        term_weights, weights = self.train_data.term_weights, self.train_data.weights
        if not (term_weights and self.objective_terms):
            return self._mean_term_weight("loss", weights)
        return np.array(
            [self._mean_term_weight(n, term_weights.get(n, weights)) for n in self.objective_terms]
        )

    def _mean_term_weight(self, name: str, weights: AnyArray) -> AnyArray:
        """Returns a term's mean nonzero weight. A sequence's weight counts once per time step."""
        weights, train_data = devices.to_host(weights).astype(np.float64), self.train_data
        counts = (weights > 0).astype(np.float64)
        if padded.is_padded(term := self.loss_terms.outputs[name]):
            outputs = self.trace.outputs_for(self.after_augment(train_data).x)
            for sequence in filter(padded.is_padded, padded.leaves((outputs, train_data.y))):
                is_known = not isinstance(sequence.lengths, jax.ShapeDtypeStruct)
                if is_known and sequence.shape[1] == term.shape[1]:
                    is_real = np.arange(term.shape[1]) < devices.to_host(sequence.lengths)[:, None]
                    time_steps = is_real if weights.ndim > 1 else is_real.sum(axis=1)
                    counts = (counts > 0) * append_axes(time_steps, counts.ndim)
        return to_jax_dtype(np.asarray((weights * counts).sum() / max(1, counts.sum())))


def _init_run(
    learner_init: Traced,
    placement: DevicePlacement,
    sum_shapes: tuple[tuple[str, PyTree], ...],
    keeps_best: bool,
    arguments: PyTree,
    progress: Progress,
    frozen_params: Params,
) -> Run:
    _, _, key, _ = arguments
    run = init_run(learner_init(*arguments), key, dict(sum_shapes), keeps_best, progress)
    return placement.constrain(without_frozen(run, frozen_params))
