"""`dot_product_attention` and `rotary` equal PyTorch in value and gradient, for random options."""

import jax
import numpy as np
import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

import jaxnn
from jaxnn._backend import tuning
from tests.support import close


def agree(ours, theirs, arrays):
    """Compares the outputs, and the gradient of each array, with PyTorch's in float64."""
    arrays = [np.float32(array) for array in arrays]
    tensors = [torch.tensor(np.float64(array), requires_grad=True) for array in arrays]
    expected = theirs(*tensors)
    probe = np.random.default_rng(0).normal(size=expected.shape).astype("f4")
    expected.backward(torch.tensor(probe).double())

    @jax.jit
    def with_gradients(*arrays):
        y, pull = jax.vjp(ours, *arrays)
        return [y, *pull(probe)]

    wanted = [expected.detach().numpy(), *(tensor.grad.numpy() for tensor in tensors)]
    close(with_gradients(*arrays), wanted, atol=3e-5)


@pytest.mark.parametrize("seed", range(32))
def test_dot_product_attention(seed, monkeypatch):
    rng = np.random.default_rng(seed)
    if seed % 2:  # Tiny blocks of queries take the path that long sequences take.
        monkeypatch.setattr(tuning, "attention_blocks", lambda *sizes, **options: (5, 2))
    batch, kv_heads, group = rng.integers(1, 4, 3)
    queries, keys, features, value_features = rng.integers(1, 10, 4)
    heads, causal = kv_heads * group, bool(rng.integers(2))
    scores_shape = np.array([batch, heads, queries, keys])

    def maybe(value):
        return value if rng.random() < 0.5 else None

    def broadcastable_shape():
        return np.where(rng.random(4) < 0.3, 1, scores_shape)[rng.choice([0, 2]) :]

    window, scale = maybe(int(rng.integers(1, 5))), maybe(rng.uniform(0.1, 1))
    mask = maybe(rng.random(broadcastable_shape()) < 0.7)
    query_lengths, key_lengths = (maybe(rng.integers(0, n + 1, batch)) for n in (queries, keys))
    shapes = [
        (batch, queries, heads, features),
        (batch, keys, kv_heads, features),
        (batch, keys, kv_heads, value_features),
        *([broadcastable_shape()] if rng.random() < 0.5 else []),  # The bias.
    ]

    def ours(q, k, v, bias=None):
        q = q if query_lengths is None else jaxnn.Padded(q, query_lengths)
        k, v = (a if key_lengths is None else jaxnn.Padded(a, key_lengths) for a in (k, v))
        options = {"mask": mask, "bias": bias, "causal": causal, "window": window, "scale": scale}
        y = jaxnn.dot_product_attention(q, k, v, **options)
        return y if query_lengths is None else y.values

    def theirs(q, k, v, bias=0.0):
        i, j = np.ogrid[:queries, :keys]
        visible = np.ones(scores_shape, bool) & (True if mask is None else mask)
        visible &= (abs(i - j) < (window or np.inf)) & ((j <= i) | (not causal))
        for index, lengths in ((i, query_lengths), (j, key_lengths)):
            if lengths is not None:
                visible &= index < lengths[:, None, None, None]
        added = torch.tensor(np.where(visible, 0, -np.inf)) + bias
        qkv = (a.transpose(1, 2) for a in (q, k, v))
        y = scaled_dot_product_attention(*qkv, added, scale=scale, enable_gqa=True)
        return y.transpose(1, 2)

    agree(ours, theirs, [rng.normal(size=shape) for shape in shapes])


@pytest.mark.parametrize(("queries", "keys"), [(3, 5), (5, 3)])
def test_causal_aligns_unequal_lengths_as_is_causal_does(queries, keys, rng):
    def theirs(*qkv):
        y = scaled_dot_product_attention(*(a.transpose(1, 2) for a in qkv), is_causal=True)
        return y.transpose(1, 2)

    arrays = [rng.normal(size=(2, length, 2, 4)) for length in (queries, keys, keys)]
    agree(lambda *qkv: jaxnn.dot_product_attention(*qkv, causal=True), theirs, arrays)


@pytest.mark.parametrize("seed", range(9))
def test_rotary(seed):
    rng = np.random.default_rng(seed)
    batch, time, heads, pairs = rng.integers(1, 6, 4)
    base = float(rng.choice([10, 10_000, 500_000]))
    positions = [None, rng.integers(30, size=time), rng.uniform(0, 30, (batch, time))][seed % 3]

    def theirs(x):
        steps = np.broadcast_to(np.arange(time) if positions is None else positions, (batch, time))
        angles = torch.tensor(np.tile(steps[..., None] / base ** (np.arange(pairs) / pairs), 2))
        return apply_rotary_pos_emb(x, x, angles.cos(), angles.sin(), unsqueeze_dim=2)[0]

    x = rng.normal(size=(batch, time, heads, 2 * pairs))
    agree(lambda x: jaxnn.rotary(x, positions, base=base), theirs, [x])
