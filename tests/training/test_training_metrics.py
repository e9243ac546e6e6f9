"""The metrics that `fit` records for its training batches, against scikit-learn.

With a learning rate of 0, a report's batches together must score like the entire data set.
"""

import dataclasses

import jax
import numpy as np
import optax
import pytest

import jaxnn
from jaxnn._backend import tuning
from jaxnn._backend.cpu import costs
from jaxnn._engine import heads
from jaxnn._engine.tiles import Tiling
from tests.support import KEY, assert_identical, close, numpy_logits, random_params, with_plans

sk = pytest.importorskip("sklearn.metrics")
RNG, STILL = np.random.default_rng(0), optax.sgd(0.0)
X, Y = RNG.normal(size=(22, 3)).astype("f4"), RNG.integers(5, size=22)
W = RNG.uniform(0.1, 3, 22) * (np.arange(22) % 5 > 0)
MODEL = jaxnn.mlp([3, 4, 5])
PARAMS = random_params(MODEL)
LOGITS = numpy_logits(PARAMS, X)
EXPECTED = {
    "accuracy": sk.accuracy_score(Y, LOGITS.argmax(1), sample_weight=W),
    "macro_f1": sk.f1_score(Y, LOGITS.argmax(1), sample_weight=W, average="macro"),
    "confusion_matrix": sk.confusion_matrix(Y, LOGITS.argmax(1), sample_weight=W),
}
OPTIONS = {"key": KEY, "epochs": 2, "optimizer": STILL, "metrics": list(EXPECTED)}


def train(model=MODEL, params=PARAMS, x=X, y=Y, **options):
    return jaxnn.fit(model, params, x, y, **OPTIONS | {"batch_size": 7, "weights": W} | options)


def sweep(model, params, y, **options):
    """Returns the result of the second run of a sweep."""
    options = {name: value for name, value in (OPTIONS | options).items() if name != "optimizer"}
    optimizer = {"make_optimizer": optax.sgd, "grid": {"learning_rate": [0.1, 0.0]}}
    return jaxnn.sweep(model, X, y, params=params, **optimizer, **options).run(1)[1]


def assert_pooled(history, expected=EXPECTED):
    for name, value in expected.items():
        close(history[name], np.stack([value, value]))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"batch_size": None, "validation": (X[:9], Y[:9])},
        {"micro_batch_size": 3},
        {"epochs": None, "steps": 8, "report_every": 4},
        {"y": np.where(W > 0, Y, 255), "x": np.where(W[:, None] > 0, X, np.nan)},
        {"loss": optax.softmax_cross_entropy_with_integer_labels},
    ],
)
@pytest.mark.slow
def test_a_report_pools_the_rows_of_its_batches(options):
    assert_pooled(train(**options).history)


@pytest.mark.slow
def test_each_batch_is_scored_before_its_update_and_training_is_unchanged():
    options = {
        "batch_size": None,
        "epochs": 6,
        "optimizer": optax.sgd(1.0),
        "validation": (X, Y, W),
    }
    run, default = train(metrics=jaxnn.accuracy, **options), train(metrics=None, **options)
    assert list(run.history) == ["loss", "accuracy", "val_loss", "val_accuracy"]
    assert list(default.history) == ["loss", "val_loss", "val_accuracy"]
    assert len(set(run.history["accuracy"])) > 1
    close(run.history["accuracy"], np.r_[EXPECTED["accuracy"], run.history["val_accuracy"][:-1]])
    close(run.params, default.params)


@pytest.mark.slow
def test_metrics_come_from_the_step_s_own_forward_pass():
    # Under dropout, the perplexity is the exponential of the loss only for the same outputs.
    model = jaxnn.Sequential([jaxnn.Dropout(0.5), jaxnn.Dense(3, 5)])
    history = train(model, random_params(model), metrics="perplexity").history
    close(history["perplexity"], np.exp(history["loss"]))


@pytest.mark.slow
def test_loaders_sweeps_and_meshes_pool_alike():
    batches = [(X[i : i + 8], Y[i : i + 8], W[i : i + 8]) for i in range(0, 22, 8)]
    assert_pooled(jaxnn.fit_batches(MODEL, PARAMS, batches, **OPTIONS).history)
    assert_pooled(train(mesh=jax.make_mesh((jax.device_count(),), ("rows",))).history)
    assert_pooled(sweep(MODEL, PARAMS, Y, weights=W, batch_size=7).history)


@pytest.mark.slow
def test_extreme_weights_keep_their_scale_in_the_confusion_matrix():
    expected = EXPECTED | {"confusion_matrix": 1e25 * EXPECTED["confusion_matrix"]}
    assert_pooled(train(weights=1e25 * W).history, expected)
    assert_pooled(jaxnn.fit_batches(MODEL, PARAMS, [(X, Y, 1e25 * W)], **OPTIONS).history, expected)


@pytest.mark.slow
@pytest.mark.usefixtures("on_cpu")
@pytest.mark.parametrize("method", ["tiles", "head", "two_threads"])
def test_r2_merges_the_variances_of_any_slices(method, monkeypatch):
    y = np.float32(LOGITS + RNG.normal(size=LOGITS.shape))
    expected = {"r2": sk.r2_score(y, LOGITS, sample_weight=W)}
    monkeypatch.setattr(tuning, "is_large_head", lambda *_: method == "head")
    monkeypatch.setattr(tuning, "training_tile_size", lambda *_, **__: 3)
    monkeypatch.setattr(costs, "is_worth_threads", lambda *_: False)

    def change(plan, planner):
        if method == "head":
            return dataclasses.replace(
                plan, tiling=Tiling(), head=heads.find_head(plan.trace, True)
            )
        return dataclasses.replace(plan, tiling=Tiling(3), two_threads=method == "two_threads")

    with with_plans(change):
        run = train(y=y, loss=jaxnn.squared_error, metrics=jaxnn.r2)
    assert getattr(run.plan, method, None) or run.plan.tiling.rows == 3
    assert_pooled(run.history, expected)


@pytest.mark.slow
def test_padding_is_left_out():
    lengths, x, y = np.array([11, 4]), X.reshape(2, 11, 3), Y.reshape(2, 11)
    run = train(x=jaxnn.Padded(x, lengths), y=y, weights=None, batch_size=1, metrics="accuracy")
    assert_pooled(run.history, {"accuracy": (LOGITS.argmax(1) == Y)[:15].mean()})


@pytest.mark.slow
def test_a_training_metric_is_monitored_in_its_own_direction():
    run = train(optimizer=optax.sgd(0.3), epochs=30, monitor="accuracy", patience=5)
    assert run.best_epoch == run.history["accuracy"].argmax() > 0


def test_a_custom_metric_needs_validation():
    rows = jaxnn.Metric("rows", lambda outputs, y, weights: weights.sum(), lambda total: total)
    with pytest.raises(ValueError, match=r"rows is a custom Metric.*validation="):
        train(metrics=["accuracy", rows])


@pytest.mark.slow
def test_a_ranking_metric_is_left_to_validation():
    model, y = jaxnn.mlp([3, 4, 2]), Y % 2
    params = random_params(model)
    scores = np.diff(numpy_logits(params, X))[:, 0]
    expected = {"val_average_precision": sk.average_precision_score(y, scores)}
    with pytest.raises(ValueError, match=r"every score at once.*validation="):
        train(model, params, y=y, metrics="average_precision")
    options = OPTIONS | {"metrics": "average_precision", "monitor": "val_average_precision"}
    batches = [(X[:8], y[:8]), (X[8:], y[8:])]
    for run in (
        train(model, params, y=y, validation=(X, y), **options),
        jaxnn.fit_batches(model, params, batches, validation=batches, **options),
        sweep(model, params, y, validation=(X, y), **options),
    ):
        assert list(run.history) == ["loss", "val_loss", "val_average_precision"]
        assert_pooled(run.history, expected)


@pytest.mark.slow
@pytest.mark.parametrize("first_steps", [4, 6])
def test_a_resumed_run_keeps_its_metric_sums(tmp_path, first_steps):
    options = {"optimizer": optax.sgd(0.3), "epochs": None, "report_every": 4}
    train(steps=first_steps, checkpoint=tmp_path / "run", **options)
    resumed = train(steps=12, checkpoint=tmp_path / "run", **options)
    assert_identical(resumed.history, train(steps=12, **options).history)
    with pytest.raises(ValueError, match="set of metrics"):
        train(steps=16, checkpoint=tmp_path / "run", metrics="accuracy", **options)


@pytest.mark.slow
@pytest.mark.parametrize(("first_steps", "unknown"), [(4, 1), (6, 2)])
def test_reports_from_a_checkpoint_without_the_metric_are_nan(tmp_path, first_steps, unknown):
    options = {
        "epochs": None,
        "report_every": 4,
        "validation": (X, Y),
        "checkpoint": tmp_path / "a",
    }
    train(steps=first_steps, metrics=None, **options)
    accuracy = train(steps=12, metrics="accuracy", **options).history["accuracy"]
    assert np.isnan(accuracy[:unknown]).all()
    close(accuracy[unknown:], np.full(3 - unknown, EXPECTED["accuracy"]))
    assert "accuracy" not in train(steps=16, metrics=None, **options).history
