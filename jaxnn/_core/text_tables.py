"""Formats a table of strings as aligned text for a terminal, or as HTML for a notebook.

Cells are escaped, so a cell cannot inject terminal control codes or HTML.
"""

import html
from collections.abc import Sequence

Table = Sequence[Sequence[str]]  # A list of rows of cells. The first row is the header.


def printable(text: str) -> str:
    r"""Replaces each control character by its escape sequence, such as `\n`."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def as_text(table: Table, *, left: int = 1) -> str:
    """Formats a table as text. The first `left` columns align left, and the others align right."""
    rows = [list(map(printable, row)) for row in table]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]

    def format_row(row: Sequence[str]) -> str:
        cells = (
            cell.ljust(widths[i]) if i < left else cell.rjust(widths[i])
            for i, cell in enumerate(row)
        )
        return "  ".join(cells).rstrip()

    return "\n".join(map(format_row, rows))


def as_html(title: str, table: Table, *, left: int = 1) -> str:
    """Formats a table as HTML. The first `left` columns align left, and the others align right.

    The HTML sets no colours, so it suits both light and dark themes.
    """

    def format_row(row: Sequence[str], tag: str) -> str:
        cells = []
        for i, cell in enumerate(row):
            style = f"text-align:{'left' if i < left else 'right'};padding:2px 8px"
            cells.append(f"<{tag} style={style!r}>{html.escape(cell)}</{tag}>")
        return f"<tr>{''.join(cells)}</tr>"

    body = "".join(format_row(row, "td") for row in table[1:])
    return (
        f"<div><b>{html.escape(title)}</b><table style='border-collapse:collapse'>"
        f"<thead>{format_row(table[0], 'th')}</thead><tbody>{body}</tbody></table></div>"
    )
