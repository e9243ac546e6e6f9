"""Resolves a `where` argument to the sublayers or the param arrays of a model that it selects.

A `where` is a selector or a list of selectors. A selector is a path pattern such as
`"attention/*"`, a `Layer` class, or a function `(path, layer) -> bool`. A path is the keys that
lead to a layer or an array in the params, joined by `/`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from jaxnn._core import checks, paths
from jaxnn._model.layer import Layer, require_layer
from jaxnn._model.protocol import LayerLike
from jaxnn._model.structure import (
    LayerPath,
    NestedLayer,
    abstract_params,
    all_layers,
    original_layer,
)

Selector: TypeAlias = str | type[Layer] | Callable[[str, Layer], bool]
Where: TypeAlias = Selector | Sequence[Selector]
# Identifies one layer of a model. A path is not enough, since a wrapper such as `Frozen` has the
# same path as the layer inside it.
LayerId: TypeAlias = tuple[LayerPath, LayerLike]


def find(model: Layer, where: Where) -> dict[str, Layer]:
    """Finds the sublayers of a model that `where` selects.

    Args:
        model: Any layer.
        where: One of the following selectors, or a list of them.

            - A pattern, such as `"attention/*"`, which must match the last keys of a path in full.
              `*` matches any text within one key. If several layers share the path, the outermost
              is selected.
            - A `Layer` class, which selects its instances.
            - A function `(path, layer) -> bool`, which selects the layers for which it is True.

    Returns:
        The selected layers by path, in the order in which the model lists them. A path is a layer's
        keys or list indices in the params, joined by `/`.

    Raises:
        ValueError: A selector matches nothing. The message lists the most similar paths.

    >>> from jaxnn import Dense, mlp, transformer
    >>> find(mlp([2, 8, 3]), Dense)
    {'0': Dense(2, 8), '2': Dense(8, 3)}
    >>> list(find(transformer(10, 8, 2, 2), ["query", "value"]))
    ['2/0/1/query', '2/0/1/value']
    """
    found: dict[str, Layer] = {}
    for nested in select_layers(model, where):
        found.setdefault(paths.join(nested.path), nested.layer)
    return found


def select_layers(model: Layer, where: Where) -> list[NestedLayer]:
    """Returns the selected layers with their paths, in order. Raises if a selector matches none."""
    require_layer("model", model)
    selected = set[NestedLayer]()
    for selector in as_selectors(where):
        matches = _match_layers(model, selector)
        if not matches:
            raise _no_match_error(model, selector)
        selected.update(matches)
    return [nested for nested in all_layers(model) if nested in selected]


def select_arrays(model: Layer, where: Where) -> set[str]:
    """Returns the paths of the params that a pattern matches, or that a selected layer owns."""
    require_layer("model", model)
    array_paths = paths.leaf_paths(abstract_params(model))
    selected = set[str]()
    for selector in as_selectors(where):
        prefixes = tuple(path_prefix(nested.path) for nested in _match_layers(model, selector))
        matched_arrays = []
        if isinstance(selector, str):
            matched_arrays = [path for path in array_paths if _matches_array(selector, path)]
        if not prefixes and not matched_arrays:
            raise _no_match_error(model, selector, array_paths)
        selected.update(matched_arrays)
        selected.update(path for path in array_paths if path.startswith(prefixes))
    return selected


def as_selectors(where: object) -> list[Selector]:
    """Checks a `where` argument, and returns it as a list of selectors."""
    selectors: list[Any] = list(where) if isinstance(where, list | tuple) else [where]
    for selector in selectors:
        if isinstance(selector, type):
            is_valid = issubclass(selector, Layer)
        else:
            is_valid = isinstance(selector, str) or checks.is_function(selector)
        if not is_valid:
            raise TypeError(
                "where must be a pattern, a Layer class, a function (path, layer) -> bool, or a "
                f"list of those, but got {selector!r}."
            )
    return selectors


def path_prefix(path: LayerPath) -> str:
    """Returns the prefix of every path inside a layer, such as `"a/b/"`, or `""` for the root."""
    return paths.join([*path, ""])


def _match_layers(model: Layer, selector: Selector) -> list[NestedLayer]:
    """Returns the layers that match. Of several with the same path, it keeps the outermost."""
    by_path: dict[str, NestedLayer] = {}
    for nested in all_layers(model):
        # Replacing a sublayer may wrap its container. Match the container, and not that wrapper.
        path, layer = paths.join(nested.path), original_layer(nested.layer)
        if isinstance(selector, str):
            is_match = bool(path) and paths.matches(selector, path)
        elif isinstance(selector, type):
            is_match = isinstance(layer, selector)
        else:
            is_match = bool(selector(path, layer))
        if is_match:
            by_path.setdefault(path, nested)
    return list(by_path.values())


def _matches_array(pattern: str, path: str) -> bool:
    """Returns whether `pattern` matches the array at `path`, or a dict or list that contains it."""
    keys = path.split("/")
    return any(paths.matches(pattern, paths.join(keys[:n])) for n in range(1, len(keys) + 1))


def _no_match_error(
    model: Layer, selector: Selector, array_paths: Sequence[str] = ()
) -> ValueError:
    layer_paths = [paths.join(nested.path) for nested in all_layers(model)]
    name = getattr(selector, "__name__", selector)
    return paths.no_match_error(name, [*layer_paths, *array_paths])
