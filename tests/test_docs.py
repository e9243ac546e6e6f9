"""Runs each page's examples in order. A comment after `print` is the output it must give."""

import os
import re
import shlex
import subprocess

import pytest

from jaxnn._cli import main
from tests.support import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page):
    """The Python blocks, and the shell lines that call jaxnn."""
    for language, text in re.findall(r"(?ms)^```(\w+)\n(.*?)^```", page.read_text("utf-8")):
        if language == "python":
            yield language, text
        elif language == "sh":
            yield from (("sh", line) for line in re.findall(r"(?m)(?:^|bin/)jaxnn (.*)", text))


@pytest.mark.parametrize("page", [p for p in PAGES if any(examples(p))], ids=lambda p: p.name)
@pytest.mark.slow
def test_examples(page, tmp_path, monkeypatch, capsys):
    may_download = os.environ.get("JAXNN_TEST_DOWNLOADS")
    if page.name in ("hub.md", "post_training.md") and not may_download:
        pytest.skip("It downloads models. Set JAXNN_TEST_DOWNLOADS=1.")
    monkeypatch.chdir(tmp_path)
    if page.name == "hub.md":
        speak = ["espeak-ng", "-s", "130", "-w", "recording.wav", "Hello, how are you today?"]
        subprocess.run(speak, check=True)
    scope = {"__name__": "__main__"}
    for language, text in examples(page):
        if language == "sh":
            assert main(shlex.split(text, comments=True)) == 0, text
            continue
        if "hub.load(" in text and not may_download:
            continue
        exec(compile(text, str(page), "exec"), scope)
        printed = iter(capsys.readouterr().out.splitlines())
        for expected in re.findall(r"(?m)^print\(.*\)  # (.*)", text):
            assert expected in printed, f"{expected!r} is not in the output of:\n{text}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            titles = re.findall(r"(?m)^#+ (.*)", target.read_text("utf-8"))
            assert anchor in [title.lower().replace(" ", "-") for title in titles]
