"""Parses the numbers of one file, and infers whether its decimal mark is a point or a comma.

`1,234` and `1.234` each have two possible values. Unambiguous cells such as `0,5` or `2,000.5` show
which convention the file uses.
"""

import math
from collections.abc import Iterable

from jaxnn._core.types import Json
from jaxnn.tabular._reader.cells import AMBIGUOUS_NUMBER, parse_amount, parse_number, quote_cell

_ADVICE = "Set the option decimal to '.' or ','."


class NumberParser:
    """A parser of numeric cells that accumulates evidence about the file's decimal mark.

    Args:
        mark: The `decimal` option of `read_table`: "." or ",", or None to infer the mark.
        delimiter: The file's delimiter, or None if it is not a text file.
        schema: The description of an earlier table, such as the training data. Its decimal mark is
            the default if the two files have the same delimiter.

    Attributes:
        fixed_mark: The mark from the option or the schema, which overrides the evidence.
        marks_from_commas: The marks that cells with a comma imply: "," for `0,5`, and "." for
            `2,000.5`.
        saw_decimal_point: Whether a cell without a comma, such as `0.5`, implied a decimal point.
        saw_thousands_point: Whether a cell such as `2.000,5` had a point as thousands separator.
        assumed_decimal_point: Set by the caller if it has parsed earlier rows with decimal points.
    """

    def __init__(self, mark: str | None, delimiter: str | None = None, schema: Json = None) -> None:
        self.fixed_mark = mark
        self.delimiter = delimiter
        self._schema_mark = (schema or {}).get("decimal")
        self._has_schema_delimiter = (schema or {}).get("delimiter") == delimiter
        self.marks_from_commas: set[str] = set()
        self.saw_decimal_point = False
        self.saw_thousands_point = False
        self.assumed_decimal_point = False

    @property
    def mark(self) -> str:
        """The decimal mark to parse with, which is "." unless there is evidence for ","."""
        return self.fixed_mark or ("," if self.marks_from_commas == {","} else ".")

    @property
    def known_mark(self) -> str | None:
        """The decimal mark, or None if there is no evidence for either."""
        is_known = self.fixed_mark or self.marks_from_commas or self.saw_decimal_point
        return self.mark if is_known else None

    @property
    def points_are_decimal(self) -> bool:
        """Whether every point can be parsed as a decimal point."""
        if self.fixed_mark is None:
            return "," not in self.marks_from_commas
        return self.fixed_mark == "."

    @property
    def points_are_ambiguous(self) -> bool:
        """Whether `1.250` could still mean 1250."""
        return not self.known_mark and (self.delimiter != "," or self._schema_mark == ",")

    def observe(self, cells: Iterable[str]) -> None:
        """Updates the evidence about the decimal mark from cells of a numeric column."""
        for cell in cells:
            if "," in cell or ("." in cell and not self.saw_decimal_point):
                number, unit = parse_amount(cell) or (cell, "")  # `$5` gives ("5", "$").
                value_by_mark = parse_number(number)  # `1,234` gives {".": 1234.0, ",": 1.234}.
                if "," not in number:
                    self.saw_decimal_point = list(value_by_mark) == ["."] and "." in number
                elif len(value_by_mark) == 1:
                    self.marks_from_commas.update(value_by_mark)
                    self.saw_thousands_point |= "," in value_by_mark and "." in number
                elif value_by_mark and unit in ("$", "£") and cell.index(unit) < cell.index(","):
                    self.marks_from_commas.add(".")  # `$1,234` is over a thousand dollars.

    def fall_back_to_schema(self) -> None:
        """Adopts the schema's decimal mark if the cells so far give no evidence."""
        if self._has_schema_delimiter and not (self.marks_from_commas or self.saw_decimal_point):
            self.fixed_mark = self.fixed_mark or self._schema_mark

    def find_ambiguous(self, cells: list[str]) -> str | None:
        """Returns the first number in a column whose point may separate thousands, or None.

        An example is `1.250` in a column that also has the integer `990`.
        """
        if not self.points_are_ambiguous:
            return None
        # Drop any unit, and the parentheses with which accountants write a negative number.
        numbers = [(parse_amount(cell) or [cell.strip("()")])[0] for cell in cells]
        has_integers = any(number.lstrip("-+").isdecimal() for number in numbers)
        if self._schema_mark != "," and not has_integers:
            return None
        return next((n for n in numbers if "." in n and AMBIGUOUS_NUMBER.fullmatch(n)), None)

    def parse(self, cell: str) -> float | None:
        """Returns the value of a stripped cell, or None if it is not a number.

        Raises:
            ValueError: The number is ambiguous, or overflows a float.
        """
        value_by_mark = parse_number(cell)
        if self.fixed_mark:
            value_by_mark = {m: value for m, value in value_by_mark.items() if m == self.fixed_mark}
        elif (
            "," in cell
            and "," in value_by_mark
            and self.assumed_decimal_point
            and self.marks_from_commas != {"."}
        ):
            problem = "has a comma, but earlier numbers have points"
            raise ValueError(f"{quote_cell(cell)} {problem}. {_ADVICE}")
        if not value_by_mark:
            return None
        if len(set(value_by_mark.values())) > 1 and not self._can_resolve(cell):
            raise ValueError(describe_ambiguity(cell))
        value = value_by_mark.get(self.mark, next(iter(value_by_mark.values())))
        if math.isinf(value):
            raise ValueError(f"{quote_cell(cell)} is too large for a float. Fix or empty the cell.")
        return value

    def _can_resolve(self, cell: str) -> bool:
        """Returns whether the evidence decides between the two values of an ambiguous cell."""
        if "," in cell:
            return len(self.marks_from_commas) == 1
        return "," not in self.marks_from_commas or (self.saw_thousands_point and self.mark == ",")


def describe_ambiguity(cell: str) -> str:
    """Returns the error message for a number that has two possible values."""
    first, second = parse_number(cell).values()
    return f"{quote_cell(cell)} could be {first:g} or {second:g}. {_ADVICE}"
