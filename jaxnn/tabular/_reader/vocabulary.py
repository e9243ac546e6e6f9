"""Turns a text column's distinct cells into categories or classes."""

import re
import unicodedata

import numpy as np

from jaxnn.tabular._reader import cells
from jaxnn.tabular._reader.cells import quoted
from jaxnn.tabular._reader.columns import Column
from jaxnn.tabular._reader.problems import Problems


def _names(column: Column, written: list[str]) -> dict[str, str]:
    """Each cell's category. `1` and `1.0` are one among numbers, but codes stay as written."""
    names = {cell: cells.canonical(cell) for cell in written}
    shortest = set(map(_short, written))
    are_codes = not column.is_guessed and len(shortest) > len(set(names.values()))
    if are_codes or any(map(cells.is_word, written)):
        truths: dict[str, str] = {}
        for cell in written:
            is_truth = cell.lower() in ("true", "false")
            spelling = truths.setdefault(cell.lower(), cell) if is_truth else cell
            names[cell] = unicodedata.normalize("NFC", spelling)
    return names


def vocabulary(column: Column, codes: np.ndarray, problems: Problems) -> list[str]:
    """The classes or categories among `codes`, in order."""
    counts = dict(
        zip(column.codes, np.bincount(codes + 1, minlength=len(column.codes) + 1)[1:], strict=True)
    )
    names = _names(column, [cell for cell in column.codes if counts[cell]])
    distinct, rows = set(names.values()), len(codes)
    count, first = len(distinct), min(column.first_lines.values(), default=0)
    share = 0.5 if column.is_label else 0.8
    if count >= 10 and count > share * rows and (column.is_label or column.is_guessed):
        what = f"{count:,} distinct values in {rows:,} rows"
        problems.add(first, column.title, column.too_varied(what))
        return []
    words = [cell for cell in names if cells.is_word(cell)]
    numbers = [name for name in distinct if cells.looks_numeric(name)]
    if column.is_guessed and len(numbers) > len(words):
        if column.is_label:  # Classes such as 1, 2 and "more" are real.
            lone = {word for word in words if counts[word] == 1 and rows >= 5 * count}
            words = [cell for cell in names if cell in lone or cell.lower() in cells.NO_NUMBER]
        for word in words:
            problems.add(column.first_lines[word], column.title, column.stray(word), "stray")
    if column.is_label and count == 1:
        problem = "every row has the same class. Set the option label to the right column."
        problems.add(first, column.title, problem)
    if column.is_label and column.is_guessed and _are_amounts(numbers, count):
        problem = (
            f"its {count:,} numbers would be classes, but look like amounts. Set the option "
            "target to number, or name the column in the option categorical."
        )
        problems.add(first, column.title, problem)
    if not column.is_label and (unreadable := column.unreadable_values()):
        problems.add(unreadable[0], column.title, unreadable[1])
    seen: dict[str, str] = {}
    for cell, name in names.items() if column.is_guessed else ():
        # `401.1` and `401.10` are one number, but may be two codes. `1` and `1.0` hardly are.
        other = seen.setdefault(cells.loosely(name), cell)
        spellings = {_short(written).replace(",", ".") for written in (cell, other)}
        if names[other] != name or (cells.looks_numeric(cell) and len(spellings) > 1):
            problem = (
                f"{quoted(cell)} and {quoted(other)} could be one value or two. Spell them alike, "
                "or to keep both, name the column in the option categorical."
            )
            problems.add(column.first_lines[cell], column.title, problem, "spelling")
    return cells.in_order(distinct)


def _short(cell: str) -> str:
    return re.sub(r"[.,]0+$", "", cell)


def _are_amounts(numbers: list[str], count: int) -> bool:
    """Numbered classes are few, or whole and close together."""
    if count <= 20 or len(numbers) < count:
        return False
    whole = [int(name) for name in numbers if re.fullmatch(r"-?\d+", name)]
    return len(whole) < count or max(whole) - min(whole) > 1.5 * count


def matched(column: Column, known: list[str]) -> dict[str, int]:
    """Each cell's index in `known`, or -1. Another spelling counts where only one value has it."""
    exact = {name: i for i, name in enumerate(known)}
    loose: dict[str, int] = {}
    for i, name in enumerate(known) if column.codes.keys() - exact.keys() else ():
        key = cells.loosely(cells.canonical(name))
        loose[key] = -1 if key in loose else i
    return {
        cell: exact.get(
            unicodedata.normalize("NFC", cell), loose.get(cells.loosely(cells.canonical(cell)), -1)
        )
        for cell in column.codes
    }
