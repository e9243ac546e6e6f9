"""The one loop over tiles of rows. It serves scores, outputs and gradients alike."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxnn._core import padded, sums
from jaxnn._core.types import AnyArray, Array, PyTree
from jaxnn._data import batches
from jaxnn._data.rows import Rows

# Of a tile, its number, and the steps that it needs (None: all). It gives what is summed over
# the tiles, and what has an entry for each row.
OfTile = Callable[[Rows, AnyArray, int | None], tuple[PyTree, PyTree]]
_TILE_STREAM = 2**30 + 8


class Bucket(NamedTuple):
    time: int  # The time steps that are kept.
    rows: int  # In a tile.


class Tiling(NamedTuple):
    """Into which tiles rows are cut. The default leaves them whole."""

    rows: int | None = None  # The most in a tile.
    exact: bool = True  # Whether the last tile is just the rest. Otherwise it gets padding rows.
    buckets: tuple[Bucket, ...] = ()  # From the longest, which keeps all time steps.


class _Tile(NamedTuple):
    rows: Rows
    number: Array
    place: Array  # The number of its first row, or those of all its rows.


def over_tiles(
    function: OfTile, rows: Rows, tiling: Tiling, *, compensated: bool = False
) -> tuple[PyTree, PyTree]:
    """What `function` gives for all the rows, from what it gives for each tile.

    If `compensated`, the rounding of the sums does not grow with the number of tiles.
    """
    size = min(tiling.rows or rows.size, rows.size)
    if size == rows.size and not tiling.buckets:
        return function(rows, 0, None)
    # It is traced once, for its shapes and for the loop. Inlining shows the arrays it closes over.
    of_tile = jax.jit(function, static_argnums=2, inline=True)

    def add(results: PyTree, tile: _Tile, time: int | None = None) -> PyTree:
        (total, joined), (terms, outputs) = results, of_tile(tile.rows, tile.number, time)
        joined = jax.tree.map(functools.partial(_put, tile.place), joined, outputs)
        if compensated:
            return sums.kahan_add(total, terms), joined
        return (jax.tree.map(jnp.add, total[0], terms), None), joined

    def nothing_yet(first: _Tile, time: int | None = None) -> PyTree:
        terms, outputs = of_tile.eval_shape(first.rows, first.number, time)
        zeros, lost = sums.kahan_init(terms)
        joined = jax.tree.map(lambda a: jnp.zeros((rows.size, *a.shape[1:]), a.dtype), outputs)
        return (zeros, lost if compensated else None), joined

    if tiling.buckets:
        (total, _), joined = _by_length(add, nothing_yet, rows, tiling.buckets)
    else:
        (total, _), joined = _in_order(add, nothing_yet, rows, size, tiling.exact)
    return total, joined


def _in_order(
    add: Callable[..., PyTree], start: Callable[..., PyTree], rows: Rows, size: int, exact: bool
) -> PyTree:
    count, rest = divmod(rows.size, size)
    overlaps = bool(rest) and not exact

    def tile(number: Array) -> _Tile:
        # The last tile may reach back over the one before. The rows seen twice become padding rows.
        first = jnp.minimum(number * size, rows.size - size)
        taken = rows.map(lambda array: jax.lax.dynamic_slice_in_dim(array, first, size))
        if overlaps:
            is_new = first + jnp.arange(size, dtype=jnp.int32) >= number * size
            taken = taken._replace(real=sums.mask_weights(is_new, taken.real))
        return _Tile(taken, number, first)

    numbers = jnp.arange(count + overlaps, dtype=jnp.int32)
    results = start(tile(jnp.int32(0)))
    results, _ = jax.lax.scan(lambda results, i: (add(results, tile(i)), None), results, numbers)
    if rest and exact:
        last = rows.cut(count * size, rows.size)
        results = add(results, _Tile(last, jnp.int32(count), jnp.int32(count * size)))
    return results


def _by_length(
    add: Callable[..., PyTree],
    start: Callable[..., PyTree],
    rows: Rows,
    buckets: tuple[Bucket, ...],
) -> PyTree:
    """Takes the rows from the longest to the shortest, each tile in the last bucket it fits."""
    sequences = filter(padded.is_padded, padded.leaves(rows.x))
    lengths = functools.reduce(jnp.maximum, (s.lengths.astype(jnp.int32) for s in sequences))
    order = jnp.argsort(-lengths).astype(jnp.int32)

    def tile(first: Array, bucket: Bucket) -> _Tile:
        positions, is_real = batches.batch_positions(first, min(bucket.rows, rows.size), rows.size)
        numbers = order[positions]
        taken = rows.map(lambda array: array.at[numbers].get(mode="promise_in_bounds"))
        taken = taken._replace(real=sums.mask_weights(is_real, taken.real))
        return _Tile(taken, jnp.int32(0), jnp.where(is_real, numbers, rows.size))

    def turn(bucket: Bucket, loop: tuple[Array, PyTree]) -> tuple[Array, PyTree]:
        first, results = loop
        return first + bucket.rows, add(results, tile(first, bucket), bucket.time)

    def is_before(stop: AnyArray, loop: tuple[Array, PyTree]) -> Array:
        return loop[0] < stop

    loop = jnp.int32(0), start(tile(jnp.int32(0), buckets[0]), buckets[0].time)
    for bucket, shorter in zip(buckets, [*buckets[1:], None], strict=True):
        stop = rows.size if shorter is None else (lengths > shorter.time).sum(dtype=jnp.int32)
        goes_on, take = functools.partial(is_before, stop), functools.partial(turn, bucket)
        loop = jax.lax.while_loop(goes_on, take, loop)
    return loop[1]


def _put(place: Array, whole: Array, part: Array) -> Array:
    if not place.ndim:
        return jax.lax.dynamic_update_slice_in_dim(whole, part, place, axis=0)
    # A bucket has fewer steps, and its padding rows have row numbers that are out of range.
    return whole.at[place, *map(slice, part.shape[1:])].set(part, mode="drop")


def key_for(key: AnyArray, number: AnyArray) -> AnyArray:
    """The key of a tile, host piece or device. The first has the caller's own, as `apply` would."""
    if key is None or (isinstance(number, int) and not number):
        return key
    derived = jax.random.fold_in(jax.random.fold_in(key, _TILE_STREAM), jnp.int32(number))
    return jnp.where(number == 0, key, derived)
