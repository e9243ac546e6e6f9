"""The ids, and the sequences of ids, that end a row."""

import jax.numpy as jnp
import numpy as np

from jaxnn._core import value_checks
from jaxnn._core.arrays import as_numpy_or_jax, is_traced
from jaxnn._core.padded import Padded
from jaxnn._core.types import Array, Unchecked

_ANY = -1


def as_stops(stop: Unchecked, vocabulary: int) -> Array:
    """One row for each. A shorter one has -1 in front, which any id matches."""
    if stop is None:
        return jnp.zeros((0, 1), jnp.int32)
    is_one = not isinstance(stop, list | tuple) and not np.ndim(stop)
    every = [as_numpy_or_jax("stop", each).ravel() for each in ([stop] if is_one else stop)]
    for ids in every:
        if not ids.size:
            raise ValueError("stop holds an empty sequence.")
        value_checks.check_values("stop", ids, value_checks.id_rule(ids, vocabulary))
    xp, longest = jnp if is_traced(every) else np, max(map(len, every), default=1)
    rows = [
        xp.pad(ids.astype(np.int32), (longest - len(ids), 0), constant_values=_ANY) for ids in every
    ]
    return jnp.asarray(xp.array(rows, np.int32).reshape(-1, longest))


def has_stopped(text: Padded, new_tokens: Array, stops: Array) -> Array:
    """Whether a stop ends each row. It must lie wholly among the last `new_tokens`."""
    back = jnp.arange(stops.shape[1], 0, -1, dtype=jnp.int32)[None]
    tail = jnp.take_along_axis(text.values, (text.lengths[:, None] - back).clip(0), axis=1)
    matches = (tail[:, None] == stops[None]) & (back <= new_tokens)[None]
    return (matches | (stops == _ANY)[None]).all(axis=2).any(axis=1)
