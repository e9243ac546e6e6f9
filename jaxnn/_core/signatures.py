"""Compares functions by their code, so that one that is rebuilt in a loop equals the last.

Two functions with one code may still read different values. So this serves only beside a digest
of what they compute.
"""

import dataclasses
import functools
import inspect

from jaxnn._core.types import Unchecked


def by_code(value: Unchecked) -> Unchecked:
    """`value`, with the code of each function in that function's place."""
    if inspect.isfunction(value):
        return value.__code__
    if isinstance(value, functools.partial):
        keywords = [(name, _if_plain(option)) for name, option in sorted(value.keywords.items())]
        return by_code(value.func), tuple(map(_if_plain, value.args)), tuple(keywords)
    if isinstance(value, tuple):
        return type(value), tuple(map(by_code, value))
    if getattr(getattr(value, "__dataclass_params__", None), "frozen", False):
        fields = (getattr(value, field.name) for field in dataclasses.fields(value))
        return type(value), tuple(map(by_code, fields))
    return _if_plain(value)


def _if_plain(value: Unchecked) -> Unchecked:
    try:
        hash(value)
    except TypeError:
        return _Identity(value)
    return type(value), value


class _Identity:
    """Equal only for the very same object, which it keeps alive."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and self.value is other.value

    def __hash__(self) -> int:
        return id(self.value)


def as_it_is(value: Unchecked) -> Unchecked:
    """Equal only for the same functions, even inside something that is compared `by_code`."""
    return frozenset(
        [tuple(map(as_it_is, value)) if isinstance(value, tuple) else _if_plain(value)]
    )
