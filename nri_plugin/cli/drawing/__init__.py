"""The console and the table of every command that draws. Importing rich is slow."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.text import Text

_WIDEST_COLUMN = 44


def plain_console() -> Console:
    """Names are untrusted, so nothing in them is markup."""
    return Console(highlight=False, markup=False, emoji=False)


def columns(headings: Sequence[str], rows: Iterable[Sequence[str | Text]]) -> Text:
    """Unlike rich's tables, this never splits a name or a cpulist, and is quick to draw.

    A very long cell pushes the rest of its own row aside.
    """
    cells = [[Text(each, "bold") for each in headings]]
    cells += ([Text.assemble(each) for each in row] for row in rows)
    widths = [
        max(each.cell_len for each in column if each.cell_len <= _WIDEST_COLUMN)
        for column in zip(*cells, strict=True)
    ]
    lines = []
    for row in cells:
        for cell, width in zip(row, widths, strict=True):
            cell.pad_right(max(width - cell.cell_len, 0))
        lines.append(Text("  ").join(row))
        lines[-1].rstrip()
    return Text("\n").join(lines)
