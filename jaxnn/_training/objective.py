"""What a training step descends: the weighted mean of a batch's losses, and any penalty."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxnn._core import checks, sums
from jaxnn._core.arrays import in_types_of, is_untouched, widen
from jaxnn._core.types import Array, Inputs, Params, Penalty, State
from jaxnn._data.rows import Rows
from jaxnn._engine import buckets
from jaxnn._engine.model_traces import Version
from jaxnn._engine.preparation import Preparation
from jaxnn._engine.route import Route
from jaxnn._engine.task import Task
from jaxnn._losses.means import LossSums
from jaxnn._model.call import Hook
from jaxnn._training.frozen import rejoined, trainable
from jaxnn._training.state import TrainState

Losses = dict[str, LossSums]  # For each term of the loss.
Divisor = Callable[[LossSums], Array]  # What a batch's weighted sum of losses is divided by.


@dataclasses.dataclass(frozen=True)
class Objective:
    """What is fixed in a step. Equal ones share compiled code."""

    task: Task
    penalty: Penalty | None
    route: Route
    version: Version = dataclasses.field(default_factory=Version)


def total_weight(losses: LossSums) -> Array:
    return losses.weight


class BatchLoss:
    """The objective on one batch, as a function of the params that are not frozen."""

    def __init__(
        self, objective: Objective, now: TrainState, batch: Rows, key: Array, divisor: Divisor
    ) -> None:
        self.task, self.route, self.now = objective.task, objective.route, now
        self.batch, self.key, self._divisor, self._penalty = batch, key, divisor, objective.penalty
        self._preparation = Preparation.of(self.task.body, self.route, batch, training=True)

    def __call__(self, params: Params) -> tuple[Array, tuple[Losses, State]]:
        """The mean loss, with its sums and the new statistics."""
        losses, state = self.of_rows(params, self.batch, self.key)
        return self.mean(losses), (losses, state)

    def scores(
        self,
        params: Params,
        rows: Rows,
        key: Array,
        time: int | None = None,
        hooks: tuple[Hook, ...] = (),
    ) -> tuple[Inputs, Array | None, State]:
        """The model's scores, their weights, and the new statistics or None if they stay."""
        old = self.now.state
        scores, weights, state = self._preparation.run(
            self._with_frozen(params), old, rows, key, time=time, hooks=hooks
        )
        return scores, weights, None if is_untouched(state, old) else state

    def of_rows(
        self, params: Params, rows: Rows, key: Array, time: int | None = None
    ) -> tuple[Losses, State]:
        (scores, weights, state), y = self.scores(params, rows, key, time), rows.y
        if time is not None:
            scores, y, weights = buckets.for_loss(
                self.task, self.route.output_steps, rows, scores, weights
            )
        return self.task.loss_sums(scores, y, weights), state

    def divisor(self, losses: Losses) -> Array:
        return jax.lax.stop_gradient(self._divisor(losses["loss"]))

    def mean(self, losses: Losses) -> Array:
        return sums.ratio(losses["loss"].total, self.divisor(losses), empty=0.0)

    def penalty(self, params: Params) -> Array:
        extra = widen(
            jnp.asarray(self._penalty(self._with_frozen(params)) if self._penalty else 0.0)
        )
        checks.shape("the penalty", extra.shape, ())
        return extra

    def _with_frozen(self, params: Params) -> Params:
        now = self.now
        return rejoined(
            in_types_of(params, trainable(now.params, now.frozen)), now.params, now.frozen
        )
