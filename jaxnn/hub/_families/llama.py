"""Llama (Touvron et al., 2023), and Mistral, Qwen2 and Qwen3, which differ in their attention."""

import functools
from collections.abc import Callable

from jaxnn._core.types import Json
from jaxnn._layers.attention import Attention
from jaxnn._layers.embedding import Embedding
from jaxnn._layers.norms import RMSNorm
from jaxnn._model.layer import Layer
from jaxnn.hub._families import rotary
from jaxnn.hub._families.decoder_heads import with_head
from jaxnn.hub._family import Config, Family, Names
from jaxnn.hub._layers import Block, Gated, activation, stack

# From the config and a block's number to further options of its attention.
Options = Callable[[Config, int], dict[str, Json]]


def build(options: Options, config: Config, head: str) -> Layer:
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
    )
    norm, depth = RMSNorm(width, eps=config["rms_norm_eps"]), config["num_hidden_layers"]
    has_bias = options is _llama and config.get("mlp_bias", False)
    mlp = Gated(width, config["intermediate_size"], activation(config, "hidden_act"), has_bias)
    body = {
        "embed": Embedding(config["vocab_size"], width),
        "blocks": stack([Block(attention(**options(config, i)), mlp, norm) for i in range(depth)]),
        "norm": norm,
    }
    return with_head(body, width, config, head)


def _llama(config: Config, block: int) -> dict[str, Json]:
    return {"use_bias": config.get("attention_bias", False)}


def _mistral(config: Config, block: int) -> dict[str, Json]:
    return {"use_bias": False, "window": config["sliding_window"]}


def _qwen2(config: Config, block: int) -> dict[str, Json]:
    return {"use_bias": True, "output_bias": False, "window": _qwen_window(config, block)}


def _qwen3(config: Config, block: int) -> dict[str, Json]:
    added = {"qk_norm_eps": config["rms_norm_eps"], "window": _qwen_window(config, block)}
    return _llama(config, block) | added


def _qwen_window(config: Config, block: int) -> int | None:
    slides = block >= config["max_window_layers"]
    if kinds := config.get("layer_types"):
        if kinds[block] not in ("full_attention", "sliding_attention"):
            raise ValueError(f"its layer_types has {kinds[block]!r}, which jaxnn does not build.")
        slides = kinds[block] == "sliding_attention"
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


def _family(name: str, options: Options, **defaults: Json) -> Family:
    return Family(
        functools.partial(build, options),
        names,
        {
            f"{name}Model": "features",
            f"{name}ForCausalLM": "next_token",
            f"{name}ForSequenceClassification": "classes",
            f"{name}ForTokenClassification": "token_classes",
            f"{name}ForQuestionAnswering": "answers",
        },
        prefix="model.",
        head_prefixes=None if name == "Mistral" else {"answers": "transformer."},
        defaults={
            **{"hidden_size": 4096, "num_hidden_layers": 32, "num_attention_heads": 32},
            **{"hidden_act": "silu", "rms_norm_eps": 1e-6, "attention_dropout": 0.0},
            **{"tie_word_embeddings": False, **defaults},
        },
        fixed={"is_causal": True, "rope_interleaved": False, "partial_rotary_factor": 1},
        head_modules=("lm_head", "score", "qa_outputs"),
        ties={"lm_head.weight": "{base}embed_tokens.weight"},
        max_length=lambda config: config["max_position_embeddings"],
    )


_WORDS = {"vocab_size": 32000, "eos_token_id": 2}
_QWEN = {
    **{"vocab_size": 151936, "intermediate_size": 22016, "max_position_embeddings": 32768},
    **{"num_key_value_heads": 32, "sliding_window": 4096, "max_window_layers": 28},
}
LLAMA = _family("Llama", _llama, **_WORDS, intermediate_size=11008, max_position_embeddings=2048)
MISTRAL = _family(
    "Mistral",
    _mistral,
    **_WORDS,
    intermediate_size=14336,
    max_position_embeddings=131072,
    num_key_value_heads=8,
    sliding_window=4096,
)
QWEN2 = _family("Qwen2", _qwen2, **_QWEN)
QWEN3 = _family("Qwen3", _qwen3, **_QWEN, head_dim=128)
