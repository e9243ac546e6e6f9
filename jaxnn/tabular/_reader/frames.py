"""Tables whose cells have types: data frames, Arrow tables, Parquet files and workbooks."""

from typing import BinaryIO

import numpy as np

from jaxnn._core import checks
from jaxnn._core.types import Unchecked
from jaxnn.tabular._reader.body import Body, as_cells
from jaxnn.tabular._reader.cells import quoted
from jaxnn.tabular._reader.source import Record


def as_arrow(frame: Unchecked) -> Unchecked:
    """A data frame's index is no column."""
    import pyarrow as pa

    def array(series: Unchecked) -> Unchecked:
        try:
            return pa.array(series, from_pandas=True)
        except (pa.ArrowException, OverflowError):  # Numbers and text together.
            return pa.array(series.astype(object).map(str, na_action="ignore"), from_pandas=True)

    if hasattr(frame, "iloc") and frame.ndim == 2:
        return pa.table([array(own) for _, own in frame.items()], list(map(str, frame.columns)))
    if not hasattr(frame, "__arrow_c_stream__") or hasattr(frame, "iloc"):
        raise TypeError(f"expected a path, a DataFrame or an Arrow table, but got {type(frame)}.")
    return pa.table(frame)


def parquet(file: BinaryIO) -> Unchecked:
    import pyarrow.parquet

    table = pyarrow.parquet.ParquetFile(file).read()
    index = (table.schema.pandas_metadata or {}).get("index_columns", [])
    return table.drop_columns([name for name in index if isinstance(name, str)])


def add_arrow(body: Body, table: Unchecked, first: int) -> None:
    import pyarrow as pa

    rows, texts, kinds = range(first, first + len(table)), {}, pa.types
    for column in body.columns:
        array = table.column(column.position).combine_chunks()
        if kinds.is_dictionary(array.type):
            array, column.kind = array.dictionary_decode(), column.kind or "text"
        if kinds.is_duration(array.type):
            seconds = array.to_numpy(zero_copy_only=False) / np.timedelta64(1, "s")
            array = pa.array(seconds, from_pandas=True)
        tests = kinds.is_integer, kinds.is_floating, kinds.is_decimal
        if any(test(array.type) for test in tests) and column.kind in ("number", None):
            values = array.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
            if not np.isinf(values).any():
                column.kind = "number"
                column.add_values(values, rows, body.numbers)
                continue
        if kinds.is_nested(array.type) or kinds.is_binary(array.type):
            raise ValueError(f"{column.title} holds {array.type}. Name it in the option ignore.")
        if kinds.is_boolean(array.type):
            array = pa.array(["False", "True"]).take(array.cast(pa.int8()))
        texts[column] = as_cells(array.cast(pa.string()).fill_null("").dictionary_encode())
    body.add_cells(texts, rows)


def workbook(file: BinaryIO, sheet: str | int | None) -> list[Record]:
    try:
        import python_calamine
    except ImportError as error:
        raise ImportError("a workbook needs jaxnn's excel extra. Or save it as CSV.") from error
    try:
        book = python_calamine.CalamineWorkbook.from_filelike(file)
    except python_calamine.CalamineError as error:
        raise ValueError("this is a zip archive or a damaged workbook. Save it as CSV.") from error
    names = book.sheet_names
    listed = ", ".join(map(quoted, names))
    if sheet is None:
        filled = [name for name in names if book.get_sheet_by_name(name).height] or names
        if len(filled) > 1:
            checks.warn(
                f"of the sheets {listed}, {quoted(filled[0])} is read. Set the option sheet."
            )
        sheet = filled[0]
    elif str(sheet) not in names and sheet not in range(len(names)):
        raise ValueError(f"there is no sheet {sheet!r}. The sheets are {listed}.")
    name = str(sheet) if str(sheet) in names else names[int(sheet)]
    found = book.get_sheet_by_name(name)
    first = (found.start or (0, 0))[0] + 1
    return [
        Record(line, list(map(_text, row))) for line, row in enumerate(found.to_python(), first)
    ]


def _text(cell: object) -> str:
    if not isinstance(cell, float):
        return str(cell)
    return f"{cell:.0f}" if cell.is_integer() and abs(cell) < 2**53 else f"{cell!r}"
