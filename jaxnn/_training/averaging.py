"""Updates the exponential moving average (EMA) of the params after each training step.

Averaged params produce different activations from the params being trained. A model with batch norm
therefore gets a second set of running statistics, computed with the averaged params.
"""

import jax
import jax.numpy as jnp

from jaxnn._backend.compiling import compiled
from jaxnn._core.arrays import match_dtypes_and_structure, tree_where, upcast
from jaxnn._core.types import Array, State
from jaxnn._data.rows import Rows
from jaxnn._engine.forward import Forward
from jaxnn._engine.model_trace import Variables
from jaxnn._training import objective as objectives
from jaxnn._training import optimizers
from jaxnn._training.learner import LearnerState, ParamAverage
from jaxnn._training.objective import Objective
from jaxnn._training.run import LoopConstants
from jaxnn._training.state import TrainState, get_trainable_params


def update_averages(
    learner: LearnerState,
    objective: Objective,
    constants: LoopConstants,
    old: TrainState,
    batch: Rows,
    key: Array,
    was_trained: Array,
) -> LearnerState:
    """Returns `learner` with its averaged params and their running statistics updated.

    `learner` is everything that a step updates. It already holds the new `TrainState`, and `old` is
    the one from before the step. `objective` has the model and its loss. Nothing changes if
    `was_trained` is false, which means that the step was skipped or was not finite.
    """
    if learner.average is not None:
        train_state = learner.train_state
        # The params stay the same while `optax.MultiSteps` only accumulates gradients.
        has_moved = was_trained & optimizers.did_update(train_state.opt_state)
        average = _update_ema(learner.average, train_state, constants)
        learner = learner._replace(average=tree_where(has_moved, average, learner.average))
    if learner.average_state is not None:
        variables = learner.variables._replace(key=key)
        # The minimum weight of this batch in the statistics, which is large in the first steps.
        warmup = objectives.batch_norm_warmup(objective, old, batch)
        state = compiled(_update_statistics, objective)(variables, batch, warmup)
        learner = learner._replace(
            average_state=tree_where(was_trained, state, learner.average_state)
        )
    return learner


def _update_ema(
    average: ParamAverage, train_state: TrainState, constants: LoopConstants
) -> ParamAverage:
    """Adds the latest params to the average, debiased so that its coefficients sum to 1."""
    steps = average.steps + 1
    # This is `(1 - decay) / (1 - decay**steps)`.
    step_size = constants.ema_rate / -jnp.expm1(steps.astype(float) * constants.log_ema_decay)
    # SAM and schedule-free optimizers evaluate other params than those that they train.
    latest = optimizers.evaluation_params(train_state.opt_state, get_trainable_params(train_state))

    def update(mean: Array, new: Array) -> Array:
        # The first step size is 1 only up to rounding, which would leave a trace of the initial
        # params in the average: a weight that `after_step` prunes would be 1e-8 rather than 0.
        mean = jnp.where(steps == 1, upcast(new), mean)
        return mean + step_size.astype(mean.dtype) * (upcast(new) - mean)

    return ParamAverage(jax.tree.map(update, average.params, latest), steps)


def _update_statistics(
    objective: Objective, variables: Variables, batch: Rows, warmup: Array | None
) -> State:
    """Returns the running statistics after a forward pass with the averaged params."""
    forward = Forward(objective.task.model, objective.plan, batch, training=True)
    return match_dtypes_and_structure(
        forward(variables, batch, batch_norm_warmup=warmup).state, variables.state
    )
