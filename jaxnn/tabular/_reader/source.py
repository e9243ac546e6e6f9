"""Reads a text file in blocks of complete lines, and splits them into rows of cells.

Every row keeps its line number, so that an error message can point to it.
"""

import contextlib
import csv
import gzip
import io
import json
import re
import zlib
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, NamedTuple, TextIO

if TYPE_CHECKING:
    from _csv import Reader

MAX_LINE_LENGTH = 2**23
WHITE_SPACE = " "  # This delimiter stands for any run of spaces and tabs.

# A NUL, or a byte that did not decode and that "surrogateescape" turned into a surrogate.
_INVALID_CHARACTER = re.compile("[\0\udc80-\udcff]")
_BLANK_LINE_CHARACTERS = ' \t\n,;|"'  # A line of empty cells counts as blank.


class Record(NamedTuple):
    """One row of a file: the number of its first line, from 1, and its unparsed cells."""

    line: int
    cells: list[str]

    @property
    def has_content(self) -> bool:
        return any(map(str.strip, self.cells))


class Dialect(NamedTuple):
    """The delimiter and the quote character of a text file."""

    delimiter: str
    quote: str = '"'

    def normalize(self, line: str) -> str:
        """Replaces tabs by spaces and strips the line, if the delimiter is white space."""
        return line.replace("\t", " ").strip() if self.delimiter == WHITE_SPACE else line

    def make_reader(self, lines: Iterable[str]) -> "Reader":
        delimiter, quote = self
        return csv.reader(lines, delimiter=delimiter, quotechar=quote, skipinitialspace=True)


class TextSource:
    """An open text file, which is read once from start to end."""

    def __init__(self, file: TextIO, encoding: str) -> None:
        self._file = file
        self._encoding = encoding
        self.next_line = 1  # The number of the first line that has not been read.

    def skip(self, skip_rows: int, skip_footer: int) -> None:
        """Drops the first `skip_rows` lines, and the last `skip_footer` non-blank lines."""
        for _ in range(skip_rows):
            if not self.read_block(size=0)[1]:
                break
        if skip_footer:
            lines = self._file.readlines()
            while lines and skip_footer:
                if lines.pop().strip(_BLANK_LINE_CHARACTERS):
                    skip_footer -= 1
            self._file = io.StringIO("".join(lines))

    def read_block(self, size: int) -> tuple[int, str]:
        """Reads `size` characters and the rest of that line, so a size of 0 reads one line.

        Returns:
            The number of the block's first line, and the text, which is "" at the end of the file.
        """
        first_line = self.next_line
        text = self._file.read(size)
        rest_of_line = self._file.readline(MAX_LINE_LENGTH)
        text += rest_of_line
        if len(rest_of_line) == MAX_LINE_LENGTH:
            line = first_line + text.count("\n")
            raise ValueError(
                f"line {line} is longer than the limit of {MAX_LINE_LENGTH:,} characters."
            )
        if "\0" in text or not text.isascii():
            self._check_characters(first_line, text)
        if text and not text.endswith("\n"):
            text += "\n"
        self.next_line += text.count("\n")
        return first_line, text.removeprefix("\ufeff") if first_line == 1 else text

    def _check_characters(self, first_line: int, text: str) -> None:
        """Raises if the text has a NUL, or a byte that is invalid in the encoding."""
        invalid = _INVALID_CHARACTER.search(text)
        if not invalid:
            return
        if "\0\0\0\0" in text and "\1" in text:  # Even UTF-32 text would not have both.
            raise ValueError(
                "the file is binary, and is not a workbook, Parquet or Feather file. Save the "
                "table as CSV, or pass a DataFrame."
            )
        lines_before = text[: invalid.start()].split("\n")
        line, column = first_line + len(lines_before) - 1, len(lines_before[-1]) + 1
        is_nul = invalid[0] == "\0"
        problem = "it has a NUL byte. Remove it." if is_nul else _encoding_message(self._encoding)
        raise ValueError(f"line {line}, column {column} of the text: {problem}")

    def split_records(self, first_line: int, text: str, dialect: Dialect) -> list[Record]:
        """Splits a block into records, and reads further lines if it ends inside a quoted cell."""
        lines = text.split("\n")[:-1]
        start = 0  # The index in `lines` at which the current record starts.
        records: list[Record] = []
        previous_width = 0  # The number of cells in the last record that was not blank.

        def iter_lines() -> Iterator[str]:
            yield from (dialect.normalize(line) + "\n" for line in lines)
            while extra_line := self.read_block(size=0)[1]:
                lines.append(extra_line[:-1])
                yield extra_line
            raise _unclosed_quote_error(first_line + start, lines[start], dialect)

        reader = dialect.make_reader(iter_lines())
        while (start := reader.line_num) < len(lines):
            line = first_line + start
            try:
                cells = next(reader)
            except csv.Error as error:
                if reader.line_num > start + 1:
                    raise _unclosed_quote_error(line, lines[start], dialect) from error
                raise ValueError(
                    f"line {line} has a cell longer than the limit of "
                    f"{csv.field_size_limit():,} characters. Shorten it, or check the delimiter."
                ) from error
            if reader.line_num > start + 1:
                # The record spans several lines. Either a cell has a line break, or a stray quote
                # has swallowed rows, in which case each line has a full row's delimiters.
                counts = (text.count(dialect.delimiter) for text in lines[start : start + 2])
                if min(counts) >= (previous_width or len(cells)) - 1:
                    raise _unclosed_quote_error(line, lines[start], dialect)
            records.append(Record(line, cells))
            if records[-1].has_content:
                previous_width = len(cells)
        return records


def _unclosed_quote_error(line: int, text: str, dialect: Dialect) -> ValueError:
    # The unclosed cell takes the rest of the line, so it is the last. The slice keeps that cell
    # below the size limit of `csv`.
    column = len(next(dialect.make_reader([text[:100_000]]))) - 1
    return ValueError(
        f"line {line}, column {column}: a quote is opened and not closed in this row. "
        "Close it or remove it."
    )


def _encoding_message(encoding: str) -> str:
    return (
        f"this is not {encoding} text. Save the file as UTF-8 CSV, or set the option encoding, "
        "for example to cp1252."
    )


@contextlib.contextmanager
def open_text(raw: io.BufferedReader, encoding: str) -> Iterator[TextSource]:
    """Decodes a binary file as text, and decompresses it first if it is gzipped."""
    stream = gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(b"\x1f\x8b") else raw
    try:
        if encoding == "utf-8-sig":  # This is the default, and means: detect UTF-8, 16 or 32.
            encoding = json.detect_encoding(stream.peek(4))
        # Bytes that do not decode are kept, so that the error message can locate them.
        with io.TextIOWrapper(stream, encoding, errors="surrogateescape") as file:
            yield TextSource(file, encoding)
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise ValueError(f"the gzip data is cut off or damaged ({error}).") from error
    except UnicodeError as error:
        raise ValueError(_encoding_message(encoding)) from error
