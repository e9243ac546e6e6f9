"""`fit`: one training run."""

import dataclasses
from typing import Any

import jax
import numpy as np
import optax
from jax.sharding import Mesh

from jaxnn import _checks, _devices
from jaxnn._evaluation.task import Metrics, make_task
from jaxnn._models.running import Model
from jaxnn._training import driver, loop, setup
from jaxnn._training.penalties import Penalty
from jaxnn._training.step import TrainState, as_arrays, check_optimizer
from jaxnn._types import Array, ArrayLike, Loss, Params, Path, State

DEFAULT_RATE = 1e-3
_DEFAULT_OPTIMIZER = optax.adam(DEFAULT_RATE)  # One object, so that every fit shares its loop.
_new_run = jax.jit(loop.new_run, static_argnums=0)


@dataclasses.dataclass(frozen=True, eq=False)
class FitResult:
    """What `fit` returns.

    Args:
        params: With `patience` those of `best_epoch`, and otherwise those of the last epoch.
        state: The running statistics that go with `params`.
        history: `"loss"`, `"val_loss"`, `"val_accuracy"` and so on, with one value for each epoch.
            `"loss"` is the mean over the epoch's batches, each before its step.
        best_epoch: The epoch with the lowest `val_loss`, from 0. Without validation, the last.
        epochs_run: How many epochs were completed.
        train_state: The state after the last step.
    """

    params: Params = dataclasses.field(repr=False)
    state: State = dataclasses.field(repr=False)
    history: dict[str, np.ndarray] = dataclasses.field(repr=False)
    best_epoch: int
    epochs_run: int
    train_state: TrainState = dataclasses.field(repr=False)


def kept_weights(run: loop.Run) -> tuple[Params, State]:
    return run.best or (run.train_state.params, run.train_state.state)


def fit(
    model: Model,
    params: Params,
    x: ArrayLike,
    y: ArrayLike,
    *,
    key: Array,
    epochs: int,
    optimizer: optax.GradientTransformation | None = None,
    batch_size: int | None = None,
    state: State = None,
    weights: ArrayLike | None = None,
    loss: Loss | None = None,
    penalty: Penalty | None = None,
    metrics: Metrics = None,
    validation: tuple[Any, ...] | None = None,
    patience: int | None = None,
    checkpoint: Path | None = None,
    checkpoint_every: int | None = None,
    mesh: Mesh | None = None,
    progress: bool | None = None,
    on_report: setup.OnReport | None = None,
) -> FitResult:
    """Trains a model, many steps to a compiled call. The caller's arrays are never changed.

    Args:
        model: A `Layer`, or a pure function `(params, x) -> outputs`.
        params: The parameters to start from.
        x: Inputs, with the rows on the first axis. Large host data is fed in pieces.
        y: Labels or targets.
        key: Decides the shuffles and the dropout.
        epochs: The most passes over the data.
        optimizer: Any that needs only gradients and params. None is `optax.adam(1e-3)`. Reuse
            the object: a rebuilt one compiles the loop again.
        batch_size: None is the full batch. Each epoch reshuffles and keeps the partial batch.
        state: The running statistics to start from. None is `model.init_state()`.
        weights: As in `evaluate`.
        loss: As in `evaluate`.
        penalty: `penalty(params)` is added to the objective, and left out of the reported loss.
        metrics: As in `evaluate`, computed on `validation`.
        validation: `(x, y)` or `(x, y, weights)`, scored after each epoch.
        patience: Stop after this many epochs without a strictly lower `val_loss`.
        checkpoint: A file to write, and to continue from if it exists. One from another run is
            refused and left alone.
        checkpoint_every: The epochs between writes. None is about twice a minute.
        mesh: Devices to split each batch over, along the first axis.
        progress: Whether to show a bar. None shows one on a terminal or in a notebook.
        on_report: `on_report(epoch, figures)` is called on the host for each epoch, from 0.

    Raises:
        FloatingPointError: The loss became non-finite.
    """
    schedule = setup.Schedule(epochs, checkpoint, checkpoint_every, progress, on_report)
    task, key = make_task(model, loss, metrics), _checks.random_key(key)
    optimizer = _DEFAULT_OPTIMIZER if optimizer is None else optimizer
    check_optimizer(optimizer)
    params = as_arrays("params", params)
    state = as_arrays("state", task.body.init_state() if state is None else state)
    plan, rows, held_out = setup.prepare(
        task,
        params,
        state,
        (x, y, weights),
        validation,
        optimizer=optimizer,
        penalty=penalty,
        batch_size=batch_size,
        patience=patience,
        has_metrics=metrics is not None,
        mesh=mesh,
    )
    with _devices.using(plan.mesh):
        start = _new_run(plan, *_devices.to_local((params, state, key), plan.mesh), {})
        run, history = driver.train(plan, start, rows, held_out, schedule)
    counts = int(run.best_epoch), int(run.epochs_run)
    return FitResult(*kept_weights(run), history, *counts, run.train_state)
