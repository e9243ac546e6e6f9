"""From a file to blocks of whole lines, and from those to records with line numbers."""

import contextlib
import csv
import gzip
import io
import json
import re
import zlib
from collections.abc import Iterable, Iterator
from typing import NamedTuple, TextIO

from jaxnn._core.types import Unchecked

MAX_LINE = 2**23
WHITE_SPACE = " "  # As a separator, any run of spaces and tabs.

_NOT_TEXT = re.compile("[\0\udc80-\udcff]")
_BLANK = ' \t\n,;|"'


class Record(NamedTuple):
    line: int
    cells: list[str]

    @property
    def is_filled(self) -> bool:
        return any(map(str.strip, self.cells))


class Dialect(NamedTuple):
    delimiter: str
    quote: str = '"'

    def prepared(self, line: str) -> str:
        return line.replace("\t", " ").strip() if self.delimiter == WHITE_SPACE else line

    def reader(self, lines: Iterable[str]) -> Unchecked:
        delimiter, quote = self
        return csv.reader(lines, delimiter=delimiter, quotechar=quote, skipinitialspace=True)


class Source:
    """An open file, read once from start to end."""

    def __init__(self, file: TextIO, encoding: str) -> None:
        self._file, self._encoding = file, encoding
        self.line = 1  # Of the next block's start.

    def skip(self, rows: int, footer: int) -> None:
        """Leaves out the first lines, and the last that hold anything."""
        for _ in range(rows):
            if not self.block(0)[1]:
                break
        if footer:
            lines = self._file.readlines()
            while lines and footer:
                footer -= bool(lines.pop().strip(_BLANK))
            self._file = io.StringIO("".join(lines))

    def block(self, size: int) -> tuple[int, str]:
        """The next lines, of about `size` characters in all, and the number of the first."""
        first, text = self.line, self._file.read(size)
        end = self._file.readline(MAX_LINE)
        text += end
        if len(end) == MAX_LINE:
            line = first + text.count("\n")
            raise ValueError(f"line {line} is longer than the limit of {MAX_LINE:,} characters.")
        if ("\0" in text or not text.isascii()) and (bad := _NOT_TEXT.search(text)):
            if "\0\0\0\0" in text and "\1" in text:  # No encoding of text has both.
                raise ValueError(
                    "this is no text, and no workbook, Parquet or Feather file. Save the table as "
                    "CSV, or pass a DataFrame."
                )
            before = text[: bad.start()].split("\n")
            raise ValueError(
                f"line {first + len(before) - 1}, column {len(before[-1]) + 1} of the text: "
                + ("it has a NUL byte. Remove it." if bad[0] == "\0" else _not_in(self._encoding))
            )
        if text and not text.endswith("\n"):
            text += "\n"
        self.line += text.count("\n")
        return first, text.removeprefix("\ufeff") if first == 1 else text

    def records(self, first: int, text: str, dialect: Dialect) -> list[Record]:
        """Splits a block. It reads on while a quote is open."""
        lines, start = text.split("\n")[:-1], 0
        found, width = list[Record](), 0

        def feed() -> Iterator[str]:
            yield from (dialect.prepared(line) + "\n" for line in lines)
            while more := self.block(0)[1]:
                lines.append(more[:-1])
                yield more
            raise _unclosed(first + start, lines[start], dialect)

        reader = dialect.reader(feed())
        while (start := reader.line_num) < len(lines):
            try:
                cells = next(reader)
            except csv.Error as error:
                if reader.line_num > start + 1:
                    raise _unclosed(first + start, lines[start], dialect) from error
                raise ValueError(
                    f"line {first + start} has a cell longer than the limit of "
                    f"{csv.field_size_limit():,} characters. Shorten it, or check the delimiter."
                ) from error
            if reader.line_num > start + 1:
                # A later quote closed this one. Inside is a line break, or rows that it swallowed.
                counts = (line.count(dialect.delimiter) for line in lines[start : start + 2])
                if min(counts) >= (width or len(cells)) - 1:
                    raise _unclosed(first + start, lines[start], dialect)
            found.append(Record(first + start, cells))
            width = len(cells) if found[-1].is_filled else width
        return found


def _unclosed(line: int, text: str, dialect: Dialect) -> ValueError:
    column = len(next(dialect.reader([text[:100_000]]))) - 1
    return ValueError(
        f"line {line}, column {column}: a quote is opened and not closed in this row. "
        "Close it or remove it."
    )


def _not_in(encoding: str) -> str:
    return (
        f"this is not {encoding} text. Save the file as UTF-8 CSV, or set the option encoding, "
        "for example to cp1252."
    )


@contextlib.contextmanager
def opened(raw: io.BufferedReader, encoding: str) -> Iterator[Source]:
    """The text of a file that is gzipped or not."""
    stream = gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(b"\x1f\x8b") else raw
    try:
        if encoding == "utf-8-sig":  # The default stands for any UTF.
            encoding = json.detect_encoding(stream.peek(4))
        # Bytes that do not decode are kept, so that the message can say where they are.
        with io.TextIOWrapper(stream, encoding, errors="surrogateescape") as file:
            yield Source(file, encoding)
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise ValueError(f"the gzip data is cut off or damaged ({error}).") from error
    except UnicodeError as error:
        raise ValueError(_not_in(encoding)) from error
