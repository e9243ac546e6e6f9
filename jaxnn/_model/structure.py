"""Asks a layer for its parts and traits, and combines the answers over a whole model."""

import functools
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

import jax

from jaxnn._core import paths
from jaxnn._core.caching import Shapes, memoize
from jaxnn._core.types import AnyLayer, Params, PartName, PyTree, Unchecked
from jaxnn._model.fields import fields
from jaxnn._model.static_dataclass import BUILT_IN_CLASSES, StaticDataclass
from jaxnn._model.traits import Traits

LayerPath = tuple[str | int, ...]  # The keys that lead to a layer in the params and the state.


class NoInitError(TypeError):
    """The model cannot make its own params, so their shapes are unknown."""


@memoize
def abstract_params(layer: AnyLayer) -> PyTree:
    """The params that fit, with a `ShapeDtypeStruct` for each array."""
    is_users_init = _defining_class(type(unedited(layer)), "init") not in BUILT_IN_CLASSES
    if is_users_init or not layer._has_user_code:
        return _traced_params.__wrapped__(layer, ())
    # jaxnn's own `init` only puts together what the parts give.
    parts = parts_of(layer).items()
    return _traced_params(layer, tuple((name, Shapes(abstract_params(p))) for name, p in parts))


@functools.lru_cache(maxsize=1024)
def _traced_params(layer: AnyLayer, _parts: Hashable) -> PyTree:
    """Tracing `init` takes a millisecond for each array, which is too long for every call."""
    return jax.eval_shape(lambda: layer.init(jax.random.key(0)))


@memoize
def abstract_state(layer: AnyLayer) -> PyTree:
    return jax.eval_shape(lambda: layer.init_state())


@memoize
def parts_of(layer: AnyLayer) -> dict[PartName, AnyLayer]:
    parts = layer.parts()
    if not isinstance(parts, Mapping) or not all(isinstance(name, PartName) for name in parts):
        raise TypeError(
            f"{type(layer).__name__}.parts must return a dict of layers by their keys in the "
            f"params, but gave {parts!r}."
        )
    for name, part in parts.items():
        if not isinstance(part, StaticDataclass):
            raise TypeError(
                f"the part {name!r} must be a Layer, such as Dense(2, 3) or Activation('relu'), "
                f"but got {part!r}."
            )
    return dict(parts)


def _require_keys_of_params(layer: AnyLayer) -> None:
    """A part that the params lack could not be frozen, replaced or found."""
    named = {name: part for name, part in parts_of(layer).items() if name is not None}
    if not named or type(layer) in BUILT_IN_CLASSES:
        return
    params = abstract_params(layer)
    keys = list(params if isinstance(params, Mapping) else range(len(params or ())))
    for name, part in named.items():
        if name not in keys and jax.tree.leaves(abstract_params(part)):
            raise ValueError(
                f"{type(layer).__name__}.parts has the key {name!r}, but its params have {keys}. "
                "Name each part by its key in what init returns, or by None for the same params."
            )


def _defining_class(cls: type, *methods: str) -> type:
    """The nearest class that defines one of these methods."""
    return next(base for base in cls.__mro__ if any(name in vars(base) for name in methods))


def has_user_forward(cls: type) -> bool:
    return _defining_class(cls, "forward") not in BUILT_IN_CLASSES


def runs_user_code(layer: AnyLayer) -> bool:
    """Whether the layer's own maths, as opposed to that of its parts, is the user's."""
    return _defining_class(type(unedited(layer)), "forward", "call") not in BUILT_IN_CLASSES


def _stated_traits(layer: AnyLayer) -> Traits | None:
    traits = layer.traits()
    if not isinstance(traits, Traits | None):
        raise TypeError(
            f"{type(layer).__name__}.traits must return jaxnn.Traits or None, but gave {traits!r}."
        )
    return traits


@memoize
def traits_of(layer: AnyLayer) -> Traits | None:
    """What the layer promises. Traits that were given before its maths changed do not count."""
    return None if _changed_since(layer, "traits") else _stated_traits(layer)


def _changed_since(layer: AnyLayer, method: str) -> bool:
    """Whether a subclass of the class that defines `method` has changed the layer's maths."""
    return method not in vars(
        _defining_class(type(layer), method, "forward", "call", "output_steps")
    )


@memoize
def overrides_advance(layer: AnyLayer) -> bool:
    """Whether the layer overrides `advance`, and has not changed its maths since."""
    layer = unedited(layer)
    is_overridden = StaticDataclass not in _defining_class(type(layer), "advance").__bases__
    return is_overridden and not _changed_since(layer, "advance")


def unedited(layer: AnyLayer) -> AnyLayer:
    return layer._unedited()


@memoize
def settings_of(layer: AnyLayer) -> Traits:
    """For `float32`, `stacked` and `frozen`. They promise nothing, so every subclass keeps them."""
    return _stated_traits(unedited(layer)) or Traits()


class NestedLayer(NamedTuple):
    """A layer, and what the containers around it make of its arrays."""

    layer: AnyLayer
    path: LayerPath
    stacked: int  # How many leading axes they have added.
    frozen: bool


def _walk(layer: AnyLayer, path: LayerPath, stacked: int, frozen: bool) -> Iterator[NestedLayer]:
    _require_keys_of_params(layer)
    settings, parts = settings_of(layer), parts_of(layer)
    inside = stacked + settings.stacked, frozen or settings.frozen
    # A container's settings are about its parts, and not about arrays of its own beside them.
    yield NestedLayer(layer, path, *((stacked, frozen) if parts else inside))
    for name, part in parts.items():
        yield from _walk(part, path if name is None else (*path, name), *inside)


@memoize
def all_layers(model: AnyLayer) -> tuple[NestedLayer, ...]:
    """The model and every layer within, each before its own parts."""
    named = _frozen_by_name(model)

    def is_all_named(place: NestedLayer) -> bool:
        if not named or parts_of(place.layer):
            return False
        arrays = paths.leaf_paths(abstract_params(place.layer))
        return bool(arrays) and all(paths.join([*place.path, array]) in named for array in arrays)

    every = _walk(model, (), 0, False)
    return tuple(place._replace(frozen=place.frozen or is_all_named(place)) for place in every)


@memoize
def _frozen_by_name(model: AnyLayer) -> frozenset[str]:
    every = _walk(model, (), 0, False)
    return frozenset(
        paths.join([*p.path, array]) for p in every for array in p.layer._frozen_param_paths()
    )


class ModelTraits(NamedTuple):
    """The traits of all of a model's layers together."""

    declared: bool  # Every layer has traits.
    rowwise: bool  # Every layer computes each row alone.
    stepwise: bool  # Every layer computes each step alone.
    reads_mask: bool  # Some layer takes statistics over the rows in the mask.
    mixes_rows: bool  # Some layer says that rows interact by design.

    @property
    def ignores_masked_rows(self) -> bool:
        """Whether a row outside the mask is sure to change nothing, so that filler is safe."""
        return self.declared and not self.mixes_rows


@memoize
def model_traits(model: AnyLayer) -> ModelTraits:
    every = [traits_of(place.layer) for place in all_layers(model)]
    stated = [traits for traits in every if traits is not None]
    declared = len(stated) == len(every)
    return ModelTraits(
        declared,
        rowwise=declared and all(traits.rowwise for traits in stated),
        stepwise=declared and all(traits.stepwise for traits in stated),
        reads_mask=any(traits.rowwise is None for traits in stated),
        mixes_rows=any(traits.rowwise is False for traits in stated),
    )


@memoize
def is_built_in(model: AnyLayer) -> bool:
    """Whether none of the user's code runs in the model."""
    return all(type(unedited(place.layer)) in BUILT_IN_CLASSES for place in all_layers(model))


def leaf_owners(model: AnyLayer, params: Params) -> list[NestedLayer]:
    """For each leaf of the params, the innermost place that holds it."""
    by_path = {place.path: place for place in all_layers(model)}

    def owner(keys: Sequence[object]) -> NestedLayer:
        path: Unchecked = tuple(getattr(key, "idx", getattr(key, "key", None)) for key in keys)
        return next(by_path[path[:n]] for n in range(len(path), -1, -1) if path[:n] in by_path)

    return [owner(keys) for keys, _ in jax.tree.leaves_with_path(params)]


def frozen_leaves(model: AnyLayer, params: Params) -> tuple[int, ...]:
    """The positions, among the leaves of the params, of those that training leaves alone."""
    named = _frozen_by_name(model)
    if not named and not any(place.frozen for place in all_layers(model)):
        return ()
    pairs = zip(paths.leaf_paths(params), leaf_owners(model, params), strict=True)
    return tuple(i for i, (path, place) in enumerate(pairs) if place.frozen or path in named)


def holds_layers(value: object) -> bool:
    """Whether a field's value is a layer, or a tuple with one in it."""
    return (
        any(map(holds_layers, value))
        if type(value) is tuple
        else isinstance(value, StaticDataclass)
    )


def short_name(layer: AnyLayer) -> str:
    """A layer's `repr`, without the layers that are its fields."""
    layer = unedited(layer)
    nested = parts_of(layer) and holds_layers(tuple(fields(layer).values()))
    return type(layer).__name__ if nested else repr(layer)


def part_label(path: LayerPath) -> str:
    return (
        f"layer {paths.join(path)}" if isinstance(path[-1], int) else f"part {paths.join(path)!r}"
    )
