"""The vision transformer, ViT (Dosovitskiy et al., 2021), and DINOv2 (Oquab et al., 2024).

Each `Family` builds the model from a config, and maps paths in the model to the checkpoint's module
names. In a name, `{}` is the block index and `{base}` is the family's prefix. The argument `head`
names the task of the last layers: "features" (a vector per token), "embedding" or "classes".
"""

import math
from typing import Any

import jax

from jaxnn import Activation, Attention, Dropout, GlobalPool, Layer, LayerNorm, Repeat, Sequential
from jaxnn.hub.family import Config, Family, Head, Initializer, Names, Stored
from jaxnn.hub.layers import (
    Block,
    Gated,
    PatchEmbedding,
    Scale,
    TokenAndMean,
    get_activation,
    make_feed_forward,
    make_head_dense,
)


def _make_body(
    config: Config, mlp: Layer, *, resizes_positions: bool, **block_options: Any
) -> dict[str, Layer]:
    """Returns the named layers that map images to the features of each token.

    With `resizes_positions`, the position embeddings are interpolated for other image sizes.
    """
    width, dropout_rate = config["hidden_size"], config["hidden_dropout_prob"]
    patch_size, image_size = (
        (size, size) if isinstance(size, int) else tuple(size)
        for size in (config["patch_size"], config["image_size"])
    )
    attention = Attention(
        width,
        config["num_attention_heads"],
        head_features=config.get("head_dim"),
        dropout=config["attention_probs_dropout_prob"],
        use_bias=config["qkv_bias"],
        output_bias=True,
    )
    norm = LayerNorm(width, eps=config["layer_norm_eps"])
    block = Block(attention, mlp, norm, **block_options)
    return {
        "embed": PatchEmbedding(
            config["num_channels"], width, patch_size, image_size, resizes_positions
        ),
        "dropout": Dropout(dropout_rate),
        "blocks": Repeat(block, config["num_hidden_layers"]),
        "norm": norm,
    }


def build_vit(config: Config, head: Head) -> Layer:
    width, activation = config["hidden_size"], get_activation(config, "hidden_act")
    mlp = make_feed_forward(width, config["intermediate_size"], activation)
    layers = _make_body(config, mlp, resizes_positions=False, dropout=config["hidden_dropout_prob"])
    if head != "features":
        layers["pool"] = GlobalPool("first")  # The class token.
    if head == "classes":
        layers["head"] = make_head_dense(width, config["num_labels"])
    return Sequential(layers)


def build_dinov2(config: Config, head: Head) -> Layer:
    width = config["hidden_size"]
    inner_width = int(width * config["mlp_ratio"])
    if config["use_swiglu_ffn"]:
        # The gated MLP is two thirds as wide, rounded up to a multiple of 8.
        inner_width = math.ceil(int(inner_width * 2 / 3) / 8) * 8
        mlp: Layer = Gated(width, inner_width, Activation("silu"), use_bias=True)
    else:
        mlp = make_feed_forward(width, inner_width, get_activation(config, "hidden_act"))
    layers = _make_body(
        config, mlp, resizes_positions=True, scale=Scale(width), drop_path=config["drop_path_rate"]
    )
    if head == "embedding":
        layers["pool"] = GlobalPool("first")  # The class token.
    elif head == "classes":
        layers["pool"] = TokenAndMean()  # Concatenates the class token and the patches' mean.
        layers["head"] = make_head_dense(2 * width, config["num_labels"])
    return Sequential(layers)


def _prefix_block_names(blocks_module: str, block_names: dict[str, str]) -> Names:
    """Turns paths and names that are relative to one block into those of the entire model."""
    prefix = "{base}" + blocks_module + ".{}."
    return {f"blocks/{path}": prefix + name for path, name in block_names.items()}


_SHARED_NAMES = {
    "embed/token": "{base}embeddings.cls_token",
    "embed/positions": "{base}embeddings.position_embeddings",
    "embed/patches": "{base}embeddings.patch_embeddings.projection",
    "blocks/attention/query": "{base}encoder.layer.{}.attention.attention.query",
    "blocks/attention/key": "{base}encoder.layer.{}.attention.attention.key",
    "blocks/attention/value": "{base}encoder.layer.{}.attention.attention.value",
    "blocks/attention/output": "{base}encoder.layer.{}.attention.output.dense",
    "norm": "{base}layernorm",
    "head": "classifier",
}
_VIT_NORM_NAMES = {"attention_norm": "layernorm_before", "mlp_norm": "layernorm_after"}
_MLP_NAMES = {"mlp/up": "mlp.fc1", "mlp/down": "mlp.fc2"}
# transformers renames these modules as it loads a checkpoint, and the LoRA adapters of the PEFT
# library use the new names.
_PEFT_ATTENTION_NAMES = {
    "attention/query": "attention.q_proj",
    "attention/key": "attention.k_proj",
    "attention/value": "attention.v_proj",
    "attention/output": "attention.o_proj",
}


def get_vit_names(config: Config, head: Head) -> Names:
    mlp_names = {"mlp/up": "intermediate.dense", "mlp/down": "output.dense"}
    return {**_SHARED_NAMES, **_prefix_block_names("encoder.layer", _VIT_NORM_NAMES | mlp_names)}


def get_vit_peft_names(config: Config, head: Head) -> Names:
    return _prefix_block_names("layers", _VIT_NORM_NAMES | _PEFT_ATTENTION_NAMES | _MLP_NAMES)


def get_dinov2_names(config: Config, head: Head) -> Names:
    block_names = {
        "attention_norm": "norm1",
        "attention_scale/scale": "layer_scale1.lambda1",
        "mlp_norm": "norm2",
        "mlp_scale/scale": "layer_scale2.lambda1",
        **_MLP_NAMES,
    }
    names = {**_SHARED_NAMES, **_prefix_block_names("encoder.layer", block_names)}
    if config["use_swiglu_ffn"]:
        # `weights_in` fuses two projections, and `share=(i, 2)` selects the i-th.
        names["blocks/mlp/gate"] = Stored("{base}encoder.layer.{}.mlp.weights_in", share=(0, 2))
        names["blocks/mlp/up"] = Stored("{base}encoder.layer.{}.mlp.weights_in", share=(1, 2))
        names["blocks/mlp/down"] = Stored("{base}encoder.layer.{}.mlp.weights_out")
    return names


def get_dinov2_peft_names(config: Config, head: Head) -> Names:
    block_names = dict(_PEFT_ATTENTION_NAMES)
    if config["use_swiglu_ffn"]:
        block_names |= {f"mlp/{name}": f"mlp.{name}_proj" for name in ("gate", "up", "down")}
    return _prefix_block_names("encoder.layer", block_names)


def get_dinov2_initializer(config: Config, path: str) -> Initializer | None:
    """Returns a constant initializer for the LayerScale factors, and None for other params."""
    if path.endswith("_scale/scale"):
        return jax.nn.initializers.constant(config.get("layerscale_value", 1.0))
    return None


_DEFAULTS = {
    "initializer_range": 0.02,
    "hidden_size": 768,
    "hidden_act": "gelu",
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "hidden_dropout_prob": 0.0,
    "attention_probs_dropout_prob": 0.0,
    "qkv_bias": True,
    "image_size": 224,
    "num_channels": 3,
}
VIT = Family(
    build=build_vit,
    names=get_vit_names,
    architectures={"ViTModel": "features", "ViTForImageClassification": "classes"},
    prefix="vit.",
    defaults=_DEFAULTS | {"intermediate_size": 3072, "layer_norm_eps": 1e-12, "patch_size": 16},
    head_modules=("{base}pooler", "classifier", "decoder"),
    module_names=get_vit_peft_names,  # The names in adapters, where they differ from `names`.
    image_processor="ViT",
)
DINOV2 = Family(
    build=build_dinov2,
    names=get_dinov2_names,
    architectures={"Dinov2Model": "features", "Dinov2ForImageClassification": "classes"},
    prefix="dinov2.",
    defaults={
        **_DEFAULTS,
        "mlp_ratio": 4,
        "layer_norm_eps": 1e-6,
        "patch_size": 14,
        "use_swiglu_ffn": False,
        "drop_path_rate": 0.0,
    },
    head_modules=("classifier",),
    module_names=get_dinov2_peft_names,
    image_processor="Bit",  # transformers' `BitImageProcessor`.
    draw=get_dinov2_initializer,  # How `hub.init` samples new weights.
)
