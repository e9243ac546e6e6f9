"""Mixtral (Jiang et al., 2024) and Qwen3-MoE: Llama with mixture-of-experts feed-forward layers.

A `Family` says how to build a model from a config, and what the checkpoint calls each module. Both
models reuse Llama's, with their own attention options, feed-forward layers and module names. In a
name, `{base}` is the prefix `model.`, the first `{}` is the block index, and the second is the
expert index. The argument `head` names the model's task, such as `"next_token"`.
"""

import dataclasses
from typing import Any

from jaxnn import Experts, Layer
from jaxnn.hub._families import llama
from jaxnn.hub.family import Config, Head, Names


def _make_experts(config: Config, inner_width: int, num_experts: int, *, normalize: bool) -> Layer:
    """Returns a mixture-of-experts layer, with a load-balancing loss if the config asks for one.

    With `normalize`, the router's weights for the chosen experts are rescaled to sum to 1.
    """
    top_k = config["num_experts_per_tok"]
    balance_weight = 0
    # transformers adds this loss to no classifier's, nor to that of question answering.
    if config["output_router_logits"] and config["architectures"][0].endswith(("LM", "Model")):
        # transformers pools the tokens of all blocks, and its experts' fractions sum to `top_k`.
        # jaxnn adds a loss for each block, whose fractions sum to 1.
        balance_weight = config["router_aux_loss_coef"] * top_k / config["num_hidden_layers"]
    return Experts(
        llama.make_gated_mlp(config, inner_width),
        config["hidden_size"],
        num_experts,
        top_k=top_k,
        normalize=normalize,
        balance=balance_weight,
    )


def _get_mixtral_attention_options(config: Config, block_index: int) -> dict[str, Any]:
    return {"use_bias": False, "window": config.get("sliding_window")}


def _make_mixtral_mlp(config: Config, block_index: int) -> Layer:
    return _make_experts(
        config, config["intermediate_size"], config["num_local_experts"], normalize=True
    )


def _get_mixtral_names(config: Config, head: Head) -> Names:
    return {
        **llama.get_names(config, head),
        "blocks/mlp/router": "{base}layers.{}.block_sparse_moe.gate",
        "blocks/mlp/experts/gate": "{base}layers.{}.block_sparse_moe.experts.{}.w1",
        "blocks/mlp/experts/down": "{base}layers.{}.block_sparse_moe.experts.{}.w2",
        "blocks/mlp/experts/up": "{base}layers.{}.block_sparse_moe.experts.{}.w3",
    }


def _get_qwen_attention_options(config: Config, block_index: int) -> dict[str, Any]:
    return {
        "use_bias": config.get("attention_bias", False),
        "qk_norm_eps": config["rms_norm_eps"],
        "window": config["sliding_window"] if config.get("use_sliding_window") else None,
    }


def _make_qwen_mlp(config: Config, block_index: int) -> Layer:
    """Returns the block's experts, or a plain gated MLP for a block that has no experts."""
    num_experts = config.get("num_local_experts", config["num_experts"])
    has_experts = (
        block_index not in (config.get("mlp_only_layers") or ())
        and (block_index + 1) % config["decoder_sparse_step"] == 0
    )
    if not has_experts or not num_experts:
        return llama.make_gated_mlp(config, config["intermediate_size"])
    return _make_experts(
        config, config["moe_intermediate_size"], num_experts, normalize=config["norm_topk_prob"]
    )


def _get_qwen_names(config: Config, head: Head) -> Names:
    return {
        **llama.get_names(config, head),
        "blocks/mlp/router": "{base}layers.{}.mlp.gate",
        "blocks/mlp/experts/gate": "{base}layers.{}.mlp.experts.{}.gate_proj",
        "blocks/mlp/experts/up": "{base}layers.{}.mlp.experts.{}.up_proj",
        "blocks/mlp/experts/down": "{base}layers.{}.mlp.experts.{}.down_proj",
    }


_ROUTER_DEFAULTS = {"output_router_logits": False, "router_aux_loss_coef": 0.001}
_MIXTRAL_DEFAULTS: Config = {
    "vocab_size": 32000,
    "eos_token_id": 2,
    "intermediate_size": 14336,
    "rms_norm_eps": 1e-5,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "rope_theta": 1e6,
    "num_local_experts": 8,
    "num_experts_per_tok": 2,
    **_ROUTER_DEFAULTS,
}
_QWEN_DEFAULTS: Config = {
    "vocab_size": 151936,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_hidden_layers": 24,
    "num_key_value_heads": 4,
    "max_position_embeddings": 32768,
    "sliding_window": 4096,
    "decoder_sparse_step": 1,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": False,
    **_ROUTER_DEFAULTS,
}
MIXTRAL = dataclasses.replace(
    llama.make_family(
        "Mixtral", _get_mixtral_attention_options, _make_mixtral_mlp, **_MIXTRAL_DEFAULTS
    ),
    names=_get_mixtral_names,
    training={"router_jitter_noise": 0},  # Training refuses other values.
)
QWEN3_MOE = dataclasses.replace(
    llama.make_family("Qwen3Moe", _get_qwen_attention_options, _make_qwen_mlp, **_QWEN_DEFAULTS),
    names=_get_qwen_names,
)
