"""Sets rows of text as a table. The first row is the heading."""

import html
from collections.abc import Sequence

Row = tuple[str, ...]


def as_text(rows: Sequence[Row]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def as_html(rows: Sequence[Row], caption: str = "") -> str:
    def line(cells: Row, tag: str) -> str:
        return f"<tr>{''.join(f'<{tag}>{html.escape(c)}</{tag}>' for c in cells)}</tr>"

    heading, *body = rows
    lines = line(heading, "th") + "".join(line(cells, "td") for cells in body)
    return f"<table>{caption and f'<caption>{caption}</caption>'}{lines}</table>"
