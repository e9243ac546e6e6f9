"""One step of gradient training, as a pure function."""

import functools

import jax
import jax.numpy as jnp

from jaxnn._backend import devices, programs, tuning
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
from jaxnn._training.gradient import Divisor, Losses, Objective, gradient, total_weight, value_at
from jaxnn._training.state import TrainState, refuse_other_frozen, rejoined, trainable
from jaxnn._training.user_code import refuse_hidden_frozen


def _same_types(new: PyTree, old: PyTree) -> PyTree:
    def cast(a: Leaf, b: Leaf) -> Leaf:
        return a if a is b or is_key(b) else jnp.asarray(a).astype(jnp.asarray(b).dtype)

    return jax.tree.map(cast, new, old)


def take_step(
    objective: Objective,
    optimizer: Optimizer,
    old: TrainState,
    batch: Rows,
    key: Array,
    divisor: Divisor = total_weight,
) -> tuple[TrainState, Losses]:
    """The next state, and the parts of each term of the batch's loss."""
    value, grads, new_state, losses = gradient(objective, old, batch, key, divisor)
    free, value_fn = (
        trainable(old.params, old.frozen),
        functools.partial(value_at, objective, old, batch, key, divisor),
    )
    updates, opt_state = optimizers.update(optimizer, grads, old.opt_state, free, value, value_fn)
    params = rejoined(
        jax.tree.map(lambda p, u: widen(p) + widen(u), free, updates), old.params, old.frozen
    )
    # If optax.apply_if_finite skips this step, the running statistics must skip it too.
    taken = jnp.isfinite(losses["loss"].total)
    if (skips := optimizers.skipped(opt_state)) is not None:
        taken &= skips == optimizers.skipped(old.opt_state)
    # In the caller's own containers, which may be tuples.
    state = jax.tree.unflatten(jax.tree.structure(old.state), jax.tree.leaves(new_state))
    new = TrainState(
        params, select(taken, state, old.state), opt_state, old.key, old.step + 1, frozen=old.frozen
    )
    new = _same_types(new, old)
    may_be_dead = batch.weights is not None or padded.has_padding(batch[:2])
    return select(losses["loss"].count != 0, new, old) if may_be_dead else new, losses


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
    live row changes nothing.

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
    cpu = tuning.on_cpu((batch.x, train_state.step))
    spread = devices.may_be_spread(batch.x)
    objective = Objective(task, penalties.for_model(penalty, task.body), None, cpu, spread)
    return _train_step(objective, optimizer)(train_state, batch.ready())


@programs.kept(16)
def _train_step(
    objective: Objective, optimizer: Optimizer, old: TrainState, batch: Rows
) -> tuple[TrainState, Figures]:
    refuse_other_frozen(objective.task.body, old)
    refuse_hidden_frozen(objective.task.body, Trained(old.params, old.state, old.key), batch.x)
    new, parts = take_step(objective, optimizer, old, batch, jax.random.fold_in(old.key, old.step))
    return new, {name: term.mean for name, term in parts.items()}
