"""Fits the preprocessing that turns a table's features into the inputs of the networks.

The preprocessing is a scaler followed by a `TableColumns` layer. Its output has three sections:
scaled numbers, 0/1 flags, and a category code for each text column that needs an embedding.

`CompactFeatures` stores a text column as one category index, and expands it to one-hot features on
demand. Its `spans` give each column's schema entry, name, and slice in both layouts.

A scaler is a dict of arrays with one value per expanded feature. `standardize` computes
`(x - mean) / scale`, clips that to `[-limit, limit]`, and replaces NaN by `missing`.
"""

from typing import NamedTuple

import numpy as np

from jaxnn._core.types import State
from jaxnn._data.scaling import Scaler, standardize
from jaxnn.tabular._layers import CLIP_LIMIT, MISSING_VALUE, TableColumns, TableFeatures
from jaxnn.tabular._reader.dates import PERIOD_DAYS
from jaxnn.tabular._reader.features import CompactFeatures
from jaxnn.tabular._reader.table import iter_pieces

_MAX_ONE_HOT_CATEGORIES = 48  # A column with more categories gets an embedding.
_EMBEDDING_SIZE = 8
_MAX_QUANTILE_ROWS = 50_000


class Encoding(NamedTuple):
    """A fitted preprocessing, and its result on the training table.

    Attributes:
        scaler: The argument of `standardize`.
        columns: The layer that selects among the standardized features.
        num_numbers: How many of that layer's outputs are scaled numbers.
        x: The preprocessed table, in float32.
        train_mask: The rows that the scaler was fitted on, or None for all rows.
    """

    scaler: Scaler
    columns: TableColumns
    num_numbers: int
    x: np.ndarray
    train_mask: np.ndarray | None = None

    def make_input_layer(self, bins: int, waves: int) -> TableFeatures:
        """Returns the first layer, with `bins` bins and `waves` periodic features per number."""
        categories = tuple(stop - start for start, stop in self.columns.coded)
        num_flags = len(self.columns.kept) - self.num_numbers
        return TableFeatures(self.num_numbers, num_flags, categories, _EMBEDDING_SIZE, bins, waves)

    def fit_bins(self, bins: int) -> State:
        """Returns the input layer's state, with bins at the quantiles of the training rows.

        The state has each bin's center under "edge", and 1 / its width under "slope".
        """
        x = self.x if self.train_mask is None else self.x[self.train_mask]
        state = {name: np.zeros((bins, self.num_numbers), np.float32) for name in ("edge", "slope")}
        sample = x[:: 1 + len(x) // _MAX_QUANTILE_ROWS, : self.num_numbers]
        for i, column in enumerate(sample.T):
            column = column[column != MISSING_VALUE]
            edges = np.unique(column)
            if len(edges) > bins + 1:
                # Mix in extra copies of every distinct value, so that a very frequent value does
                # not use up most of the quantiles.
                copies = -(-len(column) // len(edges) // 4)
                column = np.concatenate([edges] * copies + [column])
                quantiles = np.quantile(column, np.linspace(0, 1, bins + 1), method="nearest")
                edges = np.unique(quantiles)
            used_bins = max(0, len(edges) - 1)
            state["edge"][:used_bins, i] = edges[:-1] / 2 + edges[1:] / 2
            state["slope"][:used_bins, i] = 1 / np.maximum(np.diff(edges), 1e-6)
        return state


def _center_and_scale(values: np.ndarray) -> tuple[float, float]:
    """Returns the median and the interquartile range, with fallbacks if that range is tiny."""
    low, first_quartile, median, third_quartile, high = np.quantile(values, [0, 0.25, 0.5, 0.75, 1])
    inner_range = np.ptp(np.quantile(values, [0.01, 0.99]))
    if third_quartile > first_quartile:
        return median, max(third_quartile - first_quartile, inner_range / 16)
    return median, (inner_range or high - low) / 2


def fit_encoding(features: CompactFeatures) -> Encoding:
    """Fits the preprocessing. Constant features are dropped, so they cannot affect new data."""
    width = features.shape[1]
    scaler = {"mean": np.zeros(width), "scale": np.ones(width), "missing": np.zeros(width)}
    scaler["limit"] = np.full(width, CLIP_LIMIT)
    numbers: list[int] = []  # These three lists hold indices of expanded features.
    flags: list[int] = []
    embedded: list[tuple[int, int]] = []  # The start and stop of each column's one-hot range.
    for entry, name, one_hot, compact in features.spans:
        values = features.values[:, compact]
        if np.isinf(values).any():
            raise ValueError(f"{name!r} has an infinite value. Make it NaN to count as missing.")
        if entry["categories"] is None:  # A number or a date.
            for i, column in enumerate(values.T, one_hot.start):
                present = column[~np.isnan(column)]
                if not len(present):
                    continue
                has_missing = len(present) < len(column)
                low, high = present.min(), present.max()
                if high - low <= 8 * np.finfo(float).eps * abs(high):
                    if has_missing:  # The value is constant, but being missing may be informative.
                        scaler["mean"][i], scaler["missing"][i] = low, MISSING_VALUE
                        numbers.append(i)
                elif ((present == low) | (present == high)).all() and not has_missing:
                    # A column with only two values becomes a 0/1 flag.
                    scaler["mean"][i], scaler["scale"][i] = low, high - low
                    scaler["missing"][i] = (present == high).mean()
                    flags.append(i)
                else:
                    scaler["mean"][i], scaler["scale"][i] = _center_and_scale(present)
                    scaler["missing"][i] = MISSING_VALUE if has_missing else 0
                    numbers.append(i)
        elif one_hot.stop - one_hot.start > _MAX_ONE_HOT_CATEGORIES and not np.isnan(values).all():
            embedded.append((one_hot.start, one_hot.stop))
        else:  # Each category that occurs, but not in every row, becomes a flag.
            seen, counts = np.unique(values[values >= 0], return_counts=True)
            flags += (one_hot.start + seen[counts < len(values)].astype(int)).tolist()
    if not numbers and not flags and not embedded:
        # Give the model one input that is always 0, so that it can still learn the mean label.
        scaler["limit"][0] = 0
        flags = [0]
    columns = TableColumns(width, (*numbers, *flags), tuple(embedded))
    return Encoding(scaler, columns, len(numbers), _preprocess(scaler, columns, features))


def _preprocess(scaler: Scaler, columns: TableColumns, features: CompactFeatures) -> np.ndarray:
    pieces = (standardize(scaler, piece).astype(np.float32) for piece in iter_pieces(features))
    return np.concatenate([columns.select(piece, np) for piece in pieces])


def find_trends(features: CompactFeatures, times: np.ndarray | None) -> list[int]:
    """Returns the indices in `features.values` of the columns that are monotonic in time."""
    if times is None:
        return []
    order = np.argsort(times, kind="stable")
    trends = []
    for span in features.spans:
        if span.entry["categories"] is None:
            column = features.values[order, span.compact.start]
            diffs = np.diff(column[~np.isnan(column)])
            if np.count_nonzero(diffs) > 1 and ((diffs >= 0).all() or (diffs <= 0).all()):
                trends.append(span.compact.start)
    return trends


def refit_on_past(
    encoding: Encoding, features: CompactFeatures, train_mask: np.ndarray, trends: list[int]
) -> Encoding:
    """Refits the scaling of the numbers on the rows in `train_mask`, which precede the others.

    The columns in `trends` are clipped to their training range, because a trend need not continue.
    A periodic feature, such as the time of year, is zeroed until the training rows span two
    periods. Before that, it would only be another way to encode the date.
    """
    scaler = {name: np.array(array) for name, array in encoding.scaler.items()}
    numbers = encoding.columns.kept[: encoding.num_numbers]
    for entry, _, one_hot, compact in features.spans:
        columns = features.values[train_mask, compact].T
        days_spanned = np.fmax.reduce(columns[0]) - np.fmin.reduce(columns[0])  # Only for dates.
        # A date has several features, with names such as "days" and "year sin". Others have one.
        for offset, name in enumerate(entry.get("date", [""])):
            i = one_hot.start + offset
            if i not in numbers:
                continue
            present = columns[offset][~np.isnan(columns[offset])]
            period = PERIOD_DAYS.get(name.partition(" ")[0], 0) if compact.start in trends else 0
            if not len(present) or not np.ptp(present) or days_spanned < 2 * period:
                scaler["limit"][i] = 0  # Clips the feature to 0.
            elif compact.start + offset in trends:  # Maps the training range to [-2, 2].
                scaler["mean"][i] = present.min() / 2 + present.max() / 2
                scaler["scale"][i], scaler["limit"][i] = np.ptp(present) / 4, 2
            else:
                scaler["mean"][i], scaler["scale"][i] = _center_and_scale(present)
    x = _preprocess(scaler, encoding.columns, features)
    return encoding._replace(scaler=scaler, x=x, train_mask=train_mask)
