"""Tests `train_step`, and the permutation with which training shuffles rows."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxnn
from tests.support import KEY, assert_identical, close, dropout_batch_norm_model, problem, shuffle

SGD, ADAMW = optax.sgd(1.0), optax.adamw(0.1)


@pytest.mark.parametrize("sizes", [(3, 8, 4), (3, 70, 9), (3, 5, 20)])
@pytest.mark.breadth
def test_a_step_follows_the_gradient_and_reports_no_penalty(sizes):
    model, params, x, y = problem(sizes)
    loss, grads = jax.value_and_grad(
        lambda p: optax.softmax_cross_entropy_with_integer_labels(model.apply(p, x), y).mean()
    )(params)
    start = jaxnn.init_train_state(model, params, SGD, key=KEY)
    step = jax.jit(partial(jaxnn.train_step, model, SGD, penalty=jaxnn.l2_penalty(0.25)))
    after, metrics = step(start, x, y)
    expected = jax.tree.map(lambda p, g: p - g - (0.5 * p if p.ndim == 2 else 0), params, grads)
    close((after.params, metrics["loss"], after.step), (expected, loss, 1), atol=1e-6)


def test_l1_penalty_covers_the_weights_only():
    params = {"weight": jnp.array([[-2.0, 0.0]]), "bias": jnp.ones(2)}
    value, grads = jax.value_and_grad(jaxnn.l1_penalty(0.5))(params)
    assert (value, grads["weight"].tolist(), grads["bias"].any()) == (1, [[-0.5, 0]], False)


def test_dropout_is_the_same_in_the_tuned_layout_and_new_at_each_step():
    model, params, x, y = problem(dropout=0.5)
    no_update, wrapped = optax.sgd(0.0), type("Untuned", (jaxnn.Sequential,), {})(model.layers)
    start = jaxnn.init_train_state(model, params, no_update, key=KEY)
    after, first = jaxnn.train_step(model, no_update, start, x, y)
    close(jaxnn.train_step(wrapped, no_update, start, x, y)[1], first)
    assert abs(jaxnn.train_step(model, no_update, after, x, y)[1]["loss"] - first["loss"]) > 1e-3


def test_masked_rows_affect_neither_params_nor_statistics():
    model, params, x, y = problem(model=jaxnn.Sequential([jaxnn.BatchNorm(3), jaxnn.Dense(3, 4)]))
    step = partial(
        jaxnn.train_step, model, SGD, jaxnn.init_train_state(model, params, SGD, key=KEY)
    )
    expected = step(x[10:], y[10:])[0]
    x[:10], y[:10] = np.nan, 99
    found = step(x, y, weights=np.arange(50) >= 10)[0]
    close((found.params, found.state), (expected.params, expected.state), atol=1e-6)


def test_a_batch_whose_weights_are_all_zero_changes_nothing():
    model, params, x, y = problem(model=dropout_batch_norm_model())
    start = jaxnn.init_train_state(model, params, ADAMW, key=KEY)
    after, metrics = jaxnn.train_step(model, ADAMW, start, np.nan * x, y, weights=np.zeros(50))
    assert_identical(after, start)
    assert metrics["loss"] == 0


def test_apply_if_finite_skips_a_traced_bad_label():
    model, params, x, y = problem(model=dropout_batch_norm_model())
    optimizer = optax.apply_if_finite(ADAMW, 3)
    start = jaxnn.init_train_state(model, params, optimizer, key=KEY)
    after, metrics = jax.jit(partial(jaxnn.train_step, model, optimizer))(start, x, y + 1)
    assert_identical((after.params, after.state), (start.params, start.state))
    assert np.isnan(metrics["loss"])


@pytest.mark.parametrize("rows", [1, 2, 97, 4096])
def test_the_shuffle_is_a_permutation(rows):
    assert sorted(shuffle(KEY, jnp.arange(rows), rows).tolist()) == list(range(rows))


def test_the_shuffle_is_uniform():
    from scipy.stats import chisquare

    keys = jax.random.split(KEY, 24_000)
    orders = jax.vmap(lambda key: shuffle(key, jnp.arange(5), 5))(keys)
    counts = np.unique(orders, axis=0, return_counts=True)[1]
    assert len(counts) == 120 and chisquare(counts).pvalue > 1e-3
    pairs = np.asarray(jax.vmap(lambda key: shuffle(key, jnp.arange(2), 1000))(keys))
    assert chisquare(np.bincount(np.diff(pairs)[:, 0] % 1000)[1:]).pvalue > 1e-3


def test_a_tiled_gradient_matches_the_full_batch_and_never_holds_all_logits(rng, monkeypatch):
    monkeypatch.setattr("jax.device_count", lambda: 1)
    model, sgd = jaxnn.Dense(4, 3000), optax.sgd(1.0)
    params = jax.tree.map(lambda a: rng.normal(size=a.shape).astype("f4"), model.init(KEY))
    x, y = rng.normal(size=(67, 32, 4)).astype("f4"), rng.integers(3000, size=(67, 32))
    weights, start = rng.integers(3, size=67), jaxnn.init_train_state(model, params, sgd, key=KEY)

    def reference_loss(params):
        losses = optax.softmax_cross_entropy_with_integer_labels(jaxnn.dense(params, x), y)
        return losses.mean(axis=1) @ (weights / weights.sum())

    step = jax.jit(lambda state, x: jaxnn.train_step(model, sgd, state, x, y, weights=weights))
    compiled = step.lower(start, x).compile()
    moved = jax.tree.map(np.subtract, params, compiled(start, x)[0].params)
    close(moved, jax.jit(jax.grad(reference_loss))(params), atol=1e-6)
    if jax.default_backend() == "cpu":
        assert compiled.memory_analysis().temp_size_in_bytes < y.size * 3000 * 4 / 4
