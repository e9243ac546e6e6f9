"""Reductions over the class axis, which is the last.

With few classes each one works column by column, which XLA fuses into a single vectorized loop.
Losses and metrics are written on top, so that they have one formula for any number of classes.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxnn import _tuning
from jaxnn._types import Array


def _few(scores: Array) -> bool:
    return scores.shape[-1] <= _tuning.FEW_CLASSES


def _columns(scores: Array) -> list[Array]:
    return [jax.lax.index_in_dim(scores, k, -1, keepdims=False) for k in range(scores.shape[-1])]


def indices(scores: Array) -> Array:
    """The class of each entry."""
    return jax.lax.broadcasted_iota(jnp.int32, scores.shape, scores.ndim - 1)


def total(term: Callable[..., Array], scores: Array, *per_row: Array) -> Array:
    """Sums the elementwise `term(score, class index, *per_row)` over the classes."""
    if _few(scores):
        terms = (term(column, k, *per_row) for k, column in enumerate(_columns(scores)))
        return functools.reduce(jnp.add, terms)
    return term(scores, indices(scores), *(row[..., None] for row in per_row)).sum(axis=-1)


def largest(scores: Array) -> Array:
    return functools.reduce(jnp.maximum, _columns(scores)) if _few(scores) else scores.max(axis=-1)


def has_nan(scores: Array) -> Array:
    if _few(scores):
        return functools.reduce(jnp.logical_or, map(jnp.isnan, _columns(scores)))
    return jnp.isnan(scores).any(axis=-1)


def pick(scores: Array, labels: Array) -> Array:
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
    best: Any = jnp.zeros_like(top, jnp.int32)
    for k, column in enumerate(rest, 1):
        best, top = jnp.where(column > top, k, best), jnp.maximum(top, column)
    return best
