"""The compiled training loop. `fit` runs it on one run, and `sweep` on a stack of them.

How far a call goes is an argument, not a shape. So one program serves any number of epochs, and
where the calls begin and end has no effect on a single bit.
"""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxnn._backend import devices, programs, tuning
from jaxnn._core import sums
from jaxnn._core.types import Array, Figures, Leaf, PyTree
from jaxnn._data import batches
from jaxnn._data.rows import Rows
from jaxnn._scoring import tiles
from jaxnn._scoring.model_traces import Trained
from jaxnn._scoring.task import Totals
from jaxnn._training import epochs
from jaxnn._training.plan import Plan, Run
from jaxnn._training.shuffle import shuffled

_kept = programs.kept(12)


class Data(NamedTuple):
    rows: Rows
    mean_weight: Array | None  # Of the whole data set's live entries.


def block_steps(plan: Plan, runs: int) -> int:
    """How many steps' rows are shuffled at once."""
    most = min(tuning.SHUFFLE_ROWS, 16 * tuning.SHUFFLE_ROWS // runs)
    return min(plan.steps, max(1, most // plan.batch))


def batch_rows(plan: Plan, run: Run, epoch: Array, step: Array, steps: int) -> Array:
    """The row numbers of `steps` batches."""
    first = jnp.minimum(step + jnp.arange(steps, dtype=jnp.int32), plan.steps - 1) * plan.batch
    positions = jax.vmap(lambda start: _slots(plan, start)[0])(first)
    if plan.is_full_batch:  # The order within the only batch means nothing.
        return positions
    epoch += 0 if run.first_epoch is None else run.first_epoch
    return shuffled(plan.key_for(run.shuffle_key, epoch), positions, plan.rows)


def _slots(plan: Plan, start: Array) -> tuple[Array, Array]:
    return batches.slots(start, plan.slots, jnp.minimum(start + plan.batch, plan.rows))


def _block(
    plan: Plan, size: int, run: Run, data: Data, epoch: Array, step: Array, count: Leaf
) -> Run:
    """Takes `count` steps, at most `size`, within one epoch."""
    if plan.is_full_batch and not plan.streamed:
        return epochs.one_step(plan, run, *data)
    order = None if plan.streamed else batch_rows(plan, run, epoch, step, size)
    rest = 0 if plan.drop_last else plan.rows % plan.batch

    def take(i: Array, run: Run, rows: int = plan.slots) -> Run:
        if order is None:
            batch = data.rows.map(lambda array: array[i, :rows])
        else:
            index = devices.split_rows(order[i, :rows], plan.row_mesh)
            batch = data.rows.map(lambda array: array.at[index].get(mode="promise_in_bounds"))
        if plan.fills and (rest or plan.slots != plan.batch):
            batch = batch._replace(real=_slots(plan, (step + i) * plan.batch)[1])
        return epochs.one_step(plan, run, batch, data.mean_weight)

    if plan.fills or not rest:
        return jax.lax.fori_loop(jnp.int32(0), count, take, run)
    full = jnp.minimum(count, plan.steps - 1 - step)
    run = jax.lax.fori_loop(jnp.int32(0), full, take, run)
    return jax.lax.cond(full < count, lambda run: take(full, run, rest), lambda run: run, run)


def _validate(plan: Plan, run: Run, rows: Rows, number: Leaf = 0) -> Totals:
    trained = epochs.for_validation(plan, run)
    return tiles.tally(plan.task, plan.tiling, tiles.for_piece(trained, number), rows)


def _end_epoch(plan: Plan, run: Run, validation: Rows | None) -> tuple[Run, Figures]:
    return epochs.close(plan, run, validation and _validate(plan, run, validation))


def history_length(figures: PyTree) -> int:
    """How many epochs' figures one call can hold."""
    elements = sum(math.prod(leaf.shape) for leaf in jax.tree.leaves(figures))
    return min(1024, max(1, 2**18 // elements))


@_kept
def advance(
    plan: Plan,
    runs: Run,
    data: Data,
    validation: Rows | None,
    epoch: Array,
    step: Array,
    budget: Array,
) -> tuple[Run, Array, Array, Figures]:
    """Takes up to `budget` steps. Returns the runs, their position, and new epochs' figures."""
    size = block_steps(plan, runs.stopped.size)

    @jax.jit  # Traced once, for its shapes and for the loop.
    def end_epoch(runs: Run) -> tuple[Run, Figures]:
        return plan.each_run(functools.partial(_end_epoch, plan), runs, validation)

    like = jax.eval_shape(end_epoch, runs)[1]
    length, first_epoch = history_length(like), epoch
    history = {name: jnp.zeros((length, *a.shape), a.dtype) for name, a in like.items()}

    def go_on(carry: PyTree) -> Array:
        runs, epoch, _, budget, _ = carry
        return (budget > 0) & (epoch - first_epoch < length) & ~runs.stopped.all()

    def work(carry: PyTree) -> PyTree:
        runs, epoch, step, budget, history = carry
        if plan.steps == 1:
            count: Leaf = 1
        else:
            count = jnp.minimum(jnp.minimum(size, budget), plan.steps - step)
        block = functools.partial(_block, plan, size)
        runs, step = plan.each_run(block, runs, data, epoch, step, count), step + count

        def close() -> tuple[Run, Array, Array, Figures]:
            closed, figures = end_epoch(runs)
            return closed, epoch + 1, jnp.zeros_like(step), figures

        def stay() -> tuple[Run, Array, Array, Figures]:
            return runs, epoch, step, sums.start_total(like)[0]

        slot = epoch - first_epoch
        result = close() if plan.steps == 1 else jax.lax.cond(step == plan.steps, close, stay)
        write = functools.partial(jax.lax.dynamic_update_index_in_dim, index=slot, axis=0)
        return *result[:3], budget - count, jax.tree.map(write, history, result[3])

    runs, epoch, step, _, history = jax.lax.while_loop(
        go_on, work, (runs, epoch, step, budget, history)
    )
    return epochs.fail_if_broken(runs), epoch, step, history


# The same parts one by one, for data that the host streams.


@_kept
def streamed_rows(plan: Plan, steps: int, runs: Run, epoch: Array, step: Array) -> Array:
    def rows(run: Run, epoch: Array, step: Array) -> Array:
        return batch_rows(plan, run, epoch, step, steps)

    return plan.each_run(rows, runs, epoch, step)


@_kept
def streamed_steps(plan: Plan, runs: Run, data: Data, step: Array, count: Array) -> Run:
    def block(own: tuple[Run, Rows], mean_weight: Array, step: Array, count: Array) -> Run:
        return _block(plan, 0, own[0], Data(own[1], mean_weight), step, step, count)

    return epochs.fail_if_broken(
        plan.each_run(block, (runs, data.rows), data.mean_weight, step, count)
    )


@_kept
def single_step(plan: Plan, run: Run, batch: Rows) -> Run:
    return epochs.one_step(plan, run, batch, None)


@_kept
def streamed_params(plan: Plan, run: Run) -> Trained:
    return epochs.for_validation(plan, run)


@_kept
def streamed_validation(plan: Plan, runs: Run, rows: Rows, number: Array) -> Totals:
    return plan.each_run(functools.partial(_validate, plan), runs, rows, number)


@_kept
def streamed_close(plan: Plan, runs: Run, validation: Totals | None) -> tuple[Run, Figures]:
    runs, figures = plan.each_run(lambda own: epochs.close(plan, *own), (runs, validation))
    return epochs.fail_if_broken(runs), figures


checked = jax.jit(epochs.fail_if_broken)
