"""What JAX's GPU compiler makes of the programs, for H100s and at a small depth. Nothing runs.

    "$(experiments/gpu/setup)" -m pytest --noconftest tests/gpu

Without that compiler the tests fail. They assert what it says, and no estimate of time.
"""

import re

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import AxisType, Mesh, PartitionSpec

import jaxnn
from experiments.gpu import h100, work
from experiments.gpu.by_hand import data, on
from experiments.gpu.estimate import estimate
from jaxnn import Attention, LowPrecision, Padded
from jaxnn._generation import decoding
from jaxnn._training.compile_step import refuse_if_too_large

ONE = h100.mesh()
SMALL_LLAMA = work.llama(1024, 3584, 5, 8, num_key_value_heads=2, vocab_size=32_000)


@pytest.mark.parametrize(
    ("make", "fused", "memory"),
    [
        (lambda: work.transformer(ONE, 50_304, 768, 5, 12), 10, 0.7),
        (lambda: work.train_step(ONE, 32_000, 512, 5, 8, rows=48, steps=512), 10, 0.8),
        (lambda: work.bert(ONE, 768, 1, 12), 2, 1.15),
        (lambda: work.vit(ONE, 768, 1, 12), 2, 1.25),
        (lambda: work.resnet(ONE, [1], 64), 0, 1.3),
        (lambda: work.scoring(ONE, [784, 128, 128, 10]), 0, 1.05),
    ],
    ids=["transformer", "train_step", "bert", "vit", "resnet", "scoring"],
)
def test_a_program_is_as_lean_as_the_one_by_hand(make, fused, memory):
    ours, theirs = (estimate(compile()) for compile in make())
    assert ours.fused_attention == theirs.fused_attention == fused
    assert not ours.open_loops
    assert ours.memory <= memory * theirs.memory
    assert ours.kernels <= 1.25 * theirs.kernels + 20
    assert ours.traffic <= 1.15 * theirs.traffic and ours.flops <= 1.02 * theirs.flops


def test_sharded_blocks_gather_their_weights_in_16_bits_and_never_the_activations():
    ours, theirs = (compile() for compile in work.sharded_llama(h100.mesh(4), SMALL_LLAMA, 1536))
    kinds = "all-gather|all-reduce|reduce-scatter|all-to-all|collective-permute"
    sent = re.findall(rf"= (.*?) (?:{kinds})(?:-start)?\(.*", ours.as_text())
    arrays = set(re.findall(r"(\w+)\[([\d,]+)\]", " ".join(sent)))
    assert not [shape for _, shape in arrays if "1536" in shape or str(4 * 1536) in shape]
    assert {dtype for dtype, shape in arrays if "3584" in shape} == {"bf16"}
    ours, theirs = estimate(ours), estimate(theirs)
    assert ours.fused_attention == 2 * 5 and ours.memory <= 1.2 * theirs.memory


def test_a_token_reads_the_weights_and_the_cache_about_once():
    compiled, held = work.token(ONE, work.LLAMA_1B | {"num_hidden_layers": 2})
    assert estimate(compiled).traffic <= 1.3 * held


def with_experts(tokens):
    """The estimates for 32 experts of which a token takes 2, and for as many passes of one."""
    expert = jaxnn.mlp([1024, 4096, 1024])
    for model, rows in ((jaxnn.Experts(expert, 1024, 32), tokens), (expert, 2 * tokens)):
        params = on(ONE, jax.eval_shape(model.init, jax.random.key(0)))
        x = data(ONE, jnp.float32, rows, 1024)
        yield estimate(jax.jit(model.apply).lower(params, x).compile())


def test_experts_compute_and_read_little_more_than_the_chosen_ones():
    ours, one = with_experts(16_384)
    assert not ours.open_loops and ours.flops <= 1.5 * one.flops
    ours, one = with_experts(1)
    assert ours.traffic <= 2 * 3.2 * one.traffic  # A copy is read, written and read. All are 32.


def fused_calls(function, *arguments):
    return estimate(jax.jit(function).lower(*arguments).compile()).fused_attention


def total(layer):
    return lambda params, x: jnp.square(LowPrecision(layer).apply(params, x)).sum()


def steps(count, mesh=ONE):
    return data(mesh, jnp.float32, 4, count, 64)


def padded(count):
    return Padded(steps(count), data(ONE, jnp.int32, 4))


class Mine(jaxnn.Composite):
    def parts(self):
        return {"mix": Attention(64, 4)}

    def call(self, run, x):
        return x + jaxnn.tanh(run("mix", x))


@pytest.mark.parametrize(
    ("layer", "x"),
    [
        (Attention(64, 4, kv_heads=2, causal=True, window=9), padded(33)),
        (Attention(64, 4), {"query": steps(17), "memory": padded(31)}),
        (Attention(64, 4, causal=True), {"query": steps(9), "mask": data(ONE, bool, 4, 9, 9)}),
        (Mine(), padded(32)),
        (
            jaxnn.Ensemble(Attention(64, 4), 3),
            {"query": steps(8), "mask": data(ONE, bool, 4, 8, 8)},
        ),
        (jaxnn.Remat(Attention(64, 4), keep="products"), steps(32)),
        (jaxnn.Repeat(Attention(64, 4), 1), steps(32)),
    ],
    ids=["window", "memory", "mask", "the user's", "vmap", "keeping products", "repeat"],
)
def test_attention_is_fused_in_a_loop_of_ones_own(layer, x):
    params = on(ONE, work.outline(layer))
    assert fused_calls(jax.grad(total(layer)), params, x) == 2
    with jaxnn.plain():
        assert fused_calls(total(layer), params, x) == 0


def test_other_derivatives_take_the_plain_formula():
    layer = Attention(64, 4, causal=True)
    params, x, loss = on(ONE, work.outline(layer)), steps(16), total(layer)

    def slope(params, x):
        return jax.jvp(loss, (params, x), (params, x))[1]

    def steepness(params, x):
        return jnp.square(jax.grad(loss, 1)(params, x)).sum()

    for function in (slope, jax.grad(slope), jax.grad(steepness)):
        assert fused_calls(function, params, x) >= 1


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit, AxisType.Manual])
def test_attention_is_fused_on_any_kind_of_mesh(kind):
    layer, is_manual = Attention(64, 4, causal=True), kind == AxisType.Manual
    mesh = Mesh(h100.mesh(2).devices, ("rows",), axis_types=(AxisType.Auto if is_manual else kind,))
    loss = total(layer)
    if is_manual:
        specs = {"in_specs": (PartitionSpec(), PartitionSpec("rows")), "out_specs": PartitionSpec()}
        loss = jax.shard_map(lambda *a: jax.lax.psum(total(layer)(*a), "rows"), mesh=mesh, **specs)
    assert fused_calls(jax.grad(loss), on(mesh, work.outline(layer)), steps(16, mesh)) == 2


def test_scoring_and_prompts_are_fused():
    model, ids = LowPrecision(jaxnn.transformer(128, 64, 2, 4)), data(ONE, jnp.int32, 3, 16)
    params = on(ONE, work.outline(model))
    plan = jaxnn.plan(model, params, ids)
    assert plan.choices["attention"][0] == "fused" and estimate(plan.compiled).fused_attention == 2
    decoder = decoding.Decoder(model, 32, False, False, True, cpu=False)

    def prefill(params, prompts):
        request = decoding.Request(params, model.init_state(), prompts, *[None] * 4)
        return decoding.carry_before_the_last(decoder, request)

    # Of the last block, the cache needs only the keys and values.
    assert fused_calls(prefill, params, Padded(ids, data(ONE, jnp.int32, 3))) == 1


def test_only_memory_cuts_a_batch_and_a_step_that_cannot_fit_is_refused():
    def planned(rows, **options):
        ids = data(ONE, jnp.int32, rows, 1024)
        return work.step_plan(ONE, jaxnn.transformer(1024, 2048, 8, 16, **options), ids, ids)

    assert planned(32).choices["tiles"][0].startswith("none")
    tiled, whole = planned(1024), planned(2048, dropout=0.1)
    assert "at a time" in tiled.choices["tiles"][0] and tiled.memory < 80e9
    assert whole.choices["blocks"][0] == "a loop that keeps inputs"
    with pytest.raises(ValueError, match=r"GiB.*plan.memory.*micro_batch_size.*shardings"):
        refuse_if_too_large(whole)
