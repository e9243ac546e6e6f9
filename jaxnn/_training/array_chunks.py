"""Cuts a data set of arrays into shuffled batches, and groups the batches into chunks.

A chunk is a series of training steps that the device runs in one compiled call. A report is one
item of the training history, usually made at the end of an epoch. Within a chunk, an interval is a
series of steps that may end in a report. A row is one example. A run is one model's training: `fit`
has one, and `sweep` has several at once. An epoch's last batch is called short if it is not full.
"""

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
from jaxnn._training.chunk import (
    Chunk,
    ChunkSize,
    DeviceData,
    Intervals,
    StepLimit,
    make_report_chunk,
)
from jaxnn._training.placement import DevicePlacement
from jaxnn._training.run import Counters, DataPosition
from jaxnn._training.setup import Setup
from jaxnn._training.shuffle import apply_permutations, sample_permutation

ShuffleSeed = tuple[Array, Array]  # A run's shuffle key and the number of its first epoch.


@dataclasses.dataclass(frozen=True)
class Batching:
    """The sizes that determine how an epoch is cut into batches."""

    num_rows: int  # The size of the data set.
    size: int  # The batch size.
    padded_size: int  # The batch size after padding to a multiple of the number of devices.
    drop_last: bool

    def steps_left(self, row: int) -> int:
        """Returns the number of batches from position `row` to the end of the epoch."""
        left = max(0, self.num_rows - row)
        return left // self.size if self.drop_last else -(-left // self.size)

    def short_size(self, row: int) -> int:
        """Returns the size of the epoch's last batch when starting at `row`, or 0 if it is full."""
        return 0 if self.drop_last else (self.num_rows - row) % self.size

    def positions(self, start: DataPosition, steps: int) -> np.ndarray:
        """Returns `(epoch, step, row)` before each step and after the last: `(steps + 1, 3)`."""
        taken = np.arange(steps + 1)
        # `epochs` is negative for the steps that finish the epoch of `start`.
        epochs, step = np.divmod(taken - self.steps_left(start.row), self.steps_left(0))
        start_epoch = np.full_like(taken, start.epoch)
        in_first_epoch = [start_epoch, start.step + taken, start.row + taken * self.size]
        in_later_epochs = [start.epoch + 1 + epochs, step, step * self.size]
        return np.where(epochs < 0, in_first_epoch, in_later_epochs).T.astype(np.int32)


class ArrayChunks:
    """The source of chunks for `fit` and `sweep`.

    The shuffled row indices are computed for a block of many training steps at once. Each chunk
    then covers a slice of that block.

    Args:
        setup: The fixed configuration of the run, which includes the training data.
        device_data: The training data on the device, or None if it is too large and stays on the
            host. Each block's batches are then gathered on the host and sent to the device.
        weight_exponent: The data's sample weights have been divided by `2**weight_exponent`.
    """

    def __init__(
        self, setup: Setup, device_data: DeviceData | None, weight_exponent: int | Array
    ) -> None:
        self.setup, self.options, self.device_data = setup, setup.options, device_data
        self.weight_exponent = int(weight_exponent)
        rows, size, mesh = setup.train_data.size, setup.batch_size, setup.placement.row_mesh
        padded_size = devices.round_up_to_shards(size, mesh) if setup.pads_batches else size
        self.batching = Batching(rows, size, padded_size, self.options.drop_last)
        self.block_steps = tuning.shuffled_steps(rows, size, setup.placement.num_runs)
        if device_data is None:
            self.host_data = setup.train_data.map(devices.to_host_if_on_device)
            max_rows = batches.max_piece_rows(setup.train_data)  # To send to the device at once.
            max_steps = max_rows // (size * setup.placement.num_runs)
            self.block_steps = max(1, min(self.block_steps, max_steps))

    @property
    def steps_per_epoch(self) -> int:
        return self.batching.steps_left(0)

    @property
    def _is_full_batch(self) -> bool:
        return self.batching.size == self.batching.num_rows

    @property
    def first_batch(self) -> Rows:
        """The shapes and dtypes of a batch that is not short."""
        if self._is_full_batch:
            return abstract_like(jax.eval_shape(DeviceData.all_rows, self.device_data))
        rows, size = self.setup.train_data, self.batching.padded_size
        if self._has_padding_rows(first_row=0):
            return batches.abstract_padded_rows(rows, size)
        return abstract_with_rows(rows, size)

    def _has_padding_rows(self, first_row: int) -> bool:
        batching = self.batching
        is_uneven = batching.short_size(first_row) or batching.padded_size != batching.size
        return self.setup.pads_batches and bool(is_uneven)

    def start_position(self) -> tuple[np.ndarray, DataPosition]:
        """Returns how many epochs earlier `fit` calls completed, and where to resume."""
        args, size = self.setup.args, self.batching.size
        # `args.progress` has the saved counters. Without them, the step count gives the epochs.
        epochs = -(-args.previous_steps // self.steps_per_epoch)
        epochs = devices.to_host(args.progress.get("epoch", epochs))
        step = progress.get_int(args.progress, "epoch_step") or 0
        row = progress.get_int(args.progress, "row") or step * size
        if self.setup.train_data.is_ragged:  # Such data cannot be cut into rows.
            return epochs, DataPosition()
        if not self.batching.steps_left(row):
            return epochs + 1, DataPosition()
        return epochs, DataPosition(0, -(-row // size), row)

    def chunks(
        self,
        counters: Counters,
        seed: ShuffleSeed,
        step_limit: StepLimit,
        max_reports: int,
        *,
        reports_inline: bool,
    ) -> Iterator[Chunk]:
        """Yields every chunk from the run's current position to the end of training.

        Args:
            counters: How far the run has come.
            seed: Determines the order of the rows in each epoch.
            step_limit: The maximum number of steps in a chunk. The caller updates it between
                chunks.
            max_reports: The maximum number of intervals, and so of reports, in a chunk.
            reports_inline: Whether one chunk may hold both steps and reports. If False, each report
                gets a separate chunk.
        """
        schedule, (reports_done, position, steps) = self.setup.schedule, counters
        while reports_done < schedule.num_reports:
            block, length = self._make_block(position, seed)
            # `due[i]` is the number of reports that must exist before the block's step i.
            due = schedule.reports_due(
                block.positions[:, 0], steps + np.arange(len(block.positions))
            )
            first = 0  # The block's first step that no chunk has covered yet.
            while reports_done < schedule.num_reports:
                is_report_due = reports_done < due[first]
                if first >= length and not is_report_due:
                    break
                if is_report_due and not reports_inline:
                    validates = schedule.is_validated(reports_done)
                    report_position = DataPosition(*block.positions[first])
                    chunk = make_report_chunk(report_position, validates=validates)
                else:
                    # The chunk stops when this many reports are due, so that the host can act.
                    report_limit = reports_done + 1
                    if reports_inline:
                        report_limit = schedule.next_return_to_host(reports_done)
                    step_at_report_limit = int(np.searchsorted(due, report_limit))
                    stop = min(length, first + step_limit.steps, step_at_report_limit)
                    stop = first if is_report_due else stop
                    chunk = self._slice_block(
                        block, due, first, stop, reports_done, max_reports, reports_inline
                    )
                yield chunk
                first += chunk.size.steps
                reports_done += len(chunk.size.reports)
            position, steps = DataPosition(*block.positions[first].tolist()), steps + first

    def _make_block(self, start: DataPosition, seed: ShuffleSeed) -> tuple[Chunk, int]:
        """Returns a chunk with data but no `intervals` yet, and its number of steps."""
        batching, placement, length = self.batching, self.setup.placement, self.block_steps
        positions = batching.positions(start, length)
        if self._is_full_batch and not start.row:  # The order within a single batch is irrelevant.
            return Chunk(positions, self.device_data), length
        # If the run resumed mid-epoch with a new batch size, this epoch's short batch has a
        # different size from later ones. A chunk supports only one such size.
        if batching.short_size(start.row) != batching.short_size(0):
            length = min(length, batching.steps_left(start.row))
        data = self.device_data
        index = compiled(_shuffled_indices, placement, batching)(seed, positions)
        if data is None:
            data, index = self._gather_on_host(devices.to_host(index))
        if self._has_padding_rows(start.row):
            return Chunk(positions, data, index, self._batch_sizes(positions)), length
        return Chunk(
            positions, data, index, short_batch_size=batching.short_size(start.row)
        ), length

    def _batch_sizes(self, positions: np.ndarray) -> np.ndarray:
        """Returns the number of rows in each step's batch, not counting padding rows."""
        return np.minimum(self.batching.size, self.batching.num_rows - positions[:-1, 2])

    def _gather_on_host(self, index: np.ndarray) -> tuple[DeviceData, Array]:
        """Gathers the rows at `index` on the host, and sends them to the device.

        Returns:
            A stack of batches, and for each step the index of its batch in the stack.
        """
        placement, size = self.setup.placement, index.shape[-1]
        stack = self.host_data.map(lambda array: to_jax_dtype(array[index.reshape(-1, size)]))
        mesh = placement.row_mesh  # The devices that a batch is sharded over, if any.
        divides_evenly = mesh is not None and not size % devices.num_shards(mesh)
        spec = PartitionSpec(None, devices.BATCH_AXIS) if divides_evenly else devices.REPLICATED
        batch_index = np.arange(index.size // size, dtype=np.int32).reshape(index.shape[:-1])
        return DeviceData(devices.place(stack, placement.mesh, spec)), placement.place(batch_index)

    def _slice_block(
        self,
        block: Chunk,
        due: np.ndarray,
        first: int,
        stop: int,
        reports_done: int,
        max_intervals: int,
        reports_inline: bool,
    ) -> Chunk:
        """Returns the chunk for the block's steps `first` to `stop`, split into intervals.

        An interval ends at a report, at an epoch's short batch, or at `stop`. The chunk ends early
        if it would have more than `max_intervals`. `due` counts the reports that are due at each
        position of the block, and `reports_done` counts the reports made so far.
        """
        schedule, sizes = self.setup.schedule, self._batch_sizes(block.positions)
        if first == stop:  # Only a report is left to make.
            ends, has_report, is_short = np.array([stop]), np.array([True]), np.array([False])
        else:
            ends = np.arange(first + 1, stop + 1)
            has_report = (
                reports_inline
                & (due[ends] > due[ends - 1])
                & (due[ends] <= schedule.num_regular_reports)  # Excludes an extra final report.
            )
            is_short = sizes[ends - 1] == block.short_batch_size
            chosen = np.flatnonzero(has_report | is_short | (ends == stop))[:max_intervals]
            ends, has_report, is_short = ends[chosen], has_report[chosen], is_short[chosen]
        intervals = Intervals(np.int32(first), np.int32(len(ends)))
        # A GPU waits for the host each time it tests a loop bound. If every step is a full epoch
        # with a report, the bounds are implied, so they are left out.
        each_step_reports = (
            block.index is None and self.options.epochs and reports_inline and first < stop
        )
        if not (each_step_reports and self.setup.unroll > 1):
            is_validated = schedule.is_validated(reports_done + has_report.cumsum() - 1)
            kinds = np.where(is_validated, chunks.REPORT, chunks.REPORT_WITHOUT_VALIDATION)
            intervals = intervals._replace(
                bounds=_zero_pad([first, *ends.tolist()], max_intervals + 1),
                ends_short=_zero_pad(is_short, max_intervals) if block.short_batch_size else None,
                reports=_zero_pad(kinds * has_report, max_intervals) if reports_inline else None,
            )
        stop, report_intervals = int(ends[-1]), tuple(np.flatnonzero(has_report).tolist())
        size = ChunkSize(stop - first, int(sizes[first:stop].sum()), report_intervals)
        return dataclasses.replace(block, intervals=intervals, validates=reports_inline, size=size)


def _zero_pad(values: np.ndarray | list[int], length: int) -> np.ndarray:
    array = np.zeros(length, np.int32)
    array[: len(values)] = values
    return array


def _shuffled_indices(
    placement: DevicePlacement, batching: Batching, seed: ShuffleSeed, positions: Array
) -> Array:
    """Returns each step's shuffled row indices. A short batch repeats its last row."""

    def for_one_run(seed: ShuffleSeed, positions: Array) -> Array:
        (key, first_epoch), (epoch, _, row) = seed, positions.T
        num_epochs = -(-len(positions) // batching.steps_left(0)) + 1
        epochs = first_epoch + epoch[0] + jnp.arange(num_epochs, dtype=jnp.int32)
        # Each permutation is a few random numbers, from which any one index can be computed.
        permutations = jax.lax.map(
            lambda epoch: sample_permutation(jax.random.fold_in(key, epoch)), epochs
        )
        stop = row + jnp.minimum(batching.size, batching.num_rows - row)
        get_offsets = jax.vmap(batches.batch_positions, (0, None, 0))
        offsets, _ = get_offsets(row, batching.padded_size, stop)
        return apply_permutations(permutations[epoch - epoch[0]], offsets, batching.num_rows)

    return placement.map_runs(for_one_run, seed, positions[:-1])
