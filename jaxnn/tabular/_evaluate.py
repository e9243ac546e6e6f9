"""Defines `tabular.evaluate` and `tabular.importance`, which score a model on a labelled table."""

from __future__ import annotations

from typing import Any

import jax
import numpy as np

from jaxnn._core import checks
from jaxnn._core.types import Array
from jaxnn._files.models import SavedModel
from jaxnn.tabular._predict import check_compatible, ends_in_sigmoid, get_classes, iter_outputs
from jaxnn.tabular._reader.features import CompactFeatures
from jaxnn.tabular._reader.table import Table
from jaxnn.tabular._recipe import sentinels
from jaxnn.tabular._recipe.metrics import RowScores
from jaxnn.tabular._recipe.rows import LabelledRows, prepare_rows

_MAX_IMPORTANCE_ROWS = 4096


def evaluate(saved: SavedModel, table: Table) -> dict[str, Any]:
    """Computes a model's metrics on a labelled table.

    Args:
        saved: The result of `tabular.train`, or any loaded model that has a schema with a label.
        table: A table with labels that was read with `schema=saved.schema`.

    Returns:
        A dict of JSON data. `"loss"` is the log-loss or the mean squared error, and `"baseline"`
        has the metrics of the best constant prediction. Regression adds `"root_mean_squared_error"`
        and `"mean_absolute_error"`, whose baseline predicts the median. Classification adds
        `"accuracy"`, `"roc_auc"` if there are two classes, `"confusions"` as a list of
        `[true class, predicted class, count]`, and `"reliability"` as a list of
        `[fraction of rows, mean confidence, accuracy]`, one for each range of confidence. A row's
        confidence is the probability of its predicted class.

    >>> import pyarrow
    >>> from jaxnn import read_table, tabular
    >>> rows = {"size": [1, 2, 3, 7, 8, 9], "kind": ["cat"] * 3 + ["dog"] * 3}
    >>> table, key = read_table(pyarrow.table(rows)), jax.random.key(0)
    >>> new = pyarrow.table({"size": [1, 2, 8, 9], "kind": ["cat", "dog", "dog", "dog"]})
    >>> saved = tabular.train(table, key=key, hidden=[])  # doctest: +SKIP
    >>> metrics = tabular.evaluate(saved, read_table(new, schema=saved.schema))  # doctest: +SKIP
    >>> metrics["accuracy"], metrics["confusions"]  # doctest: +SKIP
    (0.75, [[0, 0, 1], [1, 0, 1], [1, 1, 2]])
    """
    rows = _get_checked_rows(saved, table)
    return _score_rows(saved, rows.features, rows.y).compute_metrics(rows.y, rows.weights)


def importance(saved: SavedModel, table: Table, *, key: Array) -> dict[str, float]:
    """Computes permutation importance: how much the loss rises when a column is shuffled.

    Columns that carry the same information split their importance between them.

    Args:
        saved: The result of `tabular.train`, or any loaded model that has a schema with a label.
        table: Labelled rows that the model did not train on, read with `schema=saved.schema`. At
            most 4,096 are sampled. A small table is repeated up to 10 times, to reduce noise.
        key: The random key for the sample and the shuffles.

    Returns:
        The increase in loss by column name, from the largest to the smallest.

    >>> import pyarrow
    >>> from jaxnn import read_table, tabular
    >>> size, age, noise = np.random.default_rng(0).normal(size=(3, 200))
    >>> rows = pyarrow.table({"size": size, "age": age, "price": size + noise})
    >>> table, key = read_table(rows[:100], target="number"), jax.random.key(0)
    >>> saved = tabular.train(table, key=key, hidden=[])  # doctest: +SKIP
    >>> test_table = read_table(rows[100:], schema=saved.schema)  # doctest: +SKIP
    >>> increases = tabular.importance(saved, test_table, key=key)  # doctest: +SKIP
    >>> {name: round(value, 1) for name, value in increases.items()}  # doctest: +SKIP
    {'size': 2.0, 'age': 0.0}
    """
    rows = _get_checked_rows(saved, table)
    rng = np.random.default_rng(np.asarray(jax.random.key_data(checks.random_key(key))))
    sample = rng.permutation(len(rows.y))[:_MAX_IMPORTANCE_ROWS]
    sample = np.tile(sample, min(10, max(1, 2000 // len(sample))))
    values, y = rows.features.values[sample], rows.y[sample]

    def loss_with_shuffled(columns: slice) -> float:
        shuffled = values.copy()
        shuffled[:, columns] = values[rng.permutation(len(values)), columns]
        # `error` is each row's negative log-likelihood, or for regression its residual.
        error = _score_rows(saved, CompactFeatures(shuffled, saved.schema), y).error
        return float(np.mean(error if table.classes else error**2))

    base_loss = loss_with_shuffled(slice(0))  # An empty slice shuffles no column.
    # Each span is a table column. `compact` is its slice of `values`, which is not one-hot encoded.
    increases = {s.name: loss_with_shuffled(s.compact) - base_loss for s in rows.features.spans}
    return dict(sorted(increases.items(), key=lambda item: -item[1]))


def _get_checked_rows(saved: SavedModel, table: Table) -> LabelledRows:
    """Returns the table's rows, and raises if the model cannot be scored on them."""
    check_compatible(saved, table)
    classes, rows = get_classes(saved), prepare_rows(table)
    if table.classes != classes:
        raise ValueError(
            "the table has other classes than the model. Read it with schema=saved.schema."
        )
    if classes and ends_in_sigmoid(saved.model):
        raise ValueError(
            "the model ends in a sigmoid, which is not supported here. Use jaxnn.evaluate."
        )
    if not classes:
        # Look for values such as -999 in the labels. `check_compatible` covered the features, so
        # none of their rows are passed.
        sentinels.check_columns(rows.features.take(np.arange(0)), rows.y)
    return rows


def _score_rows(saved: SavedModel, features: CompactFeatures, y: np.ndarray) -> RowScores:
    scores = RowScores(len(y), len(get_classes(saved) or ()))
    for rows, outputs in iter_outputs(saved, features):
        if scores.num_classes:
            scores.set_log_probs(rows, outputs, y[rows])
        else:
            scores.set_residuals(rows, outputs - y[rows])
    return scores
