"""Prints results so that users' text stays text."""

import json
import math
import os
import re
from collections.abc import Sequence
from typing import TextIO

from jaxnn._core.types import Json


def printable(text: str) -> str:
    """Spells out line breaks and the escape codes that a terminal would obey."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def with_flags(message: str) -> str:
    """Speaks of flags, where the library speaks of Python's arguments."""
    message = message.replace("the option header", "--header or --no-header")
    message = message.replace("the option day_first", "--day-first or --no-day-first")
    message = re.sub(r"the option (group|time)s\b", r"--\1", message)
    message = re.sub(
        r"the option (\w+) or (ignore|skip_footer)", r"the option \1 or the option \2", message
    )
    return re.sub(r"the option (\w+)", lambda name: f"--{name[1].replace('_', '-')}", message)


def spreadsheet_text(text: str) -> str:
    """Puts an apostrophe before what a spreadsheet would run as a formula."""
    is_formula = text.lstrip().startswith(("=", "+", "-", "@")) or text.startswith(("\t", "\r"))
    return f"'{text}" if is_formula and not re.fullmatch(r"-\d+(\.\d+)?", text) else text


def print_table(rows: Sequence[Sequence[object]]) -> None:
    cells = [
        [f"{v:.4f}" if isinstance(v, float) else printable(str(v)) for v in row] for row in rows
    ]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for first, *rest in cells:
        print(first.ljust(widths[0]), *map(str.rjust, rest, widths[1:]), sep="  ")


def print_json(report: Json) -> None:
    def valid(value: Json) -> Json:
        if isinstance(value, dict):
            return {name: valid(item) for name, item in value.items()}
        if isinstance(value, list):
            return [valid(item) for item in value]
        return None if isinstance(value, float) and not math.isfinite(value) else value

    print(json.dumps(valid(report)))


def discard(file: TextIO) -> None:
    os.dup2(os.open(os.devnull, os.O_WRONLY), file.fileno())


def say_early(text: str, file: TextIO) -> None:
    """Prints while there is work left, which a reader that has gone away must not end."""
    try:
        print(text, file=file, flush=True)
    except BrokenPipeError:
        discard(file)
