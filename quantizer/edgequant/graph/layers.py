"""A common view of linears and convolutions with constant weights."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.fx import Node

from edgequant_annotators.arguments import Argument, get_arguments, get_op_name, get_shape

from .editor import Editor, erase_unused
from .nodes import count_elements, get_constant, is_float, is_op

aten = torch.ops.aten

CONVOLUTIONS = (aten.conv1d, aten.conv2d, aten.conv3d)
TRANSPOSED = (aten.conv_transpose1d, aten.conv_transpose2d, aten.conv_transpose3d)
LAYERS = (aten.linear, *CONVOLUTIONS, *TRANSPOSED)


def get_channel_axis(node: Node) -> int:
    """Return the channel axis of a layer's input and output, counted from the end."""
    if is_op(node, aten.linear):
        return -1
    spatial_rank = int(get_op_name(node.target)[-2])  # the N of convNd
    return -1 - spatial_rank


def flatten_positions(result: Tensor, layer: Node) -> Tensor:
    """Return a layer's result as a matrix with one row for each token or pixel."""
    axis = get_channel_axis(layer)
    return result.movedim(axis, -1).reshape(-1, result.shape[axis])


def is_depthwise(node: Node) -> bool:
    """Return whether a layer has one input channel in each group."""
    arguments = get_arguments(node)
    input_channels = get_shape(arguments["input"])[get_channel_axis(node)]
    return bool(input_channels == arguments.get("groups", 1))


def count_multiply_adds(node: Node) -> int:
    """Return the number of multiply-adds of a layer, or 0 for any other op."""
    if not is_op(node, *LAYERS):
        return 0
    arguments = get_arguments(node)
    # A transposed convolution applies its kernel to each input element.
    element_count = count_elements(arguments["input"] if is_op(node, *TRANSPOSED) else node)
    return element_count * math.prod(get_shape(arguments["weight"])[1:])


def count_accumulated_terms(node: Node) -> int:
    """Return the length of the dot products of a layer or a `bmm`, and 1 for other ops."""
    if is_op(node, aten.bmm):
        length = get_shape(node.all_input_nodes[0])[-1]
        return length if isinstance(length, int) else length.node.hint or 1
    return max(count_multiply_adds(node) // max(count_elements(node), 1), 1)


def get_dynamic_scale_axes(layer: Node) -> tuple[int, ...]:
    """Return the input axes that share one dynamic scale: those of a row, a pixel or an image."""
    if not is_op(layer, *CONVOLUTIONS, *TRANSPOSED):
        return (-1,)
    arguments = get_arguments(layer)
    sizes = {*get_shape(arguments["weight"])[2:], *arguments["stride"], arguments["groups"]}
    runs_as_linear = is_op(layer, aten.conv2d) and sizes == {1} and not any(arguments["padding"])
    return (-3,) if runs_as_linear else (-3, -2, -1)


@dataclass(frozen=True)
class Layer:
    """A linear or convolution with float parameters. Its methods return modified copies.

    Attributes:
        node: The op call. It is unchanged until `update_node`.
        weight: The weight, in the op's own layout.
        bias: One value for each output channel, or `None`.
    """

    node: Node
    weight: Tensor
    bias: Tensor | None

    @classmethod
    def from_node(cls, node: object) -> Layer | None:
        """Return the layer that `node` calls, if its weight and bias are float constants."""
        if not (isinstance(node, Node) and is_op(node, *LAYERS) and is_float(node)):
            return None
        arguments = get_arguments(node)
        weight, bias = get_constant(arguments["weight"]), get_constant(arguments["bias"])
        if weight is None or weight.dim() < 2:
            return None
        if arguments["bias"] is None:
            return cls(node, weight, None)
        # `linear` also accepts a bias of any shape that broadcasts.
        is_per_channel = bias is not None and bias.shape == (
            get_shape(node)[get_channel_axis(node)],
        )
        return cls(node, weight, bias) if is_per_channel else None

    @property
    def input(self) -> Node:
        operand: Node = get_arguments(self.node)["input"]
        return operand

    @property
    def groups(self) -> int:
        return int(get_arguments(self.node).get("groups", 1))

    @property
    def blocks(self) -> Tensor:
        """The weight in float32, as [group, output channel, input channel, kernel position]."""
        rows, columns = self.weight.shape[:2]
        blocks = self.weight.float().reshape(self.groups, rows // self.groups, columns, -1)
        return blocks.transpose(1, 2) if is_op(self.node, *TRANSPOSED) else blocks

    def with_blocks(self, blocks: Tensor) -> Layer:
        """Return the layer with a weight that is given in the layout of `blocks`."""
        weight = blocks.transpose(1, 2) if is_op(self.node, *TRANSPOSED) else blocks
        return Layer(self.node, weight.reshape(self.weight.shape).to(self.weight.dtype), self.bias)

    def select_outputs(self, channels: Tensor | slice) -> Layer:
        """Return a layer with only these output channels. It must not be grouped or transposed."""
        bias = None if self.bias is None else self.bias[channels].clone()
        return Layer(self.node, self.weight[channels].clone(), bias)

    def scale_outputs(self, scale: Tensor) -> Layer:
        """Return `layer(x) * scale`, for one factor per output channel."""
        scaled = self.with_blocks(self.blocks * scale.view(self.groups, -1, 1, 1))
        return Layer(self.node, scaled.weight, None if self.bias is None else self.bias * scale)

    def shift_outputs(self, shift: Tensor) -> Layer:
        """Return `layer(x) + shift`, for one value per output channel."""
        return Layer(self.node, self.weight, shift if self.bias is None else self.bias + shift)

    def scale_inputs(self, scale: Tensor) -> Layer:
        """Return `layer(x * scale)`, for one factor per input channel."""
        return self.with_blocks(self.blocks * scale.view(self.groups, 1, -1, 1))

    def shift_inputs(self, shift: Tensor) -> Layer:
        """Return `layer(x + shift)`. This is wrong at the borders of a padded convolution."""
        output_shift = self.blocks.sum(-1) @ shift.float().view(self.groups, -1, 1)
        return self.shift_outputs(output_shift.flatten())

    def create_node(self, editor: Editor, *folded: Argument, **changes: Argument) -> Node:
        """Create a call of this layer, with new constants for the parameters that changed.

        Args:
            editor: Where to insert the call.
            folded: The constants that were folded into the parameters, for their provenance.
            changes: New values of other arguments, by schema name.
        """
        arguments = get_arguments(self.node)
        for name, value in (("weight", self.weight), ("bias", self.bias)):
            original = get_constant(arguments[name])
            if value is None:
                changes[name] = None
            elif original is None or not original.is_set_to(value):
                sources = (arguments[name], *folded, arguments["weight"])
                changes[name] = editor.constant(value.to(self.weight.dtype), *sources)
        return editor.copy_node(self.node, **changes)

    def update_node(self) -> None:
        """Give the layer's own node this weight and bias."""
        old_operands, updated = self.node.all_input_nodes, self.create_node(Editor(self.node))
        self.node.args, self.node.kwargs = updated.args, updated.kwargs
        for node in (updated, *old_operands):
            erase_unused(node)
