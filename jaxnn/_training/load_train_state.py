"""`load_train_state`: the state in a checkpoint, to go on with other options."""

import dataclasses
import errno
import functools
import os

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from jaxnn._backend.layouts import Layout
from jaxnn._core import paths
from jaxnn._core.arrays import structs
from jaxnn._core.errors import entry_point
from jaxnn._core.types import Leaf, Optimizer, Params, Path, PyTree, Unchecked
from jaxnn._files import storage
from jaxnn._files.folders import CheckpointFolder, store_for
from jaxnn._files.stores import Stored
from jaxnn._model.layer import Layer, require_layer
from jaxnn._model.sharding import Rules, shardings
from jaxnn._model.structure import params_outline, state_outline
from jaxnn._training import optimizers
from jaxnn._training.carry import Average, Carry, Weights
from jaxnn._training.carry_tensors import as_keys_like, part_of
from jaxnn._training.frozen import trainable
from jaxnn._training.progress import left_by
from jaxnn._training.state import TrainState, init_train_state


@entry_point
def load_train_state(
    path: Path | CheckpointFolder,
    model: Layer,
    optimizer: Optimizer,
    *,
    mesh: Mesh | None = None,
    rules: Rules = None,
) -> TrainState:
    """The latest `TrainState` in a checkpoint of `fit` or `fit_batches`.

    Pass it as the params of a new call, with another checkpoint. That call goes on in the data
    where the run stopped.

    Args:
        path: A checkpoint's file or folder.
        model: The run's model, or one with the same params and frozen parts.
        optimizer: One of the run's kind. Its learning rate, schedule and other numbers may differ.
            A schedule gets the number of updates since the very start.
        mesh: Reads the arrays straight into `shardings(model, mesh, rules)`.
        rules: As in `shardings`.

    Raises:
        ValueError: The checkpoint is a sweep's, or has other params or another kind of optimizer.
    """
    require_layer("model", model)
    optimizers.check(optimizer)
    if rules is not None and mesh is None:
        raise ValueError("rules say how to split the params over a mesh, so they need mesh=.")
    is_folder = not isinstance(path, CheckpointFolder) and os.path.isdir(path)
    store = store_for(CheckpointFolder(path) if is_folder else path, mesh)  # type: ignore[arg-type]
    if (stored := store.latest()) is None:
        raise FileNotFoundError(errno.ENOENT, "there is no checkpoint", os.fspath(store.path))
    layout = None
    if mesh is not None:
        placed = jax.tree.map(
            lambda a, where: a.update(sharding=where),
            params_outline(model),
            shardings(model, mesh, rules),
        )
        layout = Layout.of(placed) or Layout(mesh, ())
    with storage.explaining(store.path, "checkpoint"):
        return _Reader(stored, layout).train_state(model, optimizer)


@dataclasses.dataclass
class _Reader:
    stored: Stored
    layout: Layout | None

    def train_state(self, model: Layer, optimizer: Optimizer) -> TrainState:
        record, outlines = self.stored.jobs[0], self.stored.outlines
        if outlines["step/0"].shape:
            raise ValueError("it is a sweep's. Resume the sweep, and take its train_state.")
        exact = record["identity"]["exact"]
        params = self._read("params", params_outline(model))
        state = self._read("state", state_outline(model))
        impl = record.get("key_impl", "threefry2x32" if outlines["key/0"].size == 2 else "rbg")
        key = jax.random.wrap_key_data(self._read("key", outlines["key/0"]), impl=impl)
        start = functools.partial(init_train_state, model, optimizer=optimizer)
        like = jax.eval_shape(start, params, key=key, state=state)
        step = self._read("step", like.step)
        opt_state = self._opt_state(optimizer, like, step)
        rounding = self._read("rounding", like.rounding) if "rounding/0" in outlines else None
        now = TrainState(params, state, opt_state, key, step, frozen=like.frozen, rounding=rounding)
        progress = left_by(
            self._carry(now),
            record,
            steps_per_epoch=exact.get("steps_per_epoch"),
            entries_a_validation=exact.get("validate_every", 1) // exact.get("report_every", 1),
        )
        return dataclasses.replace(now, progress=progress)

    def _read(self, part: str, like: PyTree, names: list[str] | None = None) -> PyTree:
        """A part with the structure of `like`, and the file's own types."""
        names = part_of(self.stored, part) if names is None else names
        leaves, structure = jax.tree.flatten(like)
        if [self.stored.outlines[name].shape for name in names] != [a.shape for a in leaves]:
            raise ValueError(f"its {part} has other shapes than this model's.")
        where: Unchecked = [None] * len(names)
        if self.layout:
            where = jax.tree.leaves(self.layout.shardings(like, self.layout.mesh))
        tensors = self.stored.read(dict(zip(names, where, strict=True)))
        return jax.tree.unflatten(structure, [jnp.asarray(tensors[name]) for name in names])

    def _opt_state(self, optimizer: Optimizer, like: TrainState, step: Leaf) -> PyTree:
        names = part_of(self.stored, "opt_state")
        outlines = [self.stored.outlines[name] for name in names]
        kind, sources = (
            optimizers.kind(like.opt_state),
            optimizers.sources(outlines, like.opt_state),
        )
        if sources is None or self.stored.jobs[0].get("optimizer", kind) != kind:
            raise optimizers.another_kind()
        # Each is read under the path that it will have, from which its sharding follows.
        new = paths.by_path(like.opt_state)
        taken = {path: i for path, i in zip(new, sources, strict=True) if i is not None}
        wanted = {path: outlines[i] for path, i in taken.items()}
        found = self._read("opt_state", wanted, [names[taken[path]] for path in sorted(taken)])
        for path, i in taken.items():
            outlines[i] = as_keys_like(found[path], new[path])
        opt_state = optimizers.carried_over(outlines, like.opt_state, step)
        return optimizers.with_settings(opt_state, _settings(optimizer, like))

    def _carry(self, now: TrainState) -> Carry:
        """Only the fields that `progress` is made of."""
        free, outlines = structs(trainable(now.params, now.frozen)), self.stored.outlines
        likes: dict[str, PyTree] = {
            "best": Weights(*structs((now.params, now.state))),
            "average": Average(free, structs(now.step)),
            "evaluation_state": structs(now.state),
            "weights_seen": (outlines.get("weights_seen/0"),) * 2,
        }
        likes |= dict.fromkeys(
            ("best_loss", "best_epoch", "epochs_run", "first_epoch", "skips"), outlines["step/0"]
        )
        fields: Unchecked = dict.fromkeys(Carry._fields) | {"first_epoch": jnp.int32(0)}
        fields |= {
            name: self._read(name, like) for name, like in likes.items() if f"{name}/0" in outlines
        }
        return Carry(**fields | {"train_state": now})


def _settings(optimizer: Optimizer, like: TrainState) -> PyTree:
    """A fresh state, with a zero for all but its single numbers. No large array is made."""
    free: Params = trainable(like.params, like.frozen)

    def numbers() -> PyTree:
        fresh = optimizers.start(optimizer, jax.tree.map(jnp.zeros_like, free))
        return jax.tree.map(lambda leaf: leaf if not leaf.shape else jnp.zeros(()), fresh)

    return jax.jit(numbers)()
