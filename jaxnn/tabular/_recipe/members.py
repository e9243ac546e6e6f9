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
from jaxnn._layers.activations import Activation
from jaxnn._layers.columns import TableFeatures
from jaxnn._layers.containers import Sequential
from jaxnn._layers.dense import Dense
from jaxnn._layers.structure import params_outline
from jaxnn._losses.functions import softmax_cross_entropy, squared_error
from jaxnn._scoring.arrays import predict
from jaxnn._training.options import StopTraining
from jaxnn._training.state import TrainState, init_train_state
from jaxnn._training.sweep import sweep
from jaxnn.tabular._recipe.encoding import Encoding
from jaxnn.tabular._recipe.figures import logs

_GAIN_RATE = 4.0
MANY_CLASSES = 500


class Family(NamedTuple):
    hidden: tuple[int, ...]
    bins: int
    waves: int
    rate: float
    batch: int
    cycles: tuple[int, ...]  # The epochs of each.
    members: tuple[tuple[float, float], ...]  # Each one's weight decay, and its waves' frequency.


class Problem(NamedTuple):
    """Rows of weight 0 make the folds equal in size, so that they share one compiled loop."""

    encoding: Encoding
    y: np.ndarray
    weights: np.ndarray
    classes: int  # 0 for regression.
    folds: int
    key: Array


class Candidate(NamedTuple):
    model: Sequential
    params: Params  # With a leading axis of folds.
    state: State
    epochs: int
    fold_of_row: np.ndarray
    fit: np.ndarray  # Out of fold: the probability of each row's class, or each row's error.
    curves: dict[str, list[float]]

    def outputs(self, x: np.ndarray, fold: int) -> np.ndarray:
        params = jax.tree.map(lambda a: a[fold], self.params)
        found = np.asarray(predict(self.model, params, x, state=self.state))
        return found if found.shape[1] > MANY_CLASSES else found.astype(float)


def fold_pieces(problem: Problem, fold_of_row: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Each fold's row numbers, in pieces of one size whose outputs take a few megabytes."""
    for fold in range(problem.folds):
        rows = np.flatnonzero(fold_of_row == fold)
        count = -(-len(rows) * max(1, problem.classes) // 2**21)
        yield from ((fold, own) for own in np.resize(rows, (count, -(-len(rows) // count))))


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
    layers = itertools.chain(*((Dense(*own), Activation("relu")) for own in sizes))
    return Sequential([first, *layers][:-1])


def _drawn(problem: Problem, model: Sequential, frequency: float, seed: PyTree) -> Params:
    """A run's first params. NumPy draws them, since JAX would first compile for a second."""
    random = np.random.default_rng(seed)
    first, *others = jax.tree.map(lambda a: np.zeros(a.shape), params_outline(model))
    first["frequency"] = frequency * random.standard_normal(first["frequency"].shape)
    first["phase"] = random.random(first["phase"].shape)
    # The last layer starts at zero, unless it alone could tell the embeddings which way to move.
    is_stuck = len(others) == 1 and first["table"].size
    for own in filter(None, others if is_stuck else others[:-1]):
        own["weight"] = random.standard_normal(own["weight"].shape) / len(own["weight"]) ** 0.5
    if problem.classes:
        counts = np.bincount(problem.y, problem.weights, problem.classes)
        others[-1]["bias"] = np.log(counts / counts.sum() + 1 / len(problem.y))
    return jax.tree.map(np.float32, [first, *others])


@functools.partial(jax.jit, static_argnums=0)
def _fresh(model: Sequential, params: Params, state: State, key: Array) -> TrainState:
    optimizer = _optimizer(*jnp.ones(4))
    return jax.vmap(lambda own: init_train_state(model, own, optimizer, key=key, state=state))(
        params
    )


def candidates(
    problem: Problem, family: Family, on_epoch: Callable[[], bool]
) -> Iterator[list[Candidate]]:
    """Each cycle's candidates. `on_epoch` tells whether to go on."""
    first = problem.encoding.layer(family.bins, family.waves)
    model = architecture(first, family.hidden, problem.classes or 1)
    state: State = [problem.encoding.bins(family.bins), *({} for _ in model.layers[1:])]
    x, folds = problem.encoding.x, problem.folds
    seed = np.asarray(jax.random.key_data(problem.key)).tolist()
    runs = enumerate(own for _, own in family.members for _ in range(folds))
    drawn = [_drawn(problem, model, own, [*seed, i, family.bins]) for i, own in runs]
    now = _fresh(model, jax.tree.map(lambda *own: np.stack(own), *drawn), state, problem.key)
    steps, done = math.ceil(len(x) // folds * (folds - 1) / family.batch), 0
    curves: dict[str, list[np.ndarray]] = {"loss": [], "val_loss": []}

    def report(_: int, figures: dict[str, np.ndarray]) -> None:
        for name, own in curves.items():
            own.append(figures[name].reshape(-1, folds).mean(axis=1))
        if not on_epoch():
            raise StopTraining

    for epochs in family.cycles:
        grid: PyTree = {"rate": [family.rate], "start": [done * steps], "steps": [epochs * steps]}
        result = sweep(
            model,
            x,
            problem.y,
            key=problem.key,
            epochs=epochs,
            make_optimizer=_optimizer,
            grid={"decay": [decay for decay, _ in family.members], **grid},
            params=now,
            batch_size=family.batch,
            weights=problem.weights,
            loss=softmax_cross_entropy if problem.classes else squared_error,
            metrics=(),
            folds=folds,
            progress=False,
            on_report=report,
        )
        now, done, found = result.train_state, len(curves["loss"]), []
        params = jax.tree.map(
            lambda a: np.asarray(a).reshape(len(family.members), folds, *a.shape[1:]), result.params
        )
        for i in np.flatnonzero(~result.failed.reshape(-1, folds).any(axis=1)):
            assert result.fold_of_row is not None
            history = {name: [float(row[i]) for row in own] for name, own in curves.items()}
            own = jax.tree.map(lambda a, i=i: a[i], params)
            new = Candidate(model, own, state, done, result.fold_of_row, np.empty(len(x)), history)
            for fold, rows in fold_pieces(problem, new.fold_of_row):
                y, outputs = problem.y[rows], new.outputs(x[rows], fold)
                new.fit[rows] = (
                    np.exp(logs(outputs)[np.arange(len(y)), y])
                    if problem.classes
                    else (outputs - y)[:, 0]
                )
            found.append(new)
        yield found
