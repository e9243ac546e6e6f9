"""`-log softmax(logits)[label]`, with full relative precision in its value and two derivatives.

The usual `logsumexp(logits) - logits[label]` cancels when the label is nearly certain, and so do
its derivatives, which hold `1 - p`. Here `1 - p` is always the sum of the other classes.
"""

import jax
import jax.numpy as jnp

from jaxnn import _classes
from jaxnn._types import Array


def _parts(logits: Array, labels: Array) -> tuple[Array, Array, Array]:
    """The largest logit, the label's distance below it, and the other classes' summed terms."""
    top = _classes.largest(logits)
    others = _classes.total(
        lambda z, k, top, label: jnp.where(k == label, 0, jnp.exp(z - top)), logits, top, labels
    )
    return top, top - _classes.pick(logits, labels), others


@jax.custom_jvp
def surprise(logits: Array, labels: Array) -> Array:
    """The loss of int32 `labels`, one value for each row."""
    _, gap, others = _parts(logits, labels)
    # A small loss has no gap, and is then exactly log1p(others).
    return gap + jnp.log1p(others + (jnp.exp(-gap) - 1))


@surprise.defjvp
def _surprise_jvp(primals: tuple[Array, Array], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
    return surprise(*primals), (_gradient(*primals) * tangents[0]).sum(axis=-1)


@jax.custom_jvp
def _gradient(logits: Array, labels: Array) -> Array:
    """`softmax(logits) - one_hot(labels)`."""
    top, gap, others = (part[..., None] for part in _parts(logits, labels))
    is_label = _classes.indices(logits) == labels[..., None]
    return jnp.where(is_label, -others, jnp.exp(logits - top)) * (1 / (others + jnp.exp(-gap)))


@_gradient.defjvp
def _gradient_jvp(primals: tuple[Array, Array], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
    logits, tangent = primals[0], tangents[0]
    probs, best = jax.nn.softmax(logits), _classes.argmax(logits)
    # The Hessian diag(p) - p pᵀ ignores a shift. Shifting by the best class drops its term, the
    # only one that could cancel.
    is_best = _classes.indices(logits) == best[..., None]
    shifted = jnp.where(is_best, 0, tangent - _classes.pick(tangent, best)[..., None])
    mean = (probs * shifted).sum(axis=-1, keepdims=True)
    return _gradient(*primals), probs * (shifted - mean)


def expected_surprise(logits: Array, labels: Array) -> Array:
    """The loss of distributions: the best class's loss, plus each class's distance below it."""
    best = _classes.argmax(logits)
    is_best = _classes.indices(logits) == best[..., None]
    gaps = _classes.pick(logits, best)[..., None] - logits
    # A masked class with no share of the label adds 0, not 0 * inf.
    gaps = jnp.where(is_best | (jnp.isinf(gaps) & (labels == 0)), 0, gaps)
    return labels.sum(axis=-1) * surprise(logits, best) + (labels * gaps).sum(axis=-1)
