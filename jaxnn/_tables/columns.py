"""Collects one column's cells, block by block, as numbers or as codes of its distinct values."""

import collections
import contextlib
import warnings
from collections.abc import Sequence

import numpy as np

from jaxnn._tables import cells
from jaxnn._tables.cells import Numbers, quoted

MAX_CLASSES = 50_000
MAX_CATEGORIES = 10_000
MISSING_CODE = -1


class Column:
    """A column that is read. `is_text=None` leaves it to the first values to decide."""

    def __init__(
        self, position: int, name: str | None, is_text: bool | None, is_label: bool
    ) -> None:
        self.position, self.name, self.is_text, self.is_label = position, name, is_text, is_label
        self.is_guessed = is_text is None
        self.blocks: list[np.ndarray] = []
        self.codes: dict[str, int] = {}
        self.first_lines: dict[str, int] = {}

    def error(self, line: int, problem: str) -> ValueError:
        title = f"column {self.position}" + (f" ({quoted(self.name)})" if self.name else "")
        return ValueError(f"line {line}, {title}: {problem}")

    def decide(self, raw: Sequence[str]) -> None:
        """A column is text if words outnumber numbers, both by cells and by distinct values."""
        if self.is_text is not None:
            return
        counts = collections.Counter(map(str.strip, raw[:1000]))
        if all(cell.lower() in cells.NO_NUMBER for cell in counts):
            counts = collections.Counter(map(str.strip, raw))
        words = [count for cell, count in counts.items() if cells.is_word(cell)]
        numbers = [count for cell, count in counts.items() if cells.looks_numeric(cell)]
        if words or numbers:
            self.is_text = sum(words) > sum(numbers) and len(words) >= len(numbers)

    def add(self, raw: Sequence[str], lines: Sequence[int], numbers: Numbers) -> None:
        if self.is_text:
            distinct = {cell: i for i, cell in enumerate(dict.fromkeys(raw))}
            self.add_coded(list(distinct), np.array([distinct[cell] for cell in raw]), lines)
        else:
            self.add_values(self._values(raw, lines, numbers), lines)

    def _values(self, raw: Sequence[str], lines: Sequence[int], numbers: Numbers) -> np.ndarray:
        joined = "".join(raw)
        # float() takes more than a table should hold, such as 1_000 and inf.
        if (
            joined.isascii()
            and "_" not in joined
            and ("." not in joined or numbers.points_are_plain)
        ):
            with contextlib.suppress(ValueError):
                values = np.array(list(map(float, raw)))
                if not np.isinf(values).any():
                    return values
        found = {}
        for cell in dict.fromkeys(raw):
            try:
                found[cell] = numbers.read(cell.strip())
            except ValueError as error:
                raise self.error(lines[raw.index(cell)], str(error)) from None
        return np.array([found[cell] for cell in raw])

    def add_values(self, values: np.ndarray, lines: Sequence[int]) -> None:
        if self.is_label:
            self._refuse_missing(np.isnan(values), lines)
        self.blocks.append(values)

    def add_coded(self, distinct: list[str], indices: np.ndarray, lines: Sequence[int]) -> None:
        """Adds the cells `distinct[indices]`, where `distinct` is in order of first appearance."""
        firsts = np.searchsorted(np.maximum.accumulate(indices), np.arange(len(distinct)))
        codes = [
            self._code(cell.strip(), lines[i])
            for cell, i in zip(distinct, firsts.tolist(), strict=True)
        ]
        self.blocks.append(np.array(codes, np.int32)[indices])
        if self.is_label:
            self._refuse_missing(self.blocks[-1] == MISSING_CODE, lines)

    def _code(self, cell: str, line: int) -> int:
        if cell.lower() in cells.MISSING:
            return MISSING_CODE
        name = cells.canonical(cell)
        self.first_lines.setdefault(name, line)
        code = self.codes.setdefault(name, len(self.codes))
        limit = MAX_CLASSES if self.is_label else MAX_CATEGORIES
        if code >= limit:
            raise self._too_varied(line, f"more distinct values than the limit of {limit:,}")
        return code

    def _refuse_missing(self, missing: np.ndarray, lines: Sequence[int]) -> None:
        if missing.any():
            raise self.error(
                lines[int(missing.argmax())],
                "the label is missing. Fill it in, remove the row, or set the option label to "
                "the right column.",
            )

    def _too_varied(self, line: int, what: str) -> ValueError:
        advice = "If it is an id, name it in the option ignore."
        if self.is_label:
            advice = "Set the option label to the right column, or the option target to number."
        return self.error(line, f"the column has {what}. {advice}")

    def vocabulary(self, rows: int) -> list[str]:
        """The classes or categories in order, unless there are too many to be such."""
        count = len(self.codes)
        share = 0.5 if self.is_label else 0.8
        if count >= 10 and count > share * rows and (self.is_label or self.is_guessed):
            line = min(self.first_lines.values())
            raise self._too_varied(line, f"{count:,} distinct values in {rows:,} rows")
        words = [name for name in self.codes if cells.is_word(name)]
        numbers = [name for name in self.codes if cells.looks_numeric(name)]
        if self.is_guessed and len(numbers) > len(words):
            if self.is_label:  # Classes such as 1, 2 and "more" are real.
                counts = np.bincount(np.concatenate(self.blocks))
                lone = {w for w in words if counts[self.codes[w]] == 1 and rows >= 5 * count}
                words = [w for w in self.codes if w in lone or w.lower() in cells.NO_NUMBER]
            if words:
                raise self.error(self.first_lines[words[0]], cells.stray(words[0]))
        self._warn_of_spellings()
        return cells.in_order(self.codes)

    def _warn_of_spellings(self) -> None:
        seen: dict[str, str] = {}
        for name in self.codes:
            if (first := seen.setdefault(cells.loosely(name), name)) != name:
                pair = f"{quoted(name)} and {quoted(first)}"
                self.warn(name, f"{pair} count as two values. If they are one, spell them alike.")
                return

    def warn(self, name: str, problem: str) -> None:
        warnings.warn(str(self.error(self.first_lines[name], problem)), stacklevel=2)

    def recoding(self, vocabulary: list[str]) -> tuple[np.ndarray, list[str]]:
        """Each code's index in `vocabulary`, and the values that it lacks, which get its length."""
        index = {name: i for i, name in enumerate(vocabulary)}
        table = [index.get(name, len(vocabulary)) for name in self.codes]
        return np.array([*table, MISSING_CODE], np.int32), [n for n in self.codes if n not in index]
