"""Computes a softmax's maximum and sum in one pass over the logits (Milakov and Gimelshein, 2018).

The logits of a large vocabulary fit in no cache, so each extra pass would read them from memory.
"""

import jax
import jax.numpy as jnp
import numpy as np

from jaxnn._core.types import Array

# A partial result over a subset of the classes: `(largest score, sum of exp(score - largest),
# label's score)`. The first two exclude the label. The third is 0 if the subset lacks the label.
_Partial = tuple[Array, Array, Array]


def other_class_terms(scores: Array, is_label: Array) -> tuple[Array, Array, Array]:
    """Computes the terms of a softmax's denominator for all classes other than the label.

    `scores` and the one-hot booleans `is_label` have shape `(..., classes)`.

    Returns:
        `(top - label's score, terms, terms.sum(-1))`, where `top` is the largest score, and `terms`
        is `exp(scores - top)` with 0 at the label.
    """
    per_class = (
        jnp.where(is_label, -jnp.inf, scores),
        (~is_label).astype(scores.dtype),
        jnp.where(is_label, scores, 0),
    )
    identity = tuple(np.array(value, scores.dtype) for value in (-np.inf, 0, 0))
    max_other, total, label_score = jax.lax.reduce(per_class, identity, _merge, [scores.ndim - 1])
    top = jnp.maximum(max_other, label_score)
    terms = jnp.where(is_label, 0, jnp.exp(scores - top[..., None]))
    return top - label_score, terms, total * jnp.exp(max_other - top)


def _merge(a: _Partial, b: _Partial) -> _Partial:
    """Merges two partial results, rescaling the sum that has the smaller maximum."""
    (max_a, sum_a, label_a), (max_b, sum_b, label_b) = a, b
    # Both maxima may be -inf, whose difference is NaN.
    scale = jnp.exp(jnp.where(max_a == max_b, 0, -abs(max_a - max_b)))
    total = jnp.where(max_a >= max_b, sum_a + sum_b * scale, sum_a * scale + sum_b)
    return jnp.maximum(max_a, max_b), total, label_a + label_b
