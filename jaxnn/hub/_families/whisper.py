"""Whisper (Radford et al., 2022), an encoder-decoder that transcribes 30 seconds of speech.

The `Family` builds the model from a config, and maps paths in the model to the checkpoint's module
names. In a name, `{}` is the block index and `{base}` is the family's `prefix`. The argument `head`
says what the last layers compute, such as "next_token" or "features".
"""

import functools
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np

from jaxnn import (
    Activation,
    Attention,
    Conv,
    Dense,
    Dropout,
    Embedding,
    Frozen,
    Layer,
    LayerNorm,
    PositionEmbedding,
    Repeat,
    Sequential,
)
from jaxnn.hub._families import initializers
from jaxnn.hub.family import Config, Family, Head, Initializer, Names
from jaxnn.hub.layers import (
    Block,
    EncoderDecoder,
    Stack,
    get_activation,
    make_feed_forward,
    make_language_model,
)


def _make_stack(
    config: Config, stack: Literal["encoder", "decoder"], stem: dict[str, Layer], max_length: int
) -> Layer:
    """Returns the encoder or the decoder, which starts with the layers in `stem`."""
    width, dropout_rate, is_decoder = config["d_model"], config["dropout"], stack == "decoder"
    make_attention = functools.partial(
        Attention,
        width,
        config[f"{stack}_attention_heads"],
        key_bias=False,
        dropout=config["attention_dropout"],
    )
    activation = get_activation(config, "activation_function")
    mlp = make_feed_forward(
        width, config[f"{stack}_ffn_dim"], activation, dropout=config["activation_dropout"]
    )
    block = Block(
        make_attention(causal=is_decoder),
        mlp,
        LayerNorm(width),
        dropout=dropout_rate,
        cross=make_attention() if is_decoder else None,
    )
    positions = PositionEmbedding(max_length, width)
    input_layers = {
        **stem,
        "positions": positions if is_decoder else Frozen(positions),  # The encoder's are sinusoids.
        "dropout": Dropout(dropout_rate),
    }
    return Stack(
        before=Sequential(input_layers),
        blocks=Repeat(block, config[f"{stack}_layers"]),
        after=LayerNorm(width),
    )


def build_model(config: Config, head: Head) -> Layer:
    if head == "embedding":
        raise ValueError(
            "Whisper has no head 'embedding'. Use jaxnn.parts.capture to get its encoder's outputs."
        )
    width, gelu = config["d_model"], Activation("gelu", options={"approximate": False})
    conv_stem = {
        "conv1": Conv(config["num_mel_bins"], width, (3,), padding=1),
        "gelu1": gelu,
        "conv2": Conv(width, width, (3,), stride=2, padding=1),
        "gelu2": gelu,
    }
    encoder = _make_stack(config, "encoder", conv_stem, config["max_source_positions"])
    decoder = _make_stack(config, "decoder", {}, config["max_target_positions"])
    embedding = Embedding(
        config["vocab_size"], width, frozen_id=initializers.get_padding_id(config)
    )
    # The encoder reads a spectrogram, so only the decoder uses the token embedding ("words").
    layers = {"body": EncoderDecoder(embedding, encoder, decoder, source_has_words=False)}
    if head == "features":
        return Sequential(layers)
    logits = Dense(width, config["vocab_size"], use_bias=False)
    return make_language_model(layers, logits, tied=config["tie_word_embeddings"])


def get_names(config: Config, head: Head) -> Names:
    projections = {"query": "q_proj", "key": "k_proj", "value": "v_proj", "output": "out_proj"}
    block_names = {"mlp/up": "fc1", "mlp/down": "fc2", "mlp_norm": "final_layer_norm"}
    for sublayer, module in {"attention": "self_attn", "cross": "encoder_attn"}.items():
        for path, name in projections.items():
            block_names[f"{sublayer}/{path}"] = f"{module}.{name}"
        block_names[f"{sublayer}_norm"] = f"{module}_layer_norm"
    stack_names = {
        "before/conv1": "conv1",
        "before/conv2": "conv2",
        "before/positions": "embed_positions",
        **{f"blocks/{path}": "layers.{}." + name for path, name in block_names.items()},
        "after": "layer_norm",
    }
    names = {"body/words": "{base}decoder.embed_tokens", "head": "proj_out"}
    for stack in ("encoder", "decoder"):
        for path, name in stack_names.items():
            names[f"body/{stack}/{path}"] = "{base}" + f"{stack}.{name}"
    return names


def _init_sinusoidal_positions(key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    frequencies = 10_000 ** -np.linspace(0, 1, shape[1] // 2)
    angles = np.arange(shape[0])[:, None] * frequencies
    return jnp.asarray(np.hstack([np.sin(angles), np.cos(angles)]))


def get_initializer(config: Config, path: str) -> Initializer | None:
    """Returns the initializer that transformers uses for a weight, and None for other params."""
    if path == "body/encoder/before/positions/weight":
        return _init_sinusoidal_positions
    if path == "body/words/weight":
        return initializers.make_embedding_initializer(config["init_std"], config["pad_token_id"])
    return jax.nn.initializers.normal(config["init_std"]) if path.endswith("weight") else None


WHISPER = Family(
    build=build_model,
    names=get_names,
    architectures={"WhisperModel": "features", "WhisperForConditionalGeneration": "next_token"},
    prefix="model.",
    defaults={
        "vocab_size": 51865,
        "num_mel_bins": 80,
        "d_model": 384,
        "activation_function": "gelu",
        "encoder_layers": 4,
        "encoder_attention_heads": 6,
        "encoder_ffn_dim": 1536,
        "decoder_layers": 4,
        "decoder_attention_heads": 6,
        "decoder_ffn_dim": 1536,
        "max_source_positions": 1500,
        "max_target_positions": 448,
        "init_std": 0.02,
        "dropout": 0.0,
        "attention_dropout": 0.0,
        "activation_dropout": 0.0,
        "pad_token_id": 50256,
        "eos_token_id": 50256,
        "decoder_start_token_id": 50257,
        "tie_word_embeddings": True,
        "is_encoder_decoder": True,
    },
    fixed={"scale_embedding": False},  # The only supported value of this config key.
    # Training refuses other values of these keys.
    training={"encoder_layerdrop": 0, "decoder_layerdrop": 0, "apply_spec_augment": False},
    head_modules=("proj_out",),
    ties={"proj_out.weight": "{base}decoder.embed_tokens.weight"},  # With `tie_word_embeddings`.
    max_length=lambda config: config["max_target_positions"],
    draw=get_initializer,  # Picks initializers for `hub.init`.
)
