"""Avoids computing on the padding of sequences, by grouping rows of similar length into buckets.

A row is one example of a batch. The host picks a few bucket lengths from the data. `tiles.py` then
sorts the rows from longest to shortest and processes them in tiles (slices of the batch), each
truncated to the shortest bucket length that holds its rows. Buckets are used only for models whose
layers declare that padding has no effect on them, so the results do not change.

A `Padded` holds padded sequences with their lengths. `weights` are always sample weights.
"""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from jaxnn._backend.cpu import costs
from jaxnn._core import masked_rows, padded, sums
from jaxnn._core.arrays import is_concrete, is_traced
from jaxnn._core.padded import Padded
from jaxnn._core.types import Array, Inputs, PyTree
from jaxnn._data import batches
from jaxnn._data.rows import Rows
from jaxnn._engine import cost
from jaxnn._engine.cost import Cost
from jaxnn._engine.model_trace import ModelTrace
from jaxnn._engine.task import Task
from jaxnn._engine.tiles import Bucket
from jaxnn._model.context import Context

# Maps (the cost per row at some sequence length, that length) to the number of rows per tile.
TileSizeFn = Callable[[Cost, int], int]


def choose_buckets(trace: ModelTrace, rows: Rows, tile_size_fn: TileSizeFn) -> tuple[Bucket, ...]:
    """Returns the buckets that save more time than they take to compile, longest first.

    In training, rows can be sorted only within a batch, whose size is `trace.num_rows`.
    """
    sequences = list(filter(padded.is_padded, padded.leaves(rows.x)))
    if not sequences or is_traced(rows):
        return ()
    if not all(
        isinstance(s.lengths, np.ndarray | jax.Array) and is_concrete(s.lengths) for s in sequences
    ):
        return ()
    padded_lengths = {sequence.shape[1] for sequence in sequences}
    weights = rows.weights
    # Weights per time step can be truncated only if they share the time axis of every input.
    if weights is not None and weights.ndim > 1 and {weights.shape[1]} != padded_lengths:
        return ()
    max_length, training, row_cost = max(padded_lengths), trace.training, cost.estimate(trace)
    lengths = np.max([np.asarray(s.lengths) for s in sequences], axis=0).clip(0, max_length)
    if not costs.has_much_padding(lengths, max_length):
        return ()
    if training:
        lengths = _simulate_tile_lengths(
            lengths, trace.num_rows, tile_size_fn(row_cost, max_length)
        )
    shorter_lengths = costs.bucket_lengths(
        lengths,
        max_length,
        seconds_per_step=costs.run_seconds(row_cost.operations, training=training) / max_length,
        seconds_per_compile=costs.compile_seconds(row_cost.num_equations, training=training),
        training=training,
    )
    buckets = [Bucket(max_length, tile_size_fn(row_cost, max_length))]
    for length in shorter_lengths:
        if short_trace := _trace_at_length(trace, length):
            buckets.append(Bucket(length, tile_size_fn(cost.estimate(short_trace), length)))
    return tuple(buckets) if len(buckets) > 1 else ()


def _simulate_tile_lengths(lengths: np.ndarray, batch_size: int, tile_size: int) -> np.ndarray:
    """Returns, for each row, the length of the longest row in the same tile.

    This imitates one training epoch: shuffle, split into batches, sort each batch, and tile it.
    """
    num_used = len(lengths) // batch_size * batch_size
    shuffled = np.random.default_rng(0).permutation(lengths)[:num_used]
    descending = -np.sort(-shuffled.reshape(-1, batch_size), axis=1)
    tile_starts = np.arange(batch_size) // tile_size * tile_size
    return descending[:, tile_starts].ravel()


def _trace_at_length(trace: ModelTrace, length: int) -> ModelTrace | None:
    """Traces the model again on sequences that are truncated to `length` time steps.

    Returns None if the model rejects the shorter inputs, or if its outputs then change in anything
    but their number of time steps.
    """

    def shapes_ignoring_length(outputs: Inputs) -> PyTree:
        return jax.tree.flatten(
            padded.map_padded(lambda s: padded.abstract_with_length(s, 1), outputs)
        )

    x = padded.map_padded(
        lambda s: padded.abstract_with_length(s, min(length, s.shape[1])), trace.x
    )
    try:
        short_trace = trace.retrace(x)
    except (TypeError, ValueError):  # Another array, such as a mask, still has the full length.
        return None
    if shapes_ignoring_length(short_trace.outputs) != shapes_ignoring_length(trace.outputs):
        return None
    return short_trace


def _truncate(value: Inputs, length: int) -> Inputs:
    """Returns the first `length` time steps of an array or a `Padded`, and None for None."""
    if value is None:
        return None
    array = padded.strip_lengths(value)
    if array.ndim < 2 or array.shape[1] <= length:
        return value
    if not padded.is_padded(value):
        return value[:, :length]
    # A row of weight 0 is replaced by a copy of another row, which may be too long for the bucket.
    return Padded(value.values[:, :length], jnp.minimum(value.lengths.astype(jnp.int32), length))


def truncate_inputs(x: Inputs, context: Context, length: int | None) -> tuple[Inputs, Context]:
    """Truncates a model's inputs and mask to `length` time steps, unless `length` is None."""
    if length is None:
        return x, context
    x = padded.map_padded(lambda sequence: _truncate(sequence, length), x)
    return x, dataclasses.replace(context, mask=_truncate(context.mask, length))


def align_loss_inputs(
    task: Task, full_lengths: tuple[int, ...], tile: Rows, scores: Inputs, weights: Array | None
) -> tuple[Inputs, Inputs, Array | None]:
    """Returns `(scores, targets, weights)` of a truncated tile, with matching time axes.

    `scores` are the model's outputs for the tile. `full_lengths` has the size that the time axis
    of each `Padded` in `scores` would have without truncation.
    """
    if not padded.has_padding(scores):
        return scores, tile.y, weights
    if task.has_user_loss or task.user_metrics:
        # With a user's loss or metric, any target may lack a time axis, so none is truncated.
        # The scores are padded back to their full length instead.
        lengths = iter(full_lengths)
        full_scores = padded.map_padded(
            lambda sequence: batches.pad_time_axis(sequence, next(lengths)), scores
        )
        return full_scores, tile.y, weights
    length = scores.shape[1]
    if padded.is_padded(tile.y):
        # A label past the end of the outputs is invalid. Truncation must not hide it, so its row
        # becomes NaN.
        is_cut_off = sums.nonzero_mask(sums.apply_mask(tile.y.real_steps, weights))[:, length:]
        scores = padded.nan_rows(scores, masked_rows.any_time_step(is_cut_off))
    return scores, _truncate(tile.y, length), _truncate(weights, length)
