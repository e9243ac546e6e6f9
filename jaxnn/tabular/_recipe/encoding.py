"""From a table's features to what the networks train on."""

from typing import NamedTuple

import numpy as np

from jaxnn._core.types import State
from jaxnn._data.scaling import Scaler, standardize
from jaxnn.tabular._layers import LIMIT, MISSING, TableColumns, TableFeatures
from jaxnn.tabular._reader.dates import CYCLES
from jaxnn.tabular._reader.features import Coded, in_pieces

_MOST_FLAGS = 48  # A column with more categories gets an embedding.
_EMBEDDING = 8
_SAMPLE = 50_000


class Encoding(NamedTuple):
    scaler: Scaler
    columns: TableColumns
    numbers: int
    x: np.ndarray  # After both, in float32.
    known: np.ndarray | None = None  # The rows by which it is scaled, if those are not all.

    def layer(self, bins: int, waves: int) -> TableFeatures:
        """The networks' first layer."""
        sizes = tuple(stop - start for start, stop in self.columns.coded)
        flags = len(self.columns.kept) - self.numbers
        return TableFeatures(self.numbers, flags, sizes, _EMBEDDING, bins, waves)

    def bins(self, bins: int) -> State:
        """Its state, with the bins at the quantiles of the rows that are known."""
        x = self.x if self.known is None else self.x[self.known]
        state = {name: np.zeros((bins, self.numbers), np.float32) for name in ("edge", "slope")}
        for i, column in enumerate(x[:: 1 + len(x) // _SAMPLE, : self.numbers].T):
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
    return Encoding(scaler, columns, len(numbers), _applied(scaler, columns, table))


def _applied(scaler: Scaler, columns: TableColumns, table: Coded) -> np.ndarray:
    pieces = (standardize(scaler, piece).astype(np.float32) for piece in in_pieces(table))
    return np.concatenate([columns.pick(piece, np) for piece in pieces])


def trends(table: Coded, times: np.ndarray | None) -> list[int]:
    """The columns of numbers that only rise or only fall with time, as the date itself does."""
    if times is None:
        return []
    order, found = np.argsort(times, kind="stable"), []
    for place in (span.coded.start for span in table.spans if span.entry["categories"] is None):
        column = table.values[order, place]
        steps = np.diff(column[~np.isnan(column)])
        if np.count_nonzero(steps) > 1 and ((steps >= 0).all() or (steps <= 0).all()):
            found.append(place)
    return found


def by_the_past(whole: Encoding, table: Coded, known: np.ndarray, trending: list[int]) -> Encoding:
    """The same columns, scaled by the `known` rows alone.

    A trend is held at its latest value, since a drift need not go on. A cycle counts once it has
    come round twice: until then it is just another way to tell the date.
    """
    scaler = {name: np.array(array) for name, array in whole.scaler.items()}
    numbers = whole.columns.kept[: whole.numbers]
    for entry, _, wide, narrow in table.spans:
        columns = table.values[known, narrow].T
        days = np.fmax.reduce(columns[0]) - np.fmin.reduce(columns[0])
        for offset, part in enumerate(entry.get("date", [""])):
            i, present = wide.start + offset, columns[offset][~np.isnan(columns[offset])]
            if i not in numbers:
                continue
            cycle = CYCLES.get(part.partition(" ")[0], 0) * (narrow.start in trending)
            if not len(present) or not np.ptp(present) or days < 2 * cycle:
                scaler["limit"][i] = 0
            elif narrow.start + offset in trending:
                scaler["mean"][i] = present.min() / 2 + present.max() / 2
                scaler["scale"][i], scaler["limit"][i] = np.ptp(present) / 4, 2
            else:
                scaler["mean"][i], scaler["scale"][i] = _center_and_scale(present)
    return whole._replace(scaler=scaler, x=_applied(scaler, whole.columns, table), known=known)
