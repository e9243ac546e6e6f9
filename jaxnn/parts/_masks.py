"""Boolean masks over a model's params, for `optax.masked`, `optax.multi_transform` and the like."""

from __future__ import annotations

import jax

from jaxnn._core import paths
from jaxnn._core.types import PyTree
from jaxnn._model.layer import Layer, require_layer
from jaxnn._model.structure import abstract_params, frozen_leaves, leaf_owners
from jaxnn.parts._selection import Where, select_arrays


def mask(model: Layer, where: Where) -> PyTree:
    """Returns a mask of the params that `where` selects, for use with `optax.masked`.

    Args:
        model: Any layer.
        where: The layers to select, as in `parts.find`. A pattern may also match an array, such as
            `"bias"`.

    Returns:
        A pytree with the structure of the params, with True at the selected arrays.

    >>> from jaxnn import Dense
    >>> mask(Dense(2, 3), "bias")
    {'bias': True, 'weight': False}
    """
    selected = select_arrays(model, where)
    return jax.tree.map_with_path(
        lambda key_path, _: paths.from_key_path(key_path) in selected, abstract_params(model)
    )


def matrices(model: Layer) -> PyTree:
    """Returns a mask of the params with two or more axes, which leaves out biases and norm scales.

    Use it to apply weight decay only to weights: `optax.adamw(1e-3, mask=matrices(model))`. The
    leading axes along which `Repeat` or `Ensemble` stack copies of a layer do not count.

    Args:
        model: Any layer.

    Returns:
        A pytree with the structure of the params, and a boolean in the place of each array.

    >>> from jaxnn import Dense, Repeat
    >>> matrices(Repeat(Dense(2, 2), 3))
    {'bias': False, 'weight': True}
    """
    require_layer("model", model)
    params = abstract_params(model)
    leaves, treedef = jax.tree.flatten(params)
    owners = leaf_owners(model, params)  # For each leaf, the layer that it belongs to.
    is_matrix = [
        leaf.ndim - owner.num_stacked_axes >= 2 for leaf, owner in zip(leaves, owners, strict=True)
    ]
    return jax.tree.unflatten(treedef, is_matrix)


def trainable(model: Layer) -> PyTree:
    """Returns a mask that is True at the params that are not frozen.

    Frozen params have zero gradients, but weight decay would still change them. In a custom
    training loop, `optax.masked(optimizer, trainable(model))` prevents that, and keeps no optimizer
    state for them.

    Args:
        model: Any layer.

    Returns:
        A pytree with the structure of the params, and a boolean in the place of each array.

    >>> from jaxnn import Dense, parts
    >>> trainable(parts.freeze(Dense(2, 3), "weight"))
    {'bias': True, 'weight': False}
    """
    require_layer("model", model)
    params = abstract_params(model)
    leaves, treedef = jax.tree.flatten(params)
    frozen_indices = set(frozen_leaves(model, params))
    return jax.tree.unflatten(treedef, [i not in frozen_indices for i in range(len(leaves))])
