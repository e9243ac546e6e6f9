"""The compiled training loop. `fit` runs it on one run, and `sweep` on a stack of them.

How far a call goes is an argument, not a shape. So one program serves any number of epochs, and
where the calls begin and end has no effect on a single bit.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding

from jaxnn import _devices, _means, _sums, _tuning
from jaxnn._arrays import widen
from jaxnn._evaluation import tiles
from jaxnn._evaluation.data import Rows
from jaxnn._evaluation.task import Task
from jaxnn._training.penalties import Penalty
from jaxnn._training.shuffle import shuffled
from jaxnn._training.step import TrainState, init_train_state, select, take_step
from jaxnn._types import Array, Params, PyTree, State

# Tags that keep the streams drawn from the user's key apart, from each other and from the
# small numbers that `Sequential.init` folds in.
STEP_STREAM, SHUFFLE_STREAM, INIT_STREAM, REPEAT_STREAM = range(2**30, 2**30 + 4)


class Run(NamedTuple):
    """What the loop carries for one run. In a sweep every array has a leading run axis."""

    train_state: TrainState
    shuffle_key: Array
    setting: dict[str, Array]  # The arguments of `make_optimizer`.
    best: tuple[Params, State] | None  # Kept only with patience.
    best_loss: Array
    best_epoch: Array
    epochs_run: Array
    epoch_loss: tuple[Array, Array]  # A running total of the loss's parts.
    stopped: Array
    failed: Array


@dataclasses.dataclass(frozen=True)
class Plan:
    """All that is fixed in the compiled loop. Equal plans share it."""

    task: Task
    optimizer: Any  # In a sweep, the function that makes one from a setting.
    penalty: Penalty | None
    rows: int
    batch: int
    patience: int | None
    group: int | None  # How many runs step together. None: there is no run axis.
    streamed: bool  # Whether the host sends the batches, and closes each epoch.
    cpu: bool
    mesh: Mesh | None

    @property
    def steps(self) -> int:
        """The steps in an epoch."""
        return -(-self.rows // self.batch)

    @property
    def row_mesh(self) -> Mesh | None:
        """A sweep splits runs over the mesh, and a single run splits rows."""
        return self.mesh if self.group is None else None

    @property
    def tiling(self) -> tiles.Tiling:
        most = self.group and max(self.batch, 256)  # Validation must fit a group's memory too.
        return tiles.Tiling(most, self.cpu, self.row_mesh)

    def make_optimizer(self, setting: dict[str, Array]) -> Any:
        return self.optimizer if self.group is None else self.optimizer(**setting)

    def each_run(self, function: Callable[..., Any], runs: PyTree, *shared: Any) -> Any:
        """Applies `function(run, *shared)` to the one run, or to every run of a sweep."""
        if self.group is None:
            return function(runs, *shared)

        def local(runs: PyTree, shared: tuple[Any, ...]) -> Any:
            if len(jax.tree.leaves(runs)[0]) == self.group:
                return jax.vmap(lambda run: function(run, *shared))(runs)
            return jax.lax.map(lambda run: function(run, *shared), runs, batch_size=self.group)

        if self.mesh is None:
            return local(runs, shared)
        specs: Any = {"in_specs": (_devices.SPLIT, _devices.WHOLE), "out_specs": _devices.SPLIT}
        return jax.shard_map(local, mesh=self.mesh, check_vma=False, **specs)(runs, shared)


def new_run(plan: Plan, params: Params, state: State, key: Array, setting: dict[str, Array]) -> Run:
    optimizer, step_key = plan.make_optimizer(setting), jax.random.fold_in(key, STEP_STREAM)
    train_state = init_train_state(plan.task.body, params, optimizer, key=step_key, state=state)
    run = Run(
        train_state,
        jax.random.fold_in(key, SHUFFLE_STREAM),
        setting,
        best=(train_state.params, train_state.state) if plan.patience else None,
        best_loss=jnp.array(jnp.inf, float),
        best_epoch=jnp.int32(0),
        epochs_run=jnp.int32(0),
        epoch_loss=_sums.start_total(jnp.zeros(2)),
        stopped=jnp.bool_(False),
        failed=jnp.bool_(False),
    )
    return jax.tree.map(lambda leaf: jnp.asarray(leaf).astype(jnp.asarray(leaf).dtype), run)


def block_steps(plan: Plan, runs: int) -> int:
    """How many steps' rows are shuffled at once."""
    most = min(_tuning.SHUFFLE_ROWS, 16 * _tuning.SHUFFLE_ROWS // runs)
    return min(plan.steps, max(1, most // plan.batch))


def batch_rows(plan: Plan, key: Array, epoch: Array, step: Array, steps: int) -> Array:
    """The row numbers of `steps` batches. The last row fills up a partial batch."""
    slots = jnp.minimum(jnp.arange(_devices.round_up(plan.batch, plan.row_mesh)), plan.batch - 1)
    first = jnp.minimum(step + jnp.arange(steps), plan.steps - 1) * plan.batch
    positions = jnp.minimum(first[:, None] + slots[None], plan.rows - 1)
    if plan.steps == 1:  # The order within the only batch means nothing.
        return positions
    return shuffled(jax.random.fold_in(key, epoch), positions, plan.rows)


def _one_step(plan: Plan, run: Run, batch: Rows, step: Array) -> Run:
    x, y, weights = batch
    if len(x) != plan.batch or plan.rows % plan.batch:
        real = jnp.arange(len(x)) < jnp.minimum(plan.batch, plan.rows - step * plan.batch)
        weights = real if weights is None else tiles.only(real, weights)
    train_state, parts = take_step(
        plan.task,
        plan.make_optimizer(run.setting),
        plan.penalty,
        run.train_state,
        Rows(x, y, weights),
        cpu=plan.cpu,
        weighted=batch.weights is not None,
    )
    total = _sums.add_to_total(run.epoch_loss, parts.astype(run.best_loss.dtype))
    if plan.group is not None:  # A single run leaves the loop instead of freezing.
        train_state = select(~run.stopped & jnp.isfinite(total[0][0]), train_state, run.train_state)
    return run._replace(train_state=train_state, epoch_loss=total)


def _block(
    plan: Plan, size: int, run: Run, data: Rows, epoch: Array, step: Array, count: Any
) -> Run:
    """Takes `count` steps, at most `size`, within one epoch."""
    if plan.steps == 1 and not plan.streamed:
        return _one_step(plan, run, data, step)
    order = None if plan.streamed else batch_rows(plan, run.shuffle_key, epoch, step, size)

    def body(i: Array, run: Run) -> Run:
        index = i if order is None else _split(plan, order[i])
        batch = data.map(lambda array: array.at[index].get(mode="promise_in_bounds"))
        return _one_step(plan, run, _split(plan, batch), step + i)

    return jax.lax.fori_loop(jnp.int32(0), count, body, run)


def _split(plan: Plan, tree: PyTree) -> PyTree:
    if plan.row_mesh is None:
        return tree
    return jax.lax.with_sharding_constraint(tree, NamedSharding(plan.row_mesh, _devices.SPLIT))


def _validate(plan: Plan, run: Run, rows: Rows, count: Any) -> PyTree:
    params, state = run.train_state.params, run.train_state.state
    return tiles.tally(plan.task, plan.tiling, params, state, rows, count)


def _close_epoch(plan: Plan, run: Run, totals: PyTree) -> tuple[Run, dict[str, Array]]:
    """Works out the epoch's figures, and whether the run goes on."""
    figures = {"loss": _means.mean_of(run.epoch_loss[0])}
    if totals is not None:
        figures |= {f"val_{name}": widen(v) for name, v in plan.task.figures(totals).items()}
    watched = figures.get("val_loss", figures["loss"]).astype(run.best_loss.dtype)
    sound = ~run.stopped & jnp.isfinite(figures["loss"]) & jnp.isfinite(watched)
    better = sound & ((watched < run.best_loss) | (totals is None))
    best_epoch = jnp.where(better, run.epochs_run, run.best_epoch)
    waited = run.epochs_run - best_epoch
    latest = run.train_state.params, run.train_state.state
    run = run._replace(
        best=run.best and select(better, latest, run.best),
        best_loss=jnp.where(better, watched, run.best_loss),
        best_epoch=best_epoch,
        epochs_run=run.epochs_run + sound.astype(jnp.int32),
        epoch_loss=_sums.start_total(run.epoch_loss[0]),
        stopped=~sound | (waited >= plan.patience if plan.patience else False),
        failed=run.failed | (~run.stopped & ~sound),
    )
    return run, {name: jnp.where(sound, figure, jnp.nan) for name, figure in figures.items()}


def _end_epoch(plan: Plan, run: Run, validation: Any) -> tuple[Run, dict[str, Array]]:
    return _close_epoch(plan, run, validation and _validate(plan, run, *validation))


def history_length(figures: PyTree) -> int:
    """How many epochs' figures one call can hold."""
    elements = sum(math.prod(leaf.shape) for leaf in jax.tree.leaves(figures))
    return min(1024, max(1, 2**18 // elements))


@functools.partial(jax.jit, static_argnums=0, donate_argnums=1)
def advance(
    plan: Plan, runs: Run, data: Rows, validation: Any, epoch: Array, step: Array, budget: Array
) -> tuple[Run, Array, Array, dict[str, Array]]:
    """Takes up to `budget` steps. Returns the runs, their position, and new epochs' figures."""
    size = block_steps(plan, runs.stopped.size)

    @jax.jit  # Traced once, for its shapes and for the loop.
    def end_epoch(runs: Run) -> tuple[Run, dict[str, Array]]:
        return plan.each_run(functools.partial(_end_epoch, plan), runs, validation)

    like = jax.eval_shape(end_epoch, runs)[1]
    length, first_epoch = history_length(like), epoch
    history = {name: jnp.zeros((length, *a.shape), a.dtype) for name, a in like.items()}

    def go_on(carry: tuple[Any, ...]) -> Array:
        runs, epoch, _, budget, _ = carry
        return (budget > 0) & (epoch - first_epoch < length) & ~runs.stopped.all()

    def work(carry: tuple[Any, ...]) -> tuple[Any, ...]:
        runs, epoch, step, budget, history = carry
        if plan.steps == 1:
            count: Any = 1
        else:
            count = jnp.minimum(jnp.minimum(size, budget), plan.steps - step)
        block = functools.partial(_block, plan, size)
        runs, step = plan.each_run(block, runs, data, epoch, step, count), step + count

        def close() -> tuple[Run, Array, Array, dict[str, Array]]:
            closed, figures = end_epoch(runs)
            return closed, epoch + 1, jnp.zeros_like(step), figures

        def stay() -> tuple[Run, Array, Array, dict[str, Array]]:
            return runs, epoch, step, _sums.start_total(like)[0]

        slot = epoch - first_epoch
        result = close() if plan.steps == 1 else jax.lax.cond(step == plan.steps, close, stay)
        write = functools.partial(jax.lax.dynamic_update_index_in_dim, index=slot, axis=0)
        return *result[:3], budget - count, jax.tree.map(write, history, result[3])

    runs, epoch, step, _, history = jax.lax.while_loop(
        go_on, work, (runs, epoch, step, budget, history)
    )
    return runs, epoch, step, history


# The same parts one by one, for data that the host streams.


@functools.partial(jax.jit, static_argnums=(0, 1))
def streamed_rows(plan: Plan, steps: int, runs: Run, epoch: Array, step: Array) -> Array:
    def rows(run: Run, epoch: Array, step: Array) -> Array:
        return batch_rows(plan, run.shuffle_key, epoch, step, steps)

    return plan.each_run(rows, runs, epoch, step)


@functools.partial(jax.jit, static_argnums=0, donate_argnums=1)
def streamed_steps(plan: Plan, runs: Run, batches: Rows, step: Array, count: Array) -> Run:
    def block(own: tuple[Run, Rows], step: Array, count: Array) -> Run:
        return _block(plan, 0, *own, step, step, count)

    return plan.each_run(block, (runs, batches), step, count)


@functools.partial(jax.jit, static_argnums=0)
def streamed_validation(plan: Plan, runs: Run, rows: Rows, count: Any) -> PyTree:
    return plan.each_run(functools.partial(_validate, plan), runs, rows, count)


@functools.partial(jax.jit, static_argnums=0)
def streamed_close(plan: Plan, runs: Run, totals: PyTree) -> tuple[Run, dict[str, Array]]:
    return plan.each_run(lambda own: _close_epoch(plan, *own), (runs, totals))


def fail_if_broken(runs: Run) -> Run:
    """Marks runs whose last step gave non-finite params, which no loss has shown yet."""
    return runs._replace(failed=_failed_or_broken(runs.failed, runs.train_state.params))


@jax.jit
def _failed_or_broken(failed: Array, params: Params) -> Array:
    for leaf in jax.tree.leaves(params):
        failed |= ~jnp.isfinite(leaf).all(axis=tuple(range(failed.ndim, leaf.ndim)))
    return failed
