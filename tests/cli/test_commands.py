import csv
import io
import json
from pathlib import Path

import numpy as np
import pytest

import jaxnn
from jaxnn._cli import main
from tests.support import close, output_of, start_python

CLASSES = ["=1+1", "b\x1b[2J", "é, c"]


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    """Runs a command beside `data.csv`, whose three classes are easy to tell apart."""
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    rows = [[1000 + i % 3 + rng.normal(0, 0.1), rng.normal(), CLASSES[i % 3]] for i in range(90)]
    with open("data.csv", "w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([["signal", "noise", "kind"], *rows])

    def run(line, status=0):
        assert main(line.split()) == status
        out, err = capsys.readouterr()
        assert "\x1b" not in err and (status == 0 or err.count("\n") == 1)
        return err if status else out

    return run


def test_baseline_as_a_module():
    lines = output_of(start_python("-m", "jaxnn", "baseline")).splitlines()
    assert sum(line.startswith("After") for line in lines) == 3
    close(float(lines[-2].removeprefix("loss:")), 1.0986, atol=1e-4)


def test_baseline_on_a_classic_file(run):
    Path("classic.csv").write_text("0.1,0.2,0\n0.3,-0.4,1\n0.5,0.6,1\n")
    report = json.loads(run("baseline classic.csv --json --float64 --hidden 5 --seed 3"))
    assert report["sizes"] == [2, 5, 2]
    probs = np.array(report["activations"][-1]["rows"])
    close(report["loss"], -np.log(probs[[0, 1, 2], [0, 1, 1]]).mean(), rtol=1e-13)
    close(report["accuracy"], (probs.argmax(axis=1) == [0, 1, 1]).mean())


def test_train_evaluate_and_predict(run):
    report = json.loads(run("train data.csv --out model --json --epochs 60"))
    assert (report["rows"], report["label"], report["held_out_rows"]) == (90, "kind", 18)
    assert report["accuracy"] == 1
    scores = json.loads(run("evaluate model data.csv --json"))
    assert scores["confusion_matrix"] == (30 * np.eye(3)).tolist()
    text = run("evaluate model data.csv")
    assert "accuracy: 1" in text and "\x1b" not in text
    Path("new.csv").write_text("Noise;Signal\n0;1002\nNA;1000\n")
    head, *rows = csv.reader(io.StringIO(run("predict model new.csv")))
    assert [row[0] for row in rows] == ["é, c", "'=1+1"]
    assert not any(name.startswith("=") for name in head)
    close(np.float64([row[1:] for row in rows]).sum(axis=1), 1)
    assert "lacks the label column" in run("evaluate model new.csv", 1)


def test_the_reported_rows_reach_neither_the_scaler_nor_training(run, monkeypatch):
    seen, fit, evaluate = {"fit": set(), "report": set()}, jaxnn.fit, jaxnn.evaluate

    def spy_fit(model, params, x, y, **options):
        seen["fit"] |= {*x[:, 1], *options.get("validation", [x])[0][:, 1]}
        return fit(model, params, x, y, **options)

    def spy_evaluate(model, params, x, y, **options):
        seen["report"] = set(x[:, 1])  # The last call makes the report.
        return evaluate(model, params, x, y, **options)

    monkeypatch.setattr(jaxnn, "fit", spy_fit)
    monkeypatch.setattr(jaxnn, "evaluate", spy_evaluate)
    assert run("train data.csv --out model --epochs 2").startswith("Read 90 rows and 2 features")
    assert (len(seen["fit"]), len(seen["report"]), seen["fit"] & seen["report"]) == (72, 18, set())
    close(np.mean(list(seen["fit"])), 0, atol=1e-12)


def test_regression_predicts_in_the_targets_units(run):
    run("train data.csv --out model --label signal --target number --epochs 100")
    predictions = np.float64(run("predict model data.csv").split()[1:])
    close(predictions, 1000 + np.arange(90) % 3, rtol=0, atol=0.4)


def test_train_saves_its_plots(run):
    pytest.importorskip("matplotlib")
    Path("data.csv").write_bytes(Path("data.csv").read_bytes().replace(b"\x1b", b"$^$"))
    run("train data.csv --out model --plot plots.png --epochs 2")
    assert Path("plots.png").read_bytes().startswith(b"\x89PNG")


def test_nothing_is_overwritten_unasked(run):
    Path("model").write_text("precious")
    assert "--force" in run("train data.csv --out model", 1)
    assert "given twice" in run("train data.csv --out data.csv --force", 1)
    assert Path("model").read_text() == "precious"
    run("train data.csv --out model --force --epochs 1")
    assert jaxnn.load("model").schema["label"]["classes"] == CLASSES


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("baseline absent.csv", "absent.csv"),
        ("baseline data.csv --label signal", "Set --label"),
        ("baseline data.csv --encoding nonsense", "nonsense"),
        ("baseline --hidden 0", "at least 1"),
        ("train data.csv --out absent/model", "cannot write"),
        ("evaluate data.csv data.csv", "no safetensors file"),
    ],
)
def test_an_error_is_one_line(run, line, message):
    assert message in run(line, 1)


def test_label_smoothing_does_not_cap_the_trained_probabilities(run):
    run("train data.csv --out model --epochs 200")
    _, *rows = csv.reader(io.StringIO(run("predict model data.csv")))
    confidence = np.array([row[1:] for row in rows], float).max(axis=1)
    assert np.median(confidence) > 0.95  # Smoothing of 0.1 aims three classes at 0.933.
