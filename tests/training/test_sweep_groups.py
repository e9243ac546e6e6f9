"""Tests grouped splits, explicit folds, and the data and code that a sweep's runs share."""

import jax
import numpy as np
import pytest

import jaxnn
from tests.support import KEY, close, numpy_logits, numpy_metrics, problem, record_chunks

MODEL, PARAMS, X, Y = problem(rows=60)


@pytest.mark.parametrize("seed", range(5))
def test_no_group_is_on_both_sides_of_a_split(seed):
    rng = np.random.default_rng(seed)
    groups = np.char.add("patient ", rng.integers(40, size=300).astype(str))
    y = np.unique(groups, return_inverse=True)[1] % 2
    (kept, _), (held_out, y_held) = jaxnn.split(
        jax.random.key(seed), np.arange(300), y, groups=groups
    )
    assert not set(groups[kept]) & set(groups[held_out]) and len({*kept, *held_out}) == 300
    assert 45 <= len(held_out) <= 75 and abs(y_held.mean() - y.mean()) < 0.15


def test_two_groups_give_one_on_each_side_and_invalid_groups_raise():
    (kept, _), (held_out, _) = jaxnn.split(KEY, np.arange(10), None, groups=[0] * 5 + [1] * 5)
    assert len(kept) == len(held_out) == 5
    for groups, message in [
        ([0] * 10, "2 groups"),
        ([0, 1], "each of the 10"),
        ([1, None] * 5, r"\[1\]"),
    ]:
        with pytest.raises(ValueError, match=message):
            jaxnn.split(KEY, np.arange(10), None, groups=groups)


@pytest.mark.breadth
@pytest.mark.parametrize(
    "options", [{"folds": 3, "groups": np.arange(60) // 5}, {"folds": np.arange(60) // 20}]
)
@pytest.mark.slow
def test_each_run_is_scored_on_its_own_fold_of_one_shared_copy(options, monkeypatch):
    calls = record_chunks(monkeypatch)
    runs = jaxnn.sweep(MODEL, X, Y, key=KEY, epochs=1, params=PARAMS, batch_size=16, **options)
    assert (runs.fold_of_row.reshape(12, 5).std(axis=1) == 0).all()
    assert np.bincount(runs.fold_of_row).tolist() == [20] * 3
    for fold in range(3):
        rows, result = runs.fold_of_row == fold, runs.run(fold)[1]
        expected = numpy_metrics(numpy_logits(result.params, X[rows]), Y[rows])
        close(result.history["val_loss"][0], expected["loss"])
    assert (
        len({id(data.rows.x) for _, chunk in calls for data in (chunk.data, chunk.validation_data)})
        == 1
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"groups": Y}, "needs a number of folds"),
        ({"folds": 5, "groups": Y}, "5 folds need as many groups"),
        ({"folds": 2 * (Y % 2)}, "from 0"),
        ({"folds": [0, 1]}, "each of the 60 rows"),
    ],
)
def test_impossible_folds_raise(options, message):
    with pytest.raises(ValueError, match=message):
        jaxnn.sweep(MODEL, X, Y, key=KEY, epochs=1, **options)


@pytest.mark.slow
def test_a_sweep_of_many_models_compiles_each_once(compiles):
    grid, counts = jaxnn.ModelGrid(lambda n: jaxnn.mlp([3, 4 + n]), {"n": range(13)}), []
    jaxnn.sweep(grid, X, Y, key=KEY, epochs=3, on_report=lambda *_: counts.append(len(compiles)))
    assert counts[0] == counts[2] >= 13
