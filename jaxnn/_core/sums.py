"""Weighted sums that stay exact however many rows they cover, and that skip rows of weight 0."""

import dataclasses
import functools
import operator

import jax
import jax.numpy as jnp
import numpy as np

from jaxnn._core.arrays import accumulation_dtype, append_axes, nan_where, upcast
from jaxnn._core.types import AnyArray, Array, PyTree, Shape
from jaxnn._core.value_checks import WEIGHT


def row_weights(weights: Array | None, rows: Shape) -> Array:
    """One weight for each row: booleans if the rows are only counted, else floats, NaN if bad."""
    if weights is None:
        return jnp.ones(rows, bool)
    if weights.dtype != bool:
        weights = upcast(weights)
        weights = nan_where(weights, WEIGHT.is_bad(weights))
    return jnp.broadcast_to(append_axes(jnp.asarray(weights), len(rows)), rows)


def nonzero_mask(weights: Array) -> Array:
    return weights.astype(bool)


def mask_weights(keep: AnyArray, weights: AnyArray) -> AnyArray:
    """`weights`, or 1 for None, but 0 where `keep` is false. Either may have the more axes."""
    if weights is None:
        return keep
    xp = np if isinstance(keep, np.ndarray) and isinstance(weights, np.ndarray) else jnp
    ndim = max(keep.ndim, weights.ndim)
    return xp.where(
        append_axes(keep, ndim), append_axes(weights, ndim), xp.zeros((), weights.dtype)
    )


def apply_weights(values: Array, weights: Array) -> Array:
    """`values * weights`, but 0 in a dead row whatever it holds."""
    dtype = accumulation_dtype(values, weights)
    live = jnp.where(nonzero_mask(weights), values.astype(dtype), 0)
    return live if weights.dtype == bool else live * weights.astype(dtype)


def weighted_sum_and_weight(values: Array, weights: Array) -> Array:
    """The weighted sum and the sum of weights, which add up over tiles."""
    values = apply_weights(values, weights)
    return jnp.stack([values.sum(), weights.sum(dtype=values.dtype)])


def safe_divide(part: Array, whole: Array, *, empty: float) -> Array:
    """`part / whole`, or `empty` (with zero gradient) where `whole` is 0."""
    # XLA would multiply by a known count's rounded inverse, which makes 41 / 41 less than 1.
    quotient = part / jax.lax.optimization_barrier(jnp.where(whole == 0, 1, whole))
    # A total that overflowed would otherwise give a plausible 0.
    return nan_where(jnp.where(whole == 0, empty, quotient), jnp.isinf(whole))


def fraction(part: Array, whole: Array, *, empty: float) -> Array:
    """`ratio` for a metric, which is exactly 1 if all is right. A GPU's `a / a` may not be."""
    quotient = safe_divide(part, whole, empty=empty)
    error = jax.lax.stop_gradient(jnp.where((part == whole) & (whole != 0), quotient - 1, 0))
    return quotient - error


def bin_sums(bins: Array, values: Array, size: int) -> Array:
    """Adds each value to its bin. Booleans are counted, in int32."""
    bins, values = bins.ravel(), values.ravel()
    if values.dtype == bool:
        return jnp.zeros(size, jnp.int32).at[bins].add(values.astype(jnp.int32), mode="drop")
    # A scatter adds one by one, and a long chain of float additions drifts. So each short block of
    # rows has its own bins. With many bins the blocks are long, and a second pass adds up what
    # each value leaves over from its bin's rough mean.
    block = max(128, size)
    blocks = jnp.arange(bins.size, dtype=jnp.int32) // block

    def scatter(terms: Array) -> Array:
        table = jnp.zeros((-(-bins.size // block), size), terms.dtype)
        return table.at[blocks, bins].add(terms, mode="drop").sum(axis=0)

    if size <= 128:
        return scatter(values)
    counts = bin_sums(bins, values != 0, size).astype(values.dtype)
    means = scatter(values) / jnp.maximum(counts, 1)
    return counts * means + scatter(jnp.where(values != 0, values - means[bins], 0))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Moments:
    """A weighted sum of squares about the mean. Two add up with no cancellation (Chan et al.).

    The mean is `member + offset`, where `member` is one of the values.
    """

    weight: AnyArray
    member: AnyArray
    offset: AnyArray
    squares: AnyArray

    def __add__(self, other: "Moments") -> "Moments":
        xp = jnp if isinstance(self.member + other.member, jax.Array) else np
        weight = self.weight + other.weight
        share = other.weight / xp.where(weight == 0, 1, weight)
        member = xp.where(self.weight == 0, other.member, self.member)
        gap = (other.member - member) + (other.offset - self.offset)
        squares = self.squares + other.squares + gap * share * self.weight * gap
        return Moments(weight, member, self.offset + gap * share, squares)

    def __mul__(self, factor: float) -> "Moments":
        """As if each weight were `factor` times as large."""
        return Moments(self.weight * factor, self.member, self.offset, self.squares * factor)


def is_moments(value: object) -> bool:
    return isinstance(value, Moments)


def sum_across_devices(tree: PyTree, axis: str) -> PyTree:
    def total(share: AnyArray) -> AnyArray:
        if not is_moments(share):
            return jax.lax.psum(share, axis)
        every = jax.tree.leaves(jax.lax.all_gather(share, axis))
        return functools.reduce(operator.add, map(Moments, *every))

    return jax.tree.map(total, tree, is_leaf=is_moments)


def kahan_init(like: PyTree) -> tuple[PyTree, PyTree]:
    """A running total of pytrees: the sum so far, and what rounding has dropped from it."""
    zeros = jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), like)
    return zeros, zeros


def kahan_add(total: tuple[PyTree, PyTree], term: PyTree) -> tuple[PyTree, PyTree]:
    """One step of Kahan summation."""

    def dropped(old: AnyArray, added: AnyArray, new: AnyArray) -> AnyArray:
        if is_moments(new):
            return jax.tree.map(jnp.zeros_like, new)
        return jax.lax.stop_gradient(jnp.where(jnp.isfinite(new), added - (new - old), 0))

    each = functools.partial(jax.tree.map, is_leaf=is_moments)
    added = each(operator.add, term, total[1])
    new = each(operator.add, total[0], added)
    return new, each(dropped, total[0], added, new)
