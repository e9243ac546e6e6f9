"""Trains a family of networks with cross-validation, to produce candidates for the ensemble.

A family is one architecture with several hyperparameter settings. One network is trained for each
setting and fold. `jaxnn.sweep` trains them all at once, with their arrays stacked on a leading axis
that is ordered by setting and then by fold.

Training runs in learning rate cycles of increasing length. Each cycle ends at a rate of 0, and its
final params become a candidate. This replaces early stopping on a fold's held-out rows, which would
make the out-of-fold predictions look better than they are.
"""

import functools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxnn._core.types import Array, Params, PyTree, State
from jaxnn._evaluation.predict import predict
from jaxnn._training.options import StopTraining
from jaxnn._training.state import TrainState, init_train_state
from jaxnn._training.sweep import sweep
from jaxnn._training.sweep_result import SweepResult
from jaxnn.layers._containers import Sequential
from jaxnn.losses._functions import softmax_cross_entropy, squared_error
from jaxnn.tabular._recipe.data import TrainingData, iter_held_out_rows
from jaxnn.tabular._recipe.families import MANY_CLASSES, Family
from jaxnn.tabular._recipe.folds import NUM_FOLDS
from jaxnn.tabular._recipe.metrics import log_softmax
from jaxnn.tabular._recipe.network import init_params, make_network, make_optimizer

# Takes the number of epochs finished since the last call, and returns whether there is time left.
ProgressCallback = Callable[[float], bool]
_RunSweep = Callable[..., SweepResult]  # `sweep`, with all but the data, params and folds bound.
_HISTORY_KEYS = "loss", "val_loss"


class Candidate(NamedTuple):
    """The networks of all folds, for one setting, at the end of one learning rate cycle.

    Attributes:
        model: The architecture.
        params: The params, with a leading axis of folds.
        state: The input layer's quantile bins, with a leading axis of folds.
        epochs: The number of epochs trained.
        fold_of_row: The fold that held out each row.
        out_of_fold: For each row, the held-out probability of its true class, or for regression its
            residual. An ensemble's values are the weighted mean of its candidates' values.
        history: The training and validation loss of each epoch, averaged over the folds.
    """

    model: Sequential
    params: Params
    state: State
    epochs: int
    fold_of_row: np.ndarray
    out_of_fold: np.ndarray
    history: dict[str, list[float]]

    def predict(self, data: TrainingData, rows: np.ndarray, fold: int) -> np.ndarray:
        """Returns one fold's logits for these rows, or its predictions in the scale of `data.y`."""
        params, state = jax.tree.map(lambda a: a[fold], (self.params, self.state))
        encoding, scale, shift = data.scalings[fold]
        outputs = np.asarray(predict(self.model, params, encoding.x[rows], state=state))
        if outputs.shape[1] > MANY_CLASSES:  # Skip the cast to float64, to save memory.
            return outputs
        return outputs.astype(float) * scale + shift


class _CycleResult(NamedTuple):
    """All networks of a family after a cycle. The first three fields are stacked by network."""

    train_state: TrainState
    params: Params
    failed: np.ndarray  # Whether each network diverged.
    fold_of_row: np.ndarray
    history: dict[str, np.ndarray]  # Each has shape (epochs, settings).


def train_family(
    data: TrainingData, family: Family, on_progress: ProgressCallback
) -> Iterator[list[Candidate]]:
    """Yields, after each cycle, a candidate for every setting that did not diverge."""
    # `bins` and `waves` count the quantile bins and periodic features that encode each number.
    input_layer = data.encoding.make_input_layer(family.bins, family.waves)
    model = make_network(input_layer, family.hidden, data.num_classes or 1)
    empty_states: State = [{} for _ in model.layers[1:]]  # Only the input layer has a state.
    fold_states = [[s.encoding.fit_bins(family.bins), *empty_states] for s in data.scalings]
    key_data = np.asarray(jax.random.key_data(data.key)).tolist()
    params: list[Params] = []
    for setting in family.settings:
        for fold in range(NUM_FOLDS):
            seed = [*key_data, len(params), family.bins]  # `len(params)` numbers the networks.
            params.append(init_params(data, model, setting.frequency_scale, fold, seed))
    states = fold_states * len(family.settings)
    train_state = _init_train_states(model, _stack(params), _stack(states), data.key)
    state = _stack(fold_states)

    steps_per_epoch = math.ceil(data.rows_per_epoch / family.batch_size)
    history = dict.fromkeys(_HISTORY_KEYS, np.zeros((0, len(family.settings))))
    run_cycle = _run_time_ordered_cycle if data.folds.is_time_ordered else _run_cycle
    for epochs in family.cycle_epochs:
        grid: PyTree = {  # Values for the arguments of `make_optimizer`. `sweep` tries them all.
            "decay": [setting.weight_decay for setting in family.settings],
            "rate": [family.learning_rate],
            "start": [len(history["loss"]) * steps_per_epoch],
            "steps": [epochs * steps_per_epoch],
        }
        run_sweep = functools.partial(
            sweep,
            model,
            key=data.key,
            epochs=epochs,
            make_optimizer=make_optimizer,
            grid=grid,
            batch_size=family.batch_size,
            loss=softmax_cross_entropy if data.num_classes else squared_error,
            metrics=(),
            progress=False,
        )
        cycle = run_cycle(run_sweep, train_state, data, on_progress)
        if cycle is None:
            return
        train_state = cycle.train_state
        history = {name: np.vstack([past, cycle.history[name]]) for name, past in history.items()}
        cycle = cycle._replace(history=history)
        usable = np.flatnonzero(~cycle.failed.reshape(-1, NUM_FOLDS).any(axis=1)).tolist()
        yield [_make_candidate(data, model, state, cycle, index) for index in usable]


def _stack(trees: list[PyTree]) -> PyTree:
    return jax.tree.map(lambda *arrays: np.stack(arrays), *trees)


@functools.partial(jax.jit, static_argnums=0)
def _init_train_states(model: Sequential, params: Params, state: State, key: Array) -> TrainState:
    optimizer = make_optimizer(*jnp.ones(4))  # Its initial state does not depend on the arguments.
    return jax.vmap(
        lambda params, state: init_train_state(model, params, optimizer, key=key, state=state)
    )(params, state)


def _run_cycle(
    run_sweep: _RunSweep, train_state: TrainState, data: TrainingData, on_progress: ProgressCallback
) -> _CycleResult:
    """Trains all folds at once. If time runs out, the cycle ends early and still counts."""
    reports = []  # One per epoch, with each network's losses.

    def on_report(_: int, report: dict[str, np.ndarray]) -> None:
        reports.append(report)
        if not on_progress(1):
            raise StopTraining

    result = run_sweep(
        data.encoding.x,
        data.y,
        params=train_state,
        weights=data.weights,
        folds=NUM_FOLDS if data.folds.fold_of_row is None else data.folds.fold_of_row,
        on_report=on_report,
    )
    history = {
        name: np.array([report[name].reshape(-1, NUM_FOLDS).mean(axis=1) for report in reports])
        for name in _HISTORY_KEYS
    }
    fold_of_row = result.fold_of_row
    assert fold_of_row is not None
    return _CycleResult(result.train_state, result.params, result.failed, fold_of_row, history)


def _run_time_ordered_cycle(
    run_sweep: _RunSweep, train_state: TrainState, data: TrainingData, on_progress: ProgressCallback
) -> _CycleResult | None:
    """Trains one fold after another, each with weight 0 on its future rows.

    Returns None if time runs out. The first cycle always finishes, so that there is a candidate.
    """
    fold_of_row, train_masks = data.folds.fold_of_row, data.folds.train_masks
    assert fold_of_row is not None and train_masks is not None
    max_held_out = np.bincount(fold_of_row + 1)[1:].max()  # -1 marks rows that no fold holds out.
    is_first_cycle = not np.asarray(train_state.step).any()
    timed_out = False

    def on_report(*_: object) -> None:
        nonlocal timed_out
        if not on_progress(1 / NUM_FOLDS) and not is_first_cycle:
            timed_out = True
            raise StopTraining

    results = []
    for fold in range(NUM_FOLDS):
        # Held-out rows are repeated up to `max_held_out`, so that all folds share a compiled loop.
        # The last fold trains on all rows, so it borrows the previous fold's held-out rows.
        held_out = np.resize(np.flatnonzero(fold_of_row == min(fold, NUM_FOLDS - 2)), max_held_out)
        x, y = data.scalings[fold].encoding.x, data.get_targets(fold)
        results.append(
            run_sweep(
                x,
                y,
                params=jax.tree.map(lambda a, fold=fold: a[fold::NUM_FOLDS], train_state),
                weights=data.weights * train_masks[fold],
                validation=(x[held_out], y[held_out], data.weights[held_out]),
                on_report=on_report,
            )
        )
        if timed_out:
            return None

    def interleave(*by_fold: Array) -> Array:
        num_settings, *shape = by_fold[0].shape
        return jnp.stack(by_fold, axis=1).reshape(num_settings * NUM_FOLDS, *shape)

    new_train_state, params, failed = jax.tree.map(
        interleave, *((result.train_state, result.params, result.failed) for result in results)
    )
    history = {
        name: np.mean([result.history[name].T for result in results[:-1]], axis=0)
        for name in _HISTORY_KEYS
    }
    return _CycleResult(new_train_state, params, np.asarray(failed), fold_of_row, history)


def _make_candidate(
    data: TrainingData, model: Sequential, state: State, cycle: _CycleResult, setting_index: int
) -> Candidate:
    """Extracts the networks of one setting, and computes their out-of-fold predictions."""
    networks = slice(setting_index * NUM_FOLDS, (setting_index + 1) * NUM_FOLDS)
    params = jax.tree.map(lambda a: np.asarray(a)[networks], cycle.params)
    history = {name: losses[:, setting_index].tolist() for name, losses in cycle.history.items()}
    epochs = len(history["loss"])
    out_of_fold = np.ones(len(data.y))
    candidate = Candidate(model, params, state, epochs, cycle.fold_of_row, out_of_fold, history)
    for fold, rows in iter_held_out_rows(cycle.fold_of_row, data.num_classes):
        y, outputs = data.y[rows], candidate.predict(data, rows, fold)
        if data.num_classes:
            out_of_fold[rows] = np.exp(log_softmax(outputs)[np.arange(len(y)), y])
        else:
            out_of_fold[rows] = (outputs - y)[:, 0]
    return candidate
