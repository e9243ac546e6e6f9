"""Compiles a single training step ahead of time, to find out how much memory it needs.

A `Plan` records the execution choices for a call, such as how many examples to process at once.
Once a step is attached to it, `plan.compiled` and `plan.memory` describe that step. An `Objective`
holds the model, the loss and a plan. A row is one example.
"""

import functools

import jax

from jaxnn._backend import devices
from jaxnn._core.types import MetricValues, Optimizer
from jaxnn._data import batches
from jaxnn._data.rows import Rows
from jaxnn._engine.plan import Plan
from jaxnn._training.objective import BatchLoss, Objective, WeightScale
from jaxnn._training.state import TrainState, init_train_state
from jaxnn._training.step import apply_gradient, value_and_grad
from jaxnn.losses._means import LossSums, reported_mean


def basic_step(
    objective: Objective, optimizer: Optimizer, old: TrainState, batch: Rows
) -> tuple[TrainState, MetricValues]:
    """Computes the gradient and applies the optimizer, with no hooks and no check for NaN.

    Returns:
        The new state, and the mean of each loss term.
    """
    # The default `WeightScale()` divides the loss by the batch's total sample weight.
    arguments = objective, old, batch, jax.random.fold_in(old.key, old.step), WeightScale()
    gradient = value_and_grad(*arguments)
    new, _ = apply_gradient(optimizer, old, gradient, BatchLoss(*arguments))
    terms = {name: term for name, term in gradient.losses.items() if isinstance(term, LossSums)}
    return new, {name: reported_mean(name, term) for name, term in terms.items()}


def attach_step_lowering(objective: Objective, optimizer: Optimizer, batch: Rows) -> Plan:
    """Returns the objective's plan, able to lower `basic_step` for `batch` on demand."""
    hardware, variables = objective.plan.hardware, objective.plan.trace.variables

    def step(old: TrainState, batch: Rows) -> tuple[TrainState, MetricValues]:
        new, losses = basic_step(
            objective, optimizer, old, devices.shard_rows(batch, hardware.mesh)
        )
        if hardware.param_sharding and hardware.mesh:
            new = hardware.param_sharding.constrain(new, hardware.mesh)
        return new, losses

    def lower() -> jax.stages.Lowered:
        init = functools.partial(init_train_state, objective.task.model, optimizer=optimizer)
        old = jax.eval_shape(init, variables.params, key=variables.key, state=variables.state)
        rows = hardware.abstract(batch, batches.batch_spec(batch, hardware.mesh))
        return jax.jit(step, donate_argnums=0).lower(hardware.abstract(old), rows)

    return objective.plan._with_lowering(lower)
