"""Neural networks as pure JAX functions over plain parameter pytrees."""

from jaxnn import datasets, hub, parts, plot, tabular, testing
from jaxnn._core.formulas import plain
from jaxnn._core.padded import Padded, each_step, pad
from jaxnn._data.scaling import fit_scaler, standardize
from jaxnn._data.splits import split
from jaxnn._engine.plan import Plan
from jaxnn._evaluation.evaluate import evaluate
from jaxnn._evaluation.evaluate_batches import evaluate_batches
from jaxnn._evaluation.predict import predict
from jaxnn._files.folders import CheckpointFolder
from jaxnn._files.models import SavedModel, load, save
from jaxnn._files.portable import portable
from jaxnn._generation.advance import advance
from jaxnn._generation.generate import generate
from jaxnn._generation.log_probs import LogProbs, log_probs
from jaxnn._layers.activations import (
    Activation,
    elu,
    gelu,
    leaky_relu,
    log_softmax,
    relu,
    sigmoid,
    silu,
    softmax,
    softplus,
    tanh,
)
from jaxnn._layers.attention import Attention, attention
from jaxnn._layers.batch_norm import BatchNorm, batch_norm, init_batch_norm
from jaxnn._layers.composite import Composite
from jaxnn._layers.containers import Parallel, Sequential, mlp
from jaxnn._layers.convolution import Conv, ConvTranspose, conv, conv_transpose
from jaxnn._layers.dense import Dense, dense, init_dense
from jaxnn._layers.dropout import Dropout, DropPath, dropout
from jaxnn._layers.embedding import Embedding, PositionEmbedding, embedding, position_embedding
from jaxnn._layers.experts import Experts
from jaxnn._layers.norms import (
    GroupNorm,
    LayerNorm,
    RMSNorm,
    group_norm,
    init_layer_norm,
    layer_norm,
    rms_norm,
)
from jaxnn._layers.pooling import AvgPool, GlobalPool, MaxPool, avg_pool, global_pool, max_pool
from jaxnn._layers.recurrent import GRU, LSTM, gru, lstm
from jaxnn._layers.resize import Resize
from jaxnn._layers.shapes import Flatten, Reshape
from jaxnn._layers.stacked import Ensemble, Repeat
from jaxnn._layers.transformer import transformer
from jaxnn._layers.weight_norms import SpectralNorm, WeightNorm
from jaxnn._layers.wrappers import Frozen, LowPrecision, Remat, Residual
from jaxnn._losses.functions import (
    absolute_error,
    binary_cross_entropy,
    categorical_cross_entropy,
    huber_loss,
    sigmoid_cross_entropy,
    softmax_cross_entropy,
    squared_error,
)
from jaxnn._losses.means import balanced_weights, mean_loss
from jaxnn._losses.penalties import l1_penalty, l2_penalty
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
from jaxnn._metrics.names import Metric
from jaxnn._metrics.ranking import roc_auc
from jaxnn._model.context import Context
from jaxnn._model.layer import Layer
from jaxnn._model.sharding import shardings
from jaxnn._model.traits import Traits
from jaxnn._planning import plan
from jaxnn._training.apply_training import apply_training, apply_with_extras
from jaxnn._training.fit import fit, fit_batches
from jaxnn._training.grids import ModelGrid
from jaxnn._training.load_train_state import load_train_state
from jaxnn._training.options import StopTraining
from jaxnn._training.results import FitResult
from jaxnn._training.state import TrainState, init_train_state
from jaxnn._training.sweep import sweep
from jaxnn._training.sweep_result import SweepResult
from jaxnn._training.train_step import train_step
from jaxnn.parts._inspection import layer_outputs
from jaxnn.parts._summary import summary
from jaxnn.tabular._reader.features import Table
from jaxnn.tabular._reader.read import read_table

__all__ = [
    "GRU",
    "LSTM",
    "Activation",
    "Attention",
    "AvgPool",
    "BatchNorm",
    "CheckpointFolder",
    "Composite",
    "Context",
    "Conv",
    "ConvTranspose",
    "Dense",
    "DropPath",
    "Dropout",
    "Embedding",
    "Ensemble",
    "Experts",
    "FitResult",
    "Flatten",
    "Frozen",
    "GlobalPool",
    "GroupNorm",
    "Layer",
    "LayerNorm",
    "LogProbs",
    "LowPrecision",
    "MaxPool",
    "Metric",
    "ModelGrid",
    "Padded",
    "Parallel",
    "Plan",
    "PositionEmbedding",
    "RMSNorm",
    "Remat",
    "Repeat",
    "Reshape",
    "Residual",
    "Resize",
    "SavedModel",
    "Sequential",
    "SpectralNorm",
    "StopTraining",
    "SweepResult",
    "Table",
    "TrainState",
    "Traits",
    "WeightNorm",
    "absolute_error",
    "accuracy",
    "advance",
    "apply_training",
    "apply_with_extras",
    "attention",
    "avg_pool",
    "balanced_accuracy",
    "balanced_weights",
    "batch_norm",
    "binary_accuracy",
    "binary_cross_entropy",
    "brier_score",
    "calibration_error",
    "categorical_cross_entropy",
    "confusion_matrix",
    "conv",
    "conv_transpose",
    "datasets",
    "dense",
    "dropout",
    "each_step",
    "elu",
    "embedding",
    "evaluate",
    "evaluate_batches",
    "f1_score",
    "fit",
    "fit_batches",
    "fit_scaler",
    "gelu",
    "generate",
    "global_pool",
    "group_norm",
    "gru",
    "hub",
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
    "load_train_state",
    "log_probs",
    "log_softmax",
    "loss_and_accuracy",
    "lstm",
    "max_pool",
    "mean_loss",
    "mlp",
    "pad",
    "parts",
    "plain",
    "plan",
    "plot",
    "portable",
    "position_embedding",
    "precision",
    "predict",
    "read_table",
    "recall",
    "relu",
    "rms_norm",
    "roc_auc",
    "save",
    "shardings",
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
    "tabular",
    "tanh",
    "testing",
    "top_k_accuracy",
    "train_step",
    "transformer",
]


def __getattr__(name: str) -> object:
    if name != "sklearn":  # It is not in `__all__`, since it needs an extra.
        raise AttributeError(f"module 'jaxnn' has no attribute {name!r}")
    import importlib

    return importlib.import_module("jaxnn.sklearn")
