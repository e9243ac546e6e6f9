"""Checks that params and state fit a model, and names the layer where they do not."""

import jax
import numpy as np

from jaxnn._core import checks
from jaxnn._core.arrays import abstract_like
from jaxnn._core.errors import error_prefix
from jaxnn._core.paths import leaves_by_path
from jaxnn._core.types import AnyLayer, Params, PartName, PyTree, Shape, State
from jaxnn._model.structure import (
    LayerPath,
    NoInitError,
    abstract_params,
    abstract_state,
    all_layers,
    part_label,
    parts_of,
    settings_of,
)


def checked_state(model: AnyLayer, params: Params, state: State) -> State:
    """Checks the params and state against the model, and stands in for an omitted empty state."""
    all_layers(model)  # It raises for malformed parts.
    if state is None:
        if jax.tree.leaves(abstract_state(model)):
            raise ValueError(
                "this model has running statistics, so it needs state=. Pass the state from "
                "training, or model.init_state() for an untrained model."
            )
        state = model.init_state()
    try:
        _check("params", model, params, abstract_params(model))
    except NoInitError:
        if jax.tree.leaves(state):
            raise ValueError(
                "a model that is a plain function takes no state. Subclass Layer."
            ) from None
    _check("state", model, state, abstract_state(model))
    return state


def _shapes_by_path(tree: PyTree) -> dict[str, Shape]:
    return {path: np.shape(leaf) for path, leaf in leaves_by_path(tree).items()}


def _check(
    what: str, layer: AnyLayer, tree: PyTree, expected: PyTree, path: LayerPath = ()
) -> None:
    if _shapes_by_path(tree) == _shapes_by_path(expected):
        return
    _check_parts(what, layer, tree, expected, path)
    raise ValueError(
        f"{layer!r} needs {what} of shapes {_shapes_by_path(expected)}, but got "
        f"{_shapes_by_path(tree)}."
    )


def _check_parts(
    what: str, layer: AnyLayer, tree: PyTree, expected: PyTree, path: LayerPath
) -> None:
    """Raises the more exact error of the part that does not fit, if there is one."""
    if axes := settings_of(layer).stacked:
        copies = jax.tree.leaves(expected)[0].shape[:axes] if jax.tree.leaves(expected) else ()
        for shape in map(np.shape, jax.tree.leaves(tree)):
            if copies and shape[:axes] != copies:
                raise ValueError(
                    f"the params and state of this {type(layer).__name__} need a leading axis of "
                    f"{copies[0]}, but one array has shape {shape}."
                )
        tree, expected = jax.tree.map(
            lambda leaf: leaf.update(shape=leaf.shape[axes:]), abstract_like((tree, expected))
        )
    for name, part in parts_of(layer).items():
        if name is None:
            _check(what, part, tree, expected, path)
        elif _has_entry(expected, name):
            require_entries(what, layer, tree, expected)
            with error_prefix(part_label((*path, name))):
                _check(what, part, tree[name], expected[name], (*path, name))


def _has_entry(tree: PyTree, name: PartName) -> bool:
    return name in (tree if isinstance(tree, dict) else range(len(tree or ())))


def require_entries(what: str, container: AnyLayer, tree: PyTree, expected: PyTree) -> None:
    """Raises unless `tree` has the keys of the dict `expected`, or the length of that list."""
    if isinstance(expected, dict):
        return checks.dict_keys(what, tree, list(expected))
    is_list = isinstance(tree, list | tuple)
    if not is_list or len(tree) != len(expected):
        raise ValueError(
            f"this {type(container).__name__} has {len(expected)} layers, so its {what} must be a "
            f"list of {len(expected)} entries, with {{}} where a layer has none, but got "
            + (f"{len(tree)} entries." if is_list else f"a {type(tree).__name__}.")
        )
