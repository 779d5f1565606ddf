"""The TOML format of recipes. Every later release must read version 1.

The fields of these models are the file's keys, independent of the fields of `Rule` and `Scheme`.
"""

import tomllib
from collections.abc import Mapping, Sequence
from typing import Annotated, Literal, Self

import tomlkit
import torch
from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Discriminator,
    Field,
    Tag,
    ValidationError,
    model_validator,
)
from pydantic_core import ErrorDetails

from ..errors import EdgequantError
from ..scheme import Format, Scheme

VERSION = 1

_IGNORE_CASE = BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)
_EXPECTED_BY_ERROR_TYPE = {
    "int_type": "a whole number",
    "string_type": "a string",
    "bool_type": "true or false",
    "model_type": "a table",
    "list_type": "[[rule]] tables",
}


class _Table(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")


class SchemeTable(_Table):
    """The `activation` or `weight` table of a custom format."""

    dtype: Annotated[Literal["int8", "int16"], _IGNORE_CASE]
    low: int
    high: int
    symmetric: bool = False
    dynamic: bool = False
    per_channel: bool = False
    group_size: Annotated[int, Field(gt=0)] | None = None
    power_of_two: bool = False

    @model_validator(mode="after")
    def _check_range(self) -> Self:
        limits = torch.iinfo(getattr(torch, self.dtype))
        if not limits.min <= self.low < 0 < self.high <= limits.max:
            raise ValueError(
                f"'low' and 'high' must enclose 0, and lie within {limits.min} to {limits.max}"
            )
        return self

    def to_scheme(self) -> Scheme:
        """Return the scheme that this table describes."""
        return Scheme(
            dtype=getattr(torch, self.dtype),
            low=self.low,
            high=self.high,
            symmetric=self.symmetric,
            dynamic=self.dynamic,
            per_channel=self.per_channel,
            group_size=self.group_size,
            power_of_two=self.power_of_two,
        )


class FormatTable(_Table):
    """A custom format, in place of a preset's name."""

    name: str
    activation: SchemeTable
    weight: SchemeTable
    data_free: bool = False

    def to_format(self) -> Format:
        """Return the format that this table describes."""
        activation, weight = self.activation.to_scheme(), self.weight.to_scheme()
        return Format(self.name, activation, weight, data_free=self.data_free)


def _get_format_tag(value: object) -> str:
    return "<table>" if isinstance(value, dict | FormatTable) else "<name>"


class RuleTable(_Table):
    """One `[[rule]]` table."""

    format: Annotated[
        Annotated[str, _IGNORE_CASE, Tag("<name>")] | Annotated[FormatTable, Tag("<table>")],
        Discriminator(_get_format_tag),
    ]
    module: str | None = None
    module_type: str | None = None
    op: str | None = None
    node: str | None = None
    io: str | None = None
    method: str | None = None
    optional: bool = False


class RecipeFile(_Table):
    """The whole file."""

    version: int
    rule: list[RuleTable] = []


_TABLE_BY_KEY: Mapping[object, type[_Table]] = {
    "rule": RuleTable,
    "format": FormatTable,
    "activation": SchemeTable,
    "weight": SchemeTable,
}


def parse_recipe(text: str) -> RecipeFile:
    """Return the validated contents of a recipe file."""
    document = tomllib.loads(text)
    # Checked first, since a newer file may have keys that this release does not know.
    version = document.get("version")
    if isinstance(version, int) and version != VERSION:
        raise EdgequantError(
            f"'version' is {version!r}, and this edgequant reads version {VERSION}. "
            "A newer version needs a newer edgequant."
        )
    try:
        return RecipeFile.model_validate(document)
    except ValidationError as error:
        # A misspelled key is also a missing one, and its spelling is the better clue.
        details = min(error.errors(), key=lambda x: x["type"] != "extra_forbidden")
        raise EdgequantError(_format_validation_error(details)) from error


def format_recipe(rules: Sequence[Mapping[str, object]]) -> str:
    """Return the text of a recipe file, given the keys and values of each rule."""
    try:
        file = RecipeFile.model_validate({"version": VERSION, "rule": [dict(x) for x in rules]})
    except ValidationError as error:
        reason = _format_validation_error(error.errors()[0])
        raise EdgequantError(f"The recipe cannot be saved: {reason}") from error
    return tomlkit.dumps(file.model_dump(exclude_defaults=True))


def serialize_format(format: str | Format) -> str | dict[str, object]:
    """Return the value of a rule's `format` key."""
    if isinstance(format, str):
        return format
    if format.requires or format.requires_of_all:
        raise EdgequantError(
            f"The format {format.name!r} has Python conditions, so it cannot be saved. "
            "Use a preset's name in the rule."
        )
    return {
        "name": format.name,
        "activation": _serialize_scheme(format.activation),
        "weight": _serialize_scheme(format.weight),
        "data_free": format.data_free,
    }


def _serialize_scheme(scheme: Scheme) -> dict[str, object]:
    return {
        "dtype": str(scheme.dtype).removeprefix("torch."),
        "low": scheme.low,
        "high": scheme.high,
        "symmetric": scheme.symmetric,
        "dynamic": scheme.dynamic,
        "per_channel": scheme.per_channel,
        "group_size": scheme.group_size,
        "power_of_two": scheme.power_of_two,
    }


def _format_validation_error(error: ErrorDetails) -> str:
    path = [key for key in error["loc"] if key not in ("<name>", "<table>")]
    if error["type"] == "value_error":
        return f"in {_describe_table(path)}, {error['ctx']['error']}."
    *table_path, key = path
    table = _describe_table(table_path)
    if error["type"] == "extra_forbidden":
        names = [name for name in table_path if isinstance(name, str)]
        allowed = (_TABLE_BY_KEY[names[-1]] if names else RecipeFile).model_fields
        return f"{table} has the unknown key {key!r}. Allowed: {', '.join(allowed)}."
    if error["type"] == "missing":
        example = f", as in version = {VERSION}" if key == "version" else ""
        return f"{table} needs the key {key!r}{example}."
    subject = _describe_table(path) if isinstance(key, int) else f"{key!r} in {table}"
    expected = _EXPECTED_BY_ERROR_TYPE.get(
        error["type"], error["msg"].removeprefix("Input should be ")
    )
    return f"{subject} must be {expected}, not {error['input']!r}."


def _describe_table(path: Sequence[int | str]) -> str:
    """Return a table's location, as in "the weight of rule 2"."""
    match path:
        case [_, int(index)]:
            return f"rule {index + 1}"
        case [_, int(index), *_, key]:
            return f"the {key} of rule {index + 1}"
    return "the file"
