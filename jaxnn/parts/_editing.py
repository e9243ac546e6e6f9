"""Edits of a model: replacing sublayers, freezing params, and unrolling repeated blocks.

Layers are immutable, so each function returns a new model. A path is the keys that lead to a layer
or an array in the params, joined by `/`.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp

from jaxnn._core import paths
from jaxnn._core.paths import leaves_by_path
from jaxnn._core.types import Array, Params, PyTree, State
from jaxnn._model.boundary import api_boundary
from jaxnn._model.layer import Layer, LayerOrFunction, require_layer
from jaxnn._model.param_checks import check_params_and_state
from jaxnn._model.structure import (
    LayerPath,
    NestedLayer,
    abstract_params,
    abstract_state,
    all_layers,
    is_built_in,
)
from jaxnn._model.sublayers import as_sublayer
from jaxnn.layers._containers import make_sequential
from jaxnn.layers._dropout import DropPath
from jaxnn.layers._edits import FrozenArrays
from jaxnn.layers._stacked import Repeat
from jaxnn.parts._rebuilding import (
    missing_paths,
    rebuild,
    remap_frozen_paths,
    transfer_params,
    tree_from_paths,
)
from jaxnn.parts._selection import Where, path_prefix, select_arrays, select_layers


@api_boundary
def replace(
    model: Layer,
    params: Params,
    where: Where,
    make: Callable[[Any], LayerOrFunction],
    *,
    key: Array | None = None,
    state: State = None,
) -> tuple[Layer, Params, State]:
    """Replaces each selected layer with `make(layer)`.

    An array is kept if the new model has one with the same path and shape. All other arrays are
    newly initialized, and are trainable even if the arrays that they replace were frozen.

    Args:
        model: Any layer.
        params: The model's params.
        where: The layers to replace, as in `parts.find`.
        make: Returns the new layer (or a function of `x`), given the old one.
        key: A random key, required if any params must be initialized.
        state: The running statistics, if the model has any.

    Returns:
        The new model, params and state.

    >>> from jaxnn import Dense, mlp
    >>> model, key = mlp([2, 8, 3]), jax.random.key(0)
    >>> model, params, _ = replace(model, model.init(key), "2", lambda old: Dense(8, 5), key=key)
    >>> model.layers
    (Dense(2, 8), Activation('relu'), Dense(8, 5))
    >>> params[2]["weight"].shape
    (8, 5)
    """
    selected = {(nested.path, nested.layer) for nested in select_layers(model, where)}
    state = check_params_and_state(model, params, state)

    # `rebuild` passes each layer twice: as it was, and with its sublayers already replaced.
    def replace_if_selected(path: LayerPath, original: Layer, layer: Layer) -> Layer:
        if (path, original) not in selected:
            return layer
        return as_sublayer(f"the result of make() for {paths.join(path)!r}", make(layer))

    new_model, new_params = transfer_params(rebuild(model, replace_if_selected), params, key)
    initial_state = leaves_by_path(new_model.init_state())
    template = abstract_state(new_model)
    added_state = {path: initial_state[path] for path in missing_paths(template, state)}
    return new_model, new_params, tree_from_paths(template, leaves_by_path(state) | added_state)


def freeze(model: Layer, where: Where = "*", *, keep: Where = ()) -> Layer:
    """Returns a model in which the selected params are excluded from training.

    The new model takes the same params. Dropout stays on everywhere. A layer whose params are all
    frozen uses its running statistics, and does not update them.

    Args:
        model: Any layer.
        where: The layers to freeze, as in `parts.find`. A pattern may also match an array, such as
            `"bias"`. By default, everything is frozen.
        keep: What stays trainable even if `where` selects it, in the same form.

    Returns:
        A wrapper around `model`, with the same inputs, outputs, params and state.

    >>> from jaxnn import mlp, parts
    >>> model = freeze(mlp([2, 8, 3]), keep="2")  # Trains only the last layer.
    >>> parts.trainable(model)
    [{'bias': False, 'weight': False}, {}, {'bias': True, 'weight': True}]
    """
    frozen = select_arrays(model, where) - select_arrays(model, keep)
    return FrozenArrays(model, tuple(sorted(frozen)))


@api_boundary
def unroll(model: Layer, params: Params, *, state: State = None) -> tuple[Layer, Params, State]:
    """Turns each `Repeat` into a `Sequential`, so that its blocks can be edited individually.

    A `Repeat` applies copies of one block in turn, and stacks their params along a leading axis.

    Args:
        model: Any layer.
        params: The model's params.
        state: The running statistics, if the model has any.

    Returns:
        The new model, params and state. Each block's path ends in its index, such as `blocks/0`.

    >>> from jaxnn import Dense, Repeat
    >>> model = Repeat(Dense(2, 2, use_bias=False), 3)
    >>> model, params, _ = unroll(model, {"weight": np.ones((3, 2, 2))})
    >>> [block["weight"].shape for block in params]
    [(2, 2), (2, 2), (2, 2)]
    """
    require_layer("model", model)
    state = check_params_and_state(model, params, state)
    while True:
        repeats = [nested for nested in all_layers(model) if type(nested.layer) is Repeat]
        if not repeats:
            return model, params, state
        model, params, state = _unroll_one(model, params, state, repeats[0])


def _unroll_one(
    model: Layer, params: Params, state: State, target: NestedLayer
) -> tuple[Layer, Params, State]:
    """Unrolls the one `Repeat` that `target` locates in `model`."""
    repeat = target.layer
    # In the params, the axis of blocks comes after the axes that any enclosing `Ensemble` adds.
    block_axis = target.num_stacked_axes
    prefix = path_prefix(target.path)
    numbered = _may_read_block_index(repeat.layer)  # Whether each block is told its index.
    blocks = make_sequential([repeat.layer] * repeat.times, numbered=numbered)

    def unrolled_paths(path: str) -> list[str]:
        """Returns the new paths of an array: one per block if it is inside the `Repeat`."""
        if not path.startswith(prefix):
            return [path]
        return [f"{prefix}{i}/{path.removeprefix(prefix)}" for i in range(repeat.times)]

    def unstack(tree: PyTree, template: PyTree) -> PyTree:
        arrays: dict[str, Array] = {}
        for path, array in leaves_by_path(tree).items():
            if path.startswith(prefix):
                per_block = jnp.unstack(jnp.asarray(array), axis=block_axis)
                arrays.update(zip(unrolled_paths(path), per_block, strict=True))
            else:
                arrays[path] = array
        return tree_from_paths(template, arrays)

    def replace_repeat(path: LayerPath, original: Layer, layer: Layer) -> Layer:
        if (path, original) == (target.path, repeat):
            return blocks
        # `FrozenArrays` lists frozen params by path. If it encloses the `Repeat`, update its list.
        if isinstance(layer, FrozenArrays) and layer != original:
            return remap_frozen_paths(layer, path, unrolled_paths)
        return layer

    new_model = rebuild(model, replace_repeat)
    new_params = unstack(params, abstract_params(new_model))
    return new_model, new_params, unstack(state, abstract_state(new_model))


def _may_read_block_index(block: Layer) -> bool:
    """Returns whether `block` may read `context.index`, as `DropPath` and custom layers can."""
    if not is_built_in(block):
        return True
    return any(type(nested.layer) is DropPath for nested in all_layers(block))
