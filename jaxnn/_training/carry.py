"""What is fixed in the compiled loop (`LoopConfig`), and what it carries from step to step."""

import dataclasses
import functools
from collections.abc import Callable, Hashable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jaxnn._backend import devices
from jaxnn._backend.layouts import Layout
from jaxnn._core import checks, paths, sums
from jaxnn._core.arrays import in_types_of, is_key, key_bits, widen
from jaxnn._core.signatures import by_code
from jaxnn._core.types import Array, Leaf, Optimizer, Params, PyTree, Shape, State, Unchecked
from jaxnn._engine.route import Route
from jaxnn._engine.task import Task
from jaxnn._training import optimizers
from jaxnn._training.frozen import rejoined, trainable
from jaxnn._training.objective import Objective
from jaxnn._training.options import AfterStep, Augment, Track
from jaxnn._training.state import TrainState, init_train_state, refuse_other_frozen

# Tags that keep the streams drawn from the user's key apart, from each other and from the
# small numbers that `Sequential.init` folds in.
STEP_STREAM, SHUFFLE_STREAM, INIT_STREAM, REPEAT_STREAM = range(2**30, 2**30 + 4)
AUGMENT_STREAM, VALIDATION_STREAM, FOLD_STREAM = range(2**30 + 4, 2**30 + 7)
RunningSum = tuple[Array, Array]  # The sum so far, and what rounding has dropped from it.


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class LoopConfig:
    """All that is fixed in the compiled loop. Equal ones share it.

    Functions are compared by their code, and by the digest in `objective.version`.
    """

    objective: Objective
    optimizer: Unchecked  # In a sweep, the function that makes one from a setting.
    rows: int  # Those that an epoch draws from. A loader has 0, and batches of its own size.
    batch: int
    drop_last: bool
    augment: Augment | None
    keeps_dead_rows: bool  # Whether `augment` gets the values of rows of weight 0.
    track: Track | None
    after_step: AfterStep | None
    terms: tuple[str, ...]  # The names of the loss's terms, and of the model's side outputs.
    shapes: tuple[Shape, ...]  # Those of their means.
    tracked: tuple[str, ...]
    counts_steps: bool  # Whether the host ends the history's entries, and not the end of an epoch.
    validates: bool
    fills: bool  # Whether a short batch is filled up. Code with no traits gets it as it is.
    averages: bool
    keeps_best: bool
    monitor: str | None  # The figure that decides the best epoch. None: the last one is.
    sign: int  # -1 if higher is better.
    validation_route: Route | None  # For validation data that is given whole.
    mesh: Mesh | None
    layout: Layout | None  # Of sharded params.
    is_large: bool  # Whether the carry is updated in place, because a copy would cost too much.
    group: int | None = None  # How many runs of a sweep step together. None: there is one run.

    @functools.cached_property
    def _signature(self) -> Hashable:
        return by_code(self)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, LoopConfig) and self._signature == other._signature

    def __hash__(self) -> int:
        return hash((self.task, self.rows, self.batch, self.group))

    @property
    def task(self) -> Task:
        return self.objective.task

    @property
    def steps(self) -> int:
        """The steps in an epoch, or 0 if they are not known."""
        if not self.rows:
            return 0
        return self.rows // self.batch if self.drop_last else -(-self.rows // self.batch)

    @property
    def is_full_batch(self) -> bool:
        return 0 < self.rows == self.batch

    @property
    def slots(self) -> int:
        """The rows of a batch, with the filler that makes equal shares for the devices."""
        return devices.round_up(self.batch, self.row_mesh) if self.fills else self.batch

    @property
    def splits_runs(self) -> bool:
        """Whether the mesh shares out a sweep's runs, and not the rows of each batch."""
        return self.group is not None and self.mesh is not None and self.layout is None

    @property
    def row_mesh(self) -> Mesh | None:
        return None if self.splits_runs else self.mesh

    @property
    def cpu(self) -> bool:
        return bool(self.objective.route.target.cpu)

    def along(self, route: Route) -> "LoopConfig":
        """For a loader's batch, whose shape may call for another route than the first one's."""
        if route == self.objective.route:
            return self
        return dataclasses.replace(self, objective=dataclasses.replace(self.objective, route=route))

    def make_optimizer(self, setting: dict[str, Array]) -> Optimizer:
        return self.optimizer if self.group is None else self.optimizer(**setting)

    def key_for(self, key: Array, number: Leaf) -> Array:
        if self.group is not None and key_bits(key).size > 2:
            # Under vmap, rbg keys draw every run's numbers from the first run's key.
            bits = key_bits(key)[:2] + 2 * key_bits(key)[2:]
            key = jax.random.wrap_key_data(bits, impl="threefry2x32")
        return jax.random.fold_in(key, number)

    def sharded(self, tree: PyTree) -> PyTree:
        """`tree`, in which all that has the shapes of sharded params is sharded like them."""
        return self.layout.constrain(tree, self.mesh) if self.layout and self.mesh else tree

    def each_run(self, function: Callable[..., PyTree], runs: PyTree, *shared: PyTree) -> PyTree:
        """Applies `function(run, *shared)` to the one run, or to every run of a sweep."""
        if self.group is None:
            return function(runs, *shared)
        size = self.group

        def in_groups(runs: PyTree, shared: tuple[PyTree, ...]) -> PyTree:
            count = len(jax.tree.leaves(runs)[0])
            together = jax.vmap(lambda run: function(run, *shared))
            if count == size:
                return together(runs)
            # The batch_size of lax.map fails on an empty array.
            groups = jax.tree.map(lambda a: a.reshape(count // size, size, *a.shape[1:]), runs)
            results = jax.lax.map(together, groups)
            return jax.tree.map(lambda a: a.reshape(count, *a.shape[2:]), results)

        if not self.splits_runs:
            return in_groups(runs, shared)
        specs: PyTree = {"in_specs": (devices.SPLIT, devices.WHOLE), "out_specs": devices.SPLIT}
        return jax.shard_map(in_groups, mesh=self.mesh, check_vma=False, **specs)(runs, shared)


class Constants(NamedTuple):
    """What the loop reads and never changes. They are arguments, so new ones compile nothing."""

    frozen_params: Params  # With None at the other leaves. None: the carry holds all the params.
    mean_weight: Array | None  # Of the whole data set's live entries.
    patience: Array | np.int32
    min_delta: Array
    ema_rate: Array  # 1 minus the decay.
    log_ema_decay: Array
    ends_epochs: Array | np.bool_  # Whether each epoch is an entry of the history.


class Weights(NamedTuple):
    params: Params
    state: State


class Average(NamedTuple):
    params: Params  # Debiased, and without the frozen leaves.
    steps: Array


class Carry(NamedTuple):
    """One run so far. In a sweep every array has a leading axis of runs.

    In a run by steps, all fields but `first_epoch` mean an entry of the history by "epoch".
    """

    train_state: TrainState
    shuffle_key: Array
    setting: dict[str, Array]  # The arguments of `make_optimizer`.
    best: Weights | None  # Kept only with patience.
    best_loss: Array  # The monitored figure, negated if higher is better.
    best_epoch: Array  # Below 0 if it lies in the run that this one goes on from.
    epochs_run: Array
    epoch_sums: dict[str, RunningSum]  # For each term and tracked figure: its sum and its weight.
    stopped: Array
    failed: Array
    first_epoch: Array  # The epochs of the run that this one goes on from.
    average: Average | None
    # The running statistics of the params that are scored, if those are not the ones that train.
    evaluation_state: State
    weights_seen: RunningSum | None  # For a loader: the weight and the number of its live entries.
    skips: Array | None = None  # The skipped steps of which the optimizer keeps no count.

    def map_params(self, function: Callable[[Params], Params]) -> "Carry":
        now = dataclasses.replace(self.train_state, params=function(self.train_state.params))
        best = self.best and self.best._replace(params=function(self.best.params))
        return self._replace(train_state=now, best=best)


def with_frozen(carry: Carry, frozen_params: Params) -> Carry:
    """Frozen params travel beside the carry, since a compiled call copies all that it returns."""
    if frozen_params is None:
        return carry

    def merged(params: Params) -> Params:
        return jax.tree.map(
            lambda a, b: b if a is None else a, params, frozen_params, is_leaf=lambda a: a is None
        )

    return carry.map_params(merged)


def without_frozen(carry: Carry, frozen_params: Params) -> Carry:
    if frozen_params is None:
        return carry
    return carry.map_params(lambda params: trainable(params, carry.train_state.frozen))


def evaluation_weights(carry: Carry) -> Weights:
    """What validation scores, and what the result has."""
    now = carry.train_state
    params = trainable(now.params, now.frozen)
    if carry.average is None:
        params = optimizers.evaluation_params(now.opt_state, params)
    else:
        params = jax.tree.map(lambda a, p: a.astype(p.dtype), carry.average.params, params)
    state = now.state if carry.evaluation_state is None else carry.evaluation_state
    return Weights(rejoined(params, now.params, now.frozen), state)


def new_carry(
    config: LoopConfig, start: Params, state: State, key: Array, setting: dict[str, Array]
) -> Carry:
    """A run from params, or one that goes on from a `TrainState`."""
    now = _first_train_state(config, start, state, key, setting)
    progress = start.progress or {} if isinstance(start, TrainState) else {}
    is_averaged = config.averages or optimizers.averages(now.opt_state)
    shapes = dict(zip(config.terms, config.shapes, strict=True)) | dict.fromkeys(config.tracked, ())
    no_sums = {name: sums.start_total(jnp.zeros((*shape, 2))) for name, shape in shapes.items()}
    seen = progress.get("weights_seen", no_sums["loss"])
    seen = seen if seen[0].shape == no_sums["loss"][0].shape else no_sums["loss"]
    carry = Carry(
        now,
        jax.random.fold_in(key, SHUFFLE_STREAM),
        setting,
        best=None,
        best_loss=jnp.array(jnp.inf, float),
        best_epoch=jnp.int32(0),
        epochs_run=jnp.int32(0),
        epoch_sums=no_sums,
        stopped=jnp.bool_(False),
        failed=jnp.bool_(False),
        first_epoch=progress.get(
            "epoch", -(-now.step // config.steps) if config.steps else 0 * now.step
        ),
        average=_first_average(now, progress) if config.averages else None,
        evaluation_state=None,
        weights_seen=None if config.rows else tuple(seen),
        skips=progress.get("skips", 0) if optimizers.skips_uncounted(now.opt_state) else None,
    )
    if is_averaged and jax.tree.leaves(now.state):
        carry = carry._replace(evaluation_state=_from_progress(progress, "state", now.state))
    if config.keeps_best:
        carry = _with_best(carry, progress)
    # A weak type would change after one step, and compile the loop again.
    return jax.tree.map(
        lambda a: a if is_key(a) else jnp.asarray(a).astype(jnp.result_type(a)), carry
    )


def _first_train_state(
    config: LoopConfig, start: Params, state: State, key: Array, setting: dict[str, Array]
) -> TrainState:
    model, optimizer = config.task.body, config.make_optimizer(setting)
    step_key = jax.random.fold_in(key, STEP_STREAM)
    if not isinstance(start, TrainState):
        return init_train_state(model, start, optimizer, key=step_key, state=state)
    fresh = init_train_state(model, start.params, optimizer, key=step_key, state=start.state)
    refuse_other_frozen(model, start)
    if optimizers.kind(start.opt_state) != optimizers.kind(fresh.opt_state):
        raise optimizers.another_kind()
    earlier = jax.tree.leaves(start.opt_state)
    opt_state = optimizers.carried_over(earlier, fresh.opt_state, start.step)
    if setting:
        opt_state = optimizers.with_settings(opt_state, fresh.opt_state)
    return dataclasses.replace(
        start,
        opt_state=opt_state,
        key=checks.random_key(start.key),
        progress=None,
        rounding=fresh.rounding
        and {path: (start.rounding or {}).get(path, none) for path, none in fresh.rounding.items()},
    )


def _with_best(carry: Carry, progress: dict[str, PyTree]) -> Carry:
    """`progress` has a best only if this run judges as the earlier one did."""
    now = evaluation_weights(carry)
    if "best" not in progress:
        return carry._replace(best=now)
    kept = progress["best"]  # It may lack the frozen params.
    best = jax.tree.map_with_path(lambda keys, leaf: kept.get(paths.name(keys), leaf), now)
    return carry._replace(
        best=in_types_of(best, now),
        best_loss=progress["best_loss"].astype(carry.best_loss.dtype),
        best_epoch=progress["best_epoch"].astype(jnp.int32),
    )


def _first_average(now: TrainState, progress: dict[str, PyTree]) -> Average:
    params = optimizers.evaluation_params(now.opt_state, trainable(now.params, now.frozen))
    params = _from_progress(progress, "average", jax.tree.map(widen, params))
    return Average(params, progress.get("average_steps", jnp.int32(0)))


def _from_progress(progress: dict[str, PyTree], name: str, fresh: PyTree) -> PyTree:
    if name not in progress:
        return fresh
    kept = [progress[name].get(path) for path in paths.of_leaves(fresh)]
    if [getattr(a, "shape", None) for a in kept] != [a.shape for a in jax.tree.leaves(fresh)]:
        raise ValueError(
            "this TrainState's progress has an average of other params. To start the average "
            "afresh, use dataclasses.replace(train_state, progress=None)."
        )
    return in_types_of(jax.tree.unflatten(jax.tree.structure(fresh), kept), fresh)
