"""What a training run returns."""

import contextlib
import dataclasses
import functools
import operator

import jax
import numpy as np

from jaxnn._core import checks
from jaxnn._core.types import Params, State
from jaxnn._layers.structure import places
from jaxnn._training import optimizers
from jaxnn._training.plan import Plan, Run, evaluation_params
from jaxnn._training.state import TrainState


@dataclasses.dataclass(frozen=True, eq=False)
class FitResult:
    """What `fit` returns.

    Args:
        params: With `patience` those of `best_epoch`, and otherwise those of the last epoch. With
            `ema` they are the average.
        state: The running statistics that go with `params`.
        history: `"loss"`, `"val_loss"`, `"val_accuracy"` and so on, with one value for each epoch.
            `"loss"` is the mean over the epoch's batches, each before its step.
        best_epoch: The best by `monitor` or else `val_loss`, from 0. With neither, the last.
        epochs_run: How many epochs were completed.
        train_state: The state after the last step. Pass it as `params` to go on.
        skipped: How many steps `optax.apply_if_finite` has left out.
    """

    params: Params = dataclasses.field(repr=False)
    state: State = dataclasses.field(repr=False)
    history: dict[str, np.ndarray] = dataclasses.field(repr=False)
    best_epoch: int
    epochs_run: int
    train_state: TrainState = dataclasses.field(repr=False)
    skipped: int = dataclasses.field(default=0, repr=False)


def kept_weights(plan: Plan, runs: Run) -> tuple[Params, State]:
    if runs.best:
        return runs.best
    return (jax.vmap(evaluation_params) if plan.group else evaluation_params)(
        runs
    ), runs.train_state.state


def skipped_steps(runs: Run) -> np.ndarray:
    skips = optimizers.skipped(runs.train_state.opt_state)
    return np.zeros(runs.failed.shape, np.int32) if skips is None else np.asarray(skips)


def warn_if_statistics_lean(plan: Plan, start: Run, runs: Run) -> None:
    """Looks for running statistics that have had too few steps to forget where they began."""
    if not jax.tree.leaves(start.train_state.state):
        return
    before, after = start.train_state, runs.train_state
    steps = np.asarray(after.step) - np.asarray(before.step)
    if runs.best:
        steps = steps * (np.asarray(runs.best_epoch) + 1) // np.maximum(runs.epochs_run, 1)
    steps = np.where(runs.failed, 0, steps)
    for place in (place for place in places(plan.task.body) if not place.frozen):
        with contextlib.suppress(
            LookupError, TypeError
        ):  # A subclass may keep its state elsewhere.
            states = (before.state, runs.best[1] if runs.best else after.state)
            old, new = (functools.reduce(operator.getitem, place.path, own) for own in states)
            if doubt := place.layer._statistics_warning(old, new, steps):
                return checks.warn(doubt)
