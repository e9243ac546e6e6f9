"""What a sweep returns: its summary, its single runs and their ensemble."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxnn._backend import devices
from jaxnn._core import checks, tables
from jaxnn._core.arrays import is_key, key_bits
from jaxnn._core.types import Leaf, Params, PyTree, State
from jaxnn._layers.containers import Parallel
from jaxnn._layers.stacked import Ensemble
from jaxnn._model.function import Function, Model
from jaxnn._model.layer import Layer
from jaxnn._training.carry import Carry
from jaxnn._training.epochs import skipped_steps
from jaxnn._training.results import FitResult, in_users_layout, joint_history, outcome
from jaxnn._training.trainer import Trainer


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
        best_epoch: Below 0 for a run whose best lies in the sweep that this one went on from.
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
                ", ".join(
                    f"{name}={_text(values[runs[0]])}" for name, values in self.settings.items()
                ),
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
        print(text := repr(self))
        return text

    def __repr__(self) -> str:
        table = self._table()
        return tables.as_text(table, left=len(table[0]))

    def _repr_html_(self) -> str:
        return tables.as_html("SweepResult", self._table())

    def _table(self) -> tables.Table:
        epoch = self.best_epoch if self._keeps_best else self.epochs_run - 1
        names = [
            name for name, figures in self.history.items() if figures.ndim == 2 and figures.size
        ]
        table = [["setting", "runs", "failed", *names]]
        for title, runs in self._groups():
            row = [title or "all", str(self._repeats), str(self._repeats - len(runs))]
            for name in names:
                figures = self.history[name][runs, np.maximum(epoch[runs], 0)]
                mean, margin = mean_and_margin(np.where(epoch[runs] < 0, np.nan, figures))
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
        history = {name: figures[i, :count] for name, figures in self.history.items()}
        model, skipped = self._models[i], 0 if self.skipped is None else int(self.skipped[i])
        result = FitResult(
            params, state, history, best if best >= 0 else None, count, train_state, skipped
        )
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

    def pick(*leaves: Leaf) -> Leaf:
        like, arrays = leaves[0], list(map(key_bits, leaves))
        rows = np.concatenate(list(map(devices.to_host, arrays)))[runs]
        is_sharded = any(getattr(getattr(arrays[0], "sharding", None), "spec", ())[1:])
        rows = devices.put(rows, arrays[0].sharding) if is_sharded else jax.device_put(rows)
        return (
            jax.random.wrap_key_data(rows, impl=jax.random.key_impl(like)) if is_key(like) else rows
        )

    return jax.tree.map(pick, *trees)


def collected(
    trainers: Sequence[Trainer],
    settings: dict[str, np.ndarray],
    models: Sequence[Layer],
    fold_of_row: np.ndarray | None,
    setting_count: int,
    *,
    listed: bool,
    copy: bool = False,
) -> SweepResult:
    """The trainers' runs, in the sweep's order."""
    config, options = trainers[0].config, trainers[0].setup.options
    carries = [trainer.whole_carry(copy=copy) for trainer in trainers]
    order = np.argsort(np.concatenate([np.asarray(trainer.run_numbers) for trainer in trainers]))
    trees = list(map(outcome, trainers, carries))
    train_state: PyTree
    if listed:
        single = [
            in_users_layout(trainer.config, jax.tree.map(lambda a, i=i: a[i], tree))
            for trainer, tree in zip(trainers, trees, strict=True)
            for i in range(trainer.runs)
        ]
        params, state, train_state = ([single[i][part] for i in order] for part in range(3))
    else:
        together = picked(trees, order) if len(trainers) > 1 else trees[0]
        params, state, train_state = in_users_layout(config, together)

    def joined(part: Callable[[Carry], Leaf]) -> np.ndarray:
        return np.concatenate([np.asarray(part(carry)) for carry in carries])[order]

    history = joint_history(trainers, 0, options.entries)
    return SweepResult(
        params,
        state,
        {name: np.ascontiguousarray(figures.swapaxes(0, 1)) for name, figures in history.items()},
        best_epoch=joined(lambda carry: carry.best_epoch),
        epochs_run=joined(lambda carry: carry.epochs_run),
        train_state=train_state,
        settings=settings,
        failed=joined(lambda carry: carry.failed),
        _repeats=len(models) // setting_count,
        _keeps_best=options.patience is not None,
        fold_of_row=fold_of_row,
        skipped=joined(skipped_steps),
        _models=models,
    )
