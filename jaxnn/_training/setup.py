"""Checks a training call's model, data and options against each other, and sets up the loop."""

import dataclasses
import functools
import math
import zlib
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxnn._backend import devices, tuning
from jaxnn._backend.layouts import Layout
from jaxnn._core import checks, padded, traces, values
from jaxnn._core.arrays import is_float, is_traced, narrow, pad_dims, resized, structs
from jaxnn._core.inputs import named
from jaxnn._core.outlines import by_outline
from jaxnn._core.types import Inputs, Leaf, Params, PyTree, Shape, Unchecked
from jaxnn._data.digests import data_digest
from jaxnn._data.rows import Rows, as_batch, refuse_batches_of_ragged, refuse_empty
from jaxnn._engine import data_checks, plan, scoring
from jaxnn._engine.footprint import footprint
from jaxnn._engine.model_traces import ModelTrace, Trained, Version, keeps_rows_apart, trace
from jaxnn._engine.plan import Decision, Job
from jaxnn._engine.route import Route, Target
from jaxnn._engine.task import Task, make_task
from jaxnn._engine.weighing import weighed_axes
from jaxnn._files.formats import Bookmark
from jaxnn._losses import penalties
from jaxnn._model.function import Model
from jaxnn._model.structure import frozen_leaves, params_outline, promises
from jaxnn._training import optimizers, user_code
from jaxnn._training.carry import Constants, LoopConfig
from jaxnn._training.objective import Objective
from jaxnn._training.options import Options
from jaxnn._training.planning import refuse_if_too_large, step_plan
from jaxnn._training.progress import Progress, bookmark_in, for_this_run
from jaxnn._training.state import TrainState, as_arrays, first_state, warn_of_shared_weights


class Setup:
    """One model's part in a training call.

    Args:
        model: As the user gave it.
        start: Params or a `TrainState`. In a sweep, it may be None or have a leading axis of runs.
        optimizer: In a sweep, the function that makes one from a setting.
        options: The call's options.
        setting: In a sweep, its first setting.
    """

    def __init__(
        self,
        model: Model,
        start: Params,
        optimizer: Unchecked,
        options: Options,
        setting: dict[str, Leaf] | None = None,
    ) -> None:
        self.task, self.options = make_task(model, options.loss, options.metrics), options
        self.optimizer, self.setting, body = optimizer, setting, self.task.body
        if isinstance(start, TrainState):
            if options.state is not None:
                raise ValueError("a TrainState has its own state. Leave out state=.")
            self.start = as_arrays("the TrainState", start)
            params, state, stacked = self.start.params, self.start.state, self.start.step.ndim
        else:
            warn_of_shared_weights(body, start)
            self.start = params = as_arrays("params", start)
            is_fresh = start is None and options.state is None
            state = body.init_state() if is_fresh else first_state(body, options.state)
            state, stacked = as_arrays("state", state), 0
        self.layout = Layout.of(params, options.mesh, stacked)
        self.mesh = devices.working_mesh(self.layout.mesh if self.layout else options.mesh, None)
        if start is None and setting is not None:
            params = params_outline(body)
        elif stacked:  # The checks need only one run.
            first = (lambda a: a.update(shape=a.shape[1:])) if self.layout else _first_of_stack
            params = jax.tree.map(first, structs(params) if self.layout else params)
            state = jax.tree.map(_first_of_stack, state)
        self.trained = Trained(params, state, options.key)

    @property
    def _progress(self) -> Progress:
        return self.start.progress or {} if isinstance(self.start, TrainState) else {}

    def progress(self, name: str) -> int | None:
        """A number that an earlier run left in its `TrainState`."""
        return int(devices.to_host(self._progress[name]).max()) if name in self._progress else None

    def bookmark(self) -> Bookmark | None:
        return bookmark_in(self._progress)

    def start_for_the_loop(self) -> Params:
        if not self._progress:
            return self.start
        return dataclasses.replace(
            self.start, progress=for_this_run(self._progress, self.judge, self.options)
        )

    def trace_user_code(
        self, rows: Rows, validation: Rows | None, known: optimizers.TracedOptimizer | None = None
    ) -> None:
        """Notes what the user's functions compute now. That decides which program is reused.

        `known` is the optimizer as another fold of the same sweep has traced it.
        """
        self.traced_optimizer: optimizers.TracedOptimizer = known or optimizers.traced(
            self.task.body, self.optimizer, self.trained.params, self.setting
        )
        if rows.is_ragged:
            refuse_batches_of_ragged(self.options.batch_size)
        self.target = self._target(rows)
        batch = rows.outline(self.options.batch_size or rows.size)
        version, self.tracked = user_code.present_version(
            self.task, self.trained, batch, validation, self.traced_optimizer, self.options
        )
        self.task = dataclasses.replace(self.task, is_versioned=True)
        self.trained = self.trained._replace(version=version)

    def _target(self, train: Rows) -> Target:
        mesh = self.mesh or devices.working_mesh(None, train.arrays[0])
        device = mesh.devices.flat[0] if mesh else devices.target((train.x, self.trained.params))
        return Target.on(device, mesh, self.layout)

    def as_trained_on(self, rows: Rows) -> Rows:
        """The rows that the model will get. An array that `augment` reshapes is only an outline."""
        if self.options.augment is None:
            return rows
        batch = rows.outline(self.options.batch_size or rows.size)
        augment = functools.partial(user_code.augmented, self.options.augment)
        new = jax.eval_shape(augment, batch, self.options.key)

        def whole(arrays: Inputs, before: Inputs, after: Inputs) -> Inputs:
            if jax.tree.flatten(after) == jax.tree.flatten(before):
                return arrays
            return after if rows.is_ragged else resized(after, rows.size)

        return rows._replace(x=whole(rows.x, batch.x, new.x), y=whole(rows.y, batch.y, new.y))

    def check(self, rows: Rows, *, is_scored: bool = False) -> None:
        """Refuses training data that would spoil training. Folds are scored too."""
        if is_traced(rows):
            raise TypeError(
                "fit and sweep compile their own loop. Under jit or vmap, use train_step."
            )
        may_skip = optimizers.may_skip(self.traced_optimizer.state) and not is_scored
        trained_on = self.as_trained_on(rows)
        traced = trace(self.task.body, self.trained, self._batch_of(trained_on), training=True)
        self._check(traced, rows, trained_on, must_be_finite=not may_skip)

    def _batch_of(self, rows: Rows) -> Rows:
        return rows.outline(self.options.batch_size or rows.size)

    def _check(self, traced: ModelTrace, raw: Rows, rows: Rows, *, must_be_finite: bool) -> None:
        data_checks.check_shapes(self.task, traced, self.trained.version, rows)
        data_checks.check_values(self.task, traced, self.trained, rows)
        if must_be_finite:
            _refuse_non_finite(traced, raw, traced.outputs_for(rows.x))
        data_checks.show_labels_to_user_loss(self.task, traced, self.trained.version, rows)

    def validation_rows(self, validation: Unchecked) -> Rows | None:
        if validation is None:
            return None
        if _is_list_of_batches(validation):
            raise TypeError(
                "validation must be (x, y) or (x, y, weights). Join its batches into one, or use "
                "fit_batches, which takes a list of them."
            )
        ragged = promises(self.task.body).mixes_rows
        rows = refuse_empty(as_batch("validation", validation, ragged=ragged))
        if rows.weights is not None and not devices.to_host(rows.weights).any():
            raise ValueError(
                "every weight of the validation data is 0, so it has nothing to score."
            )
        return rows

    def check_validation(self, rows: Rows | None) -> None:
        if rows is not None:
            with user_code.validating(self.options):
                traced = trace(self.task.body, self.trained, rows)
                self._check(traced, rows, rows, must_be_finite=True)

    def decide(self, rows: Rows, *, is_epoch: bool = False) -> Decision:
        """The route for a batch of these rows. If they are a whole epoch, their lengths count."""
        rows, is_alone = self.as_trained_on(rows), self.setting is None
        job = Job(
            self.task.body,
            self.task,
            self.trained,
            self._batch_of(rows),
            self.target,
            training=True,
            most_rows=self.options.micro_batch_size,
            # One epoch's work chooses the buckets, so a run resumed for more epochs is the same.
            epoch=rows if is_epoch and is_alone else None,
            # The halves' gradients would add two copies to a large model's memory.
            may_use_threads=is_alone and not tuning.is_updated_in_place(self.carried_bytes),
        )
        return plan.choose(job)

    def loop_config(self, train: Rows, validation: Rows | None, *, rows: int) -> LoopConfig:
        """For a loader, `rows` is 0 and `train` is its first batch."""
        task, trained, options = self.task, self.trained, self.options
        batch, decision = self._batch_size(train, rows), self.decide(train, is_epoch=bool(rows))
        given, train, traced = train, self.as_trained_on(train), decision.traced
        user_code.refuse_hidden_frozen(traced)
        one_batch = self._batch_of(train)
        program, self.terms = jax.make_jaxpr(
            lambda *pair: task.loss_terms(*pair), return_shape=True
        )(traced.outputs, one_batch.y)
        self.factors = train.term_weights and task.factors(
            traced.outputs, one_batch.y, train.term_weights
        )
        shapes: dict[str, Shape] = {"loss": (len(self.factors),) if self.factors else ()}
        shapes |= {name: () for name in (*self.terms, *traced.extras.losses) if name != "loss"}
        shapes |= {name: log.shape for name, log in traced.extras.logs.items()}
        user_code.refuse_taken_names(self.tracked, [*shapes, *task.names], options)
        self.validated = self._validated(validation or one_batch)
        monitor, sign = self._monitor(
            [name for name in shapes if not shapes[name] or name == "loss"]
        )
        self.judge = None
        if options.patience is not None:
            data = validation if f"{monitor}".startswith("val_") else given if rows else None
            basis = repr((monitor, data_digest(data), traces.digest(program)))
            self.judge = zlib.crc32(basis.encode()) >> 1
        penalty = penalties.for_model(options.penalty, task.body)
        usual_rows = one_batch.size * (devices.processes(self.mesh) if options.per_process else 1)
        objective = Objective(task, penalty, decision.route, trained.version, usual_rows)
        self.traced, self.plan = (
            traced,
            step_plan(decision, objective, self.optimizer, self._batch_of(train)),
        )
        if self.setting is None:  # A sweep's optimizer is a function of each setting.
            refuse_if_too_large(self.plan)
        return LoopConfig(
            objective=objective,
            optimizer=self.optimizer,
            rows=rows,
            batch=batch,
            drop_last=options.drop_last,
            augment=options.augment,
            keeps_dead_rows=options.augment is not None
            and train.weights is not None
            and not keeps_rows_apart(traced, 2, derivatives=False),
            track=options.track,
            after_step=options.after_step,
            terms=tuple(shapes),
            shapes=tuple(shapes.values()),
            counts_steps=options.steps is not None,
            validates=options.validation is not None,
            fills=plan.takes_filler(traced, task) and options.augment is None,
            tracked=self.tracked,
            averages=options.ema is not None,
            keeps_best=options.patience is not None,
            monitor=monitor,
            sign=sign,
            validation_route=validation
            and self._validation_route(validation, batch or train.size, is_loader=not rows),
            mesh=self.target.mesh,
            layout=self.layout,
            is_large=tuning.is_updated_in_place(self.carried_bytes),
        )

    @functools.cached_property
    def carried_bytes(self) -> int:
        """Of one run's params and optimizer state."""
        leaves = jax.tree.leaves((self.trained.params, self.traced_optimizer.state))
        if self.carries_no_frozen_params:
            frozen = frozen_leaves(self.task.body, self.trained.params)
            leaves = [leaf for i, leaf in enumerate(leaves) if i not in frozen]
        return sum(leaf.size * leaf.dtype.itemsize for leaf in leaves)

    @property
    def carries_no_frozen_params(self) -> bool:
        """`after_step` may change them, and each run of a sweep has its own."""
        return self.options.after_step is None and self.setting is None

    def _batch_size(self, train: Rows, rows: int) -> int:
        size = self.options.batch_size
        if rows >= 2**31 - 2**24:
            raise ValueError(f"training takes fewer than 2**31 - 2**24 rows, but got {rows}.")
        if self.options.drop_last and 0 < rows < (size or 0):
            raise ValueError(
                f"drop_last would leave no batch: batch_size is above the {rows} rows."
            )
        return min(rows, size or rows)

    def _validated(self, rows: Rows) -> dict[str, Shape]:
        """The shape of each figure of a validation on such rows, by its name in the history."""
        if self.options.validation is None:
            return {}
        traced, rows = trace(self.task.body, self.trained, rows), rows.outline(rows.size)
        weights = (rows.weights, rows.term_weights) if rows.term_weights else ()
        shapes = {
            n: a.shape
            for n, a in _figures_like(
                (self.task, self.trained.version), traced.outputs, rows.y, *weights
            ).items()
        }
        shapes |= dict.fromkeys(traced.extras.losses, ())
        shapes |= {name: log.shape for name, log in traced.extras.logs.items()}
        return {f"val_{name}": shapes[name] for name in self.task.in_order(sorted(shapes))}

    def _monitor(self, terms: Sequence[str]) -> tuple[str | None, int]:
        """The figure that decides the best epoch, and -1 if a higher one is better."""
        task, options = self.task, self.options
        monitor, is_validated = options.monitor, options.validation is not None
        wants_metrics = options.metrics is not None and len(task.names) > 1
        wants_best = monitor is None and (options.patience or options.min_delta)
        if not is_validated and (wants_metrics or wants_best):
            raise ValueError(
                "patience, min_delta and metrics work on validation data. Pass validation=(x, y), "
                'or watch the training loss with monitor="loss".'
            )
        if monitor is None:
            return "val_loss" if is_validated else None, 1
        checks.choice("monitor", monitor, [*terms, *self.validated])
        if self.validated.get(monitor):
            raise ValueError(f"monitor needs one number for each epoch, but {monitor} has many.")
        metrics = task.named_metrics + task.user_metrics
        metric = next((metric for metric in metrics if monitor == f"val_{metric.name}"), None)
        if metric is None:
            return monitor, 1
        if metric.higher_is_better is None:
            raise ValueError(f"to monitor {monitor}, give its Metric a higher_is_better.")
        return monitor, -1 if metric.higher_is_better else 1

    def _validation_route(self, validation: Rows, batch: int, *, is_loader: bool) -> Route:
        """Code that may compare rows is validated on batches like those that it trains on."""
        task, target, size = self.task, self.target, self.options.batch_size
        traced = trace(task.body, self.trained, validation)
        compares_rows = not task.loss_is_rowwise or traced.extras_of_the_batch
        if is_loader and compares_rows and not promises(task.body).mixes_rows:
            size = batch
        if plan.takes_filler(traced, task):
            samples = footprint(traced).draws
            # A sweep's validation must fit in the memory of a group of runs too.
            size = size if samples else None if self.setting is None else max(batch, 256)
        if self.setting is not None and not self.layout:  # The mesh then shares out the runs.
            target = Target.on(target.device)
        epoch = validation if self.setting is None and not target.mesh else None
        size = None if validation.is_ragged else size
        job = Job(task.body, task, self.trained, validation, target, most_rows=size, epoch=epoch)
        return scoring.route_that_fits(job)

    def constants(self, config: LoopConfig, train: Rows) -> Constants:
        options, params = self.options, self.trained.params
        frozen = frozen_leaves(self.task.body, params) if self.carries_no_frozen_params else ()
        leaves, structure = jax.tree.flatten(params)
        only_frozen = [leaf if i in frozen else None for i, leaf in enumerate(leaves)]
        every = jax.tree.leaves((train.weights, train.term_weights))
        has_weights = any(weights.dtype != bool for weights in every)
        decay, number = options.ema or 0.0, jnp.result_type(float).type
        return Constants(
            frozen_params=jax.tree.unflatten(structure, only_frozen) if frozen else None,
            mean_weight=self._mean_weight(train)
            if has_weights and config.batch < config.rows
            else None,
            patience=np.int32(
                min((options.patience or 0) * options.entries_a_validation, 2**31 - 1)
            ),
            min_delta=number(options.min_delta),
            ema_rate=number(1 - decay),
            log_ema_decay=number(math.log(decay) if decay else -math.inf),
            ends_epochs=np.bool_(not config.counts_steps),
        )

    def _mean_weight(self, train: Rows) -> Leaf:
        if not (train.term_weights and self.factors):
            return self._mean_over(train, "loss", train.weights)
        weights = (train.term_weights.get(name, train.weights) for name in self.factors)
        return np.array(list(map(functools.partial(self._mean_over, train), self.factors, weights)))

    def _mean_over(self, train: Rows, name: str, weights: Leaf) -> Leaf:
        """Over the live entries of a term, so a sequence's weight counts once for each step."""
        weights = devices.to_host(weights).astype(np.float64)
        entries = (weights > 0).astype(np.float64)
        if padded.is_padded(term := self.terms[name]):
            outputs = self.traced.outputs_for(self.as_trained_on(train).x)
            for sequence in filter(padded.is_padded, padded.entries((outputs, train.y))):
                is_known = not isinstance(sequence.lengths, jax.ShapeDtypeStruct)
                if is_known and sequence.shape[1] == term.shape[1]:
                    real = np.arange(term.shape[1]) < devices.to_host(sequence.lengths)[:, None]
                    counts = real if weights.ndim > 1 else real.sum(axis=1)
                    entries = (entries > 0) * pad_dims(counts, entries.ndim)
        return narrow(np.asarray((weights * entries).sum() / max(1, entries.sum())))


@by_outline
def _figures_like(fixed: tuple[Task, Version], *arguments: Inputs) -> PyTree:
    return jax.eval_shape(fixed[0].figures_of, *arguments)


def _refuse_non_finite(traced: ModelTrace, rows: Rows, outputs: Inputs) -> None:
    """What has weight 0 may hold anything, wherever training knows to replace it."""
    for name, entry in (*named("x", rows.x), *named("y", rows.y)):
        if not is_float(entry):
            continue
        weights = rows.weights if entry.shape[0] == rows.size else None
        if rows.term_weights and name.startswith("y") and weights is not None:
            weights = rows.live_in_all_terms()  # Only the loss knows which term reads what.
        if weights is not None and name.startswith("x") and weights.ndim > 1:
            unweighed = range(weighed_axes(traced, weights.shape)[0], weights.ndim)
            weights = (devices.to_host(weights) != 0).any(axis=tuple(unweighed))
        has_steps = padded.is_padded(outputs) and entry.shape[:2] == outputs.shape[:2]
        if name == "y" and has_steps and not padded.is_padded(entry):
            entry = padded.Padded(entry, outputs.lengths)  # It may hold anything in that padding.
        rule = values.SCORE_BIAS if name.endswith("['bias']") else values.FINITE
        values.refuse(name, entry, rule, weights)


def _is_list_of_batches(value: Unchecked) -> bool:
    """Whether it holds pairs of arrays of different shapes, which cannot be the rows of an x."""
    first = value[0] if isinstance(value, tuple | list) and value else None
    if not isinstance(first, tuple | list) or len(first) not in (2, 3):
        return False
    is_plain = all(hasattr(array, "shape") and not padded.is_padded(array) for array in first[:2])
    if is_plain and isinstance(first, list):
        return bool(first[0].shape != first[1].shape)
    return bool(np.ndim(first[0])) if is_plain else isinstance(first[0], dict | padded.Padded)


def _first_of_stack(array: Leaf) -> np.ndarray:
    return devices.to_host(array)[0]
