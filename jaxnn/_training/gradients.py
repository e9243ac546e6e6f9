"""Computes `jax.value_and_grad(loss, has_aux=True)(params)` in less time or memory.

The plan (the execution choices for a call) picks among three methods with the same result:

- Tiles: the gradient is summed over slices of the batch's rows. That keeps activations in cache,
  and lets a tile of short sequences drop its padding.
- A tiled head: only the last layer and the loss run in tiles, so that the logits of a large
  vocabulary never exist all at once.
- Halves: two host threads each compute the gradient of half the batch, to keep two cores busy.

A row is one example, and "weight" means sample weight. Loss sums are the weighted sum of a loss and
the sum of its weights. They add up across tiles, and dividing them gives the mean.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxnn._core import padded, sums
from jaxnn._core.arrays import match_dtypes, upcast
from jaxnn._core.types import Array, Params, PyTree, State
from jaxnn._data import batches
from jaxnn._data.rows import Rows
from jaxnn._engine import heads
from jaxnn._engine.planner import BATCH_STATISTICS_ERROR
from jaxnn._engine.tiles import Tiling, derive_key, map_tiles
from jaxnn._training.objective import BatchLoss, LossSumsByName, Objective, WeightScale
from jaxnn._training.state import TrainState, get_trainable_params

ValueAndGrad = tuple[tuple[Array, tuple[LossSumsByName, State]], Params]
# For some rows: the gradient of the weighted sum of their losses, and the sums themselves.
GradientSums = tuple[Params, LossSumsByName]
HalfBatchSums = tuple[GradientSums, GradientSums] | None


def planned_value_and_grad(loss: BatchLoss, params: Params, halves: HalfBatchSums) -> ValueAndGrad:
    """Returns the value and gradient of `loss`. `halves` are the two threads' results, if any."""
    if halves is not None:
        return _value_and_grad_from_sums(loss, params, sums.add_trees(*halves))
    if loss.plan.head:
        return _value_and_grad_with_tiled_head(loss, params)
    return _value_and_grad_from_sums(loss, params, _sums_over_tiles(loss, params, loss.batch))


def _sums_over_tiles(loss: BatchLoss, params: Params, rows: Rows) -> GradientSums:
    """Adds up the gradients and the loss sums of `rows`, one tile at a time."""
    divisors = _precompute_divisors(loss, params)

    def for_tile(
        tile: Rows, tile_index: int | Array, length: int | None
    ) -> tuple[GradientSums, None]:
        def losses_fn(params: Params) -> LossSumsByName:
            losses, state = loss.loss_sums(params, tile, derive_key(loss.key, tile_index), length)
            if state is not None:  # A layer such as batch norm updated its running statistics.
                raise ValueError(BATCH_STATISTICS_ERROR)
            return losses

        return _gradient_of_sum(loss, divisors, losses_fn, params), None

    return map_tiles(for_tile, rows, loss.plan.tiling)[0]


def _value_and_grad_with_tiled_head(loss: BatchLoss, params: Params) -> ValueAndGrad:
    """Runs the last layer (head) and the loss in tiles, and the rest (body) on the full batch."""
    batch, head = loss.batch, loss.plan.head
    assert head is not None
    divisors = _precompute_divisors(loss, params)

    def run_body(params: Params) -> PyTree:
        """Returns the head's params and inputs, and the auxiliary losses that layers have added."""
        recorder = heads.HeadRecorder()
        # `scores` runs the model. `added` has the sums of the losses and logs that layers add.
        _, weights, state, added = loss.scores(params, batch, loss.key, hooks=(recorder,))
        call = recorder.get_call(head)
        calls.append(call)
        hidden = padded.nan_for_bad_lengths(call.x, batch.x)
        rows = Rows(hidden, batch.y, weights, term_weights=batch.term_weights)
        auxiliary_loss = None if divisors is None else loss.mean(added, divisors)
        return ((call.params, padded.strip_lengths(hidden)), auxiliary_loss), (rows, state, added)

    def for_tile(tile: Rows, _tile_index: int | Array, _length: int | None) -> PyTree:
        def losses_fn(arguments: tuple[Params, Array]) -> LossSumsByName:
            x = padded.map_values(lambda _: arguments[1], tile.x)
            scores = heads.rerun_call(calls[0], arguments[0], x)
            return loss.sums_of_scores(scores, tile.y, tile.weights, tile.term_weights)

        primals = head_inputs[0], padded.strip_lengths(tile.x)
        (param_grads, input_grads), losses = _gradient_of_sum(loss, divisors, losses_fn, primals)
        return (param_grads, losses), input_grads

    calls: list[heads.LayerCall] = []  # Receives the call of the head, for `for_tile` to repeat.
    (head_inputs, auxiliary_loss), body_vjp, (head_rows, state, added) = jax.vjp(
        run_body, params, has_aux=True
    )
    (param_grads, losses), input_grads = map_tiles(for_tile, head_rows, Tiling(head.rows))
    losses |= added
    cotangents = match_dtypes(
        _divide_by_weight((param_grads, input_grads), loss, losses), head_inputs
    )
    (grads,) = body_vjp((cotangents, jax.tree.map(jnp.ones_like, auxiliary_loss)))
    return (loss.mean(losses), (losses, state)), grads


def half_batch_sums(
    objective: Objective, train_state: TrainState, batch: Rows, key: Array, half: Array
) -> GradientSums:
    """Returns the gradient and loss sums of half 0 or half 1 of a batch of independent rows."""
    params = get_trainable_params(train_state)
    loss = BatchLoss(objective, train_state, batch, key, WeightScale())
    size = -(-batch.size // 2)
    positions, is_real = batches.batch_positions(half * size, size, batch.size)
    rows = batch.map(lambda array: array.at[positions].get(mode="promise_in_bounds"))
    if batch.size % 2:  # The second half ends in a padding row, which must not count.
        rows = rows._replace(real=sums.apply_mask(is_real, rows.real))
    return _sums_over_tiles(loss, params, rows)


def loss_value(loss: BatchLoss, params: Params) -> Array:
    """Returns the objective at `params`, for a line search, which may also differentiate it."""

    def for_tile(
        tile: Rows, tile_index: int | Array, _length: int | None
    ) -> tuple[LossSumsByName, None]:
        def losses_fn(tile: Rows, key: Array) -> LossSumsByName:
            return loss.loss_sums(params, tile, key)[0]

        is_full_batch = tile.size == loss.batch.size
        compute = losses_fn if is_full_batch else jax.checkpoint(losses_fn)
        return compute(tile, derive_key(loss.key, tile_index)), None

    value = loss.mean(map_tiles(for_tile, loss.batch, Tiling(loss.plan.tiling.rows))[0])
    return value + loss.penalty(params).astype(value.dtype)


def _precompute_divisors(loss: BatchLoss, params: Params) -> dict[str, Array] | None:
    """Returns the denominator of each mean in the objective, or None if there is only one mean.

    A single mean can be divided after the last tile, but several need their denominators before the
    first. Denominators depend only on weights and lengths, so the compiler drops this forward pass.
    """
    return None if loss.is_single_mean else loss.divisors(loss(params)[1][0])


def _gradient_of_sum(
    loss: BatchLoss,
    divisors: dict[str, Array] | None,
    losses_fn: Callable[[PyTree], LossSumsByName],
    primals: PyTree,
) -> tuple[PyTree, LossSumsByName]:
    """Returns the gradient for one tile, and the tile's loss sums.

    Without `divisors`, it is the gradient of the tile's weighted sum of losses. With them, it is
    the gradient of the tile's contribution to the objective.
    """

    def mean(primals: PyTree) -> tuple[Array, LossSumsByName]:
        losses = losses_fn(primals)
        # Differentiating a mean and scaling afterwards avoids overflow and underflow.
        return loss.mean(losses, divisors or {"loss": losses["loss"].weight}), losses

    grads, losses = jax.grad(mean, has_aux=True)(primals)
    if divisors is None:
        return _scale(grads, losses["loss"].weight), losses
    has_weight = [losses[name].weight.any() for name in divisors if name in losses]
    return _scale(grads, jnp.any(jnp.array(has_weight))), losses


def _value_and_grad_from_sums(
    loss: BatchLoss, params: Params, summed: GradientSums
) -> ValueAndGrad:
    """Turns sums over the full batch into the mean loss and its gradient."""
    grads, losses = summed
    # Called for its side effect: `loss` learns of auxiliary losses by running the model, which has
    # not happened yet if the sums come from two threads.
    _precompute_divisors(loss, params)
    return (loss.mean(losses), (losses, None)), match_dtypes(
        _divide_by_weight(grads, loss, losses), params
    )


def _divide_by_weight(tree: PyTree, loss: BatchLoss, losses: LossSumsByName) -> PyTree:
    """Divides gradients by the batch's weight, unless each tile has already been divided."""
    if not loss.is_single_mean:
        return tree
    divisor = loss.divisors(losses)["loss"]
    return _scale(tree, sums.safe_divide(jnp.ones_like(divisor), divisor, empty=0.0))


def _scale(tree: PyTree, factor: Array) -> PyTree:
    """Multiplies each leaf by `factor`. A factor of 0 gives 0, even if the leaf holds NaN."""
    upcast_leaves = jax.tree.map(upcast, tree)
    return jax.tree.map(
        lambda a: jnp.where(factor == 0, 0, a * factor.astype(a.dtype)), upcast_leaves
    )
