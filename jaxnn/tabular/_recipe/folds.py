"""Splits a table's rows into five cross-validation folds: at random, by group or in time order.

Each fold trains its own copy of a network, and scores it on the rows that the fold holds out.
"""

from typing import Literal, NamedTuple

import numpy as np

from jaxnn._core.types import Array
from jaxnn._data import splits

NUM_FOLDS = 5
# In time order, fold `i` trains on the earliest fraction `_TIME_CUTS[i]` of the rows, and is scored
# up to the next cut. The last fold trains on all rows, is not scored, and becomes the model.
_TIME_CUTS = 0.4, 0.55, 0.7, 0.85
NOT_SCORED = -1


class Folds(NamedTuple):
    """A cross-validation split.

    Attributes:
        kind: What determines the split.
        fold_of_row: The fold that holds out each row, or `NOT_SCORED`. It is None for random folds,
            which `jaxnn.sweep` assigns during training.
        train_masks: For time-ordered folds, booleans of shape `(folds, rows)` that mark the
            training rows. None means that each fold trains on all rows that it does not hold out.
    """

    kind: Literal["random", "groups", "times", "groups and times"]
    fold_of_row: np.ndarray | None = None
    train_masks: np.ndarray | None = None

    @property
    def is_time_ordered(self) -> bool:
        return self.train_masks is not None

    @property
    def saved_folds(self) -> slice:
        """The folds whose networks make up the final model."""
        return slice(NUM_FOLDS - 1 if self.is_time_ordered else 0, NUM_FOLDS)

    @property
    def reported_folds(self) -> range:
        """The folds whose held-out rows count in the reported metrics.

        In time order, the first fold only serves to select the ensemble (which of the candidate
        networks to average) for the later folds.
        """
        return range(1, NUM_FOLDS - 1) if self.is_time_ordered else range(NUM_FOLDS)

    def selection_mask(self, fold: int, fold_of_row: np.ndarray) -> np.ndarray:
        """Returns the rows that may be used to select the ensemble that is scored on `fold`."""
        is_allowed = fold_of_row < fold if self.is_time_ordered else fold_of_row != fold
        return (fold_of_row != NOT_SCORED) & is_allowed


def make_folds(
    key: Array, y: np.ndarray, groups: np.ndarray | None, times: np.ndarray | None
) -> Folds:
    """Returns folds that follow `times` and never split `groups`, where those are given."""
    if times is not None:
        return _make_time_ordered_folds(key, times, groups)
    if groups is None:
        return Folds("random")
    has_weight = np.ones(len(y), bool)
    return Folds("groups", splits.assign_groups_to_folds(key, y, has_weight, NUM_FOLDS, groups))


def _make_time_ordered_folds(key: Array, times: np.ndarray, groups: np.ndarray | None) -> Folds:
    distinct, rank, counts = np.unique(times, return_inverse=True, return_counts=True)
    if len(distinct) < NUM_FOLDS:
        raise ValueError(
            f"time-ordered folds need {NUM_FOLDS} different times, but there are {len(distinct)}."
        )
    # Cut between distinct times, so that rows of equal time stay together. The offsets make the
    # cuts strictly increasing, so that some rows lie between any two.
    offsets = np.arange(1, NUM_FOLDS)
    cuts = np.searchsorted(counts.cumsum() - counts, np.multiply(_TIME_CUTS, len(times))) - offsets
    cuts = np.maximum.accumulate(cuts).clip(0, len(distinct) - NUM_FOLDS) + offsets
    # Period `i` runs from cut `i` to the next. Rows before the first cut get -1, or `NOT_SCORED`.
    period = np.asarray(np.searchsorted(cuts, rank, side="right")) - 1
    fold_of_row = period.copy()
    train_masks = period < np.arange(NUM_FOLDS)[:, None]
    if groups is None:
        return Folds("times", fold_of_row, train_masks)

    # A fold is scored on half of the groups in its period, and trains on no row of those groups.
    shuffled_groups = splits.permutation(key, groups.max() + 1)
    for fold in range(NUM_FOLDS - 1):
        present = shuffled_groups[np.isin(shuffled_groups, groups[period == fold])]
        is_held_out = np.isin(groups, present[::2])
        fold_of_row[(period == fold) & ~is_held_out] = NOT_SCORED
        train_masks[fold] &= ~is_held_out
    if not train_masks.any(axis=1).all():
        raise ValueError(
            "there are too few groups to score new groups on later rows. Give only groups or only "
            "times, and set the option random_folds if the other was detected automatically."
        )
    return Folds("groups and times", fold_of_row, train_masks)


def pad_folds(folds: Folds, num_rows: int) -> tuple[Folds, int]:
    """Assigns padding rows to the folds, so that all folds have one size and compile only once.

    Returns:
        The extended folds, and the number of rows of sample weight 0 that the caller must append.
    """
    if folds.fold_of_row is None:
        return folds, -num_rows % (8 * NUM_FOLDS)
    if folds.is_time_ordered:
        return folds, 0
    sizes = np.bincount(folds.fold_of_row, minlength=NUM_FOLDS)
    padding = np.repeat(np.arange(NUM_FOLDS), sizes.max() - sizes)
    return folds._replace(fold_of_row=np.concatenate([folds.fold_of_row, padding])), len(padding)
