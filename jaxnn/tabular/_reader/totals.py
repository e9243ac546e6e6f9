"""Finds summary rows, such as totals and averages, which must not be read as data."""

import numpy as np

from jaxnn.tabular._reader import cells
from jaxnn.tabular._reader.columns import ColumnReader
from jaxnn.tabular._reader.problems import Problems

_ADVICE = "Remove it, or set the option skip_footer if it is at the end."


def find_total_rows(
    columns: list[ColumnReader], lines: np.ndarray, problems: Problems, *, may_drop: bool
) -> np.ndarray:
    """Returns a boolean mask of the rows to drop because they are totals.

    A row is dropped, with a warning, only if it has a caption such as "Total" and its numbers add
    up. Other rows that look like summaries are recorded in `problems`.

    Args:
        columns: The table's columns, with all rows read.
        lines: The line number of each row.
        problems: Collects the errors.
        may_drop: If False, even a captioned row that adds up is an error.
    """
    numeric = [column for column in columns if column.kind == "number"]
    last_row = len(lines) - 1
    for column in columns:
        if column.kind != "text":
            continue
        # If the table is read with an earlier table's schema, the categories there are data.
        entry = column.entry or {}
        known = set(entry.get("categories") or entry.get("classes") or ())
        # `codes` maps each distinct cell to the integer that stands for it in `to_array()`.
        captions = filter(cells.is_total_label, column.codes.keys() - known)
        has_caption = np.isin(column.to_array(), [column.codes[cell] for cell in captions])
        rows = np.flatnonzero(has_caption)
        # A caption in over a third of the rows is an ordinary category.
        if not 0 < 3 * len(rows) <= len(lines):
            continue
        # Each captioned row may be the subtotal of the rows since the previous captioned row.
        sections = list(zip([0, *(rows[:-1] + 1)], rows.tolist(), strict=True))
        # For each numeric column, the number of captioned rows that add up.
        num_adding_up = [
            sum(_is_summary(other, row, start) for start, row in sections) for other in numeric
        ] or [0]
        most_columns_add_up = 2 * np.count_nonzero(num_adding_up) > len(num_adding_up)
        if max(num_adding_up) == len(rows) and most_columns_add_up and may_drop:
            problems.warn(lines[rows[0]], column.title, "rows of totals like this are left out.")
            return has_caption
        # A caption only in the last two rows is suspect even if nothing adds up, unless the table
        # is tiny or the column was declared to be text.
        is_footer = rows[0] >= max(last_row - 1, 5) and (column.is_inferred or entry)
        if is_footer or 2 * max(num_adding_up) >= len(rows):
            advice = f"{_ADVICE} If it is data, name the column in the option categorical."
            problems.add(lines[rows[0]], column.title, f"the row looks like a summary. {advice}")
    _check_last_row(columns, lines, problems)
    return np.zeros(len(lines), bool)


def _check_last_row(columns: list[ColumnReader], lines: np.ndarray, problems: Problems) -> None:
    """Records a problem if the last row has no caption, but is the sum or mean of the others."""
    numeric = [column for column in columns if column.kind == "number"]
    last = len(lines) - 1
    # A short column of small or signed numbers can add up by chance, so the last value must also
    # be much larger than the others.
    magnitudes = (abs(c.to_array()) for c in numeric if last > 5 and _is_summary(c, last))
    is_sum = any(values[last] > 2.5 * np.nanmax(values[:last]) for values in magnitudes)
    is_mean = len(numeric) > 1 and all(_is_summary(c, last, as_mean=True) for c in columns)
    if (is_sum or (is_mean and last > 5)) and not problems.count_at(lines[last]):
        problem = (
            f"the row holds the sum or the mean of the others. {_ADVICE} If it is data, move it up."
        )
        problems.add(lines[last], numeric[0].title, problem)


def _is_summary(column: ColumnReader, row: int, start: int = 0, *, as_mean: bool = False) -> bool:
    """Returns whether the value in `row` is the sum, or the mean, of the rows `start:row`."""
    values = column.to_array()
    above = values[start:row][~np.isnan(values[start:row])]
    expected = above.sum() / (max(1, len(above)) if as_mean else 1)
    return bool(np.count_nonzero(above) > 1 and abs(values[row] - expected) < 1e-4 * abs(expected))
