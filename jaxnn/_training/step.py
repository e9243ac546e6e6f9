"""One step of gradient training, as a pure function. `fit`, `sweep` and `train_step` take it."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxnn._core import padded
from jaxnn._core.arrays import is_key, select, widen
from jaxnn._core.types import Array, Leaf, Optimizer, Params, PyTree, State
from jaxnn._data.rows import Rows
from jaxnn._training import gradients, optimizers, rounding
from jaxnn._training.frozen import rejoined, trainable
from jaxnn._training.objective import BatchLoss, Divisor, Losses, Objective, total_weight
from jaxnn._training.state import TrainState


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
    halves: gradients.Halves = None,
) -> Step:
    """`halves` are the sums that two threads have worked out for this batch, if they have."""
    params, route = trainable(old.params, old.frozen), objective.route
    loss = BatchLoss(objective, old, batch, key, divisor)
    if halves is None and route.cut.rows is None and not (route.cut.buckets or route.head):
        (value, (losses, state)), grads = jax.value_and_grad(loss, has_aux=True)(params)
    else:  # The same result, by the route that the plan chose.
        (value, (losses, state)), grads = _along_the_route(loss, params, halves)
    if objective.penalty is not None:
        extra, pull = jax.value_and_grad(loss.penalty)(params)
        value = value + extra.astype(value.dtype)
        grads = jax.tree.map(lambda a, b: widen(a) + widen(b), grads, pull)

    value_at = functools.partial(gradients.value_at, loss)
    params = rounding.in_float32(params, old.rounding)
    updates, opt_state = optimizers.update(optimizer, grads, old.opt_state, params, value, value_at)
    params = optax.apply_updates(params, jax.tree.map(widen, updates))
    return Step(_next_state(old, batch, losses, params, state, opt_state), losses, grads, updates)


def _along_the_route(
    loss: BatchLoss, params: Params, halves: gradients.Halves
) -> gradients.ValueAndGrad:
    if halves is not None:
        return gradients.of_halves(loss, params, halves)
    return (gradients.with_head_in_tiles if loss.route.head else gradients.in_tiles)(loss, params)


def _next_state(
    old: TrainState, batch: Rows, losses: Losses, params: Params, state: State, opt_state: PyTree
) -> TrainState:
    # If the optimizer skips this step, the running statistics must skip it too.
    is_taken = jnp.isfinite(losses["loss"].total).all()
    is_taken &= ~optimizers.did_skip(old.opt_state, opt_state)
    state = (
        old.state if state is None else select(is_taken, in_form_of(state, old.state), old.state)
    )
    params, dropped = rounding.rounded(params, trainable(old.params, old.frozen))
    params = rejoined(params, old.params, old.frozen)
    new = dataclasses.replace(
        old, params=params, state=state, opt_state=opt_state, step=old.step + 1
    )
    old = dataclasses.replace(old, rounding=old.rounding or jax.tree.map(jnp.zeros_like, dropped))
    new = in_form_of(dataclasses.replace(new, rounding=dropped), old)
    if batch.weights is not None or padded.has_padding((batch.x, batch.y)):
        return select(losses["loss"].count.any(), new, old)  # With no live row, nothing changes.
    return new


def in_form_of(new: PyTree, old: PyTree) -> PyTree:
    """The leaves of `new`, with the dtypes and in the containers of `old`, which may be tuples."""

    def cast(a: Leaf, b: Leaf) -> Leaf:
        return a if a is b or is_key(b) else jnp.asarray(a).astype(jnp.asarray(b).dtype)

    return jax.tree.map(
        cast, jax.tree.unflatten(jax.tree.structure(old), jax.tree.leaves(new)), old
    )
