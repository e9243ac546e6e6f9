"""Rejects sentinel values: numbers such as -999 that a data set uses to mean "missing".

A model would treat a sentinel as a real, extreme measurement. The errors ask the user to declare it
with the `missing` option of `read_table`. Callers rewrite the phrase "list it in the option
missing" for the command line and for scikit-learn, so it must stay as it is.

A column's `entry` is its description in the table's schema, and `span.compact.start` is its index
in `features.values`.
"""

import re

import numpy as np

from jaxnn._core.types import Json
from jaxnn.tabular._reader.cells import quote_cell
from jaxnn.tabular._reader.features import CompactFeatures, get_kind
from jaxnn.tabular._recipe.ranges import distance_outside

# A column with fewer values, besides any sentinels, holds codes or doses, which may lie far apart.
_MIN_DISTINCT_VALUES = 5


def check_columns(features: CompactFeatures, y: np.ndarray) -> None:
    """Raises if a numeric feature or the regression target appears to contain a sentinel.

    Columns for which the user has set the `missing` option are not checked.
    """
    columns = [
        (span.entry, features.values[:, span.compact.start])
        for span in features.spans
        if get_kind(span.entry) == "number"
    ]
    if y.ndim == 2:  # Regression targets have shape `(rows, 1)`, and class labels `(rows,)`.
        columns.append((features.schema["label"], y[:, 0]))
    problems = []
    for entry, values in columns:
        sentinel = None if "missing" in entry else _find_sentinel(values[np.isfinite(values)])
        if sentinel is not None:
            count = (values == sentinel).sum()
            problems.append(f"{_title(entry)} has the value {sentinel:g} in {count:,} of its rows")
    if problems:
        raise ValueError(
            f"{'; '.join(problems[:20])}. That is far from the other values, so it may stand for a "
            "missing value. If it does, list it in the option missing. If the value is real, "
            "set that option, for that column only, to another text, such as NA."
        )


def check_new_rows(ranges: Json, features: CompactFeatures) -> None:
    """Raises if rows to predict have a likely sentinel outside the columns' training `ranges`.

    There may be only one new row, so a value need not be repeated to count as a sentinel.
    """
    for span, seen in zip(features.spans, ranges["columns"], strict=True):
        if not seen or get_kind(span.entry) != "number" or seen["low"] == seen["high"]:
            continue
        values, low, high = features.values[:, span.compact.start], seen["low"], seen["high"]
        outside = values[distance_outside(values, seen) > 0]
        for value, count in zip(*np.unique(outside, return_counts=True), strict=True):
            is_far = max(low - value, value - high) > high - low
            is_suspect_negative = value < 0 and (low >= 0 or count > 2)
            is_suspect_repdigit = _is_repdigit(value) and (is_far or value < 0 <= low)
            if (is_far and is_suspect_negative) or is_suspect_repdigit:
                raise ValueError(
                    f"data row {(values == value).argmax() + 1} has {value:g} in "
                    f"{_title(span.entry)}, which ran from {low:g} to {high:g} in training. If "
                    "that means missing, list it in the option missing. If it is real, the model "
                    "has seen nothing like it: leave the row out, or train on such rows."
                )


def _title(entry: Json) -> str:
    """Returns how messages refer to the column that this entry of a schema describes."""
    role = "the label" if "classes" in entry else "the column"
    return f"{role} {quote_cell(entry['name']) if entry['name'] else entry['position']}"


def _is_repdigit(value: float) -> bool:
    """Returns whether a value is one digit repeated, such as -99 or 999.9, but not 11 to 88."""
    return abs(value) > 88 and bool(re.fullmatch(r"-?(\d)\1+(\.\1+)?", f"{value:.12g}"))


def _find_sentinel(values: np.ndarray) -> float | None:
    """Returns a repeated extreme value that a wide gap separates from the others, or None.

    Zero is never a sentinel. Nor is a bound that values were clipped to, which has no such gap.
    """
    distinct, counts = np.unique(values, return_counts=True)
    for is_low_end, extremes_first in ((True, distinct), (False, distinct[::-1])):
        # There may be two sentinels, such as -999 for "not asked" and -888 for "refused".
        for num_sentinels in (1, 2):
            rest = extremes_first[num_sentinels:]
            if len(rest) < _MIN_DISTINCT_VALUES:
                break
            value = extremes_first[num_sentinels - 1]
            is_suspect = counts[distinct == value][0] > 2 or _is_repdigit(value)
            if is_low_end and value < 0 <= rest[0]:  # No other value is negative.
                min_gap = np.ptp(np.quantile(rest, [0.25, 0.75])) / 4
            elif value < 0 or _is_repdigit(value):
                min_gap = 2 * np.ptp(rest)
            else:  # Large positive amounts are often far apart.
                min_gap = 10 * np.ptp(rest)
            gap, next_gap = abs(value - rest[0]), abs(rest[1] - rest[0])
            if value and is_suspect and gap > max(min_gap, 3 * next_gap):
                return float(value)
    return None
