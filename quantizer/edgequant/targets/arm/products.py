"""Fusions that avoid elementwise products of large tensors.

Vela estimates over two cycles for each element of a product, but a quarter of a cycle for a
depthwise convolution and, on Ethos-U85, for an addition followed by a lookup table.
"""

import math

import torch
from torch.fx import Node

from edgequant_annotators.arguments import get_shape, has_static_shape
from edgequant_annotators.op_categories import LAYOUT_OPS

from ...graph import qdq
from ...graph.editor import Editor, MatchFailure
from ...graph.layers import LAYERS
from ...graph.nodes import get_dtype, has_same_shape, is_op, source
from ...graph.pass_manager import rewrite
from ...graph.qdq import Grid
from ...graph.quantized_tensor import NCHW_TO_NHWC, NHWC_TO_NCHW, QuantizedTensor, create_int16_grid
from ...scheme import INT16

aten = torch.ops.aten

# Below this many elements, starting another op costs more than is saved.
MIN_ELEMENT_COUNT = 4096


def _match_large_product(quantize: Node, edit: Editor) -> tuple[QuantizedTensor, QuantizedTensor]:
    """Return the operands of `quantize(mul(dequantize(a), dequantize(b)))`."""
    product = source(quantize)
    if not (is_op(quantize, qdq.QUANTIZE) and is_op(product, aten.mul)):
        raise MatchFailure("not a statically quantized product")
    if not has_static_shape(product) or math.prod(get_shape(product)) < MIN_ELEMENT_COUNT:
        raise MatchFailure("the product is small or has a dynamic shape")
    is_quantized = all(is_op(operand, qdq.DEQUANTIZE) for operand in product.args)
    if get_dtype(product) != torch.float32 or not is_quantized:
        raise MatchFailure("the operands are not dequantized to float32")
    editor, operands = edit.beside(product), product.all_input_nodes
    return QuantizedTensor(editor, operands[0]), QuantizedTensor(editor, operands[-1])


@rewrite(qdq.QUANTIZE)
def replace_square_with_table(node: Node, edit: Editor) -> Node | None:
    """`x * x` becomes `pow(x, 2)`, which lowers to a lookup table."""
    x, y = _match_large_product(node, edit)
    if (x.codes, x.grid) != (y.codes, y.grid) or x.grid.dtype != Grid.of(node).dtype:
        return None
    return x.apply_op(aten.pow.Tensor_Scalar, 2, grid=Grid.of(node)).codes


@rewrite(qdq.QUANTIZE)
def replace_channel_product_with_convolution(node: Node, edit: Editor) -> Node | None:
    """`x * c`, with one constant for each channel, becomes a 1x1 depthwise convolution."""
    x, constant = _match_large_product(node, edit)
    if not qdq.is_quantized_constant(constant.node) or not has_same_shape(x.node, node):
        return None
    shape, output_grid = x.shape, Grid.of(node)
    factors = qdq.evaluate_constant(constant.node)
    if x.grid.dtype != output_grid.dtype or not factors.any():
        return None
    varying_axes = [len(shape) + a for a in range(-factors.dim(), 0) if factors.shape[a] > 1]
    if len(shape) == 4 and varying_axes == [1]:
        return x.apply_window_sum(factors.flatten(), [1, 1], output_grid).codes
    if varying_axes != [len(shape) - 1]:
        return None
    image = x.reshape_to([1, 1, math.prod(shape[:-1]), shape[-1]]).permute_axes(NHWC_TO_NCHW)
    scaled = image.apply_window_sum(factors.flatten(), [1, 1], output_grid)
    return scaled.permute_axes(NCHW_TO_NHWC).reshape_to(shape).codes


@rewrite(qdq.QUANTIZE)
def replace_product_with_squares(node: Node, edit: Editor) -> Node | None:
    """`x * y` becomes `((x + y) / 2)^2 - ((x - y) / 2)^2`, computed in int16.

    It applies where the rounding of the squares stays below half the scale of an int8 output, or
    leaves an int16 output 12 bits.
    """
    x, y = _match_large_product(node, edit)
    output_grid, max_product = Grid.of(node), x.abs_max * y.abs_max
    if math.prod(x.shape) == 1 or math.prod(y.shape) == 1 or x.codes is y.codes:
        return None
    max_square_scale = output_grid.scale * (8 if output_grid.dtype == INT16.dtype else 1 / 4)
    if x.grid.dtype != y.grid.dtype or max_product / INT16.high > max_square_scale:
        return None
    # Lowering cannot move its own transposes past these ops, so the channels go last here.
    is_image = len(x.shape) == len(y.shape) == 4 and _follows_convolution(node)
    if is_image:
        x, y = x.permute_axes(NCHW_TO_NHWC), y.permute_axes(NCHW_TO_NHWC)
    # Both factors get the same range, which leaves their product unchanged.
    max_root = math.sqrt(max_product)
    half_x, half_y = (factor.multiply_scale(max_root / factor.abs_max / 2) for factor in (x, y))
    root_grid, square_grid = create_int16_grid(max_root), create_int16_grid(max_product)
    half_sum = half_x.apply_op(aten.add.Tensor, half_y.node, grid=root_grid)
    sum_square = half_sum.apply_op(aten.pow.Tensor_Scalar, 2, grid=square_grid)
    half_difference = half_x.apply_op(aten.sub.Tensor, half_y.node, grid=root_grid)
    difference_square = half_difference.apply_op(aten.pow.Tensor_Scalar, 2, grid=square_grid)
    product = sum_square.apply_op_and_requantize(
        aten.sub.Tensor, difference_square.node, grid=output_grid
    )
    return (product.permute_axes(NHWC_TO_NCHW) if is_image else product).codes


def _follows_convolution(node: Node) -> bool:
    """Return whether the nearest layer or layout op along first operands is a convolution."""
    while node.all_input_nodes and not is_op(node, *LAYERS, *LAYOUT_OPS):
        node = node.all_input_nodes[0]
    return is_op(node, aten.conv2d, aten.conv_transpose2d)
