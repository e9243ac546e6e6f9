"""Trains params of under 32 bits as a float32 copy, since they would round small updates away.

The copy is held as the params themselves, and what rounding has dropped from them. So it stays
right if other code replaces the params.
"""

import jax
import jax.numpy as jnp

from jaxnn._core import paths
from jaxnn._core.arrays import is_low_precision, upcast
from jaxnn._core.types import AnyArray, Array, Params

Dropped = dict[str, Array] | None  # By the path of each such param. None: there is none.


def nothing_dropped(params: Params) -> Dropped:
    narrow = {
        path: leaf for path, leaf in paths.leaves_by_path(params).items() if is_low_precision(leaf)
    }
    return {path: jnp.zeros_like(leaf, jnp.float32) for path, leaf in narrow.items()} or None


def in_float32(params: Params, dropped: Dropped) -> Params:
    def exact(keys: jax.tree_util.KeyPath, leaf: Array) -> Array:
        rest = (dropped or {}).get(paths.from_key_path(keys))
        return upcast(leaf) if rest is None else upcast(leaf) + rest

    return jax.tree.map_with_path(exact, params)


def rounded(exact: Params, like: Params) -> tuple[Params, Dropped]:
    """`exact` in the types of `like`, and what that drops."""
    dropped = {}

    def one(keys: jax.tree_util.KeyPath, leaf: Array, other: AnyArray) -> Array:
        if not is_low_precision(other):
            return leaf
        # XLA may leave out a conversion there and back, but never `reduce_precision`.
        info = jnp.finfo(other.dtype)
        kept = jax.lax.reduce_precision(leaf, info.nexp, info.nmant)
        if info.nexp < 8:  # That flushes subnormal numbers to 0, and float16 has much use for them.
            unit = float(info.smallest_subnormal)
            kept = jnp.where(abs(leaf) < float(info.tiny), jnp.round(leaf / unit) * unit, kept)
        dropped[paths.from_key_path(keys)] = leaf - kept
        return kept.astype(other.dtype)

    return jax.tree.map_with_path(one, exact, like), dropped or None
