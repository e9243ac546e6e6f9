"""Tells whether a checkpoint belongs to this run.

Data and options are compared exactly, and functions by a digest of their traced programs. A trace
depends on the versions and the back end, so where those differ, probes stand in.
"""

import functools
import hashlib
import json
import pathlib
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxnn._backend import devices
from jaxnn._core import traces
from jaxnn._core.arrays import is_float, key_bits, resized, structs, widen
from jaxnn._core.types import Array, Figures, Inputs, Json, Params, PyTree, State, Unchecked
from jaxnn._data.digests import data_digest
from jaxnn._data.rows import Rows
from jaxnn._engine.model_traces import trace
from jaxnn._files.formats import OPTION_DEFAULTS
from jaxnn._model import extras
from jaxnn._model.call import run_model
from jaxnn._model.context import Context
from jaxnn._model.fields import fields_of_a_run
from jaxnn._model.layer import Layer
from jaxnn._model.structure import is_built_in
from jaxnn._training import optimizers, probes, user_code
from jaxnn._training.carry import Carry
from jaxnn._training.frozen import trainable
from jaxnn._training.shuffle import coin
from jaxnn._training.trainer import Trainer


def _outline(value: Unchecked) -> Json:
    """A model as JSON data. A field that is not plain data shows only in the model's digest."""
    if isinstance(value, Layer):
        return [
            value._name_in_runs or type(value).__name__,
            {k: _outline(v) for k, v in fields_of_a_run(value).items()},
        ]
    if isinstance(value, tuple):
        return [_outline(item) for item in value]
    return repr(value) if type(value) in (bool, int, float, str, type(None)) else "?"


def exact(trainer: Trainer, start: Carry) -> dict[str, Json]:
    config, options = trainer.config, trainer.setup.options
    chosen = {name: getattr(options, name) for name in OPTION_DEFAULTS if hasattr(options, name)}
    chosen["use of augment"] = options.augment is not None
    chosen["use of after_step"] = options.after_step is not None
    chosen["set of tracked figures"] = list(config.tracked)
    data = data_digest(trainer.train) if config.rows else None
    always = {
        "model": [_outline(config.task.body), config.task.ending],
        "params' shapes or dtype": [
            [p.shape, p.dtype.name] for p in jax.tree.leaves(start.train_state.params)
        ],
        "data set": data or f"a stream of {len(jax.tree.leaves(trainer.train[:2]))} arrays",
        "validation data": data_digest(trainer.validation),
        "key": devices.to_host(key_bits(start.shuffle_key)).tolist(),
        "grid": {name: devices.to_host(values).tolist() for name, values in start.setting.items()},
        "batch_size": config.batch,
        "patience": options.patience,
        "set of metrics": None if options.validation is None else config.task.names,
    }
    unusual = {name: value for name, value in chosen.items() if value != OPTION_DEFAULTS[name]}
    return dict(json.loads(json.dumps(always | unusual)))


@jax.jit
def _sketches(tree: PyTree) -> tuple[Array, Array]:
    arrays = jax.tree.map(lambda leaf: widen(key_bits(leaf)), tree)
    return probes.sketch(arrays), probes.sketch(jax.tree.map(jax.nn.relu, arrays))


def sketches(params: Params, state: State) -> list[list[float]]:
    """A summary of the arrays' sizes, and one that shows their signs."""
    return [devices.to_host(sums).tolist() for sums in _sketches((params, state))]


@jax.jit
def _signed_sums(tree: PyTree) -> Array:
    def of_array(leaf: Array) -> Array:
        array = widen(key_bits(leaf)).astype(jnp.float32)
        index = jnp.zeros(array.shape, jnp.uint32)
        for axis, size in enumerate(array.shape):
            index = index * size + jax.lax.broadcasted_iota(jnp.uint32, array.shape, axis)
        signed = (jnp.where(coin(index * 4 + i), array, -array).sum() for i in range(4))
        return jnp.stack([jnp.sqrt(jnp.square(array).sum()), *signed])

    return jnp.array(list(map(of_array, jax.tree.leaves(tree)))).ravel()


def signed_sums(params: Params, state: State) -> list[float]:
    """For each array, its norm and four sums with fixed random signs.

    A change of one part in a thousand of the norm moves them, while rounding does not.
    """
    return list(devices.to_host(_signed_sums((params, state))).tolist())


def are_close(ours: list[float], theirs: list[float]) -> bool:
    """For two results of `signed_sums`."""
    a, b = (np.reshape(sums, (-1, 5)) for sums in (ours, theirs))
    return a.shape == b.shape and not (abs(a - b) > 1e-4 * a[:, :1]).any()


@functools.cache
def _source_digest() -> str:
    folder = pathlib.Path(__file__).parents[1]
    return hashlib.sha256(
        b"".join(path.read_bytes() for path in sorted(folder.rglob("*.py")))
    ).hexdigest()[:12]


def environment() -> dict[str, Json]:
    return {
        "JAX": jax.__version__,
        "optax": optax.__version__,
        "jaxnn": _source_digest(),
        "back end": devices.target(()).platform,
        "x64": jnp.result_type(float).itemsize > 4,
    }


def example(trainer: Trainer, shapes: list[list[int]] | None) -> Rows:
    """Rows to try the functions on. A loader may give other ones each time, so it gets blanks."""
    config, setup, train = trainer.config, trainer.setup, trainer.train
    if config.rows:
        rows = probes.first_rows(train)
        try:
            if config.is_full_batch and not is_built_in(config.task.body):
                trace(config.task.body, setup.trained, setup.as_trained_on(rows))
        except (
            TypeError,
            ValueError,
        ):  # It takes only all the rows, as a graph's fixed adjacency does.
            return Rows(train.x, train.y).ready()
        return rows
    leaves, structure = jax.tree.flatten(structs(Rows(train.x, train.y)))
    if shapes is None or len(shapes) != len(leaves):
        shapes = [leaf.shape for leaf in leaves]
    return jax.tree.unflatten(
        structure, [np.ones(shape, leaf.dtype) for shape, leaf in zip(shapes, leaves, strict=True)]
    )


def digests(trainer: Trainer, start: Carry, rows: Rows) -> dict[str, str]:
    """Of each function that may be the user's, traced alone. `start` is a single run."""
    config, setup = trainer.config, trainer.setup
    task, now, penalty = config.task, structs(start.train_state), config.objective.penalty
    free, key = trainable(now.params, now.frozen), now.key
    rows = structs(rows) if rows.is_ragged else resized(rows, config.batch or rows.size)
    by_name: dict[str, str] = {}

    def add(name: str, function: Callable[..., PyTree], *arguments: PyTree) -> PyTree:
        program, like = jax.make_jaxpr(function, return_shape=True)(*arguments)
        by_name[name] = traces.digest(program)
        return like

    def with_gradient(function: Callable[..., PyTree]) -> Callable[..., PyTree]:
        def total(*arguments: PyTree) -> tuple[Array, PyTree]:
            result = function(*arguments)
            floats = [widen(a).sum().astype(float) for a in jax.tree.leaves(result) if is_float(a)]
            return jnp.asarray(sum(floats), float), result

        return jax.grad(total, has_aux=True, allow_int=True)

    def infer(params: Params, state: State, x: Inputs, key: Array) -> Inputs:
        return run_model(task.body, params, state, x, Context(key=key))[0]

    def learn(params: Params, state: State, rows: Rows, key: Array) -> PyTree:
        whole = functools.partial(run_model, task.body, params, state, rows.x)
        return extras.collected(whole, Context(key=key, training=True))

    def optimize(params: Params, setting: Figures) -> PyTree:
        optimizer = config.make_optimizer(setting)
        grads = jax.tree.map(jnp.negative, params)
        return optimizers.made_up_update(
            optimizer, grads, optimizers.start(optimizer, params), params
        )

    with jax.default_matmul_precision("highest"):
        if config.augment is not None:
            rows = add("augment", functools.partial(user_code.augmented, config.augment), rows, key)
        scores = jax.eval_shape(infer, now.params, now.state, rows.x, key)
        if not is_built_in(task.body):
            add("model's function", infer, now.params, now.state, rows.x, key)
            add(
                "model's function in training",
                with_gradient(learn),
                now.params,
                now.state,
                rows,
                key,
            )
        is_by_term = trainer.train.term_weights is not None  # It may then have no "loss".
        loss = task.loss_terms if is_by_term else functools.partial(task.loss_sums, weights=None)
        add("loss", with_gradient(loss), scores, rows.y)
        if task.user_metrics and not is_by_term:
            add(
                "metric of your own",
                lambda z, y: task.figures(task.statistics(z, y, None)),
                scores,
                rows.y,
            )
        add("penalty", with_gradient(penalty or (lambda _: ())), now.params)
        add("optimizer", optimize, free, structs(start.setting))
        if config.track or config.after_step:
            hooks, _ = user_code.traced_hooks(
                task.body, setup.trained, setup.traced_optimizer, setup.options
            )
            by_name["track or after_step"] = traces.digest(hooks)
    return by_name
