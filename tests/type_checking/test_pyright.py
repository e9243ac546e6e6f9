"""Runs pyright, the checker behind most editors, on code that a user might write."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SCRIPT = Path(__file__).with_name("user_script.py").read_text("utf-8")
PAGES = [ROOT / "README.md"]


def examples_of(page):
    return "\n".join(re.findall(r"(?ms)^```python\n(.*?)^```", page.read_text("utf-8")))


@pytest.fixture(scope="module")
def flagged(tmp_path_factory):
    """Maps each checked file's name to pyright's message for each line number that it flags."""
    folder = tmp_path_factory.mktemp("project")
    sources = {"user_script": SCRIPT} | {page.stem: examples_of(page) for page in PAGES}
    for name, text in sources.items():
        assert "jaxnn" in text
        (folder / f"{name}.py").write_text(text, "utf-8")
    config = {"typeCheckingMode": "standard", "extraPaths": [str(ROOT)]}
    (folder / "pyrightconfig.json").write_text(json.dumps(config))
    command = [sys.executable, "-m", "pyright", "--outputjson", "--pythonpath", sys.executable]
    report = json.loads(subprocess.run(command, cwd=folder, capture_output=True).stdout)
    assert report["summary"]["filesAnalyzed"] == len(sources)
    found = {name: {} for name in sources}
    for entry in report["generalDiagnostics"]:
        found[Path(entry["file"]).stem][entry["range"]["start"]["line"] + 1] = entry["message"]
    return found


def planted_mistakes():
    lines = enumerate(SCRIPT.splitlines(), start=1)
    return {number: line for number, line in lines if "  # Mistake" in line}


def test_every_planted_mistake_is_flagged(flagged):
    mistakes = planted_mistakes()
    assert len(mistakes) > 20
    assert not [line for number, line in mistakes.items() if number not in flagged["user_script"]]


def test_no_correct_line_is_flagged(flagged):
    mistakes = planted_mistakes()
    assert not {n: message for n, message in flagged["user_script"].items() if n not in mistakes}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_examples_of_the_manual_are_not_flagged(page, flagged):
    assert not flagged[page.stem]


def test_the_correct_part_of_the_script_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    scope = {"__name__": "__main__"}
    exec(compile(SCRIPT, "user_script.py", "exec", dont_inherit=True), scope)
    assert scope["result"].epochs_run == 2
