"""Records each column's range in the training data, and widens prediction intervals outside it.

`features.spans` has one item per column: `span.entry` is its description in the table's schema, and
`span.compact.start` its index in `features.values`. A text column holds category indices.
"""

import numpy as np

from jaxnn._core.types import Json
from jaxnn.tabular._reader.features import CompactFeatures, get_kind

# Both are distances outside a column's training range, as fractions of that range's width.
_MAX_EXTRAPOLATION = 0.5  # Beyond this, the interval is infinite.
# A time column adds no width up to here, since cross-validation measured the errors this far ahead.
_TIME_ALLOWANCE = 0.2


def record_ranges(features: CompactFeatures, y: np.ndarray, trends: list[int]) -> Json:
    """Returns the ranges of the columns and the label, as JSON data for the model's metadata.

    The range is None for a column with no values, which the model does not use. `trends` has the
    indices of the columns that only rise or only fall over time.
    """

    def describe(entry: Json, index: int) -> Json:
        column = features.values[:, index]
        if np.isnan(column).all():
            return None
        low, high = float(np.nanmin(column)), float(np.nanmax(column))
        return {"low": low, "high": high, "is_time": index in trends or "date" in entry}

    columns = [describe(span.entry, span.compact.start) for span in features.spans]
    return {"columns": columns, "label": float(np.ptp(y))}


def distance_outside(values: np.ndarray, column_range: Json) -> np.ndarray:
    """Returns each value's distance from the range, which is 0 inside the range and for NaN."""
    return np.fmax(np.maximum(column_range["low"] - values, values - column_range["high"]), 0)


def extrapolation_widths(ranges: Json, features: CompactFeatures) -> np.ndarray:
    """Returns the width to add to each side of each row's prediction interval.

    In the worst case, the label is linear in a single column, and stays so outside that column's
    range. So a value that overshoots the range by 10% adds 10% of the label's range. For a value
    far outside, and for an unseen category, the width is infinite.
    """
    distances = np.zeros(len(features.values))
    for span, seen in zip(features.spans, ranges["columns"], strict=True):
        values = features.values[:, span.compact.start]
        if seen and get_kind(span.entry) == "text":  # An unknown category has the index -1.
            distances[(values < 0) | (distance_outside(values, seen) > 0)] = np.inf
        elif seen and seen["high"] > seen["low"]:
            distance = distance_outside(values, seen) / (seen["high"] - seen["low"])
            allowance = _TIME_ALLOWANCE if seen["is_time"] else 0
            distances = np.maximum(distances, distance - allowance)
    return np.where(distances > _MAX_EXTRAPOLATION, np.inf, distances.clip(max=1) * ranges["label"])
