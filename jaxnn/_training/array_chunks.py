"""The chunks for a data set that is given as arrays: shuffled epochs, with reports between them."""

import dataclasses
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

from jaxnn._backend import devices, tuning
from jaxnn._backend.compiling import compiled
from jaxnn._core.arrays import abstract_like, abstract_with_rows, to_jax_dtype
from jaxnn._core.types import Array
from jaxnn._data import batches
from jaxnn._data.rows import Rows
from jaxnn._training import chunk as chunks
from jaxnn._training import progress
from jaxnn._training.chunk import Amount, Chunk, Dataset, Pace, Segments, report_chunk
from jaxnn._training.placement import Placement
from jaxnn._training.run import Counts, Position
from jaxnn._training.setup import Setup
from jaxnn._training.shuffle import permutation, shuffled

Seeds = tuple[Array, Array]  # A run's shuffle key, and the number of its first epoch.


@dataclasses.dataclass(frozen=True)
class Batching:
    """How an epoch is cut into batches."""

    rows: int
    size: int
    padded_size: int  # With the padding rows that make equal shards for the devices.
    drop_last: bool

    def steps_from(self, row: int) -> int:
        """The batches from this row to the end of the epoch."""
        left = max(0, self.rows - row)
        return left // self.size if self.drop_last else -(-left // self.size)

    def last_size(self, row: int) -> int:
        """The rows of the last of those batches, or 0 if it is a full one."""
        return 0 if self.drop_last else (self.rows - row) % self.size

    def positions(self, start: Position, steps: int) -> np.ndarray:
        """The position before each of so many steps, and after the last."""
        taken = np.arange(steps + 1)
        epochs, step = np.divmod(taken - self.steps_from(start.row), self.steps_from(0))
        first = [0 * taken + start.epoch, start.step + taken, start.row + taken * self.size]
        later = [start.epoch + 1 + epochs, step, step * self.size]
        return np.where(epochs < 0, first, later).T.astype(np.int32)


class ArrayChunks:
    """Fills chunks from `setup.train`. `on_device` is that data, unless it stays on the host.

    Rows are shuffled for a block of many steps at once, and each chunk takes a part of the block.
    """

    def __init__(self, setup: Setup, on_device: Dataset | None) -> None:
        self.setup, self.options, self.on_device = setup, setup.options, on_device
        rows, size, mesh = setup.train.size, setup.batch_size, setup.placement.row_mesh
        padded_size = devices.round_up_to_shards(size, mesh) if setup.pads_batches else size
        self.batching = Batching(rows, size, padded_size, self.options.drop_last)
        self.block_steps = tuning.shuffled_steps(rows, size, setup.placement.runs)
        if on_device is None:
            self.on_host = setup.train.map(devices.to_host_if_on_device)
            fitting = batches.piece_rows(setup.train) // (size * setup.placement.runs)
            self.block_steps = max(1, min(self.block_steps, fitting))

    @property
    def steps_per_epoch(self) -> int:
        return self.batching.steps_from(0)

    @property
    def _is_full_batch(self) -> bool:
        return self.batching.size == self.batching.rows

    @property
    def first_batch(self) -> Rows:
        """The shapes and dtypes of a batch of the full size."""
        if self._is_full_batch:
            return abstract_like(jax.eval_shape(Dataset.whole, self.on_device))
        batch = abstract_with_rows(self.setup.train, self.batching.padded_size)
        real = jax.ShapeDtypeStruct((batch.size,), np.bool_)
        return batch._replace(real=real) if self._has_padding_rows(0) else batch

    def _has_padding_rows(self, first_row: int) -> bool:
        batching = self.batching
        is_uneven = batching.last_size(first_row) or batching.padded_size != batching.size
        return self.setup.pads_batches and bool(is_uneven)

    def start(self) -> tuple[np.ndarray, Position]:
        """The epochs of earlier calls, and the place in the next one at which they stopped."""
        start, size = self.setup.start, self.batching.size
        epochs = -(-start.steps // self.steps_per_epoch)
        epochs = devices.to_host(start.progress.get("epoch", epochs))
        step = progress.number_in(start.progress, "epoch_step") or 0
        row = progress.number_in(start.progress, "row") or step * size
        if self._is_full_batch:
            return epochs, Position()
        if not self.batching.steps_from(row):
            return epochs + 1, Position()
        return epochs, Position(0, -(-row // size), row)

    def chunks(
        self, counts: Counts, seeds: Seeds, pace: Pace, most_reports: int, *, inline: bool
    ) -> Iterator[Chunk]:
        """All the chunks from these counts to the end of training.

        Args:
            counts: How far the run has come.
            seeds: Its `shuffle_key` and `first_epoch`.
            pace: Limits the steps in each chunk.
            most_reports: The most segments in a chunk.
            inline: Whether a report may follow steps in one chunk. Otherwise it gets its own.
        """
        schedule, (reports, position, steps) = self.setup.schedule, counts
        while reports < schedule.reports:
            block, length = self._block(position, seeds, steps)
            due = schedule.reports_due(
                block.positions[:, 0], steps + np.arange(len(block.positions))
            )
            first = 0
            while reports < schedule.reports and (first < length or reports < due[first]):
                if reports < due[first] and not inline:
                    at = Position(*block.positions[first])
                    chunk = report_chunk(at, validates=schedule.is_validated(reports))
                else:
                    goal = schedule.next_return_to_host(reports) if inline else reports + 1
                    stop = min(length, first + pace.steps, int(np.searchsorted(due, goal)))
                    stop = first if reports < due[first] else stop
                    chunk = self._part(block, due, first, stop, reports, most_reports, inline)
                yield chunk
                first, reports = first + chunk.amount.steps, reports + len(chunk.amount.reports)
            position, steps = Position(*block.positions[first].tolist()), steps + first

    def _block(self, start: Position, seeds: Seeds, steps: int) -> tuple[Chunk, int]:
        """A chunk with the data of many steps but no schedule yet, and how many it has."""
        batching, placement, length = self.batching, self.setup.placement, self.block_steps
        positions = batching.positions(start, length)
        if self._is_full_batch:  # The order within the only batch means nothing.
            return Chunk(positions, self.on_device), length
        if batching.last_size(start.row) != batching.last_size(0):  # The batch size has changed.
            length = min(length, batching.steps_from(start.row))
        data, index = self.on_device, compiled(_row_numbers, placement, batching)(seeds, positions)
        if data is None:
            data, index = self._gathered(devices.to_host(index))
        if self._has_padding_rows(start.row):
            return Chunk(positions, data, index, self._batch_sizes(positions)), length
        return Chunk(positions, data, index, short_batch=batching.last_size(start.row)), length

    def _batch_sizes(self, positions: np.ndarray) -> np.ndarray:
        return np.minimum(self.batching.size, self.batching.rows - positions[:-1, 2])

    def _gathered(self, index: np.ndarray) -> tuple[Dataset, Array]:
        """These rows of the host's as a stack of batches, and each step's number in that stack."""
        placement, size = self.setup.placement, index.shape[-1]
        stack = self.on_host.map(lambda array: to_jax_dtype(array[index.reshape(-1, size)]))
        is_even = placement.row_mesh is not None and not size % devices.num_shards(
            placement.row_mesh
        )
        spec = PartitionSpec(None, devices.BATCH_AXIS) if is_even else devices.WHOLE
        numbers = np.arange(index.size // size, dtype=np.int32).reshape(index.shape[:-1])
        return Dataset(devices.place(stack, placement.mesh, spec)), placement.place(numbers)

    def _part(
        self,
        block: Chunk,
        due: np.ndarray,
        first: int,
        stop: int,
        reports: int,
        room: int,
        inline: bool,
    ) -> Chunk:
        """The block's steps from `first` to `stop`, or to where `room` segments end.

        `due` counts the reports that are due at each position, and `reports` those made so far.
        """
        schedule, sizes = self.setup.schedule, self._batch_sizes(block.positions)
        if first == stop:  # Only a report is left to make.
            ends, has_report, is_short = np.array([stop]), np.array([True]), np.array([False])
        else:
            ends = np.arange(first + 1, stop + 1)
            has_report = (
                inline & (due[ends] > due[ends - 1]) & (due[ends] <= schedule.regular_reports)
            )
            is_short = sizes[ends - 1] == block.short_batch
            chosen = np.flatnonzero(has_report | is_short | (ends == stop))[:room]
            ends, has_report, is_short = ends[chosen], has_report[chosen], is_short[chosen]
        segments = Segments(np.int32(first), np.int32(len(ends)))
        # A GPU waits for the host to test each bound, so it gets none if each step is an epoch.
        each_step_reports = self._is_full_batch and self.options.epochs and inline and first < stop
        if not (each_step_reports and self.setup.unroll > 1):
            is_validated = schedule.is_validated(reports + has_report.cumsum() - 1)
            kinds = np.where(is_validated, chunks.REPORT, chunks.REPORT_WITHOUT_VALIDATION)
            segments = segments._replace(
                bounds=_padded([first, *ends.tolist()], room + 1),
                ends_short=_padded(is_short, room) if block.short_batch else None,
                reports=_padded(kinds * has_report, room) if inline else None,
            )
        stop, with_report = int(ends[-1]), tuple(np.flatnonzero(has_report).tolist())
        amount = Amount(stop - first, int(sizes[first:stop].sum()), with_report)
        return dataclasses.replace(block, segments=segments, validates=inline, amount=amount)


def _padded(values: np.ndarray | list[int], length: int) -> np.ndarray:
    array = np.zeros(length, np.int32)
    array[: len(values)] = values
    return array


def _row_numbers(placement: Placement, batching: Batching, seeds: Seeds, positions: Array) -> Array:
    """The shuffled rows of each step. A batch that is too small repeats its last row."""

    def of_run(seeds: Seeds, positions: Array) -> Array:
        (key, first_epoch), (epoch, _, row) = seeds, positions.T
        count = -(-len(positions) // batching.steps_from(0)) + 1
        epochs = first_epoch + epoch[0] + jnp.arange(count, dtype=jnp.int32)
        orders = jax.lax.map(lambda epoch: permutation(jax.random.fold_in(key, epoch)), epochs)
        stop = row + jnp.minimum(batching.size, batching.rows - row)
        places = jax.vmap(batches.batch_positions, (0, None, 0))(row, batching.padded_size, stop)[0]
        return shuffled(orders[epoch - epoch[0]], places, batching.rows)

    return placement.each_run(of_run, seeds, positions[:-1])
