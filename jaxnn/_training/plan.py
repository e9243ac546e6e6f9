"""What is fixed in the compiled loop, and what it carries."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from jaxnn._backend import devices
from jaxnn._core import checks, sums
from jaxnn._core.arrays import is_key, key_bits, structs, widen
from jaxnn._core.types import Array, Leaf, Optimizer, Params, PyTree, State, Unchecked
from jaxnn._layers.structure import promises
from jaxnn._scoring.task import Task
from jaxnn._scoring.tiling import Tiling
from jaxnn._training import optimizers
from jaxnn._training.gradient import Objective
from jaxnn._training.options import Augment
from jaxnn._training.state import (
    TrainState,
    init_train_state,
    refuse_other_frozen,
    rejoined,
    trainable,
)

# Tags that keep the streams drawn from the user's key apart, from each other and from the
# small numbers that `Sequential.init` folds in.
STEP_STREAM, SHUFFLE_STREAM, INIT_STREAM, REPEAT_STREAM = range(2**30, 2**30 + 4)
AUGMENT_STREAM, VALIDATION_STREAM, FOLD_STREAM = range(2**30 + 4, 2**30 + 7)
Total = tuple[Array, Array]  # A running sum, and what rounding has dropped from it.


class Run(NamedTuple):
    """What the loop carries for one run. In a sweep every array has a leading run axis."""

    train_state: TrainState
    shuffle_key: Array
    setting: dict[str, Array]  # The arguments of `make_optimizer`.
    best: tuple[Params, State] | None  # Kept only with patience.
    best_loss: Array  # The watched figure, negated if higher is better.
    best_epoch: Array
    epochs_run: Array
    epoch_loss: dict[str, Total]  # For each term, its weighted sum and its weight.
    stopped: Array
    failed: Array
    first_epoch: Array | None  # For a run that goes on from a TrainState: its shuffles so far.
    average: tuple[Params, Array] | None  # With ema: the debiased average, and its steps.
    weights_seen: Total | None  # For a stream: the weight and the number of its live entries.


@dataclasses.dataclass(frozen=True)
class Plan:
    """All that is fixed in the compiled loop. Equal plans share it."""

    objective: Objective
    optimizer: Unchecked  # In a sweep, the function that makes one from a setting.
    terms: tuple[str, ...]
    rows: int  # Those that an epoch draws from. A stream has 0, and batches of its own size.
    batch: int
    drop_last: bool
    augment: Augment | None
    ema: float | None
    patience: int | None
    watched: str | None  # The figure that decides the best epoch. None: the last one is.
    sign: int  # -1 if higher is better.
    min_delta: float
    validation_batch: int | None
    keeps_dead_rows: bool
    streamed: bool  # Whether the host sends the batches, and closes each epoch.
    mesh: Mesh | None
    group: int | None = None  # How many runs step together. None: there is no run axis.

    @property
    def task(self) -> Task:
        return self.objective.task

    @property
    def steps(self) -> int:
        """The steps in an epoch, or 0 if they are not known."""
        return self.rows and (
            self.rows // self.batch if self.drop_last else -(-self.rows // self.batch)
        )

    @property
    def is_full_batch(self) -> bool:
        return 0 < self.rows == self.batch

    @property
    def fills(self) -> bool:
        """Whether a short batch is filled up. The user's code gets it as it is."""
        sees_rows = not self.task.loss_is_rowwise or self.augment is not None
        return not sees_rows and promises(self.task.body).ignores_masked_rows

    @property
    def slots(self) -> int:
        """The rows of a batch, with the filler that makes equal shares for the devices."""
        return devices.round_up(self.batch, self.row_mesh) if self.fills else self.batch

    @property
    def row_mesh(self) -> Mesh | None:
        """A sweep splits runs over the mesh, and a single run splits rows."""
        return self.mesh if self.group is None else None

    @property
    def tiling(self) -> Tiling:
        most = self.group and max(self.batch, 256)  # Validation must fit a group's memory too.
        return Tiling(
            self.validation_batch or most,
            self.objective.cpu,
            self.row_mesh,
            bool(self.validation_batch),
        )

    def make_optimizer(self, setting: dict[str, Array]) -> Optimizer:
        return self.optimizer if self.group is None else self.optimizer(**setting)

    def key_for(self, key: Array, number: Leaf) -> Array:
        if self.group is not None and key_bits(key).size > 2:
            # Under vmap, rbg keys draw every run's numbers from the first run's key.
            bits = key_bits(key)[:2] + 2 * key_bits(key)[2:]
            key = jax.random.wrap_key_data(bits, impl="threefry2x32")
        return jax.random.fold_in(key, number)

    def each_run(self, function: Callable[..., PyTree], runs: PyTree, *shared: PyTree) -> PyTree:
        """Applies `function(run, *shared)` to the one run, or to every run of a sweep."""
        if self.group is None:
            return function(runs, *shared)
        size = self.group

        def local(runs: PyTree, shared: tuple[PyTree, ...]) -> PyTree:
            count, together = (
                len(jax.tree.leaves(runs)[0]),
                jax.vmap(lambda a: function(a, *shared)),
            )
            if count == size:
                return together(runs)
            # The batch_size of lax.map fails on an empty array.
            groups = jax.tree.map(lambda a: a.reshape(count // size, size, *a.shape[1:]), runs)
            results = jax.lax.map(together, groups)
            return jax.tree.map(lambda a: a.reshape(count, *a.shape[2:]), results)

        if self.mesh is None:
            return local(runs, shared)
        specs: PyTree = {"in_specs": (devices.SPLIT, devices.WHOLE), "out_specs": devices.SPLIT}
        return jax.shard_map(local, mesh=self.mesh, check_vma=False, **specs)(runs, shared)


def new_run(plan: Plan, start: Params, state: State, key: Array, setting: dict[str, Array]) -> Run:
    """A run from params, or one that goes on from a `TrainState`."""
    goes_on = isinstance(start, TrainState)
    params, state = (start.params, start.state) if goes_on else (start, state)
    optimizer, step_key = plan.make_optimizer(setting), jax.random.fold_in(key, STEP_STREAM)
    now = init_train_state(plan.task.body, params, optimizer, key=step_key, state=state)
    if goes_on:
        refuse_other_frozen(plan.task.body, start)
        if jax.tree.flatten(structs(start.opt_state)) != jax.tree.flatten(structs(now.opt_state)):
            raise ValueError(
                "this TrainState comes from another kind of optimizer. Pass that one, or start "
                "afresh from its .params and .state."
            )
        opt_state = (
            optimizers.with_settings(start.opt_state, now.opt_state) if setting else start.opt_state
        )
        now = dataclasses.replace(start, opt_state=opt_state, key=checks.random_key(start.key))
    free = jax.tree.map(
        widen, optimizers.evaluation_params(now.opt_state, trainable(now.params, now.frozen))
    )
    run = Run(
        now,
        jax.random.fold_in(key, SHUFFLE_STREAM),
        setting,
        best=None,
        best_loss=jnp.array(jnp.inf, float),
        best_epoch=jnp.int32(0),
        epochs_run=jnp.int32(0),
        epoch_loss={name: sums.start_total(jnp.zeros(2)) for name in plan.terms},
        stopped=jnp.bool_(False),
        failed=jnp.bool_(False),
        first_epoch=-(-now.step // max(1, plan.steps)) if goes_on else None,
        average=None if plan.ema is None else (free, jnp.int32(0)),
        weights_seen=None if plan.rows else sums.start_total(jnp.zeros(2)),
    )
    run = run._replace(best=(evaluation_params(run), now.state) if plan.patience else None)
    return jax.tree.map(
        lambda a: a if is_key(a) else jnp.asarray(a).astype(jnp.asarray(a).dtype), run
    )


def evaluation_params(run: Run) -> Params:
    """The params that validation scores, and that the result has."""
    now = run.train_state
    free = trainable(now.params, now.frozen)
    if run.average is None:
        return rejoined(optimizers.evaluation_params(now.opt_state, free), now.params, now.frozen)
    return rejoined(
        jax.tree.map(lambda a, p: a.astype(p.dtype), run.average[0], free), now.params, now.frozen
    )
