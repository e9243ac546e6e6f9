"""Lets the `Plan` of a training step compile that step, to tell how much memory it needs."""

import functools

import jax

from jaxnn._backend import devices
from jaxnn._core.types import MetricValues, Optimizer
from jaxnn._data.rows import Rows
from jaxnn._engine.cost import MemoryBudget
from jaxnn._engine.plan import Plan
from jaxnn._training.objective import BatchLoss, Objective, WeightScale
from jaxnn._training.state import TrainState, init_train_state
from jaxnn._training.step import apply_gradient, value_and_grad
from jaxnn.losses._means import mean_of


def bare_step(
    objective: Objective, optimizer: Optimizer, old: TrainState, batch: Rows
) -> tuple[TrainState, MetricValues]:
    """The gradient and the optimizer alone, as `train_step` runs them. It also gives the losses."""
    arguments = objective, old, batch, jax.random.fold_in(old.key, old.step), WeightScale()
    gradient = value_and_grad(*arguments)
    new, _ = apply_gradient(optimizer, old, gradient, BatchLoss(*arguments))
    return new, {name: mean_of(name, term) for name, term in gradient.losses.items()}


def with_step(objective: Objective, optimizer: Optimizer, batch: Rows) -> Plan:
    """The objective's plan, with this step as its `compiled`. `batch` is abstract."""
    target, variables = objective.plan.target, objective.plan.trace.variables

    def step(old: TrainState, batch: Rows) -> tuple[TrainState, MetricValues]:
        new, losses = bare_step(objective, optimizer, old, devices.shard_rows(batch, target.mesh))
        if target.layout and target.mesh:
            new = target.layout.constrain(new, target.mesh)
        return new, losses

    def lower() -> jax.stages.Lowered:
        start = functools.partial(init_train_state, objective.task.body, optimizer=optimizer)
        old = jax.eval_shape(start, variables.params, key=variables.key, state=variables.state)
        is_even = not (batch.is_ragged or batch.size % devices.num_shards(target.mesh))
        rows = target.abstract(batch, devices.SPLIT if is_even else devices.WHOLE)
        return jax.jit(step, donate_argnums=0).lower(target.abstract(old), rows)

    return objective.plan._lowered_by(lower)


def refuse_if_too_large(plan: Plan) -> None:
    """Asks the compiler, if the estimate does not leave the step ample room."""
    memory = plan.target.device and devices.memory_bytes(plan.target.device)
    head_rows = plan.head.rows if plan.head else None
    fitting = MemoryBudget.of(plan.trace, plan.target).trained_rows(plan.kernels.keep, head_rows)
    if memory and fitting < 2 * (plan.tiling.rows or plan.trace.rows) and plan.memory > memory:
        raise ValueError(
            f"a step needs {plan.memory / 2**30:,.1f} GiB on each device (its plan.memory), but a "
            f"device has {memory / 2**30:,.1f}. For the activations, use a smaller batch_size, "
            "micro_batch_size, Remat around the blocks, or LowPrecision. For the params and the "
            "optimizer's state, split them over a mesh with shardings, or freeze some."
        )
