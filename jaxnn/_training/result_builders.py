"""Converts the internal state of training into a `FitResult` or a `SweepResult`.

A `Trainer` holds that state: a `Run` (the pytree that training changes) on the device, and the
history on the host. A report is one item of the history: the metrics of an epoch or of some steps.
A sweep trains many runs at once, so each of its `Run`s has a leading axis of runs.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxnn._backend import devices
from jaxnn._core.types import Array, Params, PyTree, State
from jaxnn._model.layer import Layer
from jaxnn._training import progress
from jaxnn._training.history import Metrics
from jaxnn._training.results import FitResult
from jaxnn._training.run import Run, with_frozen, without_frozen
from jaxnn._training.state import TrainState
from jaxnn._training.sweep_result import SweepResult, select_runs
from jaxnn._training.trainer import Trainer


@dataclasses.dataclass
class FitResultBuilder:
    """The `driver.ResultBuilder` for `fit` and `fit_batches`."""

    trainer: Trainer

    def result(self, *, copy: bool = False) -> FitResult:
        """Returns the result so far. With `copy`, its arrays stay valid as training continues."""
        trainer, setup = self.trainer, self.trainer.setup
        run = _fetch_run(trainer, copy=copy)
        params, state, train_state = setup.placement.to_user_mesh(_get_result_arrays(trainer, run))
        counts = run.best_report, run.reports, run.learner.skipped_steps
        best, num_reports, skipped = (int(devices.to_host(count)) for count in counts)
        # `best` is negative if the best report was in an earlier call, which this call continues.
        best_epoch, history = best if best >= 0 else None, self._get_history(first=0)
        return FitResult(
            params, state, history, best_epoch, num_reports, train_state, skipped, setup.plan
        )

    def metrics(self, report: int) -> dict[str, Any]:
        """Returns the metrics of one report, with scalars as Python numbers."""
        latest = {name: values[0] for name, values in self._get_history(report).items()}
        return {name: value if value.ndim else value.item() for name, value in latest.items()}

    def _get_history(self, first: int) -> Metrics:
        """Returns the reports from index `first` on, with a `"step"` key if training by steps."""
        trainer, options = self.trainer, self.trainer.setup.options
        found, empty = trainer.history.since(first), np.zeros(0, np.float32)
        history = {name: found.get(name, empty) for name in trainer.loop.metric_shapes}
        if options.steps is None or options.report_every is None:
            return history
        ends = options.report_every * np.arange(first + 1, trainer.history.length + 1)
        steps = int(devices.to_host(trainer.run.first_step)) + np.minimum(ends, options.steps)
        return {"step": steps} | history


@dataclasses.dataclass
class SweepResultBuilder:
    """The `driver.ResultBuilder` for `sweep`, which has one trainer per model and fold."""

    trainers: Sequence[Trainer]
    order: np.ndarray  # For each run of the sweep, its index in the trainers' concatenated runs.
    settings: dict[str, np.ndarray]  # For each hyperparameter, its value in each run.
    models: Sequence[Layer]  # The model of each run.
    fold_of_row: np.ndarray | None  # The fold in which each example is held out.
    runs_per_setting: int  # How many runs share one combination of hyperparameters.
    as_lists: bool  # Whether the runs' params may differ in shape, so that they cannot be stacked.

    def result(self, *, copy: bool = False) -> SweepResult:
        """Returns the result so far. With `copy`, its arrays stay valid as training continues."""
        trainers, options = self.trainers, self.trainers[0].setup.options
        runs = [_rewind_diverged_runs(_fetch_run(trainer, copy=copy)) for trainer in trainers]
        trees = list(map(_get_result_arrays, trainers, runs))
        train_state: PyTree
        if self.as_lists:
            per_run = []
            for trainer, tree in zip(trainers, trees, strict=True):
                placement = trainer.setup.placement
                for i in range(placement.num_runs):
                    per_run.append(placement.to_user_mesh(jax.tree.map(lambda a, i=i: a[i], tree)))
            in_order = [per_run[i] for i in self.order]
            params, state, train_state = map(list, zip(*in_order, strict=True))
        else:
            stacked = select_runs(trees, self.order) if len(trainers) > 1 else trees[0]
            params, state, train_state = trainers[0].setup.placement.to_user_mesh(stacked)

        def gather(get_field: Callable[[Run], Array]) -> np.ndarray:
            return np.concatenate([np.asarray(get_field(run)) for run in runs])[self.order]

        return SweepResult(
            params,
            state,
            self._get_history(first=0, end=options.num_reports),
            best_epoch=gather(lambda run: run.best_report),
            epochs_run=gather(lambda run: run.reports),
            train_state=train_state,
            settings=self.settings,
            failed=gather(lambda run: run.diverged),
            _repeats=self.runs_per_setting,
            _keeps_best=options.patience is not None,
            fold_of_row=self.fold_of_row,
            skipped=gather(lambda run: run.learner.skipped_steps),
            _models=self.models,
        )

    def metrics(self, report: int) -> dict[str, np.ndarray]:
        """Returns the metrics of one report, each with a leading axis of runs."""
        history = self._get_history(report, report + 1)
        return {name: values[:, 0] for name, values in history.items()}

    def _get_history(self, first: int, end: int) -> dict[str, np.ndarray]:
        """Returns reports `first` to `end`, as `(runs, reports, ...)`, with NaN if missing."""
        histories = [trainer.history.since(first) for trainer in self.trainers]
        history, num_runs = {}, self.trainers[0].setup.placement.num_runs
        for name, shape in self.trainers[0].loop.metric_shapes.items():
            full_shape = (len(histories), num_runs, end - first, *shape)
            values = np.full(full_shape, np.nan, jnp.result_type(float))
            for target, found in zip(values, histories, strict=True):
                if name in found:
                    target[:, : len(found[name])] = found[name][: end - first].swapaxes(0, 1)
            history[name] = values.reshape(-1, *values.shape[2:])[self.order]
        return history


def _fetch_run(trainer: Trainer, *, copy: bool = False) -> Run:
    """Returns the run with its frozen params. Without `copy`, later training may invalidate it."""
    setup = trainer.setup
    run = setup.placement.fetch(trainer.run)
    if copy and setup.is_large:  # Only the buffers of a large run are donated.
        run = jax.tree.map(lambda leaf: leaf.copy(), run)
    # If the params are sharded (have a `layout`), use the frozen params that are on the mesh.
    frozen = setup.constants.frozen_params if setup.placement.layout else setup.frozen_params
    return with_frozen(run, frozen)


def _get_result_arrays(trainer: Trainer, run: Run) -> tuple[Params, State, TrainState]:
    """Returns the `params`, `state` and `train_state` of the result, given a fetched run."""
    setup = trainer.setup
    # What a later call needs to continue: the position in the data, the best params and so on.
    saved_progress = progress.from_run(
        without_frozen(run, setup.frozen_params),
        trainer.monitor_hash,
        setup.options.reports_per_validation,
        trainer.loader_record(),
    )
    get_variables = setup.placement.vectorize(lambda learner: learner.variables)
    params, state, _ = run.best or get_variables(run.learner)  # `best` is None without `patience`.
    return params, state, dataclasses.replace(run.learner.train_state, progress=saved_progress)


def _rewind_diverged_runs(run: Run) -> Run:
    """Moves each run that diverged within an epoch back to the start of that epoch.

    If the sweep is continued, all its runs read their batches together, so they must be at the same
    position within an epoch.
    """
    position: PyTree = np.array(run.position)
    position[np.asarray(run.diverged), 1:] = 0  # The columns are (epoch, step, row).
    return run._replace(position=position)
