"""One step of gradient training, as a pure function."""

import jax
import jax.numpy as jnp

from jaxnn._backend import devices, programs, tuning
from jaxnn._core import padded, traces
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
    State,
)
from jaxnn._data.rows import Rows, as_rows, refuse_empty
from jaxnn._layers.base import Layer, run
from jaxnn._layers.context import Context
from jaxnn._layers.function import Model
from jaxnn._layers.places import frozen_leaves, is_built_in
from jaxnn._layers.wrappers import FROZEN_TAG
from jaxnn._losses import means, penalties
from jaxnn._scoring import admission
from jaxnn._scoring.admission import Trained
from jaxnn._scoring.task import make_task
from jaxnn._training import optimizers
from jaxnn._training.gradient import Divisor, Objective, descend, total_weight
from jaxnn._training.state import TrainState, refuse_other_frozen, rejoined, trainable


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
) -> tuple[TrainState, Figures]:
    """The next state, and the parts of each term of the batch's loss."""
    found, free = descend(objective, old, batch, key, divisor), trainable(old.params, old.frozen)
    updates, opt_state = optimizers.update(
        optimizer, found.grads, old.opt_state, free, found.value, found.value_fn
    )
    params = rejoined(
        jax.tree.map(lambda p, u: widen(p) + widen(u), free, updates), old.params, old.frozen
    )
    # If optax.apply_if_finite skips this step, the running statistics must skip it too.
    taken = jnp.isfinite(found.parts["loss"][0])
    if (skips := optimizers.skipped(opt_state)) is not None:
        taken &= skips == optimizers.skipped(old.opt_state)
    # In the caller's own containers, which may be tuples.
    state = jax.tree.unflatten(jax.tree.structure(old.state), jax.tree.leaves(found.state))
    new = TrainState(
        params, select(taken, state, old.state), opt_state, old.key, old.step + 1, frozen=old.frozen
    )
    new = _same_types(new, old)
    may_be_dead = batch.weights is not None or padded.has_padding(batch[:2])
    return select(found.parts["loss"][2] != 0, new, old) if may_be_dead else new, found.parts


@admission.by_outline
def refuse_hidden_frozen(model: Layer, trained: Trained, x: Inputs) -> None:
    """Raises if params that the optimizer would change go into a `Frozen`."""
    if is_built_in(model):
        return
    frozen, count = frozen_leaves(model, trained.params), len(jax.tree.leaves(trained.params))

    def forward(params: Params, state: State, key: Array, x: Inputs) -> PyTree:
        return run(model, params, state, x, Context(key=key, training=True))

    def rule(name: str, marks: list[traces.Mark], equation: traces.Equation) -> traces.Mark:
        if name == "name" and equation.params["name"] == FROZEN_TAG and any(marks):
            raise ValueError(
                "the model runs a Frozen layer from code of its own, so training cannot tell "
                "which params to leave alone. Make the Frozen a part of a Composite or Sequential."
            )
        return marks[0] if marks and name in traces.MOVES else None

    program = jax.make_jaxpr(forward)(*trained, x)
    marks = [
        "free" if i < count and i not in frozen else None for i in range(len(program.in_avals))
    ]
    traces.flow(program, marks, rule)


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
    """Takes one optimizer step on a batch. It is pure and compiled.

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
    task, batch = make_task(model, loss, ()), refuse_empty(as_rows(x, y, weights))
    optimizers.check(optimizer)
    trained = Trained(train_state.params, train_state.state, train_state.key)
    admission.check_shapes(task, trained, batch)
    admission.check_values(task, trained, batch)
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
    return new, {name: means.mean_of(own) for name, own in parts.items()}
