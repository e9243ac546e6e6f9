"""What makes a layer an immutable value: a frozen dataclass that `jit` takes as it is."""

import dataclasses
import functools
import inspect
from typing import dataclass_transform

import jax

from jaxnn._core.types import Unchecked
from jaxnn._model.fields import check_fields, fields, short_repr, typed

# jaxnn's own classes. The engine only skips checks for them that could find nothing.
BUILT_IN_CLASSES: set[type] = set()
_RESERVED = {
    "__init__": "Declare each option as a field, such as `rate: float`; check it in __post_init__.",
    "apply": "Override forward instead.",
    "__eq__": "Layers are equal when their types and fields are.",
    "__hash__": "Layers are hashed by their types and fields.",
}


@dataclass_transform(frozen_default=True)
class StaticDataclass:
    """The base of `Layer`. Each subclass of that is equal and hashed by its type and fields."""

    def __init_subclass__(cls, *, _built_in: bool = False, **options: Unchecked) -> None:
        super().__init_subclass__(**options)
        if _built_in:
            BUILT_IN_CLASSES.add(cls)
        if StaticDataclass in cls.__bases__:  # `Layer` itself has no fields.
            return
        for name, advice in _RESERVED.items():
            if name in vars(cls):
                raise TypeError(f"{cls.__name__} must not define {name}. {advice}")
        for name in inspect.get_annotations(cls):
            if any(
                inspect.isfunction(vars(b).get(name)) for b in BUILT_IN_CLASSES & {*cls.__mro__}
            ):
                raise TypeError(f"the field {cls.__name__}.{name} would hide a method. Rename it.")
        dataclasses.dataclass(frozen=True, eq=False, repr=not _built_in)(cls)
        generated_init = cls.__init__

        @functools.wraps(generated_init)
        def checked_init(self: StaticDataclass, *args: Unchecked, **kwargs: Unchecked) -> None:
            generated_init(self, *args, **kwargs)
            check_fields(self, StaticDataclass)

        type.__setattr__(cls, "__init__", checked_init)
        jax.tree_util.register_static(cls)

    @functools.cached_property
    def _identity(self) -> tuple[int, object]:
        # Every compiled call hashes its model, so the hash is kept.
        value = type(self), typed(tuple(fields(self).values()))
        return hash(value), value

    @functools.cached_property
    def _has_user_code(self) -> bool:
        """Whether the layer may compute something else tomorrow, by reading a changed global."""
        is_jaxnns = type(self).__module__.startswith("jaxnn.")
        return not is_jaxnns or _holds_user_code(tuple(fields(self).values()))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, StaticDataclass) and self._identity == other._identity

    def __hash__(self) -> int:
        return self._identity[0]

    def __repr__(self) -> str:
        return short_repr(self) if dataclasses.is_dataclass(self) else "Layer()"

    def __getstate__(self) -> dict[str, object]:
        return fields(self)  # The kept hash holds only in this process.


def _holds_user_code(value: object) -> bool:
    if isinstance(value, tuple):
        return any(map(_holds_user_code, value))
    return value._has_user_code if isinstance(value, StaticDataclass) else callable(value)
