"""Packs a table's rows, folds and preprocessing into the arrays that the networks train on."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jaxnn._core.types import Array
from jaxnn._data.scaling import Scaler, standardize
from jaxnn.tabular._recipe.encoding import Encoding, find_trends, fit_encoding, refit_on_past
from jaxnn.tabular._recipe.folds import NOT_SCORED, NUM_FOLDS, Folds, make_folds, pad_folds
from jaxnn.tabular._recipe.rows import LabelledRows


class FoldScaling(NamedTuple):
    """The preprocessing of one cross-validation fold. `encoding.x` holds the resulting features.

    In a split by time, each fold fits its preprocessing on past rows only. Otherwise all share one.
    The fold's networks predict `(y - label_shift) / label_scale`, where `y` is `TrainingData.y`.
    """

    encoding: Encoding
    label_scale: float = 1.0
    label_shift: float = 0.0


class TrainingData(NamedTuple):
    """Everything that training needs to know about a table.

    The arrays end in padding rows of weight 0. These give all folds the same size, so that they
    share one compiled training loop.

    Attributes:
        scalings: The preprocessing of each fold, which includes the preprocessed features.
        y: Class indices of shape `(rows,)`, or standardized targets of shape `(rows, 1)`.
        weights: Sample weights of shape `(rows,)`.
        num_classes: 0 for regression.
        folds: The cross-validation split.
        key: The random key for the initial params and for shuffling.
    """

    scalings: tuple[FoldScaling, ...]
    y: np.ndarray
    weights: np.ndarray
    num_classes: int
    folds: Folds
    key: Array

    @property
    def encoding(self) -> Encoding:
        """The final model's preprocessing: that of the last fold, which was fitted on all rows."""
        return self.scalings[-1].encoding

    def get_targets(self, fold: int) -> np.ndarray:
        """Returns `y` in the scale that this fold's networks predict."""
        _, scale, shift = self.scalings[fold]
        return self.y if self.num_classes else (self.y - shift) / scale

    @property
    def rows_per_epoch(self) -> int:
        """The number of rows that one network processes in an epoch, including rows of weight 0."""
        if self.folds.is_time_ordered:
            return len(self.y)
        return len(self.y) // NUM_FOLDS * (NUM_FOLDS - 1)

    @property
    def validation_weights(self) -> np.ndarray:
        """The sample weights, with 0 for the rows that no fold holds out."""
        fold_of_row = self.folds.fold_of_row
        return self.weights if fold_of_row is None else self.weights * (fold_of_row != NOT_SCORED)


def make_training_data(
    rows: LabelledRows, label_scaler: Scaler | None, num_classes: int, key: Array
) -> TrainingData:
    """Makes the folds and preprocesses the rows. `label_scaler` is None for classification."""
    encoding = fit_encoding(rows.features)
    folds, num_padding = pad_folds(make_folds(key, rows.y, rows.groups, rows.times), len(rows.y))

    def pad(array: np.ndarray) -> np.ndarray:
        return np.pad(array, [(0, num_padding)] + [(0, 0)] * (array.ndim - 1))

    y = rows.y if label_scaler is None else standardize(label_scaler, rows.y).astype(np.float32)
    # If all sample weights are equal, a boolean mask suffices to exclude the padding rows.
    weights = rows.weights > 0 if np.ptp(rows.weights) == 0 else rows.weights
    encoding = encoding._replace(x=pad(encoding.x))
    scalings = (FoldScaling(encoding),) * NUM_FOLDS
    if folds.train_masks is not None:  # The split is by time.
        trends = find_trends(rows.features, rows.times)  # The columns that only rise or only fall.
        scalings = tuple(
            FoldScaling(refit_on_past(encoding, rows.features, mask, trends), *_fit_labels(y, mask))
            for mask in folds.train_masks
        )
    return TrainingData(scalings, pad(y), pad(weights), num_classes, folds, key)


def _fit_labels(y: np.ndarray, train_mask: np.ndarray) -> tuple[float, float]:
    """Returns the scale and shift that standardize the targets of a fold's training rows."""
    if y.ndim == 1 or train_mask.all():  # Class indices, or targets that are standardized already.
        return 1.0, 0.0
    return float(y[train_mask].std()) or 1.0, float(y[train_mask].mean())


def iter_held_out_rows(
    fold_of_row: np.ndarray, num_classes: int
) -> Iterator[tuple[int, np.ndarray]]:
    """Yields `(fold, row indices)` for each fold's held-out rows, split into pieces.

    A piece has about 2**21 model outputs at most, to bound the memory. All pieces of a fold have
    the same size, to avoid recompiling, so a few rows may repeat.
    """
    for fold in range(fold_of_row.max() + 1):
        rows = np.flatnonzero(fold_of_row == fold)
        num_pieces = math.ceil(len(rows) * max(1, num_classes) / 2**21)
        for piece in np.resize(rows, (num_pieces, math.ceil(len(rows) / num_pieces))):
            yield fold, piece
