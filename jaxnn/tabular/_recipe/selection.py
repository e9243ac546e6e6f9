"""Selects an ensemble from trained candidates, and scores that selection without bias.

A candidate is a set of networks, one per cross-validation fold. Its `out_of_fold` array holds each
row's held-out probability of the true class, or for regression the row's residual.
"""

import functools
import math
from collections.abc import Sequence

import numpy as np

from jaxnn._data.scaling import Scaler
from jaxnn.tabular._recipe.candidates import Candidate
from jaxnn.tabular._recipe.data import TrainingData, iter_held_out_rows
from jaxnn.tabular._recipe.metrics import RowScores, log_softmax

_NUM_PICKS = 12  # The rounds of greedy selection. Each adds one candidate, which may be a repeat.


def out_of_fold_loss(out_of_fold: np.ndarray, data: TrainingData, weights: np.ndarray) -> float:
    """Returns the weighted log-loss or mean squared error."""
    losses = -np.log(np.maximum(out_of_fold, 1e-300)) if data.num_classes else out_of_fold**2
    return float(np.average(losses, weights=weights))


def select_ensemble(
    candidates: Sequence[Candidate], data: TrainingData, row_weights: np.ndarray
) -> np.ndarray:
    """Returns the weight of each candidate in the ensemble. The weights sum to 1.

    This is greedy selection with replacement (Caruana et al., 2004): it repeatedly adds the
    candidate that lowers the ensemble's loss the most.
    """
    counts, total = np.zeros(len(candidates)), np.zeros(len(data.y))
    for size in range(1, _NUM_PICKS + 1):
        losses = [
            out_of_fold_loss((total + candidate.out_of_fold) / size, data, row_weights)
            for candidate in candidates
        ]
        best = int(np.argmin(losses))
        counts[best] += 1
        total += candidates[best].out_of_fold
    return counts / _NUM_PICKS


def score_out_of_fold(
    candidates: Sequence[Candidate], data: TrainingData, label_scaler: Scaler | None
) -> RowScores:
    """Scores each fold's held-out rows with an ensemble that was selected on other folds' rows.

    `label_scaler` converts residuals back to the label's units, and is None for classification.
    """
    fold_of_row = candidates[0].fold_of_row  # The fold that holds out each row.
    # `selection_mask` leaves out the fold's own rows, and in a split by time also later rows.
    ensemble_by_fold = {
        fold: select_ensemble(
            candidates, data, data.weights * data.folds.selection_mask(fold, fold_of_row)
        )
        for fold in data.folds.reported_folds
    }
    scores = RowScores(len(data.y), data.num_classes)
    for fold, rows in iter_held_out_rows(fold_of_row, data.num_classes):
        if fold not in ensemble_by_fold:  # In a split by time, the first fold is not scored.
            continue
        weighted_outputs = (
            (float(weight), candidate.predict(data, rows, fold))
            for weight, candidate in zip(ensemble_by_fold[fold], candidates, strict=True)
            if weight
        )
        if label_scaler is None:  # Average the probabilities, in log space.
            terms = (log_softmax(logits) + math.log(weight) for weight, logits in weighted_outputs)
            scores.set_log_probs(rows, functools.reduce(np.logaddexp, terms), data.y[rows])
        else:
            mean = sum(weight * outputs for weight, outputs in weighted_outputs)
            scores.set_residuals(rows, (mean - data.y[rows]) * label_scaler["scale"])
    return scores
