"""A function of `x` is a layer, in every container and with every feature."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxnn
from jaxnn import Activation, Dense, Sequential
from tests.support import assert_identical, close, sequences

KEY = jax.random.key(0)
X = np.random.default_rng(0).standard_normal((6, 2), np.float32)


def double(h):
    return 2 * h


class Gated(jaxnn.Composite):
    def parts(self):
        return {"dense": Dense(2, 2), "gate": jax.nn.sigmoid, "double": lambda h: 2 * h}

    def call(self, run, x):
        return run("double", run("gate", run("dense", x)))


class ByContext(jaxnn.Layer):
    def parts(self):
        return {"double": double}

    def forward(self, params, state, x, context):
        return context.run("double", self.parts()["double"], {}, {}, x)[0], state


@pytest.mark.parametrize(
    ("function", "layer"),
    [
        (jaxnn.relu, Activation("relu")),
        (jnp.tanh, Activation("tanh")),
        (jax.nn.swish, Activation("silu")),
        (jax.nn.mish, Activation("mish")),
        (
            functools.partial(jax.nn.gelu, approximate=False),
            Activation("gelu", options={"approximate": False}),
        ),
    ],
)
def test_known_activations_become_named_layers(function, layer):
    assert Sequential([function]) == Sequential([layer])
    assert jaxnn.mlp([2, 3, 1], activation=function).layers[1] == layer


@pytest.mark.breadth
@pytest.mark.parametrize(
    ("model", "factor"),
    [
        (Sequential({"double": double}), 2),
        (jaxnn.Parallel([double, lambda h: h], merge="add"), 3),
        (jaxnn.Residual(double), 3),
        (jaxnn.Repeat(double, 3), 8),
        (jaxnn.Ensemble(double, 2), 2),
        (jaxnn.Remat(double), 2),
        (jaxnn.Frozen(double), 2),
        (jaxnn.Experts(double, 2, 3), 2),
        (ByContext(), 2),
    ],
    ids=repr,
)
def test_every_container_takes_a_function(model, factor):
    close(model.apply(model.init(KEY), X), factor * X)
    close(jaxnn.predict(model, model.init(KEY), X), factor * X)


def test_a_model_with_known_functions_is_saved_and_one_with_others_is_refused(tmp_path):
    model = Sequential([Dense(2, 4), jax.nn.glu, jax.nn.mish, jaxnn.softmax])
    jaxnn.save(tmp_path / "model", model, model.init(KEY))
    assert jaxnn.load(tmp_path / "model").model == model
    lecun = Dense(2, 4, weight_init=jax.nn.initializers.lecun_uniform())
    for model in (Sequential([Dense(2, 4), double]), lecun):
        with pytest.raises(TypeError, match="cannot be saved"):
            jaxnn.save(tmp_path / "other", model, model.init(KEY))
    assert not (tmp_path / "other").exists()


def test_a_function_that_mixes_rows_gets_the_whole_batch():
    x = np.arange(300_000, dtype=np.float32)[:, None]
    close(jaxnn.predict(Sequential([lambda h: h - h.max()]), [{}], x), x - x.max())


def test_a_function_that_mixes_time_steps_never_sees_the_padding():
    x = sequences()
    pooled = Sequential([double, functools.partial(jaxnn.global_pool, kind="mean")])
    close(pooled.apply([{}, {}], x), 2 * jaxnn.global_pool(x, "mean"))
    with pytest.raises((TypeError, AttributeError), match="Padded"):
        Sequential([lambda h: jnp.flip(h, 1)]).apply([{}], x)


def test_evaluate_sees_the_current_value_of_what_a_function_reads():
    factors = [1.0]
    model = Sequential([lambda h: factors[0] * h])
    for factors[0] in (1.0, 3.0):
        loss = jaxnn.evaluate(model, [{}], X, 0 * X, loss=jaxnn.squared_error)["loss"]
        close(loss, np.mean((factors[0] * X) ** 2))


@pytest.mark.slow
def test_training_equals_that_of_the_same_layer_written_as_a_class():
    class Double(jaxnn.Layer):
        def forward(self, params, state, x, context):
            return 2 * x, state

    def train(*layers):
        model = Sequential([Dense(2, 3), *layers])
        options = {"key": KEY, "epochs": 2, "optimizer": optax.sgd(0.1)}
        return jaxnn.fit(model, model.init(KEY), X, np.arange(6) % 3, **options).params[0]

    assert_identical(train(double, jax.nn.softmax), train(Double(), Activation("softmax")))


@pytest.mark.slow
def test_generation_runs_a_function_of_each_step_and_refuses_one_that_looks_ahead():
    def build(function):
        return Sequential([jaxnn.Embedding(5, 2), function, Dense(2, 5)])

    params, ids = build(double).init(KEY), np.array([[1, 2, 3]])
    close(jaxnn.advance(build(double), params, ids)[0], build(double).apply(params, ids))
    with pytest.raises(ValueError, match=r"time steps|causal"):
        jaxnn.advance(build(lambda h: h - h.mean(1, keepdims=True)), params, ids)


@pytest.mark.slow
def test_parts_can_edit_a_model_whose_parts_makes_a_new_lambda_each_time():
    params = Gated().init(KEY)
    gates = jax.nn.sigmoid(jaxnn.dense(params["dense"], X))
    close(Gated().apply(params, X), 2 * gates)
    model, new_params, _ = jaxnn.parts.replace(Gated(), params, "double", lambda _: jnp.negative)
    close(model.apply(new_params, X), -gates)
    adapted, _ = jaxnn.parts.add_lora(Gated(), params, "dense", rank=1, key=KEY)
    assert "lambda" not in repr(adapted)  # So it can be saved.
    close(jaxnn.parts.capture(Gated(), params, X, "double")[1]["double"], 2 * gates)


def test_what_is_no_layer_is_refused():
    with pytest.raises(TypeError, match=r"class Flatten. Did you mean to call it"):
        Sequential([jaxnn.Flatten])
    with pytest.raises(TypeError, match="or a function of x"):
        Sequential(["relu"])
    with pytest.raises(TypeError, match="would not be trained"):
        Sequential([jax.tree_util.Partial(jnp.add, np.ones(2))])
    with pytest.raises(ValueError, match="glu halves"):
        Activation("glu").apply({}, np.ones((2, 3)))


@pytest.mark.breadth
@pytest.mark.parametrize(
    "make",
    [
        functools.partial(Dense, 2, 3),
        functools.partial(jaxnn.Conv, 2, 3, (2,)),
        functools.partial(jaxnn.ConvTranspose, 2, 3, (2,)),
        functools.partial(jaxnn.Embedding, 2, 3),
        functools.partial(jaxnn.LSTM, 2, 3),
        functools.partial(jaxnn.Attention, 2, 1),
        functools.partial(jaxnn.transformer, 3, 2, 1, 1),
    ],
)
def test_an_initializer_may_be_a_function(make):
    by_function = make(weight_init=jax.nn.initializers.he_uniform()).init(KEY)
    assert_identical(by_function, make(weight_init="he_uniform").init(KEY))


def test_an_initializer_must_return_weights_of_the_right_shape():
    with pytest.raises(TypeError, match="Call it"):
        jaxnn.init_dense(KEY, 2, 3, weight_init=jax.nn.initializers.he_normal)
    with pytest.raises(ValueError, match=r"must have shape \(2, 3\)"):
        jaxnn.init_dense(KEY, 2, 3, weight_init=lambda key, shape, dtype: jnp.ones(3))
