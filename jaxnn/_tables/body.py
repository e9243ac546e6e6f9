"""Feeds the rows of a table to its columns."""

import numpy as np

from jaxnn._tables.cells import MISSING, Numbers
from jaxnn._tables.columns import Column
from jaxnn._tables.head import Head, ragged
from jaxnn._tables.source import WHITE_SPACE, Record, Source

_BLOCK_CHARACTERS = 2**22


def read_body(
    source: Source, head: Head, columns: list[Column], delimiter: str, numbers: Numbers
) -> None:
    _add_records(head.body, head, columns, numbers)
    numbers.points_were_read = any("." in cell for row in head.body[:1000] for cell in row.cells)
    while (block := source.block(_BLOCK_CHARACTERS))[1]:
        numbers.points_were_read &= numbers.points_are_plain
        first, text = block
        if not _add_plain(text, range(first, source.line), head, columns, delimiter, numbers):
            _add_records(source.records(first, text, delimiter), head, columns, numbers)
        numbers.points_were_read |= "." in text


def _add_records(
    records: list[Record], head: Head, columns: list[Column], numbers: Numbers
) -> None:
    if not records:
        return
    for record in records:
        if len(record.cells) < head.width or any(map(str.strip, record.cells[head.width :])):
            raise ragged(record, head.width)
    lines, rows = zip(*records, strict=True)
    cells = list(zip(*rows, strict=False))
    for column in columns:
        raw = cells[column.position]
        column.decide(raw)
        if not column.is_text and "," in "".join(raw):
            numbers.learn(cell for cell in set(raw) if "," in cell)
    for column in columns:
        column.add(cells[column.position], lines, numbers)


def _add_plain(
    text: str, lines: range, head: Head, columns: list[Column], delimiter: str, numbers: Numbers
) -> bool:
    """Converts a block that needs no judgement with pyarrow, which is ten times as fast as `csv`.

    That means no quote, no blank or ragged row, and only ordinary numbers. Any other block is
    left untouched, for `_add_records` to read or to explain.
    """
    mixed_marks = numbers.mark == "." and not numbers.points_are_plain
    if '"' in text or delimiter == WHITE_SPACE or not delimiter.isascii() or mixed_marks:
        return False
    import pyarrow as pa
    from pyarrow import csv

    names = [str(i) for i in range(max(head.width, text.count(delimiter, 0, text.index("\n")) + 1))]
    kinds = {True: pa.string(), False: pa.float64(), None: pa.null()}
    types = {name: pa.null() for name in names[head.width :]}
    types |= {names[column.position]: kinds[column.is_text] for column in columns}
    missing = [*MISSING, *map(str.upper, MISSING), "NaN"]
    try:
        table = csv.read_csv(
            pa.BufferReader(text.encode()),
            csv.ReadOptions(column_names=names),
            csv.ParseOptions(delimiter=delimiter, quote_char=False, ignore_empty_lines=False),
            csv.ConvertOptions(
                column_types=types,
                include_columns=list(types),
                null_values=missing,
                decimal_point=numbers.mark,
            ),
        )
    except pa.ArrowInvalid:
        return False
    arrays = {column: table[names[column.position]].combine_chunks() for column in columns}
    values = {
        column: array.cast(pa.float64()).to_numpy(zero_copy_only=False)
        for column, array in arrays.items()
        if not column.is_text
    }
    maybe_blank = np.ones(len(table), bool)
    for array in values.values():
        if np.isinf(array).any():
            return False
        maybe_blank &= np.isnan(array)
    if len(table) != len(lines) or maybe_blank.any():
        return False
    for column, array in arrays.items():
        if column.is_text:
            coded = array.dictionary_encode()
            column.add_coded(coded.dictionary.to_pylist(), coded.indices.to_numpy(), lines)
        else:
            column.add_values(values[column], lines)
    return True
