"""Finds rows that sum up the others."""

import numpy as np

from jaxnn.tabular._reader import cells
from jaxnn.tabular._reader.columns import Column
from jaxnn.tabular._reader.problems import Problems

_MEND = "Remove it, or set the option skip_footer if it is at the end."


def _sums_up(values: np.ndarray, row: int, start: int) -> bool:
    above = values[start:row][~np.isnan(values[start:row])]
    total = above.sum()
    return bool(
        np.count_nonzero(above) > 1 and total and abs(values[row] - total) <= 1e-4 * abs(total)
    )


def look_for_totals(columns: list[Column], lines: np.ndarray, problems: Problems) -> None:
    numeric, last = [c for c in columns if c.kind == "number"], len(lines) - 1
    for column in (c for c in columns if c.kind == "text"):
        marked = [code for cell, code in column.codes.items() if cells.is_total(cell)]
        rows = np.flatnonzero(np.isin(column.whole(), marked)) if marked else np.zeros(0, int)
        if not 0 < 3 * len(rows) <= len(lines):
            continue
        pairs = list(zip(rows.tolist(), [0, *(rows[:-1] + 1)], strict=True))
        for values in (other.whole() for other in numeric):
            found = [row for row, start in pairs if _sums_up(values, row, start)]
            if 2 * len(found) >= len(rows):
                for row in found:
                    problems.add(
                        lines[row], column.title, f"the row holds totals. {_MEND}", "total"
                    )
                return
        if rows[0] >= max(last - 1, 5):
            return problems.warn(
                lines[rows[0]], column.title, f"the row looks like a summary. {_MEND}"
            )
    summed = [c for c in numeric if last > 5 and _sums_up(c.whole(), last, 0)]
    # By chance a short column of small or signed numbers does so too, but is then not far ahead.
    magnitudes = (abs(column.whole()) for column in summed)
    if any(sizes[last] > 2.5 * np.nanmax(sizes[:last]) for sizes in magnitudes):
        problems.warn(lines[last], summed[0].title, f"the row holds the sum of the others. {_MEND}")
