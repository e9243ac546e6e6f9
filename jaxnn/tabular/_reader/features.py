"""Maps the columns of a table to the columns of its feature matrix.

A table's schema is a JSON dict whose `"columns"` list has one entry per feature column. An entry
has a `"name"`, a `"position"` in the file and `"categories"` (None unless the column is text). The
entry of a date column also lists the names of its features under `"date"`.

Features have two layouts. In the one-hot layout, which is that of `Table.x`, a text column has one
0/1 feature per category. In the compact layout it has a single feature, the category's index.
"""

from typing import Literal, NamedTuple

import numpy as np

from jaxnn._core.types import Json

ColumnKind = Literal["number", "text", "date"]
MAX_ONE_HOT_CELLS = 2**30  # The most matrix elements that one-hot encoding may add.


def get_kind(entry: Json) -> ColumnKind:
    """Returns the kind of the feature column that a schema entry describes."""
    if entry["categories"] is not None:
        return "text"
    return "date" if "date" in entry else "number"


class ColumnSpan(NamedTuple):
    """The location of one table column's features in each of the two layouts."""

    entry: Json  # The column's entry in the schema.
    name: str
    one_hot: slice
    compact: slice


def get_spans(schema: Json) -> list[ColumnSpan]:
    """Returns the span of each feature column of a schema."""
    spans = []
    one_hot = compact = slice(0, 0)
    for entry in schema["columns"]:
        compact_width = len(entry["date"]) if "date" in entry else 1
        one_hot_width = compact_width if entry["categories"] is None else len(entry["categories"])
        one_hot = slice(one_hot.stop, one_hot.stop + one_hot_width)
        compact = slice(compact.stop, compact.stop + compact_width)
        name = entry["name"] or f"column {entry['position']}"
        spans.append(ColumnSpan(entry, name, one_hot, compact))
    return spans


def get_feature_names(schema: Json) -> list[str]:
    """Returns a name for each feature of the one-hot layout."""
    names: list[str] = []
    for entry, name, _, _ in get_spans(schema):
        if entry["categories"] is not None:
            names += [f"{name}={category}" for category in entry["categories"]]
        elif "date" in entry:
            names += [f"{name} ({feature})" for feature in entry["date"]]
        else:
            names.append(name)
    return names


class CompactFeatures:
    """A feature matrix that is stored in the compact layout, and one-hot encoded when sliced.

    Attributes:
        values: The compact matrix. A category's index is NaN if the cell is missing, and -1 if
            the schema does not have the category.
        shape: The shape of the one-hot matrix.
    """

    def __init__(self, values: np.ndarray, schema: Json) -> None:
        self.values = values
        self.schema = schema
        self.spans = get_spans(schema)
        self.shape = len(values), self.spans[-1].one_hot.stop

    def take(self, rows: np.ndarray) -> "CompactFeatures":
        """Returns the given rows, still in the compact layout."""
        return CompactFeatures(self.values[rows], self.schema)

    def blank(self, columns: slice | list[int]) -> "CompactFeatures":
        """Returns a copy with NaN in these columns of `values`, which training then leaves out."""
        values = self.values.copy()
        values[:, columns] = np.nan
        return CompactFeatures(values, self.schema)

    def __getitem__(self, rows: slice) -> np.ndarray:
        """Returns the given rows in the one-hot layout."""
        values = self.values[rows]
        if all(span.entry["categories"] is None for span in self.spans):
            return values
        extra_cells = len(values) * (self.shape[1] - values.shape[1])
        if extra_cells > MAX_ONE_HOT_CELLS:
            raise ValueError(
                f"the 0/1 features of the categories would take {extra_cells:,} cells, and the "
                f"limit is {MAX_ONE_HOT_CELLS:,}. Use tabular.train, or name text columns in "
                "ignore= when reading the table."
            )
        x = np.empty((len(values), self.shape[1]))
        for entry, _, one_hot, compact in self.spans:
            column = values[:, compact]
            if entry["categories"] is None:
                x[:, one_hot] = column
            else:
                x[:, one_hot] = column == np.arange(len(entry["categories"]))
                x[np.isnan(column[:, 0]), one_hot] = np.nan
        return x
