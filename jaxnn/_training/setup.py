"""Checks a training call's model, data and options against each other, and sets up the loop."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxnn._backend import attention, costs, devices, tuning
from jaxnn._backend.layouts import Layout
from jaxnn._core import checks, padded, values
from jaxnn._core.arrays import is_float, is_traced, narrow, pad_dims, resized, structs, total_size
from jaxnn._core.errors import naming
from jaxnn._core.inputs import named
from jaxnn._core.types import Inputs, Leaf, Params, Shape, Unchecked
from jaxnn._data.rows import Rows, as_batch, refuse_empty
from jaxnn._layers.function import Model
from jaxnn._layers.structure import frozen_leaves, is_built_in, params_outline, promises
from jaxnn._losses import means, penalties
from jaxnn._scoring import buckets, data_checks, row_trials, tiles, tiling
from jaxnn._scoring.footprint import Footprint, footprint
from jaxnn._scoring.model_traces import Trained, outputs_like, outputs_with_lengths
from jaxnn._scoring.task import make_task
from jaxnn._training import optimizers, user_code
from jaxnn._training.carry import Constants, LoopConfig
from jaxnn._training.gradient import Objective
from jaxnn._training.options import Options
from jaxnn._training.state import TrainState, as_arrays, warn_if_narrow, warn_of_shared_weights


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
            state = body.init_state() if options.state is None else options.state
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

    def progress(self, name: str) -> int | None:
        """A number that an earlier run left in its `TrainState`."""
        progress = self.start.progress if isinstance(self.start, TrainState) else None
        return int(devices.to_host(progress[name])) if progress and name in progress else None

    def trace_user_code(self, rows: Rows, known: optimizers.TracedOptimizer | None = None) -> None:
        """Notes what the user's functions compute now. That decides which program is reused.

        `known` is the optimizer as another fold of the same sweep has traced it.
        """
        self.traced_optimizer: optimizers.TracedOptimizer = known or optimizers.traced(
            self.task.body, self.optimizer, self.trained.params, self.setting
        )
        batch = rows.outline(self.options.batch_size or rows.size)
        version, self.tracked = user_code.present_version(
            self.task, self.trained, batch, self.traced_optimizer, self.options
        )
        self.task = dataclasses.replace(self.task, is_versioned=True)
        self.trained = self.trained._replace(version=version)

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
        may_skip = optimizers.skipped(self.traced_optimizer.state) is not None and not is_scored
        self._check(rows, self.as_trained_on(rows), must_be_finite=not may_skip)

    def _check(self, raw: Rows, rows: Rows, *, must_be_finite: bool) -> None:
        data_checks.check_shapes(self.task, self.trained, rows)
        data_checks.check_values(self.task, self.trained, rows)
        for name, entry in (*named("x", raw.x), *named("y", raw.y)) if must_be_finite else ():
            array = padded.plain(entry)
            if is_float(array):
                entry = self._with_steps_of_outputs(entry, rows) if name == "y" else entry
                weights = raw.weights if array.shape[0] == raw.size else None
                rule = values.SCORE_BIAS if name.endswith("['bias']") else values.FINITE
                values.refuse(name, entry, rule, weights)
        data_checks.try_user_loss(self.task, self.trained, rows)

    def _with_steps_of_outputs(self, y: Inputs, rows: Rows) -> Inputs:
        """Plain targets may hold anything at the outputs' padded steps."""
        if padded.is_padded(y) or not padded.has_padding(rows.x):
            return y
        outputs = outputs_with_lengths(self.task.body, self.trained, rows.x)
        has_steps = padded.is_padded(outputs) and y.shape[:2] == outputs.values.shape[:2]
        return padded.Padded(y, outputs.lengths) if has_steps else y

    @contextlib.contextmanager
    def validating(self) -> Iterator[None]:
        """Says that an error is about the validation data."""
        try:
            with naming("in validation"):
                yield
        except (ValueError, TypeError, LookupError, AttributeError) as error:
            if self.options.augment is None:
                raise
            raise ValueError(
                f"{error} (Validation skips augment, so give it in the form that the model and "
                "the loss take.)"
            ) from error

    def checked_validation(self, validation: Unchecked) -> Rows | None:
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
        with self.validating():
            self._check(rows, rows, must_be_finite=True)
        return rows

    def loop_config(self, train: Rows, validation: Rows | None, *, rows: int) -> LoopConfig:
        """For a loader, `rows` is 0 and `train` is its first batch."""
        task, trained, options = self.task, self.trained, self.options
        batch, train = self._batch_size(train, rows), self.as_trained_on(train)
        x = train.outline(batch or train.size).x
        user_code.refuse_hidden_frozen(task.body, trained, x)
        warn_if_narrow(task.body, trained.params)
        terms = self._terms(train)
        user_code.refuse_taken_names(self.tracked, [*terms, *task.names])
        monitor, sign = self._monitor(terms, train)
        mesh = self.mesh or devices.working_mesh(None, train.arrays[0])
        device = mesh.devices.flat[0] if mesh else devices.target((train.x, trained.params))
        cpu = device.platform == "cpu"
        micro_batch_size = options.micro_batch_size
        if micro_batch_size and (not rows or micro_batch_size < batch):
            micro_batch_size = user_code.safe_micro_batch_size(
                task, trained, train, micro_batch_size
            )
        objective = Objective(
            task,
            penalties.for_model(options.penalty, task.body),
            micro_batch_size,
            cpu,
            spread=mesh is not None,
            fused_rows=self._fused_rows(device, mesh),
            version=trained.version,
        )
        may_split = self._may_split(objective)
        is_large = tuning.is_updated_in_place(self.carried_bytes())
        if rows and may_split:
            objective = dataclasses.replace(objective, by_length=self._buckets(train, batch))
        scoring = self._validation_tiling(validation, batch, train, cpu)
        return LoopConfig(
            objective=objective,
            optimizer=self.optimizer,
            rows=rows,
            batch=batch,
            drop_last=options.drop_last,
            augment=options.augment,
            keeps_dead_rows=options.augment is not None
            and not row_trials.is_known_apart(task.body, trained, x, training=True),
            track=options.track,
            after_step=options.after_step,
            terms=terms,
            tracked=self.tracked,
            averages=options.ema is not None,
            keeps_best=options.patience is not None,
            monitor=monitor,
            sign=sign,
            validation_batch=scoring.batch_size if scoring.exact else None,
            validation_by_length=scoring.by_length if self.setting is None and not mesh else (),
            mesh=mesh,
            layout=self.layout,
            is_large=is_large,
            # The halves' gradients would add two copies to a large model's memory.
            in_two_threads=may_split and not is_large and self._gains_from_threads(x),
        )

    def _may_split(self, objective: Objective) -> bool:
        """Whether this is one run on one CPU device, in which no row affects another."""
        is_alone = objective.cpu and not objective.spread and self.setting is None
        is_rowwise = self.task.loss_is_rowwise and promises(self.task.body).rowwise
        return bool(is_alone and is_rowwise and not jax.tree.leaves(self.trained.state))

    def _gains_from_threads(self, x: Inputs) -> bool:
        row = footprint(self.task.body, self.trained, x, training=True)
        has_small_operations = row.recurs or row.convolves
        rows = jax.tree.leaves(x)[0].shape[0]
        # Halves would change a seed's dropout.
        return has_small_operations and not row.draws and costs.is_worth_threads(rows, row.work)

    def _buckets(self, train: Rows, batch: int) -> buckets.Buckets:
        """They follow from one epoch's work, so that a run resumed for more epochs is the same."""
        params = total_size(self.trained.params)
        most = min(batch, self.options.micro_batch_size or batch)

        def tile_rows(row: Footprint, time: int) -> int:
            rows = costs.bucket_rows(most, time, row.total, params, recurs=row.recurs)
            return min(
                rows,
                tuning.gradient_rows(
                    most, row.widest, row.total, params, cpu=True, positions=row.positions
                ),
            )

        return buckets.choose(self.task.body, self.trained, train, tile_rows, batch=batch)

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
        if train.is_ragged:
            tiling.refuse_batches_of_ragged(size)
        if self.options.drop_last and 0 < rows < (size or 0):
            raise ValueError(
                f"drop_last would leave no batch: batch_size is above the {rows} rows."
            )
        return min(rows, size or rows)

    def _fused_rows(self, device: Unchecked, mesh: Unchecked) -> int | None:
        """cuDNN's attention has only a first derivative, and takes only equal shares of rows."""
        if not (is_built_in(self.task.body) and attention.has_cudnn(device)):
            return None
        if self.layout is not None and mesh.size > devices.shares(mesh):  # Heads may be split too.
            return None
        return devices.shares(mesh) if self.setting is None or self.layout else 1

    def _term_shapes(self, train: Rows) -> dict[str, Shape]:
        scores = outputs_like(self.task.body, self.trained, train.x)
        return means.term_shapes(self.task.loss, scores, train.y)

    def _terms(self, train: Rows) -> tuple[str, ...]:
        names = self._term_shapes(train) if self.task.has_user_loss else ()
        return "loss", *(name for name in names if name != "loss")

    def _monitor(self, terms: Sequence[str], train: Rows) -> tuple[str | None, int]:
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
        validated = [f"val_{name}" for name in task.in_order(terms) if is_validated]
        checks.choice("monitor", monitor, [*terms, *validated])
        metrics = task.named_metrics + task.user_metrics
        metric = next((metric for metric in metrics if monitor == f"val_{metric.name}"), None)
        if metric is None:
            return monitor, 1
        score = tiles.score(task, tiling.Tiling(cpu=False).in_batches_of(tiling.ALL_ROWS))
        figures = jax.eval_shape(score, *structs((self.trained, train.without_filler())))
        if figures[metric.name].shape:
            raise ValueError(f"monitor needs one number for each epoch, but {monitor} has many.")
        if metric.higher_is_better is None:
            raise ValueError(f"to monitor {monitor}, give its Metric a higher_is_better.")
        return monitor, -1 if metric.higher_is_better else 1

    def _validation_tiling(
        self, validation: Rows | None, batch: int, train: Rows, cpu: bool
    ) -> tiling.Tiling:
        """Where validation needs exact batches, a loss gets those of training."""
        if validation is None:
            return tiling.Tiling()
        size = self.options.batch_size
        if not batch and not (self.task.loss_is_rowwise or promises(self.task.body).mixes_rows):
            size = train.size
        wanted = tiling.Tiling(None if validation.is_ragged else size, cpu)
        return tiling.safe(wanted, self.task.body, self.task, self.trained, validation)

    def constants(self, config: LoopConfig, train: Rows) -> Constants:
        options, params = self.options, self.trained.params
        frozen = frozen_leaves(self.task.body, params) if self.carries_no_frozen_params else ()
        leaves, structure = jax.tree.flatten(params)
        only_frozen = [leaf if i in frozen else None for i, leaf in enumerate(leaves)]
        has_weights = train.weights is not None and train.weights.dtype != bool
        decay, number = options.ema or 0.0, jnp.result_type(float).type
        return Constants(
            frozen_params=jax.tree.unflatten(structure, only_frozen) if frozen else None,
            mean_weight=self._mean_weight(train)
            if has_weights and config.batch < config.rows
            else None,
            patience=np.int32(min(options.patience or 0, 2**31 - 1)),
            min_delta=number(options.min_delta),
            ema_rate=number(1 - decay),
            log_ema_decay=number(math.log(decay) if decay else -math.inf),
        )

    def _mean_weight(self, train: Rows) -> Leaf:
        """Over the live entries of the loss, so a sequence's weight counts once for each step."""
        weights = devices.to_host(train.weights).astype(np.float64)
        entries = (weights > 0).astype(np.float64)
        if padded.has_padding((train.x, train.y)):
            rows = self.as_trained_on(train)
            shape = self._term_shapes(rows)["loss"]
            outputs = outputs_with_lengths(self.task.body, self.trained, rows.x)
            for sequence in filter(padded.is_padded, padded.entries((outputs, train.y))):
                is_known = not isinstance(sequence.lengths, jax.ShapeDtypeStruct)
                if is_known and sequence.values.shape[:2] == shape[:2]:
                    real = np.arange(shape[1]) < devices.to_host(sequence.lengths)[:, None]
                    counts = real if weights.ndim > 1 else real.sum(axis=1)
                    entries = (entries > 0) * pad_dims(counts, entries.ndim)
        return narrow(np.asarray((weights * entries).sum() / max(1, entries.sum())))


def _is_list_of_batches(value: Unchecked) -> bool:
    """Whether it holds pairs of arrays of different shapes, which cannot be the rows of an x."""
    first = value[0] if isinstance(value, tuple | list) and value else None
    if not isinstance(first, tuple | list) or len(first) not in (2, 3):
        return False
    is_plain = all(hasattr(array, "shape") for array in first[:2])
    if is_plain and isinstance(first, list):
        return bool(first[0].shape != first[1].shape)
    return bool(np.ndim(first[0])) if is_plain else isinstance(first[0], dict | padded.Padded)


def _first_of_stack(array: Leaf) -> np.ndarray:
    return devices.to_host(array)[0]
