"""ResNet (He et al., 2016), as Microsoft publishes it for transformers, and as timm does."""

from collections.abc import Callable

import jax

from jaxnn._core.types import Array, Json, Shape
from jaxnn._model.layer import Layer
from jaxnn.hub._family import Config, Family, Initializer, Names, Stored
from jaxnn.hub._image_layers import Shortcut
from jaxnn.hub._layers import activation, classifier
from jaxnn.layers._batch_norm import BatchNorm
from jaxnn.layers._containers import Sequential
from jaxnn.layers._convolution import Conv
from jaxnn.layers._pooling import GlobalPool, MaxPool
from jaxnn.layers._stacked import Repeat

_DEFAULTS: dict[str, Json] = {
    **{"num_channels": 3, "embedding_size": 64, "hidden_act": "relu", "layer_type": "bottleneck"},
    **{"hidden_sizes": [256, 512, 1024, 2048], "depths": [3, 4, 6, 3]},
    **{"downsample_in_first_stage": False, "downsample_in_bottleneck": False},
}
_BASIC: dict[str, Json] = {"layer_type": "basic", "hidden_sizes": [64, 128, 256, 512]}
# Strides cannot be read from timm's tensors, so only these exact architectures are known.
_TIMM: dict[str, dict[str, Json]] = {
    "resnet18": _BASIC | {"depths": [2, 2, 2, 2]},
    "resnet34": _BASIC,
    "resnet50": {},
    "resnet101": {"depths": [3, 4, 23, 3]},
    "resnet152": {"depths": [3, 8, 36, 3]},
}


def _unit(
    inputs: int, outputs: int, size: int, stride: int, number: object = ""
) -> dict[str, Layer]:
    conv = Conv(inputs, outputs, (size, size), stride=stride, padding=size // 2, use_bias=False)
    return {f"conv{number}": conv, f"norm{number}": BatchNorm(outputs)}


def _block(config: Config, inputs: int, outputs: int, stride: int) -> Layer:
    if config["layer_type"] == "basic":
        units = [(inputs, outputs, 3, stride), (outputs, outputs, 3, 1)]
    else:
        inner = outputs // 4
        strides = (stride, 1) if config["downsample_in_bottleneck"] else (1, stride)
        units = [
            (inputs, inner, 1, strides[0]),
            (inner, inner, 3, strides[1]),
            (inner, outputs, 1, 1),
        ]
    main: dict[str, Layer] = {}
    for number, unit in enumerate(units, 1):
        # Within a block it is ReLU, whatever the config says.
        main |= {f"relu{number - 1}": activation(_DEFAULTS, "hidden_act")} if main else {}
        main |= _unit(*unit, number)
    shortcut = (
        Sequential(_unit(inputs, outputs, 1, stride)) if (inputs, 1) != (outputs, stride) else None
    )
    return Shortcut(Sequential(main), shortcut, activation(config, "hidden_act"))


def build(config: Config, head: str) -> Layer:
    if config["layer_type"] not in ("basic", "bottleneck"):
        raise ValueError(f"its config has layer_type={config['layer_type']!r}, which is not built.")
    width = config["embedding_size"]
    ending = {
        "activation": activation(config, "hidden_act"),
        "pool": MaxPool((3, 3), stride=2, padding=1),
    }
    body: dict[str, Layer] = {
        "stem": Sequential(_unit(config["num_channels"], width, 7, 2) | ending)
    }
    for i, (outputs, depth) in enumerate(
        zip(config["hidden_sizes"], config["depths"], strict=True)
    ):
        stage = {
            "first": _block(
                config, width, outputs, 2 if i or config["downsample_in_first_stage"] else 1
            )
        }
        if depth > 1:
            stage["blocks"] = Repeat(_block(config, outputs, outputs, 1), depth - 1)
        body[f"stage{i + 1}"], width = Sequential(stage), outputs
    if head != "features":
        body["pool"] = GlobalPool("mean")
    if head == "classes":
        body["head"] = classifier(width, config["num_labels"])
    return Sequential(body)


def _stages(count: int, stage_name: Callable[[int], str], block: dict[str, str]) -> Names:
    names: dict[str, str | Stored] = {}
    for i in range(count):
        for path, name in block.items():
            names[f"stage{i + 1}/first/{path}"] = f"{stage_name(i)}.0.{name}"
            names[f"stage{i + 1}/blocks/{path}"] = Stored(stage_name(i) + ".{}." + name, first=1)
    return names


def microsoft_names(config: Config, head: str) -> Names:
    kinds = {"conv": "convolution", "norm": "normalization"}
    block = {f"shortcut/{kind}": f"shortcut.{name}" for kind, name in kinds.items()}
    block |= {
        f"main/{k}{i + 1}": f"layer.{i}.{name}" for k, name in kinds.items() for i in range(3)
    }
    return {
        **{f"stem/{kind}": "{base}embedder.embedder." + name for kind, name in kinds.items()},
        **_stages(len(config["depths"]), lambda i: "{base}" + f"encoder.stages.{i}.layers", block),
        "head": "classifier.1",
    }


def build_timm(config: Config, head: str) -> Layer:
    if config["architecture"] not in _TIMM:
        raise ValueError(
            f"its architecture is {config['architecture']!r}, and the known ones of timm are "
            f"{', '.join(_TIMM)}. For another, pass a hub.Family as family=."
        )
    arguments = config.get("model_args") or {}
    built = {"num_classes", "in_chans", *["global_pool"] * (arguments.get("global_pool") == "avg")}
    if unknown := arguments.keys() - built:
        raise ValueError(f"its model_args has {min(unknown)}, which jaxnn does not build.")
    sizes = {"num_labels": config["num_labels"], "num_channels": arguments.get("in_chans", 3)}
    return build(_DEFAULTS | _TIMM[config["architecture"]] | sizes, head)


def timm_names(config: Config, head: str) -> Names:
    block = {"shortcut/conv": "downsample.0", "shortcut/norm": "downsample.1"}
    for i in "123":
        block |= {f"main/conv{i}": f"conv{i}", f"main/norm{i}": f"bn{i}"}
    stem = {"stem/conv": "conv1", "stem/norm": "bn1"}
    return {**stem, **_stages(4, lambda i: f"layer{i + 1}", block), "head": "fc"}


def draw(config: Config, path: str) -> Initializer | None:
    """He's normal by the outputs, and PyTorch's uniform weights for the head."""
    if path == "head/weight":
        return jax.nn.initializers.variance_scaling(1 / 3, "fan_in", "uniform")
    return _he_by_outputs if path.endswith("weight") else None


def _he_by_outputs(key: Array, shape: Shape) -> Array:
    height, width, _, outputs = shape[-4:]
    return jax.random.normal(key, shape) * (2 / (height * width * outputs)) ** 0.5


def draw_as_timm(config: Config, path: str) -> Initializer | None:
    """Each block starts as its shortcut, since its last norm has a scale of zero."""
    last = 2 if config["architecture"] in ("resnet18", "resnet34") else 3
    is_last = path.endswith(f"main/norm{last}/scale")
    return jax.nn.initializers.zeros if is_last else draw(config, path)


MICROSOFT = Family(
    build,
    microsoft_names,
    {"ResNetModel": "features", "ResNetForImageClassification": "classes"},
    prefix="resnet.",
    defaults=_DEFAULTS,
    head_modules=("classifier",),
    image_processor="ConvNext",
    draw=draw,
)
TIMM = Family(
    build_timm,
    timm_names,
    {"body": "features", "classifier": "classes"},  # timm names no classes.
    fixed={"global_pool": "avg"},
    head_modules=("fc",),
    draw=draw_as_timm,
)
