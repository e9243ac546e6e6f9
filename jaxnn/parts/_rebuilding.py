"""Makes a model with other layers in some places, and the params that fit it."""

import dataclasses
from collections.abc import Callable, Iterator

import jax
import numpy as np

from jaxnn._core import checks, paths
from jaxnn._core.paths import leaves_by_path
from jaxnn._core.types import Array, PartName, PyTree, Unchecked
from jaxnn._model.fields import fields
from jaxnn._model.layer import Layer
from jaxnn._model.structure import LayerPath, parts_of, unedited
from jaxnn.layers._edits import Edited

# Of a layer's path, the layer as it was, and the layer with its parts already changed.
Change = Callable[[LayerPath, Layer, Layer], Layer]


def rebuild(layer: Layer, change: Change, path: LayerPath = ()) -> Layer:
    """Applies `change` to every layer, from the innermost outward."""
    new = layer
    for name, part in parts_of(layer).items():
        new_part = rebuild(part, change, path if name is None else (*path, name))
        if new_part != part:
            new = _with_part(new, name, new_part)
    return change(path, layer, new)


def _with_part(container: Layer, name: PartName, part: Layer) -> Layer:
    """If a field holds the part, that field changes. Otherwise an `Edited` holds the new one."""
    wanted = parts_of(container) | {name: part}
    if not isinstance(container, Edited):
        for field, value in fields(container).items():
            for new_value in _with_one_swapped(value, parts_of(container)[name], part):
                kind: Unchecked = container
                candidate = dataclasses.replace(kind, **{field: new_value})
                if parts_of(candidate) == wanted:
                    return candidate
    original = unedited(container)
    changed = tuple((key, new) for key, new in wanted.items() if new != parts_of(original)[key])
    return Edited(original, changed) if changed else original


def _with_one_swapped(value: Unchecked, old: Layer, new: Layer) -> Iterator[Unchecked]:
    if isinstance(value, Layer) and value == old:
        yield new
    elif type(value) is tuple:
        for i, item in enumerate(value):
            for swapped in _with_one_swapped(item, old, new):
                yield *value[:i], swapped, *value[i + 1 :]


def missing(outline: PyTree, old: PyTree) -> list[str]:
    """The paths in `outline` at which `old` has no array of that shape."""
    shapes = {path: np.shape(leaf) for path, leaf in leaves_by_path(old).items()}
    return [
        path for path, leaf in leaves_by_path(outline).items() if shapes.get(path) != leaf.shape
    ]


def fresh_params(model: Layer, wanted: list[str], key: Array | None) -> dict[str, Array]:
    """Some of what `model.init` gives. Under `jit`, the others are never drawn."""
    if not wanted:
        return {}
    if key is None:
        raise ValueError(f"the new layers need fresh params, such as {wanted[0]}. Pass key=.")

    def chosen(key: Array) -> dict[str, Array]:
        params = leaves_by_path(model.init(key))
        return {path: params[path] for path in wanted}

    return dict(jax.jit(chosen)(checks.random_key(key)))


def fill_in(outline: PyTree, arrays: dict[str, Array]) -> PyTree:
    return jax.tree.map_with_path(lambda keys, _: arrays[paths.from_key_path(keys)], outline)
