"""Detects rows that are not independent, for which random cross-validation would be optimistic.

Rows may be grouped by a column such as the patient, by being near duplicates, or by period of time.
To test a grouping, a cheap model predicts each row's label from the rows of the other groups. If
its residuals are strongly correlated within groups, then a row's group carries information that the
features do not, and the folds must keep each group together or follow the order in time.

`features.spans` describes each table column: `entry` is its item in the schema, and `compact` is
its slice of `features.values`, where a text column is a single category index.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Literal, NamedTuple

import numpy as np

from jaxnn._core import checks
from jaxnn.tabular._reader.cells import quote_cell
from jaxnn.tabular._reader.features import CompactFeatures, get_kind
from jaxnn.tabular._reader.table import IgnoredColumn
from jaxnn.tabular._recipe.duplicates import group_near_duplicates
from jaxnn.tabular._recipe.folds import NUM_FOLDS
from jaxnn.tabular._recipe.rows import LabelledRows

_MIN_ROWS = 40
_MIN_GROUPS = 10
_MAX_GROUPINGS_TESTED = 6
_MAX_SAMPLE_ROWS = 2000
_MAX_CATEGORIES = 20
_MAX_FEATURES = 200
_NUM_NEIGHBORS = 10
# The fraction of the residual variance that a grouping must explain, by `_Grouping.source`. The bar
# is higher for a feature, whose categories are expected to matter, and for a year, which may be a
# year of birth.
_MIN_CORRELATION = {"ignored": 0.2, "feature": 0.5, "duplicates": 0.3, "date": 0.08, "year": 0.3}


class _Grouping(NamedTuple):
    """One way to divide the rows into groups, which is to be tested.

    Attributes:
        name: The column that defines the groups, or None for near duplicates.
        source: Where the groups come from. "ignored" is a column in `read_table`'s `ignore` option.
        group_of_row: A number per row, or NaN for a row that has no group.
        excluded_features: The indices of the features that the cheap model must not use.
        times: The time of each row, if the groups are periods of time.
    """

    name: str | None
    source: Literal["ignored", "feature", "duplicates", "date", "year"]
    group_of_row: np.ndarray
    excluded_features: Sequence[int]
    times: np.ndarray | None = None


def detect_dependence(rows: LabelledRows) -> LabelledRows:
    """Returns `rows` with any detected groups and times filled in, and warns about each."""
    # A user who gives times has asked to be scored on later rows, even of the same groups.
    if len(rows.y) < _MIN_ROWS or rows.times is not None:
        return rows
    by_period = list(_group_by_period(rows.features, rows.ignored))
    if rows.groups is None:
        time_columns = {grouping.name for grouping in by_period}
        by_value = _group_by_value(rows.features, rows.ignored)
        if clusters := _find_strongest((g for g in by_value if g.name not in time_columns), rows):
            rows = _set_groups(rows, *clusters)
    if drift := _find_strongest(by_period, rows):
        rows = _set_times(rows, *drift)
    if rows.groups is None and rows.times is None:
        duplicates = _find_strongest(_group_by_duplicates(rows.features), rows)
        rows = _set_groups(rows, *duplicates) if duplicates else rows
    for finding in rows.findings:
        checks.warn(
            f"{finding['text']} If you will predict more rows among these very ones, set the "
            "option random_folds."
        )
    return rows


def _set_groups(rows: LabelledRows, grouping: _Grouping, correlation: float) -> LabelledRows:
    """Returns `rows` with these groups, and with the feature that defines them set to NaN.

    A row that has no group becomes a group of its own.
    """
    groups = np.unique(grouping.group_of_row, return_inverse=True, equal_nan=False)[1]
    if grouping.name is None:
        kind = "copies"
        text = "Many rows are near copies of others, with labels alike, so those stay in one fold."
    else:
        kind = "groups"
        text = (
            f"The rows cluster by the column {quote_cell(grouping.name)}: a row's own group "
            f"explains {correlation:.0%} of what the others cannot. So that column is no feature, "
            "and the metrics are for new groups."
        )
        columns = [span.compact.start for span in rows.features.spans if span.name == grouping.name]
        rows = rows._replace(features=rows.features.blank(columns))
    # In a finding, "share" is the fraction of the residual variance that the grouping explains.
    finding = {"kind": kind, "column": grouping.name, "share": correlation, "text": text}
    return rows._replace(groups=groups, findings=(finding,))


def _set_times(rows: LabelledRows, grouping: _Grouping, correlation: float) -> LabelledRows:
    """Returns `rows` with these times. A missing time becomes the earliest, which is not scored."""
    assert grouping.times is not None and grouping.name is not None
    text = (
        f"The label drifts along the column {quote_cell(grouping.name)}: a row's neighbors in time "
        f"explain {correlation:.0%} of what the others cannot. So the metrics are for later rows."
    )
    finding = {"kind": "drift", "column": grouping.name, "share": correlation, "text": text}
    times = np.nan_to_num(grouping.times, nan=np.nanmin(grouping.times))
    return rows._replace(times=times, findings=(*rows.findings, finding))


def _group_by_duplicates(features: CompactFeatures) -> Iterator[_Grouping]:
    columns = features.values[:, :_MAX_FEATURES].T
    quantiles = (_ranks(np.nan_to_num(column, nan=-np.inf)) / len(column) for column in columns)
    varying = [np.float32(column) for column in quantiles if np.ptp(column)]
    if varying and (groups := group_near_duplicates(np.column_stack(varying))) is not None:
        groups = np.where(np.bincount(groups)[groups] > 1, groups, np.nan)  # Not a row on its own.
        yield _Grouping(None, "duplicates", groups, excluded_features=())


def _group_by_value(
    features: CompactFeatures, ignored: Sequence[IgnoredColumn]
) -> Iterator[_Grouping]:
    """Yields a grouping for each ignored column, text column and integer column."""
    for column in ignored:
        if not column.is_date:
            yield _Grouping(column.name, "ignored", column.values, excluded_features=())
    for entry, name, _, compact in features.spans:
        values, kind = features.values[:, compact.start], get_kind(entry)
        if kind == "text":
            yield _Grouping(name, "feature", values, excluded_features=[compact.start])
        elif kind != "date" and not (values % 1 > 0).any():
            # Integers may be ids. The cheap model keeps them as a feature, so that a dose or an
            # age, whose effect follows from its magnitude, leaves no correlated residuals.
            yield _Grouping(name, "feature", values, excluded_features=())


def holds_years(values: np.ndarray) -> bool:
    return bool(1900 <= np.fmin.reduce(values) < np.fmax.reduce(values) <= 2100)


def _group_by_period(
    features: CompactFeatures, ignored: Sequence[IgnoredColumn]
) -> Iterator[_Grouping]:
    """Yields two groupings, into long and short periods, for each column of dates or years."""
    # Each item is `(name, times, is_date, excluded_features)`.
    columns = [(c.name, c.values, c.is_date, list[int]()) for c in ignored]
    for entry, name, _, compact in features.spans:
        first = compact.start
        values = features.values[:, first]
        if "date" in entry and entry["date"][0] == "days":  # A date, not only a time of day.
            # The next two features encode the season, which within two years reveals the date.
            is_short = np.fmax.reduce(values) - np.fmin.reduce(values) < 730
            excluded = [first, first + 1, first + 2] if is_short else [first]
            columns.append((name, values, True, excluded))
        elif get_kind(entry) == "number":
            columns.append((name, values, False, [first]))
    for name, times, is_date, excluded in columns:
        if is_date or holds_years(times):
            # Long periods reveal trends, and short ones reveal brief episodes.
            for rows_per_period in (len(times) / 20, min(len(times) / 20, 48)):
                periods = _ranks(times) // max(rows_per_period, 3)
                yield _Grouping(name, "date" if is_date else "year", periods, excluded, times)


def _find_strongest(
    groupings: Iterable[_Grouping], rows: LabelledRows
) -> tuple[_Grouping, float] | None:
    """Returns the strongest significant grouping and its residual correlation, or None.

    A column that the user ignored takes precedence over the features.
    """
    is_regression = rows.y.ndim == 2
    targets = _ranks(rows.y[:, 0])[:, None] if is_regression else _one_hot(rows.y)
    samples = [
        (grouping, *_sample_groups(_keep_one_row_per_group(grouping.group_of_row, rows.groups)))
        for grouping in groupings
    ]
    # The correlation of the labels themselves shows which groupings are worth fitting a model for.
    label_correlations = [
        _intraclass_correlation(targets[sample], groups, grouping)
        for grouping, sample, groups in samples
    ]
    significant = []
    for i in np.argsort(np.negative(label_correlations), kind="stable")[:_MAX_GROUPINGS_TESTED]:
        grouping, sample, groups = samples[i]
        if len(sample) < _MIN_ROWS / 2 or not (label_correlations[i] or grouping.source == "date"):
            continue
        x = _design_matrix(rows.features, sample, grouping.excluded_features)
        residuals = _out_of_group_residuals(x, targets[sample], groups)
        correlation = _intraclass_correlation(residuals, groups, grouping)
        # Tightly clustered classes look like duplicates, but leave tiny residuals. So duplicates
        # must also explain 3% of the total variance of the labels.
        grouped_fraction = np.mean(~np.isnan(grouping.group_of_row))
        explained = correlation * residuals.var(axis=0).sum() * grouped_fraction
        if grouping.source == "duplicates" and explained < 0.03 * targets.var(axis=0).sum():
            continue
        if correlation > _MIN_CORRELATION[grouping.source]:
            significant.append((grouping, correlation))
    return max(significant, key=lambda pair: (pair[0].source == "ignored", pair[1]), default=None)


def _keep_one_row_per_group(periods: np.ndarray, groups: np.ndarray | None) -> np.ndarray:
    """Returns each row's period, but NaN for all except one row per known group and period.

    Otherwise the similar rows of a known group, such as one patient, would look like drift.
    """
    if groups is None:
        return periods
    pair_ids = np.nan_to_num(periods, nan=-1) * len(groups) + groups
    first_rows = np.unique(pair_ids, return_index=True)[1]
    return np.where(np.isin(np.arange(len(groups)), first_rows), periods, np.nan)


def _sample_groups(group_of_row: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns a sample of row indices from a limited number of groups, and their group numbers."""
    rng = np.random.default_rng(0)
    rows = rng.permutation(np.flatnonzero(~np.isnan(group_of_row)))
    distinct, groups = np.unique(group_of_row[rows], return_inverse=True)
    is_chosen = rng.permutation(len(distinct))[groups] < _MAX_SAMPLE_ROWS // 5
    if len(rows) > _MAX_SAMPLE_ROWS:
        rows = rows[is_chosen][:_MAX_SAMPLE_ROWS]
    return rows, np.unique(group_of_row[rows], return_inverse=True)[1]


def _intraclass_correlation(values: np.ndarray, groups: np.ndarray, grouping: _Grouping) -> float:
    """Estimates the fraction of the variance of `values` that lies between groups.

    Returns 0 if chance could explain the estimate, or if the groups are too few or too uneven.
    """
    sizes, num_rows = np.bincount(groups), len(groups)
    num_groups = len(sizes)
    min_groups = _MIN_GROUPS if grouping.times is None else NUM_FOLDS
    if (
        np.count_nonzero(sizes > 1) < min_groups
        or num_rows < 1.5 * num_groups
        or sizes.max() > num_rows / 4
    ):
        return 0.0
    # The mean squares of a one-way analysis of variance.
    means = np.column_stack([np.bincount(groups, column) / sizes for column in values.T])
    between = sizes @ np.square(means - values.mean(axis=0)).sum(axis=1) / (num_groups - 1)
    within = np.square(values - means[groups]).sum() / (num_rows - num_groups)
    standard_error = np.sqrt(2 / num_groups + 2 / (num_rows - num_groups))  # Of between / within.
    if between <= within * (1 + 6 * standard_error):
        return 0.0
    effective_size = (num_rows - sizes @ sizes / num_rows) / (num_groups - 1)
    return float((between - within) / (between + (effective_size - 1) * within))


def _ranks(values: np.ndarray) -> np.ndarray:
    """Returns the rank of each value. Ties get their average rank, and NaN stays NaN."""
    ordered = np.sort(values)
    ranks = (np.searchsorted(ordered, values) + np.searchsorted(ordered, values, "right")) / 2
    return np.where(np.isnan(values), np.nan, ranks)


def _one_hot(values: np.ndarray) -> np.ndarray:
    """Returns a 0/1 column for each of the most common values."""
    distinct, counts = np.unique(values, return_counts=True)
    return (values[:, None] == distinct[np.argsort(-counts)[:_MAX_CATEGORIES]]).astype(np.float32)


def _design_matrix(
    features: CompactFeatures, rows: np.ndarray, excluded: Sequence[int]
) -> np.ndarray:
    """Returns the cheap model's centered inputs: ranks of numbers, and one-hot categories."""
    columns = [np.zeros((len(rows), 1))]
    for entry, _, _, compact in features.spans[:_MAX_FEATURES]:
        for i in set(range(compact.start, compact.stop)) - set(excluded):
            values = np.nan_to_num(features.values[rows, i], nan=-np.inf)
            if get_kind(entry) == "text":
                columns.append(_one_hot(values) / 2)
            else:
                columns.append(_ranks(values)[:, None] / len(rows))
    x = np.hstack(columns)
    return x - x.mean(axis=0)


def _out_of_group_residuals(x: np.ndarray, targets: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Predicts each row from the other groups, and returns the residuals of the best cheap model.

    The models are a constant, ridge regression, nearest neighbors, and the mean of the last two.
    """
    targets = targets - targets.mean(axis=0)
    ridge = np.zeros(targets.shape)
    for fold in range(5):
        is_held_out = groups % 5 == fold
        train_x, train_targets = x[~is_held_out], targets[~is_held_out]
        gram = train_x.T @ train_x + np.eye(x.shape[1])
        ridge[is_held_out] = x[is_held_out] @ np.linalg.solve(gram, train_x.T @ train_targets)
    # For the neighbor search, weight each feature by its correlation with the targets.
    relevance = np.linalg.norm(x.T @ targets, axis=1) / (np.linalg.norm(x, axis=0) + 1e-9)
    x = x * np.sqrt(relevance)
    # Squared distances, up to a constant per row. A row's own group is excluded.
    distances = np.where(groups[:, None] == groups, np.inf, np.square(x).sum(axis=1) - 2 * x @ x.T)
    neighbors = np.argpartition(distances, _NUM_NEIGHBORS, axis=1)[:, :_NUM_NEIGHBORS]
    nearest = targets[neighbors].mean(axis=1)
    predictions = 0, ridge, nearest, (ridge + nearest) / 2
    return min((targets - prediction for prediction in predictions), key=np.linalg.norm)
