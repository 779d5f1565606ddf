"""Reads a text file as calibration data."""

from collections.abc import Callable
from pathlib import Path

from ..errors import EdgequantError
from ..utils.files import translate_read_errors
from .file_samples import FileSamples


def read_text(path: Path, max_character_count: int = -1) -> str:
    """Return the text of the UTF-8 file `path`, or only its first `max_character_count`."""
    with translate_read_errors(path, "text in UTF-8"), path.open(encoding="utf-8-sig") as file:
        return file.read(max_character_count)


def read_text_lines[Item](path: Path, tokenize: Callable[[str], Item]) -> FileSamples[Item]:
    """Return `tokenize(line)` for each line of the UTF-8 file `path` that is not blank."""
    lines = [line.strip() for line in read_text(path).split("\n") if line.strip()]
    if not lines:
        raise EdgequantError(f"'{path}' has no text: write one sample on each line.")
    return FileSamples(map(tokenize, lines), lines, [path])
