"""Collects the problems found while reading a table, so that one error can list all of them."""

import collections

from jaxnn._core import checks

_MAX_SHOWN_PER_KIND = 5
_MAX_SHOWN = 40


class Problems:
    """The problems found so far, each with its line number and column.

    Attributes:
        line_noun: What messages call a line: "line" for a file, and "row" for a data frame.
        final_note: Advice that follows "Note that" at the end of the error message, if any.
    """

    def __init__(self) -> None:
        self.line_noun = "line"
        self.final_note = ""
        self._messages: list[tuple[int, str]] = []  # Pairs of line number and text.
        self._counts = collections.Counter[tuple[str, str]]()  # By column title and kind.

    def add(self, line: int, column_title: str, problem: str, kind: str = "") -> None:
        """Records a problem. Only a few per column are shown of those with the same `kind`."""
        self._counts[column_title, kind] += 1
        if self._counts[column_title, kind] <= _MAX_SHOWN_PER_KIND:
            self._messages.append((line, f"{self.line_noun} {line}, {column_title}: {problem}"))

    def count_at(self, line: int) -> int:
        """Returns the number of recorded messages about this line."""
        return sum(number == line for number, _ in self._messages)

    def warn(self, line: int, column_title: str, problem: str) -> None:
        """Issues a warning at once, in the format of the errors, and records nothing."""
        checks.warn(f"{self.line_noun} {line}, {column_title}: {problem}")

    def message(self, fatal_error: str | None = None) -> str:
        """Returns the text of the error, or "" if there is no problem.

        `fatal_error` describes a problem that stopped the reading, and is listed last.
        """
        shown = [text for _, text in sorted(self._messages)[:_MAX_SHOWN]]
        num_hidden = self._counts.total() - len(shown)
        if num_hidden:
            shown.append(f"{num_hidden:,} more are like these.")
        if fatal_error:
            shown.append(fatal_error)
        if shown and self.final_note:
            shown[-1] += f" Note that {self.final_note}"
        if len(shown) > 1:
            shown.insert(0, "the table has these problems:")
        return "\n".join(shown)
