"""Finds rows that sum up the others."""

import numpy as np

from jaxnn.tabular._reader import cells
from jaxnn.tabular._reader.columns import Column
from jaxnn.tabular._reader.problems import Problems

_MEND = "Remove it, or set the option skip_footer if it is at the end."


def _sums_up(column: Column, row: int, start: int = 0, *, as_mean: bool = False) -> bool:
    above = (values := column.whole())[start:row][~np.isnan(values[start:row])]
    figure = above.sum() / (max(1, len(above)) if as_mean else 1)
    return bool(np.count_nonzero(above) > 1 and abs(values[row] - figure) < 1e-4 * abs(figure))


def rows_of_totals(
    columns: list[Column], lines: np.ndarray, problems: Problems, *, may_go: bool
) -> np.ndarray:
    """Marks the rows that say so and do add up. Others that look like it are problems."""
    numeric, last = [c for c in columns if c.kind == "number"], len(lines) - 1
    for column in (c for c in columns if c.kind == "text"):
        entry = column.entry or {}
        new = column.codes.keys() - {*(entry.get("categories") or entry.get("classes") or ())}
        is_named = np.isin(column.whole(), [column.codes[c] for c in filter(cells.is_total, new)])
        if not 0 < 3 * len(rows := np.flatnonzero(is_named)) <= len(lines):
            continue
        pairs = list(zip(rows.tolist(), [0, *(rows[:-1] + 1)], strict=True))
        sums = [sum(_sums_up(c, *pair) for pair in pairs) for c in numeric] or [0]
        if max(sums) == len(rows) and 2 * np.count_nonzero(sums) > len(sums) and may_go:
            problems.warn(lines[rows[0]], column.title, "rows of totals like this are left out.")
            return is_named
        is_footer = rows[0] >= max(last - 1, 5) and (column.is_guessed or entry)
        if is_footer or 2 * max(sums) >= len(rows):
            mend = f"{_MEND} If it is data, name the column in the option categorical."
            problems.add(lines[rows[0]], column.title, f"the row looks like a summary. {mend}")
    # By chance a short column of small or signed numbers adds up too, but is then not far ahead.
    sizes = (abs(c.whole()) for c in numeric if last > 5 and _sums_up(c, last))
    is_sum = any(size[last] > 2.5 * np.nanmax(size[:last]) for size in sizes)
    is_mean = len(numeric) > 1 and all(_sums_up(c, last, as_mean=True) for c in columns)
    if (is_sum or (is_mean and last > 5)) and not problems.count_at(lines[last]):
        problem = f"the row holds the sum or the mean of the others. {_MEND} Or move it, if data."
        problems.add(lines[last], numeric[0].title, problem)
    return np.zeros(len(lines), bool)
