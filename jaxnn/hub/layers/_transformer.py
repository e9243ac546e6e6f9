"""Transformer layers that the pretrained architectures share: blocks, stacks and gated MLPs.

Each layer is a `Composite`: `parts` names its sublayers, and `call` applies them with
`run(name, x)`. `Traits(stepwise=True)` declares that the layer's own code, apart from its
sublayers, is independent across time steps. Saved model files refer to each class by its registered
name and its fields, so those must not change.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import KW_ONLY

import jax
import jax.numpy as jnp
import numpy as np

from jaxnn._core import value_checks
from jaxnn._core.arrays import upcast
from jaxnn._core.types import AnyArray, Array, Inputs, Params
from jaxnn._files import architecture
from jaxnn._model.layer import Layer
from jaxnn._model.traits import Traits
from jaxnn.layers._composite import Composite, PartRunner
from jaxnn.layers._containers import Sequential
from jaxnn.layers._dense import Dense
from jaxnn.layers._dropout import Dropout

# A `Block` may take a dict. This maps each attention sublayer to the extra item that it reads.
_EXTRA_INPUT_KEYS = {"attention": "distance_bias", "cross": "memory"}


@architecture.register_built_in("hub.Gated")
class Gated(Composite):
    """A gated feed-forward network, `down(activation(gate(x)) * up(x))` (Shazeer, 2020).

    `gate`, `up` and `down` are dense layers. The input and the output have shape `(..., width)`.

    Args:
        width: The number of input and output features.
        inner: The number of hidden features.
        activation: The layer that is applied to the gate. SiLU gives SwiGLU.
        use_bias: Whether the three dense layers have biases.
        dropout: The dropout rate before `down`.

    >>> from jaxnn import Activation
    >>> mlp = Gated(4, 16, Activation("silu"), use_bias=False)
    >>> mlp.apply(mlp.init(jax.random.key(0)), np.ones((2, 4))).shape
    (2, 4)
    """

    width: int
    inner: int
    activation: Layer
    use_bias: bool
    _: KW_ONLY
    dropout: float = 0.0

    def parts(self) -> dict[str, Layer]:
        # A layer holds no params, so "gate" and "up" share this object but not their weights.
        up = Dense(self.width, self.inner, use_bias=self.use_bias)
        down = Dense(self.inner, self.width, use_bias=self.use_bias)
        parts: dict[str, Layer] = {
            "gate": up,
            "activation": self.activation,
            "up": up,
            "down": down,
        }
        if self.dropout:
            parts["dropout"] = Dropout(self.dropout)
        return parts

    def traits(self) -> Traits:
        return Traits(stepwise=True)

    def call(self, run: PartRunner, x: Inputs) -> Inputs:
        hidden = run("activation", run("gate", x)) * run("up", x)
        return run("down", run("dropout", hidden) if self.dropout else hidden)


@architecture.register_built_in("hub.Block")
class Block(Composite):
    """A transformer block: self-attention, optional cross-attention, and a feed-forward network.

    Each of these sublayers has a residual connection and a normalization layer of its own. The
    sublayers are named `attention`, `cross` and `mlp`, and their normalization layers
    `attention_norm`, `cross_norm` and `mlp_norm`.

    The input and the output have shape `(batch, time, width)`. The input may also be a dict with
    these keys, and then the output is the same dict with new `"steps"`:

    - `"steps"`: the hidden states of the time steps, of shape `(batch, time, width)`.
    - `"distance_bias"`: an optional relative position bias, for the self-attention.
    - `"memory"`: an encoder's outputs, for the cross-attention.

    Args:
        attention: The self-attention layer.
        mlp: The feed-forward network.
        norm: The normalization layer. Each sublayer gets a copy with separate params.
        norm_first: Whether to normalize each sublayer's input (pre-norm), and not the residual sum
            (post-norm).
        dropout: The dropout rate for each sublayer's outputs.
        attention_dropout: The dropout rate for the self-attention's outputs. None uses `dropout`.
        scale: A layer that is applied to each sublayer's outputs, such as `hub.layers.Scale` or a
            second norm.
        drop_path: The probability that an example skips a sublayer in training (stochastic depth).
        cross: The cross-attention layer, which runs between `attention` and `mlp`.
        has_attention_norm: Whether the self-attention has a normalization layer.

    >>> from jaxnn import Attention, Dense, LayerNorm
    >>> block = Block(Attention(4, 2), Dense(4, 4), LayerNorm(4))
    >>> block.apply(block.init(jax.random.key(0)), np.ones((2, 3, 4))).shape
    (2, 3, 4)
    """

    attention: Layer
    mlp: Layer
    norm: Layer
    norm_first: bool = True
    dropout: float = 0.0
    attention_dropout: float | None = None
    scale: Layer | None = None
    drop_path: float = 0.0
    _: KW_ONLY
    cross: Layer | None = None
    has_attention_norm: bool = True

    def parts(self) -> dict[str, Layer]:
        attention_rate = self.dropout if self.attention_dropout is None else self.attention_dropout
        sublayers = [("attention", self.attention, attention_rate)]
        if self.cross:
            sublayers.append(("cross", self.cross, self.dropout))
        sublayers.append(("mlp", self.mlp, self.dropout))

        parts: dict[str, Layer] = {}
        for name, layer, rate in sublayers:
            parts |= {f"{name}_norm": self.norm, name: layer, f"{name}_dropout": Dropout(rate)}
            if self.scale:
                parts[f"{name}_scale"] = self.scale
        if not self.has_attention_norm:
            parts["attention_norm"] = Sequential([])  # The identity.
        return parts

    def traits(self) -> Traits:
        return Traits(stepwise=True)

    def call(self, run: PartRunner, x: Inputs) -> Inputs:
        extra_inputs = dict(x) if isinstance(x, Mapping) else {}
        x = extra_inputs.pop("steps", x)
        for name in ("attention", "cross", "mlp") if self.cross else ("attention", "mlp"):
            y = run(f"{name}_norm", x) if self.norm_first else x
            extra_key = _EXTRA_INPUT_KEYS.get(name)
            if extra_key in extra_inputs:
                y = {"query": y, extra_key: extra_inputs[extra_key]}
            y = run(f"{name}_dropout", run(name, y))
            if self.scale:
                y = run(f"{name}_scale", y)
            if self.drop_path and run.training:
                keep = jax.random.bernoulli(run.key(), 1 - self.drop_path, (y.shape[0], 1, 1))
                y = y * (keep / (1 - self.drop_path)).astype(y.dtype)
            x = x + y if self.norm_first else run(f"{name}_norm", x + y)
        return extra_inputs | {"steps": x} if extra_inputs else x


@architecture.register_built_in("hub.Stack")
class Stack(Composite):
    """A transformer encoder or decoder, whose blocks may share a relative position bias.

    The input is a sequence, or `{"steps": sequence, "memory": encoder_outputs}` for a decoder with
    cross-attention. The output has shape `(batch, time, width)`.

    The bias is T5's (Raffel et al., 2020). The distance from a query to a key selects a bucket, and
    the param `distances`, of shape `(buckets, heads)`, holds the attention bias of each bucket.
    Half of the buckets hold one distance each, and the rest hold ranges that grow exponentially.

    Args:
        before: The layer that runs first, such as a position embedding.
        blocks: The `hub.layers.Block` layers, usually in a `Repeat`.
        after: The layer that runs last, such as a final norm.
        buckets: The number of distance buckets, or 0 for no bias.
        heads: The number of attention heads, which the bias needs.
        reach: The maximum distance. All greater distances fall into the last bucket.
        causal: Whether queries only attend to earlier keys. Otherwise each direction gets half of
            the buckets.

    >>> from jaxnn import Attention, Dense, Dropout, LayerNorm, Repeat
    >>> blocks = Repeat(Block(Attention(4, 2), Dense(4, 4), LayerNorm(4)), 2)
    >>> encoder = Stack(Dropout(0.1), blocks, LayerNorm(4), buckets=8, heads=2)
    >>> params = encoder.init(jax.random.key(0))
    >>> params["distances"].shape, encoder.apply(params, np.ones((1, 3, 4))).shape
    ((8, 2), (1, 3, 4))
    """

    before: Layer
    blocks: Layer
    after: Layer
    buckets: int = 0
    heads: int = 0
    reach: int = 128
    causal: bool = False

    def parts(self) -> dict[str, Layer]:
        return {"before": self.before, "blocks": self.blocks, "after": self.after}

    def init(self, key: Array) -> Params:
        table = {"distances": jnp.zeros((self.buckets, self.heads))} if self.buckets else {}
        return super().init(key) | table

    def traits(self) -> Traits:
        return Traits(stepwise=True)

    def _input_rule(self, x: AnyArray) -> value_checks.ValueRule | None:
        """Returns which input values are valid, such as a range of token ids, as `before` says."""
        return self.before._input_rule(x)

    def call(self, run: PartRunner, x: Inputs) -> Inputs:
        inputs = dict(x) if isinstance(x, Mapping) and "steps" in x else {"steps": x}
        hidden = inputs["steps"] = run("before", inputs["steps"])
        if self.buckets:
            bias = upcast(run.params["distances"])[self._compute_distance_buckets()].T
            inputs["distance_bias"] = jnp.broadcast_to(bias, (hidden.shape[0], *bias.shape))
        y = run("blocks", inputs)["steps"] if len(inputs) > 1 else run("blocks", hidden)
        return run("after", y)

    def _compute_distance_buckets(self) -> np.ndarray:
        """Returns the bucket for each key position minus query position, in `-reach..reach`."""
        offset = np.arange(-self.reach, self.reach + 1)
        num_buckets = self.buckets if self.causal else self.buckets // 2  # Per direction.
        distance = (-offset).clip(0) if self.causal else abs(offset)
        num_exact = num_buckets // 2  # These buckets hold one distance each.
        # Use float32, as the models did in training: some distances lie on a bucket's edge.
        log_distance = np.log(np.float32(distance.clip(num_exact) / num_exact))
        log_fraction = log_distance / np.float32(math.log(self.reach / num_exact))
        log_bucket = num_exact + (log_fraction * np.float32(num_buckets - num_exact)).astype(int)
        bucket = np.where(distance < num_exact, distance, log_bucket.clip(max=num_buckets - 1))
        return bucket if self.causal else bucket + np.where(offset > 0, num_buckets, 0)


@architecture.register_built_in("hub.EncoderDecoder")
class EncoderDecoder(Composite):
    """An encoder, and a decoder that attends to the encoder's outputs, as in T5 and Whisper.

    The input is `{"source": encoder_inputs, "ids": decoder_token_ids}`, where the ids have shape
    `(batch, time)`. The source may have a different length. The output is the decoder's features,
    of shape `(batch, time, width)`. `generate` runs the encoder only once.

    Args:
        words: The embedding layer that maps token ids to vectors.
        encoder: The layer that encodes the source.
        decoder: A layer that takes `{"steps": embedded_ids, "memory": encoder_outputs}`, such as a
            `hub.layers.Stack`.
        source_has_words: Whether the source is token ids, which `words` embeds too. Otherwise the
            source goes straight to the encoder, as a spectrogram does.

    >>> from jaxnn import Attention, Dense, Embedding, LayerNorm
    >>> norm = LayerNorm(4)
    >>> encoder = Block(Attention(4, 2), Dense(4, 4), norm)
    >>> block = Block(Attention(4, 2, causal=True), Dense(4, 4), norm, cross=Attention(4, 2))
    >>> decoder = Stack(norm, block, norm)
    >>> model = EncoderDecoder(Embedding(10, 4), encoder, decoder, source_has_words=True)
    >>> x = {"source": np.array([[3, 1, 4, 1, 5]]), "ids": np.array([[0, 2]])}
    >>> model.apply(model.init(jax.random.key(0)), x).shape
    (1, 2, 4)
    """

    words: Layer
    encoder: Layer
    decoder: Layer
    source_has_words: bool

    def parts(self) -> dict[str, Layer]:
        return {"words": self.words, "encoder": self.encoder, "decoder": self.decoder}

    def traits(self) -> Traits:
        return Traits(stepwise=True)

    def call(self, run: PartRunner, x: Inputs) -> Inputs:
        if not isinstance(x, Mapping) or set(x) != {"source", "ids"}:
            raise ValueError(
                'an encoder-decoder takes {"source": ..., "ids": ...}. To decode, use '
                'generate(model, params, [pretrained.start], given={"source": ...}), where '
                "pretrained is the result of hub.load."
            )
        # During generation, `run.once` caches a part's outputs and reuses them for each token.
        source = run.once("words", x["source"]) if self.source_has_words else x["source"]
        memory = run.once("encoder", source)
        return run("decoder", {"steps": run("words", x["ids"]), "memory": memory})
