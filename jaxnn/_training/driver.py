"""The host's side of training: it paces the compiled calls, reports, and writes checkpoints."""

import contextlib
import time
from collections.abc import Callable, Sequence
from typing import TypeVar

import jax

from jaxnn._backend import devices
from jaxnn._core.types import Unchecked
from jaxnn._training import progress_bar
from jaxnn._training.checkpoint import Checkpoint
from jaxnn._training.options import Options, StopTraining
from jaxnn._training.results import joint_history
from jaxnn._training.trainer import Trainer

_CHECKPOINT_SECONDS = 30
Result = TypeVar("Result")


class _Diverged(Exception):
    """Its argument is the epoch in which that showed."""


def train(trainers: Sequence[Trainer], options: Options, result: Callable[..., Result]) -> Result:
    """Trains to the end, and returns `result()`. An error has that as its `.result`.

    `result(copy=True)` must stay valid while training goes on.
    """
    with contextlib.ExitStack() as stack:
        checkpoint = None
        if options.checkpoint is not None:
            checkpoint = Checkpoint(options.checkpoint, trainers, options)
            checkpoint.open(stack)
        bar = stack.enter_context(_progress_bar(trainers, options))
        driver = _Driver(trainers, options, checkpoint, bar, result)
        try:
            driver.run()
        except StopTraining:
            driver.save()
        except _Diverged as diverged:
            epoch = min(diverged.args[0], options.epochs - 1)
            error: Unchecked = FloatingPointError(
                f"training diverged in epoch {epoch} (counting from 0): a loss, the "
                "monitored figure or the params are not finite. Lower the learning rate, "
                "standardize the features or clip the gradients. This error's .result is the run "
                "up to its last finite epoch."
            )
            error.result = result()
            raise error from None
        except (KeyboardInterrupt, Exception) as cause:
            if not devices.spans_processes(driver.mesh):  # The others might not join in.
                for trainer in trainers:
                    trainer.go_back()
                vars(cause)["result"] = result()
                with contextlib.suppress(OSError):  # The first error is the one to show.
                    driver.save()
            raise
    return result()


class _Driver:
    """Trains in rounds: all trainers go to the same epoch, which is then reported.

    Where the user's code hears of each epoch, a round is one epoch. So whatever ends training,
    the result is the very state that was reported last.
    """

    def __init__(
        self,
        trainers: Sequence[Trainer],
        options: Options,
        checkpoint: Checkpoint | None,
        bar: Unchecked,
        result: Callable[..., object],
    ) -> None:
        self.trainers, self.options, self.checkpoint = trainers, options, checkpoint
        self.bar, self.result, self.mesh = bar, result, trainers[0].config.mesh
        going = [trainer.position.epoch for trainer in trainers if not trainer.has_stopped]
        self.epoch = min(going, default=options.epochs)  # How many are whole, finite and reported.
        self.has_listeners = any(
            devices.gather(bool(options.on_report or options.on_epoch), self.mesh)
        )
        self.saved_at = time.monotonic()

    def run(self) -> None:
        epochs, every = self.options.epochs, self.options.checkpoint_every
        while going := [trainer for trainer in self.trainers if trainer.is_before(epochs)]:
            goal = self._next_goal(going)
            for trainer in going:
                while trainer.is_before(goal):
                    self.bar.update(trainer.advance(goal))
                    if trainer.is_before(goal) and self._is_time_to_save():
                        self.save()
            if self.trainers[0].has_diverged:
                raise _Diverged(self._back_to_finite(self.trainers[0]))
            for trainer in self.trainers:
                trainer.mark()
            self._report(min(goal, max(trainer.position.epoch for trainer in self.trainers)))
            is_done = not any(trainer.is_before(epochs) for trainer in self.trainers)
            if is_done or (every and self.epoch % every == 0) or self._is_time_to_save():
                self.save()

    def _next_goal(self, going: Sequence[Trainer]) -> int:
        """As many epochs ahead as fit in a call, but not past a report or a checkpoint."""
        fitting = min(t.budget // t.config.steps if t.config.steps else 1 for t in going)
        goal = min(self.options.epochs, self.epoch + (1 if self.has_listeners else max(1, fitting)))
        if every := self.options.checkpoint_every:
            goal = min(goal, (self.epoch // every + 1) * every)
        return goal

    def _is_time_to_save(self) -> bool:
        if self.checkpoint is None or self.options.checkpoint_every:
            return False
        unsaved = devices.gather(time.monotonic() - self.saved_at, self.mesh)[0]
        return bool(unsaved >= _CHECKPOINT_SECONDS)

    def save(self) -> None:
        if self.checkpoint is not None:
            self.checkpoint.write()
            self.saved_at = time.monotonic()

    def _back_to_finite(self, trainer: Trainer) -> int:
        """Leaves the trainer at its last finite epoch, and returns the epoch that failed.

        If that lies within the round, its epochs are taken again. Nobody has heard of them yet, so
        it does no harm if their bits differ.
        """
        failed_in = goal = int(devices.to_host(trainer.carry.epochs_run))
        if trainer.position == (goal, 0):  # The last step of the epoch before broke the params.
            goal -= 1
        while True:
            trainer.go_back()
            while trainer.is_before(goal):
                trainer.advance(goal)
            if not trainer.has_diverged or goal <= self.epoch:
                return failed_in
            goal -= 1

    def _report(self, end: int) -> None:
        if end <= self.epoch:
            return
        self.epoch = end
        if not self.has_listeners and self.bar.disable:
            return
        history = joint_history(self.trainers, end - 1, end)
        figures = {name: v[0].copy() if v.ndim > 1 else float(v[0]) for name, v in history.items()}
        if not self.bar.disable:
            scalars = {name: f"{v:.4g}" for name, v in figures.items() if isinstance(v, float)}
            self.bar.set_postfix(scalars, refresh=False)
        if self.has_listeners:
            self._tell_listeners(end - 1, figures)

    def _tell_listeners(self, epoch: int, figures: dict[str, Unchecked]) -> None:
        on_report, on_epoch, stops = self.options.on_report, self.options.on_epoch, False
        # Every process must help to make the result, if one of them asks for it.
        result = self.result(copy=True) if any(devices.gather(bool(on_epoch), self.mesh)) else None
        with devices.failing_together(self.mesh):
            for listener, arguments in ((on_report, (epoch, figures)), (on_epoch, (result,))):
                try:
                    if listener is not None:
                        listener(*arguments)
                except StopTraining:
                    stops = True
        if any(devices.gather(stops, self.mesh)):
            raise StopTraining


def _progress_bar(trainers: Sequence[Trainer], options: Options) -> Unchecked:
    is_first = not devices.spans_processes(trainers[0].config.mesh) or jax.process_index() == 0
    steps = [trainer.config.steps or options.steps_per_epoch or 0 for trainer in trainers]
    positions = (trainer.position for trainer in trainers)
    done = sum(at.epoch * count + at.step for at, count in zip(positions, steps, strict=True))
    total = options.epochs * sum(steps) or None
    return progress_bar.bar(is_first and options.progress, total=total, initial=done, unit="step")
