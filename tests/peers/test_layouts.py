"""The manual's weight layouts for Flax and Equinox give those libraries' own outputs."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxnn
from tests.support import KEY, close

STEPS, IMAGES = (
    np.random.default_rng(0).normal(size=s).astype("f4") for s in [(2, 5, 4), (2, 5, 6, 4)]
)
IDS = np.array([[0, 6, 2]])


@pytest.fixture(autouse=True)
def their_broadcasts():
    with jax.numpy_rank_promotion("allow"):
        yield


def scrambled(tree):
    """Biases of zero and scales of one would hide a mix-up."""
    rng = np.random.default_rng(1)
    return jax.tree.map(
        lambda a: jnp.asarray(rng.normal(size=a.shape) / 2, a.dtype) if eqx.is_array(a) else a, tree
    )


def flax(kind, *sizes, **options):
    module = kind(*sizes, **options, rngs=nnx.Rngs(0))
    nnx.update(module, scrambled(nnx.state(module, nnx.Param)))
    return module


def equinox(kind, *sizes, **options):
    return scrambled(kind(*sizes, **options, key=KEY))


def agree(layer, params, x, theirs):
    close(layer.apply(params, x), theirs, rtol=1e-4, atol=1e-5)


def pair(part):
    return {"weight": part.kernel[...], "bias": part.bias[...]}


def test_flax_dense_embedding_and_norm():
    own = flax(nnx.Linear, 4, 3)
    agree(jaxnn.Dense(4, 3), pair(own), STEPS, own(STEPS))
    own = flax(nnx.Embed, 7, 3)
    agree(jaxnn.Embedding(7, 3), {"weight": own.embedding[...]}, IDS, own(IDS))
    own = flax(nnx.LayerNorm, 4, epsilon=1e-5)
    agree(jaxnn.LayerNorm(4), {"scale": own.scale[...], "bias": own.bias[...]}, STEPS, own(STEPS))


def test_flax_convolutions():
    own = flax(nnx.Conv, 4, 6, (3, 2), padding="VALID", feature_group_count=2)
    agree(jaxnn.Conv(4, 6, (3, 2), padding="valid", groups=2), pair(own), IMAGES, own(IMAGES))
    own = flax(nnx.ConvTranspose, 4, 3, (3, 2), 2, padding="VALID")
    params = pair(own) | {"weight": own.kernel[...][::-1, ::-1]}
    agree(jaxnn.ConvTranspose(4, 3, (3, 2), stride=2, padding="valid"), params, IMAGES, own(IMAGES))


def test_flax_attention():
    own = flax(nnx.MultiHeadAttention, 2, 4, decode=False)
    parts = {"query": own.query, "key": own.key, "value": own.value, "output": own.out}
    params = {
        name: {"weight": part.kernel[...].reshape(4, 4), "bias": part.bias[...].ravel()}
        for name, part in parts.items()
    }
    agree(jaxnn.Attention(4, 2), params, STEPS, own(STEPS))


def test_flax_recurrence():
    for layer, kind in [(jaxnn.LSTM(4, 3), nnx.OptimizedLSTMCell), (jaxnn.GRU(4, 3), nnx.GRUCell)]:
        cell = flax(kind, 4, 3)
        params = {
            "input_weight": cell.dense_i.kernel[...],
            "hidden_weight": cell.dense_h.kernel[...],
        }
        if kind is nnx.GRUCell:
            params |= {"bias": cell.dense_i.bias[...], "hidden_bias": np.zeros(9, "f4")}
        else:
            params |= {"bias": cell.dense_h.bias[...]}
        agree(layer, params, STEPS, nnx.RNN(cell, rngs=nnx.Rngs(0))(STEPS))


def test_equinox_dense_embedding_and_norm():
    def each(own, x):
        return jax.vmap(jax.vmap(own))(x)

    own = equinox(eqx.nn.Linear, 4, 3)
    agree(jaxnn.Dense(4, 3), {"weight": own.weight.T, "bias": own.bias}, STEPS, each(own, STEPS))
    own = equinox(eqx.nn.Embedding, 7, 3)
    agree(jaxnn.Embedding(7, 3), {"weight": own.weight}, IDS, each(own, IDS))
    own = scrambled(eqx.nn.LayerNorm(4))
    agree(jaxnn.LayerNorm(4), {"scale": own.weight, "bias": own.bias}, STEPS, each(own, STEPS))


@pytest.mark.parametrize(
    ("ours", "theirs", "step"),
    [(jaxnn.Conv, eqx.nn.Conv2d, 1), (jaxnn.ConvTranspose, eqx.nn.ConvTranspose2d, -1)],
)
def test_equinox_convolutions(ours, theirs, step):
    own = equinox(theirs, 4, 3, (3, 2), 2)
    params = {"weight": own.weight.transpose(2, 3, 1, 0)[::step, ::step], "bias": own.bias.ravel()}
    y = jax.vmap(own)(IMAGES.transpose(0, 3, 1, 2)).transpose(0, 2, 3, 1)
    agree(ours(4, 3, (3, 2), stride=2, padding="valid"), params, IMAGES, y)


def test_equinox_attention():
    own = equinox(eqx.nn.MultiheadAttention, 2, 4)
    names = "query", "key", "value", "output"
    params = {name: {"weight": getattr(own, f"{name}_proj").weight.T} for name in names}
    agree(jaxnn.Attention(4, 2, use_bias=False), params, STEPS, jax.vmap(own)(STEPS, STEPS, STEPS))


@pytest.mark.parametrize(
    ("ours", "theirs"), [(jaxnn.LSTM, eqx.nn.LSTMCell), (jaxnn.GRU, eqx.nn.GRUCell)]
)
def test_equinox_recurrence(ours, theirs):
    cell, carry, outputs = equinox(theirs, 4, 3), jnp.zeros((2, 3)), []
    params = {
        "input_weight": cell.weight_ih.T,
        "hidden_weight": cell.weight_hh.T,
        "bias": cell.bias,
    }
    if ours is jaxnn.GRU:
        params["hidden_bias"] = jnp.pad(cell.bias_n, (6, 0))
    else:
        carry = carry, carry
    for step in STEPS.swapaxes(0, 1):
        carry = jax.vmap(cell)(step, carry)
        outputs.append(jax.tree.leaves(carry)[0])
    agree(ours(4, 3), params, STEPS, jnp.stack(outputs, 1))
