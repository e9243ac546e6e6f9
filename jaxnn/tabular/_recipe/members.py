"""Trains one architecture under several settings on every fold, in ever longer cycles.

Each cycle ends at a learning rate of 0, and its params are a candidate for the ensemble. So no run
stops early by its own fold, which would flatter its out-of-fold predictions.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxnn._core.types import Array, Optimizer, Params, PyTree, State
from jaxnn._evaluation.predict import predict
from jaxnn._model.structure import abstract_params
from jaxnn._training.options import StopTraining
from jaxnn._training.state import TrainState, init_train_state
from jaxnn._training.sweep import sweep
from jaxnn._training.sweep_result import SweepResult
from jaxnn.layers._activation import Activation
from jaxnn.layers._containers import Sequential
from jaxnn.layers._dense import Dense
from jaxnn.losses._functions import softmax_cross_entropy, squared_error
from jaxnn.tabular._layers import TableFeatures
from jaxnn.tabular._recipe.encoding import Encoding
from jaxnn.tabular._recipe.figures import logs
from jaxnn.tabular._recipe.folds import RUNS, UNSCORED, Folds

_GAIN_RATE = 4.0
MANY_CLASSES = 500
GoesOn = Callable[[float], bool]  # It is told of so many more epochs, and says if there is time.


class Family(NamedTuple):
    hidden: tuple[int, ...]
    bins: int
    waves: int
    rate: float
    batch: int
    cycles: tuple[int, ...]  # The epochs of each.
    members: tuple[tuple[float, float], ...]  # Each one's weight decay, and its waves' frequency.


class View(NamedTuple):
    """The data as one run gets it. In time order, each is scaled by its own past."""

    encoding: Encoding
    # The run's outputs times the first, plus the second, are in the units of the problem's `y`.
    scale: float = 1.0
    shift: float = 0.0


class Problem(NamedTuple):
    """Rows of weight 0 make the folds equal in size, so that they share one compiled loop."""

    views: tuple[View, ...]  # One for each run.
    y: np.ndarray
    weights: np.ndarray
    classes: int  # 0 for regression.
    folds: Folds
    key: Array

    @property
    def encoding(self) -> Encoding:
        """That of the saved model."""
        return self.views[-1].encoding

    def labels_for(self, run: int) -> np.ndarray:
        view = self.views[run]
        return self.y if self.classes else (self.y - view.shift) / view.scale

    @property
    def rows_of_a_run(self) -> int:
        """Those that it steps through in an epoch, of any weight."""
        return len(self.y) if self.folds.in_time else len(self.y) // RUNS * (RUNS - 1)

    @property
    def scored_weights(self) -> np.ndarray:
        of_row = self.folds.of_row
        return self.weights if of_row is None else self.weights * (of_row != UNSCORED)


class Candidate(NamedTuple):
    model: Sequential
    params: Params  # Both have a leading axis of folds.
    state: State
    epochs: int
    fold_of_row: np.ndarray
    fit: np.ndarray  # Out of fold: the probability of each row's class, or each row's error.
    curves: dict[str, list[float]]

    def outputs(self, problem: Problem, rows: np.ndarray, fold: int) -> np.ndarray:
        params, state = jax.tree.map(lambda a: a[fold], (self.params, self.state))
        encoding, scale, shift = problem.views[fold]
        found = np.asarray(predict(self.model, params, encoding.x[rows], state=state))
        return found if found.shape[1] > MANY_CLASSES else found.astype(float) * scale + shift


def fold_pieces(problem: Problem, fold_of_row: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Each fold's row numbers, in pieces of one size whose outputs take a few megabytes."""
    for fold in range(fold_of_row.max() + 1):
        rows = np.flatnonzero(fold_of_row == fold)
        count = -(-len(rows) * max(1, problem.classes) // 2**21)
        yield from ((fold, piece) for piece in np.resize(rows, (count, -(-len(rows) // count))))


def _optimizer(rate: Array, decay: Array, start: Array, steps: Array) -> Optimizer:
    """AdamW for a cycle of `steps` steps from step `start`."""

    def schedule(step: Array) -> Array:
        done = (step - start + 0.5) / steps
        return -rate * jnp.minimum(done / 0.15, (1 - done) / 0.85)

    def scaled(updates: Params, params: Params) -> Params:
        first, *others = updates
        first = first | {"gain": _GAIN_RATE * first["gain"]}
        first["gain"] += decay * (1 + params[0]["gain"])
        first["table"] += decay * params[0]["table"]
        pairs = zip(others, params[1:], strict=True)
        return [first, *(u and u | {"weight": u["weight"] + decay * p["weight"]} for u, p in pairs)]

    parts = optax.scale_by_adam(b2=0.95), optax.stateless(scaled), optax.scale_by_schedule(schedule)
    return optax.chain(*parts)


def architecture(first: TableFeatures, hidden: tuple[int, ...], outputs: int) -> Sequential:
    sizes = itertools.pairwise([first.width, *hidden, outputs])
    layers = itertools.chain(*((Dense(*widths), Activation("relu")) for widths in sizes))
    return Sequential([first, *layers][:-1])


def _drawn(problem: Problem, model: Sequential, frequency: float, run: int, seed: PyTree) -> Params:
    """A run's first params. NumPy draws them, since JAX would first compile for a second."""
    random = np.random.default_rng(seed)
    first, *others = jax.tree.map(lambda a: np.zeros(a.shape), abstract_params(model))
    first["frequency"] = frequency * random.standard_normal(first["frequency"].shape)
    first["phase"] = random.random(first["phase"].shape)
    # The last layer starts at zero, unless it alone could tell the embeddings which way to move.
    is_stuck = len(others) == 1 and first["table"].size
    for dense in filter(None, others if is_stuck else others[:-1]):
        dense["weight"] = (
            random.standard_normal(dense["weight"].shape) / len(dense["weight"]) ** 0.5
        )
    if problem.classes:
        known = problem.views[run].encoding.known
        weights = problem.weights if known is None else problem.weights * known
        counts = np.bincount(problem.y, weights, problem.classes)
        others[-1]["bias"] = np.log(counts / counts.sum() + 1 / len(problem.y))
    return jax.tree.map(np.float32, [first, *others])


@functools.partial(jax.jit, static_argnums=0)
def _fresh(model: Sequential, params: Params, state: State, key: Array) -> TrainState:
    optimizer = _optimizer(*jnp.ones(4))
    return jax.vmap(
        lambda params, state: init_train_state(model, params, optimizer, key=key, state=state)
    )(params, state)


class _Cycle(NamedTuple):
    """The runs of a family's members after a cycle, by member and then by fold."""

    train_state: TrainState
    params: Params
    failed: np.ndarray
    fold_of_row: np.ndarray
    curves: dict[str, np.ndarray]  # Of shape (epochs, members).


_Sweep = Callable[..., SweepResult]  # `sweep`, with all but the data, params and folds.
_CURVES = "loss", "val_loss"


def _on_folds(train: _Sweep, now: TrainState, problem: Problem, goes_on: GoesOn) -> _Cycle:
    figures = []

    def report(_: int, new: dict[str, np.ndarray]) -> None:
        figures.append(new)
        if not goes_on(1):
            raise StopTraining

    folds = RUNS if problem.folds.of_row is None else problem.folds.of_row
    data = problem.encoding.x, problem.y
    result = train(*data, params=now, weights=problem.weights, folds=folds, on_report=report)
    curves = {
        name: np.array([of_epoch[name].reshape(-1, RUNS).mean(axis=1) for of_epoch in figures])
        for name in _CURVES
    }
    assert result.fold_of_row is not None
    return _Cycle(result.train_state, result.params, result.failed, result.fold_of_row, curves)


def _in_time(train: _Sweep, now: TrainState, problem: Problem, goes_on: GoesOn) -> _Cycle | None:
    """One run after the other, with a weight of 0 for its future. None: the time ran out."""
    of_row, trains_on, results = problem.folds.of_row, problem.folds.trains_on, []
    assert of_row is not None and trains_on is not None
    longest, is_first = np.bincount(of_row + 1)[1:].max(), not np.asarray(now.step).any()
    was_cut = []

    def report(*_: object) -> None:
        if not goes_on(1 / RUNS) and not is_first:  # Each run must finish one cycle at least.
            was_cut.append(True)
            raise StopTraining

    for run in range(RUNS):
        held = np.resize(np.flatnonzero(of_row == min(run, RUNS - 2)), longest)
        x, y = problem.views[run].encoding.x, problem.labels_for(run)
        results.append(
            train(
                x,
                y,
                params=jax.tree.map(lambda a, run=run: a[run::RUNS], now),
                weights=problem.weights * trains_on[run],
                validation=(x[held], y[held], problem.weights[held]),
                on_report=report,
            )
        )
        if was_cut:
            return None

    def by_member(*arrays: Array) -> Array:
        return jnp.stack(arrays, axis=1).reshape(len(arrays[0]) * RUNS, *arrays[0].shape[1:])

    joined = jax.tree.map(
        by_member, *((result.train_state, result.params, result.failed) for result in results)
    )
    curves = {
        name: np.mean([result.history[name].T for result in results[:-1]], axis=0)
        for name in _CURVES
    }
    return _Cycle(joined[0], joined[1], np.asarray(joined[2]), of_row, curves)


def candidates(problem: Problem, family: Family, goes_on: GoesOn) -> Iterator[list[Candidate]]:
    """Each cycle's candidates."""
    first = problem.encoding.layer(family.bins, family.waves)
    model = architecture(first, family.hidden, problem.classes or 1)
    others: State = [{} for _ in model.layers[1:]]
    states = [[view.encoding.bins(family.bins), *others] for view in problem.views]
    seed = np.asarray(jax.random.key_data(problem.key)).tolist()
    runs = enumerate(frequency for _, frequency in family.members for _ in range(RUNS))
    drawn = [_drawn(problem, model, each, i % RUNS, [*seed, i, family.bins]) for i, each in runs]
    now = _fresh(model, _stacked(drawn), _stacked(states * len(family.members)), problem.key)
    state = _stacked(states)
    steps = math.ceil(problem.rows_of_a_run / family.batch)
    curves = dict.fromkeys(_CURVES, np.zeros((0, len(family.members))))
    for epochs in family.cycles:
        start = len(curves["loss"]) * steps
        grid: PyTree = {"rate": [family.rate], "start": [start], "steps": [epochs * steps]}
        train = functools.partial(
            sweep,
            model,
            key=problem.key,
            epochs=epochs,
            make_optimizer=_optimizer,
            grid={"decay": [decay for decay, _ in family.members], **grid},
            batch_size=family.batch,
            loss=softmax_cross_entropy if problem.classes else squared_error,
            metrics=(),
            progress=False,
        )
        run_cycle = _in_time if problem.folds.in_time else _on_folds
        if not (cycle := run_cycle(train, now, problem, goes_on)):
            return
        now = cycle.train_state
        curves = {name: np.vstack([curve, cycle.curves[name]]) for name, curve in curves.items()}
        sound = np.flatnonzero(~cycle.failed.reshape(-1, RUNS).any(axis=1)).tolist()
        yield [_candidate(problem, model, state, cycle._replace(curves=curves), i) for i in sound]


def _stacked(trees: list[PyTree]) -> PyTree:
    return jax.tree.map(lambda *arrays: np.stack(arrays), *trees)


def _candidate(
    problem: Problem, model: Sequential, state: State, cycle: _Cycle, member: int
) -> Candidate:
    params = jax.tree.map(
        lambda a: np.asarray(a)[member * RUNS : (member + 1) * RUNS], cycle.params
    )
    history = {name: curve[:, member].tolist() for name, curve in cycle.curves.items()}
    fit = np.ones(len(problem.y))
    new = Candidate(model, params, state, len(history["loss"]), cycle.fold_of_row, fit, history)
    for fold, rows in fold_pieces(problem, cycle.fold_of_row):
        y, outputs = problem.y[rows], new.outputs(problem, rows, fold)
        fit[rows] = (
            np.exp(logs(outputs)[np.arange(len(y)), y]) if problem.classes else (outputs - y)[:, 0]
        )
    return new
