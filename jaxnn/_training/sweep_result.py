"""What a sweep returns: its summary, its single runs and their ensemble."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxnn._core import checks
from jaxnn._core.arrays import is_key, key_bits
from jaxnn._core.types import Leaf, Params, PyTree, State
from jaxnn._layers.containers import Parallel
from jaxnn._layers.function import Function, Model
from jaxnn._layers.protocol import Layer
from jaxnn._layers.stacked import Ensemble
from jaxnn._training.jobs import Job, joint_history
from jaxnn._training.options import Options
from jaxnn._training.plan import Run
from jaxnn._training.results import FitResult, kept_weights, skipped_steps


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
        history: Figures of shape `(runs, epochs)`, which are NaN once a run has stopped or failed.
        settings: For each name in the grid, its value in each run.
        failed: Which runs met a non-finite loss. They were frozen there.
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
                ", ".join(f"{name}={_text(own[runs[0]])}" for name, own in self.settings.items()),
                runs[~self.failed[runs]],
            )
            for runs in np.arange(len(self.failed)).reshape(-1, self._repeats)
        ]

    def summary(self) -> str:
        """Prints, and returns, each setting's mean and 95% confidence interval over its runs.

        A run's figures are those of the epoch that `params` come from. Failed runs are counted
        and left out. A single run has no interval. Folds share training rows, so across them the
        interval is only a guide.
        """
        epoch = self.best_epoch if self._keeps_best else self.epochs_run - 1
        names = [name for name, own in self.history.items() if own.ndim == 2]
        table = [["setting", "runs", "failed", *names]]
        for title, runs in self._groups():
            row = [title or "all", str(self._repeats), str(self._repeats - len(runs))]
            for name in names:
                mean, margin = mean_and_margin(self.history[name][runs, epoch[runs]])
                row.append(f"{mean:.4g}" + (f" ± {margin:.2g}" if len(runs) > 1 else ""))
            table.append(row)
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        text = "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in table)
        print(text)
        return text

    def run(self, i: int) -> tuple[Model, FitResult]:
        """The model of run `i`, and what `fit` would have returned for it."""
        i = self._number(i)
        trees = self.params, self.state, self.train_state
        listed = isinstance(self.train_state, list)
        params, state, train_state = (
            own[i] if listed else jax.tree.map(lambda a: a[i], own) for own in trees
        )
        counts = int(self.best_epoch[i]), int(self.epochs_run[i])
        history = {name: own[i, : counts[1]] for name, own in self.history.items()}
        model, skipped = self._models[i], 0 if self.skipped is None else int(self.skipped[i])
        result = FitResult(params, state, history, *counts, train_state, skipped)
        return model.function if isinstance(model, Function) else model, result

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
        params, state = ([own[i] for i in chosen] for own in (self.params, self.state))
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
    return jax.tree.map(lambda *own: jnp.stack(own), *trees)


def picked(trees: Sequence[PyTree], runs: np.ndarray) -> PyTree:
    """Those of the runs of all the trees. On the host, nothing is compiled."""

    def pick(*own: Leaf) -> Leaf:
        rows = jax.device_put(np.concatenate([np.asarray(key_bits(a)) for a in own])[runs])
        like = own[0]
        return (
            jax.random.wrap_key_data(rows, impl=jax.random.key_impl(like)) if is_key(like) else rows
        )

    return jax.tree.map(pick, *trees)


def collected(
    jobs: Sequence[Job],
    options: Options,
    settings: dict[str, np.ndarray],
    models: Sequence[Layer],
    fold_of_row: np.ndarray | None,
    setting_count: int,
    *,
    listed: bool,
) -> SweepResult:
    """The jobs' runs, in the sweep's order."""
    runs = [job.runs() for job in jobs]
    order = np.argsort(np.concatenate([np.asarray(job.indices) for job in jobs]))
    trees = [
        (*kept_weights(job.plan, own), own.train_state) for job, own in zip(jobs, runs, strict=True)
    ]
    train_state: PyTree
    if listed:
        single = [
            jax.tree.map(lambda a, i=i: a[i], own)
            for job, own in zip(jobs, trees, strict=True)
            for i in range(job.count)
        ]
        params, state, train_state = ([single[i][part] for i in order] for part in range(3))
    elif len(jobs) > 1:
        params, state, train_state = picked(trees, order)
    else:
        params, state, train_state = trees[0]

    def joined(part: Callable[[Run], Leaf]) -> np.ndarray:
        return np.concatenate([np.asarray(part(own)) for own in runs])[order]

    history = joint_history(jobs, options.validation is not None, 0, options.epochs)
    return SweepResult(
        params,
        state,
        {name: np.ascontiguousarray(own.swapaxes(0, 1)) for name, own in history.items()},
        best_epoch=joined(lambda own: own.best_epoch),
        epochs_run=joined(lambda own: own.epochs_run),
        train_state=train_state,
        settings=settings,
        failed=joined(lambda own: own.failed),
        _repeats=len(models) // setting_count,
        _keeps_best=options.patience is not None,
        fold_of_row=fold_of_row,
        skipped=joined(skipped_steps),
        _models=models,
    )
