"""Reads, sets, checks and prints the fields of layers and other frozen dataclasses."""

import dataclasses
import enum
import inspect
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import jax
import numpy as np

from jaxnn._core import checks

Class = TypeVar("Class", bound=type)
_SCALAR_TYPES = (type(None), bool, int, float, complex, str, bytes, enum.Enum, np.generic, np.dtype)
_CACHED_PROPERTIES = {"_hash_and_value", "_has_user_code"}  # Attributes that are not fields.


def dataclass_fields(layer: Any) -> tuple[dataclasses.Field[Any], ...]:
    """`dataclasses.fields` for a layer, which type checkers do not know to be a dataclass."""
    return dataclasses.fields(layer)


def fields(layer: object) -> dict[str, Any]:
    """Returns the values of the layer's fields by name."""
    return {field.name: getattr(layer, field.name) for field in dataclass_fields(layer)}


def set_fields(layer: object, /, **values: object) -> None:
    """Sets fields of a frozen dataclass, for a `__post_init__` that normalizes its arguments."""
    vars(layer).update(values)


def check_integer_fields(layer: object, *names: str) -> None:
    """Checks that the named fields are positive integers, and stores them as Python ints."""
    set_fields(layer, **{name: checks.integer(name, getattr(layer, name)) for name in names})


def hide_private_fields(cls: Class) -> Class:
    """Leaves a dataclass's private fields out of the signature that `help` and notebooks show."""
    init = vars(cls)["__init__"]
    signature = inspect.signature(init)
    public = [p for p in signature.parameters.values() if not p.name.startswith("_")]
    if len(public) < len(signature.parameters):
        init.__signature__ = signature.replace(parameters=public)
    return cls


def pair_with_types(value: object) -> object:
    """Pairs each value with its type, so that 1, 1.0 and True differ, as do two tuple classes."""
    return type(value), tuple(map(pair_with_types, value)) if isinstance(value, tuple) else value


def short_repr(layer: object, is_shown: Callable[[str, object], bool] | None = None) -> str:
    """Returns the call that constructs the layer, without the options that have their defaults.

    If `is_shown(name, value)` selects only some of the fields, they are all written as keywords.
    """
    arguments: list[str] = []
    for position, field in enumerate(dataclass_fields(layer)):
        value = getattr(layer, field.name)
        if value != field.default and (is_shown is None or is_shown(field.name, value)):
            # A field that follows one that was left out needs its name.
            is_keyword = field.kw_only or is_shown or position > len(arguments)
            arguments.append(f"{field.name}={value!r}" if is_keyword else repr(value))
    return f"{type(layer).__name__}({', '.join(arguments)})"


def check_fields(layer: object, layer_base: type) -> None:
    """Raises if the layer has a mutable field, or an attribute that is not a field.

    Either could change without changing the layer's hash, and `jit` would then run stale code.
    `layer_base` is the base class of all layers, whose instances count as immutable.
    """

    def is_immutable(value: object) -> bool:
        if isinstance(value, (*_SCALAR_TYPES, layer_base)):
            return True
        if isinstance(value, tuple | frozenset):
            return all(map(is_immutable, value))
        # JAX's convention for a static value is a pytree that is hashed by its contents, such as
        # the static half of an Equinox module, or a Flax `GraphDef`.
        is_hashed_by_value = type(value).__hash__ not in (None, object.__hash__)
        if is_hashed_by_value and not jax.tree_util.all_leaves([value]):
            return all(map(is_immutable, jax.tree.leaves(value))) and _can_hash(value)
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            frozen = vars(type(value))["__dataclass_params__"].frozen
            return frozen and all(map(is_immutable, fields(value).values()))
        return callable(value) and isinstance(value, Hashable)

    declared, class_name = fields(layer), type(layer).__name__
    if undeclared := sorted(vars(layer).keys() - declared.keys() - _CACHED_PROPERTIES):
        raise TypeError(
            f"{class_name} sets {undeclared}, but layers are compared only by their fields. "
            "Declare a field for each attribute."
        )
    for name, value in declared.items():
        if not is_immutable(value):
            raise TypeError(
                f"{class_name}.{name} must be immutable, but got a {type(value).__name__}. Use "
                "numbers, strings, tuples, functions or layers. Arrays belong in the params or the "
                "state."
            )


def _can_hash(value: object) -> bool:
    """Returns whether `hash` works. A frozen dataclass that holds a list only claims it does."""
    try:
        hash(value)
    except TypeError:
        return False
    return True
