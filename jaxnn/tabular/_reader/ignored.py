"""Reduces a column that the user ignores to one number per row.

An ignored column, such as a patient id or a date, is not a feature. But training checks whether the
rows form groups by its value, or change along it as over time. Random cross-validation folds would
then give scores that are too good.
"""

import zlib

import numpy as np

from jaxnn.tabular._reader import cells, dates
from jaxnn.tabular._reader.columns import CellBlock
from jaxnn.tabular._reader.table import IgnoredColumn


def _year_or_hash(cell: str) -> float:
    """Returns the value of a four-digit cell, NaN for a missing cell, and otherwise a hash."""
    if cell.lower() in cells.MISSING_VALUES:
        return np.nan
    return int(cell) if len(cell) == 4 and cell.isdecimal() else zlib.crc32(cell.encode())


class IgnoredColumnReader:
    """A reader that stores each cell as a date, a year or a hash, and never rejects a cell."""

    def __init__(self, position: int, name: str | None) -> None:
        self.position = position
        self.name = name or f"column {position}"
        self._is_date: bool | None = None  # None until a non-missing cell has been seen.
        # Each has shape (2, rows): the values if dates are read month first, and if day first.
        self._blocks: list[np.ndarray] = []

    def add_cells(self, block: CellBlock) -> None:
        """Adds the next rows, in which row `i` has the text `block.distinct[block.indices[i]]`."""
        sample = [cell for cell in block.distinct[:50] if cell.lower() not in cells.MISSING_VALUES]
        if self._is_date is None and sample:
            # The column holds dates if most of the sample does.
            self._is_date = 2 * sum(dates.parse(cell) is not None for cell in sample) > len(sample)
        if self._is_date:
            invalid = dates.Timestamp(None, None, hours=0, utc_offset=0)
            times = [dates.parse(cell) or invalid for cell in block.distinct]
            values = np.vstack([dates.compute_features(times, d, ["days"]) for d in (False, True)])
        else:
            values = np.array([list(map(_year_or_hash, block.distinct))] * 2, float)
        self._blocks.append(values[:, block.indices])

    def finish(self) -> IgnoredColumn | None:
        """Returns the column, or None if no cells were added.

        Dates are read in the order, month first or day first, that makes more of them valid.
        """
        if not self._blocks:
            return None
        values = min(np.hstack(self._blocks), key=lambda values: np.isnan(values).sum())
        return IgnoredColumn(self.name, values.copy(), bool(self._is_date))
