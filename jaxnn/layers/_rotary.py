"""Rotary position embeddings (RoPE, Su et al., 2021), which encode position by rotating features.

With `n` frequencies, feature `i` is paired with feature `i + n`, not with its neighbour.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxnn._core import checks
from jaxnn._core.plain_mode import in_plain_mode
from jaxnn._core.types import Array

# The frequencies, or a base such as 10000 for the frequencies `base ** (-i / n)`, or None for no
# rotation.
Rotary = float | Sequence[float] | None


def apply_rotary(x: Array, rotary: Rotary, start: Array | None) -> Array:
    """Rotates each pair of features by its frequency times the position of its time step.

    Args:
        x: Queries or keys of shape `(batch, time, heads, features)`.
        rotary: The base or the frequencies. Features after the first `2 * n` are not rotated.
        start: The position of each sequence's first time step, of shape `(batch,)`, or None for 0.
    """
    if rotary is None:
        return x
    if isinstance(rotary, Sequence):
        num_pairs = len(rotary)
        frequencies = np.array(rotary)
    else:
        num_pairs = x.shape[-1] // 2
        frequencies = rotary ** -(np.arange(num_pairs) / num_pairs)
    positions = jnp.arange(x.shape[1], dtype=jnp.int32)[None]
    if start is not None:
        positions = positions + start[:, None]
    positions = positions.astype(x.dtype)
    angles = positions[:, :, None, None] * frequencies.astype(x.dtype).reshape(1, 1, 1, num_pairs)
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    if not in_plain_mode():  # Plain mode turns every optimization off.
        # Without the barrier, XLA recomputes the sines and cosines for every sequence and head.
        cos, sin = jax.lax.optimization_barrier((cos, sin))
    a, b, unrotated = jnp.split(x, [num_pairs, 2 * num_pairs], axis=-1)
    return jnp.concatenate([a * cos - b * sin, a * sin + b * cos, unrotated], axis=-1)


def check_rotary(rotary: Any, head_features: int) -> Rotary:
    """Checks a layer's `rotary` option, and returns it as None, a float or a tuple of floats."""
    if rotary is None:
        return None
    if np.ndim(rotary) == 0:
        base = checks.number("rotary, a base such as 10000,", rotary, "finite and above 0")
        if head_features % 2:
            raise ValueError(
                f"rotary= rotates pairs of features, but a head has {head_features} features. "
                "Use an even number of features per head."
            )
        return float(base)
    if not 0 < 2 * len(rotary) <= head_features:
        raise ValueError(
            f"rotary= takes 1 to {head_features // 2} frequencies, but got {len(rotary)}."
        )
    return tuple(float(checks.number("a rotary frequency", value, "finite")) for value in rotary)
