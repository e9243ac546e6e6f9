"""Reads one sheet of an Excel or OpenDocument workbook as rows of text.

The calamine library reads the values, but returns an empty cell for a merged cell, an error such as
`#DIV/0!` or a formula that was never computed. Treating those as missing would hide a mistake, so
this module finds them in the workbook's XML.
"""

import functools
import re
import zipfile
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple
from xml.etree import ElementTree

from jaxnn._core import checks
from jaxnn.tabular._reader.cells import quote_cell
from jaxnn.tabular._reader.source import Record

# A cell that only appears empty: its row number ("line") from 1, its column from 0, and the reason.
BadCell = tuple[int, int, str]
_MERGED = "the cell is merged with another"
_NO_VALUE = "the cell's formula has no stored value"


class Sheet(NamedTuple):
    """The rows of a sheet, and the cells in it that only appear to be empty."""

    records: list[Record]
    bad_cells: list[BadCell]
    advice: str  # A note for error messages, if the user may have meant another sheet.


def read_sheet(file: BinaryIO, sheet: str | int | None) -> Sheet:
    """Reads the sheet with this name or position, or by default the first visible non-empty one."""
    try:
        import python_calamine
    except ImportError as error:
        raise ImportError(
            "to read a workbook, install pure-jaxnn[excel], or save it as CSV."
        ) from error
    try:
        book = python_calamine.CalamineWorkbook.from_filelike(file)
    except python_calamine.CalamineError as error:
        raise ValueError("this is a zip archive or a damaged workbook. Save it as CSV.") from error
    names, advice = book.sheet_names, ""
    get_sheet = functools.partial(book.get_sheet_by_name, load_merged_cells=False)
    listed = ", ".join(map(quote_cell, names))
    if sheet is None:
        visible = python_calamine.SheetVisibleEnum.Visible
        visible_names = [info.name for info in book.sheets_metadata if info.visible == visible]
        candidates = [name for name in visible_names if get_sheet(name).height] or names[:1]
        sheet = candidates[0]
        if len(candidates) > 1:
            advice = f"of the sheets {listed}, {quote_cell(sheet)} is read. Set the option sheet."
            checks.warn(advice)
    elif str(sheet) not in names and sheet not in range(len(names)):
        raise ValueError(f"there is no sheet {sheet!r}. The sheets are {listed}.")
    name = str(sheet) if str(sheet) in names else names[int(sheet)]

    worksheet = get_sheet(name)
    top, left = worksheet.start or (0, 0)  # Calamine skips leading empty rows and columns.
    records = [
        Record(line, list(map(_format_cell, row)))
        for line, row in enumerate(worksheet.to_python(), top + 1)
    ]
    zipped_files = zipfile.ZipFile(file).namelist() if zipfile.is_zipfile(file) else []
    if "xl/workbook.xml" in zipped_files or "content.xml" in zipped_files:
        find = _find_bad_ods_cells if "content.xml" in zipped_files else _find_bad_xlsx_cells
        bad_cells = find(zipfile.ZipFile(file), name)
        return Sheet(records, [(line, i - left, reason) for line, i, reason in bad_cells], advice)
    # The binary formats .xls and .xlsb have no XML, so every empty cell is suspect.
    reason = "this kind of workbook does not tell an empty cell from a merged one or an error"
    rows = filter(lambda record: record.has_content, records)
    empty = [(line, i, reason) for line, row in rows for i, cell in enumerate(row) if not cell]
    return Sheet(records, empty, advice)


def _format_cell(cell: object) -> str:
    if not isinstance(cell, float):
        return str(cell)
    return f"{cell:.0f}" if cell.is_integer() and abs(cell) < 2**53 else f"{cell!r}"


def _find_bad_xlsx_cells(book: zipfile.ZipFile, sheet_name: str) -> Iterator[BadCell]:
    # The workbook gives each sheet a link id, and the .rels file maps that id to the sheet's file.
    nodes = _iter_xml(book, "xl/workbook.xml")
    sheet = next(n for n in nodes if n.get("name") == sheet_name and n.tag.endswith("sheet"))
    link_id = next(value for key, value in sheet.items() if key.endswith("}id"))
    links = _iter_xml(book, "xl/_rels/workbook.xml.rels")
    path = next(node.attrib["Target"] for node in links if node.get("Id") == link_id)
    for element in _iter_xml(book, path[1:] if path.startswith("/") else f"xl/{path}"):
        tag, reference = element.tag.split("}")[-1], element.get("r")
        if tag == "row":
            element.clear()  # Frees the memory of its cells.
        elif tag == "mergeCell":  # Reports the last cell of a range such as `A1:B2`.
            yield *_parse_reference(element.attrib["ref"].split(":")[-1]), _MERGED
        elif tag == "c" and reference:  # A cell, with its value in <v> and its formula in <f>.
            value, cell_type = element.findtext("{*}v"), element.get("t", "")
            if cell_type == "e" and value != "#N/A":  # An error. #N/A only means a missing value.
                reason = f"the cell has the error {quote_cell(value or '')}"
                yield *_parse_reference(reference), reason
            elif element.find("{*}f") is not None and not value and "str" not in cell_type.lower():
                yield *_parse_reference(reference), _NO_VALUE  # Only a string may be empty.


def _find_bad_ods_cells(book: zipfile.ZipFile, sheet_name: str) -> Iterator[BadCell]:
    def get_attributes(node: ElementTree.Element) -> dict[str, str]:
        """Returns a node's attributes, without their XML namespaces."""
        return {key.split("}")[-1]: value for key, value in node.items()}

    sheets = (node for node in _iter_xml(book, "content.xml") if node.tag.endswith("}table"))
    sheet = next(node for node in sheets if get_attributes(node)["name"] == sheet_name)
    line = 1
    for row in sheet.iterfind(".//{*}table-row"):
        position = 0
        for cell in row:
            attributes, text = get_attributes(cell), "".join(cell.itertext()).strip()
            if cell.tag.endswith("covered-table-cell") and not text:
                yield line, position, _MERGED
            elif "formula" in attributes and text.startswith(("#", "Err:")) and text != "#N/A":
                yield line, position, f"the cell has the error {quote_cell(text)}"
            elif "formula" in attributes and not (text or len(cell) or "value-type" in attributes):
                yield line, position, _NO_VALUE
            position += int(attributes.get("number-columns-repeated", 1))
        line += int(get_attributes(row).get("number-rows-repeated", 1))


def _iter_xml(book: zipfile.ZipFile, path: str) -> Iterator[ElementTree.Element]:
    with book.open(path) as file:
        yield from (element for _, element in ElementTree.iterparse(file))


def _parse_reference(reference: str) -> tuple[int, int]:
    """Converts a cell reference such as `AB12` to its line, from 1, and its column, from 0."""
    letters, line = re.findall(r"[A-Z]+|\d+", reference)
    return int(line), sum(26**i * (ord(c) - ord("A") + 1) for i, c in enumerate(letters[::-1])) - 1
