"""Turns a data loader's batches into chunks, the units of work that the device runs in one call.

For `fit_batches`, a chunk is one training step on one batch, several steps on a stack of small
batches, or one report, which adds the current metrics to the history. A row is one example.
"""

import collections
from collections.abc import Iterator

import numpy as np

from jaxnn._backend import devices, tuning
from jaxnn._core import sample_weights
from jaxnn._core.arrays import abstract_with_rows
from jaxnn._data import batches, process_shards
from jaxnn._data.rows import Rows
from jaxnn._evaluation.evaluate_batches import pad_to_common_length
from jaxnn._files.formats import LoaderRecord, LoaderState
from jaxnn._training import progress
from jaxnn._training.batch_stack import BatchStack, in_batch
from jaxnn._training.chunk import Chunk, ChunkSize, DeviceData, StepLimit, make_report_chunk
from jaxnn._training.loader import MAX_ROW, Loader, LoaderSnapshot
from jaxnn._training.run import Counters, DataPosition
from jaxnn._training.setup import Setup


class LoaderChunks:
    """The source of chunks for `fit_batches`.

    It checks each batch, pads it so that few shapes are compiled, and sends it to the devices.
    """

    def __init__(self, setup: Setup, loader: Loader) -> None:
        self.setup, self.loader, self.options = setup, loader, setup.options
        self.mesh = setup.placement.mesh
        # Whether each process reads only its own shard of every batch.
        self.is_local_shard = self.options.per_process and devices.spans_processes(self.mesh)
        self.num_processes = devices.num_processes(self.mesh) if self.is_local_shard else 1
        # All sample weights are divided by 2 to this power. It comes from the `progress` that an
        # earlier call saved, or else from the first batch with a nonzero weight.
        self.weight_exponent = progress.get_int(setup.args.progress, "weight_exponent")
        # The loader reads ahead of the device, so the last pairs (step, loader state) are kept.
        self._recent_states = collections.deque[tuple[int, LoaderSnapshot | LoaderState | None]](
            maxlen=3 * tuning.MAX_STACKED_BATCHES
        )

    @property
    def steps_per_epoch(self) -> int:
        """The number of steps in an epoch, or 0 if it is unknown."""
        return self.options.steps_per_epoch or 0

    @property
    def first_batch(self) -> Rows:
        """The shapes and dtypes that the first batch will have on the devices."""
        first = self.setup.train_data  # With a loader, this is only its first batch.
        if self.is_local_shard:
            return abstract_with_rows(first, first.size * self.num_processes)
        if not self.setup.pads_batches:
            return first.abstract(first.size)
        size = devices.round_up_to_shards(first.size, self.mesh)
        return batches.abstract_padded_rows(first, size)

    def start_position(self) -> tuple[np.ndarray, DataPosition]:
        """Returns how many epochs earlier calls completed, and the position in the next epoch."""
        position = self.loader.continue_from(self.setup.args.progress)
        return np.array(self.loader.source.first_epoch), position

    def make_record(self, steps: int) -> LoaderRecord:
        """Returns what is needed to resume after `steps` steps. Every process must call this."""
        state, source = dict(self._recent_states).get(steps), self.loader.source
        return LoaderRecord(
            first_epoch=source.first_epoch,
            first_batch=source.first_batch,
            steps_per_epoch=self.options.steps_per_epoch,
            weight_exponent=self.weight_exponent,
            # A dict comes from `resume`. A snapshot must first be gathered from the processes.
            state=state if isinstance(state, dict) else self.loader.gather_state(state),
            batch_size=self.loader.batch_size,
        )

    def resume(self, record: LoaderRecord, steps: int) -> None:
        """Restores the state that `make_record` returned after `steps` steps."""
        self.weight_exponent = record["weight_exponent"]
        self._recent_states.append((steps, record["state"]))
        self.loader.resume(record["state"], steps)

    def chunks(self, counters: Counters, step_limit: StepLimit) -> Iterator[Chunk]:
        """Yields every chunk from the run's current position to the end of training."""
        stack = BatchStack(self.setup, self.first_batch)
        try:
            yield from self._read_chunks(counters, step_limit, stack)
        except (Exception, KeyboardInterrupt):  # The batches before the error are still trained on.
            yield from stack.flush()
            raise

    def _read_chunks(
        self, counters: Counters, step_limit: StepLimit, stack: BatchStack
    ) -> Iterator[Chunk]:
        schedule, (reports_done, position, steps) = self.setup.schedule, counters
        epoch_batches = self.loader.rest_of_epoch(position)
        while reports_done < schedule.num_reports:
            if reports_done < schedule.reports_due(position.epoch, steps):
                yield from stack.flush()
                # The validation data may be a function of the epoch.
                self.loader.validation_epoch = (
                    position.epoch if self.options.steps else reports_done
                )
                yield make_report_chunk(position, validates=schedule.is_validated(reports_done))
                reports_done += 1
            elif (batch := next(epoch_batches, None)) is None:
                yield from stack.flush()
                position = DataPosition(position.epoch + 1)
                epoch_batches = self.loader.rest_of_epoch(position)
            else:
                num_rows = batch.size * self.num_processes
                with in_batch(position):
                    rows, is_local_shard = self._rescale_and_pad(batch)
                row = min(position.row + num_rows, MAX_ROW)
                before, position = position, DataPosition(position.epoch, position.step + 1, row)
                steps += 1
                self._recent_states.append((steps, self.loader.snapshot(position)))
                if stack.accepts(rows):
                    stack.add(rows, before, position, num_rows)
                    if stack.is_due(step_limit.steps if self.options.prefetch else 1):
                        yield from stack.flush()
                    continue
                yield from stack.flush()
                with in_batch(before):
                    data = DeviceData(self._check_and_place(rows, is_local_shard))
                positions = np.array([before, position], np.int32)
                yield Chunk(positions, data, size=ChunkSize(steps=1, rows=num_rows))

    def _rescale_and_pad(self, rows: Rows) -> tuple[Rows, bool]:
        """Rescales a batch's weights and pads it. Also returns whether it is still a shard."""
        setup, mesh, is_local_shard = self.setup, self.mesh, self.is_local_shard
        if is_local_shard and not self._fits_local_devices(rows):
            rows, is_local_shard = process_shards.concatenate_shards(rows, mesh) or rows, False
        rows = self._rescale_weights(rows)
        if setup.pads_batches and not is_local_shard:
            size = rows.size
            self.loader.max_batch_size = max(self.loader.max_batch_size, size)
            size = batches.padded_batch_size(size, setup.batch_size, self.loader.max_batch_size)
            rows = batches.pad_rows(rows, devices.round_up_to_shards(size, mesh))
        return rows, is_local_shard

    def _check_and_place(self, rows: Rows, is_local_shard: bool) -> Rows:
        """Pads a batch's sequences to a common length, checks it, and places it on the devices."""
        setup, mesh = self.setup, self.mesh
        with devices.raise_in_all_processes(mesh):
            if setup.pads_batches:
                rows = pad_to_common_length(setup.task, setup.variables, rows, setup.train_data)
            setup.check_rows(rows)
        rows = rows.load_and_cast()
        if is_local_shard:
            return devices.from_local_shards(rows, mesh)
        if mesh is None:  # `jit` transfers host arrays faster than `device_put` does.
            return rows
        return devices.place(rows, mesh, batches.batch_spec(rows, mesh))

    def _fits_local_devices(self, shard: Rows) -> bool:
        """Returns whether this process's rows divide evenly among its own devices."""
        if shard.is_ragged:
            raise ValueError("per_process= cannot join batches whose arrays differ in length.")
        num_local_shards = devices.num_local_shards(self.mesh)
        return bool(num_local_shards) and not shard.size % num_local_shards

    def _rescale_weights(self, rows: Rows) -> Rows:
        """Divides extreme sample weights by a power of 2, which is the same for all batches."""
        if rows.weights is None and self.weight_exponent == 0:
            return rows
        scaled, batch_exponent = sample_weights.rescale(rows.weights)
        if self.weight_exponent is None:
            has_weight = scaled is None or bool(np.any(scaled))
            exponents = devices.gather_from_processes(
                int(batch_exponent) if has_weight else None, self.mesh
            )
            self.weight_exponent = max(
                (exponent for exponent in exponents if exponent is not None), default=None
            )
        if self.weight_exponent is None or self.weight_exponent == batch_exponent:
            return rows._replace(weights=scaled)
        given = np.ones(rows.size) if scaled is None else np.asarray(rows.weights, float)
        return rows._replace(
            weights=sample_weights.divide_by_power_of_two(given, self.weight_exponent)
        )
