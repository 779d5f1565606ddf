"""Passes that remove patterns which ExecuTorch's Arm lowering rejects or miscompiles."""

import math
from dataclasses import replace

import torch
from torch.fx import Node

from edgequant_annotators.arguments import get_arguments
from edgequant_annotators.op_categories import CLAMP_OPS

from ...graph import qdq
from ...graph.editor import Editor
from ...graph.nodes import get_sole_user, is_float, is_op, source
from ...graph.pass_manager import rewrite
from ...graph.quantized_tensor import QuantizedTensor
from .support import needs_cpu_kernel

aten = torch.ops.aten

# Lowering infers a float dtype for the results of these lookup tables.
_MISTYPED_TABLE_OPS = (
    *(aten.acos, aten.acosh, aten.asin, aten.asinh, aten.atanh),
    *(aten.cosh, aten.erfinv, aten.expm1, aten.tan),
)


@rewrite(qdq.DEQUANTIZE)
def rescale_mistyped_table(node: Node, edit: Editor) -> Node | None:
    """`table(x)` becomes `table(x) * 1`, since the product's rescale restores the integer dtype."""
    codes = source(node)
    if not (is_op(codes, qdq.QUANTIZE) and is_op(source(codes), *_MISTYPED_TABLE_OPS)):
        return None
    if all(user.op == "output" or is_op(user, aten.mul) for user in node.users):
        return None
    x = QuantizedTensor(edit.beside(source(codes)), edit.copy_node(node))
    unit_grid = replace(x.grid, scale=1.0, zero_point=0)
    one = qdq.insert_qdq_pair(x.edit, edit.create_scalar(1.0, node), unit_grid)
    return x.apply_op(aten.mul.Tensor, one).node


@rewrite(aten.hardtanh)
def avoid_default_clamp_bound(node: Node, edit: Editor) -> Node | None:
    """`hardtanh(x, low, 1)` gets the next float above 1 as its upper bound.

    Export omits an argument that equals its default, and the Arm partitioner then fails.
    """
    arguments = get_arguments(node)
    if arguments["max_val"] != 1 or not is_float(node):
        return None
    node.args, node.kwargs = (source(node), arguments["min_val"], math.nextafter(1.0, 2.0)), {}
    return node


@rewrite(*CLAMP_OPS)
def unfuse_clamp_from_cpu_layer(node: Node, edit: Editor) -> Node | None:
    """`clamp(layer(x))` gets a Q/DQ pair in between if the layer runs on the CPU.

    The partitioner would otherwise delegate the clamp alone, with a float input.
    """
    layer, quantize = source(node), get_sole_user(node)
    if quantize is None or not is_op(quantize, qdq.QUANTIZE) or not needs_cpu_kernel(layer):
        return None
    if not is_op(source(layer), qdq.DEQUANTIZE):
        return None
    quantized_layer = qdq.insert_qdq_pair(edit.beside(layer), layer, qdq.Grid.of(quantize))
    node.replace_input_with(layer, quantized_layer)
    return node
