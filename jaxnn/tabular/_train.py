"""Defines `tabular.train`. The training itself is in the `_recipe` package."""

from __future__ import annotations

from collections.abc import Sequence

from jaxnn._core.types import Array
from jaxnn._files.models import SavedModel
from jaxnn.tabular._reader.table import Table
from jaxnn.tabular._recipe.families import TrainOptions
from jaxnn.tabular._recipe.leakage import warn_of_ids_and_leaks
from jaxnn.tabular._recipe.rows import RowValues, prepare_rows
from jaxnn.tabular._recipe.training import screen_rows, train_ensemble


def train(
    table: Table,
    *,
    key: Array,
    seconds: float | None = None,
    weights: RowValues | None = None,
    groups: RowValues | None = None,
    times: RowValues | None = None,
    hidden: Sequence[int] | None = None,
    epochs: int | None = None,
    learning_rate: float | None = None,
    batch_size: int | None = None,
    progress: bool | None = None,
    random_folds: bool = False,
) -> SavedModel:
    """Trains linear models and small networks with 5-fold cross-validation, and averages the best.

    The rows are split into five parts, called folds. Each model is trained five times, and scored
    on the fold that it did not see.

    Random folds would give scores that are too good if the rows form groups (such as the visits of
    one patient), have near duplicates, or drift over time. If training detects one of these cases,
    it chooses the folds to match, with a warning. A column that looks like an id or gives away the
    label also gets a warning.

    Args:
        table: The features and labels, from `read_table`.
        key: The random key for the folds, the initial weights and the shuffling.
        seconds: A time limit. Compilation and the epoch in progress cannot be interrupted, and at
            least one model always trains. If the limit is reached, the result is not reproducible.
        weights: Sample weights of shape `(rows,)`. Rows of weight 0 are dropped.
        groups: The group of each row, such as its patient, of shape `(rows,)`. No group is split
            between folds, and a column that holds these same values is not used as a feature.
        times: A date or number for each row, of shape `(rows,)`. All metrics then come from rows
            later than those trained on, and the returned model is trained on all rows.
        hidden: The widths of the hidden layers of every network. `[]` trains only linear models.
            None trains both linear models and networks.
        epochs: The maximum number of epochs for each network.
        learning_rate: The peak of every network's learning rate schedule.
        batch_size: None chooses a size from 32 to 1,024, depending on the number of rows.
        progress: Whether to show a progress bar. None shows one on a terminal or in a notebook.
        random_folds: Whether to skip detecting groups and drift. Set it if you will predict for the
            same groups and time period as in training. `groups` and `times` still apply.

    Returns:
        A `SavedModel`, to pass to `tabular.predict`. Its `model` maps
        `standardize(saved.scaler, table.x)` to logits or regression outputs.
        `metadata["out_of_fold"]` has the metrics of `tabular.evaluate`, with each row scored by
        networks that were neither trained nor selected on it. `metadata["folds"]` describes the
        folds, and lists any detected groups or drift under `"found"`.

    Raises:
        ValueError: A numeric column has a value, such as -999, that seems to mark missing data.

    >>> import pyarrow
    >>> from jaxnn import read_table, tabular
    >>> rows = {"size": [1, 2, 3, 7, 8, 9], "kind": ["cat"] * 3 + ["dog"] * 3}
    >>> table = read_table(pyarrow.table(rows))
    >>> saved = tabular.train(table, key=jax.random.key(0), hidden=[])
    >>> tabular.predict(saved, table).argmax(axis=1).tolist()
    [0, 0, 0, 1, 1, 1]
    """
    options = TrainOptions(seconds, hidden, epochs, learning_rate, batch_size)
    # `screen_rows` rejects values such as -999, and detects groups and drift.
    rows = screen_rows(prepare_rows(table, weights, groups, times), random_folds)
    warn_of_ids_and_leaks(rows)
    return train_ensemble(table, rows, key, options, progress)
