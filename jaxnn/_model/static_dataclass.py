"""Makes every layer class a frozen dataclass that `jax.jit` treats as a static value.

`jit` looks up compiled code by the hash and equality of its static arguments. Layers are therefore
immutable and compared by value, so that equal models share compiled code and different ones do not.
"""

import dataclasses
import functools
import inspect
from typing import Any, dataclass_transform

import jax

from jaxnn._core.errors import describe_call, fits_signature
from jaxnn._model.fields import (
    check_fields,
    fields,
    hide_private_fields,
    pair_with_types,
    short_repr,
)

# jaxnn's own layer classes. The checks that guard against mistakes in user code skip them.
BUILT_IN_CLASSES: set[type] = set()
_BUILT_IN_MODULES = ("jaxnn.layers.", "jaxnn._model.layer")
# The methods that a subclass must not define, with the advice to give if it does.
_RESERVED = {
    "__init__": "Declare each option as a field, such as `rate: float`; check it in __post_init__.",
    "apply": "Override forward instead.",
    "__eq__": "Layers are equal when their types and fields are.",
    "__hash__": "Layers are hashed by their types and fields.",
}


@dataclass_transform(frozen_default=True, field_specifiers=(dataclasses.field,))
class StaticDataclass:
    """The base class of `Layer`. Instances are equal if their types and fields are."""

    def __init_subclass__(cls, *, _is_library_code: bool = False, **options: Any) -> None:
        super().__init_subclass__(**options)
        # A built-in layer outside `_BUILT_IN_MODULES` passes `_is_library_code=True`.
        is_built_in = _is_library_code or cls.__module__.startswith(_BUILT_IN_MODULES)
        if is_built_in:
            BUILT_IN_CLASSES.add(cls)
        if StaticDataclass in cls.__bases__:  # This is `Layer` itself, which has no fields.
            return
        for name, advice in _RESERVED.items():
            if name in vars(cls):
                raise TypeError(f"{cls.__name__} must not define {name}. {advice}")
        built_in_bases = BUILT_IN_CLASSES & {*cls.__mro__}
        for name in inspect.get_annotations(cls):
            if any(inspect.isfunction(vars(base).get(name)) for base in built_in_bases):
                raise TypeError(f"the field {cls.__name__}.{name} would hide a method. Rename it.")
        dataclasses.dataclass(frozen=True, eq=False, repr=not is_built_in)(cls)
        generated_init = cls.__init__

        @functools.wraps(generated_init)
        def checked_init(self: StaticDataclass, *args: Any, **kwargs: Any) -> None:
            try:
                generated_init(self, *args, **kwargs)
            except TypeError as error:
                if fits_signature(generated_init, (self, *args), kwargs):
                    raise
                raise TypeError(f"{error}. {describe_call(cls)}") from None
            check_fields(self, layer_base=StaticDataclass)  # Rejects mutable fields.

        type.__setattr__(cls, "__init__", checked_init)
        hide_private_fields(cls)  # Leaves them out of `inspect.signature(cls)`.
        jax.tree_util.register_static(cls)

    @functools.cached_property
    def _hash_and_value(self) -> tuple[int, object]:
        # Cached, because every call of a jitted function hashes the model. Including the types
        # makes 1, 1.0 and True compare unequal.
        value = type(self), pair_with_types(tuple(fields(self).values()))
        return hash(value), value

    @functools.cached_property
    def _has_user_code(self) -> bool:
        """Whether the layer or a field has user code, which may read mutable global variables."""
        is_from_jaxnn = type(self).__module__.startswith("jaxnn.")
        return not is_from_jaxnn or _holds_user_code(tuple(fields(self).values()))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, StaticDataclass) and self._hash_and_value == other._hash_and_value

    def __hash__(self) -> int:
        return self._hash_and_value[0]

    def __repr__(self) -> str:
        return short_repr(self) if dataclasses.is_dataclass(self) else "Layer()"

    def __getstate__(self) -> dict[str, object]:
        return fields(self)  # The cached hash is valid only in this process, so it is not pickled.


def _holds_user_code(value: object) -> bool:
    if isinstance(value, tuple):
        return any(map(_holds_user_code, value))
    return value._has_user_code if isinstance(value, StaticDataclass) else callable(value)
