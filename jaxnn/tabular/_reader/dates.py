"""Dates and times as people write them, and the numbers that they become."""

import contextlib
import datetime
import functools
import re
from typing import NamedTuple

import numpy as np

_MONTHS = ["january", "february", "march", "april", "may", "june", "july", "august"]
_MONTHS += ["september", "october", "november", "december"]
_NUMBERS = {name[:n]: i for i, name in enumerate(_MONTHS, 1) for n in (3, 4, 9)}
_TIME = re.compile(
    r"(?:^|,? +|(?<=\d)t)(\d\d?):([0-5]\d)(?::([0-5]\d(?:[.,]\d+)?))? ?(?:([ap])\.?m\.?)?"
    r" ?(?:z|utc|gmt)?(?:([-+])(\d\d):?(\d\d)?)?$"
)
_DAY, _NAME = r"(?P<day>\d\d?)(?:st|nd|rd|th)?", r"(?P<month>[a-z]{3,9})"
_YEAR, _GAP = r"(?P<year>\d{4}|\d\d)", r"(?:[-/ ]|[.,] ?)"
_DATES = [
    re.compile(r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? )?" + form)
    for form in (
        r"(?P<year>\d{4})([-/.])(?P<month>\d\d?|[a-z]{3,9})\2(?P<day>\d\d?)",
        rf"(?P<either>\d\d?)([-/.]) ?(?P<day>\d\d?)\2 ?{_YEAR}",
        rf"{_DAY}{_GAP}?{_NAME}{_GAP}?{_YEAR}",
        rf"{_NAME}{_GAP}{_DAY}{_GAP}{_YEAR}",
        r"(?P<year>(?:19|20)\d\d)-(?P<month>\d\d)",
        rf"{_NAME}{_GAP}(?P<year>\d{{4}})",
    )
]
_EPOCH = datetime.date(1970, 1, 1).toordinal()
# Each cycle's length in days. Day 0 is 1 January 1970.
CYCLES = {"year": 365.2425, "week": 7.0, "day": 1.0}


class Moment(NamedTuple):
    """Days since 1970 with the month first and with the day first, or None for no such date."""

    month_first: int | None
    day_first: int | None
    hours: float | None  # On the local clock.
    zone: float  # Hours ahead of UTC.
    has_date: bool = True

    @property
    def order(self) -> bool | None:
        """Whether the day must be first, if the cell tells."""
        return (
            None
            if (self.month_first is None) == (self.day_first is None)
            else self.month_first is None
        )


@functools.lru_cache(maxsize=4096)
def _days(text: str) -> tuple[int | None, int | None]:
    found = next(filter(None, (form.fullmatch(text) for form in _DATES)), None)
    if found is None:
        return None, None
    parts = found.groupdict()
    year, day, month = int(parts["year"]), int(parts.get("day", 1)), parts.get("month", "")
    year += 0 if len(parts["year"]) == 4 else 2000 if year < 69 else 1900

    def count(month: int, day: int) -> int | None:
        with contextlib.suppress(ValueError):
            return datetime.date(year, month, day).toordinal() - _EPOCH
        return None

    if not month:
        return count(int(parts["either"]), day), count(day, int(parts["either"]))
    days = count(int(month) if month.isdigit() else _NUMBERS.get(month, 0), day)
    return days, days


def fields(cell: str) -> Moment | None:
    """What a stripped cell says, if it is a date, a time of day or both."""
    if not 3 < len(cell) < 60:
        return None
    text, hours, zone = " ".join(cell.lower().split()), None, 0.0
    if time := _TIME.search(text):
        hour, minute, second, half, sign, ahead, more = time.groups()
        hours = float(int(hour) % 12 + 12 * (half == "p") if half else hour)
        hours += int(minute) / 60 + float((second or "0").replace(",", ".")) / 3600
        zone = (int(ahead) + int(more or 0) / 60) * int(f"{sign}1") if sign else 0.0
        if not (text := text[: time.start()]):
            return None if sign else Moment(0, 0, hours, zone, has_date=False)
    days = _days(text)
    return None if days == (None, None) or (hours or 0) > 24 else Moment(*days, hours, zone)


def may_be_a_century_late(cell: str, moment: Moment) -> bool:
    """Whether a year of two digits has put the date over ten years ahead."""
    days = moment.day_first if moment.month_first is None else moment.month_first
    is_future = days is not None and days + _EPOCH > datetime.date.today().toordinal() + 3652
    return is_future and not re.search(r"\d{4}", _TIME.sub("", cell.lower()))


def parts_for(moments: list[Moment]) -> list[str]:
    """The names of the features: the trend, and each cycle that the cells can show."""
    dated, timed = any(m.has_date for m in moments), any(m.hours for m in moments)
    cycles = [*(["year", "week"] if dated else []), *(["day"] if timed else [])]
    return ["days" if dated else "hours", *(f"{c} {f}" for c in cycles for f in ("sin", "cos"))]


def features(moments: list[Moment], day_first: bool | None, parts: list[str]) -> np.ndarray:
    """One row for each part. The trend follows UTC, and the cycles follow the local clock."""
    days = np.array([m.day_first if day_first else m.month_first for m in moments], float)
    hours, zones = np.array([(m.hours or 0, m.zone) for m in moments]).reshape(-1, 2).T
    known = {"days": days + (hours - zones) / 24, "hours": hours}
    for name, length in CYCLES.items():
        angle = 2 * np.pi * (days % length + hours / 24) / length
        known |= {f"{name} sin": np.sin(angle), f"{name} cos": np.cos(angle)}
    return np.array([known[part] for part in parts])
