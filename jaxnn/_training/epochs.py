"""What happens to one run's carry in a step, and at the end of an entry of the history."""

import dataclasses
import functools

import jax
import jax.numpy as jnp

from jaxnn._backend import devices, tuning
from jaxnn._core import sums
from jaxnn._core.arrays import select, widen
from jaxnn._core.types import Array, Figures, State
from jaxnn._data.rows import Rows
from jaxnn._engine.model_traces import Trained
from jaxnn._engine.preparation import Preparation
from jaxnn._engine.task import Totals
from jaxnn._losses.means import LossSums, mean_of
from jaxnn._training import optimizers, user_code
from jaxnn._training.carry import (
    AUGMENT_STREAM,
    VALIDATION_STREAM,
    Average,
    Carry,
    Constants,
    LoopConfig,
    evaluation_weights,
)
from jaxnn._training.frozen import trainable
from jaxnn._training.gradients import Halves, Sums, of_half
from jaxnn._training.objective import BatchLoss, least_share, total_weight
from jaxnn._training.state import TrainState
from jaxnn._training.step import Step, in_form_of, take_step


def batch_and_key(config: LoopConfig, now: TrainState, batch: Rows) -> tuple[Rows, Array]:
    key, batch = config.key_for(now.key, now.step), devices.split_rows(batch, config.row_mesh)
    if config.augment is not None:
        augment_key = jax.random.fold_in(key, AUGMENT_STREAM)
        batch = user_code.augmented(config.augment, batch, augment_key, config.keeps_dead_rows)
    return batch, key


def half_step(config: LoopConfig, now: TrainState, batch: Rows, half: Array) -> Sums:
    loss = BatchLoss(config.objective, now, *batch_and_key(config, now, batch), total_weight)
    return of_half(loss, trainable(now.params, now.frozen), half)


def one_step(
    config: LoopConfig, carry: Carry, constants: Constants, batch: Rows, halves: Halves = None
) -> Carry:
    old, optimizer = carry.train_state, config.make_optimizer(carry.setting)
    batch, key = batch_and_key(config, old, batch)
    divisor = functools.partial(_divisor, carry, constants)
    step = take_step(config.objective, optimizer, old, batch, key, divisor, halves)
    is_counted = (step.train_state.step != old.step) & ~optimizers.did_skip(
        old.opt_state, step.train_state.opt_state
    )
    is_update = is_counted & optimizers.did_update(step.train_state.opt_state)

    new = carry._replace(train_state=_after_step(config, step.train_state, is_update))
    if carry.average is not None:
        average = _averaged(constants, carry.average, new.train_state)
        new = new._replace(average=select(is_update, average, carry.average))
    if carry.evaluation_state is not None:
        statistics = _evaluation_statistics(config, new, old, batch, key)
        new = new._replace(evaluation_state=select(is_counted, statistics, carry.evaluation_state))
    if carry.skips is not None:
        new = new._replace(
            skips=carry.skips + optimizers.did_skip_uncounted(step.train_state.opt_state)
        )
    totals = _with_sums(config, carry, step, is_counted)
    if config.group is not None:  # A single run leaves the loop instead of freezing.
        going = ~carry.stopped & jnp.isfinite(totals.epoch_sums["loss"][0]).all()
        new = select(going, new, carry)
    return new._replace(epoch_sums=totals.epoch_sums, weights_seen=totals.weights_seen)


def _divisor(carry: Carry, constants: Constants, losses: LossSums) -> Array:
    """The live entries times the mean live weight, so a weight means the same in any batch."""
    dtype = losses.stacked.dtype
    if carry.weights_seen is not None:
        seen = carry.weights_seen[0].astype(dtype) + losses.weight_and_count
        return losses.count * sums.ratio(seen[..., 0], seen[..., 1], empty=0.0)
    if constants.mean_weight is None:
        return losses.weight
    return losses.count * constants.mean_weight.astype(dtype)


def _after_step(config: LoopConfig, now: TrainState, is_update: Array) -> TrainState:
    if config.after_step is None:
        return now
    params = config.after_step(now.params, optimizers.updates_so_far(now.opt_state, now.step))
    return dataclasses.replace(
        now, params=select(is_update, in_form_of(params, now.params), now.params)
    )


def _averaged(constants: Constants, average: Average, now: TrainState) -> Average:
    """The exponential average over the updates so far, whose weights sum to 1."""
    steps = average.steps + 1
    share = constants.ema_rate / -jnp.expm1(steps.astype(float) * constants.log_ema_decay)
    latest = optimizers.evaluation_params(now.opt_state, trainable(now.params, now.frozen))
    params = jax.tree.map(
        lambda a, p: a + share.astype(a.dtype) * (widen(p) - a), average.params, latest
    )
    return Average(params, steps)


def _evaluation_statistics(
    config: LoopConfig, carry: Carry, old: TrainState, batch: Rows, key: Array
) -> State:
    """Averaged params have other activations than those that train, so they get a pass too."""
    params, state = evaluation_weights(carry)
    preparation = Preparation.of(config.task.body, config.objective.route, batch, training=True)
    share = least_share(config.objective, old, batch)
    return in_form_of(preparation.run(params, state, batch, key, least_share=share).state, state)


def _with_sums(config: LoopConfig, carry: Carry, step: Step, is_counted: Array) -> Carry:
    """Adds the step's losses, and what `track` gives, to the epoch's sums."""
    dtype = carry.best_loss.dtype
    losses = {name: LossSums(term.stacked.astype(dtype)) for name, term in step.losses.items()}
    if optimizers.may_skip(step.train_state.opt_state):
        losses = jax.tree.map(lambda stacked: jnp.where(is_counted, stacked, 0), losses)
    terms = {name: term.total_and_weight for name, term in losses.items()}
    if config.track is not None:
        grads = jax.tree.map(widen, step.grads)
        for name, value in config.track(carry.train_state, grads, step.updates).items():
            terms[name] = jnp.where(
                is_counted, jnp.stack([jnp.asarray(value, dtype), jnp.ones((), dtype)]), 0
            )
    seen = carry.weights_seen
    return carry._replace(
        epoch_sums={name: sums.add_to_total(carry.epoch_sums[name], terms[name]) for name in terms},
        weights_seen=seen and sums.add_to_total(seen, losses["loss"].weight_and_count),
    )


def for_validation(config: LoopConfig, carry: Carry) -> Trained:
    key = config.key_for(carry.shuffle_key, VALIDATION_STREAM)
    return Trained(*evaluation_weights(carry), key, config.objective.version)


def close(
    config: LoopConfig, carry: Carry, constants: Constants, validation: Totals | None
) -> tuple[Carry, Figures]:
    """Works out the entry's figures, and whether the run goes on."""
    is_judged = validation is not None or not config.validates
    figures = {
        name: mean_of(name, LossSums(total)) for name, (total, _) in carry.epoch_sums.items()
    }
    if validation is not None:
        figures |= {f"val_{name}": widen(v) for name, v in config.task.figures(validation).items()}
    monitor = config.monitor if is_judged and config.monitor else "loss"
    monitored = config.sign * figures[monitor].astype(carry.best_loss.dtype)
    is_sound = jnp.isfinite(figures["loss"]) & jnp.isfinite(figures.get("val_loss", 0.0))
    is_sound &= ~carry.stopped & ~jnp.isnan(monitored)
    if optimizers.may_skip(carry.train_state.opt_state):
        is_sound &= (skipped_steps(carry) == 0) | LossSums(carry.epoch_sums["loss"][0]).weight.any()
    is_first = (carry.epochs_run == 0) & (carry.best_epoch == 0)
    has_improved = (monitored < carry.best_loss - constants.min_delta) | is_first
    is_best = is_sound & is_judged & (has_improved | (config.monitor is None))
    best_epoch = jnp.where(is_best, carry.epochs_run, carry.best_epoch)
    waited = carry.epochs_run - best_epoch
    is_out_of_patience = config.keeps_best and is_judged and waited >= constants.patience
    closed = carry._replace(
        best=carry.best and select(is_best, evaluation_weights(carry), carry.best),
        best_loss=jnp.where(is_best, monitored, carry.best_loss),
        best_epoch=best_epoch,
        epochs_run=carry.epochs_run + is_sound.astype(jnp.int32),
        epoch_sums=jax.tree.map(jnp.zeros_like, carry.epoch_sums),
        stopped=~is_sound | is_out_of_patience,
        failed=carry.failed | (~carry.stopped & ~is_sound),
    )
    return closed, {name: jnp.where(is_sound, figure, jnp.nan) for name, figure in figures.items()}


def skipped_steps(carry: Carry) -> Array:
    counts = optimizers.skipped(carry.train_state.opt_state), carry.skips
    return sum((count for count in counts if count is not None), jnp.zeros_like(carry.epochs_run))


def has_failed(carry: Carry) -> Array:
    """Also for runs whose last step gave non-finite params, which no loss has shown yet."""
    now, runs = carry.train_state, carry.failed.ndim

    def flags(leaf: Array) -> Array:
        is_bad = ~jnp.isfinite(leaf)
        if leaf.size > tuning.JOINED_ELEMENTS:
            return is_bad.any(axis=tuple(range(runs, leaf.ndim)))[..., None]
        return jax.lax.collapse(is_bad[..., None], runs)  # Joined, they compile one reduction.

    leaves = jax.tree.leaves(trainable(now.params, now.frozen))
    return jnp.concatenate([carry.failed[..., None], *map(flags, leaves)], -1).any(axis=-1)
