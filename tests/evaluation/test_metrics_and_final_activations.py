"""Metrics do not depend on how the data is batched, and a final softmax or sigmoid is detected."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import Mesh
from sklearn import metrics as sk

import jaxnn
from jaxnn import Activation, Layer, Repeat, Sequential
from tests.support import close

IDENTITY = Sequential([])


@pytest.mark.parametrize("shape", [(40,), (40, 2)])
@pytest.mark.parametrize("offset", [0, 1e5])
@pytest.mark.slow
def test_regression_metrics_match_scikit_learn_on_a_mesh_and_in_batches(rng, shape, offset):
    y = np.float32(offset + rng.normal(size=shape))
    x, w = np.float32(y + rng.normal(size=shape) / 2), rng.random(40) * (np.arange(40) > 8)
    given = {"y_true": np.float64(y), "y_pred": np.float64(x), "sample_weight": w}
    mse = sk.mean_squared_error(**given)
    expected = {
        "loss": mse,
        "rmse": mse**0.5,
        "mae": sk.mean_absolute_error(**given),
        "r2": sk.r2_score(**given),
    }
    options, y[0] = {"loss": jaxnn.squared_error, "metrics": ["rmse", "mae", "r2"]}, np.nan
    mesh = Mesh(np.array(jax.devices("cpu")), ("rows",))
    close(
        jaxnn.evaluate(IDENTITY, [], x, y, weights=w, batch_size=3, mesh=mesh, **options), expected
    )
    stream = [(x[rows], y[rows], w[rows]) for rows in np.split(np.arange(40), [7, 8, 30])]
    close(jaxnn.evaluate_batches(IDENTITY, [], stream, **options), expected)


@pytest.mark.parametrize("rows", [41, 47, 55])
def test_accuracy_is_exactly_1_if_all_predictions_are_correct(rows):
    x, y = np.tile(np.float32([1, 0]), (rows, 1)), np.zeros(rows, int)
    assert jaxnn.accuracy(x, y) == jaxnn.evaluate(IDENTITY, [], x, y)["accuracy"] == 1


def test_saturated_scores_raise_and_logits_keep_the_order():
    model, x, y = Activation("sigmoid"), np.float32([20, 21, 22, 23]), [0, 0, 1, 1]
    with pytest.raises(ValueError, match="logits=True"):
        jaxnn.roc_auc(jaxnn.predict(model, {}, x), y)
    assert jaxnn.roc_auc(jaxnn.predict(model, {}, x, logits=True), y) == 1


class InlineSoftmax(Layer):
    def forward(self, params, state, x, context):
        return Activation("softmax").forward(params, state, x, context)


MODELS_ENDING_IN_SOFTMAX = [
    InlineSoftmax(),
    lambda p, x: jaxnn.softmax(x),
    lambda p, x: jnp.exp(jaxnn.log_softmax(x)),
    jax.jit(lambda p, x: (jaxnn.softmax(x) + jaxnn.softmax(2 * x)) / 2),
    Repeat(Activation("softmax"), 2),
    lambda p, x: jnp.stack([jaxnn.softmax(x), jaxnn.softmax(2 * x)]).mean(axis=0),
    lambda p, x: jaxnn.softmax(x)[:, ::-1],
]


@pytest.mark.parametrize("model", MODELS_ENDING_IN_SOFTMAX)
def test_a_softmax_in_the_models_own_code_is_not_mistaken_for_logits(model):
    x = np.float32([[0, 2]])
    with pytest.raises(ValueError, match="applied twice"):
        jaxnn.evaluate(model, {}, x, [0])
    assert jaxnn.evaluate(model, {}, x, [0], loss=jaxnn.categorical_cross_entropy)["loss"] > 0
    with pytest.raises(ValueError, match="cannot remove the final softmax"):
        jaxnn.predict(model, {}, x, logits=True)


def test_a_softmax_in_the_middle_is_not_a_final_activation():
    actual = jaxnn.evaluate(lambda p, x: jaxnn.softmax(x) * x, {}, np.float32([[0, 0]]), [0])
    close(actual["loss"], np.log(2))


@pytest.mark.parametrize("wrap", [lambda loss: loss, partial])
@pytest.mark.parametrize(
    ("activation", "loss", "y"),
    [
        ("softmax", optax.softmax_cross_entropy_with_integer_labels, [0]),
        ("sigmoid", optax.sigmoid_binary_cross_entropy, [[0.0, 1.0]]),
    ],
)
def test_an_optax_loss_of_logits_after_an_activation_raises(wrap, activation, loss, y):
    with pytest.raises(ValueError, match="applied twice"):
        jaxnn.evaluate(Activation(activation), {}, np.float32([[0, 10]]), y, loss=wrap(loss))


@pytest.mark.parametrize("wrap", [jax.jit, jax.checkpoint])
def test_tiles_are_sized_through_a_wrapper(on_cpu, wrap):
    def wide(params, x):
        return jnp.tanh(x @ params[0]) @ params[1]

    def temporary_bytes(model):
        params = np.zeros((2, 4096), "f4"), np.zeros((4096, 2), "f4")
        x, y = jax.ShapeDtypeStruct((10**6, 2), "f4"), jax.ShapeDtypeStruct((10**6,), "i4")
        compiled = jax.jit(partial(jaxnn.evaluate, model)).lower(params, x, y).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    assert temporary_bytes(wrap(wide)) <= 1.1 * temporary_bytes(wide) < 2**31


@pytest.mark.parametrize("kind", ["mean", "max", "last"])
def test_a_softmax_pooled_over_padded_time_steps_is_still_detected(kind):
    model = jaxnn.Sequential([Activation("softmax"), jaxnn.GlobalPool(kind)])
    with pytest.raises(ValueError, match="applied twice"):
        jaxnn.evaluate(model, [{}, {}], jaxnn.pad([[[0.0, 1.0]] * 2, [[2.0, 1.0]]]), [0, 1])


def test_logits_that_a_sigmoid_caps_are_still_logits():
    actual = jaxnn.evaluate(lambda p, x: 30 * jaxnn.sigmoid(x), {}, np.float32([[0, 0]]), [0])
    close(actual["loss"], np.log(2))
