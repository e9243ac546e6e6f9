"""Mixtral (Jiang et al., 2024) and Qwen3's mixtures: Llama's blocks, with experts."""

import dataclasses

from jaxnn._core.types import Json
from jaxnn._model.layer import Layer
from jaxnn.hub._families import llama
from jaxnn.hub._family import Config, Names
from jaxnn.layers._experts import Experts


def _experts(config: Config, inner: int, count: int, *, normalize: bool) -> Layer:
    """The balance loss is on only if the config asks for it.

    transformers takes it over all blocks at once, with shares that sum to `top_k`. Here each block
    adds its own part of that.
    """
    top_k, depth = config["num_experts_per_tok"], config["num_hidden_layers"]
    balance = (
        config["router_aux_loss_coef"] * top_k / depth if config["output_router_logits"] else 0
    )
    expert, width = llama.gated(config, inner), config["hidden_size"]
    return Experts(expert, width, count, top_k=top_k, normalize=normalize, balance=balance)


def _mixtral_attention(config: Config, block: int) -> dict[str, Json]:
    return {"use_bias": False, "window": config.get("sliding_window")}


def _mixtral_mlp(config: Config, block: int) -> Layer:
    return _experts(
        config, config["intermediate_size"], config["num_local_experts"], normalize=True
    )


def _mixtral_names(config: Config, head: str) -> Names:
    module = "{base}layers.{}.block_sparse_moe."
    matrices = {"gate": "w1", "down": "w2", "up": "w3"}
    return {
        **llama.names(config, head),
        "blocks/mlp/router": module + "gate",
        **{
            f"blocks/mlp/experts/{part}": module + "experts.{}." + w for part, w in matrices.items()
        },
    }


def _qwen_attention(config: Config, block: int) -> dict[str, Json]:
    return {
        "use_bias": config.get("attention_bias", False),
        "qk_norm_eps": config["rms_norm_eps"],
        "window": config["sliding_window"] if config.get("use_sliding_window") else None,
    }


def _qwen_mlp(config: Config, block: int) -> Layer:
    count = config.get("num_local_experts", config["num_experts"])
    is_dense = (
        block in (config.get("mlp_only_layers") or ())
        or (block + 1) % config["decoder_sparse_step"]
    )
    if is_dense or not count:
        return llama.gated(config, config["intermediate_size"])
    return _experts(
        config, config["moe_intermediate_size"], count, normalize=config["norm_topk_prob"]
    )


def _qwen_names(config: Config, head: str) -> Names:
    module = "{base}layers.{}.mlp."
    return {
        **llama.names(config, head),
        "blocks/mlp/router": module + "gate",
        **{
            f"blocks/mlp/experts/{part}": module + "experts.{}." + f"{part}_proj"
            for part in ("gate", "up", "down")
        },
    }


_ROUTING = {"output_router_logits": False, "router_aux_loss_coef": 0.001}
_MIXTRAL: Json = {
    **{"vocab_size": 32000, "eos_token_id": 2, "intermediate_size": 14336, "rms_norm_eps": 1e-5},
    **{"num_key_value_heads": 8, "max_position_embeddings": 131072, "rope_theta": 1e6},
    **{"num_local_experts": 8, "num_experts_per_tok": 2, **_ROUTING},
}
_QWEN: Json = {
    **{"vocab_size": 151936, "hidden_size": 2048, "intermediate_size": 6144},
    **{"num_hidden_layers": 24, "num_key_value_heads": 4, "max_position_embeddings": 32768},
    **{"sliding_window": 4096, "decoder_sparse_step": 1, "moe_intermediate_size": 768},
    **{"num_experts": 128, "num_experts_per_tok": 8, "norm_topk_prob": False, **_ROUTING},
}
MIXTRAL = dataclasses.replace(
    llama.family("Mixtral", _mixtral_attention, _mixtral_mlp, **_MIXTRAL), names=_mixtral_names
)
QWEN3_MOE = dataclasses.replace(
    llama.family("Qwen3Moe", _qwen_attention, _qwen_mlp, **_QWEN), names=_qwen_names
)
