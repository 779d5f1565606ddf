"""Converts the float16 ops of a plan, with casts at the boundaries of their regions."""

import torch
from torch.fx import GraphModule, Node

from ..graph import qdq
from ..graph.editor import Editor, infer_metadata
from ..graph.nodes import get_constant, get_consumers, get_dtype, is_float, is_op, source
from ..planning.config import get_node_config
from ..scheme import Format

aten = torch.ops.aten


def insert_half_precision_casts(module: GraphModule) -> None:
    """Give each op whose configuration says so float16 operands. All others keep float32."""
    configs = {node: get_node_config(node) for node in module.graph.nodes}
    formats = {x: c.format for x, c in configs.items() if c and c.format and c.is_half_precision}
    # The float16 form of each float32 tensor.
    downcasts: dict[Node, Node] = {}
    for node, format in formats.items():
        for operand in node.all_input_nodes:
            if is_float(operand) and get_dtype(operand) != torch.float16:
                node.replace_input_with(
                    operand, _get_downcast(operand, Editor(node), format, downcasts)
                )
        infer_metadata(node)
        if float32_users := [user for user in get_consumers(node) if user not in formats]:
            upcast = Editor(node.next, like=node)(aten._to_copy.default, node, dtype=torch.float32)
            downcasts[upcast] = node
            for user in float32_users:
                user.replace_input_with(node, upcast)


def _get_downcast(
    operand: Node, editor: Editor, format: Format, downcasts: dict[Node, Node]
) -> Node:
    if operand in downcasts:
        return downcasts[operand]
    if (value := get_constant(operand)) is not None:
        downcast = editor.constant(value.half(), operand)
    elif is_op(operand, qdq.DYNAMIC_DEQUANTIZE):
        unquantized = _get_downcast(source(source(operand)), editor, format, downcasts)
        downcast = qdq.insert_dynamic_qdq(editor, unquantized, format.activation)
    elif is_op(operand, qdq.CHANNEL_DEQUANTIZE):
        downcast = editor.copy_node(operand, out_dtype=torch.float16)
    else:
        downcast = editor(aten._to_copy.default, operand, dtype=torch.float16)
    downcasts[operand] = downcast
    return downcast
