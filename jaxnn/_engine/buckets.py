"""Spares padded sequences the work on their padding, by sorting rows into buckets of length.

The host picks a few lengths from the data. `tiles.py` sorts the rows, and takes them from the
longest to the shortest in tiles, each cut to the least of those lengths that holds it. This is
only for models whose traits promise that padding never shows, so no result changes.
"""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from jaxnn._backend.cpu import costs
from jaxnn._core import padded, sums
from jaxnn._core.arrays import is_concrete, is_traced
from jaxnn._core.padded import Padded
from jaxnn._core.types import AnyArray, Inputs, PyTree
from jaxnn._data import batches
from jaxnn._data.rows import Rows
from jaxnn._engine import cost
from jaxnn._engine.cost import Cost
from jaxnn._engine.model_trace import ModelTrace
from jaxnn._engine.task import Task
from jaxnn._engine.tiles import Bucket
from jaxnn._model.context import Context

TileRows = Callable[[Cost, int], int]  # Of a row's cost at a length, and that length.


def worth_compiling(trace: ModelTrace, rows: Rows, tile_rows: TileRows) -> tuple[Bucket, ...]:
    """Buckets that save more time than they take to compile.

    In training, rows can only be sorted within a batch, which has the size of the trace.
    """
    sequences = list(filter(padded.is_padded, padded.leaves(rows.x)))
    if not sequences or is_traced(rows):
        return ()
    if not all(
        isinstance(s.lengths, np.ndarray | jax.Array) and is_concrete(s.lengths) for s in sequences
    ):
        return ()
    times = {sequence.shape[1] for sequence in sequences}
    if rows.weights is not None and rows.weights.ndim > 1 and {rows.weights.shape[1]} != times:
        return ()
    time, training, row = max(times), trace.training, cost.estimate(trace)
    lengths = np.max([np.asarray(s.lengths) for s in sequences], axis=0).clip(0, time)
    if not costs.has_much_padding(lengths, time):
        return ()
    if training:
        lengths = _as_tiled(lengths, trace.rows, tile_rows(row, time))
    shorter = costs.bucket_lengths(
        lengths,
        time,
        costs.run_seconds(row.work, training=training) / time,
        costs.compile_seconds(row.equations, training=training),
        training=training,
    )
    buckets = [Bucket(time, tile_rows(row, time))]
    for length in shorter:
        if short := _at_fewer_steps(trace, length):
            buckets.append(Bucket(length, tile_rows(cost.estimate(short), length)))
    return tuple(buckets) if len(buckets) > 1 else ()


def _as_tiled(lengths: np.ndarray, batch: int, tile: int) -> np.ndarray:
    """For shuffled batches, the length of the longest row in each row's tile."""
    shuffled = np.random.default_rng(0).permutation(lengths)[: len(lengths) // batch * batch]
    ordered = -np.sort(-shuffled.reshape(-1, batch), axis=1)
    return ordered[:, np.arange(batch) // tile * tile].ravel()


def _at_fewer_steps(trace: ModelTrace, time: int) -> ModelTrace | None:
    """None unless the model takes the shorter inputs, and its outputs then differ only in time."""

    def without_time(outputs: Inputs) -> PyTree:
        return jax.tree.flatten(
            padded.map_padded(lambda s: padded.abstract_with_length(s, 1), outputs)
        )

    x = padded.map_padded(lambda s: padded.abstract_with_length(s, min(time, s.shape[1])), trace.x)
    try:
        short = trace.for_inputs(x)
    except (TypeError, ValueError):  # Some other array has all the steps, as a mask may.
        return None
    return short if without_time(short.outputs) == without_time(trace.outputs) else None


def _first_steps(entry: Inputs, time: int) -> Inputs:
    if (
        entry is None
        or padded.strip_lengths(entry).ndim < 2
        or padded.strip_lengths(entry).shape[1] <= time
    ):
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


def for_loss(
    task: Task, steps: tuple[int, ...], tile: Rows, scores: Inputs, weights: AnyArray
) -> tuple[Inputs, Inputs, AnyArray]:
    """The scores of a shortened tile, with targets and weights that fit them.

    `steps` are those of each `Padded` among the scores, before any bucket.
    """
    if not padded.has_padding(scores):
        return scores, tile.y, weights
    if task.has_user_loss or task.user_metrics:  # Nothing tells which of their targets have steps.
        times = iter(steps)
        whole = padded.map_padded(
            lambda sequence: batches.pad_time_axis(sequence, next(times)), scores
        )
        return whole, tile.y, weights
    time = scores.shape[1]
    if padded.is_padded(tile.y):  # A label for a step that the outputs lack stays a bad label.
        is_cut_off = sums.nonzero_mask(sums.mask_weights(tile.y.real_steps, weights))[:, time:]
        scores = padded.nan_rows(scores, is_cut_off.any(axis=tuple(range(1, is_cut_off.ndim))))
    return scores, _first_steps(tile.y, time), _first_steps(weights, time)
