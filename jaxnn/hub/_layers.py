"""The few composites that the families share. Model files know them by name."""

import itertools
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp

from jaxnn._core import checks
from jaxnn._core.arrays import common_float, spread_sum, widen
from jaxnn._core.padded import Padded, each_step, plain
from jaxnn._core.types import Array, Inputs, Json, Name, Outputs, Params, State
from jaxnn._files import architecture
from jaxnn._layers.activations import Activation
from jaxnn._layers.composite import Composite, Run
from jaxnn._layers.containers import Sequential
from jaxnn._layers.convolution import Conv
from jaxnn._layers.dense import Dense
from jaxnn._layers.dropout import Dropout
from jaxnn._layers.embedding import Embedding, PositionEmbedding, TableLogits
from jaxnn._layers.sequences import within_limit
from jaxnn._layers.stacked import Repeat
from jaxnn._model.advancing import Carrying
from jaxnn._model.context import Context, takes_padded
from jaxnn._model.layer import Layer
from jaxnn._model.traits import Traits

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


def feed_forward(width: int, inner: int, activation: Layer) -> Layer:
    return Sequential(
        {"up": Dense(width, inner), "activation": activation, "down": Dense(inner, width)}
    )


def classifier(width: int, classes: int, *, use_bias: bool = True) -> Layer:
    return Dense(width, classes, use_bias=use_bias, weight_init="glorot_uniform")


def stack(blocks: Sequence[Layer]) -> Layer:
    is_uniform = all(a == b for a, b in itertools.pairwise(blocks))
    return Repeat(blocks[0], len(blocks)) if is_uniform else Sequential(blocks)


@architecture.known_as("hub.Gated")
class Gated(Composite):
    """A feed-forward network with a gate (Shazeer, 2020)."""

    width: int
    inner: int
    activation: Layer
    use_bias: bool

    def parts(self) -> dict[Name, Layer]:
        up = Dense(self.width, self.inner, use_bias=self.use_bias)
        down = Dense(self.inner, self.width, use_bias=self.use_bias)
        return {"gate": up, "activation": self.activation, "up": up, "down": down}

    def traits(self) -> Traits:
        return Traits(stepwise=True)

    def call(self, run: Run, x: Inputs) -> Inputs:
        return run("down", run("activation", run("gate", x)) * run("up", x))


@architecture.known_as("hub.Block")
class Block(Composite):
    """Attention and then a feed-forward network, each added to its input.

    Each has a `norm`, of its input if `norm_first` and otherwise of the sum. `scale` is a layer for
    each one's outputs, and `drop_path` is the share of rows that skip it in training.
    """

    attention: Layer
    mlp: Layer
    norm: Layer
    norm_first: bool = True
    dropout: float = 0.0
    attention_dropout: float | None = None  # Of that half's outputs, if it is not `dropout`.
    scale: Layer | None = None
    drop_path: float = 0.0

    def parts(self) -> dict[Name, Layer]:
        parts: dict[Name, Layer] = {}
        first = self.dropout if self.attention_dropout is None else self.attention_dropout
        for name, layer, rate in [
            ("attention", self.attention, first),
            ("mlp", self.mlp, self.dropout),
        ]:
            parts |= {f"{name}_norm": self.norm, name: layer, f"{name}_dropout": Dropout(rate)}
            parts |= {f"{name}_scale": self.scale} if self.scale else {}
        return parts

    def traits(self) -> Traits:
        return Traits(stepwise=True)

    def call(self, run: Run, x: Inputs) -> Inputs:
        for name in ("attention", "mlp"):
            y = run(f"{name}_dropout", run(name, run(f"{name}_norm", x) if self.norm_first else x))
            if self.scale:
                y = run(f"{name}_scale", y)
            if self.drop_path and run.training:
                stays = jax.random.bernoulli(run.key(), 1 - self.drop_path, (y.shape[0], 1, 1))
                y = y * (stays / (1 - self.drop_path)).astype(y.dtype)
            x = x + y if self.norm_first else run(f"{name}_norm", x + y)
        return x


@architecture.known_as("hub.TiedLogits")
class TiedLogits(Composite):
    """Named layers in turn, of which the first has a table of words. That then gives the logits."""

    names: tuple[str, ...]
    layers: tuple[Layer, ...]
    use_bias: bool = False

    def parts(self) -> dict[Name, Layer]:
        return dict(zip(self.names, self.layers, strict=True))

    def _table(self, params: Params) -> Array:
        first = params[self.names[0]]
        return first.get("words", first)["weight"]

    def init(self, key: Array) -> Params:
        params = super().init(key)
        return params | ({"bias": jnp.zeros(len(self._table(params)))} if self.use_bias else {})

    def traits(self) -> Traits:
        return Traits(stepwise=True)

    def call(self, run: Run, x: Inputs) -> Inputs:
        for name in self.names:
            x = run(name, x)
        return x

    @takes_padded
    def forward(self, params: Params, state: State, x: Inputs, context: Context) -> Outputs:
        h, state = super().forward(params, state, x, context)
        table, bias = self._table(params), {"bias": params["bias"]} if self.use_bias else {}
        # As a layer, the head gets its precision, and training can take it in tiles.
        head, inner = (
            TableLogits(len(table), table.shape[1], self.use_bias),
            context._without(Carrying),
        )
        return inner.run(None, head, {"weight": table} | bias, {}, h)[0], state


def language_model(body: dict[str, Layer], head: Dense, *, tied: bool) -> Layer:
    if tied:
        return TiedLogits(tuple(body), tuple(body.values()), head.use_bias)
    return Sequential(body | {"head": head})


@architecture.known_as("hub.TokenEmbedding")
class TokenEmbedding(Composite):
    """BERT's sum of a word, its position and its type. It takes ids, or `{"ids", "types"}`.

    With `padding_id`, positions are RoBERTa's: they begin after that number, and skip that word.
    """

    vocabulary: int
    positions: int
    types: int
    width: int
    padding_id: int | None = None

    def parts(self) -> dict[Name, Layer]:
        kind = PositionEmbedding if self.padding_id is None else Embedding
        parts: dict[Name, Layer] = {
            "words": Embedding(self.vocabulary, self.width),
            "positions": kind(self.positions, self.width),
        }
        return parts | ({"types": Embedding(self.types, self.width)} if self.types else {})

    def traits(self) -> Traits:
        return Traits()

    def _limits_length(self) -> bool:
        return True

    def call(self, run: Run, x: Inputs) -> Inputs:
        given = x if isinstance(x, Mapping) else {"ids": x}
        checks.arrays_in("x", given, ["ids"], optional=["types"])
        ids, types = given["ids"], given.get("types")
        if types is not None and not self.types:
            raise ValueError("this model has no types. Give it the ids alone.")
        if isinstance(ids, Padded) and types is not None:
            types = Padded(plain(types), ids.lengths)
        y = run("words", ids)
        if self.types:
            y += run("types", each_step(jnp.zeros_like, ids) if types is None else types)
        if self.padding_id is None:
            return run("positions", y)
        # The padding comes last, so it changes no count at a real step.
        counts, limit = plain(ids) != self.padding_id, self.positions - self.padding_id - 1
        positions = counts.cumsum(axis=1) * counts + self.padding_id
        y += run(
            "positions", Padded(positions, ids.lengths) if isinstance(ids, Padded) else positions
        )
        if ids.shape[1] <= limit:
            return y
        ends = ids.lengths if isinstance(ids, Padded) else ids.shape[1]
        return within_limit(y, ends, limit, f"is longer than the model's limit of {limit}.")


@architecture.known_as("hub.PatchEmbedding")
class PatchEmbedding(Composite):
    """From images to a class token and a step for each patch, with their positions added.

    The positions are stored for images of `size`. If `resizes`, they are interpolated for others.
    """

    channels: int
    width: int
    patch: tuple[int, int]
    size: tuple[int, int]
    resizes: bool

    def parts(self) -> dict[Name, Layer]:
        return {
            "patches": Conv(
                self.channels, self.width, self.patch, stride=self.patch, padding="valid"
            )
        }

    @property
    def _grid(self) -> tuple[int, int]:
        return self.size[0] // self.patch[0], self.size[1] // self.patch[1]

    def init(self, key: Array) -> Params:
        steps = 1 + self._grid[0] * self._grid[1]
        positions = 0.02 * jax.random.normal(jax.random.fold_in(key, 1), (1, steps, self.width))
        return super().init(key) | {"token": jnp.zeros((1, 1, self.width)), "positions": positions}

    def traits(self) -> Traits:
        return Traits()

    def call(self, run: Run, x: Array) -> Array:
        patches, positions = run("patches", x), run.params["positions"]
        rows, *grid, _ = patches.shape
        placed = positions[:, 1:].reshape(1, *self._grid, self.width)
        if tuple(grid) != self._grid:
            if not self.resizes:
                raise ValueError(
                    f"the model takes images of size {self.size}, but got {x.shape[1:3]}."
                )
            method = jax.image.ResizeMethod.CUBIC_PYTORCH
            placed = jax.image.resize(
                widen(placed), (1, *grid, self.width), method, antialias=False
            )
        patches = spread_sum(patches, placed.astype(patches.dtype)).reshape(
            rows, grid[0] * grid[1], self.width
        )
        token = jnp.broadcast_to(
            widen(run.params["token"] + positions[:, :1]), (rows, 1, self.width)
        )
        return jnp.concatenate([token.astype(patches.dtype), patches], axis=1)


@architecture.known_as("hub.Scale")
class Scale(Layer):
    """A learned factor for each feature."""

    width: int

    def init(self, key: Array) -> Params:
        return {"scale": jnp.ones(self.width)}

    def traits(self) -> Traits:
        return Traits(stepwise=True)

    def forward(self, params: Params, state: State, x: Array, context: Context) -> Outputs:
        # In float32, since the gradient of the broadcast is a sum.
        y = widen(x) * jnp.broadcast_to(widen(params["scale"]), x.shape)
        return y.astype(common_float(x, params["scale"])), state


@architecture.known_as("hub.TokenAndMean")
class TokenAndMean(Layer):
    """The class token beside the mean of the patches."""

    def traits(self) -> Traits:
        return Traits()

    def forward(self, params: Params, state: State, x: Array, context: Context) -> Outputs:
        return jnp.concatenate([x[:, 0], x[:, 1:].mean(axis=1)], axis=-1), state

    def output_steps(self, real_steps: Array) -> None:
        return None


@architecture.known_as("hub.UnitLength")
class UnitLength(Layer):
    """Divides each vector by its length."""

    def traits(self) -> Traits:
        return Traits(stepwise=True, float32=True)

    def forward(self, params: Params, state: State, x: Array, context: Context) -> Outputs:
        squares = jnp.square(widen(x)).sum(axis=-1, keepdims=True)
        return (x * jax.lax.rsqrt(jnp.maximum(squares, 1e-24))).astype(x.dtype), state


@architecture.known_as("hub.Shortcut")
class Shortcut(Composite):
    """A ResNet's block: the activation of `main(x) + shortcut(x)`."""

    main: Layer
    shortcut: Layer | None
    activation: Layer

    def parts(self) -> dict[Name, Layer]:
        shortcut: dict[Name, Layer] = {"shortcut": self.shortcut} if self.shortcut else {}
        return {"main": self.main, **shortcut, "activation": self.activation}

    def traits(self) -> Traits:
        return Traits(stepwise=True)

    def call(self, run: Run, x: Array) -> Array:
        return run("activation", run("main", x) + (run("shortcut", x) if self.shortcut else x))
