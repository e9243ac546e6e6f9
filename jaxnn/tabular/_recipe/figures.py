"""A table model's figures, in float64 and in memory that does not grow with the classes."""

import numpy as np

from jaxnn._core.types import Json, Unchecked
from jaxnn.metrics._ranking import roc_auc

_BINS = 15


def logs(logits: np.ndarray) -> np.ndarray:
    """The logarithms of the probabilities."""
    shifted, top = logits - logits.max(axis=1, keepdims=True), logits.argmax(axis=1)
    others = np.exp(shifted)
    others[np.arange(len(logits)), top] = 0
    return shifted - np.log1p(others.sum(axis=1, keepdims=True))


def _root_mean_square(values: np.ndarray, weights: np.ndarray) -> float:
    unit = abs(values).max() or 1
    return float(unit * np.sqrt(np.average((values / unit) ** 2, weights=weights)))


def _of_errors(for_squares: np.ndarray, for_sizes: np.ndarray, weights: np.ndarray) -> Json:
    root = _root_mean_square(for_squares, weights)
    size = float(abs(for_sizes) @ (weights / weights.sum()))
    return {"loss": root * root, "root_mean_squared_error": root, "mean_absolute_error": size}


def is_never_negative(y: np.ndarray) -> bool:
    return bool(y.min() >= 0)


def predicted_against_true(predicted: np.ndarray, y: np.ndarray) -> Json:
    """For each bin of predictions: their mean, and the 5%, 50% and 95% quantiles of the labels."""
    bins = np.array_split(predicted.argsort(), max(1, min(2 * _BINS, len(y) // 10)))
    return [
        [float(predicted[b].mean()), *np.quantile(y[b], [0.05, 0.5, 0.95]).tolist()] for b in bins
    ]


class Scored:
    """Keeps a few numbers for each row, as pieces of outputs come in."""

    def __init__(self, rows: int, classes: int) -> None:
        self.classes, self.predicted = classes, np.zeros(rows, int)
        self.error, self.confidence, self.margin = np.zeros((3, rows))

    def add(self, rows: Unchecked, values: np.ndarray, y: np.ndarray | None) -> None:
        """`values` are logarithms of probabilities, or with no `y` a column of errors."""
        if y is None:
            self.error[rows] = values[:, 0]
            return
        self.error[rows] = -values[np.arange(len(y)), y]
        self.margin[rows] = values[:, 1] - values[:, 0]
        self.predicted[rows], self.confidence[rows] = values.argmax(1), np.exp(values.max(1))

    def only(self, rows: np.ndarray) -> "Scored":
        part = Scored(0, self.classes)
        for name in ("predicted", "error", "confidence", "margin"):
            setattr(part, name, getattr(self, name)[rows])
        return part

    def report(self, y: np.ndarray, weights: np.ndarray) -> Json:
        """The baseline is the best constant for each figure: it knows only the labels."""
        error, predicted = self.error, self.predicted
        if not self.classes:
            spread = y[:, 0] - y[0, 0]
            from_mean = spread - np.average(spread, weights=weights)
            from_median = spread - np.quantile(spread, 0.5, weights=weights, method="inverted_cdf")
            baseline = _of_errors(from_mean, from_median, weights)
            return _of_errors(error, error, weights) | {"baseline": baseline}
        shares = np.bincount(y, weights) / weights.sum()
        entropy = -shares[shares > 0] @ np.log(shares[shares > 0])
        report: Json = {
            "loss": float(np.average(error, weights=weights)),
            "accuracy": float(np.average(predicted == y, weights=weights)),
            "baseline": {"loss": float(entropy), "accuracy": float(shares.max())},
        }
        if self.classes == 2 and (shares > 0).sum() == 2:
            ranks = np.unique(self.margin, return_inverse=True)[1]
            report["roc_auc"] = float(roc_auc(ranks, y, weights=weights))
            report["baseline"]["roc_auc"] = 0.5
        pairs, counts = np.unique(np.stack([y, predicted], axis=1), axis=0, return_counts=True)
        confidence = self.confidence
        bins = np.searchsorted(np.arange(1, _BINS) / _BINS, confidence)
        sums = np.array(
            [np.bincount(bins, weights * values) for values in (1, confidence, predicted == y)]
        )
        sums = sums[:, sums[0] > 0]
        return report | {
            "confusions": np.column_stack([pairs, counts]).tolist(),
            "reliability": np.column_stack([sums[0] / weights.sum(), *sums[1:] / sums[0]]).tolist(),
        }
