"""`Training`: the host-side state of one run."""

from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np

from jaxnn._backend import devices
from jaxnn._core.types import MetricValues
from jaxnn._files.formats import LoaderRecord
from jaxnn._training import progress
from jaxnn._training.array_chunks import ArrayChunks
from jaxnn._training.chunk import Chunk, Pace
from jaxnn._training.compiled_loop import CompiledLoop
from jaxnn._training.history import History
from jaxnn._training.loader_chunks import LoaderChunks
from jaxnn._training.run import Run, counts_of
from jaxnn._training.setup import Setup
from jaxnn._training.validation import Validation


class Training:
    """A `Run` with the loop that advances it, the source of its chunks, and its history.

    Attributes:
        run: On the device, and without its frozen params.
        judge: With patience, a hash of what decides on the best params.
    """

    def __init__(
        self, setup: Setup, source: ArrayChunks | LoaderChunks, validation: Validation
    ) -> None:
        self.setup, self.source, self.validation = setup, source, validation
        self.loader = source if isinstance(source, LoaderChunks) else None
        self.loop = CompiledLoop(setup, source.first_batch, validation)
        self.judge = setup.judge(self.loop.config.monitor.name, validation.rows)
        start = progress.to_go_on_from(
            setup.start.progress, *source.start(), self.judge, setup.options
        )
        self.run: Run = setup.first_run(self.loop.sum_shapes, start)
        self.history, self.pace = History(), Pace()

    def chunks(self) -> Iterator[Chunk]:
        """All the chunks from where the run stands now to the end of training."""
        if isinstance(self.source, LoaderChunks):
            return self.source.chunks(counts_of(self.run))
        # A report gets a chunk of its own if the host must first validate, or time the steps.
        needs_host = self.setup.plan.two_threads or self.setup.schedule.times_steps
        inline = self.validation.is_on_device and not needs_host
        # The seeds are copies, since the run's own arrays may be donated.
        seeds = self.run.shuffle_key, self.run.first_epoch
        seeds = jax.tree.map(jnp.copy, seeds) if self.setup.is_large else seeds
        room = self.loop.config.most_reports
        return self.source.chunks(counts_of(self.run), seeds, self.pace, room, inline=inline)

    def has_stopped(self) -> bool:
        """It waits until the device has finished the last chunk."""
        return bool(devices.to_host(self.run.stopped).all())

    def has_diverged(self) -> bool:
        return bool(devices.to_host(self.run.diverged).all())

    def add_to_history(self, chunk: Chunk, metrics: MetricValues | None) -> None:
        """Takes the metrics of the chunk's reports, as far as they came before the run stopped."""
        assert metrics is not None
        count = int(devices.to_host(self.run.reports).max()) - self.history.length
        segments, axis = list(chunk.amount.reports[:count]), self.run.reports.ndim
        on_host = {name: devices.to_host(values) for name, values in metrics.items()}
        on_host = self.setup.placement.real_runs(on_host)
        self.history.extend({n: np.moveaxis(a, axis, 0)[segments] for n, a in on_host.items()})

    def loader_record(self) -> LoaderRecord | None:
        """Every process must ask."""
        return self.loader.record(counts_of(self.run).steps) if self.loader else None
