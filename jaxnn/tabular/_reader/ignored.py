"""Keeps just enough of an ignored column to tell whether rows cluster by it or drift along it."""

import zlib

import numpy as np

from jaxnn.tabular._reader import cells, dates
from jaxnn.tabular._reader.columns import Cells
from jaxnn.tabular._reader.features import Ignored


def _number(cell: str) -> float:
    if cell.lower() in cells.MISSING:
        return np.nan
    return int(cell) if len(cell) == 4 and cell.isdecimal() else zlib.crc32(cell.encode())


class IgnoredColumn:
    """A number for each cell: its date or year, or else a hash of its text. None is refused."""

    def __init__(self, position: int, name: str | None) -> None:
        self.position, self.name = position, name or f"column {position}"
        self._is_date: bool | None = None
        # Each has a row with the month first, and one with the day first.
        self._blocks: list[np.ndarray] = []

    def add(self, block: Cells) -> None:
        filled = [cell for cell in block.distinct[:50] if cell.lower() not in cells.MISSING]
        if self._is_date is None and filled:
            self._is_date = 2 * sum(dates.fields(cell) is not None for cell in filled) > len(filled)
        if self._is_date:
            moments = [
                dates.fields(cell) or dates.Moment(None, None, 0, 0) for cell in block.distinct
            ]
            values = np.vstack(
                [dates.features(moments, first, ["days"]) for first in (False, True)]
            )
        else:
            values = np.array([list(map(_number, block.distinct))] * 2, float)
        self._blocks.append(values[:, block.indices])

    def whole(self) -> Ignored | None:
        if not self._blocks:
            return None
        best = min(np.hstack(self._blocks), key=lambda values: np.isnan(values).sum())
        return Ignored(self.name, best.copy(), bool(self._is_date))
