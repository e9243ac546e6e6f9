"""The few composites that the families share. Model files know them by name."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY

import jax
import jax.numpy as jnp
import numpy as np

from jaxnn._core import checks, value_checks
from jaxnn._core.arrays import upcast
from jaxnn._core.padded import Padded, each_step, strip_lengths
from jaxnn._core.types import (
    AnyArray,
    Array,
    Inputs,
    Json,
    OutputsAndState,
    Params,
    PartName,
    State,
)
from jaxnn._files import architecture
from jaxnn._model.advancing import CarryHook
from jaxnn._model.context import Context, takes_padded
from jaxnn._model.layer import Layer
from jaxnn._model.traits import Traits
from jaxnn.layers._activation import Activation
from jaxnn.layers._composite import Composite, PartRunner
from jaxnn.layers._containers import Sequential
from jaxnn.layers._dense import Dense
from jaxnn.layers._dropout import Dropout
from jaxnn.layers._embedding import Embedding, PositionEmbedding, TableLogits
from jaxnn.layers._sequences import check_max_length
from jaxnn.layers._stacked import Repeat

_EXACT_GELU = Activation("gelu", options={"approximate": False})
_ACTIVATIONS = {
    **dict.fromkeys(["gelu", "gelu_python"], _EXACT_GELU),
    **dict.fromkeys(["gelu_new", "gelu_pytorch_tanh", "gelu_fast"], Activation("gelu")),
    **dict.fromkeys(["silu", "swish"], Activation("silu")),
    **{name: Activation(name) for name in ("relu", "leaky_relu", "tanh", "sigmoid")},
}


def activation(config: Mapping[str, Json], key: str) -> Layer:
    if config[key] not in _ACTIVATIONS:
        raise ValueError(f"its config has {key}={config[key]!r}, which jaxnn does not build.")
    return _ACTIVATIONS[config[key]]


def feed_forward(
    width: int, inner: int, activation: Layer, *, use_bias: bool = True, dropout: float = 0.0
) -> Layer:
    layers = {"up": Dense(width, inner, use_bias=use_bias), "activation": activation}
    layers |= {"dropout": Dropout(dropout)} if dropout else {}
    return Sequential(layers | {"down": Dense(inner, width, use_bias=use_bias)})


def classifier(width: int, classes: int, *, use_bias: bool = True) -> Layer:
    return Dense(width, classes, use_bias=use_bias, weight_init="glorot_uniform")


def stack(blocks: Sequence[Layer]) -> Layer:
    is_uniform = all(a == b for a, b in itertools.pairwise(blocks))
    return Repeat(blocks[0], len(blocks)) if is_uniform else Sequential(blocks)


@architecture.register_built_in("hub.Gated")
class Gated(Composite):
    """A feed-forward network with a gate (Shazeer, 2020)."""

    width: int
    inner: int
    activation: Layer
    use_bias: bool
    _: KW_ONLY
    dropout: float = 0.0

    def parts(self) -> dict[PartName, Layer]:
        up = Dense(self.width, self.inner, use_bias=self.use_bias)
        down = Dense(self.inner, self.width, use_bias=self.use_bias)
        parts: dict[PartName, Layer] = {
            "gate": up,
            "activation": self.activation,
            "up": up,
            "down": down,
        }
        return parts | ({"dropout": Dropout(self.dropout)} if self.dropout else {})

    def traits(self) -> Traits:
        return Traits(stepwise=True)

    def call(self, run: PartRunner, x: Inputs) -> Inputs:
        h = run("activation", run("gate", x)) * run("up", x)
        return run("down", run("dropout", h) if self.dropout else h)


@architecture.register_built_in("hub.Block")
class Block(Composite):
    """Attention and then a feed-forward network, each added to its input.

    Each has a `norm`, of its input if `norm_first` and otherwise of the sum. `scale` is a layer for
    each one's outputs, and `drop_path` is the share of rows that skip it in training.

    It also takes a dict, and gives it back with a new `"steps"`. A `"distance_bias"` in that goes
    to the attention, and a `"memory"` to the `cross` attention, which then comes second.
    """

    attention: Layer
    mlp: Layer
    norm: Layer
    norm_first: bool = True
    dropout: float = 0.0
    attention_dropout: float | None = None  # Of that half's outputs, if it is not `dropout`.
    scale: Layer | None = None
    drop_path: float = 0.0
    _: KW_ONLY
    cross: Layer | None = None
    has_attention_norm: bool = True

    def parts(self) -> dict[PartName, Layer]:
        parts: dict[PartName, Layer] = {}
        first = self.dropout if self.attention_dropout is None else self.attention_dropout
        for name, layer, rate in [
            ("attention", self.attention, first),
            *([("cross", self.cross, self.dropout)] if self.cross else []),
            ("mlp", self.mlp, self.dropout),
        ]:
            parts |= {f"{name}_norm": self.norm, name: layer, f"{name}_dropout": Dropout(rate)}
            parts |= {f"{name}_scale": self.scale} if self.scale else {}
        return parts | ({} if self.has_attention_norm else {"attention_norm": Sequential([])})

    def traits(self) -> Traits:
        return Traits(stepwise=True)

    def call(self, run: PartRunner, x: Inputs) -> Inputs:
        others = dict(x) if isinstance(x, Mapping) else {}
        x = others.pop("steps", x)
        for name in ("attention", "cross", "mlp") if self.cross else ("attention", "mlp"):
            y = run(f"{name}_norm", x) if self.norm_first else x
            if (extra := {"attention": "distance_bias", "cross": "memory"}.get(name)) in others:
                y = {"query": y, extra: others[extra]}
            y = run(f"{name}_dropout", run(name, y))
            if self.scale:
                y = run(f"{name}_scale", y)
            if self.drop_path and run.training:
                stays = jax.random.bernoulli(run.key(), 1 - self.drop_path, (y.shape[0], 1, 1))
                y = y * (stays / (1 - self.drop_path)).astype(y.dtype)
            x = x + y if self.norm_first else run(f"{name}_norm", x + y)
        return others | {"steps": x} if others else x


@architecture.register_built_in("hub.Stack")
class Stack(Composite):
    """Layers `before`, `blocks` and layers `after`, of steps or of `{"steps", "memory"}`.

    With `buckets`, the blocks share a learned bias for the distance between a query and a key
    (Raffel et al., 2020). Half of the buckets have one distance each, and the others ever more, up
    to `reach`. Unless it is `causal`, each direction has half of all buckets.
    """

    before: Layer
    blocks: Layer
    after: Layer
    buckets: int = 0
    heads: int = 0
    reach: int = 128
    causal: bool = False

    def parts(self) -> dict[PartName, Layer]:
        return {"before": self.before, "blocks": self.blocks, "after": self.after}

    def init(self, key: Array) -> Params:
        table = {"distances": jnp.zeros((self.buckets, self.heads))} if self.buckets else {}
        return super().init(key) | table

    def traits(self) -> Traits:
        return Traits(stepwise=True)

    def _input_rule(self, x: AnyArray) -> value_checks.ValueRule | None:
        return self.before._input_rule(x)

    def call(self, run: PartRunner, x: Inputs) -> Inputs:
        inputs = dict(x) if isinstance(x, Mapping) and "steps" in x else {"steps": x}
        steps = inputs["steps"] = run("before", inputs["steps"])
        if self.buckets:
            bias = upcast(run.params["distances"])[self._bucket_of_each_distance()].T
            inputs["distance_bias"] = jnp.broadcast_to(bias, (steps.shape[0], *bias.shape))
        y = run("blocks", inputs)["steps"] if len(inputs) > 1 else run("blocks", steps)
        return run("after", y)

    def _bucket_of_each_distance(self) -> np.ndarray:
        ahead = np.arange(-self.reach, self.reach + 1)
        count = self.buckets if self.causal else self.buckets // 2
        far, exact = (-ahead).clip(0) if self.causal else abs(ahead), count // 2
        # In float32, as the models were trained: some distances lie right on an edge.
        growth = np.log(np.float32(far.clip(exact) / exact)) / np.float32(
            math.log(self.reach / exact)
        )
        wide = (exact + (growth * np.float32(count - exact)).astype(int)).clip(max=count - 1)
        return np.where(far < exact, far, wide) + (0 if self.causal else count * (ahead > 0))


@architecture.register_built_in("hub.EncoderDecoder")
class EncoderDecoder(Composite):
    """From `{"source": ..., "ids": ...}` to the decoder's steps, which see the encoder's."""

    words: Layer
    encoder: Layer
    decoder: Layer
    source_has_words: bool

    def parts(self) -> dict[PartName, Layer]:
        return {"words": self.words, "encoder": self.encoder, "decoder": self.decoder}

    def traits(self) -> Traits:
        return Traits(stepwise=True)

    def call(self, run: PartRunner, x: Inputs) -> Inputs:
        if not isinstance(x, Mapping) or set(x) != {"source", "ids"}:
            raise ValueError(
                'an encoder-decoder takes {"source": ..., "ids": ...}. To decode, use '
                'generate(model, params, [pretrained.start], given={"source": ...}).'
            )
        source = run.once("words", x["source"]) if self.source_has_words else x["source"]
        memory = run.once("encoder", source)
        return run("decoder", {"steps": run("words", x["ids"]), "memory": memory})


@architecture.register_built_in("hub.Times")
class Times(Layer):
    """A fixed factor."""

    factor: float

    def traits(self) -> Traits:
        return Traits(stepwise=True)

    def forward(self, params: Params, state: State, x: Array, context: Context) -> OutputsAndState:
        return x * self.factor, state


@architecture.register_built_in("hub.TiedLogits")
class TiedLogits(Composite):
    """Named layers in turn, of which the first has a table of words. That then gives the logits."""

    names: tuple[str, ...]
    layers: tuple[Layer, ...]
    use_bias: bool = False

    def parts(self) -> dict[PartName, Layer]:
        return dict(zip(self.names, self.layers, strict=True))

    def _table(self, params: Params) -> Array:
        first = params[self.names[0]]
        return first.get("words", first)["weight"]

    def init(self, key: Array) -> Params:
        params = super().init(key)
        return params | ({"bias": jnp.zeros(len(self._table(params)))} if self.use_bias else {})

    def traits(self) -> Traits:
        return Traits(stepwise=True)

    def _input_rule(self, x: AnyArray) -> value_checks.ValueRule | None:
        return self.layers[0]._input_rule(x)

    def call(self, run: PartRunner, x: Inputs) -> Inputs:
        for name in self.names:
            x = run(name, x)
        return x

    @takes_padded
    def forward(self, params: Params, state: State, x: Inputs, context: Context) -> OutputsAndState:
        h, state = super().forward(params, state, x, context)
        table, bias = self._table(params), {"bias": params["bias"]} if self.use_bias else {}
        # As a layer, the head gets its precision, and training can take it in tiles.
        head, inner = (
            TableLogits(len(table), table.shape[1], self.use_bias),
            context._without_hook(CarryHook),
        )
        return inner.run(None, head, {"weight": table} | bias, {}, h)[0], state


def language_model(body: dict[str, Layer], head: Dense, *, tied: bool) -> Layer:
    if tied:
        return TiedLogits(tuple(body), tuple(body.values()), head.use_bias)
    return Sequential(body | {"head": head})


@architecture.register_built_in("hub.TokenEmbedding")
class TokenEmbedding(Composite):
    """BERT's sum of a word, its position and its type. It takes ids, or `{"ids", "types"}`.

    With `padding_id`, positions are RoBERTa's: they begin after that number, and skip that word.
    """

    vocabulary: int
    positions: int
    types: int
    width: int
    padding_id: int | None = None

    def parts(self) -> dict[PartName, Layer]:
        kind = PositionEmbedding if self.padding_id is None else Embedding
        parts: dict[PartName, Layer] = {
            "words": Embedding(self.vocabulary, self.width),
            "positions": kind(self.positions, self.width),
        }
        return parts | ({"types": Embedding(self.types, self.width)} if self.types else {})

    def traits(self) -> Traits:
        return Traits()

    def _limits_length(self) -> bool:
        return True

    def _input_rule(self, x: AnyArray) -> value_checks.ValueRule | None:
        return value_checks.id_rule(x, self.vocabulary)

    def call(self, run: PartRunner, x: Inputs) -> Inputs:
        given = x if isinstance(x, Mapping) else {"ids": x}
        checks.dict_keys("x", given, ["ids"], optional=["types"])
        ids, types = given["ids"], given.get("types")
        if types is not None and not self.types:
            raise ValueError("this model has no types. Give it the ids alone.")
        if isinstance(ids, Padded) and types is not None:
            types = Padded(strip_lengths(types), ids.lengths)
        y = run("words", ids)
        if self.types:
            y += run("types", each_step(jnp.zeros_like, ids) if types is None else types)
        if self.padding_id is None:
            return run("positions", y)
        # The padding comes last, so it changes no count at a real step.
        counts, limit = strip_lengths(ids) != self.padding_id, self.positions - self.padding_id - 1
        positions = counts.cumsum(axis=1) * counts + self.padding_id
        y += run(
            "positions", Padded(positions, ids.lengths) if isinstance(ids, Padded) else positions
        )
        if ids.shape[1] <= limit:
            return y
        ends = ids.lengths if isinstance(ids, Padded) else ids.shape[1]
        return check_max_length(y, ends, limit, f"is longer than the model's limit of {limit}.")


@architecture.register_built_in("hub.UnitLength")
class UnitLength(Layer):
    """Divides each vector by its length."""

    def traits(self) -> Traits:
        return Traits(stepwise=True, float32=True)

    def forward(self, params: Params, state: State, x: Array, context: Context) -> OutputsAndState:
        squares = jnp.square(upcast(x)).sum(axis=-1, keepdims=True)
        return (x * jax.lax.rsqrt(jnp.maximum(squares, 1e-24))).astype(x.dtype), state
