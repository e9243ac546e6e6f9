"""What a training run returns."""

import contextlib
import dataclasses
import functools
import operator
from collections.abc import Sequence

import jax
import numpy as np

from jaxnn._backend import devices
from jaxnn._core import checks
from jaxnn._core.types import Params, PyTree, State
from jaxnn._engine.report import Plan
from jaxnn._model.structure import places
from jaxnn._training import optimizers
from jaxnn._training.carry import Carry, LoopConfig, Weights, evaluation_weights, progress_of
from jaxnn._training.feeds import History
from jaxnn._training.loaders import LoaderBlocks
from jaxnn._training.state import TrainState
from jaxnn._training.trainer import Trainer


@dataclasses.dataclass(frozen=True, eq=False)
class FitResult:
    """What `fit` returns.

    Args:
        params: With `patience` those of `best_epoch`, and otherwise those of the last epoch. With
            `ema` they are the average.
        state: The running statistics that go with `params`.
        history: `"loss"`, `"val_loss"`, `"val_accuracy"` and so on, with one value for each epoch.
            `"loss"` is the mean over the epoch's batches, each before its step. So are the figures
            of `track`.
        best_epoch: The best by `monitor` or else `val_loss`, from 0. With neither, the last.
        epochs_run: How many epochs were completed.
        train_state: The state after the last step. Pass it as `params` to go on.
        skipped: How many steps `optax.apply_if_finite` has left out.
        plan: The route that each step took, and its cost. For a loader, it is the first batch's.
            A run of a sweep has None.
    """

    params: Params = dataclasses.field(repr=False)
    state: State = dataclasses.field(repr=False)
    history: dict[str, np.ndarray] = dataclasses.field(repr=False)
    best_epoch: int
    epochs_run: int
    train_state: TrainState = dataclasses.field(repr=False)
    skipped: int = dataclasses.field(default=0, repr=False)
    plan: Plan | None = dataclasses.field(default=None, repr=False)


def fit_result(trainer: Trainer, *, copy: bool = False) -> FitResult:
    carry = trainer.whole_carry(copy=copy)
    params, state, train_state = in_users_layout(trainer.config, outcome(trainer, carry))
    history = joint_history([trainer], 0, trainer.setup.options.epochs)
    best, run = (int(devices.to_host(count)) for count in (carry.best_epoch, carry.epochs_run))
    skipped, plan = int(skipped_steps(carry)), trainer.setup.plan
    return FitResult(params, state, history, best, run, train_state, skipped, plan)


def outcome(trainer: Trainer, carry: Carry) -> tuple[Params, State, TrainState]:
    """The params and state that the result has, and the `TrainState` to go on from."""
    epochs = devices.to_host(carry.first_epoch) + devices.to_host(carry.epochs_run)
    progress = progress_of(carry, jax.device_put(epochs))
    if blocks := loader_blocks(trainer):
        numbers = blocks.progress(trainer.position.epoch)
        progress |= {name: jax.device_put(np.int32(number)) for name, number in numbers.items()}
    train_state = dataclasses.replace(carry.train_state, progress=progress)
    return *kept_weights(trainer.config, carry), train_state


def loader_blocks(trainer: Trainer) -> LoaderBlocks | None:
    blocks = getattr(trainer.feed, "blocks", None)
    return blocks if isinstance(blocks, LoaderBlocks) else None


def in_users_layout(config: LoopConfig, tree: PyTree) -> PyTree:
    """Sharded results go back to the user's own mesh, which moves no data."""
    return config.layout.place(tree, config.layout.mesh) if config.layout else tree


def kept_weights(config: LoopConfig, carry: Carry) -> Weights:
    latest = jax.vmap(evaluation_weights) if config.group else evaluation_weights
    return carry.best or latest(carry)


def skipped_steps(carry: Carry) -> np.ndarray:
    skips = optimizers.skipped(carry.train_state.opt_state)
    return np.zeros(carry.failed.shape, np.int32) if skips is None else devices.to_host(skips)


def joint_history(trainers: Sequence[Trainer], first: int, end: int) -> History:
    """The figures of those epochs. A sweep has a run axis second, with NaN for a stopped run."""
    config, names = trainers[0].config, [*trainers[0].config.terms, *trainers[0].config.tracked]
    if trainers[0].setup.options.validation is not None:
        names += [f"val_{name}" for name in config.task.in_order(config.terms)]
    parts = [trainer.history(first, end) for trainer in trainers]
    if config.group is None:
        return {name: np.array(parts[0].get(name, np.zeros(0, np.float32))) for name in names}
    history, runs = History(), sum(trainer.runs for trainer in trainers)
    for name in names:
        like = next((part[name] for part in parts if name in part), np.zeros((0, 0), np.float32))
        history[name] = np.full((end - first, runs, *like.shape[2:]), np.nan, like.dtype)
        for trainer, part in zip(trainers, parts, strict=True):
            if name in part:
                history[name][: len(part[name]), trainer.run_numbers] = part[name]
    return history


def warn_if_statistics_lean(trainer: Trainer) -> None:
    """Looks for running statistics that have had too few steps to forget where they began."""
    if not jax.tree.leaves(trainer.first_state):
        return
    carry = trainer.whole_carry()
    steps = np.asarray(carry.train_state.step) - trainer.first_step
    if carry.best:
        steps = steps * (np.asarray(carry.best_epoch) + 1) // np.maximum(carry.epochs_run, 1)
    steps = np.where(carry.failed, 0, steps)
    states = trainer.first_state, kept_weights(trainer.config, carry).state
    for place in (place for place in places(trainer.config.task.body) if not place.frozen):
        # A subclass may keep its state elsewhere.
        with contextlib.suppress(LookupError, TypeError):
            old, new = (functools.reduce(operator.getitem, place.path, state) for state in states)
            if warning := place.layer._statistics_warning(old, new, steps):
                return checks.warn(warning)
