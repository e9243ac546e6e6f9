"""Functions that assemble the sublayers that many pretrained architectures have in common."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence

from jaxnn._model.layer import Layer
from jaxnn.hub.family import Config
from jaxnn.hub.layers._embeddings import TiedLogits
from jaxnn.layers._activation import Activation
from jaxnn.layers._containers import Sequential
from jaxnn.layers._dense import Dense
from jaxnn.layers._dropout import Dropout
from jaxnn.layers._stacked import Repeat

_EXACT_GELU = Activation("gelu", options={"approximate": False})
_TANH_GELU = Activation("gelu")
# The keys are the names that transformers uses.
_ACTIVATIONS = {
    "gelu": _EXACT_GELU,
    "gelu_python": _EXACT_GELU,
    "gelu_new": _TANH_GELU,
    "gelu_pytorch_tanh": _TANH_GELU,
    "gelu_fast": _TANH_GELU,
    "silu": Activation("silu"),
    "swish": Activation("silu"),
    "relu": Activation("relu"),
    "leaky_relu": Activation("leaky_relu"),
    "tanh": Activation("tanh"),
    "sigmoid": Activation("sigmoid"),
}


def get_activation(config: Config, key: str) -> Activation:
    """Returns the activation layer that `config[key]` names, using the names of transformers.

    In those names `"gelu"` is the exact GELU, and `"gelu_new"` is the tanh approximation.

    Args:
        config: A parsed `config.json`.
        key: The key that holds the activation's name, such as `"hidden_act"`.

    Raises:
        ValueError: The activation is not supported.

    >>> get_activation({"hidden_act": "swish"}, "hidden_act")
    Activation('silu')
    """
    if config[key] not in _ACTIVATIONS:
        raise ValueError(f"the config has {key}={config[key]!r}, which jaxnn does not support.")
    return _ACTIVATIONS[config[key]]


def make_feed_forward(
    width: int, inner: int, activation: Layer, *, use_bias: bool = True, dropout: float = 0.0
) -> Sequential:
    """Returns a transformer's feed-forward network, with dense layers named `up` and `down`.

    The network maps inputs of shape `(..., width)` to outputs of the same shape.

    Args:
        width: The number of input and output features.
        inner: The number of hidden features.
        activation: The layer that is applied to the hidden features.
        use_bias: Whether the dense layers have biases.
        dropout: The dropout rate after the activation.

    >>> from jaxnn import Activation
    >>> mlp = make_feed_forward(4, 16, Activation("relu"))
    >>> params = mlp.init(jax.random.key(0))
    >>> params["up"]["weight"].shape, params["down"]["weight"].shape
    ((4, 16), (16, 4))
    """
    layers = {"up": Dense(width, inner, use_bias=use_bias), "activation": activation}
    if dropout:
        layers["dropout"] = Dropout(dropout)
    layers["down"] = Dense(inner, width, use_bias=use_bias)
    return Sequential(layers)


def make_head_dense(width: int, outputs: int, *, use_bias: bool = True) -> Dense:
    """Returns a dense layer for a task head, such as a classifier, with Glorot uniform weights.

    The layer maps `(..., width)` to `(..., outputs)`. The initializer matters when
    `hub.load(..., classes=, key=)` makes a new classifier.

    Args:
        width: The number of input features.
        outputs: The number of output features, such as the number of classes.
        use_bias: Whether the layer has a bias.

    >>> make_head_dense(8, 3).init(jax.random.key(0))["weight"].shape
    (8, 3)
    """
    return Dense(width, outputs, use_bias=use_bias, weight_init="glorot_uniform")


def stack_blocks(blocks: Sequence[Layer]) -> Repeat | Sequential:
    """Returns a layer that applies the blocks in order.

    Args:
        blocks: One layer for each block.

    Returns:
        A `Repeat`, which compiles the block once, if all blocks are equal. Otherwise a
        `Sequential`. The same `names` of a `hub.Family` work for both.

    >>> from jaxnn import Dense
    >>> blocks = stack_blocks([Dense(2, 2)] * 3)
    >>> blocks
    Repeat(Dense(2, 2), 3)
    >>> blocks.init(jax.random.key(0))["weight"].shape
    (3, 2, 2)
    """
    are_equal = all(a == b for a, b in itertools.pairwise(blocks))
    return Repeat(blocks[0], len(blocks)) if are_equal else Sequential(blocks)


def make_language_model(body: Mapping[str, Layer], head: Dense, *, tied: bool) -> Layer:
    """Returns a model that applies the layers of `body` in order, and then computes token logits.

    The model maps token ids of shape `(batch, time)` to logits of shape
    `(batch, time, vocabulary)`.

    Args:
        body: Layers by name. If `tied`, the first must be an `Embedding`, or must hold an
            `Embedding` named `words`, as `hub.layers.TokenEmbedding` and
            `hub.layers.EncoderDecoder` do.
        head: The layer from the body's features to the logits. It gets the name `head`.
        tied: Whether the logits reuse the embedding table as their weight. If so, the model has no
            layer named `head`, and its params have a top-level `bias` if `head` uses a bias.

    >>> from jaxnn import Dense, Embedding
    >>> model = make_language_model({"embed": Embedding(10, 4)}, Dense(4, 10), tied=True)
    >>> params = model.init(jax.random.key(0))
    >>> sorted(params), model.apply(params, [[3, 1, 4]]).shape
    (['bias', 'embed'], (1, 3, 10))
    """
    if tied:
        return TiedLogits(tuple(body), tuple(body.values()), head.use_bias)
    return Sequential({**body, "head": head})
