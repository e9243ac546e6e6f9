"""Warns of columns that would mislead: ids, and leaks of the label."""

import re

import numpy as np

from jaxnn._core import checks
from jaxnn.tabular._reader.cells import quoted
from jaxnn.tabular._reader.features import Coded, kind_of

_ID = re.compile(r"(?:^|[\W_])(?i:id|no|nr|key|index|row|rownames|number)\W*$|[a-z]I[dD]$")
_FEWEST_ROWS, _SAMPLE = 20, 100_000


def warn_of_suspects(features: Coded, y: np.ndarray) -> None:
    rows = np.random.default_rng(0).permutation(len(y))[:_SAMPLE]
    ranks = np.searchsorted(np.sort(y[rows, 0]), y[rows, 0]) if y.ndim == 2 else y[rows]
    for entry, name, _, place in features.spans:
        column, ignore = features.values[:, place.start], "name it in the option ignore."
        if np.isnan(column).all() or len(y) < _FEWEST_ROWS:
            continue
        title = f"the column {quoted(name)}" if entry["name"] else name
        if kind_of(entry) == "number" and _is_id(column, entry["name"]):
            checks.warn(f"{title} looks like an id. If it is one, {ignore}")
        elif _decides(column[rows], ranks, is_class=y.ndim == 1):
            checks.warn(
                f"{title} alone all but gives the label, so it may leak it. If "
                f"it will not be known when you predict, {ignore}"
            )


def _is_id(column: np.ndarray, name: str | None) -> bool:
    """Whole numbers that hardly repeat, and that count, have equal lengths or are so named."""
    distinct = np.unique(column)
    if (column != column.round()).any() or len(distinct) < 0.9 * len(column):
        return False
    counts = np.ptp(column) < 1.5 * len(column) or (np.diff(column) > 0).all()
    codes = distinct[0] >= 10_000 and (
        not name or len(f"{distinct[0]:.0f}") == len(f"{distinct[-1]:.0f}")
    )
    return bool(counts or codes or _ID.search(name or ""))


def _decides(column: np.ndarray, y: np.ndarray, *, is_class: bool) -> bool:
    """Whether rows that are neighbors in the column differ far less than rows at random do."""
    order = np.argsort(column, kind="stable")
    steps, ties = np.diff(y[order]).astype(float), np.diff(column[order]) == 0
    if has_groups := ties.mean() > 0.75:  # Then only rows of equal value are neighbors.
        steps = steps[ties]
    if not is_class:
        return bool(np.mean(steps**2) < 0.02 * y.var())
    shares = np.bincount(y) / len(y)
    needed = 0 if has_groups else np.count_nonzero(shares) - 1
    by_chance = len(steps) * (1 - shares @ shares)
    return bool(by_chance > 4 * needed + 8 and np.count_nonzero(steps) - needed < 0.02 * by_chance)
