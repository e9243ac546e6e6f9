"""Gathers all that is wrong with a table, for one message."""

import collections

from jaxnn._core import checks

_MOST_ALIKE, _MOST = 5, 40


class Problems:
    """`word` is what a position is called: a file has lines, and a data frame has rows."""

    def __init__(self, word: str = "line") -> None:
        self.word, self.last_advice = word, ""
        self._found: list[tuple[int, str]] = []
        self._counts = collections.Counter[tuple[str, str]]()

    def add(self, line: int, title: str, problem: str, kind: str = "") -> None:
        """Of one `kind` in one column, only the first few are spelled out."""
        self._counts[title, kind] += 1
        if self._counts[title, kind] <= _MOST_ALIKE:
            self._found.append((line, f"{self.word} {line}, {title}: {problem}"))

    def count_at(self, line: int) -> int:
        return sum(found == line for found, _ in self._found)

    def warn(self, line: int, title: str, problem: str) -> None:
        checks.warn(f"{self.word} {line}, {title}: {problem}")

    def message(self, last: str | None = None) -> str:
        """With `last`, the problem that ended the reading. Empty if there is none at all."""
        shown = [text for _, text in sorted(self._found)[:_MOST]]
        more = self._counts.total() - len(shown)
        shown += [*([f"{more:,} more are like these."] if more else []), *filter(None, [last])]
        if shown and self.last_advice:
            shown[-1] += f" Note that {self.last_advice}"
        return "\n".join([*(["it has these problems:"] if len(shown) > 1 else []), *shown])
