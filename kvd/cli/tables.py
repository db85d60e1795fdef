"""Tables for a terminal. Whatever is in a cell stays text."""

import unicodedata
from collections.abc import Sequence
from itertools import compress

from kvd.system.units import plain


def table(titles: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    """Aligned columns, but for empty ones. A title with > first is right-aligned."""
    if not rows:
        return ""
    used = [any(cell != "" for cell in column) for column in zip(*rows, strict=True)]
    titles, rows = list(compress(titles, used)), [list(compress(row, used)) for row in rows]
    cells = [[title.lstrip(">") for title in titles], *([plain(str(c)) for c in r] for r in rows)]
    widths = [max(map(_width, column)) for column in zip(*cells, strict=True)]
    lines = []
    for row in cells:
        padded = []
        for title, width, cell in zip(titles, widths, row, strict=True):
            gap = " " * (width - _width(cell))
            padded.append(gap + cell if title.startswith(">") else cell + gap)
        lines.append("  ".join(padded).rstrip())
    return "\n".join(lines)


def _width(text: str) -> int:
    """The width in terminal cells."""
    letters = (c for c in text if not unicodedata.combining(c))
    return sum(2 if unicodedata.east_asian_width(c) in "WF" else 1 for c in letters)
