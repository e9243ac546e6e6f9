"""The padding options of convolutions and pools, alone and together with other features."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads

import jaxnn
from tests.support import KEY, close, random_params, sequences

LAYERS = [
    jaxnn.Conv(3, 2, (4,), stride=2, padding=((1, 3),), padding_mode="reflect"),
    jaxnn.Conv(3, 2, (3,), dilation=2, padding_mode="circular"),
    jaxnn.ConvTranspose(3, 6, (3,), stride=2, padding=((2, 1),), groups=3, dilation=2),
    jaxnn.ConvTranspose(3, 2, (2,), padding="valid", dilation=3, output_padding=2),
    jaxnn.MaxPool((3,), stride=2, padding=((1, 0),), ceil_mode=True),
    jaxnn.AvgPool(4, stride=3, padding=1, ceil_mode=True, count_include_pad=True),
    jaxnn.AvgPool(3, padding=((0, 1),), ceil_mode=True),
]
each_layer = pytest.mark.parametrize("layer", LAYERS, ids=repr)


def column(*values):
    return [[[float(value)] for value in values]]


def test_same_padding_splits_the_inputs_into_patches():
    assert jaxnn.max_pool(column(*range(8)), (4,), padding="same").ravel().tolist() == [3, 7]
    params = {"weight": np.ones((4, 1, 1))}
    assert jaxnn.conv(params, column(*range(8)), stride=4).ravel().tolist() == [6, 22]
    assert (
        jaxnn.conv_transpose(params, column(1, 2), stride=4).ravel().tolist() == [1] * 4 + [2] * 4
    )


@pytest.mark.parametrize(
    ("mode", "expected"),
    [
        ("reflect", [3, 2, 1, 2, 3, 2, 1, 2, 3]),
        ("circular", [2, 3, 1, 2, 3, 1, 2, 3, 1]),
        ("zeros", [0, 0, 1, 2, 3, 0, 0, 0, 0]),
    ],
)
@pytest.mark.breadth
def test_padding_longer_than_the_inputs_continues_the_pattern(mode, expected):
    y = jaxnn.conv({"weight": [[[1.0]]]}, column(1, 2, 3), padding=[(2, 4)], padding_mode=mode)
    assert y.ravel().tolist() == expected


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"padding": 1, "count_include_pad": True}, [1, 3, 5, 3]),
        ({"padding": 1}, [1.5, 3, 5, 6]),
        ({"padding": "same"}, [1.5, 3, 5]),
    ],
)
@pytest.mark.breadth
def test_ceil_mode_adds_a_window_whose_overhang_never_counts(options, expected):
    y = jaxnn.avg_pool(column(1, 2, 3, 4, 5, 6), 3, stride=2, ceil_mode=True, **options)
    close(y.ravel(), np.array(expected))


@each_layer
@pytest.mark.breadth
def test_each_sequence_gives_what_it_gives_alone(layer):
    params, x = random_params(layer), sequences(lengths=(6, 1, 0, 4))
    y = jax.jit(layer.apply)(params, x)
    for i, length in enumerate(x.lengths):
        inputs = x.values[i : i + 1, :length]
        alone = jax.jit(layer.apply)(params, inputs)[0] if length else y[i, :0]
        close(y[i, : len(alone)], alone, atol=1e-5)
        assert not y[i, len(alone) :].any()


def test_a_sequence_that_a_transpose_crops_to_nothing_raises_or_gives_nan():
    layers = [jaxnn.ConvTranspose(3, 2, (3,), stride=2, padding=((2, 1),)), jaxnn.GlobalPool("max")]
    model, x = jaxnn.Sequential(layers), sequences(lengths=(2, 1))
    with pytest.raises(ValueError, match=r"sequence 1 has 1 steps.*needs 2"):
        model.apply(random_params(model), x)
    y = jax.jit(model.apply)(random_params(model), x)
    assert np.isnan(y).tolist() == [[False, False], [True, True]]


@each_layer
@pytest.mark.slow
def test_second_derivatives_under_vmap_in_float64(layer):
    x = sequences(lengths=(6, 2))

    def outputs(params, values):
        return jax.vmap(lambda a: layer.apply(params, jaxnn.Padded(a, x.lengths)))(values)

    with jax.enable_x64():
        values = np.nan_to_num(np.stack([x.values, -x.values]))
        arguments = jax.tree.map(jnp.float64, (random_params(layer), values))
        check_grads(jax.jit(outputs), arguments, order=2, eps=1e-6)


@each_layer
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
@pytest.mark.slow
def test_16_bits_are_kept(layer, dtype):
    params, x = random_params(layer), sequences(lengths=(6, 2))
    low_params, values = jax.tree.map(lambda a: a.astype(dtype), (params, x.values))
    y = jax.jit(layer.apply)(low_params, jaxnn.Padded(values, x.lengths))
    assert y.dtype == dtype
    close(y, jax.jit(layer.apply)(params, x), atol=0.05)


@pytest.mark.parametrize(
    "layer",
    [
        jaxnn.AvgPool(3, stride=(1, 2), padding=((2, 0), (1, 0)), ceil_mode=True),
        jaxnn.AvgPool(3, stride=(1, 2), padding="causal", count_include_pad=True),
        jaxnn.MaxPool(3, stride=1, padding=("causal", (0, 2))),
        jaxnn.Conv(2, 2, (3, 2), padding=((2, 0), (0, 1))),
        jaxnn.Conv(2, 2, (1, 3), padding_mode="circular"),
    ],
    ids=repr,
)
@pytest.mark.slow
def test_segments_give_the_outputs_of_the_entire_sequence(rng, layer):
    params, x = random_params(layer), rng.normal(size=(2, 4, 5, 2)).astype("f4")
    first, carry = jaxnn.advance(layer, params, x[:, :1])
    rest, _ = jaxnn.advance(layer, params, x[:, 1:], carry)
    close(np.concatenate([first, rest], axis=1), layer.apply(params, x), atol=1e-5)


@pytest.mark.parametrize("mode", ["reflect", "circular"])
def test_padding_that_copies_later_steps_is_not_causal(mode):
    layer = jaxnn.Conv(1, 1, (3,), padding="causal", padding_mode=mode)
    with pytest.raises(ValueError, match="not causal"):
        jaxnn.advance(layer, random_params(layer), np.ones((1, 4, 1)))


@pytest.mark.slow
def test_a_grouped_transpose_scales_its_weight_by_the_inputs_of_one_group():
    params = jaxnn.init_conv_transpose(KEY, 64, 32, (8,), groups=4)
    assert (params["weight"].shape, params["bias"].shape) == ((8, 64, 8), (32,))
    close(params["weight"].var(), 2 / (8 * 16), rtol=0.1)


def test_the_options_survive_saving(tmp_path):
    model = jaxnn.Parallel(LAYERS)
    jaxnn.save(tmp_path / "model", model, random_params(model))
    assert jaxnn.load(tmp_path / "model").model == model


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: jaxnn.Conv(1, 1, (3,), padding=(1, 2)), r"such as \(\(1, 2\),\)"),
        (lambda: jaxnn.Conv(1, 1, (3, 3), padding=((1, 2),)), "each spatial axis"),
        (lambda: jaxnn.Conv(1, 1, (3,), padding=((1, -1),)), "padding"),
        (lambda: jaxnn.Conv(1, 1, (3,), padding=((1, 2, 3),)), "padding"),
        (lambda: jaxnn.Conv(1, 1, (3,), padding_mode="wrap"), "circular"),
        (lambda: jaxnn.ConvTranspose(4, 3, (3,), groups=2), "out_features"),
        (lambda: jaxnn.ConvTranspose(1, 1, (3,), padding=0, output_padding=1), "less than"),
        (lambda: jaxnn.init_conv(KEY, 3, 4, (3,), groups=2), "in_features"),
        (lambda: jaxnn.init_conv_transpose(KEY, 3, 4, 3), "kernel"),
        (lambda: jaxnn.MaxPool(2, padding=((0, 2),)), "whole window"),
        (lambda: jaxnn.AvgPool(2, ceil_mode="yes"), "ceil_mode"),
    ],
)
def test_invalid_options_are_rejected(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make()
