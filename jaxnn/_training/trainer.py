"""The host's hold on one compiled loop: its carry, how far it has come, and its history."""

import contextlib
import time
from collections.abc import Callable

import jax
import numpy as np

from jaxnn._backend import devices, layouts, programs, tuning
from jaxnn._core.types import Array, Json, Params, State
from jaxnn._data import batches
from jaxnn._data.rows import Rows
from jaxnn._files.formats import JobRecord
from jaxnn._training import feeds, optimizers, snapshots
from jaxnn._training.carry import Carry, LoopConfig, new_carry, with_frozen, without_frozen
from jaxnn._training.feeds import Feed, History, Position, Reached
from jaxnn._training.loaders import LoaderBlocks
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
        self._snapshot: tuple[Reached, Callable[[], Carry]] | None
        self.seconds, self.rows = 0.0, 0  # Of the steps since the driver last took them.
        blocks = getattr(feed, "blocks", None)
        self.loader = blocks if isinstance(blocks, LoaderBlocks) else None
        step = min(setup.progress("epoch_step") or 0, config.steps - 1)
        start = self.loader.start if self.loader else Position(0, step)
        make_carry = make_runs or self._single_run
        self.resume(make_carry(), Reached(0, start), {})
        self.earlier_steps = int(devices.to_host(self.carry.train_state.step).max())
        # The start is still there, so the first entry needs no snapshot.
        self._snapshot = self.reached, lambda: self._placed(make_carry())

    def _single_run(self) -> Carry:
        setup = self.setup
        arguments = (
            setup.start_for_the_loop(),
            setup.trained.state,
            setup.options.key,
            self.frozen_params,
        )
        return _new_carry(self.config)(*layouts.place(arguments, setup.layout, self.config.mesh))

    def resume(self, carry: Carry, reached: Reached, history: History) -> None:
        """Takes up a carry that lacks the frozen params."""
        self.carry, self.reached = self._placed(carry), reached
        self._snapshot = None
        self._snapshot_due = time.monotonic() + tuning.snapshot_interval(self.setup.carried_bytes)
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
        self._marked: tuple[Reached, Carry] | None = self.reached, self.carry

    def go_back(self) -> None:
        """To the mark. A large run by steps may have to go further, to its last snapshot."""
        if self._marked is None:
            assert self._snapshot is not None
            del self.carry  # So that two are never held at once.
            self._marked = self._snapshot[0], self._snapshot[1]()
        self.reached, self.carry = self._marked

    def recover(self) -> None:
        """After an error. A large run by steps stays where it is, rather than lose many entries."""
        is_whole = not any(leaf.is_deleted() for leaf in jax.tree.leaves(self.carry))
        if self._marked or not (self.config.counts_steps and is_whole) or self.has_diverged:
            self.go_back()

    def _before_updating_in_place(self) -> None:
        """Copies the marked carry. For a run by steps, only so often that it costs little time."""
        if self._marked is None:
            return
        (reached, carry), is_due = self._marked, time.monotonic() >= self._snapshot_due
        is_due = not self.config.counts_steps or devices.gather(is_due, self.config.mesh)[0]
        if self._snapshot is None or (is_due and self._snapshot[0] is not reached):
            self._snapshot = None  # So that two are never held at once.
            self._snapshot = reached, snapshots.saved(carry)
            interval = tuning.snapshot_interval(self.setup.carried_bytes)
            self._snapshot_due = time.monotonic() + interval
        self._marked = None

    def advance(self, goal: int) -> int:
        """Makes one call toward the end of the history's entry `goal - 1`. Returns its steps."""
        if not self.config.is_large:
            return self._advance(goal)
        self._before_updating_in_place()
        with (
            snapshots.interrupts_delayed() if self.config.counts_steps else contextlib.nullcontext()
        ):
            return self._advance(goal)

    def _advance(self, goal: int) -> int:
        config, start, began = self.config, self.reached, time.monotonic()
        left, reads_on = self.budget, True
        if config.counts_steps:
            if not (left := self._entry_end - start.steps):
                self._end_entry()
                return 0
            # The last batch is followed by none, and validation may draw from the same generator.
            reads_on = left > self.budget or not (self._is_last_entry or self._validates_entry)
        elif config.steps:
            left = (goal - start.entries) * config.steps - start.position.step
        call = self.feed.advance(
            self.carry, self.constants, start.position, min(self.budget, left), reads_on
        )
        self.carry, self.reached = (
            call.carry,
            Reached(
                start.entries if config.counts_steps else call.position.epoch,
                call.position,
                start.steps + call.steps * config.counts_steps,
                call.bookmark if call.steps else start.bookmark,
            ),
        )
        runs = np.s_[:, : self.runs] if config.group else ...
        self._record(start.entries, {name: each[runs] for name, each in call.history.items()})
        # Clocks differ, and every process must make the same calls. The first one's decides.
        seconds = devices.gather(time.monotonic() - began, config.mesh)[0]
        fitting = int(max(1, call.steps) * tuning.CALL_SECONDS / (seconds + 1e-9))
        self.budget = max(1, min(16 * self.budget, 2**30, fitting))
        self.seconds, self.rows = self.seconds + seconds, self.rows + call.rows
        return call.steps

    @property
    def _entry_end(self) -> int:
        """In a run by steps, the step at which the present entry ends."""
        options = self.setup.options
        return min((self.reached.entries + 1) * options.entry_length, options.steps or 0)

    @property
    def _is_last_entry(self) -> bool:
        return self._entry_end == self.setup.options.steps

    @property
    def _validates_entry(self) -> bool:
        is_due = self._entry_end % (self.setup.options.validate_every or 1) == 0
        return self.config.validates and (is_due or self._is_last_entry)

    @property
    def is_at_an_odd_end(self) -> bool:
        """Whether all steps are taken, at one where a longer run would not report or validate.

        A checkpoint has such a run without its last entry, so that it can go on as the longer one.
        """
        options = self.setup.options
        return self.reached.steps == options.steps and bool(
            options.steps % (options.validate_every or 1)
        )

    def _end_entry(self) -> None:
        reached, total = self.reached, None
        if self._validates_entry:
            whole = with_frozen(self.carry, self.constants.frozen_params)
            total = self.feed.validate(whole, reached.position.epoch)
        self.carry, figures = feeds.end_entry(self.config, self.carry, self.constants, total)
        not_taken = {
            name: np.full((1, *shape), np.nan, figures["loss"].dtype)
            for name, shape in self.setup.validated.items()
        }
        step = np.array([self.earlier_steps + reached.steps])
        self._record(reached.entries, not_taken | figures | {"step": step})
        self.reached = reached._replace(entries=reached.entries + 1)

    def record(self) -> JobRecord:
        """What the host knows of the run so far. Every process must ask."""
        reached, now = self.reached, self.carry.train_state
        record: Json = {"epoch": reached.position.epoch, "step": reached.position.step}
        record |= {"weight_exponent": None, "optimizer": optimizers.kind(now.opt_state)}
        record["key_impl"] = str(jax.random.key_impl(now.key))
        if self.config.counts_steps:
            record |= {"entries": reached.entries, "steps": reached.steps}
            record["earlier_steps"] = self.earlier_steps
        if self.setup.judge is not None:
            record["judge"] = self.setup.judge
        if self.loader:
            record |= self.loader.stored(reached)
        return record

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

    def is_before(self, entries: int) -> bool:
        return self.reached.entries < entries and not self.has_stopped and not self.has_diverged

    def _record(self, first: int, figures: History) -> None:
        for name, new in figures.items():
            known, end = self._history.get(name, np.array(new[:0])), first + len(new)
            if len(known) < end:  # Doubling keeps many short calls linear.
                known = np.concatenate([known, np.empty((2 * end, *new.shape[1:]), new.dtype)])
            known[first:end], self._history[name] = new, known

    def history(self, first: int = 0, end: int | None = None) -> History:
        end = self.reached.entries if end is None else min(end, self.reached.entries)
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
