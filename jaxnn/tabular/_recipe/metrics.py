"""Computes a tabular model's metrics in float64, without storing a `(rows, classes)` array."""

import numpy as np

from jaxnn._core.types import Json
from jaxnn.metrics._ranking import roc_auc

# To measure calibration, a classifier's predictions are grouped by confidence into this many bins.
# Regression predictions are grouped by value, into up to twice as many.
_NUM_BINS = 15


def log_softmax(logits: np.ndarray) -> np.ndarray:
    """Returns log-probabilities, using `log1p` to stay accurate for a nearly certain class."""
    shifted = logits - logits.max(axis=1, keepdims=True)
    others = np.exp(shifted)
    others[np.arange(len(logits)), logits.argmax(axis=1)] = 0
    return shifted - np.log1p(others.sum(axis=1, keepdims=True))


def bin_by_prediction(predicted: np.ndarray, y: np.ndarray) -> Json:
    """Returns, per bin of predictions, their mean and the labels' 5%, 50% and 95% quantiles."""
    bins = np.array_split(predicted.argsort(), max(1, min(2 * _NUM_BINS, len(y) // 10)))
    return [
        [float(predicted[rows].mean()), *np.quantile(y[rows], [0.05, 0.5, 0.95]).tolist()]
        for rows in bins
    ]


class RowScores:
    """The per-row results that all metrics are computed from. They are filled in batch by batch.

    Attributes:
        num_classes: 0 for regression, which uses only `error`.
        error: The negative log-likelihood, or for regression the prediction minus the label.
        predicted: The most probable class.
        confidence: The probability of that class.
        margin: The log-odds of class 1 against class 0, for the ROC AUC.
    """

    def __init__(self, num_rows: int, num_classes: int) -> None:
        self.num_classes = num_classes
        self.predicted = np.zeros(num_rows, int)
        self.error, self.confidence, self.margin = np.zeros((3, num_rows))

    def set_residuals(self, rows: slice | np.ndarray, residuals: np.ndarray) -> None:
        """Stores regression residuals of shape `(rows, 1)`."""
        self.error[rows] = residuals[:, 0]

    def set_log_probs(self, rows: slice | np.ndarray, log_probs: np.ndarray, y: np.ndarray) -> None:
        """Scores log-probabilities of shape `(rows, classes)` against the class indices `y`."""
        self.error[rows] = -log_probs[np.arange(len(y)), y]
        self.margin[rows] = log_probs[:, 1] - log_probs[:, 0]
        self.predicted[rows] = log_probs.argmax(axis=1)
        self.confidence[rows] = np.exp(log_probs.max(axis=1))

    def take(self, rows: np.ndarray) -> "RowScores":
        """Returns the scores of a subset of the rows."""
        subset = RowScores(0, self.num_classes)
        for name in ("predicted", "error", "confidence", "margin"):
            setattr(subset, name, getattr(self, name)[rows])
        return subset

    def compute_metrics(self, y: np.ndarray, weights: np.ndarray) -> Json:
        """Returns the result of `tabular.evaluate`.

        Its "baseline" has each metric for the best constant prediction, given only the labels.
        """
        if self.num_classes:
            return self._classification_metrics(y, weights)
        labels = y[:, 0] - y[0, 0]  # Removing a large offset keeps the mean precise.
        # The best constant is the mean for the squared error, and the median for the absolute one.
        from_mean = labels - np.average(labels, weights=weights)
        from_median = labels - np.quantile(labels, 0.5, weights=weights, method="inverted_cdf")
        baseline = _regression_metrics(from_mean, from_median, weights)
        return _regression_metrics(self.error, self.error, weights) | {"baseline": baseline}

    def _classification_metrics(self, y: np.ndarray, weights: np.ndarray) -> Json:
        is_correct = self.predicted == y
        prior = np.bincount(y, weights) / weights.sum()
        entropy = -prior[prior > 0] @ np.log(prior[prior > 0])
        metrics: Json = {
            "loss": float(np.average(self.error, weights=weights)),
            "accuracy": float(np.average(is_correct, weights=weights)),
            "baseline": {"loss": float(entropy), "accuracy": float(prior.max())},
        }
        if self.num_classes == 2 and (prior > 0).sum() == 2:
            ranks = np.unique(self.margin, return_inverse=True)[1]
            metrics["roc_auc"] = float(roc_auc(ranks, y, weights=weights))
            metrics["baseline"]["roc_auc"] = 0.5
        pairs, counts = np.unique(np.stack([y, self.predicted], axis=1), axis=0, return_counts=True)
        # For each non-empty bin of confidence: the sums of weight, confidence and correctness.
        bins = np.searchsorted(np.arange(1, _NUM_BINS) / _NUM_BINS, self.confidence)
        sums = np.array(
            [np.bincount(bins, weights * values) for values in (1, self.confidence, is_correct)]
        )
        sums = sums[:, sums[0] > 0]
        # A row of "confusions" is `[label, predicted class, count]`. A row of "reliability" is one
        # bin's `[fraction of the total weight, mean confidence, accuracy]`.
        return metrics | {
            "confusions": np.column_stack([pairs, counts]).tolist(),
            "reliability": np.column_stack([sums[0] / weights.sum(), *sums[1:] / sums[0]]).tolist(),
        }


def _regression_metrics(
    rmse_residuals: np.ndarray, mae_residuals: np.ndarray, weights: np.ndarray
) -> Json:
    """Computes the squared and the absolute error, each from its own residuals."""
    scale = abs(rmse_residuals).max() or 1  # Keeps the squares from overflowing or underflowing.
    rmse = float(scale * np.sqrt(np.average((rmse_residuals / scale) ** 2, weights=weights)))
    mae = float(abs(mae_residuals) @ (weights / weights.sum()))
    return {"loss": rmse * rmse, "root_mean_squared_error": rmse, "mean_absolute_error": mae}
