"""One training step, as a pure function: `value_and_grad`, and then the optimizer.

A `Learner` is all that a step changes: the `TrainState`, and beside it any average of the params.
A step can end in three ways:

- It is refused, because the loss or the new params are not finite. Nothing changes.
- It is accepted but does not train: the batch's weights are all 0, or an optimizer such as
  `optax.apply_if_finite` skips it.
- It trains. Even so, under `optax.MultiSteps` the params move only every few steps.
"""

import dataclasses
import functools
from collections import OrderedDict
from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh

from jaxnn._backend import devices, finite_update
from jaxnn._backend.compiling import compiled
from jaxnn._core import padded, sums
from jaxnn._core.arrays import cast_like, tree_where, upcast
from jaxnn._core.types import Array, Optimizer, Params, PyTree, State
from jaxnn._data.rows import Rows
from jaxnn._training import averaging, gradients, optimizers, rounding, streams
from jaxnn._training.augmentation import Augmentation
from jaxnn._training.frozen import merge_frozen, trainable
from jaxnn._training.learner import Learner, MakeOptimizer
from jaxnn._training.objective import BatchLoss, Losses, Objective, WeightScale
from jaxnn._training.options import AfterStep, Track
from jaxnn._training.run import Constants
from jaxnn._training.state import TrainState


@dataclasses.dataclass(frozen=True)
class StepConfig:
    """All that is fixed in a step."""

    objective: Objective  # The model, the loss, the penalty and the plan.
    make_optimizer: MakeOptimizer
    augment: Augmentation | None
    track: Track | None
    after_step: AfterStep | None
    row_mesh: Mesh | None  # The devices that a batch is sharded over.
    is_large: bool  # Whether the params are too large to hold twice.

    # For `caching.memoize`: an optimizer may read a global, so each `fit` traces the step again.
    _has_user_code = True

    def __hash__(self) -> int:
        return hash(self.objective.task)  # A hook need not be hashable.


class Gradient(NamedTuple):
    value: Array  # Of the objective.
    grads: Params  # With None at the frozen leaves.
    losses: Losses  # For the loss, its terms and the model's side outputs: sums over the rows.
    state: State  # The new running statistics. None: they have not changed.


def take_step(
    config: StepConfig,
    learner: Learner,
    constants: Constants,
    batch: Rows,
    is_running: Array,
    halves: gradients.Halves = None,
) -> tuple[Learner, Mapping[str, Array], Array]:
    """Trains on one batch, unless that would give params that are not finite.

    Args:
        config: The model, the optimizer and the user's hooks.
        learner: The state before the step.
        constants: The mean weight of the data, and the decay of the average.
        batch: The rows to train on.
        is_running: False if the run has stopped. The step then changes nothing.
        halves: The gradients of both halves of the batch, if `threads.py` has computed them.

    Returns:
        The new learner, each metric's weighted sum and weight, and whether the step was accepted.
    """
    objective, old = config.objective, learner.train_state
    batch, key = batch_and_key(config, old, batch)
    scale = WeightScale(constants.mean_weight, learner.weights_seen)
    # A built-in model and loss read no globals, so `compiled` keeps this part of the trace.
    gradient = compiled(value_and_grad, objective)(_model_part(old), batch, key, scale, halves)

    new, is_accepted, updates = _update_if_finite(
        config, learner, gradient, batch, key, scale, is_running
    )
    was_trained = _was_trained(old, new)
    losses = jax.tree.map(lambda a: jnp.where(was_trained, a.astype(float), 0), gradient.losses)
    metric_sums = OrderedDict((name, term.total_and_weight) for name, term in losses.items())
    if config.track is not None:
        tracked = config.track(old, jax.tree.map(upcast, gradient.grads), updates)
        metric_sums.update(_tracked_sums(tracked, was_trained, taken=metric_sums))

    learner = learner._replace(train_state=new)
    learner = averaging.updated(learner, objective, constants, old, batch, key, was_trained)
    if learner.weights_seen is not None:
        seen = sums.kahan_add(learner.weights_seen, losses["loss"].weight_and_count)
        learner = learner._replace(weights_seen=seen)
    if learner.skips is not None:  # `optax.MultiSteps` keeps no count of the steps that it skips.
        was_skipped = is_accepted & optimizers.did_multi_steps_skip(new.opt_state)
        learner = learner._replace(skips=learner.skips + was_skipped)
    return learner, metric_sums, is_accepted


def _update_if_finite(
    config: StepConfig,
    learner: Learner,
    gradient: Gradient,
    batch: Rows,
    key: Array,
    scale: WeightScale,
    is_running: Array,
) -> tuple[TrainState, Array, Params]:
    """The state after the optimizer and `after_step`, whether it was accepted, and the updates."""
    before = learner.train_state
    frozen = () if config.after_step else before.frozen  # `after_step` may change any param.

    # The guard wants the params that it must check apart from the rest of the state.
    def split(now: TrainState) -> finite_update.ParamsAndOptState:
        return trainable(now.params, frozen), dataclasses.replace(now, params=None)

    def joined(parts: finite_update.ParamsAndOptState) -> TrainState:
        return dataclasses.replace(parts[1], params=merge_frozen(parts[0], before.params, frozen))

    def update(
        parts: finite_update.ParamsAndOptState, gradient: Gradient
    ) -> finite_update.Proposal:
        old, optimizer = joined(parts), config.make_optimizer(**learner.hyperparams)
        loss = BatchLoss(config.objective, old, batch, key, scale)
        new, updates = apply_gradient(optimizer, old, gradient, loss)
        new = _after_step(config.after_step, old, new)
        is_harmless = _has_finite_loss(gradient) | _was_skipped(old, new)
        return finite_update.Proposal(split(new), is_running & is_harmless, aux=updates)

    # It takes `update` as a function, since on some devices running that twice is the cheapest.
    cpu = bool(config.objective.plan.target.cpu)
    parts, is_accepted, updates = finite_update.update_if_finite(
        update, split(before), gradient, is_large=config.is_large, cpu=cpu
    )
    return joined(parts), is_accepted, updates


def batch_and_key(config: StepConfig, now: TrainState, batch: Rows) -> tuple[Rows, Array]:
    """The batch as the model gets it, and this step's random key."""
    key, batch = jax.random.fold_in(now.key, now.step), devices.shard_rows(batch, config.row_mesh)
    if config.augment is not None:
        batch = config.augment(batch, jax.random.fold_in(key, streams.AUGMENT))
    return batch, key


def value_and_grad(
    objective: Objective,
    now: TrainState,
    batch: Rows,
    key: Array,
    scale: WeightScale,
    halves: gradients.Halves = None,
) -> Gradient:
    """The objective on one batch, with the penalty, and its gradient by the trained params."""
    params, loss = trainable(now.params, now.frozen), BatchLoss(objective, now, batch, key, scale)
    if halves is None and objective.takes_batch_whole:
        (value, (losses, state)), grads = jax.value_and_grad(loss, has_aux=True)(params)
    else:  # The same result, in tiles or halves.
        (value, (losses, state)), grads = gradients.by_the_plan(loss, params, halves)
    if objective.penalty is not None:
        penalty, penalty_grads = jax.value_and_grad(loss.penalty)(params)
        value = value + penalty.astype(value.dtype)
        grads = jax.tree.map(lambda a, b: upcast(a) + upcast(b), grads, penalty_grads)
    return Gradient(value, grads, losses, state)


def apply_gradient(
    optimizer: Optimizer, old: TrainState, gradient: Gradient, loss: BatchLoss
) -> tuple[TrainState, Params]:
    """The next state, and the optimizer's updates. Only a line search evaluates `loss` again."""
    old_params = trainable(old.params, old.frozen)
    # Params of 16 bits train as float32 numbers: the params plus what rounding has dropped.
    params = rounding.in_float32(old_params, old.rounding)
    value_fn = functools.partial(gradients.value_at, loss)
    updates, opt_state = optimizers.update(
        optimizer, gradient.grads, old.opt_state, params, gradient.value, value_fn
    )
    params = optax.apply_updates(params, jax.tree.map(upcast, updates))
    params, remainders = rounding.rounded(params, old_params)
    if old.rounding is None:  # A state that was made by hand, or whose params were cast, has none.
        old = dataclasses.replace(old, rounding=jax.tree.map(jnp.zeros_like, remainders))

    statistics = old.state
    if gradient.state is not None:  # If the optimizer skips this step, the statistics skip it too.
        is_usable = _has_finite_loss(gradient) & ~optimizers.did_skip(old.opt_state, opt_state)
        statistics = tree_where(is_usable, cast_like(gradient.state, old.state), old.state)
    new = dataclasses.replace(
        old,
        params=merge_frozen(params, old.params, old.frozen),
        state=statistics,
        opt_state=opt_state,
        step=old.step + 1,
        rounding=remainders,
    )
    new = cast_like(new, old)  # A loop's carry must keep its dtypes.
    if loss.batch.weights is not None or padded.has_padding((loss.batch.x, loss.batch.y)):
        has_weight = gradient.losses["loss"].count.any()
        new = tree_where(has_weight, new, old)
    return new, updates


def _model_part(now: TrainState) -> TrainState:
    """Without the optimizer's state, so that the gradient's trace serves every optimizer."""
    return dataclasses.replace(now, opt_state=None, rounding=None)


def _has_finite_loss(gradient: Gradient) -> Array:
    return jnp.isfinite(gradient.losses["loss"].total).all()


def _was_skipped(old: TrainState, new: TrainState) -> Array:
    return optimizers.did_skip(old.opt_state, new.opt_state)


def _was_trained(old: TrainState, new: TrainState) -> Array:
    """False if the step was refused, the optimizer skipped it, or the batch had no weight."""
    return (new.step != old.step) & ~_was_skipped(old, new)


def _after_step(hook: AfterStep | None, old: TrainState, new: TrainState) -> TrainState:
    """Calls the user's hook. Its result counts only if the optimizer has moved the params."""
    if hook is None:
        return new
    params = hook(new.params, optimizers.updates_so_far(new.opt_state, new.step))
    before, after = (jax.tree.map(np.shape, tree) for tree in (new.params, params))
    if before != after:
        raise ValueError(f"after_step must give params of shapes {before}, but gave {after}.")
    has_moved = _was_trained(old, new) & optimizers.did_update(new.opt_state)
    params = tree_where(has_moved, cast_like(params, new.params), new.params)
    return dataclasses.replace(new, params=params)


def _tracked_sums(tracked: PyTree, was_trained: Array, taken: Mapping[str, Array]) -> PyTree:
    """What the user's `track` gave, each value with a weight of 1."""
    if not isinstance(tracked, Mapping) or any(
        not isinstance(name, str) or np.shape(value) for name, value in tracked.items()
    ):
        shapes = jax.tree.map(np.shape, tracked)
        raise ValueError(f"track must give a dict of single numbers by name, but gave {shapes}.")
    for name in tracked:
        if name in taken or name.startswith("val_"):
            raise ValueError(f"track gives {name!r}, which is a name of the history. Rename it.")
    return {
        name: jnp.where(was_trained, jnp.array([value, 1], float), 0)
        for name, value in tracked.items()
    }


def gradient_of_half(
    config: StepConfig, learner: Learner, batch: Rows, half: Array
) -> gradients.Sums:
    """The work of one of two threads: half 0 or 1 of what `take_step` takes as `halves`."""
    now = learner.train_state
    batch, key = batch_and_key(config, now, batch)
    return compiled(gradients.of_half, config.objective)(_model_part(now), batch, key, half)
