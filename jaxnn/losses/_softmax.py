"""The softmax cross-entropy, with full relative precision in its value and first two derivatives.

The usual `logsumexp(logits) - logits[label]` cancels when the label is nearly certain. So do its
derivatives, which contain `1 - p` for the label's probability `p`. Here `1 - p` is always computed
as the sum of the other classes' probabilities.

`class_axis.other_class_terms` returns three arrays that the formulas below are written in:

- `gap`: `max(logits) - logits[label]`, which is 0 if the label has the largest logit.
- `other_exps`: `exp(logits - max(logits))`, with 0 at the label.
- `other_sum`: the sum of `other_exps` over the classes.
"""

import jax
import jax.numpy as jnp

from jaxnn._backend import class_axis
from jaxnn._core.types import Array


@jax.custom_jvp
def negative_log_likelihood(logits: Array, labels: Array) -> Array:
    """Returns `-log(softmax(logits)[label])` for each example, given int32 class indices."""
    gap, _, other_sum = class_axis.other_class_terms(logits, labels)
    # When the loss is small, `gap` is 0 and this is exactly `log1p(other_sum)`.
    return gap + jnp.log1p(other_sum + (jnp.exp(-gap) - 1))


@negative_log_likelihood.defjvp
def _negative_log_likelihood_jvp(
    primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    (logits, labels), (logits_tangent, _) = primals, tangents
    loss = negative_log_likelihood(logits, labels)
    other_grads, label_grad = _gradient(logits, labels)
    # The dot product of the gradient, given as its two arrays, with the tangent.
    return loss, class_axis.dot_over_classes(other_grads, label_grad, labels, logits_tangent)


@jax.custom_jvp
def _gradient(logits: Array, labels: Array) -> tuple[Array, Array]:
    """Returns the loss's gradient, `softmax(logits) - one_hot(labels)`, as two arrays.

    The first has shape `(..., classes)` and holds the gradient for the other classes, with 0 at
    the label. The second has shape `(...)` and holds the gradient at the label.
    """
    gap, other_exps, other_sum = class_axis.other_class_terms(logits, labels)
    # `exp(-gap)` is the label's own term in the softmax's denominator.
    inverse_total = 1 / (other_sum + jnp.exp(-gap))
    return other_exps * inverse_total[..., None], -other_sum * inverse_total


@_gradient.defjvp
def _gradient_jvp(
    primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
    """Multiplies the tangent by the loss's Hessian, `diag(probs) - outer(probs, probs)`."""
    (logits, labels), (tangent, _) = primals, tangents
    probs, top_class = jax.nn.softmax(logits), class_axis.argmax(logits)
    # Adding a constant to the tangent does not change the result. Shifting the top class's tangent
    # to 0 removes that class's term, the only one that could lose precision by cancellation.
    shifted = tangent - class_axis.score_at_label(tangent, top_class)[..., None]
    shifted = jnp.where(class_axis.one_hot(top_class, logits), 0, shifted)
    grad_tangent = probs * (shifted - (probs * shifted).sum(axis=-1, keepdims=True))
    other_tangents = jnp.where(class_axis.one_hot(labels, logits), 0, grad_tangent)
    gradient = _gradient(logits, labels)
    return gradient, (other_tangents, class_axis.score_at_label(grad_tangent, labels))


def soft_label_cross_entropy(logits: Array, labels: Array) -> Array:
    """Returns `-sum(labels * log_softmax(logits))` for labels that are distributions.

    Each class's loss is computed as the loss of the class with the largest logit, plus the gap
    between the two logits. Both are non-negative, so nothing cancels.
    """
    top_class = class_axis.argmax(logits)
    is_top = class_axis.one_hot(top_class, logits)
    gaps = class_axis.score_at_label(logits, top_class)[..., None] - logits
    # A class with a logit of -inf and a label of 0 adds 0, rather than 0 * inf.
    gaps = jnp.where(is_top | (jnp.isinf(gaps) & (labels == 0)), 0, gaps)
    top_term = labels.sum(axis=-1) * negative_log_likelihood(logits, top_class)
    return top_term + (labels * gaps).sum(axis=-1)
