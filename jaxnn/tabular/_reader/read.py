"""`read_table`: its options, and the choice of reader."""

import contextlib
import copy
import functools
import os
from collections.abc import Callable, Iterable, Mapping

from jaxnn._core import checks
from jaxnn._core.types import Json, Unchecked
from jaxnn.tabular._reader import dates, frames, roles, workbooks
from jaxnn.tabular._reader.assembly import assemble
from jaxnn.tabular._reader.body import Body
from jaxnn.tabular._reader.features import Table
from jaxnn.tabular._reader.head import Head, read_head
from jaxnn.tabular._reader.ignored import IgnoredColumn
from jaxnn.tabular._reader.numbers import Numbers
from jaxnn.tabular._reader.problems import Problems
from jaxnn.tabular._reader.roles import ColumnKey
from jaxnn.tabular._reader.separator import find_dialect
from jaxnn.tabular._reader.source import Source, opened

_HEAD_CHARACTERS = 2**18
_WORKBOOKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
Begin = Callable[[Head, str | None], Body]  # Of the head, and of the delimiter if there is one.


def read_table(
    path: Unchecked,
    *,
    label: ColumnKey | None = -1,
    target: str = "class",
    ignore: Iterable[ColumnKey] = (),
    header: bool | None = None,
    delimiter: str | None = None,
    encoding: str = "utf-8-sig",
    schema: Json = None,
    categorical: Iterable[ColumnKey] = (),
    decimal: str | None = None,
    missing: Iterable[str] | Mapping[ColumnKey, Iterable[str]] | None = None,
    skip_rows: int = 0,
    skip_footer: int = 0,
    drop_unlabelled: bool = False,
    day_first: bool | None = None,
    sheet: str | int | None = None,
    keep: Iterable[ColumnKey] = (),
) -> Table:
    """Reads a table's numbers, amounts, dates and text as features, with a label for each row.

    Args:
        path: A delimited text file, gzipped or not, a Parquet file or folder, a Feather file, or a
            workbook, which needs the `excel` extra. It may also be a DataFrame or an Arrow table.
        label: The label column's name or position from 0. None reads no labels.
        target: `"class"`, or `"number"` for regression.
        ignore: Columns to leave out, such as ids.
        header: Whether the first row holds names. None looks at the rows.
        delimiter: One character, where `" "` is any run of white space. None looks at the rows.
        encoding: The text's encoding. The default also reads UTF-16.
        schema: Another table's `schema`. It fixes the features, their order, categories and units,
            the label column (which may be absent) and the classes. It also tells how that table's
            numbers, dates and missing cells were written.
        categorical: Columns to read as text, whatever they hold.
        decimal: `"."` or `","`, for a file in which `1,234` or `1.234` could be either number.
        missing: The cells that mean missing, in place of the usual ones: a list, or a dict of
            lists by column. An empty cell always does.
        skip_rows: How many lines to leave out at the top.
        skip_footer: How many lines to leave out at the end, not counting empty ones.
        drop_unlabelled: Whether to leave out the rows whose label is missing.
        day_first: Whether `01/02/2021` is in February. None looks at the other dates.
        sheet: A workbook's sheet, by name or position. None is the first visible one with cells.
        keep: Columns whose cells to put in `kept` as they are written, such as ids.

    Raises:
        ValueError: It lists every problem that was found, each with its line, column and way out.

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
    skips = (
        checks.count("skip_rows", skip_rows, least=0),
        checks.count("skip_footer", skip_footer, least=0),
    )
    if delimiter is not None and (len(delimiter) != 1 or delimiter in '"\r\n'):
        raise ValueError(f"delimiter must be one character, but got {delimiter!r}.")
    ignore, categorical, keep = map(roles.as_keys, (ignore, categorical, keep))
    expected = [label, *ignore, *categorical, *keep]
    if schema is not None:
        checks.dict_keys(
            "schema", schema, ["columns", "label", "header", "width"], ["delimiter", "decimal"]
        )
        expected += [entry["name"] for entry in [*schema["columns"], schema["label"]] if entry]
    known = {key.lower() for key in expected if isinstance(key, str)}
    find_head, problems = functools.partial(read_head, header=header, known=known), Problems()

    def begin(head: Head, delimiter: str | None) -> Body:
        if schema is None:
            features, answer = roles.from_options(head, label, target, ignore, categorical)
        else:
            features, answer = roles.from_schema(
                head, copy.deepcopy(schema), label is not None, ignore
            )
        roles.set_missing(head, columns := [*features, *filter(None, [answer])], missing)
        columns += roles.kept(head, keep)
        numbers = Numbers(decimal, delimiter, schema)
        return Body(
            head,
            columns,
            numbers,
            problems,
            keeps_blanks=bool(schema) and not answer,
            ignored=roles.ignored(head, ignore) if answer and not schema else [],
            needed_cells=roles.needed_cells(head, columns, ignore, schema),
        )

    is_file = isinstance(path, str | bytes | os.PathLike)
    name = f"{os.fsdecode(path)}: " if is_file else ""
    try:
        with (
            open(path, "rb")
            if is_file and not os.path.isdir(path)
            else contextlib.nullcontext() as file
        ):
            start = file.peek(4)[:4] if file else b""
            if sheet is not None and start not in _WORKBOOKS:
                raise ValueError("the option sheet is for a workbook, and this is none.")
            if not file or frames.is_typed(file):
                problems.word = "row"
                stored = file or (is_file and os.fsdecode(path))
                arrow = frames.from_file(stored) if stored else frames.as_arrow(path)
                body = _from_arrow(*arrow, skips, begin)
            elif start in _WORKBOOKS:
                page = workbooks.read_sheet(file, sheet)
                problems.last_advice = page.advice
                body = _from_workbook(page, skips, find_head, begin)
            else:
                with opened(file, encoding) as source:
                    source.skip(*skips)
                    body = _from_text(source, delimiter, find_head, begin)
        table = assemble(body, schema, drop_unlabelled=drop_unlabelled, day_first=day_first)
    except ValueError as error:
        raise ValueError(name + problems.message(str(error))) from error
    if table is None:
        raise ValueError(name + (problems.message() or problems.message("the table has no rows.")))
    return table


def _from_text(
    source: Source, delimiter: str | None, find_head: Callable[..., Head], begin: Begin
) -> Body:
    first, text = source.block(_HEAD_CHARACTERS)
    while text.count("\n") < 30 and (more := source.block(_HEAD_CHARACTERS)[1]):
        text += more
    if not text.strip():
        raise ValueError("the file has no rows.")
    dialect = find_dialect(text, delimiter)
    body = begin(find_head(source.records(first, text, dialect)), dialect.delimiter)
    body.add_records(body.head.body)
    body.read(source, dialect)
    return body


def _from_workbook(
    sheet: workbooks.Sheet, skips: tuple[int, int], find_head: Callable[..., Head], begin: Begin
) -> Body:
    records = sheet.records
    filled = [0, *(record.line for record in records if record.is_filled)]
    last = filled[max(0, len(filled) - 1 - skips[1])]
    body = begin(find_head([record for record in records if skips[0] < record.line <= last]), None)
    body.numbers.point_is_proved = True  # Its numbers have been written with points.
    lines = {record.line for record in body.head.body}
    columns = {column.position: column for column in body.columns if column.missing is None}
    for line, position, problem in sheet.holes:
        if line in lines and position in columns:
            mend = "Mend that, or set the option missing to read it as missing."
            body.problems.add(line, columns[position].title, f"{problem}. {mend}", "hole")
    body.add_records(body.head.body)
    return body


def _from_arrow(table: Unchecked, index: Unchecked, skips: tuple[int, int], begin: Begin) -> Body:
    names = [name.strip() for name in table.column_names]
    if (rows := len(table) - sum(skips)) <= 0:
        raise ValueError("the table has no rows.")
    # pandas gives the row names of a CSV file this name.
    has_row_names = names[0] in ("", "Unnamed: 0") and not dates.fields(str(table[0][0]))
    body = begin(Head(names, len(names), [], has_row_names), None)
    for name, array in zip(index.column_names, index.columns, strict=True):
        body.ignored.append(IgnoredColumn(table.num_columns, name))
        table = table.append_column(name, array)
    frames.add_arrow(body, table.slice(skips[0], rows), skips[0])
    return body
