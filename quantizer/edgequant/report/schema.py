"""The JSON format of reports. Keys may be added within a version, but never renamed or removed.

The fields of these models are the JSON keys, independent of the fields in `model.py`.
`docs/report.schema.json` is the text that `generate_json_schema` returns.
"""

import json
import math
from typing import Annotated, Literal

from pydantic import (
    AliasChoices,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainSerializer,
    TypeAdapter,
    ValidationError,
)

from ..errors import EdgequantError
from ..utils.formatting import encode_json_float
from .model import ReportData

VERSION = 1

type Number = Annotated[
    float,
    BeforeValidator(lambda value: math.nan if value is None else value),
    PlainSerializer(encode_json_float, when_used="json"),
]
type Range = tuple[Number, Number]


def _map_key(key: str, attribute: str) -> object:
    """Return the settings of a field whose JSON key differs from its attribute in `model.py`."""
    return Field(validation_alias=AliasChoices(key, attribute), serialization_alias=key)


class _Object(BaseModel):
    model_config = ConfigDict(from_attributes=True)


class Op(_Object):
    """One op after rewriting."""

    name: str
    op: str
    module: str
    source: str
    format: str
    reason: str
    change: str
    stored_bytes: int
    float_bytes: int
    sqnr: Number | None
    error_share: float
    observed_range: Annotated[Range | None, _map_key("seen", "observed_range")]
    quantized_range: Annotated[Range | None, _map_key("kept", "quantized_range")]
    runs_on: str | None
    cost: float | None = None
    method: str | None = None


class Scale(_Object):
    """The qparams of an input or output."""

    dtype: str
    scale: float
    zero_point: int


class CpuOp(_Object):
    """An op outside every delegate."""

    op: str
    name: str
    module: str
    reason: str


class Library(_Object):
    """A library that the application must link."""

    component: str
    cmake: str | None
    cmake_option: str | None
    android: str | None
    ios: str | None


class Program(_Object):
    """The lowered program. `estimate` has at least `cycles`, `sram_kib` and `flash_kib`."""

    bytes: int
    delegates: int
    cpu_ops: list[CpuOp]
    estimate: dict[str, float] | None
    libraries: list[Library] = []
    ram_kib: float | None = None


class Algorithm(_Object):
    """An algorithm that was applied or skipped."""

    name: str
    applied: bool
    detail: str


class Trial(_Object):
    """One trial of the mixed-precision search."""

    cost: float
    sqnr: Number


class Logits(_Object):
    """A language model's logits against the float model's, on held-out samples."""

    kl_divergence: Number
    top1_agreement: float
    sqnr: Number
    perplexity: Number | None
    float_perplexity: Number | None


class Document(_Object, title="edgequant report"):
    """The report of one quantization."""

    version: Literal[1]
    target: str
    ops: list[Op]
    outputs: dict[str, Number]
    min_sqnr: Number | None
    scales: dict[str, Scale]
    program: Program | None
    not_lowered: str | None
    algorithms: list[Algorithm] = []
    trials: list[Trial] = []
    output_names: dict[str, str] = {}
    logits: Logits | None = None


def serialize_report(report: ReportData) -> str:
    """Return `report` as JSON."""
    document = Document.model_validate({"version": VERSION, **vars(report)})
    return json.dumps(document.model_dump(mode="json", by_alias=True), indent=1, allow_nan=False)


def parse_report(text: str) -> ReportData:
    """Return the report that the JSON `text` holds."""
    try:
        document = Document.model_validate_json(text)
    except ValidationError as error:
        details = error.errors()[0]
        location = ".".join(map(str, details["loc"])) or "the document"
        raise EdgequantError(
            f"not a JSON report of version {VERSION}. At {location}: {details['msg']}."
        ) from error
    return TypeAdapter(ReportData).validate_python(document.model_dump())


def generate_json_schema() -> str:
    """Return the text of `docs/report.schema.json`."""
    dialect = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    return json.dumps(dialect | Document.model_json_schema(mode="serialization"), indent=2)
