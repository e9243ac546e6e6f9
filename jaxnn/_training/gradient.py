"""A batch's objective and its gradient, at once or summed over pieces of the batch."""

import dataclasses
import functools
import operator
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxnn._backend import tuning
from jaxnn._core import checks, sums
from jaxnn._core.arrays import is_untouched, widen
from jaxnn._core.types import Array, Figures, Params, Penalty, PyTree, State
from jaxnn._data import passes
from jaxnn._data.rows import Rows
from jaxnn._layers import running
from jaxnn._scoring import tiles
from jaxnn._scoring.task import Task
from jaxnn._training.state import TrainState, rejoined, trainable

Divisor = Callable[[Array], Array]  # Of a loss's parts: what the weighted sum is divided by.


@dataclasses.dataclass(frozen=True)
class Objective:
    """What a step descends. Equal ones share compiled code."""

    task: Task
    penalty: Penalty | None = None
    micro_batch_size: int | None = None
    cpu: bool | None = None


class Descent(NamedTuple):
    value: Array
    grads: Params
    state: State
    parts: Figures  # Of each term of the loss.
    value_fn: Callable[[Params], Array]


def total_weight(parts: Array) -> Array:
    return parts[1]


def descend(
    objective: Objective, old: TrainState, batch: Rows, key: Array, divisor: Divisor
) -> Descent:
    task, donor = objective.task, passes.live_row(batch)
    free = trainable(old.params, old.frozen)
    size = min(objective.micro_batch_size or batch.size, batch.size)
    widths = running.dense_widths(task.body, batch.x)
    tuned = tuning.training_layout(widths, size) if widths else "plain"

    def whole(free: Params) -> Params:
        same = jax.tree.map(
            lambda new, own: new.astype(own.dtype), free, trainable(old.params, old.frozen)
        )
        return rejoined(same, old.params, old.frozen)

    def mean(
        divisor: Divisor, cpu: bool, free: Params, rows: Rows, key: Array
    ) -> tuple[Array, PyTree]:
        x, weights, context = passes.prepare(task.body, rows, donor, key=key, training=True)
        layout = tuned if cpu else "plain"
        scores, state = running.forward(task.body, whole(free), old.state, x, context, layout)
        parts = task.loss_parts(scores, rows.y, weights)
        value = sums.ratio(
            parts["loss"][0], jax.lax.stop_gradient(divisor(parts["loss"])), empty=0.0
        )
        if is_untouched(state, old.state):
            return value, (None, parts)
        if size < batch.size:
            raise ValueError(
                "micro_batch_size cannot give the whole batch's gradient for a layer with batch "
                "statistics, such as BatchNorm. Use LayerNorm or GroupNorm, or freeze the layer."
            )
        return value, (state, parts)

    def measure(
        free: Params, cpu: bool, *, with_grads: bool
    ) -> tuple[tuple[Array, Params], PyTree]:
        def one(divisor: Divisor, rows: Rows, key: Array) -> tuple[tuple[Array, Params], PyTree]:
            function = functools.partial(mean, divisor, cpu)
            if not with_grads:
                value, rest = (function if size == batch.size else jax.checkpoint(function))(
                    free, rows, key
                )
                return (value, None), rest
            (value, rest), grads = jax.value_and_grad(function, has_aux=True)(free, rows, key)
            return (value, grads), rest

        if size == batch.size:
            return one(divisor, batch, key)

        def weighed(rows: Rows, key: Array) -> PyTree:
            found, (_, parts) = one(total_weight, rows, key)
            weight = parts["loss"][1]  # A piece with no live row may hold anything.
            return jax.tree.map(
                lambda a: jnp.where(weight == 0, 0, widen(a) * weight.astype(widen(a).dtype)), found
            ), parts

        found, parts = _summed(weighed, batch, size, key)
        scale = sums.ratio(jnp.ones_like(parts["loss"][0]), divisor(parts["loss"]), empty=0.0)
        return jax.tree.map(lambda a: a * jax.lax.stop_gradient(scale).astype(a.dtype), found), (
            None,
            parts,
        )

    def penalty(free: Params) -> Array:
        assert objective.penalty is not None
        extra = widen(jnp.asarray(objective.penalty(whole(free))))
        checks.shape("the penalty", extra.shape, ())
        return extra

    def value_fn(free: Params) -> Array:
        value = measure(free, False, with_grads=False)[0][0]
        return value + penalty(free).astype(value.dtype) if objective.penalty else value

    cpu = False if tuned == "plain" else objective.cpu
    (value, grads), (state, parts) = tuning.for_platform(
        functools.partial(measure, free, with_grads=True), cpu
    )
    if objective.penalty is not None:
        extra, pull = jax.value_and_grad(penalty)(free)
        value = value + extra.astype(value.dtype)
        grads = jax.tree.map(lambda a, b: widen(a) + widen(b), grads, pull)
    return Descent(value, grads, old.state if state is None else state, parts, value_fn)


def _summed(
    function: Callable[[Rows, Array], PyTree], batch: Rows, size: int, key: Array
) -> PyTree:
    """The sum of `function` over pieces of `size` rows, and over the rest."""
    count = batch.size // size
    stacked = batch.map(lambda a: a[: count * size].reshape(count, size, *a.shape[1:]))
    piece = jax.jit(lambda rows, i: function(rows, tiles.key_for(key, i)))  # Traced once.

    def add(total: PyTree, own: tuple[Rows, Array]) -> tuple[PyTree, None]:
        return jax.tree.map(operator.add, total, piece(*own)), None

    numbers = jnp.arange(count, dtype=jnp.int32)
    like = jax.eval_shape(piece, stacked.map(lambda a: a[0]), numbers[0])
    total = jax.lax.scan(add, sums.start_total(like)[0], (stacked, numbers))[0]
    if count * size < batch.size:
        total = add(total, (batch.cut(count * size, batch.size), jnp.int32(count)))[0]
    return total
