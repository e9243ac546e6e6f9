"""Defines `Table`, the result of `read_table`.

One-hot encoding a text column can take a great deal of memory. So a table stores its features as
`CompactFeatures`, with one category index per text column, until the user reads `Table.x`.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from jaxnn._core.types import MaybeNone
from jaxnn._model.fields import hide_private_fields
from jaxnn.tabular._reader.features import CompactFeatures, get_spans


class IgnoredColumn(NamedTuple):
    """A column that is not a feature, but may reveal related rows or a drift over time.

    `values` has one number per row: days since 1970 if `is_date`, and otherwise a number that
    identifies the cell's text.
    """

    name: str
    values: np.ndarray
    is_date: bool


class _LazyOneHot:
    """The descriptor of `Table.x`, which expands `CompactFeatures` to an array on first access."""

    def __set__(self, table: object, value: np.ndarray | CompactFeatures) -> None:
        vars(table)["x"] = value

    def __get__(self, table: object, owner: object = None) -> np.ndarray:
        if table is None:  # `dataclass` reads the class attribute to look for a default.
            raise AttributeError("x has no default")
        stored = vars(table)["x"]
        if isinstance(stored, CompactFeatures):
            stored = vars(table)["x"] = stored[:]
        return stored


@hide_private_fields
@dataclasses.dataclass(frozen=True, eq=False)
class Table:
    """The features and labels that `read_table` returns.

    A numeric column becomes one feature. A text column is one-hot encoded, which gives a feature of
    0 or 1 for each category. `len(table)` is the number of rows.

    Args:
        x: Float64 features of shape `(rows, features)`, NaN where missing. The one-hot features of
            text columns take up memory only once you access `x`. The functions of `tabular` never
            do.
        y: Int32 indices into `classes` of shape `(rows,)`, float64 regression targets of shape
            `(rows, 1)`, or None if no labels were read.
        classes: The class names, in numeric order if all are numbers. None for regression.
        feature_names: A name for each column of `x`. A one-hot feature is named `column=category`.
        schema: JSON data that describes the columns. Pass it to `read_table` to read another file
            into the same features.
        missing_cells: The number of missing cells in the feature columns.
        kept: The unparsed cells of each column that `read_table(keep=...)` named, by column name.

    >>> import pyarrow
    >>> from jaxnn import read_table
    >>> columns = {"size": [1, 7], "color": ["red", "blue"], "kind": ["cat", "dog"]}
    >>> table = read_table(pyarrow.table(columns))
    >>> table.feature_names
    ['size', 'color=blue', 'color=red']
    >>> table.x.tolist()
    [[1.0, 0.0, 1.0], [7.0, 1.0, 0.0]]
    >>> table.y.tolist(), table.classes
    ([0, 1], ['cat', 'dog'])
    """

    x: np.ndarray
    y: np.ndarray | MaybeNone
    classes: list[str] | MaybeNone
    feature_names: list[str]
    schema: dict[str, Any] = dataclasses.field(repr=False)
    missing_cells: int
    kept: dict[str, list[str]] = dataclasses.field(default_factory=dict, repr=False)
    _ignored: tuple[IgnoredColumn, ...] = dataclasses.field(default=(), repr=False)
    # A few unparsed cells of each column, by the column's position.
    _examples: dict[int, list[str]] = dataclasses.field(default_factory=dict, repr=False)

    if not TYPE_CHECKING:  # A type checker would take the descriptor for a default value.
        x = _LazyOneHot()

    def __len__(self) -> int:
        return int(vars(self)["x"].shape[0])


def iter_pieces(x: Table | CompactFeatures, outputs_per_row: int = 1) -> Iterator[np.ndarray]:
    """Yields the one-hot features in pieces of consecutive rows.

    Each piece, and the model's outputs for it, takes a few megabytes.
    """
    stored = vars(x)["x"] if isinstance(x, Table) else x
    num_rows, num_features = stored.shape
    max_rows = max(1, 2**21 // max(1, num_features, outputs_per_row))
    size = 1 << (max_rows.bit_length() - 1)  # Rounded down to a power of two.
    return (stored[start : start + size] for start in range(0, num_rows, size))


def get_compact_features(table: Table) -> CompactFeatures:
    """Returns a table's compact features, and undoes the one-hot encoding if `x` has been read."""
    stored = vars(table)["x"]
    if isinstance(stored, CompactFeatures):
        return stored
    columns = []
    # `entry` describes a table column, and `one_hot` is the slice of `x` that holds its features.
    for entry, _, one_hot, _ in get_spans(table.schema):
        column = np.asarray(stored[:, one_hot], float)
        if entry["categories"] is not None:
            # The index of the 1 in each row, or -1 if the row is all zeros.
            column = ((column * np.arange(1, column.shape[1] + 1)).sum(axis=1) - 1)[:, None]
        columns.append(column)
    return CompactFeatures(np.hstack(columns), table.schema)
