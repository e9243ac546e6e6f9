"""Computes each output along an axis as a weighted sum of a few inputs, for resizing."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from jaxnn._backend.vmap_rules import move_vmap_axis_first
from jaxnn._core.arrays import append_axes
from jaxnn._core.plain_mode import in_plain_mode
from jaxnn._core.types import Array

_MAX_UNROLLED_TERMS = 16  # Each term is one gather, which XLA fuses but compiles separately.
_MAX_MATRIX_SIZE = 1024  # On a longer axis, a dense matrix has too many zeros to be worth it.


def weighted_sums(x: Array, axis: int, index: np.ndarray, weights: np.ndarray) -> Array:
    """Returns `y[i] = sum(weights[i] * x[index[i]])` along `axis`.

    `index` and `weights` have shape `(outputs, terms)`.
    """
    by_gathers = functools.partial(_by_gathers, axis, index, weights.astype(x.dtype))
    if in_plain_mode(x) or max(x.shape[axis], len(index)) > _MAX_MATRIX_SIZE:
        return by_gathers(x)
    matrix = np.zeros((len(index), x.shape[axis]))
    np.add.at(matrix, (np.arange(len(index))[:, None], index), weights)

    def by_matmul(x: Array) -> Array:
        y = jnp.tensordot(matrix.astype(x.dtype), x, (1, axis), precision="highest")
        return move_vmap_axis_first(jnp.moveaxis(y, 0, axis))

    # Gathers are faster for the outputs alone, but 4 to 9 times slower with their gradient.
    function = jax.custom_jvp(lambda x: move_vmap_axis_first(by_gathers(x)))
    function.defjvp(functools.partial(jax.jvp, by_matmul))
    return function(x)


def _by_gathers(axis: int, index: np.ndarray, weights: np.ndarray, x: Array) -> Array:
    def terms(index: np.ndarray, weights: np.ndarray) -> Array:
        values = jnp.take(x, index, axis=axis, mode="clip")
        return values * append_axes(weights.reshape((1,) * axis + weights.shape), values.ndim)

    if index.shape[1] > _MAX_UNROLLED_TERMS:
        return terms(index, weights).sum(axis + 1)
    return functools.reduce(jnp.add, map(terms, index.T, weights.T))
