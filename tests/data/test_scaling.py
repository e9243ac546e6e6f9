"""Tests `fit_scaler` and `standardize`."""

from functools import partial

import jax
import numpy as np
import pytest

import jaxnn
from tests.support import close


def test_scaler_handles_missing_constant_empty_and_huge_columns():
    nan = np.nan
    x = np.array([[1, 0.1, nan, 1e300], [3, 0.1, nan, -1e300], [nan, 0.1, nan, nan]])
    scaler = jaxnn.fit_scaler(x)
    close(scaler, {"mean": np.array([2, 0.1, 0, 0]), "scale": np.array([1, 1, 1, 1e300])})
    assert jaxnn.standardize(scaler, x).tolist() == [[-1, 0, 0, 1], [1, 0, 0, -1], [0, 0, 0, 0]]


def test_standardize_keeps_float64_precision_and_works_under_jit():
    assert jaxnn.standardize(jaxnn.fit_scaler([[1e12], [1e12 + 2]]), [[1e12 + 3]]) == 2
    scaled = jax.jit(jaxnn.standardize)(jaxnn.fit_scaler([[0], [4]]), np.array([[6], [np.nan]]))
    assert scaled.tolist() == [[2], [0]]


def test_scaler_rejects_infinity_and_a_different_number_of_features():
    with pytest.raises(ValueError, match=r"x\[1, 0\] is infinite"):
        jaxnn.fit_scaler([[0], [np.inf]])
    with pytest.raises(ValueError, match="1 features"):
        jaxnn.standardize(jaxnn.fit_scaler([[0], [1]]), [[1, 2]])


def test_a_column_that_differs_only_by_rounding_is_constant():
    scaler = jaxnn.fit_scaler([[0.3], [0.1 + 0.2]])
    close(jaxnn.standardize(scaler, [[0.31]]), np.array([[0.01]]))


def test_standardize_raises_or_gives_nan_where_float32_would_hide_the_variation():
    times = 1.7e9 + np.arange(5.0)[:, None]
    scaler = jaxnn.fit_scaler(times)
    close(jaxnn.standardize(scaler, times)[:, 0], np.arange(-2, 3) / np.sqrt(2))
    assert np.isnan(jax.jit(jaxnn.standardize)(scaler, times)).all()
    with pytest.raises(ValueError, match="outside jit"):
        jax.jit(partial(jaxnn.standardize, scaler))(times)
