"""Runs the examples of each page of the manual in order, and compares what they print.

A comment after a `print` shows its output, and so does a `text` block after a `python` block.
Blocks marked `py` are not run.
"""

import os
import re
import shlex
import subprocess
from pathlib import Path

import pytest

from jaxnn._cli import main
from tests.support import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
FASHION_MNIST = Path(os.environ.get("FASHION_MNIST", "/usr/share/datasets/fashion-mnist"))
DECIMAL = re.compile(r"(?<![\w.])(-?\d+\.\d*(?:e[-+]?\d+)?)(?![\w.])")


def name_of(page):
    return page.relative_to(ROOT).as_posix().removeprefix("docs/")


def examples(page):
    """Yields the language, code and shown output of each Python block and each jaxnn command."""
    blocks = re.findall(r"(?ms)^```(\w[^\n]*)\n(.*?)^```", page.read_text("utf-8"))
    for (language, code), following in zip(blocks, [*blocks[1:], ("", "")], strict=False):
        if language == "python":
            shown = re.findall(r"(?m)^ *print\(.*\)  # (.*)", code)
            if following[0].startswith("text"):
                prefix = "about " if "Approximate output" in following[0] else ""
                lines = (line for line in following[1].splitlines() if line.strip(" ."))
                shown += [prefix + line for line in lines]
            yield language, code, shown
        elif language == "sh":
            yield from (("sh", line, []) for line in re.findall(r"(?m)(?:^|bin/)jaxnn (.*)", code))


def matches(shown, printed):
    """Whether two lines agree. A decimal number may be off by one in its last digit.

    The results of training vary between machines. So in a line with "about", a number may be off by
    15% or by three in its last digit.
    """
    is_rough = "about " in shown
    expected = DECIMAL.split(shown.replace("about ", "", 1))
    found = DECIMAL.split(printed)
    if ["".join(text.split()) for text in expected[::2]] != [
        "".join(t.split()) for t in found[::2]
    ]:
        return False
    for number, actual in zip(expected[1::2], found[1::2], strict=True):
        digits, _, exponent = number.partition("e")
        unit = 10.0 ** (int(exponent or 0) - max(1, len(digits.partition(".")[2])))
        tolerance = max(3.01 * unit, 0.15 * abs(float(number))) if is_rough else 1.01 * unit
        if abs(float(number) - float(actual)) > tolerance:
            return False
    return True


@pytest.mark.parametrize(
    ("shown", "printed", "agree"),
    [
        ("loss 1.0986", "loss 1.0987", True),
        ("loss 1.0986", "loss 1.0989", False),
        ("loss about 0.84", "loss 0.79", True),
        ("about 0.84", "0.33", False),
        ("about 0.84", "nan", False),
        ("about (300, 2)", "(301, 2)", False),
        ("1.2e-05", "1.2e-04", False),
    ],
)
def test_outputs_are_compared_with_a_tolerance(shown, printed, agree):
    assert matches(shown, printed) == agree


def as_case(page):
    """The CNN trains for long enough that XLA's optimizer saves time."""
    return pytest.param(page, marks=[pytest.mark.optimized] if page.name == "mnist.md" else [])


@pytest.mark.parametrize("page", [as_case(p) for p in PAGES if any(examples(p))], ids=name_of)
@pytest.mark.slow
def test_examples(page, tmp_path, monkeypatch, capsys):
    may_download = os.environ.get("JAXNN_TEST_DOWNLOADS")
    if name_of(page) in ("hub.md", "post_training.md") and not may_download:
        pytest.skip("It downloads models. Set JAXNN_TEST_DOWNLOADS=1.")
    monkeypatch.chdir(tmp_path)
    if name_of(page) == "hub.md":
        speak = ["espeak-ng", "-s", "130", "-w", "recording.wav", "Hello, how are you today?"]
        subprocess.run(speak, check=True)
    if name_of(page) == "mnist.md":
        if not FASHION_MNIST.is_dir():
            pytest.skip("Set FASHION_MNIST to a folder with the data set's four files.")
        Path("fashion-mnist").symlink_to(FASHION_MNIST)
    scope = {"__name__": "__main__"}
    for language, code, shown in examples(page):
        if language == "sh":
            assert main(shlex.split(code, comments=True)) == 0, code
        elif may_download or "hub.load(" not in code:
            exec(compile(code, str(page), "exec"), scope)
            output = capsys.readouterr().out
            printed = iter(output.splitlines())
            for line in shown:
                is_printed = any(matches(line, other) for other in printed)
                assert is_printed, f"{line!r} is not in the output of:\n{code}\nIt is:\n{output}"


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_examples_show_results_rather_than_comparisons(page):
    shown = [line for *_, lines in examples(page) for line in lines]
    assert not [line for line in shown if re.fullmatch(r"(True ?)+", line)]


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=name_of)
def test_links_lead_somewhere(page):
    prose = re.sub(r"(?ms)^```.*?^```|`[^`\n]*`", "", page.read_text("utf-8"))
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            titles = re.findall(r"(?m)^#+ (.*)", target.read_text("utf-8"))
            slugs = [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]
            assert anchor in slugs, f"{path}#{anchor}"
