"""Classification metrics, computed from a model's outputs for an entire data set at once.

`CLASS_LOGITS` and the similar constants describe the kinds of outputs and labels to check for. The
formulas are in `_definitions.py`.
"""

from __future__ import annotations

from typing import Literal, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from jaxnn._core import checks
from jaxnn._core.arrays import is_traced
from jaxnn._core.input_specs import (
    BINARY_LOGITS,
    CLASS_LOGITS,
    CLASS_PROBABILITIES,
    InputSpec,
    require_scores,
)
from jaxnn._core.inputs import as_inputs
from jaxnn._core.sample_weights import check_and_rescale, undo_rescaling
from jaxnn._core.types import AnyArray, Array, Scalar
from jaxnn.losses._functions import ArrayOrPadded, categorical_cross_entropy
from jaxnn.losses._means import mean_loss
from jaxnn.metrics._names import Metric, compute_metric, get_calibration_metric, metric_by_name

Average: TypeAlias = Literal["macro", "weighted"]


def accuracy(
    outputs: ArrayOrPadded, labels: ArrayOrPadded, *, weights: ArrayOrPadded | None = None
) -> Array:
    """Returns the fraction of examples whose largest output is at the label.

    Ties go to the lowest class index. A distribution counts as its most likely class.

    Args:
        outputs: Logits or probabilities of shape `(..., classes)`.
        labels: Class indices of shape `(...)`, or distributions of shape `(..., classes)`.
        weights: Sample weights of shape `(...)` or a prefix of it, such as `(batch,)`.

    Returns:
        A scalar from 0 to 1.

    >>> float(accuracy([[0.7, 0.3], [0.6, 0.4]], [0, 1]))
    0.5
    """
    arguments = _check_scores(CLASS_LOGITS, outputs, labels, weights)
    return compute_metric(_get_metric("accuracy"), *arguments)


def loss_and_accuracy(probs: ArrayOrPadded, labels: ArrayOrPadded) -> tuple[Array, Array]:
    """Returns the mean `categorical_cross_entropy` and the `accuracy`, from one compiled call.

    Args:
        probs: Probabilities of shape `(..., classes)`, which must sum to 1 over the last axis.
        labels: Class indices of shape `(...)`, or distributions of shape `(..., classes)`.

    Returns:
        Two scalars: the loss and the accuracy.

    >>> probs = [[0.7, 0.1, 0.2], [0.1, 0.5, 0.4], [0.02, 0.9, 0.08]]
    >>> loss, fraction_correct = loss_and_accuracy(probs, [0, 1, 1])
    >>> print(f"{loss:.4f} {fraction_correct:.1f}")
    0.3851 1.0
    """
    return _loss_and_accuracy(*_check_scores(CLASS_PROBABILITIES, probs, labels))


@jax.jit
def _loss_and_accuracy(probs: Array, labels: Array, weights: Array | None) -> tuple[Array, Array]:
    # `weights` masks out the padding of sequences, and is otherwise None.
    loss = mean_loss(categorical_cross_entropy, probs, labels, weights=weights)
    return loss, accuracy(probs, labels, weights=weights)


def top_k_accuracy(
    outputs: ArrayOrPadded,
    labels: ArrayOrPadded,
    k: int | np.integer | Array,
    *,
    weights: ArrayOrPadded | None = None,
) -> Array:
    """Returns the fraction of examples whose label is among the `k` largest outputs.

    Ties go to the lowest class index, as in `accuracy`. In scikit-learn they go to the highest.
    In `metrics=`, `k` is part of the name, such as `"top_5_accuracy"`.

    Args:
        outputs: Logits or probabilities of shape `(..., classes)`.
        labels: Class indices of shape `(...)`, or distributions of shape `(..., classes)`.
        k: The number of top classes that count as correct. It may be traced.
        weights: Sample weights of shape `(...)` or a prefix of it, such as `(batch,)`.

    Returns:
        A scalar from 0 to 1.

    >>> outputs = [[3.0, 2.0, 1.0], [3.0, 2.0, 1.0]]  # The top two classes are 0 and 1.
    >>> float(top_k_accuracy(outputs, [1, 2], k=2))
    0.5
    """
    arguments = _check_scores(CLASS_LOGITS, outputs, labels, weights)
    # Metrics are looked up by name, which cannot hold a traced `k`. So `k=` overrides the 1.
    if is_traced(k):
        return compute_metric(_get_metric("top_1_accuracy"), *arguments, k=k)
    return compute_metric(_get_metric(f"top_{checks.integer('k', k)}_accuracy"), *arguments)


def balanced_accuracy(
    outputs: ArrayOrPadded, labels: ArrayOrPadded, *, weights: ArrayOrPadded | None = None
) -> Array:
    """Returns the mean of the per-class recalls.

    As in scikit-learn, classes that do not occur in the labels are left out of the mean.

    Args:
        outputs: Logits or probabilities of shape `(..., classes)`.
        labels: Class indices of shape `(...)`, or distributions of shape `(..., classes)`.
        weights: Sample weights of shape `(...)` or a prefix of it, such as `(batch,)`.

    Returns:
        A scalar from 0 to 1.

    >>> outputs = [[0.8, 0.2], [0.6, 0.4], [0.3, 0.7]]  # Predicts the classes 0, 0 and 1.
    >>> float(balanced_accuracy(outputs, [0, 1, 1]))  # The mean of 1/1 and 1/2.
    0.75
    """
    arguments = _check_scores(CLASS_LOGITS, outputs, labels, weights)
    return compute_metric(_get_metric("balanced_accuracy"), *arguments)


def binary_accuracy(
    scores: ArrayOrPadded,
    targets: ArrayOrPadded,
    *,
    threshold: Scalar,
    weights: ArrayOrPadded | None = None,
) -> Array:
    """Returns the fraction of elements where `scores > threshold` agrees with `targets > 0.5`.

    Args:
        scores: Logits or probabilities of shape `(..., outputs)` or `(batch,)`.
        targets: Values in [0, 1], with the shape of `scores`.
        threshold: Usually 0 for logits and 0.5 for probabilities.
        weights: Sample weights of shape `(...)` or a prefix of it, such as `(batch,)`.

    Returns:
        A scalar from 0 to 1.

    >>> float(binary_accuracy([2.0, -1.0], [1, 1], threshold=0))
    0.5
    """
    threshold = checks.number("threshold", threshold, "finite")
    arguments = BINARY_LOGITS.check_and_convert(scores, targets, weights)
    return compute_metric(_get_metric("binary_accuracy"), *arguments, threshold=threshold)


def confusion_matrix(
    outputs: ArrayOrPadded, labels: ArrayOrPadded, *, weights: ArrayOrPadded | None = None
) -> Array:
    """Returns the matrix whose element `[i, j]` counts the examples of class `i` predicted as `j`.

    Args:
        outputs: Logits or probabilities of shape `(..., classes)`.
        labels: Class indices of shape `(...)`, or distributions of shape `(..., classes)`.
        weights: Sample weights of shape `(...)` or a prefix of it, such as `(batch,)`.

    Returns:
        An array of shape `(classes, classes)`. It holds int32 counts if `weights` is None or
        boolean, and otherwise sums of weights as floats. If an output is NaN, or a traced label is
        invalid, every element is -1 for integers or NaN for floats.

    >>> outputs = [[0.8, 0.2], [0.6, 0.4], [0.3, 0.7]]  # Predicts the classes 0, 0 and 1.
    >>> confusion_matrix(outputs, [0, 1, 1]).tolist()
    [[1, 0], [1, 1]]
    """
    arguments = _check_scores(CLASS_LOGITS, outputs, labels, weights)
    matrix = compute_metric(_get_metric("confusion_matrix"), *arguments)
    # `_check_scores` divides extreme weights by a power of two, which is undone here.
    _, exponent = check_and_rescale(weights)
    return jnp.asarray(undo_rescaling(matrix, exponent))


def precision(
    outputs: ArrayOrPadded,
    labels: ArrayOrPadded,
    *,
    average: Average | None,
    weights: ArrayOrPadded | None = None,
) -> Array:
    """Returns the fraction of each class's predictions that are correct.

    As in scikit-learn, a class that is never predicted scores 0. In `metrics=`, the average is part
    of the name: `"class_precision"`, `"macro_precision"` or `"weighted_precision"`.

    Args:
        outputs: Logits or probabilities of shape `(..., classes)`.
        labels: Class indices of shape `(...)`, or distributions of shape `(..., classes)`.
        average: None returns one value per class. `"macro"` returns the mean over the classes that
            occur in the labels or the predictions. `"weighted"` weights each class by its
            frequency in the labels.
        weights: Sample weights of shape `(...)` or a prefix of it, such as `(batch,)`.

    Returns:
        An array of shape `(classes,)` if `average` is None, and otherwise a scalar.

    >>> outputs = [[0.8, 0.2], [0.6, 0.4], [0.3, 0.7]]  # Predicts the classes 0, 0 and 1.
    >>> precision(outputs, [0, 1, 1], average=None).tolist()
    [0.5, 1.0]
    """
    metric = _get_class_metric("precision", average)
    return compute_metric(metric, *_check_scores(CLASS_LOGITS, outputs, labels, weights))


def recall(
    outputs: ArrayOrPadded,
    labels: ArrayOrPadded,
    *,
    average: Average | None,
    weights: ArrayOrPadded | None = None,
) -> Array:
    """Returns the fraction of each class's examples that are predicted correctly.

    As in scikit-learn, a class that does not occur in the labels scores 0. In `metrics=`, the
    average is part of the name: `"class_recall"`, `"macro_recall"` or `"weighted_recall"`.

    Args:
        outputs: Logits or probabilities of shape `(..., classes)`.
        labels: Class indices of shape `(...)`, or distributions of shape `(..., classes)`.
        average: None returns one value per class. `"macro"` returns the mean over the classes that
            occur in the labels or the predictions. `"weighted"` weights each class by its
            frequency in the labels.
        weights: Sample weights of shape `(...)` or a prefix of it, such as `(batch,)`.

    Returns:
        An array of shape `(classes,)` if `average` is None, and otherwise a scalar.

    >>> outputs = [[0.8, 0.2], [0.6, 0.4], [0.3, 0.7]]  # Predicts the classes 0, 0 and 1.
    >>> recall(outputs, [0, 1, 1], average=None).tolist()
    [1.0, 0.5]
    """
    metric = _get_class_metric("recall", average)
    return compute_metric(metric, *_check_scores(CLASS_LOGITS, outputs, labels, weights))


def f1_score(
    outputs: ArrayOrPadded,
    labels: ArrayOrPadded,
    *,
    average: Average | None,
    weights: ArrayOrPadded | None = None,
) -> Array:
    """Returns the harmonic mean of each class's precision and recall.

    As in scikit-learn, a class with no correct prediction scores 0. In `metrics=`, the average is
    part of the name: `"class_f1"`, `"macro_f1"` or `"weighted_f1"`, with or without `_score`.

    Args:
        outputs: Logits or probabilities of shape `(..., classes)`.
        labels: Class indices of shape `(...)`, or distributions of shape `(..., classes)`.
        average: None returns one value per class. `"macro"` returns the mean over the classes that
            occur in the labels or the predictions. `"weighted"` weights each class by its
            frequency in the labels.
        weights: Sample weights of shape `(...)` or a prefix of it, such as `(batch,)`.

    Returns:
        An array of shape `(classes,)` if `average` is None, and otherwise a scalar.

    >>> outputs = [[0.8, 0.2], [0.6, 0.4], [0.3, 0.7]]  # Predicts the classes 0, 0 and 1.
    >>> print(f"{f1_score(outputs, [0, 1, 1], average='macro'):.3f}")
    0.667
    """
    metric = _get_class_metric("f1", average)
    return compute_metric(metric, *_check_scores(CLASS_LOGITS, outputs, labels, weights))


def iou(
    outputs: ArrayOrPadded,
    labels: ArrayOrPadded,
    *,
    average: Average | None,
    weights: ArrayOrPadded | None = None,
) -> Array:
    """Returns each class's intersection over union, which scikit-learn calls `jaccard_score`.

    This is the number of examples that are both labelled and predicted as the class, divided by
    the number that are either. In segmentation each pixel is an example, and all images are pooled.
    A class that occurs in neither the labels nor the predictions scores 0. In `metrics=`, the
    average is part of the name: `"class_iou"`, `"macro_iou"` or `"weighted_iou"`.

    Args:
        outputs: Logits or probabilities of shape `(..., classes)`.
        labels: Class indices of shape `(...)`, or distributions of shape `(..., classes)`.
        average: None returns one value per class. `"macro"` returns the mean over the classes that
            occur in the labels or the predictions. `"weighted"` weights each class by its
            frequency in the labels.
        weights: Sample weights of shape `(...)` or a prefix of it, such as `(batch,)`. To leave out
            the pixels labelled 255, pass `labels != 255`.

    Returns:
        An array of shape `(classes,)` if `average` is None, and otherwise a scalar.

    >>> outputs = [[0.8, 0.2], [0.6, 0.4], [0.3, 0.7]]  # Predicts the classes 0, 0 and 1.
    >>> iou(outputs, [0, 1, 1], average=None).tolist()
    [0.5, 0.5]
    """
    metric = _get_class_metric("iou", average)
    return compute_metric(metric, *_check_scores(CLASS_LOGITS, outputs, labels, weights))


def brier_score(
    probs: ArrayOrPadded, labels: ArrayOrPadded, *, weights: ArrayOrPadded | None = None
) -> Array:
    """Returns the mean squared distance between the probabilities and the one-hot or soft labels.

    As in scikit-learn, the score is halved for two classes, which gives the usual binary score.

    Args:
        probs: Probabilities of shape `(..., classes)`, which must sum to 1 over the last axis.
        labels: Class indices of shape `(...)`, or distributions of shape `(..., classes)`.
        weights: Sample weights of shape `(...)` or a prefix of it, such as `(batch,)`.

    Returns:
        A scalar, which is 0 for perfect predictions.

    >>> float(brier_score([[0.75, 0.25]], [0]))  # (0.25**2 + 0.25**2) / 2
    0.0625
    """
    arguments = _check_scores(CLASS_PROBABILITIES, probs, labels, weights)
    return compute_metric(_get_metric("brier_score"), *arguments)


def calibration_error(
    probs: ArrayOrPadded,
    labels: ArrayOrPadded,
    *,
    bins: int = 15,
    weights: ArrayOrPadded | None = None,
) -> Array:
    """Returns the expected calibration error (Guo et al., 2017).

    The examples are binned by confidence, which is their largest probability. The result is the
    mean over bins of `abs(accuracy - mean confidence)`, with each bin weighted by its examples.

    Args:
        probs: Probabilities of shape `(..., classes)`, which must sum to 1 over the last axis.
        labels: Class indices of shape `(...)`, or distributions of shape `(..., classes)`.
        bins: The number of bins of equal width. As in scikit-learn's `calibration_curve`, each bin
            includes its upper edge.
        weights: Sample weights of shape `(...)` or a prefix of it, such as `(batch,)`.

    Returns:
        A scalar from 0 to 1, which is 0 if the confidence equals the accuracy in every bin.

    >>> probs = [[0.75, 0.25], [0.75, 0.25]]  # 75% confident, but right only half of the time.
    >>> float(calibration_error(probs, [0, 1]))
    0.25
    """
    metric = get_calibration_metric(checks.integer("bins", bins), logits=False)
    return compute_metric(metric, *_check_scores(CLASS_PROBABILITIES, probs, labels, weights))


def _check_scores(
    spec: InputSpec, outputs: object, labels: object, weights: object = None
) -> tuple[AnyArray, AnyArray, AnyArray]:
    """Validates and converts a metric's arguments, and raises for predicted classes as outputs."""
    outputs, labels = as_inputs("outputs", outputs), as_inputs("labels", labels)
    require_scores(outputs, labels)
    return spec.check_and_convert(outputs, labels, weights)


def _get_metric(name: str) -> Metric:
    # `logits=True` would convert the outputs to probabilities first. The functions above either
    # get probabilities already, or only compare outputs, which works for logits too.
    return metric_by_name(name, logits=False)


def _get_class_metric(score: str, average: Average | None) -> Metric:
    """Returns the built-in metric with a name such as `"macro_f1"` or `"class_recall"`."""
    checks.choice("average", average, [None, "macro", "weighted"])
    return _get_metric(f"{average or 'class'}_{score}")
