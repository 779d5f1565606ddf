"""Turns matrix products with a constant operand into linears, whose weights are quantized."""

import math

import torch
from torch import Tensor
from torch.fx import Node

from edgequant_annotators.arguments import get_arguments, get_shape
from edgequant_annotators.op_categories import LAYOUT_OPS, MATMUL_OPS

from ...graph.editor import Editor
from ...graph.masks import is_mask_value
from ...graph.nodes import (
    are_sizes_equal,
    get_constant,
    get_sole_user,
    is_float,
    is_op,
    is_same_size,
    source,
)
from ...graph.pass_manager import rewrite
from .tracing import create_composite_decomposition

aten = torch.ops.aten

# A smaller matrix does not repay the data movement around its linear.
MIN_MATRIX_ELEMENTS = 1024
MAX_STACKED_MATRICES = 256

# `einsum` and `tensordot` -> permutes, reshapes and `bmm`.
decompose_einsum = create_composite_decomposition(aten.einsum, aten.tensordot)


@rewrite(*MATMUL_OPS)
def convert_constant_product_to_linear(node: Node, editor: Editor) -> Node | None:
    """`x @ W` with a constant matrix or stack of matrices `W` -> linears. `W @ x` is transposed.

    A stack that is applied to the same `x` becomes one wide linear. Otherwise each matrix, such as
    that of one expert, becomes its own linear.
    """
    left, right = get_arguments(node).values()
    is_transposed = get_constant(right) is None
    x, constant = (right, left) if is_transposed else (left, right)
    matrices = get_constant(constant)
    if matrices is None or not is_float(node) or is_mask_value(constant):
        return None
    if min(matrices.dim(), len(get_shape(x))) < 2:
        return None
    stack_size, output_shape = math.prod(matrices.shape[:-2]), get_shape(node)
    is_single_linear = stack_size == 1 and not is_transposed
    if not is_single_linear and math.prod(matrices.shape[-2:]) < MIN_MATRIX_ELEMENTS:
        return None
    weights = (matrices if is_transposed else matrices.mT).flatten(0, -2)
    if is_transposed:
        x = _swap_last_axes(x, editor)
        output_shape = (*output_shape[:-2], output_shape[-1], output_shape[-2])
    if stack_size == 1:
        product = editor(aten.linear.default, x, editor.constant(weights, constant))
    elif not _is_stack_innermost(matrices, output_shape) or stack_size > MAX_STACKED_MATRICES:
        return None
    elif stacked := _apply_stack(x, weights, constant, output_shape, editor):
        product = stacked
    else:
        return None
    product = editor.reshape(product, output_shape)
    return _swap_last_axes(product, editor) if is_transposed else product


def _swap_last_axes(x: Node, editor: Editor) -> Node:
    rank = len(get_shape(x))
    return editor.permute(x, [*range(rank - 2), rank - 1, rank - 2])


def _is_stack_innermost(matrices: Tensor, output_shape: tuple[int, ...]) -> bool:
    """Return whether the stack is repeated only along the leading batch axes of the product."""
    stack_shape = list(matrices.shape[:-2])
    while stack_shape[0] == 1:
        del stack_shape[0]
    return are_sizes_equal(stack_shape, output_shape[-2 - len(stack_shape) : -2])


def _apply_stack(
    x: Node, weights: Tensor, constant: Node, output_shape: tuple[int, ...], editor: Editor
) -> Node | None:
    """Return the product as [outer batch, stack, row, column], or `None` for partial broadcasts.

    `weights` holds the rows of all matrices.
    """
    *batch, row_count, column_count = output_shape
    stack_size, input_size = len(weights) // column_count, weights.shape[1]
    outer_size = math.prod(batch) // stack_size
    if is_op(x, aten.expand) and are_sizes_equal(get_shape(source(x))[-2:], get_shape(x)[-2:]):
        x = source(x) if _is_shared_by_stack(source(x), batch, outer_size) else x
    if _is_shared_by_stack(x, batch, outer_size):
        product = editor(aten.linear.default, x, editor.constant(weights, constant))
        product = editor.reshape(product, [outer_size, row_count, stack_size, column_count])
        return editor.permute(product, [0, 2, 1, 3])
    if not is_same_size(math.prod(get_shape(x)[:-2]), math.prod(batch)):
        return None
    x = editor.reshape(x, [outer_size, stack_size, row_count, input_size])
    products = []
    for index, weight in enumerate(weights.chunk(stack_size)):
        rows = editor.narrow(x, 1, index, index + 1)
        products.append(
            editor(aten.linear.default, rows, editor.constant(weight.clone(), constant))
        )
    return editor(aten.cat.default, products, 1)


def _is_shared_by_stack(x: Node, batch: list[int], outer_size: int) -> bool:
    """Return whether `x` has the outer batch axes of the product, and size 1 on the stack's."""
    sizes = [1] * (len(batch) + 2 - len(get_shape(x))) + list(get_shape(x)[:-2])
    while sizes and is_same_size(sizes[-1], 1):
        sizes.pop()
    return are_sizes_equal(sizes, batch[: len(sizes)]) and is_same_size(
        math.prod(sizes), outer_size
    )


@rewrite(aten.index, aten.index_select)
def convert_expert_selection_to_embedding(node: Node, editor: Editor) -> Node | None:
    """`W[indices] @ x` with a constant stack `W` -> `embedding(W, indices) @ x`.

    The product stays float, but the stack is stored quantized.
    """
    arguments, stack = get_arguments(node), get_constant(source(node))
    if stack is None or stack.dim() < 3 or not is_float(node) or not _feeds_product(node):
        return None
    if is_op(node, aten.index_select):
        indices = [arguments["index"]] if arguments["dim"] == 0 else []
    else:
        indices = arguments["indices"]
    if len(indices) != 1 or math.prod(stack.shape[1:]) < MIN_MATRIX_ELEMENTS:
        return None
    if indices[0].meta["val"].dtype not in (torch.int32, torch.int64):
        return None
    # Unlike `embedding`, indexing accepts negative indices.
    rows = editor(aten.remainder.Scalar, indices[0], len(stack))
    table = editor.constant(stack.flatten(1), source(node))
    return editor.reshape(editor(aten.embedding.default, table, rows), get_shape(node))


def _feeds_product(node: Node) -> bool:
    user = get_sole_user(node)
    while user and is_op(user, *LAYOUT_OPS):
        user = get_sole_user(user)
    return is_op(user, *MATMUL_OPS)


RULES = (
    decompose_einsum,
    convert_constant_product_to_linear,
    convert_expert_selection_to_embedding,
)
