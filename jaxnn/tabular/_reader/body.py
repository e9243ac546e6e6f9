"""Feeds the rows of a table to its columns."""

import csv

import numpy as np

from jaxnn._core.types import Unchecked
from jaxnn.tabular._reader.cells import MISSING
from jaxnn.tabular._reader.columns import Cells, Column, Lines
from jaxnn.tabular._reader.head import Head
from jaxnn.tabular._reader.ignored import IgnoredColumn
from jaxnn.tabular._reader.numbers import Numbers
from jaxnn.tabular._reader.problems import Problems
from jaxnn.tabular._reader.source import WHITE_SPACE, Dialect, Record, Source

_BLOCK_CHARACTERS = 2**22


class Body:
    """The columns that are being read.

    With `keeps_blanks`, a row of empty cells between others is a row, so no prediction shifts. A
    row may end after `needed_cells`, since only ignored columns follow.
    """

    def __init__(
        self,
        head: Head,
        columns: list[Column],
        numbers: Numbers,
        problems: Problems,
        *,
        keeps_blanks: bool,
        ignored: list[IgnoredColumn],
        needed_cells: int,
    ) -> None:
        self.ignored, self.needed_cells = ignored, needed_cells
        self.head, self.columns, self.numbers, self.problems = head, columns, numbers, problems
        self.keeps_blanks, self.lines = keeps_blanks, list[Lines]()
        self._blanks: list[Record] = []

    def read(self, source: Source, dialect: Dialect) -> None:
        """Adds the rest of a text file."""
        numbers, rows = self.numbers, self.head.body[:1000]
        numbers.points_were_read = any("." in cell for row in rows for cell in row.cells)
        while (block := source.block(_BLOCK_CHARACTERS))[1]:
            numbers.points_were_read &= numbers.points_are_plain
            first, text = block
            if not self._add_plain(text, range(first, source.line), dialect):
                self.add_records(source.records(first, text, dialect))
            numbers.points_were_read |= "." in text

    def add_records(self, records: list[Record]) -> None:
        width, kept, repeats = self.head.width, list[Record](), []
        names = self.head.names and [name.lower() for name in self.head.names]
        for record in records:
            line, cells = record
            if not record.is_filled:
                if self.keeps_blanks and max(len(cells), 1) >= width:
                    self._blanks.append(Record(line, [""] * width))
            elif len(cells) < self.needed_cells or any(map(str.strip, cells[width:])):
                problem = (
                    f"the row has {len(cells)} cells, but the table has {width} columns. Mend the "
                    "row, quote any cell that holds the separator, or leave out notes with the "
                    "option skip_rows or skip_footer."
                )
                self.problems.add(line, f"column {min(len(cells), width)}", problem, "ragged")
            elif names and len(cells) >= width and _repeats(names, cells):
                repeats.append(line)
            else:
                kept += [*self._blanks, Record(line, cells + [""] * (width - len(cells)))]
                self._blanks.clear()
        if kept:
            lines, rows = zip(*kept, strict=True)
            raw = list(zip(*rows, strict=False))
            for aside in self.ignored:
                aside.add(Cells.of(raw[aside.position]))
            self.add_cells(
                {column: Cells.of(raw[column.position]) for column in self.columns}, np.array(lines)
            )
        if repeats and all(column.kind == "text" for column in self.columns):
            problem = (
                "the row repeats the header, and is left out. If it is data, set the option header."
            )
            self.problems.warn(repeats[0], "column 0", problem)

    def add_cells(self, blocks: dict[Column, Cells], lines: Lines) -> None:
        for column, block in blocks.items():
            column.decide(block)
            if column.kind == "number":
                self.numbers.learn(block.distinct)
        self.numbers.settle()
        for column, block in blocks.items():
            column.add(block, lines, self.numbers, self.problems)
        self.lines.append(lines)

    def _add_plain(self, text: str, lines: range, dialect: Dialect) -> bool:
        """Converts a block that needs no judgement with pyarrow, at ten times the speed of `csv`.

        That means no quote, no blank, ragged or very long row, and only ordinary numbers. Any other
        block is left untouched, for `add_records` to read or to explain.
        """
        numbers, delimiter, data = self.numbers, dialect.delimiter, text.encode()
        if dialect.quote in text or delimiter == WHITE_SPACE or not delimiter.isascii():
            return False
        unclear = numbers.points_may_group or (numbers.mark == "." and not numbers.points_are_plain)
        all_text = all(column.kind != "number" for column in self.columns)
        if self._blanks or all_text or (unclear and "." in text) or _has_long_line(data):
            return False
        if len({column.position for column in self.columns}) < len(self.columns):
            return False
        import pyarrow as pa
        import pyarrow.csv

        width = max(self.head.width, text.count(delimiter, 0, text.index("\n")) + 1)
        names, kinds = list(map(str, range(width))), {"number": pa.float64(), None: pa.null()}
        types = {name: pa.null() for name in names[self.head.width :]}
        types |= {names[c.position]: kinds.get(c.kind, pa.string()) for c in self.columns}
        types |= {names[aside.position]: pa.string() for aside in self.ignored}
        usual = [*MISSING, *map(str.upper, MISSING), "NaN"]
        try:
            table = pyarrow.csv.read_csv(
                pa.BufferReader(data),
                pyarrow.csv.ReadOptions(column_names=names),
                pyarrow.csv.ParseOptions(
                    delimiter=delimiter, quote_char=False, ignore_empty_lines=False
                ),
                pyarrow.csv.ConvertOptions(
                    column_types=types,
                    include_columns=list(types),
                    null_values=usual if all(c.missing is None for c in self.columns) else [""],
                    decimal_point=numbers.mark,
                ),
            )
        except pa.ArrowInvalid:
            return False
        arrays = {column: table[names[column.position]].combine_chunks() for column in self.columns}
        values, maybe_blank = {}, np.ones(len(table), bool)
        for column, array in arrays.items():
            if column.kind in kinds:
                values[column] = array.cast(pa.float64()).to_numpy(zero_copy_only=False)
                maybe_blank &= (gaps := ~np.isfinite(values[column]))
                if np.count_nonzero(gaps) != array.null_count:
                    return False
        if len(table) != len(lines) or maybe_blank.any():
            return False
        for column, floats in values.items():
            column.add_values(floats, lines, numbers)
        for aside in self.ignored:
            aside.add(as_cells(table[names[aside.position]].combine_chunks().dictionary_encode()))
        coded = {c: array.dictionary_encode() for c, array in arrays.items() if c not in values}
        self.add_cells({column: as_cells(array) for column, array in coded.items()}, lines)
        return True


def as_cells(coded: Unchecked) -> Cells:
    """From Arrow's dictionary-encoded text."""
    return Cells([cell.strip() for cell in coded.dictionary.to_pylist()], coded.indices.to_numpy())


def _repeats(names: list[str], cells: list[str]) -> bool:
    if cells[len(names) - 1].strip().lower() != names[-1]:
        return False
    return [cell.strip().lstrip("\ufeff").lower() for cell in cells[: len(names)]] == names


def _has_long_line(data: bytes) -> bool:
    step = csv.field_size_limit() // 2
    return any(data.find(b"\n", i, i + step) < 0 for i in range(0, len(data), step))
