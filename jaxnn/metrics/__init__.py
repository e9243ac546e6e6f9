"""Metrics such as accuracy, F1, ROC AUC and R², and `Metric` to define others.

Each function takes a model's outputs first and the true labels or targets second, which is the
opposite of scikit-learn's order. These rules apply throughout:

- A classifier's outputs are scores with one value per class. Predicted classes raise an error.
- A label that is a distribution counts as its most likely class, except in the Brier score and
  the cross-entropy.
- Ties between outputs go to the lowest class index.
- The result is NaN if an example with nonzero weight has a NaN output, or if all weights are 0.
- The outputs or the labels may be a `Padded` (sequences padded to one length, together with their
  true lengths). Each time step then counts as one example, and the padding is left out.

To compute a metric during training or evaluation, list its name in the `metrics=` argument of `fit`
or `evaluate`.
"""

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
