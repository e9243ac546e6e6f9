"""Values and gradients equal PyTorch's with the same weights, over seeded grids of options."""

import jax
import numpy as np
import pytest
import torch
from torch.nn import functional

import jaxnn
from tests.support import close, random_params

seeds = pytest.mark.parametrize("seed", range(12))


def agree(layer, x, theirs):
    """`theirs(params, x)` gets float64 tensors in jaxnn's layouts."""
    given = random_params(layer), np.float32(x)
    tensors = jax.tree.map(lambda a: torch.tensor(np.float64(a), requires_grad=True), given)
    expected = theirs(*tensors)
    probe = np.random.default_rng(0).normal(size=expected.shape).astype("f4")
    expected.backward(torch.tensor(probe).double())

    @jax.jit
    def ours(*given):
        y, pull = jax.vjp(layer.apply, *given)
        return y, pull(probe)

    wanted = expected.detach().numpy(), jax.tree.map(lambda t: t.grad.numpy(), tensors)
    for a, b in zip(*map(jax.tree.leaves, (ours(*given), wanted)), strict=True):
        close(a, b, atol=1e-5 * max(1, abs(b).max()))


@pytest.mark.parametrize("name", ["LSTM", "GRU"])
@pytest.mark.parametrize("reverse", [False, True])
def test_recurrence(rng, name, reverse):
    def theirs(p, x):
        own = {
            "weight_ih": p["input_weight"].T,
            "weight_hh": p["hidden_weight"].T,
            "bias_ih": p["bias"],
            "bias_hh": p.get("hidden_bias", 0 * p["bias"]),
        }
        weights = {f"{k}_l0{side}": v for k, v in own.items() for side in ("", "_reverse")}
        module = getattr(torch.nn, name)(3, 5, batch_first=True, bidirectional=True)
        return torch.func.functional_call(module, weights, x)[0].chunk(2, -1)[reverse]

    agree(getattr(jaxnn, name)(3, 5, reverse=reverse), rng.normal(size=(2, 7, 3)), theirs)


@seeds
def test_attention(rng, seed):
    causal, window = [(False, None), (True, None), (True, 3)][seed % 3]
    shared, scale = [4, 2, 1][seed // 4], [None, 0.2][seed % 2]

    def theirs(p, x):
        q, k, v = (
            (x @ p[name]["weight"] + p[name]["bias"]).unflatten(-1, (-1, 2)).transpose(1, 2)
            for name in ("query", "key", "value")
        )
        mask = torch.ones(6, 6, dtype=bool).tril().triu(1 - (window or 6)) if causal else None
        y = functional.scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=True)
        return y.transpose(1, 2).flatten(2) @ p["output"]["weight"] + p["output"]["bias"]

    layer = jaxnn.Attention(8, 4, kv_heads=shared, causal=causal, window=window, scale=scale)
    agree(layer, rng.normal(size=(2, 6, 8)), theirs)


@seeds
def test_attention_with_a_mask_a_bias_adjusted_scores_and_norms(rng, seed):
    class Capped(jaxnn.Attention):
        def adjust_scores(self, params, scores, queries, keys):
            return jax.numpy.tanh(scores) - 0.2 * (queries[:, None, :, None] - keys[:, None, None])

    class Masked(jaxnn.Layer):
        def init(self, key):
            return layer.init(key) | {"scores": np.zeros(shape)}

        def forward(self, params, state, x, context):
            inputs = {"query": x, "mask": mask, "bias": params["scores"]}
            return context.run(None, layer, {k: params[k] for k in layer.parts()}, state, inputs)

    def theirs(p, x):
        q, k, v = (
            (x @ p[name]["weight"] + p[name]["bias"]).unflatten(-1, (-1, 4)).transpose(1, 2)
            for name in ("query", "key", "value")
        )
        q = functional.rms_norm(q, [4], p["query_norm"]["scale"], 0.01)
        k = functional.rms_norm(k, [4], p["key_norm"]["scale"], 0.01)
        age = torch.arange(6)[:, None] - torch.arange(6)
        bias, visible = (
            a[:, None] if a.ndim == 3 else a for a in (p["scores"], torch.tensor(mask))
        )
        scores = torch.tanh(q @ k.mT / 2) - 0.2 * age + bias
        scores = scores.masked_fill(~visible | ((age < 0) & causal), -torch.inf)
        return (scores.softmax(-1) @ v).transpose(1, 2).flatten(2) @ p["output"]["weight"]

    causal, shape = seed % 2 == 1, [(6, 6), (2, 6, 6), (1, 2, 6, 6)][seed % 3]
    mask = (rng.random(shape) < 0.6) | np.eye(6, dtype=bool)
    layer = Capped(8, 2, kv_heads=1 + seed // 6, causal=causal, qk_norm_eps=0.01, output_bias=False)
    agree(Masked(), rng.normal(size=(2, 6, 8)), theirs)


def test_norms_and_the_exact_gelu(rng):
    x = rng.normal(size=(2, 3, 5, 6))
    agree(jaxnn.RMSNorm(6), x, lambda p, x: functional.rms_norm(x, [6], p["scale"], 1e-6))
    agree(
        jaxnn.GroupNorm(6, 3),
        x,
        lambda p, x: functional.group_norm(x.movedim(-1, 1), 3, p["scale"], p["bias"]).movedim(
            1, -1
        ),
    )
    agree(
        jaxnn.Activation("gelu", options={"approximate": False}), x, lambda _, x: functional.gelu(x)
    )
