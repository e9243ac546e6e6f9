"""Writes a training call to one file, and reads it back if it is the same call."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxnn._backend import devices
from jaxnn._core import checks
from jaxnn._core.arrays import is_key, key_bits
from jaxnn._core.types import Array, Json, Leaf, Path, PyTree
from jaxnn._files import disk, formats, storage
from jaxnn._layers.wrappers import LowPrecision
from jaxnn._model.structure import places
from jaxnn._training import fingerprint, probes
from jaxnn._training.carry import Carry, without_frozen
from jaxnn._training.feeds import History, Position
from jaxnn._training.options import Options
from jaxnn._training.results import kept_weights, loader_blocks
from jaxnn._training.trainer import Trainer


def _parts(carry: Carry) -> dict[str, PyTree]:
    """A carry under the names of `formats.RUN_PARTS`."""
    now, terms = carry.train_state, dict(carry.epoch_sums)
    parts = carry._asdict() | vars(now) | {"epoch_loss": terms.pop("loss"), "epoch_terms": terms}
    return {name: parts[name] for name in formats.RUN_PARTS}


def _tensor_names(carry: Carry, prefix: str) -> list[str]:
    """The name of each leaf, in the carry's own order."""
    leaves, structure = jax.tree.flatten(carry)
    numbered = _parts(jax.tree.unflatten(structure, range(len(leaves))))
    names = {
        number: f"{prefix}{part}/{i}"
        for part, tree in numbered.items()
        for i, number in enumerate(jax.tree.leaves(tree))
    }
    return [names[number] for number in range(len(leaves))]


def _prefix(number: int) -> str:
    return f"job{number}/" if number else ""


class _Stored(NamedTuple):
    """What the file has for one trainer."""

    record: formats.JobRecord
    tensors: dict[str, Leaf]  # Without their prefix.
    version: int

    @property
    def position(self) -> Position:
        return Position(int(self.record["epoch"]), int(self.record["step"]))


class Checkpoint:
    def __init__(self, path: Path, trainers: Sequence[Trainer], options: Options) -> None:
        self.path, self.trainers, self.options = path, trainers, options
        self.mesh = trainers[0].config.mesh
        self.writes = not devices.spans_processes(self.mesh) or jax.process_index() == 0
        self.identities: list[formats.Identity] = []
        self.doubt: str | None = None

    def open(self, stack: contextlib.ExitStack) -> None:
        """Claims the file until `stack` closes, and moves the trainers to where it has them."""
        with devices.failing_together(self.mesh):
            stored = self._claim_and_read(stack)
        self.written = [entry.position if entry else Position(0, 0) for entry in stored]
        seen = devices.gather([entry and entry.position for entry in stored], self.mesh)
        if any(positions != seen[0] for positions in seen):
            raise ValueError(f"the processes must all see the same file at {self.path}.")
        with storage.explaining(self.path, "checkpoint"):
            for trainer, entry in zip(self.trainers, stored, strict=True):
                self.identities.append(
                    self._resume(trainer, entry) if entry else _identity(trainer)
                )
        if self.doubt:
            checks.warn(
                f"{os.fspath(self.path)} was written {self.doubt}, so the model, loss and "
                "optimizer were only compared on a few probes. A change that those miss goes "
                "unnoticed."
            )

    def _claim_and_read(self, stack: contextlib.ExitStack) -> Sequence[_Stored | None]:
        if not os.path.isdir(os.path.dirname(os.path.realpath(self.path))):
            raise FileNotFoundError(f"the folder of the checkpoint {self.path} does not exist.")
        unwritable = None
        try:
            if self.writes:
                stack.enter_context(disk.claiming(self.path))
        except OSError as error:
            unwritable = error
        stored = self._read() if os.path.exists(self.path) else None
        is_finished = stored and all(
            entry.position.epoch >= self.options.epochs or entry.tensors["stopped/0"].all()
            for entry in stored
        )
        if unwritable and not is_finished:  # A finished run needs no more than to be read.
            raise unwritable
        return stored or [None] * len(self.trainers)

    def _read(self) -> list[_Stored]:
        with storage.read(self.path, "checkpoint") as file:
            tensors, records = file.tensors(), file.record["jobs"]
            if len(records) != len(self.trainers):
                raise _another("number of models or folds")
            stored = []
            for number, record in enumerate(records):
                prefix = _prefix(number)
                mine = {
                    k.removeprefix(prefix): v for k, v in tensors.items() if k.startswith(prefix)
                }
                stored.append(_Stored(record, mine, file.version))
                if "stopped/0" not in mine or stored[-1].position < (0, 0):
                    raise ValueError("its record is damaged.")
            return stored

    def _resume(self, trainer: Trainer, stored: _Stored) -> formats.Identity:
        theirs = stored.record["identity"]
        identity = self._compared(trainer, theirs)
        if stored.position > (self.options.epochs, 0):
            raise ValueError(
                f"it is already past epochs={self.options.epochs}, with {stored.position.epoch} "
                "done. Ask for more."
            )
        carry = _restored(trainer.whole_carry(), stored.tensors)
        # Format 1 drew the first params of a sweep with rbg keys in a way that was wrong.
        has_rbg_keys = trainer.config.group and key_bits(carry.shuffle_key).shape[-1] != 2
        if stored.version > 1 or not has_rbg_keys:
            _compare_starts(trainer, identity, theirs, carry)
        if blocks := loader_blocks(trainer):
            start = stored.record.get("stream_start", [0, 0])
            blocks.resume(start[0], start[1], stored.record["weight_exponent"])
        history: History = {
            name.removeprefix("history/"): figures
            for name, figures in stored.tensors.items()
            if name.startswith("history/")
        }
        trainer.resume(without_frozen(carry, trainer.frozen_params), stored.position, history)
        identity["start"], identity["start_positive"] = theirs["start"], theirs["start_positive"]
        return identity

    def _compared(self, trainer: Trainer, stored: formats.Identity) -> formats.Identity:
        exact = fingerprint.exact(trainer, trainer.whole_carry())
        for name in exact | stored["exact"]:
            if exact.get(name) != stored["exact"].get(name):
                raise _another(name)
        identity = _identity(trainer, exact, stored)
        if identity["environment"] == stored["environment"]:
            ours, theirs = identity["digests"], stored["digests"]
            changed = [name for name in ours | theirs if ours.get(name) != theirs.get(name)]
        else:
            before, now = stored["environment"] or {}, fingerprint.environment()
            others = ", ".join(name for name in now if before.get(name) != now[name])
            self.doubt = f"with another {others}" if before else "by an earlier jaxnn"
            # Where 16-bit results are rounded depends on the versions.
            layers = (place.layer for place in places(trainer.config.task.body))
            is_coarse = any(isinstance(layer, LowPrecision) for layer in layers)
            tolerances = {"model's function": 3e-2} if is_coarse else {}
            changed = [
                name
                for name, values in identity["probes"].items()
                if not probes.agree(values, stored["probes"][name], tolerances.get(name, 3e-4))
            ]
        if changed:
            raise _another(changed[0])
        return identity

    def write(self) -> None:
        """Every process calls this with the same values, and the first one writes."""
        positions = [trainer.position for trainer in self.trainers]
        if positions <= self.written:  # The file has come as far already.
            return
        records, tensors = [], dict[str, Leaf]()
        for number, (trainer, identity) in enumerate(
            zip(self.trainers, self.identities, strict=True)
        ):
            carry, prefix = trainer.whole_carry(), _prefix(number)
            arrays = (devices.to_host(key_bits(leaf)) for leaf in jax.tree.leaves(carry))
            tensors |= zip(_tensor_names(carry, prefix), arrays, strict=True)
            tensors |= {f"{prefix}history/{name}": v for name, v in trainer.history().items()}
            epoch, step = trainer.position
            record = formats.JobRecord(
                identity=identity, epoch=epoch, step=step, weight_exponent=None
            )
            if blocks := loader_blocks(trainer):
                record["weight_exponent"] = blocks.exponent
                record["stream_start"] = [
                    blocks.loader.earlier_epochs,
                    blocks.loader.earlier_batches,
                ]
            records.append(record)
        with devices.failing_together(self.mesh):
            if self.writes:
                storage.write(
                    self.path, "checkpoint", formats.CheckpointRecord(jobs=records), tensors
                )
        self.written = positions


def _identity(
    trainer: Trainer, exact: Json = None, stored: formats.Identity | None = None
) -> formats.Identity:
    config, carry, environment = trainer.config, trainer.whole_carry(), fingerprint.environment()
    first = carry if config.group is None else jax.tree.map(lambda leaf: leaf[0], carry)
    rows = fingerprint.example(trainer, stored["example"] if stored else None)
    start, start_positive = fingerprint.sketches(carry.train_state.params, carry.train_state.state)
    is_same_place = stored and stored["environment"] == environment
    return formats.Identity(
        exact=exact or fingerprint.exact(trainer, carry),
        start=start,
        start_positive=start_positive,
        environment=environment,
        digests=fingerprint.digests(trainer, first, rows),
        probes=stored["probes"] if stored and is_same_place else probes.probes(config, first, rows),
        example=None if config.rows else [list(array.shape) for array in rows.arrays],
    )


def _compare_starts(
    trainer: Trainer, identity: formats.Identity, stored: formats.Identity, carry: Carry
) -> None:
    def accepted() -> Iterator[Sequence[Json]]:
        yield stored["start"], stored["start_positive"] or identity["start_positive"]
        # Passing a run's own result back in, to go on from it, names the same run.
        yield fingerprint.sketches(carry.train_state.params, carry.train_state.state)
        yield fingerprint.sketches(*kept_weights(trainer.config, carry))

    ours = identity["start"], identity["start_positive"]
    if not any(all(map(probes.agree, ours, theirs)) for theirs in accepted()):
        raise _another("set of starting params or state")


def _restored(start: Carry, tensors: dict[str, Leaf]) -> Carry:
    """The file's carry, with the types and the placement of `start`."""
    names, (leaves, structure) = _tensor_names(start, ""), jax.tree.flatten(start)
    # What the files of earlier releases lack.
    tensors = {"first_epoch/0": np.zeros(start.first_epoch.shape, np.int32)} | tensors
    for name in names:
        if name.startswith("evaluation_state/") and name not in tensors:
            tensors[name] = tensors.get(name.removeprefix("evaluation_"), np.zeros(0))
    parts = tuple(f"{part}/" for part in formats.RUN_PARTS)
    shapes = {name: tensor.shape for name, tensor in tensors.items() if name.startswith(parts)}
    if shapes != {name: key_bits(leaf).shape for name, leaf in zip(names, leaves, strict=True)}:
        raise _another("optimizer")

    def restored(name: str, like: Array) -> Array:
        bits = key_bits(like)
        host = np.array(tensors[name], bits.dtype)
        array = devices.put(host, bits.sharding) if bits.committed else jnp.asarray(host)
        if is_key(like):
            return jax.random.wrap_key_data(array, impl=jax.random.key_impl(like))
        return array

    return jax.tree.unflatten(structure, map(restored, names, leaves))


def _another(what: str) -> ValueError:
    return ValueError(
        f"it comes from another run, with a different {what}. It was left alone. To start "
        "afresh, delete it or choose another path."
    )
