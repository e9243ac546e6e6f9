"""Shared test helpers: assertions, small models and data sets, and float64 NumPy references."""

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
from jaxnn._training.shuffle import apply_permutations, sample_permutation

ROOT = Path(__file__).parents[1]
KEY = jax.random.key(0)


def close(found, expected, rtol=1e-5, atol=0.0, equal_nan=False):
    """Asserts that two pytrees are close. NaN matches nothing, unless `equal_nan` is set."""
    # With JAX's default precision, an accelerator's float32 matmuls keep only two or three digits.
    is_rough = os.environ.get("JAXNN_TEST_STOCK") == "1" and jax.default_backend() != "cpu"

    def check(a, b):
        a, b = np.asarray(a, np.float64), np.asarray(b, np.float64)
        slack = 0.01 * np.abs(b[np.isfinite(b)]).max(initial=0) if is_rough else 0.0
        np.testing.assert_allclose(
            a, b, rtol=rtol, atol=atol + slack, equal_nan=equal_nan, strict=b.ndim > 0
        )

    jax.tree.map(check, found, expected)


def _to_numpy_leaves(tree):
    """Returns the leaves as NumPy arrays. Random keys become their raw data."""
    is_key = lambda a: isinstance(a, jax.Array) and a.dtype.name.startswith("key")  # noqa: E731
    return [np.asarray(jax.random.key_data(a) if is_key(a) else a) for a in jax.tree.leaves(tree)]


def assert_identical(found, expected):
    """Asserts that two pytrees have exactly the same dtypes, shapes and bytes."""
    for a, b in zip(_to_numpy_leaves(found), _to_numpy_leaves(expected), strict=True):
        assert (a.dtype, a.shape, a.tobytes()) == (b.dtype, b.shape, b.tobytes())


def problem(sizes=(3, 8, 4), rows=50, model=None, **options):
    """Returns `(model, params, x, y)` for a small classification task, as NumPy arrays.

    The biases are nonzero. Without `model`, the model is `jaxnn.mlp(sizes, **options)`.
    """
    rng = np.random.default_rng(1)
    model = model or jaxnn.mlp(sizes, **options)
    shapes = jax.eval_shape(model.init, KEY)
    params = jax.tree.map(lambda a: rng.normal(0, a.shape[0] ** -0.5, a.shape).astype("f4"), shapes)
    x = rng.normal(size=(rows, sizes[0])).astype(np.float32)
    return model, params, x, (x @ rng.normal(size=(sizes[0], sizes[-1]))).argmax(axis=1)


def dropout_batch_norm_model():
    """Returns a model from 3 features to 4 classes, with dropout and batch norm."""
    # No bias, since batch norm cancels it and its gradient would be only rounding noise.
    first = jaxnn.Dense(3, 8, use_bias=False)
    middle = [jaxnn.BatchNorm(8), jaxnn.Activation("tanh"), jaxnn.Dropout(0.25)]
    return jaxnn.Sequential([first, *middle, jaxnn.Dense(8, 4)])


def numpy_logits(params, x):
    """Computes the outputs of an MLP with ReLU activations, in float64."""
    x = np.asarray(x, np.float64)
    for i, layer in enumerate(filter(None, params)):
        x = (np.maximum(x, 0) if i else x) @ np.float64(layer["weight"]) + np.asarray(layer["bias"])
    return x


def numpy_metrics(logits, y, weights=None):
    """Computes the weighted cross-entropy loss and accuracy in NumPy."""
    losses = -np.take_along_axis(log_softmax(logits, axis=-1), np.asarray(y)[..., None], -1)[..., 0]
    return {
        "loss": np.average(losses, weights=weights),
        "accuracy": np.average(logits.argmax(axis=-1) == y, weights=weights),
    }


def start_python(*arguments, cwd=ROOT, streams=None, **variables):
    """Starts Python with this test's XLA flags, and with extra environment `variables`."""
    import_paths = filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(import_paths),
        "XLA_FLAGS": f"{os.environ.get('XLA_FLAGS', '')} {os.environ['JAXNN_TEST_FLAGS']}".strip(),
        **variables,
    }
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "encoding": "utf-8"}
    pipes |= streams or {}
    return subprocess.Popen(
        [sys.executable, *map(str, arguments)], cwd=cwd, env=environment, **pipes
    )


def output_of(process):
    """Waits for a process, asserts that it succeeded, and returns its standard output."""
    try:
        out, err = process.communicate(timeout=300)
    finally:
        process.kill()
    assert process.returncode == 0, err
    return out


def record_chunks(monkeypatch):
    """Returns a list that records `(run, chunk)` for each call of the compiled training loop."""
    run_chunk, calls = CompiledLoop.__call__, []

    def spy(self, run, chunk):
        calls.append((run, chunk))
        return run_chunk(self, run, chunk)

    monkeypatch.setattr(CompiledLoop, "__call__", spy)
    return calls


@partial(jax.jit, static_argnums=2)
def shuffle(key, positions, rows):
    """Returns the row indices at `positions` in training's permutation for `key`."""
    return apply_permutations(sample_permutation(key)[None], positions[None], rows)[0]


def random_params(model, seed=1):
    """Returns random NumPy params with nonzero biases, without compiling anything."""
    rng, shapes = np.random.default_rng(seed), jax.eval_shape(model.init, KEY)
    return jax.tree.map(lambda a: rng.normal(0, 0.5, a.shape).astype("f4"), shapes)


def sequences(lengths=(5, 2, 0, 3), features=3, time=6, seed=2):
    """Returns a random `Padded` batch with NaN in its padding."""
    values = np.random.default_rng(seed).normal(size=(len(lengths), time, features)).astype("f4")
    values[np.arange(time) >= np.array(lengths)[:, None]] = np.nan
    return jaxnn.Padded(values, np.array(lengths))


class MeanOverTime(jaxnn.Layer):
    """A custom layer that averages over the time axis, and correctly ignores padding."""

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
    """Replaces each execution plan by `change(plan, planner)`, and yields a list of the results."""
    original, plans = Planner.plan, []

    def changed(planner):
        plans.append(change(original(planner), planner))
        return plans[-1]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Planner, "plan", changed)
        yield plans
