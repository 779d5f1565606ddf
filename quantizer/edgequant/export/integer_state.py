"""Stores a streaming model's mutable buffers as integers."""

import torch
from torch.fx import GraphModule, Node

from edgequant_annotators.arguments import get_stored_tensor
from edgequant_annotators.op_categories import LAYOUT_OPS

from ..backend.target import Target
from ..graph import qdq
from ..graph.editor import Editor, infer_metadata, replace_node
from ..graph.nodes import IS_MUTATED, get_dtype, get_sole_user, has_same_shape, is_op, source
from ..graph.traversal import find_reachable

aten = torch.ops.aten

# Quantization commutes with these ops.
_MOVEMENT_OPS = (*LAYOUT_OPS, aten.slice_copy, aten.cat)


def store_state_as_integers(module: GraphModule, target: Target) -> None:
    """Replace each float buffer by integer codes, if it is read or written on only one grid.

    Ops that move the state before it is quantized, such as the `cat` of a streaming convolution,
    then move integers. No result changes, since the same values are rounded to the same grid.
    """
    for buffer in module.graph.find_nodes(op="get_attr"):
        if IS_MUTATED in buffer.meta and get_dtype(buffer) == torch.float32:
            _convert_buffer(module, buffer, target)
    module.graph.eliminate_dead_code()
    module.recompile()


def _convert_buffer(module: GraphModule, buffer: Node, target: Target) -> None:
    # `isolate_mutations` leaves aliases of the buffer, each read through a `clone`.
    aliases = find_reachable([buffer], lambda node: (x for x in node.users if _is_alias(x, node)))
    users = {user for alias in aliases for user in alias.users} - aliases
    if not all(is_op(user, aten.clone) for user in users):
        return
    moves = find_reachable(users, lambda node: (x for x in node.users if is_op(x, *_MOVEMENT_OPS)))
    consumers = {user for move in moves for user in move.users} - moves - aliases
    writes = [x for x in aliases if is_op(x, aten.copy_) and x.args[1] not in aliases]
    value = get_stored_tensor(buffer)
    if value is None or not all(_is_whole_write(write, buffer) for write in writes):
        return
    grid = qdq.find_common_grid(consumers, qdq.QUANTIZE)
    if grid is None:
        moves = users
        grid = qdq.find_common_grid((x.all_input_nodes[1] for x in writes), qdq.DEQUANTIZE)
        if grid is None or not torch.equal(grid.fake_quantize(value), value):
            return

    path, _, attribute = str(buffer.target).rpartition(".")
    parent_module = module.get_submodule(path)
    delattr(parent_module, attribute)
    parent_module.register_buffer(attribute, grid.codes(value.detach()))
    for write in writes:
        write.update_arg(1, _get_codes(write.all_input_nodes[1], grid, write))
    for node in sorted(aliases):
        infer_metadata(node)
    for node in sorted(moves):
        _quantize_movement(node, grid, target, is_read=node in users)
    for node in list(module.graph.find_nodes(op="call_function", target=qdq.QUANTIZE)):
        if is_op(source(node), qdq.DEQUANTIZE) and qdq.Grid.of(source(node)) == qdq.Grid.of(node):
            replace_node(node, source(source(node)))


def _is_alias(node: Node, base: Node) -> bool:
    return is_op(node, aten.alias, aten.copy_) and source(node) is base


def _is_whole_write(write: Node, buffer: Node) -> bool:
    value = write.args[1]
    return (
        isinstance(value, Node)
        and has_same_shape(value, buffer)
        and get_dtype(value) == torch.float32
    )


def _get_codes(value: Node, grid: qdq.Grid, consumer: Node) -> Node:
    """Return `value` quantized to `grid`, with a dequantize node of its own if it is one."""
    edit = Editor(consumer, like=value)
    if is_op(value, qdq.DEQUANTIZE) and not get_sole_user(value):
        value = edit.copy_node(value)
    return source(qdq.insert_qdq_pair(edit, value, grid))


def _quantize_movement(node: Node, grid: qdq.Grid, target: Target, is_read: bool) -> None:
    """Give each consumer of `node` a dequantized value, and quantize the operands of a movement."""
    if is_read:
        infer_metadata(node)
        codes = node
    else:
        for operand in node.all_input_nodes:
            operand_codes = _get_codes(operand, grid, node)
            dequantized = qdq.insert_dequantize(Editor(node), operand_codes, grid, torch.float32)
            node.replace_input_with(operand, dequantized)
        node.meta["custom"] = node.meta.get("custom", {}) | dict(target.marks)
        codes = Editor.insert_after(node)(qdq.QUANTIZE, node, *grid.args)
    for user in [user for user in node.users if user is not codes]:
        dequantized = qdq.insert_dequantize(Editor(user), codes, grid, torch.float32)
        user.replace_input_with(node, dequantized)
