"""Tests that every built-in layer runs under `jax.shard_map`, with its check of varying axes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

import jaxnn
from jaxnn._files.architecture import BUILT_IN
from jaxnn._model.structure import all_layers
from tests.support import KEY, close, random_params, sequences

pytestmark = pytest.mark.devices

DENSE = jaxnn.Dense(4, 4)
PADDED = sequences((5, 2, 0, 3), 4)
IDS = jaxnn.pad([[1, 2, 3], [4], [0, 2], [3]])


def with_lora(layer):
    return jaxnn.parts.add_lora(layer, random_params(layer), jaxnn.Dense, key=KEY, rank=2)[0]


LAYERS = [
    jaxnn.LSTM(4, 4),
    jaxnn.GRU(4, 4),
    jaxnn.GRU(4, 4, reverse=True),
    jaxnn.Activation("gelu"),
    jaxnn.Activation("softmax"),
    jaxnn.Attention(4, 2),
    jaxnn.Attention(4, 2, kv_heads=1, causal=True, window=3, rotary=100),
    jaxnn.AvgPool(2),
    jaxnn.MaxPool(2),
    jaxnn.BatchNorm(4),
    jaxnn.Conv(4, 4, (3,)),
    jaxnn.Conv(4, 4, (3,), stride=2, groups=4),
    jaxnn.ConvTranspose(4, 4, (3,), stride=2),
    DENSE,
    jaxnn.Dropout(0.5),
    jaxnn.DropPath(0.5),
    jaxnn.Embedding(5, 4),
    jaxnn.Ensemble(jaxnn.GRU(4, 4), 2),
    jaxnn.Experts(DENSE, 4, 3),
    jaxnn.Flatten(),
    jaxnn.Reshape((-1, 2)),
    jaxnn.Frozen(DENSE),
    *(jaxnn.GlobalPool(kind) for kind in ("mean", "max", "first", "last")),
    jaxnn.GroupNorm(4, 2),
    jaxnn.LayerNorm(4),
    jaxnn.RMSNorm(4),
    jaxnn.LowPrecision(DENSE),
    jaxnn.Parallel([DENSE, jaxnn.LSTM(4, 4)]),
    jaxnn.PositionEmbedding(8, 4),
    jaxnn.Remat(jaxnn.LSTM(4, 4)),
    jaxnn.Repeat(jaxnn.GRU(4, 4), 5),
    jaxnn.Residual(DENSE),
    jaxnn.Resize(2),
    jaxnn.Resize(1.5, "linear"),
    jaxnn.SpectralNorm(DENSE),
    jaxnn.WeightNorm(DENSE),
    jaxnn.transformer(5, 4, 2, 2),
    jaxnn.LogProbs(jaxnn.transformer(5, 4, 1, 2)),
    with_lora(jaxnn.Attention(4, 2)),
]
WITH_LOOPS_OR_CUSTOM_DERIVATIVES = (
    *(jaxnn.LSTM, jaxnn.Repeat, jaxnn.SpectralNorm, jaxnn.Experts),
    *(jaxnn.Conv, jaxnn.Embedding, jaxnn.LowPrecision),
)


def inputs_for(layer, is_padded):
    takes_ids = any(isinstance(node.layer, jaxnn.Embedding) for node in all_layers(layer))
    x = IDS if takes_ids else PADDED
    return x if is_padded else x.filled(1)


def mesh():
    return Mesh(jax.devices("cpu")[:2], ("devices",))


def forward(layer, params, x):
    """Returns the outputs at inference and in training."""
    state = layer.init_state()
    trained, *_ = jaxnn.apply_with_extras(layer, params, x, state=state, key=KEY, training=True)
    return layer.apply(params, x, state=state), trained


def with_gradient(function, params):
    def loss(params):
        outputs = function(params)
        return sum(jnp.sin(y).sum() for y in outputs), outputs

    return jax.jit(jax.grad(loss, has_aux=True))(params)


def tolerance(layer):
    return 5e-2 if isinstance(layer, jaxnn.LowPrecision) else 2e-4


def concatenate(results):
    return jax.tree.map(lambda *arrays: jnp.concatenate(arrays), *results)


def test_the_list_has_every_built_in_layer():
    tested = {type(node.layer) for layer in LAYERS for node in all_layers(layer)}
    own = {cls for cls in BUILT_IN.values() if cls.__module__.startswith("jaxnn.layers")}
    assert own - tested == set()


@pytest.mark.parametrize(
    ("layer", "is_padded"),
    [
        (layer, is_padded)
        for layer in LAYERS
        for is_padded in (False, True)
        if not (is_padded and isinstance(layer, jaxnn.Flatten | jaxnn.Reshape))
    ],
    ids=lambda value: repr(value)[:40],
)
@pytest.mark.breadth
def test_sharded_rows_give_the_outputs_and_gradient_of_a_loop_over_the_shards(layer, is_padded):
    params, x = random_params(layer), inputs_for(layer, is_padded)
    run = jax.jit(lambda params, x: forward(layer, params, x))
    sharded = jax.shard_map(run, mesh=mesh(), in_specs=(P(), P("devices")), out_specs=P("devices"))
    found = with_gradient(lambda params: sharded(params, x), params)
    expected = with_gradient(lambda p: concatenate([run(p, x[:2]), run(p, x[2:])]), params)
    close(found, expected, rtol=tolerance(layer), atol=tolerance(layer))


@pytest.mark.parametrize(
    "layer",
    [layer for layer in LAYERS if isinstance(layer, WITH_LOOPS_OR_CUSTOM_DERIVATIVES)],
    ids=lambda layer: repr(layer)[:40],
)
@pytest.mark.breadth
def test_each_device_may_have_its_own_params_for_the_same_inputs(layer):
    x = inputs_for(layer, is_padded=True)
    params = jax.tree.map(lambda *a: np.stack(a), random_params(layer), random_params(layer, 2))

    def run(params, i=0):
        return forward(layer, jax.tree.map(lambda array: array[i], params), x)

    sharded = jax.shard_map(run, mesh=mesh(), in_specs=P("devices"), out_specs=P("devices"))
    expected = with_gradient(lambda params: concatenate([run(params), run(params, 1)]), params)
    close(with_gradient(sharded, params), expected, rtol=tolerance(layer), atol=tolerance(layer))


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (jaxnn.Conv(3, 32, (3, 3)), (256, 32, 32, 3)),
        (jaxnn.Conv(32, 32, (3, 3), groups=32), (256, 32, 32, 32)),
        (jaxnn.ConvTranspose(32, 32, (2, 2), stride=2), (256, 16, 16, 32)),
        (jaxnn.MaxPool(2), (256, 32, 32, 32)),
        (jaxnn.MaxPool(3, stride=2, padding="same"), (256, 32, 32, 32)),
        (jaxnn.AvgPool(2), (256, 32, 32, 32)),
        (jaxnn.BatchNorm(32), (256, 32, 32, 32)),
        (jaxnn.Dense(4096, 4096), (2, 4096)),
        (jaxnn.Dense(64, 2), (8192, 64)),
        (jaxnn.Attention(64, 4, causal=True), (8, 4096, 64)),
        (jaxnn.Experts(jaxnn.mlp([64, 256, 64]), 64, 16), (64, 256, 64)),
        (jaxnn.Repeat(jaxnn.mlp([256, 1024, 256]), 12), (64, 256, 256)),
    ],
    ids=lambda value: repr(value)[:40],
)
@pytest.mark.breadth
def test_the_fast_paths_for_large_arrays_trace_with_their_gradients(layer, shape):
    def loss(params, x):
        return sum(y.sum() for y in forward(layer, params, x))

    def gradients(params, x):
        return jax.grad(loss, (0, 1))(params, x)

    specs = P(), P("devices")
    sharded = jax.shard_map(gradients, mesh=mesh(), in_specs=specs, out_specs=specs)
    arguments = jax.eval_shape(layer.init, KEY), jax.ShapeDtypeStruct(shape, np.float32)
    found = jax.eval_shape(sharded, *arguments)
    assert jax.tree.map(np.shape, found) == jax.tree.map(np.shape, arguments)


@pytest.mark.parametrize(
    "layer",
    [jaxnn.LSTM(4, 4), jaxnn.GRU(4, 4), jaxnn.Attention(4, 2, causal=True)],
    ids=repr,
)
@pytest.mark.breadth
def test_advance_runs_on_sharded_rows(layer):
    params, x = random_params(layer), PADDED.filled(1)

    def in_two_segments(x):
        _, carry = jaxnn.advance(layer, params, x[:, :2], room=6)
        return jaxnn.advance(layer, params, x[:, 2:], carry)[0]

    rows = P("devices")
    sharded = jax.shard_map(in_two_segments, mesh=mesh(), in_specs=rows, out_specs=rows)
    close(jax.jit(sharded)(x), layer.apply(params, x)[:, 2:], atol=1e-5)
