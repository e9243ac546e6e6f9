"""The scripts that are quick enough to run with the tests."""

import json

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
