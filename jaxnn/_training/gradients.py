"""Quicker or smaller ways to the result of `jax.value_and_grad(loss, has_aux=True)(params)`.

Tiles keep activations in cache and the logits of a large vocabulary small. Tiles of short
sequences leave out their padding. Two halves of a batch keep two cores busy.
"""

import operator
from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxnn._core import padded, sums
from jaxnn._core.arrays import match_dtypes, upcast
from jaxnn._core.types import AnyArray, Array, Params, PyTree, State
from jaxnn._data import batches
from jaxnn._data.rows import Rows
from jaxnn._engine import heads
from jaxnn._engine.planner import BATCH_STATISTICS
from jaxnn._engine.tiles import Tiling, key_for, over_tiles
from jaxnn._training.frozen import trainable
from jaxnn._training.objective import BatchLoss, Losses, Objective, WeightScale
from jaxnn._training.state import TrainState

ValueAndGrad = tuple[tuple[Array, tuple[Losses, State]], Params]
Sums = tuple[Params, Losses]  # The gradient of some rows' weighted sum of losses, and that sum.
Halves = tuple[Sums, Sums] | None


def by_the_plan(loss: BatchLoss, params: Params, halves: Halves) -> ValueAndGrad:
    if halves is not None:
        return _of_sums(loss, params, jax.tree.map(operator.add, *halves))
    if loss.plan.head:
        return _with_head_in_tiles(loss, params)
    return _of_sums(loss, params, _sums_over_tiles(loss, params, loss.batch))


def _sums_over_tiles(loss: BatchLoss, params: Params, rows: Rows) -> Sums:
    divisors = _divisors_ahead(loss, params)

    def of_tile(tile: Rows, number: AnyArray, time: int | None) -> tuple[Sums, None]:
        def losses_of(params: Params) -> Losses:
            losses, state = loss.of_rows(params, tile, key_for(loss.key, number), time)
            if state is not None:
                raise ValueError(BATCH_STATISTICS)
            return losses

        return _gradient_of_sum(loss, divisors, losses_of, params), None

    return over_tiles(of_tile, rows, loss.plan.tiling)[0]


def _with_head_in_tiles(loss: BatchLoss, params: Params) -> ValueAndGrad:
    """The body goes whole. Only the head and the loss go in tiles, there and back."""
    batch, head = loss.batch, loss.plan.head
    assert head is not None
    divisors = _divisors_ahead(loss, params)

    def up_to_the_head(params: Params) -> PyTree:
        recorder = heads.HeadRecorder()
        _, weights, state, added = loss.scores(params, batch, loss.key, hooks=(recorder,))
        calls.append(call := recorder.call_of(head))
        hidden = padded.nan_for_bad_lengths(call.x, batch.x)
        rows = Rows(hidden, batch.y, weights, term_weights=batch.term_weights)
        more = None if divisors is None else loss.mean(added, divisors)
        return ((call.params, padded.strip_lengths(hidden)), more), (rows, state, added)

    def of_tile(tile: Rows, _number: AnyArray, _time: int | None) -> PyTree:
        def losses_of(arguments: tuple[Params, Array]) -> Losses:
            x = padded.map_values(lambda _: arguments[1], tile.x)
            scores = heads.run_again(calls[0], arguments[0], x)
            return loss.task.loss_sums(scores, tile.y, tile.weights, tile.term_weights)

        at = results[0], padded.strip_lengths(tile.x)
        (by_params, by_x), losses = _gradient_of_sum(loss, divisors, losses_of, at)
        return (by_params, losses), by_x

    calls: list[heads.LayerCall] = []
    (results, more), pull_back, (hidden, state, added) = jax.vjp(
        up_to_the_head, params, has_aux=True
    )
    (by_params, losses), by_x = over_tiles(of_tile, hidden, Tiling(head.rows))
    losses |= added
    by_results = match_dtypes(_divided((by_params, by_x), loss, losses), results)
    (grads,) = pull_back((by_results, jax.tree.map(jnp.ones_like, more)))
    return (loss.mean(losses), (losses, state)), grads


def of_half(objective: Objective, now: TrainState, batch: Rows, key: Array, half: Array) -> Sums:
    """For the first or the second half of a batch's rows, which must not affect each other."""
    params, loss = (
        trainable(now.params, now.frozen),
        BatchLoss(objective, now, batch, key, WeightScale()),
    )
    size = -(-batch.size // 2)
    positions, is_real = batches.batch_positions(half * size, size, batch.size)
    rows = batch.map(lambda array: array.at[positions].get(mode="promise_in_bounds"))
    if batch.size % 2:
        rows = rows._replace(real=sums.mask_weights(is_real, rows.real))
    return _sums_over_tiles(loss, params, rows)


def value_at(loss: BatchLoss, params: Params) -> Array:
    """The objective at other params, for an optimizer's line search, which may differentiate it."""

    def of_tile(tile: Rows, number: AnyArray, _time: int | None) -> tuple[Losses, None]:
        def losses_of(tile: Rows, key: Array) -> Losses:
            return loss.of_rows(params, tile, key)[0]

        is_whole = tile.size == loss.batch.size
        return (losses_of if is_whole else jax.checkpoint(losses_of))(
            tile, key_for(loss.key, number)
        ), None

    value = loss.mean(over_tiles(of_tile, loss.batch, Tiling(loss.plan.tiling.rows))[0])
    return value + loss.penalty(params).astype(value.dtype)


def _divisors_ahead(loss: BatchLoss, params: Params) -> dict[str, Array] | None:
    """One mean can be divided after the last tile. Several need their divisors before the first.

    Those follow from the weights and lengths alone, so the compiler leaves out the rest of this.
    """
    return None if loss.is_one_mean else loss.divisors(loss(params)[1][0])


def _gradient_of_sum(
    loss: BatchLoss,
    divisors: dict[str, Array] | None,
    losses_of: Callable[[PyTree], Losses],
    at: PyTree,
) -> tuple[PyTree, Losses]:
    """The gradient of a tile's weighted sum, or given `divisors` of its share in the objective."""

    def mean(at: PyTree) -> tuple[Array, Losses]:
        losses = losses_of(at)
        own = {"loss": jax.lax.stop_gradient(losses["loss"].weight)}  # A mean stays in range.
        return loss.mean(losses, divisors or own), losses

    grads, losses = jax.grad(mean, has_aux=True)(at)
    if divisors is None:
        return _times(grads, losses["loss"].weight), losses
    return _times(
        grads, jnp.any(jnp.array([losses[n].weight.any() for n in divisors if n in losses]))
    ), losses


def _of_sums(loss: BatchLoss, params: Params, summed: Sums) -> ValueAndGrad:
    grads, losses = summed
    _divisors_ahead(loss, params)  # With halves, nothing else shows it the added losses.
    return (loss.mean(losses), (losses, None)), match_dtypes(_divided(grads, loss, losses), params)


def _divided(tree: PyTree, loss: BatchLoss, losses: Losses) -> PyTree:
    if not loss.is_one_mean:
        return tree
    divisor = loss.divisors(losses)["loss"]
    return _times(tree, sums.safe_divide(jnp.ones_like(divisor), divisor, empty=0.0))


def _times(tree: PyTree, factor: Array) -> PyTree:
    """A tile with no weight has a factor of 0, and may hold anything."""
    wide = jax.tree.map(upcast, tree)
    return jax.tree.map(lambda a: jnp.where(factor == 0, 0, a * factor.astype(a.dtype)), wide)
