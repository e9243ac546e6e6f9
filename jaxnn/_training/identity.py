"""Decides whether a checkpoint was written by the same training run that wants to resume it.

The data and the options are compared exactly, the initial params by a numeric fingerprint, and the
user's code by a digest of the traced training step. A jaxpr depends on the versions of JAX, optax
and jaxnn. If one of those has changed, the digests cannot be compared, so the loss on a few
examples and the optimizer's updates are compared instead, at ordinary and at extreme magnitudes.

Errors and warnings start with "it" or "was", because the caller prepends the checkpoint's path.
"""

import dataclasses
import functools
import json

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxnn._backend import devices
from jaxnn._backend.compiling import call_traced, compiled
from jaxnn._core import jaxprs
from jaxnn._core.arrays import (
    abstract_like,
    is_float,
    is_low_precision,
    key_bits,
    match_dtypes,
    to_jax_dtype,
    upcast,
)
from jaxnn._core.plain_mode import plain
from jaxnn._core.tracing import Traced, trace
from jaxnn._core.types import Array, Json, Params, PyTree, Shape
from jaxnn._core.version import __version__
from jaxnn._data import batches, process_shards
from jaxnn._data.digests import data_digest
from jaxnn._data.rows import Rows
from jaxnn._engine import scoring
from jaxnn._engine.hardware import Hardware
from jaxnn._engine.model_trace import trace_model
from jaxnn._engine.planner import Planner
from jaxnn._files.architecture import stored_fields
from jaxnn._files.formats import Identity
from jaxnn._model.layer import Layer
from jaxnn._model.structure import all_layers, model_traits
from jaxnn._training import optimizers
from jaxnn._training.learner import LearnerState
from jaxnn._training.objective import BatchLoss, WeightScale
from jaxnn._training.run import Run
from jaxnn._training.setup import Setup
from jaxnn._training.shuffle import hash_to_bit
from jaxnn._training.state import get_trainable_params
from jaxnn._training.step import StepConfig, prepare_batch_and_key, take_step
from jaxnn._training.trainer import Trainer
from jaxnn.layers._wrappers import LowPrecision

_EXAMPLE_ROWS = 16  # The number of examples on which the loss is compared.
# The step counts at which the optimizer's update is compared, to detect a changed schedule.
_UPDATE_COUNTS = (0, *(4**power for power in range(12)))
# The sizes of the outputs and gradients at which a changed threshold shows, such as a Huber loss's
# delta or a clipping norm. They are exact in binary. Near 16, `1 - sigmoid(x)` is a rounding error.
_MAGNITUDES = tuple(2.0**power for power in range(-22, 23, 4))
# What an error lists as possible causes when the digests differ.
_USER_CODE = "model's function, loss, penalty, optimizer, custom metric, augment or hook"
_COMPARED_OPTIONS = (
    "patience",
    "monitor",
    "min_delta",
    "ema",
    "micro_batch_size",
    "drop_last",
    "steps_per_epoch",
    "report_every",
    "validate_every",
)


def mismatch_error(what: str, hint: str = "") -> ValueError:
    """Returns the error for a checkpoint that differs from this run in `what`."""
    return ValueError(
        f"it comes from another run, with a different {what}. It was not modified.{hint} To start "
        "over, delete it or choose another path. To continue from it with other options, pass "
        "load_train_state(path, model, optimizer) as the params, with a new checkpoint."
    )


class IdentityChecker:
    """Builds a run's `Identity` record for checkpoints, and compares it with a stored record.

    Args:
        trainer: The host-side state of the run, before its first step.
        initial_run: The pytree that training changes, including the frozen params.
        example_shapes: The batch shapes with which the stored digest was computed. They are needed
            because a loader that shuffles may yield a first batch of other shapes each time.
    """

    def __init__(
        self, trainer: Trainer, initial_run: Run, example_shapes: list[list[int]] | None = None
    ) -> None:
        self.trainer, self.setup = trainer, trainer.setup
        self.exact = _exact_fields(trainer, initial_run)
        # A run's `learner` is the state that each training step updates.
        self.initial_fingerprint = _fingerprint(initial_run.learner.train_state)
        self.example = _pick_example_rows(trainer)
        leaves, structure = jax.tree.flatten(abstract_like(self.example))
        if example_shapes and trainer.loader_chunks and len(example_shapes) == len(leaves):
            leaves = [a.update(shape=tuple(s)) for a, s in zip(leaves, example_shapes, strict=True)]
        self.traced_example = jax.tree.unflatten(structure, leaves)
        self._update_sizes: list[float] | None = None
        self._extremes: dict[str, list[float]] | None = None

    def make_record(self, run: Run) -> Identity:
        """Returns the record to store in a checkpoint of `run`."""
        source = self.trainer.loader_chunks  # None unless the data comes from a data loader.
        return Identity(
            exact=self.exact,
            start=self.initial_fingerprint,
            first_batch=source.loader.first_hashes if source else None,
            environment=_environment(),
            digest=self._digest,
            example_shapes=[list(a.shape) for a in jax.tree.leaves(self.traced_example)],
            example_digest=data_digest(self.example),
            objective=self._example_loss(run),
            updates=self._get_update_sizes(run)[: len(_UPDATE_COUNTS)],
            extremes=self._get_extremes(run),
        )

    def compare_exactly(self, stored: Identity) -> None:
        """Raises if the model, the data or the options differ from the stored record."""
        for name in self.exact | stored["exact"]:
            if self.exact.get(name) != stored["exact"].get(name):
                raise mismatch_error(name)
        source, hashes = self.trainer.loader_chunks, stored["first_batch"]
        if source and hashes is not None and not source.loader.yields_rows(hashes):
            raise mismatch_error("first batch", " If the loader is random, give it a seed.")

    def compare_code(self, stored: Identity, run: Run) -> str | None:
        """Raises if the user's code differs from the code that produced the stored `run`.

        Returns:
            The text of a warning if the versions differ, so that only results could be compared.
        """
        previous, current = stored["environment"], _environment()
        if previous == current:
            if stored["digest"] != self._digest:
                raise mismatch_error(_USER_CODE)
            return None
        updates, sizes = stored["updates"], self._get_update_sizes(run)[: len(_UPDATE_COUNTS)]
        if updates and not _is_close(sizes, updates, tolerance=3e-4):
            raise mismatch_error("optimizer")
        # The points at which 16-bit results are rounded depend on the versions.
        uses_16_bits = any(
            isinstance(p.layer, LowPrecision) for p in all_layers(self.setup.task.model)
        )
        uses_16_bits |= any(map(is_low_precision, jax.tree.leaves(self.setup.variables.params)))
        tolerance = 3e-2 if uses_16_bits else 3e-4
        has_same_rows = stored["example_digest"] == data_digest(self.example)
        if has_same_rows and not _is_close(self._example_loss(run), stored["objective"], tolerance):
            raise mismatch_error("loss, penalty, model's function, augment or after_step")
        for name, values in stored.get("extremes", {}).items():
            if name != "loss" or has_same_rows:
                found = self._get_extremes(run)[name]
                if not _extremes_match(found, values, tolerance, 0 if name == "penalty" else 1e-5):
                    raise mismatch_error(name)
        changed = ", ".join(name for name in current if previous.get(name) != current[name])
        return (
            f"was written with another {changed}, so the model, loss and optimizer were only "
            "compared by their results on a few rows. A change that those rows miss goes unnoticed."
        )

    def compare_start(self, stored: Identity, run: Run) -> None:
        """Raises if the initial params or state differ from those of the stored `run`.

        The stored run's latest or best params are also accepted, since users pass those back in.
        """
        fingerprint = self.initial_fingerprint
        if stored["start"] is not None and not _fingerprints_match(fingerprint, stored["start"]):
            # In a sweep, `vectorize` maps the function over the runs.
            get_variables = self.setup.placement.vectorize(lambda learner: learner.variables)
            results = run.learner.train_state, run.best or get_variables(run.learner)
            if not any(
                _fingerprints_match(fingerprint, _fingerprint(result)) for result in results
            ):
                raise mismatch_error("set of starting params or state")
        self.initial_fingerprint = stored["start"] or self.initial_fingerprint

    @functools.cached_property
    def _reference_step(self) -> StepConfig:
        """The step on one device without optimizations, so that its jaxpr is the same anywhere."""
        setup, rows = self.setup, self.setup.after_augment(self.traced_example)
        with plain():  # Turns off the layers' fast paths.
            traced = trace_model(setup.task.model, setup.variables, rows, training=True)
            plan = Planner(
                traced, setup.task, rows, Hardware.from_device(setup.hardware.device)
            ).plan()
        objective = dataclasses.replace(
            setup.make_objective(plan), full_batch_size=None, metrics=()
        )
        config = setup.make_step_config(self.traced_example)
        return dataclasses.replace(config, objective=objective, row_mesh=None, is_large=False)

    @functools.cached_property
    def _digest(self) -> str:
        """A hash of the jaxpr of one training step and the validation that follows it."""
        setup, config = self.setup, self._reference_step
        task, validation_rows = setup.task, setup.after_augment(self.traced_example)

        def step_and_validate(learner: LearnerState, constants: PyTree, *rows: Rows) -> PyTree:
            results = take_step(config, learner, constants, rows[0], is_running=jnp.bool_(True))
            if setup.options.validation is None:
                return results
            variables = learner.variables._replace(key=learner.train_state.key)
            return results, scoring.metrics(task, config.objective.plan, variables, rows[1])

        constants = abstract_like(setup.constants._replace(frozen_params=None))
        # `learner_init.outputs` is a `LearnerState` of `ShapeDtypeStruct`s.
        arguments = setup.learner_init.outputs, constants, self.traced_example, validation_rows
        with plain(), jax.default_matmul_precision("highest"):
            return jaxprs.digest(trace(step_and_validate, *arguments).jaxpr)

    def _example_loss(self, run: Run) -> float:
        """Returns the training objective on the example rows, at the run's current params."""
        learner = self.setup.placement.take_first_run(run.learner)
        return float(
            devices.to_host(compiled(call_traced, self._traced_example_loss)(learner, self.example))
        )

    def _make_batch_loss(self, learner: LearnerState, rows: Rows) -> tuple[BatchLoss, Params]:
        """Returns the objective on `rows` as a function, and the trainable params to pass it."""
        config = self._reference_step
        # Threefry keys give the same numbers in every version, and on every back end.
        train_state = dataclasses.replace(
            learner.train_state, key=jax.random.key(0, impl="threefry2x32")
        )
        if config.after_step is not None:
            train_state = dataclasses.replace(
                train_state, params=config.after_step(train_state.params, train_state.step + 1)
            )
        loss = BatchLoss(
            config.objective,
            train_state,
            *prepare_batch_and_key(config, train_state, rows),
            WeightScale(),  # The default divides by the batch's own total sample weight.
        )
        return loss, get_trainable_params(train_state)

    @functools.cached_property
    def _traced_example_loss(self) -> Traced:
        def objective(learner: LearnerState, rows: Rows) -> Array:
            loss, params = self._make_batch_loss(learner, rows)
            return loss(params)[0] + loss.penalty(params)

        with plain(), jax.default_matmul_precision("highest"):
            return trace(objective, self.setup.learner_init.outputs, self.example)

    def _get_extremes(self, run: Run) -> dict[str, list[float]]:
        """Returns `Identity.extremes`, which training does not change and so is computed once."""
        if self._extremes is None:
            learner = self.setup.placement.take_first_run(run.learner)
            with plain(), jax.default_matmul_precision("highest"):
                traced = trace(self._loss_extremes, self.setup.learner_init.outputs, self.example)
            try:
                found = compiled(call_traced, traced)(learner, self.example)
                self._extremes = {name: devices.to_host(a).tolist() for name, a in found.items()}
            except jax.errors.JaxRuntimeError:  # A callback in the loss has rejected such outputs.
                self._extremes = {"loss": [], "penalty": []}
            self._extremes["optimizer"] = self._get_update_sizes(run)[len(_UPDATE_COUNTS) :]
        return self._extremes

    def _loss_extremes(self, learner: LearnerState, rows: Rows) -> dict[str, Array]:
        """Returns the loss for outputs of each of `_MAGNITUDES`, and the penalty for fixed params.

        The model's own outputs would bring rounding errors, which a large factor would magnify.
        """
        loss, params = self._make_batch_loss(learner, rows)
        outputs, weights, _, added = loss.scores(params, loss.batch, loss.key)
        no_added_losses = jax.tree.map(jnp.zeros_like, added)

        def fill(tree: PyTree, magnitude: Array | float) -> PyTree:
            def fill_leaf(a: Array) -> Array:
                return (magnitude * _random_signs(a.shape, pattern=2)).astype(a.dtype)

            return jax.tree.map(lambda a: fill_leaf(a) if is_float(a) else a, tree)

        def loss_at(magnitude: Array) -> Array:
            scores, batch = fill(outputs, magnitude), loss.batch
            losses = loss.task.loss_sums(scores, batch.y, weights, batch.term_weights)
            return loss.mean(losses | no_added_losses)

        losses = jax.lax.map(loss_at, jnp.array(_MAGNITUDES, jnp.float32))
        penalty = loss.penalty(fill(params, 0.5))[None]
        return {"loss": _zero_if_not_finite(losses), "penalty": _zero_if_not_finite(penalty)}

    def _get_update_sizes(self, run: Run) -> list[float]:
        """Returns the result of `_measure_updates`, which is computed only once."""
        if self._update_sizes is None:
            setup = self.setup
            hyperparams = setup.placement.take_first_run(run.learner.hyperparams)
            train_state = setup.learner_init.outputs.train_state
            sizes = functools.partial(_measure_updates, setup, get_trainable_params(train_state))
            with jax.default_matmul_precision("highest"):
                function = compiled(call_traced, trace(sizes, abstract_like(hyperparams)))
            self._update_sizes = devices.to_host(function(hyperparams)).tolist()
        return list(self._update_sizes)


def _environment() -> dict[str, Json]:
    """Returns the versions and settings on which a jaxpr depends."""
    return {
        "JAX": jax.__version__,
        "optax": optax.__version__,
        "jaxnn": __version__,
        "back end": devices.device_of(()).platform,
        "x64": jnp.result_type(float).itemsize > 4,
    }


def _exact_fields(trainer: Trainer, run: Run) -> dict[str, Json]:
    """Returns the values that must match exactly. The keys are stored, and appear in errors."""
    setup, options, train_data = trainer.setup, trainer.setup.options, trainer.setup.train_data
    params, hyperparams = jax.tree.leaves(run.learner.train_state.params), run.learner.hyperparams
    num_arrays = len(jax.tree.leaves((train_data.x, train_data.y)))
    has_metrics = options.validation is not None or setup.training_metrics
    fields = {
        "model": [describe_model(setup.task.model), setup.task.final_activation],
        "params' shapes or dtype": [[array.shape, array.dtype.name] for array in params],
        "data set": f"a stream of {num_arrays} arrays"
        if setup.uses_loader
        else data_digest(train_data),
        "validation data": data_digest(trainer.validation.rows),
        "key": devices.to_host(key_bits(run.shuffle_key)).tolist(),
        "grid": {name: devices.to_host(values).tolist() for name, values in hyperparams.items()},
        "batch_size": 0 if setup.uses_loader else setup.batch_size,
        "set of metrics": setup.task.names if has_metrics else None,
        "use of augment": options.augment is not None,
        "use of after_step": options.after_step is not None,
        "set of tracked metrics": trainer.loop.tracked,
    }
    fields |= {name: getattr(options, name) for name in _COMPARED_OPTIONS}
    return dict(json.loads(json.dumps(fields)))  # Turns tuples into lists, as in a stored record.


def describe_model(value: object) -> Json:
    """Returns a model as JSON data. A field such as a function is "?", and left to the digest."""
    if isinstance(value, Layer):
        return [
            type(value).__name__,
            {k: describe_model(v) for k, v in stored_fields(value).items()},
        ]
    if isinstance(value, tuple):
        return [describe_model(item) for item in value]
    return repr(value) if type(value) in (bool, int, float, str, type(None)) else "?"


def _pick_example_rows(trainer: Trainer) -> Rows:
    """Returns the first few training rows with nonzero weight.

    The result has the full batch size, unless the model and the loss declare that rows (examples)
    are independent.
    """
    setup, rows = trainer.setup, trainer.setup.train_data
    if setup.options.per_process:
        rows = process_shards.concatenate_shards(rows, setup.placement.mesh) or rows
    size = rows.size if setup.uses_loader else setup.batch_size
    size = min(size, setup.options.micro_batch_size or size)
    if model_traits(setup.task.model).ignores_masked_rows and setup.task.loss_is_rowwise:
        size = min(size, _EXAMPLE_ROWS)
    if rows.is_ragged or size == rows.size:
        return rows.map(devices.to_host_if_on_device).load_and_cast()
    chosen = np.arange(size)
    if rows.weights is not None:
        chosen = np.sort(np.argsort(~batches.rows_with_weight(rows), kind="stable")[:size])
    return rows.map(lambda array: to_jax_dtype(devices.to_host_if_on_device(array)[chosen]))


def _random_signs(shape: Shape, pattern: int) -> Array:
    """Returns one of four fixed pseudorandom arrays of -1 and 1, chosen by `pattern`."""
    index = jnp.zeros(shape, jnp.uint32)
    for axis, size in enumerate(shape):
        index = index * size + jax.lax.broadcasted_iota(jnp.uint32, shape, axis)
    return jnp.where(hash_to_bit(index * 4 + pattern), jnp.float32(1), jnp.float32(-1))


def _fingerprint(variables: PyTree) -> list[float]:
    """Returns five numbers per array of `.params` and `.state`: a norm and four signed sums.

    A change of a thousandth of an array's norm is detected, while rounding errors are not.
    """
    return list(devices.to_host(_signed_sums((variables.params, variables.state))).tolist())


@jax.jit
def _signed_sums(tree: PyTree) -> Array:
    def for_array(leaf: Array) -> Array:
        if jnp.iscomplexobj(leaf := key_bits(leaf)):
            leaf = jnp.stack([leaf.real, leaf.imag])
        array = upcast(leaf).astype(jnp.float32)
        signed = ((array * _random_signs(array.shape, pattern)).sum() for pattern in range(4))
        return jnp.stack([jnp.sqrt(jnp.square(array).sum()), *signed])

    return jnp.array(list(map(for_array, jax.tree.leaves(tree)))).ravel()


def _fingerprints_match(current: list[float], stored: list[float]) -> bool:
    # Each row describes one array. Column 0 is its norm, to which the tolerance is relative.
    a, b = (np.reshape(summary, (-1, 5)) for summary in (current, stored))
    return a.shape == b.shape and not (abs(a - b) > 1e-4 * a[:, :1]).any()


def _is_close(current: Json, stored: Json, tolerance: float) -> bool:
    """Compares with a relative tolerance, plus a small absolute one for values near zero.

    Near a schedule's zero or a perfect fit, rounding errors are large relative to the value.
    """
    atol = 1e-6 * (np.nanmax(np.abs([*current, 0])) if np.ndim(current) else 1)
    return np.allclose(current, stored, rtol=tolerance, atol=atol, equal_nan=True)


def _zero_if_not_finite(values: Array) -> Array:
    return jnp.where(jnp.isfinite(values), values, 0)


def _extremes_match(
    current: list[float], stored: list[float], tolerance: float, atol: float
) -> bool:
    """Compares the results that both lists have. Where a value overflows depends on the version."""
    pairs = zip(current, stored, strict=False)
    return all(abs(a - b) <= tolerance * abs(b) + atol for a, b in pairs if a and b)


def _measure_updates(setup: Setup, param_shapes: Params, hyperparams: dict[str, Array]) -> Array:
    """Measures the optimizer's update for a fixed gradient, at each of `_UPDATE_COUNTS`.

    Then follows, for each of `_MAGNITUDES`, the update after a gradient of that size and one that
    is 16 times as large. It takes two to reveal clipping, since Adam ignores a gradient's scale.
    """
    optimizer = setup.make_optimizer(**hyperparams)

    def measure(case: tuple[Array, Array, Array]) -> Array:
        count, magnitude, num_updates = case
        params = jax.tree.map(lambda a: _random_signs(a.shape, pattern=0), param_shapes)
        grads = jax.tree.map(lambda a: _random_signs(a.shape, pattern=1), param_shapes)

        def set_count(keys: jax.tree_util.KeyPath, leaf: Array) -> Array:
            is_count = keys and getattr(keys[-1], "name", "") == "count"
            return jnp.full_like(leaf, count) if is_count else leaf

        def value_fn(params: Params) -> Array:  # For an optimizer with a line search.
            return jnp.asarray(sum(jnp.square(a).sum() for a in jax.tree.leaves(params)), float)

        # The loop's state is the number of updates so far, the last update and the optimizer state.
        def update(last: tuple[Array, Params, PyTree]) -> tuple[Array, Params, PyTree]:
            done, _, opt_state = last
            scaled = jax.tree.map(lambda g: g * magnitude * jnp.where(done, 16, 1), grads)
            updates, opt_state = optimizers.update(
                optimizer, scaled, opt_state, params, value_fn(params), value_fn
            )
            # `optax.MultiSteps` returns zeros until it has enough gradients.
            # A gradient that it skips would be skipped forever, so that counts as an update.
            is_done = optimizers.did_update(opt_state) | optimizers.did_multi_steps_skip(opt_state)
            # Stored `updates` take a single call of an optimizer that can skip steps.
            done += is_done | (optimizers.may_skip(opt_state) & (num_updates == 1))
            return match_dtypes((done, updates, opt_state), last)

        opt_state = jax.tree.map_with_path(set_count, optimizers.init_opt_state(optimizer, params))
        start = jnp.int32(0), jax.tree.map(jnp.zeros_like, params), opt_state
        _, updates, _ = jax.lax.while_loop(lambda last: last[0] < num_updates, update, start)
        # Projecting onto the gradient tells descent from ascent, and projecting onto the params
        # reveals weight decay.
        projections = jax.tree.map(lambda u, g, p: (u * (2 * g + p)).sum(), updates, grads, params)
        return jnp.asarray(sum(jax.tree.leaves(projections)), float)

    cases = [(count, 1.0, 1) for count in _UPDATE_COUNTS] + [(0, m, 2) for m in _MAGNITUDES]
    counts, magnitudes, num_updates = zip(*cases, strict=True)
    sizes = jax.lax.map(measure, (np.int32(counts), np.float32(magnitudes), np.int32(num_updates)))
    return jnp.where(np.int32(num_updates) == 1, sizes, _zero_if_not_finite(sizes))
