"""The host's hold on one compiled loop: its carry, how far it has come, and its history."""

import time
from collections.abc import Callable

import jax
import numpy as np

from jaxnn._backend import devices, layouts, programs, tuning
from jaxnn._core.types import Array, Params, State
from jaxnn._data import batches
from jaxnn._data.rows import Rows
from jaxnn._training import feeds, snapshots
from jaxnn._training.carry import Carry, LoopConfig, new_carry, with_frozen, without_frozen
from jaxnn._training.feeds import Feed, History, Position
from jaxnn._training.setup import Setup


@programs.kept(12)
def _new_carry(
    config: LoopConfig, start: Params, state: State, key: Array, frozen_params: Params
) -> Carry:
    return config.sharded(without_frozen(new_carry(config, start, state, key, {}), frozen_params))


class Trainer:
    """A whole `fit`, or the runs of a sweep that share a model and a fold.

    Args:
        config: What is fixed in the loop.
        setup: The model, the start and the options.
        feed: Where the batches come from.
        train: The data, or a loader's first batch.
        validation: The held-out data, unless it comes from a loader too.
        make_runs: For a sweep, the function that makes the first carry of its runs.
        run_numbers: For a sweep, the numbers of these runs among all.
    """

    def __init__(
        self,
        config: LoopConfig,
        setup: Setup,
        feed: Feed,
        train: Rows,
        validation: Rows | None,
        make_runs: Callable[[], Carry] | None = None,
        run_numbers: np.ndarray | None = None,
    ) -> None:
        self.config, self.setup, self.feed = config, setup, feed
        self.train, self.validation, self.run_numbers = train, validation, run_numbers
        self.constants = setup.constants(config, train)
        self.frozen_params = self.constants.frozen_params  # As the user has them.
        self.constants = layouts.place(self.constants, config.layout, config.mesh)
        self.budget = 1  # The steps in a call. It grows until a call lasts long enough.
        self._history = History()
        self._marked: Carry | None = None
        self._snapshot: Callable[[], Carry] | None = None
        make_carry = make_runs or self._single_run
        self.resume(make_carry(), Position(0, 0), {})
        self.first_state = jax.tree.map(np.array, self._real_runs(self.carry.train_state.state))
        self.first_step = np.array(self._real_runs(self.carry.train_state.step))
        if config.is_large:  # The start is still there, so the first epoch needs no snapshot.
            self._snapshot = lambda: self._placed(make_carry())

    def _single_run(self) -> Carry:
        setup = self.setup
        arguments = setup.start, setup.trained.state, setup.options.key, self.frozen_params
        return _new_carry(self.config)(*layouts.place(arguments, setup.layout, self.config.mesh))

    def resume(self, carry: Carry, position: Position, history: History) -> None:
        """Takes up a carry that lacks the frozen params."""
        self.carry, self.position = self._placed(carry), position
        self._record(0, history)
        self.mark()

    def _placed(self, carry: Carry) -> Carry:
        """A sweep is filled up with copies of a run, to divide evenly into groups and devices."""
        config = self.config
        if config.group:
            count = carry.stopped.size
            unit = config.group * (devices.shares(config.mesh) if config.splits_runs else 1)
            if count % unit:
                index = batches.slots(0, count + -count % unit, count)[0]
                carry = jax.tree.map(lambda leaf: leaf[index], carry)
        return feeds.place_runs(config, carry)

    def mark(self) -> None:
        """Makes the present the point that `go_back` returns to."""
        self._marked_position, self._marked = self.position, self.carry
        self._snapshot = None

    def go_back(self) -> None:
        self.position = self._marked_position
        if self._marked is not None:
            self.carry = self._marked
        elif self._snapshot is not None:
            del self.carry  # So that two are never held at once.
            self.carry = self._snapshot()
            self._marked = self.carry

    def advance(self, goal: int) -> int:
        """Makes one call toward the epoch `goal`, and returns its steps."""
        if self.config.is_large and self._marked is not None:
            self._snapshot = self._snapshot or snapshots.saved(self._marked)
            self._marked = None
        start, began, steps = self.position, time.monotonic(), self.config.steps
        left = (goal - start.epoch) * steps - start.step if steps else self.budget
        call = self.feed.advance(self.carry, self.constants, start, min(self.budget, left))
        self.carry, self.position = call.carry, call.position
        if self.config.group:
            self._record(start.epoch, {k: v[:, : self.runs] for k, v in call.history.items()})
        else:
            self._record(start.epoch, call.history)
        # Clocks differ, and every process must make the same calls. The first one's decides.
        seconds = devices.gather(time.monotonic() - began, self.config.mesh)[0]
        fitting = int(max(1, call.steps) * tuning.CALL_SECONDS / (seconds + 1e-9))
        self.budget = max(1, min(16 * self.budget, 2**30, fitting))
        return call.steps

    @property
    def runs(self) -> int:
        return 1 if self.run_numbers is None else len(self.run_numbers)

    @property
    def has_stopped(self) -> bool:
        return bool(devices.to_host(self.carry.stopped).all())

    @property
    def has_diverged(self) -> bool:
        """A sweep goes on without its failed runs."""
        return self.config.group is None and bool(devices.to_host(self.carry.failed))

    def is_before(self, epoch: int) -> bool:
        return self.position.epoch < epoch and not self.has_stopped and not self.has_diverged

    def _record(self, first: int, figures: History) -> None:
        for name, new in figures.items():
            known, end = self._history.get(name, np.array(new[:0])), first + len(new)
            if len(known) < end:  # Doubling keeps many short calls linear.
                known = np.concatenate([known, np.empty((2 * end, *new.shape[1:]), new.dtype)])
            known[first:end], self._history[name] = new, known

    def history(self, first: int = 0, end: int | None = None) -> History:
        end = self.position.epoch if end is None else min(end, self.position.epoch)
        return {name: figures[first:end] for name, figures in self._history.items()}

    def _real_runs(self, tree: Params) -> Params:
        """Without a sweep's filler, as ordinary arrays unless the params are sharded."""
        if self.config.layout is None:
            tree = devices.to_local(tree, self.config.mesh)
        is_filled = self.carry.stopped.size != self.runs
        return jax.tree.map(lambda leaf: leaf[: self.runs], tree) if is_filled else tree

    def whole_carry(self, *, copy: bool = False) -> Carry:
        """The real runs with all their params. It is valid until the next call, or as a `copy`."""
        carry = self._real_runs(self.carry)
        if copy and self.config.is_large:
            carry = jax.tree.map(lambda leaf: leaf.copy(), carry)
        frozen = self.constants.frozen_params if self.config.layout else self.frozen_params
        return with_frozen(carry, frozen)
