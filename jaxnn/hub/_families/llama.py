"""Llama (Touvron et al., 2023), and Mistral, Qwen2 and Qwen3, which differ in their attention.

Each `Family` builds the model from a config, and maps paths in the model to the checkpoint's module
names. In a name, `{}` is the block index and `{base}` is the family's `prefix`. The argument `head`
says what the last layers compute, such as "next_token" or "classes".
"""

import functools
from collections.abc import Callable
from typing import Any

from jaxnn import Attention, Embedding, Layer, RMSNorm
from jaxnn.hub._families import initializers, rotary
from jaxnn.hub._families.decoder_heads import add_decoder_head
from jaxnn.hub.family import Config, Family, Head, Names
from jaxnn.hub.layers import Block, Gated, get_activation, stack_blocks

# The variants differ in two functions of `(config, block_index)`. The first returns extra keyword
# arguments for that block's `Attention`, and the second returns its feed-forward network.
AttentionOptionsFn = Callable[[Config, int], dict[str, Any]]
MlpFn = Callable[[Config, int], Layer]


def make_gated_mlp(config: Config, inner_width: int, *, use_bias: bool = False) -> Layer:
    return Gated(config["hidden_size"], inner_width, get_activation(config, "hidden_act"), use_bias)


def build_model(
    get_attention_options: AttentionOptionsFn, make_mlp: MlpFn, config: Config, head: Head
) -> Layer:
    width, num_heads = config["hidden_size"], config["num_attention_heads"]
    head_dim = config.get("head_dim") or width // num_heads
    # RoPE's frequencies, and the factor by which RoPE scaling multiplies the attention scores.
    frequencies, score_factor = rotary.compute_frequencies(config, head_dim)
    make_attention = functools.partial(
        Attention,
        width,
        num_heads,
        kv_heads=config.get("num_key_value_heads"),
        head_features=head_dim,
        scale=score_factor * head_dim**-0.5,
        causal=True,
        rotary=frequencies,
        dropout=config["attention_dropout"] or 0.0,
        max_length=rotary.get_max_length(config),
    )
    norm = RMSNorm(width, eps=config["rms_norm_eps"])
    blocks = [
        Block(make_attention(**get_attention_options(config, i)), make_mlp(config, i), norm)
        for i in range(config["num_hidden_layers"])
    ]
    body: dict[str, Layer] = {
        "embed": Embedding(
            config["vocab_size"], width, frozen_id=initializers.get_padding_id(config)
        ),
        "blocks": stack_blocks(blocks),
        "norm": norm,
    }
    return add_decoder_head(body, width, config, head)


def _make_llama_mlp(config: Config, block_index: int) -> Layer:
    use_bias = config.get("model_type") == "llama" and config.get("mlp_bias", False)
    return make_gated_mlp(config, config["intermediate_size"], use_bias=use_bias)


def _get_llama_attention_options(config: Config, block_index: int) -> dict[str, Any]:
    return {"use_bias": config.get("attention_bias", False)}


def _get_mistral_attention_options(config: Config, block_index: int) -> dict[str, Any]:
    is_sliding = rotary.uses_sliding_window(config, block_index, default=True)
    return {"use_bias": False, "window": config["sliding_window"] if is_sliding else None}


def _get_qwen2_attention_options(config: Config, block_index: int) -> dict[str, Any]:
    return {"use_bias": True, "output_bias": False, "window": _get_qwen_window(config, block_index)}


def _get_qwen3_attention_options(config: Config, block_index: int) -> dict[str, Any]:
    return {
        "use_bias": config.get("attention_bias", False),
        "qk_norm_eps": config["rms_norm_eps"],
        "window": _get_qwen_window(config, block_index),
    }


def _get_qwen_window(config: Config, block_index: int) -> int | None:
    """Returns the size of the block's sliding window, or None for full attention."""
    is_sliding = rotary.uses_sliding_window(
        config, block_index, default=block_index >= config["max_window_layers"]
    )
    return config["sliding_window"] if is_sliding and config.get("use_sliding_window") else None


def get_names(config: Config, head: Head) -> Names:
    block_names = {
        "attention_norm": "input_layernorm",
        "attention/query": "self_attn.q_proj",
        "attention/key": "self_attn.k_proj",
        "attention/value": "self_attn.v_proj",
        "attention/output": "self_attn.o_proj",
        "attention/query_norm": "self_attn.q_norm",
        "attention/key_norm": "self_attn.k_norm",
        "mlp_norm": "post_attention_layernorm",
        "mlp/gate": "mlp.gate_proj",
        "mlp/up": "mlp.up_proj",
        "mlp/down": "mlp.down_proj",
    }
    return {
        "embed": "{base}embed_tokens",
        **{f"blocks/{path}": "{base}layers.{}." + name for path, name in block_names.items()},
        "norm": "{base}norm",
        "head": {"next_token": "lm_head", "answers": "qa_outputs"}.get(head, "score"),
    }


def make_family(
    class_prefix: str,
    get_attention_options: AttentionOptionsFn,
    make_mlp: MlpFn = _make_llama_mlp,
    **defaults: Any,
) -> Family:
    """Returns the family whose classes in transformers start with `class_prefix`, as in "Llama".

    `defaults` are values for the keys that a config omits.
    """
    # In the other families, question answering tensors start with `transformer.`, not `model.`.
    has_one_prefix = class_prefix in ("Mistral", "Mixtral")
    return Family(
        build=functools.partial(build_model, get_attention_options, make_mlp),
        names=get_names,
        architectures={
            f"{class_prefix}Model": "features",
            f"{class_prefix}ForCausalLM": "next_token",
            f"{class_prefix}ForSequenceClassification": "classes",
            f"{class_prefix}ForTokenClassification": "token_classes",
            f"{class_prefix}ForQuestionAnswering": "answers",
        },
        prefix="model.",
        head_prefixes=None if has_one_prefix else {"answers": "transformer."},
        defaults={
            "hidden_size": 4096,
            "num_hidden_layers": 32,
            "num_attention_heads": 32,
            "hidden_act": "silu",
            "rms_norm_eps": 1e-6,
            "attention_dropout": 0.0,
            "tie_word_embeddings": False,
            "initializer_range": 0.02,
            **defaults,
        },
        # The only supported values of these config keys.
        fixed={"is_causal": True, "rope_interleaved": False, "partial_rotary_factor": 1},
        head_modules=("lm_head", "score", "qa_outputs"),
        ties={"lm_head.weight": "{base}embed_tokens.weight"},  # With `tie_word_embeddings`.
        max_length=rotary.get_max_length,
        draw=initializers.get_embedding_initializer,  # Picks initializers for `hub.init`.
    )


LLAMA = make_family(
    "Llama",
    _get_llama_attention_options,
    vocab_size=32000,
    eos_token_id=2,
    intermediate_size=11008,
    max_position_embeddings=2048,
)
MISTRAL = make_family(
    "Mistral",
    _get_mistral_attention_options,
    vocab_size=32000,
    eos_token_id=2,
    intermediate_size=14336,
    max_position_embeddings=131072,
    num_key_value_heads=8,
    sliding_window=4096,
)
_QWEN_DEFAULTS: Config = {
    "vocab_size": 151936,
    "intermediate_size": 22016,
    "max_position_embeddings": 32768,
    "num_key_value_heads": 32,
    "sliding_window": 4096,
    "max_window_layers": 28,
}
QWEN2 = make_family("Qwen2", _get_qwen2_attention_options, **_QWEN_DEFAULTS)
QWEN3 = make_family("Qwen3", _get_qwen3_attention_options, **_QWEN_DEFAULTS, head_dim=128)
