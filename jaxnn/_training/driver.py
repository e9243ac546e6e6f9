"""The host's side of training: it paces the compiled calls, reports, and writes checkpoints."""

import sys
import time
from typing import Any

import jax
import numpy as np
from tqdm.auto import tqdm

from jaxnn import _devices, _tuning
from jaxnn._evaluation.data import Rows
from jaxnn._training import feeds, loop
from jaxnn._training.checkpoint import Checkpoint, History
from jaxnn._training.feeds import Position
from jaxnn._training.loop import Plan, Run
from jaxnn._training.setup import Schedule

_CHECKPOINT_SECONDS = 30


def train(
    plan: Plan, runs: Run, rows: Rows, validation: Rows | None, schedule: Schedule
) -> tuple[Run, History]:
    """Trains fresh runs to the end. In the history, the epoch axis is the first."""
    position, history, checkpoint = Position(0, 0), History(), None
    if schedule.checkpoint is not None:
        checkpoint = Checkpoint(schedule.checkpoint, plan, runs, rows, validation)
        runs, position, history = checkpoint.resume(runs, schedule.epochs)
    stack = _Stack(plan, runs.stopped.size)
    runs, parts = stack.spread(runs), [history] if history else []
    feed = (feeds.Streamed if plan.streamed else feeds.Resident)(plan, rows, validation)
    every, budget, saved_at = schedule.checkpoint_every, 1, time.monotonic()
    done = position.epoch >= schedule.epochs or _devices.to_host(runs.stopped).all()
    with _progress_bar(plan, schedule, position) as bar:
        while not done:
            goal = min(schedule.epochs, (position.epoch // every + 1) * every if every else 2**31)
            start, began = position, time.monotonic()
            left = (goal - start.epoch) * plan.steps - start.step
            runs, position, figures = feed.advance(runs, start, min(budget, left))
            taken = (position.epoch - start.epoch) * plan.steps + position.step - start.step
            if plan.group is None and _devices.to_host(runs.failed):
                raise _diverged(int(_devices.to_host(runs.epochs_run)))
            if position.epoch > start.epoch:
                parts.append(stack.trim(figures))
                _report(parts[-1], start.epoch, schedule, bar)
            bar.update(taken)
            now = time.monotonic()
            # Clocks differ, and every process must make the same calls. The first one's decides.
            clock = np.array([now - began, now - saved_at])
            seconds, unsaved = _devices.gather(clock, plan.mesh)[0]
            budget = max(
                1, min(16 * budget, 2**30, int(taken * _tuning.CALL_SECONDS / (seconds + 1e-9)))
            )
            done = position.epoch >= schedule.epochs or _devices.to_host(runs.stopped).all()
            due = position.epoch == goal if every else unsaved >= _CHECKPOINT_SECONDS
            if checkpoint and (done or due):
                parts = [_joined(parts)] if parts else []
                checkpoint.write(stack.checked(runs, position), position, _joined(parts))
                saved_at = time.monotonic()
    history = _joined(parts)
    order = ["loss", *(f"val_{name}" for name in plan.task.names if validation)]
    return stack.checked(runs, position), {name: history[name] for name in order}


class _Stack:
    """Moves runs to the devices and back. A sweep is filled up to divide evenly among them."""

    def __init__(self, plan: Plan, count: int) -> None:
        self.plan, self.count = plan, count
        self.size = count
        if plan.group is not None:
            self.size += -count % (plan.group * _devices.shares(plan.mesh))

    def spread(self, runs: Run) -> Run:
        if self.size != self.count:
            index = np.minimum(np.arange(self.size), self.count - 1)
            runs = jax.tree.map(lambda leaf: leaf[index], runs)
        # The loop overwrites its input, so no leaf may share memory with another or the caller's.
        return feeds.place_runs(self.plan, _copy(runs))

    def trim(self, figures: History) -> History:
        return {k: v[:, : self.count] for k, v in figures.items()} if self.plan.group else figures

    def checked(self, runs: Run, position: Position) -> Run:
        """The real runs as ordinary arrays. A single run that has diverged raises."""
        runs = _devices.to_local(loop.fail_if_broken(runs), self.plan.mesh)
        if self.plan.group is None and runs.failed:
            raise _diverged(position.epoch - (position.step == 0))
        if self.size == self.count:
            return runs
        return jax.tree.map(lambda leaf: leaf[: self.count], runs)


@jax.jit
def _copy(runs: Run) -> Run:
    return jax.tree.map(lambda leaf: leaf.copy(), runs)


def _diverged(epoch: int) -> FloatingPointError:
    return FloatingPointError(
        f"training diverged in epoch {epoch} (counting from 0): the loss or the params are not "
        "finite. Lower the learning rate, standardize the features or clip the gradients."
    )


def _joined(parts: list[History]) -> History:
    names = parts[0] if parts else ()
    return {name: np.concatenate([part[name] for part in parts]) for name in names}


def _progress_bar(plan: Plan, schedule: Schedule, position: Position) -> Any:
    shown = schedule.progress
    if shown is None:
        shown = "ipykernel" in sys.modules or bool(sys.stderr and sys.stderr.isatty())
    if _devices.spans_processes(plan.mesh) and jax.process_index() > 0:
        shown = False
    done = position.epoch * plan.steps + position.step
    return tqdm(total=schedule.epochs * plan.steps, initial=done, unit="step", disable=not shown)


def _report(figures: History, first_epoch: int, schedule: Schedule, bar: Any) -> None:
    scalars = {name: values[-1] for name, values in figures.items() if values.ndim == 1}
    bar.set_postfix({name: f"{value:.4g}" for name, value in scalars.items()}, refresh=False)
    if schedule.on_report is not None:
        for i in range(len(figures["loss"])):
            one = {k: float(v[i]) if v.ndim == 1 else v[i].copy() for k, v in figures.items()}
            schedule.on_report(first_epoch + i, one)
