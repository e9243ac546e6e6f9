"""Options of dropout, norms and experts, and weight normalization of weights that start at zero."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxnn
from tests.support import assert_identical, close

KEY = jax.random.key(0)
X = np.random.default_rng(0).standard_normal((5, 4), np.float32)


def test_dropout_drops_whole_channels():
    x = np.ones((4, 3, 3, 8), np.float32)
    y = jaxnn.dropout(KEY, x, 0.5, shared_axes=(1, -2))
    assert np.all(y == y[:, :1, :1]) and set(np.unique(y)) == {0, 2}
    assert not np.all(y == y[:1]) and not np.all(y == y[..., :1])
    context = jaxnn.Context(key=KEY, training=True)
    assert_identical(jaxnn.Dropout(0.5, shared_axes=[1, 2]).forward({}, {}, x, context)[0], y)
    with pytest.raises(ValueError, match="shared_axes: axis 4"):
        jaxnn.dropout(KEY, x, 0.5, shared_axes=(4,))


@pytest.mark.slow
def test_rows_that_share_a_dropout_mask_are_not_split_into_tiles():
    model = jaxnn.Sequential([jaxnn.Dropout(0.5, shared_axes=(0,)), jaxnn.Dense(32, 1)])
    x, y = np.ones((100_000, 32), np.float32), np.ones((100_000, 1), np.float32)
    params = [{}, {"weight": jnp.zeros((32, 1)), "bias": jnp.zeros(1)}]
    options = {"epochs": 1, "batch_size": len(x), "loss": jaxnn.squared_error, "key": KEY}
    weight = jaxnn.fit(model, params, x, y, optimizer=optax.sgd(0.25), **options).params[1][
        "weight"
    ]
    assert set(np.round(np.ravel(weight), 2)) == {0, 1}


def test_norms_without_params_still_check_their_inputs():
    layer_norm = jaxnn.LayerNorm(4, use_scale=False, use_bias=False)
    rms_norm = jaxnn.RMSNorm(4, use_scale=False)
    assert layer_norm.init(KEY) == rms_norm.init(KEY) == {}
    centered = X - X.mean(1, keepdims=True)
    close(layer_norm.apply({}, X), centered / np.sqrt(X.var(1, keepdims=True) + 1e-5), atol=1e-6)
    close(rms_norm.apply({}, X), X / np.sqrt((X**2).mean(1, keepdims=True) + 1e-6))
    for layer in (layer_norm, rms_norm):
        with pytest.raises(ValueError, match="4 features"):
            layer.apply({}, X[:, :3])


@pytest.mark.slow
def test_the_router_of_a_single_expert_gets_a_gradient():
    layer = jaxnn.Experts(jaxnn.Dense(4, 4), 4, 3, top_k=1)
    params = layer.init(KEY)

    def by_hand(params):
        gates = jax.nn.softmax(X @ params["router"]["weight"])
        outputs = jnp.einsum("bi,bio->bo", X, params["experts"]["weight"][gates.argmax(1)])
        return (gates.max(1, keepdims=True) * outputs).sum()

    found = jax.grad(lambda params: layer.apply(params, X).sum())(params)["router"]["weight"]
    close(found, jax.grad(by_hand)(params)["router"]["weight"], atol=1e-5)
    assert abs(found).max() > 0.1


@pytest.mark.slow
def test_weight_norm_of_zeros_starts_at_zero_and_moves_smoothly():
    layer = jaxnn.WeightNorm(jaxnn.Dense(4, 2, weight_init="zeros", use_bias=False))
    gradient = jax.grad(lambda params: jnp.square(layer.apply(params, X) - 0.01).mean())
    params = layer.init(KEY)
    assert not layer.apply(params, X).any()
    stepped = jax.tree.map(lambda p, g: p - 1e-6 * g, params, gradient(params))
    assert 0 < abs(layer.apply(stepped, X)).max() < 1e-6
    # Here the layer is not continuous, so there is no gradient.
    singular = {"weight": jnp.zeros((4, 2)), "scale": jnp.ones(2)}
    assert not layer.apply(singular, X).any() and np.isnan(gradient(singular)["weight"]).all()
