"""The host side of the training loop: launches chunks, calls callbacks and writes checkpoints.

A chunk is a series of training steps that the device runs in one compiled call. A report is one
item of the history, usually made at the end of an epoch.

A `Trainer` holds the host-side state of one run: `trainer.run` is the pytree on the device, and
`trainer.loop(run, chunk)` is the compiled `loop.run_chunk`. `fit` has one trainer. `sweep` has one
per model and fold, and they take turns from one report to the next.
"""

import contextlib
import math
import time
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

import jax

from jaxnn._backend import devices, tuning
from jaxnn._training import progress_bar
from jaxnn._training.checkpoint import Checkpoint
from jaxnn._training.chunk import Chunk, ChunkSize
from jaxnn._training.options import Options, StopTraining
from jaxnn._training.run import Run, get_counters
from jaxnn._training.signals import DelayedSignals
from jaxnn._training.trainer import Trainer

Result = TypeVar("Result", covariant=True)


class ResultBuilder(Protocol[Result]):
    """The interface that turns trainers into a `FitResult` or a `SweepResult`."""

    def result(self, *, copy: bool = False) -> Result:
        """Returns the result so far. With `copy`, its arrays stay valid as training continues."""

    def metrics(self, report: int) -> dict[str, Any]:
        """Returns the metrics of report number `report`, which must be the latest report."""


def train(trainers: Sequence[Trainer], options: Options, builder: ResultBuilder[Result]) -> Result:
    """Trains to the end and returns the result. An exception has the result so far in `.result`."""
    # Processes that train together must all stop at the same step, so Ctrl-C has to wait for that.
    spans_processes = devices.spans_processes(trainers[0].setup.placement.mesh)
    signals = DelayedSignals(
        delays_sigterm=options.checkpoint is not None, delays_interrupt=spans_processes
    )
    with signals, contextlib.ExitStack() as stack:
        checkpoint = None
        if options.checkpoint is not None:
            checkpoint = Checkpoint(options.checkpoint, trainers, options)
            checkpoint.open(stack)  # Restores the runs if the checkpoint exists.
        bar = stack.enter_context(_make_progress_bar(trainers, options))
        host = _HostLoop(trainers, options, builder, checkpoint, bar, signals)
        try:
            with contextlib.suppress(StopTraining):
                host.run()
            host.save(wait=True)
        except BaseException as error:
            # Building a result needs every process, and the others may not have raised.
            if not spans_processes:
                # A second error must not hide the first.
                with contextlib.suppress(Exception):
                    vars(error)["result"] = builder.result()
                    host.save(wait=True)
            raise
        return builder.result()


class _PendingChunk(NamedTuple):
    """A chunk that the device may not have finished yet."""

    size: ChunkSize
    run_before: Run  # Restored if the chunk fails.


class _HostLoop:
    """The loop that feeds chunks to the device until every trainer has finished."""

    def __init__(
        self,
        trainers: Sequence[Trainer],
        options: Options,
        builder: ResultBuilder[object],
        checkpoint: Checkpoint | None,
        bar: Any,
        signals: DelayedSignals,
    ) -> None:
        self.trainers, self.options, self.builder = trainers, options, builder
        self.checkpoint, self.bar, self.mesh = checkpoint, bar, trainers[0].setup.placement.mesh
        self.schedule, self.signals = trainers[0].setup.schedule, signals
        self.common_signals = set[int]()  # The signals that every process knows about.
        self.chunks = {trainer: trainer.chunks() for trainer in trainers}
        # A checkpoint omits a last report that falls between the regular ones (see `_save_if_due`).
        # A finished run that is restored makes that report again, but must not repeat callbacks.
        is_finished = all(
            steps == options.steps and reports == self.schedule.num_regular_reports
            for reports, _, steps in (get_counters(trainer.run) for trainer in trainers)
        )
        self.has_callbacks = self.schedule.has_callbacks and not is_finished
        self.pending: _PendingChunk | None = None
        self.start_time = time.monotonic()  # When work on the pending chunk began.
        self.seconds, self.rows = 0.0, 0  # Totals since the last report.
        self.bar_metrics: dict[str, str] = {}  # The latest value of each metric, formatted.

    def run(self) -> None:
        unfinished = [trainer for trainer in self.trainers if self._is_unfinished(trainer)]
        published = self._count_common_reports(unfinished)
        while unfinished:
            trainer = min(unfinished, key=lambda trainer: trainer.history.length)
            self._train_until_a_report(trainer)
            if not self._is_unfinished(trainer):
                unfinished.remove(trainer)
            if (count := self._count_common_reports(unfinished)) > published:
                published = count
                self._publish_report(count - 1)
                if self.schedule.is_checkpoint_due(count):
                    self.save()

    def _train_until_a_report(self, trainer: Trainer) -> None:
        """Runs chunks until one of them makes a report, or the run stops."""
        self.start_time = time.monotonic()
        # The host prepares the next chunk, for example by reading from a loader, while the device
        # runs the previous chunk.
        for chunk in self.chunks[trainer]:
            self._wait_for_the_device(trainer)
            if trainer.has_stopped():
                return
            self._save_if_signalled()
            self._save_if_due(chunk, trainer)
            if chunk.validates:  # Add the validation data, or metric sums computed from it.
                chunk = trainer.validation.attach(chunk, trainer.run)
            with self.signals.uninterrupted():  # Ctrl-C would lose a run whose buffers are donated.
                self.pending = _PendingChunk(chunk.size, run_before=trainer.run)
                trainer.run, metrics = trainer.loop(trainer.run, chunk)
                if chunk.size.reports:
                    self._wait_for_the_device(trainer)
                    trainer.add_to_history(chunk, metrics)
                    return
            if not self.options.prefetch:
                self._wait_for_the_device(trainer)

    def _wait_for_the_device(self, trainer: Trainer) -> None:
        """Waits for the pending chunk, and adapts the size of later chunks to its speed."""
        if self.pending is None:
            return
        (size, run_before), self.pending = self.pending, None
        try:
            trainer.run.steps.block_until_ready()
        except jax.errors.JaxRuntimeError:  # For example, from the user's `jax.pure_callback`.
            trainer.run = run_before
            raise
        if size.steps:
            # Every process must make the same chunks, so all use the timing of process 0.
            local = time.monotonic() - self.start_time, self.signals.poll()
            times, signals = zip(*devices.gather_from_processes(local, self.mesh), strict=True)
            seconds, self.common_signals = times[0], set().union(*signals)
            trainer.step_limit.steps = tuning.steps_per_call(size.steps, seconds)
            self.seconds, self.rows = self.seconds + seconds, self.rows + size.rows
            self.bar.update(size.steps)
        self.start_time = time.monotonic()

    def _is_unfinished(self, trainer: Trainer) -> bool:
        return trainer.history.length < self.schedule.num_reports and not trainer.has_stopped()

    def _count_common_reports(self, unfinished: Sequence[Trainer]) -> int:
        """Returns how many reports all trainers have made, ignoring any that stopped early."""
        max_length = max(trainer.history.length for trainer in self.trainers)
        return min((trainer.history.length for trainer in unfinished), default=max_length)

    def _save_if_signalled(self) -> None:
        """Saves if a signal is waiting, and delivers it. Its handler may let training go on."""
        numbers = self.common_signals if devices.spans_processes(self.mesh) else self.signals.poll()
        if numbers:
            self.common_signals = set()
            self.save(wait=True)
            self.signals.deliver(numbers)

    def _save_if_due(self, chunk: Chunk, trainer: Trainer) -> None:
        """Writes the checkpoint if it is time, or if `chunk` makes an irregular last report.

        With `steps=250` and `report_every=100`, the report at step 250 is irregular, since a longer
        run would not make it. The checkpoint omits that report, so that resuming with more steps
        gives the same history as the longer run.
        """
        if chunk.size.reports and trainer.history.length == self.schedule.num_regular_reports:
            self.save(wait=True)
            self.checkpoint = None  # No later write may add that report.
        elif self.checkpoint is not None and self.checkpoint.is_time_to_write():
            self.save()

    def save(self, *, wait: bool = False) -> None:
        if self.checkpoint is not None:
            with self.signals.uninterrupted():
                self.checkpoint.write(wait=wait)
            self.start_time = time.monotonic()

    def _publish_report(self, report: int) -> None:
        """Shows a report in the progress bar, and passes it to the user's callbacks."""
        if not self.has_callbacks and self.bar.disable:
            return
        metrics = self.builder.metrics(report)
        if not self.bar.disable:
            scalars = {name: v for name, v in metrics.items() if isinstance(v, float)}
            self.bar_metrics |= {
                name: f"{v:.4g}" for name, v in scalars.items() if not math.isnan(v)
            }
            self.bar.set_postfix(self.bar_metrics, refresh=False)
        if self.has_callbacks:
            self._run_callbacks(report, metrics | self._collect_speed_metrics())

    def _collect_speed_metrics(self) -> dict[str, float]:
        """Returns the speed since the last report, and resets the totals.

        The time of the first report includes compilation.
        """
        if not self.schedule.measures_speed:
            return {}
        setup, seconds = self.trainers[0].setup, self.seconds
        rate = self.rows / max(seconds, 1e-9)
        self.seconds, self.rows = 0.0, 0
        flops = rate * setup.plan.flops / setup.batch_size
        return {"seconds": seconds, "rows_per_second": rate, "flops_per_second": flops}

    def _run_callbacks(self, report: int, metrics: dict[str, Any]) -> None:
        """Calls `on_report` and `on_epoch`. Raises `StopTraining` if any process has raised it."""
        on_report, on_epoch, should_stop = self.options.on_report, self.options.on_epoch, False
        # If any process has an `on_epoch`, all must take part in building the result.
        needs_result = any(devices.gather_from_processes(on_epoch is not None, self.mesh))
        result = self.builder.result(copy=True) if needs_result else None
        with devices.raise_in_all_processes(self.mesh):
            for callback, arguments in ((on_report, (report, metrics)), (on_epoch, (result,))):
                try:
                    if callback is not None:
                        callback(*arguments)
                except StopTraining:
                    should_stop = True
        if any(devices.gather_from_processes(should_stop, self.mesh)):
            raise StopTraining


def _make_progress_bar(trainers: Sequence[Trainer], options: Options) -> Any:
    total, done = options.steps or 0, 0
    for trainer in trainers:
        _, position, steps = get_counters(trainer.run)
        steps_per_epoch = trainer.source.steps_per_epoch
        total += (options.epochs or 0) * steps_per_epoch
        done += steps if options.steps else position.epoch * steps_per_epoch + position.step
    is_shown = devices.is_first_process(trainers[0].setup.placement.mesh) and options.progress
    return progress_bar.make_progress_bar(is_shown, total=total or None, initial=done, unit="step")
