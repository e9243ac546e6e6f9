"""Rebuilds an immutable model with some layers changed, and moves its params to the new model.

A part is a named sublayer. A path is the keys that lead to a layer or an array in the params. A
template is a model's params or state with a `jax.ShapeDtypeStruct` in the place of each array.
"""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from jaxnn._core import checks, paths
from jaxnn._core.paths import leaves_by_path
from jaxnn._core.types import Array, Params, PartName, PyTree
from jaxnn._model.fields import fields
from jaxnn._model.layer import Layer
from jaxnn._model.structure import LayerPath, abstract_params, original_layer, parts_of
from jaxnn.layers._edits import Edited, FrozenArrays
from jaxnn.parts._selection import path_prefix

# `(path, original layer, layer with its parts already rebuilt) -> layer to use`.
LayerTransform = Callable[[LayerPath, Layer, Layer], Layer]


def rebuild(layer: Layer, transform: LayerTransform, path: LayerPath = ()) -> Layer:
    """Applies `transform` to `layer` and to every layer inside it, innermost first."""
    rebuilt = layer
    for name, part in parts_of(layer).items():
        # A wrapper's only part has the name None, and shares the wrapper's path.
        new_part = rebuild(part, transform, path if name is None else (*path, name))
        if new_part != part:
            rebuilt = _replace_part(rebuilt, name, new_part)
    return transform(path, layer, rebuilt)


def _replace_part(container: Layer, name: PartName, part: Layer) -> Layer:
    """Returns `container` with `part` as its part `name`.

    If a field of the container holds the old part, that field is changed. Otherwise the container
    is wrapped in an `Edited`, which swaps in the new part when the container runs.
    """
    wanted_parts = parts_of(container) | {name: part}
    if not isinstance(container, Edited):
        instance: Any = container  # Type checkers do not know that a layer is a dataclass.
        # An equal layer may occur in several fields, so try each until only part `name` changes.
        for field, value in fields(container).items():
            for new_value in _single_replacements(value, parts_of(container)[name], part):
                candidate = dataclasses.replace(instance, **{field: new_value})
                if parts_of(candidate) == wanted_parts:
                    return candidate
    original = original_layer(container)  # Without any earlier `Edited` wrapper.
    original_parts = parts_of(original)
    changed = tuple((key, new) for key, new in wanted_parts.items() if new != original_parts[key])
    return Edited(original, changed) if changed else original


def _single_replacements(value: object, old: Layer, new: Layer) -> Iterator[object]:
    """Yields copies of a field's `value`, each with one occurrence of `old` replaced by `new`."""
    if isinstance(value, Layer) and value == old:
        yield new
    elif type(value) is tuple:
        for i, item in enumerate(value):
            for new_item in _single_replacements(item, old, new):
                yield *value[:i], new_item, *value[i + 1 :]


def transfer_params(model: Layer, old_params: Params, key: Array | None) -> tuple[Layer, Params]:
    """Makes params for an edited model, reusing each old array whose path and shape still fit.

    Also returns the model, changed so that no newly initialized array is frozen. (A `FrozenArrays`
    is a wrapper that lists the paths of the arrays that are not trained.)
    """
    template = abstract_params(model)
    new_arrays = init_params_at(model, missing_paths(template, old_params), key)
    params = tree_from_paths(template, leaves_by_path(old_params) | new_arrays)
    reused = leaves_by_path(params).keys() - new_arrays.keys()

    def unfreeze_new_arrays(path: LayerPath, _original: Layer, layer: Layer) -> Layer:
        if not isinstance(layer, FrozenArrays):
            return layer
        return remap_frozen_paths(layer, path, lambda old: [old] if old in reused else [])

    return rebuild(model, unfreeze_new_arrays), params


def remap_frozen_paths(
    layer: FrozenArrays, path: LayerPath, new_paths: Callable[[str], list[str]]
) -> FrozenArrays:
    """Replaces each path `old` in `layer.arrays` by the zero or more paths `new_paths(old)`.

    `new_paths` takes and returns paths from the model's root, whereas `layer.arrays` is relative to
    `path`, the location of `layer`.
    """
    prefix = path_prefix(path)
    arrays = [new.removeprefix(prefix) for old in layer.arrays for new in new_paths(prefix + old)]
    return dataclasses.replace(layer, arrays=tuple(arrays))


def missing_paths(template: PyTree, tree: PyTree) -> list[str]:
    """Returns the paths in `template` at which `tree` has no array of the same shape."""
    shapes = {path: np.shape(leaf) for path, leaf in leaves_by_path(tree).items()}
    return [
        path for path, leaf in leaves_by_path(template).items() if shapes.get(path) != leaf.shape
    ]


def init_params_at(model: Layer, wanted: list[str], key: Array | None) -> dict[str, Array]:
    """Initializes only the params at the paths `wanted`, to the values that `model.init` gives."""
    if not wanted:
        return {}
    if key is None:
        raise ValueError(f"the new layers need fresh params, such as {wanted[0]}. Pass key=.")

    def init_wanted(key: Array) -> dict[str, Array]:
        params = leaves_by_path(model.init(key))
        return {path: params[path] for path in wanted}

    # Under `jit`, the other params are dead code, so they are never computed.
    return dict(jax.jit(init_wanted)(checks.random_key(key)))


def tree_from_paths(template: PyTree, arrays: dict[str, Array]) -> PyTree:
    """Returns a pytree with the structure of `template`, taking each leaf from `arrays` by path."""
    return jax.tree.map_with_path(
        lambda key_path, _: arrays[paths.from_key_path(key_path)], template
    )
