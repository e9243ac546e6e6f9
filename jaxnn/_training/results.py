"""What a training run returns."""

import dataclasses

import jax
import numpy as np

from jaxnn._backend import devices
from jaxnn._core import text_tables
from jaxnn._core.types import Params, State, Unchecked
from jaxnn._engine.plan import Plan
from jaxnn._training import progress
from jaxnn._training.history import Metrics
from jaxnn._training.run import Run, with_frozen, without_frozen
from jaxnn._training.state import TrainState
from jaxnn._training.training import Training


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class FitResult:
    """What `fit` returns. It prints its last and best metrics.

    Args:
        params: With `patience` those of `best_epoch`, and otherwise those after the last step. With
            `ema` they are the average.
        state: The running statistics that go with `params`.
        history: `"loss"`, `"val_loss"`, `"val_accuracy"` and so on, with one report for each epoch,
            or for each `report_every` steps. `"loss"` is the mean over the report's batches, each
            before its step. So are the model's side outputs, and the metrics of `track`.
        best_epoch: The best report by `monitor` or else `val_loss`, from 0. With neither, the last.
            None: no report beat the best of the earlier call that this one went on from.
        epochs_run: How many reports were completed.
        train_state: The state after the last step. Pass it as `params` to go on.
        skipped: How many steps `optax.apply_if_finite` or `optax.MultiSteps` has left out.
        plan: How each step went through the model, and its cost. For a loader, it is the first
            batch's. A run of a sweep has None.
    """

    params: Params
    state: State
    history: dict[str, np.ndarray]
    best_epoch: int | None
    epochs_run: int
    train_state: TrainState
    skipped: int = 0
    plan: Plan | None = None

    def _table(self) -> tuple[str, text_tables.Table]:
        def column(title: str, report: int) -> list[str]:
            steps = self.history.get("step")
            at = f"epoch {report}" if steps is None else f"step {steps[report]}"
            return [f"{title} ({at})", *(f"{self.history[name][report]:.4g}" for name in names)]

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
        return f"{title}\n{text_tables.as_text(table)}"

    def _repr_html_(self) -> str:
        return text_tables.as_html(*self._table())


@dataclasses.dataclass
class FitOutcome:
    """Turns a `Training` into what the user sees."""

    training: Training

    def result(self, *, copy: bool = False) -> FitResult:
        training, setup = self.training, self.training.setup
        run = fetched_run(training, copy=copy)
        params, state, train_state = setup.placement.on_users_mesh(arrays_for_user(training, run))
        counts = run.best_report, run.reports, run.learner.skipped_steps
        best, reports, skipped = (int(devices.to_host(count)) for count in counts)
        best_epoch, history = best if best >= 0 else None, self._history(0)
        return FitResult(
            params, state, history, best_epoch, reports, train_state, skipped, setup.plan
        )

    def metrics(self, report: int) -> dict[str, Unchecked]:
        latest = {name: values[0] for name, values in self._history(report).items()}
        return {name: value if value.ndim else value.item() for name, value in latest.items()}

    def _history(self, first: int) -> Metrics:
        training, options = self.training, self.training.setup.options
        found, none = training.history.since(first), np.zeros(0, np.float32)
        history = {name: found.get(name, none) for name in training.loop.metric_shapes}
        if options.steps is None or options.report_every is None:
            return history
        ends = options.report_every * np.arange(first + 1, training.history.length + 1)
        steps = int(devices.to_host(training.run.first_step)) + np.minimum(ends, options.steps)
        return {"step": steps} | history


def fetched_run(training: Training, *, copy: bool = False) -> Run:
    """The run with all its params. It is valid until the next chunk, or as a `copy` for good."""
    setup = training.setup
    run = setup.placement.fetch(training.run)
    if copy and setup.is_large:
        run = jax.tree.map(lambda leaf: leaf.copy(), run)
    frozen = setup.constants.frozen_params if setup.placement.layout else setup.frozen_params
    return with_frozen(run, frozen)


def arrays_for_user(training: Training, run: Run) -> tuple[Params, State, TrainState]:
    """Of a fetched run: the result's params and state, and the `TrainState` to go on from."""
    setup = training.setup
    left = progress.of_run(
        without_frozen(run, setup.frozen_params),
        training.judge,
        setup.options.reports_per_validation,
        training.loader_record(),
    )
    params, state, _ = run.best or setup.placement.vectorized(lambda a: a.variables)(run.learner)
    return params, state, dataclasses.replace(run.learner.train_state, progress=left)
