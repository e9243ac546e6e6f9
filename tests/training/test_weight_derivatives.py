"""A derivative with respect to the sample weights is right, or NaN at a weight of 0."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxnn
from jaxnn._engine.tiles import Tiling
from tests.support import KEY, close, with_plans

X, Y = np.array([[1.0], [2.0], [-1.0], [0.5]], "f4"), np.array([[1.0], [3.0], [0.0], [2.0]], "f4")
WEIGHTS, SGD = jnp.array([1.0, 2.0, 0.5, 3.0]), optax.sgd(0.5)
LINE = jaxnn.Dense(1, 1, use_bias=False)


class Penalized(jaxnn.Layer):
    def init(self, key):
        return {"weight": jnp.ones((1, 1))}

    def forward(self, params, state, x, context):
        y = x @ params["weight"]
        context.add_loss("size", y[:, 0] ** 4)
        return y, state


def two_terms(outputs, y):
    a, b = (outputs - y)[:, 0] ** 2, outputs[:, 0] ** 4
    return {"loss": a + b, "a": a, "b": b}


def step(weights, model=LINE, loss=jaxnn.squared_error, x=X, y=Y, start=0.5):
    old = jaxnn.init_train_state(model, {"weight": np.full((1, 1), start)}, SGD, key=KEY)
    new, _ = jaxnn.train_step(model, SGD, old, x, y, weights=weights, loss=loss)
    return new.params["weight"][0, 0]


def test_the_gradient_of_train_step_includes_the_division_by_the_total_weight():
    gradient = jax.grad(step)(jnp.ones(2), x=np.ones((2, 1)), y=[[1.0], [3.0]], start=0.0)
    close(gradient, np.array([-0.5, 0.5]))


@pytest.mark.parametrize("tiles", [None, 2])
@pytest.mark.parametrize("case", ["plain", "added loss", "terms"])
def test_train_step_has_the_derivative_of_a_hand_written_step(case, tiles):
    def by_hand(weights):
        def objective(w):
            a, b = (w * X - Y)[:, 0] ** 2, (w * X[:, 0]) ** 4
            second = {"plain": 0, "added loss": jnp.average(b, weights=weights), "terms": b.mean()}
            return jnp.average(a, weights=weights) + second[case]

        return 0.5 - 0.5 * jax.grad(objective)(0.5)

    function = {
        "plain": lambda w: step(w, loss=lambda *pair: jaxnn.squared_error(*pair)),
        "added loss": lambda w: step(w, model=Penalized()),
        "terms": lambda w: step({"a": w}, loss=two_terms),
    }[case]
    with with_plans(lambda plan, _: dataclasses.replace(plan, tiling=Tiling(tiles))):
        close(jax.grad(function)(WEIGHTS), jax.grad(by_hand)(WEIGHTS), atol=1e-6)


def own_loss(outputs, y):
    return (outputs - y)[:, 0] ** 2


def evaluate(weights):
    params = {"weight": np.zeros((1, 1))}
    return jaxnn.evaluate(LINE, params, X, Y, weights=weights, loss=jaxnn.squared_error)["loss"]


@pytest.mark.parametrize(
    ("function", "values"),
    [
        (lambda w: jaxnn.mean_loss(jaxnn.squared_error, 0 * Y, Y, weights=w), Y**2),
        (lambda w: jaxnn.mean_loss(own_loss, 0 * Y, Y, weights=w), Y**2),
        (evaluate, Y**2),
        (lambda w: step(w, start=0.0), X * Y),
        (lambda w: step({"a": w}, loss=two_terms, start=0.0), X * Y),
        (lambda w: jaxnn.accuracy(np.eye(4), np.array([0, 1, 0, 3]), weights=w), [1, 1, 0, 1]),
    ],
    ids=["mean_loss", "own loss", "evaluate", "train_step", "terms", "metric"],
)
def test_the_derivative_is_nan_at_a_weight_of_zero_and_right_elsewhere(function, values):
    weights, values = np.array([1.0, 0.0, 0.5, 3.0], "f4"), np.ravel(values)
    expected = (values - np.average(values, weights=weights)) / weights.sum()
    expected[1] = np.nan
    close(jax.grad(function)(jnp.asarray(weights)), expected, atol=1e-6, equal_nan=True)


def test_the_mixed_derivative_at_a_weight_of_zero_is_nan():
    def slope(weights):
        mean = lambda w: jaxnn.mean_loss(jaxnn.squared_error, w * X, Y, weights=weights)  # noqa: E731
        return jax.grad(mean)(0.5)

    assert np.isnan(jax.grad(slope)(WEIGHTS.at[1].set(0))).tolist() == [False, True, False, False]


def test_learned_weights_that_are_masked_by_where_keep_a_finite_gradient():
    def mean(weights):
        weights = jnp.where(np.array([True, False, True]), weights, 0)
        return jaxnn.mean_loss(jaxnn.squared_error, [1.0, np.nan, 3.0], [0, 0, 0], weights=weights)

    close(jax.grad(mean)(jnp.ones(3)), np.array([-2.0, 0.0, 2.0]))
