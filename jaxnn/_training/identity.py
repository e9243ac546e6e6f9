"""Tells whether a checkpoint belongs to this run.

The data and the options are compared exactly, the starting params by a summary, and the user's
code by a digest of the traced step. A trace depends on the versions of JAX, optax and jaxnn. Where
those have changed, numbers that do not depend on them are compared in the digest's place.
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
from jaxnn._core.arrays import abstract_like, is_low_precision, key_bits, to_jax_dtype, upcast
from jaxnn._core.plain_mode import plain
from jaxnn._core.tracing import Traced, trace
from jaxnn._core.types import Array, Json, Params, PyTree, Shape, Unchecked
from jaxnn._core.version import __version__
from jaxnn._data import process_shards
from jaxnn._data.digests import data_digest
from jaxnn._data.rows import Rows
from jaxnn._engine import scoring
from jaxnn._engine.model_trace import trace_model
from jaxnn._engine.planner import Planner
from jaxnn._engine.target import Target
from jaxnn._files.architecture import stored_fields
from jaxnn._files.formats import Identity
from jaxnn._model.layer import Layer
from jaxnn._model.structure import all_layers, model_traits
from jaxnn._training import optimizers
from jaxnn._training.frozen import trainable
from jaxnn._training.learner import Learner
from jaxnn._training.objective import BatchLoss, WeightScale
from jaxnn._training.run import Run
from jaxnn._training.setup import Setup
from jaxnn._training.shuffle import coin
from jaxnn._training.step import StepConfig, batch_and_key, take_step
from jaxnn._training.training import Training
from jaxnn.layers._wrappers import LowPrecision

_EXAMPLE_ROWS = 16
_UPDATE_COUNTS = (0, *(4**power for power in range(12)))
_CODE = "model's function, loss, penalty, optimizer, metric of your own, augment or hook"
_OPTIONS = (
    *("patience", "monitor", "min_delta", "ema", "micro_batch_size", "drop_last"),
    *("steps_per_epoch", "report_every", "validate_every"),
)


def another(what: str, hint: str = "") -> ValueError:
    return ValueError(
        f"it comes from another run, with a different {what}. It was left alone.{hint} To start "
        "afresh, delete it or choose another path. To go on from it with other options, pass "
        "load_train_state(path, model, optimizer) as the params, with a new checkpoint."
    )


class Identifier:
    """Makes and compares the `Identity` of one training.

    Args:
        training: Before its first step.
        first_run: Its run, with all its params.
        example_shapes: Those at which a checkpoint's digest was made. A loader that shuffles may
            give a first batch of other shapes each time.
    """

    def __init__(
        self, training: Training, first_run: Run, example_shapes: list[list[int]] | None = None
    ) -> None:
        self.training, self.setup = training, training.setup
        self.exact = _exact_fields(training, first_run)
        self.start = _summary(first_run.learner.train_state)
        self.example = _example(training)
        leaves, structure = jax.tree.flatten(abstract_like(self.example))
        if example_shapes and training.loader and len(example_shapes) == len(leaves):
            leaves = [a.update(shape=tuple(s)) for a, s in zip(leaves, example_shapes, strict=True)]
        self.traced_example = jax.tree.unflatten(structure, leaves)

    def record(self, run: Run) -> Identity:
        loader = self.training.loader
        return Identity(
            exact=self.exact,
            start=self.start,
            first_batch=loader.loader.first_hashes if loader else None,
            environment=_environment(),
            digest=self._digest,
            example_shapes=[list(a.shape) for a in jax.tree.leaves(self.traced_example)],
            example_digest=data_digest(self.example),
            objective=self._objective(run),
            updates=self._updates(run),
        )

    def compare_exactly(self, stored: Identity) -> None:
        for name in self.exact | stored["exact"]:
            if self.exact.get(name) != stored["exact"].get(name):
                raise another(name)
        loader, hashes = self.training.loader, stored["first_batch"]
        if loader and hashes is not None and not loader.loader.gives_rows(hashes):
            raise another("first batch", " If the loader is random, give it a seed.")

    def compare_code(self, stored: Identity, run: Run) -> str | None:
        """Returns a notice if only numbers could be compared. `run` is the stored one."""
        before, now = stored["environment"], _environment()
        if before == now:
            if stored["digest"] != self._digest:
                raise another(_CODE)
            return None
        if stored["updates"] and not _agree(self._updates(run), stored["updates"], 3e-4):
            raise another("optimizer")
        if stored["example_digest"] == data_digest(self.example):
            # Where 16-bit results are rounded depends on the versions.
            is_coarse = any(
                isinstance(p.layer, LowPrecision) for p in all_layers(self.setup.task.body)
            )
            is_coarse |= any(map(is_low_precision, jax.tree.leaves(self.setup.variables.params)))
            if not _agree(self._objective(run), stored["objective"], 3e-2 if is_coarse else 3e-4):
                raise another("loss, penalty, model's function, augment or after_step")
        changed = ", ".join(name for name in now if before.get(name) != now[name])
        return (
            f"was written with another {changed}, so the model, loss and optimizer were only "
            "compared by their results on a few rows. A change that those miss goes unnoticed."
        )

    def compare_start(self, stored: Identity, run: Run) -> None:
        """Passing a run's own result back in, to go on from it, names the same run."""
        if stored["start"] is not None and not _same_arrays(self.start, stored["start"]):
            latest = self.setup.placement.vectorized(lambda learner: learner.variables)
            results = run.learner.train_state, run.best or latest(run.learner)
            if not any(_same_arrays(self.start, _summary(result)) for result in results):
                raise another("set of starting params or state")
        self.start = stored["start"] or self.start

    @functools.cached_property
    def _reference_step(self) -> StepConfig:
        """The step by its plain formulas on one device, so that no plan or mesh shows in it."""
        setup, rows = self.setup, self.setup.as_trained_on(self.traced_example)
        with plain():
            traced = trace_model(setup.task.body, setup.variables, rows, training=True)
            plan = Planner(traced, setup.task, rows, Target.on(setup.target.device)).plan()
        objective = dataclasses.replace(setup.objective(plan), usual_rows=None)
        config = setup.step_config(self.traced_example)
        return dataclasses.replace(config, objective=objective, row_mesh=None, is_large=False)

    @functools.cached_property
    def _digest(self) -> str:
        """Of one training step, and of the validation that follows it."""
        setup, config = self.setup, self._reference_step
        task, held_out = setup.task, setup.as_trained_on(self.traced_example)

        def step_and_validate(learner: Learner, constants: PyTree, *rows: Rows) -> PyTree:
            results = take_step(config, learner, constants, rows[0], jnp.bool_(True))
            if setup.options.validation is None:
                return results
            variables = learner.variables._replace(key=learner.train_state.key)
            return results, scoring.metrics(task, config.objective.plan, variables, rows[1])

        constants = abstract_like(setup.constants._replace(frozen_params=None))
        arguments = setup.first_learner.outputs, constants, self.traced_example, held_out
        with plain(), jax.default_matmul_precision("highest"):
            return jaxprs.digest(trace(step_and_validate, *arguments).jaxpr)

    def _objective(self, run: Run) -> float:
        """On the run's first rows, at its present params."""
        learner = self.setup.placement.first_run(run.learner)
        return float(
            devices.to_host(compiled(call_traced, self._traced_objective)(learner, self.example))
        )

    @functools.cached_property
    def _traced_objective(self) -> Traced:
        config = self._reference_step

        def objective(learner: Learner, rows: Rows) -> Array:
            # Threefry keys give the same numbers in every version, and on every back end.
            now = dataclasses.replace(
                learner.train_state, key=jax.random.key(0, impl="threefry2x32")
            )
            if config.after_step is not None:
                now = dataclasses.replace(now, params=config.after_step(now.params, now.step + 1))
            loss = BatchLoss(
                config.objective, now, *batch_and_key(config, now, rows), WeightScale()
            )
            params = trainable(now.params, now.frozen)
            return loss(params)[0] + loss.penalty(params)

        with plain(), jax.default_matmul_precision("highest"):
            return trace(objective, self.setup.first_learner.outputs, self.example)

    def _updates(self, run: Run) -> list[float]:
        """The size of the optimizer's update for one fixed gradient, at a few step counts."""
        if "_update_sizes" not in vars(self):
            setup, hyperparams = self.setup, self.setup.placement.first_run(run.learner.hyperparams)
            now = setup.first_learner.outputs.train_state
            sizes = functools.partial(_update_sizes, setup, trainable(now.params, now.frozen))
            with jax.default_matmul_precision("highest"):
                function = compiled(call_traced, trace(sizes, abstract_like(hyperparams)))
            self._update_sizes = devices.to_host(function(hyperparams)).tolist()
        return list(self._update_sizes)


def _environment() -> dict[str, Json]:
    return {
        "JAX": jax.__version__,
        "optax": optax.__version__,
        "jaxnn": __version__,
        "back end": devices.device_of(()).platform,
        "x64": jnp.result_type(float).itemsize > 4,
    }


def _exact_fields(training: Training, run: Run) -> dict[str, Json]:
    """The names are the words of a refusal."""
    setup, options, train = training.setup, training.setup.options, training.setup.train
    params, hyperparams = jax.tree.leaves(run.learner.train_state.params), run.learner.hyperparams
    arrays = len(jax.tree.leaves((train.x, train.y)))
    fields = {
        "model": [_described(setup.task.body), setup.task.final_activation],
        "params' shapes or dtype": [[array.shape, array.dtype.name] for array in params],
        "data set": f"a stream of {arrays} arrays" if setup.is_loader else data_digest(train),
        "validation data": data_digest(training.validation.rows),
        "key": devices.to_host(key_bits(run.shuffle_key)).tolist(),
        "grid": {name: devices.to_host(values).tolist() for name, values in hyperparams.items()},
        "batch_size": 0 if setup.is_loader else setup.batch_size,
        "set of metrics": None if options.validation is None else setup.task.names,
        "use of augment": options.augment is not None,
        "use of after_step": options.after_step is not None,
        "set of tracked metrics": training.loop.tracked,
    }
    return dict(
        json.loads(json.dumps(fields | {name: getattr(options, name) for name in _OPTIONS}))
    )


def _described(value: Unchecked) -> Json:
    """A model as JSON data. A field that is not plain data shows only in the digest."""
    if isinstance(value, Layer):
        return [type(value).__name__, {k: _described(v) for k, v in stored_fields(value).items()}]
    if isinstance(value, tuple):
        return [_described(item) for item in value]
    return repr(value) if type(value) in (bool, int, float, str, type(None)) else "?"


def _example(training: Training) -> Rows:
    """The run's first rows of nonzero weight. Code with no traits gets a batch of full size."""
    setup, rows = training.setup, training.setup.train
    if setup.options.per_process:
        rows = process_shards.concatenate_shards(rows, setup.placement.mesh) or rows
    size = rows.size if setup.is_loader else setup.batch_size
    size = min(size, setup.options.micro_batch_size or size)
    if model_traits(setup.task.body).ignores_masked_rows and setup.task.loss_is_rowwise:
        size = min(size, _EXAMPLE_ROWS)
    if rows.is_ragged or size == rows.size:
        return rows.map(devices.to_host_if_on_device).ready()
    chosen = np.arange(size)
    if rows.weights is not None:
        has_weight = devices.to_host(rows.weights).reshape(rows.size, -1).any(axis=1)
        chosen = np.sort(np.argsort(~has_weight, kind="stable")[:size])
    return rows.map(lambda array: to_jax_dtype(devices.to_host_if_on_device(array)[chosen]))


def _signs(shape: Shape, pattern: int) -> Array:
    """One of four fixed, random-looking patterns of -1 and 1."""
    index = jnp.zeros(shape, jnp.uint32)
    for axis, size in enumerate(shape):
        index = index * size + jax.lax.broadcasted_iota(jnp.uint32, shape, axis)
    return jnp.where(coin(index * 4 + pattern), jnp.float32(1), jnp.float32(-1))


def _summary(variables: PyTree) -> list[float]:
    """For each array of `.params` and `.state`, its norm and four sums with fixed random signs.

    A change of one part in a thousand of the norm moves them, while rounding does not.
    """
    return list(devices.to_host(_signed_sums((variables.params, variables.state))).tolist())


@jax.jit
def _signed_sums(tree: PyTree) -> Array:
    def of_array(leaf: Array) -> Array:
        array = upcast(key_bits(leaf)).astype(jnp.float32)
        signed = ((array * _signs(array.shape, pattern)).sum() for pattern in range(4))
        return jnp.stack([jnp.sqrt(jnp.square(array).sum()), *signed])

    return jnp.array(list(map(of_array, jax.tree.leaves(tree)))).ravel()


def _same_arrays(ours: list[float], theirs: list[float]) -> bool:
    a, b = (np.reshape(summary, (-1, 5)) for summary in (ours, theirs))
    return a.shape == b.shape and not (abs(a - b) > 1e-4 * a[:, :1]).any()


def _agree(ours: Json, theirs: Json, tolerance: float) -> bool:
    """Near a schedule's zero or a perfect fit, rounding is large against the value itself."""
    least = 1e-6 * (np.nanmax(np.abs([*ours, 0])) if np.ndim(ours) else 1)
    return np.allclose(ours, theirs, rtol=tolerance, atol=least, equal_nan=True)


def _update_sizes(setup: Setup, like: Params, hyperparams: dict[str, Array]) -> Array:
    optimizer = setup.make_optimizer(**hyperparams)

    def at_count(count: Array) -> Array:
        params, grads = (jax.tree.map(lambda a, i=i: _signs(a.shape, i), like) for i in range(2))

        def moved(keys: jax.tree_util.KeyPath, leaf: Array) -> Array:
            is_count = keys and getattr(keys[-1], "name", "") == "count"
            return jnp.full_like(leaf, count) if is_count else leaf

        def value_fn(params: Params) -> Array:  # For an optimizer with a line search.
            return jnp.asarray(sum(jnp.square(a).sum() for a in jax.tree.leaves(params)), float)

        def update(last: tuple[Params, PyTree]) -> tuple[Params, PyTree]:
            return optimizers.update(optimizer, grads, last[1], params, value_fn(params), value_fn)

        first = update(
            (None, jax.tree.map_with_path(moved, optimizers.init_opt_state(optimizer, params)))
        )
        updates = first[0]
        if optimizers.accumulates(first[1]):  # Most of its updates are zero.
            updates, _ = jax.lax.while_loop(lambda u: ~optimizers.did_update(u[1]), update, first)
        # Along the gradient it tells descent from ascent, and along the params it shows decay.
        along = jax.tree.map(lambda u, g, p: (u * (2 * g + p)).sum(), updates, grads, params)
        return jnp.asarray(sum(jax.tree.leaves(along)), float)

    return jax.lax.map(at_count, jnp.array(_UPDATE_COUNTS, jnp.int32))
