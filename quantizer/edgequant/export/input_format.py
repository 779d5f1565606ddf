"""Programs that take a camera's uint8 pixels, and normalize them themselves."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from edgequant_annotators.arguments import get_shape

from ..backend.target import Target
from ..errors import EdgequantError
from ..graph import qdq
from ..graph.editor import Editor, replace_node
from ..graph.nodes import get_consumers, get_dtype
from ..graph.quantized_tensor import NCHW_TO_NHWC, NHWC_TO_NCHW, QuantizedTensor
from ..program.signature import Signature
from ..scheme import INT8, INT16
from .integer_io import get_input_qparams

aten = torch.ops.aten

# Kernels work on 16 channels at a time, so this many neighbouring pixels count as one.
PIXELS_PER_GROUP = 16

# Each holds the pixel values 0 to 255 exactly.
_UINT8_PIXELS = qdq.Grid(1.0, 0, 0, 255, torch.uint8)
_INT8_PIXELS = qdq.Grid(1.0, -128, INT8.low, INT8.high, INT8.dtype)
_INT16_PIXELS = qdq.Grid(1 / 128, 0, INT16.low, INT16.high, INT16.dtype)


@dataclass(frozen=True)
class ImageFormat:
    """A uint8 `[batch, height, width, channels]` input, for a model that takes float NCHW images.

    The program computes the model's input, `(pixel / 255 - mean) / std`.

    Attributes:
        mean: One value for each channel, on a scale of 0 to 1.
        std: One standard deviation for each channel.
    """

    mean: Sequence[float]
    std: Sequence[float]

    def __post_init__(self) -> None:
        try:
            mean, std = list(map(float, self.mean)), list(map(float, self.std))
        except TypeError, ValueError:
            mean = std = []
        if not (len(mean) == len(std) > 0 and all(map(math.isfinite, mean + std)) and all(std)):
            raise EdgequantError(
                f"mean={self.mean!r} and std={self.std!r} need one finite number for each "
                "channel, and no std of 0."
            )


def find_image_input(signature: Signature, image_format: object) -> int:
    """Return the index of the one flat input that `image_format` can describe."""
    if not isinstance(image_format, ImageFormat):
        raise EdgequantError(
            f"input_format must be an edgequant.ImageFormat, not {image_format!r}."
        )
    channel_count = len(image_format.mean)
    indices = [
        index
        for index, spec in enumerate(signature.inputs)
        if spec and spec.dtype.is_floating_point and len(spec.shape) == 4
        if spec.shape[1] == channel_count and None not in spec.shape
    ]
    if len(indices) != 1:
        raise EdgequantError(
            f"input_format needs exactly one float input of static shape [batch, {channel_count}, "
            f"height, width], and the model has {len(indices)}."
        )
    return indices[0]


def insert_image_normalization(
    module: GraphModule, index: int, image_format: ImageFormat, target: Target
) -> None:
    """Make the input at `index` a uint8 NHWC image, in place."""
    graph = module.graph
    placeholder = graph.find_nodes(op="placeholder")[index]
    consumers, grid = get_consumers(placeholder), get_input_qparams(placeholder)
    float_dtype = get_dtype(placeholder)
    for guard in graph.find_nodes(op="call_module"):  # It checks the old shape.
        if placeholder in guard.all_input_nodes and not guard.users:
            graph.erase_node(guard)
    image = placeholder.meta["val"].permute(NCHW_TO_NHWC)
    placeholder.meta["val"] = image.new_empty(image.shape, dtype=torch.uint8)

    std = torch.tensor(image_format.std, device=image.device)
    factors, offsets = 1 / (255 * std), -torch.tensor(image_format.mean).to(std) / std
    if grid and float_dtype == torch.float32 and target.capabilities.pixel_input != "float":
        edit = Editor(min(consumers))
        codes = _normalize_in_integers(edit, placeholder, factors, offsets, grid, target)
        for node in edit.new_nodes:
            node.meta["custom"] = node.meta.get("custom", {}) | dict(target.marks)
        for quantize in consumers:
            replace_node(quantize, codes)
    elif consumers:
        edit = Editor(min(consumers), like=placeholder)
        values = edit(aten._to_copy.default, placeholder, dtype=float_dtype)
        values = edit(aten.mul.Tensor, values, edit.constant(factors.to(float_dtype)))
        values = edit(aten.add.Tensor, values, edit.constant(offsets.to(float_dtype)))
        values = edit.permute(values, NHWC_TO_NCHW)
        for consumer in consumers:
            consumer.replace_input_with(placeholder, values)
    module.recompile()


def _normalize_in_integers(
    edit: Editor, pixels: Node, factors: Tensor, offsets: Tensor, grid: qdq.Grid, target: Target
) -> Node:
    """Return the codes of `pixels * factors + offsets` on `grid`, as NCHW.

    Folding this into the first convolution would be wrong at its border: zero padding would need
    a different pixel value in each channel.
    """
    if target.capabilities.pixel_input == "uint8":
        codes, pixel_grid = pixels, _UINT8_PIXELS
    else:  # Flipping the top bit subtracts 128 in two's complement.
        flipped = edit(aten.bitwise_xor.Scalar, pixels, 128)
        codes, pixel_grid = edit(aten._to_copy.default, flipped, dtype=torch.int8), _INT8_PIXELS
    image = QuantizedTensor(edit, qdq.insert_dequantize(edit, codes, pixel_grid, torch.float32))
    image = image.requantize_to(_INT16_PIXELS if grid.dtype == torch.int16 else _INT8_PIXELS)

    batch_size, height, width, channel_count = shape = get_shape(pixels)
    group_size = math.gcd(width, PIXELS_PER_GROUP)
    groups = image.reshape_to([batch_size, height, width // group_size, group_size * channel_count])
    normalized = groups.permute_axes(NHWC_TO_NCHW).apply_window_sum(
        factors.repeat(group_size), [1, 1], grid, offsets.repeat(group_size)
    )
    return normalized.permute_axes(NCHW_TO_NHWC).reshape_to(shape).permute_axes(NHWC_TO_NCHW).codes
