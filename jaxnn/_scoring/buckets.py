"""Spares padded sequences the work on their padding, by sorting rows into buckets of length.

The host picks a few lengths from the data. The compiled code sorts the rows, and takes them from
the longest to the shortest in tiles, each cut to the first of those lengths that holds it. This is
only for models whose traits promise that padding never shows, so no result changes.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxnn._backend import costs
from jaxnn._core import padded, resizing, sums
from jaxnn._core.arrays import is_readable, is_traced, resized, structs
from jaxnn._core.padded import Padded
from jaxnn._core.types import Array, Inputs, Leaf, PyTree
from jaxnn._data import batches
from jaxnn._data.rows import Rows
from jaxnn._layers.context import Context
from jaxnn._layers.protocol import Layer
from jaxnn._layers.structure import promises
from jaxnn._scoring.footprint import Footprint, footprint
from jaxnn._scoring.model_traces import Trained, outputs_like, trace_at_rare_rows
from jaxnn._scoring.task import Task


class Bucket(NamedTuple):
    time: int  # The steps that are kept.
    rows: int  # In a tile.


Buckets = tuple[Bucket, ...]  # From the longest, which keeps all steps. Empty: nothing is cut.
TileRows = Callable[[Footprint, int], int]  # Of a row's footprint at a length, and that length.


def choose(
    model: Layer, trained: Trained, rows: Rows, tile_rows: TileRows, *, batch: int | None = None
) -> Buckets:
    """Buckets that save more time in one pass over the rows than they take to compile.

    `batch` is for training, where rows can only be sorted within a batch of that size.
    """
    sequences = _sequences(rows.x)
    if not sequences or not promises(model).ignores_masked_rows or is_traced((trained, rows)):
        return ()
    if not all(
        isinstance(s.lengths, np.ndarray | jax.Array) and is_readable(s.lengths) for s in sequences
    ):
        return ()
    times = {sequence.values.shape[1] for sequence in sequences}
    if rows.weights is not None and rows.weights.ndim > 1 and {rows.weights.shape[1]} != times:
        return ()
    time, training = max(times), batch is not None
    lengths = np.max([np.asarray(s.lengths) for s in sequences], axis=0).clip(0, time)
    if not costs.has_much_padding(lengths, time):
        return ()
    row = footprint(model, trained, rows.x, training=training)
    if row.draws:  # Other tiles would give a seed other numbers.
        return ()
    if batch is not None:
        lengths = _as_tiled(lengths, batch, tile_rows(row, time))
    shorter = costs.bucket_lengths(
        lengths,
        time,
        costs.seconds(row.work, training=training) / time,
        costs.compile_seconds(row.operations, training=training),
    )
    buckets = [Bucket(time, tile_rows(row, time))]
    for length in shorter:
        x = _outline(rows.x, length)
        if _only_loses_steps(model, trained, rows.x, x, training):
            shorter_row = footprint(model, trained, x, training=training)
            buckets.append(Bucket(length, tile_rows(shorter_row, length)))
    return tuple(buckets) if len(buckets) > 1 else ()


def _sequences(x: Inputs) -> list[Padded]:
    return list(filter(padded.is_padded, padded.entries(x)))


def _as_tiled(lengths: np.ndarray, batch: int, tile: int) -> np.ndarray:
    """For shuffled batches, the length of the longest row in each row's tile."""
    shuffled = np.random.default_rng(0).permutation(lengths)[: len(lengths) // batch * batch]
    ordered = -np.sort(-shuffled.reshape(-1, batch), axis=1)
    return ordered[:, np.arange(batch) // tile * tile].ravel()


def _outline(x: Inputs, time: int) -> Inputs:
    def cut(sequence: Padded) -> Inputs:
        return resizing.with_length(sequence, min(time, sequence.values.shape[1]))

    return padded.map_padded(cut, structs(x))


def _only_loses_steps(
    model: Layer, trained: Trained, x: Inputs, shorter: Inputs, training: bool
) -> bool:
    """Whether the model takes the shorter inputs, and its outputs then differ only in time."""

    def without_time(x: Inputs) -> PyTree:
        outputs = trace_at_rare_rows(model, trained, x, training=training)[0].outputs
        outputs = padded.map_padded(lambda sequence: resizing.with_length(sequence, 1), outputs)
        return jax.tree.flatten(jax.tree.map(lambda array: array.shape[1:], outputs))

    try:
        return bool(without_time(shorter) == without_time(x))
    except Exception:  # Such as for a mask that has all the steps.
        return False


Add = Callable[[PyTree, Rows, Array, int], PyTree]  # Of a total, a tile, its row numbers and time.


def over_tiles(add: Add, total: PyTree, rows: Rows, buckets: Buckets) -> PyTree:
    """Calls `add` for each tile. Its filler has the row number `rows.size`."""
    lengths = functools.reduce(
        jnp.maximum, (s.lengths.astype(jnp.int32) for s in _sequences(rows.x))
    )
    order = jnp.argsort(-lengths).astype(jnp.int32)

    def take(bucket: Bucket, loop: tuple[Array, PyTree]) -> tuple[Array, PyTree]:
        start, size = loop[0], min(bucket.rows, rows.size)
        positions, is_real = batches.slots(start, size, rows.size)
        numbers = order[positions]
        tile = rows.map(lambda array: array.at[numbers].get(mode="promise_in_bounds"))
        tile = tile._replace(real=sums.only(is_real, tile.real))
        return start + size, add(loop[1], tile, jnp.where(is_real, numbers, rows.size), bucket.time)

    loop = jnp.int32(0), total
    for bucket, shorter in zip(buckets, [*buckets[1:], None], strict=True):
        stop = rows.size if shorter is None else (lengths > shorter.time).sum(dtype=jnp.int32)
        loop = jax.lax.while_loop(
            lambda loop, stop=stop: loop[0] < stop,  # type: ignore[misc]
            functools.partial(take, bucket),
            loop,
        )
    return loop[1]


def summed(
    function: Callable[[Rows, int], PyTree], rows: Rows, buckets: Buckets, *, exact: bool
) -> PyTree:
    """The sum of `function(tile, time)`. If `exact`, rounding does not grow with the tiles."""
    of_tile = jax.jit(function, static_argnums=1)  # Traced once, for its shapes and for the loop.
    size = min(buckets[0].rows, rows.size)
    first = resized(rows._replace(real=np.ones(rows.size, bool), exponent=None), size)
    zero = sums.start_total(of_tile.eval_shape(first, buckets[0].time))

    def add(total: PyTree, tile: Rows, _: Array, time: int) -> PyTree:
        term = of_tile(tile, time)
        return sums.add_to_total(total, term) if exact else jax.tree.map(jnp.add, total, term)

    if exact:
        return over_tiles(add, zero, rows, buckets)[0]
    return over_tiles(add, zero[0], rows, buckets)


def _first_steps(entry: Inputs, time: int) -> Inputs:
    if entry is None or padded.plain(entry).ndim < 2 or padded.plain(entry).shape[1] <= time:
        return entry
    if not padded.is_padded(entry):
        return entry[:, :time]
    # Only the stand-in for a row of weight 0 can be longer.
    return Padded(entry.values[:, :time], jnp.minimum(entry.lengths.astype(jnp.int32), time))


def shortened(x: Inputs, context: Context, time: int | None) -> tuple[Inputs, Context]:
    """A model's inputs and context, without the steps from `time` on. None keeps them all."""
    if time is None:
        return x, context
    x = padded.map_padded(lambda sequence: _first_steps(sequence, time), x)
    return x, dataclasses.replace(context, mask=_first_steps(context.mask, time))


def full_length(model: Layer, trained: Trained, x: Inputs, outputs: Inputs) -> Inputs:
    """The outputs of shortened inputs, with the padding that those of `x` would have."""

    def restored(entry: Inputs, like: Inputs) -> Inputs:
        return batches.lengthened(entry, like.values.shape[1]) if padded.is_padded(entry) else entry

    return jax.tree.map(
        restored, outputs, outputs_like(model, trained, x), is_leaf=padded.is_padded
    )


def for_loss(
    task: Task, trained: Trained, tile: Rows, scores: Inputs, weights: Leaf
) -> tuple[Inputs, Inputs, Leaf]:
    """The scores of a shortened tile, with targets and weights that fit them."""
    if not padded.has_padding(scores):
        return scores, tile.y, weights
    if task.has_user_loss or task.user_metrics:  # Nothing tells which of their targets have steps.
        return full_length(task.body, trained, tile.x, scores), tile.y, weights
    time = scores.values.shape[1]
    if padded.is_padded(tile.y):  # A label for a step that the outputs lack stays a bad label.
        is_cut_off = sums.is_live(sums.only(tile.y.real_steps, weights))[:, time:]
        scores = padded.poison_rows(scores, is_cut_off.any(axis=tuple(range(1, is_cut_off.ndim))))
    return scores, _first_steps(tile.y, time), _first_steps(weights, time)
