"""Finds rows that are not independent, for which random folds would flatter a model.

A quick model predicts each row from the rows of other groups. If its errors are much alike within
a group, then a row's own group tells what the features do not. A stretch of time is a group too.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jaxnn._core import checks
from jaxnn.tabular._reader.cells import quoted
from jaxnn.tabular._reader.features import Coded, Ignored, kind_of
from jaxnn.tabular._recipe.copies import groups_of_copies
from jaxnn.tabular._recipe.folds import RUNS
from jaxnn.tabular._recipe.rows import Labelled

_FEWEST_ROWS, _FEWEST_GROUPS, _MOST_TRIED = 40, 10, 6
_SAMPLE, _MOST_LEVELS, _MOST_FEATURES, _NEIGHBORS = 2000, 20, 200, 10
# The share of the errors' variance that the groups must explain. A feature's own categories are
# meant to explain some, and a year may be one of birth.
_ENOUGH = {"ignored": 0.2, "feature": 0.5, "copies": 0.3, "date": 0.08, "year": 0.3}
_YEARS = 1900, 2100


class _Grouping(NamedTuple):
    name: str | None
    kind: str
    of_row: np.ndarray  # NaN where the cell is missing.
    hidden: Sequence[int]  # The features that the quick model must not see.
    times: np.ndarray | None = None  # Those of which it has stretches.


def with_dependence(rows: Labelled) -> Labelled:
    """The rows with the groups and the times that they show, where none were given."""
    # With times, later rows of the same groups are what the user asked to be scored on.
    if len(rows.y) < _FEWEST_ROWS or rows.times is not None:
        return rows
    stretches = list(_by_stretch(rows.features, rows.ignored))
    clusters = None
    if rows.groups is None:
        columns = _by_value(rows.features, rows.ignored)
        times = {grouping.name for grouping in stretches}
        clusters = _strongest((each for each in columns if each.name not in times), rows)
    grouped = _with_groups(rows, *clusters) if clusters else rows
    if drift := _strongest(iter(stretches), grouped):
        rows = _with_times(grouped, *drift)
    elif grouped.groups is None and (copies := _strongest(_by_copies(rows.features), rows)):
        rows = _with_groups(rows, *copies)
    else:
        rows = grouped
    for finding in rows.found:
        checks.warn(
            f"{finding['text']} If you will predict more rows among these very ones, set the "
            "option random_folds."
        )
    return rows


def _with_groups(rows: Labelled, grouping: _Grouping, share: float) -> Labelled:
    """A row with no value is a group of its own."""
    groups = np.unique(grouping.of_row, return_inverse=True, equal_nan=False)[1]
    values = rows.features.values
    text = "Many rows are near copies of others, with labels alike, so those stay in one fold."
    if grouping.name is not None:
        text = (
            f"The rows cluster by the column {quoted(grouping.name)}: a row's own group explains "
            f"{share:.0%} of what the others cannot. So that column is no feature, and the figures "
            "are for new groups."
        )
        values = values.copy()
        values[:, [s.coded.start for s in rows.features.spans if s.name == grouping.name]] = np.nan
    kind = "copies" if grouping.name is None else "groups"
    finding = {"kind": kind, "column": grouping.name, "share": share, "text": text}
    features = Coded(values, rows.features.schema)
    return rows._replace(features=features, groups=groups, found=(finding,))


def _with_times(rows: Labelled, grouping: _Grouping, share: float) -> Labelled:
    """A row with no time counts among the first, which are never scored."""
    assert grouping.times is not None and grouping.name is not None
    text = (
        f"The label drifts along the column {quoted(grouping.name)}: a row's neighbors in time "
        f"explain {share:.0%} of what the others cannot. So the figures are for later rows."
    )
    finding = {"kind": "drift", "column": grouping.name, "share": share, "text": text}
    times = np.nan_to_num(grouping.times, nan=np.nanmin(grouping.times))
    return rows._replace(times=times, found=(*rows.found, finding))


def _by_copies(features: Coded) -> Iterator[_Grouping]:
    columns = features.values[:, :_MOST_FEATURES].T
    ranks = (_ranks(np.nan_to_num(column, nan=-np.inf)) / len(column) for column in columns)
    varying = [np.float32(column) for column in ranks if np.ptp(column)]
    if varying and (groups := groups_of_copies(np.column_stack(varying))) is not None:
        is_alone = np.bincount(groups)[groups] == 1
        yield _Grouping(None, "copies", np.where(is_alone, np.nan, groups), ())


def _by_value(features: Coded, ignored: Sequence[Ignored]) -> Iterator[_Grouping]:
    yield from (
        _Grouping(column.name, "ignored", column.values, ())
        for column in ignored
        if not column.is_date
    )
    for entry, name, _, place in features.spans:
        values, kind = features.values[:, place.start], kind_of(entry)
        if kind == "text":
            yield _Grouping(name, "feature", values, [place.start])
        elif kind != "date" and not (values % 1 > 0).any():
            # Whole numbers may be ids. The quick model sees them, so that a dose or an age, whose
            # effect follows from its size, leaves no errors that are alike.
            yield _Grouping(name, "feature", values, ())


def _by_stretch(features: Coded, ignored: Sequence[Ignored]) -> Iterator[_Grouping]:
    columns = [(c.name, c.values, c.is_date, list[int]()) for c in ignored]
    for entry, name, _, place in features.spans:
        values = features.values[:, place.start]
        if entry.get("date", [None])[0] == "days":
            # Within two years, the season is just another way to tell the date.
            is_short = np.fmax.reduce(values) - np.fmin.reduce(values) < 730
            columns.append((name, values, True, [place.start + i for i in range(1 + 2 * is_short)]))
        elif kind_of(entry) == "number":
            columns.append((name, values, False, [place.start]))
    for name, times, is_date, hidden in columns:
        if is_date or _YEARS[0] <= np.fmin.reduce(times) < np.fmax.reduce(times) <= _YEARS[1]:
            for rows in (len(times) / 20, min(len(times) / 20, 48)):  # Trends, and brief spells.
                stretches = _ranks(times) // max(rows, 3)
                yield _Grouping(name, "date" if is_date else "year", stretches, hidden, times)


def _strongest(groupings: Iterator[_Grouping], rows: Labelled) -> tuple[_Grouping, float] | None:
    targets = _ranks(rows.y[:, 0])[:, None] if rows.y.ndim == 2 else _indicators(rows.y)
    sampled = [(each, *_sample(_once_for_each(each.of_row, rows.groups))) for each in groupings]
    # The labels alone show which are worth the quick model.
    alike = [_likeness(targets[chosen], groups, each) for each, chosen, groups in sampled]
    found = []
    for i in np.argsort(np.negative(alike), kind="stable")[:_MOST_TRIED]:
        grouping, chosen, groups = sampled[i]
        if len(chosen) >= _FEWEST_ROWS / 2 and (alike[i] or grouping.kind == "date"):
            x = _design(rows.features, chosen, grouping.hidden)
            errors = _errors(x, targets[chosen], groups)
            share = _likeness(errors, groups, grouping)
            # Of the label's whole variance. Tight classes look like copies, and are all but right.
            explained = share * errors.var(axis=0).sum() * np.mean(~np.isnan(grouping.of_row))
            is_slight = grouping.kind == "copies" and explained < 0.03 * targets.var(axis=0).sum()
            found += [(grouping, share)] if share > _ENOUGH[grouping.kind] and not is_slight else []
    return max(found, key=lambda pair: (pair[0].kind == "ignored", pair[1]), default=None)


def _once_for_each(stretches: np.ndarray, groups: np.ndarray | None) -> np.ndarray:
    """With one row for each group in a stretch, or the groups would make it look like drift."""
    if groups is None:
        return stretches
    first = np.unique(np.nan_to_num(stretches, nan=-1) * len(groups) + groups, return_index=True)[1]
    return np.where(np.isin(np.arange(len(groups)), first), stretches, np.nan)


def _sample(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Some rows of some groups, and their groups numbered from 0."""
    random = np.random.default_rng(0)
    rows = random.permutation(np.flatnonzero(~np.isnan(values)))
    distinct, groups = np.unique(values[rows], return_inverse=True)
    is_chosen = random.permutation(len(distinct))[groups] < _SAMPLE // 5
    if len(rows) > _SAMPLE:
        rows = rows[is_chosen][:_SAMPLE]
    return rows, np.unique(values[rows], return_inverse=True)[1]


def _likeness(values: np.ndarray, groups: np.ndarray, grouping: _Grouping) -> float:
    """The intraclass correlation, or 0 where chance could explain it or the groups are too few."""
    sizes, rows = np.bincount(groups), len(groups)
    if (
        np.count_nonzero(sizes > 1) < (_FEWEST_GROUPS if grouping.times is None else RUNS)
        or rows < 1.5 * len(sizes)
        or sizes.max() > rows / 4
    ):
        return 0.0
    means = np.column_stack([np.bincount(groups, column) / sizes for column in values.T])
    between = sizes @ np.square(means - values.mean(axis=0)).sum(axis=1) / (len(sizes) - 1)
    within = np.square(values - means[groups]).sum() / (rows - len(sizes))
    if between <= within * (1 + 6 * np.sqrt(2 / len(sizes) + 2 / (rows - len(sizes)))):
        return 0.0
    usual_size = (rows - sizes @ sizes / rows) / (len(sizes) - 1)
    return float((between - within) / (between + (usual_size - 1) * within))


def _ranks(values: np.ndarray) -> np.ndarray:
    """Equal values share a rank, and NaN stays."""
    ordered = np.sort(values)
    middle = (np.searchsorted(ordered, values) + np.searchsorted(ordered, values, "right")) / 2
    return np.where(np.isnan(values), np.nan, middle)


def _indicators(values: np.ndarray) -> np.ndarray:
    distinct, counts = np.unique(values, return_counts=True)
    return (values[:, None] == distinct[np.argsort(-counts)[:_MOST_LEVELS]]).astype(np.float32)


def _design(features: Coded, rows: np.ndarray, hidden: Sequence[int]) -> np.ndarray:
    """Centred ranks of the numbers, and 0/1 features of the commonest categories."""
    parts = [np.zeros((len(rows), 1))]
    for entry, _, _, place in features.spans[:_MOST_FEATURES]:
        for i in set(range(place.start, place.stop)) - set(hidden):
            column = np.nan_to_num(features.values[rows, i], nan=-np.inf)
            is_text = kind_of(entry) == "text"
            parts.append(
                _indicators(column) / 2 if is_text else _ranks(column)[:, None] / len(rows)
            )
    x = np.hstack(parts)
    return x - x.mean(axis=0)


def _errors(x: np.ndarray, targets: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Those of ridge regression, nearest neighbors or their mean, whichever does best."""
    targets, linear = targets - targets.mean(axis=0), np.zeros(targets.shape)
    for is_held in (groups % 5 == fold for fold in range(5)):
        known = x[~is_held]
        weights = np.linalg.solve(known.T @ known + np.eye(x.shape[1]), known.T @ targets[~is_held])
        linear[is_held] = x[is_held] @ weights
    # The neighbors are found by the features that matter.
    relevance = np.linalg.norm(x.T @ targets, axis=1) / (np.linalg.norm(x, axis=0) + 1e-9)
    x = x * np.sqrt(relevance)
    distances = np.where(groups[:, None] == groups, np.inf, np.square(x).sum(axis=1) - 2 * x @ x.T)
    near = targets[np.argpartition(distances, _NEIGHBORS, axis=1)[:, :_NEIGHBORS]].mean(axis=1)
    guesses = 0, linear, near, (linear + near) / 2
    return min((targets - guess for guess in guesses), key=np.linalg.norm)
