"""What edgequant records in a `.pte` file beyond the program: names, scales and data files.

It is one JSON entry in the file's named data, which the runtime does not read.
"""

from pydantic import BaseModel

METADATA_KEY = "edgequant.metadata"


class TensorMetadata(BaseModel):
    """An input or output. An integer one has the real value `(integer - zero_point) * scale`.

    A uint8 NHWC image has `mean` and `std` instead, and the value `(pixel / 255 - mean) / std`.
    """

    name: str
    scale: float | None = None
    zero_point: int | None = None
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None


class MethodMetadata(BaseModel):
    """The flat inputs and outputs of one method, as the model's `forward` has them."""

    inputs: list[TensorMetadata]
    outputs: list[TensorMetadata]


class ProgramMetadata(BaseModel):
    """The target, the methods by name, and the names of the program's `.ptd` files."""

    target: str
    methods: dict[str, MethodMetadata]
    data_files: list[str] = []
