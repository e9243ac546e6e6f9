"""The keys and values that causal attention carries from one piece of a sequence to the next."""

from typing import NamedTuple

import jax.numpy as jnp

from jaxnn._core.types import AnyArray, Array


class KeysAndValues(NamedTuple):
    """Both have shape `(batch, heads, slots, features)`."""

    keys: Array
    values: Array

    @classmethod
    def of(cls, keys: Array, values: Array) -> "KeysAndValues":
        """From arrays of shape `(batch, time, heads, features)`."""
        return cls(keys.swapaxes(1, 2), values.swapaxes(1, 2))

    @property
    def size(self) -> int:
        return self.keys.shape[2]


def extended(
    old: KeysAndValues | None,
    new: KeysAndValues,
    start: Array,
    lengths: AnyArray,
    window: int | None,
    room: int | None,
) -> tuple[KeysAndValues, KeysAndValues, Array]:
    """The next cache, what the new queries may see, and the step that each slot of that holds.

    The cache is a ring: a slot has the latest step that equals it modulo the size. A negative step
    marks an empty slot.
    """
    if old is None and window is None and room is None:
        raise ValueError("attention without a window needs room=, the most steps there will be.")
    size = old.size if old else min(limit for limit in (window, room) if limit is not None)
    new_steps, end = start[:, None] + jnp.arange(new.size, dtype=jnp.int32)[None], start + lengths
    if old is None:
        return _first_cache(new, end, size), new, new_steps
    is_kept = (new_steps < end[:, None]) & (new_steps >= end[:, None] - size)
    rows, heads, _ = jnp.indices(new.keys.shape[:3], jnp.int32, sparse=True)
    slots = jnp.where(is_kept, new_steps % size, size)[:, None]
    cache = KeysAndValues(
        *(
            kept.at[rows, heads, slots].set(added.astype(kept.dtype), mode="drop")
            for kept, added in zip(map(jnp.asarray, old), new, strict=True)
        )
    )
    if window is None or new.size == 1:  # Nothing that a new query sees was written over.
        return cache, cache, _held_steps(end, size)
    both = KeysAndValues(
        *(jnp.concatenate([a, b.astype(a.dtype)], axis=2) for a, b in zip(old, new, strict=True))
    )
    return cache, both, jnp.concatenate([_held_steps(start, size), new_steps], axis=1)


def _held_steps(end: Array, size: int) -> Array:
    last = jnp.asarray(end)[:, None] - 1
    return last - (last - jnp.arange(size, dtype=jnp.int32)[None]) % size


def _first_cache(new: KeysAndValues, end: Array, size: int) -> KeysAndValues:
    if new.size <= size:
        gaps = [(0, 0), (0, 0), (0, size - new.size), (0, 0)]
        return KeysAndValues(*(jnp.pad(array, gaps) for array in new))
    steps = _held_steps(end, size).clip(0)[:, None, :, None]
    return KeysAndValues(*(jnp.take_along_axis(array, steps, axis=2) for array in new))
