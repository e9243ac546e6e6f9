"""Keeps the moving average of the params, and running statistics that fit averaged params."""

import jax
import jax.numpy as jnp

from jaxnn._backend.compiling import compiled
from jaxnn._core.arrays import cast_like, tree_where, upcast
from jaxnn._core.types import Array, State
from jaxnn._data.rows import Rows
from jaxnn._engine.forward import Forward
from jaxnn._engine.model_trace import Variables
from jaxnn._training import objective as objectives
from jaxnn._training import optimizers
from jaxnn._training.frozen import trainable
from jaxnn._training.learner import Average, Learner
from jaxnn._training.objective import Objective
from jaxnn._training.run import Constants
from jaxnn._training.state import TrainState


def updated(
    learner: Learner,
    objective: Objective,
    constants: Constants,
    old: TrainState,
    batch: Rows,
    key: Array,
    was_trained: Array,
) -> Learner:
    """`learner` after a step from `old` on this batch, with both brought up to date."""
    if learner.average is not None:
        now = learner.train_state
        has_moved = was_trained & optimizers.did_update(now.opt_state)
        average = _with_latest(learner.average, now, constants)
        learner = learner._replace(average=tree_where(has_moved, average, learner.average))
    if learner.average_state is not None:
        variables = learner.variables._replace(key=key)
        warmup = objectives.batch_norm_warmup(objective, old, batch)
        state = compiled(_statistics_after, objective)(variables, batch, warmup)
        learner = learner._replace(
            average_state=tree_where(was_trained, state, learner.average_state)
        )
    return learner


def _with_latest(average: Average, now: TrainState, constants: Constants) -> Average:
    """The exponential average over the updates so far, whose weights sum to 1."""
    steps = average.steps + 1
    share = constants.ema_rate / -jnp.expm1(steps.astype(float) * constants.log_ema_decay)
    latest = optimizers.evaluation_params(now.opt_state, trainable(now.params, now.frozen))
    params = jax.tree.map(
        lambda mean, new: mean + share.astype(mean.dtype) * (upcast(new) - mean),
        average.params,
        latest,
    )
    return Average(params, steps)


def _statistics_after(
    objective: Objective, variables: Variables, batch: Rows, warmup: Array | None
) -> State:
    """Averaged params have other activations than those that train, so they get a pass too."""
    forward = Forward(objective.task.body, objective.plan, batch, training=True)
    return cast_like(forward(variables, batch, batch_norm_warmup=warmup).state, variables.state)
