"""Models for tables: one call trains an ensemble of small networks. `jaxnn train` is this call."""

from collections.abc import Iterator, Sequence

import jax
import numpy as np

from jaxnn._core import checks
from jaxnn._core.types import Array, ArrayLike, Json
from jaxnn._data.scaling import standardize
from jaxnn._evaluation.predict import predict as predict_arrays
from jaxnn._files.models import SavedModel
from jaxnn._model.layer import Layer
from jaxnn.layers._activation import Activation
from jaxnn.layers._containers import Sequential
from jaxnn.tabular._layers import Blend
from jaxnn.tabular._reader.features import Coded, Table, coded, in_pieces, kind_of
from jaxnn.tabular._recipe import figures, intervals, ranges, training
from jaxnn.tabular._recipe.families import Choices
from jaxnn.tabular._recipe.rows import Labelled, labelled
from jaxnn.tabular._recipe.suspects import warn_of_suspects

__all__ = [
    "evaluate",
    "importance",
    "inspect",
    "interval",
    "predict",
    "train",
]

_IMPORTANCE_ROWS = 4096


def train(
    table: Table,
    *,
    key: Array,
    seconds: float | None = None,
    weights: ArrayLike | None = None,
    groups: ArrayLike | None = None,
    times: ArrayLike | None = None,
    hidden: Sequence[int] | None = None,
    epochs: int | None = None,
    learning_rate: float | None = None,
    batch_size: int | None = None,
    progress: bool | None = None,
    random_folds: bool = False,
) -> SavedModel:
    """Trains linear models and small networks on five folds, and blends those that help.

    Where rows cluster, are near copies or drift in time, it chooses its folds to match, and says
    so. It warns of a column that looks like an id or leaks the label, and refuses a mark for
    missing such as -999.

    Args:
        table: From `read_table`, with its labels.
        key: Decides the folds, the first weights and the shuffles.
        seconds: A limit on the time. Compiling and the epoch in progress cannot be cut short, and
            one model always trains. Where the limit is reached, the result depends on the clock.
        weights: One for each row. A row of weight 0 is gone.
        groups: One value for each row, such as its patient. No group is then on both sides of a
            fold, and a column that holds these values is no feature.
        times: One date or number for each row. Every figure then comes from rows later than those
            that trained it, and the saved model has learned from all of them.
        hidden: The widths of the hidden layers of every member. `[]` is a linear model.
        epochs: The most epochs for any member.
        learning_rate: The peak of every member's rate.
        batch_size: None is 32 to 1,024, by the number of rows.
        progress: As in `fit`.
        random_folds: Whether not to look for groups or time, since you will predict more rows of
            the same subjects and period. `groups` and `times` still count.

    Returns:
        The model, which gives logits or numbers for `standardize(saved.scaler, table.x)`.
        `metadata["out_of_fold"]` has the figures of `evaluate`, where each row is scored by members
        that neither trained on it nor were chosen on it. `metadata["folds"]` names those folds,
        and lists under `"found"` what led to them.

    >>> import pyarrow
    >>> from jaxnn import read_table
    >>> rows = {"size": [1, 2, 3, 7, 8, 9], "kind": ["cat"] * 3 + ["dog"] * 3}
    >>> table = read_table(pyarrow.table(rows))
    >>> saved = train(table, key=jax.random.key(0), hidden=[])
    >>> predict(saved, table).argmax(axis=1).tolist()
    [0, 0, 0, 1, 1, 1]
    """
    choices = Choices(seconds, hidden, epochs, learning_rate, batch_size)
    rows = training.examined(labelled(table, weights, groups, times), random_folds)
    warn_of_suspects(rows.features, rows.y)
    return training.train(table, rows, key, choices, progress)


def inspect(
    table: Table,
    *,
    groups: ArrayLike | None = None,
    times: ArrayLike | None = None,
    random_folds: bool = False,
) -> list[Json]:
    """Says how each column was read, and gives the warnings that `train` would. It trains nothing.

    Returns:
        For each feature column, and then any label: its `"name"` or position, its `"kind"`
        (`"number"`, `"text"` or `"date"`), a few `"examples"` as they are written, its count of
        `"missing"` cells, whether it `"is_label"`, and its `"entry"` in the schema.
    """
    if not isinstance(table, Table) or table.y is not None:
        rows = training.examined(labelled(table, None, groups, times), random_folds)
        warn_of_suspects(rows.features, rows.y)

    def described(entry: Json, kind: str, missing: int) -> Json:
        return {
            "name": entry["name"] or entry["position"],
            "kind": kind,
            "examples": table._examples.get(entry["position"], []),
            "missing": missing,
            "is_label": "classes" in entry,
            "entry": entry,
        }

    features, label = coded(table), table.schema["label"]
    gaps = np.isnan(features.values).sum(axis=0).tolist()
    columns = [
        described(span.entry, kind_of(span.entry), gaps[span.coded.start])
        for span in features.spans
    ]
    return columns + ([described(label, "text" if table.classes else "number", 0)] if label else [])


def predict(saved: SavedModel, table: Table) -> np.ndarray:
    """Float64 probabilities of shape `(rows, classes)`, or numbers of shape `(rows,)`.

    Args:
        saved: From `train`, or any loaded model that has a schema with a label.
        table: Read with `schema=saved.schema`.

    Raises:
        ValueError: The table has other features than the model, a row gives no finite output, or
            a value far outside the training data looks like a mark for missing.
    """
    is_class = bool(_classes(saved, table))
    outputs = np.concatenate([piece for _, piece in _outputs(saved, table)])
    return np.exp(outputs, out=outputs) if is_class else outputs[:, 0]


def interval(saved: SavedModel, table: Table, *, coverage: float = 0.9) -> np.ndarray:
    """A lower and an upper bound for each row's number, as an array of shape `(rows, 2)`.

    They are conformal intervals from the out-of-fold errors, and narrower where those were smaller.
    They hold the label for about the share `coverage` of rows that are like the out-of-fold ones:
    from new groups if the model was trained with `groups`, and from the near future with `times`.
    They widen for a row outside the training data. Far outside, and for an unseen category, they
    are infinite.

    Raises:
        ValueError: The model gives classes or has no intervals, or too few rows were scored.
    """
    if not 0 < checks.number("coverage", coverage, "finite") < 1:
        raise ValueError(
            f"coverage is a share above 0 and below 1, such as 0.9, but got {coverage}."
        )
    if _classes(saved, table):
        raise ValueError(
            "intervals are for numbers, but the model gives classes and their probabilities."
        )
    if "intervals" not in (saved.metadata or {}):
        raise ValueError(
            "the model has no intervals, since it is older than they are. Train it again."
        )
    middle = predict(saved, table)
    half = intervals.half_widths(saved.metadata["intervals"], coded(table), middle, coverage)
    if "ranges" in saved.metadata:
        half = half + ranges.further_widths(saved.metadata["ranges"], coded(table))
    lowest = 0 if _is_clipped(saved.model) else -np.inf
    return np.column_stack([np.maximum(middle - half, lowest), middle + half])


def _is_clipped(model: Layer) -> bool:
    """Whether `train` made it for labels that are never negative."""
    layers = list(getattr(model, "layers", ()))
    return len(layers) == 4 and isinstance(layers[1], Blend) and layers[3] == Activation("relu")


def evaluate(saved: SavedModel, table: Table) -> dict[str, Json]:
    """Scores a model on a labelled table. The arguments are those of `predict`.

    Returns:
        Plain data. `"loss"` is the log-loss or the mean squared error, and `"baseline"` has the
        figures of the best constant guess. Numbers have `"root_mean_squared_error"` and
        `"mean_absolute_error"`, for which that guess is the median. Classes have
        `"accuracy"`, `"roc_auc"` if there are two, `"confusions"` as `[true, predicted, rows]`,
        and `"reliability"` as `[share of rows, confidence, accuracy]` for each bin of confidence.
    """
    rows = _labelled(saved, table)
    return _scored(saved, rows.features, rows.y).report(rows.y, rows.weights)


def importance(saved: SavedModel, table: Table, *, key: Array) -> dict[str, float]:
    """By how much the loss rises when each column is shuffled, from the most to the least.

    Use rows that the model did not train on. It takes a sample of 4,096 at most, and shuffles
    fewer rows several times. Columns that can stand in for each other share their importance.
    """
    rows = _labelled(saved, table)
    random = np.random.default_rng(np.asarray(jax.random.key_data(checks.random_key(key))))
    sample = random.permutation(len(rows.y))[:_IMPORTANCE_ROWS]
    sample = np.tile(sample, min(10, max(1, 2000 // len(sample))))
    values, y = rows.features.values[sample], rows.y[sample]

    def loss(place: slice) -> float:
        shuffled = values.copy()
        shuffled[:, place] = values[random.permutation(len(values)), place]
        error = _scored(saved, Coded(shuffled, saved.schema), y).error
        return float(np.mean(error if table.classes else error**2))

    whole_loss = loss(slice(0))
    rises = {span.name: loss(span.coded) - whole_loss for span in rows.features.spans}
    return dict(sorted(rises.items(), key=lambda item: -item[1]))


def _classes(saved: SavedModel, table: Table) -> list[str] | None:
    """The model's, after a check that the table's features mean what the model's did."""
    if not isinstance(saved, SavedModel) or not isinstance(table, Table):
        raise TypeError("pass a SavedModel, and a Table from read_table(..., schema=saved.schema).")
    if not (saved.schema and saved.schema["label"]):
        raise ValueError("the model has no schema with a label. Save it with schema=.")

    def meaning(schema: Json) -> Json:
        fields = "name", "categories", "date", "unit"
        return [[entry.get(name) for name in fields] for entry in schema["columns"]]

    if meaning(table.schema) != meaning(saved.schema):
        raise ValueError("the table has other features. Read it with schema=saved.schema.")
    if saved.scaler is None and table.missing_cells:
        raise ValueError("the table has missing cells, and the model no scaler to fill them.")
    if "ranges" in (saved.metadata or {}):
        ranges.refuse_new_marks(saved.metadata["ranges"], coded(table))
    return saved.schema["label"]["classes"]


def _labelled(saved: SavedModel, table: Table) -> Labelled:
    classes, rows = _classes(saved, table), labelled(table)
    if table.classes != classes:
        raise ValueError("the table has other classes. Read it with schema=saved.schema.")
    if classes and saved.model._split_final_activation()[1] == "sigmoid":
        raise ValueError("the model ends in a sigmoid. Score it with jaxnn.evaluate.")
    if not classes:
        ranges.refuse_marks(rows.features.of_rows(np.arange(0)), rows.y)
    return rows


def _scored(saved: SavedModel, features: Coded, y: np.ndarray) -> figures.Scored:
    scored = figures.Scored(len(y), len(saved.schema["label"]["classes"] or ()))
    for rows, outputs in _outputs(saved, features):
        scored.add(rows, *((outputs, y[rows]) if scored.classes else (outputs - y[rows], None)))
    return scored


def _outputs(saved: SavedModel, x: Table | Coded) -> Iterator[tuple[slice, np.ndarray]]:
    """Pieces of rows, with their numbers or the logarithms of their probabilities."""
    model, params, state, units = saved.model, saved.params, saved.state, None
    classes, rows = len(saved.schema["label"]["classes"] or ()), slice(0, 0)
    if not classes and [type(layer) for layer in getattr(model, "layers", ())][1:2] == [Blend]:
        model, params, state, units = Sequential(model.layers[:2]), params[:2], state[:2], params[2]
    params, state = jax.device_put((params, state))
    for piece in in_pieces(x, classes):
        rows = slice(rows.stop, rows.stop + len(piece))
        piece = piece if saved.scaler is None else standardize(saved.scaler, piece)
        outputs = np.asarray(
            predict_arrays(model, params, piece, state=state, logits=bool(classes)), float
        )
        if outputs.shape[1:] != (classes or 1,):
            raise ValueError(
                f"the model's outputs, of shape {outputs.shape}, do not fit its schema."
            )
        if units is not None:
            outputs = outputs * np.asarray(units["weight"]) + np.asarray(units["bias"])
            outputs = np.maximum(outputs, 0) if _is_clipped(saved.model) else outputs
        if (broken := ~np.isfinite(outputs.max(axis=1))).any():
            row = rows.start + broken.argmax() + 1
            raise ValueError(f"data row {row} gives no finite output. Check its values.")
        if classes and model._split_final_activation()[1] == "sigmoid":
            yield rows, -np.logaddexp(0, -outputs)
        else:
            yield rows, figures.logs(outputs) if classes else outputs
