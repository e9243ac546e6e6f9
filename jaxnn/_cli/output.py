"""Formats the commands' output, and escapes text from the user's files before it is printed."""

import json
import math
import os
import re
from collections.abc import Sequence
from typing import TextIO

from jaxnn._core.types import Json


def escape(text: str) -> str:
    """Escapes line breaks and other control characters, which a terminal would interpret."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def escape_formula(text: str) -> str:
    """Prefixes `'` to a CSV cell that a spreadsheet would run as a formula, but not to "-1.5"."""
    is_formula = text.lstrip().startswith(("=", "+", "-", "@")) or text.startswith(("\t", "\r"))
    return f"'{text}" if is_formula and not re.fullmatch(r"-\d+(\.\d+)?", text) else text


def options_to_flags(message: str) -> str:
    """Rewrites a library message for the shell: "the option skip_rows" becomes "--skip-rows"."""
    message = message.replace("the option header", "--header or --no-header")
    message = message.replace("the option day_first", "--day-first or --no-day-first")
    message = re.sub(r"the option (group|time)s\b", r"--\1", message)  # These flags are singular.
    message = re.sub(r"the option missing to \{(.+?): \[(.*?)\]\}", r"--missing \1=\2", message)
    # Repeat "the option" after "or", so that the last substitution finds both names.
    message = re.sub(
        r"the option (\w+) or (ignore|skip_footer)", r"the option \1 or the option \2", message
    )
    return re.sub(r"the option (\w+)", lambda match: f"--{match[1].replace('_', '-')}", message)


def pluralize(count: int, noun: str) -> str:
    """Returns a phrase such as "1 epoch" or "3 epochs"."""
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def print_table(rows: Sequence[Sequence[object]]) -> None:
    """Prints a table whose first column is left-aligned, and whose others are right-aligned."""
    cells = [[f"{v:.4f}" if isinstance(v, float) else escape(str(v)) for v in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for first, *rest in cells:
        print(first.ljust(widths[0]), *map(str.rjust, rest, widths[1:]), sep="  ")


def print_json(data: Json) -> None:
    """Prints `data` on one line, with null for NaN and infinity, which JSON does not allow."""

    def replace_non_finite(value: Json) -> Json:
        if isinstance(value, dict):
            return {name: replace_non_finite(item) for name, item in value.items()}
        if isinstance(value, list):
            return [replace_non_finite(item) for item in value]
        return None if isinstance(value, float) and not math.isfinite(value) else value

    print(json.dumps(replace_non_finite(data)))


def redirect_to_devnull(file: TextIO) -> None:
    """Discards all further output to a broken pipe, so that later writes do not raise."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), file.fileno())


def print_status(text: str, file: TextIO) -> None:
    """Prints at once, and ignores a broken pipe, which must not abort the work that remains."""
    try:
        print(text, file=file, flush=True)
    except BrokenPipeError:
        redirect_to_devnull(file)
