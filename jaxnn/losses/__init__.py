"""Loss functions with one value per example, their weighted mean, and L1 and L2 penalties.

A loss takes a model's outputs and the targets, reduces only the last axis, and computes in float32
or wider. For the scalar that `jax.grad` needs, call `.mean()` on the result, or use `mean_loss`. If
either argument is a `Padded` (sequences padded to one length, together with their true lengths),
the result is a `Padded` with one value per time step.

An invalid label or target raises an error. Under `jit`, where values cannot be checked, it makes
the loss and the gradient of its example NaN instead.
"""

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
