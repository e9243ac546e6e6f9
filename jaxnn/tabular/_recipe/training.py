"""Which networks train on a table and for how long, and how they become one model."""

import concurrent.futures
import math
import threading
import time
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np

from jaxnn._core import checks
from jaxnn._core.types import Array, ArrayLike, Json, Params, State
from jaxnn._data.scaling import fit_scaler, standardize
from jaxnn._files.models import SavedModel
from jaxnn._layers.columns import Blend
from jaxnn._layers.containers import Sequential
from jaxnn._layers.dense import Dense
from jaxnn._layers.stacked import Ensemble
from jaxnn._training.progress_bar import bar as progress_bar
from jaxnn.tabular._reader.features import Coded, Table, coded
from jaxnn.tabular._recipe import selection
from jaxnn.tabular._recipe.encoding import encode
from jaxnn.tabular._recipe.families import Choices, plan
from jaxnn.tabular._recipe.members import Candidate, Family, Problem, candidates

_FOLDS = 5


class Labelled(NamedTuple):
    """The rows that count."""

    features: Coded
    y: np.ndarray
    weights: np.ndarray


def labelled(table: Table, weights: ArrayLike | None = None) -> Labelled:
    if not isinstance(table, Table):
        raise TypeError(f"table must come from read_table, but got a {type(table).__name__}.")
    if table.y is None:
        raise ValueError("the table has no label column. Read it with one, through label=.")
    features, y = coded(table), np.asarray(table.y)
    count = len(features.values)
    checks.shape("the table's y", y.shape, (count,) if table.classes else (count, 1))
    given = np.ones(count) if weights is None else np.asarray(weights, float)
    checks.shape("weights", given.shape, (count,))
    if (bad := ~((given >= 0) & (given < np.inf))).any():
        raise ValueError(f"weights[{bad.argmax()}] must be finite and at least 0.")
    if not (live := given > 0).any():
        raise ValueError("all weights are zero, so no row is left.")
    if not live.all():
        features, y, given = Coded(features.values[live], table.schema), y[live], given[live]
    if not (np.isin(y, range(len(table.classes))) if table.classes else np.isfinite(y)).all():
        raise ValueError("the table's y has a label that is not finite, or is none of its classes.")
    return Labelled(features, y.astype(np.int32 if table.classes else float), given / given.max())


def train(
    table: Table, rows: Labelled, key: Array, choices: Choices, progress: bool | None
) -> SavedModel:
    deadline = time.monotonic() + 0.85 * (choices.seconds or math.inf)
    if table.classes and len(np.unique(rows.y)) < 2:
        raise ValueError(
            f"every row has the one class {table.classes[rows.y[0]]!r}, and a classifier needs "
            "two. Set the option label to the right column."
        )
    if len(rows.y) < _FOLDS:
        raise ValueError(f"training needs at least {_FOLDS} rows, but got {len(rows.y)}.")
    units = None if table.classes else fit_scaler(rows.y)
    problem = _problem(rows, units, len(table.classes or ()), checks.random_key(key))
    found = _trained(problem, plan(problem, choices), deadline, progress)
    if not found:
        raise FloatingPointError("every network diverged. Lower the option learning_rate.")
    shares = selection.shares(found, problem)
    chosen = [(own, float(share)) for own, share in zip(found, shares, strict=True) if share]
    blend, params, state = _blended(chosen, problem)
    layers, params, state = [problem.encoding.columns, blend], [{}, params], [{}, state]
    if units is not None:  # In float64, which `tabular.predict` keeps.
        scale = units["scale"] * (np.ptp(rows.y) > 0)
        layers, state = [*layers, Dense(1, 1)], [*state, {}]
        params.append({"weight": scale[None], "bias": units["mean"]})
    figures = selection.out_of_fold(found, problem, rows.y, units)
    metadata = {
        "training_rows": len(rows.y),
        "held_out_rows": len(rows.y),
        "held_out_loss": figures["loss"],
        "epochs": max(own.epochs for own, _ in chosen),
        "members": [_described(*own) for own in chosen],
        "history": max(chosen, key=lambda own: own[1])[0].curves,
        "out_of_fold": figures,
    }
    scaler = problem.encoding.scaler
    return SavedModel(Sequential(layers), params, state, table.schema, scaler, metadata)


def _problem(rows: Labelled, units: Json, classes: int, key: Array) -> Problem:
    encoding, extra = encode(rows.features), -len(rows.y) % (8 * _FOLDS)

    def filled(array: np.ndarray) -> np.ndarray:
        return np.pad(array, [(0, extra)] + [(0, 0)] * (array.ndim - 1))

    y = rows.y if units is None else standardize(units, rows.y).astype(np.float32)
    weights = rows.weights > 0 if np.ptp(rows.weights) == 0 else rows.weights
    encoding = encoding._replace(x=filled(encoding.x))
    return Problem(encoding, filled(y), filled(weights), classes, _FOLDS, key)


def _trained(
    problem: Problem, families: Sequence[Family], deadline: float, progress: bool | None
) -> list[Candidate]:
    """Two families train at a time, since one small network does not keep two cores busy."""
    total, ended = sum(sum(family.cycles) for family in families), threading.Event()
    bar = progress_bar(progress, total=total, unit="epoch", leave=False)

    def goes_on(epochs: int = 1) -> bool:
        bar.update(epochs)
        return time.monotonic() < deadline and not ended.is_set()

    def one(family: Family) -> list[Candidate]:
        found, best = list[Candidate](), math.inf
        may_start = goes_on(0) or family is families[0]
        for new in candidates(problem, family, goes_on) if may_start else ():
            found += new
            loss = min((selection.loss(own.fit, problem) for own in new), default=math.inf)
            if not goes_on(0) or loss > 1.02 * best:  # Longer training would only overfit.
                break
            best = min(best, loss)
        bar.update(sum(family.cycles) - (found[-1].epochs if found else 0))
        return found

    pool = concurrent.futures.ThreadPoolExecutor(2)
    with bar:
        try:
            return [own for found in pool.map(one, families) for own in found]
        finally:  # After an interrupt, a thread ends with its epoch.
            ended.set()
            pool.shutdown(wait=False, cancel_futures=True)


def _blended(
    chosen: Sequence[tuple[Candidate, float]], problem: Problem
) -> tuple[Blend, Params, State]:
    """Each candidate brings the network of every fold."""
    ensembles, weights, params, state = [], [], [], []
    for model in dict.fromkeys(own.model for own, _ in chosen):
        alike, shares = zip(*(pair for pair in chosen if pair[0].model == model), strict=True)
        count = len(alike) * problem.folds
        ensembles.append(Ensemble(model, count))
        weights.append(tuple(np.repeat(np.array(shares) / problem.folds, problem.folds).tolist()))
        params.append(jax.tree.map(lambda *a: np.concatenate(a), *(own.params for own in alike)))
        state.append(jax.tree.map(lambda a, n=count: np.stack([a] * n), alike[0].state))
    return Blend(ensembles, tuple(weights), bool(problem.classes)), params, state


def _described(member: Candidate, share: float) -> Json:
    widths = [layer.out_features for layer in member.model.layers if isinstance(layer, Dense)]
    return {"hidden": widths[:-1], "epochs": member.epochs, "share": share}
