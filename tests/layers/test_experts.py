"""Tests `Experts`, the mixture-of-experts layer, against a Python loop over the tokens."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import PartitionSpec

import jaxnn
from jaxnn import Experts, Residual, Sequential, parts
from tests.support import KEY, close, random_params, sequences

EXPERT = jaxnn.mlp([3, 5, 3], activation="tanh")


def loop_over_tokens(layer, params, tokens):
    """Returns the outputs, the balance loss, and each expert's fraction of the assignments."""
    first, _, second = params["experts"]

    def expert(i, token):
        hidden = jnp.tanh(token @ first["weight"][i] + first["bias"][i])
        return hidden @ second["weight"][i] + second["bias"][i]

    outputs, counts, all_gates = [], np.zeros(layer.count), []
    for token in tokens:
        gates = jax.nn.softmax(token @ params["router"]["weight"])
        ranking = np.argsort(-np.asarray(jax.lax.stop_gradient(gates)), kind="stable")
        chosen = ranking[: layer.top_k]
        total = sum(gates[i] * expert(i, token) for i in chosen)
        outputs.append(total / gates[chosen].sum() if layer.normalize else total)
        counts[chosen] += 1
        all_gates.append(gates)
    usage = counts / counts.sum()
    balance = layer.balance * layer.count * (usage * jnp.stack(all_gates).mean(axis=0)).sum()
    return jnp.stack(outputs), balance, usage


@pytest.mark.parametrize(
    ("options", "lengths", "favor_one_expert"),
    [
        ({}, (7, 2, 0, 5), False),
        ({"top_k": 1, "normalize": False}, (7, 7, 1, 6), True),
        pytest.param({"top_k": 4}, (1, 0, 0, 0), False, marks=pytest.mark.slow),
        pytest.param({}, (7, 7, 7, 7), True, marks=pytest.mark.slow),
    ],
)
@pytest.mark.parametrize("code_path", ["cpu", pytest.param("plain", marks=pytest.mark.slow), "gpu"])
@pytest.mark.slow
def test_values_and_gradients_match_a_loop_over_tokens_in_float64(
    monkeypatch, options, lengths, favor_one_expert, code_path
):
    layer, x = Experts(EXPERT, 3, 4, balance=0.5, **options), sequences(lengths, 3, 7)
    params = jax.tree.map(np.float64, random_params(layer))
    if favor_one_expert:
        x = jaxnn.Padded(abs(x.values), x.lengths)
        params["router"]["weight"][:, 2] = 3
    if code_path == "gpu":  # Forces the code path that is tuned for a GPU.
        monkeypatch.setattr(
            "jaxnn._backend.tuning.for_platform", lambda function, _: function(False)
        )
        jax.clear_caches()

    def with_layer(params, values):
        y, _, extras = jaxnn.apply_with_extras(layer, params, jaxnn.Padded(values, x.lengths))
        results = y[x.real_steps], extras.losses["balance"], extras.logs["expert_share"]
        return jnp.sin(results[0]).sum() + results[1], results

    def with_loop(params, values):
        results = loop_over_tokens(layer, params, values[x.real_steps])
        return jnp.sin(results[0]).sum() + results[1], results

    with jax.enable_x64(), jaxnn.plain() if code_path == "plain" else contextlib.nullcontext():
        found, expected = (
            jax.grad(f, (0, 1), has_aux=True)(params, np.float64(x.values))
            for f in (with_layer, with_loop)
        )
        close(found, expected, rtol=1e-9, atol=1e-11)
        assert not favor_one_expert or found[1][2][2] == 1 / layer.top_k
    jax.clear_caches()


def language_model():
    attention = jaxnn.Attention(8, 2, causal=True, rotary=100)
    block = Sequential([Residual(attention), Residual(Experts(jaxnn.mlp([8, 64, 8]), 8, 4))])
    return Sequential([jaxnn.Embedding(11, 8), jaxnn.Repeat(block, 2), jaxnn.Dense(8, 11)])


@pytest.mark.slow
def test_a_language_model_trains_and_generates():
    model, ids = language_model(), np.random.default_rng(0).integers(11, size=(6, 5))
    options = {"key": KEY, "epochs": 2, "batch_size": 4, "validation": (ids, ids)}
    run = jaxnn.fit(model, random_params(model), ids, ids, **options)
    assert run.history["expert_share"].shape == run.history["val_expert_share"].shape == (2, 2, 4)
    close(run.history["expert_share"].sum(axis=-1), 1)
    text = jaxnn.generate(model, run.params, [[1, 2], [3]], steps=3)
    likeliest = model.apply(run.params, text).argmax(axis=-1)
    assert likeliest[0, 1:4].tolist() == text.values[0, 2:].tolist()
    assert likeliest[1, :3].tolist() == text.values[1, 1:4].tolist()


def test_only_the_chosen_experts_and_the_router_cost_flops():
    layer, x = Experts(EXPERT, 3, 16), jax.ShapeDtypeStruct((100, 3), np.float32)
    flops = jaxnn.plan(layer, random_params(layer), x).flops
    assert flops == 2 * jaxnn.plan(EXPERT, random_params(EXPERT), x).flops + 2 * 100 * 3 * 16


@pytest.mark.devices
@pytest.mark.breadth
@pytest.mark.parametrize("rules", [None, {"experts": PartitionSpec("all")}])
@pytest.mark.slow
def test_experts_are_sharded_over_a_mesh(rules):
    model, ids = language_model(), np.random.default_rng(0).integers(11, size=(8, 5))
    params, mesh = random_params(model), jax.make_mesh((4,), ("all",), devices=jax.devices("cpu"))
    sharded = jax.device_put(params, jaxnn.shardings(model, mesh, rules))
    options = {"key": KEY, "epochs": 1, "optimizer": optax.sgd(0.1)}
    found, expected = (jaxnn.fit(model, start, ids, ids, **options) for start in (sharded, params))
    expert_weight = found.params[1][1]["experts"][0]["weight"]
    assert expert_weight.addressable_shards[0].data.shape == (2, 1, 8, 64)
    close((found.params, found.history), (expected.params, expected.history), rtol=1e-3, atol=1e-4)


@pytest.mark.slow
def test_lora_and_capture_reach_the_experts(tmp_path, rng):
    layer, x = Experts(EXPERT, 3, 4), rng.normal(size=(5, 3))
    adapted, params = parts.add_lora(layer, random_params(layer), "experts", key=KEY, rank=2)
    params = jaxnn.fit(
        adapted, params, x, [0, 1, 2, 0, 1], key=KEY, epochs=3, optimizer=optax.sgd(1.0)
    ).params
    merged, merged_params = parts.merge_lora(adapted, params)
    assert merged == layer and params["experts"][0]["lora_b"].any()
    y, captured = parts.capture(merged, merged_params, x, "experts/1")
    close(y, adapted.apply(params, x), atol=1e-5)
    assert captured["experts/1"].shape == (4, 5, 5)
    jaxnn.save(tmp_path / "model", adapted, params)
    assert jaxnn.load(tmp_path / "model").model == adapted


class Custom(jaxnn.Layer):
    """A layer that applies `function`, and declares nothing about it."""

    function: object

    def forward(self, params, state, x, context):
        return self.function(x), state


def test_an_expert_must_process_tokens_independently():
    x = np.ones((4, 2, 3), np.float32)
    elementwise, mixing = (Experts(Custom(f), 3, 2) for f in (jnp.sin, lambda x: x / x.max()))
    close(elementwise.apply(elementwise.init(KEY), x), np.sin(x))
    with pytest.raises(ValueError, match="neither declared nor proven"):
        mixing.apply(mixing.init(KEY), x)
    for expert in (jaxnn.BatchNorm(3), jaxnn.GRU(3, 3)):
        with pytest.raises(ValueError, match="each time step independently"):
            Experts(expert, 3, 2)
