"""Reads tables whose columns have types: data frames, Arrow tables, Parquet and Feather files.

Each is first converted to an Arrow table. Numeric columns are used as they are. Other columns are
converted to text, and then parsed exactly like the cells of a CSV file.
"""

from __future__ import annotations

from collections.abc import Callable
from io import BufferedReader
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from jaxnn.tabular._reader import dates
from jaxnn.tabular._reader.collector import RowCollector, arrow_to_block
from jaxnn.tabular._reader.ignored import IgnoredColumnReader
from jaxnn.tabular._reader.layout import Layout

if TYPE_CHECKING:
    import pandas


def frame_to_arrow(frame: Any) -> tuple[pa.Table, pa.Table]:
    """Returns a data frame's columns, and its pandas index if any, as two Arrow tables."""

    def convert_series(series: pandas.Series) -> pa.Array:
        categories = getattr(series.dtype, "categories", None)
        # Categories that are intervals, as from `pandas.cut`, are read as text.
        if str(getattr(categories, "dtype", "")).startswith("interval"):
            series = series.cat.rename_categories(str)
        try:
            return pa.array(series, from_pandas=True)
        except (pa.ArrowException, OverflowError):  # The column mixes numbers and text.
            return pa.array(series.astype(object).map(str, na_action="ignore"), from_pandas=True)

    def convert_frame(frame: pandas.DataFrame) -> pa.Table:
        arrays = [convert_series(series) for _, series in frame.items()]
        return pa.table(arrays, list(map(str, frame.columns)))

    is_pandas = hasattr(frame, "iloc")
    if is_pandas and frame.ndim == 2:
        is_range_index = hasattr(frame.index, "step")  # Such an index holds no information.
        # `frame[[]]` has the index and no columns. `reset_index` turns the index into columns.
        index = frame[[]] if is_range_index else frame[[]].reset_index()
        return convert_frame(frame), convert_frame(index)
    if is_pandas or not hasattr(frame, "__arrow_c_stream__"):
        raise TypeError(f"expected a path, a DataFrame or an Arrow table, but got {type(frame)}.")
    return _split_off_index(pa.table(frame))


def file_to_arrow(file: BufferedReader | str) -> tuple[pa.Table, pa.Table]:
    """Returns the columns and the pandas index of an open file, or of a folder of Parquet files."""
    from pyarrow import parquet  # Slow to import.

    if isinstance(file, str) or file.peek(4).startswith(b"PAR1"):
        return _split_off_index(parquet.read_table(file))
    try:
        return _split_off_index(pa.ipc.open_file(file).read_all())
    except TypeError as error:  # pandas can write such a file, but cannot read it back either.
        raise ValueError(
            "Arrow cannot read a column's type. If it came from pandas.cut, save it as text."
        ) from error


def _split_off_index(table: pa.Table) -> tuple[pa.Table, pa.Table]:
    """Separates the data columns from the columns in which pandas stored its index."""
    index_columns = (table.schema.pandas_metadata or {}).get("index_columns", [])
    names = [name for name in table.column_names if name in index_columns]
    return table.drop_columns(names), table.select(names)


def read_arrow(
    table: pa.Table,
    index: pa.Table,
    skip_rows: int,
    skip_footer: int,
    make_collector: Callable[[Layout, None], RowCollector],
) -> RowCollector:
    """Reads an Arrow table. The columns of its pandas `index` are treated as ignored columns."""
    names = [name.strip() for name in table.column_names]
    row_numbers = range(skip_rows, len(table) - skip_footer)
    if not row_numbers:
        raise ValueError("the table has no rows.")
    # `pandas.read_csv` calls an unnamed column of row names "Unnamed: 0".
    has_row_names = names[0] in ("", "Unnamed: 0") and not dates.parse(str(table[0][0]))
    collector = make_collector(Layout(names, len(names), [], has_row_names), None)
    for name, array in zip(index.column_names, index.columns, strict=True):
        collector.ignored.append(IgnoredColumnReader(table.num_columns, name))
        table = table.append_column(name, array)
    table = table.slice(skip_rows, len(row_numbers))
    text_blocks = {}
    for column in collector.columns:
        array = _get_values(table.column(column.position))
        if pa.types.is_dictionary(table.field(column.position).type):  # A categorical column.
            column.kind = column.kind or "text"
            column.is_inferred = False  # The frame declares the kind, so it is not a guess.
        if pa.types.is_duration(array.type):
            seconds = array.to_numpy(zero_copy_only=False) / np.timedelta64(1, "s")
            array = pa.array(seconds, from_pandas=True)
        numeric_tests = pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal
        if any(test(array.type) for test in numeric_tests) and column.kind in ("number", None):
            values = array.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
            if not np.isinf(values).any():  # Infinity is parsed as text, which reports its row.
                column.kind = "number"
                column.add_floats(values, row_numbers, collector.parser)
                continue
        if not _can_cast_to_text(array.type):
            raise ValueError(f"{column.title} holds {array.type}. Name it in the option ignore.")
        if pa.types.is_boolean(array.type):
            array = pa.array(["False", "True"]).take(array.cast(pa.int8()))
        text_blocks[column] = arrow_to_block(array)
    for ignored in collector.ignored:  # Not features, but they may reveal groups or drift.
        array = _get_values(table.column(ignored.position))
        if _can_cast_to_text(array.type):
            ignored.add_cells(arrow_to_block(array))
    collector.add_blocks(text_blocks, row_numbers)
    return collector


def _get_values(column: pa.ChunkedArray) -> pa.Array:
    """Returns the value of each row of a column, which may be dictionary-encoded."""
    array = column.combine_chunks()
    if not pa.types.is_dictionary(array.type):
        return array
    values = array.dictionary
    # Arrow's `take` does not support every type, so some are converted to strings first.
    if "view" in str(values.type) and "string" in str(values.type):
        values = values.cast(pa.string())
    elif isinstance(values.type, pa.BaseExtensionType) or pa.types.is_nested(values.type):
        values = pa.array(map(str, values.to_pandas()), pa.string())  # Such as pandas intervals.
    return values.take(array.indices)


def _can_cast_to_text(dtype: pa.DataType) -> bool:
    is_structured = pa.types.is_nested(dtype) or isinstance(dtype, pa.BaseExtensionType)
    return not is_structured and "binary" not in str(dtype)
