"""`-log softmax(logits)[label]`, with full relative precision in its value and two derivatives.

The usual `logsumexp(logits) - logits[label]` cancels when the label is nearly certain, and so do
its derivatives, which hold `1 - p`. Here `1 - p` is always the sum of the other classes.
"""

import jax
import jax.numpy as jnp

from jaxnn._backend import class_axis
from jaxnn._core.types import Array, PyTree


@jax.custom_jvp
def surprise(logits: Array, labels: Array) -> Array:
    """The loss of int32 `labels`, one value for each row."""
    gap, _, others = class_axis.other_class_terms(logits, labels)
    # A small loss has no gap, and is then exactly log1p(others).
    return gap + jnp.log1p(others + (jnp.exp(-gap) - 1))


@surprise.defjvp
def _surprise_jvp(primals: tuple[Array, Array], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
    return surprise(*primals), class_axis.dot_over_classes(
        *_gradient(*primals), primals[1], tangents[0]
    )


@jax.custom_jvp
def _gradient(logits: Array, labels: Array) -> tuple[Array, Array]:
    """`softmax(logits) - one_hot(labels)`: with 0 at the label, and the label's own entry."""
    gap, terms, others = class_axis.other_class_terms(logits, labels)
    scale = 1 / (others + jnp.exp(-gap))
    return terms * scale[..., None], -others * scale


@_gradient.defjvp
def _gradient_jvp(
    primals: tuple[Array, Array], tangents: tuple[Array, ...]
) -> tuple[PyTree, PyTree]:
    (logits, labels), tangent = primals, tangents[0]
    probs, best = jax.nn.softmax(logits), class_axis.argmax(logits)
    # The Hessian diag(p) - p pᵀ ignores a shift. Shifting by the best class drops its term, the
    # only one that could cancel.
    shifted = tangent - class_axis.score_at_label(tangent, best)[..., None]
    shifted = jnp.where(class_axis.one_hot(best, logits), 0, shifted)
    change = probs * (shifted - (probs * shifted).sum(axis=-1, keepdims=True))
    rivals = jnp.where(class_axis.one_hot(labels, logits), 0, change)
    return _gradient(*primals), (rivals, class_axis.score_at_label(change, labels))


def expected_surprise(logits: Array, labels: Array) -> Array:
    """The loss of distributions: the best class's loss, plus each class's distance below it."""
    best = class_axis.argmax(logits)
    is_best = class_axis.one_hot(best, logits)
    gaps = class_axis.score_at_label(logits, best)[..., None] - logits
    # A masked class with no share of the label adds 0, not 0 * inf.
    gaps = jnp.where(is_best | (jnp.isinf(gaps) & (labels == 0)), 0, gaps)
    return labels.sum(axis=-1) * surprise(logits, best) + (labels * gaps).sum(axis=-1)
