"""Checks the data rows of a table, and distributes their cells to one reader per column."""

from __future__ import annotations

import csv
import dataclasses
from typing import TYPE_CHECKING

import numpy as np

from jaxnn.tabular._reader.cells import MISSING_OR_WORD, MISSING_VALUES
from jaxnn.tabular._reader.columns import CellBlock, ColumnReader, LineNumbers
from jaxnn.tabular._reader.ignored import IgnoredColumnReader
from jaxnn.tabular._reader.layout import Layout
from jaxnn.tabular._reader.numbers import NumberParser
from jaxnn.tabular._reader.problems import Problems
from jaxnn.tabular._reader.source import WHITE_SPACE, Dialect, Record, TextSource

if TYPE_CHECKING:
    import pyarrow

_BLOCK_CHARACTERS = 2**22


@dataclasses.dataclass
class RowCollector:
    """The state of a table that is being read, a block of rows at a time.

    Attributes:
        layout: The table's column names and width.
        columns: The readers of the features, the label and the columns in the `keep` option.
        parser: The number parser that all columns share.
        problems: The errors found so far.
        keep_blank_rows: Whether a row of empty cells between other rows is data. This is set for
            prediction, so that the predictions stay aligned with the rows of the file.
        ignored: The readers of the columns in the `ignore` option.
        min_cells: The number of cells that a row must have. The columns after those are unused.
        lines: The line numbers of the rows of each block.
    """

    layout: Layout
    columns: list[ColumnReader]
    parser: NumberParser
    problems: Problems
    keep_blank_rows: bool
    ignored: list[IgnoredColumnReader]
    min_cells: int
    lines: list[LineNumbers] = dataclasses.field(default_factory=list)
    # Blank rows, which are added only if a data row follows.
    _pending_blanks: list[Record] = dataclasses.field(default_factory=list)

    def read_remaining(self, source: TextSource, dialect: Dialect) -> None:
        """Adds the rest of a text file, after the rows from which the layout was inferred."""
        # `assumed_decimal_point` records that a "." was already parsed as a decimal point, which
        # a later row may contradict.
        parser, earlier_rows = self.parser, self.layout.data_records[:1000]
        parser.assumed_decimal_point = any("." in c for row in earlier_rows for c in row.cells)
        while True:
            first_line, text = source.read_block(_BLOCK_CHARACTERS)
            if not text:
                return
            parser.assumed_decimal_point &= parser.points_are_decimal
            if not self._try_add_with_pyarrow(text, range(first_line, source.next_line), dialect):
                self.add_records(source.split_records(first_line, text, dialect))
            parser.assumed_decimal_point |= "." in text

    def add_records(self, records: list[Record]) -> None:
        """Adds rows of text cells, except blank rows, rows of the wrong width and extra headers."""
        width = self.layout.width
        names = [name.lower() for name in self.layout.names or ()]
        accepted: list[Record] = []
        repeated_header_lines = []
        for record in records:
            line, cells = record
            if not record.has_content:
                if self.keep_blank_rows and max(len(cells), 1) >= width:
                    self._pending_blanks.append(Record(line, [""] * width))
            elif len(cells) < self.min_cells or any(map(str.strip, cells[width:])):
                problem = (
                    f"the row has {len(cells)} cells, but the table has {width} columns. Fix the "
                    "row, quote any cell that holds the separator, or leave out notes with the "
                    "option skip_rows or skip_footer."
                )
                self.problems.add(line, f"column {min(len(cells), width)}", problem, kind="ragged")
            elif names and len(cells) >= width and _repeats_header(names, cells):
                repeated_header_lines.append(line)
            else:
                padded_cells = cells + [""] * (width - len(cells))
                accepted += [*self._pending_blanks, Record(line, padded_cells)]
                self._pending_blanks.clear()
        if accepted:
            lines, rows = zip(*accepted, strict=True)
            by_position = list(zip(*rows, strict=False))
            for ignored in self.ignored:
                ignored.add_cells(CellBlock.from_cells(by_position[ignored.position]))
            blocks = {c: CellBlock.from_cells(by_position[c.position]) for c in self.columns}
            self.add_blocks(blocks, np.array(lines))
        # If every column is text, a row that equals the header could be data.
        if repeated_header_lines and all(column.kind == "text" for column in self.columns):
            problem = (
                "the row repeats the header, and is left out. If it is data, set the option header."
            )
            self.problems.warn(repeated_header_lines[0], "column 0", problem)

    def add_blocks(self, blocks: dict[ColumnReader, CellBlock], lines: LineNumbers) -> None:
        """Adds cells to each column, after inferring the decimal mark ("." or ",") from all."""
        for column, block in blocks.items():
            column.infer_kind(block)
            if column.kind == "number":
                self.parser.observe(block.distinct)
        self.parser.fall_back_to_schema()  # Without evidence, use the training table's mark.
        for column, block in blocks.items():
            column.add_cells(block, lines, self.parser, self.problems)
        self.lines.append(lines)

    def _can_use_pyarrow(self, text: str, dialect: Dialect) -> bool:
        """Returns whether a block is simple enough for pyarrow, and has numbers to parse."""
        parser, delimiter = self.parser, dialect.delimiter
        if dialect.quote in text or delimiter == WHITE_SPACE or not delimiter.isascii():
            return False
        if self._pending_blanks or all(column.kind != "number" for column in self.columns):
            return False
        has_conflicting_marks = parser.mark == "." and not parser.points_are_decimal
        if (parser.points_are_ambiguous or has_conflicting_marks) and "." in text:
            return False
        # pyarrow gives each column one type, but a column in `keep` may also be a numeric feature.
        return len({column.position for column in self.columns}) == len(self.columns)

    def _try_add_with_pyarrow(self, text: str, lines: range, dialect: Dialect) -> bool:
        """Adds a simple block with pyarrow, which is ten times as fast as the `csv` module.

        A simple block has no quotes, no blank, ragged or very long rows, and only plain numbers.
        For any other block, this changes nothing and returns False, and `add_records` then reads
        the block or reports its problems.
        """
        data, delimiter = text.encode(), dialect.delimiter
        if not self._can_use_pyarrow(text, dialect) or _has_long_line(data):
            return False
        import pyarrow as pa
        import pyarrow.csv

        width = max(self.layout.width, text.count(delimiter, 0, text.index("\n")) + 1)
        names = list(map(str, range(width)))
        # The null type accepts only missing cells. It is for the cells after trailing delimiters.
        types = {name: pa.null() for name in names[self.layout.width :]}
        for column in self.columns:
            types[names[column.position]] = pa.float64() if column.kind == "number" else pa.string()
        types |= {names[ignored.position]: pa.string() for ignored in self.ignored}
        null_values = {""}
        if all(column.missing is None for column in self.columns):
            # pyarrow does not tell which of these it met, so the first `N/A` must fail the block.
            unseen = MISSING_OR_WORD.difference(*(column.markers for column in self.columns))
            null_values = {*MISSING_VALUES, *map(str.upper, MISSING_VALUES), "NaN"} - unseen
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
                    null_values=list(null_values),
                    decimal_point=self.parser.mark,
                ),
            )
        except pa.ArrowInvalid:
            return False

        arrays = {column: table[names[column.position]].combine_chunks() for column in self.columns}
        floats = {}
        may_be_blank = np.ones(len(table), bool)
        for column, array in arrays.items():
            if column.kind == "number":
                floats[column] = array.to_numpy(zero_copy_only=False)
                is_not_finite = ~np.isfinite(floats[column])
                may_be_blank &= is_not_finite
                if np.count_nonzero(is_not_finite) != array.null_count:  # A cell such as `inf`.
                    return False
        if len(table) != len(lines) or may_be_blank.any():
            return False

        for column, values in floats.items():
            column.add_floats(values, lines, self.parser)
        for ignored in self.ignored:
            ignored.add_cells(arrow_to_block(table[names[ignored.position]].combine_chunks()))
        blocks = {c: arrow_to_block(array) for c, array in arrays.items() if c not in floats}
        self.add_blocks(blocks, lines)
        return True


def arrow_to_block(array: pyarrow.Array) -> CellBlock:
    """Converts an Arrow array to text, with an empty cell for a null."""
    encoded = array.cast("string").fill_null("").dictionary_encode()
    distinct = [cell.strip() for cell in encoded.dictionary.to_pylist()]
    return CellBlock(distinct, encoded.indices.to_numpy())


def _repeats_header(names: list[str], cells: list[str]) -> bool:
    if cells[len(names) - 1].strip().lower() != names[-1]:  # A quick test that most rows fail.
        return False
    return [cell.strip().lstrip("\ufeff").lower() for cell in cells[: len(names)]] == names


def _has_long_line(data: bytes) -> bool:
    """Returns whether a line may have a cell that exceeds the `csv` module's size limit."""
    step = csv.field_size_limit() // 2
    return any(data.find(b"\n", i, i + step) < 0 for i in range(0, len(data), step))
