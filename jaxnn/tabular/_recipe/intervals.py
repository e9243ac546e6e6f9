"""Conformal intervals, scaled by how large a row's error is likely to be (Lei et al., 2018).

That size is a sum of steps in the features and the prediction, on a log scale, found by boosting.
The out-of-fold errors, each divided by a size that was fitted without it, then give the widths.
"""

import math
from collections.abc import Iterator

import numpy as np

from jaxnn._core.types import Json
from jaxnn.tabular._reader.features import Coded

_BINS, _ROUNDS, _RATE, _FEWEST_IN_A_STEP = 16, 150, 0.1, 20
_MOST_CELLS, _MOST_SCORES = 300_000, 2000
Step = tuple[int, np.ndarray]  # A column, and what it adds in each of its bins.


def calibrate(
    features: Coded, predicted: np.ndarray, errors: np.ndarray, folds: np.ndarray
) -> Json:
    """What `half_widths` needs, as plain data for the model's metadata."""
    unit, columns = float(abs(errors).mean()), np.column_stack([features.values, predicted])
    sizes, random = abs(errors) / (unit or 1), np.random.default_rng(0)
    sample = random.permutation(len(sizes))[: max(2000, _MOST_CELLS // columns.shape[1])]
    is_text = np.zeros(columns.shape[1], bool)
    is_text[
        [span.coded.start for span in features.spans if span.entry["categories"] is not None]
    ] = True
    edges = [_edges(*each) for each in zip(columns[sample].T, is_text, strict=True)]
    bins = np.column_stack([_bins(*each) for each in zip(columns.T, edges, is_text, strict=True)])

    def fitted(rows: np.ndarray) -> list[Step]:
        return list(_boosted(bins[rows], sizes[rows], is_text))

    by_fold = {fold: fitted(sample[folds[sample] != fold]) for fold in np.unique(folds)}
    losses = np.zeros(_ROUNDS + 1)
    for fold, steps in by_fold.items():
        held = sample[folds[sample] == fold]
        logs = np.cumsum([np.zeros(len(held)), *(adds[bins[held, i]] for i, adds in steps)], axis=0)
        losses += (sizes[held] * np.exp(-logs) + logs).sum(axis=1)  # The Laplace log-loss.
    rounds = int(losses.argmin())
    scores = abs(errors)
    for fold, steps in by_fold.items():
        held = np.flatnonzero(folds == fold)
        scores[held] /= np.exp(sum(adds[bins[held, i]] for i, adds in steps[:rounds]))
    totals: dict[int, np.ndarray] = {}
    for i, adds in fitted(sample)[:rounds]:
        totals[i] = totals.get(i, 0) + adds
    # Of many scores only some are kept, each standing for the smaller ones before it.
    kept = np.ceil(np.linspace(0, len(errors), min(len(errors), _MOST_SCORES) + 1)[1:]).astype(int)
    return {
        "rows": len(errors),
        "scores": np.sort(scores)[kept - 1].tolist(),
        "steps": [
            [i, bool(is_text[i]), edges[i].tolist(), adds.tolist()] for i, adds in totals.items()
        ],
    }


def half_widths(
    record: Json, features: Coded, predicted: np.ndarray, coverage: float
) -> np.ndarray:
    rows, scores = record["rows"], record["scores"]
    if (rank := math.ceil((rows + 1) * coverage - 1e-9)) > rows:
        raise ValueError(
            f"the model was scored on {rows:,} rows, which support a coverage of at most "
            f"{math.floor(1e4 * rows / (rows + 1)) / 1e4}."
        )
    columns, logs = np.column_stack([features.values, predicted]), np.zeros(len(predicted))
    for i, is_text, edges, adds in record["steps"]:
        logs += np.array(adds)[_bins(columns[:, i], np.array(edges), is_text)]
    return scores[max(0, math.ceil(rank * len(scores) / rows) - 1)] * np.exp(logs)


def _edges(column: np.ndarray, is_text: bool) -> np.ndarray:
    """A number's quantiles, or the commonest categories."""
    present = column[~np.isnan(column)]
    if is_text or not len(present):
        codes, counts = np.unique(present, return_counts=True)
        return np.sort(codes[np.argsort(-counts)[: _BINS - 2]])
    return np.unique(np.quantile(present, np.linspace(0, 1, _BINS)[1:-1], method="nearest"))


def _bins(column: np.ndarray, edges: np.ndarray, is_text: bool) -> np.ndarray:
    """Bin 0 is for missing cells and rare categories."""
    is_known = np.isin(column, edges) if is_text else ~np.isnan(column)
    return np.where(is_known, 1 + np.searchsorted(edges, column), 0).astype(np.int8)


def _boosted(bins: np.ndarray, sizes: np.ndarray, is_text: np.ndarray) -> Iterator[Step]:
    """Each step parts one column's bins in two: at a value, or one category from the others."""
    rows, width = bins.shape
    cells = (bins + _BINS * np.arange(width)).ravel()

    def on_the_left(values: np.ndarray) -> np.ndarray:
        sums = np.bincount(cells, values.repeat(width), _BINS * width).reshape(width, _BINS)
        return np.where(is_text[:, None], sums, sums.cumsum(axis=1))

    left, logs = on_the_left(np.ones(rows)), np.zeros(rows)
    is_allowed = np.minimum(left, rows - left) >= _FEWEST_IN_A_STEP
    counts = np.maximum(left, 1), np.maximum(rows - left, 1)
    for _ in range(_ROUNDS):
        slopes = np.minimum(sizes * np.exp(-logs) - 1, 4)  # One wild error must not make a step.
        sums = on_the_left(slopes)
        means = sums / counts[0], (slopes.sum() - sums) / counts[1]
        gains = is_allowed * (means[0] ** 2 * counts[0] + means[1] ** 2 * counts[1])
        best = column, edge = np.unravel_index(gains.argmax(), gains.shape)
        is_left = np.arange(_BINS) == edge if is_text[column] else np.arange(_BINS) <= edge
        adds = _RATE * is_allowed[best] * np.where(is_left, means[0][best], means[1][best])
        logs += adds[bins[:, column]]
        yield int(column), adds
