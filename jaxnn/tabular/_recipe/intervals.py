"""Computes conformal prediction intervals that adapt to each row's error (Lei et al., 2018).

Boosted decision stumps predict the logarithm of a row's error scale from its features and the
model's prediction. Each out-of-fold error is divided by a scale that was fitted on the other folds,
which gives its conformity score. An interval's half-width is a quantile of those scores, times the
new row's scale.
"""

import math
from collections.abc import Iterator

import numpy as np

from jaxnn._core.types import Json
from jaxnn.tabular._reader.features import CompactFeatures

_NUM_BINS = 16
_MAX_ROUNDS = 150
_LEARNING_RATE = 0.1
_MIN_ROWS_PER_LEAF = 20
_MAX_SAMPLE_CELLS = 300_000
_MAX_STORED_SCORES = 2000

_Stump = tuple[int, np.ndarray]  # A column's index, and the increment to the log scale per bin.


def calibrate(
    features: CompactFeatures, predicted: np.ndarray, errors: np.ndarray, fold_of_row: np.ndarray
) -> Json:
    """Fits the intervals to out-of-fold errors, and returns JSON data for `half_widths`.

    `features` has one category index per text column, and no one-hot encoding.

    The result has the number of "rows", the sorted conformity "scores", and under "steps" a step
    function for each column that a stump uses: `[column, is_text, bin edges, increment per bin]`.
    """
    columns = np.column_stack([features.values, predicted])
    relative_errors = abs(errors) / (float(abs(errors).mean()) or 1)
    max_rows = max(2000, _MAX_SAMPLE_CELLS // columns.shape[1])
    sample = np.random.default_rng(0).permutation(len(errors))[:max_rows]
    is_text = np.zeros(columns.shape[1], bool)
    # A span locates a table column in `features.values`. Only text columns have categories.
    is_text[[s.compact.start for s in features.spans if s.entry["categories"] is not None]] = True
    edges = [_find_bin_edges(*args) for args in zip(columns[sample].T, is_text, strict=True)]
    bins = np.column_stack(
        [_assign_bins(*args) for args in zip(columns.T, edges, is_text, strict=True)]
    )

    def fit_stumps(rows: np.ndarray) -> list[_Stump]:
        return list(_boost(bins[rows], relative_errors[rows], is_text))

    # Choose the number of boosting rounds by cross-validation.
    stumps_by_fold = {
        fold: fit_stumps(sample[fold_of_row[sample] != fold]) for fold in np.unique(fold_of_row)
    }
    losses = np.zeros(_MAX_ROUNDS + 1)
    for fold, stumps in stumps_by_fold.items():
        held_out = sample[fold_of_row[sample] == fold]
        updates = (increments[bins[held_out, i]] for i, increments in stumps)
        log_scales = np.cumsum([np.zeros(len(held_out)), *updates], axis=0)
        # The negative log-likelihood of a Laplace distribution.
        losses += (relative_errors[held_out] * np.exp(-log_scales) + log_scales).sum(axis=1)
    rounds = int(losses.argmin())

    scores = abs(errors)
    for fold, stumps in stumps_by_fold.items():
        held_out = np.flatnonzero(fold_of_row == fold)
        updates = (increments[bins[held_out, i]] for i, increments in stumps[:rounds])
        scores[held_out] /= np.exp(sum(updates))
    increments_by_column: dict[int, np.ndarray] = {}
    for i, increments in fit_stumps(sample)[:rounds]:
        increments_by_column[i] = increments_by_column.get(i, 0) + increments
    # Only evenly spaced ranks are stored. A lookup rounds up, so an interval can only get wider.
    num_stored = min(len(errors), _MAX_STORED_SCORES)
    stored_ranks = np.ceil(np.linspace(0, len(errors), num_stored + 1)[1:]).astype(int)
    return {
        "rows": len(errors),
        "scores": np.sort(scores)[stored_ranks - 1].tolist(),
        "steps": [
            [i, bool(is_text[i]), edges[i].tolist(), increments.tolist()]
            for i, increments in increments_by_column.items()
        ],
    }


def half_widths(
    calibration: Json, features: CompactFeatures, predicted: np.ndarray, coverage: float
) -> np.ndarray:
    """Returns half the width of each row's interval, given the result of `calibrate`."""
    num_rows, scores = calibration["rows"], calibration["scores"]
    rank = math.ceil((num_rows + 1) * coverage - 1e-9)  # 1e-9 absorbs rounding error.
    if rank > num_rows:
        raise ValueError(
            f"the model was scored on {num_rows:,} rows, which support a coverage of at most "
            f"{math.floor(1e4 * num_rows / (num_rows + 1)) / 1e4}."
        )
    columns = np.column_stack([features.values, predicted])
    log_scales = np.zeros(len(predicted))
    for i, is_text, edges, increments in calibration["steps"]:
        log_scales += np.array(increments)[_assign_bins(columns[:, i], np.array(edges), is_text)]
    return scores[max(0, math.ceil(rank * len(scores) / num_rows) - 1)] * np.exp(log_scales)


def _find_bin_edges(column: np.ndarray, is_text: bool) -> np.ndarray:
    """Returns the quantiles of a numeric column, or the most common categories of a text column."""
    present = column[~np.isnan(column)]
    if is_text or not len(present):
        categories, counts = np.unique(present, return_counts=True)
        return np.sort(categories[np.argsort(-counts)[: _NUM_BINS - 2]])
    return np.unique(np.quantile(present, np.linspace(0, 1, _NUM_BINS)[1:-1], method="nearest"))


def _assign_bins(column: np.ndarray, edges: np.ndarray, is_text: bool) -> np.ndarray:
    """Returns each value's bin. Bin 0 is for missing cells and rare categories."""
    has_bin = np.isin(column, edges) if is_text else ~np.isnan(column)
    return np.where(has_bin, 1 + np.searchsorted(edges, column), 0).astype(np.int8)


def _boost(bins: np.ndarray, abs_errors: np.ndarray, is_text: np.ndarray) -> Iterator[_Stump]:
    """Yields one stump per round of gradient boosting.

    A stump splits a numeric column at a threshold, or separates one category from the others.
    """
    num_rows, num_columns = bins.shape
    flat_bins = (bins + _NUM_BINS * np.arange(num_columns)).ravel()

    def sum_left_of_splits(values: np.ndarray) -> np.ndarray:
        """Sums per-row values over the left side of every split, giving `(columns, bins)`."""
        sums = np.bincount(flat_bins, values.repeat(num_columns), _NUM_BINS * num_columns)
        by_column = sums.reshape(num_columns, _NUM_BINS)
        return np.where(is_text[:, None], by_column, by_column.cumsum(axis=1))

    rows_on_left = sum_left_of_splits(np.ones(num_rows))
    is_allowed = np.minimum(rows_on_left, num_rows - rows_on_left) >= _MIN_ROWS_PER_LEAF
    left_count, right_count = np.maximum(rows_on_left, 1), np.maximum(num_rows - rows_on_left, 1)
    log_scales = np.zeros(num_rows)
    for _ in range(_MAX_ROUNDS):
        # The negative gradient of the Laplace loss, clipped so that one outlier cannot win a split.
        residuals = np.minimum(abs_errors * np.exp(-log_scales) - 1, 4)
        left_sum = sum_left_of_splits(residuals)
        left_mean, right_mean = left_sum / left_count, (residuals.sum() - left_sum) / right_count
        gains = is_allowed * (left_mean**2 * left_count + right_mean**2 * right_count)
        best = np.unravel_index(gains.argmax(), gains.shape)
        column, split = best
        all_bins = np.arange(_NUM_BINS)
        is_left = all_bins == split if is_text[column] else all_bins <= split
        leaf_values = np.where(is_left, left_mean[best], right_mean[best])
        increments = _LEARNING_RATE * is_allowed[best] * leaf_values
        log_scales += increments[bins[:, column]]
        yield int(column), increments
