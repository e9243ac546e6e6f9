"""Describes which keys each query may attend to.

A fused attention kernel takes each condition, such as `causal`, as a separate option. The reference
implementation combines them into one boolean mask.
"""

import functools
from typing import NamedTuple

import jax.numpy as jnp

from jaxnn._core.arrays import append_axes
from jaxnn._core.types import AnyArray, Array


class AttentionMask(NamedTuple):
    """The conditions that a key must meet, all at once, to be visible to a query.

    Attributes:
        causal: Whether keys at later positions than the query are hidden.
        window: If set, keys that are this many positions or more from the query are hidden.
        lengths: The number of keys in each sequence, of shape `(batch,)`, or None. Later keys are
            padding.
        mask: Booleans that broadcast to `(batch, heads, queries, keys)`. False hides the key.
    """

    causal: bool = False
    window: int | None = None
    lengths: AnyArray = None
    mask: Array | None = None

    def as_mask(self, queries: Array, keys: Array) -> Array | None:
        """Combines the conditions into one boolean mask, or returns None if there are none.

        Args:
            queries: The position of each query, of shape `(batch, time)` or `(1, time)`.
            keys: The position of each key, in the same form.
        """
        # Shape `(batch, 1, queries, keys)`. It is positive where the key comes before the query.
        distance = queries[:, None, :, None] - keys[:, None, None]
        conditions = []
        if self.lengths is not None:
            conditions.append(keys[:, None, None] < append_axes(self.lengths, 4).astype(keys.dtype))
        if self.causal:
            conditions.append(distance >= 0)
        if self.window:
            conditions.append((distance if self.causal else abs(distance)) < self.window)
        if self.mask is not None:
            conditions.append(self.mask)
        return functools.reduce(jnp.logical_and, conditions) if conditions else None
