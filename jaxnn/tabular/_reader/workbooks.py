"""A workbook's sheet as rows of text, and the cells in it that only seem to be empty."""

import re
import zipfile
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple
from xml.etree import ElementTree

from jaxnn._core import checks
from jaxnn.tabular._reader.cells import quoted
from jaxnn.tabular._reader.source import Record


class Hole(NamedTuple):
    """A cell that is read as empty, although the sheet shows something there."""

    line: int
    position: int
    problem: str


class Sheet(NamedTuple):
    records: list[Record]
    holes: list[Hole]
    advice: str  # For an error, if another sheet may be the one that was meant.


def read_sheet(file: BinaryIO, sheet: str | int | None) -> Sheet:
    try:
        import python_calamine
    except ImportError as error:
        raise ImportError("a workbook needs jaxnn's excel extra. Or save it as CSV.") from error
    try:
        book = python_calamine.CalamineWorkbook.from_filelike(file)
    except python_calamine.CalamineError as error:
        raise ValueError("this is a zip archive or a damaged workbook. Save it as CSV.") from error
    names, advice = book.sheet_names, ""
    listed = ", ".join(map(quoted, names))
    if sheet is None:
        filled = [name for name in names if book.get_sheet_by_name(name).height] or names
        if len(filled) > 1:
            advice = f"of the sheets {listed}, {quoted(filled[0])} is read. Set the option sheet."
            checks.warn(advice)
        sheet = filled[0]
    elif str(sheet) not in names and sheet not in range(len(names)):
        raise ValueError(f"there is no sheet {sheet!r}. The sheets are {listed}.")
    name = str(sheet) if str(sheet) in names else names[int(sheet)]
    found = book.get_sheet_by_name(name)
    top, left = found.start or (0, 0)
    rows = enumerate(found.to_python(), top + 1)
    holes = [hole._replace(position=hole.position - left) for hole in _holes(file, name)]
    return Sheet([Record(line, list(map(_text, row))) for line, row in rows], holes, advice)


def _text(cell: object) -> str:
    if not isinstance(cell, float):
        return str(cell)
    return f"{cell:.0f}" if cell.is_integer() and abs(cell) < 2**53 else f"{cell!r}"


def _holes(file: BinaryIO, name: str) -> Iterator[Hole]:
    """Those of an .xlsx file. The library that reads the values does not tell of them."""
    if (
        not zipfile.is_zipfile(file)
        or "xl/workbook.xml" not in (book := zipfile.ZipFile(file)).namelist()
    ):
        return
    sheet = next(
        node
        for node in _elements(book, "xl/workbook.xml")
        if node.get("name") == name and node.tag.endswith("sheet")
    )
    link = next(value for key, value in sheet.items() if key.endswith("}id"))
    links = _elements(book, "xl/_rels/workbook.xml.rels")
    target = next(node.attrib["Target"] for node in links if node.get("Id") == link)
    for element in _elements(book, target[1:] if target.startswith("/") else f"xl/{target}"):
        tag, place = element.tag.split("}")[-1], element.get("r")
        if tag == "row":
            element.clear()
        elif tag == "mergeCell":
            problem = "it is part of a merged cell. Unmerge that, and fill in each cell."
            yield Hole(*_place(element.attrib["ref"].split(":")[-1]), problem)
        elif tag == "c" and place:
            value, kind = element.findtext("{*}v"), element.get("t")
            if kind == "e" and value != "#N/A":
                yield Hole(
                    *_place(place), f"it has the error {quoted(value or '')}. Mend or empty it."
                )
            elif (
                element.find("{*}f") is not None and not value and kind not in ("str", "inlineStr")
            ):
                problem = (
                    "its formula has no stored value. Open the file in a spreadsheet and save it."
                )
                yield Hole(*_place(place), problem)


def _elements(book: zipfile.ZipFile, name: str) -> Iterator[ElementTree.Element]:
    with book.open(name) as part:
        yield from (element for _, element in ElementTree.iterparse(part))


def _place(reference: str) -> tuple[int, int]:
    """The line from 1 and the column from 0 of a reference such as `AB12`."""
    letters, line = re.findall(r"[A-Z]+|\d+", reference)
    return int(line), sum(26**i * (ord(c) - ord("A") + 1) for i, c in enumerate(letters[::-1])) - 1
