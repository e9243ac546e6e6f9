"""Writes a training call to a checkpoint, and reads it back if it is the same call."""

import contextlib
import os
import time
from collections.abc import Sequence

import jax

from jaxnn._backend import devices
from jaxnn._core import checks
from jaxnn._core.types import AnyArray, FilePath
from jaxnn._files import formats, migrations, storage
from jaxnn._files.folders import CheckpointFolder, store_for
from jaxnn._files.formats import RunRecord, StoredCheckpoint, StoredRun
from jaxnn._training import identity, optimizers, run_tensors
from jaxnn._training.identity import Identifier
from jaxnn._training.options import Options
from jaxnn._training.run import Counts, Run, counts_of, with_frozen, without_frozen
from jaxnn._training.training import Training

_SECONDS_BETWEEN_WRITES = 30


class Checkpoint:
    def __init__(
        self, place: FilePath | CheckpointFolder, trainings: Sequence[Training], options: Options
    ) -> None:
        self.trainings, self.options = trainings, options
        self.mesh = trainings[0].setup.placement.mesh
        self.store = store_for(place, self.mesh)
        self.identifiers: list[Identifier] = []

    def open(self, stack: contextlib.ExitStack) -> None:
        """Claims the checkpoint until `stack` closes, and moves each run to where it has them."""
        path, unwritable, notices = self.store.path, None, set[str | None]()
        with devices.raise_in_all_processes(self.mesh):
            try:
                if devices.is_first_process(self.mesh):
                    self.store.claim(stack)
            except OSError as error:
                unwritable = error
            stored = self.store.latest()
        stack.callback(self._finish_quietly)
        with storage.explain_file_errors(path, "checkpoint"):
            if (
                len(set(devices.gather_from_processes(stored and repr(stored.records), self.mesh)))
                > 1
            ):
                raise ValueError("the processes must all see the same file there.")
            if stored and len(stored.records) != len(self.trainings):
                raise identity.another("number of models or folds")
            for number, training in enumerate(self.trainings):
                if stored is None:
                    self.identifiers.append(Identifier(training, _whole_run(training)))
                else:
                    notices.add(self._resume(training, stored, number))
        self._written, self._due = self._counts(), time.monotonic() + _SECONDS_BETWEEN_WRITES
        with devices.raise_in_all_processes(self.mesh):
            if unwritable and any(map(self._has_steps_left, self.trainings)):
                raise unwritable  # A finished run only needs to be read.
        for training, identifier in zip(self.trainings, self.identifiers, strict=True):
            if self._has_steps_left(training):
                # This traces the user's code, before a hook can change a global that it reads.
                identifier.record(_whole_run(training))
        for notice in filter(None, notices):
            checks.warn(f"{os.fspath(path)} {notice}")

    def _finish_quietly(self) -> None:
        """No write may outlast the claim. If one fails now, another error is on its way."""
        with contextlib.suppress(OSError):
            self.store.wait()

    def _counts(self) -> list[Counts]:
        return [counts_of(training.run) for training in self.trainings]

    def _has_steps_left(self, training: Training) -> bool:
        reports, _, steps = counts_of(training.run)
        is_at_the_end = reports == self.options.reports or steps == self.options.steps
        return not (is_at_the_end or training.has_stopped())

    def _resume(self, training: Training, file: StoredCheckpoint, number: int) -> str | None:
        """Returns a notice if the user's code could not be compared exactly."""
        setup, record, fresh = training.setup, file.records[number], _whole_run(training)
        if training.loader and record["loader"]:
            training.loader.loader.begin_as(record["loader"])
        identifier = Identifier(training, fresh, record["identity"]["example_shapes"])
        stored = migrations.open_run(file, number, run_tensors.by_name(fresh), identifier.exact)
        identifier.compare_exactly(stored.record["identity"])
        if (run := _read_run(stored, fresh)) is None:
            raise identity.another("optimizer")
        del fresh
        notice = identifier.compare_code(stored.record["identity"], run)
        counts = counts_of(run)
        self._refuse_if_past_the_end(counts)
        identifier.compare_start(stored.record["identity"], run)
        if training.loader and record["loader"]:
            training.loader.resume(record["loader"], counts.steps)
        names = run_tensors.names_within(list(stored.shapes), "history")
        history = stored.read(dict.fromkeys(names))
        training.history.extend({n.removeprefix("history/"): a for n, a in history.items()})
        training.run = setup.placement.place(without_frozen(run, setup.frozen_params))
        self.identifiers.append(identifier)
        return stored.notice or notice

    def _refuse_if_past_the_end(self, counts: Counts) -> None:
        steps, epochs = self.options.steps, self.options.epochs
        if steps and counts.steps > steps:
            raise ValueError(
                f"it is already past {steps=}, with {counts.steps} done. Ask for more."
            )
        if epochs and counts.position[:2] > (epochs, 0):
            raise ValueError(
                f"it is already past {epochs=}, with {counts.reports} done. Ask for more."
            )

    def is_time_to_write(self) -> bool:
        """By the clock, unless the user has given `checkpoint_every`. Every process must ask."""
        if self.options.checkpoint_every:
            return False
        is_time = time.monotonic() >= self._due and not self.store.is_writing()
        return bool(devices.gather_from_processes(is_time, self.mesh)[0])

    def write(self, *, wait: bool = False) -> None:
        """Every process calls this. Nothing is written if the checkpoint has come as far.

        A run that has diverged keeps its earlier checkpoint, from which another rate may succeed.
        """
        began, counts = time.monotonic(), self._counts()
        if counts > self._written and not all(t.has_diverged() for t in self.trainings):
            records, tensors = [], dict[str, AnyArray]()
            for number, training in enumerate(self.trainings):
                run = _whole_run(training)
                history = {f"history/{n}": a for n, a in training.history.since(0).items()}
                own = run_tensors.by_name(run) | history
                tensors |= {formats.run_prefix(number) + name: a for name, a in own.items()}
                records.append(_record(training, run, self.identifiers[number]))
            step = int(devices.to_host(self.trainings[0].run.learner.train_state.step).max())
            self.store.write(formats.CheckpointRecord(runs=records), tensors, step)
            self._written = counts
        if wait:
            self.store.wait()
        # Slow writes become rarer, so that training waits for them a twentieth of its time.
        slowness = max(1.0, (time.monotonic() - began) / 1.5)
        self._due = time.monotonic() + _SECONDS_BETWEEN_WRITES * slowness


def _whole_run(training: Training) -> Run:
    setup = training.setup
    return with_frozen(setup.placement.real_runs(training.run), setup.constants.frozen_params)


def _record(training: Training, run: Run, identifier: Identifier) -> RunRecord:
    now = run.learner.train_state
    return RunRecord(
        identity=identifier.record(run),
        optimizer=optimizers.kind(now.opt_state),
        opt_state=list(run_tensors.by_name(now.opt_state, run_tensors.OPT_STATE)),
        key_impl=str(jax.random.key_impl(now.key)),
        judge=training.judge,
        loader=training.loader_record(),
    )


def _read_run(stored: StoredRun, like: Run) -> Run | None:
    """The stored run, on the devices of `like`. None: it has other tensors."""
    arrays, theirs = run_tensors.by_name(like), stored.record["opt_state"]
    # The optimizer's tensors are taken in order, which outlasts a renaming in optax.
    ours = run_tensors.names_within(list(arrays), run_tensors.OPT_STATE)
    renamed = dict(zip(ours, theirs, strict=False))
    names = [renamed.get(name, name) for name in arrays]
    if set(names) != {name for name in stored.shapes if not name.startswith("history/")}:
        return None
    shardings = [array.sharding if array.committed else None for array in arrays.values()]
    return run_tensors.read(stored, names, like, shardings.__getitem__)
