"""Writes a training call to a checkpoint, and reads it back if it is the same call."""

import contextlib
import os
from collections.abc import Sequence

import jax

from jaxnn._backend import devices
from jaxnn._core import checks
from jaxnn._core.arrays import key_bits
from jaxnn._core.types import Leaf, Path
from jaxnn._files import formats, storage
from jaxnn._files.folders import CheckpointFolder, store_for
from jaxnn._files.stores import Stored
from jaxnn._training import identity
from jaxnn._training.carry import with_frozen, without_frozen
from jaxnn._training.carry_tensors import job_prefix, restored, tensor_names
from jaxnn._training.feeds import Position, Reached
from jaxnn._training.options import Options
from jaxnn._training.trainer import Trainer


def _reached(record: formats.JobRecord) -> Reached:
    position = Position(int(record["epoch"]), int(record["step"]))
    entries, steps = int(record.get("entries", position.epoch)), int(record.get("steps", 0))
    if min(entries, steps, *position) < 0:
        raise ValueError("its record is damaged.")
    return Reached(entries, position, steps, record.get("bookmark"))


class Checkpoint:
    def __init__(
        self, place: Path | CheckpointFolder, trainers: Sequence[Trainer], options: Options
    ) -> None:
        self.trainers, self.options, self.mesh = trainers, options, trainers[0].config.mesh
        self.store = store_for(place, self.mesh)
        self.identities: list[formats.Identity] = []
        self.doubt: str | None = None

    def open(self, stack: contextlib.ExitStack) -> None:
        """Claims it until `stack` closes, and moves the trainers to where it has them."""
        path, unwritable = self.store.path, None
        with devices.failing_together(self.mesh):
            try:
                if devices.is_first_process(self.mesh):
                    self.store.claim(stack)
            except OSError as error:
                unwritable = error
            stored = self.store.latest()
        stack.callback(self._finish_quietly)
        with storage.explaining(path, "checkpoint"):
            seen = devices.gather(stored and [_reached(job)[:3] for job in stored.jobs], self.mesh)
            if any(each != seen[0] for each in seen):
                raise ValueError("the processes must all see the same file there.")
            if stored and len(stored.jobs) != len(self.trainers):
                raise identity.another("number of models or folds")
            for number, trainer in enumerate(self.trainers):
                self.identities.append(
                    self._resume(trainer, stored, number) if stored else identity.of(trainer)
                )
        self.written = self._positions()
        options = self.options
        has_work = any(
            trainer.is_before(options.entries) and trainer.reached.steps != options.steps
            for trainer in self.trainers
        )
        with devices.failing_together(self.mesh):
            if unwritable and has_work:  # A finished run needs no more than to be read.
                raise unwritable
        if self.doubt:
            checks.warn(
                f"{os.fspath(path)} was written {self.doubt}, so the model, loss and optimizer "
                "were only compared on a few probes. A change that those miss goes unnoticed."
            )

    def _finish_quietly(self) -> None:
        """No write may outlast the claim. If one fails now, another error is on its way."""
        with contextlib.suppress(OSError):
            self.store.wait()

    def _positions(self) -> list[tuple[object, ...]]:
        return [trainer.reached[:3] for trainer in self.trainers]

    def _resume(self, trainer: Trainer, stored: Stored, number: int) -> formats.Identity:
        record, prefix, options = stored.jobs[number], job_prefix(number), self.options
        reached, theirs = _reached(record), record["identity"]
        if trainer.loader:
            trainer.loader.take_up(record)
        ours, self.doubt = identity.compared(trainer, theirs)
        if options.steps and reached.steps > options.steps:
            raise _already_past("steps", options.steps, reached.steps)
        if options.epochs and reached.position > (options.epochs, 0):
            raise _already_past("epochs", options.epochs, reached.entries)
        if (carry := restored(trainer.whole_carry(), stored, prefix)) is None:
            raise identity.another("optimizer")
        # Format 1 drew the first params of a sweep with rbg keys in a way that was wrong.
        has_rbg_keys = trainer.config.group and key_bits(carry.shuffle_key).shape[-1] != 2
        if stored.version > 1 or not has_rbg_keys:
            identity.compare_starts(trainer, ours, theirs, carry)
        if trainer.loader:
            trainer.loader.resume(record)
        start = f"{prefix}history/"
        history = stored.read(dict.fromkeys(n for n in stored.outlines if n.startswith(start)))
        history = {name.removeprefix(start): figures for name, figures in history.items()}
        trainer.resume(without_frozen(carry, trainer.frozen_params), reached, history)
        trainer.earlier_steps = record.get("earlier_steps", 0)
        return identity.with_start_of(theirs, ours)

    def write(self, *, wait: bool = False) -> None:
        """Every process calls this. Nothing is written if the checkpoint has come as far."""
        first = self.trainers[0]
        has_odd_entry = first.is_at_an_odd_end and first.reached.entries == self.options.entries
        if self._positions() > self.written and not has_odd_entry:
            records, tensors = [], dict[str, Leaf]()
            for number, trainer in enumerate(self.trainers):
                records.append(trainer.record())
                records[-1]["identity"] = self.identities[number]
                tensors |= _tensors(trainer, job_prefix(number))
            step = int(devices.to_host(first.carry.train_state.step).max())
            self.store.write(formats.CheckpointRecord(jobs=records), tensors, step)
            self.written = self._positions()
        if wait:
            self.store.wait()


def _tensors(trainer: Trainer, prefix: str) -> dict[str, Leaf]:
    """A single run's stay where they are."""
    carry = with_frozen(trainer.carry, trainer.constants.frozen_params)
    carry = trainer.whole_carry() if trainer.config.group else carry
    arrays = map(key_bits, jax.tree.leaves(carry))
    tensors = dict(zip(tensor_names(carry, prefix), arrays, strict=True))
    return tensors | {f"{prefix}history/{n}": each.copy() for n, each in trainer.history().items()}


def _already_past(option: str, asked: int, done: int) -> ValueError:
    return ValueError(f"it is already past {option}={asked}, with {done} done. Ask for more.")
