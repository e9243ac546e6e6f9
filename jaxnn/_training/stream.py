"""The feed of `fit_batches`: one compiled call for each of the user's batches."""

import collections
import itertools
from collections.abc import Iterable, Iterator

import jax
import numpy as np

from jaxnn._backend import devices
from jaxnn._core.errors import naming
from jaxnn._core.types import Optimizer, Unchecked
from jaxnn._core.weights import shifted
from jaxnn._data import batches
from jaxnn._data.rows import Rows
from jaxnn._layers.structure import promises
from jaxnn._scoring import totals
from jaxnn._scoring.arrays import tally_rows
from jaxnn._scoring.model_traces import Trained
from jaxnn._scoring.stream import tally_batches, with_common_length
from jaxnn._scoring.task import Task
from jaxnn._training import feeds, loop, setup, sources
from jaxnn._training.feeds import History, Position
from jaxnn._training.options import Options
from jaxnn._training.plan import Plan, Run
from jaxnn._training.sources import Source


class Stream:
    def __init__(
        self, task: Task, trained: Trained, source: Source, optimizer: Optimizer, options: Options
    ) -> None:
        finite = not setup.skips_bad_steps(optimizer, trained.params)
        self.task, self.trained, self.source, self.options = task, trained, source, options
        self.finite, self.at, self.coming = finite, Position(0, 0), source.epoch(0)
        self.first = next(self.coming)
        self.trained = trained = setup.with_version(task, trained, self.first, options)
        self.coming = itertools.chain([self.first], self.coming)
        self.exponent: int | None = None  # The weights' scale, which the first live batch sets.
        self.held_out = options.validation
        if sources.is_one_batch(self.held_out):
            self.held_out = setup.admit_validation(task, trained, self.held_out)
        elif isinstance(self.held_out, Iterator) and options.epochs > 1:
            raise ValueError(
                "validation is an iterator, but each epoch needs all of it. Pass a list."
            )
        elif self.held_out is not None:
            sources.require_batches("validation", self.held_out)
        with naming("in batch 0"):
            given = setup.as_trained_on(self.first, options)
            setup.admit(task, trained, self.first, given, finite=finite)
        held_out = self.held_out if isinstance(self.held_out, Rows) else None
        self.plan = setup.make_plan(
            task, trained, given, optimizer, options, rows=0, streamed=True, validation=held_out
        )

    def advance(
        self, runs: Run, start: Position, budget: int
    ) -> tuple[Run, Position, int, History]:
        self._skip_to(start)
        plan, taken = self.plan, 0
        for rows in itertools.islice(self.coming, budget):
            with naming(f"in batch {start.step + taken} of epoch {start.epoch}"):
                runs = loop.single_step(plan)(runs, self._prepared(plan, rows))
            taken += 1
        if taken == budget:
            self.at = Position(start.epoch, start.step + taken)
            return jax.block_until_ready(loop.checked(runs)), self.at, taken, {}
        runs, history = feeds.closed(plan, runs, self._validated(plan, runs, start.epoch))
        self._begin(start.epoch + 1)
        return runs, self.at, taken, history

    def _begin(self, epoch: int) -> None:
        self.at, self.coming = Position(epoch, 0), self.source.epoch(epoch)

    def _skip_to(self, position: Position) -> None:
        """After a checkpoint, draws what the earlier process drew, so that the source agrees."""
        if sources.is_function(self.source.batches) and self.at.epoch < position.epoch:
            self._begin(position.epoch)
        while self.at.epoch < position.epoch:
            collections.deque(self.coming, maxlen=0)
            if not isinstance(self.held_out, Rows | None):  # It may share the source's generator.
                collections.deque(self._held_out(self.at.epoch), maxlen=0)
            self._begin(self.at.epoch + 1)
        collections.deque(itertools.islice(self.coming, position.step - self.at.step), maxlen=0)

    def _prepared(self, plan: Plan, rows: Rows) -> Rows:
        rows = self._at_one_scale(rows)
        if plan.fills:
            rows = with_common_length(self.task, self.trained, rows, self.first)
            size = devices.round_up(batches.bucket(rows.size, self.first.size), plan.mesh)
            rows = batches.filled(rows, size)
        setup.admit(
            self.task,
            self.trained,
            rows,
            setup.as_trained_on(rows, self.options),
            finite=self.finite,
        )
        if plan.mesh is None:
            return rows.ready()
        spec = devices.WHOLE if rows.size % devices.shares(plan.mesh) else devices.SPLIT
        return devices.place(rows.ready(), plan.mesh, spec)

    def _at_one_scale(self, rows: Rows) -> Rows:
        own = int(rows.exponent or 0)
        if self.exponent is None and (rows.weights is None or np.any(rows.weights)):
            self.exponent = own
        if self.exponent in (own, None):
            return rows
        weights = (
            np.ones(rows.size) if rows.weights is None else np.asarray(rows.weights, np.float64)
        )
        return rows._replace(weights=shifted(weights, (self.exponent or 0) - own))

    def _held_out(self, epoch: int) -> Iterable[Unchecked]:
        return self.held_out(epoch) if sources.is_function(self.held_out) else self.held_out

    def _validated(self, plan: Plan, runs: Run, epoch: int) -> totals.Total | None:
        if self.held_out is None:
            return None
        trained, tiling = loop.streamed_params(plan)(runs), plan.tiling
        with naming("in validation"):
            if isinstance(self.held_out, Rows):
                if not self.task.loss_is_rowwise and not promises(self.task.body).mixes_rows:
                    tiling = tiling.in_batches_of(self.first.size)
                return tally_rows(self.task, tiling, trained, self.held_out)
            if (total := tally_batches(self.task, tiling, trained, self._held_out(epoch))) is None:
                raise ValueError("the batches hold no rows, or are used up.")
        return total
