"""Tests training with optax optimizers that need special handling."""

import gc
import weakref
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxnn
from jaxnn import Dense
from tests.support import (
    KEY,
    assert_identical,
    close,
    dropout_batch_norm_model,
    problem,
    random_params,
)

MODEL, PARAMS, X, Y = problem()
fit = partial(jaxnn.fit, MODEL, PARAMS, X, Y, key=KEY)


def objective(params):
    return optax.softmax_cross_entropy_with_integer_labels(MODEL.apply(params, X), Y).mean()


def manual_loop(optimizer, steps, extras):
    @jax.jit
    def step(params, state):
        value, grad = jax.value_and_grad(objective)(params)
        given = {"value": value, "grad": grad, "value_fn": objective}
        updates, state = optimizer.update(grad, state, params, **{k: given[k] for k in extras})
        return optax.apply_updates(params, updates), state

    params_and_state = PARAMS, jax.tree.map(jnp.asarray, optimizer.init(PARAMS))
    for _ in range(steps):
        params_and_state = step(*params_and_state)
    return params_and_state


PLATEAU = optax.chain(optax.sgd(0.5), optax.contrib.reduce_on_plateau(patience=1, rtol=0.5))


@pytest.mark.parametrize(
    ("optimizer", "extras", "options"),
    [
        (optax.lbfgs(), ["value", "grad", "value_fn"], {"micro_batch_size": 25}),
        (optax.polyak_sgd(), ["value"], {}),
        (PLATEAU, ["value"], {}),
    ],
)
@pytest.mark.slow
def test_optimizers_get_their_extra_arguments(optimizer, extras, options):
    expected = manual_loop(optimizer, 4, extras)[0]
    close(fit(epochs=4, optimizer=optimizer, **options).params, expected, atol=1e-4)
    assert objective(expected) < objective(PARAMS)


@pytest.mark.slow
def test_the_result_has_the_optimizers_evaluation_params():
    schedule_free = optax.contrib.schedule_free_sgd(0.5)
    expected = optax.contrib.schedule_free_eval_params(*manual_loop(schedule_free, 5, [])[::-1])
    run = fit(epochs=5, optimizer=schedule_free, validation=(X, Y))
    close((run.params, run.history["val_loss"][-1]), (expected, objective(expected)), atol=1e-5)
    sam = optax.chain(optax.contrib.sam(optax.sgd(0.1), optax.sgd(0.5)))
    close(fit(epochs=3, optimizer=sam).params, manual_loop(sam, 2, [])[0], atol=1e-6)


@pytest.mark.slow
def test_an_optimizer_with_a_key_in_its_state_trains_and_resumes(tmp_path):
    train = partial(fit, optimizer=optax.noisy_sgd(0.1, key=jax.random.key(1)))
    train(epochs=2, checkpoint=tmp_path / "run")
    assert_identical(
        train(epochs=4, checkpoint=tmp_path / "run").train_state, train(epochs=4).train_state
    )


@pytest.mark.slow
def test_apply_if_finite_skips_a_batch_and_counts_it():
    x, optimizer = X.copy(), optax.apply_if_finite(optax.sgd(0.1), 3)
    x[7] = np.inf
    run = jaxnn.fit(MODEL, PARAMS, x, Y, key=KEY, epochs=3, batch_size=10, optimizer=optimizer)
    assert run.skipped == 3 and (np.diff(run.history["loss"]) < 0).all()
    # If every batch is skipped, the loss must not be reported as 0.
    with pytest.raises(FloatingPointError):
        jaxnn.fit(MODEL, PARAMS, x, Y, key=KEY, epochs=1, optimizer=optimizer)


def test_an_optimizers_own_error_comes_through():
    def update(*_, **__):
        raise TypeError("my own mistake")

    with pytest.raises(TypeError, match="my own mistake"):
        fit(epochs=1, optimizer=optax.GradientTransformation(lambda _: (), update))


@pytest.mark.slow
def test_the_compile_cache_eventually_releases_old_optimizers():
    # Without params, all these optimizers would have the same jaxpr and share one cache entry.
    watched, model = [], Dense(X.shape[1], X.shape[1])
    for i in range(14):
        optimizer = optax.sgd(0.1 + i / 100)
        watched.append(weakref.ref(optimizer.update))
        jaxnn.fit(
            model,
            random_params(model),
            X,
            X,
            key=KEY,
            epochs=1,
            optimizer=optimizer,
            loss=jaxnn.squared_error,
        )
    gc.collect()
    assert watched[0]() is None


def test_micro_batches_with_batch_norm_raise():
    model = dropout_batch_norm_model()
    with pytest.raises(ValueError, match=r"micro_batch_size cannot.*BatchNorm"):
        jaxnn.fit(model, random_params(model), X, Y, key=KEY, epochs=1, micro_batch_size=10)
