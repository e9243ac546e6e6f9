"""Wraps `tabular.train` and `tabular.predict` as scikit-learn estimators.

Only `jaxnn.sklearn` imports this module, because scikit-learn is an optional dependency. A schema
is the dict that records how each column of a `Table` was read, so that new data is read alike.
"""

from __future__ import annotations

import contextlib
import dataclasses
import datetime
import functools
import re
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, Self, TypeAlias, cast

import jax
import numpy as np
import numpy.typing as npt

try:
    from sklearn import base, utils
    from sklearn.utils import multiclass, validation
except ImportError as error:
    raise ImportError("jaxnn.sklearn needs scikit-learn. Install pure-jaxnn[sklearn].") from error

from jaxnn import tabular
from jaxnn._core.types import Json
from jaxnn._files.models import SavedModel
from jaxnn.tabular._reader.features import CompactFeatures, get_feature_names
from jaxnn.tabular._reader.read import DataFrame, read_table
from jaxnn.tabular._reader.table import Table, get_compact_features
from jaxnn.tabular._recipe.families import TrainOptions
from jaxnn.tabular._recipe.rows import RowValues, prepare_rows
from jaxnn.tabular._recipe.training import screen_rows, train_ensemble

if TYPE_CHECKING:
    import pyarrow

Features: TypeAlias = npt.ArrayLike | Sequence[Sequence[object]] | DataFrame


def _has_text_or_dates(schema: Json) -> bool:
    return any(entry["categories"] or "date" in entry for entry in schema["columns"])


def _needs_parsing(x: object, schema: Json) -> bool:
    """Returns whether `x` is a matrix of objects or strings that `read_table` has to parse."""
    if getattr(getattr(x, "dtype", None), "kind", "O") not in "OU":
        return False
    if np.asarray(x).ndim != 2:
        return False
    if schema and _has_text_or_dates(schema):
        return True
    try:
        np.asarray(x, float)
    except (ValueError, TypeError):
        return any(isinstance(cell, str | datetime.date) for cell in np.asarray(x, object).flat)
    return False


def _objects_to_arrow(cells: np.ndarray) -> pyarrow.Table:
    import pyarrow as pa

    def convert_column(values: np.ndarray) -> pyarrow.Array:
        try:
            return pa.array(values, from_pandas=True)
        except pa.ArrowException:  # The column mixes numbers and text.
            return pa.array([None if v is None or v is np.nan else str(v) for v in values])

    return pa.table({f"x{i}": convert_column(values) for i, values in enumerate(cells.T)})


@contextlib.contextmanager
def _reword_errors() -> Iterator[None]:
    """Rewrites errors that suggest options of `read_table`, which an estimator does not have."""
    try:
        yield
    except ValueError as error:
        ignore_advice = r"[Nn]ame (it|the column) in the option (categorical or )?ignore"
        message = re.sub(ignore_advice, "drop the column from X", str(error))
        message = message.replace("list it in the option missing", "replace it with NaN")
        # The three excluded options are also arguments of the estimators.
        if re.search(r"(the|that) option (?!random_folds|learning_rate|hidden)", message):
            message += " Those options belong to read_table: use it with tabular.train, or fix X."
        if message == str(error):
            raise
        raise ValueError(message) from error


class _Estimator(base.BaseEstimator):
    """The options, input handling and training that `Classifier` and `Regressor` share."""

    model_: SavedModel

    def __init__(
        self,
        *,
        random_state: int | np.integer | np.random.RandomState | None = 0,
        seconds: float | None = None,
        hidden: Sequence[int] | None = None,
        epochs: int | None = None,
        learning_rate: float | None = None,
        batch_size: int | None = None,
        random_folds: bool = False,
    ) -> None:
        self.random_state = random_state
        self.seconds = seconds
        self.hidden = hidden
        self.epochs = epochs
        self.learning_rate = learning_rate
        self.batch_size = batch_size
        self.random_folds = random_folds

    def __sklearn_tags__(self) -> utils.Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        tags.non_deterministic = self.seconds is not None
        return tags

    def _to_table(self, x: Any, schema: Json = None) -> Table:
        """Converts features to a `Table` without labels. `schema` is None during `fit`."""
        validate = functools.partial(validation.validate_data, self, x, reset=schema is None)
        if hasattr(x, "columns"):  # A data frame.
            validate(skip_check_array=True)
            if hasattr(x, "iloc") and not hasattr(self, "feature_names_in_"):
                # A pandas frame whose column names are not strings.
                x = x.set_axis([f"x{i}" for i in range(x.shape[1])], axis=1)
            return read_table(x, label=None, schema=schema)
        if _needs_parsing(x, schema):
            cells = validate(dtype=object, ensure_all_finite=False)
            return read_table(_objects_to_arrow(cells), label=None, schema=schema)
        min_rows = 1 if schema else 5
        x = validate(dtype=np.float64, ensure_all_finite="allow-nan", ensure_min_samples=min_rows)
        columns = [{"name": f"x{i}", "position": i, "categories": None} for i in range(x.shape[1])]
        schema = schema or {"label": None, "columns": columns, "header": True, "width": x.shape[1]}
        if _has_text_or_dates(schema):
            raise ValueError("the estimator was fitted on text or dates, so pass a data frame.")
        return Table(x, None, None, get_feature_names(schema), schema, int(np.isnan(x).sum()))

    @_reword_errors()
    def _fit(
        self,
        x: Features,
        y: np.ndarray,
        classes: list[str] | None,
        weights: RowValues | None,
        groups: RowValues | None,
        times: RowValues | None,
    ) -> Self:
        options = TrainOptions(
            self.seconds, self.hidden, self.epochs, self.learning_rate, self.batch_size
        )
        table = self._to_table(x)
        utils.check_consistent_length(range(len(table)), y)
        # Add the labels to the table, as a last column.
        width = table.schema["width"]
        label = {"name": "target", "position": width, "classes": classes}
        schema = table.schema | {"label": label, "width": width + 1}
        # Compact features store categories as indices. `Table.x` one-hot encodes them on access.
        features = cast(np.ndarray, CompactFeatures(get_compact_features(table).values, schema))
        table = dataclasses.replace(table, x=features, y=y, classes=classes, schema=schema)
        key = jax.random.key(utils.check_random_state(self.random_state).randint(2**31 - 1))
        # Rejects placeholders such as -999, and detects groups or drift for cross-validation.
        rows = screen_rows(prepare_rows(table, weights, groups, times), self.random_folds)
        self.model_ = train_ensemble(table, rows, key, options, progress=False)
        return self

    @_reword_errors()
    def _predict(self, x: Features) -> np.ndarray:
        validation.check_is_fitted(self, "model_")
        return tabular.predict(self.model_, self._to_table(x, self.model_.schema))

    def _check_labels(self, y: object, dtype: type | None) -> np.ndarray:
        if y is None:
            raise ValueError("fit requires y to be passed, but the target y is None.")
        y = utils.check_array(y, dtype=dtype, ensure_2d=False, input_name="y")
        return validation.column_or_1d(y, warn=True)


class Classifier(base.ClassifierMixin, _Estimator):
    """A scikit-learn classifier that trains with `tabular.train`.

    The features `X` are an array or a data frame of shape `(rows, columns)`. They may hold numbers,
    text, dates and missing cells.

    Args:
        random_state: The seed from which the JAX random key is made.
        seconds: A time limit for training, as in `tabular.train`.
        hidden: The widths of the hidden layers of every network. `[]` trains only linear models.
        epochs: The maximum number of epochs for each network.
        learning_rate: The peak of every network's learning rate schedule.
        batch_size: The number of rows in a training step. None chooses it by the size of `X`.
        random_folds: Whether to skip the search for groups of related rows and for drift over time,
            which would otherwise determine the cross-validation folds.

    Attributes:
        classes_: The class labels, after `fit`.
        model_: The `SavedModel`, after `fit`.

    >>> x, y = [[1], [2], [3], [7], [8], [9]], ["cat"] * 3 + ["dog"] * 3
    >>> Classifier(hidden=[]).fit(x, y).predict([[0], [10]]).tolist()
    ['cat', 'dog']
    """

    classes_: np.ndarray

    def fit(
        self,
        X: Features,
        y: RowValues,
        sample_weight: RowValues | None = None,
        *,
        groups: RowValues | None = None,
        times: RowValues | None = None,
    ) -> Self:
        """Trains on the features `X` and the class labels `y`.

        `groups` and `times` give each row's group or date, and determine the cross-validation folds
        as in `tabular.train`.
        """
        labels = self._check_labels(y, dtype=None)
        multiclass.check_classification_targets(labels)
        self.classes_, indices = np.unique(labels, return_inverse=True)
        return self._fit(X, indices, list(map(str, self.classes_)), sample_weight, groups, times)

    def predict_proba(self, X: Features) -> np.ndarray:
        """Returns probabilities of shape `(rows, classes)`, in the order of `classes_`."""
        return self._predict(X)

    def predict(self, X: Features) -> np.ndarray:
        """Returns the most probable class of each row."""
        indices = self._predict(X).argmax(axis=1)
        return self.classes_[indices]


class Regressor(base.RegressorMixin, _Estimator):
    """A scikit-learn regressor that trains with `tabular.train`.

    The options are as in `sklearn.Classifier`. The features `X` are an array or a data frame of
    shape `(rows, columns)`, which may hold numbers, text, dates and missing cells. The targets `y`
    have shape `(rows,)`. After training, the attribute `model_` is the `SavedModel`.

    >>> x = np.linspace(0, 10, 200)[:, None]
    >>> regressor = Regressor(hidden=[]).fit(x, 2 * x[:, 0] + 1)  # doctest: +SKIP
    >>> regressor.predict([[2], [5]]).round().tolist()  # doctest: +SKIP
    [5.0, 11.0]
    """

    def fit(
        self,
        X: Features,
        y: RowValues,
        sample_weight: RowValues | None = None,
        *,
        groups: RowValues | None = None,
        times: RowValues | None = None,
    ) -> Self:
        """Trains on the features `X` and the targets `y`, of shape `(rows,)`.

        `groups` and `times` give each row's group or date, and determine the cross-validation folds
        as in `tabular.train`.
        """
        targets = self._check_labels(y, np.float64)[:, None]
        return self._fit(X, targets, None, sample_weight, groups, times)

    def predict(self, X: Features) -> np.ndarray:
        """Returns predictions of shape `(rows,)`."""
        return self._predict(X)
