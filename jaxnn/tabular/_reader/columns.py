"""Parses and accumulates the cells of one table column, a block of rows at a time.

A numeric column stores floats. A text or date column stores integer codes, which number its
distinct cells in order of first appearance. A schema is the stored description of an earlier table.
"""

import collections
import contextlib
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxnn._core.types import Json
from jaxnn.tabular._reader import cells, dates
from jaxnn.tabular._reader.cells import quote_cell
from jaxnn.tabular._reader.features import ColumnKind
from jaxnn.tabular._reader.numbers import NumberParser
from jaxnn.tabular._reader.problems import Problems

MAX_CLASSES = 50_000
MAX_CATEGORIES = 10_000
MISSING_CODE = -1
# Up to this many distinct number-like cells, such as `20-29`, are taken to be categories.
_MAX_NUMBER_LIKE_CATEGORIES = 8
_UNDECIDED = {"NA", *cells.MISSING_OR_WORD}

LineNumbers = Sequence[int] | np.ndarray  # The line in the file of each row of a block.


class CellBlock(NamedTuple):
    """A block of one column's stripped cells, in which row `i` has `distinct[indices[i]]`.

    `distinct` is in order of first appearance.
    """

    distinct: list[str]
    indices: np.ndarray

    @classmethod
    def from_cells(cls, raw_cells: Sequence[str]) -> "CellBlock":
        index_of = {cell: i for i, cell in enumerate(dict.fromkeys(raw_cells))}
        indices = np.fromiter(map(index_of.__getitem__, raw_cells), np.int32, len(raw_cells))
        return cls(list(map(str.strip, index_of)), indices)

    def first_lines(self, lines: LineNumbers) -> list[int]:
        """Returns the line on which each distinct cell first appears."""
        # Index `i` first appears where the running maximum of the indices reaches `i`.
        rows = np.searchsorted(np.maximum.accumulate(self.indices), np.arange(len(self.distinct)))
        return list(np.asarray(lines)[rows].tolist())


class ColumnReader:
    """The state of one column while a table is being read.

    Attributes:
        position: The column's index in the file.
        name: The column's name in the header, or None if there is no header.
        kind: "number", "text" or "date". None until `infer_kind` has seen a value.
        entry: The column's description in the schema, or None if there is no schema.
        title: How error messages refer to the column.
        is_label: Whether this is the label column.
        is_kept: Whether the `keep` option asked for the unparsed cells.
        is_inferred: False if the user, a schema or a data frame declared the column's kind.
        missing: The cells that mean missing, or None for the default list.
        not_missing: The cells of the default list that are categories in this column.
        markers: The cells seen so far that meant missing, such as `NA`.
        unit: The unit of the column's numbers, such as "kg".
        blocks: The floats or codes of each block of rows.
        codes: The code of each distinct cell of a text or date column.
        first_lines: The line on which each distinct cell first appears.
        examples: A few cells, for `tabular.inspect`.
        first_ambiguous: The line and text of the first number such as `1.234`, whose point may be a
            decimal point or a thousands separator.
        first_unitless: The line and text of the first nonzero number that has no unit.
    """

    def __init__(
        self, position: int, name: str | None, kind: ColumnKind | None, entry: Json
    ) -> None:
        self.position = position
        self.name = name
        self.kind = kind
        self.entry = entry
        self.title = f"column {position}" + (f" ({quote_cell(name)})" if name else "")
        self.is_label = False
        self.is_kept = False
        self.is_inferred = kind is None
        self.missing: list[str] | None = (entry or {}).get("missing")
        # Without a schema, `resolve_markers` decides once it has seen the entire table.
        self.not_missing = set(entry.get("not_missing", ()) if entry else _UNDECIDED)
        self.markers: set[str] = set()
        self.unit: str | None = (entry or {}).get("unit")
        self.blocks: list[np.ndarray] = []
        self.codes: dict[str, int] = {}
        self.first_lines: dict[str, int] = {}
        self.examples: list[str] = []
        self.first_ambiguous: tuple[int, str] | None = None
        self.first_unitless: tuple[int, str] | None = None
        self._before_kind: list[tuple[CellBlock, LineNumbers]] = []  # Read while `kind` was None.

    def is_missing(self, cell: str) -> bool:
        if self.missing is not None:
            return not cell or cell in self.missing
        if self.kind == "text":
            return cell.lower() in cells.MISSING_VALUES and cell not in self.not_missing
        return cell.lower() in cells.MISSING_IN_NUMERIC

    def infer_kind(self, block: CellBlock) -> None:
        """Sets `kind` from the block's first 1,000 non-missing cells, unless it is already set."""
        if self.kind is not None:
            return
        is_present = np.array([not self.is_missing(cell) for cell in block.distinct])
        sample = block.indices[is_present[block.indices]][:1000].tolist()
        counts = collections.Counter(block.distinct[i] for i in sample)
        if not counts:
            return
        numbers = {cell for cell in counts if cells.looks_numeric(cell)}
        words = counts.keys() - numbers
        # An amount is a number with a unit, such as `74 kg` or `$5`, parsed as `(number, unit)`.
        unit_by_cell = {cell: amount[1] for cell in words if (amount := cells.parse_amount(cell))}

        def fraction(subset: set[str]) -> float:
            return sum(counts[cell] for cell in subset) / len(sample)

        if fraction({cell for cell in words if dates.parse(cell)}) >= 0.9:
            self.kind = "date"
        elif fraction({*unit_by_cell, *numbers}) >= 0.9 and _are_real_units(unit_by_cell):
            self.kind = "number"
        else:
            # The column is text if words outnumber numbers, both in cells and in distinct values.
            is_text = fraction(words) > 0.5 and len(words) >= len(numbers)
            self.kind = "text" if is_text else "number"

    def add_cells(
        self, block: CellBlock, lines: LineNumbers, parser: NumberParser, problems: Problems
    ) -> None:
        """Parses and appends a block of cells, and records any invalid ones in `problems`."""
        if not self.examples:
            self.examples = [cell for cell in block.distinct[:20] if not self.is_missing(cell)][:3]
        if self.kind in ("text", "date"):
            if self._before_kind:  # Those blocks were stored as NaN, but `None` may be a category.
                self.blocks, self.markers = [], set()
            for part, part_lines in [*self._before_kind, (block, lines)]:
                pairs = zip(part.distinct, part.first_lines(part_lines), strict=True)
                codes = [self._encode(cell, line, problems) for cell, line in pairs]
                self.blocks.append(np.array(codes, np.int32)[part.indices])
            self._before_kind.clear()
            return
        if self.kind is None:
            self._before_kind.append((block, lines))
        if not self.first_ambiguous and (number := parser.find_ambiguous(block.distinct)):
            index = next(i for i, cell in enumerate(block.distinct) if number in cell)
            self.first_ambiguous = block.first_lines(lines)[index], number
        values = _try_fast_parse(block.distinct, parser)
        if values is not None:
            self.add_floats(values[block.indices], lines, parser)
            return
        pairs = zip(block.distinct, block.first_lines(lines), strict=True)
        values = np.array([self._parse(cell, line, parser, problems) for cell, line in pairs])
        self.blocks.append(self._mask_missing(values, parser)[block.indices])

    def add_floats(self, values: np.ndarray, lines: LineNumbers, parser: NumberParser) -> None:
        """Appends a block of numbers that are already parsed and have no unit."""
        values = self._mask_missing(values, parser)
        if not self.examples:
            self.examples = [f"{value:g}" for value in values[~np.isnan(values)][:3]]
        if not self.first_unitless and (is_nonzero := abs(values) > 0).any():
            row = int(is_nonzero.argmax())
            self.first_unitless = int(lines[row]), f"{values[row]:g}"
        self.blocks.append(values)

    def _mask_missing(self, values: np.ndarray, parser: NumberParser) -> np.ndarray:
        """Replaces the numbers in `missing` by NaN. Comparing values lets -999 match `-999.0`."""
        sentinels = []
        for cell in self.missing or ():
            # The value for each decimal mark ("." or ",") under which the cell is a number.
            if value_by_mark := cells.parse_number(cell):
                sentinels.append(value_by_mark.get(parser.mark, next(iter(value_by_mark.values()))))
        return np.where(np.isin(values, sentinels), np.nan, values) if sentinels else values

    def _parse(self, cell: str, line: int, parser: NumberParser, problems: Problems) -> float:
        """Parses a number and checks its unit. An invalid cell records a problem and gives 0."""
        if self.is_missing(cell):
            self.markers.add(cell)
            return math.nan
        text, unit = cells.parse_amount(cell) or (cell, None)
        try:
            value = parser.parse(text)
        except ValueError as error:
            problems.add(line, self.title, str(error), kind="ambiguous")
            return 0.0
        # After plain numbers, a cell such as `2B` is a typo or a code rather than an amount.
        is_typo = unit and not self.unit and self.first_unitless and not cells.is_known_unit(unit)
        if value is None or is_typo:
            problems.add(line, self.title, self.describe_invalid_cell(cell), kind="invalid")
            return 0.0
        if unit is None:
            if value and not self.first_unitless:
                self.first_unitless = line, cell
        elif not self.unit and not self.entry:
            self.unit = unit
        elif not self.unit or cells.normalize_unit(unit) != cells.normalize_unit(self.unit):
            others = "the schema's numbers" if self.entry else "earlier numbers"
            problem = (
                f"{quote_cell(cell)} is in {quote_cell(unit)}, but {others} have "
                f"{quote_cell(self.unit) if self.unit else 'no unit'}. Convert them to one unit"
            )
            problems.add(line, self.title, problem + self._closing_advice(), kind="unit")
        return value

    def describe_invalid_cell(self, cell: str) -> str:
        """Returns the error message for a cell that does not fit a column of numbers or dates."""
        expected = "a date" if self.kind == "date" else "a plain number"
        message = (
            f"{quote_cell(cell)} is not {expected}, unlike the rest of the column. Fix or empty "
            f"the cell, list it in the option missing{self._closing_advice()}"
        )
        if cells.is_total_label(cell):
            message += " For a row of totals, set the option skip_footer."
        return message

    def _closing_advice(self) -> str:
        """Returns the end of a message: a last fix, unless a schema dictates the column's kind."""
        return "." if self.entry else ", or name the column in the option categorical or ignore."

    def _encode(self, cell: str, line: int, problems: Problems) -> int:
        """Returns the code of a cell, and assigns the next free code to a new cell."""
        if self.is_missing(cell):
            self.markers.add(cell)
            return MISSING_CODE
        limit = MAX_CLASSES if self.is_label else MAX_CATEGORIES
        has_limit = self.kind == "text" and not self.is_kept
        if has_limit and len(self.codes) >= limit and cell not in self.codes:
            raise ValueError(
                f"{problems.line_noun} {line}, {self.title}: "
                + self.describe_too_many_values(f"more distinct values than the limit of {limit:,}")
            )
        self.first_lines.setdefault(cell, line)
        return self.codes.setdefault(cell, len(self.codes))

    def describe_too_many_values(self, how_many: str) -> str:
        """Returns the error message for a text column that has too many distinct values."""
        advice = "If it is an id or free text, name it in the option ignore."
        if self.is_label:
            advice = "Set the option label to the right column, or the option target to number."
        elif unsupported := self.find_unsupported_format():
            _, problem = unsupported
            advice = f"{problem[0].upper()}{problem[1:]} {advice}"
        return f"the column has {how_many}. {advice}"

    def find_unsupported_format(self) -> tuple[int, str] | None:
        """Returns a line and an error message if this text column looks like amounts or dates."""
        sample = list(itertools.islice(self.codes, 1000)) if self.is_inferred else []
        durations = cells.find_durations(sample)
        example = next((cell for cell in durations if not cells.parse_amount(cell)), None)
        # With one unit each, a few are categories, as `2 years` is beside `10+ years`.
        if 2 * len(durations) >= len(sample) and (example or len(durations) > 20):
            example = example or durations[0]
            return self.first_lines[example], (
                f"it holds durations or measures such as {quote_cell(example)}. Convert them to "
                "plain numbers in one unit, or name the column in the option categorical."
            )
        number_like = list(filter(cells.resembles_amount_or_date, sample))
        if self.is_label or len(number_like) < max(
            _MAX_NUMBER_LIKE_CATEGORIES + 1, len(sample) / 2
        ):
            return None
        parsers = cells.parse_number, cells.parse_amount, dates.parse
        unparsable = (cell for cell in sample if not any(parse(cell) for parse in parsers))
        example = next(unparsable, number_like[0])
        # "it" is the column, which callers name before this message.
        return self.first_lines[example], (
            f"it looks like amounts or dates, but {quote_cell(example)} does not fit one known "
            "form. Write plain numbers or dates such as 2021-03-14, list a "
            "placeholder in the option missing, or name the column in the option categorical."
        )

    def make_missing(self, markers: set[str]) -> None:
        """Turns these cells of a text column into missing cells, and renumbers the other codes."""
        kept = {cell: i for i, cell in enumerate(c for c in self.codes if c not in markers)}
        new_codes = np.array([kept.get(c, MISSING_CODE) for c in [*self.codes, ""]], np.int32)
        self.codes, self.blocks = kept, [new_codes[block] for block in self.blocks]
        self.markers |= markers
        self.examples = list(itertools.islice(kept, 3))

    def to_array(self) -> np.ndarray:
        """Returns the floats or codes of all rows."""
        return np.concatenate(self.blocks)


def _are_real_units(unit_by_cell: dict[str, str]) -> bool:
    """Returns whether the suffixes of cells are units, as opposed to parts of codes like `2B`."""
    if all(map(cells.is_known_unit, unit_by_cell.values())):
        return True
    # An unknown unit must be the only one, recur, and not be a single attached letter.
    return (
        len(set(map(cells.normalize_unit, unit_by_cell.values()))) == 1
        and len(unit_by_cell) > 2
        and all(len(unit) > 1 or " " in cell for cell, unit in unit_by_cell.items())
    )


def _try_fast_parse(distinct: list[str], parser: NumberParser) -> np.ndarray | None:
    """Parses the cells with `float`, or returns None unless all are plain finite numbers."""
    text = "".join(distinct)
    # `float` accepts more than a table should, such as 1_000 and inf.
    if text.isascii() and "_" not in text and ("." not in text or parser.points_are_decimal):
        with contextlib.suppress(ValueError):
            values = np.array(list(map(float, distinct)))
            return values if np.isfinite(values).all() else None
    return None
