"""Which networks train on a table and for how long, and how they become one model."""

import concurrent.futures
import math
import threading
import time
from collections.abc import Sequence

import jax
import numpy as np

from jaxnn._core import checks
from jaxnn._core.types import Array, Json, Params, State
from jaxnn._data.scaling import fit_scaler, standardize
from jaxnn._files.models import SavedModel
from jaxnn._training.progress_bar import bar as progress_bar
from jaxnn.layers._activation import Activation
from jaxnn.layers._containers import Sequential
from jaxnn.layers._dense import Dense
from jaxnn.layers._stacked import Ensemble
from jaxnn.tabular._layers import Blend
from jaxnn.tabular._reader.features import Table
from jaxnn.tabular._recipe import folds, intervals, ranges, selection
from jaxnn.tabular._recipe.dependence import with_dependence
from jaxnn.tabular._recipe.encoding import by_the_past, encode, trends
from jaxnn.tabular._recipe.families import Choices, plan
from jaxnn.tabular._recipe.figures import is_never_negative, predicted_against_true
from jaxnn.tabular._recipe.folds import RUNS
from jaxnn.tabular._recipe.members import Candidate, Family, Problem, View, candidates
from jaxnn.tabular._recipe.rows import Labelled


def examined(rows: Labelled, random_folds: bool) -> Labelled:
    """The rows as they train: with no marks for missing, and with any groups or drift found."""
    ranges.refuse_marks(rows.features, rows.y)
    return rows if checks.flag("random_folds", random_folds) else with_dependence(rows)


def train(
    table: Table, rows: Labelled, key: Array, choices: Choices, progress: bool | None
) -> SavedModel:
    deadline = time.monotonic() + 0.85 * (choices.seconds or math.inf)
    if table.classes and len(np.unique(rows.y)) < 2:
        raise ValueError(
            f"every row has the one class {table.classes[rows.y[0]]!r}, and a classifier needs "
            "two. Set the option label to the right column."
        )
    if len(rows.y) < RUNS:
        raise ValueError(f"training needs at least {RUNS} rows, but got {len(rows.y)}.")
    units = None if table.classes else fit_scaler(rows.y)
    problem = _problem(rows, units, len(table.classes or ()), checks.random_key(key))
    families = plan(problem, choices)
    found, ran_out = _trained(problem, families, deadline, progress)
    if not found:
        raise FloatingPointError("every network diverged. Lower the option learning_rate.")
    shares = selection.shares(found, problem)
    chosen = [(member, float(share)) for member, share in zip(found, shares, strict=True) if share]
    blend, params, state = _blended(chosen, problem)
    layers, params, state = [problem.encoding.columns, blend], [{}, params], [{}, state]
    if units is not None:  # In float64, which `tabular.predict` keeps.
        scale = units["scale"] * (np.ptp(rows.y) > 0)
        layers, state = [*layers, Dense(1, 1)], [*state, {}]
        params.append({"weight": scale[None], "bias": units["mean"]})
        if is_never_negative(rows.y):
            layers, params, state = [*layers, Activation("relu")], [*params, {}], [*state, {}]
    metadata = {
        "training_rows": len(rows.y),
        "epochs": max(member.epochs for member, _ in chosen),
        "out_of_time": ran_out,
        "members": [_described(*pair) for pair in chosen],
        "history": max(chosen, key=lambda pair: pair[1])[0].curves,
        "ranges": ranges.of_training(rows.features, rows.y, trends(rows.features, rows.times)),
        **_held_out(found, problem, rows, units),
    }
    scaler = problem.encoding.scaler
    return SavedModel(Sequential(layers), params, state, table.schema, scaler, metadata)


def _held_out(found: Sequence[Candidate], problem: Problem, rows: Labelled, units: Json) -> Json:
    """The part of the metadata that comes from the out-of-fold predictions."""
    of_row = found[0].fold_of_row[: len(rows.y)]
    reported = np.flatnonzero(np.isin(of_row, problem.folds.reported_runs))
    scored, y = selection.out_of_fold(found, problem, units).only(reported), rows.y[reported]
    if units is not None and is_never_negative(rows.y):
        scored.error = np.maximum(scored.error, -y[:, 0])
    figures = scored.report(y, rows.weights[reported])
    metadata = {
        "held_out_rows": len(y),
        "held_out_loss": figures["loss"],
        "out_of_fold": figures,
        "folds": problem.folds.described(len(y)) | {"found": list(rows.found)},
    }
    if units is None:
        return metadata
    predicted, features = y[:, 0] + scored.error, rows.features.of_rows(reported)
    return metadata | {
        "intervals": intervals.calibrate(features, predicted, scored.error, of_row[reported]),
        "predicted_against_true": predicted_against_true(predicted, y[:, 0]),
    }


def _problem(rows: Labelled, units: Json, classes: int, key: Array) -> Problem:
    encoding = encode(rows.features)
    own_folds, extra = folds.evened(folds.make(key, rows.y, rows.groups, rows.times), len(rows.y))

    def filled(array: np.ndarray) -> np.ndarray:
        return np.pad(array, [(0, extra)] + [(0, 0)] * (array.ndim - 1))

    y = rows.y if units is None else standardize(units, rows.y).astype(np.float32)
    weights = rows.weights > 0 if np.ptp(rows.weights) == 0 else rows.weights
    encoding = encoding._replace(x=filled(encoding.x))
    views = (View(encoding),) * RUNS
    if own_folds.trains_on is not None:
        trending = trends(rows.features, rows.times)
        views = tuple(
            View(by_the_past(encoding, rows.features, known, trending), *_own_units(y, known))
            for known in own_folds.trains_on
        )
    return Problem(views, filled(y), filled(weights), classes, own_folds, key)


def _own_units(y: np.ndarray, known: np.ndarray) -> tuple[float, float]:
    if y.ndim == 1 or known.all():
        return 1.0, 0.0
    return float(y[known].std()) or 1.0, float(y[known].mean())


def _trained(
    problem: Problem, families: Sequence[Family], deadline: float, progress: bool | None
) -> tuple[list[Candidate], bool]:
    """The candidates, and whether the time ran out.

    Two families train at a time, since one small network does not keep two cores busy.
    """
    total, ended = sum(sum(family.cycles) for family in families), threading.Event()
    bar = progress_bar(progress, total=total, unit="epoch", leave=False)

    def goes_on(epochs: float) -> bool:
        bar.update(epochs)
        return time.monotonic() < deadline and not ended.is_set()

    def one(family: Family) -> list[Candidate]:
        found, best = list[Candidate](), math.inf
        may_start = goes_on(0) or family is families[0]
        for new in candidates(problem, family, goes_on) if may_start else ():
            found += new
            loss = min(
                (selection.loss(member.fit, problem, problem.scored_weights) for member in new),
                default=math.inf,
            )
            if not goes_on(0) or loss > 1.02 * best:  # Longer training would only overfit.
                break
            best = min(best, loss)
        bar.update(sum(family.cycles) - (found[-1].epochs if found else 0))
        return found

    pool = concurrent.futures.ThreadPoolExecutor(2)
    with bar:
        try:
            every = [member for found in pool.map(one, families) for member in found]
            return every, time.monotonic() >= deadline
        finally:  # After an interrupt, a thread ends with its epoch.
            ended.set()
            pool.shutdown(wait=False, cancel_futures=True)


def _blended(
    chosen: Sequence[tuple[Candidate, float]], problem: Problem
) -> tuple[Blend, Params, State]:
    """Each candidate brings the network of every run that is saved."""
    saved = problem.folds.saved_runs
    runs = saved.stop - saved.start
    ensembles, weights, params, state = [], [], [], []
    for model in dict.fromkeys(member.model for member, _ in chosen):
        alike, shares = zip(*(pair for pair in chosen if pair[0].model == model), strict=True)
        count = len(alike) * runs
        ensembles.append(Ensemble(model, count))
        weights.append(tuple(np.repeat(np.array(shares) / runs, runs).tolist()))
        arrays = ((member.params, member.state) for member in alike)
        joined = jax.tree.map(lambda *each: np.concatenate([a[saved] for a in each]), *arrays)
        params.append(joined[0])
        state.append(joined[1])
    return Blend(ensembles, tuple(weights), bool(problem.classes)), params, state


def _described(member: Candidate, share: float) -> Json:
    widths = [layer.out_features for layer in member.model.layers if isinstance(layer, Dense)]
    return {"hidden": widths[:-1], "epochs": member.epochs, "share": share}
