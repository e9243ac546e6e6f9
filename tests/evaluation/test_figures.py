"""Results that are exact however the rows arrive, and outputs that are not what they seem."""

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

NOTHING = Sequential([])


@pytest.mark.parametrize("shape", [(40,), (40, 2)])
@pytest.mark.parametrize("offset", [0, 1e5])
@pytest.mark.slow
def test_regression_metrics_match_scikit_learn_on_every_route(rng, shape, offset):
    y = np.float32(offset + rng.normal(size=shape))
    x, w = np.float32(y + rng.normal(size=shape) / 2), rng.random(40) * (np.arange(40) > 8)
    given = {"y_true": np.float64(y), "y_pred": np.float64(x), "sample_weight": w}
    mse = sk.mean_squared_error(**given)
    right = {
        "loss": mse,
        "rmse": mse**0.5,
        "mae": sk.mean_absolute_error(**given),
        "r2": sk.r2_score(**given),
    }
    options, y[0] = {"loss": jaxnn.squared_error, "metrics": ["rmse", "mae", "r2"]}, np.nan
    mesh = Mesh(np.array(jax.devices("cpu")), ("rows",))
    close(jaxnn.evaluate(NOTHING, [], x, y, weights=w, batch_size=3, mesh=mesh, **options), right)
    stream = [(x[rows], y[rows], w[rows]) for rows in np.split(np.arange(40), [7, 8, 30])]
    close(jaxnn.evaluate_batches(NOTHING, [], stream, **options), right)


@pytest.mark.parametrize("rows", [41, 47, 55])
def test_all_right_is_exactly_1(rows):
    x, y = np.tile(np.float32([1, 0]), (rows, 1)), np.zeros(rows, int)
    assert jaxnn.accuracy(x, y) == jaxnn.evaluate(NOTHING, [], x, y)["accuracy"] == 1


def test_saturated_scores_raise_and_logits_keep_the_order():
    model, x, y = Activation("sigmoid"), np.float32([20, 21, 22, 23]), [0, 0, 1, 1]
    with pytest.raises(ValueError, match="logits=True"):
        jaxnn.roc_auc(jaxnn.predict(model, {}, x), y)
    assert jaxnn.roc_auc(jaxnn.predict(model, {}, x, logits=True), y) == 1


class Hiding(Layer):
    def forward(self, params, state, x, context):
        return Activation("softmax").forward(params, state, x, context)


HIDDEN = [
    Hiding(),
    lambda p, x: jaxnn.softmax(x),
    lambda p, x: jnp.exp(jaxnn.log_softmax(x)),
    jax.jit(lambda p, x: (jaxnn.softmax(x) + jaxnn.softmax(2 * x)) / 2),
    Repeat(Activation("softmax"), 2),
    lambda p, x: jnp.stack([jaxnn.softmax(x), jaxnn.softmax(2 * x)]).mean(axis=0),
    lambda p, x: jaxnn.softmax(x)[:, ::-1],
]


@pytest.mark.parametrize("model", HIDDEN)
def test_a_hidden_softmax_is_not_taken_for_logits_in_silence(model):
    x = np.float32([[0, 2]])
    with pytest.raises(ValueError, match="applied twice"):
        jaxnn.evaluate(model, {}, x, [0])
    assert jaxnn.evaluate(model, {}, x, [0], loss=jaxnn.categorical_cross_entropy)["loss"] > 0
    with pytest.raises(ValueError, match="cannot take the softmax off"):
        jaxnn.predict(model, {}, x, logits=True)


def test_a_softmax_within_the_model_is_no_final_one():
    found = jaxnn.evaluate(lambda p, x: jaxnn.softmax(x) * x, {}, np.float32([[0, 0]]), [0])
    close(found["loss"], np.log(2))


@pytest.mark.parametrize("wrap", [lambda loss: loss, partial])
@pytest.mark.parametrize(
    ("head", "loss", "y"),
    [
        ("softmax", optax.softmax_cross_entropy_with_integer_labels, [0]),
        ("sigmoid", optax.sigmoid_binary_cross_entropy, [[0.0, 1.0]]),
    ],
)
def test_an_optax_loss_of_logits_after_an_activation_raises(wrap, head, loss, y):
    with pytest.raises(ValueError, match="applied twice"):
        jaxnn.evaluate(Activation(head), {}, np.float32([[0, 10]]), y, loss=wrap(loss))


@pytest.mark.parametrize("wrap", [jax.jit, jax.checkpoint])
def test_tiles_are_sized_through_a_wrapper(on_cpu, wrap):
    def wide(params, x):
        return jnp.tanh(x @ params[0]) @ params[1]

    def largest_tile(model):
        params = np.zeros((2, 4096), "f4"), np.zeros((4096, 2), "f4")
        x, y = jax.ShapeDtypeStruct((10**6, 2), "f4"), jax.ShapeDtypeStruct((10**6,), "i4")
        program = jax.jit(partial(jaxnn.evaluate, model)).lower(params, x, y).compile()
        return program.memory_analysis().temp_size_in_bytes

    assert largest_tile(wrap(wide)) <= 1.1 * largest_tile(wide) < 2**31


@pytest.mark.parametrize("kind", ["mean", "max", "last"])
def test_a_softmax_that_is_pooled_over_padded_steps_is_no_logit(kind):
    model = jaxnn.Sequential([Activation("softmax"), jaxnn.GlobalPool(kind)])
    with pytest.raises(ValueError, match="applied twice"):
        jaxnn.evaluate(model, [{}, {}], jaxnn.pad([[[0.0, 1.0]] * 2, [[2.0, 1.0]]]), [0, 1])


def test_logits_that_a_sigmoid_caps_are_still_logits():
    found = jaxnn.evaluate(lambda p, x: 30 * jaxnn.sigmoid(x), {}, np.float32([[0, 0]]), [0])
    close(found["loss"], np.log(2))
