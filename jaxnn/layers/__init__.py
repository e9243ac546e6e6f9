"""Neural network layers, as pure functions and as classes that combine into models.

A function, such as `dense(params, x)`, applies one layer. A class, such as `Dense(2, 3)`, is an
immutable description of a layer that holds no arrays: `init(key)` returns its params, and
`apply(params, x)` runs it. Combine layers with `Sequential`, or write your own model by subclassing
`Composite`. Every name here is also available directly from `jaxnn`.
"""

from jaxnn._model.context import Context
from jaxnn._model.layer import Layer
from jaxnn._model.traits import Traits
from jaxnn.layers._activation import Activation
from jaxnn.layers._attention import Attention, attention, init_attention
from jaxnn.layers._batch_norm import BatchNorm, batch_norm, init_batch_norm
from jaxnn.layers._composite import Composite, PartRunner
from jaxnn.layers._containers import Parallel, Sequential, mlp
from jaxnn.layers._conv_transpose import ConvTranspose, conv_transpose, init_conv_transpose
from jaxnn.layers._convolution import Conv, conv, init_conv
from jaxnn.layers._dense import Dense, dense, init_dense
from jaxnn.layers._dot_product_attention import dot_product_attention
from jaxnn.layers._dropout import Dropout, DropPath, dropout
from jaxnn.layers._embedding import (
    Embedding,
    PositionEmbedding,
    embedding,
    init_embedding,
    init_position_embedding,
    position_embedding,
    sinusoidal_positions,
)
from jaxnn.layers._experts import Experts
from jaxnn.layers._norms import (
    GroupNorm,
    LayerNorm,
    RMSNorm,
    group_norm,
    init_group_norm,
    init_layer_norm,
    init_rms_norm,
    layer_norm,
    rms_norm,
)
from jaxnn.layers._pooling import AvgPool, GlobalPool, MaxPool, avg_pool, global_pool, max_pool
from jaxnn.layers._recurrent import GRU, LSTM, gru, gru_cell, init_gru, init_lstm, lstm, lstm_cell
from jaxnn.layers._resize import Resize, resize
from jaxnn.layers._rotary import rotary
from jaxnn.layers._shapes import Flatten, Reshape
from jaxnn.layers._stacked import Ensemble, Repeat
from jaxnn.layers._transformer import transformer, transformer_block
from jaxnn.layers._weight_norms import SpectralNorm, WeightNorm
from jaxnn.layers._wrappers import Frozen, LowPrecision, Remat, Residual

__all__ = [
    "GRU",
    "LSTM",
    "Activation",
    "Attention",
    "AvgPool",
    "BatchNorm",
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
    "Flatten",
    "Frozen",
    "GlobalPool",
    "GroupNorm",
    "Layer",
    "LayerNorm",
    "LowPrecision",
    "MaxPool",
    "Parallel",
    "PartRunner",
    "PositionEmbedding",
    "RMSNorm",
    "Remat",
    "Repeat",
    "Reshape",
    "Residual",
    "Resize",
    "Sequential",
    "SpectralNorm",
    "Traits",
    "WeightNorm",
    "attention",
    "avg_pool",
    "batch_norm",
    "conv",
    "conv_transpose",
    "dense",
    "dot_product_attention",
    "dropout",
    "embedding",
    "global_pool",
    "group_norm",
    "gru",
    "gru_cell",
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
    "layer_norm",
    "lstm",
    "lstm_cell",
    "max_pool",
    "mlp",
    "position_embedding",
    "resize",
    "rms_norm",
    "rotary",
    "sinusoidal_positions",
    "transformer",
    "transformer_block",
]
