"""Runs the code paths for accelerators on CPU, and compares them with `jaxnn.plain()`.

`jaxnn.plain()` turns all fast paths off. Fused attention gets exactly the arguments that cuDNN
would get, but XLA's implementation runs in its place.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec
from scipy.special import log_softmax, softmax

import jaxnn
from jaxnn import Attention, Padded
from jaxnn._backend import devices, tuning
from jaxnn._backend.gpu import attention as cudnn
from jaxnn._backend.gpu import kernels
from jaxnn._backend.gpu import rules as gpu_rules
from jaxnn._backend.tuning import KernelOptions
from jaxnn._core.attention_mask import AttentionMask
from jaxnn._engine import planner
from jaxnn._engine.hardware import Hardware
from tests.support import KEY, close, random_params

SGD, RNG = optax.sgd(0.1), np.random.default_rng(0)
FUSED_CONTEXT = jaxnn.Context(_kernels=KernelOptions(cpu=False, has_cudnn=True), room=12)


@pytest.fixture(scope="module", autouse=True)
def as_an_accelerator():
    """Makes the CPU look like a GPU with cuDNN.

    float32 is treated as a 16-bit dtype that cuDNN supports, so that results compare closely.
    """
    target_on, is_supported = Hardware.from_device, cudnn.is_supported

    def as_bfloat16(*arrays):
        return (
            jax.ShapeDtypeStruct(a.shape, jnp.bfloat16) if a.dtype == "f4" else a for a in arrays
        )

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cudnn, "IMPLEMENTATION", "xla")
        patch.setattr(
            cudnn,
            "is_supported",
            lambda q, k, v, visible: is_supported(*as_bfloat16(q, k, v), visible),
        )
        patch.setattr(planner, "has_cudnn", lambda _: True)
        patch.setattr(
            Hardware, "from_device", lambda *a, **k: target_on(*a, **k)._replace(cpu=False)
        )
        patch.setattr(tuning, "for_platform", lambda function, cpu: function(False))
        jax.clear_caches()
        yield


def sequences(time, lengths=None):
    values = RNG.normal(size=(3, time, 16)).astype("f4")
    return values if lengths is None else Padded(values, np.array(lengths))


def random_mask(*shape):
    visible = RNG.random(shape) < 0.6
    visible[..., 1, :] = False  # This query sees nothing.
    return visible


def run_layer(layer, context, params, x):
    y = layer.forward(params, {}, x, context)[0]
    return y.values if isinstance(y, Padded) else y


def fused_and_plain(transform, layer, x):
    """Returns `transform(f)(params)` with fused attention and without, where `f` runs `layer`."""
    params = random_params(layer)
    fused = jax.jit(transform(lambda p: run_layer(layer, FUSED_CONTEXT, p, x)))
    assert kernels.PRIMITIVE_NAME in str(fused.trace(params).jaxpr)
    with jaxnn.plain():
        expected = jax.jit(transform(lambda p: run_layer(layer, FUSED_CONTEXT, p, x)))(params)
    return fused(params), expected


def scalar_loss(f):
    return lambda params: jnp.sin(f(params)).sum()


KEY_MASK = np.array([[[0, 1, 1, 0, 1]], [[0, 0, 1, 1, 1]], [[1, 0, 0, 1, 1]]], bool)
CASES = {
    "a window of grouped heads": (
        {"causal": True, "window": 3, "kv_heads": 1},
        sequences(7, [7, 0, 4]),
    ),
    "no mask": ({}, sequences(6)),
    "an odd length": ({}, sequences(5)),
    "lengths": ({"rotary": 100}, sequences(5, [5, 0, 2])),
    "causal": ({"causal": True}, sequences(5)),
    "cross-attention": ({}, {"query": sequences(4, [4, 1, 3]), "memory": sequences(7, [0, 7, 2])}),
    "causal with fewer keys than queries": (
        {"causal": True},
        {"query": sequences(6), "memory": sequences(3)},
    ),
    "a mask": (
        {"causal": True, "window": 4},
        {"query": sequences(5), "mask": random_mask(3, 5, 5)},
    ),
    "a mask and lengths": ({}, {"query": sequences(5, [5, 2, 3]), "mask": random_mask(5, 5)}),
    "a mask for each head": ({}, {"query": sequences(4), "mask": random_mask(1, 2, 4, 4)}),
    "a mask of keys": ({"rotary": 100}, {"query": sequences(5, [5, 2, 4]), "mask": KEY_MASK}),
    "a mask of keys for all rows": ({}, {"query": sequences(5), "mask": KEY_MASK[:1]}),
    "a causal mask of keys": ({"causal": True}, {"query": sequences(5), "mask": KEY_MASK}),
    "one head that sees nothing": (
        {"causal": True, "kv_heads": 1},
        {
            "query": sequences(4, [4, 2, 3]),
            "mask": np.stack([np.eye(4, k=1) > 0, np.eye(4) > 0])[None],
        },
    ),
}


@pytest.mark.breadth
@pytest.mark.parametrize(("options", "x"), CASES.values(), ids=CASES)
def test_fused_attention_matches_plain_attention_in_value_and_gradient(options, x):
    def with_gradient(f):
        return lambda params: (f(params), jax.grad(scalar_loss(f))(params))

    close(*fused_and_plain(with_gradient, Attention(16, 2, **options), x), atol=2e-5)


def forward_derivative(f):
    """Returns the forward-mode derivative of `f` in the direction of its argument."""
    return lambda params: jax.jvp(f, (params,), (params,))[1]


def stack_two(params):
    return jax.tree.map(lambda a: jnp.stack([a, -a], -1), params)


TRANSFORMS = {
    "forward over reverse": lambda f: forward_derivative(jax.grad(scalar_loss(f))),
    "forward": forward_derivative,
    "reverse over forward": lambda f: jax.grad(forward_derivative(scalar_loss(f))),
    "reverse twice": lambda f: jax.grad(
        lambda p: jax.grad(scalar_loss(f))(p)["key"]["weight"].var()
    ),
    "vmap of grad": lambda f: lambda p: jax.vmap(jax.grad(scalar_loss(f)), -1)(stack_two(p)),
    "grad of vmap": lambda f: jax.grad(lambda p: jax.vmap(scalar_loss(f), -1)(stack_two(p)).prod()),
    "jacobian": lambda f: jax.jacrev(lambda p: f(p)[0, :2, 0]),
    "checkpoint": lambda f: jax.grad(scalar_loss(jax.checkpoint(f))),
    "second derivative of a scan": lambda f: forward_derivative(
        jax.grad(
            lambda p: jax.lax.scan(lambda c, _: (c + scalar_loss(f)(p), None), 0.0, length=2)[0]
        )
    ),
}


@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
@pytest.mark.slow
def test_fused_attention_supports_every_transformation(transform):
    options, x = CASES["a mask and lengths"]
    close(*fused_and_plain(transform, Attention(16, 2, **options), x), rtol=1e-3, atol=2e-4)


@pytest.mark.parametrize("max_rows", [2, 4])
@pytest.mark.slow
def test_a_kernel_gets_a_limited_number_of_rows_also_under_vmap(monkeypatch, max_rows):
    def record_rows(kernel, q, *others):
        seen.append(len(q))
        return fused(kernel, q, *others)

    fused, seen = cudnn._AttentionKernel.fused, []
    monkeypatch.setattr(cudnn._AttentionKernel, "fused", record_rows)
    monkeypatch.setattr(kernels, "MAX_ROWS", max_rows)
    kernels._trace.cache_clear()
    x = sequences(6, [6, 0, 3])
    close(*fused_and_plain(TRANSFORMS["vmap of grad"], Attention(16, 2), x), rtol=1e-3, atol=2e-4)
    kernels._trace.cache_clear()
    assert max(seen) == min(3, max_rows)


def test_an_overflow_reaches_only_the_queries_that_see_it():
    layer, x = Attention(16, 2, causal=True), sequences(4)
    params = random_params(layer)
    params["value"]["weight"], x[:, 2, 0] = params["value"]["weight"] * 1e10, 1e30
    y = np.asarray(jax.jit(functools.partial(run_layer, layer, FUSED_CONTEXT))(params, x))
    assert np.isfinite(y[:, :2]).all() and np.isnan(y[:, 2:]).all()


@pytest.mark.breadth
@pytest.mark.parametrize("heads", [1, 4])
def test_a_mask_hides_a_key_that_is_not_finite(heads, monkeypatch):
    def with_additive_mask(q, k, v, *, mask, **options):  # As cuDNN does.
        return attend(q, k, v, bias=jnp.where(mask, 0.0, -1e30), **options)

    attend = jax.nn.dot_product_attention
    monkeypatch.setattr(jax.nn, "dot_product_attention", with_additive_mask)
    memory, visible = sequences(9), np.ones((1, heads, 3, 9), bool)
    memory[:2, 4], visible[..., 4], visible[:, -1, 2] = np.nan, False, True
    x = {"query": sequences(3), "memory": memory, "mask": visible}
    found, expected = fused_and_plain(lambda f: f, Attention(16, 4, kv_heads=2, head_features=8), x)
    assert np.isnan(found).any(axis=-1).tolist() == [[0, 0, 1], [0, 0, 1], [0, 0, 0]]
    close(np.nan_to_num(found), np.nan_to_num(expected), atol=2e-5)


def test_queries_and_keys_of_different_dtypes_are_not_fused():
    q, k = jnp.ones((1, 2, 1, 8), jnp.float16), jnp.ones((1, 2, 1, 8), jnp.bfloat16)
    assert cudnn.is_supported(k, k, k, AttentionMask())
    assert not cudnn.is_supported(q, k, k, AttentionMask())


@pytest.mark.slow
def test_fused_attention_in_advance_gives_the_plain_outputs_and_carry():
    layer, x = Attention(16, 2, causal=True, window=4, rotary=100), sequences(7)
    params = random_params(layer)
    first = jax.jit(lambda x: layer.advance(params, {}, None, x, FUSED_CONTEXT._entered(x, x)))
    assert kernels.PRIMITIVE_NAME in str(first.trace(x).jaxpr)
    with jaxnn.plain():
        expected = first(x)
    close(first(x), expected, atol=2e-5)


@pytest.mark.slow
@pytest.mark.devices
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize(("rows", "has_mask"), [(4, False), (3, False), (4, True)])
def test_fused_attention_on_a_mesh_uses_shard_map_and_matches_one_device(axis_type, rows, has_mask):
    mesh = Mesh(np.reshape(jax.devices("cpu")[:4], (2, 2)), ("a", "b"), axis_types=(axis_type,) * 2)
    layer, x = Attention(16, 2, causal=True), RNG.normal(size=(rows, 4, 16)).astype("f4")
    layer = Attention(16, 2) if has_mask else layer
    mask = {"mask": RNG.random((rows, 1, 4)) < 0.6} if has_mask else {}

    @jax.jit
    @jax.grad
    def gradient(params, x):
        return jnp.sin(run_layer(layer, FUSED_CONTEXT, params, {"query": x, **mask})).sum()

    params = random_params(layer)
    placed = jax.device_put(x, NamedSharding(mesh, PartitionSpec(None if rows % 2 else "a")))
    replicated = jax.device_put(params, NamedSharding(mesh, PartitionSpec()))
    assert "shard_map" in str(gradient.trace(replicated, placed).jaxpr)
    found = gradient(replicated, placed)
    close(found, gradient(params, x), atol=2e-5)


def test_the_one_pass_softmax_is_accurate_for_tiny_losses_and_masked_classes():
    logits, labels = RNG.normal(size=(4, 20)).astype("f4") * 3, np.array([0, 5, 19, 7])
    logits[0, 0], logits[1, 6:], logits[2, :19] = 40, -np.inf, -np.inf
    logits64, is_label = logits.astype("f8"), np.eye(20, dtype=bool)[labels]
    expected = -log_softmax(logits64, axis=1)[is_label]
    expected[0] = np.exp(logits64[0, 1:] - 40).sum()
    close(jaxnn.softmax_cross_entropy(logits, labels), expected)
    gradient = jax.grad(lambda z: jaxnn.softmax_cross_entropy(z, labels).sum())(logits)
    others = np.where(is_label, 0, softmax(logits64, axis=1))
    close(gradient, others - is_label * others.sum(axis=1, keepdims=True))
    logits[3, 2] = np.nan
    assert np.isnan(jaxnn.softmax_cross_entropy(logits, labels)[3])


@pytest.mark.parametrize(("kernel", "padding"), [((2,), "valid"), ((2, 3), "same")])
def test_a_patch_embedding_is_computed_as_one_matmul(kernel, padding):
    layer = jaxnn.Conv(3, 4, kernel, stride=kernel, padding=padding)
    params, x = random_params(layer), RNG.normal(size=(2, *[6] * len(kernel), 3)).astype("f4")
    assert "conv_general" not in str(jax.make_jaxpr(layer.apply)(params, x))
    with jaxnn.plain():
        expected = layer.apply(params, x)
    close(layer.apply(params, x), expected, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "choice", "chosen"),
    [
        ("large head", "head", "the last layer, 2 rows at a time"),
        ("large blocks", "blocks", "unrolled"),
        ("short of memory", "tiles", "1 of 4 rows at a time"),
        ("short of memory, with dropout", "blocks", "a loop that saves block inputs"),
        pytest.param("sharded", "blocks", "a loop", marks=pytest.mark.devices),
        pytest.param(
            "sharded and short of memory",
            "blocks",
            "a loop that saves block inputs",
            marks=pytest.mark.devices,
        ),
    ],
)
def test_each_training_plan_gives_the_plain_result(monkeypatch, case, choice, chosen):
    model = jaxnn.transformer(20, 16, 5, 2, dropout=0.1 * ("dropout" in case))
    params, ids = random_params(model), RNG.integers(20, size=(4, 6))
    x, y = (Padded(a, np.array([5, 3, 0, 4])) for a in (ids[:, :-1], ids[:, 1:]))
    train = functools.partial(jaxnn.fit, model, x=x, y=y, key=KEY, epochs=1, optimizer=SGD)
    with jaxnn.plain():
        expected = train(params=params)
    if case == "large head":
        monkeypatch.setattr(tuning, "is_large_head", lambda _: True)
        monkeypatch.setattr(gpu_rules, "head_tile_size", lambda *_: 2)
    elif case == "large blocks":
        monkeypatch.setattr(gpu_rules, "should_unroll_blocks", lambda *_: True)
        jax.clear_caches()
    elif "sharded" in case:
        monkeypatch.setattr(tuning, "MIN_SHARDED_ELEMENTS", 1)
        mesh = Mesh(np.array(jax.devices("cpu")[:2]), ("rows",))
        params = jax.device_put(params, jaxnn.shardings(model, mesh))
    if "short of memory" in case:
        monkeypatch.setattr(gpu_rules, "spare_bytes", lambda *_: 0)
    run = train(params=params)
    assert run.plan.choices[choice][0] == chosen and run.plan.choices["attention"][0] == "fused"
    close((run.params, run.history), (expected.params, expected.history), rtol=1e-4, atol=1e-5)


def test_a_training_step_that_does_not_fit_raises_and_reports_its_memory(monkeypatch):
    monkeypatch.setattr(devices, "memory_bytes", lambda _: 1000)
    model, x = jaxnn.Dense(16, 16), sequences(2)
    start = jaxnn.init_train_state(model, random_params(model), SGD, key=KEY)
    raises_out_of_memory = functools.partial(
        pytest.raises, ValueError, match=r"GiB.*plan.memory.*Remat"
    )
    with raises_out_of_memory():
        jaxnn.fit(model, start.params, x, x, key=KEY, epochs=1, loss=jaxnn.squared_error)
    with raises_out_of_memory():
        jaxnn.train_step(model, SGD, start, x, x, loss=jaxnn.squared_error)


def test_remat_saves_matmul_outputs_or_only_inputs(tmp_path):
    def count_matmuls(model):
        gradient = jax.grad(lambda p: jnp.sin(model.apply(p, x)).sum())
        close(
            gradient(params),
            jax.grad(lambda p: jnp.sin(inner.apply(p, x)).sum())(params),
            atol=1e-5,
        )
        return str(jax.make_jaxpr(gradient)(params)).count("dot_general")

    inner, x = jaxnn.mlp([16, 4, 4], activation="tanh"), sequences(2)
    params, saves_matmuls = random_params(inner), jaxnn.Remat(inner, keep="products")
    assert count_matmuls(inner) == count_matmuls(saves_matmuls) < count_matmuls(jaxnn.Remat(inner))
    jaxnn.save(tmp_path / "model.safetensors", saves_matmuls, params)
    assert jaxnn.load(tmp_path / "model.safetensors").model == saves_matmuls
    with pytest.raises(ValueError, match="keep"):
        jaxnn.Remat(inner, keep="all")
