"""Converts what a user gives as a sublayer, which is a layer or a function of `x`, to a layer."""

from collections.abc import Callable
from typing import Any, TypeVar

from jaxnn._core.errors import describe_mismatch
from jaxnn._model.static_dataclass import StaticDataclass

LayerClass = TypeVar("LayerClass", bound=type)
# `Activation`, the layer that calls a function. It registers itself, as it imports this package.
_function_layer: Callable[[Any], Any]


def register_function_layer(cls: LayerClass) -> LayerClass:
    """A class decorator that makes `as_sublayer` wrap each function as `cls(function)`."""
    global _function_layer
    _function_layer = cls
    return cls


def as_sublayer(name: str, value: object) -> Any:
    """Returns `value` as a `Layer`. `name` is what an error message calls it."""
    if isinstance(value, StaticDataclass):
        return value
    if isinstance(value, type) or not callable(value):
        expected = "a Layer, such as Dense(2, 3), or a function of x, such as jaxnn.relu"
        raise TypeError(describe_mismatch(name, expected, value))
    return _function_layer(value)
