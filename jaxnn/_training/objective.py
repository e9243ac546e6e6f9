"""What a training step descends: the weighted mean of a batch's losses, and all that is added."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxnn._core import checks, sums
from jaxnn._core.arrays import has_same_leaves, match_dtypes, upcast
from jaxnn._core.types import Array, Inputs, Params, Penalty, State
from jaxnn._data.rows import Rows
from jaxnn._engine import buckets
from jaxnn._engine.forward import Forward
from jaxnn._engine.model_trace import Variables
from jaxnn._engine.plan import Plan
from jaxnn._engine.task import Task, side_output_sums
from jaxnn._model.call import Hook
from jaxnn._training.frozen import merge_frozen, trainable
from jaxnn._training.state import TrainState
from jaxnn.losses import _penalties as penalties
from jaxnn.losses._means import LossSums

Losses = dict[str, LossSums]  # For each term of the loss, and each side output.


@dataclasses.dataclass(frozen=True)
class Objective:
    """What is fixed in a gradient. Equal ones share compiled code."""

    task: Task
    penalty: Penalty | None
    plan: Plan
    usual_rows: int | None = None  # Of a full batch. None: every batch is one.

    @property
    def _has_user_code(self) -> bool:
        return self.task._has_user_code or not penalties.is_built_in(self.penalty)

    @property
    def takes_batch_whole(self) -> bool:
        return self.plan.tiling.rows is None and not (self.plan.tiling.buckets or self.plan.head)


class WeightScale(NamedTuple):
    """The mean nonzero weight of the data. With it, a weight means the same in every batch."""

    mean: Array | None = None  # Of a whole data set.
    seen: tuple[Array, Array] | None = None  # For a loader, a running sum of weights and counts.

    def divisor(self, losses: LossSums) -> Array:
        """What a batch's weighted sum of losses is divided by. By default, its own weight."""
        dtype = losses.stacked.dtype
        if self.seen is not None:
            seen = self.seen[0].astype(dtype) + losses.weight_and_count
            return losses.count * sums.safe_divide(seen[..., 0], seen[..., 1], empty=0.0)
        return losses.weight if self.mean is None else losses.count * self.mean.astype(dtype)


def batch_norm_warmup(objective: Objective, now: TrainState, batch: Rows) -> Array | None:
    """A batch's least share in running statistics.

    With a fixed momentum they would lean on their start for many steps. So the first batch
    replaces them, and from then on they cover about the last tenth of the run.
    """
    if not jax.tree.leaves(now.state):
        return None
    real = batch.size if batch.real is None else batch.real.sum()
    fullness = jnp.minimum(1.0, real / (objective.usual_rows or batch.size))
    return 9 * fullness / (now.step.astype(float) + 9 * fullness)


class BatchLoss:
    """The objective on one batch, as a function of the params that are not frozen.

    It is a sum of means: that of the loss, or those of its terms if they have weights of their
    own, and that of each loss that a layer adds.
    """

    def __init__(
        self, objective: Objective, now: TrainState, batch: Rows, key: Array, scale: WeightScale
    ) -> None:
        self.task, self.plan, self.now = objective.task, objective.plan, now
        self.batch, self.key, self._scale, self._penalty = batch, key, scale, objective.penalty
        self._forward = Forward(self.task.body, self.plan, batch, training=True)
        self._warmup = batch_norm_warmup(objective, now, batch)
        self._added: dict[str, bool] = {}  # For each added loss, whether it has a value a row.

    def __call__(self, params: Params) -> tuple[Array, tuple[Losses, State]]:
        """The objective, with its sums and the new statistics."""
        losses, state = self.of_rows(params, self.batch, self.key)
        return self.mean(losses), (losses, state)

    def scores(
        self,
        params: Params,
        rows: Rows,
        key: Array,
        time: int | None = None,
        hooks: tuple[Hook, ...] = (),
    ) -> tuple[Inputs, Array | None, State, Losses]:
        """The scores, their weights, the new statistics or None, and the side outputs' sums."""
        old, params = self.now.state, self._with_frozen(params)
        scores, weights, state, added = self._forward(
            Variables(params, old, key),
            rows,
            time=time,
            hooks=hooks,
            batch_norm_warmup=self._warmup,
        )
        self._added = {name: bool(a.ndim) for name, a in added.losses.items()} if added else {}
        state = None if has_same_leaves(state, old) else state
        return scores, weights, state, side_output_sums(added, weights, rows.size)

    def of_rows(
        self, params: Params, rows: Rows, key: Array, time: int | None = None
    ) -> tuple[Losses, State]:
        (scores, weights, state, added), y = self.scores(params, rows, key, time), rows.y
        if time is not None:
            scores, y, weights = buckets.for_loss(
                self.task, self.plan.output_steps, rows, scores, weights
            )
        return self.task.loss_sums(scores, y, weights, rows.term_weights) | added, state

    @property
    def is_one_mean(self) -> bool:
        return not (self.plan.collects or self.batch.term_weights)

    def divisors(self, losses: Losses) -> dict[str, Array]:
        """For the sums of the whole batch, what each one in the objective is divided by."""
        whole = losses["loss"]
        divisors = {"loss": self._scale.divisor(whole)}
        for name, has_rows in self._added.items():
            divisors[name] = losses[name].weight
            if has_rows and not self.batch.term_weights and np.ndim(self.batch.weights) == 1:
                # A row's weight means the same here as in the loss.
                divisors[name] *= sums.safe_divide(divisors["loss"], whole.weight, empty=1.0)
        return jax.lax.stop_gradient(divisors)

    def mean(self, losses: Losses, divisors: dict[str, Array] | None = None) -> Array:
        """The objective. With the whole batch's `divisors`, the share of these sums in it."""
        divisors = self.divisors(losses) if divisors is None else divisors
        means = [
            sums.safe_divide(losses[name].total, divisor, empty=0.0).sum()
            for name, divisor in divisors.items()
            if name in losses
        ]
        return functools.reduce(jnp.add, means) if means else jnp.zeros(())

    def penalty(self, params: Params) -> Array:
        extra = upcast(
            jnp.asarray(self._penalty(self._with_frozen(params)) if self._penalty else 0.0)
        )
        checks.shape("the penalty", extra.shape, ())
        return extra

    def _with_frozen(self, params: Params) -> Params:
        now = self.now
        return merge_frozen(
            match_dtypes(params, trainable(now.params, now.frozen)), now.params, now.frozen
        )
