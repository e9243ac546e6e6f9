"""Tests of `jaxnn.tabular`. Most tables have 120 rows and 3 features, to share compiled loops."""

import dataclasses
import pickle

import jax
import numpy as np
import pandas as pd
import pytest
from sklearn import metrics, model_selection, pipeline

import jaxnn
from jaxnn import tabular
from tests.files import recipes
from tests.support import KEY, ROOT, assert_identical, close


def make_frame(seed=0, rows=120):
    """Returns a table whose label, `kind`, is a noisy nonlinear function of `signal`."""
    rng = np.random.default_rng(seed)
    signal, noise = rng.normal(size=(2, rows))
    kind = np.where(abs(signal) + rng.normal(0, 0.15, rows) > 0.7, "far", "near")
    noise[::9] = np.nan
    return pd.DataFrame(
        {"signal": signal, "noise": noise, "more": rng.normal(size=rows), "kind": kind}
    )


def train_linear(table, **options):
    return tabular.train(table, key=KEY, hidden=[], **options)


@pytest.fixture(scope="module")
def saved():
    return tabular.train(jaxnn.read_table(make_frame()), key=KEY)


@pytest.mark.slow
def test_a_nonlinear_function_is_learned_and_metrics_match_scikit_learn(saved):
    new = jaxnn.read_table(make_frame(1), schema=saved.schema)
    probs, results = tabular.predict(saved, new), tabular.evaluate(saved, new)
    assert probs.dtype == np.float64 and results["accuracy"] > 0.8
    close(results["loss"], metrics.log_loss(new.y, probs), rtol=1e-9)
    close(results["roc_auc"], metrics.roc_auc_score(new.y, probs[:, 1]))
    close(results["baseline"]["loss"], metrics.log_loss(new.y, np.full(120, new.y.mean())))
    matrix = metrics.confusion_matrix(new.y, probs.argmax(axis=1))
    assert results["confusions"] == [[*index, n] for index, n in np.ndenumerate(matrix) if n]
    assert abs(saved.metadata["out_of_fold"]["loss"] - results["loss"]) < 0.15
    importance = tabular.importance(saved, new, key=KEY)
    assert next(iter(importance)) == "signal" and importance["signal"] > 10 * abs(
        importance["noise"]
    )


@pytest.mark.slow
def test_a_saved_table_model_works_with_the_array_api(saved, tmp_path):
    jaxnn.save(tmp_path / "model", **vars(saved))
    loaded = jaxnn.load(tmp_path / "model")
    new = jaxnn.read_table(
        make_frame(1).assign(signal=lambda df: df.signal**9), schema=loaded.schema
    )
    x = jaxnn.standardize(loaded.scaler, new.x)
    logits = jaxnn.predict(loaded.model, loaded.params, x, state=loaded.state)
    close(jaxnn.softmax(logits), tabular.predict(saved, new), atol=1e-6)
    scores = jaxnn.evaluate(loaded.model, loaded.params, x, new.y, state=loaded.state)
    close(scores["loss"], tabular.evaluate(loaded, new)["loss"])


@pytest.mark.slow
def test_random_labels_score_no_better_than_the_baseline():
    noise = make_frame().assign(kind=np.random.default_rng(5).choice(["a", "b"], 120))
    results = tabular.train(jaxnn.read_table(noise), key=KEY).metadata["out_of_fold"]
    assert results["loss"] > results["baseline"]["loss"] - 0.02 and results["roc_auc"] < 0.62


@pytest.mark.slow
def test_rows_of_weight_0_are_dropped_and_other_weights_apply():
    data = make_frame()
    with_outliers = pd.concat([data, make_frame(1, 30).assign(signal=1e9)])
    weighted = train_linear(jaxnn.read_table(with_outliers), weights=np.arange(150) < 120)
    assert_identical(weighted.params, train_linear(jaxnn.read_table(data)).params)
    table = jaxnn.read_table(data)
    reweighted = tabular.predict(train_linear(table, weights=1e-30 * (1 + 8 * table.y)), table)
    assert 0.85 < reweighted[:, 1].mean() < 0.95


@pytest.mark.parametrize(("shift", "unit"), [(1.7e9, 10), (0, 1e-21)])
@pytest.mark.slow
def test_numbers_of_any_size_keep_their_precision(shift, unit):
    data = make_frame().assign(kind=lambda df: shift + unit * (df.signal + make_frame(1).signal))
    table = jaxnn.read_table(data, target="number")
    saved = train_linear(table)
    errors = (tabular.predict(saved, table) - table.y[:, 0]) / unit
    close(
        tabular.evaluate(saved, table)["root_mean_squared_error"] / unit, np.mean(errors**2) ** 0.5
    )
    assert 0.85 < saved.metadata["out_of_fold"]["root_mean_squared_error"] / unit < 1.15
    assert 0.8 < errors.std() < 1.1 and abs(errors.mean()) < 0.1


@pytest.mark.slow
def test_many_categories_are_embedded_and_an_unseen_one_is_harmless():
    codes = np.arange(600) % 60
    table = jaxnn.read_table(pd.DataFrame({"shop": [f"s{i}" for i in codes], "odd": codes % 2}))
    with pytest.warns(UserWarning, match="'shop' alone all but gives the label"):
        saved = train_linear(table, random_folds=True)
    assert tabular.evaluate(saved, table)["accuracy"] == 1
    with pytest.warns(UserWarning, match="unseen"):
        new = jaxnn.read_table(pd.DataFrame({"shop": ["new", None]}), schema=saved.schema)
    close(tabular.predict(saved, new), 0.5, atol=0.2)


@pytest.mark.parametrize(
    ("column", "message"),
    [
        (np.random.default_rng(0).permutation(120) + 1000, "'more' looks like an id"),
        (
            make_frame().signal + 9 * (make_frame().kind == "far"),
            "'more' alone all but gives the label",
        ),
    ],
)
@pytest.mark.slow
def test_a_misleading_column_gets_a_warning(column, message):
    with pytest.warns(UserWarning, match=message):
        train_linear(jaxnn.read_table(make_frame().assign(more=column)), epochs=1)


@pytest.mark.slow
def test_training_networks_in_smaller_groups_gives_the_same_result(monkeypatch):
    table = jaxnn.read_table(make_frame())
    together = tabular.predict(train_linear(table, epochs=2), table)
    monkeypatch.setattr("jaxnn._backend.tuning.runs_per_group", lambda elements, cpu: 2)
    close(tabular.predict(train_linear(table, epochs=2), table), together, atol=1e-5)


@pytest.mark.slow
def test_epochs_and_seconds_are_limits():
    table = jaxnn.read_table(make_frame())
    assert train_linear(table, epochs=3).metadata["epochs"] == 3
    assert tabular.train(table, key=KEY, seconds=1e-9).metadata["epochs"] == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"hidden": [10**9]}, "limit is"),
        ({"seconds": 0}, "seconds must be"),
        ({"weights": np.ones(3)}, "weights must have shape"),
        ({"weights": -np.ones(120)}, r"weights\[0\]"),
        ({"weights": make_frame().kind == "far"}, "one class"),
    ],
)
def test_bad_options_raise(options, message):
    with pytest.raises(ValueError, match=message):
        tabular.train(jaxnn.read_table(make_frame()), key=KEY, **options)


@pytest.mark.slow
def test_a_table_with_other_features_or_classes_raises(saved):
    with pytest.raises(ValueError, match=r"schema=saved\.schema"):
        tabular.predict(saved, jaxnn.read_table(make_frame()[["noise", "signal", "more", "kind"]]))
    with pytest.raises(ValueError, match="other classes"):
        tabular.evaluate(saved, jaxnn.read_table(make_frame().replace("far", "off")))
    with pytest.raises(ValueError, match="no label"):
        train_linear(dataclasses.replace(jaxnn.read_table(make_frame()), y=None))


def test_a_version_1_table_model_still_gives_the_same_predictions(tmp_path):
    saved = jaxnn.load(ROOT / "tests" / "fixtures" / "table_v1.safetensors")
    (tmp_path / "table.csv").write_text(recipes.table())
    table = jaxnn.read_table(tmp_path / "table.csv", schema=saved.schema)
    logits = saved.model.apply(saved.params, jaxnn.standardize(saved.scaler, table.x))
    close(tabular.predict(saved, table), jax.nn.softmax(logits))


@pytest.mark.slow
def test_the_estimators_take_frames_and_work_in_scikit_learns_tools():
    data = make_frame(rows=240).assign(more=lambda df: np.where(df.signal > 0, "up", None))
    data.loc[::2, "more"] = data.loc[::2, "more"].fillna("down")
    x, y = data[["noise", "more"]], np.where(data.signal > 0, 10, 2)
    steps = pipeline.make_pipeline(jaxnn.sklearn.Classifier(hidden=[]))
    assert model_selection.cross_val_score(steps, x, y, cv=2).min() > 0.95
    x, y = make_frame().drop(columns="kind").to_numpy(), 3 * make_frame().signal
    fitted = jaxnn.sklearn.Regressor(hidden=[]).fit(x, y)
    assert fitted.score(x, y) > 0.95
    assert_identical(pickle.loads(pickle.dumps(fitted)).predict(x), fitted.predict(x))
