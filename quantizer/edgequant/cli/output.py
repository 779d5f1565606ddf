"""Prints text and JSON. Users' names are never parsed as markup."""

import json

from rich.console import Console
from rich.text import Text

from ..errors import escape_unprintable


def print_text(text: Text) -> None:
    """Print styled text without wrapping it, so that its lines can be searched."""
    Console(soft_wrap=True).print(text)


def print_line(line: str, stderr: bool = False) -> None:
    """Print one line with its control characters escaped."""
    Console(soft_wrap=True, stderr=stderr).print(Text(escape_unprintable(line)))


def print_json(document: object) -> None:
    """Print `document` as JSON."""
    print(json.dumps(document, indent=1, allow_nan=False))
