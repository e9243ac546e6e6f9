"""Tables whose cells have types: data frames, Arrow tables, and Parquet and Feather files."""

from io import BufferedReader

import numpy as np

from jaxnn._core.types import Unchecked
from jaxnn.tabular._reader.body import Body, as_cells
from jaxnn.tabular._reader.columns import Cells


def as_arrow(frame: Unchecked) -> tuple[Unchecked, Unchecked]:
    """The columns, and a data frame's index."""
    import pyarrow as pa

    def array(series: Unchecked) -> Unchecked:
        categories = getattr(series.dtype, "categories", None)
        if str(getattr(categories, "dtype", "")).startswith("interval"):
            series = series.cat.rename_categories(str)
        try:
            return pa.array(series, from_pandas=True)
        except (pa.ArrowException, OverflowError):  # Numbers and text together.
            return pa.array(series.astype(object).map(str, na_action="ignore"), from_pandas=True)

    def table(part: Unchecked) -> Unchecked:
        return pa.table([array(series) for _, series in part.items()], list(map(str, part.columns)))

    if hasattr(frame, "iloc") and frame.ndim == 2:
        counts = hasattr(frame.index, "step")  # Such an index tells nothing.
        return table(frame), table(frame[[]] if counts else frame[[]].reset_index())
    if not hasattr(frame, "__arrow_c_stream__") or hasattr(frame, "iloc"):
        raise TypeError(f"expected a path, a DataFrame or an Arrow table, but got {type(frame)}.")
    return _split_off_index(pa.table(frame))


def is_typed(file: BufferedReader) -> bool:
    """Whether it is a Parquet or a Feather file."""
    return file.peek(7).startswith((b"PAR1\x15", b"ARROW1\0"))


def from_file(file: Unchecked) -> tuple[Unchecked, Unchecked]:
    """What `as_arrow` gives, for an open file or the name of a folder of Parquet files."""
    import pyarrow.ipc
    import pyarrow.parquet

    if isinstance(file, str) or file.peek(4).startswith(b"PAR1"):
        return _split_off_index(pyarrow.parquet.read_table(file))
    try:
        return _split_off_index(pyarrow.ipc.open_file(file).read_all())
    except TypeError as error:  # pandas writes such a file, and then cannot read it either.
        raise ValueError(
            "Arrow cannot read a column's type. If it came from pandas.cut, save it as text."
        ) from error


def _split_off_index(table: Unchecked) -> tuple[Unchecked, Unchecked]:
    """The columns, and the data frame's index that pandas stores among them."""
    stored = (table.schema.pandas_metadata or {}).get("index_columns", [])
    index = [name for name in table.column_names if name in stored]
    return table.drop_columns(index), table.select(index)


def add_arrow(body: Body, table: Unchecked, first: int) -> None:
    import pyarrow as pa

    rows, texts, kinds = range(first, first + len(table)), {}, pa.types
    for column in body.columns:
        array = table.column(column.position).combine_chunks()
        if kinds.is_dictionary(array.type):
            array, column.kind, column.is_guessed = _decoded(array), column.kind or "text", False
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
        if not _is_text_or_number(array.type):
            raise ValueError(f"{column.title} holds {array.type}. Name it in the option ignore.")
        if kinds.is_boolean(array.type):
            array = pa.array(["False", "True"]).take(array.cast(pa.int8()))
        texts[column] = _as_text(array)
    for aside in body.ignored:
        array = table.column(aside.position).combine_chunks()
        array = _decoded(array) if kinds.is_dictionary(array.type) else array
        if _is_text_or_number(array.type):
            aside.add(_as_text(array))
    body.add_cells(texts, rows)


def _as_text(array: Unchecked) -> Cells:
    import pyarrow as pa

    return as_cells(array.cast(pa.string()).fill_null("").dictionary_encode())


def _decoded(array: Unchecked) -> Unchecked:
    """A column of categories as its values. Arrow cannot pick from every type of those."""
    import pyarrow as pa

    values = array.dictionary
    if "view" in str(values.type) and "string" in str(values.type):
        values = values.cast(pa.string())
    elif isinstance(values.type, pa.BaseExtensionType) or pa.types.is_nested(values.type):
        values = pa.array(map(str, values.to_pandas()), pa.string())  # Such as pandas' intervals.
    return values.take(array.indices)


def _is_text_or_number(kind: Unchecked) -> bool:
    import pyarrow as pa

    return not (
        pa.types.is_nested(kind) or isinstance(kind, pa.BaseExtensionType) or "binary" in str(kind)
    )
