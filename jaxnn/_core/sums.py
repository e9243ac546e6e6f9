"""Weighted sums that stay accurate over many rows, and ignore rows of sample weight 0.

A row is one example of a batch. Losses and metrics are computed as sums over rows, so that the
results of several batches or devices can be added up before the final division.
"""

import dataclasses
import functools
import operator

import jax
import jax.numpy as jnp
import numpy as np

from jaxnn._core.arrays import accumulation_dtype, append_axes, nan_where, upcast
from jaxnn._core.types import AnyArray, Array, NumpyOrJaxArray, PyTree, Shape
from jaxnn._core.value_checks import WEIGHT_RULE


def row_weights(weights: Array | None, shape: Shape) -> Array:
    """Broadcasts `weights` to `shape`, the shape of the unreduced losses.

    None gives booleans that are all true, and boolean weights stay boolean. Other weights become
    floats, with NaN in place of a negative or infinite weight.
    """
    if weights is None:
        return jnp.ones(shape, bool)
    if weights.dtype != bool:
        weights = upcast(weights)
        weights = nan_where(weights, WEIGHT_RULE.is_bad(weights))
    return jnp.broadcast_to(append_axes(jnp.asarray(weights), len(shape)), shape)


def nonzero_mask(weights: Array) -> Array:
    return weights.astype(bool)


def apply_mask(keep: NumpyOrJaxArray, values: NumpyOrJaxArray | None) -> AnyArray:
    """Sets `values` to 0 (or False) where `keep` is false. If `values` is None, returns `keep`.

    The two arrays are aligned on their leading axes, and either may have more axes than the other.
    """
    if values is None:
        return keep
    xp = np if isinstance(keep, np.ndarray) and isinstance(values, np.ndarray) else jnp
    ndim = max(keep.ndim, values.ndim)
    return xp.where(append_axes(keep, ndim), append_axes(values, ndim), xp.zeros((), values.dtype))


def apply_weights(values: Array, weights: Array) -> Array:
    """Computes `values * weights`, but gives 0 where the weight is 0, even for a NaN value."""
    dtype = accumulation_dtype(values, weights)
    masked = jnp.where(nonzero_mask(weights), values.astype(dtype), 0)
    return masked if weights.dtype == bool else masked * weights.astype(dtype)


def weighted_sum_and_weight(values: Array, weights: Array) -> Array:
    """Returns `[sum(values * weights), sum(weights)]`, the two sums that a weighted mean needs."""
    values = apply_weights(values, weights)
    return jnp.stack([values.sum(), weights.sum(dtype=values.dtype)])


def safe_divide(numerator: Array, denominator: Array, *, empty: float) -> Array:
    """Divides, but returns `empty` with a gradient of 0 where the denominator is 0."""
    # Without the barrier, XLA multiplies by the rounded inverse of a constant denominator, which
    # makes 41 / 41 less than 1.
    quotient = numerator / jax.lax.optimization_barrier(jnp.where(denominator == 0, 1, denominator))
    # A denominator that overflowed gives NaN, since it would otherwise give a plausible 0.
    return nan_where(jnp.where(denominator == 0, empty, quotient), jnp.isinf(denominator))


def fraction(count: Array, total: Array, *, empty: float) -> Array:
    """Computes `safe_divide(count, total)`, but returns exactly 1 where the two are equal.

    On a GPU, `a / a` may differ from 1, and a perfect accuracy should be exactly 1.
    """
    quotient = safe_divide(count, total, empty=empty)
    # Subtracting the error, unlike selecting 1, preserves the gradient.
    error = jax.lax.stop_gradient(jnp.where((count == total) & (total != 0), quotient - 1, 0))
    return quotient - error


def bin_sums(bins: Array, values: Array, size: int) -> Array:
    """Sums `values` into `size` bins, like `np.bincount`. Booleans sum to int32."""
    bins, values = bins.ravel(), values.ravel()
    if values.dtype == bool:
        return jnp.zeros(size, jnp.int32).at[bins].add(values.astype(jnp.int32), mode="drop")
    # A scatter adds values one by one, and a long chain of float additions accumulates rounding
    # errors. So each short block of values gets its own bins, which are summed at the end.
    block_size = max(128, size)
    block_index = jnp.arange(bins.size, dtype=jnp.int32) // block_size

    def sum_by_bin(terms: Array) -> Array:
        num_blocks = -(-bins.size // block_size)  # Rounded up.
        table = jnp.zeros((num_blocks, size), terms.dtype)
        return table.at[block_index, bins].add(terms, mode="drop").sum(axis=0)

    if size <= 128:
        return sum_by_bin(values)
    # With many bins the blocks are long, so the first pass only estimates each bin's mean. A second
    # pass sums the small differences between the values and that estimate.
    counts = bin_sums(bins, values != 0, size).astype(values.dtype)
    means = sum_by_bin(values) / jnp.maximum(counts, 1)
    return counts * means + sum_by_bin(jnp.where(values != 0, values - means[bins], 0))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Moments:
    """The statistics of a weighted variance, in a form that can be merged across batches.

    `a + b` merges two batches without catastrophic cancellation, by the formula of Chan et al.

    Attributes:
        weight: The sum of the weights.
        reference: Any one of the data values. The mean is stored as `reference + offset`, which
            stays precise when the mean is large compared with the standard deviation.
        offset: The weighted mean minus `reference`.
        squares: The weighted sum of squared differences from the mean.
    """

    weight: AnyArray
    reference: AnyArray
    offset: AnyArray
    squares: AnyArray

    def __add__(self, other: "Moments") -> "Moments":
        xp = jnp if isinstance(self.reference + other.reference, jax.Array) else np
        weight = self.weight + other.weight
        other_fraction = other.weight / xp.where(weight == 0, 1, weight)
        reference = xp.where(self.weight == 0, other.reference, self.reference)
        mean_gap = (other.reference - reference) + (other.offset - self.offset)
        squares = self.squares + other.squares + mean_gap * other_fraction * self.weight * mean_gap
        return Moments(weight, reference, self.offset + mean_gap * other_fraction, squares)

    def __mul__(self, factor: float) -> "Moments":
        """Returns the statistics for the same values with every weight multiplied by `factor`."""
        return Moments(self.weight * factor, self.reference, self.offset, self.squares * factor)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ScoredRows:
    """Every row's scores and binary targets, for a metric that sorts them and so has no sums.

    `a + b` concatenates two batches. Each array has shape `(outputs, rows)`.
    """

    scores: AnyArray
    targets: AnyArray
    weights: AnyArray

    def __add__(self, other: "ScoredRows") -> "ScoredRows":
        xp = np if isinstance(self.scores, np.ndarray) else jnp
        xp = xp if isinstance(other.scores, np.ndarray) else jnp
        return jax.tree.map(lambda a, b: xp.concatenate([a, b], axis=-1), self, other)

    def __mul__(self, factor: float) -> "ScoredRows":
        """Returns the same rows with every weight multiplied by `factor`."""
        return ScoredRows(self.scores, self.targets, self.weights * factor)

    @classmethod
    def from_batch(cls, *arrays: AnyArray) -> "ScoredRows":
        """Takes scores, targets and weights, all of shape `(..., outputs)`."""
        return cls(*(array.reshape(-1, array.shape[-1]).T for array in arrays))


def has_own_add(value: object) -> bool:
    """Returns whether `value` must be added with its own `+`, rather than array by array."""
    return isinstance(value, Moments | ScoredRows)


def add_trees(a: PyTree, b: PyTree) -> PyTree:
    """Adds the sums of two batches."""
    return jax.tree.map(operator.add, a, b, is_leaf=has_own_add)


def sum_across_devices(tree: PyTree, axis: str) -> PyTree:
    """Adds up the devices' sums over the mesh axis `axis` of a `shard_map`."""

    def sum_leaf(local: PyTree) -> PyTree:
        if not has_own_add(local):
            return jax.lax.psum(local, axis)
        stacked_fields = jax.tree.leaves(jax.lax.all_gather(local, axis))
        return functools.reduce(operator.add, map(type(local), *stacked_fields))

    return jax.tree.map(sum_leaf, tree, is_leaf=has_own_add)


def kahan_init(like: PyTree) -> tuple[PyTree, PyTree]:
    """Starts a Kahan sum of pytrees with the shapes and dtypes of `like`.

    Returns:
        The running sum and the rounding error that the sum has lost so far. Both are zero.
    """
    zeros = jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), like)
    return zeros, zeros


def kahan_add(total: tuple[PyTree, PyTree], term: PyTree) -> tuple[PyTree, PyTree]:
    """Adds `term` to a Kahan sum, and returns the new running sum and rounding error."""

    def rounding_error(old: AnyArray, added: AnyArray, new: AnyArray) -> AnyArray:
        if has_own_add(new):  # `Moments` get no correction.
            return jax.tree.map(jnp.zeros_like, new)
        return jax.lax.stop_gradient(jnp.where(jnp.isfinite(new), added - (new - old), 0))

    old_sum, old_error = total
    corrected_term = add_trees(term, old_error)
    new_sum = add_trees(old_sum, corrected_term)
    error = jax.tree.map(rounding_error, old_sum, corrected_term, new_sum, is_leaf=has_own_add)
    return new_sum, error
