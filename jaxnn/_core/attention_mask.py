"""Which keys a query of attention sees, for the plain formula and the fused kernel alike."""

import functools
from typing import NamedTuple

import jax.numpy as jnp

from jaxnn._core.arrays import append_axes
from jaxnn._core.types import AnyArray, Array


class AttentionMask(NamedTuple):
    """The conditions that a key must all meet."""

    causal: bool = False
    window: int | None = None
    lengths: AnyArray = None  # Of the keys.
    mask: Array | None = None  # It broadcasts to `(batch, heads, queries, keys)`.

    def as_mask(self, queries: Array, keys: Array) -> Array | None:
        """For positions of shape `(batch, time)`, where the batch may be 1. None hides nothing."""
        age, conditions = queries[:, None, :, None] - keys[:, None, None], []
        if self.lengths is not None:
            conditions.append(keys[:, None, None] < append_axes(self.lengths, 4).astype(keys.dtype))
        if self.causal:
            conditions.append(age >= 0)
        if self.window:
            conditions.append((age if self.causal else abs(age)) < self.window)
        if self.mask is not None:
            conditions.append(self.mask)
        return functools.reduce(jnp.logical_and, conditions) if conditions else None
