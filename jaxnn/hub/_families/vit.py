"""The vision transformer (Dosovitskiy et al., 2021), and DINOv2 (Oquab et al., 2024)."""

import jax

from jaxnn._core.types import Json
from jaxnn._model.layer import Layer
from jaxnn.hub._family import Config, Family, Initializer, Names, Stored
from jaxnn.hub._image_layers import PatchEmbedding, Scale, TokenAndMean
from jaxnn.hub._layers import Block, Gated, activation, classifier, feed_forward
from jaxnn.layers._activation import Activation
from jaxnn.layers._attention import Attention
from jaxnn.layers._containers import Sequential
from jaxnn.layers._dropout import Dropout
from jaxnn.layers._norms import LayerNorm
from jaxnn.layers._pooling import GlobalPool
from jaxnn.layers._stacked import Repeat


def _body(config: Config, mlp: Layer, *, resizes: bool, **options: Json) -> dict[str, Layer]:
    width, rate = config["hidden_size"], config["hidden_dropout_prob"]
    patch, size = (
        (n, n) if isinstance(n, int) else tuple(n)
        for n in (config["patch_size"], config["image_size"])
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
    return {
        "embed": PatchEmbedding(config["num_channels"], width, patch, size, resizes),
        "dropout": Dropout(rate),
        "blocks": Repeat(
            Block(attention, mlp, norm, dropout=rate, **options), config["num_hidden_layers"]
        ),
        "norm": norm,
    }


def build_vit(config: Config, head: str) -> Layer:
    width = config["hidden_size"]
    mlp = feed_forward(width, config["intermediate_size"], activation(config, "hidden_act"))
    body = _body(config, mlp, resizes=False)
    if head != "features":
        body["pool"] = GlobalPool("first")
    if head == "classes":
        body["head"] = classifier(width, config["num_labels"])
    return Sequential(body)


def build_dinov2(config: Config, head: str) -> Layer:
    width = config["hidden_size"]
    inner = int(width * config["mlp_ratio"])
    if config["use_swiglu_ffn"]:  # Two thirds as wide, rounded up to a multiple of 8.
        mlp: Layer = Gated(width, -(-int(inner * 2 / 3) // 8) * 8, Activation("silu"), True)
    else:
        mlp = feed_forward(width, inner, activation(config, "hidden_act"))
    body = _body(config, mlp, resizes=True, scale=Scale(width), drop_path=config["drop_path_rate"])
    if head == "embedding":
        body["pool"] = GlobalPool("first")
    elif head == "classes":
        body |= {"pool": TokenAndMean(), "head": classifier(2 * width, config["num_labels"])}
    return Sequential(body)


def _in_blocks(stem: str, block: dict[str, str]) -> Names:
    return {f"blocks/{path}": "{base}" + stem + ".{}." + name for path, name in block.items()}


_PROJECTIONS = "query", "key", "value", "output"
_SHARED = {
    "embed/token": "{base}embeddings.cls_token",
    "embed/positions": "{base}embeddings.position_embeddings",
    "embed/patches": "{base}embeddings.patch_embeddings.projection",
    **_in_blocks(
        "encoder.layer", {f"attention/{n}": f"attention.attention.{n}" for n in _PROJECTIONS[:3]}
    ),
    **_in_blocks("encoder.layer", {"attention/output": "attention.output.dense"}),
    "norm": "{base}layernorm",
    "head": "classifier",
}
_VIT_NORMS = {"attention_norm": "layernorm_before", "mlp_norm": "layernorm_after"}
_ATTENTION_MODULES = {f"attention/{name}": f"attention.{name[0]}_proj" for name in _PROJECTIONS}
_MLP_MODULES = {"mlp/up": "mlp.fc1", "mlp/down": "mlp.fc2"}


def vit_names(config: Config, head: str) -> Names:
    mlp = {"mlp/up": "intermediate.dense", "mlp/down": "output.dense"}
    return {**_SHARED, **_in_blocks("encoder.layer", _VIT_NORMS | mlp)}


def vit_modules(config: Config, head: str) -> Names:
    return _in_blocks("layers", _VIT_NORMS | _ATTENTION_MODULES | _MLP_MODULES)


def dinov2_names(config: Config, head: str) -> Names:
    block = {
        **{"attention_norm": "norm1", "attention_scale/scale": "layer_scale1.lambda1"},
        **{"mlp_norm": "norm2", "mlp_scale/scale": "layer_scale2.lambda1", **_MLP_MODULES},
    }
    gated = {
        "blocks/mlp/gate": Stored("{base}encoder.layer.{}.mlp.weights_in", share=(0, 2)),
        "blocks/mlp/up": Stored("{base}encoder.layer.{}.mlp.weights_in", share=(1, 2)),
        "blocks/mlp/down": Stored("{base}encoder.layer.{}.mlp.weights_out"),
    }
    return {
        **_SHARED,
        **_in_blocks("encoder.layer", block),
        **(gated if config["use_swiglu_ffn"] else {}),
    }


def dinov2_modules(config: Config, head: str) -> Names:
    gated = {f"mlp/{name}": f"mlp.{name}_proj" for name in ("gate", "up", "down")}
    return _in_blocks(
        "encoder.layer", _ATTENTION_MODULES | (gated if config["use_swiglu_ffn"] else {})
    )


_DEFAULTS = {
    "initializer_range": 0.02,
    **{"hidden_size": 768, "hidden_act": "gelu"},
    **{"num_hidden_layers": 12, "num_attention_heads": 12},
    **{"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0, "qkv_bias": True},
    **{"image_size": 224, "num_channels": 3},
}


def draw(config: Config, path: str) -> Initializer | None:
    is_factor = path.endswith("_scale/scale")
    return jax.nn.initializers.constant(config.get("layerscale_value", 1.0)) if is_factor else None


VIT = Family(
    build_vit,
    vit_names,
    {"ViTModel": "features", "ViTForImageClassification": "classes"},
    prefix="vit.",
    defaults=_DEFAULTS | {"intermediate_size": 3072, "layer_norm_eps": 1e-12, "patch_size": 16},
    head_modules=("{base}pooler", "classifier", "decoder"),
    module_names=vit_modules,
    image_processor="ViT",
)
DINOV2 = Family(
    build_dinov2,
    dinov2_names,
    {"Dinov2Model": "features", "Dinov2ForImageClassification": "classes"},
    prefix="dinov2.",
    defaults={
        **_DEFAULTS,
        **{"mlp_ratio": 4, "layer_norm_eps": 1e-6, "patch_size": 14},
        **{"use_swiglu_ffn": False, "drop_path_rate": 0.0},
    },
    head_modules=("classifier",),
    module_names=dinov2_modules,
    image_processor="Bit",
    draw=draw,
)
