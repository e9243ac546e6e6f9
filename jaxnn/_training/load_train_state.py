"""Reads the `TrainState` from a checkpoint, so that training can continue with other options.

A checkpoint stores a `Run`: a pytree of the loop's counters and a `learner`, which holds the
`TrainState`. In error messages, "it" is the checkpoint, whose path is put in front.
"""

from __future__ import annotations

import dataclasses
import errno
import os
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from jaxnn._backend.param_sharding import ParamSharding
from jaxnn._core import paths
from jaxnn._core.arrays import abstract_like, is_key
from jaxnn._core.types import AnyArray, FilePath, Optimizer, Params, PyTree
from jaxnn._files import migrations, storage, trees
from jaxnn._files.folders import CheckpointFolder, make_store
from jaxnn._files.formats import StoredCheckpoint, StoredRun
from jaxnn._model.boundary import api_boundary
from jaxnn._model.layer import Layer, require_layer
from jaxnn._model.sharding import Rules, shardings
from jaxnn._model.structure import abstract_params
from jaxnn._training import identity, optimizers, progress, run_tensors
from jaxnn._training.learner import init_learner
from jaxnn._training.run import Run, init_run
from jaxnn._training.state import TrainState, get_trainable_params


@api_boundary
def load_train_state(
    path: FilePath | CheckpointFolder,
    model: Layer,
    optimizer: Optimizer,
    *,
    mesh: Mesh | None = None,
    rules: Rules = None,
) -> TrainState:
    """Returns the latest `TrainState` in a checkpoint of `fit` or `fit_batches`.

    Use it to continue a run with other options, such as a lower learning rate: pass the result as
    the `params` of a new call that writes to a different checkpoint. That call continues from the
    position in the data where the saved run stopped. To resume with the same options, you do not
    need this function. Just repeat the original call.

    Args:
        path: The checkpoint's file or folder.
        model: The saved run's model, or a model with the same params and frozen layers.
        optimizer: An optimizer of the same kind as the saved run's. The learning rate, schedule and
            other hyperparameters may differ. A schedule continues from the total number of updates.
        mesh: A `jax.sharding.Mesh`. If it is given, the arrays are read directly onto its devices,
            and sharded as in `shardings`.
        rules: How to shard the params over `mesh`, as in `shardings`.

    Raises:
        FileNotFoundError: If there is no checkpoint at `path`.
        ValueError: If the checkpoint is from a sweep, or has different params or a different kind
            of optimizer.

    >>> import tempfile
    >>> import jaxnn
    >>> key, model = jax.random.key(0), jaxnn.Dense(2, 2)
    >>> x, y = np.array([[1.0, 0.0], [0.0, 1.0], [2.0, 0.0], [0.0, 2.0]]), np.array([0, 1, 0, 1])
    >>> options = dict(optimizer=optax.sgd(1), key=key, epochs=3)
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     path = f"{folder}/run.safetensors"
    ...     result = jaxnn.fit(model, model.init(key), x, y, checkpoint=path, **options)
    ...     train_state = jaxnn.load_train_state(path, model, optax.sgd(0.1))
    >>> print(train_state.step)
    3
    """
    require_layer("model", model)
    optimizers.check_optimizer(optimizer)
    if rules is not None and mesh is None:
        raise ValueError("rules= says how to shard the params over a mesh, so it needs mesh=.")
    if not isinstance(path, CheckpointFolder) and os.path.isdir(path):
        path = CheckpointFolder(path)
    store = make_store(path, mesh)
    if (stored := store.latest()) is None:
        raise FileNotFoundError(errno.ENOENT, "there is no checkpoint", os.fspath(store.path))
    layout = None
    if mesh is not None:
        sharded_params = jax.tree.map(
            lambda a, sharding: a.update(sharding=sharding),
            abstract_params(model),
            shardings(model, mesh, rules),
        )
        layout = ParamSharding.from_params(sharded_params) or ParamSharding(mesh, ())
    with storage.explain_file_errors(store.path, "checkpoint"):
        return _read_train_state(stored, model, optimizer, layout)


def _read_train_state(
    file: StoredCheckpoint, model: Layer, optimizer: Optimizer, layout: ParamSharding | None
) -> TrainState:
    record = file.records[0]
    if migrations.has_other_part_names(record, identity.describe_model(model)):
        raise ValueError("its params have other names than this model's.")
    like = _abstract_run(model, optimizer, record["key_impl"])
    reader = _TensorReader(
        migrations.open_run(file, 0, model, run_tensors.flatten_with_names(like), exact=None),
        layout,
    )
    if reader.stored.shapes["reports"].shape:  # Only a sweep's counters have an axis of runs.
        raise ValueError("it comes from a sweep. Resume the sweep, and take its train_state.")
    train_state = like.learner.train_state
    names = ["params", "state", "key", "step", "rounding"]  # "rounding": errors of 16-bit params.
    train_state = dataclasses.replace(
        train_state, **reader.read_fields("learner/train_state/", train_state, names)
    )
    train_state = dataclasses.replace(
        train_state, opt_state=reader.read_opt_state(optimizer, train_state)
    )
    # The moving average of the params and its running statistics, the running sum and count of
    # the sample weights, and the number of steps that the optimizer skipped.
    names = ["average", "average_state", "weights_seen", "skips"]
    learner = like.learner._replace(
        train_state=train_state, **reader.read_fields("learner/", like.learner, names)
    )
    # A report is one item of the history. The `best` fields are for early stopping.
    run_names = "first_epoch", "position", "reports", "best", "best_value", "best_report"
    run = like._replace(learner=learner, **reader.read_fields("", like, run_names))
    exact = record["identity"]["exact"]  # Includes the options of the saved call.
    reports_per_validation = (exact["validate_every"] or 1) // (exact["report_every"] or 1)
    # "judge" is a hash of the metric and data that selected the best params.
    saved_progress = progress.from_run(
        run, record["judge"], reports_per_validation, record["loader"]
    )
    return dataclasses.replace(train_state, progress=saved_progress)


def _abstract_run(model: Layer, optimizer: Optimizer, key_impl: str) -> Run:
    """Returns an abstract `Run`, the pytree in a checkpoint, with every optional field set."""

    def run(params: Params) -> Run:
        key = jax.random.key(0, impl=key_impl)
        learner = init_learner(
            model,
            lambda: optimizer,
            keeps_average=True,
            weights_seen_shape=(2,),
            initial=params,
            state=model.init_state(),
            key=key,
            hyperparams={},
        )
        start = dict.fromkeys(("epoch", "epoch_step", "row"), 0)
        return init_run(
            learner._replace(skips=jnp.int32(0)),
            key,
            sum_shapes={},
            keeps_best=True,
            progress=start,
        )

    return jax.eval_shape(run, abstract_params(model))


@dataclasses.dataclass
class _TensorReader:
    """A reader of one stored run's tensors. With `layout`, it shards them like the params."""

    stored: StoredRun
    layout: ParamSharding | None

    def read_fields(self, prefix: str, like: PyTree, names: Sequence[str]) -> dict[str, PyTree]:
        """Reads the named fields of `like`. An optional field that is not stored becomes None."""
        return {name: self._read_field(prefix + name, getattr(like, name)) for name in names}

    def _read_field(self, path: str, like: PyTree) -> PyTree:
        found, name = run_tensors.names_within(list(self.stored.shapes), path), path.split("/")[-1]
        if not found and name not in ("params", "state"):
            return None
        if name == "rounding":  # Its keys are the paths of the 16-bit params.
            like = {trees.last_key(key): self.stored.shapes[key] for key in found}
        if name == "weights_seen":  # Its shape depends on the number of loss terms.
            like = tuple(self.stored.shapes[key] for key in found)
        names = list(run_tensors.flatten_with_names(like, path))
        if sorted(names) != sorted(found) or (tree := self._read_tensors(names, like)) is None:
            raise ValueError(f"the names or shapes in its {name} differ from this model's.")
        return tree

    def _read_tensors(self, names: list[str], like: PyTree) -> PyTree | None:
        """Reads tensors into the structure of `like`, keeping their stored dtypes.

        Returns None if the shapes differ.
        """
        leaves, structure = jax.tree.flatten(like)
        dtypes = [jax.dtypes.canonicalize_dtype(self.stored.shapes[name].dtype) for name in names]
        leaves = [
            a if is_key(a) else a.update(dtype=t) for a, t in zip(leaves, dtypes, strict=True)
        ]
        sharding: Any = [None] * len(names)
        if self.layout:
            sharding = jax.tree.leaves(self.layout.shardings(like, self.layout.mesh))
        like = jax.tree.unflatten(structure, leaves)
        return run_tensors.read_tree(self.stored, names, like, sharding.__getitem__)

    def read_opt_state(self, optimizer: Optimizer, train_state: TrainState) -> PyTree:
        """Reads the optimizer state into the structure of the abstract `train_state.opt_state`."""
        record, like = self.stored.record, train_state.opt_state
        old: list[AnyArray] = [self.stored.shapes[name] for name in record["opt_state"]]
        # For each leaf of `like`, its index in `old`, or None for the counter of a new schedule.
        sources = optimizers.match_leaves(old, like)
        if sources is None or record["optimizer"] not in (None, optimizers.state_type_names(like)):
            raise optimizers.wrong_optimizer_error()
        # Each tensor is read under its new path, which determines its sharding.
        new = paths.leaves_by_path(like)
        taken = {path: i for path, i in zip(new, sources, strict=True) if i is not None}
        names = [record["opt_state"][taken[path]] for path in sorted(taken)]
        self._check_same_params(names, sorted(taken), train_state.params)
        found: PyTree = self._read_tensors(names, {path: new[path] for path in taken})
        for path, i in taken.items():
            old[i] = found[path]
        opt_state = optimizers.transfer_state(old, like, train_state.step)
        return optimizers.copy_hyperparams(
            opt_state, _init_scalar_state(optimizer, abstract_like(train_state))
        )

    def _check_same_params(self, names: list[str], new_paths: list[str], params: Params) -> None:
        """Raises if optimizer state would go to another param, as when another part is frozen."""
        if self.stored.notice:  # The file's format does not record to which param a tensor belongs.
            return
        pairs = zip(paths.leaf_paths(params), run_tensors.flatten_with_names(params), strict=True)
        names_of = dict(pairs)
        for name, new_path in zip(names, new_paths, strict=True):
            # The optimizer's fields come first in a path, and then the path of the param.
            suffixes = (new_path[i + 1 :] for i, c in enumerate(new_path) if c == "/")
            param = next((suffix for suffix in suffixes if suffix in names_of), None)
            if param and not name.endswith(f"/{names_of[param]}"):
                raise ValueError(
                    f"it has no optimizer state for the param {param}. Pass a model with the same "
                    "frozen parts as the saved run's."
                )


def _init_scalar_state(optimizer: Optimizer, like: TrainState) -> PyTree:
    """Returns a fresh optimizer state in which every non-scalar array is replaced by a zero.

    That gives the optimizer's hyperparameters without allocating any large array.
    """
    trainable_params: Params = get_trainable_params(like)

    def init_scalars() -> PyTree:
        fresh = optimizers.init_opt_state(optimizer, jax.tree.map(jnp.zeros_like, trainable_params))
        return jax.tree.map(lambda leaf: leaf if not leaf.shape else jnp.zeros(()), fresh)

    return jax.jit(init_scalars)()
