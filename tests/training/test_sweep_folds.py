"""Tests sweeps over folds and models, and the methods of `SweepResult`."""

from functools import partial

import jax
import numpy as np
import optax
import pytest
from scipy.special import softmax

import jaxnn
from jaxnn import Dense, Ensemble, Parallel, Repeat, Residual, Sequential
from jaxnn._backend import tuning
from tests.support import (
    KEY,
    assert_identical,
    close,
    dropout_batch_norm_model,
    numpy_logits,
    numpy_metrics,
    problem,
)

_, _, X, Y = problem()
WIDTHS = jaxnn.ModelGrid(
    lambda width: jaxnn.mlp([3, width, 4], output="softmax"), {"width": [4, 8]}
)
sweep = partial(jaxnn.sweep, x=X, y=Y, key=KEY, make_optimizer=optax.sgd)
OPTIONS = {"epochs": 4, "folds": 2, "grid": {"learning_rate": [0.5, 1e38]}, "repeats": 2}


@pytest.fixture(scope="module")
def result():
    return sweep(WIDTHS, **OPTIONS)


@pytest.mark.slow
def test_the_order_of_the_runs_and_the_summary(result, capsys):
    assert result.settings["width"].tolist() == [4] * 8 + [8] * 8
    assert result.failed.tolist() == ([False] * 4 + [True] * 4) * 2
    assert [params[0]["weight"].shape[1] for params in result.params] == [4] * 8 + [8] * 8
    line = result.summary().splitlines()[3].split()
    assert line[:4] == ["width=8,", "learning_rate=0.5", "4", "0"]
    close(float(line[4]), result.history["loss"][8:12, -1].mean(), rtol=1e-3)


def test_each_run_trains_on_the_other_folds_and_is_validated_on_its_own(result):
    counts = [np.bincount(Y[result.fold_of_row == fold], minlength=4) for fold in range(2)]
    assert abs(counts[0] - counts[1]).max() <= 1
    for i in (0, 11):
        (model, run), in_fold = result.run(i), result.fold_of_row == i % 2
        assert model == WIDTHS.make_model(result.settings["width"][i])
        close(
            run.history["val_loss"][-1],
            numpy_metrics(numpy_logits(run.params, X[in_fold]), Y[in_fold])["loss"],
        )
    shorter = sweep(WIDTHS, **OPTIONS | {"epochs": 3}).run(11)[1]
    close(
        run.history["loss"][-1],
        numpy_metrics(numpy_logits(shorter.params, X[~in_fold]), Y[~in_fold])["loss"],
    )


@pytest.mark.parametrize(("runs", "kind"), [([0, 0, 1, 4], Ensemble), (None, Parallel)])
def test_an_ensemble_is_the_mean_of_the_runs_that_did_not_fail(result, runs, kind):
    model, params, state = result.ensemble(runs)
    chosen = [i for i in runs or range(16) if not result.failed[i]]
    expected = np.mean([softmax(numpy_logits(result.params[i], X), axis=1) for i in chosen], axis=0)
    assert type(model) is kind
    close(jaxnn.evaluate(model, params, X, Y, state=state), numpy_metrics(np.log(expected), Y))
    with pytest.raises(ValueError, match="not failed"):
        result.ensemble([4])


@pytest.mark.slow
def test_all_models_and_folds_stop_and_resume_together(result, tmp_path):
    def stop(epoch, metrics):
        assert_identical(metrics["loss"], result.history["loss"][:, epoch])
        if epoch == 1:
            raise jaxnn.StopTraining

    train = partial(sweep, WIDTHS, checkpoint=tmp_path / "run", **OPTIONS)
    assert train(on_report=stop).epochs_run.max() == 2
    resumed = train()
    assert_identical((resumed.params, resumed.history), (result.params, result.history))


@pytest.mark.slow
def test_rbg_keys_give_a_repeat_the_same_randomness_under_every_setting():
    options = {"repeats": 2, "batch_size": 16, "grid": {"learning_rate": [0.1, 0.1]}}
    losses = sweep(
        dropout_batch_norm_model(), key=jax.random.key(0, impl="rbg"), epochs=2, **options
    ).history["loss"]
    close(losses[:2], losses[2:])
    assert (losses[0] != losses[1]).all()


def test_the_number_of_runs_under_one_vmap_accounts_for_depth(monkeypatch):
    asked = []

    def group_runs(elements, cpu):
        asked.append(elements)
        raise NotImplementedError

    monkeypatch.setattr(tuning, "runs_per_group", group_runs)
    block = Residual(Dense(3, 3))
    for body in (Sequential([Dense(3, 3)] * 40), Repeat(block, 40), Sequential([block] * 40)):
        with pytest.raises(NotImplementedError):
            sweep(Sequential([body, Dense(3, 4)]), epochs=1)
    assert min(asked) >= 40 * X.size


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"folds": 1}, "at least 2"),
        ({"folds": 51}, "rows with nonzero weight"),
        ({"folds": 2, "validation": (X, Y)}, "own fold"),
    ],
)
def test_invalid_folds_raise(options, message):
    with pytest.raises(ValueError, match=message):
        sweep(WIDTHS, epochs=1, **options)
