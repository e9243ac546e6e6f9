"""Defines `tabular.inspect`, which shows how a table was read before any time goes to training."""

from __future__ import annotations

from typing import Any

import numpy as np

from jaxnn._core.types import Json
from jaxnn.tabular._reader.features import get_kind
from jaxnn.tabular._reader.table import Table, get_compact_features
from jaxnn.tabular._recipe.leakage import warn_of_ids_and_leaks
from jaxnn.tabular._recipe.rows import RowValues, prepare_rows
from jaxnn.tabular._recipe.training import screen_rows


def inspect(
    table: Table,
    *,
    groups: RowValues | None = None,
    times: RowValues | None = None,
    random_folds: bool = False,
) -> list[dict[str, Any]]:
    """Describes how each column was read, and issues the warnings of `train` without training.

    Args:
        table: A table from `read_table`. Without labels, there are no warnings.
        groups: The group of each row, of shape `(rows,)`, as in `train`.
        times: The date or time of each row, of shape `(rows,)`, as in `train`.
        random_folds: Whether to skip the search for groups of related rows and for drift over time,
            as in `train`.

    Returns:
        A dict for each feature column, and then one for the label if there is one. The keys are
        `"name"` (or the position, without a header), `"kind"` (`"number"`, `"text"` or `"date"`),
        `"examples"` (a few unparsed cells), `"missing"` (the number of missing cells), `"is_label"`
        and `"entry"` (the column's description in `table.schema`).
    """
    # Run the checks of `train` if there are labels. `prepare_rows` also raises for a non-`Table`.
    if not isinstance(table, Table) or table.y is not None:
        rows = screen_rows(
            prepare_rows(table, weights=None, groups=groups, times=times), random_folds
        )
        warn_of_ids_and_leaks(rows.features, rows.y)

    def describe(entry: Json, kind: str, num_missing: int) -> dict[str, Any]:
        return {
            "name": entry["name"] or entry["position"],
            "kind": kind,
            "examples": table._examples.get(entry["position"], []),
            "missing": num_missing,
            "is_label": "classes" in entry,  # Only the label's entry has this key.
            "entry": entry,
        }

    features = get_compact_features(table)
    missing_counts = np.isnan(features.values).sum(axis=0).tolist()
    # `span.compact` is the slice of `features.values` that holds one column of the table.
    columns = [
        describe(span.entry, get_kind(span.entry), missing_counts[span.compact.start])
        for span in features.spans
    ]
    if label := table.schema["label"]:
        columns.append(describe(label, "text" if table.classes else "number", num_missing=0))
    return columns
