"""Notices rows that are not independent, for which random folds would flatter a model.

A quick model predicts each row from the rows of other groups. If its errors are much alike within
a group, then a row's own group tells what the features do not. A stretch of time is a group too.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jaxnn._core import checks
from jaxnn.tabular._reader.cells import quoted
from jaxnn.tabular._reader.features import Coded, Ignored, kind_of
from jaxnn.tabular._recipe.rows import Labelled

_FEWEST_ROWS, _FEWEST_GROUPS, _MOST_TRIED = 40, 10, 6
_SAMPLE, _MOST_LEVELS, _MOST_FEATURES, _NEIGHBORS = 2000, 20, 200, 10
# The share of the errors' variance that the groups must explain. A feature's own categories are
# meant to explain some.
_ENOUGH = {"ignored": 0.2, "feature": 0.5, "date": 0.08}


class _Grouping(NamedTuple):
    name: str
    kind: str
    of_row: np.ndarray  # NaN where the cell is missing.
    hidden: Sequence[int]  # The features that the quick model must not see.


def warn_of_dependence(rows: Labelled) -> None:
    """Unless the rows have their groups, or their times."""
    features, y, ignored = rows.features, rows.y, rows.ignored
    if len(y) < _FEWEST_ROWS:
        return
    targets = _ranks(y[:, 0])[:, None] if y.ndim == 2 else _indicators(y)
    # With times alone, later rows of the same groups are what the user asked to be scored on.
    clusters, drift = rows.groups is None and rows.times is None, rows.times is None
    if clusters and (found := _strongest(_by_value(features, ignored), features, targets)):
        checks.warn(
            f"the rows cluster by the column {quoted(found[0])}: a row's own group explains "
            f"{found[1]:.0%} of what the other groups cannot. Random folds then flatter the model. "
            "To score it on new groups, give that column as the option groups."
        )
    if drift and (found := _strongest(_by_stretch(features, ignored), features, targets)):
        checks.warn(
            f"the label drifts along the column {quoted(found[0])}: a row's neighbors in time "
            f"explain {found[1]:.0%} of what the other rows cannot. Random folds then flatter the "
            "model. To score it on later rows, give that column as the option times."
        )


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
    columns = [(column.name, column.values, list[int]()) for column in ignored if column.is_date]
    for entry, name, _, place in features.spans:
        if entry.get("date", [None])[0] == "days":
            days = features.values[:, place.start]
            # Within two years, the season is just another way to tell the date.
            is_short = np.ptp(np.nan_to_num(days, nan=np.fmax.reduce(days))) < 730
            columns.append((name, days, [place.start + i for i in range(3 if is_short else 1)]))
    for name, days, hidden in columns:
        for rows in (len(days) / 20, min(len(days) / 20, 48)):  # Slow trends, and brief spells.
            yield _Grouping(name, "date", _ranks(days) // max(rows, 3), hidden)


def _strongest(
    groupings: Iterator[_Grouping], features: Coded, targets: np.ndarray
) -> tuple[str, float] | None:
    sampled = [(grouping, *_sample(grouping.of_row)) for grouping in groupings]
    # The labels alone show which are worth the quick model.
    alike = [_likeness(targets[rows], groups) for _, rows, groups in sampled]
    found = []
    for i in np.argsort(np.negative(alike), kind="stable")[:_MOST_TRIED]:
        grouping, rows, groups = sampled[i]
        if alike[i] or (grouping.kind == "date" and len(rows) >= _FEWEST_ROWS):
            errors = _errors(_design(features, rows, grouping.hidden), targets[rows], groups)
            if (share := _likeness(errors, groups)) > _ENOUGH[grouping.kind]:
                found.append((grouping.kind == "ignored", share, grouping.name))
    return (max(found)[2], max(found)[1]) if found else None


def _sample(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Some rows of some groups, and their groups numbered from 0."""
    random = np.random.default_rng(0)
    rows = random.permutation(np.flatnonzero(~np.isnan(values)))
    distinct, groups = np.unique(values[rows], return_inverse=True)
    is_chosen = random.permutation(len(distinct))[groups] < _SAMPLE // 5
    if len(rows) > _SAMPLE:
        rows = rows[is_chosen][:_SAMPLE]
    return rows, np.unique(values[rows], return_inverse=True)[1]


def _likeness(values: np.ndarray, groups: np.ndarray) -> float:
    """The intraclass correlation, or 0 where chance could explain it or the groups are too few."""
    sizes, rows = np.bincount(groups), len(groups)
    if (
        np.count_nonzero(sizes > 1) < _FEWEST_GROUPS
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
