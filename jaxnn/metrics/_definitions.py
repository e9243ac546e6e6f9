"""The formulas of the built-in metrics, in a form that can be accumulated over batches.

Each metric is a pair of functions. A `*_sums` function reduces one batch of outputs, targets and
sample weights to metric sums, which can be added across batches and devices. A `finalize_*`
function turns the total of those sums into the metric's value. `_names.py` pairs them up. A metric
that sorts the scores has no sums. Its `*_rows` function keeps every row, for `_ranking.py`.

A row is one example, or one time step of a sequence. `scores` are logits or probabilities. A row
is invalid if its scores contain NaN, or its label is out of range (`TARGET_RULE` requires a binary
target to lie in [0, 1]). Compiled code cannot raise, so an invalid row with nonzero weight makes
the metric NaN.
"""

import functools
from typing import TypeAlias

import jax.numpy as jnp

from jaxnn._backend import class_axis
from jaxnn._core import checks, input_specs, masked_rows, sums, value_checks
from jaxnn._core.arrays import (
    accumulation_dtype,
    append_axes,
    as_array,
    is_traced,
    nan_where,
    upcast,
)
from jaxnn._core.input_specs import InputSpec
from jaxnn._core.types import Array, Scalar
from jaxnn._core.value_checks import TARGET_RULE
from jaxnn.losses._formulas import has_invalid_probability
from jaxnn.losses._functions import (
    absolute_error,
    categorical_cross_entropy,
    softmax_cross_entropy,
    squared_error,
)
from jaxnn.losses._means import loss_sums

# Each class's true positives, false negatives and false positives, and then a scalar that is
# positive if any row is invalid.
ClassSums: TypeAlias = tuple[Array, Array, Array, Array]


def finalize_mean(total: Array) -> Array:
    """Divides `total[0]`, a weighted sum, by `total[1]`, the sum of weights. 0 / 0 gives NaN."""
    return sums.fraction(total[0], total[1], empty=jnp.nan)


def accuracy_sums(scores: Array, labels: Array, weights: Array | None) -> Array:
    true_class, is_invalid, weights = _read_labels(scores, labels, weights)
    return _sum_for_mean(class_axis.argmax(scores) == true_class, is_invalid, weights)


def top_k_accuracy_sums(
    scores: Array, labels: Array, weights: Array | None, *, k: int | Array
) -> Array:
    true_class, is_invalid, weights = _read_labels(scores, labels, weights)
    num_classes = scores.shape[-1]
    if not is_traced(k) and k > num_classes:
        raise ValueError(f"k is {k}, but the outputs have only {num_classes} classes.")

    def outranks_label(score: Array, index: Array, true_score: Array, true_class: Array) -> Array:
        is_ahead = (score > true_score) | ((score == true_score) & (index < true_class))
        return is_ahead.astype(jnp.int32)

    true_score = class_axis.score_at_label(scores, true_class)
    # `sum_over_classes(f, scores, *args)` sums `f(score, class_index, *args)` over the classes.
    rank = class_axis.sum_over_classes(outranks_label, scores, true_score, true_class)
    is_in_top_k = rank < k
    is_invalid = is_invalid | (k < 1) | (k > num_classes) | (k % 1 != 0)  # For a traced `k`.
    return _sum_for_mean(is_in_top_k, is_invalid, weights)


def binary_accuracy_sums(
    scores: Array, targets: Array, weights: Array | None, *, threshold: Scalar
) -> Array:
    weights = _broadcast_weights(input_specs.BINARY_LOGITS, scores, targets, weights)
    scores, targets = upcast(scores), upcast(targets)
    is_correct = (scores > jnp.asarray(threshold, scores.dtype)) == (targets > 0.5)
    is_invalid = TARGET_RULE.is_bad(targets) | jnp.isnan(scores) | jnp.isnan(threshold)
    weights = jnp.broadcast_to(append_axes(weights, is_correct.ndim), is_correct.shape)
    return _sum_for_mean(is_correct, is_invalid, weights)


def confusion_matrix_sums(
    scores: Array, labels: Array, weights: Array | None
) -> tuple[Array, Array]:
    """Returns the weighted confusion matrix, and 1 if any row is invalid or else 0."""
    true_class, is_invalid, weights = _read_labels(scores, labels, weights)
    num_classes = scores.shape[-1]
    if num_classes**2 >= 2**31:
        raise ValueError(f"a confusion matrix of {num_classes} classes is too large. Use f1_score.")
    flat_index = jnp.where(is_invalid, 0, true_class) * num_classes + class_axis.argmax(scores)
    matrix = sums.bin_sums(flat_index, weights, num_classes**2).reshape(num_classes, num_classes)
    return matrix, _flag_invalid_rows(is_invalid, weights)


def finalize_confusion_matrix(total: tuple[Array, Array]) -> Array:
    """Returns the matrix, or fills it with NaN (-1 for integers) if any row was invalid."""
    matrix, num_invalid = total
    return jnp.where(num_invalid > 0, -1 if matrix.dtype.kind == "i" else jnp.nan, matrix)


def multiclass_sums(scores: Array, labels: Array, weights: Array | None) -> ClassSums:
    """Returns the sums for `finalize_class_score`, without building a confusion matrix."""
    true_class, is_invalid, weights = _read_labels(scores, labels, weights)
    num_classes, predicted = scores.shape[-1], class_axis.argmax(scores)
    # Bin `2 * c` collects the true positives of class `c`, and bin `2 * c + 1` its false negatives.
    bins = 2 * jnp.where(is_invalid, 0, true_class) + (predicted != true_class).astype(jnp.int32)
    outcomes = sums.bin_sums(bins, weights, 2 * num_classes)
    # Correct predictions are not false positives, so they go to one extra bin that is dropped.
    bins = jnp.where(predicted == true_class, num_classes, predicted)
    false_positives = sums.bin_sums(bins, weights, num_classes + 1)
    return (
        outcomes[::2],
        outcomes[1::2],
        false_positives[:num_classes],
        _flag_invalid_rows(is_invalid, weights),
    )


def multilabel_sums(
    scores: Array, targets: Array, weights: Array | None, *, threshold: float
) -> ClassSums:
    """Returns the sums for `finalize_class_score`, when each output is its own binary label."""
    weights = _broadcast_weights(input_specs.BINARY_LOGITS, scores, targets, weights)
    scores, targets = (upcast(array).reshape(weights.size, -1) for array in (scores, targets))
    predicted, actual, weights = scores > threshold, targets > 0.5, weights.reshape(-1, 1)
    outcomes = predicted & actual, ~predicted & actual, predicted & ~actual
    true_positives, false_negatives, false_positives = (
        jnp.where(outcome, weights, jnp.zeros_like(weights)).sum(0) for outcome in outcomes
    )
    any_invalid = _flag_invalid_rows(TARGET_RULE.is_bad(targets) | jnp.isnan(scores), weights)
    return true_positives, false_negatives, false_positives, any_invalid


def finalize_class_score(total: ClassSums, *, score: str, average: str | None) -> Array:
    """Computes precision, recall, F1 or IoU for each class, and optionally averages them.

    Args:
        total: The total of `multiclass_sums` or `multilabel_sums`.
        score: `"precision"`, `"recall"`, `"f1"` or `"iou"`.
        average: None returns one value per class. `"macro"` averages the classes that occur in the
            labels or the predictions, `"balanced"` those that occur in the labels, and `"all"`
            every class. `"weighted"` weights each class by its frequency in the labels.
    """
    true_positives, false_negatives, false_positives = map(upcast, total[:3])
    num_invalid = total[3]
    actual, predicted = true_positives + false_negatives, true_positives + false_positives
    denominators = {
        "precision": predicted,
        "recall": actual,
        "f1": (actual + predicted) / 2,
        "iou": actual + false_positives,
    }
    values = sums.fraction(true_positives, denominators[score], empty=0.0)
    if average is not None:
        class_weights = {
            "macro": actual + predicted > 0,
            "balanced": actual > 0,
            "weighted": actual,
            "all": jnp.ones_like(actual, bool),
        }
        values = finalize_mean(sums.weighted_sum_and_weight(values, class_weights[average]))
    return nan_where(values, (num_invalid > 0) | (actual.sum() == 0))


def brier_score_sums(scores: Array, labels: Array, weights: Array | None, *, logits: bool) -> Array:
    true_class, is_invalid, weights = _read_labels(scores, labels, weights)
    probs, has_invalid_probs = _to_probabilities(scores, logits=logits)
    if labels.ndim < scores.ndim:
        labels = class_axis.one_hot(true_class, probs)
    dtype = accumulation_dtype(probs, labels)
    has_weight = sums.nonzero_mask(weights)[..., None]
    errors = jnp.where(has_weight, probs.astype(dtype) - labels.astype(dtype), 0)
    squared_errors = class_axis.sum_over_classes(lambda error, _: jnp.square(error), errors)
    if scores.shape[-1] == 2:
        squared_errors /= 2  # This gives the usual binary score, as in scikit-learn.
    return _sum_for_mean(squared_errors, is_invalid | has_invalid_probs, weights)


def calibration_error_sums(
    scores: Array, labels: Array, weights: Array | None, *, logits: bool, bins: int
) -> tuple[Array, Array]:
    """Returns the sum of `is_correct - confidence` in each confidence bin, and the total weight."""
    true_class, is_invalid, weights = _read_labels(scores, labels, weights)
    probs, has_invalid_probs = _to_probabilities(scores, logits=logits)
    confidence = class_axis.max_score(probs)
    is_correct = (class_axis.argmax(scores) == true_class).astype(probs.dtype)
    is_invalid = (is_invalid | has_invalid_probs) & sums.nonzero_mask(weights)
    gaps = nan_where(is_correct - confidence, is_invalid)
    # Rounding in `confidence * bins` could pick the neighbouring bin. So find the nearest edge
    # between bins, and compare the confidence with that edge itself.
    edges = as_array("edges", [i / bins for i in range(bins)]).astype(probs.dtype)
    nearest = jnp.clip(jnp.nan_to_num(confidence * bins + 0.5).astype(jnp.int32), 0, bins - 1)
    bin_index = jnp.maximum(nearest - (confidence <= edges[nearest]).astype(jnp.int32), 0)
    gaps = sums.apply_weights(gaps, weights)
    return sums.bin_sums(bin_index, gaps, bins), weights.sum(dtype=gaps.dtype)


def finalize_calibration_error(total: tuple[Array, Array]) -> Array:
    gap_per_bin, total_weight = total
    return sums.safe_divide(abs(gap_per_bin).sum(), total_weight, empty=jnp.nan)


def perplexity_sums(scores: Array, labels: Array, weights: Array | None, *, logits: bool) -> Array:
    """Returns the negative log-likelihood's `[weighted sum, sum of weights, count]`."""
    unclipped = functools.partial(categorical_cross_entropy, clip=None)
    loss = softmax_cross_entropy if logits else unclipped
    return loss_sums(loss, scores, labels, weights)["loss"].stacked


def finalize_perplexity(total: Array) -> Array:
    return jnp.exp(finalize_mean(total))


def error_sums(outputs: Array, targets: Array, weights: Array | None, *, squared: bool) -> Array:
    """Returns the squared or absolute error's `[weighted sum, sum of weights, count]`."""
    loss = squared_error if squared else absolute_error
    return loss_sums(loss, outputs, targets, weights)["loss"].stacked


def finalize_rmse(total: Array) -> Array:
    return jnp.sqrt(finalize_mean(total))


def r2_sums(outputs: Array, targets: Array, weights: Array | None) -> tuple[Array, sums.Moments]:
    """Returns, for each output column, the sum of squared errors and the moments of the targets."""
    weights = _broadcast_weights(input_specs.REGRESSION, outputs, targets, weights).ravel()
    dtype = accumulation_dtype(outputs, targets, weights)
    columns = targets.shape[-1] if targets.ndim > 1 else 1
    # Zeroing the rows of weight 0 keeps a NaN in them out of the gradient.
    outputs, targets = (
        sums.apply_mask(sums.nonzero_mask(weights), array.astype(dtype).reshape(-1, columns))
        for array in (outputs, targets)
    )

    def sum_over_rows(values: Array) -> Array:
        return sums.apply_weights(values, weights[:, None]).sum(axis=0)

    # The targets' mean is kept as `pivot + offset`, where `pivot` is one of the targets, so that a
    # large common offset costs no precision.
    total_weight = sum_over_rows(jnp.ones_like(targets))
    has_weight = total_weight != 0
    first_row = masked_rows.first_unmasked_row(targets, sums.nonzero_mask(weights))[0]
    pivot = jnp.where(has_weight, first_row, 0)
    offset = sums.safe_divide(sum_over_rows(targets - pivot[None]), total_weight, empty=0.0)
    squared_deviations = sum_over_rows(jnp.square(targets - pivot[None] - offset[None]))
    squared_errors = sum_over_rows(jnp.square(outputs - targets))
    return squared_errors, sums.Moments(total_weight, pivot, offset, squared_deviations)


def finalize_r2(total: tuple[Array, sums.Moments]) -> Array:
    """Returns the mean of the output columns' R² scores.

    As in scikit-learn, a column of constant targets scores 1 if it is predicted exactly, else 0.
    """
    squared_errors, moments = total
    is_exact = (squared_errors == 0).astype(squared_errors.dtype)
    score_if_constant = nan_where(is_exact, ~jnp.isfinite(squared_errors))
    is_constant = moments.squares == 0  # The targets' sum of squared deviations from their mean.
    score = 1 - sums.safe_divide(squared_errors, moments.squares, empty=0)
    scores = jnp.where(is_constant, score_if_constant, score)
    return nan_where(scores.mean(), moments.weight[0] == 0)


def binary_rows(scores: Array, targets: Array, weights: Array | None) -> tuple[Array, Array, Array]:
    """Returns the scores, targets and weights of a ranking metric, in shape `(..., outputs)`."""
    weights = upcast(_broadcast_weights(input_specs.BINARY_LOGITS, scores, targets, weights))
    if scores.ndim < 2:
        scores, targets = scores.reshape(-1, 1), targets.reshape(-1, 1)
    return (
        scores,
        upcast(targets),
        jnp.broadcast_to(append_axes(weights, scores.ndim), scores.shape),
    )


def two_class_rows(
    scores: Array, labels: Array, weights: Array | None, *, logits: bool
) -> tuple[Array, Array, Array]:
    """Returns `binary_rows` for class 1 of two classes."""
    true_class, is_invalid, weights = _read_labels(scores, labels, weights)
    if scores.shape[-1] != 2:
        raise ValueError(
            "roc_auc and average_precision need two classes or binary targets, but the outputs "
            f"have {scores.shape[-1]} classes. To average each class against the rest, call the "
            "function on predict's probabilities and one-hot labels."
        )
    scores = upcast(scores)
    # The log-odds have the order of the probabilities, but do not saturate.
    scores = scores[..., 1] - scores[..., 0] if logits else scores[..., 1]
    targets = nan_where(upcast(true_class), is_invalid)
    return binary_rows(scores[..., None], targets[..., None], weights)


def _read_labels(scores: Array, labels: Array, weights: Array | None) -> tuple[Array, Array, Array]:
    """Returns each row's true class, whether the row is invalid, and the row's weight."""
    weights = _broadcast_weights(input_specs.CLASS_LOGITS, scores, labels, weights)
    if labels.ndim < scores.ndim:
        true_class, is_invalid = value_checks.class_indices(labels, scores.shape[-1])
    else:  # Each label is a distribution, and counts as its most likely class.
        true_class = class_axis.argmax(upcast(labels))
        is_invalid = value_checks.bad_distributions(upcast(labels))
    return true_class, is_invalid | class_axis.has_nan(scores), weights


def _broadcast_weights(
    spec: InputSpec, outputs: Array, targets: Array, weights: Array | None
) -> Array:
    """Checks the shapes against the rules in `spec`, and returns one weight per row."""
    rows_shape = spec.rows(outputs.shape, targets.shape)
    if weights is not None:
        checks.leading_shape("weights", weights.shape, rows_shape)
    return sums.row_weights(weights, rows_shape)


def _sum_for_mean(values: Array, is_invalid: Array, weights: Array) -> Array:
    """Returns `[weighted sum of values, sum of weights]`, for `finalize_mean`."""
    return sums.weighted_sum_and_weight(nan_where(upcast(values), is_invalid), weights)


def _flag_invalid_rows(is_invalid: Array, weights: Array) -> Array:
    """Returns 1 if any row with nonzero weight is invalid or has a NaN weight, and otherwise 0."""
    return ((is_invalid | jnp.isnan(weights)) & sums.nonzero_mask(weights)).any().astype(jnp.int32)


def _to_probabilities(scores: Array, *, logits: bool) -> tuple[Array, Array]:
    """Returns the probabilities for `scores`, and which rows do not give valid probabilities."""
    scores = upcast(scores)
    if not logits:
        return scores, has_invalid_probability(scores)
    top = class_axis.max_score(scores)
    total = class_axis.sum_over_classes(lambda logit, _, top: jnp.exp(logit - top), scores, top)
    return jnp.exp(scores - top[..., None]) / total[..., None], jnp.isnan(total)
