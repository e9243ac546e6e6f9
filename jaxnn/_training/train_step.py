"""`train_step`: one checked and compiled step, for a loop of the user's."""

import dataclasses
import functools

import jax

from jaxnn._backend import devices, layouts, programs
from jaxnn._backend.layouts import Layout
from jaxnn._core.errors import entry_point
from jaxnn._core.types import Figures, Inputs, Loss, Optimizer, Penalty, Weights
from jaxnn._data.rows import Rows, as_rows, refuse_empty
from jaxnn._engine import data_checks, plan
from jaxnn._engine.model_traces import Trained, trace
from jaxnn._engine.route import Target
from jaxnn._engine.task import Task, make_task
from jaxnn._losses import penalties
from jaxnn._losses.means import mean_of
from jaxnn._model.function import Model
from jaxnn._model.structure import promises
from jaxnn._training import optimizers
from jaxnn._training.objective import Objective
from jaxnn._training.planning import refuse_if_too_large, step_plan
from jaxnn._training.state import TrainState, refuse_other_frozen
from jaxnn._training.step import take_step
from jaxnn._training.user_code import refuse_hidden_frozen


@entry_point
def train_step(
    model: Model,
    optimizer: Optimizer,
    train_state: TrainState,
    x: Inputs,
    y: Inputs = None,
    *,
    weights: Weights = None,
    loss: Loss | None = None,
    penalty: Penalty | None = None,
) -> tuple[TrainState, Figures]:
    """Takes one optimizer step on a batch. It is pure and compiled, and keeps its trace.

    `x`, `y`, `weights` and `loss` are as in `evaluate`. `penalty(params)` is added to the batch's
    weighted mean loss. Under `jit`, make `optimizer`, `loss` and `penalty` static. A batch with no
    live row changes nothing. Sharded params stay sharded.

    Returns:
        The next state, and `"loss"` with its other terms and the model's side outputs. They are
        from before the step, and leave out the penalty.

    >>> from jaxnn import Dense, init_train_state, squared_error
    >>> model, sgd = Dense(1, 1, use_bias=False), optax.sgd(0.25)
    >>> start = init_train_state(model, {"weight": np.zeros((1, 1))}, sgd, key=jax.random.key(0))
    >>> after, figures = train_step(model, sgd, start, [[1.0]], [[2.0]], loss=squared_error)
    >>> float(figures["loss"]), after.params["weight"].tolist()
    (4.0, [[1.0]])
    """
    task = make_task(model, loss, ())
    batch = refuse_empty(as_rows(x, y, weights, ragged=promises(task.body).mixes_rows))
    optimizers.check(optimizer)
    trained = Trained(train_state.params, train_state.state, train_state.key)
    traced = trace(task.body, trained, batch, training=True)
    data_checks.check_shapes(task, traced, trained.version, batch)
    data_checks.check_values(task, traced, trained, batch)
    layout = Layout.of(train_state.params)
    target = Target.on(devices.target((batch.x, train_state.step)), layout=layout)
    target = target._replace(is_spread=layout is not None or devices.may_be_spread(batch.x))
    step = _compiled(task, penalties.for_model(penalty, task.body), optimizer, target)
    # The progress is only passed through, and a compiled call would copy its average.
    new, figures = step(dataclasses.replace(train_state, progress=None), batch.ready())
    return dataclasses.replace(new, progress=train_state.progress), figures


@programs.kept(16)
def _compiled(
    task: Task,
    penalty: Penalty | None,
    optimizer: Optimizer,
    target: Target,
    old: TrainState,
    batch: Rows,
) -> tuple[TrainState, Figures]:
    refuse_other_frozen(task.body, old)
    trained, layout = Trained(old.params, old.state, old.key), target.layout

    def step_on(old: TrainState, batch: Rows, target: Target) -> tuple[TrainState, Figures]:
        decision = plan.choose(plan.Job(task.body, task, trained, batch, target, training=True))
        objective = Objective(task, penalty, decision.route)
        refuse_hidden_frozen(decision.traced)
        if target.device and not target.is_spread:
            refuse_if_too_large(
                step_plan(decision, objective, optimizer, batch.outline(batch.size))
            )
        key = jax.random.fold_in(old.key, old.step)
        new, losses, *_ = take_step(objective, optimizer, old, batch, key)
        return new, {name: mean_of(name, term) for name, term in losses.items()}

    def step(old: TrainState, batch: Rows) -> tuple[TrainState, Figures]:
        batch = devices.split_rows(batch, devices.with_auto_axes(layout.mesh) if layout else None)
        return target.run(functools.partial(step_on, old, batch))

    new, figures = layouts.keeping_types(step, old, batch)
    if layout and not layouts.is_explicit(layout.mesh):
        new = layout.constrain(new, layout.mesh)
    return new, figures
