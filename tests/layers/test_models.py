"""Tests the basics of a model: its outputs, equality, error messages and random keys."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy.special import softmax

import jaxnn
from jaxnn import Activation, Context, Dense, Dropout, Flatten, Layer, Residual, Sequential
from tests.support import KEY, close, dropout_batch_norm_model, numpy_logits, numpy_metrics, problem


class Scale(Layer):
    factor: float

    def forward(self, params, state, x, context):
        return self.factor * x, state


class Shift(Layer):
    factor: float

    def forward(self, params, state, x, context):
        return self.factor + x, state


def test_mlp_and_its_layer_outputs_match_numpy():
    model, params, x, _ = problem(output="softmax")
    outputs, logits = jaxnn.layer_outputs(model, params, x), numpy_logits(params, x)
    assert len(outputs) == len(params) == 4 and params[1] == {}
    close((outputs[2], model.apply(params, x)), (logits, softmax(logits, axis=1)), atol=1e-6)


def test_an_untrained_mlp_scores_at_chance_and_matches_numpy():
    model = jaxnn.mlp([2, 4, 4, 3], output="softmax", weight_init="small_uniform")
    for key in jax.random.split(KEY, 20):
        (x, y), params = jaxnn.datasets.spiral(key), model.init(key)
        found = jaxnn.evaluate(model, params, x, y)
        close(model.apply(params, x), 1 / 3, atol=1e-4)
        close(found["loss"], 1.0986, atol=1e-4)
        close(found, numpy_metrics(numpy_logits(params, x), y))
        assert 0.25 < found["accuracy"] < 0.42


def test_ten_optax_steps_lower_the_loss():
    model, params, x, y = problem()
    optimizer, losses = optax.adam(0.05), []
    state = optimizer.init(params)
    loss_and_grads = jax.jit(
        jax.value_and_grad(lambda p: jaxnn.softmax_cross_entropy(model.apply(p, x), y).mean())
    )
    for _ in range(10):
        loss, grads = loss_and_grads(params)
        updates, state = optimizer.update(grads, state)
        params, losses = optax.apply_updates(params, updates), [*losses, loss]
    assert losses[-1] < 0.7 * losses[0]


def test_an_equal_model_does_not_recompile(compiles):
    model, params, x, _ = problem()
    run = jax.jit(lambda model, params, x: model.apply(params, x))
    run(model, params, x), model.apply(params, x)
    compiles.clear()
    for equal in (jaxnn.mlp([3, 8, 4]), pickle.loads(pickle.dumps(model))):
        run(equal, params, x), equal.apply(params, x)
    assert not compiles


def test_layers_of_different_types_or_fields_do_not_share_compiled_code():
    assert [layer.apply({}, 3.0) for layer in (Scale(2.0), Shift(2.0), Scale(4.0))] == [6, 5, 12]
    assert Scale(1) != Scale(1.0)


def test_a_custom_init_or_a_mutable_field_raises():
    with pytest.raises(TypeError, match="must not define __init__"):
        type("Own", (Layer,), {"__init__": lambda self: None})
    for mutable in ([1], {"a": 1}, np.ones(2), ([1],)):
        with pytest.raises(TypeError, match="must be immutable"):
            Scale(mutable)
    with pytest.raises(AttributeError):
        Scale(1.0).factor = 2


def test_errors_name_the_layer():
    model, params, x, _ = problem()
    with pytest.raises(ValueError, match=r"layer 0, Dense\(3, 8\).*3 features"):
        model.apply(params, x[:, :2])
    with pytest.raises(ValueError, match=r"layer 2: Dense\(8, 4\) needs params"):
        model.apply([*params[:2], {"weight": np.ones((8, 5)), "bias": np.ones(5)}], x)
    with pytest.raises(ValueError, match="list of 3 entries"):
        model.apply(params[::2], x)


def test_running_statistics_must_be_passed(tmp_path):
    model, params, x, y = problem(model=dropout_batch_norm_model())
    for call in (
        lambda: model.apply(params, x),
        lambda: jaxnn.predict(model, params, x),
        lambda: jaxnn.evaluate(model, params, x, y),
        lambda: jaxnn.save(tmp_path / "model", model, params),
    ):
        with pytest.raises(ValueError, match="needs state="):
            call()


def test_each_layer_has_its_own_randomness():
    first, second = Sequential([Dense(4, 4)] * 2).init(KEY)
    assert not np.allclose(first["weight"], second["weight"])
    twice, context = Sequential([Dropout(0.5)] * 2), Context(key=KEY, training=True)
    y, _ = twice.forward([{}, {}], [{}, {}], jnp.ones(10_000), context)
    close((y > 0).mean(), 0.25, atol=0.02)
    assert twice.apply([{}, {}], [1.0]) == 1


def test_residual_flatten_and_custom_layers_compose():
    model = Sequential([Flatten(), Residual(Sequential([Activation("relu"), Scale(2.0)]))])
    assert model.apply(model.init(KEY), [[[1.0], [-1.0]]]).tolist() == [[3, -1]]
    with pytest.raises(ValueError, match="must keep its input's shape"):
        Residual(Dense(2, 1)).apply(Dense(2, 1).init(KEY), np.ones((3, 2)))


def test_summary_counts_without_allocating():
    assert jaxnn.summary(jaxnn.mlp([10**6, 10**6])).split()[-1] == "1,000,001,000,000"


@pytest.mark.parametrize(
    "make",
    [
        lambda: Activation("rleu"),
        lambda: Activation("relu", options={"slope": 1}),
        lambda: Dense(0, 1),
        lambda: Dense(2.5, 1),
        lambda: Dense(2, 1, weight_init="he"),
        lambda: Dropout(1.0),
        lambda: Sequential(["relu"]),
        lambda: jaxnn.mlp([3]),
    ],
)
def test_invalid_arguments_raise_when_the_layer_is_constructed(make):
    with pytest.raises((ValueError, TypeError), match=r"but got|no option"):
        make()
