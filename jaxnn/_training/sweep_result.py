"""Defines `SweepResult`, which summarizes a sweep's runs and extracts single runs or ensembles.

A run is the training of one model. A setting is one combination of the values in the sweep's grid.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxnn._backend import devices
from jaxnn._core import checks, text_tables
from jaxnn._core.arrays import is_key, key_bits
from jaxnn._core.types import AnyArray, Array, MaybeNone, Params, PyTree, State
from jaxnn._model.fields import hide_private_fields
from jaxnn._model.function import FunctionModel
from jaxnn._model.layer import Layer
from jaxnn._training.results import FitResult
from jaxnn.layers._containers import Parallel
from jaxnn.layers._stacked import Ensemble


def mean_and_margin(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the mean over axis 0, ignoring NaN, and the half-width of its 95% t-interval."""
    from scipy.special import stdtrit  # Slow to import.

    present = ~np.isnan(values)
    count = present.sum(axis=0)
    with np.errstate(invalid="ignore", divide="ignore"):
        mean = values.sum(axis=0, where=present, dtype=np.float64) / count
        variance = np.square(values - mean).sum(axis=0, where=present) / (count - 1)
        return mean, stdtrit(count - 1, 0.975) * np.sqrt(variance / count)


@hide_private_fields
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class SweepResult:
    """What `sweep` returns: the fields of a `FitResult`, each with a leading axis of runs.

    A run is one training of a model. If the sweep varies the model, with a `ModelGrid`, then
    `params`, `state` and `train_state` are instead lists with one item per run.

    Args:
        params: Each run's params, as arrays of shape `(runs, ...)`: the best if `patience` was
            given, and otherwise the last.
        state: The running statistics that belong to `params`.
        history: A dict of metrics of shape `(runs, epochs)`, which are NaN once a run has stopped
            or failed.
        best_epoch: Each run's best epoch. It is negative if this sweep continued an earlier one,
            and the run never beat its best from that sweep.
        epochs_run: The number of epochs that each run completed.
        train_state: The `TrainState` after the last step. Pass it as `params` to continue the
            sweep.
        settings: For each name in the grid, its value in each run, as an array of shape `(runs,)`.
        failed: Whether each run met a non-finite loss or update, and stopped at its last finite
            step.
        fold_of_row: If the sweep was given `folds`, the fold in which each row (example) is held
            out. Run `i` is validated on fold `i % folds`.
        skipped: The number of steps that the optimizer skipped in each run.

    >>> import jaxnn
    >>> key, model = jax.random.key(0), jaxnn.Dense(2, 2)
    >>> x, y = np.array([[1.0, 0.0], [0.0, 1.0], [2.0, 0.0], [0.0, 2.0]]), np.array([0, 1, 0, 1])
    >>> grid = {"learning_rate": [0.1, 1.0]}
    >>> result = jaxnn.sweep(model, x, y, make_optimizer=optax.sgd, grid=grid, key=key, epochs=3)
    >>> result.params["weight"].shape, result.history["loss"].shape
    ((2, 2, 2), (2, 3))
    >>> model, best = result.run(result.history["loss"][:, -1].argmin())
    >>> print(best.history["loss"].round(2))
    [2.72 1.02 0.35]
    """

    params: Params
    state: State
    history: dict[str, np.ndarray]
    best_epoch: np.ndarray
    epochs_run: np.ndarray
    train_state: PyTree
    settings: dict[str, np.ndarray]
    failed: np.ndarray
    _repeats: int  # The number of runs per setting: the repeats times the folds.
    _keeps_best: bool  # Whether `params` are from the best epoch rather than the last.
    fold_of_row: np.ndarray | None = None
    skipped: np.ndarray | MaybeNone = None
    _models: Sequence[Layer] = ()  # The model of each run.

    def _runs_by_setting(self) -> list[tuple[str, np.ndarray]]:
        """Returns each setting's title, and the indices of its runs that did not fail."""
        groups = []
        for runs in np.arange(len(self.failed)).reshape(-1, self._repeats):
            items = self.settings.items()
            title = ", ".join(f"{name}={_format_value(values[runs[0]])}" for name, values in items)
            groups.append((title, runs[~self.failed[runs]]))
        return groups

    def summary(self) -> str:
        """Prints and returns a table of each setting's mean metrics and 95% confidence intervals.

        Each run contributes the metrics of the epoch that its `params` come from. Failed runs are
        counted but excluded. A setting with one run has no interval. Folds share training data, so
        an interval across folds is only approximate.
        """
        print(text := repr(self))
        return text

    def __repr__(self) -> str:
        table = self._table()
        return text_tables.as_text(table, left=len(table[0]))  # Left-aligns every column.

    def _repr_html_(self) -> str:
        return text_tables.as_html("SweepResult", self._table())

    def _table(self) -> text_tables.Table:
        epoch = self.best_epoch if self._keeps_best else self.epochs_run - 1
        names = [
            name for name, metrics in self.history.items() if metrics.ndim == 2 and metrics.size
        ]
        table = [["setting", "runs", "failed", *names]]
        for title, runs in self._runs_by_setting():
            row = [title or "all", str(self._repeats), str(self._repeats - len(runs))]
            for name in names:
                metrics = self.history[name][runs, np.maximum(epoch[runs], 0)]
                mean, margin = mean_and_margin(np.where(epoch[runs] < 0, np.nan, metrics))
                row.append(f"{mean:.4g}" + (f" ± {margin:.2g}" if len(runs) > 1 else ""))
            table.append(row)
        return table

    def run(self, i: int | np.integer | Array) -> tuple[Layer | Any, FitResult]:
        """Returns the model of run `i`, and the result that `fit` would have returned for it.

        The model is a `Layer`, unless the sweep was given a plain function.
        """
        i = self._check_index(i)
        trees = self.params, self.state, self.train_state
        is_list = isinstance(self.train_state, list)
        params, state, train_state = (
            tree[i] if is_list else jax.tree.map(lambda a: a[i], tree) for tree in trees
        )
        best, count = int(self.best_epoch[i]), int(self.epochs_run[i])
        history = {name: metrics[i, :count] for name, metrics in self.history.items()}
        model, skipped = self._models[i], 0 if self.skipped is None else int(self.skipped[i])
        result = FitResult(
            params, state, history, best if best >= 0 else None, count, train_state, skipped
        )
        return model.function if isinstance(model, FunctionModel) else model, result

    def ensemble(
        self, runs: Iterable[int | np.integer | Array] | None = None
    ) -> tuple[Layer, Params, State]:
        """Returns `(model, params, state)` for a model that averages the outputs of several runs.

        The model is an `Ensemble`, or a `Parallel` with `merge="mean"` if the runs' models differ.

        Args:
            runs: The indices of the runs, or None for all. A repeated index counts repeatedly.
                Failed runs are excluded.

        >>> import jaxnn
        >>> key, model = jax.random.key(0), jaxnn.Dense(2, 2)
        >>> x = np.array([[1.0, 0.0], [0.0, 1.0], [2.0, 0.0], [0.0, 2.0]])
        >>> y = np.array([0, 1, 0, 1])
        >>> grid = {"learning_rate": [0.1, 1.0]}
        >>> options = dict(make_optimizer=optax.sgd, grid=grid, key=key, epochs=3)
        >>> ensemble, params, state = jaxnn.sweep(model, x, y, **options).ensemble()
        >>> ensemble.apply(params, x, state=state).shape
        (4, 2)
        """
        indices = map(self._check_index, range(len(self.failed)) if runs is None else runs)
        chosen = [i for i in indices if not self.failed[i]]
        if not chosen:
            raise ValueError("an ensemble needs at least one run that has not failed.")
        models = [self._models[i] for i in chosen]
        if not isinstance(self.train_state, list):
            trees = select_runs([(self.params, self.state)], np.array(chosen))
            return Ensemble(models[0], len(chosen)), trees[0], trees[1]
        params, state = ([tree[i] for i in chosen] for tree in (self.params, self.state))
        if len(set(models)) > 1:
            return Parallel(models, merge="mean"), params, state
        return Ensemble(models[0], len(chosen)), stack_trees(params), stack_trees(state)

    def _check_index(self, i: int | np.integer | Array) -> int:
        """Returns `i` as a non-negative index, or raises if there is no such run."""
        count = len(self.failed)
        # `checks.integer` only checks the type here, so its minimum excludes nothing.
        if not -count <= checks.integer("a run's number", i, minimum=-(2**63)) < count:
            raise IndexError(f"the sweep has runs 0 to {count - 1}, but got {i}.")
        return int(i) % count


def _format_value(value: object) -> str:
    return f"{value:g}" if isinstance(value, float) else str(value)


def stack_trees(trees: Sequence[PyTree]) -> PyTree:
    """Stacks pytrees of the same structure along a new leading axis."""
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *trees)


def select_runs(trees: Sequence[PyTree], runs: np.ndarray) -> PyTree:
    """Concatenates pytrees along their axis of runs, and selects the indices `runs`.

    The work is done on the host, so that nothing is compiled.
    """

    def pick(*leaves: AnyArray) -> AnyArray:
        like, arrays = leaves[0], list(map(key_bits, leaves))  # NumPy cannot hold random keys.
        rows = np.concatenate(list(map(devices.to_host, arrays)))[runs]
        # An array that is sharded along an axis other than the runs keeps its sharding.
        is_sharded = any(getattr(getattr(arrays[0], "sharding", None), "spec", ())[1:])
        rows = devices.put(rows, arrays[0].sharding) if is_sharded else jax.device_put(rows)
        if is_key(like):
            return jax.random.wrap_key_data(rows, impl=jax.random.key_impl(like))
        return rows

    return jax.tree.map(pick, *trees)
