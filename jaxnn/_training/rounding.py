"""Trains 16-bit params with float32 precision, so that small updates are not rounded away.

The float32 value is stored as the 16-bit param plus a float32 remainder, rather than as a separate
master copy. A master copy would go stale if other code replaced the params.
"""

import jax
import jax.numpy as jnp

from jaxnn._core import paths
from jaxnn._core.arrays import is_low_precision, upcast
from jaxnn._core.types import Array, Params

# Keyed by the path of each 16-bit param. None if there are no such params.
Remainders = dict[str, Array] | None


def init_remainders(params: Params) -> Remainders:
    """Returns a zero remainder for each 16-bit param."""
    low_precision = {
        path: leaf for path, leaf in paths.leaves_by_path(params).items() if is_low_precision(leaf)
    }
    return {path: jnp.zeros_like(leaf, jnp.float32) for path, leaf in low_precision.items()} or None


def add_remainders(params: Params, remainders: Remainders) -> Params:
    """Returns the params in at least float32, with their remainders added back."""

    def add_remainder(keys: jax.tree_util.KeyPath, leaf: Array) -> Array:
        remainder = (remainders or {}).get(paths.from_key_path(keys))
        return upcast(leaf) if remainder is None else upcast(leaf) + remainder

    return jax.tree.map_with_path(add_remainder, params)


def drop_stale_remainders(remainders: Remainders, old: Params, new: Params) -> Remainders:
    """Zeroes the remainder of each element that other code has changed from `old` to `new`."""
    before, after = paths.leaves_by_path(old), paths.leaves_by_path(new)
    return remainders and {
        path: jnp.where(before[path] == after[path], remainder, 0)
        for path, remainder in remainders.items()
    }


def split_remainders(exact: Params, like: Params) -> tuple[Params, Remainders]:
    """Rounds the float32 params `exact` to the dtypes of `like`. Also returns the remainders."""
    remainders = {}

    def round_leaf(keys: jax.tree_util.KeyPath, leaf: Array, target: Array) -> Array:
        if not is_low_precision(target):
            return leaf
        # XLA may remove a cast to 16 bits and back, but it never removes `reduce_precision`.
        info = jnp.finfo(target.dtype)
        rounded_leaf = jax.lax.reduce_precision(leaf, info.nexp, info.nmant)
        # `reduce_precision` flushes subnormal numbers to 0, but float16 often needs them.
        if info.nexp < 8:  # Fewer exponent bits than float32 and bfloat16.
            unit = float(info.smallest_subnormal)
            rounded_leaf = jnp.where(
                abs(leaf) < float(info.tiny), jnp.round(leaf / unit) * unit, rounded_leaf
            )
        remainders[paths.from_key_path(keys)] = leaf - rounded_leaf
        return rounded_leaf.astype(target.dtype)

    return jax.tree.map_with_path(round_leaf, exact, like), remainders or None
