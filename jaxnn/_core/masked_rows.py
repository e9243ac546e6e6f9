"""Keeps rows of weight 0 out of values and gradients, whatever those rows hold.

Such a row is called dead, and any other live. A dead row's stand-in is a copy of a live row.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxnn._core.arrays import append_axes, call_with_auto_axes
from jaxnn._core.padded import has_padding
from jaxnn._core.types import AnyArray, Array, PyTree


def mask_gradient(live: Array, tree: PyTree) -> PyTree:
    """Leaves the values alone, and drops even a NaN gradient where `live` is false."""

    def gate(leaf: Array) -> Array:
        if not isinstance(leaf, jax.core.Tracer) or not jnp.issubdtype(leaf.dtype, jnp.floating):
            return leaf
        passes = append_axes(row_mask_for(leaf, live), leaf.ndim)
        return jnp.where(passes, leaf, jax.lax.stop_gradient(leaf))

    return jax.tree.map(gate, tree)


@jax.jit
def first_unmasked_row(array: Array, live: Array) -> Array:
    """The first live row of `array`, with the rank of `array`."""
    return call_with_auto_axes(_first_live, array, live) if live.size else array


def _first_live(array: Array, live: Array) -> Array:
    index = jnp.unravel_index(live.argmax(), live.shape) if live.ndim else ()
    return jax.lax.stop_gradient(jnp.asarray(array)[index])[(None,) * live.ndim]


def row_mask_for(array: AnyArray, live: AnyArray) -> AnyArray:
    """Coarsens a mask over steps to one over sequences, if `array` has no such steps."""
    while live.shape != array.shape[: live.ndim]:
        live = live.any(axis=-1)
    return live


def any_time_step(live: Array) -> Array:
    """Which rows have a live step."""
    return live.any(axis=tuple(range(1, live.ndim)))


def replace_masked(array: Array, live: Array, stand_in: Array | None = None) -> Array:
    """Puts a live row in each dead row's place."""
    live = row_mask_for(array, live)
    stand_in = first_unmasked_row(array, live) if stand_in is None else stand_in
    return jnp.where(append_axes(live, array.ndim), array, stand_in)


def replace_masked_in_tree(tree: PyTree, live: Array) -> PyTree:
    """`replace_masked` for each array. The steps of a `Padded` stay with their lengths."""
    live = any_time_step(live) if has_padding(tree) else live
    return jax.tree.map(lambda array: replace_masked(array, live), tree)


def replace_invalid_entries(
    array: Array, live: Array, is_usable: Callable[[Array], Array], stand_in: Array | None = None
) -> Array:
    """`replace_masked` for single entries, where code may read a dead row's other entries."""
    return jnp.where(is_usable(array), array, replace_masked(array, live, stand_in))
