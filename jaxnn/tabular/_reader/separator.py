"""Finds the character between the cells, and the one around them."""

import collections
import csv
import re

from jaxnn.tabular._reader import dates
from jaxnn.tabular._reader.cells import amount, looks_numeric
from jaxnn.tabular._reader.source import WHITE_SPACE, Dialect

_CANDIDATES = ("\t", ";", ",", "|", WHITE_SPACE)
_SAMPLE_LINES = 60
_COMMA_OUTSIDE_NUMBER = re.compile(r"(?<!\d),|,(?!\d)")


def find_dialect(text: str, delimiter: str | None) -> Dialect:
    edge = re.escape(delimiter or "".join(_CANDIDATES[:-1]))
    start = rf"(?m)(?:^|(?<=[{edge}])) *"
    # Single quotes count if every cell that begins with one ends with one, and none has double.
    opening = len(re.findall(f"{start}'", text)) if "'" in text else 0
    whole = opening and len(re.findall(rf"{start}'(?:[^'\n]|'')*' *(?=[{edge}]|$)", text))
    quote = "'" if 0 < opening == whole and not re.search(f'{start}"', text) else '"'
    return Dialect(delimiter or _separator(text, quote), quote)


def _split(line: str, dialect: Dialect) -> list[str]:
    if dialect.quote not in line:
        return line.split(None if dialect.delimiter == WHITE_SPACE else dialect.delimiter)
    try:
        return list(next(dialect.reader([dialect.prepared(line)])))
    except csv.Error:
        return [line]


def _evenness(lines: list[str], dialect: Dialect) -> int:
    """How many lines split into the commonest number of cells, if that is more than one."""
    widths = collections.Counter(len(_split(line, dialect)) for line in lines)
    return max((count for width, count in widths.items() if width > 1), default=0)


def _separator(text: str, quote: str) -> str:
    everything = [line for line in text.split("\n") if line.strip()]
    lines = everything[:_SAMPLE_LINES]
    if declared := re.fullmatch(r'"?sep=(.)"?', lines[0]):  # Excel's own hint.
        return declared[1]
    evenness = {candidate: _evenness(lines, Dialect(candidate, quote)) for candidate in _CANDIDATES}
    enough = max(1, min(max(evenness.values()), len(lines) / 2))
    plausible = [delimiter for delimiter, count in evenness.items() if count >= enough]
    body = lines[len(lines) // 2 :]
    if len(plausible) > 1 and not any(map(_COMMA_OUTSIDE_NUMBER.search, body)):
        # Decimal commas split lines evenly too, unless the space is one in a date or a name.
        others = [d for d in plausible if d != "," and (d != WHITE_SPACE or _all_numbers(body))]
        plausible = others or plausible
    if len(plausible) > 1 and WHITE_SPACE in plausible:
        plausible.remove(WHITE_SPACE)  # Padding, or spaces within cells.
    if len(plausible) > 1:
        best = max(evenness[delimiter] for delimiter in plausible)
        plausible = [delimiter for delimiter in plausible if evenness[delimiter] == best]
    found = _tidiest(lines, plausible, quote) if len(plausible) > 1 else (plausible or [","])[0]
    return WHITE_SPACE if found == "\t" and _tabs_only_align(everything) else found


def _tidiest(lines: list[str], plausible: list[str], quote: str) -> str:
    """Of separators that split the lines equally well, the one that leaves the most values."""

    def share(delimiter: str) -> tuple[float, bool]:
        cells = [c.strip() for line in lines for c in _split(line, Dialect(delimiter, quote))]
        tidy = (
            looks_numeric(c) or amount(c) or dates.fields(c) or not set(c) & set(plausible)
            for c in cells
        )
        # Text seldom holds a tab, and often a comma before a space.
        prose = delimiter == "," and all(line.count(",") == line.count(", ") for line in lines)
        return sum(map(bool, tidy)) / len(cells), delimiter == "\t" or not prose

    second, best = sorted(plausible, key=share)[-2:]
    if share(second) == share(best):
        raise ValueError(f"the separator could be any of {plausible}. Set the option delimiter.")
    return best


def _all_numbers(lines: list[str]) -> bool:
    return all(
        re.fullmatch(r"[+-]?\d+,\d+\S*|[^,]+", cell) for line in lines for cell in line.split()
    )


def _tabs_only_align(lines: list[str]) -> bool:
    """Whether an empty cell between tabs is only a doubled tab, not a missing value."""
    rows = [_split(line, Dialect(WHITE_SPACE)) for line in lines]
    width = len(rows[-1])
    body = [line for line, row in zip(lines, rows, strict=True) if len(row) == width]
    titles = len(lines) - len(body)
    if titles > 5 or body != lines[titles:]:
        return False
    return len({line.rstrip().count("\t") for line in body}) > 1
