"""Works out the top of a table: its title, its header and its width."""

import collections
import itertools
from collections.abc import Collection
from typing import NamedTuple

from jaxnn.tabular._reader import dates
from jaxnn.tabular._reader.cells import MISSING, amount, canonical, is_word, looks_numeric, quoted
from jaxnn.tabular._reader.source import Record

MAX_COLUMNS = 100_000
_SAMPLE_CELLS = 50_000

Row = list[str]


class Head(NamedTuple):
    names: list[str] | None  # None without a header.
    width: int
    body: list[Record]
    has_row_names: bool


def _filled(row: Row) -> int:
    """The number of cells up to the last that holds something."""
    return max(i + 1 for i, cell in enumerate(row) if cell)


def read_head(records: list[Record], header: bool | None, known: Collection[str]) -> Head:
    """`known` holds column names that the caller expects, in lower case."""
    everything, records = records, [record for record in records if record.is_filled]
    if not records:
        raise ValueError("the file has no rows.")
    widest = max(records[:100], key=lambda record: len(record.cells))
    if len(widest.cells) > MAX_COLUMNS:
        raise ValueError(f"line {widest.line} has more columns than the limit of {MAX_COLUMNS:,}.")
    sample = records[: max(30, _SAMPLE_CELLS // len(widest.cells))]
    rows = [[cell.strip() for cell in record.cells] for record in sample]
    # Spreadsheets pad titles and rows with separators, so width goes by what the cells hold.
    usual = collections.Counter(map(_filled, reversed(rows))).most_common(1)[0][0]
    top = _title_rows(rows, usual)
    first, below = rows[top], rows[top + 1 :]
    if header is None:
        others = [row for row in below if row != first]  # Joined files repeat their header.
        rare = 8 * (len(below) - len(others)) < len(below)
        header = _is_header(sample[top].line, first, others if rare else below, usual, known)
    body = everything[everything.index(records[top]) + header :]
    if not header:
        narrowest = collections.Counter(map(len, rows[top:])).most_common(1)[0][0]
        width = min(narrowest, max(map(_filled, rows[top:])))
        return Head(None, width, body, False)
    if not below:
        raise ValueError("the file has a header and no rows.")
    names, ids = first[: _filled(first)], [canonical(row[0]) for row in below]
    distinct = len(set(ids)) == len(ids) and not any("." in i and looks_numeric(i) for i in ids)
    if len(first) == usual - 1 and distinct:  # R's write.table gives row names no header cell.
        names = ["", *names]
    names += [""] * (min(len(first), usual) - len(names))
    has_row_names = names[0] == "" and (distinct or all(map(str.isdigit, ids)))
    return Head(names, len(names), body, has_row_names and not dates.fields(below[0][0]))


def _title_rows(rows: list[Row], width: int) -> int:
    """How many rows stand above the table. None that could be data is among them."""

    def is_lone_text(row: Row) -> bool:
        filled = [cell for cell in row if cell]
        return width > 1 and len(filled) == 1 and is_word(filled[0]) and (width > 2 or bool(row[0]))

    def is_note(row: Row) -> bool:
        return row[0].startswith(("#", "sep=")) and _filled(row) != width

    def is_names(row: Row) -> bool:
        named = [cell for cell in row if cell]
        return _filled(row) == width and len(named) >= width - 1 and all(map(is_word, named))

    # Above a clear header, any shorter row that starts with a word is a title. So is a longer one,
    # such as a sentence in a file that is split at spaces.
    for top, (row, below) in enumerate(itertools.pairwise(rows[:30])):
        if top and is_names(row) and any(map(looks_numeric, below)):
            return top
        if _filled(row) == width or not is_word(next(cell for cell in row if cell)):
            break
    return len(list(itertools.takewhile(lambda row: is_lone_text(row) or is_note(row), rows[:-1])))


def _is_header(line: int, first: Row, below: list[Row], width: int, known: Collection[str]) -> bool:
    if len(first) == width - 1 and all(map(is_word, first)):
        return True
    cells = [cell for cell in first if cell]
    if not below:
        return all(is_word(cell) and not dates.fields(cell) for cell in cells)
    for_header, for_data, numbers, new_words = (Row() for _ in range(4))
    for i, cell in enumerate(first):
        column = [row[i] for row in below if i < len(row) and row[i].lower() not in MISSING]
        if not column or not cell:
            continue
        if 2 * sum(map(looks_numeric, column[:50])) > len(column[:50]):
            (for_header if is_word(cell) else numbers).append(cell)
        elif form := next((f for f in (dates.fields, amount) if all(map(f, column[:50]))), None):
            (for_data if form(cell) else for_header).append(cell)
        elif canonical(cell) in (counts := collections.Counter(map(canonical, column))):
            for_data.append(cell)
        elif len(column) >= 4 and 2 * len(counts) <= len(column):
            new_words.append(cell)  # Never seen again, in a column whose values repeat.
    if any(cell.lower() in known for cell in for_header + new_words):
        return True
    numbers = [cell for cell in numbers if looks_numeric(cell)]
    if for_header and not numbers:
        return True
    if not for_header and (numbers or for_data):
        if not _counts_columns(numbers, below) and (for_data or not new_words):
            return False
    elif not for_header and (len(new_words) == len(cells) > 1 or cells[0].lower() in known):
        return True
    odd = (for_header + new_words + cells)[0]
    raise ValueError(
        f"line {line}, column {first.index(odd)}: with {quoted(odd)}, the first row could be a "
        "header or data. Set the option header to say which."
    )


def _counts_columns(numbers: Row, below: list[Row]) -> bool:
    """Whether the row is 0, 1, 2, ..., as pandas names the columns of an array, or years."""
    if len(numbers) < 2 or not all(map(str.isdecimal, numbers)):
        return False
    start = int(numbers[0])
    if [int(cell) for cell in numbers] != list(range(start, start + len(numbers))):
        return False
    fractions = any("." in cell and looks_numeric(cell) for row in below[:20] for cell in row)
    if start == 0:
        return len(numbers) > 4 or fractions
    return (start == 1 or 1900 < start < 2100) and len(numbers) > 2 and fractions
