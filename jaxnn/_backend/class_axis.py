"""Fast reductions over the class axis of `scores`, an array of shape `(..., classes)`.

XLA reduces a short last axis slowly. So with few classes, these functions work column by column,
which XLA fuses into a single vectorized loop. Losses and metrics are built on them, and so need
only one formula for any number of classes. A "row" is the scores of one example.

In plain mode, which turns optimizations off, all platforms run the same simple code. Otherwise
`for_platform(run, None)` traces both cases of `run`, and the compiler keeps one of them.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxnn._backend import devices, tuning
from jaxnn._backend.cpu import rules as cpu_rules
from jaxnn._backend.gpu import softmax as gpu_softmax
from jaxnn._core.plain_mode import in_plain_mode
from jaxnn._core.types import Array, PyTree


def _has_few_classes(scores: Array) -> bool:
    return scores.shape[-1] <= tuning.MAX_CLASSES_BY_COLUMN


def _is_vectorized_across_rows(scores: Array) -> bool:
    """Returns whether rows are so short that XLA's CPU code puts several rows in one vector."""
    return scores.shape[-1] <= cpu_rules.MAX_CLASSES_VECTORIZED_ACROSS_ROWS


def _columns(scores: Array) -> list[Array]:
    return [jax.lax.index_in_dim(scores, k, -1, keepdims=False) for k in range(scores.shape[-1])]


def _class_indices(scores: Array) -> Array:
    return jax.lax.broadcasted_iota(jnp.int32, scores.shape, scores.ndim - 1)


def map_row_blocks(
    function: Callable[[Array, Array], Array], scores: Array, labels: Array
) -> Array:
    """Returns `function(scores, labels)`, for a function that is independent across rows.

    On CPU, XLA vectorizes the loop over rows only if they divide evenly among its threads. So the
    leftover rows get a separate call.
    """
    leftover = 0
    # The number of rows is not an `int` if it is symbolic, as under `jax.export`.
    if scores.ndim == 2 and _is_vectorized_across_rows(scores) and isinstance(scores.shape[0], int):
        leftover = len(scores) % cpu_rules.row_multiple(len(scores))
    if not leftover or in_plain_mode() or devices.may_be_sharded(scores):
        return function(scores, labels)

    def run(cpu: bool) -> Array:
        if not cpu:
            return function(scores, labels)
        score_blocks = jnp.split(scores, [len(scores) - leftover])
        label_blocks = jnp.split(labels, [len(scores) - leftover])
        return jnp.concatenate(list(map(function, score_blocks, label_blocks)))

    return tuning.for_platform(run, None)


def one_hot(labels: Array, scores: Array) -> Array:
    """Returns booleans with the shape of `scores` that are True at each row's label."""
    return _class_indices(scores) == labels[..., None]


def sum_over_classes(term: Callable[..., Array], scores: Array, *per_row: Array) -> Array:
    """Sums the elementwise function `term(score, class_index, *per_row)` over the classes.

    Each array in `per_row` has one value per row.
    """
    if _has_few_classes(scores):
        terms = (term(column, k, *per_row) for k, column in enumerate(_columns(scores)))
        return functools.reduce(jnp.add, terms)
    return term(scores, _class_indices(scores), *(a[..., None] for a in per_row)).sum(axis=-1)


def other_class_terms(scores: Array, labels: Array) -> tuple[Array, Array, Array]:
    """Computes the terms of a softmax's denominator for all classes other than the label.

    Returns:
        Three arrays, where `top` is each row's largest score:

        - `top - score_at_label(scores, labels)`, with one value per row.
        - The terms `exp(scores - top)` with 0 at the label, in the shape of `scores`.
        - The sum of each row's terms.
    """
    if _has_few_classes(scores):
        return _other_class_terms_by_column(scores, labels)

    def run(cpu: bool) -> tuple[Array, Array, Array]:
        if not cpu:
            return gpu_softmax.other_class_terms(scores, one_hot(labels, scores))
        top = max_score(scores)
        terms = jnp.where(one_hot(labels, scores), 0, jnp.exp(scores - top[..., None]))
        return top - score_at_label(scores, labels), terms, terms.sum(axis=-1)

    is_plain = in_plain_mode(scores) or devices.has_explicit_sharding(scores)
    return tuning.for_platform(run, True if is_plain else None)


def _other_class_terms_by_column(scores: Array, labels: Array) -> tuple[Array, Array, Array]:
    top = max_score(scores)
    all_terms = jnp.exp(scores - top[..., None])
    terms = jnp.where(one_hot(labels, scores), 0, all_terms)
    exp_by_column = scores.shape[-1] <= tuning.MAX_CLASSES_EXP_BY_COLUMN
    if exp_by_column:
        columns = [jnp.exp(column - top) for column in _columns(scores)]
    else:
        columns = _columns(all_terms)
    columns = [jnp.where(labels == k, 0, column) for k, column in enumerate(columns)]
    if exp_by_column:
        terms = jnp.moveaxis(jnp.stack(columns), 0, -1)
    return top - score_at_label(scores, labels), terms, functools.reduce(jnp.add, columns)


def dot_over_classes(others: Array, at_label: Array, labels: Array, values: Array) -> Array:
    """Returns each row's `sum(others * values) + at_label * values[label]`.

    `others` has the shape of `values`, and is 0 at the label. `at_label` has one value per row.
    """

    def run(cpu: bool) -> Array:
        if cpu:  # The gradient of this form is a scatter, which an accelerator would not fuse.
            return (others * values).sum(axis=-1) + at_label * score_at_label(values, labels)
        factors = jnp.where(one_hot(labels, values), at_label[..., None], others)
        return (factors * values).sum(axis=-1)

    if _has_few_classes(values) or in_plain_mode(values):
        return run(cpu=False)
    return tuning.for_platform(run, None)


def max_score(scores: Array) -> Array:
    """Returns each row's largest score."""
    if _has_few_classes(scores):
        return functools.reduce(jnp.maximum, _columns(scores))
    return scores.max(axis=-1)


def has_nan(scores: Array) -> Array:
    """Returns, for each row, whether any of its scores is NaN."""
    if _has_few_classes(scores):
        return functools.reduce(jnp.logical_or, map(jnp.isnan, _columns(scores)))
    return jnp.isnan(scores).any(axis=-1)


def score_at_label(scores: Array, labels: Array) -> Array:
    """Returns each row's score for its label. A label out of range gets another class's score."""
    if not _has_few_classes(scores):
        return jnp.take_along_axis(scores, labels[..., None], axis=-1, mode="clip")[..., 0]
    picked, *rest = _columns(scores)
    for k, column in enumerate(rest, 1):
        picked = jnp.where(labels == k, column, picked)
    return picked


@jax.custom_jvp
def score_at_label_or_nan(scores: Array, labels: Array, is_invalid: Array) -> Array:
    """Works like `score_at_label`, but an invalid row's score and its entire gradient are NaN.

    The derivative takes one pass. That of `nan_where` on all the scores is up to 4 times slower.
    """
    return jnp.where(is_invalid, jnp.nan, score_at_label(scores, labels))


@score_at_label_or_nan.defjvp
def _score_at_label_or_nan_jvp(primals: PyTree, tangents: PyTree) -> tuple[Array, Array]:
    scores, labels, is_invalid = primals
    nan = jnp.where(is_invalid, jnp.nan, 0).astype(scores.dtype)[..., None]
    selector = one_hot(labels, scores).astype(scores.dtype) + nan
    return score_at_label_or_nan(*primals), (tangents[0] * selector).sum(axis=-1)


def argmax(scores: Array) -> Array:
    """Returns each row's class with the largest score. Ties go to the lowest index."""
    if not _has_few_classes(scores):
        return scores.argmax(axis=-1).astype(jnp.int32)
    top, *rest = _columns(scores)
    best = jnp.zeros_like(top, jnp.int32)
    for k, column in enumerate(rest, 1):
        best, top = jnp.where(column > top, k, best), jnp.maximum(top, column)
    return best
