"""Metrics such as accuracy, F1, ROC AUC and R², and `Metric` to define others."""

from jaxnn.metrics._functions import (
    accuracy,
    balanced_accuracy,
    binary_accuracy,
    brier_score,
    calibration_error,
    confusion_matrix,
    f1_score,
    iou,
    loss_and_accuracy,
    precision,
    recall,
    top_k_accuracy,
)
from jaxnn.metrics._names import Metric
from jaxnn.metrics._ranking import average_precision, roc_auc
from jaxnn.metrics._regression import mae, r2, rmse

__all__ = [
    "Metric",
    "accuracy",
    "average_precision",
    "balanced_accuracy",
    "binary_accuracy",
    "brier_score",
    "calibration_error",
    "confusion_matrix",
    "f1_score",
    "iou",
    "loss_and_accuracy",
    "mae",
    "precision",
    "r2",
    "recall",
    "rmse",
    "roc_auc",
    "top_k_accuracy",
]
