"""Defines `Trainer`, which holds everything that the host needs to advance one training run.

A chunk is a series of training steps that the device runs in one compiled call. A report is one
item of the history, usually made at the end of an epoch. A sweep trains many runs at once.
"""

from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np

from jaxnn._backend import devices
from jaxnn._core.types import MetricValues
from jaxnn._evaluation.host_sums import undo_weight_scaling
from jaxnn._files.formats import LoaderRecord
from jaxnn._training import progress
from jaxnn._training.array_chunks import ArrayChunks
from jaxnn._training.chunk import Chunk, StepLimit
from jaxnn._training.compiled_loop import CompiledLoop
from jaxnn._training.history import History
from jaxnn._training.loader_chunks import LoaderChunks
from jaxnn._training.run import Run, get_counters
from jaxnn._training.setup import Setup
from jaxnn._training.validation import Validation


class Trainer:
    """The host-side state of one training run, or of a sweep's runs for one model and CV fold.

    Attributes:
        setup: Everything that stays fixed, such as the options and the devices.
        source: Produces the chunks, from arrays or from a data loader.
        loader_chunks: The same object as `source` if it reads from a data loader, or else None.
        loop: The compiled function that runs a chunk.
        run: The pytree that training changes. It is on the device, and omits the frozen params. In
            a sweep, its arrays have a leading axis of runs.
        history: The metrics of the reports so far.
        step_limit: The maximum number of steps in the next chunk.
        monitor_hash: With early stopping, a hash of the metric and data that select the best
            params.
    """

    def __init__(
        self, setup: Setup, source: ArrayChunks | LoaderChunks, validation: Validation
    ) -> None:
        self.setup, self.source, self.validation = setup, source, validation
        self.loader_chunks = source if isinstance(source, LoaderChunks) else None
        self.loop = CompiledLoop(setup, source.first_batch, validation)
        self.monitor_hash = setup.hash_stopping_criterion(
            self.loop.config.monitor.name, validation.rows
        )
        # Where an earlier call left off, if this one continues its `TrainState`.
        initial_values = progress.get_initial_values(
            setup.args.progress, *source.start_position(), self.monitor_hash, setup.options
        )
        self.run: Run = setup.init_run(self.loop.sum_shapes, initial_values)
        self.history, self.step_limit = History(), StepLimit()

    def chunks(self) -> Iterator[Chunk]:
        """Returns every chunk from the run's current position to the end of training."""
        if isinstance(self.source, LoaderChunks):
            return self.source.chunks(get_counters(self.run), self.step_limit)
        # A report needs a separate chunk if the host must first validate or time the steps, or if
        # two host threads run the steps.
        needs_host = self.setup.plan.two_threads or self.setup.schedule.measures_speed
        reports_inline = self.validation.is_on_device and not needs_host
        # The seed is copied for a large run, whose own arrays are donated to the compiled loop.
        shuffle_seed = self.run.shuffle_key, self.run.first_epoch
        shuffle_seed = jax.tree.map(jnp.copy, shuffle_seed) if self.setup.is_large else shuffle_seed
        max_reports = self.loop.config.max_reports
        return self.source.chunks(
            get_counters(self.run),
            shuffle_seed,
            self.step_limit,
            max_reports,
            reports_inline=reports_inline,
        )

    def has_stopped(self) -> bool:
        """Returns whether every run has stopped. Blocks until the last chunk has finished."""
        return bool(devices.to_host(self.run.stopped).all())

    def has_diverged(self) -> bool:
        return bool(devices.to_host(self.run.diverged).all())

    def add_to_history(self, chunk: Chunk, metrics: MetricValues | None) -> None:
        """Appends the metrics of the reports that the chunk completed before the run stopped."""
        assert metrics is not None
        count = int(devices.to_host(self.run.reports).max()) - self.history.length
        # Each metric has a value per interval of steps, but only some intervals end in a report.
        intervals, axis = list(chunk.size.reports[:count]), self.run.reports.ndim
        metrics = undo_weight_scaling(
            self.setup.training_metrics, metrics, self.source.weight_exponent or 0
        )
        on_host = {name: devices.to_host(values) for name, values in metrics.items()}
        # A sweep may be padded with dummy runs, to divide evenly among the devices.
        on_host = self.setup.placement.drop_padding_runs(on_host)
        self.history.extend({n: np.moveaxis(a, axis, 0)[intervals] for n, a in on_host.items()})

    def loader_record(self) -> LoaderRecord | None:
        """Returns the data loader's position, or None for arrays. Every process must call this."""
        if self.loader_chunks is None:
            return None
        return self.loader_chunks.make_record(get_counters(self.run).steps)
