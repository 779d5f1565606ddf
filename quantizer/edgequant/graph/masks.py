"""Finds the tensors that hold mask values, which cannot share a scale with data.

A mask value is a number that stands for infinity, such as -1e9 before a softmax.
"""

import torch
from torch.fx import Graph, Node

from edgequant_annotators.arguments import get_arguments
from edgequant_annotators.eligibility import MAX_SCALAR
from edgequant_annotators.op_categories import CLAMP_OPS, COMPARISON_OPS, MATMUL_OPS, SOFTMAX_OPS

from .layers import LAYERS
from .nodes import get_constant, get_consumers, is_float, is_op
from .traversal import find_reachable

aten = torch.ops.aten

# BERT's -10000 is the smallest mask value in common use, and bfloat16 rounds it to -9984.
MAX_MASK_VALUE = -9000.0
# Ops that map minus infinity to an ordinary number.
_SATURATING_OPS = (
    *SOFTMAX_OPS,
    *CLAMP_OPS,
    *COMPARISON_OPS,
    *(aten.exp, aten.sigmoid, aten.tanh, aten.amax, aten.max, aten.logsumexp),
    *(aten.scaled_dot_product_attention, aten.isinf, aten.isneginf),
)
# No working model passes a mask value through these ops.
_PRODUCT_OPS = (*LAYERS, *MATMUL_OPS, aten.embedding)
# The arguments in which an op may get a mask value as a Python number.
_VALUE_ARGUMENTS = ("input", "other", "value", "fill_value", "s")


def is_mask_value(operand: object) -> bool:
    """Return whether a number is a mask value, or a constant contains one."""
    if isinstance(operand, int | float):
        return not MAX_MASK_VALUE < operand < MAX_SCALAR
    value = get_constant(operand)
    if value is None or not value.is_floating_point() or not value.numel():
        return False
    return any(is_mask_value(float(extreme)) for extreme in value.aminmax())


def is_mask_input(node: Node) -> bool:
    """Return whether every path from a model input ends in an op that saturates minus infinity."""

    def get_unsaturated_consumers(tensor: Node) -> list[Node]:
        return [user for user in get_consumers(tensor) if not is_op(user, *_SATURATING_OPS)]

    return not any(
        user.op == "output" or is_op(user, *_PRODUCT_OPS, aten.mean, aten.layer_norm)
        for user in find_reachable([node], get_unsaturated_consumers)
    )


def find_masked_tensors(graph: Graph) -> set[Node]:
    """Return every float tensor that a mask value can reach."""
    sources = [node for node in graph.nodes if _propagates_masks(node) and _reads_mask_value(node)]
    return find_reachable(sources, lambda node: filter(_propagates_masks, node.users))


def _propagates_masks(node: Node) -> bool:
    is_float_op = node.op == "call_function" and is_float(node)
    return is_float_op and not is_op(node, *_SATURATING_OPS, *_PRODUCT_OPS)


def _reads_mask_value(node: Node) -> bool:
    arguments = get_arguments(node)
    values = [arguments.get(name) for name in _VALUE_ARGUMENTS]
    return any(map(is_mask_value, values + node.all_input_nodes))
