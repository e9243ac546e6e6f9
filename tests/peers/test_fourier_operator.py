"""A Fourier neural operator has complex weights between real layers."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxnn
from tests.support import KEY

WIDTH, MODES, POINTS = 4, 3, 16
X = np.random.default_rng(0).normal(size=(8, POINTS, 1)).astype("f4")
Y = (np.roll(X, 1, axis=1) + np.roll(X, 2, axis=1)) / 2


def spectral_convolution(weight, x):
    modes = jnp.einsum("bmi,mio->bmo", jnp.fft.rfft(x, axis=1)[:, :MODES], weight)
    return jnp.fft.irfft(modes, POINTS, axis=1)


class Spectral(jaxnn.Layer):
    def init(self, key):
        return {"weight": jax.random.normal(key, (MODES, WIDTH, WIDTH), jnp.complex64) / WIDTH}

    def traits(self):
        return jaxnn.Traits()

    def forward(self, params, state, x, context):
        return x + spectral_convolution(params["weight"], x), state


MODEL = jaxnn.Sequential(
    [jaxnn.Dense(1, WIDTH), Spectral(), jaxnn.Activation("tanh"), jaxnn.Dense(WIDTH, 1)]
)


def objective(params):
    lift, spectral, _, project = params
    h = X @ lift["weight"] + lift["bias"][None, None]
    h = jnp.tanh(h + spectral_convolution(spectral["weight"], h))
    error = ((h @ project["weight"] + project["bias"][None, None] - Y) ** 2).mean()
    penalty = sum((abs(layer["weight"]) ** 2).sum() for layer in (lift, spectral, project))
    return error + 1e-3 * penalty, error


@pytest.mark.parametrize("micro_batch_size", [None, 4])
def test_fit_trains_it_as_a_hand_written_loop_does(micro_batch_size):
    start, adam = MODEL.init(KEY), optax.adam(0.02)

    @jax.jit
    def step(params, state):
        grads, error = jax.grad(objective, has_aux=True)(params)
        updates, state = adam.update(jax.tree.map(jnp.conj, grads), state)
        return optax.apply_updates(params, updates), state, error

    params, state, errors = start, adam.init(start), []
    for _ in range(30):
        params, state, error = step(params, state)
        errors.append(error)

    options = {"loss": jaxnn.squared_error, "penalty": jaxnn.l2_penalty(1e-3), "optimizer": adam}
    options |= {"key": KEY, "epochs": 30, "micro_batch_size": micro_batch_size}
    run = jaxnn.fit(MODEL, start, X, Y, **options)
    assert errors[-1] < errors[0] / 2
    np.testing.assert_allclose(run.history["loss"], errors, rtol=1e-4)
    for found, expected in zip(*map(jax.tree.leaves, (run.params, params)), strict=True):
        assert found.dtype == expected.dtype
        np.testing.assert_allclose(found, expected, atol=1e-4, equal_nan=False)
