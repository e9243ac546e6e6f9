"""Implements `jaxnn inspect`, and the description of a table that `jaxnn train` prints first.

An `entry` is the dict in the table's schema that records how one column was read.
"""

import warnings
from argparse import Namespace
from collections.abc import Iterator
from typing import Any

import jaxnn
from jaxnn._cli import files, output
from jaxnn._core.types import Json

_MAX_LISTED_COLUMNS = 100


def run(args: Namespace) -> None:
    """Show how each column of a table is read, and every warning. It trains nothing."""
    messages: list[str] = []
    show_warning = warnings.showwarning

    def record_and_show(message: Warning | str, *rest: Any, **kwargs: Any) -> None:
        # The library says "the option skip_rows", which in a shell is --skip-rows.
        messages.append(output.options_to_flags(str(message)))
        show_warning(message, *rest, **kwargs)

    warnings.showwarning = record_and_show  # The CLI's `main` restores the original.
    # `fold_options` say how to split the rows for cross-validation.
    table, fold_options = files.read_for_training(args)
    columns = jaxnn.tabular.inspect(table, **fold_options, random_folds=args.random_folds)
    if args.json:
        output.print_json({"rows": len(table), "columns": columns, "warnings": messages})
        return
    print(_describe_size(table, columns))
    for column in columns:
        title = f"{column['name']} (the label)" if column["is_label"] else column["name"]
        examples = ", ".join(repr(cell[:30]) for cell in column["examples"]) or "nothing"
        print(output.escape(f"  {title}: {_describe_column(column)}"))
        print(output.escape(f"      such as {examples}; {column['missing']:,} missing"))
    print(f"{output.pluralize(len(messages), 'warning')}.")


def describe_table(table: jaxnn.Table, columns: list[Json]) -> Iterator[str]:
    """Yields lines with the table's size, and with the `columns` of `tabular.inspect`."""
    *features, label = columns
    yield _describe_size(table, columns)
    yield output.escape(f"The label is column {label['name']!r}, {_describe_column(label)}")
    for column in features[:_MAX_LISTED_COLUMNS]:
        yield output.escape(f"  {column['name']}: {_describe_column(column)}")
    if len(features) > _MAX_LISTED_COLUMNS:
        yield f"  and {len(features) - _MAX_LISTED_COLUMNS:,} more columns"


def _describe_size(table: jaxnn.Table, columns: list[Json]) -> str:
    width, missing = sum(column["features"] for column in columns), table.missing_cells
    return f"Read {len(table):,} rows and {width:,} features, with {missing:,} missing cells."


def _describe_column(column: Json) -> str:
    entry = column["entry"]
    if column["left_out"]:
        return f"no feature, since {column['left_out']}"
    if "date" in entry:
        order = {True: ", day first", False: ", month first", None: ""}[entry.get("day_first")]
        return f"a date or time{order}, as {', '.join(entry['date'])}"
    if entry.get("classes"):
        return _list_values("classes", entry["classes"], max_listed=20)
    if entry.get("categories") is not None:
        return _list_values("categories", entry["categories"], max_listed=5)
    return f"a number in {entry['unit']}" if "unit" in entry else "a number"


def _list_values(noun: str, values: list[str], max_listed: int) -> str:
    ellipsis = ", ..." if len(values) > max_listed else ""
    return f"{len(values):,} {noun}: {', '.join(values[:max_listed])}{ellipsis}"
