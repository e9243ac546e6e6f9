"""A language model, made of the public layers."""

import functools

from jaxnn._core import checks
from jaxnn._core.types import Inputs, OutputsAndState, Params, PyTree, State
from jaxnn._model.advancing import advance_part
from jaxnn._model.context import Context, takes_padded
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


class Tied(Wrapper, _built_in=True):
    """A `Sequential` that starts with an `Embedding`, whose table then scores its outputs."""

    def traits(self) -> Traits:
        return Traits(stepwise=True)

    @takes_padded
    def forward(self, params: Params, state: State, x: Inputs, context: Context) -> OutputsAndState:
        y, state = context.run(None, self.layer, params, state, x)
        return self._logits(params, y, context), state

    @takes_padded
    def advance(
        self, params: Params, state: State, carry: PyTree, x: Inputs, context: Context
    ) -> tuple[Inputs, PyTree]:
        y, carry = advance_part(self.layer, params, state, carry, x, context)
        return self._logits(params, y, context), carry

    def _logits(self, params: Params, y: Inputs, context: Context) -> Inputs:
        table = params[next(iter(parts_of(self.layer)))]["weight"]
        head = Dense(*table.shape[::-1], use_bias=False)
        return context.run(None, head, {"weight": table.T}, {}, y)[0]

    def _split_final_activation(self) -> tuple[Layer, str | None]:
        return self, None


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
    """Describes a transformer from ids of shape `(batch, time)` to `(batch, time, vocabulary)`.

    It gives logits. Each block has rotary attention and a GELU network of four times the width,
    each after an `RMSNorm` and added to its input. Sequences may have any length.

    Args:
        vocabulary: How many ids there are.
        width: The features of each step.
        depth: How many blocks there are. They are a `Repeat`.
        heads: The heads of attention. `width // heads` must be even.
        causal: Whether a step sees only those up to its own, as `generate` needs.
        dropout: The share dropped from the embeddings, and from what each block adds.
        tie_embeddings: Whether the embedding's table also gives the logits.
        weight_init: As in `init_dense`, for all weights. None leaves each layer its own.

    >>> model = transformer(100, 16, 2, 4)
    >>> model.apply(model.init(jax.random.key(0)), [[3, 1, 4]]).shape
    (1, 3, 100)
    """
    embedding, drop = Embedding(vocabulary, width, weight_init=weight_init), Dropout(dropout)
    norm, drawn = RMSNorm(width), weight_init or "glorot_uniform"
    mix = Attention(width, heads, causal=causal, rotary=10_000, use_bias=False, weight_init=drawn)
    linear = functools.partial(Dense, weight_init=drawn)
    think = [linear(width, 4 * width), Activation("gelu"), linear(4 * width, width)]
    block = Sequential([Residual(Sequential([norm, *layers, drop])) for layers in ([mix], think)])
    layers = [embedding, drop, Repeat(block, checks.count("depth", depth)), norm]
    if checks.flag("tie_embeddings", tie_embeddings):
        return Tied(Sequential(layers))
    return Sequential([*layers, linear(width, vocabulary, use_bias=False)])
