"""Rewrites rotary position embeddings so that they stay inside a delegate."""

import torch
from torch.fx import Node

from edgequant_annotators.arguments import get_arguments, get_shape

from ...graph.editor import Editor
from ...graph.nodes import get_dtype, is_op, source
from ...graph.pass_manager import rewrite
from ..canonicalize.movement import get_permutation, get_slice_bounds

aten = torch.ops.aten
# Exchanges the head and position axes.
_TRANSPOSITION = [0, 2, 1, 3]


@rewrite(aten.permute_copy)
def convert_rotary_embedding(node: Node, editor: Editor) -> Node | None:
    """`T(x * cos + cat(-x2, x1) * sin)` -> `T(x) * T(cos) + linear(T(x), R) * T(sin)`.

    `T` exchanges heads and positions, `x1` and `x2` are the halves of `x`, and `R` is a signed
    permutation matrix. Slices with a dynamic length are not delegated, and `T(x)` usually cancels
    an earlier transposition. The linear must stay float, so this runs after quantization.
    """
    total = source(node)
    if list(get_permutation(node)) != _TRANSPOSITION or not is_op(total, aten.add) or total.kwargs:
        return None
    terms = total.all_input_nodes
    if [is_op(x, aten.mul) and len(x.all_input_nodes) == 2 for x in terms] != [True, True]:
        return None
    (x, cos), (rotated, sin) = (term.all_input_nodes for term in terms)
    has_one_head = all(len(shape := get_shape(y)) == 4 and shape[1] == 1 for y in (cos, sin))
    if not (has_one_head and _is_half_rotation(rotated, x)):
        return None
    if is_op(x, aten.permute_copy) and list(get_permutation(x)) == _TRANSPOSITION:
        x = source(x)
    else:
        x = editor.permute(x, _TRANSPOSITION)
    size = get_shape(x)[-1]
    matrix = torch.eye(size, dtype=get_dtype(x)).roll(size // 2, 1)
    matrix[: size // 2] *= -1
    rotated = editor(aten.linear.default, x, editor.constant(matrix))
    terms = [
        editor(aten.mul.Tensor, value, _transpose_table(table, editor))
        for value, table in ((x, cos), (rotated, sin))
    ]
    return editor(aten.add.Tensor, *terms)


def _is_half_rotation(node: Node, x: Node) -> bool:
    """Return whether `node` is `cat(-x2, x1)`, for the halves of the last axis of `x`."""
    if not is_op(node, aten.cat) or get_arguments(node)["dim"] not in (-1, 3):
        return False
    parts, size = get_arguments(node)["tensors"], get_shape(x)[-1]
    if len(parts) != 2 or not is_op(parts[0], aten.neg) or size % 2:
        return False
    halves = {source(parts[0]): (3, size // 2, size), parts[1]: (3, 0, size // 2)}
    return all(
        is_op(half, aten.slice_copy) and source(half) is x and get_slice_bounds(half) == bounds
        for half, bounds in halves.items()
    )


def _transpose_table(table: Node, editor: Editor) -> Node:
    """Return `T(table)`, which is a reshape since it has one head. All layers share it."""
    batch_size, _, length, size = get_shape(table)
    existing = (x for x in table.users if is_op(x, aten.reshape) and x < editor.at)
    sizes = [batch_size, -1, 1, size]
    reshape = next((x for x in existing if x.args[1] == sizes), None)
    return reshape or editor.reshape(table, (batch_size, length, 1, size))
