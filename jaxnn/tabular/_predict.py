"""Defines `tabular.predict` and `tabular.interval`, which apply a trained model to a table.

A classifier from `tabular.train` is `Sequential([TableColumns, Blend])`: a selection of features,
and a weighted mean of networks. A regressor adds a `Dense(1, 1)` that converts to the label's
units, and then a ReLU if no training label was negative. `predict` also accepts any other model
that was saved with a schema, the record of how a table's columns were read.
"""

from __future__ import annotations

from collections.abc import Iterator

import jax
import numpy as np

from jaxnn._core import checks
from jaxnn._core.types import Json
from jaxnn._data.scaling import standardize
from jaxnn._evaluation.predict import predict as predict_arrays
from jaxnn._files.models import SavedModel
from jaxnn._model.layer import Layer
from jaxnn.layers._activation import Activation
from jaxnn.layers._containers import Sequential
from jaxnn.tabular._layers import Blend
from jaxnn.tabular._reader.features import CompactFeatures
from jaxnn.tabular._reader.table import Table, get_compact_features, iter_pieces
from jaxnn.tabular._recipe import intervals, metrics, ranges, sentinels


def predict(saved: SavedModel, table: Table) -> np.ndarray:
    """Predicts class probabilities or regression targets for each row of a table.

    Args:
        saved: The result of `tabular.train`, or any loaded model that has a schema with a label.
        table: A table from `read_table(..., schema=saved.schema)`. It needs no label column.

    Returns:
        For classification, float64 probabilities of shape `(rows, classes)`, in the order of
        `table.classes`. For regression, predictions of shape `(rows,)`.

    Raises:
        ValueError: The table's features differ from the model's, a row has no finite output, or a
            value far outside the training data appears to stand for missing, as -999 often does.

    >>> import pyarrow
    >>> from jaxnn import read_table, tabular
    >>> rows = {"size": [1, 2, 3, 7, 8, 9], "kind": ["cat"] * 3 + ["dog"] * 3}
    >>> table, key = read_table(pyarrow.table(rows)), jax.random.key(0)
    >>> saved = tabular.train(table, key=key, hidden=[])  # doctest: +SKIP
    >>> new = read_table(pyarrow.table({"size": [2, 8]}), schema=saved.schema)  # doctest: +SKIP
    >>> tabular.predict(saved, new).round(1).tolist()  # doctest: +SKIP
    [[0.8, 0.2], [0.2, 0.8]]
    """
    check_compatible(saved, table)
    outputs = np.concatenate([piece for _, piece in iter_outputs(saved, table)])
    return np.exp(outputs, out=outputs) if get_classes(saved) else outputs[:, 0]


def interval(saved: SavedModel, table: Table, *, coverage: float = 0.9) -> np.ndarray:
    """Computes a prediction interval for each row of a regression table.

    The widths come from the errors that the model made in cross-validation, a method known as
    conformal prediction. The intervals are narrower for a row that resembles training rows with
    small errors, and wider outside the range of the training data. Far outside that range, and for
    an unseen category, they are infinite.

    Args:
        saved: A regression model from `tabular.train`.
        table: A table that was read with `schema=saved.schema`.
        coverage: The approximate fraction of labels that fall inside their intervals. It holds for
            rows like those that cross-validation scored: rows of new groups if the model was
            trained with `groups`, and rows of the near future if it was trained with `times`.

    Returns:
        The lower and upper bounds, of shape `(rows, 2)`.

    Raises:
        ValueError: The model is a classifier, was saved without intervals, or was calibrated on too
            few rows for this coverage.

    >>> import pyarrow
    >>> from jaxnn import read_table, tabular
    >>> size, noise = np.random.default_rng(0).normal(size=(2, 200))
    >>> table = read_table(pyarrow.table({"size": size, "price": size + noise}), target="number")
    >>> saved = tabular.train(table, key=jax.random.key(0), hidden=[])  # doctest: +SKIP
    >>> new = read_table(pyarrow.table({"size": [0, 1]}), schema=saved.schema)  # doctest: +SKIP
    >>> tabular.interval(saved, new, coverage=0.9).round(1).tolist()  # doctest: +SKIP
    [[-1.6, 1.4], [-0.7, 2.4]]
    """
    if not 0 < checks.number("coverage", coverage, "finite") < 1:
        raise ValueError(f"coverage must be above 0 and below 1, such as 0.9, but got {coverage}.")
    check_compatible(saved, table)
    if get_classes(saved):
        raise ValueError(
            "intervals are for regression, but the model is a classifier. Use its probabilities."
        )
    if "intervals" not in (saved.metadata or {}):
        raise ValueError(
            "the model has no intervals, since it was saved without them. Train it again."
        )
    center = predict(saved, table)
    features = get_compact_features(table)  # Categories as indices, not one-hot.
    half_widths = intervals.half_widths(saved.metadata["intervals"], features, center, coverage)
    if "ranges" in saved.metadata:
        half_widths = half_widths + ranges.extrapolation_widths(saved.metadata["ranges"], features)
    lowest = 0 if Activation("relu") in _layers_after_blend(saved.model) else -np.inf
    return np.column_stack([np.maximum(center - half_widths, lowest), center + half_widths])


def get_classes(saved: SavedModel) -> list[str] | None:
    """Returns the model's class names, or None for regression."""
    return saved.schema["label"]["classes"]


def check_compatible(saved: SavedModel, table: Table) -> None:
    """Raises unless the table's features have the meaning that they had in training."""
    if not isinstance(saved, SavedModel) or not isinstance(table, Table):
        raise TypeError("pass a SavedModel, and a Table from read_table(..., schema=saved.schema).")
    if not (saved.schema and saved.schema["label"]):
        raise ValueError("the model has no schema with a label. Save it with schema=.")

    def describe_features(schema: Json) -> Json:
        keys = "name", "categories", "date", "unit"
        return [[entry.get(key) for key in keys] for entry in schema["columns"]]

    if describe_features(table.schema) != describe_features(saved.schema):
        raise ValueError(
            "the table's features differ from the model's. Read it with schema=saved.schema."
        )
    if saved.scaler is None and table.missing_cells:
        raise ValueError("the table has missing cells, but the model has no scaler to fill them.")
    if "ranges" in (saved.metadata or {}):
        # Rejects placeholders such as -999. "ranges" has each column's range in training.
        sentinels.check_new_rows(saved.metadata["ranges"], get_compact_features(table))


def _layers_after_blend(model: Layer) -> tuple[Layer, ...]:
    """Returns the last layers of a regressor from `train`, and none for any other model."""
    layers = tuple(model.layers) if isinstance(model, Sequential) else ()
    return layers[2:] if len(layers) > 1 and type(layers[1]) is Blend else ()


def ends_in_sigmoid(model: Layer) -> bool:
    return model._split_final_activation()[1] == "sigmoid"


def iter_outputs(
    saved: SavedModel, x: Table | CompactFeatures
) -> Iterator[tuple[slice, np.ndarray]]:
    """Runs the model on a few rows at a time, and yields `(rows, outputs)`.

    The outputs are float64: log-probabilities, or regression predictions of shape `(rows, 1)`.
    """
    model, params, state = saved.model, saved.params, saved.state
    num_classes = len(get_classes(saved) or ())
    label_scaling = None
    if not num_classes and isinstance(model, Sequential) and _layers_after_blend(model):
        # Convert to the label's units in NumPy, since float32 would round labels such as 1.7e9.
        label_scaling = params[2]  # The params of the `Dense(1, 1)`.
        model, params, state = Sequential(model.layers[:2]), params[:2], state[:2]
    params, state = jax.device_put((params, state))
    rows = slice(0, 0)
    for piece in iter_pieces(x, outputs_per_row=num_classes):
        rows = slice(rows.stop, rows.stop + len(piece))
        inputs = piece if saved.scaler is None else standardize(saved.scaler, piece)
        outputs = np.asarray(
            predict_arrays(model, params, inputs, state=state, logits=bool(num_classes)), float
        )
        if outputs.shape[1:] != (num_classes or 1,):
            raise ValueError(
                f"the model's outputs, of shape {outputs.shape}, do not fit its schema."
            )
        if label_scaling is not None:
            scale, shift = np.asarray(label_scaling["weight"]), np.asarray(label_scaling["bias"])
            outputs = outputs * scale + shift
            if Activation("relu") in _layers_after_blend(saved.model):
                outputs = np.maximum(outputs, 0)
        is_bad = ~np.isfinite(outputs.max(axis=1))
        if is_bad.any():
            row = rows.start + is_bad.argmax() + 1
            raise ValueError(f"data row {row} gives no finite output. Check its values.")
        if not num_classes:
            yield rows, outputs
        elif ends_in_sigmoid(model):
            yield rows, -np.logaddexp(0, -outputs)  # log(sigmoid(outputs))
        else:
            yield rows, metrics.log_softmax(outputs)
