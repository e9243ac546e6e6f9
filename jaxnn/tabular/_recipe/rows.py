"""The rows of a table that count, with their weights, groups and times."""

from typing import NamedTuple

import numpy as np

from jaxnn._core import checks
from jaxnn._core.types import ArrayLike, Json, Unchecked
from jaxnn._data.splits import group_numbers
from jaxnn.tabular._reader.features import Coded, Ignored, Table, coded, kind_of
from jaxnn.tabular._reader.read import read_table


class Labelled(NamedTuple):
    features: Coded
    y: np.ndarray
    weights: np.ndarray
    groups: np.ndarray | None  # Numbered from 0.
    times: np.ndarray | None
    ignored: list[Ignored]
    found: tuple[Json, ...] = ()  # What gave it groups or times that the user did not.


def labelled(
    table: Table,
    weights: ArrayLike | None = None,
    groups: Unchecked = None,
    times: Unchecked = None,
) -> Labelled:
    if not isinstance(table, Table):
        raise TypeError(f"table must come from read_table, but got a {type(table).__name__}.")
    if table.y is None:
        raise ValueError("the table has no label column. Read it with one, through label=.")
    features, y = coded(table), np.asarray(table.y)
    count = len(features.values)
    checks.shape("the table's y", y.shape, (count,) if table.classes else (count, 1))
    given = np.ones(count) if weights is None else np.asarray(weights, float)
    checks.shape("weights", given.shape, (count,))
    if (bad := ~((given >= 0) & (given < np.inf))).any():
        raise ValueError(f"weights[{bad.argmax()}] must be finite and at least 0.")
    if not given.any():
        raise ValueError("all weights are zero, so no row is left.")
    live = slice(None) if given.all() else given > 0
    values, y = features.values[live], y[live]
    if not (np.isin(y, range(len(table.classes))) if table.classes else np.isfinite(y)).all():
        raise ValueError("the table's y has a label that is not finite, or is none of its classes.")
    if groups is not None:
        numbers = _as_groups(groups, count)[live]
        values = _without_column(Coded(values, table.schema), np.asarray(groups)[live])
        groups = np.unique(numbers, return_inverse=True)[1]
    return Labelled(
        Coded(values, table.schema),
        y.astype(np.int32 if table.classes else float),
        given[live] / given.max(),
        groups,
        None if times is None else _as_times(times, count)[live],
        [
            column._replace(values=column.values[live])
            for column in table._ignored
            if len(column.values) == count
        ],
    )


def _as_groups(groups: Unchecked, rows: int) -> np.ndarray:
    if isinstance(groups, str):
        raise TypeError(
            f"groups needs a value for each row. Read the table with keep=[{groups!r}], and pass "
            f"table.kept[{groups!r}]."
        )
    numbers = group_numbers(groups, rows)
    if np.asarray(groups).dtype.kind in "OU" and (empty := np.asarray(groups) == "").any():
        raise ValueError(f"data row {empty.argmax() + 1} has no group, but every row needs one.")
    return numbers


def _without_column(features: Coded, groups: np.ndarray) -> np.ndarray:
    """The features, with any column that holds these very groups made empty."""
    distinct, first_rows, numbers = np.unique(
        groups.astype(str), return_index=True, return_inverse=True
    )
    values = features.values
    for entry, _, _, place in features.spans:
        column = features.values[:, place.start]
        if kind_of(entry) == "date" or not np.array_equal(column[first_rows][numbers], column):
            continue
        if kind_of(entry) == "text":
            names = [entry["categories"][int(code)] for code in column[first_rows]]
        else:
            names = [f"{value:.17g}" for value in column[first_rows]]
        if list(map(_plain, names)) == list(map(_plain, distinct.tolist())):
            values = values.copy()
            values[:, place] = np.nan
    return values


def _plain(name: str) -> str | float:
    """So that the group `007` is the feature's 7.0."""
    try:
        return float(name)
    except ValueError:
        return name.strip()


def _as_times(times: Unchecked, rows: int) -> np.ndarray:
    values = np.asarray(times)
    if values.shape != (rows,):
        raise ValueError(
            f"times needs one value for each of the {rows} rows, but has shape {values.shape}."
        )
    if values.dtype.kind not in "fiumM":  # Text is read as a table's column would be.
        import pyarrow

        texts = [None if value is None or value != value else str(value) for value in values]
        column = coded(
            read_table(pyarrow.table({"times": pyarrow.array(texts, "string")}), label=None)
        )
        if kind_of(column.spans[0].entry) == "text":
            raise ValueError(f"times must be dates or numbers, but the first is {texts[0]!r}.")
        values = column.values[:, 0]
    if (missing := values != values).any():
        raise ValueError(f"data row {missing.argmax() + 1} has no time, but every row needs one.")
    return values
