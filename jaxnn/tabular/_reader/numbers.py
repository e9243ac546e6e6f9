"""Reads one file's numbers, and learns from the clear ones what `1,234` and `1.234` mean in it."""

import math
from collections.abc import Iterable

from jaxnn._core.types import Json
from jaxnn.tabular._reader.cells import EITHER, amount, quoted, readings


class Numbers:
    """`schema` is that of an earlier file, whose mark holds for one that is written like it."""

    def __init__(self, mark: str | None, delimiter: str | None = None, schema: Json = None) -> None:
        self.given, self.delimiter = mark, delimiter
        self.earlier = (schema or {}).get("decimal")
        self._is_alike = (schema or {}).get("delimiter") == delimiter
        self.shown: set[str] = set()  # The decimal marks that cells with a comma have proved.
        self.points_group = self.points_were_read = self.point_is_proved = False

    @property
    def mark(self) -> str:
        return self.given or ("," if self.shown == {","} else ".")

    @property
    def known_mark(self) -> str | None:
        return self.mark if self.given or self.shown or self.point_is_proved else None

    @property
    def points_are_plain(self) -> bool:
        """Whether every point can be taken for a decimal point."""
        return self.given == "." or (self.given is None and "," not in self.shown)

    @property
    def points_may_group(self) -> bool:
        """Whether nothing tells yet that `1.250` is not 1250."""
        return not self.known_mark and (self.delimiter != "," or self.earlier == ",")

    def learn(self, cells: Iterable[str]) -> None:
        for cell in cells:
            if "," in cell or ("." in cell and not self.point_is_proved):
                number, unit = amount(cell) or (cell, "")
                found = readings(number)
                if "," not in number:
                    self.point_is_proved = list(found) == ["."] and "." in number
                elif len(found) == 1:
                    self.shown.update(found)
                    self.points_group |= "," in found and "." in number
                elif found and unit in ("$", "£") and cell.index(unit) < cell.index(","):
                    self.shown.add(".")

    def settle(self) -> None:
        """Takes the earlier file's mark, unless the cells so far speak against it."""
        proved = self.shown | ({"."} if self.point_is_proved else set())
        if self._is_alike and not proved:
            self.given = self.given or self.earlier

    def doubt(self, cells: list[str]) -> str | None:
        """A cell such as `1.250` beside `990`, if its column leaves its meaning open."""
        if not self.points_may_group:
            return None
        numbers = [(amount(cell) or [cell.strip("()")])[0] for cell in cells]
        beside = self.earlier == "," or any(number.lstrip("-+").isdecimal() for number in numbers)
        return next(
            (number for number in numbers if beside and "." in number and EITHER.fullmatch(number)),
            None,
        )

    def read(self, cell: str) -> float | None:
        """The value of a stripped cell. None: it is no number. An unclear one raises."""
        found = readings(cell)
        if self.given:
            found = {mark: value for mark, value in found.items() if mark == self.given}
        elif "," in cell and self.points_were_read and "," in found and self.shown != {"."}:
            raise ValueError(_unclear(cell, "has a comma, but earlier numbers have points"))
        if not found:
            return None
        if len(set(found.values())) > 1:
            if "," in cell:
                clear = len(self.shown) == 1
            else:
                clear = "," not in self.shown or (self.points_group and self.mark == ",")
            if not clear:
                raise ValueError(either(cell))
        value = found.get(self.mark, next(iter(found.values())))
        if math.isinf(value):
            raise ValueError(f"{quoted(cell)} is too large for a float. Mend or empty the cell.")
        return value


def either(cell: str) -> str:
    return _unclear(cell, "could be {:g} or {:g}".format(*readings(cell).values()))


def _unclear(cell: str, why: str) -> str:
    return f"{quoted(cell)} {why}. Set the option decimal to '.' or ','."
