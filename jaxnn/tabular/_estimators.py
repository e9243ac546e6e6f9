"""The estimators of `jaxnn.sklearn`. Nothing else imports this, since it needs an extra."""

import contextlib
import dataclasses
import datetime
import re
from collections.abc import Iterator, Sequence
from typing import Self

import jax
import numpy as np

try:
    from sklearn import base, utils
    from sklearn.utils import multiclass, validation
except ImportError as error:
    raise ImportError("this needs scikit-learn. Install jaxnn with its sklearn extra.") from error

from jaxnn import tabular
from jaxnn._core.types import Json, Unchecked
from jaxnn.tabular._reader.features import Coded, Table, coded, feature_names
from jaxnn.tabular._reader.read import read_table
from jaxnn.tabular._recipe import training
from jaxnn.tabular._recipe.families import Choices
from jaxnn.tabular._recipe.rows import labelled


def _has_text(given: Unchecked, schema: Json) -> bool:
    if getattr(getattr(given, "dtype", None), "kind", "O") not in "OU":
        return False
    if np.asarray(given).ndim != 2:
        return False
    if schema and any(entry["categories"] or "date" in entry for entry in schema["columns"]):
        return True
    try:
        np.asarray(given, float)
    except (ValueError, TypeError):
        return any(isinstance(cell, str | datetime.date) for cell in np.asarray(given, object).flat)
    return False


def _as_arrow(cells: np.ndarray) -> Unchecked:
    import pyarrow

    def as_column(values: np.ndarray) -> Unchecked:
        try:
            return pyarrow.array(values, from_pandas=True)
        except pyarrow.ArrowException:  # Numbers and text together.
            return pyarrow.array([None if value is None else str(value) for value in values])

    return pyarrow.table({f"x{i}": as_column(values) for i, values in enumerate(cells.T)})


@contextlib.contextmanager
def _own_advice() -> Iterator[None]:
    """An estimator has none of the reader's options, so its advice must be another."""
    try:
        yield
    except ValueError as error:
        option = r"[Nn]ame (it|the column) in the option (categorical or )?ignore"
        message = re.sub(option, "drop the column from X", str(error))
        message = message.replace("list it in the option missing", "replace it with NaN")
        if re.search(r"(the|that) option (?!random_folds|learning_rate|hidden)", message):
            message += " Those options are read_table's: use it with tabular.train, or mend X."
        if message == str(error):
            raise
        raise ValueError(message) from error


class _Estimator(base.BaseEstimator):
    def __init__(
        self,
        *,
        random_state: Unchecked = 0,
        seconds: float | None = None,
        hidden: Sequence[int] | None = None,
        epochs: int | None = None,
        learning_rate: float | None = None,
        batch_size: int | None = None,
        random_folds: bool = False,
    ) -> None:
        self.random_state, self.seconds, self.hidden = random_state, seconds, hidden
        self.epochs, self.learning_rate, self.batch_size = epochs, learning_rate, batch_size
        self.random_folds = random_folds

    def __sklearn_tags__(self) -> Unchecked:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan, tags.non_deterministic = True, self.seconds is not None
        return tags

    def _table(self, given: Unchecked, schema: Json = None) -> Table:
        """A data frame or an array of objects may hold text and dates."""
        is_new = schema is None
        if hasattr(given, "columns"):
            validation.validate_data(self, given, reset=is_new, skip_check_array=True)
            if hasattr(given, "iloc") and not hasattr(self, "feature_names_in_"):
                given = given.set_axis([f"x{i}" for i in range(given.shape[1])], axis=1)
            return read_table(given, label=None, schema=schema)
        if _has_text(given, schema):
            cells = validation.validate_data(
                self, given, reset=is_new, dtype=object, ensure_all_finite=False
            )
            return read_table(_as_arrow(cells), label=None, schema=schema)
        x = validation.validate_data(
            self,
            given,
            reset=is_new,
            dtype=np.float64,
            ensure_all_finite="allow-nan",
            ensure_min_samples=5 if is_new else 1,
        )
        columns = [{"name": f"x{i}", "position": i, "categories": None} for i in range(x.shape[1])]
        schema = schema or {"label": None, "columns": columns, "header": True, "width": x.shape[1]}
        names = feature_names(schema)
        if any(entry["categories"] or "date" in entry for entry in schema["columns"]):
            raise ValueError("the estimator was fitted on text or dates, so pass a data frame.")
        return Table(x, None, None, names, schema, int(np.isnan(x).sum()))

    @_own_advice()
    def _fit(self, x: Unchecked, y: np.ndarray, classes: Json, *for_rows: Unchecked) -> Self:
        """`for_rows` are the weights, the groups and the times."""
        choices = Choices(*(getattr(self, field.name) for field in dataclasses.fields(Choices)))
        table = self._table(x)
        utils.check_consistent_length(range(len(table)), y)
        label = {"name": "target", "position": table.schema["width"], "classes": classes}
        schema = table.schema | {"label": label, "width": label["position"] + 1}
        features: Unchecked = Coded(coded(table).values, schema)
        table = dataclasses.replace(table, x=features, y=y, classes=classes, schema=schema)
        key = jax.random.key(utils.check_random_state(self.random_state).randint(2**31 - 1))
        rows = training.examined(labelled(table, *for_rows), self.random_folds)
        self.model_ = training.train(table, rows, key, choices, False)
        return self

    @_own_advice()
    def _predict(self, x: Unchecked) -> np.ndarray:
        validation.check_is_fitted(self, "model_")
        return tabular.predict(self.model_, self._table(x, self.model_.schema))

    def _labels(self, y: Unchecked, dtype: Unchecked) -> np.ndarray:
        if y is None:
            raise ValueError("fit requires y to be passed, but the target y is None.")
        y = utils.check_array(y, dtype=dtype, ensure_2d=False, input_name="y")
        return validation.column_or_1d(y, warn=True)


class Classifier(base.ClassifierMixin, _Estimator):
    """`tabular.train` for classes, with its options. `random_state` gives the key.

    `X` is an array or a data frame, which may hold numbers, text, dates and missing cells.
    After `fit`, `model_` is the `SavedModel`.

    >>> x, y = [[1], [2], [3], [7], [8], [9]], ["cat"] * 3 + ["dog"] * 3
    >>> Classifier(hidden=[]).fit(x, y).predict([[0], [10]]).tolist()
    ['cat', 'dog']
    """

    def fit(
        self,
        X: Unchecked,
        y: Unchecked,
        sample_weight: Unchecked = None,
        *,
        groups: Unchecked = None,
        times: Unchecked = None,
    ) -> Self:
        """Trains on `X` and its labels. `groups` and `times` are those of `tabular.train`."""
        y = self._labels(y, None)
        multiclass.check_classification_targets(y)
        self.classes_, y = np.unique(y, return_inverse=True)
        return self._fit(X, y, list(map(str, self.classes_)), sample_weight, groups, times)

    def predict_proba(self, X: Unchecked) -> np.ndarray:
        """Each row's probability of each of `classes_`."""
        return self._predict(X)

    def predict(self, X: Unchecked) -> np.ndarray:
        """Each row's most probable class."""
        best = self._predict(X).argmax(axis=1)
        return self.classes_[best]


class Regressor(base.RegressorMixin, _Estimator):
    """`tabular.train` for numbers. It takes what `Classifier` takes."""

    def fit(
        self,
        X: Unchecked,
        y: Unchecked,
        sample_weight: Unchecked = None,
        *,
        groups: Unchecked = None,
        times: Unchecked = None,
    ) -> Self:
        """Trains on `X` and its targets. `groups` and `times` are those of `tabular.train`."""
        return self._fit(
            X, self._labels(y, np.float64)[:, None], None, sample_weight, groups, times
        )

    def predict(self, X: Unchecked) -> np.ndarray:
        """Each row's number."""
        return self._predict(X)
