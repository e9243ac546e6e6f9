"""ResNet (He et al., 2016), in the checkpoint formats of transformers and of timm.

A `Family` describes one format. It builds the model from a config, and maps paths in the model to
the checkpoint's module names. In a name, `{}` is the block index and `{base}` is `Family.prefix`.
The argument `head` says what the model outputs: `"classes"` for logits, `"features"` for the last
feature map, or `"embedding"` for that map's mean.
"""

from collections.abc import Callable
from typing import Any

import jax

from jaxnn import Activation, BatchNorm, Conv, GlobalPool, Layer, MaxPool, Repeat, Sequential
from jaxnn.hub.family import Config, Family, Head, Initializer, Names, Stored
from jaxnn.hub.layers import Shortcut, get_activation, make_head_dense

# The config of ResNet-50 in transformers.
_DEFAULTS: dict[str, Any] = {
    "num_channels": 3,
    "embedding_size": 64,
    "hidden_act": "relu",
    "layer_type": "bottleneck",
    "hidden_sizes": [256, 512, 1024, 2048],
    "depths": [3, 4, 6, 3],
    "downsample_in_first_stage": False,
    "downsample_in_bottleneck": False,
}
_BASIC_BLOCK_CONFIG: dict[str, Any] = {"layer_type": "basic", "hidden_sizes": [64, 128, 256, 512]}
# How each timm architecture differs from `_DEFAULTS`. A timm config gives only a name, and the
# strides cannot be inferred from the tensors, so only these exact architectures are supported.
_TIMM_CONFIGS: dict[str, dict[str, Any]] = {
    "resnet18": _BASIC_BLOCK_CONFIG | {"depths": [2, 2, 2, 2]},
    "resnet34": _BASIC_BLOCK_CONFIG,
    "resnet50": {},
    "resnet101": {"depths": [3, 4, 23, 3]},
    "resnet152": {"depths": [3, 8, 36, 3]},
}


def _make_conv_and_norm(
    in_channels: int, out_channels: int, size: int, stride: int, name_suffix: str = ""
) -> dict[str, Layer]:
    """Returns a convolution with a square kernel of `size`, and its batch norm, by name."""
    conv = Conv(
        in_channels, out_channels, (size, size), stride=stride, padding=size // 2, use_bias=False
    )
    return {f"conv{name_suffix}": conv, f"norm{name_suffix}": BatchNorm(out_channels)}


def _make_block(config: Config, in_channels: int, out_channels: int, stride: int) -> Layer:
    """Returns a basic or a bottleneck residual block."""
    # Each convolution is `(in_channels, out_channels, kernel size, stride)`.
    if config["layer_type"] == "basic":
        convs = [(in_channels, out_channels, 3, stride), (out_channels, out_channels, 3, 1)]
    else:
        inner_channels = out_channels // 4
        strides = (stride, 1) if config["downsample_in_bottleneck"] else (1, stride)
        convs = [
            (in_channels, inner_channels, 1, strides[0]),
            (inner_channels, inner_channels, 3, strides[1]),
            (inner_channels, out_channels, 1, 1),
        ]
    main: dict[str, Layer] = {}
    for i, conv in enumerate(convs):
        if i > 0:  # Between convolutions, transformers uses ReLU regardless of `hidden_act`.
            main[f"relu{i}"] = Activation("relu")
        main |= _make_conv_and_norm(*conv, name_suffix=str(i + 1))
    shortcut = None
    if in_channels != out_channels or stride != 1:
        shortcut = Sequential(_make_conv_and_norm(in_channels, out_channels, size=1, stride=stride))
    return Shortcut(Sequential(main), shortcut, get_activation(config, "hidden_act"))


def build_model(config: Config, head: Head) -> Layer:
    if config["layer_type"] not in ("basic", "bottleneck"):
        raise ValueError(
            f"the config has layer_type={config['layer_type']!r}, which jaxnn does not support."
        )
    channels = config["embedding_size"]
    stem = {
        **_make_conv_and_norm(config["num_channels"], channels, size=7, stride=2),
        "activation": get_activation(config, "hidden_act"),
        "pool": MaxPool((3, 3), stride=2, padding=1),
    }
    layers: dict[str, Layer] = {"stem": Sequential(stem)}
    stage_sizes = zip(config["hidden_sizes"], config["depths"], strict=True)
    for i, (out_channels, depth) in enumerate(stage_sizes):
        # A stage's first block changes the shape. The others are equal, so they form a `Repeat`.
        stride = 2 if i > 0 or config["downsample_in_first_stage"] else 1
        stage = {"first": _make_block(config, channels, out_channels, stride)}
        if depth > 1:
            stage["blocks"] = Repeat(
                _make_block(config, out_channels, out_channels, stride=1), depth - 1
            )
        layers[f"stage{i + 1}"] = Sequential(stage)
        channels = out_channels
    if head != "features":
        layers["pool"] = GlobalPool("mean")
    if head == "classes":
        layers["head"] = make_head_dense(channels, config["num_labels"])
    return Sequential(layers)


def _get_stage_names(
    num_stages: int, get_stage_module: Callable[[int], str], block_names: dict[str, str]
) -> Names:
    """Expands `block_names`, which are relative to one block, to all blocks of all stages."""
    names: dict[str, str | Stored] = {}
    for i in range(num_stages):
        stage_module = get_stage_module(i)
        for path, name in block_names.items():
            names[f"stage{i + 1}/first/{path}"] = f"{stage_module}.0.{name}"
            # Block 0 of the `Repeat` is block 1 of the stage in the checkpoint.
            names[f"stage{i + 1}/blocks/{path}"] = Stored(stage_module + ".{}." + name, first=1)
    return names


def get_names(config: Config, head: Head) -> Names:
    block_names = {
        "shortcut/conv": "shortcut.convolution",
        "shortcut/norm": "shortcut.normalization",
    }
    for i in range(3):
        block_names[f"main/conv{i + 1}"] = f"layer.{i}.convolution"
        block_names[f"main/norm{i + 1}"] = f"layer.{i}.normalization"
    stage_names = _get_stage_names(
        len(config["depths"]), lambda i: "{base}" + f"encoder.stages.{i}.layers", block_names
    )
    return {
        "stem/conv": "{base}embedder.embedder.convolution",
        "stem/norm": "{base}embedder.embedder.normalization",
        **stage_names,
        "head": "classifier.1",
    }


_TIMM_TRAINING_ARGS = {"drop_rate": 0, "drop_path_rate": 0, "drop_block_rate": 0}


def build_timm_model(config: Config, head: Head) -> Layer:
    if config["architecture"] not in _TIMM_CONFIGS:
        raise ValueError(
            f"the config has the architecture {config['architecture']!r}, but the supported timm "
            f"architectures are {', '.join(_TIMM_CONFIGS)}. For another, pass a hub.Family as "
            "family=."
        )
    model_args = config.get("model_args") or {}
    supported_args = {"num_classes", "in_chans", *_TIMM_TRAINING_ARGS}
    if model_args.get("global_pool") == "avg":
        supported_args.add("global_pool")
    if unsupported := model_args.keys() - supported_args:
        raise ValueError(
            f"the config's model_args has {min(unsupported)}, which jaxnn does not support."
        )
    sizes = {"num_labels": config["num_labels"], "num_channels": model_args.get("in_chans", 3)}
    return build_model(_DEFAULTS | _TIMM_CONFIGS[config["architecture"]] | sizes, head)


def get_timm_names(config: Config, head: Head) -> Names:
    block_names = {"shortcut/conv": "downsample.0", "shortcut/norm": "downsample.1"}
    for i in (1, 2, 3):
        block_names[f"main/conv{i}"] = f"conv{i}"
        block_names[f"main/norm{i}"] = f"bn{i}"
    stage_names = _get_stage_names(4, lambda i: f"layer{i + 1}", block_names)
    return {"stem/conv": "conv1", "stem/norm": "bn1", **stage_names, "head": "fc"}


def get_initializer(config: Config, path: str) -> Initializer | None:
    """Returns He normal for a convolution, PyTorch's default for the classifier, or else None."""
    if path == "head/weight":
        return jax.nn.initializers.variance_scaling(1 / 3, "fan_in", "uniform")
    return _he_normal_fan_out if path.endswith("weight") else None


def _he_normal_fan_out(key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    height, width, _, out_channels = shape[-4:]
    return jax.random.normal(key, shape) * (2 / (height * width * out_channels)) ** 0.5


def get_timm_initializer(config: Config, path: str) -> Initializer | None:
    """Like `get_initializer`, but a block's last norm has scale 0, leaving just the shortcut."""
    last_norm = "norm2" if config["architecture"] in ("resnet18", "resnet34") else "norm3"
    if path.endswith(f"main/{last_norm}/scale"):
        return jax.nn.initializers.zeros
    return get_initializer(config, path)


RESNET = Family(
    build=build_model,
    names=get_names,
    architectures={"ResNetModel": "features", "ResNetForImageClassification": "classes"},
    prefix="resnet.",
    defaults=_DEFAULTS,
    head_modules=("classifier",),
    image_processor="ConvNext",
    draw=get_initializer,  # Used by `hub.init` to sample random params.
)
TIMM_RESNET = Family(
    build=build_timm_model,
    names=get_timm_names,
    # A timm config names no Python class, so these keys are placeholders for listing the heads.
    architectures={"body": "features", "classifier": "classes"},
    fixed={"global_pool": "avg"},  # A config with another value is rejected.
    training={"model_args": _TIMM_TRAINING_ARGS},  # Training refuses other values.
    head_modules=("fc",),
    draw=get_timm_initializer,
)
