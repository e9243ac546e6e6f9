"""Which rows each of the five runs of a network trains on, and which it is scored on."""

from typing import NamedTuple

import numpy as np

from jaxnn._core.types import Array, Json
from jaxnn._data import splits

RUNS = 5
# In time order, run `i` trains up to share `i` of the rows, and is scored up to the next. The last
# run trains on all of them, and is the one that is saved.
_CUTS = 0.4, 0.55, 0.7, 0.85
UNSCORED = -1


class Folds(NamedTuple):
    kind: str  # "random", "groups", "times" or "groups and times".
    of_row: np.ndarray | None = None  # The run that scores each row. None: `sweep` deals them.
    # Booleans for each run and row. None: all that it does not score.
    trains_on: np.ndarray | None = None

    @property
    def in_time(self) -> bool:
        return self.trains_on is not None

    @property
    def saved_runs(self) -> slice:
        return slice(RUNS - 1 if self.in_time else 0, RUNS)

    @property
    def reported_runs(self) -> range:
        """In time order, the first only serves to choose the members that score the second."""
        return range(1, RUNS - 1) if self.in_time else range(RUNS)

    def chooses_for(self, run: int, of_row: np.ndarray) -> np.ndarray:
        """The rows on which the members are chosen that score this run's rows."""
        return (of_row != UNSCORED) & (of_row < run if self.in_time else of_row != run)

    def described(self, scored_rows: int) -> Json:
        return {"kind": self.kind, "count": len(self.reported_runs), "scored_rows": scored_rows}


def make(key: Array, y: np.ndarray, groups: np.ndarray | None, times: np.ndarray | None) -> Folds:
    if times is not None:
        return _in_time(key, times, groups)
    if groups is None:
        return Folds("random")
    return Folds("groups", splits.fold_of_group(key, y, np.ones(len(y), bool), RUNS, groups))


def _in_time(key: Array, times: np.ndarray, groups: np.ndarray | None) -> Folds:
    distinct, rank, counts = np.unique(times, return_inverse=True, return_counts=True)
    if len(distinct) < RUNS:
        raise ValueError(
            f"folds in time need {RUNS} different times, but there are {len(distinct)}."
        )
    # Rows of equal time stay together, and no stretch is empty.
    numbers = np.arange(1, RUNS)
    starts = np.searchsorted(counts.cumsum() - counts, np.multiply(_CUTS, len(times))) - numbers
    starts = np.maximum.accumulate(starts).clip(0, len(distinct) - RUNS) + numbers
    stretch = np.asarray(np.searchsorted(starts, rank, side="right")) - 1
    of_row, trains_on = stretch.copy(), stretch < np.arange(RUNS)[:, None]
    if groups is None:
        return Folds("times", of_row, trains_on)
    order = splits.permutation(key, groups.max() + 1)
    for run in range(RUNS - 1):  # Half of a stretch's groups are scored, and hidden from its run.
        present = order[np.isin(order, groups[stretch == run])]
        is_hidden = np.isin(groups, present[::2])
        of_row[(stretch == run) & ~is_hidden] = UNSCORED
        trains_on[run] &= ~is_hidden
    if not trains_on.any(axis=1).all():
        raise ValueError(
            "there are too few groups to score new ones on later rows. Give groups or times alone, "
            "with the option random_folds if the other was found."
        )
    return Folds("groups and times", of_row, trains_on)


def evened(folds: Folds, rows: int) -> tuple[Folds, int]:
    """Adds rows of weight 0, so that all runs share one compiled loop, and counts them."""
    if folds.of_row is None:
        return folds, -rows % (8 * RUNS)
    if folds.in_time:
        return folds, 0
    sizes = np.bincount(folds.of_row, minlength=RUNS)
    added = np.repeat(np.arange(RUNS), sizes.max() - sizes)
    return folds._replace(of_row=np.concatenate([folds.of_row, added])), len(added)
