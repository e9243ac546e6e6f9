"""What happens to one run in a step, and at the end of an epoch."""

import math

import jax
import jax.numpy as jnp

from jaxnn._backend import devices
from jaxnn._core import checks, padded, sums
from jaxnn._core.arrays import select, widen
from jaxnn._core.errors import naming
from jaxnn._core.types import Array, Figures, Params
from jaxnn._data.rows import Rows, as_rows
from jaxnn._losses import means
from jaxnn._scoring import passes
from jaxnn._scoring.model_traces import Trained
from jaxnn._scoring.task import Totals
from jaxnn._training import optimizers
from jaxnn._training.options import Augment
from jaxnn._training.plan import AUGMENT_STREAM, VALIDATION_STREAM, Plan, Run, evaluation_params
from jaxnn._training.state import TrainState, trainable
from jaxnn._training.step import take_step


def augmented(augment: Augment, batch: Rows, key: Array, whole_rows: bool = True) -> Rows:
    x, y = padded.cleaned(batch[:2])
    if (donor := passes.live_row(batch)) is not None:  # It may mix rows, and a dead one may be NaN.
        x, y = passes.without_dead_rows((x, y), batch.weights, donor[:2], whole=whole_rows)
    result = augment(key, x, y)
    if not (isinstance(result, tuple) and len(result) == 2):
        raise TypeError(f"augment must return (x, y), but gave a {type(result).__name__}.")
    with naming("after augment"):
        new = as_rows(*result, ragged=batch.is_ragged)
        checks.shape("the rows", (new.size,), (batch.size,))
    return batch._replace(x=new.x, y=new.y)


def one_step(plan: Plan, run: Run, batch: Rows, mean_weight: Array | None) -> Run:
    old = run.train_state
    key, batch = plan.key_for(old.key, old.step), devices.split_rows(batch, plan.row_mesh)
    if plan.augment is not None:
        batch = augmented(
            plan.augment, batch, jax.random.fold_in(key, AUGMENT_STREAM), not plan.keeps_dead_rows
        )

    def divisor(losses: means.LossSums) -> Array:
        """The live entries times the mean live weight, so that a weight means one thing."""
        parts = losses.stacked
        if run.weights_seen is not None:
            weight, count = run.weights_seen[0].astype(parts.dtype) + parts[1:]
            return parts[2] * sums.ratio(weight, count, empty=0.0)
        return parts[1] if mean_weight is None else parts[2] * mean_weight.astype(parts.dtype)

    new, parts = take_step(
        plan.objective, plan.make_optimizer(run.setting), old, batch, key, divisor
    )
    parts = {name: own.stacked.astype(run.best_loss.dtype) for name, own in parts.items()}
    moved = new.step != old.step
    if (skips := optimizers.skipped(new.opt_state)) is not None:
        moved &= skips == optimizers.skipped(old.opt_state)
        parts = {name: jnp.where(moved, own, 0) for name, own in parts.items()}
    total = {name: sums.add_to_total(run.epoch_loss[name], parts[name][:2]) for name in parts}
    average = run.average and select(moved, _averaged(plan, run.average, new), run.average)
    if plan.group is not None:  # A single run leaves the loop instead of freezing.
        going = ~run.stopped & jnp.isfinite(total["loss"][0][0])
        new, average = select(going, (new, average), (old, run.average))
    seen = run.weights_seen and sums.add_to_total(run.weights_seen, parts["loss"][1:])
    return run._replace(train_state=new, epoch_loss=total, average=average, weights_seen=seen)


def _averaged(plan: Plan, average: tuple[Params, Array], now: TrainState) -> tuple[Params, Array]:
    """The exponential average over the steps so far, whose weights sum to 1."""
    assert plan.ema is not None
    steps, log_decay = average[1] + 1, math.log(plan.ema) if plan.ema else -math.inf
    share = (1 - plan.ema) / -jnp.expm1(steps.astype(float) * log_decay)
    latest = optimizers.evaluation_params(now.opt_state, trainable(now.params, now.frozen))
    return jax.tree.map(
        lambda a, p: a + share.astype(a.dtype) * (widen(p) - a), average[0], latest
    ), steps


def for_validation(plan: Plan, run: Run) -> Trained:
    key = plan.key_for(run.shuffle_key, VALIDATION_STREAM)
    return Trained(evaluation_params(run), run.train_state.state, key, plan.objective.version)


def close(plan: Plan, run: Run, validation: Totals | None) -> tuple[Run, Figures]:
    """Works out the epoch's figures, and whether the run goes on."""
    figures = {name: means.LossSums(total[0]).mean for name, total in run.epoch_loss.items()}
    if validation is not None:
        figures |= {f"val_{name}": widen(v) for name, v in plan.task.figures(validation).items()}
    watched = plan.sign * figures[plan.watched or "loss"].astype(run.best_loss.dtype)
    sound = jnp.isfinite(figures["loss"]) & jnp.isfinite(figures.get("val_loss", 0.0))
    sound &= ~run.stopped & ~jnp.isnan(watched)
    if (skips := optimizers.skipped(run.train_state.opt_state)) is not None:
        sound &= (skips == 0) | (run.epoch_loss["loss"][0][1] != 0)  # Not every batch was skipped.
    improved = (watched < run.best_loss - plan.min_delta) | (run.epochs_run == 0)
    better = sound & (improved | (plan.watched is None))
    best_epoch = jnp.where(better, run.epochs_run, run.best_epoch)
    waited = run.epochs_run - best_epoch
    run = run._replace(
        best=run.best and select(better, (evaluation_params(run), run.train_state.state), run.best),
        best_loss=jnp.where(better, watched, run.best_loss),
        best_epoch=best_epoch,
        epochs_run=run.epochs_run + sound.astype(jnp.int32),
        epoch_loss=jax.tree.map(jnp.zeros_like, run.epoch_loss),
        stopped=~sound | (waited >= plan.patience if plan.patience else False),
        failed=run.failed | (~run.stopped & ~sound),
    )
    return run, {name: jnp.where(sound, figure, jnp.nan) for name, figure in figures.items()}


def fail_if_broken(runs: Run) -> Run:
    """Marks runs whose last step gave non-finite params, which no loss has shown yet."""
    failed, now = runs.failed, runs.train_state
    leaves = jax.tree.leaves(trainable(now.params, now.frozen))
    # One reduction, where each array would compile its own.
    flags = [~jnp.isfinite(jax.lax.collapse(leaf[..., None], failed.ndim)) for leaf in leaves]
    return runs._replace(failed=jnp.concatenate([failed[..., None], *flags], -1).any(axis=-1))
