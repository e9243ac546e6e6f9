"""T5 (Raffel et al., 2020) and Flan-T5: an encoder and a decoder that share their words."""

import functools

import jax

from jaxnn._core.types import Json
from jaxnn._model.layer import Layer
from jaxnn.hub._family import Config, Family, Initializer, Names
from jaxnn.hub._layers import (
    Block,
    EncoderDecoder,
    Gated,
    Stack,
    Times,
    activation,
    feed_forward,
    language_model,
)
from jaxnn.layers._attention import Attention
from jaxnn.layers._containers import Sequential
from jaxnn.layers._dense import Dense
from jaxnn.layers._dropout import Dropout
from jaxnn.layers._embedding import Embedding
from jaxnn.layers._norms import RMSNorm
from jaxnn.layers._pooling import GlobalPool
from jaxnn.layers._stacked import Repeat


def _is_gated(config: Config) -> bool:
    return bool(config.get("is_gated_act", config["feed_forward_proj"].startswith("gated-")))


def _mlp(config: Config) -> Layer:
    kind, sizes = config["feed_forward_proj"], (config["d_model"], config["d_ff"])
    name = config.get("dense_act_fn", "gelu_new" if kind == "gated-gelu" else kind.split("-")[-1])
    function, rate = (
        activation({"feed_forward_proj": name}, "feed_forward_proj"),
        config["dropout_rate"],
    )
    if _is_gated(config):
        return Gated(*sizes, function, False, dropout=rate)
    return feed_forward(*sizes, function, use_bias=False, dropout=rate)


def _stack(config: Config, depth: int, *, decodes: bool) -> Layer:
    width, heads, rate = config["d_model"], config["num_heads"], config["dropout_rate"]
    attention = functools.partial(
        Attention,
        width,
        heads,
        head_features=config["d_kv"],
        scale=1.0,
        use_bias=False,
        dropout=rate,
    )
    norm = RMSNorm(width, eps=config["layer_norm_epsilon"])
    cross = attention() if decodes else None
    block = Block(attention(causal=decodes), _mlp(config), norm, dropout=rate, cross=cross)
    return Stack(
        Dropout(rate),
        Repeat(block, depth),
        Sequential({"norm": norm, "dropout": Dropout(rate)}),
        buckets=config["relative_attention_num_buckets"],
        heads=heads,
        reach=config["relative_attention_max_distance"],
        causal=decodes,
    )


def build(config: Config, head: str) -> Layer:
    width, words = config["d_model"], Embedding(config["vocab_size"], config["d_model"])
    encoder = _stack(config, config["num_layers"], decodes=False)
    if head == "embedding":
        return Sequential({"words": words, "encoder": encoder, "pool": GlobalPool("mean")})
    if head == "features" and config.get("architectures") != ["T5Model"]:
        return Sequential({"words": words, "encoder": encoder})
    decoder = _stack(config, config["num_decoder_layers"] or config["num_layers"], decodes=True)
    body: dict[str, Layer] = {"body": EncoderDecoder(words, encoder, decoder, True)}
    if head == "features":
        return Sequential(body)
    is_tied = config["tie_word_embeddings"]
    if config.get("scale_decoder_outputs", is_tied):
        body["scale"] = Times(width**-0.5)
    return language_model(body, Dense(width, config["vocab_size"], use_bias=False), tied=is_tied)


def names(config: Config, head: str) -> Names:
    matrices = {"gate": "wi_0", "up": "wi_1"} if _is_gated(config) else {"up": "wi"}
    found = {"words": "shared"}
    for side in ("encoder", "decoder"):
        halves = {"attention": "SelfAttention"}
        halves |= {"cross": "EncDecAttention"} if side == "decoder" else {}
        for i, (half, module) in enumerate((halves | {"mlp": "DenseReluDense"}).items()):
            layer = side + ".block.{}." + f"layer.{i}."
            inner = (
                matrices | {"down": "wo"}
                if half == "mlp"
                else {n: n[0] for n in ("query", "key", "value", "output")}
            )
            found |= {f"{side}/blocks/{half}/{n}": f"{layer}{module}.{m}" for n, m in inner.items()}
            found[f"{side}/blocks/{half}_norm"] = layer + "layer_norm"
        first = f"{side}.block.0.layer.0.SelfAttention"
        found[f"{side}/distances"] = f"{first}.relative_attention_bias.weight"
        found[f"{side}/after/norm"] = f"{side}.final_layer_norm"
    return found | {f"body/{path}": name for path, name in found.items()} | {"head": "lm_head"}


def draw(config: Config, path: str) -> Initializer | None:
    """The scores have no factor, so the queries start smaller by as much."""
    *_, part, array = path.split("/")
    if array == "scale":
        return jax.nn.initializers.constant(config["initializer_factor"])
    inputs: Json = {
        **dict.fromkeys(("words", "head"), 1),
        "query": config["d_model"] * config["d_kv"],
        "output": config["num_heads"] * config["d_kv"],
        "down": config["d_ff"],
    }.get(part, config["d_model"])
    return jax.nn.initializers.normal(config["initializer_factor"] * inputs**-0.5)


T5 = Family(
    build,
    names,
    {
        "T5EncoderModel": "features",
        "T5Model": "features",
        "T5ForConditionalGeneration": "next_token",
        "T5WithLMHeadModel": "next_token",
    },
    defaults={
        **{"vocab_size": 32128, "d_model": 512, "d_kv": 64, "d_ff": 2048, "num_heads": 8},
        **{"num_layers": 6, "num_decoder_layers": None, "feed_forward_proj": "relu"},
        **{"relative_attention_num_buckets": 32, "relative_attention_max_distance": 128},
        **{"dropout_rate": 0.1, "layer_norm_epsilon": 1e-6, "initializer_factor": 1.0},
        **{"tie_word_embeddings": True, "is_encoder_decoder": True},
        **{"eos_token_id": 1, "decoder_start_token_id": 0},
    },
    fixed={"is_decoder": False},
    leftovers=("*coder.embed_tokens.weight", "*.EncDecAttention.relative_attention_bias.weight"),
    head_modules=("decoder", "lm_head"),
    ties={"lm_head.weight": "shared.weight"},
    draw=draw,
)
