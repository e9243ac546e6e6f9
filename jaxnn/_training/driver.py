"""The host's side of training: it paces the compiled calls, reports, and writes checkpoints."""

import contextlib
import math
import time
from collections.abc import Callable, Sequence
from typing import TypeVar

from jaxnn._backend import devices
from jaxnn._core.types import Unchecked
from jaxnn._training import divergence, progress_bar
from jaxnn._training.checkpoint import Checkpoint
from jaxnn._training.options import Options, StopTraining
from jaxnn._training.results import joint_history
from jaxnn._training.trainer import Trainer

_CHECKPOINT_SECONDS = 30
Result = TypeVar("Result")


class _Diverged(Exception):
    """Its argument is the entry in which that showed."""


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
        except _Diverged as diverged:
            entry = min(diverged.args[0], options.entries - 1)
            error: Unchecked = FloatingPointError(divergence.explained(trainers[0], entry))
            error.result = result()
            raise error from None
        except (KeyboardInterrupt, Exception) as cause:
            if not devices.spans_processes(driver.mesh):  # The others might not join in.
                for trainer in trainers:
                    trainer.recover()
                vars(cause)["result"] = result()
                with contextlib.suppress(OSError):  # The first error is the one to show.
                    driver.save(wait=True)
            raise
    return result()


class _Driver:
    """Trains in rounds: all trainers go to the same entry of the history, which is then reported.

    Where the user's code hears of each entry, a round is one entry. So whatever ends training,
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
        going = [trainer.reached.entries for trainer in trainers if not trainer.has_stopped]
        self.entries = min(going, default=options.entries)  # The whole, finite and reported ones.
        self.has_listeners = any(
            devices.gather(bool(options.on_report or options.on_epoch), self.mesh)
        )
        # A finished run makes its odd last entry again, but has reported it before.
        self.has_listeners &= not trainers[0].is_at_an_odd_end
        self.save_at = time.monotonic() + _CHECKPOINT_SECONDS
        self.shown: dict[str, str] = {}  # In the bar, the latest of each figure.

    def run(self) -> None:
        with contextlib.suppress(StopTraining):
            while going := [t for t in self.trainers if t.is_before(self.options.entries)]:
                self._round(going)
        self.save(wait=True)

    def _round(self, going: Sequence[Trainer]) -> None:
        goal = self._next_goal(going)
        for trainer in going:
            while trainer.is_before(goal):
                self.bar.update(trainer.advance(goal))
                if trainer.is_before(goal) and (
                    trainer.is_at_an_odd_end or self._is_time_to_save()
                ):
                    self.save()
        if self.trainers[0].has_diverged:
            raise _Diverged(self._back_to_finite(self.trainers[0]))
        for trainer in self.trainers:
            trainer.mark()
        self._report(min(goal, max(trainer.reached.entries for trainer in self.trainers)))
        every = self._entries_a_checkpoint
        if (every and self.entries % every == 0) or self._is_time_to_save():
            self.save()

    @property
    def _entries_a_checkpoint(self) -> int:
        return (self.options.checkpoint_every or 0) // self.options.entry_length

    def _next_goal(self, going: Sequence[Trainer]) -> int:
        """As many epochs ahead as fit in a call, but not past a report or a checkpoint."""
        fitting = min(t.budget // t.config.steps if t.config.steps else 1 for t in going)
        ahead = 1 if self.has_listeners or self.options.steps else max(1, fitting)
        goal = min(self.options.entries, self.entries + ahead)
        if every := self._entries_a_checkpoint:
            goal = min(goal, (self.entries // every + 1) * every)
        return goal

    def _is_time_to_save(self) -> bool:
        if self.checkpoint is None or self.options.checkpoint_every:
            return False
        is_time = time.monotonic() >= self.save_at and not self.checkpoint.store.is_writing()
        return bool(devices.gather(is_time, self.mesh)[0])

    def save(self, *, wait: bool = False) -> None:
        if self.checkpoint is not None:
            began = time.monotonic()
            self.checkpoint.write(wait=wait)
            # Slow writes become rarer, so that training waits for them a twentieth of its time.
            scale = max(1.0, (time.monotonic() - began) / 1.5)
            self.save_at = time.monotonic() + _CHECKPOINT_SECONDS * scale

    def _back_to_finite(self, trainer: Trainer) -> int:
        """Leaves the trainer at its last finite entry, and returns the entry that failed.

        If that lies beyond the mark, the steps up to it are taken again, which a loader does not
        allow. Nobody hears of them, so it does no harm if their bits differ.
        """
        failed_in = goal = int(devices.to_host(trainer.carry.epochs_run))
        if not self.options.steps and trainer.reached.position == (goal, 0):
            goal -= 1  # The last step of the epoch before broke the params.
        while True:
            trainer.go_back()
            while trainer.is_before(goal) and not trainer.loader:
                trainer.advance(goal)
            if not trainer.has_diverged or goal <= self.entries:
                return failed_in
            goal -= 1

    def _report(self, end: int) -> None:
        if end <= self.entries:
            return
        self.entries = end
        if not self.has_listeners and self.bar.disable:
            return
        history = joint_history(self.trainers, end - 1, end)
        figures = {name: v[0].copy() if v.ndim > 1 else v[0].item() for name, v in history.items()}
        if not self.bar.disable:
            scalars = {name: v for name, v in figures.items() if isinstance(v, float)}
            self.shown |= {name: f"{v:.4g}" for name, v in scalars.items() if not math.isnan(v)}
            self.bar.set_postfix(self.shown, refresh=False)
        if self.has_listeners:
            self._tell_listeners(end - 1, figures | self._rates())

    def _rates(self) -> dict[str, float]:
        """Of the steps since the last report. The first includes the time to compile."""
        trainer, setup = self.trainers[0], self.trainers[0].setup
        if not (self.options.steps and self.options.on_report):
            return {}
        seconds, rate = trainer.seconds, trainer.rows / max(trainer.seconds, 1e-9)
        trainer.seconds, trainer.rows = 0.0, 0
        batch = trainer.config.batch or trainer.train.size  # That of the plan.
        flops = rate * setup.plan.flops / batch
        return {"seconds": seconds, "rows_per_second": rate, "flops_per_second": flops}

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
    is_first = devices.is_first_process(trainers[0].config.mesh)
    steps = [trainer.config.steps or options.steps_per_epoch or 0 for trainer in trainers]
    positions = (trainer.reached.position for trainer in trainers)
    done = sum(at.epoch * count + at.step for at, count in zip(positions, steps, strict=True))
    total = options.steps or options.entries * sum(steps) or None
    done = trainers[0].reached.steps if options.steps else done
    return progress_bar.bar(is_first and options.progress, total=total, initial=done, unit="step")
