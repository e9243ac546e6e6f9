"""Tells whether a checkpoint belongs to this run.

Data and options are compared exactly. Functions have no identity across processes, so they are
compared by what they give on fixed probes, to a tolerance that holds across JAX versions and
back ends. The probes are part of the checkpoint format: changing one needs a new version.
"""

import functools
import hashlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxnn import _devices
from jaxnn._arrays import is_float, narrow, widen
from jaxnn._evaluation import data
from jaxnn._evaluation.data import Rows
from jaxnn._models.base import Context, Layer, fields
from jaxnn._training.loop import Plan, Run
from jaxnn._types import Array, PyTree

_PROBE_ROWS = 16
# Gradients from far below any epsilon to far above any clipping. The first shows weight decay.
_GRADIENT_SCALES = np.array([0, *np.logspace(-9, 4, 27), 1, 1, 0, 0], np.float32)
_SCHEDULE_STEPS = np.array([0, *(round(2 ** (i / 2)) for i in range(1, 61))], np.int32)


def digest(rows: Rows | None) -> str:
    """A hash of the values as JAX will see them, whatever container or dtype they came in."""
    sha = hashlib.sha256()
    for array in rows or ():
        sha.update(repr(None if array is None else array.shape).encode())
        if array is not None:
            host, step = _devices.to_host(array), data.piece_rows(Rows(array))
            for start in range(0, len(host), step):
                sha.update(np.ascontiguousarray(narrow(host[start : start + step]), "<f8").data)
    return sha.hexdigest()


def outline(value: Any) -> Any:
    """A model as JSON data. A field that is not plain data shows only in the model's probe."""
    if isinstance(value, Layer):
        return [type(value).__name__, {k: outline(v) for k, v in fields(value).items()}]
    if isinstance(value, tuple):
        return [outline(item) for item in value]
    return repr(value) if type(value) in (bool, int, float, str, type(None)) else "?"


def _pattern(like: Any, phase: Any = 0) -> Array:
    """Fixed values in [-1, 1], with the shape of `like`."""
    index = (jnp.arange(like.size, dtype=jnp.int32) % 1009 * 37 + phase * 11) % 101
    return (index.astype(jnp.float32) / 50.5 - 0.99).reshape(like.shape)


def sketch(tree: PyTree) -> Array:
    """Two sums of sizes for each array. They do not cancel, so they compare relatively."""
    sizes = [abs(widen(leaf)).astype(jnp.float32) for leaf in jax.tree.leaves(tree)]
    return jnp.array([[a.sum(), (a * (1 + _pattern(a))).sum()] for a in sizes]).ravel()


def _optimizer_probes(optimizer: Any, params: PyTree) -> dict[str, Array]:
    def update(opt_state: PyTree, scale: Any, phase: Any) -> tuple[PyTree, Array]:
        grads = jax.tree.map(lambda p: scale * _pattern(p, phase), params)
        updates, new = optimizer.update(grads, opt_state, params)
        return new, sketch(updates).sum()

    def at_step(step: Array) -> Array:
        def move(path: Any, leaf: Any) -> Any:
            is_count = path and getattr(path[-1], "name", "") == "count"
            return jnp.full_like(leaf, step) if is_count else leaf

        return update(jax.tree.map_with_path(move, fresh), 1.0, 1)[1]

    fresh = optimizer.init(params)
    steps = _GRADIENT_SCALES, jnp.arange(len(_GRADIENT_SCALES), dtype=jnp.int32)
    schedule = jax.lax.map(at_step, _SCHEDULE_STEPS)
    return {
        "optimizer": jax.lax.scan(lambda state, step: update(state, *step), fresh, steps)[1],
        # Near a schedule's zero, rounding is large against the value.
        "optimizer schedule": schedule + 0.1 * schedule.max(),
    }


@functools.partial(jax.jit, static_argnums=0)
def _probes(plan: Plan, run: Run, x: Array, y: Array) -> dict[str, Array]:
    task, state = plan.task, run.train_state.state
    params = jax.tree.map(lambda p: _pattern(p) / max(1, p.size) ** 0.25, run.train_state.params)
    state = jax.tree.map(lambda s: 1 + _pattern(s) / 2 if is_float(s) else jnp.zeros_like(s), state)
    with jax.default_matmul_precision("highest"):
        scores = task.body.forward(params, state, widen(x) if is_float(x) else x, Context())[0]
        tried = 0.5 + 0.4 * _pattern(scores), 20 * _pattern(scores)
        return {
            "model's function": sketch(scores),
            "loss": jnp.stack([sketch(task.loss(outputs, y)) for outputs in tried]),
            "penalty": sketch(plan.penalty(params) if plan.penalty else jnp.zeros(())),
            **_optimizer_probes(plan.make_optimizer(run.setting), params),
        }


def probes(plan: Plan, run: Run, train: Rows) -> dict[str, list[float]]:
    """What the run's functions give on fixed inputs. `run` is a single run."""
    x, y, weights = train.map(_devices.to_host)
    live = np.arange(min(len(x), _PROBE_ROWS))
    if weights is not None:
        live = np.resize(np.flatnonzero(weights.reshape(len(x), -1).any(axis=1)), _PROBE_ROWS)
    found = _probes(plan, run, narrow(x[live]), narrow(y[live]))
    return {name: np.asarray(values, np.float64).ravel().tolist() for name, values in found.items()}


def agree(a: Any, b: Any) -> bool:
    return np.shape(a) == np.shape(b) and np.allclose(a, b, rtol=3e-4, atol=0, equal_nan=True)
