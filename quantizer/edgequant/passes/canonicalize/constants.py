"""Constant folding."""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg

from edgequant_annotators.arguments import (
    Argument,
    get_op_name,
    get_stored_tensor,
    has_static_shape,
)

from ...graph.editor import Editor
from ...graph.nodes import get_constant, get_producer, is_getitem, is_op, is_pure_op, is_tensor
from ...graph.pass_manager import rewrite

aten = torch.ops.aten

# A folded tensor may have at most this many more elements than its operands together.
MAX_ADDED_ELEMENTS = 2**20
# Ops that read only the shape and dtype of their first operand.
_SHAPE_ONLY_OPS = (
    *(aten.new_ones, aten.new_zeros, aten.new_full),
    *(aten.ones_like, aten.zeros_like, aten.full_like),
)


@rewrite()
def fold_constants(node: Node, editor: Editor) -> Node | None:
    """Replace a deterministic op on constants with its value."""
    call = get_producer(node)
    if not (is_tensor(node) and has_static_shape(node)):
        return None
    if not (is_pure_op(call) and get_op_name(call.target).startswith("aten.")):
        return None
    values = {operand: get_constant(operand) for operand in get_value_operands(call)}
    sizes = [value.numel() for value in values.values() if value is not None]
    if len(sizes) < len(values) or node.meta["val"].numel() > sum(sizes) + MAX_ADDED_ELEMENTS:
        return None
    is_detach = is_op(call, aten.detach)
    if is_detach and _is_trained_elsewhere(call.all_input_nodes[0]):
        return None
    result = evaluate_node(call, values)
    constant = editor.constant(result[node.args[1]] if is_getitem(node) else result, *values)
    if is_detach and (tensor := get_stored_tensor(constant)) is not None:
        tensor.requires_grad_(False)
    return constant


def get_value_operands(node: Node) -> list[Node]:
    """Return the operands of `node`, except one of which it reads only a static shape."""
    operands = node.all_input_nodes
    reads_only_shape = is_op(node, *_SHAPE_ONLY_OPS) and has_static_shape(operands[0])
    return operands[1:] if reads_only_shape else operands


def evaluate_node(node: Node, values: Mapping[Node, Tensor | None]) -> Argument:
    """Return the result of an op, given the value of each node in `get_value_operands`."""

    def get_value(operand: Node) -> Tensor | None:
        if operand in values:
            return values[operand]
        example = operand.meta["val"]
        return torch.empty(example.shape, dtype=example.dtype, device=example.device)

    args, kwargs = map_arg((node.args, node.kwargs), get_value)
    assert callable(node.target)
    return node.target(*args, **kwargs)


def _is_trained_elsewhere(constant: Node) -> bool:
    """Return whether training may change a constant through another of its uses."""
    tensor = get_stored_tensor(constant)
    return tensor is not None and tensor.requires_grad and len(constant.users) > 1
