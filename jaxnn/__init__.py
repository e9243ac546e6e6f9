"""Neural networks as pure JAX functions over plain parameter pytrees."""

from jax.nn import elu, gelu, leaky_relu, log_softmax, relu, sigmoid, silu, softmax, softplus, tanh

from jaxnn import datasets, plot
from jaxnn._evaluation.stream import evaluate_batches
from jaxnn._evaluation.whole import evaluate, predict
from jaxnn._layers import (
    batch_norm,
    dense,
    dropout,
    init_batch_norm,
    init_dense,
    init_layer_norm,
    layer_norm,
)
from jaxnn._losses import (
    absolute_error,
    binary_cross_entropy,
    categorical_cross_entropy,
    huber_loss,
    sigmoid_cross_entropy,
    softmax_cross_entropy,
    squared_error,
)
from jaxnn._means import balanced_weights, mean_loss
from jaxnn._metrics.definitions import Metric
from jaxnn._metrics.functions import (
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
from jaxnn._metrics.ranking import roc_auc
from jaxnn._model_files import SavedModel, load, save
from jaxnn._models.base import Context, Layer
from jaxnn._models.builtin import Activation, BatchNorm, Dense, Dropout, Flatten, LayerNorm
from jaxnn._models.containers import Residual, Sequential, mlp
from jaxnn._models.inspection import layer_outputs, summary
from jaxnn._preparation import fit_scaler, split, standardize
from jaxnn._tables.read import Table, read_table
from jaxnn._training.fit import FitResult, fit
from jaxnn._training.penalties import l1_penalty, l2_penalty
from jaxnn._training.step import TrainState, init_train_state, train_step
from jaxnn._training.sweep import sweep
from jaxnn._training.sweep_result import SweepResult

__all__ = [
    "Activation",
    "BatchNorm",
    "Context",
    "Dense",
    "Dropout",
    "FitResult",
    "Flatten",
    "Layer",
    "LayerNorm",
    "Metric",
    "Residual",
    "SavedModel",
    "Sequential",
    "SweepResult",
    "Table",
    "TrainState",
    "absolute_error",
    "accuracy",
    "balanced_accuracy",
    "balanced_weights",
    "batch_norm",
    "binary_accuracy",
    "binary_cross_entropy",
    "brier_score",
    "calibration_error",
    "categorical_cross_entropy",
    "confusion_matrix",
    "datasets",
    "dense",
    "dropout",
    "elu",
    "evaluate",
    "evaluate_batches",
    "f1_score",
    "fit",
    "fit_scaler",
    "gelu",
    "huber_loss",
    "init_batch_norm",
    "init_dense",
    "init_layer_norm",
    "init_train_state",
    "l1_penalty",
    "l2_penalty",
    "layer_norm",
    "layer_outputs",
    "leaky_relu",
    "load",
    "log_softmax",
    "loss_and_accuracy",
    "mean_loss",
    "mlp",
    "plot",
    "precision",
    "predict",
    "read_table",
    "recall",
    "relu",
    "roc_auc",
    "save",
    "sigmoid",
    "sigmoid_cross_entropy",
    "silu",
    "softmax",
    "softmax_cross_entropy",
    "softplus",
    "split",
    "squared_error",
    "standardize",
    "summary",
    "sweep",
    "tanh",
    "top_k_accuracy",
    "train_step",
]
