"""The `Layer` base class, and what a layer is told about the pass it runs in."""

import dataclasses
import enum
import functools
from collections.abc import Hashable
from typing import Any, dataclass_transform, final

import jax
import numpy as np

from jaxnn._arrays import as_data, narrow
from jaxnn._types import Array, ArrayLike, Params, PyTree, Shape, State


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Context:
    """What a layer knows about the pass it runs in.

    Args:
        key: This layer's own random key, or None.
        training: Whether to drop out and to update running statistics.
        mask: Which rows are live, or None for all. Statistics across rows must respect it.
    """

    key: Array | None = None
    training: bool = dataclasses.field(default=False, metadata={"static": True})
    mask: Array | None = None

    def child(self, i: int) -> "Context":
        """The context for sub-layer `i`, with a key of its own."""
        if self.key is None:
            return self
        return dataclasses.replace(self, key=jax.random.fold_in(self.key, i))


@dataclass_transform(frozen_default=True)
class Layer:
    """The base of every model. A subclass declares its options as fields and overrides `forward`.

    Subclassing makes a frozen dataclass that is a static pytree, equal and hashed by value. So a
    model passes through `jax.jit` as an ordinary argument, and an equal one compiles nothing.

    >>> class Scale(Layer):
    ...     factor: float
    ...
    ...     def forward(self, params, state, x, context):
    ...         return self.factor * x, state
    >>> Scale(2.0).apply({}, [1.0, 2.0]).tolist()
    [2.0, 4.0]
    """

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        for name, advice in _RESERVED.items():
            if name in vars(cls):
                raise TypeError(f"{cls.__name__} must not define {name}. {advice}")
        dataclasses.dataclass(frozen=True, eq=False)(cls)
        generated = cls.__init__

        @functools.wraps(generated)
        def checked_init(self: Layer, *args: Any, **kwargs: Any) -> None:
            generated(self, *args, **kwargs)
            _check_fields(self)

        type.__setattr__(cls, "__init__", checked_init)
        jax.tree_util.register_static(cls)

    def init(self, key: Array) -> Params:
        """Makes fresh parameters."""
        return {}

    def init_state(self) -> State:
        """Makes fresh running statistics."""
        return {}

    def forward(
        self, params: Params, state: State, x: Array, context: Context
    ) -> tuple[Array, State]:
        """Returns the outputs and the new state. This is the one method to override."""
        raise NotImplementedError(f"{type(self).__name__} must define forward.")

    @final
    def apply(self, params: Params, x: ArrayLike, *, state: State = None) -> Array:
        """Runs the model for inference, compiled. A model with running statistics needs `state`."""
        return _apply(self, params, state, narrow(as_data("x", x)))

    def _shapes(self) -> tuple[PyTree, PyTree]:
        """The params and state that fit, with a `ShapeDtypeStruct` for each array."""
        return jax.eval_shape(lambda: (self.init(jax.random.key(0)), self.init_state()))

    def _check(self, params: Params, state: State) -> None:
        """Raises unless the params and state fit."""
        for name, tree, fitting in zip(
            ("params", "state"), (params, state), shapes(self), strict=True
        ):
            found, expected = _shapes_by_path(tree), _shapes_by_path(fitting)
            if found != expected:
                raise ValueError(f"{self!r} needs {name} of shapes {expected}, but got {found}.")

    @functools.cached_property
    def _identity(self) -> tuple[int, object]:
        # Every compiled call hashes its model, so the hash is kept.
        value = type(self), _typed(tuple(fields(self).values()))
        return hash(value), value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Layer) and self._identity == other._identity

    def __hash__(self) -> int:
        return self._identity[0]

    def __getstate__(self) -> dict[str, Any]:
        return fields(self)  # The kept hash holds only in this process.


_RESERVED = {
    "__init__": "Declare each option as a field, such as `rate: float`; check it in __post_init__.",
    "apply": "Override forward instead.",
    "__eq__": "Layers are equal when their types and fields are.",
    "__hash__": "Layers are hashed by their types and fields.",
}
_ATOMS = (type(None), bool, int, float, complex, str, bytes, enum.Enum, np.generic, np.dtype, Layer)


def fields(layer: Any) -> dict[str, Any]:
    return {field.name: getattr(layer, field.name) for field in dataclasses.fields(layer)}


def _typed(value: Any) -> object:
    """Tells 1 from 1.0 and True, and one kind of named tuple from another."""
    return type(value), tuple(map(_typed, value)) if isinstance(value, tuple) else value


def _is_immutable(value: Any) -> bool:
    if isinstance(value, _ATOMS):
        return True
    if isinstance(value, tuple | frozenset):
        return all(map(_is_immutable, value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        frozen = vars(type(value))["__dataclass_params__"].frozen
        return frozen and all(map(_is_immutable, fields(value).values()))
    return callable(value) and isinstance(value, Hashable)


def _check_fields(layer: Layer) -> None:
    declared, title = fields(layer), type(layer).__name__
    if undeclared := sorted(vars(layer).keys() - declared.keys() - {"_identity"}):
        raise TypeError(f"{title} sets {undeclared}, which equality would miss. Declare a field.")
    for name, value in declared.items():
        if not _is_immutable(value):
            raise TypeError(
                f"{title}.{name} must be immutable, but got a {type(value).__name__}. Use numbers, "
                "strings, tuples, functions or layers. Arrays belong in the params or the state."
            )


def _shapes_by_path(tree: PyTree) -> dict[str, Shape]:
    leaves = jax.tree.leaves_with_path(tree)
    return {
        jax.tree_util.keystr(path, simple=True, separator="/"): np.shape(a) for path, a in leaves
    }


@functools.lru_cache(maxsize=1024)
def shapes(model: Layer) -> tuple[PyTree, PyTree]:
    return model._shapes()


def require_layer(name: str, value: object) -> None:
    if not isinstance(value, Layer):
        raise TypeError(
            f"{name} must be a Layer, such as Dense(2, 3) or Activation('relu'), but got {value!r}."
        )


def checked_state(model: Layer, params: Params, state: State) -> State:
    """Checks the params and state against the model, and stands in for an omitted empty state."""
    if state is None:
        state = shapes(model)[1]
        if jax.tree.leaves(state):
            raise ValueError(
                "this model has running statistics, so it needs state=. Pass the state from "
                "training, or model.init_state() for an untrained model."
            )
        state = model.init_state()
    model._check(params, state)
    return state


@jax.jit
def _apply(model: Layer, params: Params, state: State, x: Array) -> Array:
    return model.forward(params, checked_state(model, params, state), x, Context())[0]
