"""Graph nodes for quantized weights."""

import torch
from torch.fx import Node

from edgequant_annotators.arguments import get_arguments

from ..graph import qdq
from ..graph.editor import Editor, erase_unused
from ..graph.nodes import get_constant, get_dtype
from ..graph.provenance import get_external_tag, set_external_tag
from ..numerics.qparams import Grid
from ..numerics.weights import QuantizedWeight
from ..utils.upstream import register_embedding_ops

aten = torch.ops.aten
_INT4_RANGE = (-8, 7)


def insert_weight(editor: Editor, weight: QuantizedWeight, original: Node) -> Node:
    """Store the codes of `weight`, and return the node that dequantizes them.

    Args:
        editor: Where the nodes are created.
        weight: The codes and scales.
        original: The float tensor that it replaces. It gives the dtype, the name and the tag.
    """
    scheme, dtype = weight.scheme, get_dtype(original)
    codes = editor.constant(weight.codes, original)
    code_range = (scheme.low, scheme.high, scheme.dtype)
    if weight.axis is None:
        return qdq.insert_dequantize(
            editor, codes, Grid(float(weight.scales), 0, *code_range), dtype
        )
    scales = weight.scales.view(len(weight.codes), -1) if scheme.group_size else weight.scales
    zero_points = torch.zeros_like(scales, dtype=torch.int8 if scheme.group_size else torch.int32)
    args = (codes, editor.constant(scales, codes), editor.constant(zero_points, codes))
    if scheme.group_size:
        node = editor(qdq.GROUP_DEQUANTIZE, *args, *code_range, scheme.group_size, dtype)
    else:
        kwargs = qdq.get_out_dtype_kwargs(dtype)
        node = editor(qdq.CHANNEL_DEQUANTIZE, *args, weight.axis, *code_range, **kwargs)
    set_external_tag(node, get_external_tag(codes))
    return node


def convert_embedding(node: Node) -> None:
    """Make `embedding(dequantize(codes), indices)` dequantize only the rows that it reads."""
    register_embedding_ops()
    editor, arguments = Editor(node), get_arguments(node)
    dequantize, indices = arguments["weight"], arguments["indices"]
    weight = get_arguments(dequantize)
    codes, scales = weight["input"], get_constant(weight.get("scales"))
    if scales is None:
        scales = torch.full(codes.meta["val"].shape[:1], weight["scale"])
    if get_dtype(indices) != torch.int64:
        indices = editor(aten._to_copy.default, indices, dtype=torch.int64)
    code_range = (weight["quant_min"], weight["quant_max"])
    table = get_constant(codes)
    if code_range == _INT4_RANGE and table is not None and table.shape[1] % 2 == 0:
        nibbles = (table - _INT4_RANGE[0]).to(torch.uint8)
        packed = editor.constant(nibbles[:, 0::2] << 4 | nibbles[:, 1::2], codes)
        # Group scales have the precision of bfloat16, so float16 holds all but extreme ones.
        if torch.allclose(
            scales.half().float(), scales, rtol=0, atol=1e-6 * float(scales.median())
        ):
            scales = scales.half()
        args = (packed, editor.constant(scales, codes), None, *code_range, indices)
        rows = editor(qdq.quantized.embedding_4bit.dtype, *args, dtype=torch.float32)
    else:
        args = (codes, editor.constant(scales, codes), None, *code_range, indices)
        rows = editor(qdq.quantized.embedding_byte.default, *args)
    if get_dtype(rows) != get_dtype(node):
        rows = editor(aten._to_copy.default, rows, dtype=get_dtype(node))
    # The node itself stays, since torchao looks up its consumers' annotations by it.
    node.target, node.args, node.kwargs = rows.target, rows.args, rows.kwargs
    node.meta.pop("quantization_annotation", None)
    node.graph.erase_node(rows)
    erase_unused(dequantize)
