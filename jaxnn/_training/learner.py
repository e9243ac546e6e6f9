"""`Learner`: all that a training step changes. That is the `TrainState`, and a little more."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxnn._core import checks, paths, sums
from jaxnn._core.arrays import is_key, match_dtypes, upcast
from jaxnn._core.types import Array, Optimizer, Params, PyTree, Shape, State
from jaxnn._engine.model_trace import Variables
from jaxnn._model.layer import Layer
from jaxnn._training import optimizers, streams
from jaxnn._training.frozen import merge_frozen, trainable
from jaxnn._training.state import TrainState, init_train_state, refuse_other_frozen

RunningSum = tuple[Array, Array]  # The sum so far, and what rounding has dropped from it.
MakeOptimizer = Callable[..., Optimizer]  # It takes the hyperparams by name.
# The entries of `TrainState.progress` that `first_learner` reads.
FROM_PROGRESS = ("average", "average_steps", "state", "weights_seen", "skips")


class Average(NamedTuple):
    """The exponential moving average of the params."""

    params: Params  # Debiased, and with None at the frozen leaves.
    steps: Array


class Learner(NamedTuple):
    """The names of these fields are part of the checkpoint format."""

    train_state: TrainState
    hyperparams: dict[str, Array]  # The arguments from which the optimizer is made.
    average: Average | None
    # Running statistics for averaged params, whose activations differ from those that train.
    average_state: State
    weights_seen: RunningSum | None  # For a loader: the sum and the count of its nonzero weights.
    skips: Array | None  # The skipped steps of which the optimizer keeps no count itself.

    @property
    def variables(self) -> Variables:
        """The params and state that validation scores, and that the result has."""
        now = self.train_state
        params = trainable(now.params, now.frozen)
        if self.average is None:
            params = optimizers.evaluation_params(now.opt_state, params)
        else:
            params = match_dtypes(self.average.params, params)
        state = now.state if self.average_state is None else self.average_state
        return Variables(merge_frozen(params, now.params, now.frozen), state)

    @property
    def skipped_steps(self) -> Array:
        counts = optimizers.skipped(self.train_state.opt_state), self.skips
        return sum((n for n in counts if n is not None), jnp.zeros_like(self.train_state.step))


def first_learner(
    model: Layer,
    make_optimizer: MakeOptimizer,
    keeps_average: bool,
    weights_seen_shape: Shape | None,
    start: Params,
    state: State,
    key: Array,
    hyperparams: dict[str, Array],
) -> Learner:
    """The learner before the first step. `start` is params, or a `TrainState` to go on from."""
    now = _first_train_state(model, make_optimizer, start, state, key, hyperparams)
    progress = start.progress or {} if isinstance(start, TrainState) else {}
    average = average_state = weights_seen = None
    if keeps_average:
        params = optimizers.evaluation_params(now.opt_state, trainable(now.params, now.frozen))
        params = _continued(progress, "average", jax.tree.map(upcast, params))
        average = Average(params, progress.get("average_steps", jnp.int32(0)))
    if (keeps_average or optimizers.averages(now.opt_state)) and jax.tree.leaves(now.state):
        average_state = _continued(progress, "state", now.state)
    if weights_seen_shape is not None:
        weights_seen = sums.kahan_init(jnp.zeros(weights_seen_shape))
        if progress.get("weights_seen", weights_seen)[0].shape == weights_seen_shape:
            weights_seen = tuple(progress.get("weights_seen", weights_seen))
    skips = progress.get("skips", 0) if optimizers.multi_steps_may_skip(now.opt_state) else None
    return strongly_typed(Learner(now, hyperparams, average, average_state, weights_seen, skips))


def strongly_typed(tree: PyTree) -> PyTree:
    """A weak type would change after one step, and compile the loop again."""
    return jax.tree.map(
        lambda a: a if is_key(a) else jnp.asarray(a).astype(jnp.result_type(a)), tree
    )


def _first_train_state(
    model: Layer,
    make_optimizer: MakeOptimizer,
    start: Params,
    state: State,
    key: Array,
    hyperparams: dict[str, Array],
) -> TrainState:
    optimizer, key = make_optimizer(**hyperparams), jax.random.fold_in(key, streams.STEP)
    if not isinstance(start, TrainState):
        return init_train_state(model, start, optimizer, key=key, state=state)
    fresh = init_train_state(model, start.params, optimizer, key=key, state=start.state)
    refuse_other_frozen(model, start)
    if optimizers.kind(start.opt_state) != optimizers.kind(fresh.opt_state):
        raise optimizers.another_kind()
    earlier = jax.tree.leaves(start.opt_state)
    opt_state = optimizers.carried_over(earlier, fresh.opt_state, start.step)
    if hyperparams:
        opt_state = optimizers.with_settings(opt_state, fresh.opt_state)
    rounding = fresh.rounding and {
        path: (start.rounding or {}).get(path, zeros) for path, zeros in fresh.rounding.items()
    }
    key = checks.random_key(start.key)
    return dataclasses.replace(
        start, opt_state=opt_state, key=key, progress=None, rounding=rounding
    )


def _continued(progress: dict[str, PyTree], name: str, fresh: PyTree) -> PyTree:
    """What an earlier run left under `name`, in the form of `fresh`."""
    if name not in progress:
        return fresh
    kept = [progress[name].get(path) for path in paths.leaf_paths(fresh)]
    if [getattr(a, "shape", None) for a in kept] != [a.shape for a in jax.tree.leaves(fresh)]:
        raise ValueError(
            "this TrainState's progress has an average of other params. To start the average "
            "afresh, use dataclasses.replace(train_state, progress=None)."
        )
    return match_dtypes(jax.tree.unflatten(jax.tree.structure(fresh), kept), fresh)
