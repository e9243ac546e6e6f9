"""One training step as a pure function: `value_and_grad`, and then the optimizer.

The "learner" (a `LearnerState`) holds everything that a step updates: the `TrainState`, and any
moving average of the params. A step has one of three outcomes:

- It is rejected, because the loss or the new params are not finite. Nothing changes.
- It is accepted but does not train, because the batch's sample weights are all 0, or because an
  optimizer such as `optax.apply_if_finite` skips it.
- It trains. With `optax.MultiSteps`, the params still only change every few steps.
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
from jaxnn._core.arrays import has_same_leaves, match_dtypes_and_structure, tree_where, upcast
from jaxnn._core.types import Array, Optimizer, Params, PyTree, State
from jaxnn._data.rows import Rows
from jaxnn._training import averaging, gradients, optimizers, rounding, streams
from jaxnn._training.augmentation import Augmentation
from jaxnn._training.frozen import merge_frozen, without_frozen_leaves
from jaxnn._training.learner import LearnerState, MakeOptimizer
from jaxnn._training.objective import BatchLoss, LossSumsByName, Objective, WeightScale
from jaxnn._training.options import AfterStep, Track
from jaxnn._training.run import LoopConstants
from jaxnn._training.state import TrainState, get_trainable_params


@dataclasses.dataclass(frozen=True)
class StepConfig:
    """The static configuration of a training step."""

    objective: Objective  # The model, the loss, the penalty and how to slice the batch.
    make_optimizer: MakeOptimizer
    augment: Augmentation | None
    track: Track | None  # The user's hook that returns extra scalars for the history.
    after_step: AfterStep | None  # The user's hook that may change the params after an update.
    row_mesh: Mesh | None  # The devices that a batch is sharded over.
    is_large: bool  # Whether the params are too large to hold twice.

    # An optimizer may read a global variable, so each `fit` must trace the step again. This flag
    # tells `caching.memoize` so.
    _has_user_code = True

    def __hash__(self) -> int:
        return hash(self.objective.task)  # The model, loss and metrics. Hooks may be unhashable.


class Gradient(NamedTuple):
    """The result of differentiating the objective on one batch."""

    value: Array  # The value of the objective.
    grads: Params  # With None at the frozen leaves, and conjugated if complex.
    # Sums over the batch, for the total loss, its terms, what layers add or log, and the metrics.
    losses: LossSumsByName
    state: State  # The new running statistics, or None if they have not changed.


def take_step(
    config: StepConfig,
    learner: LearnerState,
    constants: LoopConstants,
    batch: Rows,
    is_running: Array,
    halves: gradients.HalfBatchSums = None,
) -> tuple[LearnerState, Mapping[str, PyTree], Array]:
    """Trains on one batch, unless that would give params that are not finite.

    Args:
        config: The model, the optimizer and the user's hooks.
        learner: The state before the step.
        constants: The data's mean sample weight, and the decay of the params' moving average.
        batch: The rows to train on.
        is_running: False if the run has stopped. The step then changes nothing.
        halves: The gradients of both halves of the batch, if `threads.py` has computed them.

    Returns:
        The new state, the sums behind each value of the history, and whether the step was accepted.
    """
    objective, old = config.objective, learner.train_state
    batch, key = prepare_batch_and_key(config, old, batch)
    # Sample weights are divided by their mean, which for a data loader is a running mean.
    scale = WeightScale(constants.mean_weight, learner.weights_seen)
    # A built-in model and loss read no global variables, so `compiled` caches this trace.
    gradient = compiled(value_and_grad, objective)(
        _without_opt_state(old), batch, key, scale, halves
    )

    new, is_accepted, updates = _update_if_finite(
        config, learner, gradient, batch, key, scale, is_running
    )
    was_trained = _was_trained(old, new)
    losses = jax.tree.map(lambda a: jnp.where(was_trained, a.astype(float), 0), gradient.losses)
    statistics = {metric.name: losses.pop(metric.name) for metric in objective.metrics}
    metric_sums = OrderedDict((name, term.total_and_weight) for name, term in losses.items())
    metric_sums.update(statistics)
    if config.track is not None:
        tracked = config.track(old, jax.tree.map(upcast, gradient.grads), updates)
        metric_sums.update(_tracked_sums(tracked, was_trained, existing=metric_sums))

    learner = learner._replace(train_state=new)
    learner = averaging.update_averages(learner, objective, constants, old, batch, key, was_trained)
    if learner.weights_seen is not None:  # A loader's running sum and count of sample weights.
        seen = sums.kahan_add(learner.weights_seen, losses["loss"].weight_and_count)
        learner = learner._replace(weights_seen=seen)
    if learner.skips is not None:  # `optax.MultiSteps` keeps no count of the steps that it skips.
        was_skipped = is_accepted & optimizers.did_multi_steps_skip(new.opt_state)
        learner = learner._replace(skips=learner.skips + was_skipped)
    return learner, metric_sums, is_accepted


def _update_if_finite(
    config: StepConfig,
    learner: LearnerState,
    gradient: Gradient,
    batch: Rows,
    key: Array,
    scale: WeightScale,
    is_running: Array,
) -> tuple[TrainState, Array, Params]:
    """Applies the optimizer and `after_step`, unless the loss or the new params are not finite.

    Returns:
        The next state, whether the step was accepted, and the optimizer's updates.
    """
    before = learner.train_state
    frozen = () if config.after_step else before.frozen  # `after_step` may change any param.

    # `update_if_finite` takes the params to check separately from the rest of the state.
    def split(train_state: TrainState) -> finite_update.ParamsAndOptState:
        return without_frozen_leaves(train_state.params, frozen), dataclasses.replace(
            train_state, params=None
        )

    def merge(pair: finite_update.ParamsAndOptState) -> TrainState:
        return dataclasses.replace(pair[1], params=merge_frozen(pair[0], before.params, frozen))

    def update(pair: finite_update.ParamsAndOptState, gradient: Gradient) -> finite_update.Proposal:
        old, optimizer = merge(pair), config.make_optimizer(**learner.hyperparams)
        loss = BatchLoss(config.objective, old, batch, key, scale)
        new, updates = apply_gradient(optimizer, old, gradient, loss)
        new = _apply_after_step(config.after_step, old, new)
        is_loss_acceptable = _has_finite_loss(gradient) | _was_skipped(old, new)
        return finite_update.Proposal(split(new), is_running & is_loss_acceptable, aux=updates)

    # `update` is passed as a function, since on some devices it is cheapest to run it twice.
    is_cpu = bool(config.objective.plan.hardware.cpu)
    pair, is_accepted, updates = finite_update.update_if_finite(
        update, split(before), gradient, is_large=config.is_large, cpu=is_cpu
    )
    return merge(pair), is_accepted, updates


def prepare_batch_and_key(
    config: StepConfig, train_state: TrainState, batch: Rows
) -> tuple[Rows, Array]:
    """Returns the sharded and augmented batch, and this step's random key."""
    key = jax.random.fold_in(train_state.key, train_state.step)
    batch = devices.shard_rows(batch, config.row_mesh)
    if config.augment is not None:
        batch = config.augment(batch, jax.random.fold_in(key, streams.AUGMENT))
    return batch, key


def value_and_grad(
    objective: Objective,
    train_state: TrainState,
    batch: Rows,
    key: Array,
    scale: WeightScale,
    halves: gradients.HalfBatchSums = None,
) -> Gradient:
    """Computes the objective on one batch, and its gradient for the trainable params."""
    params = get_trainable_params(train_state)
    loss = BatchLoss(objective, train_state, batch, key, scale)
    if halves is None and objective.is_untiled:
        (value, (losses, state)), grads = jax.value_and_grad(loss, has_aux=True)(params)
    else:  # The same result, summed over slices of the batch.
        (value, (losses, state)), grads = gradients.planned_value_and_grad(loss, params, halves)
    if objective.penalty is not None:
        penalty, penalty_grads = jax.value_and_grad(loss.penalty)(params)
        value = value + penalty.astype(value.dtype)
        grads = jax.tree.map(lambda a, b: upcast(a) + upcast(b), grads, penalty_grads)
    return Gradient(value, optimizers.conjugate(grads), losses, state)


def apply_gradient(
    optimizer: Optimizer, old: TrainState, gradient: Gradient, loss: BatchLoss
) -> tuple[TrainState, Params]:
    """Returns the next state and the optimizer's updates. Few optimizers call `loss`."""
    old_params = get_trainable_params(old)
    # 16-bit params train in float32. `old.rounding` holds what rounding them to 16 bits lost.
    params = rounding.add_remainders(old_params, old.rounding)
    value_fn = functools.partial(gradients.loss_value, loss)
    updates, opt_state = optimizers.update(
        optimizer, gradient.grads, old.opt_state, params, gradient.value, value_fn
    )
    params = optax.apply_updates(params, jax.tree.map(upcast, updates))
    params, remainders = rounding.split_remainders(params, old_params)
    # The remainders are missing if the user built the state or cast its params.
    if old.rounding is None:
        old = dataclasses.replace(old, rounding=jax.tree.map(jnp.zeros_like, remainders))

    statistics = old.state
    # If the optimizer skips this step, the running statistics stay unchanged too.
    if gradient.state is not None:
        is_usable = _has_finite_loss(gradient) & ~optimizers.did_skip(old.opt_state, opt_state)
        statistics = tree_where(
            is_usable, match_dtypes_and_structure(gradient.state, old.state), old.state
        )
    new = dataclasses.replace(
        old,
        params=merge_frozen(params, old.params, old.frozen),
        state=statistics,
        opt_state=opt_state,
        step=old.step + 1,
        rounding=remainders,
    )
    new = match_dtypes_and_structure(new, old)  # The state of a compiled loop must keep its dtypes.
    if loss.batch.weights is not None or padded.has_padding((loss.batch.x, loss.batch.y)):
        # Undo the step if the batch has only padding and rows of weight 0.
        has_weight = gradient.losses["loss"].count.any()
        new = tree_where(has_weight, new, old)
    return new, updates


def _without_opt_state(train_state: TrainState) -> TrainState:
    """Drops the optimizer state, so that one trace of the gradient serves every optimizer."""
    return dataclasses.replace(train_state, opt_state=None, rounding=None)


def _has_finite_loss(gradient: Gradient) -> Array:
    return jnp.isfinite(gradient.losses["loss"].total).all()


def _was_skipped(old: TrainState, new: TrainState) -> Array:
    return optimizers.did_skip(old.opt_state, new.opt_state)


def _was_trained(old: TrainState, new: TrainState) -> Array:
    """Returns False if the step was rejected or skipped, or if its sample weights were all 0."""
    return (new.step != old.step) & ~_was_skipped(old, new)


def _apply_after_step(hook: AfterStep | None, old: TrainState, new: TrainState) -> TrainState:
    """Calls the user's `after_step`, and keeps its result only if the params were updated."""
    if hook is None:
        return new
    params = hook(new.params, optimizers.count_updates(new.opt_state, new.step))
    before, after = (jax.tree.map(np.shape, tree) for tree in (new.params, params))
    if before != after:
        raise ValueError(f"after_step must return params of shapes {before}, but got {after}.")
    if optimizers.is_schedule_free(new.opt_state):
        trainable = (without_frozen_leaves(tree, new.frozen) for tree in (params, new.params))
        if not has_same_leaves(*trainable):
            raise ValueError(
                "after_step changes trainable params, but a schedule-free optimizer builds the "
                "result from its own copy of them, so the change would be lost. Use another "
                "optimizer with ema=, or change only frozen params."
            )
    has_moved = _was_trained(old, new) & optimizers.did_update(new.opt_state)
    params = tree_where(has_moved, match_dtypes_and_structure(params, new.params), new.params)
    remainders = rounding.drop_stale_remainders(new.rounding, new.params, params)
    return dataclasses.replace(new, params=params, rounding=remainders)


def _tracked_sums(tracked: PyTree, was_trained: Array, existing: Mapping[str, Array]) -> PyTree:
    """Checks the result of the user's `track`, and returns each value with a weight of 1."""
    if not isinstance(tracked, Mapping) or any(
        not isinstance(name, str) or np.shape(value) for name, value in tracked.items()
    ):
        shapes = jax.tree.map(np.shape, tracked)
        raise ValueError(f"track must return a dict of scalars by name, but returned {shapes}.")
    for name, value in tracked.items():
        if np.iscomplexobj(value):
            raise TypeError(f"track returns a complex {name!r}. Return its abs, or its real part.")
        if name in existing or name.startswith("val_"):
            raise ValueError(
                f"track returns {name!r}, a name that the history reserves. Rename it."
            )
    return {
        name: jnp.where(was_trained, jnp.array([value, 1], float), 0)
        for name, value in tracked.items()
    }


def half_batch_gradient(
    config: StepConfig, learner: LearnerState, batch: Rows, half: Array
) -> gradients.GradientSums:
    """Computes one of the two `halves` that `take_step` accepts. `half` is 0 or 1."""
    train_state = learner.train_state
    batch, key = prepare_batch_and_key(config, train_state, batch)
    return compiled(gradients.half_batch_sums, config.objective)(
        _without_opt_state(train_state), batch, key, half
    )
