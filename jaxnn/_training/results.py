"""What a training run returns."""

import dataclasses
from collections.abc import Sequence

import jax
import numpy as np

from jaxnn._backend import devices
from jaxnn._core import tables
from jaxnn._core.types import Params, PyTree, State
from jaxnn._engine.report import Plan
from jaxnn._training.carry import Carry, LoopConfig, Weights, evaluation_weights, without_frozen
from jaxnn._training.epochs import skipped_steps
from jaxnn._training.feeds import History
from jaxnn._training.progress import left_by
from jaxnn._training.state import TrainState
from jaxnn._training.trainer import Trainer


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class FitResult:
    """What `fit` returns. It prints its last and best figures.

    Args:
        params: With `patience` those of `best_epoch`, and otherwise those of the last epoch. With
            `ema` they are the average.
        state: The running statistics that go with `params`.
        history: `"loss"`, `"val_loss"`, `"val_accuracy"` and so on, with one entry for each epoch,
            or for each `report_every` steps. `"loss"` is the mean over the entry's batches, each
            before its step. So are the model's side outputs, and the figures of `track`.
        best_epoch: The best entry by `monitor` or else `val_loss`, from 0. With neither, the last.
            None: no entry beat the best of the earlier call that this one went on from.
        epochs_run: How many entries were completed.
        train_state: The state after the last step. Pass it as `params` to go on.
        skipped: How many steps `optax.apply_if_finite` or `optax.MultiSteps` has left out.
        plan: The route that each step took, and its cost. For a loader, it is the first batch's.
            A run of a sweep has None.
    """

    params: Params
    state: State
    history: dict[str, np.ndarray]
    best_epoch: int | None
    epochs_run: int
    train_state: TrainState
    skipped: int = 0
    plan: Plan | None = None

    def _table(self) -> tuple[str, tables.Table]:
        def column(title: str, entry: int) -> list[str]:
            at = (
                f"step {self.history['step'][entry]}"
                if "step" in self.history
                else f"epoch {entry}"
            )
            return [f"{title} ({at})", *(f"{self.history[name][entry]:.4g}" for name in names)]

        names = [name for name, each in self.history.items() if each.ndim == 1 and name != "step"]
        columns = [["figure", *names]]
        if self.epochs_run:
            columns.append(column("last", self.epochs_run - 1))
            # With nothing to monitor, `best_epoch` is just the last, so the lowest loss says more.
            if self.best_epoch == self.epochs_run - 1 and "val_loss" not in self.history:
                columns.append(column("lowest loss", int(self.history["loss"].argmin())))
            elif self.best_epoch is not None:
                columns.append(column("best", self.best_epoch))
        title = f"FitResult(best_epoch={self.best_epoch}, epochs_run={self.epochs_run})"
        return title, list(zip(*columns, strict=True))

    def __repr__(self) -> str:
        title, table = self._table()
        return f"{title}\n{tables.as_text(table)}"

    def _repr_html_(self) -> str:
        return tables.as_html(*self._table())


def fit_result(trainer: Trainer, *, copy: bool = False) -> FitResult:
    carry = trainer.whole_carry(copy=copy)
    params, state, train_state = in_users_layout(trainer.config, outcome(trainer, carry))
    history = joint_history([trainer], 0, trainer.setup.options.entries)
    best, run = (int(devices.to_host(count)) for count in (carry.best_epoch, carry.epochs_run))
    skipped, plan = int(devices.to_host(skipped_steps(carry))), trainer.setup.plan
    return FitResult(
        params, state, history, best if best >= 0 else None, run, train_state, skipped, plan
    )


def outcome(trainer: Trainer, carry: Carry) -> tuple[Params, State, TrainState]:
    """The params and state that the result has, and the `TrainState` to go on from."""
    unfrozen = without_frozen(carry, trainer.frozen_params)
    record, options = trainer.record(), trainer.setup.options
    if trainer.config.group:  # Its runs stop at the end of an epoch, each by itself.
        record["step"] = 0
    progress = left_by(
        unfrozen,
        record,
        steps_per_epoch=options.steps_per_epoch,
        entries_a_validation=options.entries_a_validation,
    )
    train_state = dataclasses.replace(carry.train_state, progress=progress)
    return *kept_weights(trainer.config, carry), train_state


def in_users_layout(config: LoopConfig, tree: PyTree) -> PyTree:
    """Sharded results go back to the user's own mesh, which moves no data."""
    return config.layout.place(tree, config.layout.mesh) if config.layout else tree


def kept_weights(config: LoopConfig, carry: Carry) -> Weights:
    latest = jax.vmap(evaluation_weights) if config.group else evaluation_weights
    return carry.best or latest(carry)


def joint_history(trainers: Sequence[Trainer], first: int, end: int) -> History:
    """The figures of those entries. A sweep has a run axis second, with NaN for a stopped run."""
    config, names = trainers[0].config, [*trainers[0].config.terms, *trainers[0].config.tracked]
    names = ["step"] * config.counts_steps + names + list(trainers[0].setup.validated)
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
