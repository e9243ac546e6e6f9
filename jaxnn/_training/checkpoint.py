"""Writes a run to one file, and reads it back if it is the same run."""

import json
import os
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxnn import _devices, _storage
from jaxnn._evaluation.data import Rows
from jaxnn._training import fingerprint
from jaxnn._training.feeds import Position
from jaxnn._training.loop import Plan, Run
from jaxnn._types import Path

History = dict[str, np.ndarray]


def _names(runs: Run) -> list[str]:
    """A tensor name for each leaf. Positions, unlike field names, outlast a renaming in optax."""
    parts = {**vars(runs.train_state), **runs._asdict()}
    del parts["train_state"]
    return [
        f"{part}/{i}" for part, tree in parts.items() for i, _ in enumerate(jax.tree.leaves(tree))
    ]


def _raw(leaf: Any) -> Any:
    return jax.random.key_data(leaf) if _devices.is_key(leaf) else leaf


def _weights_sketch(params: Any, state: Any) -> list[float]:
    return np.asarray(jax.jit(fingerprint.sketch)((params, state))).tolist()


class Checkpoint:
    """The checkpoint of one call of `fit` or `sweep`, whose fresh runs are `start`."""

    def __init__(self, path: Path, plan: Plan, start: Run, train: Rows, validation: Rows | None):
        self.path, self.plan = path, plan
        first = start if plan.group is None else jax.tree.map(lambda leaf: leaf[0], start)
        params = start.train_state.params
        exact = {
            "model": [fingerprint.outline(plan.task.body), plan.task.head],
            "params' shapes or dtype": [[p.shape, p.dtype.name] for p in jax.tree.leaves(params)],
            "data set": fingerprint.digest(train),
            "validation data": fingerprint.digest(validation),
            "key": np.asarray(_raw(start.shuffle_key)).tolist(),
            "grid": {name: np.asarray(values).tolist() for name, values in start.setting.items()},
            "batch_size": plan.batch,
            "patience": plan.patience,
            "set of metrics": plan.task.names if validation else None,
        }
        self.identity = {
            "exact": json.loads(json.dumps(exact)),
            "probes": fingerprint.probes(plan, first, train),
            "start": _weights_sketch(params, start.train_state.state),
        }

    def write(self, runs: Run, position: Position, history: History) -> None:
        """Every process calls this with the same values, and the first one writes."""
        with _devices.failing_together(self.plan.mesh):
            if jax.process_index() == 0 or not _devices.spans_processes(self.plan.mesh):
                tensors = dict(zip(_names(runs), map(_raw, jax.tree.leaves(runs)), strict=True))
                tensors |= {f"history/{name}": values for name, values in history.items()}
                record = {"identity": self.identity, **position._asdict()}
                _storage.write(self.path, "checkpoint", record, tensors)

    def resume(self, start: Run, epochs: int) -> tuple[Run, Position, History]:
        """Where the run stands: as the file has it or, without one, at `start`."""
        found: tuple[Run, Position, History] = start, Position(0, 0), {}
        with _devices.failing_together(self.plan.mesh):
            if os.path.exists(self.path):
                with _storage.read(self.path, "checkpoint") as file:
                    found = self._read(file, start, epochs)
            elif not os.path.isdir(os.path.dirname(os.path.realpath(self.path))):
                raise FileNotFoundError(f"the folder of the checkpoint {self.path} does not exist.")
        positions = _devices.gather(np.array(found[1]), self.plan.mesh)
        if (positions != positions[0]).any():
            raise ValueError(f"the processes must all see the same file at {self.path}.")
        return found

    def _read(
        self, file: _storage.Reader, start: Run, epochs: int
    ) -> tuple[Run, Position, History]:
        stored = file.record["identity"]
        for part, same in (("exact", lambda a, b: a == b), ("probes", fingerprint.agree)):
            for name, value in self.identity[part].items():
                if not same(value, stored[part][name]):
                    raise _another(name)
        position = Position(int(file.record["epoch"]), int(file.record["step"]))
        if position > (epochs, 0):
            raise ValueError(
                f"it is already past epochs={epochs}, with {position.epoch} done. Ask for more."
            )
        names, (leaves, structure) = _names(start), jax.tree.flatten(start)
        history = {name for name in file.names if name.startswith("history/")}
        shapes = {name: file.shape(name) for name in file.names - history}
        if shapes != {name: _raw(leaf).shape for name, leaf in zip(names, leaves, strict=True)}:
            raise _another("optimizer")
        runs = jax.tree.unflatten(structure, map(_restored, map(file.tensor, names), leaves))
        # Passing a run's own result back in, to go on from it, names the same run.
        own = (runs.train_state.params, runs.train_state.state), runs.best or (None, None)
        known = [stored["start"], *(_weights_sketch(*pair) for pair in own)]
        if not any(fingerprint.agree(self.identity["start"], sketch) for sketch in known):
            raise _another("set of starting params or state")
        return runs, position, {n.removeprefix("history/"): file.tensor(n) for n in history}


def _restored(tensor: np.ndarray, like: Any) -> Any:
    if _devices.is_key(like):
        return jax.random.wrap_key_data(jnp.array(tensor), impl=jax.random.key_impl(like))
    return jnp.array(tensor, like.dtype)


def _another(what: str) -> ValueError:
    return ValueError(
        f"it comes from another run, with a different {what}. It was left alone. To start "
        "afresh, delete it or choose another path."
    )
