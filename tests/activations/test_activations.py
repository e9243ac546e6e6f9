"""The activation functions match `jax.nn` on arrays, and ignore the padding of a `Padded`."""

import inspect
import typing

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special

import jaxnn
from jaxnn.typing import ActivationName
from tests.support import assert_identical, close, sequences

NAMES = jaxnn.activations.__all__
X = np.float32([[-30, -1.5, -0.0, 0.25], [0, 1e-3, 2, 30]])
MASK = np.array([[True, False, True, True], [False, True, True, False]])
OPTIONS = [
    ("leaky_relu", {"negative_slope": 0.3}),
    ("leaky_relu", {"negative_slope": np.float32([[0.1], [0.2]])}),
    ("elu", {"alpha": 2.0}),
    ("gelu", {"approximate": False}),
    ("softmax", {"axis": 0}),
    ("softmax", {"axis": (0, 1), "where": MASK}),
    ("log_softmax", {"axis": None}),
    ("log_softmax", {"axis": -1, "where": MASK}),
]


def list_parameters(function):
    return [(p.name, p.default) for p in inspect.signature(function).parameters.values()]


@pytest.mark.parametrize("name", NAMES)
def test_parameter_names_and_defaults_match_jax(name):
    assert list_parameters(getattr(jaxnn, name)) == list_parameters(getattr(jax.nn, name))


@pytest.mark.parametrize("name", NAMES)
def test_results_are_exactly_those_of_jax(name):
    assert_identical(getattr(jaxnn, name)(X), getattr(jax.nn, name)(X))
    assert_identical(getattr(jaxnn, name)(X.tolist()), getattr(jax.nn, name)(X))


@pytest.mark.breadth
@pytest.mark.parametrize("name", typing.get_args(ActivationName))
@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
def test_16_bits_are_computed_in_float32_and_rounded_once(name, dtype):
    x = np.float32([[-200, -3, -0.3, 0.7], [150, 10, 0, 2]]).astype(dtype)
    expected = getattr(jax.nn, name)(x.astype(np.float32)).astype(dtype)
    assert_identical(jaxnn.Activation(name).apply({}, x), expected)
    if name in NAMES:
        assert_identical(getattr(jaxnn, name)(x), expected)


def test_16_bit_inputs_that_overflow_or_cancel_in_their_own_dtype():
    assert np.float64(jaxnn.softmax(np.zeros(70_000, np.float16))).sum() == pytest.approx(1, 2e-3)
    assert jaxnn.log_softmax(np.float16([10, 0, 0]))[0] == pytest.approx(-9.08e-5, 2e-3)
    assert jax.grad(lambda x: jaxnn.gelu(x).sum())(np.float16([150, -200])).tolist() == [1, 0]
    assert float(jaxnn.gelu(jnp.bfloat16(-3))) == pytest.approx(-0.00364, 4e-3)


def test_integers_become_floats_and_complex_numbers_stay():
    assert_identical(jaxnn.sigmoid([0, 0]), np.float32([0.5, 0.5]))
    for x in (jnp.array([1j]), np.array([1j])):
        close(jaxnn.tanh(x).imag, np.tan([1.0]))
    assert (jaxnn.softplus(2.0) * jnp.ones(1, jnp.bfloat16)).dtype == jnp.bfloat16


@pytest.mark.parametrize("name", NAMES)
def test_value_and_gradient_trace_to_the_same_jaxpr_as_in_jax(name):
    def trace(activation):
        return str(jax.make_jaxpr(jax.value_and_grad(lambda x: activation(x).sum()))(X))

    assert trace(getattr(jaxnn, name)) == trace(getattr(jax.nn, name))


@pytest.mark.parametrize(("name", "options"), OPTIONS)
def test_options_work_by_keyword_and_by_position(name, options):
    expected = getattr(jax.nn, name)(X, **options)
    assert_identical(getattr(jaxnn, name)(X, **options), expected)
    assert_identical(getattr(jaxnn, name)(X, *options.values()), expected)


@pytest.mark.parametrize("name", NAMES)
def test_a_padded_keeps_its_lengths_and_gets_zeros_in_its_padding(name):
    x = sequences()  # Its padding holds NaN.
    y = getattr(jaxnn, name)(x)
    assert isinstance(y, jaxnn.Padded) and np.array_equal(y.lengths, x.lengths)
    expected = np.where(x.real_steps[..., None], getattr(jax.nn, name)(x.values), 0)
    assert_identical(y.values, expected)


@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
def test_softmax_over_time_leaves_out_the_padding(name):
    x = sequences()
    y = getattr(jaxnn, name)(x, axis=1)
    expected = np.zeros(x.shape)
    for row, length in enumerate(x.lengths):
        if length:
            expected[row, :length] = getattr(special, name)(x.values[row, :length], axis=0)
    close(y.values, expected, atol=1e-6)


def test_where_combines_with_the_padding_and_may_be_a_padded():
    x = jaxnn.pad([np.float32([1, 1, 9]), np.float32([2, 2])])
    expected = np.array([[0.5, 0.5, 0], [0.5, 0.5, 0]])
    close(jaxnn.softmax(x, where=x.values < 5).values, expected)
    close(jaxnn.softmax(x, where=x < 5).values, expected)


def test_the_type_of_activation_names_lists_every_function():
    assert set(NAMES) < set(typing.get_args(ActivationName)) < set(dir(jax.nn))


def test_a_padded_batch_of_python_floats_gives_no_warning_about_float64():
    assert jaxnn.relu(jaxnn.pad([[-1.0], [2.0, 3.0]])).values.tolist() == [[0, 0], [2, 3]]
