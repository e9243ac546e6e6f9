"""Keeps rows of weight 0 out of values and gradients, whatever those rows hold."""

import jax
import jax.numpy as jnp

from jaxnn import _devices
from jaxnn._arrays import pad_dims
from jaxnn._types import Array, PyTree


def gradient_only_if(live: Array, tree: PyTree) -> PyTree:
    """Leaves the values alone, and drops even a NaN gradient where `live` is false."""

    def gate(leaf: Array) -> Array:
        if not isinstance(leaf, jax.core.Tracer) or not jnp.issubdtype(leaf.dtype, jnp.floating):
            return leaf
        return jnp.where(pad_dims(live, leaf.ndim), leaf, jax.lax.stop_gradient(leaf))

    return jax.tree.map(gate, tree)


@jax.jit
def first_live(array: Array, live: Array) -> Array:
    """The first live row of `array`, with the rank of `array`."""
    return _devices.unpinned(_first_live, array, live) if live.size else array


def _first_live(array: Array, live: Array) -> Array:
    index = jnp.unravel_index(live.argmax(), live.shape) if live.ndim else ()
    return jax.lax.stop_gradient(jnp.asarray(array)[index])[(None,) * live.ndim]


def live_rows(array: Array, live: Array) -> Array:
    """Coarsens a mask over steps to one over sequences, if `array` has no such steps."""
    while live.shape != array.shape[: live.ndim]:
        live = live.any(axis=-1)
    return live


def replace_dead(array: Array, live: Array, donor: Array | None = None) -> Array:
    """Puts a live row in each dead row's place."""
    live = live_rows(array, live)
    donor = first_live(array, live) if donor is None else donor
    return jnp.where(pad_dims(live, array.ndim), array, donor)
