"""Warns about feature columns that would mislead a model: ids, and columns that leak the label."""

import re

import numpy as np

from jaxnn._core import checks
from jaxnn.tabular._reader.cells import quote_cell
from jaxnn.tabular._reader.features import get_kind
from jaxnn.tabular._recipe.dependence import holds_years
from jaxnn.tabular._recipe.rows import LabelledRows

# Matches column names such as "id", "row_no" and "userId".
_ID_NAME = re.compile(r"(?:^|[\W_])(?i:id|no|nr|key|index|row|rownames|number)\W*$|[a-z]I[dD]$")
_MIN_ROWS = 20
_MAX_SAMPLE_ROWS = 100_000


def warn_of_ids_and_leaks(table: LabelledRows) -> None:
    """Checks each feature column against the labels."""
    features, y = table.features, table.y
    is_classification = y.ndim == 1
    rows = np.random.default_rng(0).permutation(len(y))[:_MAX_SAMPLE_ROWS]
    # Regression targets are replaced by their ranks.
    labels = y[rows] if is_classification else np.searchsorted(np.sort(y[rows, 0]), y[rows, 0])
    advice = "name it in the option ignore."
    # `entry` describes a table column, and `compact` is the slice of `values` that holds it.
    for entry, name, _, compact in features.spans:
        column = features.values[:, compact.start]
        if np.isnan(column).all() or len(y) < _MIN_ROWS:
            continue
        title = f"the column {quote_cell(name)}" if entry["name"] else name  # Such as "column 3".
        if table.times is not None and _follows_times(column, get_kind(entry), table.times):
            column = np.isnan(column) * 1.0  # The folds allow for drift, but not for telling gaps.
        if get_kind(entry) == "number" and _looks_like_id(column, entry["name"]):
            checks.warn(f"{title} looks like an id. If it is one, {advice}")
        elif _determines_label(column[rows], labels, is_classification=is_classification):
            checks.warn(
                f"{title} alone all but gives the label, so it may leak it. If "
                f"it will not be known when you predict, {advice}"
            )


def _follows_times(column: np.ndarray, kind: str, times: np.ndarray) -> bool:
    """Returns whether a column holds the rows' times, or dates or years that move with them."""
    values, times = column[~np.isnan(column)], times[~np.isnan(column)].astype(float)
    if (kind == "date" or holds_years(values)) and np.ptp(values) and np.ptp(times):
        return bool(np.corrcoef(values, times)[0, 1] > 0.8)
    return np.array_equal(values, times)


def _looks_like_id(column: np.ndarray, name: str | None) -> bool:
    """Returns whether a column has nearly unique integers, and one further sign of being an id."""
    distinct = np.unique(column)
    if (column != column.round()).any() or len(distinct) < 0.9 * len(column):
        return False
    is_counter = np.ptp(column) < 1.5 * len(column) or (np.diff(column) > 0).all()
    has_fixed_digits = len(f"{distinct[0]:.0f}") == len(f"{distinct[-1]:.0f}")
    is_serial_number = distinct[0] >= 10_000 and (not name or has_fixed_digits)
    return bool(is_counter or is_serial_number or _ID_NAME.search(name or ""))


def _determines_label(column: np.ndarray, y: np.ndarray, *, is_classification: bool) -> bool:
    """Returns whether labels that are adjacent in `column` order differ far less than by chance."""
    order = np.argsort(column, kind="stable")
    label_diffs = np.diff(y[order]).astype(float)
    is_tie = np.diff(column[order]) == 0
    is_discrete = is_tie.mean() > 0.75
    if is_discrete:  # The values' order may mean nothing, so compare only rows of equal value.
        label_diffs = label_diffs[is_tie]
    if not is_classification:
        return bool(np.mean(label_diffs**2) < 0.02 * y.var())
    prior = np.bincount(y) / len(y)
    # Even a perfect predictor changes the label once between each class and the next.
    unavoidable_changes = 0 if is_discrete else np.count_nonzero(prior) - 1
    extra_changes = np.count_nonzero(label_diffs) - unavoidable_changes
    changes_by_chance = len(label_diffs) * (1 - prior @ prior)  # As between random labels.
    has_enough_data = changes_by_chance > 4 * unavoidable_changes + 8
    return bool(has_enough_data and extra_changes < 0.02 * changes_by_chance)
