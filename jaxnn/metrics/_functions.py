"""Metrics of outputs that are at hand. Each returns the figure of the whole data set.

Unless one says otherwise, `outputs` are logits or probabilities of shape `(..., classes)`, and
`labels` are classes of shape `(...)` or distributions, which count as their likeliest class.
`weights` have a leading part of the shape `(...)`. Ties go to the lowest class. A NaN in a live
row, or having no live row, gives NaN. The outputs or the labels may be a `Padded`.
"""

import jax
import jax.numpy as jnp

from jaxnn._core import checks
from jaxnn._core.arrays import is_traced
from jaxnn._core.input_specs import BINARY_LOGITS, CLASS_LOGITS, CLASS_PROBABILITIES
from jaxnn._core.sample_weights import check_and_rescale, undo_rescaling
from jaxnn._core.types import Array, ArrayLike, Scalar
from jaxnn.losses._functions import categorical_cross_entropy
from jaxnn.losses._means import mean_loss
from jaxnn.metrics import _names as names
from jaxnn.metrics._names import Metric, compute


def _named(name: str) -> Metric:
    return names.metric_by_name(name, logits=False)


def accuracy(outputs: ArrayLike, labels: ArrayLike, *, weights: ArrayLike | None = None) -> Array:
    """The share of rows whose largest output is the label's.

    >>> float(accuracy([[0.7, 0.3], [0.6, 0.4]], [0, 1]))
    0.5
    """
    return compute(_named("accuracy"), *CLASS_LOGITS.accept(outputs, labels, weights))


def loss_and_accuracy(probs: ArrayLike, labels: ArrayLike) -> tuple[Array, Array]:
    """The mean of `categorical_cross_entropy` and the `accuracy`, from one compiled call.

    >>> [round(float(figure), 4) for figure in loss_and_accuracy([[0.7, 0.3]], [0])]
    [0.3567, 1.0]
    """
    return _loss_and_accuracy(*CLASS_PROBABILITIES.accept(probs, labels))


@jax.jit
def _loss_and_accuracy(probs: Array, labels: Array, real: Array | None) -> tuple[Array, Array]:
    loss = mean_loss(categorical_cross_entropy, probs, labels, weights=real)
    return loss, accuracy(probs, labels, weights=real)


def top_k_accuracy(
    outputs: ArrayLike, labels: ArrayLike, k: int, *, weights: ArrayLike | None = None
) -> Array:
    """The share of rows whose label is among the `k` largest outputs.

    Ties go to the lowest class, as in `accuracy`. In scikit-learn they go to the highest.

    The shapes are those of `accuracy`.

    >>> top_k_accuracy([[3.0, 2.0, 1.0]] * 2, [1, 2], 2).tolist()
    0.5
    """
    arguments = CLASS_LOGITS.accept(outputs, labels, weights)
    if is_traced(k):
        return compute(_named("top_1_accuracy"), *arguments, k=k)
    return compute(_named(f"top_{checks.count('k', k)}_accuracy"), *arguments)


def balanced_accuracy(
    outputs: ArrayLike, labels: ArrayLike, *, weights: ArrayLike | None = None
) -> Array:
    """The mean recall. As in scikit-learn, a class absent from the labels is left out.

    The shapes are those of `accuracy`.

    >>> balanced_accuracy([[2.0, 1.0], [2.0, 1.0], [1.0, 2.0]], [0, 1, 1]).tolist()
    0.75
    """
    return compute(_named("balanced_accuracy"), *CLASS_LOGITS.accept(outputs, labels, weights))


def binary_accuracy(
    scores: ArrayLike, targets: ArrayLike, *, threshold: Scalar, weights: ArrayLike | None = None
) -> Array:
    """The share of entries where `scores > threshold` agrees with `targets > 0.5`.

    Args:
        scores: Shape `(..., outputs)`, or `(rows,)`.
        targets: Values in [0, 1], of the same shape.
        threshold: Usually 0 for logits and 0.5 for probabilities.
        weights: One for each row.

    >>> binary_accuracy([2.0, -1.0], [1, 1], threshold=0).tolist()
    0.5
    """
    threshold = checks.number("threshold", threshold, "finite")
    arguments = BINARY_LOGITS.accept(scores, targets, weights)
    return compute(_named("binary_accuracy"), *arguments, threshold=threshold)


def confusion_matrix(
    outputs: ArrayLike, labels: ArrayLike, *, weights: ArrayLike | None = None
) -> Array:
    """Counts of shape `(classes, classes)`: a row is a true class, and a column a predicted one.

    The counts are int32, and -1 throughout after a NaN output or a traced bad label. With weights
    that are not booleans they are floats, and NaN throughout instead.

    The shapes are those of `accuracy`.

    >>> confusion_matrix([[2.0, 1.0], [2.0, 1.0], [1.0, 2.0]], [0, 1, 1]).tolist()
    [[1, 0], [1, 1]]
    """
    cells = compute(_named("confusion_matrix"), *CLASS_LOGITS.accept(outputs, labels, weights))
    return jnp.asarray(undo_rescaling(cells, check_and_rescale(weights)[1]))


def _by_class(score: str, average: str | None) -> Metric:
    checks.choice("average", average, [None, "macro", "weighted"])
    return _named(f"{average or 'class'}_{score}")


def precision(
    outputs: ArrayLike, labels: ArrayLike, *, average: str | None, weights: ArrayLike | None = None
) -> Array:
    """The share of each class's predictions that are right.

    As in scikit-learn, a class that is never predicted scores 0. `average` is as in `f1_score`.

    The shapes are those of `accuracy`.

    >>> precision([[2.0, 1.0], [2.0, 1.0], [1.0, 2.0]], [0, 1, 1], average=None).tolist()
    [0.5, 1.0]
    """
    return compute(_by_class("precision", average), *CLASS_LOGITS.accept(outputs, labels, weights))


def recall(
    outputs: ArrayLike, labels: ArrayLike, *, average: str | None, weights: ArrayLike | None = None
) -> Array:
    """The share of each class's rows that are found.

    As in scikit-learn, a class absent from the labels scores 0. `average` is as in `f1_score`.

    The shapes are those of `accuracy`.

    >>> recall([[2.0, 1.0], [2.0, 1.0], [1.0, 2.0]], [0, 1, 1], average=None).tolist()
    [1.0, 0.5]
    """
    return compute(_by_class("recall", average), *CLASS_LOGITS.accept(outputs, labels, weights))


def f1_score(
    outputs: ArrayLike, labels: ArrayLike, *, average: str | None, weights: ArrayLike | None = None
) -> Array:
    """The harmonic mean of each class's precision and recall.

    `average=None` gives one figure for each class. As in scikit-learn, a class with no hit scores
    0, `"macro"` averages the classes that occur in the labels or the predictions, and
    `"weighted"` weighs each class by its share of the labels.

    The shapes are those of `accuracy`.

    >>> f1_score(np.eye(2), [0, 1], average="macro").tolist()
    1.0
    """
    return compute(_by_class("f1", average), *CLASS_LOGITS.accept(outputs, labels, weights))


def brier_score(probs: ArrayLike, labels: ArrayLike, *, weights: ArrayLike | None = None) -> Array:
    """The mean squared distance between the probabilities and the label's distribution.

    As in scikit-learn, it is halved for two classes, which gives the usual binary score.

    The shapes are those of `accuracy`.

    >>> brier_score([[0.5, 0.5]], [0]).tolist()
    0.25
    """
    return compute(_named("brier_score"), *CLASS_PROBABILITIES.accept(probs, labels, weights))


def calibration_error(
    probs: ArrayLike, labels: ArrayLike, *, bins: int = 15, weights: ArrayLike | None = None
) -> Array:
    """The expected gap between confidence and accuracy (Guo et al., 2017).

    A row's confidence is its largest probability. The bins have equal widths and, as in
    scikit-learn's `calibration_curve`, hold their upper edge.

    The shapes are those of `accuracy`.

    >>> calibration_error([[0.75, 0.25]], [0]).tolist()
    0.25
    """
    metric = names.calibration(checks.count("bins", bins), logits=False)
    return compute(metric, *CLASS_PROBABILITIES.accept(probs, labels, weights))
