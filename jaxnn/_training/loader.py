"""Keeps a loader in step with a run, so that a resumed run gets the batches of an unbroken one.

A loader that can store its state is put back into that state. From any other, the batches so far
are drawn again and passed over.
"""

import collections
import functools
import hashlib
import itertools
import pickle
from collections.abc import Iterable, Iterator, Sized
from typing import NamedTuple

import jax
import numpy as np

from jaxnn._backend import devices
from jaxnn._core.types import Unchecked
from jaxnn._data import process_shards
from jaxnn._data.rows import Rows, as_batch, is_one_batch
from jaxnn._evaluation.evaluate_batches import checked_batches
from jaxnn._files.formats import LoaderRecord, LoaderState
from jaxnn._training import progress as progress_of
from jaxnn._training.batch_source import (
    Batches,
    BatchSource,
    PassState,
    is_function,
    require_batches,
    row_hashes,
)
from jaxnn._training.progress import Progress
from jaxnn._training.run import Position
from jaxnn._training.start import Start

_MOST_HASHES = 4096  # Of the first batch's rows, in a checkpoint.


class Bookkeeping(NamedTuple):
    """This process's part of a `LoaderState`."""

    position: Position
    state: PassState
    largest: int


class Loader:
    """The user's training and validation batches. Making one reads the first training batch.

    Attributes:
        first: That batch.
        largest: The most rows in a batch so far. No batch is padded to more.
        validation: What the user gave. If each process gave its own rows, they are joined.
        validation_epoch: The epoch to ask a function for, at the next validation.
    """

    def __init__(self, batches: Batches, start: Start) -> None:
        self.task, self.options, self.mesh = start.task, start.options, start.mesh
        self.source = BatchSource(batches, self.options, ragged=self.task.takes_ragged_rows)
        earlier = (
            progress_of.number_in(start.progress, name) or 0 for name in ("epoch", "batches")
        )
        self.source.begin_after(*earlier)
        self.largest, self.validation_epoch = 0, 0
        self._steps = 0  # How many of this run's steps lie before `_coming`, while it is resumed.
        self._coming: Iterator[Rows]
        self._read_first()
        self.validation = self._checked_validation(self.options.validation)

    def _read_first(self) -> None:
        self._begin(Position())
        self.first = next(self._coming)
        self._coming = itertools.chain([self.first], self._coming)
        vars(self).pop("first_hashes", None)

    def _begin(self, position: Position, state: PassState | None = None) -> None:
        self._at = position[:2]  # The epoch and the step at which `_coming` begins.
        self._coming = process_shards.synchronized(self.source.epoch(*self._at, state), self.mesh)

    def rest_of_epoch(self, position: Position) -> Iterator[Rows]:
        if is_function(self.source.batches) and not (position.step and self._at == position[:2]):
            # A resumed run does not read the earlier epochs, and must pad batches the same way.
            self.largest = self.first.size
        self._skip_to(position)
        yield from self._coming
        self._begin(Position(position.epoch + 1))

    def _skip_to(self, position: Position) -> None:
        """Draws what the earlier process drew, so that a random loader is in the same state."""
        if is_function(self.source.batches) and self._at[0] < position.epoch:
            self._begin(Position(position.epoch))
        while (epoch := self._at[0]) < position.epoch:
            self._pass_over(self._coming)
            if not self.options.steps:
                self._pass_over_validation()
            self._begin(Position(epoch + 1))
        self._pass_over(itertools.islice(self._coming, max(0, position.step - self._at[1])))
        self._at = position[:2]

    def _pass_over(self, batches: Iterable[Rows]) -> None:
        for rows in batches:
            self.largest, self._steps = max(self.largest, rows.size), self._steps + 1
            every = self.options.validate_every
            if every and self._steps > 0 and not self._steps % every:
                self._pass_over_validation()

    def _pass_over_validation(self) -> None:
        """It may share its generator of random numbers with the training batches."""
        if self.has_validation_batches:
            self.validation_epoch = self._at[0]
            collections.deque(self.validation_batches(), maxlen=0)

    def go_on_from(self, progress: Progress) -> int:
        """Moves to where a `TrainState` stopped, and returns the step within that epoch.

        An iterator is taken where it stands, unless it is the earlier run's from its start.
        """
        state, source = progress_of.loader_state_in(progress), self.source
        step = 0 if source.is_iterator else progress_of.number_in(progress, "epoch_step") or 0
        if state and (
            state["origin"] == self._origin if source.is_iterator else step or source.is_endless
        ):
            self._restore(state, Position(0, step))
        if step and not self.options.steps:  # The first epoch must not be an empty rest.
            self._skip_to(Position(0, step))
            if (following := next(self._coming, None)) is None:
                source.first_epoch += 1
                source.first_batch += source.steps or 0 if source.is_endless else 0
                self._begin(Position())
                return 0
            self._coming = itertools.chain([following], self._coming)
        self._steps = self._at[1] - step
        return step

    def begin_as(self, record: LoaderRecord) -> None:
        """Takes a checkpoint's word for the calls before its run, which `params` may contradict."""
        source, earlier = self.source, (record["first_epoch"], record["first_batch"])
        if earlier != (source.first_epoch, source.first_batch):
            source.begin_after(*earlier)
            if not source.is_iterator:
                self._read_first()

    def resume(self, state: LoaderState | None, steps: int) -> None:
        if state and self._restore(state, Position(*state["at"])):
            self._steps = steps

    def _restore(self, state: LoaderState, position: Position) -> bool:
        """False if the number of processes has changed. The batches are then drawn again."""
        each = state["states"]
        if len(each) != (devices.num_processes(self.mesh) if self.options.per_process else 1):
            return False
        mine = each[jax.process_index() if len(each) > 1 else 0]
        self._begin(position, PassState(state["loader_pass"], mine))
        self.largest = state["largest"]
        return True

    def bookkeeping(self, position: Position) -> Bookkeeping | None:
        """After the latest batch, which led to `position`. None: the loader gives no state."""
        return self.source.state and Bookkeeping(position, self.source.state, self.largest)

    def state_of_all_processes(self, mine: Bookkeeping | None) -> LoaderState | None:
        every = devices.gather_from_processes(mine, self.mesh)
        if not all(every):
            return None
        position, state, largest = every[0]
        return LoaderState(
            at=list(position[:2]),
            loader_pass=state.loader_pass,
            states=[one.state.data for one in (every if self.options.per_process else every[:1])],
            largest=largest,
            origin=self._origin,
        )

    @functools.cached_property
    def first_hashes(self) -> list[str]:
        """Of the first batch's rows. They do not depend on how processes share that batch."""
        every = devices.gather_from_processes(row_hashes(self.first), self.mesh)
        return sorted(set(itertools.chain(*every)))[:_MOST_HASHES]

    @property
    def _origin(self) -> str:
        return hashlib.sha256("".join(self.first_hashes).encode()).hexdigest()[:16]

    def gives_rows(self, hashes: list[str]) -> bool:
        """Whether the first batch has these rows. A loader that shuffles may give them later."""
        source = self.source
        if hashes == self.first_hashes or not isinstance(source.batches, Sized):
            return hashes == self.first_hashes
        missing = set(hashes)
        for rows in source.one_pass(source.first_epoch):
            if not (missing := missing.difference(row_hashes(rows))):
                break
        source.begin_after(source.first_epoch, source.first_batch)
        self._begin(Position())
        return not set.intersection(*devices.gather_from_processes(missing, self.mesh))

    @property
    def has_validation_batches(self) -> bool:
        return self.validation is not None and not is_one_batch(self.validation)

    def _checked_validation(self, validation: Unchecked) -> Unchecked:
        if is_one_batch(validation) and self.options.per_process:
            with devices.raise_in_all_processes(self.mesh):
                rows = as_batch("validation", validation, ragged=self.source.ragged)
            # Each process may pass the whole of it, or its own rows.
            if (
                len(set(devices.gather_from_processes(pickle.dumps(rows.map(np.array)), self.mesh)))
                > 1
            ):
                return tuple(
                    (process_shards.concatenate_shards(rows, self.mesh) or rows).as_given()
                )
        elif isinstance(validation, Iterator) and self.options.reports > 1:
            raise ValueError(
                "validation is an iterator, but it is read more than once. Pass a list."
            )
        elif validation is not None and not is_one_batch(validation):
            require_batches("validation", validation)
        return validation

    def validation_batches(self) -> Iterator[Rows]:
        given = self.validation
        if is_function(given):
            given = given(self.source.first_epoch + self.validation_epoch)
        batches = checked_batches(given, self.task)
        if self.options.per_process and devices.spans_processes(self.mesh):
            return process_shards.gather_batches(batches, self.mesh)
        return process_shards.synchronized(batches, self.mesh)
