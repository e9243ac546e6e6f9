"""A workbook's sheet as rows of text, and the cells in it that only seem to be empty."""

import functools
import re
import zipfile
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple
from xml.etree import ElementTree

from jaxnn._core import checks
from jaxnn.tabular._reader.cells import quoted
from jaxnn.tabular._reader.source import Record

Hole = tuple[int, int, str]  # The line, the position and the problem of a cell that seems empty.
_MERGED, _NO_VALUE = "the cell is merged with another", "the cell's formula has no stored value"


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
    sheet_named = functools.partial(book.get_sheet_by_name, load_merged_cells=False)
    listed = ", ".join(map(quoted, names))
    if sheet is None:
        visible = python_calamine.SheetVisibleEnum.Visible
        shown = [each.name for each in book.sheets_metadata if each.visible == visible]
        filled = [name for name in shown if sheet_named(name).height] or names[:1]
        if len(filled) > 1:
            advice = f"of the sheets {listed}, {quoted(filled[0])} is read. Set the option sheet."
            checks.warn(advice)
        sheet = filled[0]
    elif str(sheet) not in names and sheet not in range(len(names)):
        raise ValueError(f"there is no sheet {sheet!r}. The sheets are {listed}.")
    name = str(sheet) if str(sheet) in names else names[int(sheet)]
    found = sheet_named(name)
    top, left = found.start or (0, 0)
    records = [Record(i, list(map(_text, row))) for i, row in enumerate(found.to_python(), top + 1)]
    inner = zipfile.ZipFile(file).namelist() if zipfile.is_zipfile(file) else []
    # The library that reads the values does not tell why a cell has none.
    if "xl/workbook.xml" in inner or "content.xml" in inner:
        holes = (_in_ods if "content.xml" in inner else _in_xlsx)(zipfile.ZipFile(file), name)
        return Sheet(records, [(line, i - left, why) for line, i, why in holes], advice)
    why = "this kind of workbook does not tell an empty cell from a merged one or an error"
    empty = [
        (line, i, why) for line, row in records if any(row) for i, c in enumerate(row) if not c
    ]
    return Sheet(records, empty, advice)


def _text(cell: object) -> str:
    if not isinstance(cell, float):
        return str(cell)
    return f"{cell:.0f}" if cell.is_integer() and abs(cell) < 2**53 else f"{cell!r}"


def _in_xlsx(book: zipfile.ZipFile, name: str) -> Iterator[Hole]:
    nodes = _elements(book, "xl/workbook.xml")
    sheet = next(node for node in nodes if node.get("name") == name and node.tag.endswith("sheet"))
    link = next(value for key, value in sheet.items() if key.endswith("}id"))
    links = _elements(book, "xl/_rels/workbook.xml.rels")
    target = next(node.attrib["Target"] for node in links if node.get("Id") == link)
    for element in _elements(book, target[1:] if target.startswith("/") else f"xl/{target}"):
        tag, place = element.tag.split("}")[-1], element.get("r")
        if tag == "row":
            element.clear()
        elif tag == "mergeCell":
            yield *_place(element.attrib["ref"].split(":")[-1]), _MERGED
        elif tag == "c" and place:
            value, kind = element.findtext("{*}v"), element.get("t", "")
            if kind == "e" and value != "#N/A":
                yield *_place(place), f"the cell has the error {quoted(value or '')}"
            elif element.find("{*}f") is not None and not value and "str" not in kind.lower():
                yield *_place(place), _NO_VALUE


def _in_ods(book: zipfile.ZipFile, name: str) -> Iterator[Hole]:
    def said(node: ElementTree.Element) -> dict[str, str]:
        return {key.split("}")[-1]: value for key, value in node.items()}

    tables = (node for node in _elements(book, "content.xml") if node.tag.endswith("}table"))
    line = 1
    for row in next(t for t in tables if said(t)["name"] == name).iterfind(".//{*}table-row"):
        position = 0
        for cell in row:
            facts, text = said(cell), "".join(cell.itertext()).strip()
            if cell.tag.endswith("covered-table-cell") and not text:
                yield line, position, _MERGED
            elif "formula" in facts and text.startswith(("#", "Err:")) and text != "#N/A":
                yield line, position, f"the cell has the error {quoted(text)}"
            elif "formula" in facts and not (text or len(cell) or "value-type" in facts):
                yield line, position, _NO_VALUE
            position += int(facts.get("number-columns-repeated", 1))
        line += int(said(row).get("number-rows-repeated", 1))


def _elements(book: zipfile.ZipFile, name: str) -> Iterator[ElementTree.Element]:
    with book.open(name) as part:
        yield from (element for _, element in ElementTree.iterparse(part))


def _place(reference: str) -> tuple[int, int]:
    """The line from 1 and the column from 0 of a reference such as `AB12`."""
    letters, line = re.findall(r"[A-Z]+|\d+", reference)
    return int(line), sum(26**i * (ord(c) - ord("A") + 1) for i, c in enumerate(letters[::-1])) - 1
