"""Building blocks for the models of a `hub.Family`, such as transformer blocks and task heads.

The built-in families are written with these layers and with those of `jaxnn` itself. `jaxnn.save`
and `jaxnn.load` know all of them, so a model that uses them needs no `custom_layers`.
"""

from jaxnn.hub.layers._builders import (
    get_activation,
    make_feed_forward,
    make_head_dense,
    make_language_model,
    stack_blocks,
)
from jaxnn.hub.layers._embeddings import TokenEmbedding
from jaxnn.hub.layers._heads import Classifier
from jaxnn.hub.layers._images import PatchEmbedding, Shortcut, TokenAndMean
from jaxnn.hub.layers._scaling import Scale, Times
from jaxnn.hub.layers._transformer import Block, EncoderDecoder, Gated, Stack

__all__ = [
    "Block",
    "Classifier",
    "EncoderDecoder",
    "Gated",
    "PatchEmbedding",
    "Scale",
    "Shortcut",
    "Stack",
    "Times",
    "TokenAndMean",
    "TokenEmbedding",
    "get_activation",
    "make_feed_forward",
    "make_head_dense",
    "make_language_model",
    "stack_blocks",
]
