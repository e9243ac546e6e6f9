"""The function that training minimizes: a batch's weighted mean loss, plus any extra terms.

The extra terms are the user's penalty on the params, and the auxiliary losses that layers add with
`context.add_loss`. Losses are kept as weighted sums until the end, so that a batch can be processed
in tiles (slices of its rows) and the sums added up. "Weights" are sample weights, never params.
"""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxnn._core import checks, sums
from jaxnn._core.arrays import has_same_leaves, match_dtypes, require_real_loss, upcast
from jaxnn._core.types import Array, Inputs, Params, Penalty, PyTree, State
from jaxnn._data.rows import Rows
from jaxnn._engine import buckets
from jaxnn._engine.forward import Forward
from jaxnn._engine.model_trace import Variables
from jaxnn._engine.plan import Plan
from jaxnn._engine.task import Task, side_output_sums
from jaxnn._model.call import Hook
from jaxnn._training.frozen import merge_frozen
from jaxnn._training.state import TrainState, get_trainable_params
from jaxnn.losses import _penalties as penalties
from jaxnn.losses._means import LossSums
from jaxnn.metrics._names import Metric

# `(sum of weighted losses, sum of weights, count)` for each named term of the loss, and for each
# auxiliary loss or logged value that a layer adds. Each training metric has its own sums here too.
LossSumsByName = dict[str, LossSums | PyTree]


@dataclasses.dataclass(frozen=True)
class Objective:
    """The static, hashable definition of what is differentiated. Equal objectives share a trace."""

    task: Task  # The model, the loss and the metrics.
    penalty: Penalty | None
    plan: Plan  # The execution choices, such as the tile size.
    # The usual batch size. None treats every batch as having the usual size.
    full_batch_size: int | None = None
    # The metrics to sum from the outputs that the loss gets. They do not affect the gradient.
    metrics: tuple[Metric, ...] = ()

    @property
    def _has_user_code(self) -> bool:
        return self.task._has_user_code or not penalties.is_built_in(self.penalty)

    @property
    def is_untiled(self) -> bool:
        """Whether the model and the loss process the full batch at once."""
        # `buckets` tiles by sequence length, and `head` tiles only the last layer.
        return self.plan.tiling.rows is None and not (self.plan.tiling.buckets or self.plan.head)


class WeightScale(NamedTuple):
    """The mean nonzero sample weight of the data, by which every batch's weights are divided.

    Dividing by the batch's own total instead would make a weight's effect depend on its batch.
    """

    mean: Array | None = None  # If the data is given as arrays, the mean over all of it.
    # For a data loader, `[sum, count]` of the weights so far, and its Kahan compensation.
    seen: tuple[Array, Array] | None = None

    def divisor(self, losses: LossSums) -> Array:
        """Returns the denominator for a batch's loss sum. By default, its total weight."""
        dtype = losses.stacked.dtype
        if self.seen is not None:
            seen = self.seen[0].astype(dtype) + losses.weight_and_count
            return losses.count * sums.safe_divide(seen[..., 0], seen[..., 1], empty=0.0)
        return losses.weight if self.mean is None else losses.count * self.mean.astype(dtype)


def batch_norm_warmup(objective: Objective, train_state: TrainState, batch: Rows) -> Array | None:
    """Returns the minimum fraction that this batch contributes to batch norm's running statistics.

    With a fixed momentum, the statistics would stay close to their initial values for many steps.
    With this minimum the first batch replaces them, and afterwards they cover about the last tenth
    of the run. Returns None if the model has no running statistics.
    """
    if not jax.tree.leaves(train_state.state):
        return None
    num_real_rows = batch.size if batch.real is None else batch.real.sum()
    fullness = jnp.minimum(1.0, num_real_rows / (objective.full_batch_size or batch.size))
    # For full batches this is 9 / (step + 9), which starts at 1.
    return 9 * fullness / (train_state.step.astype(float) + 9 * fullness)


class BatchLoss:
    """The objective on one batch, as a function of the trainable params.

    The objective is the mean of the loss plus the mean of each auxiliary loss. If the loss returns
    several named terms that have separate sample weights, each term has a mean of its own.
    """

    def __init__(
        self,
        objective: Objective,
        train_state: TrainState,
        batch: Rows,
        key: Array,
        scale: WeightScale,
    ) -> None:
        self.task, self.plan, self.train_state = objective.task, objective.plan, train_state
        self.batch, self.key, self._scale, self._penalty = batch, key, scale, objective.penalty
        self._metrics = objective.metrics
        self._forward = Forward(self.task.model, self.plan, batch, training=True)
        self._warmup = batch_norm_warmup(objective, train_state, batch)
        # For each auxiliary loss, whether it has one value per row. `scores` fills this in.
        self._auxiliary_losses: dict[str, bool] = {}

    def __call__(self, params: Params) -> tuple[Array, tuple[LossSumsByName, State]]:
        """Returns the objective without the penalty, the loss sums and the new statistics."""
        losses, state = self.loss_sums(params, self.batch, self.key)
        return self.mean(losses), (losses, state)

    def scores(
        self,
        params: Params,
        rows: Rows,
        key: Array,
        time: int | None = None,
        hooks: tuple[Hook, ...] = (),
    ) -> tuple[Inputs, Array | None, State, LossSumsByName]:
        """Runs the model on `rows`, with sequences cut to `time` time steps if that is given.

        Returns:
            The scores (the outputs that the loss takes), their sample weights, the new running
            statistics (None if unchanged), and the sums of the losses and logs that layers add.
        """
        old_state, params = self.train_state.state, self._with_frozen(params)
        scores, weights, state, added = self._forward(
            Variables(params, old_state, key),
            rows,
            time=time,
            hooks=hooks,
            batch_norm_warmup=self._warmup,
        )
        self._auxiliary_losses = (
            {name: bool(a.ndim) for name, a in added.losses.items()} if added else {}
        )
        state = None if has_same_leaves(state, old_state) else state
        return scores, weights, state, side_output_sums(added, scores, rows, weights)

    def loss_sums(
        self, params: Params, rows: Rows, key: Array, time: int | None = None
    ) -> tuple[LossSumsByName, State]:
        """Returns the loss sums for `rows`, and the new running statistics or None."""
        (scores, weights, state, added), y = self.scores(params, rows, key, time), rows.y
        if time is not None:  # The inputs were cut, so the time axes must be made to match again.
            scores, y, weights = buckets.align_loss_inputs(
                self.task, self.plan.output_steps, rows, scores, weights
            )
        return self.sums_of_scores(scores, y, weights, rows.term_weights) | added, state

    def sums_of_scores(
        self,
        scores: Inputs,
        y: Inputs,
        weights: Array | None,
        term_weights: dict[str, Array] | None,
    ) -> LossSumsByName:
        """Returns the sums of the loss's terms and of the training metrics."""
        losses: LossSumsByName = self.task.loss_sums(scores, y, weights, term_weights)
        if not self._metrics:
            return losses
        scores = jax.lax.stop_gradient(scores)
        return losses | self.task.statistics(self._metrics, scores, y, weights, term_weights)

    @property
    def is_single_mean(self) -> bool:
        """Whether the objective has neither auxiliary losses nor separately weighted terms."""
        return not (self.plan.collects_side_outputs or self.batch.term_weights)

    def divisors(self, losses: LossSumsByName) -> dict[str, Array]:
        """Returns the denominator of each mean in the objective, given the full batch's sums."""
        main_loss = losses["loss"]
        divisors = {"loss": self._scale.divisor(main_loss)}
        for name, is_per_row in self._auxiliary_losses.items():
            divisors[name] = losses[name].weight
            if is_per_row and not self.batch.term_weights and self.batch.weights is not None:
                # Gives a row's weight the same effect here as in the main loss.
                divisors[name] *= sums.safe_divide(divisors["loss"], main_loss.weight, empty=1.0)
        return divisors

    def mean(self, losses: LossSumsByName, divisors: dict[str, Array] | None = None) -> Array:
        """Returns the objective, or a tile's contribution given the full batch's `divisors`."""
        divisors = self.divisors(losses) if divisors is None else divisors
        means = [
            sums.safe_divide(losses[name].total, divisor, empty=0.0).sum()
            for name, divisor in divisors.items()
            if name in losses
        ]
        return functools.reduce(jnp.add, means) if means else jnp.zeros(())

    def penalty(self, params: Params) -> Array:
        """Returns the user's penalty on the params, or 0 if there is none."""
        value = upcast(
            jnp.asarray(self._penalty(self._with_frozen(params)) if self._penalty else 0.0)
        )
        checks.shape("the penalty", value.shape, ())
        require_real_loss("the penalty", value)
        return value

    def _with_frozen(self, params: Params) -> Params:
        """Returns the trainable `params` in their stored dtypes, merged with the frozen params."""
        stored, frozen = self.train_state.params, self.train_state.frozen
        params = match_dtypes(params, get_trainable_params(self.train_state))
        return merge_frozen(params, stored, frozen)
