import jax
import numpy as np
import pytest

import jaxnn
from tests.support import KEY, close


def test_split_keeps_every_row_with_its_label_and_each_class_its_share():
    y = np.repeat([0, 1, 2, 3], [50, 30, 19, 1])
    (kept, y_kept), (held, y_held) = jaxnn.split(KEY, np.arange(100), y)
    assert sorted([*kept, *held]) == list(range(100))
    assert (y[kept] == y_kept).all() and (y[held] == y_held).all()
    assert np.bincount(y_held, minlength=4).tolist() == [10, 6, 4, 0]


def test_split_depends_on_the_key_alone():
    def held(seed):
        return jaxnn.split(jax.random.key(seed), range(50), np.linspace(0, 1, 50))[1][0].tolist()

    assert held(0) == held(0) != held(1)
    assert len(held(0)) == 10


@pytest.mark.parametrize(("rows", "fraction"), [(3, 0.2), (4, 0), (4, 1)])
def test_split_refuses_bad_arguments(rows, fraction):
    with pytest.raises(ValueError, match=r"same rows|fraction"):
        jaxnn.split(KEY, range(4), range(rows), fraction=fraction)


def test_scaler_copes_with_missing_constant_empty_and_huge_columns():
    nan = np.nan
    x = np.array([[1, 0.1, nan, 1e300], [3, 0.1, nan, -1e300], [nan, 0.1, nan, nan]])
    scaler = jaxnn.fit_scaler(x)
    close(scaler, {"mean": np.array([2, 0.1, 0, 0]), "scale": np.array([1, 1, 1, 1e300])})
    assert jaxnn.standardize(scaler, x).tolist() == [[-1, 0, 0, 1], [1, 0, 0, -1], [0, 0, 0, 0]]


def test_standardize_keeps_float64_detail_and_works_under_jit():
    assert jaxnn.standardize(jaxnn.fit_scaler([[1e12], [1e12 + 2]]), [[1e12 + 3]]) == 2
    scaled = jax.jit(jaxnn.standardize)(jaxnn.fit_scaler([[0], [4]]), np.array([[6], [np.nan]]))
    assert scaled.tolist() == [[2], [0]]


def test_scaler_refuses_infinity_and_another_width():
    with pytest.raises(ValueError, match=r"x\[1, 0\] is infinite"):
        jaxnn.fit_scaler([[0], [np.inf]])
    with pytest.raises(ValueError, match="1 features"):
        jaxnn.standardize(jaxnn.fit_scaler([[0], [1]]), [[1, 2]])
