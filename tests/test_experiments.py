"""The scripts that are quick enough to run with the tests."""

import json

import numpy as np
import pytest

from jaxnn._cli import main
from tests.support import output_of, start_python


@pytest.mark.slow
def test_the_tutorial_script_gives_the_metrics_of_the_command(capsys):
    walk = start_python("experiments/basics/baseline.py")
    assert main(["baseline", "--json"]) == 0
    figures = json.loads(capsys.readouterr().out)
    expected = [f"{name}: {figures[name]:.6f}" for name in ("loss", "accuracy")]
    assert output_of(walk).splitlines()[-2:] == expected


@pytest.mark.slow
def test_jaxnn_is_right_on_every_hard_input():
    values = output_of(start_python("experiments/basics/hard_inputs.py")).split("\n\n")[0]
    assert {line.split(" | ")[2] for line in values.splitlines()[2:]} == {"right"}


@pytest.mark.slow
def test_the_launch_script_gives_both_processes_the_same_result():
    lines = output_of(start_python("experiments/devices/processes.py")).splitlines()
    first, second = (float(line.split()[-1]) for line in lines if "accuracy" in line)
    assert first == second > 0.8


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "steps", "least_gain"),
    [("reference", 2000, 0.01), ("gpt", 10, 1), ("agent", 40, -0.5)],
)
def test_a_script_of_functions_only_learns(name, steps, least_gain):
    script = start_python(f"experiments/functions/{name}.py", "--steps", str(steps))
    start, end = (float(line.split()[-1]) for line in output_of(script).splitlines()[:2])
    assert (start - end) / least_gain > 1  # A loss falls, and a reward rises.


@pytest.mark.slow
def test_the_cnn_of_functions_only_learns_which_half_is_bright(tmp_path):
    labels = np.arange(1280, dtype=np.uint8) % 2
    images = np.where((np.arange(28) < 14) == labels[:, None, None], 255, np.zeros((28, 28)))
    for part in ("train", "t10k"):
        for name, array in (("images-idx3", np.uint8(images)), ("labels-idx1", labels)):
            header = np.array([0x800 + array.ndim, *array.shape], ">i4").tobytes()
            (tmp_path / f"{part}-{name}-ubyte").write_bytes(header + array.tobytes())
    script = start_python("experiments/functions/cnn.py", str(tmp_path), "--epochs", "1")
    assert output_of(script).split()[-1] == "1.0000"
