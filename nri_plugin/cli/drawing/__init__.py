"""The commands' pictures, and the console and table that they share.

rich is slow to import, so a command imports this package only once it has something to draw.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

_WIDEST_COLUMN = 44


def plain_console() -> Console:
    """Make a console that prints strings as they are, since names are untrusted."""
    return Console(highlight=False, markup=False, emoji=False)


def columns(headings: Sequence[str], rows: Iterable[Sequence[str | Text]]) -> Text:
    """Lay rows out in columns. Unlike rich's tables, this never splits a name or a cpulist.

    A very long cell pushes the rest of its own row aside.
    """
    cells = [[Text(each, "bold") for each in headings], *rows]
    widths = [
        max(width for each in column if (width := cell_len(str(each))) <= _WIDEST_COLUMN)
        for column in zip(*cells, strict=True)
    ]
    parts: list[str | Text] = []
    for row in cells:
        gap = ""
        for cell, width in zip(row, widths, strict=True):
            if cell:
                parts += gap, cell
                gap = ""
            gap += " " * (max(width - cell_len(str(cell)), 0) + 2)
        parts.append("\n")
    return Text.assemble(*parts[:-1])
