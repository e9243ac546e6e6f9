"""Neural networks as pure JAX functions over plain parameter pytrees.

Every name in `jaxnn.activations`, `jaxnn.layers`, `jaxnn.losses` and `jaxnn.metrics` is also
available here, beside the functions that train, evaluate and save a model.
"""

import importlib as _importlib
import typing as _typing

from jaxnn import activations, datasets, layers, losses, metrics, parts, plot, testing, typing
from jaxnn._core.padded import Padded, each_step, pad
from jaxnn._core.plain_mode import plain
from jaxnn._core.version import __version__ as __version__
from jaxnn._data.epoch import batches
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
from jaxnn._model.sharding import shardings
from jaxnn._training.apply_training import apply_training, apply_with_extras
from jaxnn._training.fit import fit, fit_batches
from jaxnn._training.grids import ModelGrid
from jaxnn._training.load_train_state import load_train_state
from jaxnn._training.options import StopTraining
from jaxnn._training.plan import plan
from jaxnn._training.results import FitResult
from jaxnn._training.state import TrainState, init_train_state
from jaxnn._training.sweep import sweep
from jaxnn._training.sweep_result import SweepResult
from jaxnn._training.train_step import train_step
from jaxnn.activations import (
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
from jaxnn.layers import (
    GRU,
    LSTM,
    Activation,
    Attention,
    AvgPool,
    BatchNorm,
    Composite,
    Context,
    Conv,
    ConvTranspose,
    Dense,
    Dropout,
    DropPath,
    Embedding,
    Ensemble,
    Experts,
    Flatten,
    Frozen,
    GlobalPool,
    GroupNorm,
    Layer,
    LayerNorm,
    LowPrecision,
    MaxPool,
    Parallel,
    PartRunner,
    PositionEmbedding,
    Remat,
    Repeat,
    Reshape,
    Residual,
    Resize,
    RMSNorm,
    Sequential,
    SpectralNorm,
    Traits,
    WeightNorm,
    attention,
    avg_pool,
    batch_norm,
    conv,
    conv_transpose,
    dense,
    dot_product_attention,
    dropout,
    embedding,
    global_pool,
    group_norm,
    gru,
    gru_cell,
    init_attention,
    init_batch_norm,
    init_conv,
    init_conv_transpose,
    init_dense,
    init_embedding,
    init_group_norm,
    init_gru,
    init_layer_norm,
    init_lstm,
    init_position_embedding,
    init_rms_norm,
    layer_norm,
    lstm,
    lstm_cell,
    max_pool,
    mlp,
    position_embedding,
    resize,
    rms_norm,
    rotary,
    sinusoidal_positions,
    transformer,
    transformer_block,
)
from jaxnn.losses import (
    absolute_error,
    balanced_weights,
    binary_cross_entropy,
    categorical_cross_entropy,
    huber_loss,
    l1_penalty,
    l2_penalty,
    mean_loss,
    sigmoid_cross_entropy,
    softmax_cross_entropy,
    squared_error,
)
from jaxnn.metrics import (
    Metric,
    accuracy,
    average_precision,
    balanced_accuracy,
    binary_accuracy,
    brier_score,
    calibration_error,
    confusion_matrix,
    f1_score,
    iou,
    loss_and_accuracy,
    mae,
    precision,
    r2,
    recall,
    rmse,
    roc_auc,
    top_k_accuracy,
)
from jaxnn.parts._layer_outputs import layer_outputs
from jaxnn.parts._summary import summary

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
    "PartRunner",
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
    "activations",
    "advance",
    "apply_training",
    "apply_with_extras",
    "attention",
    "average_precision",
    "avg_pool",
    "balanced_accuracy",
    "balanced_weights",
    "batch_norm",
    "batches",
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
    "dot_product_attention",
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
    "gru_cell",
    "hub",
    "huber_loss",
    "init_attention",
    "init_batch_norm",
    "init_conv",
    "init_conv_transpose",
    "init_dense",
    "init_embedding",
    "init_group_norm",
    "init_gru",
    "init_layer_norm",
    "init_lstm",
    "init_position_embedding",
    "init_rms_norm",
    "init_train_state",
    "iou",
    "l1_penalty",
    "l2_penalty",
    "layer_norm",
    "layer_outputs",
    "layers",
    "leaky_relu",
    "load",
    "load_train_state",
    "log_probs",
    "log_softmax",
    "loss_and_accuracy",
    "losses",
    "lstm",
    "lstm_cell",
    "mae",
    "max_pool",
    "mean_loss",
    "metrics",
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
    "r2",
    "read_table",
    "recall",
    "relu",
    "resize",
    "rms_norm",
    "rmse",
    "roc_auc",
    "rotary",
    "save",
    "shardings",
    "sigmoid",
    "sigmoid_cross_entropy",
    "silu",
    "sinusoidal_positions",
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
    "transformer_block",
    "typing",
]

# `hub`, `tabular` and `sklearn` are a quarter of the package, so they are imported on first use. A
# type checker must not see `__getattr__`, or it would accept every misspelt name.
if _typing.TYPE_CHECKING:
    from jaxnn import hub, tabular
    from jaxnn import sklearn as sklearn  # Not in `__all__`, as scikit-learn is optional.
    from jaxnn.tabular._reader.read import read_table
    from jaxnn.tabular._reader.table import Table
else:

    def __getattr__(name: str) -> object:
        if name in ("hub", "sklearn", "tabular"):
            return _importlib.import_module(f"jaxnn.{name}")
        if name == "Table":
            return _importlib.import_module("jaxnn.tabular._reader.table").Table
        if name == "read_table":
            return _importlib.import_module("jaxnn.tabular._reader.read").read_table
        raise AttributeError(f"module 'jaxnn' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
