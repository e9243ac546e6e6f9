"""Code that looks independent across rows or time steps, but whose results change if it is cut."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxnn
from jaxnn import Composite, Dense, Layer, Traits
from jaxnn._backend.cpu import rules as cpu_rules
from tests.support import KEY, close

X = np.linspace(-1, 2, 18, dtype="f4").reshape(9, 2)
Y = np.linspace(3, -3, 9, dtype="f4")[:, None]
PARAMS = {"w": np.array([[0.5], [-1.0]], "f4"), "table": np.arange(20, dtype="f4")[:, None]}
SGD = optax.sgd(0.1)


@pytest.fixture
def tiles_of(monkeypatch):
    return lambda rows: monkeypatch.setattr(cpu_rules, "inference_tile_size", lambda *_, **__: rows)


def fixed_noise(shape):
    return jax.random.normal(jax.random.key(1), shape)


BY_POSITION = {
    "slice": lambda p, x: p["table"][: len(x)],
    "dynamic_slice": lambda p, x: jax.lax.dynamic_slice_in_dim(p["table"], 2, len(x)),
    "gather": lambda p, x: p["table"][jnp.arange(len(x))],
    "fixed key": lambda p, x: fixed_noise((len(x), 1)),
}


@pytest.mark.parametrize("name", BY_POSITION)
def test_a_value_for_each_position_is_not_repeated_in_each_tile(name, tiles_of):
    def model(params, x):
        return x @ params["w"] + BY_POSITION[name](params, x)

    tiles_of(4)
    close(jaxnn.predict(model, PARAMS, X), model(jax.tree.map(jnp.asarray, PARAMS), X))
    options = {"key": KEY, "epochs": 1, "loss": jaxnn.squared_error, "micro_batch_size": 4}
    with pytest.raises(ValueError, match="neither declared nor proven"):
        jaxnn.fit(model, PARAMS, X, Y, **options)


@pytest.mark.parametrize("model", [Dense(2, 1), jaxnn.mlp([2, 1])])
def test_a_loss_with_a_fixed_key_sees_the_full_batch(model, tiles_of):
    def loss(outputs, y):
        return jnp.square(outputs + fixed_noise(y.shape) - y)[:, 0]

    tiles_of(4)
    params = model.init(KEY)
    expected = loss(model.apply(params, X), Y).mean()
    close(jaxnn.evaluate(model, params, X, Y, loss=loss)["loss"], expected)


class Noisy(Layer):
    is_fixed: bool

    def forward(self, params, state, x, context):
        key = jax.random.key(1) if self.is_fixed else jax.random.split(context.key)[1]
        return x + jax.random.normal(key, x.shape), state


@pytest.mark.slow
def test_noise_from_the_contexts_key_may_be_split_even_inside_a_repeat():
    model = jaxnn.Sequential([jaxnn.Repeat(Noisy(False), 2), Dense(2, 1)])
    options = {"key": KEY, "epochs": 1, "loss": jaxnn.squared_error, "micro_batch_size": 4}
    plan = jaxnn.fit(model, model.init(KEY), X, Y, **options).plan
    assert plan.choices["tiles"][0] == "4 of 9 rows at a time"


class LongOrShort(Layer):
    def forward(self, params, state, x, context):
        return (x if x.shape[1] == 1 else 2 * x), state


@pytest.mark.parametrize("layer", [Noisy(True), LongOrShort()])
def test_advance_rejects_code_that_depends_on_how_the_sequence_is_cut(layer):
    with pytest.raises(ValueError, match="not proven"):
        jaxnn.advance(layer, {}, X[:, :1, None])


@pytest.mark.breadth
@pytest.mark.parametrize("micro_batch_size", [1, 2, 4, 8])
@pytest.mark.parametrize("branches_in", ["model", "loss"])
def test_code_that_branches_on_a_single_row_gives_the_full_batchs_result(
    branches_in, micro_batch_size
):
    def model(params, x):
        return x @ params["w"] * (3 if len(x) > 1 or branches_in == "loss" else 1)

    def loss(outputs, y):
        return jnp.square(outputs - y)[:, 0] * (2 if len(y) > 1 or branches_in == "model" else 1)

    value, grads = jax.value_and_grad(lambda p: loss(model(p, X), Y).mean())(PARAMS)
    options = {"optimizer": SGD, "loss": loss, "micro_batch_size": micro_batch_size}
    run = jaxnn.fit(model, PARAMS, X, Y, key=KEY, epochs=1, **options)
    close((run.history["loss"][0], run.params["w"]), (value, PARAMS["w"] - 0.1 * grads["w"]))


@pytest.mark.parametrize("threshold", [1, 2])
@pytest.mark.slow
def test_a_short_last_batch_gets_a_proof_of_its_own(threshold):
    def model(params, x):
        return x @ params["w"] * (3 if len(x) > threshold else 1)

    x, y = np.resize(X, (13 + threshold - 1, 2)), np.resize(Y, (13 + threshold - 1, 1))
    options = {"key": KEY, "epochs": 1, "batch_size": 8, "loss": jaxnn.squared_error}
    expected = jaxnn.fit(model, PARAMS, x, y, **options)
    run = jaxnn.fit(model, PARAMS, x, y, micro_batch_size=4, **options)
    close((run.params, run.history), (expected.params, expected.history))


def test_predict_never_gives_a_single_row_to_code_that_treats_it_differently(tiles_of):
    tiles_of(1)
    close(jaxnn.predict(lambda p, x: x * (3 if len(x) > 1 else 1), {}, X), 3 * X)


class Logging(Composite):
    summarize: object

    def parts(self):
        return {"dense": Dense(2, 2)}

    def traits(self):
        return Traits()

    def call(self, run, x):
        h = run("dense", x)
        run.log("summary", self.summarize(h))
        return h


def fit_logging(summarize, **options):
    model = jaxnn.Sequential([jaxnn.Repeat(Logging(summarize), 2), Dense(2, 1)])
    options |= {"key": KEY, "epochs": 1, "loss": jaxnn.squared_error}
    return jaxnn.fit(model, model.init(KEY), X, Y, **options).history["summary"]


@pytest.mark.parametrize(
    "summarize", [jnp.max, jnp.std, jnp.sum, lambda h: h.mean() ** 2, lambda h: h[0]]
)
@pytest.mark.breadth
def test_a_log_that_is_no_mean_over_the_rows_raises_with_micro_batches(summarize):
    with pytest.raises(ValueError, match="'summary' is not proven to be a mean"):
        fit_logging(summarize, micro_batch_size=3)


@pytest.mark.parametrize("micro_batch_size", [4, 1, 5])
@pytest.mark.parametrize(
    "summarize", [jnp.mean, lambda h: (h > 0).mean(0), lambda h: 2 * h.max(1).sum() / len(h)]
)
@pytest.mark.slow
def test_a_logged_mean_is_that_of_the_full_batch(summarize, micro_batch_size):
    close(fit_logging(summarize, micro_batch_size=micro_batch_size), fit_logging(summarize))
