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
from jaxnn._core.arrays import is_float, key_bits, narrow, resized, structs, widen
from jaxnn._core.inputs import named
from jaxnn._core.types import Array, Figures, Inputs, Json, Params, PyTree, State, Unchecked
from jaxnn._data import batches
from jaxnn._data.rows import Rows
from jaxnn._files.formats import OPTION_DEFAULTS
from jaxnn._layers.calls import run_model
from jaxnn._layers.context import Context
from jaxnn._layers.fields import stored_fields
from jaxnn._layers.protocol import Layer
from jaxnn._layers.structure import is_built_in
from jaxnn._scoring.model_traces import Trained, trace
from jaxnn._training import optimizers, probes
from jaxnn._training.epochs import augmented
from jaxnn._training.jobs import Job
from jaxnn._training.options import Options
from jaxnn._training.plan import Plan, Run
from jaxnn._training.state import trainable


def _data_digest(rows: Rows | None) -> str:
    """A hash of the values as JAX will see them, whatever container or dtype they came in."""
    sha = hashlib.sha256()
    for tree in rows[:3] if rows else ():
        if isinstance(tree, dict):
            sha.update(repr(sorted(name for name, _ in named("", tree))).encode())
        for array in jax.tree.leaves(tree) or [None]:
            sha.update(repr(None if array is None else array.shape).encode())
            if array is not None:
                host = devices.to_host(array) if isinstance(array, jax.Array) else array
                step = batches.piece_rows(Rows(array))
                for start in range(0, len(host), step):
                    sha.update(np.ascontiguousarray(narrow(host[start : start + step]), "<f8").data)
    return sha.hexdigest()


def _outline(value: Unchecked) -> Json:
    """A model as JSON data. A field that is not plain data shows only in the model's digest."""
    if isinstance(value, Layer):
        return [type(value).__name__, {k: _outline(v) for k, v in stored_fields(value).items()}]
    if isinstance(value, tuple):
        return [_outline(item) for item in value]
    return repr(value) if type(value) in (bool, int, float, str, type(None)) else "?"


def exact(job: Job, options: Options) -> dict[str, Json]:
    plan, start = job.plan, job.start
    chosen = {
        **{name: getattr(options, name) for name in ("monitor", "min_delta", "ema")},
        **{
            name: getattr(options, name)
            for name in ("micro_batch_size", "drop_last", "steps_per_epoch")
        },
        "use of augment": options.augment is not None,
    }
    found = {
        "model": [_outline(plan.task.body), plan.task.head],
        "params' shapes or dtype": [
            [p.shape, p.dtype.name] for p in jax.tree.leaves(start.train_state.params)
        ],
        "data set": _data_digest(job.train)
        if plan.rows
        else f"a stream of {len(Rows(*job.train[:2]).arrays)} arrays",
        "validation data": _data_digest(job.validation),
        "key": np.asarray(key_bits(start.shuffle_key)).tolist(),
        "grid": {name: np.asarray(own).tolist() for name, own in start.setting.items()},
        "batch_size": plan.batch,
        "patience": plan.patience,
        "set of metrics": None if options.validation is None else plan.task.names,
    }
    return dict(
        json.loads(json.dumps(found | {k: v for k, v in chosen.items() if v != OPTION_DEFAULTS[k]}))
    )


@jax.jit
def _sketches(tree: PyTree) -> tuple[Array, Array]:
    arrays = jax.tree.map(lambda leaf: widen(key_bits(leaf)), tree)
    return probes.sketch(arrays), probes.sketch(jax.tree.map(jax.nn.relu, arrays))


def sketches(params: Params, state: State) -> list[list[float]]:
    """A summary of the arrays' sizes, and one that shows their signs."""
    return [np.asarray(own).tolist() for own in _sketches((params, state))]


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
        "back end": jax.default_backend(),
        "x64": jnp.result_type(float).itemsize > 4,
    }


def example(job: Job, shapes: list[list[int]] | None) -> Rows:
    """Rows to try the functions on. A stream may give other ones each time, so it gets blanks."""
    if job.plan.rows:
        rows, now = probes.first_rows(job.train), job.start.train_state
        if job.plan.is_full_batch and not is_built_in(job.plan.task.body):
            first = structs((now.params, now.state, now.key))
            if job.plan.group:
                first = jax.tree.map(lambda a: a.update(shape=a.shape[1:]), first)
            try:
                trace(job.plan.task.body, Trained(*first), rows.x)
            except Exception:  # It takes only all the rows, as a graph's fixed adjacency does.
                return Rows(job.train.x, job.train.y).ready()
        return rows
    leaves, structure = jax.tree.flatten(structs(Rows(*job.train[:2])))
    if shapes is None or len(shapes) != len(leaves):
        shapes = [leaf.shape for leaf in leaves]
    return jax.tree.unflatten(
        structure, [np.ones(shape, leaf.dtype) for shape, leaf in zip(shapes, leaves, strict=True)]
    )


def digests(plan: Plan, start: Run, rows: Rows) -> dict[str, str]:
    """Of each function that may be the user's, traced alone. `start` is a single run."""
    task, now, penalty = plan.task, structs(start.train_state), plan.objective.penalty
    free, key = trainable(now.params, now.frozen), now.key
    rows = structs(rows) if rows.is_ragged else resized(rows, plan.batch or rows.size)
    found: dict[str, str] = {}

    def add(name: str, function: Callable[..., PyTree], *arguments: PyTree) -> PyTree:
        program, like = jax.make_jaxpr(function, return_shape=True)(*arguments)
        found[name] = traces.digest(program)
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
        return run_model(task.body, params, state, rows.x, Context(key=key, training=True))

    def optimize(params: Params, setting: Figures) -> PyTree:
        optimizer = plan.make_optimizer(setting)
        grads = jax.tree.map(jnp.negative, params)
        return probes.plain_update(optimizer, grads, optimizers.start(optimizer, params), params)

    with jax.default_matmul_precision("highest"):
        if plan.augment is not None:
            rows = add("augment", functools.partial(augmented, plan.augment), rows, key)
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
        add("loss", with_gradient(functools.partial(task.loss_sums, weights=None)), scores, rows.y)
        if task.user_metrics:
            add(
                "metric of your own",
                lambda z, y: task.figures(task.statistics(z, y, None)),
                scores,
                rows.y,
            )
        add("penalty", with_gradient(penalty or (lambda _: ())), now.params)
        add("optimizer", optimize, free, structs(start.setting))
    return found
