"""Classification metrics, such as accuracy, F1 and ROC AUC, and `Metric` to define others."""

from jaxnn.metrics._functions import (
    accuracy,
    balanced_accuracy,
    binary_accuracy,
    brier_score,
    calibration_error,
    confusion_matrix,
    f1_score,
    loss_and_accuracy,
    precision,
    recall,
    top_k_accuracy,
)
from jaxnn.metrics._names import Metric
from jaxnn.metrics._ranking import roc_auc

__all__ = [
    "Metric",
    "accuracy",
    "balanced_accuracy",
    "binary_accuracy",
    "brier_score",
    "calibration_error",
    "confusion_matrix",
    "f1_score",
    "loss_and_accuracy",
    "precision",
    "recall",
    "roc_auc",
    "top_k_accuracy",
]
