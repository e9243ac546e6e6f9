"""Where each layer of a model keeps its params, and what that makes of each array."""

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np

from jaxnn._core.types import Params, Unchecked
from jaxnn._layers.base import Layer
from jaxnn._layers.function import Function


class Place(NamedTuple):
    layer: Layer
    path: tuple[int | str, ...] = ()  # In the params and the state.
    stacked: int = 0  # How many leading axes `Repeat` and `Ensemble` have added.
    frozen: bool = False


@functools.lru_cache(maxsize=256)
def places(model: Layer) -> tuple[Place, ...]:
    """The model and every layer within, each before its own parts."""

    def walk(
        layer: Layer, path: tuple[int | str, ...], stacked: int, frozen: bool
    ) -> Iterator[Place]:
        axes, freezes = layer._role()
        yield (place := Place(layer, path, stacked + axes, frozen or freezes))
        for key, child in layer._places():
            yield from walk(child, path if key is None else (*path, key), *place[2:])

    return tuple(walk(model, (), 0, False))


@functools.lru_cache(maxsize=256)
def is_built_in(model: Layer) -> bool:
    """Whether none of the user's code runs in the model."""
    kinds = {type(place.layer) for place in places(model)}
    return Function not in kinds and all(kind.__module__.startswith("jaxnn._") for kind in kinds)


def owners(model: Layer, params: Params) -> list[Place]:
    """For each leaf of the params, the innermost place that holds it."""
    by_path = {place.path: place for place in places(model)}

    def owner(keys: Sequence[object]) -> Place:
        path: Unchecked = tuple(getattr(key, "idx", getattr(key, "key", None)) for key in keys)
        return next(by_path[path[:n]] for n in range(len(path), -1, -1) if path[:n] in by_path)

    return [owner(keys) for keys, _ in jax.tree.leaves_with_path(params)]


def frozen_leaves(model: Layer, params: Params) -> tuple[int, ...]:
    if not any(place.frozen for place in places(model)):
        return ()
    return tuple(i for i, place in enumerate(owners(model, params)) if place.frozen)


@functools.lru_cache(maxsize=256)
def keeps_steps(model: Layer) -> bool:
    """Whether every layer says that it leaves the steps of a sequence as they are."""
    steps: Unchecked = np.ones((1, 211), bool)
    try:
        return not isinstance(model, Function) and model.output_steps(steps) is steps
    except ValueError:
        return False
