"""Parses dates and times in common written formats, and converts them to numeric features.

A date such as `01/02/2021` is ambiguous, so parsing keeps both interpretations, month first and
day first. The caller chooses between them once it has seen the entire column.
"""

import contextlib
import datetime
import functools
import re
from typing import NamedTuple

import numpy as np

_MONTHS = ["january", "february", "march", "april", "may", "june", "july", "august"]
_MONTHS += ["september", "october", "november", "december"]
# Accepts "sep", "sept" and "september".
_MONTH_NUMBERS = {name[:n]: i for i, name in enumerate(_MONTHS, 1) for n in (3, 4, 9)}
# A lowercase time at the end of a cell, such as "t14:30:05z" or " 2:30 pm +01:00". The groups are
# the hour, minute, second, am or pm, and the sign, hours and minutes of the UTC offset.
_TIME = re.compile(
    r"(?:^|,? +|(?<=\d)t)(\d\d?):([0-5]\d)(?::([0-5]\d(?:[.,]\d+)?))? ?(?:([ap])\.?m\.?)?"
    r" ?(?:z|utc|gmt)?(?:([-+])(\d\d):?(\d\d)?)?$"
)
_DAY = r"(?P<day>\d\d?)(?:st|nd|rd|th)?"
_MONTH_NAME = r"(?P<month>[a-z]{3,9})"
_YEAR = r"(?P<year>\d{4}|\d\d)"
_SEPARATOR = r"(?:[-/ ]|[.,] ?)"
_DATE_PATTERNS = [
    re.compile(r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? )?" + pattern)
    for pattern in (
        r"(?P<year>\d{4})([-/.])(?P<month>\d\d?|[a-z]{3,9})\2(?P<day>\d\d?)",  # 2021-03-14
        rf"(?P<month_or_day>\d\d?)([-/.]) ?(?P<day>\d\d?)\2 ?{_YEAR}",  # 03/14/21 or 14/03/21
        rf"{_DAY}{_SEPARATOR}?{_MONTH_NAME}{_SEPARATOR}?{_YEAR}",  # 14 march 2021
        rf"{_MONTH_NAME}{_SEPARATOR}{_DAY}{_SEPARATOR}{_YEAR}",  # march 14, 2021
        r"(?P<year>(?:19|20)\d\d)-(?P<month>\d\d)",  # 2021-03
        rf"{_MONTH_NAME}{_SEPARATOR}(?P<year>\d{{4}})",  # march 2021
    )
]
_UNIX_EPOCH = datetime.date(1970, 1, 1).toordinal()
# The period, in days, of each pair of sine and cosine features. Day 0 is 1 January 1970.
PERIOD_DAYS = {"year": 365.2425, "week": 7.0, "day": 1.0}


class Timestamp(NamedTuple):
    """A parsed date, time of day, or both.

    Attributes:
        days_if_month_first: Days since 1970 if the month is written before the day, or None if
            that gives no valid date.
        days_if_day_first: The same if the day is written before the month.
        hours: The local time of day, or None if the cell has no time.
        utc_offset: Hours ahead of UTC.
        has_date: False for a time of day with no date.
    """

    days_if_month_first: int | None
    days_if_day_first: int | None
    hours: float | None
    utc_offset: float
    has_date: bool = True

    @property
    def day_first(self) -> bool | None:
        """Whether the day is written first. None unless exactly one order gives a valid date."""
        if (self.days_if_month_first is None) == (self.days_if_day_first is None):
            return None
        return self.days_if_month_first is None


@functools.lru_cache(maxsize=4096)
def _parse_days(text: str) -> tuple[int | None, int | None]:
    """Returns the days since 1970 as `(month first, day first)`, with None for an invalid date."""
    match = next(filter(None, (pattern.fullmatch(text) for pattern in _DATE_PATTERNS)), None)
    if match is None:
        return None, None
    fields = match.groupdict()
    year, day, month = int(fields["year"]), int(fields.get("day", 1)), fields.get("month", "")
    if len(fields["year"]) != 4:
        year += 2000 if year < 69 else 1900  # The same rule as `%y` in `strptime`.

    def days_since_1970(month: int, day: int) -> int | None:
        with contextlib.suppress(ValueError):
            return datetime.date(year, month, day).toordinal() - _UNIX_EPOCH
        return None

    if not month:  # Two numbers, in either order, matched `month_or_day` and `day`.
        first, second = int(fields["month_or_day"]), day
        return days_since_1970(first, second), days_since_1970(second, first)
    days = days_since_1970(int(month) if month.isdigit() else _MONTH_NUMBERS.get(month, 0), day)
    return days, days


def parse(cell: str) -> Timestamp | None:
    """Parses a stripped cell as a date, a time of day or both. Returns None for other text."""
    if not 3 < len(cell) < 60:
        return None
    text = " ".join(cell.lower().split())
    hours, utc_offset = None, 0.0
    if time := _TIME.search(text):
        hour, minute, second, am_pm, sign, offset_hours, offset_minutes = time.groups()
        hours = float(hour)
        if am_pm:
            hours = hours % 12 + (12 if am_pm == "p" else 0)
        hours += int(minute) / 60 + float((second or "0").replace(",", ".")) / 3600
        if sign:
            utc_offset = (int(offset_hours) + int(offset_minutes or 0) / 60) * int(f"{sign}1")
        text = text[: time.start()]
        if not text:
            # A time alone. With an offset, it may be a range such as 09:00-17:00.
            return None if sign else Timestamp(0, 0, hours, utc_offset, has_date=False)
    days = _parse_days(text)
    if days == (None, None) or (hours or 0) > 24:
        return None
    return Timestamp(*days, hours, utc_offset)


def may_be_a_century_late(cell: str, timestamp: Timestamp) -> bool:
    """Returns whether a two-digit year has put the date over ten years (3652 days) from now."""
    days = timestamp.days_if_month_first
    if days is None:
        days = timestamp.days_if_day_first
    is_future = days is not None and days + _UNIX_EPOCH > datetime.date.today().toordinal() + 3652
    return is_future and not re.search(r"\d{4}", _TIME.sub("", cell.lower()))


def choose_features(timestamps: list[Timestamp]) -> list[str]:
    """Returns the names of a column's features: "days" or "hours", then sines and cosines."""
    has_dates = any(timestamp.has_date for timestamp in timestamps)
    names = ["days", "year sin", "year cos", "week sin", "week cos"] if has_dates else ["hours"]
    if any(timestamp.hours for timestamp in timestamps):
        names += ["day sin", "day cos"]
    return names


def compute_features(
    timestamps: list[Timestamp], day_first: bool | None, names: list[str]
) -> np.ndarray:
    """Returns the named features, of shape `(len(names), len(timestamps))`.

    The feature "days" follows UTC, and the periodic features follow the local clock.
    """
    days = np.array(
        [t.days_if_day_first if day_first else t.days_if_month_first for t in timestamps], float
    )
    hours, offsets = np.array([(t.hours or 0, t.utc_offset) for t in timestamps]).reshape(-1, 2).T
    features = {"days": days + (hours - offsets) / 24, "hours": hours}
    for name, period in PERIOD_DAYS.items():
        angle = 2 * np.pi * (days % period + hours / 24) / period
        features |= {f"{name} sin": np.sin(angle), f"{name} cos": np.cos(angle)}
    return np.array([features[name] for name in names])
