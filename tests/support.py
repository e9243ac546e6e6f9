"""Independent answers in float64 NumPy, and small problems to try them on."""

import contextlib
import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import log_softmax

import jaxnn
from jaxnn._engine.planner import Planner
from jaxnn._training.compiled_loop import CompiledLoop
from jaxnn._training.shuffle import permutation, shuffled

ROOT = Path(__file__).parents[1]
KEY = jax.random.key(0)


def close(found, expected, rtol=1e-5, atol=0.0, equal_nan=False):
    """NaN equals nothing, unless the test is about NaN and says so."""

    def check(a, b):
        a, b = np.asarray(a, np.float64), np.asarray(b, np.float64)
        np.testing.assert_allclose(
            a, b, rtol=rtol, atol=atol, equal_nan=equal_nan, strict=b.ndim > 0
        )

    jax.tree.map(check, found, expected)


def plain(tree):
    """The leaves as NumPy arrays, random keys included."""
    is_key = lambda a: isinstance(a, jax.Array) and a.dtype.name.startswith("key")  # noqa: E731
    return [np.asarray(jax.random.key_data(a) if is_key(a) else a) for a in jax.tree.leaves(tree)]


def same_bits(found, expected):
    for a, b in zip(plain(found), plain(expected), strict=True):
        assert (a.dtype, a.shape, a.tobytes()) == (b.dtype, b.shape, b.tobytes())


def problem(sizes=(3, 8, 4), rows=50, model=None, **options):
    """A model, params with non-zero biases, and host data."""
    rng = np.random.default_rng(1)
    model = model or jaxnn.mlp(sizes, **options)
    shapes = jax.eval_shape(model.init, KEY)
    params = jax.tree.map(lambda a: rng.normal(0, a.shape[0] ** -0.5, a.shape).astype("f4"), shapes)
    x = rng.normal(size=(rows, sizes[0])).astype(np.float32)
    return model, params, x, (x @ rng.normal(size=(sizes[0], sizes[-1]))).argmax(axis=1)


def busy_model():
    """3 features to 4 classes, with randomness and running statistics."""
    first = jaxnn.Dense(3, 8, use_bias=False)  # Batch norm would leave a bias only rounding noise.
    middle = [jaxnn.BatchNorm(8), jaxnn.Activation("tanh"), jaxnn.Dropout(0.25)]
    return jaxnn.Sequential([first, *middle, jaxnn.Dense(8, 4)])


def numpy_logits(params, x):
    """Dense layers with ReLU between them."""
    x = np.asarray(x, np.float64)
    for i, layer in enumerate(filter(None, params)):
        x = (np.maximum(x, 0) if i else x) @ np.float64(layer["weight"]) + np.asarray(layer["bias"])
    return x


def numpy_figures(logits, y, weights=None):
    losses = -np.take_along_axis(log_softmax(logits, axis=-1), np.asarray(y)[..., None], -1)[..., 0]
    return {
        "loss": np.average(losses, weights=weights),
        "accuracy": np.average(logits.argmax(axis=-1) == y, weights=weights),
    }


def start_python(*arguments, cwd=ROOT, **variables):
    import_paths = filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(import_paths),
        "XLA_FLAGS": f"{os.environ.get('XLA_FLAGS', '')} {os.environ['JAXNN_TEST_FLAGS']}".strip(),
        **variables,
    }
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "encoding": "utf-8"}
    return subprocess.Popen(
        [sys.executable, *map(str, arguments)], cwd=cwd, env=environment, **pipes
    )


def output_of(process):
    try:
        out, err = process.communicate(timeout=300)
    finally:
        process.kill()
    assert process.returncode == 0, err
    return out


def chunks_run(monkeypatch):
    """A list that gains the run and the chunk of each call of the training loop."""
    run_chunk, calls = CompiledLoop.__call__, []

    def spy(self, run, chunk):
        calls.append((run, chunk))
        return run_chunk(self, run, chunk)

    monkeypatch.setattr(CompiledLoop, "__call__", spy)
    return calls


@partial(jax.jit, static_argnums=2)
def shuffle(key, positions, rows):
    """The rows at these positions in the order that training draws from `key`."""
    return shuffled(permutation(key)[None], positions[None], rows)[0]


def random_params(model, seed=1):
    """NumPy params with non-zero biases. Drawing them compiles nothing."""
    rng, shapes = np.random.default_rng(seed), jax.eval_shape(model.init, KEY)
    return jax.tree.map(lambda a: rng.normal(0, 0.5, a.shape).astype("f4"), shapes)


def sequences(lengths=(5, 2, 0, 3), features=3, time=6, seed=2):
    """A `Padded` with NaN in its padding."""
    values = np.random.default_rng(seed).normal(size=(len(lengths), time, features)).astype("f4")
    values[np.arange(time) >= np.array(lengths)[:, None]] = np.nan
    return jaxnn.Padded(values, np.array(lengths))


class MeanOverTime(jaxnn.Layer):
    """A lawful layer of a user's, which removes the time axis."""

    def forward(self, params, state, x, context):
        steps = jnp.ones(x.shape[:2], bool) if context.real_steps is None else context.real_steps
        total = jnp.where(steps[..., None], x, 0).sum(axis=1)
        return total / jnp.maximum(steps.sum(axis=1, keepdims=True), 1), state

    def output_steps(self, real_steps):
        return None

    def traits(self):
        return jaxnn.Traits()


@contextlib.contextmanager
def with_plans(change):
    """Every call follows the plan `change(plan, planner)`. It gives a list of those plans."""
    choose, taken = Planner.plan, []

    def changed(planner):
        taken.append(change(choose(planner), planner))
        return taken[-1]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Planner, "plan", changed)
        yield taken
