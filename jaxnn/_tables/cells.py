"""What one cell says: nothing, a number or a word."""

import decimal
import math
import re
import unicodedata
from collections.abc import Iterable

MISSING = {"", "na", "n/a", "#n/a", "#na", "<na>", "nan", "-nan", "null", "?", "\\n"}
# These can be real classes or categories, so they are missing only among numbers.
NO_NUMBER = MISSING | {"none", "missing", "n.a.", "-", "--", ".", "\u2013", "\u2014"}

_PLAIN = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?", re.ASCII)
_EITHER = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}", re.ASCII)
_GROUPED = re.compile(
    r"[+-]?[1-9]\d{0,2}([.,' \xa0\u202f\u2019])\d{3}(?:\1\d{3})*(?:(?!\1)([.,])\d+)?", re.ASCII
)
_WITH_UNIT = re.compile(
    r"[-+(]?\s?[$€£¥]?\s?[-+]?\d[\d.,' \xa0]*\s?[%$€£¥]?\)?|[+-]?inf(inity)?", re.I
)


def quoted(cell: str) -> str:
    """A cell for a message: short, and with control characters spelled out."""
    return repr(cell if len(cell) <= 40 else cell[:40] + "...")


def readings(cell: str) -> dict[str, float]:
    """The number that a stripped cell is, for each decimal mark under which it is one."""
    cell, found = cell.replace("\u2212", "-"), {}
    grouped = _GROUPED.fullmatch(cell)
    for mark, other in (".,", ",."):
        if other not in cell and _PLAIN.fullmatch(plain := cell.replace(mark, ".")):
            found[mark] = float(plain)
        elif grouped and grouped[1] != mark and grouped[2] in (None, mark):
            found[mark] = float(cell.replace(grouped[1], "").replace(mark, "."))
    return found


def is_word(cell: str) -> bool:
    return cell.lower() not in NO_NUMBER and not looks_numeric(cell)


def looks_numeric(cell: str) -> bool:
    """Whether a stripped cell is meant as a number, even one that cannot be used, such as $5."""
    if readings(cell):
        return True
    return bool(_WITH_UNIT.fullmatch(cell)) and any(sign in cell.lower() for sign in "%$€£¥(i")


def canonical(cell: str) -> str:
    """A class's or category's name, in which `1`, `1.0` and `1,00` are the same."""
    plain = cell if _EITHER.fullmatch(cell) else cell.replace(",", ".")
    if len(plain) > 28 or not _PLAIN.fullmatch(plain) or re.search(r"[eE].?\d{3}", plain):
        return unicodedata.normalize("NFC", cell)
    return format(decimal.Decimal(plain).normalize() + 0, "f")


def loosely(name: str) -> str:
    """What two spellings of one word share. Single letters may differ by case on purpose."""
    return unicodedata.normalize("NFKC", name).casefold().rstrip(".") if len(name) > 1 else name


def in_order(names: Iterable[str]) -> list[str]:
    """Sorted by value if all are numbers, and otherwise as text."""
    names = sorted(names)
    return sorted(names, key=float) if all(map(_PLAIN.fullmatch, names)) else names


class Numbers:
    """Reads one file's numbers, and learns from the clear ones what `1,234` means in it."""

    def __init__(self, mark: str | None) -> None:
        self.given = mark
        self.shown: set[str] = set()  # The decimal marks that cells with a comma have proved.
        self.points_group = False
        self.points_were_read = False

    @property
    def mark(self) -> str:
        return self.given or ("," if self.shown == {","} else ".")

    @property
    def points_are_plain(self) -> bool:
        """Whether every point can be taken for a decimal point."""
        return self.given == "." or (self.given is None and "," not in self.shown)

    def learn(self, cells: Iterable[str]) -> None:
        for cell in cells:
            if len(found := readings(cell.strip())) == 1:
                self.shown.update(found)
                self.points_group |= "," in found and "." in cell

    def read(self, cell: str) -> float:
        """The value of a stripped cell, or a ValueError that says what is wrong with it."""
        if cell.lower() in NO_NUMBER:
            return math.nan
        found = readings(cell)
        if self.given:
            found = {mark: value for mark, value in found.items() if mark == self.given}
        elif "," in cell and self.points_were_read and "," in found and self.shown != {"."}:
            raise ValueError(_unclear(cell, "has a comma, but earlier numbers have points"))
        if not found:
            raise ValueError(stray(cell))
        if len(set(found.values())) > 1:
            if "," in cell:
                clear = len(self.shown) == 1
            else:
                clear = "," not in self.shown or (self.points_group and self.mark == ",")
            if not clear:
                raise ValueError(_unclear(cell, f"could be {found['.']:g} or {found[',']:g}"))
        value = found.get(self.mark, next(iter(found.values())))
        if math.isinf(value):
            raise ValueError(f"{quoted(cell)} is too large for a float. Mend or empty the cell.")
        return value


def stray(cell: str) -> str:
    return (
        f"{quoted(cell)} is not a plain number, but the column holds numbers. Mend or empty the "
        "cell, or name the column in the option categorical or ignore."
    )


def _unclear(cell: str, why: str) -> str:
    return f"{quoted(cell)} {why}. Set the option decimal to '.' or ','."
