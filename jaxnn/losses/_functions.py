"""Losses. Each reduces the last axis only, and gives one value for each row.

If an argument is a `Padded`, so is the result: one value for each real step.
"""

import functools

import jax
import jax.numpy as jnp

from jaxnn._backend import class_axis
from jaxnn._core import checks, input_specs, value_checks
from jaxnn._core.arrays import accumulation_dtype, is_traced, nan_where, upcast
from jaxnn._core.types import Array, Inputs, Loss, Scalar
from jaxnn._core.value_checks import PROBABILITY, TARGET
from jaxnn._model.traits import Traits
from jaxnn.losses import _softmax as softmax


def softmax_cross_entropy(
    logits: Inputs, labels: Inputs, *, label_smoothing: Scalar = 0.0
) -> Inputs:
    """The cross-entropy between the labels and `softmax(logits)`.

    Args:
        logits: Shape `(..., classes)`. A logit of `-inf` masks its class.
        labels: Classes of shape `(...)`, or distributions of shape `(..., classes)`.
        label_smoothing: The share of each label that is spread evenly over the unmasked classes
            (Szegedy et al., 2016).

    Returns:
        Losses of shape `(...)`, in float32 at least.

    >>> print(f"{softmax_cross_entropy([[30.0, 0.0, 0.0]], [0])[0]:.4e}")
    1.8715e-13
    """
    smoothing = checks.number("label_smoothing", label_smoothing, "from 0 to 1")
    share = smoothing if is_traced(smoothing) or smoothing else None
    return input_specs.CLASS_LOGITS.each_row(
        functools.partial(_softmax_loss, smoothing=share), logits, labels
    )


def _surprise(logits: Array, labels: Array) -> Array:
    labels, bad = value_checks.class_indices(labels, logits.shape[-1])
    return nan_where(softmax.surprise(logits, labels), bad)


@jax.jit
def _softmax_loss(logits: Array, labels: Array, smoothing: Array | None) -> Array:
    if labels.ndim < logits.ndim:
        logits = upcast(logits)
        if smoothing is None:
            return class_axis.map_row_blocks(_surprise, logits, labels)
        labels, bad = value_checks.class_indices(labels, logits.shape[-1])
        labels = class_axis.one_hot(labels, logits).astype(logits.dtype)
    else:
        logits, labels = _same_float(logits, labels)
        bad = value_checks.bad_distributions(labels)
    if smoothing is not None:
        unmasked = (logits != -jnp.inf).astype(logits.dtype)
        share = smoothing.astype(logits.dtype)
        labels = (1 - share) * labels + share * unmasked / unmasked.sum(axis=-1, keepdims=True)
    return nan_where(softmax.expected_surprise(logits, labels), bad)


def categorical_cross_entropy(
    probs: Inputs, labels: Inputs, *, clip: Scalar | None = 1e-7
) -> Inputs:
    """The classic loss on probabilities, `-log(clip(p, clip, 1 - clip))`.

    A clipped row has no gradient, so train with `softmax_cross_entropy`.

    Args:
        probs: Probabilities of shape `(..., classes)`.
        labels: Classes of shape `(...)`, or distributions of shape `(..., classes)`.
        clip: How far to keep the probabilities from 0 and 1. None does not clip.

    Returns:
        Losses of shape `(...)`, in float32 at least.

    >>> print(f"{categorical_cross_entropy([[0.7, 0.1, 0.2]], [0])[0]:.6f}")
    0.356675
    """
    return input_specs.CLASS_PROBABILITIES.each_row(
        functools.partial(_categorical_loss, clip=_clip_option(clip)), probs, labels
    )


@jax.jit
def _categorical_loss(probs: Array, labels: Array, clip: Array | None) -> Array:
    if labels.ndim < probs.ndim:
        probs = upcast(probs)
        labels, bad = value_checks.class_indices(labels, probs.shape[-1])
        losses = _clipped_loss(class_axis.score_at_label(probs, labels), 1.0, clip)
    else:
        probs, labels = _same_float(probs, labels)
        bad = value_checks.bad_distributions(labels)
        losses = _clipped_loss(probs, labels, clip).sum(axis=-1)
    bad |= class_axis.sum_over_classes(lambda p, _: TARGET.is_bad(p).astype(jnp.int32), probs) > 0
    # The loss may not depend on a clipped or unpicked entry, but a bad row's gradient must be NaN.
    return nan_where(losses + jnp.where(bad[..., None], probs, 0).sum(axis=-1), bad)


def sigmoid_cross_entropy(logits: Inputs, targets: Inputs) -> Inputs:
    """The binary or multi-label cross-entropy between the targets and `sigmoid(logits)`.

    Args:
        logits: Shape `(..., outputs)`, or `(rows,)`.
        targets: Values in [0, 1], of the same shape.

    Returns:
        The mean over the last axis. One-dimensional input keeps its shape.

    Raises:
        ValueError: The shapes differ, or a target is outside [0, 1].

    >>> round(float(sigmoid_cross_entropy([0.0], [1])[0]), 4)
    0.6931
    """
    return input_specs.BINARY_LOGITS.each_row(_sigmoid_loss, logits, targets)


@jax.jit
def _sigmoid_loss(logits: Array, targets: Array) -> Array:
    logits, targets = _same_float(logits, targets)
    # One branch for both terms, not abs and max, so that the derivatives hold at 0.
    size = jnp.where(logits >= 0, logits, -logits)
    wrong = jnp.where(logits >= 0, 1 - targets, targets)
    linear = wrong * jnp.where(jnp.isinf(size) & (wrong == 0), 0, size)
    return _row_mean(nan_where(linear + jnp.log1p(jnp.exp(-size)), TARGET.is_bad(targets)))


def binary_cross_entropy(probs: Inputs, targets: Inputs, *, clip: Scalar | None = 1e-7) -> Inputs:
    """The binary or multi-label cross-entropy of probabilities.

    Args:
        probs: Probabilities of shape `(..., outputs)`, or `(rows,)`.
        targets: Values in [0, 1], of the same shape.
        clip: How far to keep the probabilities from 0 and 1. None does not clip.

    Returns:
        The mean over the last axis. One-dimensional input keeps its shape.

    Raises:
        ValueError: The shapes differ, or a target is outside [0, 1].

    >>> round(float(binary_cross_entropy([0.5], [1])[0]), 4)
    0.6931
    """
    return input_specs.BINARY_PROBABILITIES.each_row(
        functools.partial(_binary_loss, clip=_clip_option(clip)), probs, targets
    )


@jax.jit
def _binary_loss(probs: Array, targets: Array, clip: Array | None) -> Array:
    probs, targets = _same_float(probs, targets)
    losses = _clipped_loss(probs, targets, clip)
    losses += _clipped_loss(probs, 1 - targets, clip, complement=True)
    bad = TARGET.is_bad(targets) | PROBABILITY.is_bad(probs)
    return _row_mean(nan_where(losses + jnp.where(bad, probs, 0), bad))


def squared_error(predictions: Inputs, targets: Inputs) -> Inputs:
    """`(predictions - targets) ** 2`, averaged over the last axis unless it is the only one.

    Raises:
        ValueError: The shapes differ. They are never broadcast.

    >>> squared_error([[1.0, 5.0]], [[2.0, 2.0]]).tolist()
    [5.0]
    """
    return input_specs.REGRESSION.each_row(_squared_loss, predictions, targets)


@jax.jit
def _squared_loss(predictions: Array, targets: Array) -> Array:
    return _row_mean(jnp.square(jnp.subtract(*_same_float(predictions, targets))))


def absolute_error(predictions: Inputs, targets: Inputs) -> Inputs:
    """`abs(predictions - targets)`, averaged over the last axis unless it is the only one.

    The gradient is 0 where the two are equal.

    Raises:
        ValueError: The shapes differ. They are never broadcast.

    >>> absolute_error([[1.0, 5.0]], [[2.0, 2.0]]).tolist()
    [2.0]
    """
    return input_specs.REGRESSION.each_row(_absolute_loss, predictions, targets)


@jax.jit
def _absolute_loss(predictions: Array, targets: Array) -> Array:
    errors = jnp.subtract(*_same_float(predictions, targets))
    return _row_mean(errors * jnp.sign(errors))


def huber_loss(predictions: Inputs, targets: Inputs, *, delta: Scalar = 1.0) -> Inputs:
    """Half the squared error up to `delta`, and linear beyond (Huber, 1964).

    It is averaged over the last axis unless that is the only one.

    Raises:
        ValueError: The shapes differ. They are never broadcast.

    >>> huber_loss([1.0, 3.0], [0.0, 0.0]).tolist()
    [0.5, 2.5]
    """
    return input_specs.REGRESSION.each_row(
        functools.partial(_huber_loss, delta=checks.number("delta", delta, "finite and above 0")),
        predictions,
        targets,
    )


@jax.jit
def _huber_loss(predictions: Array, targets: Array, delta: Array) -> Array:
    errors = jnp.subtract(*_same_float(predictions, targets))
    delta = delta.astype(errors.dtype)
    slope = jnp.where(abs(errors) <= delta, errors, delta * jnp.sign(errors))
    return _row_mean(slope * (errors - slope / 2))


KINDS: dict[Loss, input_specs.InputSpec] = {
    softmax_cross_entropy: input_specs.CLASS_LOGITS,
    categorical_cross_entropy: input_specs.CLASS_PROBABILITIES,
    sigmoid_cross_entropy: input_specs.BINARY_LOGITS,
    binary_cross_entropy: input_specs.BINARY_PROBABILITIES,
    squared_error: input_specs.REGRESSION,
    absolute_error: input_specs.REGRESSION,
    huber_loss: input_specs.REGRESSION,
}
for _loss in KINDS:
    vars(_loss)["traits"] = Traits(stepwise=True)


def _same_float(outputs: Array, targets: Array) -> tuple[Array, Array]:
    dtype = accumulation_dtype(outputs, targets)
    return outputs.astype(dtype), targets.astype(dtype)


def _row_mean(losses: Array) -> Array:
    return losses.mean(axis=-1) if losses.ndim > 1 else losses


def _clip_option(clip: Scalar | None) -> Scalar | None:
    return None if clip is None else checks.number("clip", clip, "above 0 and below 0.5")


def _clipped_loss(p: Array, share: Scalar, clip: Array | None, complement: bool = False) -> Array:
    """`-share * log(q)`, where `q` is `p` or `1 - p`, clipped, and `0 * log(0)` is 0.

    The bounds are applied to the logarithm, because `1 - clip` is inexact in float32.
    """
    q, rest = (1 - p, p) if complement else (p, 1 - p)
    clip = None if clip is None else clip.astype(p.dtype)
    low = (q == 0) & (share == 0) if clip is None else q < clip
    safe = jnp.where(low, 0.5, p)
    logs = jnp.log1p(-safe) if complement else jnp.log(safe)
    if clip is not None:
        logs = jnp.where(low, jnp.log(clip), jnp.where(rest < clip, jnp.log1p(-clip), logs))
        logs = nan_where(logs, jnp.isnan(clip))
    return -share * logs
