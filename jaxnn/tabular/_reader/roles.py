"""Decides which columns are features and which is the label, from options or from a schema."""

import collections
import numbers
import unicodedata
from collections.abc import Iterable, Mapping

from jaxnn._core.types import Json
from jaxnn.tabular._reader.cells import quoted
from jaxnn.tabular._reader.columns import Column, Kind
from jaxnn.tabular._reader.features import kind_of
from jaxnn.tabular._reader.head import Head
from jaxnn.tabular._reader.ignored import IgnoredColumn

ColumnKey = int | str
Roles = tuple[list[Column], Column | None]


def as_keys(keys: Iterable[ColumnKey] | ColumnKey) -> list[ColumnKey]:
    return list(keys) if isinstance(keys, Iterable) and not isinstance(keys, str) else [keys]


def _matches(head: Head, name: str) -> list[int]:
    names = head.names or []
    exact = [i for i, written in enumerate(names) if written == name]
    return exact or [i for i, written in enumerate(names) if _folded(written) == _folded(name)]


def _folded(name: str) -> str:
    return unicodedata.normalize("NFC", name).strip().strip("'").casefold()


def _find(head: Head, key: ColumnKey) -> int:
    if isinstance(key, numbers.Integral) and not isinstance(key, bool):
        if not -head.width <= key < head.width:
            raise ValueError(f"there is no column {key}: the table has {head.width}, from 0.")
        return int(key) % head.width
    if not isinstance(key, str):
        raise TypeError(f"a column is given by its name or its position, but got {key!r}.")
    if head.names is None:
        raise ValueError(
            f"there is no column {quoted(key)}: the file has no header. Give a position."
        )
    found = _matches(head, key)
    if not found:
        some = ", ".join(map(quoted, head.names[:20])) + (", ..." if head.width > 20 else "")
        raise ValueError(f"there is no column {quoted(key)}. The columns are {some}.")
    if len(found) > 1:
        raise ValueError(f"columns {found} are all named {quoted(key)}. Rename one of them.")
    return found[0]


def _column(head: Head, position: int, kind: Kind | None, entry: Json = None) -> Column:
    return Column(position, head.names[position] if head.names else None, kind, entry)


def set_missing(head: Head, columns: list[Column], missing: Json) -> None:
    """`missing` is a list of cells for every column, or a dict of such lists by column."""
    by_position = isinstance(missing, Mapping) and {_find(head, k): v for k, v in missing.items()}
    for column in columns:
        markers = (
            (by_position or {}).get(column.position) if isinstance(missing, Mapping) else missing
        )
        if markers is not None:
            column.missing = [str(cell).strip() for cell in as_keys(markers)]


def kept(head: Head, keys: list[ColumnKey]) -> list[Column]:
    columns = [_column(head, _find(head, key), "text") for key in keys]
    for column in columns:
        column.is_kept, column.missing = True, []
    return columns


def needed_cells(head: Head, used: list[Column], ignore: list[ColumnKey], schema: Json) -> int:
    """How many cells a row must have. The last columns may be left off if they are ignored."""
    spare = {_find(head, key) for key in ignore}
    if schema and schema["header"] and schema["label"] and head.names:
        spare |= set(range(head.width)) - set(_matches(head, schema["label"]["name"] or ""))
    needed = (set(range(head.width)) - spare) | {column.position for column in used}
    return max(needed) + 1


def ignored(head: Head, keys: list[ColumnKey]) -> list[IgnoredColumn]:
    positions = sorted({_find(head, key) for key in keys})
    return [IgnoredColumn(i, head.names[i] if head.names else None) for i in positions]


def from_options(
    head: Head, label: ColumnKey | None, target: str, ignore: list[ColumnKey], text: list[ColumnKey]
) -> Roles:
    left_out, as_text = ({_find(head, key) for key in keys} for keys in (ignore, text))
    where = None if label is None else _find(head, label)
    if where in left_out:
        raise ValueError(f"column {where} is both the label and ignored. Set the option label.")
    left_out |= {0} if head.has_row_names else set()
    positions = [i for i in range(head.width) if i != where and i not in left_out]
    features = [_column(head, i, "text" if i in as_text else None) for i in positions]
    if not features:
        raise ValueError(
            f"no column is left for the features: the table has {head.width}. If it should have "
            "more, set the option delimiter."
        )
    answer = (
        None if where is None else _column(head, where, "text" if target == "class" else "number")
    )
    if answer:
        answer.is_label, answer.is_guessed = True, where not in as_text
    used = collections.Counter(column.name for column in [*features, answer] if column)
    if repeated := [name for name, count in used.items() if name and count > 1]:
        _find(head, repeated[0])
    return features, answer


def from_schema(head: Head, schema: Json, wants_label: bool, ignore: list[ColumnKey]) -> Roles:
    entries, label = schema["columns"], schema["label"]
    left_out = {_find(head, key) for key in ignore}
    if head.names is not None and schema["header"]:
        positions = [_find(head, entry["name"] or entry["position"]) for entry in entries]
        present = label and wants_label and _matches(head, label["name"])
        where = _find(head, label["name"]) if present else None
        if len(set(positions)) < len(positions):
            raise ValueError("two of the schema's columns differ only in case, and one is missing.")
    else:
        left = [i for i in range(head.width) if i not in left_out and (i or not head.has_row_names)]
        places = _by_position(schema, left, told=bool(left_out))
        positions = [places[entry["position"]] for entry in entries]
        where = places.get(label["position"]) if label and wants_label else None
    kinds = map(kind_of, entries)
    features = [
        _column(head, *arguments) for arguments in zip(positions, kinds, entries, strict=True)
    ]
    if where is None:
        return features, None
    answer = _column(head, where, "number" if label["classes"] is None else "text", label)
    answer.is_label = True
    return features, answer


def _by_position(schema: Json, kept: list[int], *, told: bool) -> dict[int, int]:
    """Where each column of the schema's file now stands, if its label or ignored ones are gone."""
    features = {entry["position"] for entry in schema["columns"]}
    label = {schema["label"]["position"]} if schema["label"] else set()
    whole = set(range(schema["width"]))
    layouts = [features | label, features, *([] if told else [whole, whole - label])]
    fitting = {tuple(sorted(layout)) for layout in layouts if len(layout) == len(kept)}
    if len(fitting) != 1:
        raise ValueError(
            f"without a header in both files, columns match by position, and {len(kept)} columns "
            f"{'could match in two ways' if fitting else 'do not match'}: the schema has "
            f"{len(features)} features in {schema['width']} columns. Name any column that is "
            "neither a feature nor the label in the option ignore, or keep the first file's layout."
        )
    return dict(zip(fitting.pop(), kept, strict=True))
