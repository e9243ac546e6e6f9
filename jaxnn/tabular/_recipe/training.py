"""Runs the training recipe for a table: trains candidates, selects among them, and builds a model.

A family is one architecture with several hyperparameter settings. It trains in cycles of the
learning rate, and each cycle gives one candidate per setting, with one network per cross-validation
fold. The final model is a weighted mean of the candidates that work best together.
"""

import concurrent.futures
import math
import threading
import time
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np

from jaxnn._core import checks
from jaxnn._core.types import Array, Json, Params, State
from jaxnn._data.scaling import Scaler, fit_scaler
from jaxnn._files.models import SavedModel
from jaxnn._model.layer import Layer
from jaxnn._training.progress_bar import make_progress_bar
from jaxnn.layers._activation import Activation
from jaxnn.layers._containers import Sequential
from jaxnn.layers._dense import Dense
from jaxnn.layers._stacked import Ensemble
from jaxnn.tabular._layers import Blend
from jaxnn.tabular._reader.table import Table
from jaxnn.tabular._recipe import intervals, ranges, selection, sentinels
from jaxnn.tabular._recipe.candidates import Candidate, train_family
from jaxnn.tabular._recipe.data import TrainingData, make_training_data
from jaxnn.tabular._recipe.dependence import detect_dependence
from jaxnn.tabular._recipe.encoding import find_trends
from jaxnn.tabular._recipe.families import Family, TrainOptions, choose_families
from jaxnn.tabular._recipe.folds import NUM_FOLDS
from jaxnn.tabular._recipe.metrics import bin_by_prediction
from jaxnn.tabular._recipe.rows import LabelledRows


class _Member(NamedTuple):
    """A selected candidate, and its weight in the ensemble."""

    candidate: Candidate
    weight: float


def screen_rows(rows: LabelledRows, random_folds: bool) -> LabelledRows:
    """Rejects placeholders for missing values, such as -999, and looks for dependent rows.

    Unless `random_folds` is set, the result has any groups or time order that folds must respect.
    """
    sentinels.check_columns(rows.features, rows.y)
    return rows if checks.flag("random_folds", random_folds) else detect_dependence(rows)


def train_ensemble(
    table: Table, rows: LabelledRows, key: Array, options: TrainOptions, progress: bool | None
) -> SavedModel:
    """Trains on `rows`, and returns the model with the table's schema and its own metadata."""
    # Part of the time limit is reserved for selection and scoring.
    deadline = time.monotonic() + 0.85 * (options.seconds or math.inf)
    if table.classes and len(np.unique(rows.y)) < 2:
        raise ValueError(
            f"every row has the one class {table.classes[rows.y[0]]!r}, and a classifier needs "
            "two. Set the option label to the right column."
        )
    if len(rows.y) < NUM_FOLDS:
        raise ValueError(f"training needs at least {NUM_FOLDS} rows, but got {len(rows.y)}.")
    label_scaler = None if table.classes else fit_scaler(rows.y)
    data = make_training_data(rows, label_scaler, len(table.classes or ()), checks.random_key(key))
    families = choose_families(data, options)
    candidates, timed_out = _train_families(data, families, deadline, progress)
    if not candidates:
        raise FloatingPointError("every network diverged. Lower the option learning_rate.")
    weights = selection.select_ensemble(candidates, data, data.validation_weights)
    members = [_Member(c, float(w)) for c, w in zip(candidates, weights, strict=True) if w]

    model, params, state = _build_model(members, data, rows.y, label_scaler)
    trends = find_trends(rows.features, rows.times)  # The columns that are monotonic in time.
    metadata = {
        "training_rows": len(rows.y),
        "epochs": max(member.candidate.epochs for member in members),
        "out_of_time": timed_out,  # Whether the time limit ended the training.
        "members": [_describe_member(member) for member in members],
        "history": max(members, key=lambda member: member.weight).candidate.history,
        # The ranges of the columns and of the label in the training data.
        "ranges": ranges.record_ranges(rows.features, rows.y, trends),
        **_make_out_of_fold_metadata(candidates, data, rows, label_scaler),
    }
    return SavedModel(model, params, state, table.schema, data.encoding.scaler, metadata)


def _train_families(
    data: TrainingData, families: Sequence[Family], deadline: float, progress: bool | None
) -> tuple[list[Candidate], bool]:
    """Returns the candidates of all families, and whether the deadline was reached.

    Two families train at a time, because one small network does not keep two cores busy.
    """
    total_epochs = sum(sum(family.cycle_epochs) for family in families)
    cancelled = threading.Event()
    bar = make_progress_bar(progress, total=total_epochs, unit="epoch", leave=False)

    def has_time() -> bool:
        return time.monotonic() < deadline and not cancelled.is_set()

    def on_progress(epochs: float) -> bool:
        bar.update(epochs)
        return has_time()

    def train(family: Family) -> list[Candidate]:
        candidates: list[Candidate] = []
        best_loss = math.inf
        if has_time() or family is families[0]:  # The first family trains even without time.
            for latest in train_family(data, family, on_progress):  # One cycle's candidates.
                candidates += latest
                losses = (
                    selection.out_of_fold_loss(candidate.out_of_fold, data, data.validation_weights)
                    for candidate in latest
                )
                loss = min(losses, default=math.inf)
                if not has_time() or loss > 1.02 * best_loss:  # More training would only overfit.
                    break
                best_loss = min(best_loss, loss)
        skipped_epochs = sum(family.cycle_epochs) - (candidates[-1].epochs if candidates else 0)
        bar.update(skipped_epochs)
        return candidates

    pool = concurrent.futures.ThreadPoolExecutor(2)
    with bar:
        try:
            candidates = [c for of_family in pool.map(train, families) for c in of_family]
            return candidates, time.monotonic() >= deadline
        finally:  # After an interrupt, each thread stops at the end of its epoch.
            cancelled.set()
            pool.shutdown(wait=False, cancel_futures=True)


def _build_model(
    members: Sequence[_Member], data: TrainingData, y: np.ndarray, label_scaler: Scaler | None
) -> tuple[Sequential, Params, State]:
    """Returns the final model, which takes standardized features, with its params and state."""
    blend, blend_params, blend_state = _make_blend(members, data)
    layers: list[Layer] = [data.encoding.columns, blend]
    params: list[Params] = [{}, blend_params]
    state: list[State] = [{}, blend_state]
    if label_scaler is not None:
        # Convert to the label's units. These params are float64, which `tabular.predict` preserves.
        scale = label_scaler["scale"] * (np.ptp(y) > 0)  # It is 0 if the label is constant.
        layers.append(Dense(1, 1))
        params.append({"weight": scale[None], "bias": label_scaler["mean"]})
        state.append({})
        if y.min() >= 0:  # A label that is never negative gets no negative predictions.
            layers.append(Activation("relu"))
            params.append({})
            state.append({})
    return Sequential(layers), params, state


def _make_blend(members: Sequence[_Member], data: TrainingData) -> tuple[Blend, Params, State]:
    """Stacks the members' networks into one `Ensemble` per architecture, and blends those.

    A member's weight is divided equally among its networks. Those of all folds are used, except
    with time-ordered folds, which use only the last.
    """
    folds = data.folds.saved_folds
    num_folds = folds.stop - folds.start
    ensembles, weights, params, state = [], [], [], []
    for model in dict.fromkeys(member.candidate.model for member in members):
        group = [member for member in members if member.candidate.model == model]
        ensembles.append(Ensemble(model, len(group) * num_folds))
        member_weights = np.array([member.weight for member in group])
        weights.append(tuple(np.repeat(member_weights / num_folds, num_folds).tolist()))
        group_params, group_state = jax.tree.map(
            lambda *arrays: np.concatenate([array[folds] for array in arrays]),
            *((member.candidate.params, member.candidate.state) for member in group),
        )
        params.append(group_params)
        state.append(group_state)
    return Blend(ensembles, tuple(weights), logits=bool(data.num_classes)), params, state


def _describe_member(member: _Member) -> Json:
    candidate, weight = member
    widths = [layer.out_features for layer in candidate.model.layers if isinstance(layer, Dense)]
    return {"hidden": widths[:-1], "epochs": candidate.epochs, "share": weight}


def _make_out_of_fold_metadata(
    candidates: Sequence[Candidate],
    data: TrainingData,
    rows: LabelledRows,
    label_scaler: Scaler | None,
) -> Json:
    """Returns the cross-validated metrics and, for regression, the calibration of the intervals."""
    fold_of_row = candidates[0].fold_of_row[: len(rows.y)]  # Without the padding rows.
    # The rows that count in the metrics. With time-ordered folds, only some folds count.
    reported = np.flatnonzero(np.isin(fold_of_row, data.folds.reported_folds))
    scores = selection.score_out_of_fold(candidates, data, label_scaler).take(reported)
    y = rows.y[reported]
    if label_scaler is not None and rows.y.min() >= 0:
        # The error is the prediction minus the label, and the final model clips predictions at 0.
        scores.error = np.maximum(scores.error, -y[:, 0])
    metrics = scores.compute_metrics(y, rows.weights[reported])
    folds = {"kind": data.folds.kind, "count": len(data.folds.reported_folds)}
    metadata = {
        "held_out_rows": len(y),
        "held_out_loss": metrics["loss"],
        "out_of_fold": metrics,
        # "found" lists the groups or drift that `screen_rows` detected.
        "folds": folds | {"scored_rows": len(y), "found": list(rows.findings)},
    }
    if label_scaler is None:
        return metadata
    predicted, features = y[:, 0] + scores.error, rows.features.take(reported)
    return metadata | {
        "intervals": intervals.calibrate(features, predicted, scores.error, fold_of_row[reported]),
        "predicted_against_true": bin_by_prediction(predicted, y[:, 0]),
    }
