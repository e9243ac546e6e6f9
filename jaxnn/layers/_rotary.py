"""Rotary positions (Su et al., 2021). Feature `i` pairs with `i + half`, not with its neighbour."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxnn._core import checks
from jaxnn._core.plain_mode import in_plain_mode
from jaxnn._core.types import Array, Unchecked

Rotary = float | Sequence[float] | None


def checked(rotary: Unchecked, features: int) -> Rotary:
    """The option as a layer stores it, for heads of this many features."""
    if rotary is None:
        return None
    if not np.ndim(rotary):
        base = checks.number("rotary, a base such as 10000,", rotary, "finite and above 0")
        if features % 2:
            raise ValueError(f"rotary turns pairs of features, but a head has {features}.")
        return float(base)
    if not 0 < 2 * len(rotary) <= features:
        raise ValueError(f"rotary takes 1 to {features // 2} frequencies, but got {len(rotary)}.")
    return tuple(float(checks.number("a rotary frequency", speed, "finite")) for speed in rotary)


def rotate(x: Array, rotary: Rotary, starts: Array | None) -> Array:
    """Turns `x` of shape `(batch, time, heads, features)`, whose rows begin at `starts` or 0."""
    if rotary is None:
        return x
    half = len(rotary) if isinstance(rotary, Sequence) else x.shape[-1] // 2
    speeds = (
        np.array(rotary) if isinstance(rotary, Sequence) else rotary ** -(np.arange(half) / half)
    )
    positions = jnp.arange(x.shape[1], dtype=jnp.int32)[None]
    positions = (positions if starts is None else positions + starts[:, None]).astype(x.dtype)
    angles = positions[:, :, None, None] * speeds.astype(x.dtype).reshape(1, 1, 1, half)
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    if not in_plain_mode():  # XLA would otherwise compute them again for every row and head.
        cos, sin = jax.lax.optimization_barrier((cos, sin))
    a, b, rest = jnp.split(x, [half, 2 * half], axis=-1)
    return jnp.concatenate([a * cos - b * sin, a * sin + b * cos, rest], axis=-1)
