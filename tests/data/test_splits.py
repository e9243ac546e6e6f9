"""Tests `split`, which divides a data set into a training set and a held-out set."""

import jax
import numpy as np
import pytest

import jaxnn
from tests.support import KEY


def test_split_keeps_rows_with_their_labels_and_preserves_class_proportions():
    y = np.repeat([0, 1, 2, 3], [50, 30, 19, 1])
    (kept, y_kept), (held, y_held) = jaxnn.split(KEY, np.arange(100), y)
    assert sorted([*kept, *held]) == list(range(100))
    assert (y[kept] == y_kept).all() and (y[held] == y_held).all()
    assert np.bincount(y_held, minlength=4).tolist() == [10, 6, 4, 0]


def test_split_is_determined_by_the_key():
    def held(seed):
        return jaxnn.split(jax.random.key(seed), range(50), np.linspace(0, 1, 50))[1][0].tolist()

    assert held(0) == held(0) != held(1)
    assert len(held(0)) == 10


@pytest.mark.parametrize(("rows", "fraction"), [(3, 0.2), (4, 0), (4, 1)])
def test_split_rejects_bad_arguments(rows, fraction):
    with pytest.raises(ValueError, match=r"same number of rows|fraction"):
        jaxnn.split(KEY, range(4), range(rows), fraction=fraction)


def test_integer_quantities_are_not_stratified():
    y = np.random.default_rng(0).exponential(220, 600).round()
    stratified, unstratified = (
        jaxnn.split(KEY, y, y, stratify=stratify)[1][1] for stratify in (True, False)
    )
    assert stratified.tolist() == unstratified.tolist()


@pytest.mark.parametrize("y", [(np.arange(200) < 10)[:, None] * 1.0, np.arange(200) % 40])
def test_a_column_of_classes_and_many_common_classes_are_stratified(y):
    for seed in range(5):
        held_out = jaxnn.split(jax.random.key(seed), y, y)[1][1]
        held_out_counts = np.unique(held_out, return_counts=True)[1]
        assert (5 * held_out_counts == np.unique(y, return_counts=True)[1]).all()


def test_split_rejects_masked_arrays():
    masked = np.ma.masked_less(np.arange(10), 2)
    for x, y in [(masked, np.arange(10)), (np.arange(10), masked)]:
        with pytest.raises(TypeError, match="masked array"):
            jaxnn.split(KEY, x, y)


def test_padded_labels_are_split_with_their_lengths():
    y = jaxnn.pad([[1] * length for length in range(1, 11)])
    (x_kept, kept), (x_held, held) = jaxnn.split(jax.random.key(0), np.arange(1, 11), y)
    assert len(held) == 2
    for x, labels in [(x_kept, kept), (x_held, held)]:
        assert labels.lengths.tolist() == labels.values.sum(axis=1).tolist() == x.tolist()
