"""Values that lie far from the others: marks for missing, and rows unlike any in training."""

import re

import numpy as np

from jaxnn._core.types import Json
from jaxnn.tabular._reader.cells import quoted
from jaxnn.tabular._reader.features import Coded, kind_of

# These are in multiples of the range that a column had in training.
_NEAR_FUTURE = 0.2  # So far ahead, folds in time have measured the errors.
_UNKNOWN = 0.5
_FEWEST_VALUES = 5  # Fewer different ones are codes or doses, of which any may lie apart.


def refuse_marks(features: Coded, y: np.ndarray) -> None:
    """A column for which the option `missing` is set is taken at its word."""
    columns = [
        (span.entry, features.values[:, span.coded.start])
        for span in features.spans
        if kind_of(span.entry) == "number"
    ]
    columns += [(features.schema["label"], y[:, 0])] if y.ndim == 2 else []
    found = [
        f"{_title(entry)} has the value {mark:g} in {(values == mark).sum():,} of its rows"
        for entry, values in columns
        if "missing" not in entry and (mark := _mark_among(values[np.isfinite(values)])) is not None
    ]
    if found:
        raise ValueError(
            f"{'; '.join(found[:20])}. That is far from the other values, so it looks like a mark "
            "for missing. If it is one, list it in the option missing. If it is real, give that "
            "option the cell that does mean missing there, such as NA."
        )


def _title(entry: Json) -> str:
    what = "the label" if "classes" in entry else "the column"
    return f"{what} {quoted(entry['name']) if entry['name'] else entry['position']}"


def _is_made_up(value: float) -> bool:
    """Whether it is one digit over and over, such as -99, -888 or 999.9."""
    return abs(value) > 88 and bool(re.fullmatch(r"-?(\d)\1+(\.\1+)?", f"{value:.12g}"))


def _mark_among(values: np.ndarray) -> float | None:
    """A spike at either end, beyond a wide gap. Zero is never one, nor is a cap with no gap."""
    distinct, counts = np.unique(values, return_counts=True)
    for sign, end in ((-1, distinct), (1, distinct[::-1])):
        for marks in (1, 2):  # Such as -999 for "not asked" beside -888 for "refused".
            if len(rest := end[marks:]) < _FEWEST_VALUES:
                break
            mark, gap = end[marks - 1], abs(end[marks - 1] - rest[0])
            is_spike = counts[distinct == mark][0] > 2 or _is_made_up(mark)
            is_the_only_negative = sign < 0 and mark < 0 <= rest[0]
            middle_half = np.ptp(np.quantile(rest, [0.25, 0.75]))
            # Large amounts lie far apart anyway.
            ranges = 2 if mark < 0 or _is_made_up(mark) else 10
            least = middle_half / 4 if is_the_only_negative else ranges * np.ptp(rest)
            if mark and is_spike and gap > max(least, 3 * abs(rest[1] - rest[0])):
                return float(mark)
    return None


def of_training(features: Coded, y: np.ndarray, trends: list[int]) -> Json:
    """For the model's metadata. A column that the model does not use has None."""

    def described(entry: Json, place: int) -> Json:
        column = features.values[:, place]
        if np.isnan(column).all():
            return None
        low, high = float(np.nanmin(column)), float(np.nanmax(column))
        return {"low": low, "high": high, "is_time": place in trends or "date" in entry}

    columns = [described(span.entry, span.coded.start) for span in features.spans]
    return {"columns": columns, "label": float(np.ptp(y))}


def refuse_new_marks(record: Json, features: Coded) -> None:
    """One new row may be all there is, so a value itself must look like a mark."""
    for span, seen in zip(features.spans, record["columns"], strict=True):
        if not seen or kind_of(span.entry) != "number" or seen["low"] == seen["high"]:
            continue
        values, low, high = features.values[:, span.coded.start], seen["low"], seen["high"]
        outside = values[_beyond(values, seen) > 0]
        for value, count in zip(*np.unique(outside, return_counts=True), strict=True):
            is_far = max(low - value, value - high) > high - low
            is_odd = value < 0 and (low >= 0 or count > 2)
            if (is_far and is_odd) or (_is_made_up(value) and (is_far or value < 0 <= low)):
                raise ValueError(
                    f"data row {(values == value).argmax() + 1} has {value:g} in "
                    f"{_title(span.entry)}, which ran from {low:g} to {high:g} in training. If "
                    "that means missing, list it in the option missing. If it is real, the model "
                    "has seen nothing like it: leave the row out, or train on such rows."
                )


def _beyond(values: np.ndarray, seen: Json) -> np.ndarray:
    return np.fmax(np.maximum(seen["low"] - values, values - seen["high"]), 0)


def further_widths(record: Json, features: Coded) -> np.ndarray:
    """What a row's interval gains on each side, for lying outside the training data.

    A column might move the label over all of its range, and go on doing so. Far out, and for an
    unseen category, the width is infinite.
    """
    shares = np.zeros(len(features.values))
    for span, seen in zip(features.spans, record["columns"], strict=True):
        values = features.values[:, span.coded.start]
        if seen and kind_of(span.entry) == "text":
            shares[(values < 0) | (_beyond(values, seen) > 0)] = np.inf
        elif seen and seen["high"] > seen["low"]:
            share = _beyond(values, seen) / (seen["high"] - seen["low"])
            shares = np.maximum(shares, share - _NEAR_FUTURE * seen["is_time"])
    return np.where(shares > _UNKNOWN, np.inf, shares.clip(max=1) * record["label"])
