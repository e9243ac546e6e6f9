"""`jaxnn inspect`, and the account of a table that `jaxnn train` begins with."""

import warnings
from argparse import Namespace
from collections.abc import Iterator

import jaxnn
from jaxnn._cli import files, output
from jaxnn._core.types import Json

_MOST_LISTED = 100


def run(options: Namespace) -> None:
    """Show how each column of a table is read, and every warning. It trains nothing."""
    said, show = list[str](), warnings.showwarning

    def keep_and_show(message: Json, *others: Json, **named: Json) -> None:
        said.append(output.with_flags(str(message)))
        show(message, *others, **named)

    warnings.showwarning = keep_and_show
    table, given = files.read_for_training(options)
    columns = jaxnn.tabular.inspect(table, **given)
    if options.json:
        return output.print_json({"rows": len(table), "columns": columns, "warnings": said})
    print(_size(table))
    for column in columns:
        examples = ", ".join(repr(cell[:30]) for cell in column["examples"])
        title = f"{column['name']}{' (the label)' * column['is_label']}"
        print(output.printable(f"  {title}: {_reading(column['entry'])}"))
        print(
            output.printable(
                f"      such as {examples or 'nothing'}; {column['missing']:,} missing"
            )
        )
    print(f"{len(said)} warning{'s' * (len(said) != 1)}.")


def name_of(entry: Json) -> str | int:
    return entry["name"] or entry["position"]


def _size(table: jaxnn.Table) -> str:
    width, missing = len(table.feature_names), table.missing_cells
    return f"Read {len(table):,} rows and {width:,} features, with {missing:,} missing cells."


def _some(kind: str, values: list[str], most: int) -> str:
    return f"{len(values):,} {kind}: {', '.join(values[:most])}{', ...' * (len(values) > most)}"


def _reading(entry: Json) -> str:
    if "date" in entry:
        order = {True: ", day first", False: ", month first", None: ""}[entry.get("day_first")]
        return f"a date or time{order}, as {', '.join(entry['date'])}"
    if entry.get("classes"):
        return _some("classes", entry["classes"], 20)
    if entry.get("categories") is not None:
        return _some("categories", entry["categories"], 5)
    return f"a number in {entry['unit']}" if "unit" in entry else "a number"


def what_was_read(table: jaxnn.Table) -> Iterator[str]:
    columns, label = table.schema["columns"], table.schema["label"]
    yield _size(table)
    yield output.printable(f"The label is column {name_of(label)!r}, {_reading(label)}")
    for entry in columns[:_MOST_LISTED]:
        yield output.printable(f"  {name_of(entry)}: {_reading(entry)}")
    if len(columns) > _MOST_LISTED:
        yield f"  and {len(columns) - _MOST_LISTED:,} more columns"
