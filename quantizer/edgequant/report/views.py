"""The `Report` class, which offers the views of a report's data."""

import html
from collections.abc import Callable
from functools import partial
from pathlib import Path

from rich.text import Text

from ..errors import EdgequantError
from ..utils.files import PathLike, translate_read_errors, write_files
from . import page, schema, terminal
from .model import ReportData


class Report(ReportData):
    """What happened to each op and why. Print it, show it in a notebook, or `save` it."""

    @classmethod
    def load(cls, path: PathLike) -> Report:
        """Read the JSON report at `path`."""
        with translate_read_errors(Path(path), "JSON in UTF-8"):
            return cls.from_json(Path(path).read_text("utf-8-sig"))

    @classmethod
    def from_json(cls, text: str) -> Report:
        """Parse the text of a JSON report."""
        return cls(**vars(schema.parse_report(text)))

    def to_json(self) -> str:
        """Return the JSON view."""
        return schema.serialize_report(self)

    def to_html(self) -> str:
        """Return the HTML view: one page that loads no other file."""
        return page.render_page(self)

    def to_text(self, all_ops: bool = False) -> str:
        """Return the text view, which fits a screen unless `all_ops` asks for a line per op."""
        return terminal.render_text(self, all_ops).plain

    def serialize_for_path(self, path: Path) -> bytes:
        """Return the contents that `save` writes to `path`."""
        check_report_suffix(path)
        return f"{_VIEW_BY_SUFFIX[path.suffix.lower()](self)}\n".encode()

    def save(self, path: PathLike) -> None:
        """Write the view that the suffix of `path` selects: `.html`, `.json` or `.txt`."""
        write_files({Path(path): self.serialize_for_path(Path(path))})

    def __repr__(self) -> str:
        return self.to_text()

    def __rich__(self) -> Text:
        return terminal.render_text(self)

    def _repr_html_(self) -> str:
        # A frame isolates the page's styles and script from the notebook's.
        style = "width: 100%; height: 40em; border: 0"
        source = html.escape(self.to_html())
        return f'<iframe sandbox="allow-scripts" style="{style}" srcdoc="{source}"></iframe>'


_VIEW_BY_SUFFIX: dict[str, Callable[[Report], str]] = {
    ".html": Report.to_html,
    ".htm": Report.to_html,
    ".json": Report.to_json,
    ".txt": partial(Report.to_text, all_ops=True),
}


def check_report_suffix(path: Path) -> None:
    """Raise unless the suffix of `path` selects a view."""
    if path.suffix.lower() not in _VIEW_BY_SUFFIX:
        raise EdgequantError(f"A report's name must end in .html, .json or .txt, unlike '{path}'.")
