"""`lstm_cell` and `gru_cell`, in a scan of the user's own."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import expit

import jaxnn
from tests.support import close, random_params

X = np.random.default_rng(0).normal(size=(2, 5, 3)).astype("f4")
cells = pytest.mark.parametrize(
    ("cell", "layer", "names"),
    [
        (jaxnn.lstm_cell, jaxnn.LSTM(3, 4), ["hidden", "cell"]),
        (jaxnn.gru_cell, jaxnn.GRU(3, 4), ["hidden"]),
    ],
    ids=["lstm", "gru"],
)


def scan_each_row(cell, params, carry):
    """Scans every sequence without a batch axis."""
    return jax.vmap(lambda xs: jax.lax.scan(partial(cell, params), carry, xs))


def test_an_lstm_cell_follows_its_formula():
    params = {
        "input_weight": [[1, 2, 3, 4]],
        "hidden_weight": [[1, 0, 0, -1]],
        "bias": [0, 1, 0, 0],
    }
    carry, y = jax.jit(lambda: jaxnn.lstm_cell(params, {"hidden": [1], "cell": [2]}, [0.5]))()
    cell = expit(2) * 2 + expit(1.5) * np.tanh([1.5])
    hidden = expit(1) * np.tanh(cell)
    close((carry, y), ({"hidden": hidden, "cell": cell}, hidden))


@pytest.mark.slow
@cells
def test_a_scanned_cell_equals_the_layer_and_continues_from_advance(cell, layer, names):
    params, zeros = random_params(layer), dict.fromkeys(names, jnp.zeros(4))

    def scanned(params):
        return scan_each_row(cell, params, zeros)(X)[1]

    def with_gradient(function):
        return function(params), jax.grad(lambda p: jnp.sin(function(p)).sum())(params)

    expected = with_gradient(lambda params: layer.apply(params, X))
    close(with_gradient(scanned), expected, atol=1e-6)
    _, carry = jaxnn.advance(layer, params, X[:, :3])
    carry, y = cell(params, carry, X[:, 3])
    close(y, expected[0][:, 3], atol=1e-6)
    close(jaxnn.advance(layer, params, X[:, 4:], carry=carry)[0], expected[0][:, 4:], atol=1e-6)
    close(cell(params, None, X[:, 0])[1], expected[0][:, 0], atol=1e-6)


@pytest.mark.slow
@cells
@pytest.mark.parametrize("carry_dtype", ["float32", "bfloat16"])
def test_the_carry_keeps_its_dtype_with_16_bit_params(cell, layer, names, carry_dtype):
    params, x = jax.tree.map(lambda a: jnp.asarray(a, "bfloat16"), (random_params(layer), X))
    carry, y = scan_each_row(cell, params, dict.fromkeys(names, jnp.zeros(4, carry_dtype)))(x)
    assert y.dtype == "bfloat16" and all(a.dtype == carry_dtype for a in carry.values())
    close(y, layer.apply(params, x), atol=1e-6 if carry_dtype == "float32" else 0.02)


@pytest.mark.parametrize(
    ("carry", "x", "message"),
    [
        ((np.zeros((2, 4)),), X[:, 0], r"dict with keys \['hidden'\]"),
        ({"hidden": np.zeros((2, 4))}, X, r"time step of shape \(2, 5, 3\)"),
        (None, jaxnn.Padded(X, np.array([5, 2])), "one time step"),
    ],
)
def test_a_wrong_carry_or_a_sequence_raises(carry, x, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jaxnn.gru_cell(random_params(jaxnn.GRU(3, 4)), carry, x)
