"""Converts a model's architecture (its layers and their fields) to JSON data and back.

Loading looks up each class by name in a fixed table, or among the classes that the user passes. It
never imports a module that the file names, so a file cannot run arbitrary code.
"""

import dataclasses
import importlib
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from jaxnn import layers
from jaxnn._core.types import Json
from jaxnn._model.fields import dataclass_fields, fields
from jaxnn._model.layer import Layer
from jaxnn._model.static_dataclass import BUILT_IN_CLASSES
from jaxnn.layers._edits import Edited, FrozenArrays, LoRA
from jaxnn.layers._experts import ExpertBank
from jaxnn.layers._transformer import Tied

MAX_NESTING = 32
# Built-in layers, by the name that files use for them. A user's class is stored under a different
# JSON key, so it may have the same name as a built-in one.
BUILT_IN: dict[str, type[Layer]] = {
    "Activation": layers.Activation,
    "Attention": layers.Attention,
    "AvgPool": layers.AvgPool,
    "BatchNorm": layers.BatchNorm,
    "Conv": layers.Conv,
    "ConvTranspose": layers.ConvTranspose,
    "Dense": layers.Dense,
    "Dropout": layers.Dropout,
    "DropPath": layers.DropPath,
    "Edited": Edited,
    "Embedding": layers.Embedding,
    "Ensemble": layers.Ensemble,
    "ExpertBank": ExpertBank,
    "Experts": layers.Experts,
    "Flatten": layers.Flatten,
    "Frozen": layers.Frozen,
    "FrozenArrays": FrozenArrays,
    "GRU": layers.GRU,
    "GlobalPool": layers.GlobalPool,
    "GroupNorm": layers.GroupNorm,
    "LSTM": layers.LSTM,
    "LayerNorm": layers.LayerNorm,
    "LoRA": LoRA,
    "LowPrecision": layers.LowPrecision,
    "MaxPool": layers.MaxPool,
    "Parallel": layers.Parallel,
    "PositionEmbedding": layers.PositionEmbedding,
    "RMSNorm": layers.RMSNorm,
    "Remat": layers.Remat,
    "Repeat": layers.Repeat,
    "Reshape": layers.Reshape,
    "Residual": layers.Residual,
    "Resize": layers.Resize,
    "Sequential": layers.Sequential,
    "SpectralNorm": layers.SpectralNorm,
    "Tied": Tied,
    "WeightNorm": layers.WeightNorm,
}
_BUILT_IN_NAMES = {cls: name for name, cls in BUILT_IN.items()}
# `hub` and `tabular` register their layers when they are imported, so loading one of those layers
# must first import its package. The keys are the part of a layer's name before any dot.
_LAZY_PACKAGES = {
    "hub": "jaxnn.hub",
    "Blend": "jaxnn.tabular",
    "TableColumns": "jaxnn.tabular",
    "TableFeatures": "jaxnn.tabular",
}
# Fields that a layer gained after a release. They are stored only if they differ from their
# defaults, so that a model's description still matches the checkpoints of that release.
_OMITTED_IF_DEFAULT = {
    "Attention": {"qk_norm_eps", "output_bias", "weight_init", "max_length", "key_bias", "qk_norm"},
    "AvgPool": {"ceil_mode", "count_include_pad"},
    "Conv": {"padding_mode"},
    "ConvTranspose": {"output_padding", "groups", "dilation"},
    "Dropout": {"shared_axes"},
    "Embedding": {"weight_init", "frozen_id"},
    "GRU": {"weight_init"},
    "LSTM": {"weight_init"},
    "LayerNorm": {"use_bias", "use_scale"},
    "LoRA": {"dropout"},
    "MaxPool": {"ceil_mode"},
    "PositionEmbedding": {"weight_init"},
    "RMSNorm": {"adds_one", "use_scale"},
    "Remat": {"keep"},
    "Resize": {"size", "align_corners", "antialias"},
    "Sequential": {"_names", "_numbered"},
    "hub.Block": {"cross", "has_attention_norm"},
    "hub.Classifier": {"problem", "pad_id"},
    "hub.Gated": {"dropout"},
    "hub.TokenEmbedding": {"frozen_id"},
}
_SCALAR_TYPES = (bool, int, float, str, type(None))
LayerClasses = dict[str, type[Layer]]  # By class name.
_LayerClass = TypeVar("_LayerClass", bound=type[Layer])


def register_built_in(name: str) -> Callable[[_LayerClass], _LayerClass]:
    """Returns a decorator that makes a layer class built in, so that loading finds it."""

    def register(cls: _LayerClass) -> _LayerClass:
        BUILT_IN[name], _BUILT_IN_NAMES[cls] = cls, name
        BUILT_IN_CLASSES.add(cls)
        return cls

    return register


def stored_fields(layer: Layer) -> dict[str, object]:
    """Returns the fields that describe `layer` in a model file or a checkpoint."""
    names = (_BUILT_IN_NAMES.get(base, "") for base in type(layer).__mro__)
    optional = {field for name in names for field in _OMITTED_IF_DEFAULT.get(name, ())}
    defaults = {field.name: field.default for field in dataclass_fields(layer)}
    return {
        name: value
        for name, value in fields(layer).items()
        if name not in optional or value != defaults[name]
    }


def add_custom_class(custom_classes: LayerClasses, cls: type[Layer]) -> None:
    """Adds a user's layer class to `custom_classes`, and raises if another has the same name."""
    if custom_classes.setdefault(cls.__name__, cls) is not cls:
        raise ValueError(f"two different layer classes are named {cls.__name__}. Rename one.")


def _increase_depth(depth: int) -> int:
    if depth >= MAX_NESTING:
        raise ValueError(f"layers are nested deeper than the limit of {MAX_NESTING}.")
    return depth + 1


def to_json(value: object, custom_classes: LayerClasses, depth: int = 0) -> Json:
    """Converts a layer, or one of its fields, to JSON data.

    Each class that is not built in is added to `custom_classes`, to detect clashing names.
    """
    if isinstance(value, Layer):
        json_fields = {
            name: to_json(item, custom_classes, _increase_depth(depth))
            for name, item in stored_fields(value).items()
        }
        if type(value) in _BUILT_IN_NAMES:
            return {"layer": _BUILT_IN_NAMES[type(value)], "fields": json_fields}
        add_custom_class(custom_classes, type(value))
        return {"custom": type(value).__name__, "fields": json_fields}
    if type(value) is tuple:
        return [to_json(item, custom_classes, depth) for item in value]
    value = value.item() if isinstance(value, np.generic) else value
    if type(value) not in _SCALAR_TYPES:
        raise TypeError(
            f"a model file holds no code or objects, so the field {value!r} cannot be saved. For "
            "an activation, use its name or a Layer subclass. For an initializer, save the same "
            "model without weight_init=, which takes the same params. In a layer of your own, "
            "store a string, and look up the object in forward()."
        )
    return value


def from_json(node: Json, custom_classes: LayerClasses, depth: int = 0) -> Any:
    """Rebuilds a layer, or one of its fields, from the output of `to_json`.

    In error messages, "it" is the file, whose path the caller puts in front.
    """
    if isinstance(node, list):
        return tuple(from_json(item, custom_classes, depth) for item in node)
    if not isinstance(node, dict):
        return node
    is_custom = "custom" in node
    name, classes = (node["custom"], custom_classes) if is_custom else (node["layer"], BUILT_IN)
    if not is_custom and (package := _LAZY_PACKAGES.get(str(name).partition(".")[0])):
        importlib.import_module(package)
    if name not in classes:
        advice = "Pass its class in custom_layers=." if is_custom else "Upgrade jaxnn."
        raise ValueError(f"it has the unknown layer {name!r}. {advice}")
    stored = {
        field: from_json(item, custom_classes, _increase_depth(depth))
        for field, item in node["fields"].items()
    }
    cls: Any = classes[name]
    derived = {field.name for field in dataclasses.fields(cls) if not field.init}
    arguments = {field: item for field, item in stored.items() if field not in derived}
    _check_fields_match(cls, arguments)
    return cls(**arguments)


def _check_fields_match(cls: type, stored: dict[str, object]) -> None:
    """Raises if the file has a field that the class lacks, or lacks one that the class requires."""
    declared = {field.name: field for field in dataclasses.fields(cls) if field.init}
    problems = [f"the class has no field {name!r}" for name in stored if name not in declared]
    problems += [
        f"the file has no value for the field {name!r}"
        for name, field in declared.items()
        if name not in stored and field.default is field.default_factory is dataclasses.MISSING
    ]
    if problems:  # "its" refers to the file, whose path a caller puts in front.
        advice = (
            "It may come from a newer jaxnn, so upgrade."
            if cls in _BUILT_IN_NAMES
            else "If the class has changed since, load the file with its earlier fields."
        )
        raise ValueError(f"its {cls.__name__} does not fit: {', and '.join(problems)}. {advice}")
