"""Defines `tabular.inspect`, which shows how a table was read before any time goes to training."""

from __future__ import annotations

from typing import Any

import numpy as np

from jaxnn._core.types import Json
from jaxnn.tabular._reader.features import get_kind
from jaxnn.tabular._reader.table import Table, get_compact_features
from jaxnn.tabular._recipe.leakage import warn_of_ids_and_leaks
from jaxnn.tabular._recipe.rows import LabelledRows, RowValues, prepare_rows
from jaxnn.tabular._recipe.training import screen_rows


def inspect(
    table: Table,
    *,
    groups: RowValues | None = None,
    times: RowValues | None = None,
    random_folds: bool = False,
) -> list[dict[str, Any]]:
    """Describes how each column of a table was read.

    It also issues the warnings of `tabular.train`, such as for a column that looks like an id,
    without training anything.

    Args:
        table: A table from `read_table`. Without labels, there are no warnings.
        groups: The group of each row, of shape `(rows,)`, as in `tabular.train`.
        times: The date or time of each row, of shape `(rows,)`, as in `tabular.train`.
        random_folds: Whether to skip the search for groups of related rows and for drift over time,
            as in `tabular.train`.

    Returns:
        A dict for each feature column, and then one for the label if there is one. The keys are
        `"name"` (or the position, without a header), `"kind"` (`"number"`, `"text"` or `"date"`),
        `"examples"` (a few unparsed cells), `"missing"` (a count of cells), `"is_label"`, `"entry"`
        (the column's description in `table.schema`), `"features"` (how many features it gives the
        model) and `"left_out"` (why `tabular.train` does not use the column, or None).

    >>> import pyarrow
    >>> from jaxnn import read_table, tabular
    >>> rows = {"power": ["74 hp", "?", "90 hp"], "doors": [4, 4, 4], "sold": ["yes", "no", "no"]}
    >>> for column in tabular.inspect(read_table(pyarrow.table(rows))):
    ...     print(column["name"], column["kind"], column["missing"], column["left_out"])
    power number 1 None
    doors number 0 it is constant
    sold text 0 None
    """
    rows = None
    # Run the checks of `train` if there are labels. `prepare_rows` also raises for a non-`Table`.
    if not isinstance(table, Table) or table.y is not None:
        rows = screen_rows(prepare_rows(table, None, groups, times), random_folds)
        warn_of_ids_and_leaks(rows)
    return describe_columns(table, rows)


def describe_columns(table: Table, rows: LabelledRows | None) -> list[dict[str, Any]]:
    """Returns the result of `inspect`, given the rows that training uses."""
    features = get_compact_features(table)

    def describe(entry: Json, kind: str, **results: object) -> Json:
        name, examples = entry["name"] or entry["position"], table._examples.get(entry["position"])
        column = {"name": name, "kind": kind, "examples": examples or [], "entry": entry}
        return column | {"is_label": entry is table.schema["label"]} | results

    columns = []
    # `compact` is the slice of `features.values` that holds one column of the table.
    for entry, _, one_hot, compact in features.spans:
        missing = int(np.isnan(features.values[:, compact.start]).sum())
        used = (rows.features if rows else features).values[:, compact]
        reason = "it is constant" if (used == used[0]).all() else None
        if np.isnan(used).all():  # Training blanks the column that holds the groups.
            reason = "it is empty" if missing == len(table) else "it holds the groups"
        width, kind = 0 if reason else one_hot.stop - one_hot.start, get_kind(entry)
        columns.append(describe(entry, kind, missing=missing, features=width, left_out=reason))
    if label := table.schema["label"]:
        kind = "text" if table.classes else "number"
        columns.append(describe(label, kind, missing=0, features=0, left_out=None))
    return columns
