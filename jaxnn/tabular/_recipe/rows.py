"""Validates a table's labels and per-row arguments, and drops the rows of weight 0."""

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
import numpy.typing as npt

from jaxnn._core import checks
from jaxnn._core.types import Json
from jaxnn._data.splits import group_numbers
from jaxnn.tabular._reader.features import CompactFeatures, get_kind
from jaxnn.tabular._reader.read import read_table
from jaxnn.tabular._reader.table import IgnoredColumn, Table, get_compact_features

# One value per row: an array, a list or a column of a data frame.
RowValues: TypeAlias = npt.ArrayLike | Sequence[object]


class LabelledRows(NamedTuple):
    """The validated rows of a table that have nonzero weight.

    Attributes:
        features: The features. A text column is compact: a category index, not a one-hot vector.
        y: Class indices of shape `(rows,)`, or regression targets of shape `(rows, 1)`.
        weights: Sample weights, scaled to a maximum of 1.
        groups: Each row's group, numbered from 0, or None.
        times: Each row's date or time, or None.
        ignored: The columns in `read_table`'s `ignore` option, which may reveal groups of related
            rows, or drift (a change of the data over time).
        findings: Descriptions of any groups or drift that jaxnn detected by itself.
    """

    features: CompactFeatures
    y: np.ndarray
    weights: np.ndarray
    groups: np.ndarray | None
    times: np.ndarray | None
    ignored: list[IgnoredColumn]
    findings: tuple[Json, ...] = ()


def prepare_rows(
    table: Table,
    weights: RowValues | None = None,
    groups: RowValues | None = None,
    times: RowValues | None = None,
) -> LabelledRows:
    """Checks these arguments of `tabular.train`, and returns the rows with nonzero weight."""
    if not isinstance(table, Table):
        raise TypeError(f"table must come from read_table, but got a {type(table).__name__}.")
    if table.y is None:
        raise ValueError("the table has no label column. Pass label= to read_table.")
    features, y = get_compact_features(table), np.asarray(table.y)
    num_rows = len(features.values)
    checks.shape("the table's y", y.shape, (num_rows,) if table.classes else (num_rows, 1))
    row_weights = _check_weights(weights, num_rows)
    keep = slice(None) if row_weights.all() else row_weights > 0  # A slice avoids a copy.
    values, y = features.values[keep], y[keep]
    is_valid_label = np.isin(y, range(len(table.classes))) if table.classes else np.isfinite(y)
    if not is_valid_label.all():
        raise ValueError("the table's y has a label that is not finite, or is not a class index.")
    features, group_ids = CompactFeatures(values, table.schema), None
    if groups is not None:
        group_ids = np.unique(_check_groups(groups, num_rows)[keep], return_inverse=True)[1]
        features = _blank_group_column(features, np.asarray(groups)[keep])
    return LabelledRows(
        features=features,
        y=y.astype(np.int32 if table.classes else float),
        weights=row_weights[keep] / row_weights.max(),
        groups=group_ids,
        times=None if times is None else _check_times(times, num_rows)[keep],
        ignored=[
            column._replace(values=column.values[keep])
            for column in table._ignored
            if len(column.values) == num_rows  # The user may have replaced the table's rows.
        ],
    )


def _check_weights(weights: RowValues | None, num_rows: int) -> np.ndarray:
    values = np.ones(num_rows) if weights is None else np.asarray(weights, float)
    checks.shape("weights", values.shape, (num_rows,))
    is_bad = ~((values >= 0) & (values < np.inf))
    if is_bad.any():
        raise ValueError(f"weights[{is_bad.argmax()}] must be finite and at least 0.")
    if not values.any():
        raise ValueError("all weights are zero, so no row is left.")
    return values


def _check_groups(groups: RowValues, num_rows: int) -> np.ndarray:
    """Returns an integer id for each row's group, and raises if a row has no group."""
    if isinstance(groups, str):
        raise TypeError(
            f"groups= needs a value for each row. Read the table with keep=[{groups!r}], and pass "
            f"table.kept[{groups!r}]."
        )
    ids = group_numbers(groups, num_rows)
    values = np.asarray(groups)
    if values.dtype.kind in "OU" and (is_empty := values == "").any():
        raise ValueError(f"data row {is_empty.argmax() + 1} has no group, but every row needs one.")
    return ids


def _blank_group_column(features: CompactFeatures, groups: np.ndarray) -> CompactFeatures:
    """Returns the features, with NaN in any column that holds the same values as `groups`."""
    group_names, first_rows, group_ids = np.unique(
        groups.astype(str), return_index=True, return_inverse=True
    )
    # `entry` describes a table column, and `compact` is the slice of `values` that holds it.
    for entry, _, _, compact in features.spans:
        column = features.values[:, compact.start]
        value_per_group = column[first_rows]
        if get_kind(entry) == "date" or not np.array_equal(value_per_group[group_ids], column):
            continue
        if get_kind(entry) == "text":
            names = [entry["categories"][int(index)] for index in value_per_group]
        else:
            names = [f"{value:.17g}" for value in value_per_group]
        if list(map(_normalize_name, names)) == list(map(_normalize_name, group_names.tolist())):
            features = features.blank(compact)
    return features


def _normalize_name(name: str) -> str | float:
    """Converts a numeric name to a float, so that the group `007` matches the feature value 7.0."""
    try:
        return float(name)
    except ValueError:
        return name.strip()


def _check_times(times: RowValues, num_rows: int) -> np.ndarray:
    """Returns the times as sortable numbers or datetimes, and raises if a row has no time."""
    values = np.asarray(times)
    if values.shape != (num_rows,):
        raise ValueError(
            f"times= needs one value for each of the {num_rows} rows, but has shape {values.shape}."
        )
    if values.dtype.kind not in "fiumM":  # Parse strings and objects as a column of a table.
        import pyarrow

        # `value != value` detects NaN.
        texts = [None if value is None or value != value else str(value) for value in values]
        table = read_table(pyarrow.table({"times": pyarrow.array(texts, "string")}), label=None)
        features = get_compact_features(table)
        if get_kind(features.spans[0].entry) == "text":
            raise ValueError(f"times must be dates or numbers, but the first is {texts[0]!r}.")
        values = features.values[:, 0]
    is_missing = values != values  # NaN or NaT.
    if is_missing.any():
        row = is_missing.argmax() + 1
        raise ValueError(f"data row {row} has no time, but every row needs one.")
    return values
