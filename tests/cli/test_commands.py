"""End-to-end tests of the `jaxnn` command line tool."""

import csv
import io
import json
import os
from pathlib import Path

import numpy as np
import pytest

import jaxnn
from jaxnn._cli import main
from tests.support import close, output_of, random_params, start_python

CLASSES = ["=1+1", "b\x1b[2J", "é, c"]
TRAIN = "train data.csv --out model --hidden"  # A linear model.


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    """Returns a function that runs a command in a folder with `data.csv`, which has three classes.

    The function checks the exit status. It returns standard output, or standard error on failure.
    """
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    rows = [[1000 + i % 3 + rng.normal(0, 0.1), rng.normal(), CLASSES[i % 3]] for i in range(90)]
    with open("data.csv", "w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([["signal", "noise", "kind"], *rows])

    def run(line, status=0, with_stderr=False):
        assert main(line.split()) == status
        out, err = capsys.readouterr()
        assert "\x1b" not in err and (status == 0 or err.count("\n") == 1)
        if with_stderr:
            return out + err
        return err if status else out

    return run


@pytest.mark.slow
def test_baseline_as_a_module():
    lines = output_of(start_python("-m", "jaxnn", "baseline")).splitlines()
    assert sum(line.startswith("After") for line in lines) == 3
    close(float(lines[-2].removeprefix("loss:")), 1.0986, atol=1e-4)


def test_baseline_on_a_numeric_file_without_a_header(run):
    Path("classic.csv").write_text("0.1,0.2,0\n0.3,-0.4,1\n0.5,0.6,1\n")
    report = json.loads(run("baseline classic.csv --json --float64 --hidden 5 --seed 3"))
    assert report["sizes"] == [2, 5, 2]
    probs = np.array(report["activations"][-1]["rows"])
    close(report["loss"], -np.log(probs[[0, 1, 2], [0, 1, 1]]).mean(), rtol=1e-13)
    close(report["accuracy"], (probs.argmax(axis=1) == [0, 1, 1]).mean())


@pytest.mark.slow
def test_train_evaluate_and_predict(run):
    report = json.loads(run(f"{TRAIN} --json --learning-rate 0.2"))
    assert (report["rows"], report["label"], report["held_out_rows"]) == (90, "kind", 90)
    assert report["accuracy"] == 1
    released = "features missing_cells training_rows epochs loss confusion_matrix classes per_class"
    assert set(released.split()) < report.keys()
    scores = json.loads(run("evaluate model data.csv --json"))
    assert scores["confusion_matrix"] == (30 * np.eye(3)).tolist()
    text = run("evaluate model data.csv")
    assert "accuracy: 1" in text and "\x1b" not in text
    Path("new.csv").write_text("id;Noise;Signal\n007;0;1002\n@me;NA;1000\n")
    header, *rows = csv.reader(io.StringIO(run("predict model new.csv --keep id")))
    assert [row[:2] for row in rows] == [["007", "é, c"], ["'@me", "'=1+1"]]
    assert not any(name.startswith("=") for name in header)
    close(np.float64([row[2:] for row in rows]).sum(axis=1), 1)
    assert "lacks the label column" in run("evaluate model new.csv", 1)


@pytest.mark.slow
def test_regression_predicts_in_the_targets_units(run):
    run(f"{TRAIN} --label signal --target number")
    predictions = np.float64(run("predict model data.csv").split()[1:])
    close(predictions, 1000 + np.arange(90) % 3, rtol=0, atol=0.4)


@pytest.mark.slow
def test_train_saves_its_plots(run):
    pytest.importorskip("matplotlib")
    Path("data.csv").write_bytes(Path("data.csv").read_bytes().replace(b"\x1b", b"$^$"))
    run(f"{TRAIN} --plot plots.png --epochs 2")
    assert Path("plots.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_nothing_is_overwritten_without_force(run):
    Path("model").write_text("precious")
    assert "--force" in run("train data.csv --out model", 1)
    assert "given twice" in run("train data.csv --out data.csv --force", 1)
    assert Path("model").read_text() == "precious"
    run(f"{TRAIN} --force --epochs 1")
    assert jaxnn.load("model").schema["label"]["classes"] == CLASSES


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("baseline absent.csv", "absent.csv"),
        ("baseline data.csv --label signal", "Set --label"),
        ("baseline data.csv --encoding nonsense", "nonsense"),
        ("baseline --hidden 0", "at least 1"),
        ("baseline --hidden 1000000000", "limit"),
        ("baseline data.csv --missing kind=b --skip-footer 91", "no rows"),
        ("train data.csv --out absent/model", "cannot write"),
        ("evaluate data.csv data.csv", "no safetensors file"),
    ],
)
def test_an_error_is_one_line(run, line, message):
    assert message in run(line, 1)


@pytest.mark.slow
def test_train_describes_each_column_and_errors_name_flags(run):
    rows = (f"{i % 5} kg,{i % 9 + 1}/2/2021,{'ab'[i % 7 % 2]},{'xy'[i % 2]}" for i in range(30))
    Path("custom.csv").write_text("\n".join(["mass,day,shop,sold", *rows, "3 kg,1/2/2021,a,"]))
    assert main(["train", "custom.csv", "--out", "model"]) == 1
    command = "train custom.csv --out model --day-first --drop-unlabelled --hidden --epochs 1"
    text = run(command, with_stderr=True)
    for part in (
        "mass: a number in kg",
        "day: a date or time, day first",
        "shop: 2 categories: a, b",
    ):
        assert part in text
    for part in ("--day-first or --no-day-first", "--drop-unlabelled", "ROC AUC", "constant guess"):
        assert part in text


def test_the_model_is_saved_even_if_stdout_is_a_broken_pipe(run, monkeypatch):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as pipe, monkeypatch.context() as patch:
        patch.setattr("sys.stdout", pipe)
        assert main([*TRAIN.split(), "--epochs", "1"]) == 0
    assert jaxnn.load("model").metadata["training_rows"] == 90


def test_many_classes_get_a_short_report(run):
    names = [f"c{i}" for i in range(15_000)]
    model, label = jaxnn.Dense(1, len(names)), {"name": "y", "position": 1, "classes": names}
    columns = [{"name": "x", "position": 0, "categories": None}]
    schema = {"label": label, "columns": columns, "header": True, "width": 2}
    jaxnn.save("model", model, random_params(model), schema=schema)
    Path("custom.csv").write_text("x,y\n1,c7\n2,c9\n")
    assert len(run("evaluate model custom.csv")) < 5000
    assert json.loads(run("evaluate model custom.csv --json"))["confusion_matrix"] is None


def test_predict_never_damages_a_file(run, monkeypatch):
    run(f"{TRAIN} --epochs 1")
    os.link("data.csv", "twin.csv")
    before = Path("data.csv").read_bytes()
    run("predict model data.csv --out twin.csv --force")
    assert Path("data.csv").read_bytes() == before
    complete = Path("twin.csv").read_text("utf-8")
    assert complete.count("\n") == 91

    def full_disk(*_):
        raise OSError("No space left on device")

    monkeypatch.setattr(os, "fsync", full_disk)
    run("predict model data.csv --out twin.csv --force --keep noise", 1)
    assert Path("twin.csv").read_text("utf-8") == complete


def test_prices_as_classes_raise_and_suggest_regression(run):
    rows = (f"{i % 7},{(i % 30) ** 2 + 0.99}" for i in range(90))
    Path("custom.csv").write_text("\n".join(["rooms,price", *rows]))
    assert "Set --target to number" in run("baseline custom.csv", 1, with_stderr=True)
