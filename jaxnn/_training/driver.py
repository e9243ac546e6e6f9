"""The host's side of training: it paces the compiled calls, reports, and writes checkpoints."""

import contextlib
import time
from collections.abc import Callable, Sequence
from typing import TypeVar

import jax

from jaxnn._backend import devices
from jaxnn._core.types import Unchecked
from jaxnn._training import progress
from jaxnn._training.checkpoint import Checkpoint
from jaxnn._training.jobs import Job, Progress, joint_history
from jaxnn._training.options import Options, StopTraining

_CHECKPOINT_SECONDS = 30
Result = TypeVar("Result")


class _Diverged(Exception):
    pass


def train(jobs: Sequence[Job], options: Options, finish: Callable[[], Result]) -> Result:
    """Trains the jobs to the end, and returns `finish()`. An error has that as its `.result`."""
    with contextlib.ExitStack() as stack:
        checkpoint = None
        if options.checkpoint is not None:
            checkpoint = Checkpoint(options.checkpoint, jobs, options)
            checkpoint.open(stack)
        rounds = _Rounds(
            jobs, options, checkpoint, stack.enter_context(_progress_bar(jobs, options))
        )
        try:
            rounds.run()
        except StopTraining:
            rounds.rewind()
            rounds.save()
        except _Diverged as seen:
            epoch = min(seen.args[0], options.epochs - 1)
            error: Unchecked = FloatingPointError(
                f"training diverged in epoch {epoch} (counting from 0): a loss, the "
                "monitored figure or the params are not finite. Lower the learning rate, "
                "standardize the features or clip the gradients. This error's .result is the run "
                "up to its last finite epoch."
            )
            error.result = finish()
            raise error from None
        except (KeyboardInterrupt, Exception) as cause:
            if not devices.spans_processes(jobs[0].plan.mesh):  # The others would not join in.
                rounds.rewind()
                vars(cause)["result"] = finish()
                if isinstance(cause, KeyboardInterrupt):
                    rounds.save()
            raise
    return finish()


class _Rounds:
    """Takes all jobs to the same epoch, reports, and goes on.

    A round may hold many epochs. To end within one, the jobs go back to its start and take the
    same steps again, which give the same bits.
    """

    def __init__(
        self, jobs: Sequence[Job], options: Options, checkpoint: Checkpoint | None, bar: Unchecked
    ) -> None:
        self.jobs, self.options, self.checkpoint, self.bar = jobs, options, checkpoint, bar
        going = [job.now.position.epoch for job in jobs if not job.has_stopped]
        self.epoch = min(going, default=options.epochs)  # How many are whole, finite and reported.
        self.kept, self.saved_at = [job.now for job in jobs], time.monotonic()

    def run(self) -> None:
        epochs, every = self.options.epochs, self.options.checkpoint_every
        while going := [job for job in self.jobs if job.is_before(epochs)]:
            span = max(
                1, min(job.budget // job.plan.steps if job.plan.steps else 1 for job in going)
            )
            goal = min(
                epochs, self.epoch + span, (self.epoch // every + 1) * every if every else epochs
            )
            for job in going:
                while job.is_before(goal):
                    self.bar.update(job.advance(goal))
                    if job.is_before(goal) and self._is_time_to_save():
                        self.save()
            if self.jobs[0].has_diverged:
                seen = int(devices.to_host(self.jobs[0].now.runs.epochs_run))
                self._report(self._back_to_finite(self.jobs[0], seen))
                raise _Diverged(seen)
            self._report(min(goal, max(job.now.position.epoch for job in self.jobs)))
            self.kept = [job.now for job in self.jobs]
            done = not any(job.is_before(epochs) for job in self.jobs)
            if done or (every and self.epoch % every == 0) or self._is_time_to_save():
                self.save()

    def _is_time_to_save(self) -> bool:
        if self.checkpoint is None or self.options.checkpoint_every:
            return False
        unsaved = devices.gather(time.monotonic() - self.saved_at, self.jobs[0].plan.mesh)[0]
        return bool(unsaved >= _CHECKPOINT_SECONDS)

    def save(self) -> None:
        if self.checkpoint is not None:
            self.checkpoint.write()
            self.saved_at = time.monotonic()

    def rewind(self) -> None:
        """Puts the jobs at the end of the last epoch that was reported."""
        for job, kept in zip(self.jobs, self.kept, strict=True):
            _go_to(job, kept, self.epoch)

    def _back_to_finite(self, job: Job, epoch: int) -> int:
        epoch -= job.now.position == (epoch, 0)  # Its last step broke the params.
        while job.has_diverged:
            _go_to(job, self.kept[0], epoch)
            if epoch <= self.epoch:
                break
            epoch -= job.has_diverged
        return epoch

    def _report(self, end: int) -> None:
        first, on_report = self.epoch, self.options.on_report
        if end > first and (on_report is not None or not self.bar.disable):
            figures = joint_history(self.jobs, self.options.validation is not None, first, end)
            scalars = {name: f"{own[-1]:.4g}" for name, own in figures.items() if own.ndim == 1}
            if not self.bar.disable:
                self.bar.set_postfix(scalars, refresh=False)
            for i in range(end - first):
                self.epoch = first + i + 1
                one = {k: float(v[i]) if v.ndim == 1 else v[i].copy() for k, v in figures.items()}
                if on_report is not None:
                    on_report(first + i, one)
        self.epoch = max(first, end)


def _go_to(job: Job, earlier: Progress, epoch: int) -> None:
    if job.now.position != (epoch, 0) or job.has_diverged:
        job.now = earlier
        while job.is_before(epoch):
            job.advance(epoch)


def _progress_bar(jobs: Sequence[Job], options: Options) -> Unchecked:
    shown = options.progress
    if devices.spans_processes(jobs[0].plan.mesh) and jax.process_index() > 0:
        shown = False
    steps = [job.plan.steps or options.steps_per_epoch or 0 for job in jobs]
    positions = (job.now.position for job in jobs)
    done = sum(at.epoch * count + at.step for at, count in zip(positions, steps, strict=True))
    return progress.bar(shown, total=options.epochs * sum(steps) or None, initial=done, unit="step")
