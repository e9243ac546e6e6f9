"""What a sweep returns: its summary, its single runs and their ensemble."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxnn._backend import devices
from jaxnn._core import checks, text_tables
from jaxnn._core.arrays import is_key, key_bits
from jaxnn._core.types import AnyArray, Params, PyTree, State, Unchecked
from jaxnn._model.function import FunctionModel, Model
from jaxnn._model.layer import Layer
from jaxnn._training.results import FitResult, arrays_for_user, fetched_run
from jaxnn._training.run import Run
from jaxnn._training.training import Training
from jaxnn.layers._containers import Parallel
from jaxnn.layers._stacked import Ensemble


def mean_and_margin(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The mean over the first axis, skipping NaN, and half its 95% Student's t interval."""
    from scipy.special import stdtrit  # Slow to import.

    present = ~np.isnan(values)
    count = present.sum(axis=0)
    with np.errstate(invalid="ignore", divide="ignore"):
        mean = values.sum(axis=0, where=present, dtype=np.float64) / count
        variance = np.square(values - mean).sum(axis=0, where=present) / (count - 1)
        return mean, stdtrit(count - 1, 0.975) * np.sqrt(variance / count)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class SweepResult:
    """The fields of `FitResult` with a leading run axis, and three more.

    With a `ModelGrid`, `params`, `state` and `train_state` are lists with one entry for each run.

    Args:
        history: Metrics of shape `(runs, epochs)`, which are NaN once a run has stopped or failed.
        best_epoch: Below 0 for a run whose best lies in the sweep that this one went on from.
        settings: For each name in the grid, its value in each run.
        failed: Which runs met a non-finite loss or update. They stopped at their last finite step.
        fold_of_row: With `folds`, the fold in which each row is held out. Run `i` is validated on
            fold `i % folds`.
    """

    params: Params
    state: State
    history: dict[str, np.ndarray]
    best_epoch: np.ndarray
    epochs_run: np.ndarray
    train_state: PyTree
    settings: dict[str, np.ndarray]
    failed: np.ndarray
    _repeats: int
    _keeps_best: bool
    fold_of_row: np.ndarray | None = None
    skipped: np.ndarray | None = None
    _models: Sequence[Layer] = ()

    def _groups(self) -> list[tuple[str, np.ndarray]]:
        """Each setting's title, and its runs that did not fail."""
        return [
            (
                ", ".join(
                    f"{name}={_text(values[runs[0]])}" for name, values in self.settings.items()
                ),
                runs[~self.failed[runs]],
            )
            for runs in np.arange(len(self.failed)).reshape(-1, self._repeats)
        ]

    def summary(self) -> str:
        """Prints, and returns, each setting's mean and 95% confidence interval over its runs.

        A run's metrics are those of the epoch that `params` come from. Failed runs are counted
        and left out. A single run has no interval. Folds share training rows, so across them the
        interval is only a guide.
        """
        print(text := repr(self))
        return text

    def __repr__(self) -> str:
        table = self._table()
        return text_tables.as_text(table, left=len(table[0]))

    def _repr_html_(self) -> str:
        return text_tables.as_html("SweepResult", self._table())

    def _table(self) -> text_tables.Table:
        epoch = self.best_epoch if self._keeps_best else self.epochs_run - 1
        names = [
            name for name, metrics in self.history.items() if metrics.ndim == 2 and metrics.size
        ]
        table = [["setting", "runs", "failed", *names]]
        for title, runs in self._groups():
            row = [title or "all", str(self._repeats), str(self._repeats - len(runs))]
            for name in names:
                metrics = self.history[name][runs, np.maximum(epoch[runs], 0)]
                mean, margin = mean_and_margin(np.where(epoch[runs] < 0, np.nan, metrics))
                row.append(f"{mean:.4g}" + (f" ± {margin:.2g}" if len(runs) > 1 else ""))
            table.append(row)
        return table

    def run(self, i: int) -> tuple[Model, FitResult]:
        """The model of run `i`, and what `fit` would have returned for it."""
        i = self._number(i)
        trees = self.params, self.state, self.train_state
        listed = isinstance(self.train_state, list)
        params, state, train_state = (
            tree[i] if listed else jax.tree.map(lambda a: a[i], tree) for tree in trees
        )
        best, count = int(self.best_epoch[i]), int(self.epochs_run[i])
        history = {name: metrics[i, :count] for name, metrics in self.history.items()}
        model, skipped = self._models[i], 0 if self.skipped is None else int(self.skipped[i])
        result = FitResult(
            params, state, history, best if best >= 0 else None, count, train_state, skipped
        )
        return model.function if isinstance(model, FunctionModel) else model, result

    def ensemble(self, runs: Iterable[int] | None = None) -> tuple[Layer, Params, State]:
        """`(model, params, state)` for the mean of the runs' outputs.

        The model is an `Ensemble`, or a mean `Parallel` where the runs' models differ.

        Args:
            runs: Their numbers. One that is repeated counts again. None is all. Failed runs are
                left out.
        """
        numbers = map(self._number, range(len(self.failed)) if runs is None else runs)
        chosen = [i for i in numbers if not self.failed[i]]
        if not chosen:
            raise ValueError("an ensemble needs at least one run that has not failed.")
        models = [self._models[i] for i in chosen]
        if not isinstance(self.train_state, list):
            trees = picked([(self.params, self.state)], np.array(chosen))
            return Ensemble(models[0], len(chosen)), trees[0], trees[1]
        params, state = ([tree[i] for i in chosen] for tree in (self.params, self.state))
        if len(set(models)) > 1:
            return Parallel(models, merge="mean"), params, state
        return Ensemble(models[0], len(chosen)), stacked(params), stacked(state)

    def _number(self, i: int) -> int:
        count = len(self.failed)
        if not -count <= checks.count("a run's number", i, least=-(2**63)) < count:
            raise IndexError(f"the sweep has runs 0 to {count - 1}, but got {i}.")
        return int(i) % count


def _text(value: object) -> str:
    return f"{value:g}" if isinstance(value, float) else str(value)


def stacked(trees: Sequence[PyTree]) -> PyTree:
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *trees)


def picked(trees: Sequence[PyTree], runs: np.ndarray) -> PyTree:
    """Those of the runs of all the trees. On the host, nothing is compiled."""

    def pick(*leaves: AnyArray) -> AnyArray:
        like, arrays = leaves[0], list(map(key_bits, leaves))
        rows = np.concatenate(list(map(devices.to_host, arrays)))[runs]
        is_sharded = any(getattr(getattr(arrays[0], "sharding", None), "spec", ())[1:])
        rows = devices.put(rows, arrays[0].sharding) if is_sharded else jax.device_put(rows)
        return (
            jax.random.wrap_key_data(rows, impl=jax.random.key_impl(like)) if is_key(like) else rows
        )

    return jax.tree.map(pick, *trees)


@dataclasses.dataclass
class SweepOutcome:
    """Turns the trainings of a sweep's models and folds into what the user sees."""

    trainings: Sequence[Training]
    order: np.ndarray  # For each run of the sweep, its place among the trainings' runs, end to end.
    settings: dict[str, np.ndarray]
    models: Sequence[Layer]
    fold_of_row: np.ndarray | None
    runs_per_setting: int
    as_lists: bool  # Whether the runs' params may differ in shape, so that they cannot be stacked.

    def result(self, *, copy: bool = False) -> SweepResult:
        trainings, options = self.trainings, self.trainings[0].setup.options
        runs = [_with_common_position(fetched_run(training, copy=copy)) for training in trainings]
        trees = list(map(arrays_for_user, trainings, runs))
        train_state: PyTree
        if self.as_lists:
            single = [
                placement.on_users_mesh(jax.tree.map(lambda a, i=i: a[i], tree))
                for placement, tree in zip(
                    (t.setup.placement for t in trainings), trees, strict=True
                )
                for i in range(placement.runs)
            ]
            params, state, train_state = (
                [single[i][part] for i in self.order] for part in range(3)
            )
        else:
            together = picked(trees, self.order) if len(trainings) > 1 else trees[0]
            params, state, train_state = trainings[0].setup.placement.on_users_mesh(together)

        def joined(part: Callable[[Run], AnyArray]) -> np.ndarray:
            return np.concatenate([np.asarray(part(run)) for run in runs])[self.order]

        return SweepResult(
            params,
            state,
            self._history(0, options.reports),
            best_epoch=joined(lambda run: run.best_report),
            epochs_run=joined(lambda run: run.reports),
            train_state=train_state,
            settings=self.settings,
            failed=joined(lambda run: run.diverged),
            _repeats=self.runs_per_setting,
            _keeps_best=options.patience is not None,
            fold_of_row=self.fold_of_row,
            skipped=joined(lambda run: run.learner.skipped_steps),
            _models=self.models,
        )

    def metrics(self, report: int) -> dict[str, Unchecked]:
        return {name: values[:, 0] for name, values in self._history(report, report + 1).items()}

    def _history(self, first: int, end: int) -> dict[str, np.ndarray]:
        """Those reports, of shape `(runs, reports, ...)`. They are NaN once a run has stopped."""
        each = [training.history.since(first) for training in self.trainings]
        history, runs = {}, self.trainings[0].setup.placement.runs
        for name, shape in self.trainings[0].loop.metric_shapes.items():
            values = np.full((len(each), runs, end - first, *shape), np.nan, jnp.result_type(float))
            for of_training, found in zip(values, each, strict=True):
                if name in found:
                    of_training[:, : len(found[name])] = found[name][: end - first].swapaxes(0, 1)
            history[name] = values.reshape(-1, *values.shape[2:])[self.order]
        return history


def _with_common_position(run: Run) -> Run:
    """The runs of a later sweep take their batches together, from where the others stopped.

    So a run that diverged within an epoch counts as standing at that epoch's start.
    """
    position = np.array(run.position)
    position[np.asarray(run.diverged), 1:] = 0
    return run._replace(position=position)  # type: ignore[arg-type]
