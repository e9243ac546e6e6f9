"""A model that solves a differential equation has custom derivatives, loops and callbacks."""

import diffrax
import jax
import numpy as np
import optax

import jaxnn
from tests.support import KEY, close

X = np.linspace(0.5, 1.5, 8, dtype="f4")[:, None]
Y = X * np.exp(-2, dtype="f4")


def decay(params, x):
    term = diffrax.ODETerm(lambda t, y, rate: -rate * y)
    with jax.numpy_rank_promotion("allow"):
        return diffrax.diffeqsolve(term, diffrax.Tsit5(), 0.0, 1.0, 0.1, x, params["rate"]).ys[0]


def test_fit_and_sweep_train_it_as_its_closed_form():
    options = {"key": KEY, "epochs": 3, "batch_size": 4, "loss": jaxnn.squared_error}
    start, sgd = {"rate": 1.0}, optax.sgd(0.5)
    exact = jaxnn.fit(
        lambda p, x: x * jax.numpy.exp(-p["rate"]), start, X, Y, optimizer=sgd, **options
    )
    run = jaxnn.fit(decay, start, X, Y, optimizer=sgd, **options)
    assert run.params["rate"] > 1.2
    close((run.params, run.history), (exact.params, exact.history), rtol=1e-4)
    options |= {"make_optimizer": optax.sgd, "grid": {"learning_rate": [0.1, 0.5]}, "params": start}
    runs = jaxnn.sweep(decay, X, Y, **options)
    exact = jaxnn.sweep(lambda p, x: x * jax.numpy.exp(-p["rate"]), X, Y, **options)
    close(runs.params, exact.params, rtol=1e-4)
