"""Reductions over the class axis, which is the last.

With few classes each one works column by column, which XLA fuses into a single vectorized loop.
Losses and metrics are written on top, so that they have one formula for any number of classes.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxnn._backend import devices, tuning
from jaxnn._backend.cpu import rules as cpu_rules
from jaxnn._backend.gpu import softmax as gpu_softmax
from jaxnn._core.plain_mode import in_plain_mode
from jaxnn._core.types import Array


def _few(scores: Array) -> bool:
    return scores.shape[-1] <= tuning.FEW_CLASSES


def _short(scores: Array) -> bool:
    return scores.shape[-1] <= cpu_rules.SHORT_ROWS


def _columns(scores: Array) -> list[Array]:
    return [jax.lax.index_in_dim(scores, k, -1, keepdims=False) for k in range(scores.shape[-1])]


def _indices(scores: Array) -> Array:
    return jax.lax.broadcasted_iota(jnp.int32, scores.shape, scores.ndim - 1)


def map_row_blocks(
    function: Callable[[Array, Array], Array], scores: Array, labels: Array
) -> Array:
    """`function`, which keeps rows apart. On CPU, rows that threads cannot share go separately."""
    rows = scores.shape[0] if scores.ndim == 2 and _short(scores) else 0
    spare = isinstance(rows, int) and rows % cpu_rules.shared_rows(rows)
    if not spare or in_plain_mode() or devices.may_be_sharded(scores):
        return function(scores, labels)

    def on(cpu: bool) -> Array:
        if not cpu:
            return function(scores, labels)
        parts = (jnp.split(array, [rows - spare]) for array in (scores, labels))
        return jnp.concatenate(list(map(function, *parts)))

    return tuning.for_platform(on, None)


def one_hot(labels: Array, scores: Array) -> Array:
    """True at each row's label, with the shape of `scores`."""
    return _indices(scores) == labels[..., None]


def sum_over_classes(term: Callable[..., Array], scores: Array, *per_row: Array) -> Array:
    """Sums the elementwise `term(score, class index, *per_row)` over the classes."""
    if _few(scores):
        terms = (term(column, k, *per_row) for k, column in enumerate(_columns(scores)))
        return functools.reduce(jnp.add, terms)
    return term(scores, _indices(scores), *(row[..., None] for row in per_row)).sum(axis=-1)


def other_class_terms(scores: Array, labels: Array) -> tuple[Array, Array, Array]:
    """The label's distance below the top score, and the other classes' terms with their sum.

    A term is `exp(score - top)`, and 0 at the label.
    """
    if _few(scores):
        return _rivals_by_column(scores, labels)

    def on(cpu: bool, *, may_write: bool) -> tuple[Array, Array, Array]:
        if not cpu:
            return gpu_softmax.rivals(scores, one_hot(labels, scores))
        top = max_score(scores)
        whole = jnp.exp(scores - top[..., None])
        # On CPU, writing one entry in each long row beats testing every entry.
        written = jnp.vectorize(lambda row, k: row.at[k].set(0), signature="(n),()->(n)")
        terms = (
            written(whole, labels) if may_write else jnp.where(one_hot(labels, scores), 0, whole)
        )
        if may_write and scores.shape[-1] <= cpu_rules.SHORT_SUMS:
            others = terms @ jnp.ones(terms.shape[-1], terms.dtype)
        else:
            others = terms.sum(axis=-1)
        return top - score_at_label(scores, labels), terms, others

    if in_plain_mode(scores) or devices.has_explicit_sharding(scores):
        return on(True, may_write=False)
    return tuning.for_platform(functools.partial(on, may_write=not _short(scores)), None)


def _rivals_by_column(scores: Array, labels: Array) -> tuple[Array, Array, Array]:
    top, very_few = max_score(scores), scores.shape[-1] <= tuning.VERY_FEW_CLASSES
    whole = jnp.exp(scores - top[..., None])
    masked = jnp.where(one_hot(labels, scores), 0, whole)
    terms = [jnp.exp(z - top) for z in _columns(scores)] if very_few else _columns(whole)
    columns = [jnp.where(labels == k, 0, column) for k, column in enumerate(terms)]
    if very_few:
        masked = jnp.moveaxis(jnp.stack(columns), 0, -1)
    return top - score_at_label(scores, labels), masked, functools.reduce(jnp.add, columns)


def dot_over_classes(others: Array, at_label: Array, labels: Array, values: Array) -> Array:
    """Each row's dot product of `values` with `others`, with `at_label` in its label's place."""

    def on(cpu: bool) -> Array:
        if cpu:  # Its gradient writes one entry in each row, which an accelerator would not fuse.
            return (others * values).sum(axis=-1) + at_label * score_at_label(values, labels)
        factors = jnp.where(one_hot(labels, values), at_label[..., None], others)
        return (factors * values).sum(axis=-1)

    return on(False) if _few(values) or in_plain_mode(values) else tuning.for_platform(on, None)


def max_score(scores: Array) -> Array:
    return functools.reduce(jnp.maximum, _columns(scores)) if _few(scores) else scores.max(axis=-1)


def has_nan(scores: Array) -> Array:
    if _few(scores):
        return functools.reduce(jnp.logical_or, map(jnp.isnan, _columns(scores)))
    return jnp.isnan(scores).any(axis=-1)


def score_at_label(scores: Array, labels: Array) -> Array:
    """Each row's score for its label. A label out of range gives some other class's."""
    if not _few(scores):
        return jnp.take_along_axis(scores, labels[..., None], axis=-1, mode="clip")[..., 0]
    picked, *rest = _columns(scores)
    for k, column in enumerate(rest, 1):
        picked = jnp.where(labels == k, column, picked)
    return picked


def argmax(scores: Array) -> Array:
    """The class with the largest score. Ties go to the lowest index."""
    if not _few(scores):
        return scores.argmax(axis=-1).astype(jnp.int32)
    top, *rest = _columns(scores)
    best = jnp.zeros_like(top, jnp.int32)
    for k, column in enumerate(rest, 1):
        best, top = jnp.where(column > top, k, best), jnp.maximum(top, column)
    return best
