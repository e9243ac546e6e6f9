"""Parts the params that train from the frozen ones, which are given by their positions."""

import jax

from jaxnn._core.arrays import is_float
from jaxnn._core.types import Params


def trainable(params: Params, frozen: tuple[int, ...]) -> Params:
    """The params with None at the frozen leaves."""
    leaves, structure = jax.tree.flatten(params)
    return jax.tree.unflatten(
        structure, [None if i in frozen else leaf for i, leaf in enumerate(leaves)]
    )


def rejoined(trained: Params, params: Params, frozen: tuple[int, ...]) -> Params:
    """The leaves of `trained`, and the frozen ones of `params`."""
    (leaves, structure), new = jax.tree.flatten(params), iter(jax.tree.leaves(trained))
    return jax.tree.unflatten(
        structure, [leaf if i in frozen else next(new) for i, leaf in enumerate(leaves)]
    )


def require_floats(trainable_params: Params) -> None:
    if not all(map(is_float, jax.tree.leaves(trainable_params))):
        raise TypeError("params must all be floats to be trained. Keep integers in the state.")
