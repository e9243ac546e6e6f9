"""Applies a function to a batch one tile at a time, to save memory or stay in the CPU cache.

A tile is a slice of the batch's rows (examples). The same loop computes metrics, outputs and
gradients.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp

from jaxnn._core import padded, sums
from jaxnn._core.types import Array, PyTree
from jaxnn._data import batches
from jaxnn._data.rows import Rows

# Takes a tile, its index, and the length to truncate sequences to (None for no truncation).
# Returns two pytrees: values to sum over the tiles, and per-row values to concatenate.
TileFn = Callable[[Rows, int | Array, int | None], tuple[PyTree, PyTree]]
_OptionalKey = TypeVar("_OptionalKey", bound=Array | None)
# Folded into the key first, to separate the tiles' keys from others that are derived from it.
_TILE_KEY_SALT = 2**30 + 8


class Bucket(NamedTuple):
    """A group of padded sequences of similar length, which are truncated to the same length."""

    length: int  # Number of time steps that are kept.
    rows: int  # Number of rows per tile.


class Tiling(NamedTuple):
    """How a batch is split into tiles. The default is not to split it.

    Attributes:
        rows: The maximum number of rows per tile.
        exact: If true, the last tile has just the remaining rows. If false, it is filled up to the
            full size with padding rows, which are masked out.
        buckets: The buckets from longest to shortest, if any. The first keeps all time steps.
    """

    rows: int | None = None
    exact: bool = True
    buckets: tuple[Bucket, ...] = ()


class _Tile(NamedTuple):
    """One tile, with its position in the batch."""

    rows: Rows
    tile_index: Array
    row_index: Array  # The index of its first row, or a vector with the index of every row.


def map_tiles(
    function: TileFn, rows: Rows, tiling: Tiling, *, compensated: bool = False
) -> tuple[PyTree, PyTree]:
    """Applies `function` to each tile, summing its first result and concatenating its second.

    With `compensated`, Kahan summation keeps the rounding error from growing with the number of
    tiles.
    """
    tile_size = min(tiling.rows or rows.size, rows.size)
    if tile_size == rows.size and not tiling.buckets:
        return function(rows, 0, None)  # The batch is tile 0, and is not truncated.
    # `jit` lets `eval_shape` and the loop share one trace. Inlining exposes the arrays that
    # `function` closes over to the enclosing jaxpr.
    tile_fn = jax.jit(function, static_argnums=2, inline=True)

    # The loop's carry is `((sums, Kahan compensation or None), per-row outputs)`. `terms` are the
    # values that one tile adds to the sums.
    def init_carry(first_tile: _Tile, length: int | None = None) -> PyTree:
        terms, tile_outputs = tile_fn.eval_shape(first_tile.rows, first_tile.tile_index, length)
        zeros, compensation = sums.kahan_init(terms)
        outputs = jax.tree.map(
            lambda a: jnp.zeros((rows.size, *a.shape[1:]), a.dtype), tile_outputs
        )
        return (zeros, compensation if compensated else None), outputs

    def add_tile(carry: PyTree, tile: _Tile, length: int | None = None) -> PyTree:
        total, outputs = carry
        terms, tile_outputs = tile_fn(tile.rows, tile.tile_index, length)
        outputs = jax.tree.map(functools.partial(_set_rows, tile.row_index), outputs, tile_outputs)
        if compensated:
            return sums.kahan_add(total, terms), outputs
        return (sums.add_trees(total[0], terms), None), outputs

    if tiling.buckets:
        (total, _), outputs = _loop_by_length(add_tile, init_carry, rows, tiling.buckets)
    else:
        (total, _), outputs = _loop_in_order(add_tile, init_carry, rows, tile_size, tiling.exact)
    return total, outputs


def _loop_in_order(
    add_tile: Callable[..., PyTree],
    init_carry: Callable[..., PyTree],
    rows: Rows,
    tile_size: int,
    exact: bool,
) -> PyTree:
    """Loops over tiles of consecutive rows, and returns the final carry."""
    num_full, remainder = divmod(rows.size, tile_size)
    last_overlaps = bool(remainder) and not exact

    def get_tile(index: Array) -> _Tile:
        # The last tile may overlap the previous one. Its repeated rows are marked as padding rows,
        # which are False in the mask `real`.
        start = jnp.minimum(index * tile_size, rows.size - tile_size)
        tile = rows.map(lambda array: jax.lax.dynamic_slice_in_dim(array, start, tile_size))
        if last_overlaps:
            is_new = start + jnp.arange(tile_size, dtype=jnp.int32) >= index * tile_size
            tile = tile._replace(real=sums.apply_mask(is_new, tile.real))
        return _Tile(tile, index, start)

    indices = jnp.arange(num_full + 1 if last_overlaps else num_full, dtype=jnp.int32)
    carry = init_carry(get_tile(jnp.int32(0)))
    carry, _ = jax.lax.scan(lambda carry, i: (add_tile(carry, get_tile(i)), None), carry, indices)
    if remainder and exact:
        last = rows.cut(num_full * tile_size, rows.size)
        carry = add_tile(carry, _Tile(last, jnp.int32(num_full), jnp.int32(num_full * tile_size)))
    return carry


def _loop_by_length(
    add_tile: Callable[..., PyTree],
    init_carry: Callable[..., PyTree],
    rows: Rows,
    buckets: tuple[Bucket, ...],
) -> PyTree:
    """Loops over the rows from longest to shortest, and returns the final carry.

    Each tile uses the shortest bucket that holds its longest row.
    """
    sequences = filter(padded.is_padded, padded.leaves(rows.x))
    lengths = functools.reduce(jnp.maximum, (s.lengths.astype(jnp.int32) for s in sequences))
    order = jnp.argsort(-lengths).astype(jnp.int32)

    def get_tile(start: Array, bucket: Bucket) -> _Tile:
        positions, is_real = batches.batch_positions(start, min(bucket.rows, rows.size), rows.size)
        indices = order[positions]
        tile = rows.map(lambda array: array.at[indices].get(mode="promise_in_bounds"))
        tile = tile._replace(real=sums.apply_mask(is_real, tile.real))
        # Padding rows get an index that is out of range, so `_set_rows` drops their outputs.
        return _Tile(
            tile, tile_index=jnp.int32(0), row_index=jnp.where(is_real, indices, rows.size)
        )

    # The loop state is `(position of the next row in the sorted order, carry)`.
    def body(bucket: Bucket, loop_state: tuple[Array, PyTree]) -> tuple[Array, PyTree]:
        start, carry = loop_state
        return start + bucket.rows, add_tile(carry, get_tile(start, bucket), bucket.length)

    def is_before(stop: int | Array, loop_state: tuple[Array, PyTree]) -> Array:
        return loop_state[0] < stop

    loop_state = jnp.int32(0), init_carry(get_tile(jnp.int32(0), buckets[0]), buckets[0].length)
    for bucket, shorter in zip(buckets, [*buckets[1:], None], strict=True):
        stop = rows.size if shorter is None else (lengths > shorter.length).sum(dtype=jnp.int32)
        loop_state = jax.lax.while_loop(
            functools.partial(is_before, stop), functools.partial(body, bucket), loop_state
        )
    return loop_state[1]


def _set_rows(row_index: Array, outputs: Array, tile_outputs: Array) -> Array:
    """Writes one tile's outputs into the outputs of the full batch."""
    if not row_index.ndim:
        return jax.lax.dynamic_update_slice_in_dim(outputs, tile_outputs, row_index, axis=0)
    # The slices are needed because a bucket's tile may have fewer time steps than the batch.
    return outputs.at[row_index, *map(slice, tile_outputs.shape[1:])].set(tile_outputs, mode="drop")


def derive_key(key: _OptionalKey, index: int | Array) -> _OptionalKey | Array:
    """Derives the random key for the tile, data slice or device with this index.

    Index 0 gets `key` itself, so a batch that is not split uses the same key as `model.apply`.
    """
    if key is None or (isinstance(index, int) and not index):
        return key
    derived = jax.random.fold_in(jax.random.fold_in(key, _TILE_KEY_SALT), jnp.int32(index))
    return jnp.where(index == 0, key, derived)
