"""Collects a loader's small batches, so that one call of the compiled loop takes many steps.

A call costs more than a small training step. Stacks have one fixed length, so they compile once,
and the number of batches in a stack has no effect on the result.
"""

import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxnn._backend import tuning
from jaxnn._core.arrays import total_size
from jaxnn._core.errors import error_prefix
from jaxnn._data.rows import Rows
from jaxnn._training.chunk import Chunk, ChunkSize, DeviceData, Intervals
from jaxnn._training.run import DataPosition
from jaxnn._training.setup import Setup


def in_batch(position: DataPosition) -> error_prefix:
    """Returns a context that names the batch at `position` in an error."""
    return error_prefix(f"in batch {position.step} of epoch {position.epoch}")


class _Step(NamedTuple):
    arrays: list[np.ndarray]  # The leaves of the batch.
    before: DataPosition
    after: DataPosition
    num_rows: int  # Not counting padding rows.


class BatchStack:
    """The batches that were read, but not yet sent. All have the shapes of `first_batch`."""

    def __init__(self, setup: Setup, first_batch: Rows) -> None:
        self._setup, self._steps, self._start_time = setup, list[_Step](), 0.0
        is_simple = not (setup.placement.mesh or setup.plan.two_threads or setup.is_large)
        is_stackable = is_simple and not first_batch.is_ragged
        length = tuning.batches_per_stack(total_size(first_batch), setup.hardware.memory)
        self._length = length if is_stackable else 0
        self._structure: Any = jax.tree.structure(first_batch)
        self._shapes = [array.shape for array in first_batch.arrays]
        self._dtypes = [array.dtype for array in setup.train_data.arrays]

    def accepts(self, batch: Rows) -> bool:
        """Returns whether `batch` is on the host, and has the shapes and dtypes of the first."""
        arrays, structure = jax.tree_util.tree_flatten(batch)
        return (
            self._length > 0
            and self._structure == structure
            and [array.shape for array in arrays if type(array) is np.ndarray] == self._shapes
            and [array.dtype for array in arrays[: len(self._dtypes)]] == self._dtypes
        )

    def add(self, batch: Rows, before: DataPosition, after: DataPosition, num_rows: int) -> None:
        """Adds a batch. `before` and `after` are the positions in the data around its step."""
        if not self._steps:
            self._start_time = time.monotonic()
        self._steps.append(_Step(batch.arrays, before, after, num_rows))

    def is_due(self, max_steps: int) -> bool:
        """Returns whether the stack is full, or a slow loader has kept the device waiting."""
        is_full = len(self._steps) >= min(max_steps, self._length)
        return is_full or time.monotonic() - self._start_time > tuning.MAX_STACKING_SECONDS

    def flush(self) -> Iterator[Chunk]:
        """Checks the batches and yields their chunk, if there are any. Empties the stack.

        For an invalid batch, it yields the steps before that batch and then raises.
        """
        steps, self._steps = self._steps, []
        if not steps:
            return
        joined = self._join(steps)
        try:
            self._setup.check_rows(joined, batch_size=self._setup.batch_size)
        except (ValueError, TypeError):
            for count, step in enumerate(steps):
                try:
                    with in_batch(step.before):
                        self._setup.check_rows(self._structure.unflatten(step.arrays))
                except (ValueError, TypeError) as error:
                    if count:
                        yield self._make_chunk(steps[:count], self._join(steps[:count]))
                    raise error from None
        yield self._make_chunk(steps, joined)

    def _fill_up(self, steps: list[_Step]) -> list[_Step]:
        return steps + steps[-1:] * (self._length - len(steps))

    def _join(self, steps: list[_Step]) -> Rows:
        """Concatenates the batches, and repeats the last one up to the stack's length."""
        leaves = zip(*(step.arrays for step in self._fill_up(steps)), strict=True)
        return self._structure.unflatten([np.concatenate(arrays) for arrays in leaves])

    def _make_chunk(self, steps: list[_Step], joined: Rows) -> Chunk:
        shape = self._length, self._setup.batch_size
        stack = joined.load_and_cast().map(lambda array: array.reshape(shape + array.shape[1:]))
        positions = [steps[0].before, *(step.after for step in self._fill_up(steps))]
        return Chunk(
            np.array(positions, np.int32),
            DeviceData(stack),
            index=np.arange(self._length, dtype=np.int32),
            intervals=Intervals(np.int32(0), np.int32(1), np.array([0, len(steps)], np.int32)),
            size=ChunkSize(len(steps), sum(step.num_rows for step in steps)),
        )
