"""Tests that the runs of a `sweep` are independent, and match separate calls of `fit`."""

from functools import partial

import jax
import numpy as np
import optax
import pytest
from scipy import stats

import jaxnn
from jaxnn._backend import tuning
from tests.support import (
    KEY,
    assert_identical,
    close,
    dropout_batch_norm_model,
    problem,
    record_chunks,
)

sweep = partial(jaxnn.sweep, key=KEY, make_optimizer=optax.sgd)


@pytest.mark.slow
def test_each_run_equals_its_own_fit_and_stops_by_itself():
    model, params, x, y = problem()
    options = {"epochs": 60, "validation": (x[25:], np.r_[y[25:40], y[:10]]), "patience": 3}
    grid = {"learning_rate": [0.3, 1.0], "momentum": [0.0, 0.8]}
    runs = sweep(model, x[:25], y[:25], params=params, grid=grid, **options)
    assert runs.settings["momentum"].tolist() == [0, 0.8, 0, 0.8]
    assert len(set(runs.epochs_run)) > 1
    for i, setting in enumerate(zip(*runs.settings.values(), strict=True)):
        optimizer = optax.sgd(*map(float, setting))
        one = jaxnn.fit(model, params, x[:25], y[:25], key=KEY, optimizer=optimizer, **options)
        assert (runs.best_epoch[i], runs.epochs_run[i]) == (one.best_epoch, one.epochs_run)
        run_params = jax.tree.map(lambda a, i=i: a[i], (runs.params, runs.train_state.params))
        close(run_params, (one.params, one.train_state.params), atol=1e-4)
        close(runs.history["val_loss"][i, : one.epochs_run], one.history["val_loss"], atol=1e-4)
        assert np.isnan(runs.history["loss"][i, one.epochs_run :]).all()


@pytest.mark.slow
def test_a_repeat_has_the_same_randomness_under_every_setting():
    model, _, x, y = problem(model=dropout_batch_norm_model())
    runs = sweep(
        model, x, y, epochs=2, repeats=2, batch_size=16, grid={"learning_rate": [0.1, 0.1]}
    )
    losses = runs.history["loss"]
    close(losses[:2], losses[2:])
    assert (losses[0] != losses[1]).all()


@pytest.mark.slow
def test_a_diverged_run_harms_no_other(capsys):
    model, _, x, y = problem()
    run = partial(sweep, model, x, y, epochs=5, repeats=3)
    mixed, healthy = (run(grid={"learning_rate": [0.1, rate]}) for rate in (1e30, 0.2))
    assert mixed.failed.tolist() == [False] * 3 + [True] * 3
    assert_identical(mixed.history["loss"][:3], healthy.history["loss"][:3])
    assert np.isnan(mixed.history["loss"][3:, -1]).all()
    mixed.summary()
    _, good, bad = (line.split() for line in capsys.readouterr().out.splitlines())
    last = np.float64(healthy.history["loss"][:3, -1])
    close(float(good[3]), last.mean(), rtol=1e-3)
    close(float(good[5]), stats.t.ppf(0.975, 2) * stats.sem(last), rtol=0.05)
    assert bad[1:] == ["3", "3", "nan"]


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.slow
def test_smaller_vmap_groups_and_host_data_change_nothing(monkeypatch, streamed):
    model, _, x, y = problem(model=dropout_batch_norm_model())
    run = partial(sweep, model, x, y, epochs=2, repeats=5, batch_size=16, validation=(x, y))
    reference = run()
    monkeypatch.setattr(tuning, "runs_per_group", lambda *_, **__: 2)
    monkeypatch.setattr(tuning, "MAX_DATASET_BYTES_ON_DEVICE", 0 if streamed else 2**20)
    calls = record_chunks(monkeypatch)
    in_groups = run()
    assert {runs.stopped.size for runs, *_ in calls} == {6}  # Three groups of two.
    close((in_groups.params, in_groups.history), (reference.params, reference.history), atol=1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"grid": {"rate": [0.1]}}, "do not fit make_optimizer"),
        ({"grid": {"learning_rate": 0.1}}, "list of numbers"),
        ({"make_optimizer": optax.adam(0.1)}, "not an optimizer"),
    ],
)
def test_an_invalid_grid_raises(options, message):
    model, _, x, y = problem()
    with pytest.raises((ValueError, TypeError), match=message):
        sweep(model, x, y, epochs=1, **options)
