"""Defines `FitResult`, which `fit` and `fit_batches` return."""

from __future__ import annotations

import dataclasses

import numpy as np

from jaxnn._core import text_tables
from jaxnn._core.types import MaybeNone, Params, State
from jaxnn._engine.plan import Plan
from jaxnn._training.state import TrainState


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class FitResult:
    """What `fit` and `fit_batches` return: the trained params and the history of the metrics.

    Printing it shows the last and the best metrics.

    Args:
        params: The params of `best_epoch` if `fit` was given `patience=`, and otherwise the params
            after the last step. With `ema=`, they are the moving average.
        state: The model's state, such as running statistics, to use with `params`.
        history: A dict with a NumPy array of shape `(reports, ...)` for each of `"loss"`,
            `"val_loss"`, `"val_accuracy"` and so on. There is one report per epoch or, with
            `steps=`, one per `report_every` steps. `"loss"` is the mean over the report's batches,
            each measured before its update. So are the losses and logs that layers add, and the
            values of `track=`. A metric such as `"accuracy"`, if it is in `metrics=`, is computed
            over all the rows of those batches.
        best_epoch: The index of the best report, judged by `monitor=` or by default by `val_loss`.
            With neither, it is the last report. It is None if this call continued an earlier one
            and never beat that call's best.
        epochs_run: The number of completed epochs or, with `steps=`, of reports.
        train_state: The `TrainState` after the last step. Pass it as `params` to continue training.
        skipped: The number of steps that `optax.apply_if_finite` or `optax.MultiSteps` skipped.
        plan: The `Plan` that says how a training step was run, and what it costs. With
            `fit_batches`, it describes the first batch. It is None for a run taken from a sweep.

    >>> import jaxnn
    >>> key, model = jax.random.key(0), jaxnn.Dense(2, 2)
    >>> x, y = np.array([[1.0, 0.0], [0.0, 1.0], [2.0, 0.0], [0.0, 2.0]]), np.array([0, 1, 0, 1])
    >>> options = dict(optimizer=optax.sgd(1), key=key, epochs=3)
    >>> result = jaxnn.fit(model, model.init(key), x, y, **options)
    >>> result.params["weight"].shape, result.history["loss"].shape
    ((2, 2), (3,))
    >>> result = jaxnn.fit(model, result.train_state, x, y, **options)  # Three more epochs.
    >>> print(result.train_state.step)
    6
    """

    params: Params
    state: State
    history: dict[str, np.ndarray]
    best_epoch: int | None
    epochs_run: int
    train_state: TrainState
    skipped: int = 0
    plan: Plan | MaybeNone = None

    def _table(self) -> tuple[str, text_tables.Table]:
        """Returns the title and the rows of the printed table."""

        def column(title: str, report: int) -> list[str]:
            steps = self.history.get("step")
            when = f"epoch {report}" if steps is None else f"step {steps[report]}"
            return [f"{title} ({when})", *(f"{self.history[name][report]:.4g}" for name in names)]

        names = [
            name for name, values in self.history.items() if values.ndim == 1 and name != "step"
        ]
        columns = [["metric", *names]]
        if self.epochs_run:
            columns.append(column("last", self.epochs_run - 1))
            # With nothing to monitor, `best_epoch` is simply the last, so show the lowest loss.
            if self.best_epoch == self.epochs_run - 1 and "val_loss" not in self.history:
                columns.append(column("lowest loss", int(self.history["loss"].argmin())))
            elif self.best_epoch is not None:
                columns.append(column("best", self.best_epoch))
        title = f"FitResult(best_epoch={self.best_epoch}, epochs_run={self.epochs_run})"
        return title, list(zip(*columns, strict=True))

    def __repr__(self) -> str:
        title, table = self._table()
        return f"{title}\n{text_tables.as_text(table)}"

    def _repr_html_(self) -> str:
        return text_tables.as_html(*self._table())
