"""A model's layers as JSON data, and back. No code that a file names is ever imported."""

import dataclasses
from collections.abc import Callable
from typing import TypeVar

import numpy as np

from jaxnn._core.types import Json, Unchecked
from jaxnn._layers import (
    activations,
    attention,
    batch_norm,
    containers,
    convolution,
    dense,
    dropout,
    edits,
    embedding,
    experts,
    norms,
    pooling,
    recurrent,
    resize,
    shapes,
    stacked,
    transformer,
    weight_norms,
    wrappers,
)
from jaxnn._model.description import BUILT_IN_CLASSES
from jaxnn._model.fields import stored_fields
from jaxnn._model.layer import Layer

MAX_NESTING = 32
# The names that files have. A user's class is stored apart, so it may share one.
BUILT_IN: dict[str, type[Layer]] = {
    "Activation": activations.Activation,
    "Attention": attention.Attention,
    "AvgPool": pooling.AvgPool,
    "BatchNorm": batch_norm.BatchNorm,
    "Conv": convolution.Conv,
    "ConvTranspose": convolution.ConvTranspose,
    "Dense": dense.Dense,
    "Dropout": dropout.Dropout,
    "DropPath": dropout.DropPath,
    "Edited": edits.Edited,
    "Embedding": embedding.Embedding,
    "Ensemble": stacked.Ensemble,
    "ExpertBank": experts.ExpertBank,
    "Experts": experts.Experts,
    "Flatten": shapes.Flatten,
    "Frozen": wrappers.Frozen,
    "FrozenArrays": edits.FrozenArrays,
    "GRU": recurrent.GRU,
    "GlobalPool": pooling.GlobalPool,
    "GroupNorm": norms.GroupNorm,
    "LSTM": recurrent.LSTM,
    "LayerNorm": norms.LayerNorm,
    "LoRA": edits.LoRA,
    "LowPrecision": wrappers.LowPrecision,
    "MaxPool": pooling.MaxPool,
    "Parallel": containers.Parallel,
    "PositionEmbedding": embedding.PositionEmbedding,
    "RMSNorm": norms.RMSNorm,
    "Remat": wrappers.Remat,
    "Repeat": stacked.Repeat,
    "Reshape": shapes.Reshape,
    "Residual": wrappers.Residual,
    "Resize": resize.Resize,
    "Sequential": containers.Sequential,
    "SpectralNorm": weight_norms.SpectralNorm,
    "Tied": transformer.Tied,
    "WeightNorm": weight_norms.WeightNorm,
}
_NAMES = {kind: name for name, kind in BUILT_IN.items()}
_SCALARS = (bool, int, float, str, type(None))
Classes = dict[str, type[Layer]]
_Class = TypeVar("_Class", bound=type[Layer])


def known_as(name: str) -> Callable[[_Class], _Class]:
    """Enters a layer of `hub` or `tabular` as built in, so its files need no `custom_layers`."""

    def entered(kind: _Class) -> _Class:
        BUILT_IN[name], _NAMES[kind] = kind, name
        BUILT_IN_CLASSES.add(kind)
        return kind

    return entered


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
