"""From a file to blocks of whole lines, and from those to records with line numbers."""

import contextlib
import csv
import gzip
import io
import os
import re
import zlib
from collections.abc import Iterator
from typing import NamedTuple, TextIO

from jaxnn._core.types import Path

MAX_LINE = 2**23
WHITE_SPACE = " "  # As a separator, any run of spaces and tabs.

_NOT_TEXT = re.compile("[\0\udc80-\udcff]")
_WORKBOOKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")


class Record(NamedTuple):
    line: int
    cells: list[str]


class Source:
    """An open file, read once from start to end."""

    def __init__(self, file: TextIO, encoding: str) -> None:
        self._file, self._encoding = file, encoding
        self.line = 1  # Of the next block's start.

    def block(self, size: int) -> tuple[int, str]:
        """The next lines, of about `size` characters in all, and the number of the first."""
        first, text = self.line, self._file.read(size)
        end = self._file.readline(MAX_LINE)
        text += end
        if len(end) == MAX_LINE:
            line = first + text.count("\n")
            raise ValueError(f"line {line} is longer than the limit of {MAX_LINE:,} characters.")
        if ("\0" in text or not text.isascii()) and (bad := _NOT_TEXT.search(text)):
            before = text[: bad.start()].split("\n")
            raise ValueError(
                f"line {first + len(before) - 1}, column {len(before[-1]) + 1} of the text: "
                + _wrong_encoding(self._encoding)
            )
        if text and not text.endswith("\n"):
            text += "\n"
        self.line += text.count("\n")
        return first, text.removeprefix("\ufeff") if first == 1 else text

    def records(self, first: int, text: str, delimiter: str) -> list[Record]:
        """Splits a block, without its blank rows. It reads on while a quote is open."""
        lines, start = text.split("\n")[:-1], 0
        found: list[Record] = []

        def feed() -> Iterator[str]:
            yield from (prepared(line, delimiter) + "\n" for line in lines)
            while more := self.block(0)[1]:
                lines.append(more[:-1])
                yield more
            raise _unclosed(first + start, lines[start], delimiter)

        reader = csv.reader(feed(), delimiter=delimiter, skipinitialspace=True)
        while (start := reader.line_num) < len(lines):
            try:
                cells = next(reader)
            except csv.Error as error:
                if reader.line_num > start + 1:
                    raise _unclosed(first + start, lines[start], delimiter) from error
                raise ValueError(
                    f"line {first + start} has a cell longer than the limit of "
                    f"{csv.field_size_limit():,} characters. Shorten it, or check the delimiter."
                ) from error
            if reader.line_num > start + 1:
                # A later quote closed this one. Inside is a line break, or rows that it swallowed.
                width = len(found[-1].cells) if found else len(cells)
                if all(line.count(delimiter) >= width - 1 for line in lines[start : start + 2]):
                    raise _unclosed(first + start, lines[start], delimiter)
            if any(map(str.strip, cells)):
                found.append(Record(first + start, cells))
        return found


def prepared(line: str, delimiter: str) -> str:
    return line.replace("\t", " ").strip() if delimiter == WHITE_SPACE else line


def _unclosed(line: int, text: str, delimiter: str) -> ValueError:
    column = len(next(csv.reader([text[:100_000]], delimiter=delimiter, skipinitialspace=True))) - 1
    return ValueError(
        f"line {line}, column {column}: a quote is opened and not closed in this row. "
        "Close it or remove it."
    )


def _wrong_encoding(encoding: str) -> str:
    return (
        f"this is not {encoding} text. Save the file as UTF-8 CSV, or set the option encoding, "
        "for example to cp1252 or utf-16."
    )


@contextlib.contextmanager
def opened(path: Path, encoding: str) -> Iterator[Source]:
    """Opens a local file, gzipped or not. Any ValueError inside gains the file's name."""
    name = os.fspath(path)
    with open(name, "rb") as raw:
        start = raw.peek(4)
        stream = gzip.GzipFile(fileobj=raw) if start.startswith(b"\x1f\x8b") else raw
        try:
            if start.startswith(_WORKBOOKS):
                raise ValueError("this is a workbook or a zip archive. Save the sheet as CSV.")
            # Bytes that do not decode are kept, so that the message can say where they are.
            with io.TextIOWrapper(stream, encoding, errors="surrogateescape") as file:
                yield Source(file, encoding)
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise ValueError(f"{name}: the gzip data is cut off or damaged ({error}).") from error
        except UnicodeError as error:
            raise ValueError(f"{name}: {_wrong_encoding(encoding)}") from error
        except ValueError as error:
            raise ValueError(f"{name}: {error}") from error
