"""The fields of a layer: immutable, and compared by value."""

import dataclasses
import enum
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from jaxnn._core import checks
from jaxnn._core.types import Unchecked

_ATOMS = (type(None), bool, int, float, complex, str, bytes, enum.Enum, np.generic, np.dtype)


def fields(layer: Unchecked) -> dict[str, Unchecked]:
    return {field.name: getattr(layer, field.name) for field in dataclasses.fields(layer)}


def dataclass_fields(instance: Any) -> tuple[dataclasses.Field[Any], ...]:
    return dataclasses.fields(instance)


def set_fields(layer: object, **values: object) -> None:
    """Replaces fields by their checked, canonical form during construction."""
    vars(layer).update(values)


def check_count_fields(layer: object, *names: str) -> None:
    set_fields(layer, **{name: checks.count(name, getattr(layer, name)) for name in names})


def typed(value: object) -> object:
    """Tells 1 from 1.0 and True, and one kind of named tuple from another."""
    return type(value), tuple(map(typed, value)) if isinstance(value, tuple) else value


def short_repr(layer: Unchecked, is_shown: Callable[[str, object], bool] | None = None) -> str:
    """The call that makes a layer, without the options that have their defaults.

    If only some fields are shown, each has its name.
    """
    shown = (
        f"{field.name}={value!r}" if field.kw_only or is_shown else repr(value)
        for field in dataclasses.fields(layer)
        if (value := getattr(layer, field.name)) != field.default
        and (is_shown is None or is_shown(field.name, value))
    )
    return f"{type(layer).__name__}({', '.join(shown)})"


def check_fields(layer: object, base: type) -> None:
    def is_immutable(value: object) -> bool:
        if isinstance(value, (*_ATOMS, base)):
            return True
        if isinstance(value, tuple | frozenset):
            return all(map(is_immutable, value))
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            frozen = vars(type(value))["__dataclass_params__"].frozen
            return frozen and all(map(is_immutable, fields(value).values()))
        return callable(value) and isinstance(value, Hashable)

    declared, title = fields(layer), type(layer).__name__
    if undeclared := sorted(vars(layer).keys() - declared.keys() - {"_identity", "_has_user_code"}):
        raise TypeError(f"{title} sets {undeclared}, which equality would miss. Declare a field.")
    for name, value in declared.items():
        if not is_immutable(value):
            raise TypeError(
                f"{title}.{name} must be immutable, but got a {type(value).__name__}. Use numbers, "
                "strings, tuples, functions or layers. Arrays belong in the params or the state."
            )
