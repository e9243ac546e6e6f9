"""Compiles shallow models for H100 GPUs, and inspects the compiled code without running it.

    "$(experiments/gpu/setup)" -m pytest --noconftest tests/gpu

These tests need the GPU compiler that the setup script installs, but no GPU. They assert on what
the compiler reports, such as memory and kernel counts, and never on an estimate of time.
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
from jaxnn._backend import devices
from jaxnn._generation import decoding

ONE_GPU, GIB = h100.mesh(), 2**30
SMALL_LLAMA = work.llama(1024, 3584, 5, 8, num_key_value_heads=2, vocab_size=32_000)


@pytest.mark.parametrize(
    ("make", "fused", "max_memory_ratio"),
    [
        (lambda: work.transformer(ONE_GPU, 50_304, 768, 5, 12), 10, 0.7),
        (lambda: work.train_step(ONE_GPU, 32_000, 512, 5, 8, rows=48, steps=512), 10, 0.8),
        (lambda: work.bert(ONE_GPU, 768, 1, 12), 2, 1.15),
        (lambda: work.vit(ONE_GPU, 768, 1, 12), 2, 1.25),
        (lambda: work.resnet(ONE_GPU, [1], 64), 0, 1.3),
        (lambda: work.scoring(ONE_GPU, [784, 128, 128, 10]), 0, 1.05),
    ],
    ids=["transformer", "train_step", "bert", "vit", "resnet", "scoring"],
)
def test_compiled_code_costs_little_more_than_a_handwritten_baseline(make, fused, max_memory_ratio):
    ours, baseline = (estimate(compile()) for compile in make())
    assert ours.fused_attention == baseline.fused_attention == fused
    assert not ours.open_loops
    assert ours.memory <= max_memory_ratio * baseline.memory
    assert ours.kernels <= 1.25 * baseline.kernels + 20
    assert ours.traffic <= 1.15 * baseline.traffic and ours.flops <= 1.02 * baseline.flops


def test_sharded_blocks_gather_their_weights_in_16_bits_and_never_the_activations():
    ours, baseline = (compile() for compile in work.sharded_llama(h100.mesh(4), SMALL_LLAMA, 1536))
    collectives = "all-gather|all-reduce|reduce-scatter|all-to-all|collective-permute"
    sent = re.findall(rf"= (.*?) (?:{collectives})(?:-start)?\(.*", ours.as_text())
    arrays = set(re.findall(r"(\w+)\[([\d,]+)\]", " ".join(sent)))
    assert not [shape for _, shape in arrays if "1536" in shape or str(4 * 1536) in shape]
    assert {dtype for dtype, shape in arrays if "3584" in shape} == {"bf16"}
    ours, baseline = estimate(ours), estimate(baseline)
    assert ours.fused_attention == 2 * 5 and ours.memory <= 1.2 * baseline.memory


def test_decoding_a_token_reads_the_weights_and_the_cache_about_once():
    compiled, weight_and_cache_bytes = work.token(ONE_GPU, work.LLAMA_1B | {"num_hidden_layers": 2})
    assert estimate(compiled).traffic <= 1.3 * weight_and_cache_bytes


def estimate_experts_and_mlp(tokens):
    """Yields cost estimates for top-2 routing among 32 experts, and for equal work in one MLP."""
    expert = jaxnn.mlp([1024, 4096, 1024])
    for model, rows in ((jaxnn.Experts(expert, 1024, 32), tokens), (expert, 2 * tokens)):
        params = on(ONE_GPU, jax.eval_shape(model.init, jax.random.key(0)))
        x = data(ONE_GPU, jnp.float32, rows, 1024)
        yield estimate(jax.jit(model.apply).lower(params, x).compile())


def test_experts_compute_and_read_little_more_than_the_chosen_ones():
    ours, mlp = estimate_experts_and_mlp(16_384)
    assert not ours.open_loops and ours.flops <= 1.5 * mlp.flops
    ours, mlp = estimate_experts_and_mlp(1)
    # Each of the 2 chosen experts is read, copied and read again. Reading all would cost 32 times.
    assert ours.traffic <= 2 * 3.2 * mlp.traffic


def count_fused_calls(function, *arguments):
    return estimate(jax.jit(function).lower(*arguments).compile()).fused_attention


def make_loss(layer):
    return lambda params, x: jnp.square(LowPrecision(layer).apply(params, x)).sum()


def sequences(time, mesh=ONE_GPU):
    return data(mesh, jnp.float32, 4, time, 64)


def padded_sequences(time):
    return Padded(sequences(time), data(ONE_GPU, jnp.int32, 4))


class CustomBlock(jaxnn.Composite):
    def parts(self):
        return {"mix": Attention(64, 4)}

    def call(self, run, x):
        return x + jaxnn.tanh(run("mix", x))


@pytest.mark.parametrize(
    ("layer", "x"),
    [
        (Attention(64, 4, kv_heads=2, causal=True, window=9), padded_sequences(33)),
        (Attention(64, 4), {"query": sequences(17), "memory": padded_sequences(31)}),
        (
            Attention(64, 4, causal=True),
            {"query": sequences(9), "mask": data(ONE_GPU, bool, 4, 9, 9)},
        ),
        (CustomBlock(), padded_sequences(32)),
        (
            jaxnn.Ensemble(Attention(64, 4), 3),
            {"query": sequences(8), "mask": data(ONE_GPU, bool, 4, 8, 8)},
        ),
        (jaxnn.Remat(Attention(64, 4), keep="products"), sequences(32)),
        (jaxnn.Repeat(Attention(64, 4), 1), sequences(32)),
    ],
    ids=["window", "cross-attention", "mask", "custom layer", "vmap", "remat", "repeat"],
)
def test_attention_is_fused_in_a_custom_training_loop(layer, x):
    params = on(ONE_GPU, work.outline(layer))
    assert count_fused_calls(jax.grad(make_loss(layer)), params, x) == 2
    with jaxnn.plain():
        assert count_fused_calls(make_loss(layer), params, x) == 0


@pytest.mark.parametrize(("value_features", "fused"), [(16, 2), (8, 0)])
def test_dot_product_attention_is_fused_if_all_heads_have_one_width(value_features, fused):
    def loss(q, k, v, lengths):
        y = jaxnn.dot_product_attention(q, Padded(k, lengths), v, causal=True)
        return jnp.square(y.astype(jnp.float32)).sum()

    shapes = (4, 17, 4, 16), (4, 33, 2, 16), (4, 33, 2, value_features)
    qkv = [data(ONE_GPU, jnp.bfloat16, *shape) for shape in shapes]
    assert count_fused_calls(jax.grad(loss, (0, 1, 2)), *qkv, data(ONE_GPU, jnp.int32, 4)) == fused


def test_forward_mode_and_second_derivatives_compile_with_fused_attention():
    layer = Attention(64, 4, causal=True)
    params, x, loss = on(ONE_GPU, work.outline(layer)), sequences(16), make_loss(layer)

    def forward_derivative(params, x):
        return jax.jvp(loss, (params, x), (params, x))[1]

    def gradient_norm(params, x):
        return jnp.square(jax.grad(loss, 1)(params, x)).sum()

    for function in (forward_derivative, jax.grad(forward_derivative), jax.grad(gradient_norm)):
        assert count_fused_calls(function, params, x) >= 1


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit, AxisType.Manual])
def test_attention_is_fused_on_any_kind_of_mesh(axis_type):
    layer, is_manual = Attention(64, 4, causal=True), axis_type == AxisType.Manual
    mesh = Mesh(
        h100.mesh(2).devices, ("rows",), axis_types=(AxisType.Auto if is_manual else axis_type,)
    )
    loss = make_loss(layer)
    if is_manual:
        specs = {"in_specs": (PartitionSpec(), PartitionSpec("rows")), "out_specs": PartitionSpec()}
        loss = jax.shard_map(
            lambda *a: jax.lax.psum(make_loss(layer)(*a), "rows"), mesh=mesh, **specs
        )
    assert (
        count_fused_calls(jax.grad(loss), on(mesh, work.outline(layer)), sequences(16, mesh)) == 2
    )


def test_attention_is_fused_in_predict_and_in_the_prefill_of_generate():
    model, ids = LowPrecision(jaxnn.transformer(128, 64, 2, 4)), data(ONE_GPU, jnp.int32, 3, 16)
    params = on(ONE_GPU, work.outline(model))
    plan = jaxnn.plan(model, params, ids)
    assert plan.choices["attention"][0] == "fused" and estimate(plan.compiled).fused_attention == 2
    config = decoding.DecodeConfig(
        model, 32, outputs_probabilities=False, verify=False, takes_padded=True, cpu=False
    )

    def prefill(params, prompts):
        inputs = decoding.DecodeInputs(params, model.init_state(), prompts, *[None] * 4)
        return decoding.prefill(config, inputs)

    # The last block only has to fill its cache of keys and values, so its attention is not run.
    assert count_fused_calls(prefill, params, Padded(ids, data(ONE_GPU, jnp.int32, 3))) == 1


def test_a_batch_is_split_only_to_save_memory_and_a_step_that_cannot_fit_raises():
    def make_plan(rows, **options):
        ids = data(ONE_GPU, jnp.int32, rows, 1024)
        return work.step_plan(ONE_GPU, jaxnn.transformer(1024, 2048, 8, 16, **options), ids, ids)

    assert make_plan(32).choices["tiles"][0].startswith("none")
    tiled = make_plan(1024)
    assert "at a time" in tiled.choices["tiles"][0] and tiled.memory < 80e9
    with pytest.raises(ValueError, match=r"GiB.*plan.memory.*micro_batch_size.*shardings"):
        make_plan(2048, dropout=0.1)


@pytest.fixture
def small_card(monkeypatch):
    monkeypatch.setattr(devices, "memory_bytes", lambda _: 11 * GIB)


@pytest.mark.parametrize("optimizer", [None, work.ADAMW], ids=["evaluate", "fit"])
def test_an_embedding_that_is_wider_than_every_matmul_is_tiled(small_card, optimizer):
    layers = [jaxnn.Embedding(30_000, 768), jaxnn.LayerNorm(768), jaxnn.Dense(768, 2)]
    model, ids = jaxnn.Sequential(layers), data(ONE_GPU, jnp.int32, 32_768, 256)
    plan = jaxnn.plan(model, on(ONE_GPU, work.outline(model)), ids, ids, optimizer=optimizer)
    assert plan.memory <= 11 * GIB
    assert "declared" in plan.choices["tiles"][1]  # The estimate alone found a size that fits.


def test_a_plan_that_the_estimate_accepts_is_made_smaller_if_the_compiler_does_not(monkeypatch):
    # In float32, attention saves its scores, which the estimate leaves out.
    monkeypatch.setattr(devices, "memory_bytes", lambda _: GIB // 2)
    model, x = Attention(64, 8), data(ONE_GPU, jnp.float32, 16, 1024, 64)
    options = {"optimizer": work.ADAMW, "loss": jaxnn.squared_error}
    plan = jaxnn.plan(model, on(ONE_GPU, work.outline(model)), x, x, **options)
    assert plan.memory <= GIB // 2 and "compiler" in plan.choices["tiles"][1]


def test_a_mesh_of_several_hosts_can_be_planned_for():
    mesh, model = h100.mesh(2, hosts=2), jaxnn.Dense(8, 8)
    plan = jaxnn.plan(
        model, on(mesh, work.outline(model)), data(mesh, jnp.float32, 8, 8), mesh=mesh
    )
    assert plan.hardware.memory > 70 * GIB


@pytest.mark.parametrize(("causal", "fused"), [(False, 2), (True, 0)])
def test_a_mask_of_keys_takes_memory_that_is_linear_in_the_length(causal, fused):
    layer = Attention(64, 4, causal=causal)
    x = {"query": data(ONE_GPU, jnp.float32, 512, 4096, 64)}
    x["mask"] = data(ONE_GPU, bool, 512, 1, 4096)
    lowered = jax.jit(jax.grad(make_loss(layer))).lower(on(ONE_GPU, work.outline(layer)), x)
    found = estimate(lowered.compile())
    assert found.fused_attention == fused
    assert found.memory < 10 * GIB  # The expanded mask alone would take 16 GiB.


@pytest.mark.parametrize("shape", [(100_000,), (400, 250), (100_000, 1)], ids=str)
def test_no_fused_call_has_more_rows_than_cudnn_allows(shape):
    layer = Attention(64, 4)
    gradient = jax.grad(make_loss(layer), 1)
    gradient = jax.vmap(gradient, (None, 0)) if len(shape) > 1 else gradient
    x = data(ONE_GPU, jnp.float32, *shape, 8, 64)
    text = jax.jit(gradient).lower(on(ONE_GPU, work.outline(layer)), x).compile().as_text()
    rows = [int(n) for n in re.findall(r"= \(bf16\[(\d+),.*__cudnn\$fmha", text)]
    assert max(rows) <= 65_535 and sum(rows) == 2 * 100_000  # The forward and the backward pass.
