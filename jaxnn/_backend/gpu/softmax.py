"""A softmax's sums in one pass over the logits (Milakov and Gimelshein, 2018).

A large vocabulary's logits lie in no cache, so each further pass would read them from memory.
"""

import jax
import jax.numpy as jnp
import numpy as np

from jaxnn._core.types import Array

# Of some classes: the top rival's score, the sum of `exp(score - top)`, and the label's score.
_Sums = tuple[Array, Array, Array]


def rivals(scores: Array, is_label: Array) -> tuple[Array, Array, Array]:
    """As `classes.rivals`."""
    each = jnp.where(is_label, -jnp.inf, scores), (~is_label).astype(scores.dtype)
    nothing = tuple(np.array(value, scores.dtype) for value in (-np.inf, 0, 0))
    best, total, own = jax.lax.reduce(
        (*each, jnp.where(is_label, scores, 0)), nothing, _joined, [scores.ndim - 1]
    )
    top = jnp.maximum(best, own)
    terms = jnp.where(is_label, 0, jnp.exp(scores - top[..., None]))
    return top - own, terms, total * jnp.exp(best - top)


def _joined(a: _Sums, b: _Sums) -> _Sums:
    factor = jnp.exp(jnp.where(a[0] == b[0], 0, -abs(a[0] - b[0])))  # Both may be -inf.
    total = jnp.where(a[0] >= b[0], a[1] + b[1] * factor, a[1] * factor + b[1])
    return jnp.maximum(a[0], b[0]), total, a[2] + b[2]
