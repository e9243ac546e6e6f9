"""Saves training runs to a checkpoint, and resumes them if the checkpoint matches the call.

A checkpoint holds each `Run` (the pytree of everything that training changes), its history, and an
identity record that tells whether a later call has the same model, data and options. A report
is one item of the history. In error messages, "it" is the checkpoint, whose path is put in front.
"""

import contextlib
import os
import time
from collections.abc import Sequence

import jax
import numpy as np

from jaxnn._backend import devices
from jaxnn._core import checks
from jaxnn._core.types import Array, FilePath
from jaxnn._files import formats, migrations, storage
from jaxnn._files.folders import CheckpointFolder, make_store
from jaxnn._files.formats import RunRecord, StoredCheckpoint, StoredRun
from jaxnn._training import identity, optimizers, run_tensors
from jaxnn._training.identity import IdentityChecker
from jaxnn._training.options import Options
from jaxnn._training.run import Counters, Run, get_counters, with_frozen, without_frozen
from jaxnn._training.trainer import Trainer

_SECONDS_BETWEEN_WRITES = 30


class Checkpoint:
    """The checkpoint of one `fit`, `fit_batches` or `sweep` call.

    A `Trainer` is the host-side state of a run. `fit` has one, and `sweep` one per model and fold.
    """

    def __init__(
        self, location: FilePath | CheckpointFolder, trainers: Sequence[Trainer], options: Options
    ) -> None:
        self.trainers, self.options = trainers, options
        self.mesh = trainers[0].setup.placement.mesh
        self.store = make_store(location, self.mesh)
        self.checkers: list[IdentityChecker] = []

    def open(self, stack: contextlib.ExitStack) -> None:
        """Locks the checkpoint until `stack` closes, and restores the runs if it already exists."""
        path, lock_error, notices = self.store.path, None, set[str | None]()
        with devices.raise_in_all_processes(self.mesh):
            try:
                if devices.is_first_process(self.mesh):
                    self.store.lock(stack)
            except OSError as error:
                lock_error = error
            stored = self.store.latest()
        stack.callback(self._wait_ignoring_errors)
        with storage.explain_file_errors(path, "checkpoint"):
            records = devices.gather_from_processes(stored and repr(stored.records), self.mesh)
            if len(set(records)) > 1:
                raise ValueError("all processes must see the same file at this path.")
            if stored and len(stored.records) != len(self.trainers):
                raise identity.mismatch_error("number of models or folds")
            for number, trainer in enumerate(self.trainers):
                if stored is None:
                    self.checkers.append(IdentityChecker(trainer, _get_complete_run(trainer)))
                else:
                    notices.add(self._resume(trainer, stored, number))
        self._written_counters = self._get_counters()
        self._next_write_time = time.monotonic() + _SECONDS_BETWEEN_WRITES
        with devices.raise_in_all_processes(self.mesh):
            if lock_error and any(map(self._has_steps_left, self.trainers)):
                raise lock_error  # A finished run is only read, so it needs no write access.
        for trainer, checker in zip(self.trainers, self.checkers, strict=True):
            if self._has_steps_left(trainer):
                # This traces the user's code, before a callback can change a global that it reads.
                checker.make_record(_get_complete_run(trainer))
        for notice in filter(None, notices):
            checks.warn(f"{os.fspath(path)} {notice}")

    def _wait_ignoring_errors(self) -> None:
        """Waits for a pending write, which must end before the lock is released.

        A write can only be pending here if another error is propagating, and that error is shown.
        """
        with contextlib.suppress(OSError):
            self.store.wait()

    def _get_counters(self) -> list[Counters]:
        return [get_counters(trainer.run) for trainer in self.trainers]

    def _has_steps_left(self, trainer: Trainer) -> bool:
        reports, _, steps = get_counters(trainer.run)
        is_at_the_end = reports == self.options.num_reports or steps == self.options.steps
        return not (is_at_the_end or trainer.has_stopped())

    def _resume(self, trainer: Trainer, file: StoredCheckpoint, number: int) -> str | None:
        """Restores run `number` of the checkpoint into `trainer`, or raises if they differ.

        Returns:
            The text of a warning if the user's code could not be compared exactly, or else None.
        """
        setup, record, initial_run = trainer.setup, file.records[number], _get_complete_run(trainer)
        if trainer.loader_chunks and record["loader"]:
            trainer.loader_chunks.loader.restore_start(record["loader"])
        checker = IdentityChecker(trainer, initial_run, record["identity"]["example_shapes"])
        # `checker.exact` describes the model, data and options, which must match exactly.
        metrics = [metric.name for metric in setup.task.named_metrics]
        required = run_tensors.flatten_with_names(_without_sums(initial_run, metrics))
        stored = migrations.open_run(file, number, setup.task.model, required, checker.exact)
        del required
        checker.compare_exactly(stored.record["identity"])
        if (run := _read_run(stored, initial_run, metrics)) is None:
            raise identity.mismatch_error("optimizer, or other names for its params")
        del initial_run
        notice = checker.compare_code(stored.record["identity"], run)
        counters = get_counters(run)
        self._check_not_past_the_end(counters)
        checker.compare_start(stored.record["identity"], run)
        if trainer.loader_chunks and record["loader"]:
            trainer.loader_chunks.resume(record["loader"], counters.steps)
        names = run_tensors.names_within(list(stored.shapes), "history")
        history = stored.read(dict.fromkeys(names))
        if history:  # A metric that the earlier call did not record is NaN in its reports.
            loss = history["history/loss"]
            trainer.history.extend(
                {
                    name: history.get(
                        f"history/{name}", np.full(loss.shape + shape, np.nan, loss.dtype)
                    )
                    for name, shape in trainer.loop.metric_shapes.items()
                }
            )
        trainer.run = setup.placement.place(without_frozen(run, setup.frozen_params))
        self.checkers.append(checker)
        return stored.notice or notice

    def _check_not_past_the_end(self, counters: Counters) -> None:
        steps, epochs = self.options.steps, self.options.epochs
        if steps and counters.steps > steps:
            raise ValueError(
                f"it is already past {steps=}, with {counters.steps} done. Increase steps=."
            )
        if epochs and counters.position[:2] > (epochs, 0):  # Compares `(epoch, step in epoch)`.
            raise ValueError(
                f"it is already past {epochs=}, with {counters.reports} done. Increase epochs=."
            )

    def is_time_to_write(self) -> bool:
        """Returns whether a timed write is due, which is never so with `checkpoint_every`.

        In multi-process training, every process must call this.
        """
        if self.options.checkpoint_every:
            return False
        is_time = time.monotonic() >= self._next_write_time and not self.store.is_writing()
        return bool(devices.gather_from_processes(is_time, self.mesh)[0])

    def write(self, *, wait: bool = False) -> None:
        """Writes the checkpoint, unless the runs have not advanced since the last write.

        A diverged run keeps its earlier checkpoint, so that it can be retried with another learning
        rate. In multi-process training, every process must call this.
        """
        start_time, counters = time.monotonic(), self._get_counters()
        # A second Ctrl-C can come before the history has received a run's latest reports.
        is_whole = [c.reports for c in counters] == [t.history.length for t in self.trainers]
        has_advanced = is_whole and counters > self._written_counters
        if has_advanced and not all(t.has_diverged() for t in self.trainers):
            records, tensors = [], dict[str, Array | np.ndarray]()
            for number, trainer in enumerate(self.trainers):
                run = _get_complete_run(trainer)
                history = {f"history/{n}": a for n, a in trainer.history.since(0).items()}
                run_arrays = run_tensors.flatten_with_names(run) | history
                tensors |= {formats.run_prefix(number) + name: a for name, a in run_arrays.items()}
                records.append(_make_record(trainer, run, self.checkers[number]))
            step = int(devices.to_host(self.trainers[0].run.learner.train_state.step).max())
            self.store.write(formats.CheckpointRecord(runs=records), tensors, step)
            self._written_counters = counters
        if wait:
            with devices.raise_in_all_processes(self.mesh):  # None ends before all have written.
                self.store.wait()
        # Slow writes become rarer, so that they take at most about 5% of the training time.
        slowness = max(1.0, (time.monotonic() - start_time) / 1.5)
        self._next_write_time = time.monotonic() + _SECONDS_BETWEEN_WRITES * slowness


def _get_complete_run(trainer: Trainer) -> Run:
    """Returns the run with its frozen params, and without the dummy runs that pad a sweep."""
    setup = trainer.setup
    return with_frozen(
        setup.placement.drop_padding_runs(trainer.run), setup.constants.frozen_params
    )


def _make_record(trainer: Trainer, run: Run, checker: IdentityChecker) -> RunRecord:
    """Returns the JSON metadata that is stored beside a run's tensors."""
    train_state = run.learner.train_state
    return RunRecord(
        identity=checker.make_record(run),
        optimizer=optimizers.state_type_names(train_state.opt_state),
        opt_state=list(
            run_tensors.flatten_with_names(train_state.opt_state, run_tensors.OPT_STATE)
        ),
        key_impl=str(jax.random.key_impl(train_state.key)),
        judge=trainer.monitor_hash,  # Identifies how early stopping picks the best params.
        loader=trainer.loader_record(),
    )


def _without_sums(run: Run, names: Sequence[str]) -> Run:
    return run._replace(sums={name: s for name, s in run.sums.items() if name not in names})


def _read_run(stored: StoredRun, initial: Run, metrics: Sequence[str]) -> Run | None:
    """Reads a stored run onto the devices of `initial`. Returns None if their tensors differ.

    Either run may lack the sums of `metrics`, if it computes those only on validation data.
    """
    stored_sums = {
        name: run_tensors.names_within(list(stored.shapes), f"sums/{name}") for name in metrics
    }
    like = _without_sums(initial, [name for name in metrics if not stored_sums[name]])
    unused = {tensor for name in metrics if name not in like.sums for tensor in stored_sums[name]}
    arrays, stored_opt_names = run_tensors.flatten_with_names(like), stored.record["opt_state"]
    # The optimizer's tensors are matched by order, which still works if optax renames a field.
    opt_names = run_tensors.names_within(list(arrays), run_tensors.OPT_STATE)
    renamed = dict(zip(opt_names, stored_opt_names, strict=False))
    names = [renamed.get(name, name) for name in arrays]
    if {*names, *unused} != {name for name in stored.shapes if not name.startswith("history/")}:
        return None
    shardings = [array.sharding if array.committed else None for array in arrays.values()]
    if (run := run_tensors.read_tree(stored, names, like, shardings.__getitem__)) is None:
        return None
    # If the report in progress has steps that a metric's sums lack, its value is unknown.
    start = np.nan if devices.to_host(run.sums["loss"][0]).any() else 0
    return run._replace(sums=jax.tree.map(lambda a: a + start, initial.sums) | run.sums)
