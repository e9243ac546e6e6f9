"""A batch's objective and its gradient: at once, in tiles of rows, or with only the head in tiles.

Every way gives the same gradient. Tiles keep activations in cache and the logits of a large
vocabulary small, and tiles of short sequences leave out their padding.
"""

import dataclasses
import functools
import operator
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxnn._backend import tuning
from jaxnn._core import checks, padded, sums
from jaxnn._core.arrays import in_types_of, is_untouched, total_size, widen
from jaxnn._core.types import Array, Inputs, Params, Penalty, PyTree, State
from jaxnn._data import batches
from jaxnn._data.rows import Rows
from jaxnn._layers.calls import Intercept
from jaxnn._layers.structure import promises
from jaxnn._losses.means import LossSums
from jaxnn._scoring import buckets, forward, tiles
from jaxnn._scoring.footprint import footprint
from jaxnn._scoring.model_traces import Trained, Version
from jaxnn._scoring.passes import Preparation
from jaxnn._scoring.task import Task
from jaxnn._training.frozen import rejoined, trainable
from jaxnn._training.heads import Head, HeadFinder
from jaxnn._training.state import TrainState

Losses = dict[str, LossSums]  # For each term of the loss.
Divisor = Callable[[LossSums], Array]  # What a batch's weighted sum of losses is divided by.
Sums = tuple[Params, Losses]  # The gradient of some rows' weighted sum of losses, and that sum.
Halves = tuple[Sums, Sums] | None


@dataclasses.dataclass(frozen=True)
class Objective:
    """What a step descends. Equal ones share compiled code."""

    task: Task
    penalty: Penalty | None = None
    micro_batch_size: int | None = None
    cpu: bool | None = None
    spread: bool = True  # Whether a batch's rows may lie on several devices.
    # Attention may use a fused kernel if the rows are a multiple of this. None: it may not.
    fused_rows: int | None = None
    version: Version = dataclasses.field(default_factory=Version)
    by_length: buckets.Buckets = ()  # The lengths that tiles of padded sequences are cut to.
    is_half: bool = False  # Whether another thread takes the rest of the batch at the same time.


class Gradient(NamedTuple):
    value: Array
    grads: Params
    state: State  # The new running statistics.
    losses: Losses


def total_weight(losses: LossSums) -> Array:
    return losses.weight


def gradient(
    objective: Objective,
    now: TrainState,
    batch: Rows,
    key: Array,
    divisor: Divisor,
    halves: Halves = None,
) -> Gradient:
    """The objective on a batch, with its gradient by the params that are not frozen.

    `halves` are the results of `of_half`, where those have been computed already.
    """
    params = trainable(now.params, now.frozen)

    def on(cpu: bool) -> Gradient:
        loss = _BatchLoss.of(objective, now, batch, divisor, cpu)
        size = loss.tile_rows(batch)
        if size < batch.size or objective.by_length:
            return _in_tiles(loss, params, batch, key, size)
        return _at_once(loss, params, batch, key)

    if halves is None:
        value, grads, state, losses = tuning.for_platform(on, objective.cpu)
    else:
        grads, losses = jax.tree.map(operator.add, *halves)
        value, grads, state, losses = _of_sums(grads, losses, params, divisor)
    if objective.penalty is not None:
        extra, pull = jax.value_and_grad(functools.partial(_penalty, objective, now))(params)
        value = value + extra.astype(value.dtype)
        grads = jax.tree.map(lambda a, b: widen(a) + widen(b), grads, pull)
    return Gradient(value, grads, now.state if state is None else state, losses)


def of_half(objective: Objective, now: TrainState, batch: Rows, key: Array, half: Array) -> Sums:
    """For the first or the second half of a batch's rows, which must not affect each other."""
    size = -(-batch.size // 2)
    positions, is_real = batches.slots(half * size, size, batch.size)
    rows = batch.map(lambda array: array.at[positions].get(mode="promise_in_bounds"))
    if batch.size % 2:
        rows = rows._replace(real=sums.only(is_real, rows.real))
    part = gradient(
        dataclasses.replace(objective, penalty=None, is_half=True), now, rows, key, total_weight
    )
    return _times(part.grads, part.losses["loss"].weight), part.losses


def _of_sums(grads: Params, losses: Losses, params: Params, divisor: Divisor) -> Gradient:
    grads = _times(grads, _inverse_divisor(losses, divisor))
    return Gradient(_mean(losses, divisor), in_types_of(grads, params), None, losses)


def value_at(
    objective: Objective, now: TrainState, batch: Rows, key: Array, divisor: Divisor, params: Params
) -> Array:
    """The objective at other trainable params, for an optimizer's line search."""
    objective = dataclasses.replace(objective, fused_rows=None)
    loss = _BatchLoss.of(objective, now, batch, divisor, cpu=False)
    size = loss.tile_rows(batch)
    of_rows = functools.partial(loss.of_rows, params)
    if size < batch.size:
        losses, _ = _over_tiles(
            jax.checkpoint(lambda *tile: (of_rows(*tile), None)), batch, size, key
        )
    else:
        losses = of_rows(batch, key)
    value = _mean(losses, divisor)
    return (
        value + _penalty(objective, now, params).astype(value.dtype) if objective.penalty else value
    )


@dataclasses.dataclass(frozen=True)
class _BatchLoss:
    """The loss of a batch, or of some of its rows, as a function of the trainable params."""

    objective: Objective
    now: TrainState
    trained: Trained
    preparation: Preparation
    divisor: Divisor
    cpu: bool

    @classmethod
    def of(
        cls, objective: Objective, now: TrainState, batch: Rows, divisor: Divisor, cpu: bool
    ) -> "_BatchLoss":
        trained = Trained(now.params, now.state, now.key, objective.version)
        preparation = Preparation.of(objective.task, trained, batch, training=True)
        return cls(objective, now, trained, preparation, divisor, cpu)

    @property
    def may_tile(self) -> bool:
        return self.objective.task.loss_is_rowwise and not self.objective.spread

    def tile_rows(self, batch: Rows) -> int:
        """How many rows go through the whole model and back at once."""
        model = self.objective.task.body
        size = min(self.objective.micro_batch_size or batch.size, batch.size)
        if not (self.may_tile and promises(model).rowwise) or jax.tree.leaves(self.now.state):
            return size
        row = footprint(model, self.trained, batch.x, training=True)
        if row.draws or row.recurs:  # Tiles would change a seed's dropout, or slow the loop.
            return size
        params = total_size(self.now.params)
        if self.objective.is_half:
            return min(size, tuning.thread_rows(size, row.widest, row.total, params))
        return tuning.gradient_rows(
            size, row.widest, row.total, params, cpu=self.cpu, positions=row.positions
        )

    def scores(
        self,
        params: Params,
        rows: Rows,
        key: Array,
        intercept: Intercept | None = None,
        time: int | None = None,
    ) -> tuple[Inputs, Array | None, State]:
        """The model's scores, their weights, and the new statistics or None if they stay."""
        model, now = self.objective.task.body, self.now
        x, weights, context = self.preparation.inputs(rows, key)
        x, context = buckets.shortened(x, context, time)
        unit = self.objective.fused_rows
        may_fuse = unit is not None and rows.size % unit == 0
        context = dataclasses.replace(context, _may_fuse=may_fuse, _intercept=intercept)
        widths = forward.dense_widths(model, x) if self.cpu else None
        layout = tuning.training_layout(widths, rows.size) if widths else "plain"
        scores, state = forward.run(model, _all_params(now, params), now.state, x, context, layout)
        return scores, weights, None if is_untouched(state, now.state) else state

    def of_rows(self, params: Params, rows: Rows, key: Array) -> Losses:
        scores, weights, _ = self.scores(params, rows, key)
        return self.objective.task.loss_sums(scores, rows.y, weights)

    def of_tile(self, params: Params, tile: Rows, key: Array, time: int | None = None) -> Losses:
        scores, weights, state = self.scores(params, tile, key, time=time)
        if state is not None:
            raise ValueError(BATCH_STATISTICS)
        task, y = self.objective.task, tile.y
        if time is not None:
            scores, y, weights = buckets.for_loss(task, self.trained, tile, scores, weights)
        return task.loss_sums(scores, y, weights)


BATCH_STATISTICS = (
    "micro_batch_size cannot give the whole batch's gradient for a layer with batch statistics, "
    "such as BatchNorm. Use LayerNorm or GroupNorm, or freeze the layer."
)


def _at_once(loss: _BatchLoss, params: Params, batch: Rows, key: Array) -> Gradient:
    """If the model ends in a large head, that alone goes in tiles."""
    task, finder = loss.objective.task, HeadFinder()

    def up_to_the_head(params: Params) -> PyTree:
        finder.start()
        scores, weights, state = loss.scores(params, batch, key, finder if loss.may_tile else None)
        if loss.may_tile and finder.finds(task.body, loss.trained, batch.x, scores, loss.cpu):
            head_params, hidden = finder.arguments(batch.x)
            return (head_params, padded.plain(hidden)), (state, Rows(hidden, batch.y, weights))
        losses = task.loss_sums(scores, batch.y, weights)
        return _mean(losses, loss.divisor), (state, losses)

    result, pull_back, (state, rest) = jax.vjp(up_to_the_head, params, has_aux=True)
    if finder.head is None:
        (grads,) = pull_back(jnp.ones_like(result))
        return Gradient(result, grads, state, rest)
    cotangents, losses = _head_in_tiles(loss, finder.head, result[0], rest, key)
    grads = pull_back(in_types_of(cotangents, result))[0]
    return Gradient(_mean(losses, loss.divisor), grads, state, losses)


def _head_in_tiles(
    loss: _BatchLoss, head: Head, params: Params, hidden: Rows, key: Array
) -> tuple[PyTree, Losses]:
    """The objective's gradient by the head's params and by its inputs."""

    def of_tile(tile: Rows, key: Array) -> PyTree:
        def losses_of(arguments: tuple[Params, Array]) -> Losses:
            x = padded.map_values(lambda _: arguments[1], tile.x)
            return loss.objective.task.loss_sums(head(arguments[0], x, key), tile.y, tile.weights)

        (by_params, by_x), losses = _gradient_of_sum(losses_of, (params, padded.plain(tile.x)))
        return (by_params, losses), by_x

    (by_params, losses), by_x = _over_tiles(of_tile, hidden, head.tile_rows, key)
    return _times((by_params, by_x), _inverse_divisor(losses, loss.divisor)), losses


def _in_tiles(loss: _BatchLoss, params: Params, batch: Rows, key: Array, size: int) -> Gradient:
    def of_tile(tile: Rows, key: Array) -> PyTree:
        return _gradient_of_sum(lambda params: loss.of_tile(params, tile, key), params), None

    def of_short_tile(tile: Rows, time: int) -> PyTree:
        return _gradient_of_sum(lambda params: loss.of_tile(params, tile, key, time), params)

    if loss.objective.by_length:
        grads, losses = buckets.summed(of_short_tile, batch, loss.objective.by_length, exact=False)
    else:
        (grads, losses), _ = _over_tiles(of_tile, batch, size, key)
    return _of_sums(grads, losses, params, loss.divisor)


def _gradient_of_sum(losses_of: Callable[[PyTree], Losses], at: PyTree) -> tuple[PyTree, Losses]:
    """The gradient of a tile's weighted sum. It goes through the mean, which stays in range."""

    def mean(at: PyTree) -> tuple[Array, Losses]:
        losses = losses_of(at)
        return _mean(losses, total_weight), losses

    grads, losses = jax.grad(mean, has_aux=True)(at)
    return _times(grads, losses["loss"].weight), losses


def _over_tiles(
    function: Callable[[Rows, Array], tuple[PyTree, PyTree]], batch: Rows, size: int, key: Array
) -> tuple[PyTree, PyTree]:
    """Calls `function` on tiles of `size` rows, and on the rest.

    Of its two results, the first is summed over the tiles, and the second has their rows joined.
    """
    count = batch.size // size
    stacked = batch.map(lambda a: a[: count * size].reshape(count, size, *a.shape[1:]))
    of_tile = jax.jit(lambda tile, i: function(tile, tiles.key_for(key, i)))  # Traced once.

    def add(total: PyTree, numbered_tile: tuple[Rows, Array]) -> tuple[PyTree, PyTree]:
        term, rows = of_tile(*numbered_tile)
        return jax.tree.map(operator.add, total, term), rows

    numbers = jnp.arange(count, dtype=jnp.int32)
    like, _ = jax.eval_shape(of_tile, stacked.map(lambda a: a[0]), numbers[0])
    total, rows = jax.lax.scan(add, sums.start_total(like)[0], (stacked, numbers))
    rows = jax.tree.map(lambda array: jax.lax.collapse(array, 0, 2), rows)
    if count * size < batch.size:
        total, rest = add(total, (batch.cut(count * size, batch.size), jnp.int32(count)))
        rows = jax.tree.map(lambda *arrays: jnp.concatenate(arrays), rows, rest)
    return total, rows


def _mean(losses: Losses, divisor: Divisor) -> Array:
    below = jax.lax.stop_gradient(divisor(losses["loss"]))
    return sums.ratio(losses["loss"].total, below, empty=0.0)


def _inverse_divisor(losses: Losses, divisor: Divisor) -> Array:
    below = jax.lax.stop_gradient(divisor(losses["loss"]))
    return sums.ratio(jnp.ones_like(below), below, empty=0.0)


def _penalty(objective: Objective, now: TrainState, params: Params) -> Array:
    assert objective.penalty is not None
    extra = widen(jnp.asarray(objective.penalty(_all_params(now, params))))
    checks.shape("the penalty", extra.shape, ())
    return extra


def _all_params(now: TrainState, params: Params) -> Params:
    params = in_types_of(params, trainable(now.params, now.frozen))
    return rejoined(params, now.params, now.frozen)


def _times(tree: PyTree, factor: Array) -> PyTree:
    """A tile with no live row has a factor of 0, and may hold anything."""
    wide = jax.tree.map(widen, tree)
    return jax.tree.map(lambda a: jnp.where(factor == 0, 0, a * factor.astype(a.dtype)), wide)
