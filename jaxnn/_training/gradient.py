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
    spread: bool = True  # Whether a batch's rows may lie on several devices.
    first_order: bool = False  # Whether nobody can differentiate the step itself.


class Descent(NamedTuple):
    value: Array
    grads: Params
    state: State
    parts: Figures  # Of each term of the loss.
    value_fn: Callable[[Params], Array]


def total_weight(parts: Array) -> Array:
    return parts[1]


def _piece_rows(objective: Objective, old: TrainState, batch: Rows, cpu: bool) -> int:
    task, size = objective.task, min(objective.micro_batch_size or batch.size, batch.size)
    if objective.spread or task.has_own_loss or not running.trains_in_tiles(task.body, old.state):
        return size
    each = running.footprint(task.body, old.params, old.state, batch.x, old.key)
    params = sum(leaf.size for leaf in jax.tree.leaves(old.params))
    return tuning.gradient_rows(
        size, each.widest, each.total, params, cpu=cpu, positions=each.positions
    )


def descend(
    objective: Objective, old: TrainState, batch: Rows, key: Array, divisor: Divisor
) -> Descent:
    task, donor = objective.task, passes.live_row(batch)
    free, widths = trainable(old.params, old.frozen), running.dense_widths(task.body, batch.x)

    def whole(new: Params) -> Params:
        return rejoined(_like(new, free), old.params, old.frozen)

    def mean(
        divisor: Divisor, cpu: bool, first_order: bool, free: Params, rows: Rows, key: Array
    ) -> tuple[Array, PyTree]:
        x, weights, context = passes.prepare(task.body, rows, donor, key=key, training=True)
        context = dataclasses.replace(context, _first_order=first_order)
        layout = tuning.training_layout(widths, rows.size) if widths and cpu else "plain"
        scores, state = running.forward(task.body, whole(free), old.state, x, context, layout)
        parts = task.loss_parts(scores, rows.y, weights)
        below = jax.lax.stop_gradient(divisor(parts["loss"]))
        value = sums.ratio(parts["loss"][0], below, empty=0.0)
        if is_untouched(state, old.state):
            return value, (None, parts)
        if rows.size < batch.size:
            raise ValueError(
                "micro_batch_size cannot give the whole batch's gradient for a layer with batch "
                "statistics, such as BatchNorm. Use LayerNorm or GroupNorm, or freeze the layer."
            )
        return value, (state, parts)

    def measure(free: Params, cpu: bool, *, with_grads: bool) -> PyTree:
        """The value and gradient, and the new state and the parts."""
        size = _piece_rows(objective, old, batch, cpu)

        def one(divisor: Divisor, rows: Rows, key: Array) -> PyTree:
            function = functools.partial(mean, divisor, cpu, with_grads and objective.first_order)
            if not with_grads:
                lean = function if size == batch.size else jax.checkpoint(function)
                value, rest = lean(free, rows, key)
                return (value, None), rest
            (value, rest), grads = jax.value_and_grad(function, has_aux=True)(free, rows, key)
            return (value, grads), rest

        def weighed(rows: Rows, key: Array) -> PyTree:
            found, (_, parts) = one(total_weight, rows, key)
            return _times(found, parts["loss"][1]), parts

        if size == batch.size:
            return one(divisor, batch, key)
        found, parts = _summed(weighed, batch, size, key)
        scale = sums.ratio(jnp.ones_like(parts["loss"][0]), divisor(parts["loss"]), empty=0.0)
        found = _times(found, jax.lax.stop_gradient(scale))
        return (found[0], _like(found[1], free) if with_grads else None), (None, parts)

    def penalty(free: Params) -> Array:
        assert objective.penalty is not None
        extra = widen(jnp.asarray(objective.penalty(whole(free))))
        checks.shape("the penalty", extra.shape, ())
        return extra

    def value_fn(free: Params) -> Array:
        value = measure(free, False, with_grads=False)[0][0]
        return value + penalty(free).astype(value.dtype) if objective.penalty else value

    (value, grads), (state, parts) = tuning.for_platform(
        functools.partial(measure, free, with_grads=True), objective.cpu
    )
    if objective.penalty is not None:
        extra, pull = jax.value_and_grad(penalty)(free)
        value = value + extra.astype(value.dtype)
        grads = jax.tree.map(lambda a, b: widen(a) + widen(b), grads, pull)
    return Descent(value, grads, old.state if state is None else state, parts, value_fn)


def _like(tree: PyTree, other: PyTree) -> PyTree:
    return jax.tree.map(lambda a, b: a.astype(b.dtype), tree, other)


def _times(tree: PyTree, factor: Array) -> PyTree:
    """A piece with no live row has a factor of 0, and may hold anything."""
    wide = jax.tree.map(widen, tree)
    return jax.tree.map(lambda a: jnp.where(factor == 0, 0, a * factor.astype(a.dtype)), wide)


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
