"""Formats numbers and tables. Nothing is parsed as markup, so users' names stay literal."""

import math
from collections.abc import Iterable, Mapping, Sequence

from rich.text import Text

from ..errors import escape_unprintable

_MAX_COLUMN_WIDTH = 48
# JSON has no infinity, which is the SQNR of an exact result.
_JSON_INFINITY = 999.0


def encode_json_float(value: float) -> float | None:
    """Return `value` for JSON: NaN becomes `None`, and infinity 999."""
    if math.isnan(value):
        return None
    return math.copysign(_JSON_INFINITY, value) if math.isinf(value) else value


def format_size(byte_count: float) -> str:
    """Return a size in decimal units, as in "24.1 MB"."""
    if byte_count < 1e3:
        return f"{byte_count:.0f} B"
    if byte_count < 1e6:
        return f"{byte_count / 1e3:.1f} kB"
    return f"{byte_count / 1e6:.1f} MB"


def format_table(rows: Iterable[Sequence[str]], highlight: str | None = None) -> list[Text]:
    """Return one indented line for each row, with aligned columns. Empty columns are omitted.

    Args:
        rows: The cells of each row.
        highlight: The text of the cells to show in colour.
    """
    cells = [[escape_unprintable(cell) for cell in row] for row in rows]
    widths = [min(max(map(len, column)), _MAX_COLUMN_WIDTH) for column in zip(*cells, strict=True)]
    lines = []
    for row in cells:
        line = Text()
        for cell, width in zip(row, widths, strict=True):
            if width:
                line.append(f"  {cell:<{width}}", "yellow" if cell == highlight else None)
        line.rstrip()
        lines.append(line)
    return lines


def format_sections(sections: Mapping[str, Sequence[Text]]) -> Text:
    """Return the lines of each section under its title. Empty sections are omitted."""
    blocks = [
        Text("\n").join([Text(escape_unprintable(title), "bold"), *lines])
        for title, lines in sections.items()
        if lines
    ]
    return Text("\n\n").join(blocks)
