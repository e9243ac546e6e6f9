"""Checks that params and state fit a model, and names the layer at which they do not.

A layer's state is its running statistics, and its parts are its sublayers.
"""

import jax
import numpy as np

from jaxnn._core import checks
from jaxnn._core.arrays import abstract_like
from jaxnn._core.errors import describe_mismatch, error_prefix
from jaxnn._core.paths import leaves_by_path
from jaxnn._core.types import Params, PartName, PyTree, Shape, State
from jaxnn._model.context import LayerPath
from jaxnn._model.protocol import LayerLike
from jaxnn._model.structure import (
    NoInitError,
    abstract_params,
    abstract_state,
    all_layers,
    inherited_traits,
    part_label,
    parts_of,
)


def check_params_and_state(model: LayerLike, params: Params, state: State) -> State:
    """Checks the shapes of `params` and `state`, and returns the state to run the model with.

    The state may be None if the model has no arrays in its state.
    """
    all_layers(model)  # This raises if some layer's `parts()` is malformed.
    if state is None:
        if jax.tree.leaves(abstract_state(model)):
            raise ValueError(
                "this model has running statistics, so it needs state=. Pass the state from "
                "training, or model.init_state() for an untrained model."
            )
        state = model.init_state()
    try:
        _check_shapes("params", model, params, abstract_params(model))
    except NoInitError:  # The model is a plain function, so the params' shapes are unknown.
        if jax.tree.leaves(state):
            raise ValueError(
                "a model that is a plain function takes no state. Subclass jaxnn.Layer."
            ) from None
    _check_shapes("state", model, state, abstract_state(model))
    return state


def _shapes_by_path(tree: PyTree) -> dict[str, Shape]:
    return {path: np.shape(leaf) for path, leaf in leaves_by_path(tree).items()}


def _check_shapes(
    tree_name: str, layer: LayerLike, tree: PyTree, expected: PyTree, path: LayerPath = ()
) -> None:
    """Raises unless `tree` has the expected shapes. `tree_name` is "params" or "state"."""
    if _shapes_by_path(tree) == _shapes_by_path(expected):
        return
    _check_parts(tree_name, layer, tree, expected, path)
    raise ValueError(
        f"{layer!r} needs {tree_name} of shapes {_shapes_by_path(expected)}, but got "
        f"{_shapes_by_path(tree)}."
    )


def _check_parts(
    tree_name: str, layer: LayerLike, tree: PyTree, expected: PyTree, path: LayerPath
) -> None:
    """Raises for the first sublayer whose arrays do not fit, which gives a more precise message."""
    if num_axes := inherited_traits(layer).stacked:
        # The layer stacks copies of its part, as `Repeat` does. Check those axes, then drop them.
        stack_shape = (
            jax.tree.leaves(expected)[0].shape[:num_axes] if jax.tree.leaves(expected) else ()
        )
        for shape in map(np.shape, jax.tree.leaves(tree)):
            if stack_shape and shape[:num_axes] != stack_shape:
                raise ValueError(
                    f"the params and state of this {type(layer).__name__} need a leading axis of "
                    f"{stack_shape[0]}, but one array has shape {shape}."
                )
        tree, expected = jax.tree.map(
            lambda leaf: leaf.update(shape=leaf.shape[num_axes:]), abstract_like((tree, expected))
        )
    for name, part in parts_of(layer).items():
        if name is None:  # The part's arrays are not nested under a key, as in a wrapper.
            _check_shapes(tree_name, part, tree, expected, path)
        elif _has_entry(expected, name):
            require_entries(tree_name, layer, tree, expected)
            with error_prefix(part_label((*path, name))):
                _check_shapes(tree_name, part, tree[name], expected[name], (*path, name))


def _has_entry(tree: PyTree, name: PartName) -> bool:
    return name in (tree if isinstance(tree, dict) else range(len(tree or ())))


def require_entries(tree_name: str, container: LayerLike, tree: PyTree, expected: PyTree) -> None:
    """Raises unless `tree` has the keys of the dict `expected`, or the length of that list."""
    if isinstance(expected, dict):
        return checks.dict_keys(tree_name, tree, list(expected))
    is_list = isinstance(tree, list | tuple)
    if not is_list or len(tree) != len(expected):
        wanted = f"a list of {len(expected)} entries, with {{}} where a layer has none"
        problem = (
            f"{tree_name} must be {wanted}, but got {len(tree)} entries."
            if is_list
            else describe_mismatch(tree_name, wanted, tree)
        )
        raise ValueError(
            f"this {type(container).__name__} has {len(expected)} layers, so its {problem}"
        )
