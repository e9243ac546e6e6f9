"""Builds the vocabulary of a text column: the categories of a feature, or the label's classes.

A column stores each cell as an integer code, and `column.codes` maps its distinct cells to them.
Several cells, such as `1` and `1.0`, may belong to one category. `column.is_inferred` is false if
the column's type was declared. A word is a cell that is neither numeric nor missing.

`problems` collects error messages, and puts the line and the column before each, so "its" means the
column's.
"""

import re
import unicodedata

import numpy as np

from jaxnn.tabular._reader import cells
from jaxnn.tabular._reader.cells import quote_cell
from jaxnn.tabular._reader.columns import ColumnReader
from jaxnn.tabular._reader.problems import Problems


def resolve_markers(columns: list[ColumnReader]) -> None:
    """Decides whether cells such as `NA` are categories or missing, in each text column.

    `NA` is a category beside codes such as `EU`. Beside any words, so are `N/A` and `null`, and
    `NA` if others are empty, unless numbers use it for missing or the column has other markers.
    """
    among_numbers = {cell for c in columns if c.kind in ("number", "date") for cell in c.markers}
    for column in columns:
        if column.kind != "text" or column.missing is not None:
            column.not_missing = set()
            continue
        found = column.not_missing & column.codes.keys()
        words = [c for c in column.codes if cells.is_word(c) and c.lower() not in ("true", "false")]
        is_only_marker = len((found | column.markers) - {""}) == 1
        candidates = found if "" in column.markers else found - {"NA"}  # As R writes missing cells.
        column.not_missing = {
            cell
            for cell in candidates - among_numbers
            if words and (is_only_marker or cell in ("Na", "Nan", "Null"))
        }
        if any(re.fullmatch("(?!(YES|NO|MALE)$)[A-Z]{2,5}", word) for word in words):
            column.not_missing |= {"NA", "na"}  # Even if only a later table has it.
        if found - column.not_missing:
            column.make_missing(found - column.not_missing)


def build_vocabulary(column: ColumnReader, codes: np.ndarray, problems: Problems) -> list[str]:
    """Returns the sorted categories that occur in `codes`.

    Records a problem if the column does not look categorical, or if its spellings are ambiguous.
    """
    code_counts = np.bincount(codes + 1, minlength=len(column.codes) + 1)[1:]  # -1 is missing.
    counts = dict(zip(column.codes, code_counts, strict=True))
    category_of = _name_categories(column, [cell for cell in column.codes if counts[cell]])
    categories = set(category_of.values())
    size, num_rows = len(categories), len(codes)
    first_line = min(column.first_lines.values(), default=0)

    max_fraction = 0.5 if column.is_label else 0.8
    if size >= 10 and size > max_fraction * num_rows and (column.is_label or column.is_inferred):
        how_many = f"{size:,} distinct values in {num_rows:,} rows"
        problems.add(first_line, column.title, column.describe_too_many_values(how_many))
        return []

    words = [cell for cell in category_of if cells.is_word(cell)]
    numbers = [name for name in categories if cells.looks_numeric(name)]
    if column.is_inferred and len(numbers) > len(words):
        # Words among numbers are suspect. But classes such as 1, 2 and "more" are legitimate, so
        # a label column rejects only words that occur once, and spellings of a missing value.
        if column.is_label:
            rare = {word for word in words if counts[word] == 1 and num_rows >= 5 * size}
            words = [c for c in category_of if c in rare or c.lower() in cells.MISSING_IN_NUMERIC]
        for word in words:
            problem = column.describe_invalid_cell(word)
            problems.add(column.first_lines[word], column.title, problem, kind="invalid")
    if column.is_label and size == 1:
        problem = "every row has the same class. Set the option label to the right column."
        problems.add(first_line, column.title, problem)
    if column.is_label and column.is_inferred and _look_like_regression_targets(numbers, size):
        problem = (
            f"its {size:,} numbers would be classes, but look like amounts. Set the option "
            "target to number, or name the column in the option categorical."
        )
        problems.add(first_line, column.title, problem)
    # A text column may really hold amounts or dates, in a format that cannot be parsed.
    if unsupported := column.find_unsupported_format():
        line, problem = unsupported
        problems.add(line, column.title, problem)
    if column.is_inferred:
        _check_spellings(column, category_of, problems)
    return cells.sort_names(categories)


def _name_categories(column: ColumnReader, distinct_cells: list[str]) -> dict[str, str]:
    """Maps each cell to the name of its category.

    In a column of numbers, `1` and `1.0` are one category. Cells keep their spelling if the column
    has words, or if it was declared categorical and has identifiers such as `072` and `72`.
    """
    category_of = {cell: cells.canonical_name(cell) for cell in distinct_cells}
    spellings = set(map(_strip_zero_fraction, distinct_cells))
    are_identifiers = not column.is_inferred and len(spellings) > len(set(category_of.values()))
    if are_identifiers or any(map(cells.is_word, distinct_cells)):
        boolean_spellings: dict[str, str] = {}  # `TRUE` and `true` both get the first spelling.
        for cell in distinct_cells:
            is_boolean = cell.lower() in ("true", "false")
            spelling = boolean_spellings.setdefault(cell.lower(), cell) if is_boolean else cell
            category_of[cell] = unicodedata.normalize("NFC", spelling)
    return category_of


def _check_spellings(column: ColumnReader, category_of: dict[str, str], problems: Problems) -> None:
    """Records a problem for cells such as `Cat` and `cat`, which may or may not be one category."""
    first_spelling: dict[str, str] = {}
    for cell, name in category_of.items():
        other = first_spelling.setdefault(cells.spelling_key(name), cell)
        # `401.1` and `401.10` are one number, but may be two identifiers, unlike `1` and `1.0`.
        spellings = {_strip_zero_fraction(text).replace(",", ".") for text in (cell, other)}
        if category_of[other] != name or (cells.looks_numeric(cell) and len(spellings) > 1):
            problem = (
                f"{quote_cell(cell)} and {quote_cell(other)} could be one value or two. Spell them "
                "alike, or to keep both, name the column in the option categorical."
            )
            problems.add(column.first_lines[cell], column.title, problem, kind="spelling")


def _strip_zero_fraction(cell: str) -> str:
    return re.sub(r"[.,]0+$", "", cell)


def _look_like_regression_targets(numbers: list[str], num_classes: int) -> bool:
    """Returns whether there are many classes, all numeric, that are not a dense integer range."""
    if num_classes <= 20 or len(numbers) < num_classes:
        return False
    integers = [int(name) for name in numbers if re.fullmatch(r"-?\d+", name)]
    return len(integers) < num_classes or max(integers) - min(integers) > 1.5 * num_classes


def match_vocabulary(column: ColumnReader, vocabulary: list[str]) -> dict[str, int]:
    """Maps each distinct cell of a column to its index in `vocabulary`, or to -1 if it has none.

    A variant spelling, such as `Cat` for `cat`, matches if it fits only one category.
    """

    def loose_key(name: str) -> str:
        return cells.spelling_key(cells.canonical_name(name))

    exact = {name: i for i, name in enumerate(vocabulary)}
    loose: dict[str, int] = {}
    if column.codes.keys() - exact.keys():
        for i, name in enumerate(vocabulary):
            key = loose_key(name)
            loose[key] = -1 if key in loose else i
    return {
        cell: exact.get(unicodedata.normalize("NFC", cell), loose.get(loose_key(cell), -1))
        for cell in column.codes
    }
