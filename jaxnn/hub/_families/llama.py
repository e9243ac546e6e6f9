"""Llama (Touvron et al., 2023), and Mistral, Qwen2 and Qwen3, which differ in their attention."""

import functools
from collections.abc import Callable

from jaxnn._core.types import Json
from jaxnn._model.layer import Layer
from jaxnn.hub._families import drawing, rotary
from jaxnn.hub._families.decoder_heads import with_head
from jaxnn.hub._family import Config, Family, Names
from jaxnn.hub._layers import Block, Gated, activation, stack
from jaxnn.layers._attention import Attention
from jaxnn.layers._embedding import Embedding
from jaxnn.layers._norms import RMSNorm

# From the config and a block's number to further options of its attention.
Options = Callable[[Config, int], dict[str, Json]]
Mlp = Callable[[Config, int], Layer]  # Likewise to its feed-forward network.


def gated(config: Config, inner: int, *, use_bias: bool = False) -> Layer:
    return Gated(config["hidden_size"], inner, activation(config, "hidden_act"), use_bias)


def build(options: Options, mlp: Mlp, config: Config, head: str) -> Layer:
    width, heads = config["hidden_size"], config["num_attention_heads"]
    features = config.get("head_dim") or width // heads
    frequencies, score_factor = rotary.frequencies(config, features)
    attention = functools.partial(
        Attention,
        width,
        heads,
        kv_heads=config.get("num_key_value_heads"),
        head_features=features,
        scale=score_factor * features**-0.5,
        causal=True,
        rotary=frequencies,
        dropout=config["attention_dropout"] or 0.0,
        max_length=rotary.max_length(config),
    )
    norm, depth = RMSNorm(width, eps=config["rms_norm_eps"]), config["num_hidden_layers"]
    blocks = [Block(attention(**options(config, i)), mlp(config, i), norm) for i in range(depth)]
    body = {
        "embed": Embedding(config["vocab_size"], width),
        "blocks": stack(blocks),
        "norm": norm,
    }
    return with_head(body, width, config, head)


def _llama(config: Config, block: int) -> dict[str, Json]:
    return {"use_bias": config.get("attention_bias", False)}


def _mlp(config: Config, block: int) -> Layer:
    has_bias = config.get("model_type") == "llama" and config.get("mlp_bias", False)
    return gated(config, config["intermediate_size"], use_bias=has_bias)


def _mistral(config: Config, block: int) -> dict[str, Json]:
    slides = rotary.is_sliding(config, block, True)
    return {"use_bias": False, "window": config["sliding_window"] if slides else None}


def _qwen2(config: Config, block: int) -> dict[str, Json]:
    return {"use_bias": True, "output_bias": False, "window": _qwen_window(config, block)}


def _qwen3(config: Config, block: int) -> dict[str, Json]:
    added = {"qk_norm_eps": config["rms_norm_eps"], "window": _qwen_window(config, block)}
    return _llama(config, block) | added


def _qwen_window(config: Config, block: int) -> int | None:
    slides = rotary.is_sliding(config, block, block >= config["max_window_layers"])
    return config["sliding_window"] if slides and config.get("use_sliding_window") else None


def names(config: Config, head: str) -> Names:
    block = {
        "attention_norm": "input_layernorm",
        "attention/query": "self_attn.q_proj",
        "attention/key": "self_attn.k_proj",
        "attention/value": "self_attn.v_proj",
        "attention/output": "self_attn.o_proj",
        "attention/query_norm": "self_attn.q_norm",
        "attention/key_norm": "self_attn.k_norm",
        "mlp_norm": "post_attention_layernorm",
        **{f"mlp/{name}": f"mlp.{name}_proj" for name in ("gate", "up", "down")},
    }
    return {
        "embed": "{base}embed_tokens",
        **{f"blocks/{path}": "{base}layers.{}." + name for path, name in block.items()},
        "norm": "{base}norm",
        "head": {"next_token": "lm_head", "answers": "qa_outputs"}.get(head, "score"),
    }


def family(name: str, options: Options, mlp: Mlp = _mlp, **defaults: Json) -> Family:
    return Family(
        functools.partial(build, options, mlp),
        names,
        {
            f"{name}Model": "features",
            f"{name}ForCausalLM": "next_token",
            f"{name}ForSequenceClassification": "classes",
            f"{name}ForTokenClassification": "token_classes",
            f"{name}ForQuestionAnswering": "answers",
        },
        prefix="model.",
        head_prefixes=None if name in ("Mistral", "Mixtral") else {"answers": "transformer."},
        defaults={
            **{"hidden_size": 4096, "num_hidden_layers": 32, "num_attention_heads": 32},
            **{"hidden_act": "silu", "rms_norm_eps": 1e-6, "attention_dropout": 0.0},
            **{"tie_word_embeddings": False, "initializer_range": 0.02, **defaults},
        },
        fixed={"is_causal": True, "rope_interleaved": False, "partial_rotary_factor": 1},
        head_modules=("lm_head", "score", "qa_outputs"),
        ties={"lm_head.weight": "{base}embed_tokens.weight"},
        max_length=rotary.max_length,
        draw=drawing.words,
    )


_WORDS: Json = {"vocab_size": 32000, "eos_token_id": 2}
_QWEN: Json = {
    **{"vocab_size": 151936, "intermediate_size": 22016, "max_position_embeddings": 32768},
    **{"num_key_value_heads": 32, "sliding_window": 4096, "max_window_layers": 28},
}
LLAMA = family("Llama", _llama, **_WORDS, intermediate_size=11008, max_position_embeddings=2048)
MISTRAL = family(
    "Mistral",
    _mistral,
    **_WORDS,
    intermediate_size=14336,
    max_position_embeddings=131072,
    num_key_value_heads=8,
    sliding_window=4096,
)
QWEN2 = family("Qwen2", _qwen2, **_QWEN)
QWEN3 = family("Qwen3", _qwen3, **_QWEN, head_dim=128)
