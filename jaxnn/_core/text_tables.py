"""Tables for a terminal and for a notebook. Every cell stays text."""

import html
from collections.abc import Sequence

Table = Sequence[Sequence[str]]  # The first row is the header.


def printable(text: str) -> str:
    """With an escape in the place of each control character."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def as_text(table: Table, *, left: int = 1) -> str:
    """The first `left` columns are aligned to the left, and the others to the right."""
    rows = [list(map(printable, row)) for row in table]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    aligned = (
        (cell.ljust(widths[i]) if i < left else cell.rjust(widths[i]) for i, cell in enumerate(row))
        for row in rows
    )
    return "\n".join("  ".join(row).rstrip() for row in aligned)


def as_html(title: str, table: Table, *, left: int = 1) -> str:
    """It takes its colours from the page, so it suits a dark theme too."""

    def line(row: Sequence[str], tag: str) -> str:
        styles = (
            f"text-align:{'left' if i < left else 'right'};padding:2px 8px" for i in range(len(row))
        )
        cells = zip(styles, map(html.escape, row), strict=True)
        return (
            f"<tr>{''.join(f'<{tag} style={style!r}>{text}</{tag}>' for style, text in cells)}</tr>"
        )

    body = "".join(line(row, "td") for row in table[1:])
    return (
        f"<div><b>{html.escape(title)}</b><table style='border-collapse:collapse'>"
        f"<thead>{line(table[0], 'th')}</thead><tbody>{body}</tbody></table></div>"
    )
