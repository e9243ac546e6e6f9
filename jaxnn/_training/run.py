"""Defines `Run`, the single pytree that holds everything that changes during training.

A report is one item of the history of metrics, usually one per epoch. "This call" is the current
call of `fit`, which may continue the training of earlier calls. Steps are training steps.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxnn._backend import devices
from jaxnn._core import paths, sums
from jaxnn._core.arrays import match_dtypes
from jaxnn._core.types import Array, Params, PyTree
from jaxnn._engine.model_trace import Variables
from jaxnn._training import streams
from jaxnn._training.frozen import without_frozen_leaves
from jaxnn._training.learner import LearnerState, RunningSum, remove_weak_types


class DataPosition(NamedTuple):
    """A position in the training data."""

    epoch: int = 0  # The number of epochs that this call has completed.
    step: int = 0  # The number of batches read in the current epoch.
    row: int = 0  # The number of rows (examples) in those batches.


class Run(NamedTuple):
    """The state of the compiled training loop, which is also what a checkpoint stores.

    The field names are part of the checkpoint format.
    """

    learner: LearnerState  # What each step updates: params, optimizer state and averages.
    shuffle_key: Array
    first_epoch: Array  # The number of epochs in the earlier calls that this run continues.
    first_step: Array  # The number of steps in those calls.
    position: Array  # A `DataPosition`, as an array of shape `(3,)`.
    # The number of steps in this call, including any that the optimizer skipped.
    steps: Array
    reports: Array  # The length of the history.
    # The sums since the last report: a built-in metric's own, or a weighted sum and total weight.
    sums: dict[str, RunningSum]
    best: Variables | None  # The best params and state so far. None without `patience`.
    best_value: Array  # The best value of the monitored metric, negated if higher is better.
    best_report: Array  # The index of the best report. Negative if it was in an earlier call.
    stopped: Array  # Once this is true, further steps change nothing.
    diverged: Array  # Whether the run stopped because a value was not finite.

    def map_params(self, function: Callable[[Params], Params]) -> "Run":
        """Returns the run with `function` applied to the current params and the best params."""
        train_state = self.learner.train_state
        train_state = dataclasses.replace(train_state, params=function(train_state.params))
        best = self.best and self.best._replace(params=function(self.best.params))
        return self._replace(learner=self.learner._replace(train_state=train_state), best=best)

    @property
    def validation_variables(self) -> Variables:
        """The params, state and random key with which to evaluate the validation data."""
        key = jax.random.fold_in(self.shuffle_key, streams.VALIDATION)
        return self.learner.variables._replace(key=key)


class LoopConstants(NamedTuple):
    """Values that the loop only reads. They are traced, so changing one causes no recompilation."""

    # The frozen params, with None at the other leaves. None if the `Run` holds all the params.
    frozen_params: Params
    mean_weight: Array | None  # The mean nonzero sample weight of the data set.
    patience: Array | np.int32  # For early stopping, measured in reports.
    min_delta: Array  # The smallest change that counts as an improvement.
    ema_rate: Array  # 1 minus the decay of the params' exponential moving average.
    log_ema_decay: Array


def init_run(
    learner: LearnerState,
    key: Array,
    sum_shapes: dict[str, PyTree],
    keeps_best: bool,
    progress: PyTree,
) -> Run:
    """Returns the run before its first step.

    `progress` is a dict of where earlier calls stopped, and of their best params and value, if any.
    It comes from `get_initial_values` in `progress.py`.
    """
    zero, false = jnp.int32(0), jnp.bool_(False)
    best = learner.variables if keeps_best else None
    if previous_best := progress.get("best"):  # Arrays by path, which may omit frozen params.
        found = jax.tree.map_with_path(
            lambda keys, a: previous_best.get(paths.from_key_path(keys), a), best
        )
        best = match_dtypes(found, best)
    run = Run(
        learner,
        shuffle_key=jax.random.fold_in(key, streams.SHUFFLE),
        first_epoch=jnp.int32(progress["epoch"]),
        first_step=learner.train_state.step,
        position=jnp.stack([zero, jnp.int32(progress["epoch_step"]), jnp.int32(progress["row"])]),
        steps=zero,
        reports=zero,
        sums={name: sums.kahan_init(like) for name, like in sum_shapes.items()},
        best=best,
        best_value=jnp.asarray(progress.get("best_loss", jnp.inf), float),
        best_report=jnp.int32(progress.get("best_report", 0)),
        stopped=false,
        diverged=false,
    )
    return remove_weak_types(run)


def with_frozen(run: Run, frozen_params: Params) -> Run:
    """Returns the run with the frozen params put back in.

    They are normally kept outside the run, because a jitted call copies every array that it
    returns.
    """
    if frozen_params is None:
        return run

    def merge(params: Params) -> Params:
        return jax.tree.map(
            lambda a, b: b if a is None else a, params, frozen_params, is_leaf=lambda a: a is None
        )

    return run.map_params(merge)


def without_frozen(run: Run, frozen_params: Params) -> Run:
    """Reverses `with_frozen`, leaving None in place of each frozen param."""
    if frozen_params is None:
        return run
    return run.map_params(
        lambda params: without_frozen_leaves(params, run.learner.train_state.frozen)
    )


class Counters(NamedTuple):
    """How far a run has come, as Python integers on the host."""

    reports: int
    position: DataPosition
    steps: int


def get_counters(run: Run) -> Counters:
    """Returns the counters of a run. Of a sweep's stacked runs, takes the most advanced."""
    reports, positions, steps = map(devices.to_host, (run.reports, run.position, run.steps))
    per_run = np.column_stack([reports.ravel(), positions.reshape(-1, 3), steps.ravel()])
    furthest = max(per_run.tolist())
    return Counters(furthest[0], DataPosition(*furthest[1:4]), furthest[4])
