"""Writes a training call to one file, and reads it back if it is the same call."""

import contextlib
import os
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxnn._backend import devices
from jaxnn._core import checks
from jaxnn._core.arrays import is_key, key_bits
from jaxnn._core.types import Array, Json, Leaf, Path, PyTree
from jaxnn._files import disk, formats, storage
from jaxnn._layers.structure import places
from jaxnn._layers.wrappers import LowPrecision
from jaxnn._training import fingerprint, probes
from jaxnn._training.feeds import History, Position
from jaxnn._training.jobs import Job
from jaxnn._training.options import Options
from jaxnn._training.plan import Run
from jaxnn._training.results import kept_weights
from jaxnn._training.stream import Stream


def _parts(run: Run) -> dict[str, PyTree]:
    """A run under the names of `formats.RUN_PARTS`."""
    now, terms = run.train_state, dict(run.epoch_loss)
    trees = (
        *(now.params, now.state, now.opt_state, now.key, now.step, run.shuffle_key, run.setting),
        *(run.best, run.best_loss, run.best_epoch, run.epochs_run, terms.pop("loss")),
        *(run.stopped, run.failed, terms, run.first_epoch, run.average, run.weights_seen),
    )
    return dict(zip(formats.RUN_PARTS, trees, strict=True))


def _tensor_names(run: Run, prefix: str) -> list[str]:
    """The name of each leaf, in the run's own order."""
    leaves, structure = jax.tree.flatten(run)
    numbered = _parts(jax.tree.unflatten(structure, range(len(leaves))))
    names = {
        number: f"{prefix}{part}/{i}"
        for part, tree in numbered.items()
        for i, number in enumerate(jax.tree.leaves(tree))
    }
    return [names[number] for number in range(len(leaves))]


def _prefix(number: int) -> str:
    return f"job{number}/" if number else ""


class Checkpoint:
    def __init__(self, path: Path, jobs: Sequence[Job], options: Options) -> None:
        self.path, self.jobs, self.options, self.mesh = path, jobs, options, jobs[0].plan.mesh
        self.writes = not devices.spans_processes(self.mesh) or jax.process_index() == 0
        self.identities: list[formats.Identity] = []
        self.doubt: str | None = None

    def open(self, stack: contextlib.ExitStack) -> None:
        """Claims the file until `stack` closes, and moves the jobs to where it has them."""
        unwritable, exact = None, [fingerprint.exact(job, self.options) for job in self.jobs]
        starts = [(job.start, Position(0, 0), History()) for job in self.jobs]
        with devices.failing_together(self.mesh):
            if not os.path.isdir(os.path.dirname(os.path.realpath(self.path))):
                raise FileNotFoundError(f"the folder of the checkpoint {self.path} does not exist.")
            try:
                if self.writes:
                    stack.enter_context(disk.claiming(self.path))
            except OSError as error:
                unwritable = error
            if os.path.exists(self.path):
                with storage.read(self.path, "checkpoint") as file:
                    starts = self._read(file, exact)
            # A finished run needs no more than to be read.
            if unwritable and any(
                at.epoch < self.options.epochs and not np.all(runs.stopped)
                for runs, at, _ in starts
            ):
                raise unwritable
        positions = devices.gather([position for _, position, _ in starts], self.mesh)
        if any(own != positions[0] for own in positions):
            raise ValueError(f"the processes must all see the same file at {self.path}.")
        self.identities = self.identities or [
            _identity(*own) for own in zip(self.jobs, exact, strict=True)
        ]
        for job, start in zip(self.jobs, starts, strict=True):
            job.resume(*start)
        self.written = positions[0]
        if self.doubt:
            checks.warn(
                f"{os.fspath(self.path)} was written {self.doubt}, so the model, loss and "
                "optimizer were only compared on a few probes. A change that those miss goes "
                "unnoticed."
            )

    def write(self) -> None:
        """Every process calls this with the same values, and the first one writes."""
        positions = [job.now.position for job in self.jobs]
        if positions <= self.written:  # The file has come as far already.
            return
        records, tensors = [], dict[str, Leaf]()
        for number, (job, identity) in enumerate(zip(self.jobs, self.identities, strict=True)):
            runs, (epoch, step) = job.runs(), job.now.position
            names = _tensor_names(runs, _prefix(number))
            tensors |= zip(names, map(key_bits, jax.tree.leaves(runs)), strict=True)
            tensors |= {f"{_prefix(number)}history/{k}": v for k, v in job.history().items()}
            exponent = job.feed.exponent if isinstance(job.feed, Stream) else None
            records.append(
                formats.JobRecord(
                    identity=identity, epoch=epoch, step=step, weight_exponent=exponent
                )
            )
        with devices.failing_together(self.mesh):
            if self.writes:
                storage.write(
                    self.path, "checkpoint", formats.CheckpointRecord(jobs=records), tensors
                )
        self.written = positions

    def _read(self, file: storage.Reader, exact: list[Json]) -> list[tuple[Run, Position, History]]:
        tensors, records, found = file.tensors(), file.record["jobs"], []
        if len(records) != len(self.jobs):
            raise _another("number of models or folds")
        for number, (job, record) in enumerate(zip(self.jobs, records, strict=True)):
            stored: formats.Identity = record["identity"]
            identity = self._compared(job, exact[number], stored)
            position = Position(int(record["epoch"]), int(record["step"]))
            if position > (self.options.epochs, 0):
                raise ValueError(
                    f"it is already past epochs={self.options.epochs}, with {position.epoch} done. "
                    "Ask for more."
                )
            runs = _restored(job.start, tensors, _prefix(number))
            # Format 1 drew the first params of a sweep with rbg keys in a way that was wrong.
            if file.version > 1 or not job.plan.group or key_bits(runs.shuffle_key).shape[-1] == 2:
                _compare_starts(job, identity, stored, runs)
            identity["start"] = stored["start"]
            identity["start_positive"] = stored["start_positive"]
            self.identities.append(identity)
            if isinstance(job.feed, Stream):
                job.feed.exponent = record["weight_exponent"]
            folder = f"{_prefix(number)}history/"
            history = {
                k.removeprefix(folder): v for k, v in tensors.items() if k.startswith(folder)
            }
            found.append((runs, position, history))
        return found

    def _compared(self, job: Job, exact: Json, stored: formats.Identity) -> formats.Identity:
        for name in exact | stored["exact"]:
            if exact.get(name) != stored["exact"].get(name):
                raise _another(name)
        identity = _identity(job, exact, stored)
        if identity["environment"] == stored["environment"]:
            ours, theirs = identity["digests"], stored["digests"]
            changed = [name for name in ours | theirs if ours.get(name) != theirs.get(name)]
        else:
            before, now = stored["environment"] or {}, fingerprint.environment()
            others = ", ".join(name for name in now if before.get(name) != now[name])
            self.doubt = f"with another {others}" if before else "by an earlier jaxnn"
            # Where 16-bit results are rounded depends on the versions.
            is_coarse = any(isinstance(p.layer, LowPrecision) for p in places(job.plan.task.body))
            tolerances = {"model's function": 3e-2} if is_coarse else {}
            changed = [
                name
                for name, values in identity["probes"].items()
                if not probes.agree(values, stored["probes"][name], tolerances.get(name, 3e-4))
            ]
        if changed:
            raise _another(changed[0])
        return identity


def _identity(job: Job, exact: Json, stored: formats.Identity | None = None) -> formats.Identity:
    plan, now, environment = job.plan, job.start.train_state, fingerprint.environment()
    first = job.start if plan.group is None else jax.tree.map(lambda leaf: leaf[0], job.start)
    rows = fingerprint.example(job, stored["example"] if stored else None)
    start, start_positive = fingerprint.sketches(now.params, now.state)
    same_place = stored and stored["environment"] == environment
    return formats.Identity(
        exact=exact,
        start=start,
        start_positive=start_positive,
        environment=environment,
        digests=fingerprint.digests(plan, first, rows),
        probes=stored["probes"] if stored and same_place else probes.probes(plan, first, rows),
        example=None if plan.rows else [list(array.shape) for array in rows.arrays],
    )


def _compare_starts(
    job: Job, identity: formats.Identity, stored: formats.Identity, runs: Run
) -> None:
    def known() -> Iterator[Sequence[Json]]:
        yield stored["start"], stored["start_positive"] or identity["start_positive"]
        # Passing a run's own result back in, to go on from it, names the same run.
        yield fingerprint.sketches(runs.train_state.params, runs.train_state.state)
        yield fingerprint.sketches(*kept_weights(job.plan, runs))

    ours = identity["start"], identity["start_positive"]
    if not any(all(map(probes.agree, ours, theirs)) for theirs in known()):
        raise _another("set of starting params or state")


def _restored(start: Run, tensors: dict[str, Leaf], prefix: str) -> Run:
    """The file's run, with the types and the placement of `start`."""
    went_on = f"{prefix}first_epoch/0" in tensors
    start = start._replace(first_epoch=start.epochs_run if went_on else None)
    names, (leaves, structure) = _tensor_names(start, prefix), jax.tree.flatten(start)
    parts = tuple(f"{prefix}{part}/" for part in formats.RUN_PARTS)
    found = {name: tensor.shape for name, tensor in tensors.items() if name.startswith(parts)}
    if found != {name: key_bits(leaf).shape for name, leaf in zip(names, leaves, strict=True)}:
        raise _another("optimizer")

    def restored(name: str, like: Array) -> Array:
        array = jnp.array(tensors[name], key_bits(like).dtype)
        if is_key(like):
            array = jax.random.wrap_key_data(array, impl=jax.random.key_impl(like))
        return jax.device_put(array, like.sharding) if like.committed else array

    return jax.tree.unflatten(structure, map(restored, names, leaves))


def _another(what: str) -> ValueError:
    return ValueError(
        f"it comes from another run, with a different {what}. It was left alone. To start "
        "afresh, delete it or choose another path."
    )
