"""The `Plan` of a training step."""

import functools

import jax

from jaxnn._backend import devices
from jaxnn._core.types import Figures, Optimizer
from jaxnn._data.rows import Rows
from jaxnn._engine import report
from jaxnn._engine.memory import Budget
from jaxnn._engine.plan import Decision
from jaxnn._losses.means import mean_of
from jaxnn._training.objective import Objective
from jaxnn._training.state import TrainState, init_train_state
from jaxnn._training.step import take_step


def step_plan(
    decision: Decision, objective: Objective, optimizer: Optimizer, batch: Rows
) -> report.Plan:
    """`batch` is an outline, so the plan keeps no data alive."""
    target, trained = decision.route.target, decision.traced.trained

    def step(old: TrainState, batch: Rows) -> tuple[TrainState, Figures]:
        batch, key = devices.split_rows(batch, target.mesh), jax.random.fold_in(old.key, old.step)
        new, losses, *_ = take_step(objective, optimizer, old, batch, key)
        if target.layout and target.mesh:
            new = target.layout.constrain(new, target.mesh)
        return new, {name: mean_of(name, term) for name, term in losses.items()}

    def lower() -> jax.stages.Lowered:
        start = functools.partial(init_train_state, objective.task.body, optimizer=optimizer)
        old = jax.eval_shape(start, trained.params, key=trained.key, state=trained.state)
        spec = (
            devices.WHOLE
            if batch.is_ragged or batch.size % devices.shares(target.mesh)
            else devices.SPLIT
        )
        arguments = report.on_target(old, target), report.on_target(batch, target, spec)
        return jax.jit(step, donate_argnums=0).lower(*arguments)

    return report.Plan(decision, lower)


def refuse_if_too_large(plan: report.Plan) -> None:
    """Asks the compiler, if the estimate does not leave the step ample room."""
    route, _, traced = plan._decision
    memory = route.target.device and devices.memory_bytes(route.target.device)
    fitting = Budget.of(traced, route.target).trained_rows(route.kernels.keep, route.head)
    if memory and fitting < 2 * (route.cut.rows or traced.rows) and plan.memory > memory:
        raise ValueError(
            f"a step needs {plan.memory / 2**30:,.1f} GiB on each device (its plan.memory), but a "
            f"device has {memory / 2**30:,.1f}. For the activations, use a smaller batch_size, "
            "micro_batch_size, Remat around the blocks, or LowPrecision. For the params and the "
            "optimizer's state, split them over a mesh with shardings, or freeze some."
        )
