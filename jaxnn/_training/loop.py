"""The compiled training loop. `fit` runs it on one run, and `sweep` on a stack of them.

How far a call goes is an argument, not a shape. So one program serves any number of epochs, and
where the calls begin and end has no effect on a single bit.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxnn._backend import devices, programs, tuning
from jaxnn._core import sums
from jaxnn._core.arrays import select, total_size
from jaxnn._core.types import Array, Figures, Leaf, PyTree
from jaxnn._data import batches
from jaxnn._data.rows import Rows
from jaxnn._engine import scoring
from jaxnn._engine.task import Totals
from jaxnn._training import epochs
from jaxnn._training.carry import Carry, Constants, LoopConfig, with_frozen, without_frozen
from jaxnn._training.gradients import Halves, Sums
from jaxnn._training.shuffle import shuffled


class Data(NamedTuple):
    """Rows on the device. The folds of a sweep share them, and each has the numbers of its own."""

    rows: Rows
    numbers: Array | None = None

    def take(self, positions: Array) -> Rows:
        index = positions if self.numbers is None else self.numbers[positions]
        return self.rows.map(lambda array: array.at[index].get(mode="promise_in_bounds"))

    def whole(self) -> Rows:
        return self.rows if self.numbers is None else Data(self.rows).take(self.numbers)


class _Call(NamedTuple):
    """The state of one call of `advance`."""

    carry: Carry
    epoch: Array
    step: Array
    budget: Array  # The steps that it may still take.
    history: Figures


def _updates_the_carry(function: Callable[..., PyTree]) -> Callable[..., programs.Compiled]:
    """Compiles `function(config, carry, constants, ...) -> (carry, more)`, in place if large."""

    @functools.wraps(function)
    def program(config: LoopConfig, carry: Carry, constants: Constants, *rest: PyTree) -> PyTree:
        carry, more = function(
            config, with_frozen(carry, constants.frozen_params), constants, *rest
        )
        return config.sharded(without_frozen(carry, constants.frozen_params)), more

    return programs.kept(12, donates=lambda config: config.is_large)(program)


@_updates_the_carry
def advance(
    config: LoopConfig,
    carry: Carry,
    constants: Constants,
    train: Data,
    validation: Data | None,
    position: Array,
) -> tuple[Carry, tuple[Array, Array, Figures]]:
    """From `position` = (epoch, step, budget), takes up to that many steps on the device's data.

    With the carry, it gives the new epoch and step, and the figures of the epochs that it ended.
    A run by steps goes from one epoch to the next with no figures, since the host ends its entries.
    """
    first_epoch, first_step, budget = position
    block = block_steps(config, carry.stopped.size)
    held_out = validation and validation.whole()
    if config.is_full_batch:
        train = Data(train.whole())

    @jax.jit  # Traced once, for its shapes and for the loop.
    def score(carry: Carry) -> Totals | None:
        return held_out and config.each_run(functools.partial(_validate, config), carry, held_out)

    def end_epoch(carry: Carry) -> tuple[Carry, Figures]:
        return (
            (carry, {}) if config.counts_steps else _close(config, carry, constants, score(carry))
        )

    no_figures = sums.start_total(jax.eval_shape(end_epoch, carry)[1])[0]
    room = _history_length(no_figures)

    def work(call: _Call) -> _Call:
        """Takes a block of steps, and ends the epoch if they were its last."""
        count: Leaf = 1
        if config.steps > 1:
            count = jnp.minimum(jnp.minimum(block, call.budget), config.steps - call.step)
        steps = functools.partial(_shuffled_steps, config, block)
        carry = config.each_run(steps, call.carry, constants, train, call.epoch, call.step, count)
        is_last = call.step + count == config.steps
        if config.steps == 1:
            carry, figures = end_epoch(carry)
        else:
            ends = is_last & constants.ends_epochs
            carry, figures = jax.lax.cond(ends, end_epoch, lambda c: (c, no_figures), carry)
        write = functools.partial(
            jax.lax.dynamic_update_index_in_dim, index=call.epoch - first_epoch, axis=0
        )
        return _Call(
            carry,
            call.epoch + is_last.astype(jnp.int32),
            jnp.where(is_last, 0, call.step + count),
            call.budget - count,
            jax.tree.map(write, call.history, figures),
        )

    def can_work(times: int, call: _Call) -> Array:
        has_room = call.epoch - first_epoch + times <= room
        return (call.budget >= times) & has_room & ~call.carry.stopped.all()

    def work_several_times(times: int, call: _Call) -> _Call:
        def unless_stopped(call: _Call, _: None) -> tuple[_Call, None]:
            return select(call.carry.stopped.all(), call, work(call)), None

        return jax.lax.scan(unless_stopped, call, length=times)[0]

    history = jax.tree.map(lambda a: jnp.zeros((room, *a.shape), a.dtype), no_figures)
    call = _Call(carry, first_epoch, first_step, budget, history)
    if config.steps == 1 and (times := _steps_between_waits(config)) > 1:
        several = functools.partial(work_several_times, times)
        call = jax.lax.while_loop(functools.partial(can_work, times), several, call)
    call = jax.lax.while_loop(functools.partial(can_work, 1), work, call)
    carry = call.carry._replace(failed=epochs.has_failed(call.carry))
    return carry, (call.epoch, call.step, call.history)


def _shuffled_steps(
    config: LoopConfig,
    block: int,
    carry: Carry,
    constants: Constants,
    train: Data,
    epoch: Array,
    step: Array,
    count: Leaf,
) -> Carry:
    """Takes `count` steps of one run, at most `block`, within one epoch."""
    if config.is_full_batch:
        return epochs.one_step(config, carry, constants, train.rows)
    order = batch_rows(config, block, carry.shuffle_key, carry.first_epoch + epoch, step)
    rest = 0 if config.drop_last else config.rows % config.batch

    def take(i: Array, carry: Carry, rows: int = config.slots) -> Carry:
        batch = train.take(devices.split_rows(order[i, :rows], config.row_mesh))
        if config.fills and (rest or config.slots != config.batch):
            batch = batch._replace(real=batch_slots(config, step + i)[1])
        return epochs.one_step(config, carry, constants, batch)

    if config.fills or not rest:
        return _repeat(config, take, jnp.int32(0), count, carry)
    # The last batch has a shape of its own.
    full = jnp.minimum(count, config.steps - 1 - step)
    carry = _repeat(config, take, jnp.int32(0), full, carry)
    return jax.lax.cond(full < count, lambda c: take(full, c, rest), lambda c: c, carry)


def _steps_between_waits(config: LoopConfig) -> int:
    return tuning.rules(config.cpu).steps_between_waits(is_large=config.is_large)


def _repeat(
    config: LoopConfig,
    step: Callable[[Array, Carry], Carry],
    start: Array,
    stop: Leaf,
    carry: Carry,
) -> Carry:
    """`fori_loop`. An accelerator waits for the host on each turn, so its turns are longer."""
    times = _steps_between_waits(config)

    def sharded_step(i: Array, carry: Carry) -> Carry:
        return config.sharded(step(i, carry))

    def several(turn: Array, carry: Carry) -> Carry:
        numbers = start + turn * times + jnp.arange(times, dtype=jnp.int32)
        return jax.lax.scan(lambda carry, i: (sharded_step(i, carry), None), carry, numbers)[0]

    if times > 1:
        turns = (stop - start) // times
        carry = jax.lax.fori_loop(jnp.int32(0), turns, several, carry)
        return jax.lax.fori_loop(start + turns * times, stop, sharded_step, carry)
    return jax.lax.fori_loop(start, stop, sharded_step, carry)


def block_steps(config: LoopConfig, runs: int) -> int:
    """How many steps' rows are shuffled at once."""
    most = min(tuning.SHUFFLE_ROWS, 16 * tuning.SHUFFLE_ROWS // runs)
    return min(config.steps, max(1, most // config.batch))


def batch_slots(config: LoopConfig, step: Leaf) -> tuple[Leaf, Leaf]:
    """The positions in the epoch's order that a step takes, and which of them are not filler."""
    start = step * config.batch
    stop = start + config.batch
    return batches.slots(start, config.slots, stop - (stop > config.rows) * (stop - config.rows))


def batch_rows(
    config: LoopConfig, steps: int, shuffle_key: Array, epoch: Array, step: Array
) -> Array:
    """The row numbers of `steps` batches of one run."""
    numbers = jnp.minimum(step + jnp.arange(steps, dtype=jnp.int32), config.steps - 1)
    positions = jax.vmap(lambda number: batch_slots(config, number)[0])(numbers)
    if config.is_full_batch:  # The order within the only batch means nothing.
        return positions
    return shuffled(config.key_for(shuffle_key, epoch), positions, config.rows)


def _validate(config: LoopConfig, carry: Carry, rows: Rows, piece: Leaf = 0) -> Totals:
    trained = scoring.for_piece(epochs.for_validation(config, carry), piece)
    assert config.validation_route is not None
    return scoring.tally(config.task, config.validation_route, trained, rows)


def _close(
    config: LoopConfig, carry: Carry, constants: Constants, validation: Totals | None
) -> tuple[Carry, Figures]:
    def close(run: tuple[Carry, Totals | None], constants: Constants) -> tuple[Carry, Figures]:
        return epochs.close(config, run[0], constants, run[1])

    return config.each_run(close, (carry, validation), constants)


def _history_length(figures: PyTree) -> int:
    """How many epochs' figures one call can hold."""
    return min(1024, max(1, 2**18 // max(1, total_size(figures))))


# The same parts one by one, for batches that the host sends.


@_updates_the_carry
def take_steps(
    config: LoopConfig, carry: Carry, constants: Constants, rows: Rows, span: Array | None
) -> tuple[Carry, None]:
    """Trains on one batch, or with `span` on that range of a stack of batches for each run."""
    if span is None:
        return epochs.one_step(config, carry, constants, rows), None

    def of_run(run: tuple[Carry, Rows], constants: Constants, span: Array) -> Carry:
        def take(i: Array, carry: Carry) -> Carry:
            return epochs.one_step(config, carry, constants, _batch_at(run[1], i))

        return _repeat(config, take, span[0], span[1], run[0])

    return config.each_run(of_run, (carry, rows), constants, span), None


def _batch_at(rows: Rows, i: Array | None) -> Rows:
    return rows if i is None else rows.map(lambda array: array[i])


@programs.kept(12)
def half_step(
    config: LoopConfig, carry: Carry, constants: Constants, rows: Rows, i: Array | None, half: Array
) -> Sums:
    """Half of the gradient of one batch, or of batch `i` of a stack."""
    now = with_frozen(carry, constants.frozen_params).train_state
    return epochs.half_step(config, now, _batch_at(rows, i), half)


@_updates_the_carry
def finish_step(
    config: LoopConfig,
    carry: Carry,
    constants: Constants,
    rows: Rows,
    i: Array | None,
    halves: Halves,
) -> tuple[Carry, None]:
    return epochs.one_step(config, carry, constants, _batch_at(rows, i), halves), None


@_updates_the_carry
def end_epoch(
    config: LoopConfig, carry: Carry, constants: Constants, validation: Totals | None
) -> tuple[Carry, Figures]:
    carry, figures = _close(config, carry, constants, validation)
    return carry._replace(failed=epochs.has_failed(carry)), figures


@programs.kept(12)
def validate(config: LoopConfig, carry: Carry, rows: Rows, piece: Array) -> Totals:
    return config.each_run(functools.partial(_validate, config), carry, rows, piece)


@programs.kept(12)
def row_order(config: LoopConfig, steps: int, keys: Array, epochs: Array, step: Array) -> Array:
    def of_run(run: tuple[Array, Array], step: Array) -> Array:
        return batch_rows(config, steps, *run, step)

    return config.each_run(of_run, (keys, epochs), step)


has_failed = jax.jit(epochs.has_failed)
