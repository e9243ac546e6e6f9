"""Resizing, against literals. tests/peers compares it with PyTorch."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads

import jaxnn
from jaxnn import Resize, resize
from tests.support import assert_identical, close

RAMP = np.arange(9.0).reshape(1, 9, 1)


@pytest.mark.parametrize(
    ("method", "expected"), [("nearest", [1, 4, 7]), ("linear", [1, 4, 7]), ("floor", [0, 3, 6])]
)
def test_shrinking_takes_the_centre_of_each_cell(method, expected):
    assert Resize(1 / 3, method).apply({}, RAMP).ravel().tolist() == expected
    assert resize(RAMP, 3, method=method).ravel().tolist() == expected


def test_a_ratio_of_sizes_gives_that_size():
    for old in range(1, 100):
        x = jax.ShapeDtypeStruct((1, old, 1), np.float32)
        assert jax.eval_shape(Resize(32 / old).apply, {}, x).shape == (1, 32, 1)


@pytest.mark.breadth
@pytest.mark.parametrize("scale", [0.4, 1.5])
@pytest.mark.parametrize(
    ("method", "antialias"),
    [("cubic", True), ("linear", True), ("cubic", False), ("nearest", False), ("floor", False)],
)
def test_each_padded_sequence_is_resized_as_it_is_alone(rng, scale, method, antialias):
    layer = Resize(scale, method, antialias=antialias)
    rows = [rng.standard_normal((length, 2), np.float32) for length in (9, 5)]
    expected = jaxnn.pad([layer.apply({}, row[None])[0] for row in rows])
    close(layer.apply({}, jaxnn.pad(rows)), expected.values, atol=1e-6)


@pytest.mark.parametrize("layer", [Resize(size=4), Resize(2, "linear", align_corners=True)])
def test_padded_sequences_that_would_each_need_their_own_factor_are_refused(layer):
    with pytest.raises(ValueError, match="its own factor"):
        layer.apply({}, jaxnn.pad([np.ones((3, 1)), np.ones((2, 1))]))


@pytest.mark.slow
@pytest.mark.parametrize("option", ["antialias", "align_corners"])
def test_the_function_equals_the_layer_and_has_two_derivatives(rng, x64, option):
    x, options = rng.standard_normal((2, 7, 3, 1)), {"method": "cubic", option: True}
    function = functools.partial(resize, size=(3, 5), **options)
    check_grads(lambda x: jnp.sin(function(x)), (x,), order=2)
    close(jax.vmap(function)(x[None])[0], function(x))
    for dtype in (jnp.float64, jnp.bfloat16):
        y = Resize(size=(3, 5), **options).apply({}, x.astype(dtype))
        assert y.dtype == dtype
        close(y, jax.jit(function)(x.astype(dtype)))


@pytest.mark.slow
@pytest.mark.parametrize("size", [40, 2000])
def test_the_gradient_and_a_strong_antialias_on_short_and_long_axes(size):
    def function(x):
        return resize(x, 4, method="linear", antialias=True)

    # Away from the ends, a ramp stays a ramp, and every input has the same total weight.
    ramp = jnp.arange(size, dtype=float).reshape(1, -1, 1)
    close(function(ramp)[0, 1:3, 0], np.array([3, 5]) * size / 8 - 0.5)
    gradient = jax.grad(lambda x: function(x).sum())(ramp)
    close(gradient[0, size // 2, 0], 4 / size)


def test_options_are_checked_and_survive_a_file(tmp_path):
    for options in ({}, {"scale": 2, "size": 2}, {"size": 0}, {"scale": 2, "antialias": True}):
        with pytest.raises(ValueError, match=r"size|method"):
            Resize(**options)
    layer = Resize(method="linear", size=[3], antialias=True)
    assert repr(layer) == "Resize(method='linear', size=(3,), antialias=True)"
    jaxnn.save(tmp_path / "model", layer, {})
    assert_identical(jaxnn.load(tmp_path / "model").model.apply({}, RAMP), layer.apply({}, RAMP))
