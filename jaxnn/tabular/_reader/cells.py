"""What one cell says: nothing, a number, an amount or a word."""

import decimal
import re
import unicodedata
from collections.abc import Iterable

MISSING = {"", "na", "n/a", "#n/a", "#na", "<na>", "nan", "-nan", "null", "?", "\\n"}
# These can be real classes or categories, so they are missing only among numbers.
NO_NUMBER = MISSING | {"none", "missing", "n.a.", "-", "--", ".", "\u2013", "\u2014"}

_PLAIN = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?", re.ASCII)
EITHER = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}", re.ASCII)
_GROUPED = re.compile(
    r"[+-]?[1-9]\d{0,2}([.,' \xa0\u202f\u2019])\d{3}(?:\1\d{3})*(?:(?!\1)([.,])\d+)?", re.ASCII
)
_WITH_UNIT = re.compile(
    r"[-+(]?\s?[$€£¥]?\s?[-+]?\d[\d.,' \xa0]*\s?[%$€£¥]?\)?|[+-]?inf(inity)?", re.I
)

_MONEY = r"(?:[A-Z]{0,3}[$€£¥₹₩₽₺₪฿¢]|USD|EUR|GBP|CHF|JPY|INR|CAD|AUD|CNY|Rs\.?|kr\.?)"
_AMOUNT = re.compile(
    rf"(?:(?P<open>\()|(?P<sign>[-+\u2212]))?\s?(?P<before>{_MONEY})?\s?"
    r"(?P<number>[-+\u2212]?\.?\d(?:[\d.,' \xa0\u202f\u2019]*\d)?)\s?"
    rf"(?P<after>{_MONEY}|[%‰°]|°?[^\W\d_]+(?:[/ ][^\W\d_]+)?[²³23]?\.?)?(?(open)\))"
)
_MONTH = r"(?i:jan|feb|m[aä]r|apr|ma[iy]|jun|jul|aug|sep|o[ck]t|nov|de[cz])[^\W\d]*"
_MEASURES = {
    *("mg", "g", "kg", "t", "lb", "oz", "mm", "cm", "m", "km", "in", "ft", "mi", "mile", "ml"),
    *("l", "cc", "ms", "s", "sec", "min", "h", "hr", "second", "minute", "hour", "day", "week"),
    *("month", "year", "yr", "k", "kb", "mb", "gb", "tb", "w", "kw", "mw", "kwh", "hp", "bhp"),
    *("hz", "mhz", "ghz", "mph", "km/h", "m/", "mpg", "kmpl", "km/kg", "m2", "sqft", "sq ft"),
}
_EXACT = decimal.Context(prec=99, traps=[])  # The caller's own context may round.


def quoted(cell: str) -> str:
    """A cell for a message: short, and with control characters spelled out."""
    return repr(cell if len(cell) <= 40 else cell[:40] + "...")


def readings(cell: str) -> dict[str, float]:
    """The number that a stripped cell is, for each decimal mark under which it is one."""
    cell, found = cell.replace("\u2212", "-"), {}
    if cell.startswith("(") and cell.endswith(")"):  # As accountants write a negative number.
        cell = "-" + cell[1:-1].strip()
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
    plain = cell if EITHER.fullmatch(cell) else cell.replace(",", ".")
    if len(plain) > 28 or not _PLAIN.fullmatch(plain) or re.search(r"[eE].?\d{3}", plain):
        return unicodedata.normalize("NFC", cell)
    return format(_EXACT.add(_EXACT.normalize(decimal.Decimal(plain)), 0), "f")


def loosely(name: str) -> str:
    """What two spellings of one word share. Single letters may differ by case on purpose."""
    if len(name) < 2:
        return name
    return unicodedata.normalize("NFKC", name).casefold().strip("'").rstrip(".")


def in_order(names: Iterable[str]) -> list[str]:
    """Sorted by value if all are numbers, and otherwise as text."""
    names = sorted(names)
    return sorted(names, key=float) if all(map(_PLAIN.fullmatch, names)) else names


def amount(cell: str) -> tuple[str, str] | None:
    """The number and the unit of a cell such as `74 bhp`, `2.9%` or `-$5`."""
    found = _AMOUNT.fullmatch(cell) if len(cell) < 60 else None
    if not found or bool(found["before"]) == bool(found["after"]) or readings(cell):
        return None
    unit = found["before"] or found["after"]
    number = ("-" if found["open"] else found["sign"] or "") + found["number"]
    return (number, unit) if readings(number) and unit not in ("st", "nd", "rd", "th") else None


def same_unit(unit: str) -> str:
    """What two spellings of one unit share. The case of an m tells milli from mega."""
    unit = unicodedata.normalize("NFKC", unit).rstrip(".")
    start = unit[0] if unit[0] in "mM" and len(unit) < 3 else unit[0].lower()
    return start + (unit[1:].lower().removesuffix("s") if len(unit) > 2 else unit[1:].lower())


def is_measure(unit: str) -> bool:
    """Whether a unit is a known one, unlike the letters of codes such as `2B`."""
    return same_unit(unit).lower() in _MEASURES or bool(re.fullmatch(f"{_MONEY}|%|°.?", unit))


def resembles_value(cell: str) -> bool:
    """Whether a cell is laid out like an amount or a date, in a form that is known or not."""
    rest = re.sub(_MONEY + "|" + _MONTH, "", cell)
    if re.fullmatch(r"[(\[].+,.+[)\]]|[\d.,]+ ?- ?[\d.,]+", rest):  # A range is a category.
        return False
    letters = re.search(r"[^\W\d]", re.sub(r"\d ?[kKMBT]\b", "", rest))
    return any(map(str.isdigit, rest)) and not letters


def is_total(cell: str) -> bool:
    words = r"(grand |sub-? ?)?totals?|totaal|totale|sum|summe|gesamt|average|mean|overall"
    return bool(re.fullmatch(rf"(.+ )?({words})( .+|:)?", cell, re.I))
