"""Rotary position embeddings (RoPE), which encode position by rotating pairs of features."""

from __future__ import annotations

from collections.abc import Sequence
from typing import overload

import jax.numpy as jnp
import numpy as np

from jaxnn._backend.eager import jit_eager_calls
from jaxnn._backend.rotation import cos_and_sin
from jaxnn._core import padded
from jaxnn._core.arrays import as_array, upcast
from jaxnn._core.padded import Padded
from jaxnn._core.types import Array, ArrayLike
from jaxnn.layers._attention_checks import check_rotary, split_head_lengths
from jaxnn.layers._sequences import with_lengths


@overload
def rotary(
    x: ArrayLike,
    positions: ArrayLike | Padded | None = None,
    *,
    base: float | Sequence[float] = 10_000,
) -> Array: ...
@overload
def rotary(
    x: Padded,
    positions: ArrayLike | Padded | None = None,
    *,
    base: float | Sequence[float] = 10_000,
) -> Padded: ...
@jit_eager_calls(1)
def rotary(
    x: ArrayLike | Padded,
    positions: ArrayLike | Padded | None = None,
    *,
    base: float | Sequence[float] = 10_000,
) -> Array | Padded:
    """Applies rotary position embeddings (Su et al., 2021) to queries or keys.

    With `n = features // 2`, features `i` and `i + n` form a pair, as in transformers' Llama. The
    pair is rotated by the angle `position * base ** (-i / n)`, computed in float32 or wider. Apply
    it to both queries and keys, and their scores depend on positions only through the distance.

    Args:
        x: An array or a `Padded` of shape `(batch, time, heads, features)`.
        positions: The position of each time step, of shape `(time,)` or `(batch, time)`. They may
            be fractions. Defaults to 0, 1, 2 and so on.
        base: The base of the frequencies, or a tuple of the frequencies themselves. With a tuple,
            `n` is its length, and features from `2 * n` on are not rotated.

    Returns:
        Outputs with the shape and float dtype of `x`, as a `Padded` if `x` is a `Padded`.

    Raises:
        ValueError: `base` is a number, and `features` is odd.

    >>> x = np.array([1.0, 0.0]).reshape(1, 1, 1, 2)  # One time step, and one head of two features.
    >>> y = rotary(x, positions=[1]).ravel()
    >>> print(np.asarray(y).round(2))  # cos(1) and sin(1).
    [0.54 0.84]
    """
    x, lengths = split_head_lengths("x", x)
    batch, time, _, features = x.shape
    base = check_rotary("base", base, features)
    num_pairs = len(base) if isinstance(base, tuple) else features // 2
    frequencies = base if isinstance(base, tuple) else base ** -(np.arange(num_pairs) / num_pairs)

    if positions is not None:
        positions = as_array("positions", padded.strip_lengths(padded.zero_padding(positions)))
        if positions.shape not in [(time,), (1, time), (batch, time)]:
            raise ValueError(
                f"positions must have shape (time,) = {(time,)} or (batch, time) = "
                f"{(batch, time)}, but has shape {positions.shape}. To continue a sequence, pass "
                "start + arange(time)."
            )

    wide = upcast(x)
    cos, sin = cos_and_sin(positions, time, np.asarray(frequencies, wide.dtype))
    a, b, unrotated = jnp.split(wide, [num_pairs, 2 * num_pairs], axis=-1)
    y = jnp.concatenate([a * cos - b * sin, a * sin + b * cos, unrotated], axis=-1)
    return with_lengths(y.astype(x.dtype), lengths)
