"""Compiles a single training step ahead of time, to find out how much memory it needs.

A `Plan` records the execution choices for a call, such as how many examples to process at once.
Once a step is attached to it, `plan.compiled` and `plan.memory` describe that step. An `Objective`
holds the model, the loss and a plan. A row is one example.
"""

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
from jaxnn.losses._means import reported_mean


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
    return new, {name: reported_mean(name, term) for name, term in gradient.losses.items()}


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
        divides_evenly = not (batch.is_ragged or batch.size % devices.num_shards(hardware.mesh))
        rows = hardware.abstract(
            batch, devices.SHARDED_LEADING_AXIS if divides_evenly else devices.REPLICATED
        )
        return jax.jit(step, donate_argnums=0).lower(hardware.abstract(old), rows)

    return objective.plan._with_lowering(lower)


def check_step_fits_in_memory(plan: Plan) -> None:
    """Raises if the training step needs more memory than a device has.

    Compiling is slow, so the step is compiled only if a rough estimate says that it needs over half
    of the free memory.
    """
    memory = plan.hardware.device and devices.memory_bytes(plan.hardware.device)
    # The last layer may process only `head_rows` rows at a time. `kernels.keep` is the remat
    # policy, and `tiling.rows` is the number of rows per micro-batch, or None for the whole batch.
    head_rows = plan.head.rows if plan.head else None
    max_rows = MemoryBudget.from_trace(plan.trace, plan.hardware).max_training_rows(
        plan.kernels.keep, head_rows
    )
    if memory and max_rows < 2 * (plan.tiling.rows or plan.trace.num_rows) and plan.memory > memory:
        raise ValueError(
            f"a step needs {plan.memory / 2**30:,.1f} GiB on each device (its plan.memory), but a "
            f"device has {memory / 2**30:,.1f}. For the activations, use a smaller batch_size, "
            "micro_batch_size, Remat around the blocks, or LowPrecision. For the params and the "
            "optimizer's state, shard them over a mesh with jaxnn.shardings, or freeze some layers."
        )
