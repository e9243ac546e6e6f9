"""The chunks for `fit_batches`: one for each of the loader's batches, and one for each report."""

import collections
from collections.abc import Iterator

import jax
import numpy as np

from jaxnn._backend import devices
from jaxnn._core import sample_weights
from jaxnn._core.arrays import abstract_with_rows
from jaxnn._core.errors import error_prefix
from jaxnn._data import batches, process_shards
from jaxnn._data.rows import Rows
from jaxnn._evaluation.evaluate_batches import with_common_length
from jaxnn._files.formats import LoaderRecord, LoaderState
from jaxnn._training import progress
from jaxnn._training.chunk import Amount, Chunk, Dataset, report_chunk
from jaxnn._training.loader import Bookkeeping, Loader
from jaxnn._training.run import Counts, Position
from jaxnn._training.setup import Setup


class LoaderChunks:
    """Checks each batch, pads it so that few shapes are compiled, and sends it to the devices."""

    def __init__(self, setup: Setup, loader: Loader) -> None:
        self.setup, self.loader, self.options = setup, loader, setup.options
        self.mesh = setup.placement.mesh
        self.is_shard = self.options.per_process and devices.spans_processes(self.mesh)
        self.processes = devices.num_processes(self.mesh) if self.is_shard else 1
        # All weights are divided by 2 to this power. The first batch with any weight sets it.
        self.exponent = progress.number_in(setup.start.progress, "weight_exponent")
        # The loader's state after each of the last few steps, since it runs ahead of the device.
        self._states = collections.deque[tuple[int, Bookkeeping | LoaderState | None]](maxlen=3)

    @property
    def steps_per_epoch(self) -> int:
        """0 if it is not known."""
        return self.options.steps_per_epoch or 0

    @property
    def first_batch(self) -> Rows:
        """The shapes and dtypes that the first batch will have on the devices."""
        first = self.setup.train
        if self.is_shard:
            return abstract_with_rows(first, first.size * self.processes)
        if not self.setup.pads_batches:
            return first.abstract(first.size)
        size = devices.round_up_to_shards(first.size, self.mesh)
        return abstract_with_rows(first, size)._replace(
            real=jax.ShapeDtypeStruct((size,), np.bool_)
        )

    def start(self) -> tuple[np.ndarray, Position]:
        """The epochs of earlier calls, and the place in the next one at which they stopped."""
        step = self.loader.go_on_from(self.setup.start.progress)
        row = progress.number_in(self.setup.start.progress, "row") if step else 0
        return np.array(self.loader.source.first_epoch), Position(0, step, row or 0)

    def record(self, steps: int) -> LoaderRecord:
        """What is needed to go on after so many steps. Every process must ask."""
        state, source = dict(self._states).get(steps), self.loader.source
        return LoaderRecord(
            first_epoch=source.first_epoch,
            first_batch=source.first_batch,
            steps_per_epoch=self.options.steps_per_epoch,
            weight_exponent=self.exponent,
            state=state if isinstance(state, dict) else self.loader.state_of_all_processes(state),
        )

    def resume(self, record: LoaderRecord, steps: int) -> None:
        self.exponent = record["weight_exponent"]
        self._states.append((steps, record["state"]))
        self.loader.resume(record["state"], steps)

    def chunks(self, counts: Counts) -> Iterator[Chunk]:
        """All the chunks from these counts to the end of training."""
        schedule, (reports, position, steps) = self.setup.schedule, counts
        epoch = self.loader.rest_of_epoch(position)
        while reports < schedule.reports:
            if reports < schedule.reports_due(position.epoch, steps):
                self.loader.validation_epoch = position.epoch if self.options.steps else reports
                yield report_chunk(position, validates=schedule.is_validated(reports))
                reports += 1
            elif (batch := next(epoch, None)) is None:
                position = Position(position.epoch + 1)
                epoch = self.loader.rest_of_epoch(position)
            else:
                rows = batch.size * self.processes
                with error_prefix(f"in batch {position.step} of epoch {position.epoch}"):
                    data = Dataset(self._placed(batch))
                row = min(position.row + rows, 2**31 - 1)
                before, position = position, Position(position.epoch, position.step + 1, row)
                steps += 1
                self._states.append((steps, self.loader.bookkeeping(position)))
                yield Chunk(np.array([before, position], np.int32), data, amount=Amount(1, rows))

    def _placed(self, rows: Rows) -> Rows:
        setup, mesh, is_shard = self.setup, self.mesh, self.is_shard
        if is_shard and not self._can_stay_in_its_process(rows):
            rows, is_shard = process_shards.concatenate_shards(rows, mesh) or rows, False
        rows = self._with_scaled_weights(rows)
        with devices.raise_in_all_processes(mesh):
            if setup.pads_batches:
                rows = with_common_length(setup.task, setup.variables, rows, setup.train)
            if setup.pads_batches and not is_shard:
                self.loader.largest = max(self.loader.largest, rows.size)
                size = batches.padded_batch_size(rows.size, setup.train.size, self.loader.largest)
                rows = batches.pad_rows(rows, devices.round_up_to_shards(size, mesh))
            setup.check_rows(rows)
        if is_shard:
            return devices.from_local_shards(rows.ready(), mesh)
        if mesh is None:
            return rows.ready()  # `jit` sends host arrays sooner than `device_put` does.
        is_even = not rows.size % devices.num_shards(mesh) and not rows.is_ragged
        return devices.place(rows.ready(), mesh, devices.SPLIT if is_even else devices.WHOLE)

    def _can_stay_in_its_process(self, shard: Rows) -> bool:
        """Whether each process's rows go straight to its own devices."""
        if shard.is_ragged:
            raise ValueError("per_process cannot join batches whose arrays differ in length.")
        local = devices.num_local_shards(self.mesh)
        return bool(local) and not shard.size % local

    def _with_scaled_weights(self, rows: Rows) -> Rows:
        """Extreme weights are divided by a power of 2, which must be the same for all batches."""
        scaled, own = sample_weights.rescale(rows.weights)
        if self.exponent is None:
            has_weight = scaled is None or bool(np.any(scaled))
            every = devices.gather_from_processes(int(own) if has_weight else None, self.mesh)
            self.exponent = max((one for one in every if one is not None), default=None)
        if self.exponent is None or self.exponent == own:
            return rows._replace(weights=scaled)
        given = np.ones(rows.size) if scaled is None else np.asarray(rows.weights, float)
        return rows._replace(weights=sample_weights.divide_by_power_of_two(given, self.exponent))
