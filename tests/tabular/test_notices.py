"""The warnings about a table's columns agree with its listing, and with each other."""

import json
import warnings

import numpy as np
import pandas as pd
import pytest

import jaxnn
from jaxnn._cli import main

RNG = np.random.default_rng(0)
DAYS = np.arange(400)
DATES = (18_000 + DAYS * 5).astype("datetime64[D]")
NOISE = RNG.normal(size=400)
DRIFTING = DAYS / 10 + RNG.normal(size=400) / 4
PATIENTS = [f"p{i // 8}" for i in DAYS]
VISITS = pd.DataFrame({"patient": PATIENTS, "site": "x", "note": None, "dose": NOISE}).assign(
    y=RNG.normal(size=50)[DAYS // 8] + RNG.normal(size=400) / 3
)


def inspect(frame, **options):
    """Returns the result of `tabular.inspect` for a regression, and its warnings."""
    table = jaxnn.read_table(pd.DataFrame(frame), target="number")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        return jaxnn.tabular.inspect(table, **options), [str(w.message) for w in caught]


@pytest.mark.parametrize("groups", [None, PATIENTS], ids=["found", "given"])
def test_a_column_that_is_left_out_counts_no_features(groups):
    columns, _ = inspect(VISITS, groups=groups)
    assert [column["features"] for column in columns] == [0, 0, 0, 1, 0]
    reasons = ["it holds the groups", "it is constant", "it is empty", None, None]
    assert [column["left_out"] for column in columns] == reasons


@pytest.mark.parametrize(
    "command",
    ["inspect", pytest.param("train --out m --epochs 1 --hidden", marks=pytest.mark.slow)],
)
def test_the_commands_list_the_column_of_groups_as_no_feature(
    command, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    VISITS.to_csv("t.csv", index=False)
    line = [*command.split(), "--no-cache", "--target", "number", "t.csv"]
    assert main(line) == 0
    out, err = capsys.readouterr()
    assert err.count("that column is no feature") == 1
    assert "400 rows and 1 features" in out and "patient: no feature" in out
    if command != "inspect":
        assert main([*line, "--json", "--force"]) == 0
        assert json.loads(capsys.readouterr().out)["features"] == 1


def test_drift_along_dates_gets_one_notice():
    frame = {"ordered": DATES, "sent": DATES + (DAYS % 3).astype("m8[D]"), "y": DRIFTING}
    (notice,) = inspect(frame)[1]
    assert "drifts" in notice
    assert inspect(frame, times=DATES)[1] == []
    assert inspect({"day": DAYS, "y": DRIFTING}, times=DAYS)[1] == []


@pytest.mark.parametrize("y", [DRIFTING, DAYS / 10], ids=["noisy", "exact"])
def test_a_leak_is_reported_beside_drift(y):
    drift, leak = inspect({"date": DATES, "twice": 2 * y, "y": y})[1]
    assert "drifts" in drift and "'twice' alone all but gives the label" in leak


def test_a_date_that_only_some_labels_have_is_a_leak():
    closed = pd.Series(DATES).where(NOISE > 0)
    (leak,) = inspect({"closed": closed, "y": (NOISE > 0) * 1.0}, times=DATES)[1]
    assert "'closed' alone all but gives the label" in leak
