"""`Table`, and the features that each column of its schema gives."""

import dataclasses
from collections.abc import Iterator
from typing import Literal, NamedTuple

import numpy as np

from jaxnn._core.types import Json, Unchecked

Kind = Literal["number", "text", "date"]
MAX_ONE_HOT_CELLS = 2**30


def kind_of(entry: Json) -> Kind:
    return "text" if entry["categories"] is not None else "date" if "date" in entry else "number"


class Span(NamedTuple):
    """Where a column's features lie: in `x`, and with a single code in place of its categories."""

    entry: Json
    name: str
    wide: slice
    coded: slice


def spans(schema: Json) -> list[Span]:
    found, wide, coded = [], slice(0, 0), slice(0, 0)
    for entry in schema["columns"]:
        count = len(entry.get("date", [None]))
        width = count if entry["categories"] is None else len(entry["categories"])
        wide, coded = slice(wide.stop, wide.stop + width), slice(coded.stop, coded.stop + count)
        found.append(Span(entry, entry["name"] or f"column {entry['position']}", wide, coded))
    return found


def feature_names(schema: Json) -> list[str]:
    names: list[str] = []
    for entry, name, _, _ in spans(schema):
        if entry["categories"] is not None:
            names += [f"{name}={value}" for value in entry["categories"]]
        else:
            names += [f"{name} ({part})" for part in entry["date"]] if "date" in entry else [name]
    return names


class Coded:
    """Features with each category as its number, which is NaN if missing and -1 if unseen."""

    def __init__(self, values: np.ndarray, schema: Json) -> None:
        self.values, self.schema, self.spans = values, schema, spans(schema)
        self.shape = len(values), self.spans[-1].wide.stop

    def of_rows(self, rows: np.ndarray) -> "Coded":
        return Coded(self.values[rows], self.schema)

    def __getitem__(self, rows: slice) -> np.ndarray:
        """Those rows of `x`."""
        values = self.values[rows]
        if all(span.entry["categories"] is None for span in self.spans):
            return values
        if (cells := len(values) * (self.shape[1] - values.shape[1])) > MAX_ONE_HOT_CELLS:
            raise ValueError(
                f"the 0/1 features of the categories would take {cells:,} cells, and the limit is "
                f"{MAX_ONE_HOT_CELLS:,}. Use tabular.train, or name text columns in ignore."
            )
        x = np.empty((len(values), self.shape[1]))
        for entry, _, wide, coded in self.spans:
            part = values[:, coded]
            if entry["categories"] is None:
                x[:, wide] = part
            else:
                x[:, wide] = part == np.arange(len(entry["categories"]))
                x[np.isnan(part[:, 0]), wide] = np.nan
        return x


class Ignored(NamedTuple):
    """A column that is no feature: its days if it holds dates, or else a number for each value."""

    name: str
    values: np.ndarray
    is_date: bool


class _Expanded:
    """A field that may be given a `Coded`, which becomes an array when it is first read."""

    def __set__(self, table: object, value: object) -> None:
        vars(table)["x"] = value

    def __get__(self, table: object, owner: object = None) -> np.ndarray:
        if table is None:
            raise AttributeError("x has no default")
        if isinstance(stored := vars(table)["x"], Coded):
            stored = vars(table)["x"] = stored[:]
        return stored


_EXPANDED: Unchecked = _Expanded()


@dataclasses.dataclass(frozen=True, eq=False)
class Table:
    """What `read_table` returns.

    Args:
        x: Float64 features of shape `(rows, features)`, NaN where missing. A text column's 0/1
            features take up memory only once `x` is read, which `tabular` never does.
        y: Int32 indices into `classes`, float64 targets of shape `(rows, 1)`, or None.
        classes: The classes' names, in numeric order if all are numbers. None for other targets.
        feature_names: One for each column of `x`. A category's is `column=category`.
        schema: Plain JSON data that makes another file read in the same way.
        missing_cells: How many of the file's feature cells are missing.
        kept: The cells of each column that `keep` named.
    """

    x: np.ndarray = _EXPANDED
    y: np.ndarray | None  # type: ignore[misc]
    classes: list[str] | None  # type: ignore[misc]
    feature_names: list[str]  # type: ignore[misc]
    schema: Json = dataclasses.field(repr=False)  # type: ignore[misc]
    missing_cells: int  # type: ignore[misc]
    kept: dict[str, list[str]] = dataclasses.field(default_factory=dict, repr=False)
    _ignored: tuple[Ignored, ...] = dataclasses.field(default=(), repr=False)
    # A few cells as they were written, by the position of their column.
    _examples: dict[int, list[str]] = dataclasses.field(default_factory=dict, repr=False)

    def __len__(self) -> int:
        return int(vars(self)["x"].shape[0])


def in_pieces(x: Table | Coded, outputs: int = 1) -> Iterator[np.ndarray]:
    """The rows of `x`, so that a piece and its `outputs` a row take a few megabytes."""
    stored = vars(x)["x"] if isinstance(x, Table) else x
    rows, features = stored.shape
    size = 1 << (2**21 // max(1, features, outputs) or 1).bit_length() - 1
    return (stored[start : start + size] for start in range(0, rows, size))


def coded(table: Table) -> Coded:
    if isinstance(stored := vars(table)["x"], Coded):
        return stored
    columns = []
    for entry, _, wide, _ in spans(table.schema):
        part = np.asarray(stored[:, wide], float)
        if entry["categories"] is not None:
            part = ((part * np.arange(1, part.shape[1] + 1)).sum(axis=1) - 1)[:, None]
        columns.append(part)
    return Coded(np.hstack(columns), table.schema)
