"""Finds the character between the cells."""

import collections
import csv
import re

from jaxnn._tables.source import WHITE_SPACE, prepared

_CANDIDATES = ("\t", ";", ",", "|", WHITE_SPACE)
_SAMPLE_LINES = 60
_SAMPLE_CHARACTERS = 2000  # clevercsv takes its time.
_COMMA_OUTSIDE_NUMBER = re.compile(r"(?<!\d),|,(?!\d)")


def _split(line: str, delimiter: str) -> list[str]:
    if '"' not in line:
        return line.split() if delimiter == WHITE_SPACE else line.split(delimiter)
    try:
        return next(
            csv.reader([prepared(line, delimiter)], delimiter=delimiter, skipinitialspace=True)
        )
    except csv.Error:
        return [line]


def _evenness(lines: list[str], delimiter: str) -> int:
    """How many lines split into the commonest number of cells, if that is more than one."""
    widths = collections.Counter(len(_split(line, delimiter)) for line in lines)
    return max((count for width, count in widths.items() if width > 1), default=0)


def find_separator(text: str) -> str:
    everything = [line for line in text.split("\n") if line.strip()]
    lines = everything[:_SAMPLE_LINES]
    if declared := re.fullmatch(r'"?sep=(.)"?', lines[0]):  # Excel's own hint.
        return declared[1]
    evenness = {delimiter: _evenness(lines, delimiter) for delimiter in _CANDIDATES}
    # Only a separator that splits most lines alike is offered to the sniffer.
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
    found = _sniffed(lines, plausible) if len(plausible) > 1 else (plausible or [","])[0]
    return WHITE_SPACE if found == "\t" and _tabs_only_align(everything) else found


def _sniffed(lines: list[str], plausible: list[str]) -> str:
    import clevercsv

    sample = "\n".join(lines)[:_SAMPLE_CHARACTERS]
    dialect = clevercsv.Detector().detect(
        sample.rpartition("\n")[0] or sample, delimiters=plausible
    )
    if dialect is None or dialect.delimiter not in plausible:
        raise ValueError(f"the separator could be any of {plausible}. Set the option delimiter.")
    return str(dialect.delimiter)


def _all_numbers(lines: list[str]) -> bool:
    return all(
        re.fullmatch(r"[+-]?\d+,\d+\S*|[^,]+", cell) for line in lines for cell in line.split()
    )


def _tabs_only_align(lines: list[str]) -> bool:
    """Whether an empty cell between tabs is only a doubled tab, not a missing value."""
    rows = [_split(line, WHITE_SPACE) for line in lines]
    width = len(rows[-1])
    body = [line for line, row in zip(lines, rows, strict=True) if len(row) == width]
    titles = len(lines) - len(body)
    if titles > 5 or body != lines[titles:]:
        return False
    return len({line.rstrip().count("\t") for line in body}) > 1
