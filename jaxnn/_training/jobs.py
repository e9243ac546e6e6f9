"""Runs that train together, and how far they have come."""

import time
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np

from jaxnn._backend import devices, tuning
from jaxnn._data import batches
from jaxnn._data.rows import Rows
from jaxnn._training import feeds, loop
from jaxnn._training.feeds import Feed, History, Position
from jaxnn._training.plan import Plan, Run
from jaxnn._training.setup import history_names


class Progress(NamedTuple):
    runs: Run
    position: Position


class Job:
    """A whole `fit`, or the runs of a sweep that share a model and a fold.

    Args:
        plan: What is fixed.
        start: The fresh runs.
        feed: Where their batches come from.
        train: The data, or a stream's first batch.
        validation: The held-out data, unless it is a stream too.
        indices: For a sweep, the numbers of the runs among all.
    """

    def __init__(
        self,
        plan: Plan,
        start: Run,
        feed: Feed,
        train: Rows,
        validation: Rows | None,
        indices: np.ndarray | None = None,
    ) -> None:
        self.plan, self.start, self.feed, self.indices = plan, start, feed, indices
        self.train, self.validation = train, validation
        self.count, self.budget, self._history = start.stopped.size, 1, History()
        self.resume(start, Position(0, 0), {})

    def resume(self, runs: Run, position: Position, history: History) -> None:
        """Moves runs to the devices. A sweep is filled up to divide evenly among them."""
        if self.plan.group and (
            extra := -self.count % (self.plan.group * devices.shares(self.plan.mesh))
        ):
            index = batches.slots(0, self.count + extra, self.count)[0]
            runs = jax.tree.map(lambda leaf: leaf[index], runs)
        self.now = Progress(feeds.place_runs(self.plan, runs), position)
        self._record(0, history)

    @property
    def has_stopped(self) -> bool:
        return bool(devices.to_host(self.now.runs.stopped).all())

    @property
    def has_diverged(self) -> bool:
        """A sweep goes on without its failed runs."""
        return self.plan.group is None and bool(devices.to_host(self.now.runs.failed))

    def is_before(self, epoch: int) -> bool:
        return self.now.position.epoch < epoch and not self.has_stopped and not self.has_diverged

    def advance(self, goal: int) -> int:
        """Makes one call toward the epoch `goal`, and returns its steps."""
        (runs, start), began = self.now, time.monotonic()
        left = (goal - start.epoch) * self.plan.steps - start.step if self.plan.steps else 2**30
        budget = min(self.budget, left)
        runs, position, taken, figures = self.feed.advance(runs, start, budget)
        self._record(
            start.epoch,
            {k: v[:, : self.count] if self.plan.group else v for k, v in figures.items()},
        )
        self.now = Progress(runs, position)
        # Clocks differ, and every process must make the same calls. The first one's decides.
        seconds = devices.gather(time.monotonic() - began, self.plan.mesh)[0]
        fitting = int(max(1, taken) * tuning.CALL_SECONDS / (seconds + 1e-9))
        self.budget = max(1, min(16 * self.budget, 2**30, fitting))
        return taken

    def _record(self, first: int, figures: History) -> None:
        for name, new in figures.items():
            known, end = self._history.get(name, np.array(new[:0])), first + len(new)
            if len(known) < end:  # Doubling keeps many short calls linear.
                known = np.concatenate([known, np.empty((2 * end, *new.shape[1:]), new.dtype)])
            known[first:end], self._history[name] = new, known

    def history(self, first: int = 0, end: int | None = None) -> History:
        end = self.now.position.epoch if end is None else min(end, self.now.position.epoch)
        return {name: figures[first:end] for name, figures in self._history.items()}

    def runs(self) -> Run:
        """The real runs, as ordinary arrays."""
        runs = devices.to_local(self.now.runs, self.plan.mesh)
        return (
            runs
            if runs.stopped.size == self.count
            else jax.tree.map(lambda a: a[: self.count], runs)
        )


def for_arrays(
    plan: Plan,
    start: Run,
    train: loop.Data,
    validation: Rows | None,
    indices: np.ndarray | None = None,
) -> Job:
    feed = (feeds.Gathered if plan.streamed else feeds.Resident)(plan, train, validation)
    return Job(plan, start, feed, train.rows, validation, indices)


def joint_history(jobs: Sequence[Job], validated: bool, first: int, end: int) -> History:
    """The figures of those epochs. A sweep has a run axis second, with NaN for a stopped run."""
    names = history_names(jobs[0].plan.task, jobs[0].plan.terms, validated)
    parts = [job.history(first, end) for job in jobs]
    if jobs[0].indices is None:
        return {name: np.array(parts[0].get(name, np.zeros(0, np.float32))) for name in names}
    history, runs = History(), sum(job.count for job in jobs)
    for name in names:
        like = next((part[name] for part in parts if name in part), np.zeros((0, 0), np.float32))
        history[name] = np.full((end - first, runs, *like.shape[2:]), np.nan, like.dtype)
        for job, part in zip(jobs, parts, strict=True):
            if name in part:
                history[name][: len(part[name]), job.indices] = part[name]
    return history
