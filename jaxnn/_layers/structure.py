"""Asks a layer for its parts and traits, and combines the answers over a whole model."""

import functools
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import jax

from jaxnn._core import paths
from jaxnn._core.types import Params, PyTree, Unchecked
from jaxnn._layers.fields import fields
from jaxnn._layers.protocol import BUILT_IN_CLASSES, Layer, Name, Traits

Path = tuple[str | int, ...]  # The keys that lead to a layer in the params and the state.


class NoInit(TypeError):
    """The model cannot make its own params, so their shapes are unknown."""


def _overrides(
    layer: Layer, name: str, arguments: int = 0
) -> Iterator[tuple[type, Callable[[], Unchecked]]]:
    """Each class that has a method `name` with so many arguments, nearest first, with that method.

    Programs may use the name for a field, or for a method of their own with arguments.
    """
    for cls in type(layer).__mro__:
        method = vars(cls).get(name)
        if inspect.isfunction(method) and name not in inspect.get_annotations(cls):
            try:
                inspect.signature(method).bind(layer, *[None] * arguments)
            except TypeError:
                continue
            yield cls, functools.partial(method, layer)


@functools.lru_cache(maxsize=1024)
def params_outline(layer: Layer) -> PyTree:
    """The params that fit, with a `ShapeDtypeStruct` for each array."""
    return jax.eval_shape(lambda: layer.init(jax.random.key(0)))


@functools.lru_cache(maxsize=1024)
def state_outline(layer: Layer) -> PyTree:
    return jax.eval_shape(lambda: layer.init_state())


def _is_key_of_params(name: Unchecked, layer: Layer) -> bool:
    if name is None or type(layer) in BUILT_IN_CLASSES:
        return True
    params = params_outline(layer)
    if isinstance(params, list | tuple):
        return name in range(len(params))
    return isinstance(params, Mapping) and name in params


@functools.lru_cache(maxsize=1024)
def parts_of(layer: Layer) -> dict[Name, Layer]:
    for _, method in _overrides(layer, "parts"):
        parts = method()
        if isinstance(parts, Mapping) and all(
            isinstance(part, Layer) and _is_key_of_params(name, layer)
            for name, part in parts.items()
        ):
            return dict(parts)
    return {}


def _declaration(layer: Layer) -> tuple[type, Traits | None]:
    answers = ((cls, method()) for cls, method in _overrides(layer, "traits"))
    return next(answer for answer in answers if isinstance(answer[1], Traits | None))


@functools.lru_cache(maxsize=1024)
def traits_of(layer: Layer) -> Traits | None:
    """What the layer promises. Traits that were given before its maths changed do not count."""
    declaring_class, traits = _declaration(layer)
    return None if _changed_below(layer, declaring_class) else traits


def _changed_below(layer: Layer, cls: type) -> bool:
    classes = type(layer).__mro__
    below = classes[: classes.index(cls)]
    return any(name in vars(sub) for sub in below for name in ("forward", "call", "output_steps"))


@functools.lru_cache(maxsize=1024)
def has_own_advance(layer: Layer) -> bool:
    """Whether the layer overrides `advance`, and has not changed its maths since."""
    layer = unedited(layer)
    cls, _ = next(_overrides(layer, "advance", arguments=5))
    is_shadowed = inspect.getattr_static(layer, "advance") is not vars(cls)["advance"]
    return cls is not Layer and not is_shadowed and not _changed_below(layer, cls)


def unedited(layer: Layer) -> Layer:
    return layer._unedited()


@functools.lru_cache(maxsize=1024)
def settings_of(layer: Layer) -> Traits:
    """For `float32`, `stacked` and `frozen`. They promise nothing, so every subclass keeps them."""
    return _declaration(unedited(layer))[1] or Traits()


def function_traits(function: Unchecked) -> Traits | None:
    """What a loss, or a plain function in a model's place, promises in its attribute `traits`."""
    traits = getattr(function, "traits", None)
    if not isinstance(traits, Traits):
        return function_traits(function.func) if isinstance(function, functools.partial) else None
    is_copied = traits is getattr(getattr(function, "__wrapped__", None), "traits", None)
    return None if is_copied else traits


class Place(NamedTuple):
    """A layer, and what the containers around it make of its arrays."""

    layer: Layer
    path: Path
    stacked: int  # How many leading axes they have added.
    frozen: bool


def _walk(layer: Layer, path: Path, stacked: int, frozen: bool) -> Iterator[Place]:
    settings, parts = settings_of(layer), parts_of(layer)
    inside = stacked + settings.stacked, frozen or settings.frozen
    # A container's settings are about its parts, and not about arrays of its own beside them.
    yield Place(layer, path, *((stacked, frozen) if parts else inside))
    for name, part in parts.items():
        yield from _walk(part, path if name is None else (*path, name), *inside)


@functools.lru_cache(maxsize=1024)
def places(model: Layer) -> tuple[Place, ...]:
    """The model and every layer within, each before its own parts."""
    named = _frozen_by_name(model)

    def is_all_named(place: Place) -> bool:
        if not named or parts_of(place.layer):
            return False
        arrays = paths.of_leaves(params_outline(place.layer))
        return bool(arrays) and all(paths.joined([*place.path, array]) in named for array in arrays)

    every = _walk(model, (), 0, False)
    return tuple(place._replace(frozen=place.frozen or is_all_named(place)) for place in every)


@functools.lru_cache(maxsize=1024)
def _frozen_by_name(model: Layer) -> frozenset[str]:
    every = _walk(model, (), 0, False)
    return frozenset(
        paths.joined([*p.path, array]) for p in every for array in p.layer._frozen_arrays()
    )


class Promises(NamedTuple):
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


@functools.lru_cache(maxsize=1024)
def promises(model: Layer) -> Promises:
    every = [traits_of(place.layer) for place in places(model)]
    stated = [traits for traits in every if traits is not None]
    declared = len(stated) == len(every)
    return Promises(
        declared,
        rowwise=declared and all(traits.rowwise for traits in stated),
        stepwise=declared and all(traits.stepwise for traits in stated),
        reads_mask=any(traits.rowwise is None for traits in stated),
        mixes_rows=any(traits.rowwise is False for traits in stated),
    )


@functools.lru_cache(maxsize=1024)
def is_built_in(model: Layer) -> bool:
    """Whether none of the user's code runs in the model."""
    return all(type(unedited(place.layer)) in BUILT_IN_CLASSES for place in places(model))


def owners(model: Layer, params: Params) -> list[Place]:
    """For each leaf of the params, the innermost place that holds it."""
    by_path = {place.path: place for place in places(model)}

    def owner(keys: Sequence[object]) -> Place:
        path: Unchecked = tuple(getattr(key, "idx", getattr(key, "key", None)) for key in keys)
        return next(by_path[path[:n]] for n in range(len(path), -1, -1) if path[:n] in by_path)

    return [owner(keys) for keys, _ in jax.tree.leaves_with_path(params)]


def frozen_leaves(model: Layer, params: Params) -> tuple[int, ...]:
    """The positions, among the leaves of the params, of those that training leaves alone."""
    named = _frozen_by_name(model)
    if not named and not any(place.frozen for place in places(model)):
        return ()
    pairs = zip(paths.of_leaves(params), owners(model, params), strict=True)
    return tuple(i for i, (path, place) in enumerate(pairs) if place.frozen or path in named)


def holds_layers(value: object) -> bool:
    """Whether a field's value is a layer, or a tuple with one in it."""
    return any(map(holds_layers, value)) if type(value) is tuple else isinstance(value, Layer)


def title(layer: Layer) -> str:
    """A layer's `repr`, without the layers that are its fields."""
    layer = unedited(layer)
    nested = parts_of(layer) and holds_layers(tuple(fields(layer).values()))
    return type(layer).__name__ if nested else repr(layer)


def part_label(path: Path) -> str:
    return (
        f"layer {paths.joined(path)}"
        if isinstance(path[-1], int)
        else f"part {paths.joined(path)!r}"
    )
