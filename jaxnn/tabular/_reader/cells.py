"""Classifies and parses the text of a single table cell.

A cell is missing, a number, an amount (a number with a unit or currency, such as `74 hp` or `$5`)
or a word (any other text). All functions expect cells without surrounding white space.
"""

import decimal
import re
import unicodedata
from collections.abc import Iterable

# Lower-case spellings of a missing value, in any column.
MISSING_VALUES = {"", "na", "n/a", "#n/a", "#na", "<na>", "nan", "-nan", "null", "?", "\\n"}
# These extra spellings mean missing only in numeric columns. In text they can be real categories.
MISSING_IN_NUMERIC = MISSING_VALUES | {
    *("none", "missing", "n.a.", "-", "--", ".", "\u2013", "\u2014")
}
# These spellings are also names, codes or answers: sodium, a surname, "not applicable".
MISSING_OR_WORD = {"Na", "Nan", "Null", "NAN", "na", "nan", "null", "N/A", "n/a"}

_PLAIN_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?", re.ASCII)
# In `1,234` or `1.234`, the separator may be a decimal mark or a thousands separator.
AMBIGUOUS_NUMBER = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}", re.ASCII)
# Group 1 is the thousands separator, and group 2 is the decimal mark, if there is one.
_NUMBER_WITH_THOUSANDS = re.compile(
    r"[+-]?[1-9]\d{0,2}([.,' \xa0\u202f\u2019])\d{3}(?:\1\d{3})*(?:(?!\1)([.,])\d+)?", re.ASCII
)
_NUMBER_WITH_SYMBOL_OR_INF = re.compile(
    r"[-+(]?\s?[$€£¥]?\s?[-+]?\d[\d.,' \xa0]*\s?[%$€£¥]?\)?|[+-]?inf(inity)?", re.I
)

_CURRENCY = r"(?:[A-Z]{0,3}[$€£¥₹₩₽₺₪฿¢]|USD|EUR|GBP|CHF|JPY|INR|CAD|AUD|CNY|Rs\.?|kr\.?)"
_AMOUNT = re.compile(
    rf"(?:(?P<open>\()|(?P<sign>[-+\u2212]))?\s?(?P<before>{_CURRENCY})?\s?"
    r"(?P<number>[-+\u2212]?\.?\d(?:[\d.,' \xa0\u202f\u2019]*\d)?)\s?"
    rf"(?P<after>{_CURRENCY}|[%‰°]|°?[^\W\d_]+(?:[/ ][^\W\d_]+)?(?:(?<!\dh)[²³23])?\.?)?"
    r"(?(open)\))"
)
_MONTH_NAME = r"(?i:jan|feb|m[aä]r|apr|ma[iy]|jun|jul|aug|sep|o[ck]t|nov|de[cz])[^\W\d]*"
# In lower case, and without the final "s" that `normalize_unit` drops, so "m/" stands for "m/s".
_KNOWN_UNITS = {
    *("mg", "g", "kg", "t", "lb", "oz", "mm", "cm", "m", "km", "in", "ft", "mi", "mile", "ml"),
    *("l", "cc", "ms", "s", "sec", "min", "h", "hr", "second", "minute", "hour", "day", "week"),
    *("month", "year", "yr", "k", "kb", "mb", "gb", "tb", "w", "kw", "mw", "kwh", "hp", "bhp"),
    *("hz", "mhz", "ghz", "mph", "km/h", "m/", "mpg", "kmpl", "km/kg", "m2", "sqft", "sq ft"),
}
# One or more numbers with units of time, or feet and pounds: `45m`, `1 h 5 min`, `1h25`, `PT1H5M`.
_DURATION = re.compile(
    r"-?(?:\d+(?:[.,]\d+)? ?(?:[ywdhmsHMS]|(?i:yr|year|mo|month|wk|week|day|hr|hour|std|mn|min|"
    r"minute|sec|second|ms|ft|in|st(?= ?\d)|lb|oz)[sS]?)\.?[ ,:]*(?:and |ago)?(?:(?=\d)|$))+[\d:.]*"
    r"|PT?(?:[\d.]+[YMWDHS]T?)+"
)
_EXACT_CONTEXT = decimal.Context(prec=99, traps=[])  # The caller's decimal context may round.


def quote_cell(cell: str) -> str:
    """Formats a cell for a message: quoted, truncated, and with control characters escaped."""
    return repr(cell if len(cell) <= 40 else cell[:40] + "...")


def parse_number(cell: str) -> dict[str, float]:
    """Returns the cell's value under each decimal mark ("." or ",") that makes it a valid number.

    For example, `1,234` gives `{".": 1234.0, ",": 1.234}`, and a word gives `{}`.
    """
    cell = cell.replace("\u2212", "-")
    if cell.startswith("(") and cell.endswith(")"):  # Accountants write -5 as (5).
        cell = "-" + cell[1:-1].strip()
    grouped = _NUMBER_WITH_THOUSANDS.fullmatch(cell)
    value_by_mark = {}
    for mark, other_mark in ((".", ","), (",", ".")):
        if other_mark not in cell and _PLAIN_NUMBER.fullmatch(plain := cell.replace(mark, ".")):
            value_by_mark[mark] = float(plain)
        elif grouped and grouped[1] != mark and grouped[2] in (None, mark):
            value_by_mark[mark] = float(cell.replace(grouped[1], "").replace(mark, "."))
    return value_by_mark


def is_word(cell: str) -> bool:
    """Returns whether a cell is neither missing nor numeric."""
    return cell.lower() not in MISSING_IN_NUMERIC and not looks_numeric(cell)


def looks_numeric(cell: str) -> bool:
    """Returns whether a cell is meant as a number, including forms such as `$5` and `inf`."""
    if parse_number(cell):
        return True
    if not _NUMBER_WITH_SYMBOL_OR_INF.fullmatch(cell):
        return False
    return any(symbol in cell.lower() for symbol in "%$€£¥(i")  # "i" matches "inf".


def canonical_name(cell: str) -> str:
    """Returns a name for a class or category, such that `1`, `1.0` and `1,00` get the same name."""
    plain = cell if AMBIGUOUS_NUMBER.fullmatch(cell) else cell.replace(",", ".")
    # Very long numbers, and those with a three-digit exponent, are treated as text.
    if len(plain) > 28 or not _PLAIN_NUMBER.fullmatch(plain) or re.search(r"[eE].?\d{3}", plain):
        return unicodedata.normalize("NFC", cell)
    value = _EXACT_CONTEXT.normalize(decimal.Decimal(plain))
    return format(_EXACT_CONTEXT.add(value, 0), "f")  # Adding 0 turns -0 into 0.


def spelling_key(name: str) -> str:
    """Returns a key that is equal for variant spellings of a word, such as `Cat` and `cat.`."""
    if len(name) < 2:  # Single letters may differ by case on purpose.
        return name
    return unicodedata.normalize("NFKC", name).casefold().strip("'").rstrip(".")


def sort_names(names: Iterable[str]) -> list[str]:
    """Sorts names by value if all of them are numbers, and otherwise as text."""
    names = sorted(names)
    return sorted(names, key=float) if all(map(_PLAIN_NUMBER.fullmatch, names)) else names


def parse_amount(cell: str) -> tuple[str, str] | None:
    """Splits a cell such as `74 bhp`, `2.9%` or `-$5` into `(number, unit)`, or returns None."""
    match = _AMOUNT.fullmatch(cell) if len(cell) < 60 else None
    if not match or bool(match["before"]) == bool(match["after"]) or parse_number(cell):
        return None
    unit = match["before"] or match["after"]
    sign = "-" if match["open"] else match["sign"] or ""
    number = sign + match["number"]
    is_ordinal = unit in ("st", "nd", "rd", "th")
    return (number, unit) if parse_number(number) and not is_ordinal else None


def normalize_unit(unit: str) -> str:
    """Returns a key that is equal for variant spellings of a unit, such as `Kgs` and `kg`."""
    unit = unicodedata.normalize("NFKC", unit).rstrip(".")
    # The case of a leading m distinguishes milli from mega.
    start = unit[0] if unit[0] in "mM" and len(unit) < 3 else unit[0].lower()
    rest = unit[1:].lower()
    return start + (rest.removesuffix("s") if len(unit) > 2 else rest)


def is_known_unit(unit: str) -> bool:
    """Returns whether `unit` is a common unit or currency, unlike the B in a code such as `2B`."""
    if normalize_unit(unit).lower() in _KNOWN_UNITS:
        return True
    return bool(re.fullmatch(f"{_CURRENCY}|%|°.?", unit))


def resembles_amount_or_date(cell: str) -> bool:
    """Returns whether a cell looks like an amount or a date, even in an unsupported format."""
    rest = re.sub(_CURRENCY + "|" + _MONTH_NAME, "", cell)
    if re.fullmatch(r"[(\[].+,.+[)\]]|[\d.,]+ ?- ?[\d.,]+", rest):  # A range is a category.
        return False
    # A suffix such as the k in `5k` does not count as a letter.
    letters = re.search(r"[^\W\d]", re.sub(r"\d ?[kKMBT]\b", "", rest))
    return any(map(str.isdigit, rest)) and not letters


def find_durations(distinct: list[str]) -> list[str]:
    """Returns the cells that are like `45m` or `1h 25m`, or that repeat such a form many times."""
    short = [cell for cell in distinct if len(cell) < 60]
    # Units in other languages show as many cells that differ only in their numbers.
    pairs = [cell for cell in short if re.fullmatch(r"(\d+ ?[^\W\d_]+[ .,]*){2,}", cell)]
    if len(pairs) > 20 * len({re.sub(r"\d", "", cell) for cell in pairs}):
        return pairs
    return list(filter(_DURATION.fullmatch, short))


def is_total_label(cell: str) -> bool:
    """Returns whether a cell could be the caption of a summary row, such as `Grand total`."""
    words = r"(grand |sub-? ?)?totals?|totaal|totale|sum|summe|gesamt|average|mean|overall"
    return bool(re.fullmatch(rf"(.+ )?({words})( .+|:)?", cell, re.I))
