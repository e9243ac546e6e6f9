"""Defines `LearnerState`: the public `TrainState`, plus all else that a training step updates."""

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
from jaxnn._training.frozen import merge_frozen
from jaxnn._training.state import (
    TrainState,
    check_same_frozen_params,
    get_trainable_params,
    init_train_state,
)

# A Kahan sum: the total, and its accumulated rounding error.
RunningSum = tuple[Array, Array]
MakeOptimizer = Callable[..., Optimizer]  # Takes hyperparameters as keyword arguments.
# The keys of `TrainState.progress` that `init_learner` reads. "average" and "average_steps" hold a
# `ParamAverage`, "state" holds `average_state`, and the others hold the fields of the same names.
PROGRESS_KEYS = ("average", "average_steps", "state", "weights_seen", "skips")


class ParamAverage(NamedTuple):
    """The exponential moving average of the params."""

    params: Params  # Debiased, and with None at the frozen leaves.
    steps: Array  # The number of updates that have been averaged.


class LearnerState(NamedTuple):
    """Everything that one training step updates.

    The field names are part of the checkpoint format.
    """

    train_state: TrainState
    hyperparams: dict[str, Array]  # In a hyperparameter sweep, the optimizer's arguments.
    average: ParamAverage | None
    # The running statistics for the averaged params, whose activations differ from those of the
    # params being trained. None if nothing is averaged.
    average_state: State
    # With a data loader, the sum and count of the nonzero sample weights so far, to normalize by.
    weights_seen: RunningSum | None
    # The number of steps skipped by `optax.MultiSteps`, which does not count them itself.
    skips: Array | None

    @property
    def variables(self) -> Variables:
        """The params and state to validate and return. They are averaged if there is an average."""
        train_state = self.train_state
        params = get_trainable_params(train_state)
        if self.average is None:
            # Optimizers such as schedule-free evaluate other params than those that they train.
            params = optimizers.evaluation_params(train_state.opt_state, params)
        else:
            params = match_dtypes(self.average.params, params)
        state = train_state.state if self.average_state is None else self.average_state
        return Variables(merge_frozen(params, train_state.params, train_state.frozen), state)

    @property
    def skipped_steps(self) -> Array:
        """The number of steps that the optimizer has skipped."""
        counts = optimizers.count_non_finite_skips(self.train_state.opt_state), self.skips
        return sum((n for n in counts if n is not None), jnp.zeros_like(self.train_state.step))


def init_learner(
    model: Layer,
    make_optimizer: MakeOptimizer,
    keeps_average: bool,
    weights_seen_shape: Shape | None,
    initial: Params,
    state: State,
    key: Array,
    hyperparams: dict[str, Array],
) -> LearnerState:
    """Returns the state before the first step. `initial` is params, or a `TrainState` to resume."""
    train_state = _init_or_resume_train_state(
        model, make_optimizer, initial, state, key, hyperparams
    )
    progress = (initial.progress or {}) if isinstance(initial, TrainState) else {}
    average = average_state = weights_seen = None
    if keeps_average:
        params = optimizers.evaluation_params(
            train_state.opt_state, get_trainable_params(train_state)
        )
        params = _restore_from_progress(progress, "average", jax.tree.map(upcast, params))
        average = ParamAverage(params, progress.get("average_steps", jnp.int32(0)))
    has_averaged_params = keeps_average or optimizers.is_schedule_free(train_state.opt_state)
    if has_averaged_params and jax.tree.leaves(train_state.state):
        average_state = _restore_from_progress(progress, "state", train_state.state)
    if weights_seen_shape is not None:
        weights_seen = sums.kahan_init(jnp.zeros(weights_seen_shape))
        if progress.get("weights_seen", weights_seen)[0].shape == weights_seen_shape:
            weights_seen = tuple(progress.get("weights_seen", weights_seen))
    counts_skips = optimizers.multi_steps_may_skip(train_state.opt_state)
    skips = progress.get("skips", 0) if counts_skips else None
    return remove_weak_types(
        LearnerState(train_state, hyperparams, average, average_state, weights_seen, skips)
    )


def remove_weak_types(tree: PyTree) -> PyTree:
    """Removes JAX's weak types, which would change after one step and cause a recompilation."""
    return jax.tree.map(
        lambda a: a if is_key(a) else jnp.asarray(a).astype(jnp.result_type(a)), tree
    )


def _init_or_resume_train_state(
    model: Layer,
    make_optimizer: MakeOptimizer,
    initial: Params,
    state: State,
    key: Array,
    hyperparams: dict[str, Array],
) -> TrainState:
    # `streams.STEP` separates the training steps' randomness from other uses of the key.
    optimizer, key = make_optimizer(**hyperparams), jax.random.fold_in(key, streams.STEP)
    if not isinstance(initial, TrainState):
        return init_train_state(model, initial, optimizer, key=key, state=state)
    fresh = init_train_state(model, initial.params, optimizer, key=key, state=initial.state)
    check_same_frozen_params(model, initial)
    expected_types = optimizers.state_type_names(fresh.opt_state)
    if optimizers.state_type_names(initial.opt_state) != expected_types:
        raise optimizers.wrong_optimizer_error()
    old_leaves = jax.tree.leaves(initial.opt_state)
    opt_state = optimizers.transfer_state(old_leaves, fresh.opt_state, initial.step)
    if hyperparams:
        opt_state = optimizers.copy_hyperparams(opt_state, fresh.opt_state)
    # Keeps the rounding errors of the 16-bit params, by path. A new one starts at zero.
    rounding = fresh.rounding and {
        path: (initial.rounding or {}).get(path, zeros) for path, zeros in fresh.rounding.items()
    }
    key = checks.random_key(initial.key)
    return dataclasses.replace(
        initial, opt_state=opt_state, key=key, progress=None, rounding=rounding
    )


def _restore_from_progress(progress: dict[str, PyTree], name: str, fresh: PyTree) -> PyTree:
    """Returns `progress[name]` with the structure and dtypes of `fresh`, or else `fresh`."""
    if name not in progress:
        return fresh
    stored = [progress[name].get(path) for path in paths.leaf_paths(fresh)]
    if [getattr(a, "shape", None) for a in stored] != [a.shape for a in jax.tree.leaves(fresh)]:
        raise ValueError(
            "this TrainState's progress has an average of other params. To restart the "
            "average, use dataclasses.replace(train_state, progress=None)."
        )
    return match_dtypes(jax.tree.unflatten(jax.tree.structure(fresh), stored), fresh)
