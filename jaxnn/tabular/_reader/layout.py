"""Infers a table's layout from its first rows: title lines, header and number of columns.

A `Record` is a row's line number and cells. A word is a cell that is neither numeric nor missing,
and an amount is a number with a unit, such as `74 hp`.
"""

import collections
import itertools
from collections.abc import Collection
from typing import NamedTuple

from jaxnn.tabular._reader import dates
from jaxnn.tabular._reader.cells import (
    MISSING_VALUES,
    canonical_name,
    is_word,
    looks_numeric,
    parse_amount,
    quote_cell,
)
from jaxnn.tabular._reader.source import Record

MAX_COLUMNS = 100_000
_SAMPLE_CELLS = 50_000  # The layout is inferred from about this many cells.

Row = list[str]


class Layout(NamedTuple):
    """The structure of a table, as inferred from its first rows.

    Attributes:
        names: The column names, or None if the table has no header.
        width: The number of columns.
        data_records: The rows below the header that were read in order to infer the layout.
        has_row_names: Whether the first column is an unnamed index, as pandas and R write it.
    """

    names: list[str] | None
    width: int
    data_records: list[Record]
    has_row_names: bool


def _used_width(row: Row) -> int:
    """Returns the number of cells in a row, without trailing empty cells."""
    return max(i + 1 for i, cell in enumerate(row) if cell)


def detect_layout(
    records: list[Record], header: bool | None, expected_names: Collection[str]
) -> Layout:
    """Infers the layout of a table.

    Args:
        records: The first rows of the file.
        header: Whether the table has a header, or None to detect that.
        expected_names: Lower-case column names from the user's options or schema. A first row that
            has one of them is likely to be a header.
    """
    non_blank = [record for record in records if record.has_content]
    if not non_blank:
        raise ValueError("the file has no rows.")
    widest = max(non_blank[:100], key=lambda record: len(record.cells))
    if len(widest.cells) > MAX_COLUMNS:
        raise ValueError(f"line {widest.line} has more columns than the limit of {MAX_COLUMNS:,}.")
    sample = non_blank[: max(30, _SAMPLE_CELLS // len(widest.cells))]
    rows = [[cell.strip() for cell in record.cells] for record in sample]
    # Spreadsheets pad titles and rows with delimiters, so trailing empty cells do not count.
    common_width = collections.Counter(map(_used_width, reversed(rows))).most_common(1)[0][0]
    top = _count_title_rows(rows, common_width)
    first, below = rows[top], rows[top + 1 :]
    if header is None:
        # Concatenated files repeat their header. Repeats in under 1/8 of the rows are ignored.
        without_repeats = [row for row in below if row != first]
        repeats_are_rare = 8 * (len(below) - len(without_repeats)) < len(below)
        data_rows = without_repeats if repeats_are_rare else below
        header = _is_header(sample[top].line, first, data_rows, common_width, expected_names)
    start = records.index(non_blank[top])
    if not header:
        common_length = collections.Counter(map(len, rows[top:])).most_common(1)[0][0]
        width = min(common_length, max(map(_used_width, rows[top:])))
        return Layout(None, width, records[start:], has_row_names=False)
    if not below:
        raise ValueError("the file has a header and no rows.")

    names = first[: _used_width(first)]
    first_column = [canonical_name(row[0]) for row in below]  # `1` and `1.0` become equal.
    has_fractions = any("." in cell and looks_numeric(cell) for cell in first_column)
    looks_like_ids = len(set(first_column)) == len(first_column) and not has_fractions
    if len(first) == common_width - 1 and looks_like_ids:
        names = ["", *names]  # R's write.table writes no header cell above the row names.
    names += [""] * (min(len(first), common_width) - len(names))
    has_row_names = (
        names[0] == ""
        and (looks_like_ids or all(map(str.isdigit, first_column)))
        and not dates.parse(below[0][0])
    )
    return Layout(names, len(names), records[start + 1 :], has_row_names)


def _count_title_rows(rows: list[Row], width: int) -> int:
    """Returns the number of title and comment rows at the top, excluding any that could be data."""

    def is_single_word_cell(row: Row) -> bool:
        filled = [cell for cell in row if cell]
        return width > 1 and len(filled) == 1 and is_word(filled[0]) and (width > 2 or bool(row[0]))

    def is_comment(row: Row) -> bool:
        return row[0].startswith(("#", "sep=")) and _used_width(row) != width

    def is_row_of_names(row: Row) -> bool:
        filled = [cell for cell in row if cell]
        return _used_width(row) == width and len(filled) >= width - 1 and all(map(is_word, filled))

    # Above an obvious header, a row of another width that starts with a word is a title. It may be
    # wider than the header, like a sentence in a file that is split at spaces.
    for index, (row, next_row) in enumerate(itertools.pairwise(rows[:30])):
        if index and is_row_of_names(row) and any(map(looks_numeric, next_row)):
            return index
        if _used_width(row) == width or not is_word(next(cell for cell in row if cell)):
            break
    titles = itertools.takewhile(lambda row: is_single_word_cell(row) or is_comment(row), rows[:-1])
    return len(list(titles))


def _is_header(
    line: int, first: Row, below: list[Row], width: int, expected_names: Collection[str]
) -> bool:
    """Returns whether the row `first` is a header, and raises if the evidence is inconclusive."""
    if len(first) == width - 1 and all(map(is_word, first)):  # R omits the first column's name.
        return True
    cells = [cell for cell in first if cell]
    if not below:
        return all(is_word(cell) and not dates.parse(cell) for cell in cells)

    # Sort the cells of the first row by how each compares with the column below it.
    header_like: Row = []  # Text above numbers, dates or amounts.
    data_like: Row = []  # A date above dates, an amount above amounts, or a value that recurs.
    numbers: Row = []  # A number above numbers.
    unique_words: Row = []  # A value that never recurs, in a column whose other values do.
    for i, cell in enumerate(first):
        column = [row[i] for row in below if i < len(row) and row[i].lower() not in MISSING_VALUES]
        if not column or not cell:
            continue
        sample = column[:50]
        if 2 * sum(map(looks_numeric, sample)) > len(sample):
            if is_word(cell):
                header_like.append(cell)
            elif looks_numeric(cell):
                numbers.append(cell)
        elif all(map(dates.parse, sample)):
            (data_like if dates.parse(cell) else header_like).append(cell)
        elif all(map(parse_amount, sample)):
            (data_like if parse_amount(cell) else header_like).append(cell)
        else:
            distinct = set(map(canonical_name, column))
            if canonical_name(cell) in distinct:
                data_like.append(cell)
            elif len(column) >= 4 and 2 * len(distinct) <= len(column):
                unique_words.append(cell)

    if any(cell.lower() in expected_names for cell in header_like + unique_words):
        return True
    if header_like:
        if not numbers:
            return True
    elif numbers or data_like:
        if not _may_be_column_numbers(numbers, below) and (data_like or not unique_words):
            return False
    elif len(unique_words) == len(cells) > 1 or cells[0].lower() in expected_names:
        return True
    # The evidence is mixed.
    example = (header_like + unique_words + cells)[0]
    raise ValueError(
        f"line {line}, column {first.index(example)}: with {quote_cell(example)}, the first row "
        "could be a header or data. Set the option header to say which."
    )


def _may_be_column_numbers(numbers: Row, below: list[Row]) -> bool:
    """Returns whether the numbers could be column names: years, or 0, 1, 2, ... as in pandas."""
    if len(numbers) < 2 or not all(map(str.isdecimal, numbers)):
        return False
    start = int(numbers[0])
    if [int(cell) for cell in numbers] != list(range(start, start + len(numbers))):
        return False
    has_fractions = any("." in cell and looks_numeric(cell) for row in below[:20] for cell in row)
    if start == 0:
        return len(numbers) > 4 or has_fractions
    return (start == 1 or 1900 < start < 2100) and len(numbers) > 2 and has_fractions
