"""Metrics and intervals hold for new groups and later rows (docs/numerics.md, "Metrics")."""

import dataclasses
import json

import numpy as np
import pandas as pd
import pytest
from sklearn.compose import make_column_transformer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import jaxnn
from jaxnn import tabular
from jaxnn._cli import main
from jaxnn.sklearn import Classifier, Regressor
from jaxnn.tabular._recipe.data import make_training_data
from jaxnn.tabular._recipe.folds import make_folds
from jaxnn.tabular._recipe.rows import prepare_rows
from tests.support import KEY, close


def make_subjects(seed=0):
    """Returns 8 similar rows per subject. Labels are random, so new subjects are unpredictable."""
    rng, subject = np.random.default_rng(seed), np.arange(60).repeat(8)
    x = rng.normal(size=(60, 6))[subject] + 0.1 * rng.normal(size=(480, 6))
    frame = pd.DataFrame(x, columns=list("abcdef")).assign(who=[f"s{i}" for i in subject])
    return frame.assign(label=rng.choice(["yes", "no"], 60)[subject])


def make_hourly_series(drift):
    """Returns an hourly series with a daily cycle, plus a random walk of step size `drift`."""
    rng, when = np.random.default_rng(0), pd.date_range("2021-01-01", periods=1000, freq="h")
    level = np.sin(when.hour / 24 * 2 * np.pi) + drift * rng.normal(size=1000).cumsum()
    return pd.DataFrame(
        {"when": when, "x": rng.normal(size=1000), "y": level + rng.normal(0, 0.3, 1000)}
    )


def make_uneven_noise(rows, seed):
    """Returns non-negative targets whose noise is ten times as large where `b` is above 0.5."""
    rng = np.random.default_rng(seed)
    a, b = rng.random((2, rows))
    y = np.maximum(0, 8 * a - 1 + np.where(b > 0.5, 1.5, 0.15) * rng.normal(size=rows))
    return pd.DataFrame({"a": a, "b": b, "y": y})


@pytest.mark.parametrize("has_groups", [False, True])
@pytest.mark.parametrize("seed", range(5))
def test_no_fold_trains_on_later_rows_or_on_groups_that_it_scores(seed, has_groups):
    rng = np.random.default_rng(seed)
    times = rng.permutation(np.append(rng.integers(2 + 9 * seed, size=90) ** 2, -np.arange(1, 5)))
    groups = rng.integers(30, size=94) if has_groups else None
    folds = make_folds(KEY, np.zeros(94), groups, times)
    for fold, train_mask in enumerate(folds.train_masks[:-1]):
        scored = folds.fold_of_row == fold
        used_for_selection = folds.selection_mask(fold, folds.fold_of_row)
        assert times[train_mask].max() < times[scored].min()
        assert times[used_for_selection].max(initial=-9) < times[scored].min()
        assert not has_groups or not set(groups[train_mask]) & set(groups[scored])
    assert folds.train_masks[folds.saved_folds].all()


@pytest.mark.parametrize("ignore", [["who"], []])
def test_groups_are_detected_from_the_data_and_not_from_names(ignore):
    with pytest.warns(UserWarning) as caught:
        tabular.inspect(jaxnn.read_table(make_subjects(), ignore=ignore))
    assert any("cluster by the column 'who'" in str(warning.message) for warning in caught)
    shuffled = make_subjects().assign(who=lambda df: df.who.sample(frac=1, random_state=0).values)
    with pytest.warns(UserWarning, match="near copies"):
        tabular.inspect(jaxnn.read_table(shuffled, ignore=ignore))
    tabular.inspect(jaxnn.read_table(make_subjects(), ignore=["who"]), random_folds=True)


def test_integer_subject_ids_are_groups_but_doses_are_not():
    random, level = np.random.default_rng(0), np.arange(360) % 12
    columns = {"level": level, "other": random.normal(size=360)}
    by_size = pd.DataFrame(columns | {"y": level + 2 * random.normal(size=360)})
    tabular.inspect(jaxnn.read_table(by_size, target="number"))
    by_subject = by_size.assign(y=3 * random.normal(size=12)[level] + random.normal(size=360))
    with pytest.warns(UserWarning, match="cluster by the column 'level'"):
        tabular.inspect(jaxnn.read_table(by_subject, target="number"))


@pytest.mark.parametrize("ignore", [["when"], []])
def test_drift_is_detected_but_a_daily_cycle_is_not_drift(ignore):
    with pytest.warns(UserWarning, match="drifts along the column 'when'.*option random_folds"):
        tabular.inspect(jaxnn.read_table(make_hourly_series(0.1), target="number", ignore=ignore))
    tabular.inspect(jaxnn.read_table(make_hourly_series(0), target="number", ignore=ignore))


@pytest.mark.slow
def test_with_groups_metrics_are_for_new_subjects_and_the_group_column_is_unused():
    frame = make_subjects()
    saved = tabular.train(
        jaxnn.read_table(frame), key=KEY, groups=frame.who, hidden=[16], epochs=20
    )
    assert saved.metadata["out_of_fold"]["accuracy"] < 0.68
    assert saved.metadata["folds"] == {
        "kind": "groups",
        "count": 5,
        "scored_rows": 480,
        "found": [],
    }
    others = frame.assign(who=frame.who.values[::-1])
    close(
        *(tabular.predict(saved, jaxnn.read_table(f, schema=saved.schema)) for f in (frame, others))
    )


@pytest.mark.slow
def test_with_times_later_rows_are_scored_and_the_final_model_trains_on_all_rows():
    frame = (
        make_hourly_series(0).assign(is_new=np.arange(1000) >= 850).sample(frac=1, random_state=0)
    )
    frame["y"] += 10 * frame.is_new  # No scored fold has trained on such a row.
    table = jaxnn.read_table(frame, label="y", target="number")
    saved = tabular.train(table, key=KEY, times=frame.when.astype(str), hidden=[])
    assert saved.metadata["folds"] == {"kind": "times", "count": 3, "scored_rows": 450, "found": []}
    close(saved.metadata["out_of_fold"]["root_mean_squared_error"], 10 / 3**0.5, rtol=0.1)
    assert tabular.evaluate(saved, table)["root_mean_squared_error"] < 1


@pytest.mark.slow
def test_intervals_have_their_coverage_and_adapt_to_the_noise_after_save_and_load(tmp_path):
    saved = tabular.train(
        jaxnn.read_table(make_uneven_noise(1000, 0), target="number"), key=KEY, hidden=[]
    )
    jaxnn.save(tmp_path / "model", **vars(saved))
    saved, new = jaxnn.load(tmp_path / "model"), make_uneven_noise(4000, 1)
    table = jaxnn.read_table(new, schema=saved.schema)
    for coverage in (0.5, 0.9):
        low, high = tabular.interval(saved, table, coverage=coverage).T
        close(((low <= new.y) & (new.y <= high)).mean(), coverage, atol=0.05)
    assert (high - low)[new.b < 0.45].mean() < 0.4 * (high - low)[new.b > 0.55].mean()

    predicted = tabular.predict(saved, table)
    assert predicted.min() == 0 == low.min()
    from_arrays = jaxnn.predict(
        saved.model, saved.params, jaxnn.standardize(saved.scaler, table.x), state=saved.state
    )
    close(from_arrays[:, 0], predicted, atol=1e-5)
    metrics = tabular.evaluate(saved, table)
    close(metrics["mean_absolute_error"], abs(predicted - new.y).mean())
    close(metrics["baseline"]["mean_absolute_error"], abs(new.y - new.y.median()).mean())
    with pytest.raises(ValueError, match=r"at most 0\.999"):
        tabular.interval(saved, table, coverage=0.9999)
    with pytest.raises(ValueError, match="no intervals"):
        tabular.interval(dataclasses.replace(saved, metadata={}), table)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"groups": np.arange(480) % 4}, "as many groups"),
        ({"groups": [""] * 480}, "row 1 has no group"),
        ({"times": np.arange(480) % 4}, "5 different times"),
        ({"times": [np.nan] * 480}, "row 1 has no time"),
        ({"times": ["soon"] * 480}, "dates or numbers"),
        ({"times": [1, 2]}, "each of the 480 rows"),
    ],
)
def test_bad_groups_and_times_raise(options, message):
    with pytest.raises(ValueError, match=message):
        tabular.train(jaxnn.read_table(make_subjects().drop(columns="who")), key=KEY, **options)


def test_inspect_shows_each_column_and_names_the_flag_in_a_warning(tmp_path, capsys):
    frame = make_subjects().assign(
        cost=lambda df: [f"${i % 7}.50" if i else "" for i in range(480)]
    )
    frame.to_csv(path := tmp_path / "rows.csv", index=False)
    flags = ["inspect", str(path), "--label", "label", "--ignore", "who"]
    assert main(flags) == 0
    out, err = capsys.readouterr()
    assert "cost: a number in $\n      such as '$1.50', '$2.50', '$3.50'; 1 missing" in out
    assert "'who'" in err and "--random-folds" in err
    assert main([*flags, "--group", "who", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["warnings"] == []


@pytest.mark.slow
def test_the_commands_take_groups_times_and_intervals(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    frame = make_hourly_series(0.1).assign(shop=np.arange(1000) % 20)
    frame.to_csv("rows.csv", index=False, date_format="%d/%m/%Y %H:%M")
    flags = "train rows.csv --label y --target number --out m --hidden --time when --group shop"
    assert main([*flags.split(), "--json", "--plot", "p.png", "--seconds", "0.01"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["folds"]["kind"] == "groups and times" and report["out_of_time"]
    assert [entry["name"] for entry in jaxnn.load("m").schema["columns"]] == ["when", "x"]
    assert main(["predict", "m", "rows.csv", "--interval", "0.8", "--out", "p.csv"]) == 0
    rows = pd.read_csv("p.csv")
    assert ((rows.lower < rows.prediction) & (rows.prediction < rows.upper)).all()


@pytest.mark.slow
def test_the_estimators_take_groups_and_arrays_of_objects():
    frame = make_subjects()
    x, scale = frame.drop(columns="label"), (StandardScaler(), ["a"])
    model = make_pipeline(
        make_column_transformer(scale, remainder="passthrough"), Classifier(hidden=[])
    )
    model.fit(x, frame.label, classifier__groups=frame.who)
    assert model[-1].model_.metadata["folds"]["kind"] == "groups"
    assert model.predict(x[:3]).shape == (3,)
    with pytest.raises(ValueError, match="drop the column from X"):
        Regressor().fit(x.assign(who=[f"row {i}" for i in range(480)]), frame.a)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["groups", "copies"])
def test_detected_groups_give_the_metrics_of_new_subjects(kind, tmp_path, capsys):
    frame = make_subjects().drop(columns=["who"] if kind == "copies" else [])
    frame.to_csv(path := tmp_path / "rows.csv", index=False)
    flags = ["train", str(path), "--out", f"{path}.model", "--force", "--json", "--hidden", "32"]
    assert main(flags) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["accuracy"] < 0.68 and report["folds"]["found"][0]["kind"] == kind
    assert report["folds"]["group"] == ("who" if kind == "groups" else None)
    assert main([*flags, "--random-folds"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["accuracy"] > 0.9 and report["folds"]["kind"] == "random"
    with pytest.warns(UserWarning):
        model = Classifier(hidden=[]).fit(frame.drop(columns="label"), frame.label)
    assert model.model_.metadata["folds"]["kind"] == "groups"


def test_independent_rows_on_a_curve_or_a_grid_are_not_near_duplicates():
    rng = np.random.default_rng(0)
    turns, grid = rng.uniform(0, 9, 600), rng.integers(4, size=(2, 600))
    for a, b in ((turns * np.cos(turns), turns * np.sin(turns)), grid):
        tabular.inspect(jaxnn.read_table(pd.DataFrame({"a": a, "b": b, "y": (a + b) % 3 > 1})))


@pytest.mark.parametrize("form", ["index", "file", "year", "ignored year"])
def test_drift_is_detected_in_an_unnamed_index_and_in_a_year_column(form, tmp_path):
    source = make_hourly_series(0.1).set_index("when").rename_axis(None)
    if form == "file":
        source.to_csv(source := tmp_path / "rows.csv")
    elif "year" in form:
        source = source.reset_index(drop=True).assign(year=2010 + np.arange(1000) // 125)
        source["y"] += source.year - 2010
    ignore = ["year"] if form == "ignored year" else []
    table = jaxnn.read_table(source, label="y", target="number", ignore=ignore)
    with pytest.warns(UserWarning, match="drifts along"):
        tabular.inspect(table)


def test_a_time_ordered_fold_is_scaled_by_its_training_rows_only():
    def get_first_fold(frame):
        rows = prepare_rows(jaxnn.read_table(frame, target="number"), times=frame.when)
        data = make_training_data(rows, jaxnn.fit_scaler(rows.y), 0, KEY)
        encoding = data.scalings[0].encoding
        return encoding.x[:400], encoding.fit_bins(4), data.get_targets(0)[:400]

    changed = make_hourly_series(0.1)
    changed.loc[600:, ["x", "y"]] *= 50
    close(get_first_fold(changed), get_first_fold(make_hourly_series(0.1)), atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["walk", "trend"])
def test_later_rows_get_reasonable_predictions_and_intervals(kind):
    rng, days = np.random.default_rng(3), pd.date_range("2021-01-01", periods=720)
    x, level = rng.normal(size=720), rng.normal(size=720).cumsum()
    y = x + (level if kind == "walk" else np.arange(720) / 40 + rng.normal(size=720))
    frame = pd.DataFrame({"day": days, "x": x, "y": y})
    with pytest.warns(UserWarning):
        saved = tabular.train(jaxnn.read_table(frame[:600], target="number"), key=KEY)
    new = jaxnn.read_table(frame[600:], schema=saved.schema)
    constants = [np.mean((y[600:] - guess) ** 2) ** 0.5 for guess in (y[:600].mean(), y[599])]
    assert tabular.evaluate(saved, new)["root_mean_squared_error"] < 1.2 * max(constants)
    low, high = tabular.interval(saved, new).T
    assert ((low < y[600:]) & (y[600:] < high)).mean() > 0.7
