"""From a table's features to what the networks train on."""

from typing import NamedTuple

import numpy as np

from jaxnn._core.types import State
from jaxnn._data.scaling import Scaler, standardize
from jaxnn.tabular._layers import LIMIT, MISSING, TableColumns, TableFeatures
from jaxnn.tabular._reader.features import Coded, in_pieces

_MOST_FLAGS = 48  # A column with more categories gets an embedding.
_EMBEDDING = 8
_SAMPLE = 50_000


class Encoding(NamedTuple):
    scaler: Scaler
    columns: TableColumns
    numbers: int
    x: np.ndarray  # After both, in float32.

    def layer(self, bins: int, waves: int) -> TableFeatures:
        """The networks' first layer."""
        sizes = tuple(stop - start for start, stop in self.columns.coded)
        flags = len(self.columns.kept) - self.numbers
        return TableFeatures(self.numbers, flags, sizes, _EMBEDDING, bins, waves)

    def bins(self, bins: int) -> State:
        """Its state, with the bins at the quantiles."""
        state = {name: np.zeros((bins, self.numbers), np.float32) for name in ("edge", "slope")}
        for i, column in enumerate(self.x[:: 1 + len(self.x) // _SAMPLE, : self.numbers].T):
            column = column[column != MISSING]
            edges, shares = np.unique(column), np.linspace(0, 1, bins + 1)
            if len(edges) > bins + 1:  # A value that fills several bins leaves them to the others.
                column = np.concatenate([edges] * -(-len(column) // len(edges) // 4) + [column])
                edges = np.unique(np.quantile(column, shares, method="nearest"))
            count = max(0, len(edges) - 1)
            state["edge"][:count, i] = edges[:-1] / 2 + edges[1:] / 2
            state["slope"][:count, i] = 1 / np.maximum(np.diff(edges), 1e-6)
        return state


def _center_and_scale(values: np.ndarray) -> tuple[float, float]:
    """The median, and the spread between the quartiles or, if that is slight, half the range."""
    low, first, median, third, high = np.quantile(values, [0, 0.25, 0.5, 0.75, 1])
    inner = np.ptp(np.quantile(values, [0.01, 0.99]))
    return median, max(third - first, inner / 16) if third > first else (inner or high - low) / 2


def encode(table: Coded) -> Encoding:
    """A feature that never varies is left out, so that it counts in no later file either."""
    width = table.shape[1]
    scaler = {"mean": np.zeros(width), "scale": np.ones(width), "missing": np.zeros(width)}
    scaler["limit"] = np.full(width, LIMIT)
    numbers, flags, coded = list[int](), list[int](), []
    for entry, name, wide, narrow in table.spans:
        values = table.values[:, narrow]
        if np.isinf(values).any():
            raise ValueError(f"{name!r} has an infinite value. Make it NaN to count as missing.")
        if entry["categories"] is None:
            for i, column in enumerate(values.T, wide.start):
                present = column[~np.isnan(column)]
                if not len(present):
                    continue
                low, high = present.min(), present.max()
                if high - low <= 8 * np.finfo(float).eps * abs(high):
                    if len(present) < len(column):
                        scaler["mean"][i], scaler["missing"][i] = low, MISSING
                        numbers.append(i)
                elif ((present == low) | (present == high)).all() and len(present) == len(column):
                    scaler["mean"][i], scaler["scale"][i] = low, high - low
                    scaler["missing"][i] = (present == high).mean()
                    flags.append(i)
                else:
                    scaler["mean"][i], scaler["scale"][i] = _center_and_scale(present)
                    scaler["missing"][i] = MISSING if len(present) < len(column) else 0
                    numbers.append(i)
        elif wide.stop - wide.start > _MOST_FLAGS and not np.isnan(values).all():
            coded.append((wide.start, wide.stop))
        else:
            seen, counts = np.unique(values[values >= 0], return_counts=True)
            flags += (wide.start + seen[counts < len(values)].astype(int)).tolist()
    if not numbers and not flags and not coded:  # The model can still learn the labels' mean.
        scaler["limit"][0], flags = 0, [0]
    columns = TableColumns(width, (*numbers, *flags), tuple(coded))
    pieces = (standardize(scaler, piece).astype(np.float32) for piece in in_pieces(table))
    x = np.concatenate([columns.pick(piece, np) for piece in pieces])
    return Encoding(scaler, columns, len(numbers), x)
