"""Layers built around a token embedding table: BERT's input embedding, and tied output logits.

Both are a `Composite`: `parts` names the sublayers, and `call` applies them with `run(name, x)`.
Token ids may be an array, or a `Padded`, which holds padded sequences with their lengths. Saved
model files refer to each class by its registered name and its fields, so those must not change.
"""

from __future__ import annotations

from collections.abc import Mapping

import jax.numpy as jnp

from jaxnn._core import checks, value_checks
from jaxnn._core.padded import Padded, each_step, strip_lengths
from jaxnn._core.types import AnyArray, Array, Inputs, OutputsAndState, Params, State
from jaxnn._files import architecture
from jaxnn._model.advancing import CarryHook
from jaxnn._model.context import Context, attaches_sequence_lengths
from jaxnn._model.layer import Layer
from jaxnn._model.traits import Traits
from jaxnn.layers._composite import Composite, PartRunner
from jaxnn.layers._embedding import Embedding, PositionEmbedding, TableLogits
from jaxnn.layers._sequences import check_max_length


@architecture.register_built_in("hub.TokenEmbedding")
class TokenEmbedding(Composite):
    """BERT's input layer: the sum of the embeddings of a token, its position and its token type.

    The input is token ids of shape `(batch, time)`, or `{"ids": ..., "types": ...}`. Token types
    default to 0. The output has shape `(batch, time, width)`. The three tables are the parts
    `words`, `positions` and `types`.

    Args:
        vocabulary: The number of tokens in the vocabulary.
        positions: The number of rows in the position table.
        types: The number of token types, or 0 for a model without them.
        width: The number of output features.
        padding_id: If given, positions are counted as in RoBERTa: they start at `padding_id + 1`,
            and tokens with this id are not counted.
        frozen_id: A token whose vector gets no gradient from this layer, as in `Embedding`.

    >>> layer = TokenEmbedding(vocabulary=10, positions=8, types=2, width=4)
    >>> layer.apply(layer.init(jax.random.key(0)), np.array([[3, 1, 4]])).shape
    (1, 3, 4)
    """

    vocabulary: int
    positions: int
    types: int
    width: int
    padding_id: int | None = None
    frozen_id: int | None = None

    def parts(self) -> dict[str, Layer]:
        parts: dict[str, Layer] = {
            "words": Embedding(self.vocabulary, self.width, frozen_id=self.frozen_id),
            "positions": PositionEmbedding(self.positions, self.width)
            if self.padding_id is None
            else Embedding(self.positions, self.width, frozen_id=self.padding_id),
        }
        if self.types:
            parts["types"] = Embedding(self.types, self.width)
        return parts

    def traits(self) -> Traits:
        return Traits()  # Examples are independent, and padding does not affect the outputs.

    def _limits_length(self) -> bool:
        """Returns True, because this layer rejects sequences that outrun the position table."""
        return True

    def _input_rule(self, x: AnyArray) -> value_checks.ValueRule | None:
        """Returns the check that every token id lies within the vocabulary."""
        return value_checks.id_rule(x, self.vocabulary)

    def call(self, run: PartRunner, x: Inputs) -> Inputs:
        inputs = x if isinstance(x, Mapping) else {"ids": x}
        checks.dict_keys("x", inputs, ["ids"], optional=["types"])
        ids, types = inputs["ids"], inputs.get("types")
        if types is not None and not self.types:
            raise ValueError("this model has no token types. Pass only the ids.")
        if isinstance(ids, Padded) and types is not None:
            types = Padded(strip_lengths(types), ids.lengths)

        y = run("words", ids)
        if self.types:
            # `each_step` applies the function to the values of a `Padded`, and keeps the lengths.
            y += run("types", each_step(jnp.zeros_like, ids) if types is None else types)
        if self.padding_id is None:
            return run("positions", y)

        # A `Padded` has its padding at the end, so the padding never shifts a real token's count.
        is_counted = strip_lengths(ids) != self.padding_id
        positions = is_counted.cumsum(axis=1) * is_counted + self.padding_id
        if isinstance(ids, Padded):
            positions = Padded(positions, ids.lengths)
        y += run("positions", positions)

        limit = self.positions - self.padding_id - 1
        if ids.shape[1] <= limit:
            return y
        lengths = ids.lengths if isinstance(ids, Padded) else ids.shape[1]
        return check_max_length(y, lengths, limit, f"is longer than the model's limit of {limit}.")


@architecture.register_built_in("hub.TiedLogits")
class TiedLogits(Composite):
    """A sequence of layers, followed by token logits that reuse the first layer's embedding table.

    Args:
        names: The name of each layer.
        layers: The layers, in order. The first is an `Embedding`, or holds one named `words`.
        use_bias: Whether the logits have a bias.
    """

    names: tuple[str, ...]
    layers: tuple[Layer, ...]
    use_bias: bool = False

    def parts(self) -> dict[str, Layer]:
        return dict(zip(self.names, self.layers, strict=True))

    def _get_table(self, params: Params) -> Array:
        """Returns the embedding table, of shape `(vocabulary, width)`."""
        first_params = params[self.names[0]]
        return first_params.get("words", first_params)["weight"]

    def init(self, key: Array) -> Params:
        params = super().init(key)
        if self.use_bias:
            return params | {"bias": jnp.zeros(len(self._get_table(params)))}
        return params

    def traits(self) -> Traits:
        return Traits(stepwise=True)  # Its own code treats each time step independently.

    def _input_rule(self, x: AnyArray) -> value_checks.ValueRule | None:
        """Returns the first layer's check on input values, such as the range of token ids."""
        return self.layers[0]._input_rule(x)

    def call(self, run: PartRunner, x: Inputs) -> Inputs:
        for name in self.names:
            x = run(name, x)
        return x

    @attaches_sequence_lengths
    def forward(self, params: Params, state: State, x: Inputs, context: Context) -> OutputsAndState:
        features, state = super().forward(params, state, x, context)  # This runs `call`.
        table = self._get_table(params)
        head_params = {"weight": table}
        if self.use_bias:
            head_params["bias"] = params["bias"]
        # The matmul runs as a layer, so that mixed precision applies to it, and so that training
        # can compute the large logits for a few rows at a time.
        head = TableLogits(len(table), table.shape[1], self.use_bias)
        # `CarryHook` manages each part's cache during generation, and this head has no cache.
        head_context = context._without_hook(CarryHook)
        # The head is not one of `parts()`, so its name is None.
        logits, _ = head_context.run(None, head, head_params, state={}, x=features)
        return logits, state
