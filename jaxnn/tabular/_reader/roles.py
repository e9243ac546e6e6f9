"""Decides which columns of a table are features and which is the label, and makes their readers.

The roles come from the options of `read_table`, or from a schema: the stored description of an
earlier table, which has one entry per feature column and one for the label. A `Layout` gives a
table's column names and width.
"""

import collections
import numbers
import unicodedata
from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

import numpy as np

from jaxnn._core.types import Json
from jaxnn.tabular._reader.cells import quote_cell
from jaxnn.tabular._reader.columns import ColumnReader
from jaxnn.tabular._reader.features import ColumnKind, get_kind
from jaxnn.tabular._reader.ignored import IgnoredColumnReader
from jaxnn.tabular._reader.layout import Layout

ColumnKey: TypeAlias = str | int | np.integer  # A column's name, or its position from 0.
# The cells that mean missing: for all columns, or by `ColumnKey`.
MissingCells: TypeAlias = Iterable[str | float] | Mapping[Any, Iterable[str | float]]
FeaturesAndLabel: TypeAlias = tuple[list[ColumnReader], ColumnReader | None]


def as_list(values: object) -> list[Any]:
    """Converts an iterable to a list, and wraps a string or other single value in a list."""
    if isinstance(values, Iterable) and not isinstance(values, str):
        return list(values)
    return [values]


def _match_name(layout: Layout, name: str) -> list[int]:
    """Returns the positions of the columns with this name, ignoring case if none is exact."""
    names = layout.names or []
    exact = [i for i, other in enumerate(names) if other == name]
    return exact or [i for i, other in enumerate(names) if _fold_case(other) == _fold_case(name)]


def _fold_case(name: str) -> str:
    return unicodedata.normalize("NFC", name).strip().strip("'").casefold()


def _find_position(layout: Layout, key: object) -> int:
    """Returns the position of the column that `key` names. Raises unless there is exactly one."""
    if isinstance(key, numbers.Integral) and not isinstance(key, bool):
        if not -layout.width <= int(key) < layout.width:
            raise ValueError(
                f"there is no column {key}: the table has {layout.width} columns, numbered from 0."
            )
        return int(key) % layout.width
    if not isinstance(key, str):
        raise TypeError(f"a column is given by its name or its position, but got {key!r}.")
    if layout.names is None:
        raise ValueError(
            f"there is no column {quote_cell(key)}: the file has no header. Give a position."
        )
    positions = _match_name(layout, key)
    if not positions:
        listed = ", ".join(map(quote_cell, layout.names[:20]))
        listed += ", ..." if layout.width > 20 else ""
        raise ValueError(f"there is no column {quote_cell(key)}. The columns are {listed}.")
    if len(positions) > 1:
        raise ValueError(
            f"columns {positions} are all named {quote_cell(key)}. Rename one of them."
        )
    return positions[0]


def _make_reader(
    layout: Layout, position: int, kind: ColumnKind | None, entry: Json = None
) -> ColumnReader:
    return ColumnReader(position, layout.names[position] if layout.names else None, kind, entry)


def set_missing(layout: Layout, columns: list[ColumnReader], missing: MissingCells | None) -> None:
    """Applies the `missing` option of `read_table` to the column readers."""
    by_position: dict[int, object] = {column.position: missing for column in columns}
    if isinstance(missing, Mapping):
        by_position = {_find_position(layout, key): cells for key, cells in missing.items()}
    for column in columns:
        if (cells := by_position.get(column.position)) is not None:
            column.missing = [str(cell).strip() for cell in as_list(cells)]


def make_kept_readers(layout: Layout, keep: list[ColumnKey]) -> list[ColumnReader]:
    """Returns readers that preserve the text of the columns in the `keep` option."""
    columns = [_make_reader(layout, _find_position(layout, key), "text") for key in keep]
    for column in columns:
        column.is_kept = True
        column.missing = []  # No cell counts as missing.
    return columns


def make_ignored_readers(layout: Layout, ignore: list[ColumnKey]) -> list[IgnoredColumnReader]:
    positions = sorted({_find_position(layout, key) for key in ignore})
    return [IgnoredColumnReader(i, layout.names[i] if layout.names else None) for i in positions]


def count_required_cells(
    layout: Layout, columns: list[ColumnReader], ignore: list[ColumnKey], schema: Json
) -> int:
    """Returns the number of cells that a row must have. Trailing unused columns may be omitted."""
    all_positions = set(range(layout.width))
    optional = {_find_position(layout, key) for key in ignore}
    if schema and schema["header"] and schema["label"] and layout.names:
        # With a schema, only the label and the columns that have a reader are required.
        optional |= all_positions - set(_match_name(layout, schema["label"]["name"] or ""))
    required = (all_positions - optional) | {column.position for column in columns}
    return max(required) + 1


def assign_from_options(
    layout: Layout,
    label: ColumnKey | None,
    target: str,
    ignore: list[ColumnKey],
    categorical: list[ColumnKey],
) -> FeaturesAndLabel:
    """Returns the readers of the features and the label, given these options of `read_table`.

    `target` is "class" for classification. Otherwise the label is read as a number.
    """
    excluded = {_find_position(layout, key) for key in ignore}
    text_positions = {_find_position(layout, key) for key in categorical}
    label_position = None if label is None else _find_position(layout, label)
    if label_position in excluded:
        raise ValueError(
            f"column {label_position} is both the label and ignored. Set the option label."
        )
    if layout.has_row_names:  # The first column is an unnamed index, as pandas and R write it.
        excluded.add(0)
    positions = [i for i in range(layout.width) if i != label_position and i not in excluded]
    features = [_make_reader(layout, i, "text" if i in text_positions else None) for i in positions]
    if not features:
        raise ValueError(
            f"no column is left for the features: the table has {layout.width} in total. If it "
            "should have more, set the option delimiter."
        )
    label_reader = None
    if label_position is not None:
        kind: ColumnKind = "text" if target == "class" else "number"
        label_reader = _make_reader(layout, label_position, kind)
        label_reader.is_label = True
        # Listing the label in `categorical` confirms its kind, which is then not questioned.
        label_reader.is_inferred = label_position not in text_positions
    name_counts = collections.Counter(c.name for c in [*features, label_reader] if c)
    if duplicates := [name for name, count in name_counts.items() if name and count > 1]:
        _find_position(layout, duplicates[0])  # Raises the error for a duplicate name.
    return features, label_reader


def assign_from_schema(
    layout: Layout, schema: Json, read_label: bool, ignore: list[ColumnKey]
) -> FeaturesAndLabel:
    """Returns the readers of the schema's features, and of its label if the table has it.

    Columns are matched by name if both tables have a header, and otherwise by position.
    """
    entries, label_entry = schema["columns"], schema["label"]
    excluded = {_find_position(layout, key) for key in ignore}
    label_position = None
    if layout.names is not None and schema["header"]:
        positions = [_find_position(layout, e["name"] or e["position"]) for e in entries]
        if label_entry and read_label and _match_name(layout, label_entry["name"]):
            label_position = _find_position(layout, label_entry["name"])
        if len(set(positions)) < len(positions):
            raise ValueError("two of the schema's columns differ only in case, and one is missing.")
    else:
        first = 1 if layout.has_row_names else 0
        available = [i for i in range(first, layout.width) if i not in excluded]
        new_position = _match_positions(schema, available, has_ignore_option=bool(excluded))
        positions = [new_position[entry["position"]] for entry in entries]
        if label_entry and read_label:
            label_position = new_position.get(label_entry["position"])
    features = [
        _make_reader(layout, position, get_kind(entry), entry)
        for position, entry in zip(positions, entries, strict=True)
    ]
    if label_position is None:
        return features, None
    kind: ColumnKind = "number" if label_entry["classes"] is None else "text"
    label_reader = _make_reader(layout, label_position, kind, label_entry)
    label_reader.is_label = True
    return features, label_reader


def _match_positions(
    schema: Json, available: list[int], *, has_ignore_option: bool
) -> dict[int, int]:
    """Maps column positions in the schema's table to the `available` positions in the new table.

    The new table may lack the label, the columns that the schema's table ignored, or both. The
    number of columns must identify which of these cases applies.
    """
    features = {entry["position"] for entry in schema["columns"]}
    label = {schema["label"]["position"]} if schema["label"] else set()
    cases = [features | label, features]
    if not has_ignore_option:
        all_columns = set(range(schema["width"]))
        cases += [all_columns, all_columns - label]
    matches = {tuple(sorted(case)) for case in cases if len(case) == len(available)}
    if len(matches) != 1:
        raise ValueError(
            f"without a header in both files, columns match by position, and {len(available)} "
            f"columns {'could match in two ways' if matches else 'do not match'}: the schema has "
            f"{len(features)} features in {schema['width']} columns. Name any column that is "
            "neither a feature nor the label in the option ignore, or keep the first file's layout."
        )
    return dict(zip(matches.pop(), available, strict=True))
