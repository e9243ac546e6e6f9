"""The built-in loss functions, each of which returns one value per row (example).

Each function here checks its arguments through an `InputSpec`, such as `CLASS_LOGITS`, whose
`apply_loss` method then calls the loss's formula in `_formulas.py`.
"""

from __future__ import annotations

import functools
from typing import TypeAlias, overload

from jaxnn._core import checks, input_specs
from jaxnn._core.arrays import is_traced
from jaxnn._core.padded import Padded
from jaxnn._core.types import Array, ArrayLike, Loss, Scalar
from jaxnn._model.traits import Traits
from jaxnn.losses import _formulas as formulas

ArrayOrPadded: TypeAlias = ArrayLike | Padded


@overload
def softmax_cross_entropy(
    logits: ArrayLike, labels: ArrayLike, *, label_smoothing: Scalar = 0.0
) -> Array: ...
@overload
def softmax_cross_entropy(
    logits: ArrayLike, labels: Padded, *, label_smoothing: Scalar = 0.0
) -> Padded: ...
@overload
def softmax_cross_entropy(
    logits: Padded, labels: ArrayOrPadded, *, label_smoothing: Scalar = 0.0
) -> Padded: ...
def softmax_cross_entropy(
    logits: ArrayOrPadded, labels: ArrayOrPadded, *, label_smoothing: Scalar = 0.0
) -> Array | Padded:
    """Computes the cross-entropy between the labels and `softmax(logits)`.

    For an integer label, this is `-log(softmax(logits)[label])`. optax's function of this name
    takes only distributions, and has `softmax_cross_entropy_with_integer_labels` for indices.

    Args:
        logits: The model's scores before any softmax, of shape `(..., classes)`. A logit of `-inf`
            masks out its class.
        labels: Class indices of shape `(...)`, or distributions of shape `(..., classes)`.
        label_smoothing: The fraction of each label's probability that is distributed evenly over
            the unmasked classes (Szegedy et al., 2016).

    Returns:
        Losses of shape `(...)`, in float32 or wider. They are a `Padded` if an argument is.

    >>> logits = [[2.0, 0.0, 0.0], [0.0, 0.0, 0.0]]  # Two examples, and three classes.
    >>> losses = softmax_cross_entropy(logits, [0, 2])
    >>> print(np.asarray(losses).round(4))
    [0.2395 1.0986]
    """
    smoothing = checks.number("label_smoothing", label_smoothing, "from 0 to 1")
    may_smooth = is_traced(smoothing) or smoothing != 0
    formula = functools.partial(
        formulas.softmax_cross_entropy, smoothing=smoothing if may_smooth else None
    )
    return input_specs.CLASS_LOGITS.apply_loss(formula, logits, labels)


@overload
def categorical_cross_entropy(
    probs: ArrayLike, labels: ArrayLike, *, clip: Scalar | None = 1e-7
) -> Array: ...
@overload
def categorical_cross_entropy(
    probs: ArrayLike, labels: Padded, *, clip: Scalar | None = 1e-7
) -> Padded: ...
@overload
def categorical_cross_entropy(
    probs: Padded, labels: ArrayOrPadded, *, clip: Scalar | None = 1e-7
) -> Padded: ...
def categorical_cross_entropy(
    probs: ArrayOrPadded, labels: ArrayOrPadded, *, clip: Scalar | None = 1e-7
) -> Array | Padded:
    """Computes the cross-entropy from probabilities: `-log(probs[label])`, after clipping.

    A clipped probability has no gradient, so prefer `softmax_cross_entropy` for training.

    Args:
        probs: Probabilities of shape `(..., classes)`, which must sum to 1 over the last axis.
        labels: Class indices of shape `(...)`, or distributions of shape `(..., classes)`.
        clip: The probabilities are clipped to `[clip, 1 - clip]`. None disables clipping.

    Returns:
        Losses of shape `(...)`, in float32 or wider. They are a `Padded` if an argument is.

    >>> probs = [[0.7, 0.1, 0.2], [0.1, 0.5, 0.4]]
    >>> losses = categorical_cross_entropy(probs, [0, 1])
    >>> print(np.asarray(losses).round(4))  # -log(0.7) and -log(0.5).
    [0.3567 0.6931]
    """
    formula = functools.partial(formulas.categorical_cross_entropy, clip=_check_clip(clip))
    return input_specs.CLASS_PROBABILITIES.apply_loss(formula, probs, labels)


@overload
def sigmoid_cross_entropy(logits: ArrayLike, targets: ArrayLike) -> Array: ...
@overload
def sigmoid_cross_entropy(logits: ArrayLike, targets: Padded) -> Padded: ...
@overload
def sigmoid_cross_entropy(logits: Padded, targets: ArrayOrPadded) -> Padded: ...
def sigmoid_cross_entropy(logits: ArrayOrPadded, targets: ArrayOrPadded) -> Array | Padded:
    """Computes the binary or multi-label cross-entropy between the targets and `sigmoid(logits)`.

    With `p = sigmoid(logits)`, the formula is `-targets * log(p) - (1 - targets) * log(1 - p)`.
    It is optax's `sigmoid_binary_cross_entropy`, averaged over the last axis.

    Args:
        logits: The model's scores before any sigmoid, of shape `(..., outputs)` or `(batch,)`.
        targets: Values in [0, 1], with the shape of `logits`.

    Returns:
        Losses averaged over the last axis, of shape `(...)`. One-dimensional input keeps its
        shape. They are a `Padded` if an argument is.

    Raises:
        ValueError: The shapes differ, or a target is outside [0, 1].

    >>> losses = sigmoid_cross_entropy([0.0, 2.0, 2.0], [1, 1, 0])
    >>> print(np.asarray(losses).round(4))
    [0.6931 0.1269 2.1269]
    """
    return input_specs.BINARY_LOGITS.apply_loss(formulas.sigmoid_cross_entropy, logits, targets)


@overload
def binary_cross_entropy(
    probs: ArrayLike, targets: ArrayLike, *, clip: Scalar | None = 1e-7
) -> Array: ...
@overload
def binary_cross_entropy(
    probs: ArrayLike, targets: Padded, *, clip: Scalar | None = 1e-7
) -> Padded: ...
@overload
def binary_cross_entropy(
    probs: Padded, targets: ArrayOrPadded, *, clip: Scalar | None = 1e-7
) -> Padded: ...
def binary_cross_entropy(
    probs: ArrayOrPadded, targets: ArrayOrPadded, *, clip: Scalar | None = 1e-7
) -> Array | Padded:
    """Computes the binary or multi-label cross-entropy from probabilities.

    The formula is `-targets * log(probs) - (1 - targets) * log(1 - probs)`, after clipping.

    Args:
        probs: Probabilities of shape `(..., outputs)` or `(batch,)`.
        targets: Values in [0, 1], with the shape of `probs`.
        clip: The probabilities are clipped to `[clip, 1 - clip]`. None disables clipping.

    Returns:
        Losses averaged over the last axis, of shape `(...)`. One-dimensional input keeps its
        shape. They are a `Padded` if an argument is.

    Raises:
        ValueError: The shapes differ, or a target is outside [0, 1].

    >>> losses = binary_cross_entropy([0.9, 0.9], [1, 0])
    >>> print(np.asarray(losses).round(4))  # -log(0.9) and -log(0.1).
    [0.1054 2.3026]
    """
    formula = functools.partial(formulas.binary_cross_entropy, clip=_check_clip(clip))
    return input_specs.BINARY_PROBABILITIES.apply_loss(formula, probs, targets)


@overload
def squared_error(predictions: ArrayLike, targets: ArrayLike) -> Array: ...
@overload
def squared_error(predictions: ArrayLike, targets: Padded) -> Padded: ...
@overload
def squared_error(predictions: Padded, targets: ArrayOrPadded) -> Padded: ...
def squared_error(predictions: ArrayOrPadded, targets: ArrayOrPadded) -> Array | Padded:
    """Computes the squared error, `(predictions - targets) ** 2`.

    Unlike `optax.squared_error`, which returns one value per element, this averages the last axis.

    Args:
        predictions: Shape `(..., outputs)` or `(batch,)`.
        targets: The true values, with the shape of `predictions`.

    Returns:
        Losses averaged over the last axis, of shape `(...)`. One-dimensional input keeps its
        shape. They are a `Padded` if an argument is.

    Raises:
        ValueError: The shapes differ. The arguments are never broadcast.

    >>> squared_error([[1.0, 5.0]], [[2.0, 2.0]]).tolist()  # The mean of 1 and 9.
    [5.0]
    """
    return input_specs.REGRESSION.apply_loss(formulas.squared_error, predictions, targets)


@overload
def absolute_error(predictions: ArrayLike, targets: ArrayLike) -> Array: ...
@overload
def absolute_error(predictions: ArrayLike, targets: Padded) -> Padded: ...
@overload
def absolute_error(predictions: Padded, targets: ArrayOrPadded) -> Padded: ...
def absolute_error(predictions: ArrayOrPadded, targets: ArrayOrPadded) -> Array | Padded:
    """Computes the absolute error, `abs(predictions - targets)`.

    The gradient is 0 where a prediction equals its target.

    Args:
        predictions: Shape `(..., outputs)` or `(batch,)`.
        targets: The true values, with the shape of `predictions`.

    Returns:
        Losses averaged over the last axis, of shape `(...)`. One-dimensional input keeps its
        shape. They are a `Padded` if an argument is.

    Raises:
        ValueError: The shapes differ. The arguments are never broadcast.

    >>> absolute_error([[1.0, 5.0]], [[2.0, 2.0]]).tolist()  # The mean of 1 and 3.
    [2.0]
    """
    return input_specs.REGRESSION.apply_loss(formulas.absolute_error, predictions, targets)


@overload
def huber_loss(predictions: ArrayLike, targets: ArrayLike, *, delta: Scalar = 1.0) -> Array: ...
@overload
def huber_loss(predictions: ArrayLike, targets: Padded, *, delta: Scalar = 1.0) -> Padded: ...
@overload
def huber_loss(predictions: Padded, targets: ArrayOrPadded, *, delta: Scalar = 1.0) -> Padded: ...
def huber_loss(
    predictions: ArrayOrPadded, targets: ArrayOrPadded, *, delta: Scalar = 1.0
) -> Array | Padded:
    """Computes the Huber loss, which is quadratic for small errors and linear for large errors.

    With `error = abs(predictions - targets)`, the loss is `error**2 / 2` up to `delta`, and
    `delta * (error - delta / 2)` beyond (Huber, 1964).

    Unlike `optax.huber_loss`, which returns one value per element, this averages the last axis.

    Args:
        predictions: Shape `(..., outputs)` or `(batch,)`.
        targets: The true values, with the shape of `predictions`.
        delta: The absolute error at which the loss turns from quadratic to linear.

    Returns:
        Losses averaged over the last axis, of shape `(...)`. One-dimensional input keeps its
        shape. They are a `Padded` if an argument is.

    Raises:
        ValueError: The shapes differ. The arguments are never broadcast.

    >>> huber_loss([1.0, 3.0], [0.0, 0.0]).tolist()
    [0.5, 2.5]
    """
    delta = checks.number("delta", delta, "finite and above 0")
    formula = functools.partial(formulas.huber_loss, delta=delta)
    return input_specs.REGRESSION.apply_loss(formula, predictions, targets)


# The outputs and targets that each loss expects. `evaluate` and `fit` check their data with this.
INPUT_SPECS: dict[Loss, input_specs.InputSpec] = {
    softmax_cross_entropy: input_specs.CLASS_LOGITS,
    categorical_cross_entropy: input_specs.CLASS_PROBABILITIES,
    sigmoid_cross_entropy: input_specs.BINARY_LOGITS,
    binary_cross_entropy: input_specs.BINARY_PROBABILITIES,
    squared_error: input_specs.REGRESSION,
    absolute_error: input_specs.REGRESSION,
    huber_loss: input_specs.REGRESSION,
}
# Through its `traits` attribute, each loss declares that rows and time steps are independent.
for _loss in INPUT_SPECS:
    vars(_loss)["traits"] = Traits(stepwise=True)


def _check_clip(clip: Scalar | None) -> Scalar | None:
    return None if clip is None else checks.number("clip", clip, "above 0 and below 0.5")
