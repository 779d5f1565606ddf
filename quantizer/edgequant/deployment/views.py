"""The base class that gives a tool's result its text and JSON views."""

import json
from abc import ABC, abstractmethod

from pydantic_core import to_jsonable_python
from rich.text import Text

from ..utils.formatting import encode_json_float
from ..utils.upstream import pytree


class Printable(ABC):
    """A dataclass that prints as a table. Its field names are the keys of its JSON view."""

    @abstractmethod
    def render_text(self) -> Text:
        """Return the text view."""

    def to_json(self) -> str:
        """Return the JSON view, in which infinity is 999 and NaN is null."""
        document = pytree.tree_map_only(float, encode_json_float, to_jsonable_python(self))
        return json.dumps(document, indent=1, allow_nan=False)

    def __str__(self) -> str:
        return self.render_text().plain

    def __rich__(self) -> Text:
        return self.render_text()
