"""Whisper (Radford et al., 2022): from a spectrogram of 30 seconds to text."""

import functools

import jax
import numpy as np

from jaxnn._core.types import Array, Shape
from jaxnn._model.layer import Layer
from jaxnn.hub._families import drawing
from jaxnn.hub._family import Config, Family, Initializer, Names
from jaxnn.hub._layers import Block, EncoderDecoder, Stack, activation, feed_forward, language_model
from jaxnn.layers._activation import Activation
from jaxnn.layers._attention import Attention
from jaxnn.layers._containers import Sequential
from jaxnn.layers._convolution import Conv
from jaxnn.layers._dense import Dense
from jaxnn.layers._dropout import Dropout
from jaxnn.layers._embedding import Embedding, PositionEmbedding
from jaxnn.layers._norms import LayerNorm
from jaxnn.layers._stacked import Repeat


def _stack(config: Config, side: str, before: dict[str, Layer], positions: int) -> Layer:
    width, rate, decodes = config["d_model"], config["dropout"], side == "decoder"
    attention = functools.partial(
        Attention,
        width,
        config[f"{side}_attention_heads"],
        key_bias=False,
        dropout=config["attention_dropout"],
    )
    function = activation(config, "activation_function")
    mlp = feed_forward(
        width, config[f"{side}_ffn_dim"], function, dropout=config["activation_dropout"]
    )
    cross = attention() if decodes else None
    block = Block(attention(causal=decodes), mlp, LayerNorm(width), dropout=rate, cross=cross)
    before = before | {"positions": PositionEmbedding(positions, width), "dropout": Dropout(rate)}
    return Stack(Sequential(before), Repeat(block, config[f"{side}_layers"]), LayerNorm(width))


def build(config: Config, head: str) -> Layer:
    if head == "embedding":
        raise ValueError("Whisper has no head 'embedding'. Use parts.capture for its encoder.")
    width, gelu = config["d_model"], Activation("gelu", options={"approximate": False})
    hearing = {
        "conv1": Conv(config["num_mel_bins"], width, (3,), padding=1),
        "gelu1": gelu,
        "conv2": Conv(width, width, (3,), stride=2, padding=1),
        "gelu2": gelu,
    }
    encoder = _stack(config, "encoder", hearing, config["max_source_positions"])
    decoder = _stack(config, "decoder", {}, config["max_target_positions"])
    words = Embedding(config["vocab_size"], width)
    body: dict[str, Layer] = {"body": EncoderDecoder(words, encoder, decoder, False)}
    if head == "features":
        return Sequential(body)
    logits = Dense(width, config["vocab_size"], use_bias=False)
    return language_model(body, logits, tied=config["tie_word_embeddings"])


def names(config: Config, head: str) -> Names:
    projections = {"query": "q_proj", "key": "k_proj", "value": "v_proj", "output": "out_proj"}
    block = {"mlp/up": "fc1", "mlp/down": "fc2", "mlp_norm": "final_layer_norm"}
    for half, module in {"attention": "self_attn", "cross": "encoder_attn"}.items():
        block |= {f"{half}/{part}": f"{module}.{name}" for part, name in projections.items()}
        block[f"{half}_norm"] = f"{module}_layer_norm"
    within = {
        **{"before/conv1": "conv1", "before/conv2": "conv2", "before/positions": "embed_positions"},
        **{f"blocks/{path}": "layers.{}." + name for path, name in block.items()},
        "after": "layer_norm",
    }
    return {
        "body/words": "{base}decoder.embed_tokens",
        **{
            f"body/{side}/{path}": "{base}" + f"{side}.{name}"
            for side in ("encoder", "decoder")
            for path, name in within.items()
        },
        "head": "proj_out",
    }


def _sinusoids(key: Array, shape: Shape) -> Array:
    speeds = 10_000 ** -np.linspace(0, 1, shape[1] // 2)
    angles = np.arange(shape[0])[:, None] * speeds
    return jax.numpy.asarray(np.hstack([np.sin(angles), np.cos(angles)]))


def draw(config: Config, path: str) -> Initializer | None:
    if path == "body/encoder/before/positions/weight":
        return _sinusoids
    if path == "body/words/weight":
        return drawing.padded_table(config["init_std"], config["pad_token_id"])
    return jax.nn.initializers.normal(config["init_std"]) if path.endswith("weight") else None


WHISPER = Family(
    build,
    names,
    {"WhisperModel": "features", "WhisperForConditionalGeneration": "next_token"},
    prefix="model.",
    defaults={
        **{"vocab_size": 51865, "num_mel_bins": 80, "d_model": 384, "activation_function": "gelu"},
        **{"encoder_layers": 4, "encoder_attention_heads": 6, "encoder_ffn_dim": 1536},
        **{"decoder_layers": 4, "decoder_attention_heads": 6, "decoder_ffn_dim": 1536},
        **{"max_source_positions": 1500, "max_target_positions": 448, "init_std": 0.02},
        **{"dropout": 0.0, "attention_dropout": 0.0, "activation_dropout": 0.0},
        **{"pad_token_id": 50256, "eos_token_id": 50256, "decoder_start_token_id": 50257},
        **{"tie_word_embeddings": True, "is_encoder_decoder": True},
    },
    fixed={"scale_embedding": False},
    head_modules=("proj_out",),
    ties={"proj_out.weight": "{base}decoder.embed_tokens.weight"},
    max_length=lambda config: config["max_target_positions"],
    draw=draw,
)
