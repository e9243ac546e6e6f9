"""The dense, dropout and normalization functions, and the weight initializers."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads

import jaxnn
from tests.support import KEY, close


def numpy_normalize(x, axis):
    x = np.float64(x)
    return (x - x.mean(axis, keepdims=True)) / np.sqrt(x.var(axis, keepdims=True) + 1e-5)


def test_dense_acts_on_the_last_axis(rng):
    params, x = {"weight": rng.normal(size=(3, 2)), "bias": [1, 2]}, rng.normal(size=(4, 5, 3))
    close(jaxnn.dense(params, x), x @ params["weight"] + [1, 2], atol=1e-6)
    close(jax.vmap(partial(jaxnn.dense, params))(x), x @ params["weight"] + [1, 2], atol=1e-6)


def test_dense_does_not_overflow_8_bit_integers():
    assert jaxnn.dense({"weight": np.uint8([[2]])}, np.uint8([[200]])) == 400


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"weight": np.ones((2, 2))}, "2 features"),
        ({"weight": np.ones((3, 2)), "bias": np.ones(1)}, "bias must have shape"),
        ({"weight": np.ones((3, 2)), "biases": np.ones(2)}, "biases"),
    ],
)
def test_dense_rejects_params_with_wrong_shapes_or_keys(params, message):
    with pytest.raises(ValueError, match=message):
        jaxnn.dense(params, np.ones((4, 3)))


@pytest.mark.parametrize(
    ("name", "mean", "variance"),
    [
        ("he_normal", 0, 2 / 200),
        ("he_uniform", 0, 2 / 200),
        ("glorot_normal", 0, 2 / 300),
        ("glorot_uniform", 0, 2 / 300),
        ("lecun_normal", 0, 1 / 200),
        ("small_uniform", 0.005, 1e-4 / 12),
        ("small_normal", 0, 1e-4),
    ],
)
def test_initializers_have_the_expected_mean_and_variance(name, mean, variance):
    params = jax.device_get(jaxnn.init_dense(KEY, 200, 100, weight_init=name))
    close(params["weight"].var(), variance, rtol=0.05)
    close(params["weight"].mean(), mean, atol=0.03 * variance**0.5)
    assert not params["bias"].any()


def test_the_default_dtype_follows_x64(x64):
    assert jaxnn.init_dense(KEY, 2, 3)["weight"].dtype == np.float64


def test_dropout_drops_the_given_fraction_and_scales_the_rest():
    y = np.asarray(jaxnn.dropout(KEY, np.full(20_000, 3.0), 0.25))
    assert set(y) == {0, 4}
    close((y == 0).mean(), 0.25, atol=0.01)


def test_a_traced_bad_dropout_rate_gives_nan():
    assert np.isnan(jax.jit(jaxnn.dropout)(KEY, jnp.ones(4), 1.5)).all()


@pytest.mark.parametrize("offset", [0, 1e4, -3e6])
def test_norms_stay_precise_with_a_large_offset(rng, offset):
    x = np.float32(offset + 4 * rng.normal(size=(6, 5)))
    params, state = {"scale": np.full(5, 2.0), "bias": np.ones(5)}, jaxnn.init_batch_norm(5)[1]
    close(jaxnn.layer_norm(params, x), 2 * numpy_normalize(x, 1) + 1, atol=1e-5)
    y, new_state = jaxnn.batch_norm(params, state, x, training=True, momentum=0.75)
    close(y, 2 * numpy_normalize(x, 0) + 1, atol=1e-5)
    close(new_state, {"mean": np.float64(x).mean(0) / 4, "var": 0.75 + np.float64(x).var(0) / 4})


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
def test_norms_sum_in_float32(dtype):
    x = np.tile(np.array([-300, 300], dtype), 500)
    params = jax.tree.map(lambda a: a.astype(dtype), jaxnn.init_layer_norm(1000))
    y = jaxnn.layer_norm(params, x)
    assert y.dtype == dtype
    close(y, np.tile([-1, 1], 500))


def test_batch_norm_uses_its_running_statistics_in_inference():
    state = {"mean": [1.0], "var": [4.0]}
    y, new_state = jaxnn.batch_norm(jaxnn.init_layer_norm(1), state, [[5.0]], training=False, eps=0)
    assert y == 2 and new_state is state


def test_batch_norm_ignores_masked_rows(rng):
    (params, state), x = jaxnn.init_batch_norm(2), rng.normal(size=(5, 2))
    x[0] = np.nan
    norm = partial(jaxnn.batch_norm, state=state, x=x, training=True)
    y, new_state = norm(params, mask=[0, 1, 1, 1, 1])
    close((y[1:], new_state["mean"]), (numpy_normalize(x[1:], 0), 0.1 * x[1:].mean(0)), atol=1e-6)
    assert np.isfinite(
        jax.grad(lambda p: norm(p, mask=np.arange(5))[0].sum())(params)["scale"]
    ).all()
    close(norm(params, mask=np.zeros(5))[1], state, rtol=0)


@pytest.mark.slow
def test_layers_have_correct_first_and_second_derivatives(x64, rng):
    (norm, state), x = jaxnn.init_batch_norm(3), jnp.asarray(rng.normal(size=(4, 3)))

    @jax.jit
    def chain(dense, norm, x):
        x = jaxnn.layer_norm(norm, jaxnn.dense(dense, x))
        return jaxnn.dropout(KEY, jaxnn.batch_norm(norm, state, x, training=True)[0], 0.2)

    check_grads(chain, (jaxnn.init_dense(KEY, 3, 3), norm, x), order=2, eps=1e-6, rtol=1e-4)


@pytest.mark.optimized
@pytest.mark.parametrize("name", ["he_normal", "lecun_normal", "glorot_normal"])
@pytest.mark.breadth
@pytest.mark.slow
def test_initial_weights_are_exactly_those_of_the_jax_initializer(name):
    key = jax.random.key(3)
    for layer in (
        jaxnn.Dense(131, 127, weight_init=name),
        jaxnn.Conv(3, 5, (3, 2), weight_init=name),
    ):
        weight = layer.init(key)["weight"]
        np.testing.assert_array_equal(
            weight, getattr(jax.nn.initializers, name)()(key, weight.shape)
        )


def test_initializing_a_new_small_shape_compiles_nothing(compiles):
    key = jax.random.key(3)
    jaxnn.mlp([2, 3]).init(key)
    compiles.clear()
    jaxnn.mlp([7, 19, 23, 5]).init(key)
    assert not compiles
