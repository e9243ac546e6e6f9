"""A model's layers as JSON data, and back. No code that a file names is ever imported."""

import dataclasses
import importlib
from collections.abc import Callable
from typing import TypeVar

import numpy as np

from jaxnn import layers
from jaxnn._core.types import Json, Unchecked
from jaxnn._model.fields import dataclass_fields, fields
from jaxnn._model.layer import Layer
from jaxnn._model.static_dataclass import BUILT_IN_CLASSES
from jaxnn.layers._edits import Edited, FrozenArrays, LoRA
from jaxnn.layers._experts import ExpertBank
from jaxnn.layers._transformer import Tied

MAX_NESTING = 32
# The names that files have. A user's class is stored apart, so it may share one.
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
_NAMES = {kind: name for name, kind in BUILT_IN.items()}
# `hub` and `tabular` register their layers when they are imported, so a file that names one of
# those layers imports its package. The keys are the part of a layer's name before any dot.
_LAZY_PACKAGES = {
    "hub": "jaxnn.hub",
    "Blend": "jaxnn.tabular",
    "TableColumns": "jaxnn.tabular",
    "TableFeatures": "jaxnn.tabular",
}
# Fields that a layer gained after a release. They are stored only if they differ from their
# defaults, so that a model is still described as it was in the checkpoints of that release.
_OMITTED_IF_DEFAULT = {
    "Attention": {"qk_norm_eps", "output_bias", "weight_init", "max_length", "key_bias", "qk_norm"},
    "ConvTranspose": {"output_padding"},
    "Embedding": {"weight_init"},
    "GRU": {"weight_init"},
    "LSTM": {"weight_init"},
    "LayerNorm": {"use_bias"},
    "PositionEmbedding": {"weight_init"},
    "RMSNorm": {"adds_one"},
    "Remat": {"keep"},
    "Sequential": {"_names", "_numbered"},
    "hub.Block": {"cross", "has_attention_norm"},
    "hub.Classifier": {"problem", "pad_id"},
    "hub.Gated": {"dropout"},
}
_SCALARS = (bool, int, float, str, type(None))
Classes = dict[str, type[Layer]]
_Class = TypeVar("_Class", bound=type[Layer])


def register_built_in(name: str) -> Callable[[_Class], _Class]:
    """Enters a layer of `hub` or `tabular` as built in, so its files need no `custom_layers`."""

    def entered(kind: _Class) -> _Class:
        BUILT_IN[name], _NAMES[kind] = kind, name
        BUILT_IN_CLASSES.add(kind)
        return kind

    return entered


def stored_fields(layer: Layer) -> dict[str, object]:
    """Returns the fields that describe `layer` in a model file or a checkpoint."""
    names = (_NAMES.get(base, "") for base in type(layer).__mro__)
    optional = {field for name in names for field in _OMITTED_IF_DEFAULT.get(name, ())}
    defaults = {field.name: field.default for field in dataclass_fields(layer)}
    return {
        name: value
        for name, value in fields(layer).items()
        if name not in optional or value != defaults[name]
    }


def enter(custom: Classes, kind: type[Layer]) -> None:
    if custom.setdefault(kind.__name__, kind) is not kind:
        raise ValueError(f"two different layer classes are named {kind.__name__}. Rename one.")


def _deeper(depth: int) -> int:
    if depth >= MAX_NESTING:
        raise ValueError(f"layers are nested deeper than the limit of {MAX_NESTING}.")
    return depth + 1


def describe(value: Unchecked, custom: Classes, depth: int = 0) -> Json:
    if isinstance(value, Layer):
        stored = stored_fields(value).items()
        fields = {name: describe(item, custom, _deeper(depth)) for name, item in stored}
        if type(value) in _NAMES:
            return {"layer": _NAMES[type(value)], "fields": fields}
        enter(custom, type(value))
        return {"custom": type(value).__name__, "fields": fields}
    if type(value) is tuple:
        return [describe(item, custom, depth) for item in value]
    value = value.item() if isinstance(value, np.generic) else value
    if type(value) not in _SCALARS:
        raise TypeError(
            f"a layer's field {value!r} cannot be saved. Store a name, and look it up in forward."
        )
    return value


def build(node: Json, custom: Classes, depth: int = 0) -> Unchecked:
    if isinstance(node, list):
        return tuple(build(item, custom, depth) for item in node)
    if not isinstance(node, dict):
        return node
    name, known = (node["custom"], custom) if "custom" in node else (node["layer"], BUILT_IN)
    if known is BUILT_IN and (package := _LAZY_PACKAGES.get(str(name).partition(".")[0])):
        importlib.import_module(package)
    if name not in known:
        advice = "Pass its class in custom_layers." if "custom" in node else "Upgrade jaxnn."
        raise ValueError(f"it has the unknown layer {name!r}. {advice}")
    stored = {field: build(item, custom, _deeper(depth)) for field, item in node["fields"].items()}
    kind: Unchecked = known[name]
    derived = {field.name for field in dataclasses.fields(kind) if not field.init}
    arguments = {field: item for field, item in stored.items() if field not in derived}
    _require_same_fields(kind, arguments)
    return kind(**arguments)


def _require_same_fields(kind: Unchecked, stored: dict[str, Unchecked]) -> None:
    declared = {field.name: field for field in dataclasses.fields(kind) if field.init}
    problems = [f"the class has no field {name!r}" for name in stored if name not in declared]
    problems += [
        f"the file has no value for the field {name!r}"
        for name, field in declared.items()
        if name not in stored and field.default is field.default_factory is dataclasses.MISSING
    ]
    if problems:
        advice = (
            "It may come from a newer jaxnn, so upgrade."
            if kind in _NAMES
            else "If the class has changed since, load the file with its earlier fields."
        )
        raise ValueError(f"its {kind.__name__} does not fit: {', and '.join(problems)}. {advice}")
