"""The jitted formulas behind the public loss functions of the same names in `_functions.py`.

The arguments are plain arrays whose shapes have been checked. Values cannot be checked under
`jit`, so a row (example) with an invalid label, target or probability gets a NaN loss and a NaN
gradient, through `nan_where`.
"""

import jax
import jax.numpy as jnp

from jaxnn._backend import class_axis
from jaxnn._core import value_checks
from jaxnn._core.arrays import accumulation_dtype, nan_where, upcast
from jaxnn._core.types import Array, Scalar
from jaxnn._core.value_checks import PROBABILITY_RULE, TARGET_RULE
from jaxnn.losses import _softmax as softmax


@jax.jit
def softmax_cross_entropy(logits: Array, labels: Array, smoothing: Array | None) -> Array:
    if labels.ndim < logits.ndim:  # The labels are class indices rather than distributions.
        logits = upcast(logits)
        if smoothing is None:
            # Equals `_class_index_loss(logits, labels)`, but splits the rows to suit CPU threads.
            return class_axis.map_row_blocks(_class_index_loss, logits, labels)
        labels, is_invalid = value_checks.class_indices(labels, logits.shape[-1])
        labels = class_axis.one_hot(labels, logits).astype(logits.dtype)
    else:
        logits, labels = _promote(logits, labels)
        is_invalid = value_checks.bad_distributions(labels)
    if smoothing is not None:
        labels = _smooth_labels(labels, logits, smoothing)
    return nan_where(softmax.soft_label_cross_entropy(logits, labels), is_invalid)


def _class_index_loss(logits: Array, labels: Array) -> Array:
    labels, is_invalid = value_checks.class_indices(labels, logits.shape[-1])
    return nan_where(softmax.negative_log_likelihood(logits, labels), is_invalid)


def _smooth_labels(labels: Array, logits: Array, smoothing: Array) -> Array:
    """Mixes each distribution with a uniform one over the classes whose logit is not `-inf`."""
    unmasked = (logits != -jnp.inf).astype(logits.dtype)
    smoothing = smoothing.astype(logits.dtype)
    return (1 - smoothing) * labels + smoothing * unmasked / unmasked.sum(axis=-1, keepdims=True)


@jax.jit
def categorical_cross_entropy(probs: Array, labels: Array, clip: Array | None) -> Array:
    has_indices = labels.ndim < probs.ndim  # Rather than distributions.
    if has_indices:
        probs = upcast(probs)
        labels, is_invalid = value_checks.class_indices(labels, probs.shape[-1])
    else:
        probs, labels = _promote(probs, labels)
        is_invalid = value_checks.bad_distributions(labels)
    # An invalid row's entire gradient is NaN, also where the loss does not read `probs`.
    is_invalid |= has_invalid_probability(probs)
    if has_indices:
        at_label = class_axis.score_at_label_or_nan(probs, labels, is_invalid)
        return _clipped_log_loss(at_label, target=1.0, clip=clip)
    return _clipped_log_loss(nan_where(probs, is_invalid[..., None]), labels, clip).sum(axis=-1)


@jax.jit
def sigmoid_cross_entropy(logits: Array, targets: Array) -> Array:
    logits, targets = _promote(logits, targets)
    # The loss is `disagreement * abs(logits) + log1p(exp(-abs(logits)))`, where `disagreement` is
    # the target's probability for the class that the logit does not favour. Both factors use the
    # same condition, rather than `abs` and `maximum`, so that the derivatives are correct at 0.
    magnitude = jnp.where(logits >= 0, logits, -logits)
    disagreement = jnp.where(logits >= 0, 1 - targets, targets)
    is_zero_times_inf = jnp.isinf(magnitude) & (disagreement == 0)
    linear_term = disagreement * jnp.where(is_zero_times_inf, 0, magnitude)
    losses = linear_term + jnp.log1p(jnp.exp(-magnitude))
    return _mean_over_outputs(nan_where(losses, TARGET_RULE.is_bad(targets)))


@jax.jit
def binary_cross_entropy(probs: Array, targets: Array, clip: Array | None) -> Array:
    probs, targets = _promote(probs, targets)
    losses = _clipped_log_loss(probs, targets, clip)
    losses += _clipped_log_loss(probs, 1 - targets, clip, complement=True)
    is_invalid = TARGET_RULE.is_bad(targets) | PROBABILITY_RULE.is_bad(probs)
    losses += jnp.where(is_invalid, probs, 0)  # So that the gradient is NaN even where clipped.
    return _mean_over_outputs(nan_where(losses, is_invalid))


@jax.jit
def squared_error(predictions: Array, targets: Array) -> Array:
    errors = jnp.subtract(*_promote(predictions, targets))
    return _mean_over_outputs(jnp.square(errors))


@jax.jit
def absolute_error(predictions: Array, targets: Array) -> Array:
    errors = jnp.subtract(*_promote(predictions, targets))
    # Unlike `abs(errors)`, this product has a gradient of 0 at 0.
    return _mean_over_outputs(errors * jnp.sign(errors))


@jax.jit
def huber_loss(predictions: Array, targets: Array, delta: Array) -> Array:
    errors = jnp.subtract(*_promote(predictions, targets))
    delta = delta.astype(errors.dtype)
    clipped_errors = jnp.where(abs(errors) <= delta, errors, delta * jnp.sign(errors))
    return _mean_over_outputs(clipped_errors * (errors - clipped_errors / 2))


def has_invalid_probability(probs: Array) -> Array:
    """Returns, for each row, whether its probabilities fail to lie in [0, 1] and to sum to 1."""
    # Unlike `PROBABILITY_RULE`, `TARGET_RULE` rejects NaN. The ignored `_` is the class index.
    total = class_axis.sum_over_classes(
        lambda p, _: jnp.where(TARGET_RULE.is_bad(p), jnp.nan, p), jax.lax.stop_gradient(probs)
    )
    return value_checks.SUMS_TO_ONE.is_bad(total)


def _promote(outputs: Array, targets: Array) -> tuple[Array, Array]:
    """Converts both arrays to a common floating-point dtype, float32 or wider."""
    dtype = accumulation_dtype(outputs, targets)
    return outputs.astype(dtype), targets.astype(dtype)


def _mean_over_outputs(losses: Array) -> Array:
    """Averages over the last axis, unless that is the only axis and therefore the batch."""
    return losses.mean(axis=-1) if losses.ndim > 1 else losses


def _clipped_log_loss(
    p: Array, target: Scalar, clip: Array | None, complement: bool = False
) -> Array:
    """Returns `-target * log(q)`, where `q` is `1 - p` if `complement`, and otherwise `p`.

    `q` is clipped to `[clip, 1 - clip]`. The bounds are applied to the logarithm rather than to
    `q`, because `1 - clip` is inexact in float32. Without clipping, `0 * log(0)` is defined as 0.
    """
    q, one_minus_q = (1 - p, p) if complement else (p, 1 - p)
    if clip is None:
        skip_log = (q == 0) & (target == 0)
    else:
        clip = clip.astype(p.dtype)
        skip_log = q < clip
    safe_p = jnp.where(skip_log, 0.5, p)  # Any value with a finite logarithm will do.
    log_q = jnp.log1p(-safe_p) if complement else jnp.log(safe_p)
    if clip is not None:
        lower_bound = jnp.log(clip)
        log_q = jnp.where(one_minus_q < clip, jnp.log1p(-clip), log_q)
        log_q = jnp.where(skip_log, lower_bound, log_q)
        log_q = nan_where(log_q, jnp.isnan(clip))  # An invalid traced `clip` arrives as NaN.
    return -target * log_q
