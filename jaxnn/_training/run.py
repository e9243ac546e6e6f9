"""`Run`: one pytree with everything that changes in training. A checkpoint stores it."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxnn._backend import devices
from jaxnn._core import paths, sums
from jaxnn._core.arrays import match_dtypes
from jaxnn._core.types import Array, Params, PyTree, Shape
from jaxnn._engine.model_trace import Variables
from jaxnn._training import streams
from jaxnn._training.frozen import trainable
from jaxnn._training.learner import Learner, RunningSum, strongly_typed


class Position(NamedTuple):
    """A place in the data."""

    epoch: int = 0  # The completed epochs of this run.
    step: int = 0  # The batches taken from the next epoch.
    row: int = 0  # The rows in those batches.


class Run(NamedTuple):
    """The names of these fields are part of the checkpoint format."""

    learner: Learner
    shuffle_key: Array
    first_epoch: Array  # The epochs and the steps of the earlier calls that this run goes on from.
    first_step: Array
    position: Array  # The three numbers of a `Position`.
    steps: Array  # The batches taken, including any that the optimizer skipped.
    reports: Array  # The length of the history.
    sums: dict[str, RunningSum]  # Since the last report, each metric's weighted sum and weight.
    best: Variables | None  # Kept only with `patience`.
    best_value: Array  # Of the monitored metric. It is negated if higher is better.
    best_report: Array  # Below 0 if it lies in an earlier call.
    stopped: Array  # Once this is true, nothing changes any more.
    diverged: Array  # Whether it stopped because something was not finite.

    def map_params(self, function: Callable[[Params], Params]) -> "Run":
        now = self.learner.train_state
        now = dataclasses.replace(now, params=function(now.params))
        best = self.best and self.best._replace(params=function(self.best.params))
        return self._replace(learner=self.learner._replace(train_state=now), best=best)

    @property
    def validation_variables(self) -> Variables:
        key = jax.random.fold_in(self.shuffle_key, streams.VALIDATION)
        return self.learner.variables._replace(key=key)


class Constants(NamedTuple):
    """What the loop reads and never changes. They are arguments, so new values compile nothing."""

    frozen_params: Params  # With None at the other leaves. None: the `Run` has all the params.
    mean_weight: Array | None  # Of the nonzero weights in the whole data set.
    patience: Array | np.int32  # In reports.
    min_delta: Array
    ema_rate: Array  # 1 minus the decay.
    log_ema_decay: Array


def new_run(
    learner: Learner, key: Array, sum_shapes: dict[str, Shape], keeps_best: bool, progress: PyTree
) -> Run:
    """The run before its first step. `progress` is what `progress.to_go_on_from` gives."""
    zero, no = jnp.int32(0), jnp.bool_(False)
    best = learner.variables if keeps_best else None
    if earlier := progress.get("best"):  # It may lack the frozen params.
        found = jax.tree.map_with_path(
            lambda keys, a: earlier.get(paths.from_key_path(keys), a), best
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
        sums={name: sums.kahan_init(jnp.zeros(shape)) for name, shape in sum_shapes.items()},
        best=best,
        best_value=jnp.asarray(progress.get("best_loss", jnp.inf), float),
        best_report=jnp.int32(progress.get("best_report", 0)),
        stopped=no,
        diverged=no,
    )
    return strongly_typed(run)


def with_frozen(run: Run, frozen_params: Params) -> Run:
    """Frozen params travel beside the run, since a jitted call copies all that it returns."""
    if frozen_params is None:
        return run

    def merged(params: Params) -> Params:
        return jax.tree.map(
            lambda a, b: b if a is None else a, params, frozen_params, is_leaf=lambda a: a is None
        )

    return run.map_params(merged)


def without_frozen(run: Run, frozen_params: Params) -> Run:
    if frozen_params is None:
        return run
    return run.map_params(lambda params: trainable(params, run.learner.train_state.frozen))


class Counts(NamedTuple):
    """How far a run has come, on the host."""

    reports: int
    position: Position
    steps: int


def counts_of(run: Run) -> Counts:
    """Where the arrays have a leading axis of runs, the counts of the run that is furthest."""
    reports, positions, steps = map(devices.to_host, (run.reports, run.position, run.steps))
    each = np.column_stack([reports.ravel(), positions.reshape(-1, 3), steps.ravel()])
    furthest = max(each.tolist())
    return Counts(furthest[0], Position(*furthest[1:4]), furthest[4])
