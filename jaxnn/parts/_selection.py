"""Which layers and arrays of a model a `where` selects."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

from jaxnn._core import paths
from jaxnn._core.types import Unchecked
from jaxnn._model.layer import Layer, require_layer
from jaxnn._model.structure import NestedLayer, abstract_params, all_layers, unedited

Selector: TypeAlias = str | type[Layer] | Callable[[str, Layer], bool]
Where: TypeAlias = Selector | Sequence[Selector]


def selectors(where: Unchecked) -> list[Selector]:
    every = list(where) if isinstance(where, list | tuple) else [where]
    for selector in every:
        is_class = isinstance(selector, type)
        if not (
            issubclass(selector, Layer)
            if is_class
            else isinstance(selector, str) or callable(selector)
        ):
            raise TypeError(
                "where must be a pattern, a Layer class, a function (path, layer) -> bool, or a "
                f"list of those, but got {selector!r}."
            )
    return every


def _matching(model: Layer, selector: Selector) -> list[NestedLayer]:
    """At each path, the outermost layer that matches."""
    by_path: dict[str, NestedLayer] = {}
    for place in all_layers(model):
        path, layer = paths.join(place.path), unedited(place.layer)
        if isinstance(selector, str):
            is_match = bool(path) and paths.matches(selector, path)
        elif isinstance(selector, type):
            is_match = isinstance(layer, selector)
        else:
            is_match = bool(selector(path, layer))
        if is_match:
            by_path.setdefault(path, place)
    return list(by_path.values())


def no_match(model: Layer, selector: Selector, more_paths: Sequence[str] = ()) -> ValueError:
    known = [*(paths.join(place.path) for place in all_layers(model)), *more_paths]
    return paths.no_match_error(getattr(selector, "__name__", selector), known)


def layers(model: Layer, where: Where) -> list[NestedLayer]:
    """In the model's order. Each selector must match something."""
    require_layer("model", model)
    chosen = set[NestedLayer]()
    for selector in selectors(where):
        if not (matching := _matching(model, selector)):
            raise no_match(model, selector)
        chosen.update(matching)
    return [place for place in all_layers(model) if place in chosen]


def arrays(model: Layer, where: Where) -> set[str]:
    """The paths of the params that are named themselves, or lie in a selected layer."""
    require_layer("model", model)
    every, chosen = paths.leaf_paths(abstract_params(model)), set[str]()
    for selector in selectors(where):
        prefixes = tuple(paths.join([*place.path, ""]) for place in _matching(model, selector))
        named = [path for path in every if isinstance(selector, str) and _names(selector, path)]
        if not prefixes and not named:
            raise no_match(model, selector, every)
        chosen.update(named, (path for path in every if path.startswith(prefixes)))
    return chosen


def _names(pattern: str, path: str) -> bool:
    """Whether the pattern names the array, or a dict or list that holds it."""
    keys = path.split("/")
    return any(paths.matches(pattern, paths.join(keys[:n])) for n in range(1, len(keys) + 1))
