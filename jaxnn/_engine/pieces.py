"""The one loop over pieces of rows. It serves scores, outputs and gradients alike."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxnn._core import padded, sums
from jaxnn._core.types import Array, Leaf, PyTree
from jaxnn._data import batches
from jaxnn._data.rows import Rows
from jaxnn._engine.route import Bucket, Cut

# Of a piece, its number, and the steps that it needs (None: all). It gives what is summed over
# the pieces, and what has an entry for each row.
OfPiece = Callable[[Rows, Leaf, int | None], tuple[PyTree, PyTree]]
_TILE_STREAM = 2**30 + 8


class _Piece(NamedTuple):
    rows: Rows
    number: Array
    place: Array  # The number of its first row, or those of all its rows.


def over_pieces(
    function: OfPiece, rows: Rows, cut: Cut, *, compensated: bool = False
) -> tuple[PyTree, PyTree]:
    """What `function` gives for all the rows, from what it gives for each piece.

    If `compensated`, the rounding of the sums does not grow with the number of pieces.
    """
    size = min(cut.rows or rows.size, rows.size)
    if size == rows.size and not cut.buckets:
        return function(rows, 0, None)
    of_piece = jax.jit(function, static_argnums=2)  # Traced once, for its shapes and for the loop.

    def add(results: PyTree, piece: _Piece, time: int | None = None) -> PyTree:
        (total, joined), (terms, outputs) = results, of_piece(piece.rows, piece.number, time)
        joined = jax.tree.map(functools.partial(_put, piece.place), joined, outputs)
        if compensated:
            return sums.add_to_total(total, terms), joined
        return (jax.tree.map(jnp.add, total[0], terms), None), joined

    def nothing_yet(first: _Piece, time: int | None = None) -> PyTree:
        terms, outputs = of_piece.eval_shape(first.rows, first.number, time)
        zeros, lost = sums.start_total(terms)
        joined = jax.tree.map(lambda a: jnp.zeros((rows.size, *a.shape[1:]), a.dtype), outputs)
        return (zeros, lost if compensated else None), joined

    if cut.buckets:
        (total, _), joined = _by_length(add, nothing_yet, rows, cut.buckets)
    else:
        (total, _), joined = _in_order(add, nothing_yet, rows, size, cut.exact)
    return total, joined


def _in_order(
    add: Callable[..., PyTree], start: Callable[..., PyTree], rows: Rows, size: int, exact: bool
) -> PyTree:
    count, rest = divmod(rows.size, size)
    overlaps = bool(rest) and not exact

    def piece(number: Array) -> _Piece:
        # The last piece may reach back over the one before. The rows seen twice are its filler.
        first = jnp.minimum(number * size, rows.size - size)
        tile = rows.map(lambda array: jax.lax.dynamic_slice_in_dim(array, first, size))
        if overlaps:
            is_new = first + jnp.arange(size, dtype=jnp.int32) >= number * size
            tile = tile._replace(real=sums.only(is_new, tile.real))
        return _Piece(tile, number, first)

    numbers = jnp.arange(count + overlaps, dtype=jnp.int32)
    results = start(piece(jnp.int32(0)))
    results, _ = jax.lax.scan(lambda results, i: (add(results, piece(i)), None), results, numbers)
    if rest and exact:
        last = rows.cut(count * size, rows.size)
        results = add(results, _Piece(last, jnp.int32(count), jnp.int32(count * size)))
    return results


def _by_length(
    add: Callable[..., PyTree],
    start: Callable[..., PyTree],
    rows: Rows,
    buckets: tuple[Bucket, ...],
) -> PyTree:
    """Takes the rows from the longest to the shortest, each tile in the last bucket it fits."""
    sequences = filter(padded.is_padded, padded.entries(rows.x))
    lengths = functools.reduce(jnp.maximum, (s.lengths.astype(jnp.int32) for s in sequences))
    order = jnp.argsort(-lengths).astype(jnp.int32)

    def piece(first: Array, bucket: Bucket) -> _Piece:
        positions, is_real = batches.slots(first, min(bucket.rows, rows.size), rows.size)
        numbers = order[positions]
        tile = rows.map(lambda array: array.at[numbers].get(mode="promise_in_bounds"))
        tile = tile._replace(real=sums.only(is_real, tile.real))
        return _Piece(tile, jnp.int32(0), jnp.where(is_real, numbers, rows.size))

    def turn(bucket: Bucket, loop: tuple[Array, PyTree]) -> tuple[Array, PyTree]:
        first, results = loop
        return first + bucket.rows, add(results, piece(first, bucket), bucket.time)

    def is_before(stop: Leaf, loop: tuple[Array, PyTree]) -> Array:
        return loop[0] < stop

    loop = jnp.int32(0), start(piece(jnp.int32(0), buckets[0]), buckets[0].time)
    for bucket, shorter in zip(buckets, [*buckets[1:], None], strict=True):
        stop = rows.size if shorter is None else (lengths > shorter.time).sum(dtype=jnp.int32)
        goes_on, take = functools.partial(is_before, stop), functools.partial(turn, bucket)
        loop = jax.lax.while_loop(goes_on, take, loop)
    return loop[1]


def _put(place: Array, whole: Array, part: Array) -> Array:
    if not place.ndim:
        return jax.lax.dynamic_update_slice_in_dim(whole, part, place, axis=0)
    # A bucket has fewer steps, and its filler has a row number that is out of range.
    return whole.at[place, *map(slice, part.shape[1:])].set(part, mode="drop")


def key_for(key: Leaf, number: Leaf) -> Leaf:
    """The key of a tile, piece or device. The first has the caller's own, as `apply` would."""
    if key is None or (isinstance(number, int) and not number):
        return key
    derived = jax.random.fold_in(jax.random.fold_in(key, _TILE_STREAM), jnp.int32(number))
    return jnp.where(number == 0, key, derived)
