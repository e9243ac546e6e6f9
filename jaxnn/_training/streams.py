"""The streams of random numbers that training draws from the user's key.

Each is folded into the key. They lie far above the small numbers that `Sequential.init` folds in.
"""

from collections.abc import Callable

import jax

from jaxnn._core.arrays import key_bits
from jaxnn._core.types import Array, PyTree

STEP, SHUFFLE, INIT, REPEAT, AUGMENT, VALIDATION, FOLD = range(2**30, 2**30 + 7)


def map_with_keys_like(key: Array, function: Callable[[PyTree], PyTree], stack: PyTree) -> PyTree:
    """`jax.vmap(function)(stack)`, for a function that draws from keys of the kind of `key`.

    Under `vmap`, rbg keys draw all their numbers from the first key, so those take a loop.
    """
    return jax.vmap(function)(stack) if key_bits(key).size == 2 else jax.lax.map(function, stack)
