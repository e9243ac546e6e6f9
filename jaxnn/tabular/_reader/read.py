"""Implements `read_table`: validates its options, and picks the reader for the input's format.

Each reader finds the `Layout` (the header and the number of columns), and feeds the rows to a
`RowCollector`, which parses their cells. `Problems` gathers the errors, to raise them together.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, Protocol, TypeAlias

from jaxnn._core import checks
from jaxnn.tabular._reader import roles, workbooks
from jaxnn.tabular._reader.assembly import build_table
from jaxnn.tabular._reader.collector import RowCollector
from jaxnn.tabular._reader.delimiter import detect_dialect
from jaxnn.tabular._reader.layout import Layout, detect_layout
from jaxnn.tabular._reader.numbers import NumberParser
from jaxnn.tabular._reader.problems import Problems
from jaxnn.tabular._reader.roles import ColumnKey, MissingCells
from jaxnn.tabular._reader.source import Record, TextSource, open_text
from jaxnn.tabular._reader.table import Table

_FIRST_BLOCK_CHARACTERS = 2**18  # The delimiter and the header are inferred from this much text.
_WORKBOOK_MAGIC_BYTES = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")  # A zip archive, and an .xls file.
_ARROW_MAGIC_BYTES = (b"PAR1\x15", b"ARROW1\0")  # Parquet, and Feather.

_FindLayout = Callable[[list[Record]], Layout]
_MakeCollector = Callable[[Layout, str | None], RowCollector]  # The string is the delimiter.


class ArrowTable(Protocol):
    """A table that exports Arrow data, such as a pyarrow table or a polars DataFrame."""

    @property
    def __arrow_c_stream__(self) -> Callable[..., object]: ...


class PandasFrame(Protocol):
    """A pandas DataFrame, described without importing pandas."""

    @property
    def iloc(self) -> object: ...


DataFrame: TypeAlias = PandasFrame | ArrowTable
TableSource: TypeAlias = str | bytes | os.PathLike[str] | os.PathLike[bytes] | DataFrame


def read_table(
    path: TableSource,
    *,
    label: ColumnKey | None = -1,
    target: Literal["class", "number"] = "class",
    ignore: Iterable[ColumnKey] = (),
    header: bool | None = None,
    delimiter: str | None = None,
    encoding: str = "utf-8-sig",
    schema: Mapping[str, Any] | None = None,
    categorical: Iterable[ColumnKey] = (),
    decimal: Literal[".", ","] | None = None,
    missing: MissingCells | None = None,
    skip_rows: int = 0,
    skip_footer: int = 0,
    drop_unlabelled: bool = False,
    day_first: bool | None = None,
    sheet: str | int | None = None,
    keep: Iterable[ColumnKey] = (),
) -> Table:
    """Reads a file or a data frame into numeric features and labels.

    Numbers, amounts such as `74 hp`, dates and text all become features. Columns are specified by
    name, or by position from 0.

    Args:
        path: A delimited text file, which may be gzipped, a Parquet file or folder, a Feather file,
            or a workbook, which needs the `excel` extra. It may also be a DataFrame or an Arrow
            table.
        label: The label column, by default the last. None reads no labels.
        target: `"class"` for classification, or `"number"` for regression.
        ignore: Columns to leave out, such as ids.
        header: Whether the first row holds the column names. None infers this from the rows.
        delimiter: One character, where `" "` means any run of white space. None infers it.
        encoding: The text encoding. The default also detects UTF-16.
        schema: The `schema` of another `Table`, such as the training data. It determines the
            features with their order, categories and units, the label column (which may be absent)
            and the classes. It also records how that table wrote numbers, dates and missing cells.
        categorical: Columns to read as categories, even if they hold numbers or dates.
        decimal: The decimal mark, for a file in which `1,234` or `1.234` is ambiguous.
        missing: The cells that mean missing, in place of the defaults such as `NA`: a list, or a
            dict of lists by column. An empty cell is always missing.
        skip_rows: The number of lines to skip at the top.
        skip_footer: The number of lines to skip at the end, not counting empty lines.
        drop_unlabelled: Whether to drop the rows whose label is missing.
        day_first: Whether `01/02/2021` is in February. None infers this from the other dates.
        sheet: A workbook's sheet, by name or position. None reads the first visible sheet that is
            not empty.
        keep: Columns, such as ids, to return as unparsed text in `Table.kept`.

    Returns:
        A `Table`, with features `x` of shape `(rows, features)` and labels `y`.

    Raises:
        ValueError: The table is malformed or ambiguous. The message lists every problem that was
            found, each with its line, its column and a fix.

    >>> import pyarrow
    >>> table = read_table(pyarrow.table({"power": ["74 hp", "90 hp"], "sold": ["yes", "no"]}))
    >>> table.x.tolist(), table.y.tolist(), table.classes
    ([[74.0], [90.0]], [1, 0], ['no', 'yes'])
    """
    checks.choice("target", target, ["class", "number"])
    checks.choice("decimal", decimal, [None, ".", ","])
    header = None if header is None else checks.flag("header", header)
    day_first = None if day_first is None else checks.flag("day_first", day_first)
    drop_unlabelled = checks.flag("drop_unlabelled", drop_unlabelled)
    skip_rows = checks.integer("skip_rows", skip_rows, minimum=0)
    skip_footer = checks.integer("skip_footer", skip_footer, minimum=0)
    if delimiter is not None and (len(delimiter) != 1 or delimiter in '"\r\n'):
        raise ValueError(f"delimiter must be one character, but got {delimiter!r}.")
    ignore_keys, categorical_keys, keep_keys = map(roles.as_list, (ignore, categorical, keep))
    # A first row that has one of these names is likely to be the header.
    expected = [label, *ignore_keys, *categorical_keys, *keep_keys]
    if schema is not None:
        checks.dict_keys(
            "schema", schema, ["columns", "label", "header", "width"], ["delimiter", "decimal"]
        )
        expected += [entry["name"] for entry in [*schema["columns"], schema["label"]] if entry]
    expected_names = {key.lower() for key in expected if isinstance(key, str)}
    find_layout = functools.partial(detect_layout, header=header, expected_names=expected_names)
    problems = Problems()

    def make_collector(layout: Layout, delimiter: str | None) -> RowCollector:
        if schema is None:
            features, label_reader = roles.assign_from_options(
                layout, label, target, ignore_keys, categorical_keys
            )
        else:
            features, label_reader = roles.assign_from_schema(
                layout, copy.deepcopy(schema), label is not None, ignore_keys
            )
        columns = [*features, label_reader] if label_reader else features
        roles.set_missing(layout, columns, missing)
        columns += roles.make_kept_readers(layout, keep_keys)
        is_for_training = label_reader is not None and not schema
        return RowCollector(
            layout,
            columns,
            NumberParser(decimal, delimiter, schema),
            problems,
            keep_blank_rows=bool(schema) and not label_reader,
            # Ignored columns are no features, but training reads them to find rows that belong
            # together, such as one patient's, or labels that change over time.
            ignored=roles.make_ignored_readers(layout, ignore_keys) if is_for_training else [],
            min_cells=roles.count_required_cells(layout, columns, ignore_keys, schema),
        )

    filename = os.fsdecode(path) if isinstance(path, str | bytes | os.PathLike) else None
    prefix = "" if filename is None else f"{filename}: "
    try:
        with contextlib.ExitStack() as stack:
            file = None
            if filename is not None and not os.path.isdir(filename):
                file = stack.enter_context(open(filename, "rb"))
            is_workbook = file is not None and file.peek(4)[:4] in _WORKBOOK_MAGIC_BYTES
            if sheet is not None and not is_workbook:
                raise ValueError("the option sheet is for workbooks, but this is not a workbook.")
            if file is None or file.peek(7).startswith(_ARROW_MAGIC_BYTES):
                from jaxnn.tabular._reader import frames  # pyarrow is slow to import.

                problems.line_noun = "row"
                if file_or_folder := file or filename:
                    data, index = frames.file_to_arrow(file_or_folder)
                else:
                    data, index = frames.frame_to_arrow(path)
                collector = frames.read_arrow(data, index, skip_rows, skip_footer, make_collector)
            elif is_workbook:
                worksheet = workbooks.read_sheet(file, sheet)
                problems.final_note = worksheet.advice
                collector = _read_worksheet(
                    worksheet, skip_rows, skip_footer, find_layout, make_collector
                )
            else:
                with open_text(file, encoding) as source:
                    source.skip(skip_rows, skip_footer)
                    collector = _read_text(source, delimiter, find_layout, make_collector)
        table = build_table(collector, schema, drop_unlabelled=drop_unlabelled, day_first=day_first)
    except ValueError as error:
        raise ValueError(prefix + problems.message(str(error))) from error
    if table is None:
        message = problems.message() or problems.message("the table has no rows.")
        raise ValueError(prefix + message)
    return table


def _read_text(
    source: TextSource,
    delimiter: str | None,
    find_layout: _FindLayout,
    make_collector: _MakeCollector,
) -> RowCollector:
    first_line, text = source.read_block(_FIRST_BLOCK_CHARACTERS)
    while text.count("\n") < 30 and (more := source.read_block(_FIRST_BLOCK_CHARACTERS)[1]):
        text += more
    if not text.strip():
        raise ValueError("the file has no rows.")
    dialect = detect_dialect(text, delimiter)
    layout = find_layout(source.split_records(first_line, text, dialect))
    collector = make_collector(layout, dialect.delimiter)
    collector.add_records(layout.data_records)
    collector.read_remaining(source, dialect)
    return collector


def _read_worksheet(
    sheet: workbooks.Sheet,
    skip_rows: int,
    skip_footer: int,
    find_layout: _FindLayout,
    make_collector: _MakeCollector,
) -> RowCollector:
    # The leading 0 becomes `last_line` if the footer covers every row.
    non_blank_lines = [0, *(record.line for record in sheet.records if record.has_content)]
    last_line = non_blank_lines[max(0, len(non_blank_lines) - 1 - skip_footer)]
    layout = find_layout([r for r in sheet.records if skip_rows < r.line <= last_line])
    collector = make_collector(layout, None)  # There is no delimiter.
    collector.parser.saw_decimal_point = True  # `read_sheet` formats numbers with a point.
    data_lines = {record.line for record in layout.data_records}
    # Merged cells and errors such as `#REF!` are problems, unless `missing=` covers their column.
    strict_columns = {c.position: c for c in collector.columns if c.missing is None}
    for line, position, reason in sheet.bad_cells:
        if line in data_lines and position in strict_columns:
            problem = f"{reason}. Fix that, or set the option missing to read it as missing."
            collector.problems.add(line, strict_columns[position].title, problem, kind="bad cell")
    collector.add_records(layout.data_records)
    return collector
