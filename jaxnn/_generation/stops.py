"""Stop sequences: the token ids, or sequences of ids, at which `generate` ends an output."""

import jax.numpy as jnp
import numpy as np

from jaxnn._core import value_checks
from jaxnn._core.arrays import as_numpy_or_jax, is_traced
from jaxnn._core.padded import Padded
from jaxnn._core.types import Array, PyTree

_WILDCARD = -1  # Matches any id.


def make_stops(stop: PyTree, vocabulary_size: int) -> Array:
    """Validates `generate`'s `stop` argument, and converts it to an array `(num_stops, length)`.

    Shorter stop sequences are padded on the left with a wildcard.
    """
    if stop is None:
        return jnp.zeros((0, 1), jnp.int32)
    is_single_id = not isinstance(stop, list | tuple) and not np.ndim(stop)
    items = [stop] if is_single_id else stop
    sequences = [as_numpy_or_jax("stop", item).ravel() for item in items]
    for ids in sequences:
        if not ids.size:
            raise ValueError("stop= contains an empty sequence. Each needs at least one token id.")
        # Raises for an id outside the vocabulary.
        value_checks.check_values("stop", ids, value_checks.id_rule(ids, vocabulary_size))
    xp = jnp if is_traced(sequences) else np
    length = max(map(len, sequences), default=1)
    rows = [
        xp.pad(ids.astype(np.int32), (length - len(ids), 0), constant_values=_WILDCARD)
        for ids in sequences
    ]
    return jnp.asarray(xp.array(rows, np.int32).reshape(-1, length))


def has_stopped(tokens: Padded, num_generated: Array, stops: Array) -> Array:
    """Returns whether each row of `tokens` ends with one of the `stops`.

    A match must lie entirely in the row's last `num_generated` tokens, and so not in its prompt.
    """
    distance_from_end = jnp.arange(stops.shape[1], 0, -1, dtype=jnp.int32)[None]
    positions = (tokens.lengths[:, None] - distance_from_end).clip(0)
    last_ids = jnp.take_along_axis(tokens.values, positions, axis=1)
    # Shape `(batch, num_stops, length)`.
    matches = (last_ids[:, None] == stops[None]) & (distance_from_end <= num_generated)[None]
    return (matches | (stops == _WILDCARD)[None]).all(axis=2).any(axis=1)
