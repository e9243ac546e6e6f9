"""The host's training loop: it hands chunks to the device, calls hooks and writes checkpoints.

A `Training` is the host's state of one run. `training.run` is the pytree on the device, and
`training.loop(run, chunk)` is `loop.run_chunk`, compiled. `fit` has one training. `sweep` has one
for each model and fold, and those take turns from report to report.
"""

import contextlib
import math
import signal
import threading
import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol, TypeVar

import jax

from jaxnn._backend import devices, tuning
from jaxnn._core.types import Unchecked
from jaxnn._training import progress_bar
from jaxnn._training.checkpoint import Checkpoint
from jaxnn._training.chunk import Amount, Chunk
from jaxnn._training.options import Options, StopTraining
from jaxnn._training.run import Run, counts_of
from jaxnn._training.training import Training

Result = TypeVar("Result", covariant=True)


class Outcome(Protocol[Result]):
    """How the user sees the runs."""

    def result(self, *, copy: bool = False) -> Result:
        """The result so far. With `copy`, it stays valid while training goes on."""

    def metrics(self, report: int) -> dict[str, Unchecked]:
        """Those of the report with this number, which is the latest."""


def train(trainings: Sequence[Training], options: Options, outcome: Outcome[Result]) -> Result:
    """Trains to the end, and returns the result. An error has the result so far as `.result`."""
    with contextlib.ExitStack() as stack:
        checkpoint = None
        if options.checkpoint is not None:
            checkpoint = Checkpoint(options.checkpoint, trainings, options)
            checkpoint.open(stack)  # It moves each run to where the checkpoint has it.
        bar = stack.enter_context(_progress_bar(trainings, options))
        host = _HostLoop(trainings, options, outcome, checkpoint, bar)
        try:
            with contextlib.suppress(StopTraining):
                host.run()
            host.save(wait=True)
        except (KeyboardInterrupt, Exception) as error:
            # With several processes, the others might not join in making a result.
            if not devices.spans_processes(host.mesh):
                with contextlib.suppress(Exception):  # The first error is the one to show.
                    vars(error)["result"] = outcome.result()
                    host.save(wait=True)
            raise
    return outcome.result()


class _Running(NamedTuple):
    """A chunk that the device may not have finished yet."""

    amount: Amount  # Its steps, rows and reports.
    run_before: Run


class _HostLoop:
    def __init__(
        self,
        trainings: Sequence[Training],
        options: Options,
        outcome: Outcome[object],
        checkpoint: Checkpoint | None,
        bar: Unchecked,
    ) -> None:
        self.trainings, self.options, self.outcome = trainings, options, outcome
        self.checkpoint, self.bar, self.mesh = checkpoint, bar, trainings[0].setup.placement.mesh
        self.schedule = trainings[0].setup.schedule
        self.chunks = {training: training.chunks() for training in trainings}
        # A finished run that is read from a checkpoint makes its irregular last report again: see
        # `_save_before`. The hooks have heard of that report already.
        reports, _, steps = counts_of(trainings[0].run)
        is_finished = steps == options.steps and reports == self.schedule.regular_reports
        self.calls_hooks = self.schedule.has_hooks and not is_finished
        self.running: _Running | None = None
        self.began = time.monotonic()  # When the work on the running chunk began.
        self.seconds, self.rows = 0.0, 0  # Of the steps since the last report.
        self.shown: dict[str, str] = {}  # In the progress bar, the latest value of each metric.

    def run(self) -> None:
        unfinished = [training for training in self.trainings if self._goes_on(training)]
        announced = self._reports_of_all(unfinished)
        while unfinished:
            training = min(unfinished, key=lambda training: training.history.length)
            self._train_until_a_report(training)
            if not self._goes_on(training):
                unfinished.remove(training)
            if (count := self._reports_of_all(unfinished)) > announced:
                announced = count
                self._announce(count - 1)
                if self.schedule.is_checkpoint_due(count):
                    self.save()

    def _train_until_a_report(self, training: Training) -> None:
        """Runs chunks until one has made reports, or the run has stopped."""
        self.began = time.monotonic()
        # The host prepares each chunk, reading from a loader say, while the device runs the last.
        for chunk in self.chunks[training]:
            self._wait_for_the_device(training)
            if training.has_stopped():
                return
            self._save_before(chunk, training)
            if chunk.validates:
                chunk = training.validation.attach(chunk, training.run)
            with _ctrl_c_delayed():
                self.running = _Running(chunk.amount, run_before=training.run)
                training.run, metrics = training.loop(training.run, chunk)
                if chunk.amount.reports:
                    self._wait_for_the_device(training)
                    training.add_to_history(chunk, metrics)
                    return
            if not self.options.prefetch:
                self._wait_for_the_device(training)

    def _wait_for_the_device(self, training: Training) -> None:
        """Waits for the chunk that is running, and fits the size of later ones to its speed."""
        if self.running is None:
            return
        (amount, run_before), self.running = self.running, None
        try:
            training.run.steps.block_until_ready()
        except jax.errors.JaxRuntimeError:  # A callback of the user's has raised, say.
            training.run = run_before
            raise
        if amount.steps:
            # Clocks differ, and every process must make the same chunks. The first one's decides.
            seconds = devices.gather_from_processes(time.monotonic() - self.began, self.mesh)[0]
            training.pace.steps = tuning.steps_per_call(amount.steps, seconds)
            self.seconds, self.rows = self.seconds + seconds, self.rows + amount.rows
            self.bar.update(amount.steps)
        self.began = time.monotonic()

    def _goes_on(self, training: Training) -> bool:
        return training.history.length < self.schedule.reports and not training.has_stopped()

    def _reports_of_all(self, unfinished: Sequence[Training]) -> int:
        """How many reports every training has made, leaving out those that have stopped early."""
        most = max(training.history.length for training in self.trainings)
        return min((training.history.length for training in unfinished), default=most)

    def _save_before(self, chunk: Chunk, training: Training) -> None:
        """Writes the checkpoint if it is time, or if the chunk is an irregular last report.

        With `steps=250` and `report_every=100`, the report at step 250 is irregular, since a longer
        run would not make it. The checkpoint leaves it out, so that it can go on as that run.
        """
        if chunk.amount.reports and training.history.length == self.schedule.regular_reports:
            self.save(wait=True)
            self.checkpoint = None  # No later write may add that report.
        elif self.checkpoint is not None and self.checkpoint.is_time_to_write():
            self.save()

    def save(self, *, wait: bool = False) -> None:
        if self.checkpoint is not None:
            self.checkpoint.write(wait=wait)
            self.began = time.monotonic()

    def _announce(self, report: int) -> None:
        """Shows a report in the progress bar, and hands it to the user's hooks."""
        if not self.calls_hooks and self.bar.disable:
            return
        metrics = self.outcome.metrics(report)
        if not self.bar.disable:
            scalars = {name: v for name, v in metrics.items() if isinstance(v, float)}
            self.shown |= {name: f"{v:.4g}" for name, v in scalars.items() if not math.isnan(v)}
            self.bar.set_postfix(self.shown, refresh=False)
        if self.calls_hooks:
            self._call_hooks(report, metrics | self._rates())

    def _rates(self) -> dict[str, float]:
        """Of the steps since the last report. The first report's include the time to compile."""
        if not self.schedule.times_steps:
            return {}
        setup, seconds = self.trainings[0].setup, self.seconds
        rate = self.rows / max(seconds, 1e-9)
        self.seconds, self.rows = 0.0, 0
        flops = rate * setup.plan.flops / setup.batch_size
        return {"seconds": seconds, "rows_per_second": rate, "flops_per_second": flops}

    def _call_hooks(self, report: int, metrics: dict[str, Unchecked]) -> None:
        on_report, on_epoch, stops = self.options.on_report, self.options.on_epoch, False
        # Every process must help to make the result, if one of them asks for it.
        is_wanted = any(devices.gather_from_processes(on_epoch is not None, self.mesh))
        result = self.outcome.result(copy=True) if is_wanted else None
        with devices.raise_in_all_processes(self.mesh):
            for hook, arguments in ((on_report, (report, metrics)), (on_epoch, (result,))):
                try:
                    if hook is not None:
                        hook(*arguments)
                except StopTraining:
                    stops = True
        if any(devices.gather_from_processes(stops, self.mesh)):
            raise StopTraining


@contextlib.contextmanager
def _ctrl_c_delayed() -> Iterator[None]:
    """Ctrl-C waits until the block ends, so that no donated run is lost. A second one does not."""
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return

    def note(*_: object) -> None:
        signal.signal(signal.SIGINT, signal.default_int_handler)

    signal.signal(signal.SIGINT, note)
    try:
        yield
    finally:
        was_interrupted = signal.signal(signal.SIGINT, signal.default_int_handler) is not note
    if was_interrupted:
        raise KeyboardInterrupt


def _progress_bar(trainings: Sequence[Training], options: Options) -> Unchecked:
    total, done = options.steps or 0, 0
    for training in trainings:
        (_, position, steps), each = counts_of(training.run), training.source.steps_per_epoch
        total += (options.epochs or 0) * each
        done += steps if options.steps else position.epoch * each + position.step
    is_shown = devices.is_first_process(trainings[0].setup.placement.mesh) and options.progress
    return progress_bar.bar(is_shown, total=total or None, initial=done, unit="step")
