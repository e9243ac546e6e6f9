"""One step of gradient training, as a pure function."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxnn._backend import devices, layouts, programs, tuning
from jaxnn._backend.layouts import Layout
from jaxnn._core import padded
from jaxnn._core.arrays import is_key, select, widen
from jaxnn._core.types import (
    Array,
    ArrayLike,
    Figures,
    Inputs,
    Leaf,
    Loss,
    Optimizer,
    Params,
    Penalty,
    PyTree,
)
from jaxnn._data.rows import Rows, as_rows, refuse_empty
from jaxnn._layers.function import Model
from jaxnn._layers.structure import promises
from jaxnn._losses import penalties
from jaxnn._scoring import data_checks
from jaxnn._scoring.model_traces import Trained
from jaxnn._scoring.task import make_task
from jaxnn._training import optimizers
from jaxnn._training.frozen import rejoined, trainable
from jaxnn._training.gradient import (
    Divisor,
    Halves,
    Losses,
    Objective,
    gradient,
    total_weight,
    value_at,
)
from jaxnn._training.state import TrainState, refuse_other_frozen
from jaxnn._training.user_code import refuse_hidden_frozen


class Step(NamedTuple):
    train_state: TrainState  # After the step.
    losses: Losses  # Before it.
    grads: Params
    updates: Params


def take_step(
    objective: Objective,
    optimizer: Optimizer,
    old: TrainState,
    batch: Rows,
    key: Array,
    divisor: Divisor = total_weight,
    halves: Halves = None,
) -> Step:
    params = trainable(old.params, old.frozen)
    value, grads, state, losses = gradient(objective, old, batch, key, divisor, halves)
    value_fn = functools.partial(value_at, objective, old, batch, key, divisor)
    updates, opt_state = optimizers.update(optimizer, grads, old.opt_state, params, value, value_fn)
    params = optax.apply_updates(*jax.tree.map(widen, (params, updates)))

    # If optax.apply_if_finite skips this step, the running statistics must skip it too.
    is_taken = jnp.isfinite(losses["loss"].total) & ~optimizers.did_skip(old.opt_state, opt_state)
    new = dataclasses.replace(
        old,
        params=rejoined(params, old.params, old.frozen),
        state=select(is_taken, in_form_of(state, old.state), old.state),
        opt_state=opt_state,
        step=old.step + 1,
    )
    new = in_form_of(new, old)
    if batch.weights is not None or padded.has_padding((batch.x, batch.y)):
        new = select(losses["loss"].count != 0, new, old)  # With no live row, nothing changes.
    return Step(new, losses, grads, updates)


def in_form_of(new: PyTree, old: PyTree) -> PyTree:
    """The leaves of `new`, with the dtypes and in the containers of `old`, which may be tuples."""

    def cast(a: Leaf, b: Leaf) -> Leaf:
        return a if a is b or is_key(b) else jnp.asarray(a).astype(jnp.asarray(b).dtype)

    return jax.tree.map(
        cast, jax.tree.unflatten(jax.tree.structure(old), jax.tree.leaves(new)), old
    )


def train_step(
    model: Model,
    optimizer: Optimizer,
    train_state: TrainState,
    x: Inputs,
    y: Inputs = None,
    *,
    weights: ArrayLike | None = None,
    loss: Loss | None = None,
    penalty: Penalty | None = None,
) -> tuple[TrainState, Figures]:
    """Takes one optimizer step on a batch. It is pure and compiled, and keeps its trace.

    `x`, `y`, `weights` and `loss` are as in `evaluate`. `penalty(params)` is added to the batch's
    weighted mean loss. Under `jit`, make `optimizer`, `loss` and `penalty` static. A batch with no
    live row changes nothing. Sharded params stay sharded.

    Returns:
        The next state, and `"loss"` with its other terms: before the step, without the penalty.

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
    data_checks.check_shapes(task, trained, batch)
    data_checks.check_values(task, trained, batch)
    layout = Layout.of(train_state.params)
    objective = Objective(
        task,
        penalties.for_model(penalty, task.body),
        cpu=tuning.on_cpu((batch.x, train_state.step)),
        spread=layout is not None or devices.may_be_spread(batch.x),
    )
    # The progress is only passed through, and a compiled call would copy its average.
    start, progress = dataclasses.replace(train_state, progress=None), train_state.progress
    new, figures = _train_step(objective, optimizer, layout)(start, batch.ready())
    return dataclasses.replace(new, progress=progress), figures


@programs.kept(16)
def _train_step(
    objective: Objective, optimizer: Optimizer, layout: Layout | None, old: TrainState, batch: Rows
) -> tuple[TrainState, Figures]:
    refuse_other_frozen(objective.task.body, old)
    refuse_hidden_frozen(objective.task.body, Trained(old.params, old.state, old.key), batch.x)

    def step(old: TrainState, batch: Rows) -> tuple[TrainState, Figures]:
        batch = devices.split_rows(batch, devices.with_auto_axes(layout.mesh) if layout else None)
        new, losses, *_ = take_step(
            objective, optimizer, old, batch, jax.random.fold_in(old.key, old.step)
        )
        return new, {name: term.mean for name, term in losses.items()}

    new, figures = layouts.keeping_types(step, old, batch)
    if layout and not layouts.is_explicit(layout.mesh):
        new = layout.constrain(new, layout.mesh)
    return new, figures
