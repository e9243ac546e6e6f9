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
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_results_are_exactly_those_of_jax(name, dtype):
    x = X.astype(dtype)
    assert_identical(getattr(jaxnn, name)(x), getattr(jax.nn, name)(x))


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
    assert sorted(typing.get_args(ActivationName)) == sorted(NAMES)


def test_a_padded_batch_of_python_floats_gives_no_warning_about_float64():
    assert jaxnn.relu(jaxnn.pad([[-1.0], [2.0, 3.0]])).values.tolist() == [[0, 0], [2, 3]]
