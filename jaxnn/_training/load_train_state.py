"""`load_train_state`: the state in a checkpoint, to go on with other options."""

import dataclasses
import errno
import os
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from jaxnn._backend.param_sharding import ParamSharding
from jaxnn._core import paths
from jaxnn._core.arrays import abstract_like, is_key
from jaxnn._core.errors import entry_point
from jaxnn._core.types import AnyArray, FilePath, Optimizer, Params, PyTree, Unchecked
from jaxnn._files import migrations, storage, trees
from jaxnn._files.folders import CheckpointFolder, store_for
from jaxnn._files.formats import StoredCheckpoint, StoredRun
from jaxnn._model.layer import Layer, require_layer
from jaxnn._model.sharding import Rules, shardings
from jaxnn._model.structure import abstract_params
from jaxnn._training import optimizers, progress, run_tensors
from jaxnn._training.frozen import trainable
from jaxnn._training.learner import first_learner
from jaxnn._training.run import Run, new_run
from jaxnn._training.state import TrainState


@entry_point
def load_train_state(
    path: FilePath | CheckpointFolder,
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
            abstract_params(model),
            shardings(model, mesh, rules),
        )
        layout = ParamSharding.of(placed) or ParamSharding(mesh, ())
    with storage.explain_file_errors(store.path, "checkpoint"):
        return _read(stored, model, optimizer, layout)


def _read(
    file: StoredCheckpoint, model: Layer, optimizer: Optimizer, layout: ParamSharding | None
) -> TrainState:
    record = file.records[0]
    like = _abstract_run(model, optimizer, record["key_impl"])
    reader = _Reader(migrations.open_run(file, 0, run_tensors.by_name(like), None), layout)
    if reader.stored.shapes["reports"].shape:
        raise ValueError("it is a sweep's. Resume the sweep, and take its train_state.")
    now = like.learner.train_state
    parts = "params", "state", "key", "step", "rounding"
    now = dataclasses.replace(now, **reader.fields("learner/train_state/", now, parts))
    now = dataclasses.replace(now, opt_state=reader.opt_state(optimizer, now))
    parts = "average", "average_state", "weights_seen", "skips"  # type: ignore[assignment]
    learner = like.learner._replace(
        train_state=now, **reader.fields("learner/", like.learner, parts)
    )
    counts = "first_epoch", "position", "reports", "best", "best_value", "best_report"
    run = like._replace(learner=learner, **reader.fields("", like, counts))
    exact = record["identity"]["exact"]
    reports_per_validation = (exact["validate_every"] or 1) // (exact["report_every"] or 1)
    left = progress.of_run(run, record["judge"], reports_per_validation, record["loader"])
    return dataclasses.replace(now, progress=left)


def _abstract_run(model: Layer, optimizer: Optimizer, key_impl: str) -> Run:
    """A run of this model with every optional part."""

    def run(params: Params) -> Run:
        key = jax.random.key(0, impl=key_impl)
        learner = first_learner(
            model, lambda: optimizer, True, (2,), params, model.init_state(), key, {}
        )
        start = dict.fromkeys(("epoch", "epoch_step", "row"), 0)
        return new_run(learner._replace(skips=jnp.int32(0)), key, {}, True, start)

    return jax.eval_shape(run, abstract_params(model))


@dataclasses.dataclass
class _Reader:
    stored: StoredRun
    layout: ParamSharding | None

    def fields(self, prefix: str, like: PyTree, names: Sequence[str]) -> dict[str, PyTree]:
        """These fields of `like`. An optional one that the checkpoint lacks is None."""
        return {name: self._field(prefix + name, getattr(like, name)) for name in names}

    def _field(self, path: str, like: PyTree) -> PyTree:
        found, name = run_tensors.names_within(list(self.stored.shapes), path), path.split("/")[-1]
        if not found and name not in ("params", "state"):
            return None
        if name == "rounding":  # Its keys are the paths of those params that have 16 bits.
            like = {trees.last_key(each): self.stored.shapes[each] for each in found}
        if name == "weights_seen":  # Its shape follows from the loss.
            like = tuple(self.stored.shapes[each] for each in found)
        names = list(run_tensors.by_name(like, path))
        if sorted(names) != sorted(found) or (tree := self._tensors(names, like)) is None:
            raise ValueError(f"its {name} has other names or other shapes than this model's.")
        return tree

    def _tensors(self, names: list[str], like: PyTree) -> PyTree | None:
        """With the structure of `like`, and the checkpoint's own dtypes."""
        leaves, structure = jax.tree.flatten(like)
        dtypes = [jax.dtypes.canonicalize_dtype(self.stored.shapes[name].dtype) for name in names]
        leaves = [
            a if is_key(a) else a.update(dtype=t) for a, t in zip(leaves, dtypes, strict=True)
        ]
        where: Unchecked = [None] * len(names)
        if self.layout:
            where = jax.tree.leaves(self.layout.shardings(like, self.layout.mesh))
        like = jax.tree.unflatten(structure, leaves)
        return run_tensors.read(self.stored, names, like, where.__getitem__)

    def opt_state(self, optimizer: Optimizer, now: TrainState) -> PyTree:
        """The stored state in the form of `now.opt_state`, which is abstract."""
        record, like = self.stored.record, now.opt_state
        old: list[AnyArray] = [self.stored.shapes[name] for name in record["opt_state"]]
        sources = optimizers.sources(old, like)
        if sources is None or record["optimizer"] not in (None, optimizers.kind(like)):
            raise optimizers.another_kind()
        # Each tensor is read under the path that it will have, from which its sharding follows.
        new = paths.leaves_by_path(like)
        taken = {path: i for path, i in zip(new, sources, strict=True) if i is not None}
        names = [record["opt_state"][taken[path]] for path in sorted(taken)]
        found: PyTree = self._tensors(names, {path: new[path] for path in taken})
        for path, i in taken.items():
            old[i] = found[path]
        opt_state = optimizers.carried_over(old, like, now.step)
        return optimizers.with_settings(opt_state, _hyperparams(optimizer, abstract_like(now)))


def _hyperparams(optimizer: Optimizer, like: TrainState) -> PyTree:
    """A fresh state, with a zero for all but its single numbers. No large array is made."""
    free: Params = trainable(like.params, like.frozen)

    def numbers() -> PyTree:
        fresh = optimizers.init_opt_state(optimizer, jax.tree.map(jnp.zeros_like, free))
        return jax.tree.map(lambda leaf: leaf if not leaf.shape else jnp.zeros(()), fresh)

    return jax.jit(numbers)()
