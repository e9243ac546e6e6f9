"""Loss functions with one value per example, their weighted mean, and L1 and L2 penalties."""

from jaxnn.losses._functions import (
    absolute_error,
    binary_cross_entropy,
    categorical_cross_entropy,
    huber_loss,
    sigmoid_cross_entropy,
    softmax_cross_entropy,
    squared_error,
)
from jaxnn.losses._means import balanced_weights, mean_loss
from jaxnn.losses._penalties import l1_penalty, l2_penalty

__all__ = [
    "absolute_error",
    "balanced_weights",
    "binary_cross_entropy",
    "categorical_cross_entropy",
    "huber_loss",
    "l1_penalty",
    "l2_penalty",
    "mean_loss",
    "sigmoid_cross_entropy",
    "softmax_cross_entropy",
    "squared_error",
]
