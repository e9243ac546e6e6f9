"""The key-value cache that attention keeps while it decodes a sequence a few time steps at a time.

The cache is a ring buffer: time step `t` is stored in slot `t % size`. With a sliding window, new
time steps overwrite those that have left the window.
"""

from typing import NamedTuple

import jax.numpy as jnp

from jaxnn._core.types import Array, NumpyOrJaxArray


class KVCache(NamedTuple):
    """Keys and values, each of shape `(batch, heads, slots, features)`."""

    keys: Array
    values: Array

    @classmethod
    def from_projections(cls, keys: Array, values: Array) -> "KVCache":
        """Transposes keys and values of shape `(batch, time, heads, features)` into a cache."""
        return cls(keys.swapaxes(1, 2), values.swapaxes(1, 2))

    @property
    def size(self) -> int:
        """The number of slots. For the result of `from_projections`, the number of time steps."""
        return self.keys.shape[2]


def update_cache(
    old: KVCache | None,
    new: KVCache,
    start: Array,
    lengths: NumpyOrJaxArray,
    window: int | None,
    room: int | None,
) -> tuple[KVCache, KVCache, Array]:
    """Writes the keys and values of new time steps into the cache.

    Args:
        old: The cache so far, or None on the first call.
        new: The keys and values of the new time steps, which may end in padding.
        start: The number of earlier time steps in each sequence, of shape `(batch,)`.
        lengths: The number of new time steps in each sequence, not counting padding.
        window: The size of the sliding window, if there is one.
        room: The maximum total length of a sequence, if it is known.

    Returns:
        `(cache, visible, positions)`: the updated cache, the keys and values for the new queries to
        attend to, and each such key's time step, of shape `(batch, keys)`. A negative time step
        marks an empty slot.
    """
    if old is None and window is None and room is None:
        raise ValueError(
            "attention without a window needs room=, the maximum total length of a sequence."
        )
    size = old.size if old else min(limit for limit in (window, room) if limit is not None)
    new_positions = start[:, None] + jnp.arange(new.size, dtype=jnp.int32)[None]
    end = start + lengths
    if old is None:
        return _init_cache(new, end, size), new, new_positions

    # Only the last `size` time steps before the padding are stored. The others are sent to the
    # out-of-range slot `size`, which `mode="drop"` discards.
    is_stored = (new_positions < end[:, None]) & (new_positions >= end[:, None] - size)
    rows, heads, _ = jnp.indices(new.keys.shape[:3], jnp.int32, sparse=True)
    slots = jnp.where(is_stored, new_positions % size, size)[:, None]

    def write(cached: Array, added: Array) -> Array:
        cached = jnp.asarray(cached)
        return cached.at[rows, heads, slots].set(added.astype(cached.dtype), mode="drop")

    cache = KVCache(write(old.keys, new.keys), write(old.values, new.values))
    if window is None or new.size == 1:  # No key that a new query sees has been overwritten.
        return cache, cache, _slot_positions(end, size)

    def append(cached: Array, added: Array) -> Array:
        return jnp.concatenate([cached, added.astype(cached.dtype)], axis=2)

    old_and_new = KVCache(append(old.keys, new.keys), append(old.values, new.values))
    positions = jnp.concatenate([_slot_positions(start, size), new_positions], axis=1)
    return cache, old_and_new, positions


def _slot_positions(end: Array, size: int) -> Array:
    """Returns each slot's time step after `end` time steps, or a negative number if it is empty."""
    last = jnp.asarray(end)[:, None] - 1
    return last - (last - jnp.arange(size, dtype=jnp.int32)[None]) % size


def _init_cache(new: KVCache, end: Array, size: int) -> KVCache:
    """Makes a cache of `size` slots from the keys and values of the first call."""
    if new.size <= size:
        pad_widths = [(0, 0), (0, 0), (0, size - new.size), (0, 0)]
        return KVCache(*(jnp.pad(array, pad_widths) for array in new))
    positions = _slot_positions(end, size).clip(0)[:, None, :, None]
    return KVCache(*(jnp.take_along_axis(array, positions, axis=2) for array in new))
