"""Detects the delimiter and the quote character of a text file from its first lines."""

import collections
import csv
import re

from jaxnn.tabular._reader import dates
from jaxnn.tabular._reader.cells import looks_numeric, parse_amount
from jaxnn.tabular._reader.source import WHITE_SPACE, Dialect

_CANDIDATES = ("\t", ";", ",", "|", WHITE_SPACE)  # The last stands for any run of spaces and tabs.
_SAMPLE_LINES = 60
_COMMA_OUTSIDE_NUMBER = re.compile(r"(?<!\d),|,(?!\d)")


def detect_dialect(text: str, delimiter: str | None) -> Dialect:
    """Returns the dialect of a file that starts with `text`, using `delimiter` if it is given."""
    quote = _detect_quote(text, delimiter)
    return Dialect(delimiter or _detect_delimiter(text, quote), quote)


def _detect_quote(text: str, delimiter: str | None) -> str:
    """Returns the quote character, which is the double quote unless cells use single quotes.

    Single quotes count if every cell that starts with one also ends with one, and no cell starts
    with a double quote.
    """
    if "'" not in text:
        return '"'
    delimiters = re.escape(delimiter or "".join(_CANDIDATES[:-1]))
    cell_start = rf"(?m)(?:^|(?<=[{delimiters}])) *"
    num_opened = len(re.findall(f"{cell_start}'", text))
    if not num_opened:
        return '"'
    num_closed = len(re.findall(rf"{cell_start}'(?:[^'\n]|'')*' *(?=[{delimiters}]|$)", text))
    return "'" if num_opened == num_closed and not re.search(f'{cell_start}"', text) else '"'


def _split_line(line: str, dialect: Dialect) -> list[str]:
    if dialect.quote not in line:
        return line.split(None if dialect.delimiter == WHITE_SPACE else dialect.delimiter)
    try:
        csv_rows = dialect.make_reader([dialect.normalize(line)])  # A `csv.reader` of one line.
        return list(next(csv_rows))
    except csv.Error:
        return [line]


def _count_consistent_lines(lines: list[str], dialect: Dialect) -> int:
    """Returns the largest number of lines that split into equally many cells, two or more."""
    widths = collections.Counter(len(_split_line(line, dialect)) for line in lines)
    return max((count for width, count in widths.items() if width > 1), default=0)


def _detect_delimiter(text: str, quote: str) -> str:
    all_lines = [line for line in text.split("\n") if line.strip()]
    lines = all_lines[:_SAMPLE_LINES]
    if declared := re.fullmatch(r'"?sep=(.)"?', lines[0]):  # Excel's way to declare a delimiter.
        return declared[1]
    scores = {d: _count_consistent_lines(lines, Dialect(d, quote)) for d in _CANDIDATES}
    # A plausible delimiter splits at least half of the lines consistently. If none does, those with
    # the best score are plausible.
    min_score = max(1, min(max(scores.values()), len(lines) / 2))
    plausible = [delimiter for delimiter, score in scores.items() if score >= min_score]
    data_lines = lines[len(lines) // 2 :]  # The second half has no title or header.
    if len(plausible) > 1 and not any(map(_COMMA_OUTSIDE_NUMBER.search, data_lines)):
        # Every comma may be a decimal comma, so prefer another delimiter. White space qualifies
        # only if it separates the numbers, since it also occurs inside dates and names.
        others = [d for d in plausible if d != ","]
        if WHITE_SPACE in others and not _spaces_separate_numbers(data_lines):
            others.remove(WHITE_SPACE)
        plausible = others or plausible
    if len(plausible) > 1 and WHITE_SPACE in plausible:
        plausible.remove(WHITE_SPACE)  # The spaces are padding, or are inside cells.
    if len(plausible) > 1:
        best_score = max(scores[delimiter] for delimiter in plausible)
        plausible = [delimiter for delimiter in plausible if scores[delimiter] == best_score]
    if len(plausible) > 1:
        delimiter = _break_tie(lines, plausible, quote)
    else:
        delimiter = plausible[0] if plausible else ","
    return WHITE_SPACE if delimiter == "\t" and _tabs_only_align(all_lines) else delimiter


def _break_tie(lines: list[str], delimiters: list[str], quote: str) -> str:
    """Returns the delimiter that gives the largest fraction of well-formed cells.

    A cell is well-formed if it is a number, an amount such as `$5` or a date, or if it contains
    none of the delimiters.
    """

    def is_well_formed(cell: str) -> bool:
        is_value = looks_numeric(cell) or parse_amount(cell) or dates.parse(cell)
        return bool(is_value) or not set(cell) & set(delimiters)

    def score(delimiter: str) -> tuple[float, bool]:
        dialect = Dialect(delimiter, quote)
        cells = [cell.strip() for line in lines for cell in _split_line(line, dialect)]
        # Commas that are all followed by a space are more likely punctuation than delimiters.
        is_prose = delimiter == "," and all(line.count(",") == line.count(", ") for line in lines)
        return sum(map(is_well_formed, cells)) / len(cells), not is_prose

    second, best = sorted(delimiters, key=score)[-2:]
    if score(second) == score(best):
        raise ValueError(f"the separator could be any of {delimiters}. Set the option delimiter.")
    return best


def _spaces_separate_numbers(lines: list[str]) -> bool:
    """Returns whether, after a split at white space, each cell with a comma is like `3,14`."""
    return all(
        re.fullmatch(r"[+-]?\d+,\d+\S*|[^,]+", cell) for line in lines for cell in line.split()
    )


def _tabs_only_align(lines: list[str]) -> bool:
    """Returns whether repeated tabs only align the columns, and do not enclose missing values."""
    rows = [_split_line(line, Dialect(WHITE_SPACE)) for line in lines]
    width = len(rows[-1])
    data_lines = [line for line, row in zip(lines, rows, strict=True) if len(row) == width]
    num_title_lines = len(lines) - len(data_lines)
    if num_title_lines > 5 or data_lines != lines[num_title_lines:]:
        return False
    # Tabs as delimiters would be equally many in every line.
    return len({line.rstrip().count("\t") for line in data_lines}) > 1
