"""Tests the gradients of layers: under `grad` and `vmap` in either order, and in 16 bits.

Gradients in 16 bits must be summed in float32. See "Gradients" and "Precision" in docs/numerics.md.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxnn
from jaxnn import Conv, Dense, LowPrecision, Sequential
from tests.support import KEY, close, random_params
from tests.user_layers import Gain, wired

SGD = optax.sgd(1.0)


def params_and_apply(layer):
    return random_params(layer), lambda params, x: layer.apply(params, x)


def cross_entropy(params, x):
    return jaxnn.softmax_cross_entropy(x * params["gain"], np.arange(9).reshape(3, 3) % 3)


# Each case builds `(params, function)` for code that has a `custom_jvp`. All sizes are 3, so that a
# misplaced axis gives wrong values instead of a shape error.
CUSTOM_JVP_CASES = {
    "conv": lambda: params_and_apply(Conv(3, 3, (3,))),
    "depthwise": lambda: params_and_apply(Conv(3, 3, (3,), groups=3)),
    "max pool": lambda: params_and_apply(Sequential([Dense(3, 3), jaxnn.MaxPool((1,))])),
    "overlapping": lambda: params_and_apply(
        Sequential([Dense(3, 3), jaxnn.MaxPool(2, stride=1, padding="same")])
    ),
    "lstm": lambda: params_and_apply(jaxnn.LSTM(3, 3)),
    "gru": lambda: params_and_apply(jaxnn.GRU(3, 3, reverse=True)),
    "loss": lambda: ({"gain": np.ones((1, 1, 3), "f4")}, cross_entropy),
    "gradient of the loss": lambda: (
        {"gain": np.ones((1, 1, 3), "f4")},
        jax.grad(lambda params, x: cross_entropy(params, x).sum(), 1),
    ),
    "float16": lambda: params_and_apply(LowPrecision(Dense(3, 3), dtype="float16")),
    "16-bit table": lambda: (
        {"weight": np.eye(3, dtype="f4")},
        lambda p, x: (
            x * jaxnn.embedding({"weight": p["weight"].astype("f2")}, np.eye(3, dtype=int))
        ),
    ),
}
# The `in_axes` of `vmap`, for `(params, x)`.
AXES = [(0, None), (-1, 1), (None, 0), (None, 1), (None, 2), (None, 3)]


@pytest.mark.breadth
@pytest.mark.parametrize("name", CUSTOM_JVP_CASES)
@pytest.mark.slow
def test_grad_and_vmap_in_both_orders_equal_a_loop(name, rng):
    params, function = CUSTOM_JVP_CASES[name]()
    param_sets = [jax.tree.map(lambda a, i=i: a * np.float32(1 + i / 2), params) for i in range(3)]
    xs, probes = rng.normal(size=(2, 3, 3, 3, 3)).astype("f4")

    def score(y, probe):
        return (jnp.sin(y) * probe[(0,) * (3 - y.ndim)]).sum()

    def objective(params, x, probe):
        return score(function(params, x), probe)

    def stack(trees, axis):
        return trees[0] if axis is None else jax.tree.map(lambda *a: np.stack(a, axis), *trees)

    value_and_grad = jax.jit(jax.value_and_grad(objective, (0, 1)))
    for axes in AXES:
        params_axis, x_axis = axes
        values, grads = [], []
        for i, probe in enumerate(probes):
            params_i = param_sets[0 if params_axis is None else i]
            value, grad = value_and_grad(params_i, xs[0 if x_axis is None else i], probe)
            values.append(value)
            grads.append(grad)
        arguments = stack(param_sets, params_axis), stack(xs, x_axis)

        @jax.jit
        def both_orders(params, x, axes=axes):
            def total(params, x):
                return jax.vmap(score)(jax.vmap(function, axes)(params, x), probes).sum()

            vmap_of_grad = jax.vmap(jax.grad(objective, (0, 1)), (*axes, 0))(params, x, probes)
            return jax.value_and_grad(total, (0, 1))(params, x), vmap_of_grad

        (value, grad_of_vmap), vmap_of_grad = both_orders(*arguments)
        tolerance = 0.03 if "16" in name else 1e-4
        close(vmap_of_grad, stack(grads, 0), atol=tolerance)
        # An argument that is not mapped gets the sum of the gradients from the loop.
        expected = [
            jax.tree.map(lambda *a: sum(a), *arg_grads) if axis is None else stack(arg_grads, axis)
            for arg_grads, axis in zip(zip(*grads, strict=True), axes, strict=True)
        ]
        close((value, list(grad_of_vmap)), (sum(values), expected), atol=tolerance)


@pytest.mark.breadth
@pytest.mark.parametrize("steps", [4, 7])
def test_an_ensemble_of_cnns_has_the_same_loss_in_fit_and_evaluate(steps, rng):
    member = Sequential([Conv(2, 4, (3,)), jaxnn.GlobalPool("mean"), Dense(4, 3)])
    model, x, y = jaxnn.Ensemble(member, 4), rng.normal(size=(4, steps, 2)), np.arange(4) % 3
    params = random_params(model)
    run = jaxnn.fit(model, params, x, y, key=KEY, epochs=1)
    close(run.history["loss"][0], jaxnn.evaluate(model, params, x, y)["loss"])


class Recurrent(jaxnn.Layer):
    """A custom layer whose gradients are sums over a `scan` and over a table lookup."""

    def init(self, key):
        return {"weight": jnp.eye(4), "table": jnp.ones((2, 4))}

    def forward(self, params, state, x, context):
        def step(h, x):
            h = jnp.tanh(h @ params["weight"] + x)
            return h, h

        x = x + jax.checkpoint(lambda table: table[np.zeros(x.shape[:2], int)])(params["table"])
        return jax.lax.scan(step, x[:, 0], x.swapaxes(0, 1))[1].swapaxes(0, 1), state


# Layers whose param gradients are sums of many terms, which would saturate in 16 bits.
LONG_SUM_LAYERS = {
    "dense": Dense(4, 4),
    "conv": Conv(4, 4, (3,)),
    "depthwise": Conv(4, 4, (3,), groups=4),
    "transposed": jaxnn.ConvTranspose(4, 4, (3,)),
    "attention": jaxnn.Attention(4, 2, causal=True),
    "positions": jaxnn.PositionEmbedding(1024, 4),
    "lstm": jaxnn.LSTM(4, 4),
    "custom gain": Gain(4),
    "custom loop": Recurrent(),
    "custom broadcast": wired(
        lambda run, x: run("a", x) + run("b", x[:1, :1]), a=Dense(4, 4), b=Dense(4, 4)
    ),
}


@pytest.mark.breadth
@pytest.mark.parametrize("name", LONG_SUM_LAYERS)
def test_a_16_bit_gradient_over_many_steps_is_within_rounding_of_float32s(name, rng):
    layer = LONG_SUM_LAYERS[name]
    shape = (1024, 4, 4) if name == "positions" else (8, 1024, 4)
    params, x = random_params(layer), (1 + rng.random(shape)).astype("f4")

    def gradient(model):
        return jax.jit(jax.grad(lambda p: model.apply(p, x).mean()))(params)

    low_precision, float32 = (
        jax.tree.leaves(gradient(model)) for model in (LowPrecision(layer), layer)
    )
    largest = max(abs(leaf).max() for leaf in float32)
    for a, b in zip(low_precision, float32, strict=True):
        close(a, b, atol=0.03 * abs(b).max() + 0.003 * largest)


def step_from_zeros(model, x, y, **options):
    params = jax.tree.map(np.zeros_like, random_params(model))
    start = jaxnn.init_train_state(model, params, SGD, key=KEY)
    return jaxnn.train_step(model, SGD, start, x, y, **options)[0].params


def test_a_bias_sums_its_gradient_over_every_pixel():
    x, y = np.zeros((32, 28, 28, 1)), np.zeros((32, 28, 28), int)
    close(step_from_zeros(LowPrecision(Conv(1, 2, (1, 1))), x, y)["bias"], [0.5, -0.5], rtol=0.01)


def test_small_gradients_do_not_vanish_in_float16():
    model, x = LowPrecision(Conv(1, 2, (1, 1)), dtype="float16"), np.zeros((8, 128, 128, 1))
    y = np.full((8, 128, 128, 2), 0.002)
    close(step_from_zeros(model, x, y, loss=jaxnn.squared_error)["bias"], 0.002, rtol=0.01)


def test_integer_features_stay_distinct_in_16_bits():
    model, x = LowPrecision(Dense(1, 1, use_bias=False)), np.arange(996, 1000)[:, None]
    assert model.apply({"weight": np.ones((1, 1))}, x).tolist() == x.tolist()


def test_using_one_array_for_two_trainable_params_warns():
    first = random_params(Dense(2, 2))
    model = Sequential([Dense(2, 2)] * 2)
    for second in (first, {"weight": first["weight"].T, "bias": np.ones(2)}):
        with pytest.warns(UserWarning, match="0/weight and 1/weight are one array"):
            jaxnn.init_train_state(model, [first, second], SGD, key=KEY)
    with pytest.warns(UserWarning, match="one array"):
        jaxnn.fit(model, [first, first], np.ones((1, 2)), [0], key=KEY, epochs=1)
    half_frozen = Sequential([jaxnn.Frozen(Dense(2, 2)), Dense(2, 2)])
    assert jaxnn.init_train_state(half_frozen, [first, first], SGD, key=KEY).frozen == (0, 1)


def test_a_hidden_state_passed_as_running_statistics_raises():
    layer, start = jaxnn.LSTM(3, 4), (np.ones((2, 4)), np.ones((2, 4)))
    with pytest.raises(ValueError, match="would ignore the hidden state"):
        layer.forward(random_params(layer), start, np.ones((2, 5, 3)), jaxnn.Context())


def test_the_error_for_a_label_of_minus_100_suggests_weights():
    with pytest.raises(ValueError, match=r"labels\[1\] is -100, .*weights=y != -100"):
        jaxnn.softmax_cross_entropy(np.zeros((2, 3)), [0, -100])
