"""A ready-made transformer language model and its block, assembled from the public layers."""

from __future__ import annotations

import functools

from jaxnn._core import checks
from jaxnn._core.padded import Padded
from jaxnn._core.types import Array, Inputs, OutputsAndState, Params, PyTree, State
from jaxnn._model.advancing import advance_part
from jaxnn._model.boundary import api_boundary
from jaxnn._model.context import Context, attaches_sequence_lengths
from jaxnn._model.layer import Layer
from jaxnn._model.structure import parts_of
from jaxnn._model.traits import Traits
from jaxnn.layers._activation import Activation
from jaxnn.layers._attention import Attention
from jaxnn.layers._containers import Sequential
from jaxnn.layers._dense import Dense
from jaxnn.layers._dropout import Dropout
from jaxnn.layers._embedding import Embedding
from jaxnn.layers._initializers import WeightInit
from jaxnn.layers._norms import RMSNorm
from jaxnn.layers._stacked import Repeat
from jaxnn.layers._wrappers import Residual, Wrapper


@api_boundary
def transformer(
    vocabulary: int,
    width: int,
    depth: int,
    heads: int,
    *,
    causal: bool = True,
    dropout: float = 0.0,
    tie_embeddings: bool = True,
    weight_init: WeightInit | None = None,
) -> Layer:
    """Builds a transformer that maps token ids to logits.

    It is an `Embedding`, `depth` times a `transformer_block`, an `RMSNorm` and an output layer.
    Positions are encoded by rotary embeddings, so sequences may have any length.

    Args:
        vocabulary: The number of distinct token ids.
        width: The number of features per token.
        depth: The number of blocks. They form a `Repeat`, so their params are stacked.
        heads: The number of attention heads. `width // heads` must be even.
        causal: Whether a token sees only itself and earlier tokens, as `generate` requires.
        dropout: The dropout rate on the embeddings and on each residual branch.
        tie_embeddings: Whether to compute the logits with the transposed embedding table.
        weight_init: The initializer of all weights, as in `init_dense`. With None, the
            embedding uses its own default, and the other layers use `"glorot_uniform"`.

    Returns:
        A model from ids of shape `(batch, time)` to logits of shape `(batch, time, vocabulary)`.

    >>> model = transformer(100, 16, 2, 4)
    >>> model.apply(model.init(jax.random.key(0)), [[3, 1, 4]]).shape
    (1, 3, 100)
    """
    embedding = Embedding(vocabulary, width, weight_init=weight_init)
    dense_init = weight_init or "glorot_uniform"
    block = _make_block(width, heads, causal, dropout, dense_init)
    blocks = Repeat(block, checks.integer("depth", depth))
    layers = [embedding, Dropout(dropout), blocks, RMSNorm(width)]
    if checks.flag("tie_embeddings", tie_embeddings):
        return Tied(Sequential(layers))
    return Sequential([*layers, Dense(width, vocabulary, weight_init=dense_init, use_bias=False)])


@api_boundary
def transformer_block(
    width: int, heads: int, *, causal: bool = False, dropout: float = 0.0
) -> Sequential:
    """Builds the block that `transformer` repeats.

    It applies attention with rotary position embeddings, and then a GELU feed-forward network of
    four times the width. Both have an `RMSNorm` before them and a residual connection around them.
    The outputs are not normalized, so a stack of blocks usually ends with an `RMSNorm`.

    Args:
        width: The number of features per time step.
        heads: The number of attention heads. `width // heads` must be even.
        causal: Whether a time step sees only itself and earlier time steps.
        dropout: The dropout rate on each residual branch.

    Returns:
        A layer from `(batch, time, width)` to the same shape.

    >>> encoder = Sequential([Repeat(transformer_block(16, 4), 2), RMSNorm(16)])
    >>> encoder.apply(encoder.init(jax.random.key(0)), np.ones((5, 3, 16))).shape
    (5, 3, 16)
    """
    return _make_block(checks.integer("width", width), heads, causal, dropout, "glorot_uniform")


def _make_block(
    width: int, heads: int, causal: bool, dropout: float, weight_init: WeightInit
) -> Sequential:
    norm, drop = RMSNorm(width), Dropout(dropout)
    dense = functools.partial(Dense, weight_init=weight_init)
    attention = Attention(  # `rotary` is the base of the rotary embedding's frequencies.
        width, heads, causal=causal, rotary=10_000, use_bias=False, weight_init=weight_init
    )
    feed_forward = [dense(width, 4 * width), Activation("gelu"), dense(4 * width, width)]
    return Sequential(
        [
            Residual(Sequential([norm, attention, drop])),
            Residual(Sequential([norm, *feed_forward, drop])),
        ]
    )


class Tied(Wrapper):
    """A model with tied embeddings, whose logits are `layer(x) @ embedding_table.T`.

    The wrapped `layer` is a `Sequential` whose first layer is the `Embedding`. The wrapper has no
    params of its own, so it runs its sublayers without a name, as `context.run(None, ...)`.
    """

    def traits(self) -> Traits:
        return Traits(stepwise=True)  # The wrapper itself mixes neither examples nor time steps.

    @attaches_sequence_lengths  # Gives padded inputs their lengths back if a caller stripped them.
    def forward(self, params: Params, state: State, x: Inputs, context: Context) -> OutputsAndState:
        y, state = context.run(None, self.layer, params, state, x)
        return self._compute_logits(params, y, context), state

    @attaches_sequence_lengths
    def advance(
        self, params: Params, state: State, carry: PyTree, x: Inputs, context: Context
    ) -> tuple[Inputs, PyTree]:
        # Runs the next time steps during generation. `carry` holds the key-value caches.
        y, carry = advance_part(self.layer, params, state, carry, x, context)
        return self._compute_logits(params, y, context), carry

    def _compute_logits(
        self, params: Params, y: Array | Padded, context: Context
    ) -> Array | Padded:
        embedding_name = next(iter(parts_of(self.layer)))
        table = params[embedding_name]["weight"]
        vocabulary, width = table.shape
        head = Dense(width, vocabulary, use_bias=False)
        return context.run(None, head, params={"weight": table.T}, state={}, x=y)[0]

    def _split_final_activation(self) -> tuple[Layer, str | None]:
        return self, None  # There is no final softmax to split off, since the outputs are logits.
