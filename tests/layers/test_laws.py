"""Tests that every built-in layer obeys the laws for layers, by itself and in random stacks.

The laws, such as "padding has no effect", are under "Laws for layers" in docs/numerics.md.
`jaxnn.testing.check_layer` verifies them.
"""

import jax
import numpy as np
import optax
import pytest

import jaxnn
from jaxnn.testing import check_layer
from tests.support import KEY, assert_identical, close, random_params, sequences

# The random stacks are built from these layers, which all map 4 features to 4 features.
STACKABLE_LAYERS = [
    jaxnn.Dense(4, 4),
    jaxnn.Activation("softmax"),
    jaxnn.Dropout(0.5),
    jaxnn.BatchNorm(4),
    jaxnn.LayerNorm(4),
    jaxnn.RMSNorm(4),
    jaxnn.GroupNorm(4, 2),
    jaxnn.PositionEmbedding(64, 4),
    jaxnn.Conv(4, 4, (3,), stride=2),
    jaxnn.Conv(4, 4, (2,), padding="causal", dilation=2, groups=4),
    jaxnn.ConvTranspose(4, 4, (3,), stride=2),
    jaxnn.MaxPool((2,), padding="same"),
    jaxnn.AvgPool((3,), stride=1, padding="same"),
    jaxnn.Attention(4, 2, dropout=0.2),
    jaxnn.Attention(4, 2, kv_heads=1, causal=True, window=3, rotary=100),
    jaxnn.LSTM(4, 4),
    jaxnn.GRU(4, 4, reverse=True),
]
OTHER_LAYERS = [
    jaxnn.Experts(jaxnn.mlp([4, 5, 4]), 4, 3),
    jaxnn.DropPath(0.5),
    jaxnn.Resize(2),
    jaxnn.Resize(1.5, "cubic"),
    jaxnn.Resize(0.5, "linear"),
    jaxnn.Resize(0.5, "cubic", antialias=True),
    jaxnn.Dropout(0.5, shared_axes=(1,)),
    jaxnn.Activation("glu"),
    jaxnn.Activation(lambda h: h * jax.nn.sigmoid(2 * h)),
    jaxnn.LayerNorm(4, use_scale=False),
    jaxnn.SpectralNorm(jaxnn.Conv(4, 4, (2,), padding="causal")),
    jaxnn.WeightNorm(jaxnn.Dense(4, 4, weight_init=("normal", 0.5))),
]
POOLS = [jaxnn.GlobalPool(kind) for kind in ("mean", "max", "first", "last")]
IDS = jaxnn.pad([[1, 2, 3], [4], [0, 2]])


@pytest.mark.parametrize("layer", STACKABLE_LAYERS + OTHER_LAYERS + POOLS, ids=repr)
@pytest.mark.breadth
def test_sequence_layers_pass_check_layer(layer):
    check_layer(layer, sequences((5, 2, 3), 4))


@pytest.mark.slow
def test_token_id_layers_pass_check_layer():
    check_layer(jaxnn.Embedding(5, 4), IDS)
    check_layer(jaxnn.transformer(5, 4, 2, 2), IDS, causal=True)


@pytest.mark.slow
def test_image_layers_pass_check_layer(rng):
    layers = [jaxnn.Conv(2, 2, (3, 3)), jaxnn.MaxPool(2), jaxnn.ConvTranspose(2, 2, (2, 2))]
    check_layer(jaxnn.Sequential([*layers, jaxnn.Flatten()]), rng.normal(size=(3, 4, 4, 2)))


def random_stack(rng):
    def block():
        layer = STACKABLE_LAYERS[rng.integers(len(STACKABLE_LAYERS))]
        wrappers = [jaxnn.Remat, lambda inner: inner, lambda inner: jaxnn.Ensemble(inner, 2)]
        real_steps = np.ones((1, 6), bool)
        keeps_length = layer.output_steps(real_steps).shape == real_steps.shape
        if keeps_length:
            wrappers += [jaxnn.Residual, lambda inner: jaxnn.Repeat(inner, 2)]
        return wrappers[rng.integers(len(wrappers))](layer)

    return jaxnn.Sequential([block(), block(), block(), POOLS[rng.integers(4)]])


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.slow
def test_in_a_random_stack_padding_changes_no_value_or_gradient(seed):
    model = random_stack(np.random.default_rng(seed))
    params, x = random_params(model), sequences((3, 6, 0), 4, 7, seed)

    @jax.jit
    def first_row_gradient_and_outputs(x):
        def run(params):
            y = model.apply(params, x, state=model.init_state())[0]
            return y @ np.float32([1, -2, 3, 0.5]), y

        return jax.grad(run, has_aux=True)(params)

    close(
        first_row_gradient_and_outputs(x),
        first_row_gradient_and_outputs(x.values[:1, :3]),
        rtol=1e-3,
        atol=2e-5,
    )


MIXED_MODEL = jaxnn.Sequential(
    [jaxnn.Embedding(5, 4), *STACKABLE_LAYERS[5:-3], jaxnn.LSTM(4, 4), jaxnn.GRU(4, 4), POOLS[0]]
)


@pytest.mark.parametrize(
    "model",
    [
        MIXED_MODEL,
        jaxnn.transformer(5, 4, 2, 2),
        jaxnn.Sequential([jaxnn.Embedding(5, 4), *OTHER_LAYERS[:5], OTHER_LAYERS[-1]]),
    ],
    ids=["all", "lm", "others"],
)
def test_built_in_layers_save_and_load(tmp_path, model):
    params = random_params(model)
    jaxnn.save(tmp_path / "model", model, params)
    saved = jaxnn.load(tmp_path / "model")
    assert saved.model == model
    assert_identical(saved.params, params)


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@pytest.mark.slow
def test_a_training_step_lowers_for_accelerators_with_the_xla_convolution(platform):
    sgd = optax.sgd(0.1)
    start = jaxnn.init_train_state(MIXED_MODEL, random_params(MIXED_MODEL), sgd, key=KEY)
    step = jax.jit(lambda state, x, y: jaxnn.train_step(MIXED_MODEL, sgd, state, x, y))
    exported = jax.export.export(step, platforms=[platform])(start, IDS, np.arange(3))
    assert "stablehlo.convolution" in exported.mlir_module()


@pytest.mark.slow
def test_a_sweep_and_a_fit_on_a_mesh_give_the_same_params_as_train_step():
    layers = [jaxnn.Conv(4, 4, (3,), stride=2), jaxnn.Attention(4, 2), jaxnn.GRU(4, 4), POOLS[3]]
    model = jaxnn.Sequential([jaxnn.Embedding(5, 4), *layers])
    params, y, sgd = random_params(model), np.arange(3), optax.sgd(0.5)
    start = jaxnn.init_train_state(model, params, sgd, key=KEY)
    expected = jaxnn.train_step(model, sgd, start, IDS, y)[0].params
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:2], ("rows",))
    run = jaxnn.fit(model, params, IDS, y, key=KEY, epochs=1, optimizer=sgd, mesh=mesh)
    close(run.params, expected, atol=1e-5)
    grid = {"learning_rate": [0.1, 0.5]}
    runs = jaxnn.sweep(
        model, IDS, y, key=KEY, epochs=1, params=params, make_optimizer=optax.sgd, grid=grid
    )
    close(runs.run(1)[1].params, expected, atol=1e-5)
