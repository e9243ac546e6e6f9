"""Computes the cosines and sines of rotary position embeddings, as few times as possible."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxnn._core.plain_mode import in_plain_mode
from jaxnn._core.types import Array, NumpyOrJaxArray

# A larger table is computed on the device, because constants make compilation slow.
_MAX_CONSTANT_ELEMENTS = 2**15


def cos_and_sin(
    positions: Array | None, time: int, frequencies: np.ndarray
) -> tuple[NumpyOrJaxArray, NumpyOrJaxArray]:
    """Returns the cosine and sine of each position times each frequency.

    Args:
        positions: An array of shape `(time,)` or `(batch, time)`, or None for 0, 1, 2 and so on.
        time: The number of time steps, which is symbolic under `jax.export`.
        frequencies: A vector, whose dtype the results get.

    Returns:
        Two arrays of shape `(batch or 1, time, 1, frequencies)`.
    """
    dtype, frequencies = frequencies.dtype, frequencies[None, None, None]
    is_small = isinstance(time, int) and time * frequencies.size <= _MAX_CONSTANT_ELEMENTS
    if positions is None and is_small and not in_plain_mode():
        # On a CPU, computing these in every call takes as long as the rotation, or longer.
        table = np.arange(time, dtype=dtype)[None, :, None, None] * frequencies
        return np.cos(table), np.sin(table)
    positions = jnp.atleast_2d(jnp.arange(time) if positions is None else positions)
    angles = positions.astype(dtype)[:, :, None, None] * frequencies
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    # Without the barrier, XLA recomputes them for every sequence and head.
    return (cos, sin) if in_plain_mode() else jax.lax.optimization_barrier((cos, sin))
