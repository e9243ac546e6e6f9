"""The faults that `split` and the scaler must not have."""

from functools import partial

import jax
import numpy as np
import pytest

import jaxnn
from jaxnn import Dense
from tests.support import KEY, close


def test_whole_number_amounts_are_not_classes():
    y = np.random.default_rng(0).exponential(220, 600).round()
    found, plain = (jaxnn.split(KEY, y, y, stratify=stratify)[1][1] for stratify in (True, False))
    assert found.tolist() == plain.tolist()


@pytest.mark.parametrize("y", [(np.arange(200) < 10)[:, None] * 1.0, np.arange(200) % 40])
def test_a_column_of_classes_and_many_common_classes_are_stratified(y):
    for seed in range(5):
        held_out = jaxnn.split(jax.random.key(seed), y, y)[1][1]
        assert (
            5 * np.unique(held_out, return_counts=True)[1] == np.unique(y, return_counts=True)[1]
        ).all()


def test_a_mask_is_never_dropped():
    masked = np.ma.masked_less(np.arange(10), 2)
    for x, y in [(masked, np.arange(10)), (np.arange(10), masked)]:
        with pytest.raises(TypeError, match="masked array"):
            jaxnn.split(KEY, x, y)


def test_a_column_that_differs_only_by_rounding_is_constant():
    scaler = jaxnn.fit_scaler([[0.3], [0.1 + 0.2]])
    close(jaxnn.standardize(scaler, [[0.31]]), np.array([[0.01]]))


def test_standardize_is_loud_where_float32_would_hide_the_spread():
    times = 1.7e9 + np.arange(5.0)[:, None]
    scaler = jaxnn.fit_scaler(times)
    close(jaxnn.standardize(scaler, times)[:, 0], np.arange(-2, 3) / np.sqrt(2))
    assert np.isnan(jax.jit(jaxnn.standardize)(scaler, times)).all()
    with pytest.raises(ValueError, match="outside jit"):
        jax.jit(partial(jaxnn.standardize, scaler))(times)


@pytest.mark.parametrize("start", [2**24, 2**31])
def test_integer_features_never_merge_in_silence(start):
    x, model, params = (
        np.array([[start], [start + 1]]),
        Dense(1, 1, use_bias=False),
        {"weight": np.ones((1, 1))},
    )
    for route in (model.apply, jaxnn.dense, partial(jaxnn.predict, model)):
        with pytest.raises(ValueError, match=r"x\[1, 0\] is .* merge"):
            route(params, x)
    assert np.isnan(jax.jit(model.apply)(params, np.int32([[2**24 + 1]])))


def test_padded_labels_are_split_with_their_lengths():
    y = jaxnn.pad([[1] * length for length in range(1, 11)])
    (x_kept, kept), (x_held, held) = jaxnn.split(jax.random.key(0), np.arange(1, 11), y)
    assert len(held) == 2
    for x, labels in [(x_kept, kept), (x_held, held)]:
        assert labels.lengths.tolist() == labels.values.sum(axis=1).tolist() == x.tolist()
