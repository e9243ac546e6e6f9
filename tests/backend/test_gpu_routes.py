"""An accelerator's routes and kernels, run on CPU against the plain formulas.

Fused attention gets the very arguments that cuDNN would, with XLA's implementation in its place.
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
from jaxnn._engine.target import Target
from tests.support import KEY, close, random_params

SGD, RNG = optax.sgd(0.1), np.random.default_rng(0)
FUSING = jaxnn.Context(_kernels=KernelOptions(cpu=False, has_cudnn=True), room=12)


@pytest.fixture(scope="module", autouse=True)
def as_an_accelerator():
    """float32 passes for 16 bits here, so that results can be compared closely."""
    on, fits = Target.on, cudnn.fits

    def narrowed(*arrays):
        return (
            jax.ShapeDtypeStruct(a.shape, jnp.bfloat16) if a.dtype == "f4" else a for a in arrays
        )

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cudnn, "IMPLEMENTATION", "xla")
        patch.setattr(cudnn, "fits", lambda q, k, v, visible: fits(*narrowed(q, k, v), visible))
        patch.setattr(planner, "has_cudnn", lambda _: True)
        patch.setattr(Target, "on", lambda *a, **k: on(*a, **k)._replace(cpu=False))
        patch.setattr(tuning, "for_platform", lambda function, _: function(False))
        jax.clear_caches()
        yield


def steps(count, lengths=None):
    values = RNG.normal(size=(3, count, 16)).astype("f4")
    return values if lengths is None else Padded(values, np.array(lengths))


def mask(*shape):
    visible = RNG.random(shape) < 0.6
    visible[..., 1, :] = False  # This query sees nothing.
    return visible


def outputs(layer, context, params, x):
    y = layer.forward(params, {}, x, context)[0]
    return y.values if isinstance(y, Padded) else y


def both_ways(transform, layer, x):
    """What `transform(f)(params)` gives with the fused call, and with the plain formula."""
    params = random_params(layer)
    fused = jax.jit(transform(lambda p: outputs(layer, FUSING, p, x)))
    assert kernels.NAME in str(fused.trace(params).jaxpr)
    with jaxnn.plain():
        expected = jax.jit(transform(lambda p: outputs(layer, FUSING, p, x)))(params)
    return fused(params), expected


def total(f):
    return lambda params: jnp.sin(f(params)).sum()


CASES = {
    "a window of grouped heads": (
        {"causal": True, "window": 3, "kv_heads": 1},
        steps(7, [7, 0, 4]),
    ),
    "all steps": ({}, steps(6)),
    "an odd length": ({}, steps(5)),
    "lengths": ({"rotary": 100}, steps(5, [5, 0, 2])),
    "causal": ({"causal": True}, steps(5)),
    "a memory": ({}, {"query": steps(4, [4, 1, 3]), "memory": steps(7, [0, 7, 2])}),
    "a short causal memory": ({"causal": True}, {"query": steps(6), "memory": steps(3)}),
    "a mask": ({"causal": True, "window": 4}, {"query": steps(5), "mask": mask(3, 5, 5)}),
    "a mask and lengths": ({}, {"query": steps(5, [5, 2, 3]), "mask": mask(5, 5)}),
    "a mask for each head": ({}, {"query": steps(4), "mask": mask(1, 2, 4, 4)}),
    "one head that sees nothing": (
        {"causal": True, "kv_heads": 1},
        {"query": steps(4, [4, 2, 3]), "mask": np.stack([np.eye(4, k=1) > 0, np.eye(4) > 0])[None]},
    ),
}


@pytest.mark.breadth
@pytest.mark.parametrize(("options", "x"), CASES.values(), ids=CASES)
def test_a_fused_call_equals_the_formula_in_value_and_gradient(options, x):
    def with_gradient(f):
        return lambda params: (f(params), jax.grad(total(f))(params))

    close(*both_ways(with_gradient, Attention(16, 2, **options), x), atol=2e-5)


def slope(f):
    return lambda params: jax.jvp(f, (params,), (params,))[1]


def twice(params):
    return jax.tree.map(lambda a: jnp.stack([a, -a], -1), params)


TRANSFORMS = {
    "forward over reverse": lambda f: slope(jax.grad(total(f))),
    "forward": slope,
    "reverse over forward": lambda f: jax.grad(slope(total(f))),
    "reverse twice": lambda f: jax.grad(lambda p: jax.grad(total(f))(p)["key"]["weight"].var()),
    "vmap of grad": lambda f: lambda p: jax.vmap(jax.grad(total(f)), -1)(twice(p)),
    "grad of vmap": lambda f: jax.grad(lambda p: jax.vmap(total(f), -1)(twice(p)).prod()),
    "jacobian": lambda f: jax.jacrev(lambda p: f(p)[0, :2, 0]),
    "checkpoint": lambda f: jax.grad(total(jax.checkpoint(f))),
    "second in a loop": lambda f: slope(
        jax.grad(lambda p: jax.lax.scan(lambda c, _: (c + total(f)(p), None), 0.0, length=2)[0])
    ),
}


@pytest.mark.breadth
@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
def test_a_fused_call_takes_every_transformation(transform):
    options, x = CASES["a mask and lengths"]
    close(*both_ways(transform, Attention(16, 2, **options), x), rtol=1e-3, atol=2e-4)


def test_what_is_not_finite_reaches_only_the_queries_that_see_it():
    layer, x = Attention(16, 2, causal=True), steps(4)
    params = random_params(layer)
    params["value"]["weight"], x[:, 2, 0] = params["value"]["weight"] * 1e10, 1e30
    y = np.asarray(jax.jit(functools.partial(outputs, layer, FUSING))(params, x))
    assert np.isfinite(y[:, :2]).all() and np.isnan(y[:, 2:]).all()


@pytest.mark.breadth
@pytest.mark.parametrize("heads", [1, 4])
def test_a_mask_hides_a_key_that_is_not_finite(heads, monkeypatch):
    def adding_the_mask(q, k, v, *, mask, **options):  # As cuDNN does.
        return attend(q, k, v, bias=jnp.where(mask, 0.0, -1e30), **options)

    attend = jax.nn.dot_product_attention
    monkeypatch.setattr(jax.nn, "dot_product_attention", adding_the_mask)
    memory, visible = steps(9), np.ones((1, heads, 3, 9), bool)
    memory[:2, 4], visible[..., 4], visible[:, -1, 2] = np.nan, False, True
    x = {"query": steps(3), "memory": memory, "mask": visible}
    found, expected = both_ways(lambda f: f, Attention(16, 4, kv_heads=2, head_features=8), x)
    assert np.isnan(found).any(axis=-1).tolist() == [[0, 0, 1], [0, 0, 1], [0, 0, 0]]
    close(np.nan_to_num(found), np.nan_to_num(expected), atol=2e-5)


def test_queries_and_keys_of_two_types_are_not_fused():
    q, k = jnp.ones((1, 2, 1, 8), jnp.float16), jnp.ones((1, 2, 1, 8), jnp.bfloat16)
    assert cudnn.fits(k, k, k, AttentionMask()) and not cudnn.fits(q, k, k, AttentionMask())


@pytest.mark.slow
def test_a_fused_prompt_gives_the_plain_outputs_and_carry():
    layer, x = Attention(16, 2, causal=True, window=4, rotary=100), steps(7)
    params = random_params(layer)
    first = jax.jit(lambda x: layer.advance(params, {}, None, x, FUSING._entered(x, x)))
    assert kernels.NAME in str(first.trace(x).jaxpr)
    with jaxnn.plain():
        expected = first(x)
    close(first(x), expected, atol=2e-5)


@pytest.mark.slow
@pytest.mark.devices
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("rows", [4, 3])
def test_each_device_gets_whole_rows_and_heads(kind, rows):
    mesh = Mesh(np.reshape(jax.devices("cpu")[:4], (2, 2)), ("a", "b"), axis_types=(kind,) * 2)
    layer, x = Attention(16, 2, causal=True), RNG.normal(size=(rows, 4, 16)).astype("f4")
    gradient = jax.jit(jax.grad(lambda p, x: jnp.sin(outputs(layer, FUSING, p, x)).sum()))
    params = random_params(layer)
    placed = jax.device_put(x, NamedSharding(mesh, PartitionSpec(None if rows % 2 else "a")))
    whole = jax.device_put(params, NamedSharding(mesh, PartitionSpec()))
    assert "shard_map" in str(gradient.trace(whole, placed).jaxpr)
    found = gradient(whole, placed)
    close(found, gradient(params, x), atol=2e-5)


def test_the_softmax_in_one_pass_keeps_small_losses_and_masked_classes():
    logits, labels = RNG.normal(size=(4, 20)).astype("f4") * 3, np.array([0, 5, 19, 7])
    logits[0, 0], logits[1, 6:], logits[2, :19] = 40, -np.inf, -np.inf
    wide, is_label = logits.astype("f8"), np.eye(20, dtype=bool)[labels]
    expected = -log_softmax(wide, axis=1)[is_label]
    expected[0] = np.exp(wide[0, 1:] - 40).sum()
    close(jaxnn.softmax_cross_entropy(logits, labels), expected)
    slopes = jax.grad(lambda z: jaxnn.softmax_cross_entropy(z, labels).sum())(logits)
    others = np.where(is_label, 0, softmax(wide, axis=1))
    close(slopes, others - is_label * others.sum(axis=1, keepdims=True))
    logits[3, 2] = np.nan
    assert np.isnan(jaxnn.softmax_cross_entropy(logits, labels)[3])


@pytest.mark.parametrize("kernel", [(2,), (2, 3)])
def test_patches_side_by_side_are_one_matmul(kernel):
    layer = jaxnn.Conv(3, 4, kernel, stride=kernel, padding="valid")
    params, x = random_params(layer), RNG.normal(size=(2, *[6] * len(kernel), 3)).astype("f4")
    assert "conv_general" not in str(jax.make_jaxpr(layer.apply)(params, x))
    with jaxnn.plain():
        expected = layer.apply(params, x)
    close(layer.apply(params, x), expected, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("route", "choice", "chosen"),
    [
        ("ample", "head", "the last layer, 2 rows at a time"),
        ("large", "blocks", "written out"),
        ("short of memory", "tiles", "1 of 4 rows at a time"),
        ("short of memory, with dropout", "blocks", "a loop that keeps inputs"),
        pytest.param("sharded", "blocks", "a loop that keeps products", marks=pytest.mark.devices),
    ],
)
def test_each_route_of_a_step_gives_the_plain_result(monkeypatch, route, choice, chosen):
    model = jaxnn.transformer(20, 16, 5, 2, dropout=0.1 * ("dropout" in route))
    params, ids = random_params(model), RNG.integers(20, size=(4, 6))
    x, y = (Padded(a, np.array([5, 3, 0, 4])) for a in (ids[:, :-1], ids[:, 1:]))
    train = functools.partial(jaxnn.fit, model, x=x, y=y, key=KEY, epochs=1, optimizer=SGD)
    with jaxnn.plain():
        expected = train(params=params)
    if route == "ample":
        monkeypatch.setattr(tuning, "is_large_head", lambda _: True)
        monkeypatch.setattr(gpu_rules, "head_rows", lambda *_: 2)
    elif route == "large":
        monkeypatch.setattr(gpu_rules, "writes_blocks_out", lambda *_: True)
        jax.clear_caches()
    elif route == "sharded":
        monkeypatch.setattr(tuning, "SHARDED_ELEMENTS", 1)
        mesh = Mesh(np.array(jax.devices("cpu")[:2]), ("rows",))
        params = jax.device_put(params, jaxnn.shardings(model, mesh))
    else:
        monkeypatch.setattr(gpu_rules, "spare_bytes", lambda *_: 0)
    run = train(params=params)
    assert run.plan.choices[choice][0] == chosen and run.plan.choices["attention"][0] == "fused"
    close((run.params, run.history), (expected.params, expected.history), rtol=1e-4, atol=1e-5)


def test_a_step_that_cannot_fit_is_refused_with_its_memory(monkeypatch):
    monkeypatch.setattr(devices, "memory_bytes", lambda _: 1000)
    model, x = jaxnn.Dense(16, 16), steps(2)
    start = jaxnn.init_train_state(model, random_params(model), SGD, key=KEY)
    refused = functools.partial(pytest.raises, ValueError, match=r"GiB.*plan.memory.*Remat")
    with refused():
        jaxnn.fit(model, start.params, x, x, key=KEY, epochs=1, loss=jaxnn.squared_error)
    with refused():
        jaxnn.train_step(model, SGD, start, x, x, loss=jaxnn.squared_error)


def test_remat_keeps_products_or_only_inputs(tmp_path):
    def products(model):
        gradient = jax.grad(lambda p: jnp.sin(model.apply(p, x)).sum())
        close(
            gradient(params),
            jax.grad(lambda p: jnp.sin(inner.apply(p, x)).sum())(params),
            atol=1e-5,
        )
        return str(jax.make_jaxpr(gradient)(params)).count("dot_general")

    inner, x = jaxnn.mlp([16, 4, 4], activation="tanh"), steps(2)
    params, lean = random_params(inner), jaxnn.Remat(inner, keep="products")
    assert products(inner) == products(lean) < products(jaxnn.Remat(inner))
    jaxnn.save(tmp_path / "model.safetensors", lean, params)
    assert jaxnn.load(tmp_path / "model.safetensors").model == lean
    with pytest.raises(ValueError, match="keep"):
        jaxnn.Remat(inner, keep="all")
