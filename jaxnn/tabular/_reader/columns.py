"""Collects one column's cells, block by block: as numbers, or as codes of its distinct values."""

import collections
import contextlib
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxnn._core.types import Json
from jaxnn.tabular._reader import cells, dates
from jaxnn.tabular._reader.cells import quoted
from jaxnn.tabular._reader.features import Kind
from jaxnn.tabular._reader.numbers import Numbers
from jaxnn.tabular._reader.problems import Problems

MAX_CLASSES = 50_000
MAX_CATEGORIES = 10_000
MISSING_CODE = -1
_MOST_RANGES = 8  # So few cells such as `20-29` are more likely categories than values.
Lines = Sequence[int] | np.ndarray


class Cells(NamedTuple):
    """A block of a column: its stripped cells are `distinct[indices]`."""

    distinct: list[str]
    indices: np.ndarray

    @classmethod
    def of(cls, raw: Sequence[str]) -> "Cells":
        numbered = {cell: i for i, cell in enumerate(dict.fromkeys(raw))}
        indices = np.fromiter(map(numbered.__getitem__, raw), np.int32, len(raw))
        return cls(list(map(str.strip, numbered)), indices)

    def first_lines(self, lines: Lines) -> list[int]:
        """`distinct` is in the order of first appearance."""
        rows = np.searchsorted(np.maximum.accumulate(self.indices), np.arange(len(self.distinct)))
        return list(np.asarray(lines)[rows].tolist())


class Column:
    """A column that is read, with its `entry` in a schema. Without a `kind`, its cells decide."""

    def __init__(self, position: int, name: str | None, kind: Kind | None, entry: Json) -> None:
        self.position, self.name, self.kind, self.entry = position, name, kind, entry
        self.title = f"column {position}" + (f" ({quoted(name)})" if name else "")
        self.is_label, self.is_kept, self.is_guessed = False, False, kind is None
        self.missing: list[str] | None = (entry or {}).get("missing")
        self.unit: str | None = (entry or {}).get("unit")
        self.blocks: list[np.ndarray] = []
        self.codes: dict[str, int] = {}
        self.first_lines: dict[str, int] = {}
        self.examples: list[str] = []
        self.doubt: tuple[int, str] | None = None  # A number whose point may group thousands.
        self.bare: tuple[int, str] | None = None  # A number other than 0 that has no unit.

    def is_missing(self, cell: str) -> bool:
        if self.missing is not None:
            return not cell or cell in self.missing
        return cell.lower() in (cells.MISSING if self.kind == "text" else cells.NO_NUMBER)

    def decide(self, block: Cells) -> None:
        """A column is text if words outnumber numbers, both by cells and by distinct values."""
        if self.kind is not None:
            return
        present = np.array([not self.is_missing(cell) for cell in block.distinct])
        sample = block.indices[present[block.indices]][:1000].tolist()
        counts = collections.Counter(block.distinct[i] for i in sample)
        if not counts:
            return
        numbers = {cell for cell in counts if cells.looks_numeric(cell)}
        words = counts.keys() - numbers
        amounts = {cell: amount[1] for cell in words if (amount := cells.amount(cell))}
        units = set(map(cells.same_unit, amounts.values()))

        def share(chosen: set[str]) -> float:
            return sum(counts[cell] for cell in chosen) / len(sample)

        if share({cell for cell in words if dates.fields(cell)}) >= 0.9:
            self.kind = "date"
        elif share({*amounts, *numbers}) >= 0.9 and (
            all(map(cells.is_measure, amounts.values()))
            or (
                len(units) == 1
                and len(amounts) > 2
                and all(len(unit) > 1 or " " in cell for cell, unit in amounts.items())
            )
        ):
            self.kind = "number"
        else:
            self.kind = "text" if share(words) > 0.5 and len(words) >= len(numbers) else "number"

    def add(self, block: Cells, lines: Lines, numbers: Numbers, problems: Problems) -> None:
        if not self.examples:
            self.examples = [cell for cell in block.distinct[:20] if not self.is_missing(cell)][:3]
        if self.kind in ("text", "date"):
            pairs = zip(block.distinct, block.first_lines(lines), strict=True)
            codes = [self._code(cell, line, problems) for cell, line in pairs]
            self.blocks.append(np.array(codes, np.int32)[block.indices])
            return
        if not self.doubt and (cell := numbers.doubt(block.distinct)):
            row = next(i for i, written in enumerate(block.distinct) if cell in written)
            self.doubt = block.first_lines(lines)[row], cell
        if (values := _plain_numbers(block.distinct, numbers)) is not None:
            return self.add_values(values[block.indices], lines, numbers)
        pairs = zip(block.distinct, block.first_lines(lines), strict=True)
        values = np.array([self._number(cell, line, numbers, problems) for cell, line in pairs])
        self.blocks.append(self._without_markers(values, numbers)[block.indices])

    def add_values(self, values: np.ndarray, lines: Lines, numbers: Numbers) -> None:
        """Adds numbers that have no unit."""
        values = self._without_markers(values, numbers)
        if not self.examples:
            self.examples = [f"{value:g}" for value in values[~np.isnan(values)][:3]]
        if not self.bare and (found := abs(values) > 0).any():
            self.bare = int(lines[int(found.argmax())]), f"{values[found.argmax()]:g}"
        self.blocks.append(values)

    def _without_markers(self, values: np.ndarray, numbers: Numbers) -> np.ndarray:
        """A marker such as -999 is missing however it is spelled."""
        found = (cells.readings(cell) for cell in self.missing or ())
        markers = [
            by_mark.get(numbers.mark, next(iter(by_mark.values()))) for by_mark in found if by_mark
        ]
        return np.where(np.isin(values, markers), np.nan, values) if markers else values

    def _number(self, cell: str, line: int, numbers: Numbers, problems: Problems) -> float:
        if self.is_missing(cell):
            return math.nan
        text, unit = cells.amount(cell) or (cell, None)
        try:
            value = numbers.read(text)
        except ValueError as error:
            problems.add(line, self.title, str(error), "unclear")
            return 0.0
        if value is None or (unit and not self.unit and self.bare and not cells.is_measure(unit)):
            problems.add(line, self.title, self.stray(cell), "stray")
            return 0.0
        if unit is None:
            self.bare = self.bare or ((line, cell) if value else None)
        elif not self.unit and not self.entry:
            self.unit = unit
            self.first_lines[unit] = line
        elif not self.unit or cells.same_unit(unit) != cells.same_unit(self.unit):
            others = "the schema's numbers" if self.entry else "earlier numbers"
            problem = (
                f"{quoted(cell)} is in {quoted(unit)}, but {others} have "
                f"{quoted(self.unit) if self.unit else 'no unit'}. Convert them to one unit"
            )
            problems.add(line, self.title, problem + self._or_as_text(), "unit")
        return value

    def stray(self, cell: str) -> str:
        what = "a date" if self.kind == "date" else "a plain number"
        return (
            f"{quoted(cell)} is not {what}, but the column holds such. Mend or empty the cell, "
            f"list it in the option missing{self._or_as_text()}"
            + (" For a row of totals, set the option skip_footer." if cells.is_total(cell) else "")
        )

    def _or_as_text(self) -> str:
        return "." if self.entry else ", or name the column in the option categorical or ignore."

    def _code(self, cell: str, line: int, problems: Problems) -> int:
        if self.is_missing(cell):
            return MISSING_CODE
        limit = math.inf if self.is_kept else MAX_CLASSES if self.is_label else MAX_CATEGORIES
        if cell not in self.codes and self.kind == "text" and len(self.codes) >= limit:
            raise ValueError(
                f"{problems.word} {line}, {self.title}: "
                + self.too_varied(f"more distinct values than the limit of {limit:,}")
            )
        self.first_lines.setdefault(cell, line)
        return self.codes.setdefault(cell, len(self.codes))

    def too_varied(self, what: str) -> str:
        advice = "If it is an id or free text, name it in the option ignore."
        if self.is_label:
            advice = "Set the option label to the right column, or the option target to number."
        elif unreadable := self.unreadable_values():
            advice = f"{unreadable[1][0].upper()}{unreadable[1][1:]} {advice}"
        return f"the column has {what}. {advice}"

    def unreadable_values(self) -> tuple[int, str] | None:
        """The line and the problem, if a column of text looks like amounts or dates."""
        some = list(itertools.islice(self.codes, 1000))
        alike = list(filter(cells.resembles_value, some))
        if not self.is_guessed or len(alike) < max(_MOST_RANGES + 1, len(some) / 2):
            return None
        odd = (c for c in some if not (cells.readings(c) or cells.amount(c) or dates.fields(c)))
        cell = next(odd, alike[0])
        return self.first_lines[cell], (
            f"it looks like amounts or dates, but {quoted(cell)} does not fit one known form. "
            "Write plain numbers or dates such as 2021-03-14, list a "
            "placeholder in the option missing, or name the column in the option categorical."
        )

    def whole(self) -> np.ndarray:
        """All the numbers or codes. Blocks above a column's first value hold NaN."""
        if self.kind in ("text", "date"):
            self.blocks = [
                np.full(len(block), MISSING_CODE, np.int32) if block.dtype.kind == "f" else block
                for block in self.blocks
            ]
        return np.concatenate(self.blocks)


def _plain_numbers(distinct: list[str], numbers: Numbers) -> np.ndarray | None:
    joined = "".join(distinct)
    # float() takes more than a table should hold, such as 1_000 and inf.
    if joined.isascii() and "_" not in joined and ("." not in joined or numbers.points_are_plain):
        with contextlib.suppress(ValueError):
            values = np.array(list(map(float, distinct)))
            return values if np.isfinite(values).all() else None
    return None
