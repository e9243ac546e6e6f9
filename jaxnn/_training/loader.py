"""Tracks a data loader's position, so that a resumed run sees the batches it would have seen.

A loader that can save its state is restored to that state. With any other loader, the batches that
were already trained on are read again and skipped.

A pass is one iteration over the user's loader. An epoch is usually one pass, but `steps_per_epoch`
makes each epoch continue where the last stopped (`source.is_continuous`). An "epoch function" is a
loader of the form `batches(epoch) -> iterable`. `Rows` is one batch, with one row per example.
"""

import collections
import functools
import hashlib
import itertools
import pickle
from collections.abc import Iterable, Iterator, Sized
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxnn._backend import devices
from jaxnn._data import process_shards
from jaxnn._data.rows import Rows, as_batch, is_one_batch
from jaxnn._evaluation.evaluate_batches import validate_batches
from jaxnn._files.formats import LoaderRecord, LoaderState
from jaxnn._training.arguments import CheckedArgs
from jaxnn._training.batch_source import (
    Batches,
    BatchSource,
    PassState,
    check_batches,
    hash_rows,
    is_epoch_function,
)
from jaxnn._training.progress import Progress, get_int, get_loader_state
from jaxnn._training.run import DataPosition

_MAX_HASHES = 4096  # A checkpoint recognizes its data by at most this many hashes of rows.
MAX_ROW = 2**31 - 1  # Positions are int32, so the count of rows stops here.


class LoaderSnapshot(NamedTuple):
    """One process's loader state after a batch. `Loader.gather_state` combines these."""

    position: DataPosition
    state: PassState
    max_batch_size: int


class Loader:
    """The user's training and validation batches. The constructor reads the first training batch.

    Attributes:
        first_batch: The first training batch.
        max_batch_size: The size of the largest batch so far. No batch is padded beyond it.
        validation: The user's `validation` option. If each process passed different rows
            (examples), they are concatenated.
        validation_epoch: If `validation` is a function of the epoch, the epoch to request next.
    """

    def __init__(self, batches: Batches, args: CheckedArgs) -> None:
        self.task, self.options, self.mesh = args.task, args.options, args.mesh
        self.source = BatchSource(batches, self.options, ragged=self.task.takes_ragged_rows)
        previous_counts = (get_int(args.progress, name) or 0 for name in ("epoch", "batches"))
        self.source.start_after(*previous_counts)
        self.max_batch_size, self.validation_epoch = 0, 0
        # The training steps taken before `_remaining`. Skipping uses it to find validation passes.
        self._steps = 0
        self._remaining: Iterator[Rows]  # The unread batches of the current epoch.
        self._read_first()
        self.validation = self._check_validation(self.options.validation)

    def _read_first(self) -> None:
        self._start_reading(DataPosition())
        self.first_batch = next(self._remaining)
        self._remaining = itertools.chain([self.first_batch], self._remaining)
        vars(self).pop("first_hashes", None)  # Clears the cached property.

    @property
    def _num_loaders(self) -> int:
        """The number of processes that each read their own part of every batch."""
        return devices.num_processes(self.mesh) if self.options.per_process else 1

    @property
    def batch_size(self) -> int | None:
        """The number of rows in a full batch of all processes, or None if the sizes vary."""
        if self.source.sizes_vary or self.first_batch.is_ragged:
            return None
        return self.source.first_batch_size * self._num_loaders

    def _start_reading(self, position: DataPosition, state: PassState | None = None) -> None:
        self._epoch_and_step = position[:2]  # Where `_remaining` begins.
        self._remaining = process_shards.synchronize_batches(
            self.source.read_epoch(*self._epoch_and_step, state), self.mesh
        )

    def rest_of_epoch(self, position: DataPosition) -> Iterator[Rows]:
        """Yields the batches from `position` to the end of its epoch."""
        continues_epoch = any(position[1:]) and self._epoch_and_step == position[:2]
        if is_epoch_function(self.source.batches) and not continues_epoch:
            # A resumed run does not read the earlier epochs but must pad batches in the same way,
            # so the maximum is reset for each epoch.
            self.max_batch_size = self.first_batch.size
        self._skip_to(position)
        yield from self._remaining
        self._start_reading(DataPosition(position.epoch + 1))

    def _skip_to(self, position: DataPosition) -> None:
        """Discards the batches before `position`, which also replays a loader's random state."""
        if is_epoch_function(self.source.batches) and self._epoch_and_step[0] < position.epoch:
            self._start_reading(DataPosition(position.epoch))
        while (epoch := self._epoch_and_step[0]) < position.epoch:
            self._skip(self._remaining)
            if not self.options.steps:
                self._skip_validation()
            self._start_reading(DataPosition(epoch + 1))
        self._skip(
            itertools.islice(self._remaining, max(0, position.step - self._epoch_and_step[1]))
        )
        self._epoch_and_step = position[:2]

    def _skip(self, batches: Iterable[Rows]) -> None:
        """Discards `batches`, and the validation batches that were read between them."""
        for rows in batches:
            self.max_batch_size, self._steps = max(self.max_batch_size, rows.size), self._steps + 1
            every = self.options.validate_every
            if every and self._steps > 0 and not self._steps % every:
                self._skip_validation()

    def _skip_validation(self) -> None:
        """Discards one validation pass, which may share a random generator with training."""
        if self.has_validation_batches:
            self.validation_epoch = self._epoch_and_step[0]
            collections.deque(self.validation_batches(), maxlen=0)

    def continue_from(self, progress: Progress) -> DataPosition:
        """Moves to where a `TrainState` stopped, and returns that position within the epoch.

        An iterator continues from its current position, unless it starts with the same batch as the
        earlier run and has a saved state.
        """
        state, source = get_loader_state(progress), self.source
        step = 0 if source.is_iterator else get_int(progress, "epoch_step") or 0
        rows = 0 if source.is_iterator else get_int(progress, "row") or 0
        old_size = get_int(progress, "batch_size")
        if old_size not in (None, self.batch_size) and self.batch_size and not source.is_iterator:
            if source.steps_per_epoch:
                raise ValueError(
                    f"the earlier run had batches of {old_size} rows, and this loader has batches "
                    f"of {self.batch_size}. With steps_per_epoch=, the position in the data is a "
                    "number of batches, so rows would be repeated or left out. Pass an iterator "
                    "that starts at the right row, or start the data again with "
                    "dataclasses.replace(train_state, progress=None)."
                )
            state = None  # A loader's own state may count batches too, as Grain's does.
        can_count_rows = 0 < rows < MAX_ROW and not self.first_batch.is_ragged
        if can_count_rows and not (state or source.steps_per_epoch):
            step = self._skip_rows(rows // self._num_loaders)
        elif state:
            if source.is_iterator:
                # "origin" is the hash of the earlier run's first batch.
                should_restore = state["origin"] == self._first_batch_hash
            else:
                should_restore = bool(step) or source.is_continuous
            if should_restore:
                self._restore(state, DataPosition(epoch=0, step=step))
        # If no batch is left in this epoch, start at the next, so that no epoch is empty.
        if step and not self.options.steps:
            self._skip_to(DataPosition(epoch=0, step=step))
            if (next_batch := next(self._remaining, None)) is None:
                source.first_epoch += 1
                if source.is_continuous:
                    # Unlike `self.first_batch`, this is a count: the batches of earlier calls.
                    source.first_batch += source.steps_per_epoch or 0
                self._start_reading(DataPosition())
                return DataPosition()
            self._remaining = itertools.chain([next_batch], self._remaining)
        self._steps = self._epoch_and_step[1] - step
        return DataPosition(epoch=0, step=step, row=rows)

    def _skip_rows(self, count: int) -> int:
        """Discards the epoch's first `count` rows, and returns how many whole batches that was."""
        step = 0
        while count and (rows := next(self._remaining, None)) is not None:
            self.max_batch_size = max(self.max_batch_size, rows.size)
            if count < rows.size:  # The earlier run had another batch size.
                self._remaining = itertools.chain([rows.cut(count, rows.size)], self._remaining)
                break
            count, step = count - rows.size, step + 1
        self._epoch_and_step = 0, step
        return step

    def restore_start(self, record: LoaderRecord) -> None:
        """Starts at the epoch and batch number where a checkpoint's run started.

        This overrides the numbers in any `TrainState` that the user passed.
        """
        source, previous_counts = self.source, (record["first_epoch"], record["first_batch"])
        if previous_counts != (source.first_epoch, source.first_batch):
            source.start_after(*previous_counts)
            if not source.is_iterator:
                self._read_first()

    def resume(self, state: LoaderState | None, steps: int) -> None:
        """Restores the loader state, if any, that a checkpoint saved after `steps` steps."""
        if state and self._restore(state, DataPosition(*state["at"])):  # "at" is [epoch, step].
            self._steps = steps

    def _restore(self, state: LoaderState, position: DataPosition) -> bool:
        """Restores a saved state, or returns False if the number of processes has changed."""
        per_process = state["states"]
        if len(per_process) != self._num_loaders:
            return False
        local = per_process[jax.process_index() if len(per_process) > 1 else 0]
        self._start_reading(position, PassState(state["loader_pass"], local))
        self.max_batch_size = state["largest"]
        return True

    def snapshot(self, position: DataPosition) -> LoaderSnapshot | None:
        """Returns the state after the latest batch, or None if the loader cannot save its state."""
        if self.source.state is None:
            return None
        return LoaderSnapshot(position, self.source.state, self.max_batch_size)

    def gather_state(self, local: LoaderSnapshot | None) -> LoaderState | None:
        """Combines the snapshots of all processes. Returns None if any process has none."""
        snapshots = devices.gather_from_processes(local, self.mesh)
        if not all(snapshots):
            return None
        position, state, max_batch_size = snapshots[0]
        stored = snapshots if self.options.per_process else snapshots[:1]
        return LoaderState(
            at=list(position[:2]),
            loader_pass=state.loader_pass,
            states=[snapshot.state.data for snapshot in stored],
            largest=max_batch_size,
            origin=self._first_batch_hash,
        )

    @functools.cached_property
    def first_hashes(self) -> list[str]:
        """The hashes of the first batch's rows, however that batch is divided among processes."""
        per_process = devices.gather_from_processes(hash_rows(self.first_batch), self.mesh)
        return sorted(set(itertools.chain(*per_process)))[:_MAX_HASHES]

    @property
    def _first_batch_hash(self) -> str:
        return hashlib.sha256("".join(self.first_hashes).encode()).hexdigest()[:16]

    def yields_rows(self, hashes: list[str]) -> bool:
        """Returns whether the loader yields the rows with these hashes.

        The rows must form the first batch, unless the loader has a `len`. Such a loader may
        shuffle, so an entire pass is searched.
        """
        source = self.source
        if hashes == self.first_hashes or not isinstance(source.batches, Sized):
            return hashes == self.first_hashes
        missing = set(hashes)
        for rows in source.read_pass(source.first_epoch):
            if not (missing := missing.difference(hash_rows(rows))):
                break
        source.start_after(source.first_epoch, source.first_batch)
        self._steps -= self._epoch_and_step[1]  # Earlier calls' batches will be skipped again.
        self._start_reading(DataPosition())
        return not set.intersection(*devices.gather_from_processes(missing, self.mesh))

    @property
    def has_validation_batches(self) -> bool:
        """Whether the validation data is a source of batches rather than a single `(x, y)`."""
        return self.validation is not None and not is_one_batch(self.validation, self.first_batch.x)

    def _check_validation(self, validation: Any) -> Any:
        if is_one_batch(validation, self.first_batch.x) and self.options.per_process:
            with devices.raise_in_all_processes(self.mesh):
                rows = as_batch("validation", validation, ragged=self.source.ragged)
            # Each process may pass either all the validation data or only its own rows.
            contents = devices.gather_from_processes(pickle.dumps(rows.map(np.array)), self.mesh)
            if len(set(contents)) > 1:
                all_rows = process_shards.concatenate_shards(rows, self.mesh) or rows
                return tuple(all_rows.as_tuple())
        elif isinstance(validation, Iterator) and self.options.num_reports > 1:
            raise ValueError(
                "validation is an iterator, but it is read more than once. Pass a list."
            )
        elif validation is not None and not is_one_batch(validation, self.first_batch.x):
            check_batches("validation", validation)
        return validation

    def validation_batches(self) -> Iterator[Rows]:
        """Returns an iterator over one pass of checked validation batches."""
        given = self.validation
        if is_epoch_function(given):
            given = given(self.source.first_epoch + self.validation_epoch)
        batches = validate_batches(given, self.task)
        if self.options.per_process and devices.spans_processes(self.mesh):
            return process_shards.gather_batches(batches, self.mesh)
        return process_shards.synchronize_batches(batches, self.mesh)
