"""Attention and batched matrix products as 3-d `bmm`, the form that backends run."""

import math
from collections.abc import Sequence

import torch
from torch.fx import Node

from edgequant_annotators.arguments import get_arguments, get_shape
from edgequant_annotators.op_categories import LAYOUT_OPS

from ...graph.editor import Editor
from ...graph.layers import Layer
from ...graph.nodes import (
    are_sizes_equal,
    count_dynamic_sizes,
    get_constant,
    get_dtype,
    get_sole_user,
    is_float,
    is_op,
    is_same_size,
    source,
)
from ...graph.pass_manager import rewrite
from .projections import unpack_projections as unpack_projections  # targets list it with these

aten = torch.ops.aten

# Half of the lowest float32, so that adding a score to it cannot overflow.
MASKED_SCORE = torch.finfo(torch.float32).min / 2


@rewrite(aten.matmul, aten.mm)
def convert_matmul_to_bmm(node: Node, editor: Editor) -> Node | None:
    """`a @ b` -> `reshape(bmm(reshape(a), reshape(b)))`, if `b` is 2-d or has the batch of `a`."""
    left, right = get_arguments(node).values()
    left_shape, right_shape = get_shape(left), get_shape(right)
    if not is_float(node) or min(len(left_shape), len(right_shape)) < 2:
        return None
    if len(right_shape) == 2:
        left = editor.reshape(left, [1, math.prod(left_shape[:-1]), left_shape[-1]])
        right = editor.reshape(right, [1, *right_shape])
    elif not are_sizes_equal(left_shape[:-2], right_shape[:-2]):
        return None
    elif len(left_shape) == 3:
        return editor(aten.bmm.default, left, right)
    else:
        left, right = _flatten_batch(left, editor), _flatten_batch(right, editor)
    return editor.reshape(editor(aten.bmm.default, left, right), get_shape(node))


def _flatten_batch(x: Node, editor: Editor) -> Node:
    return editor.reshape(x, [math.prod(get_shape(x)[:-2]), *get_shape(x)[-2:]])


@rewrite(aten.scaled_dot_product_attention, runs_after=["unpack_projections"])
def decompose_attention(node: Node, editor: Editor) -> Node | None:
    """`scaled_dot_product_attention(Q, K, V)` -> `bmm(softmax(bmm(Q * scale, K.T) + mask), V)`.

    The scale is folded into the query projection where possible. Query heads that share a
    key-value head are stacked as more rows for that head, so keys and values are not repeated.
    """
    arguments = get_arguments(node)
    query = arguments["query"]
    key, value = _undo_head_repetition(arguments["key"], arguments["value"])
    if arguments["dropout_p"] or get_dtype(node) != torch.float32:
        return None
    if not _have_compatible_shapes(node, query, key, value):
        return None
    *query_batch, query_length, head_size = get_shape(query)
    *key_batch, key_length, _ = get_shape(key)
    group_size = query_batch[-1] // key_batch[-1] if key_batch else 1
    scale = head_size**-0.5 if arguments["scale"] is None else arguments["scale"]
    query_sizes = [math.prod(key_batch), group_size * query_length, head_size]
    queries = editor.reshape(_scale_tensor(query, scale, editor), query_sizes)
    rank = len(get_shape(key))
    keys = _flatten_batch(editor.permute(key, [*range(rank - 2), rank - 1, rank - 2]), editor)
    scores = editor(aten.bmm.default, queries, keys)
    mask = arguments["attn_mask"]
    if arguments["is_causal"]:
        mask = _create_causal_mask(query_length, key_length, query.meta["val"].device, editor)
    if mask is not None:
        bias, row_factors = _convert_mask(mask, editor)
        scores = _add_bias(scores, bias, [*query_batch, query_length, key_length], editor)
    probabilities = editor(aten.softmax.int, scores, -1)
    output = editor(aten.bmm.default, probabilities, _flatten_batch(value, editor))
    output = editor.reshape(output, get_shape(node))
    return output if mask is None else editor(aten.mul.Tensor, output, row_factors)


def _have_compatible_shapes(attention: Node, query: Node, key: Node, value: Node) -> bool:
    """Return whether the operands broadcast at most along the head axis, from key to query."""
    query_shape, key_shape = get_shape(query), get_shape(key)
    return (
        len(key_shape) == len(query_shape)
        and isinstance(query_shape[-1], int)
        and are_sizes_equal(key_shape[:-2], get_shape(value)[:-2])
        and are_sizes_equal(key_shape[:-3], query_shape[:-3])
        and are_sizes_equal(get_shape(attention)[:-1], query_shape[:-1])
    )


def _undo_head_repetition(key: Node, value: Node) -> tuple[Node, Node]:
    original_key, original_value = _match_repeated_heads(key), _match_repeated_heads(value)
    return (original_key, original_value) if original_key and original_value else (key, value)


def _match_repeated_heads(repeated: Node) -> Node | None:
    """Return `x` if `repeated` is `x[:, :, None].expand(-1, -1, n, -1, -1).flatten(1, 2)`."""
    if not (is_op(repeated, aten.reshape) and is_op(expanded := source(repeated), aten.expand)):
        return None
    unsqueezed = source(expanded)
    if not is_op(unsqueezed, aten.reshape):
        return None
    if (len(get_shape(repeated)), len(get_shape(expanded))) != (4, 5):
        return None
    batch, _, length, head_size = get_shape(repeated)
    heads, original = get_shape(expanded)[1], source(unsqueezed)
    if not are_sizes_equal(get_shape(unsqueezed), (batch, heads, 1, length, head_size)):
        return None
    is_match = are_sizes_equal(get_shape(original), (batch, heads, length, head_size))
    return original if is_match else None


def _scale_tensor(x: Node, factor: float, editor: Editor) -> Node:
    if factor == 1:
        return x
    return _fold_factor(x, factor, editor) or editor(aten.mul.Tensor, x, factor)


def _fold_factor(x: Node, factor: float, editor: Editor) -> Node | None:
    """Return `x * factor` without a multiplication, by scaling the constants that `x` is from."""
    if not get_sole_user(x):
        return None
    if is_op(x, aten.linear) and (layer := Layer.from_node(x)):
        return layer.scale_outputs(torch.full_like(layer.weight[:, 0], factor)).create_node(editor)
    if is_op(x, aten.mul) and (value := get_constant(x.args[1])) is not None:
        return editor.copy_node(x, other=editor.constant(value * factor, x.args[1]))
    if not is_op(x, *LAYOUT_OPS, aten.add):
        return None
    scaled_operands = {}
    for name in ("input", "other") if is_op(x, aten.add) else ("input",):
        operand = get_arguments(x)[name]
        if not (isinstance(operand, Node) and (scaled := _fold_factor(operand, factor, editor))):
            return None
        scaled_operands[name] = scaled
    return editor.copy_node(x, **scaled_operands)


def _create_causal_mask(
    query_length: int, key_length: int, device: torch.device, editor: Editor
) -> Node:
    if not count_dynamic_sizes([query_length, key_length]):
        ones = torch.ones(query_length, key_length, dtype=torch.bool, device=device)
        return editor.constant(ones.tril())
    rows, columns = (
        editor(aten.arange.default, length, device=device)
        for length in editor.create_sizes([query_length, key_length])
    )
    return editor(aten.ge.Tensor, editor.reshape(rows, [query_length, 1]), columns)


def _convert_mask(mask: Node, editor: Editor) -> tuple[Node, Node]:
    """Return a finite bias for the scores, and a factor that is 0 for fully masked rows, else 1."""
    if get_dtype(mask) == torch.bool:
        is_visible = editor(aten._to_copy.default, mask, dtype=torch.float32)
        bias = editor(aten.mul.Tensor, editor(aten.sub.Tensor, 1.0, is_visible), MASKED_SCORE)
    else:
        is_finite = editor(aten.ne.Scalar, mask, -math.inf)
        is_visible = editor(aten._to_copy.default, is_finite, dtype=torch.float32)
        bias = editor(aten.clamp.default, mask, MASKED_SCORE)
    return bias, editor(aten.amax.default, is_visible, [-1], True)


def _add_bias(scores: Node, bias: Node, full_sizes: Sequence[int], editor: Editor) -> Node:
    """Add a bias that broadcasts to `full_sizes` to the 3-d form of the scores."""
    if count_dynamic_sizes(full_sizes) > 1:
        return editor(
            aten.add.Tensor, scores, broadcast_to_scores(bias, scores, full_sizes, editor)
        )
    biased = editor(aten.add.Tensor, editor.reshape(scores, full_sizes), bias)
    return editor.reshape(biased, get_shape(scores))


def broadcast_to_scores(
    operand: Node, scores: Node, full_sizes: Sequence[int], editor: Editor
) -> Node:
    """Return `operand` in a 3-d form that broadcasts to `scores`, repeated as little as possible.

    No backend reshapes scores with several dynamic sizes. A mask is reshaped instead, and all
    layers of a model share it.

    Args:
        operand: A tensor that broadcasts to `full_sizes`.
        scores: The result of a `bmm`, in which heads may be stacked as rows.
        full_sizes: The shape of the scores with all batch and head axes.
        editor: Where to insert nodes.
    """
    batch_size, row_count, _ = get_shape(scores)
    sizes = [1] * (len(full_sizes) - len(get_shape(operand))) + list(get_shape(operand))
    has_stacked_heads = not is_same_size(row_count, full_sizes[-2])
    has_batch = not all(is_same_size(size, 1) for size in sizes[:-2])
    if has_batch and has_stacked_heads:
        expanded_sizes = [*full_sizes[:-1], sizes[-1]]
    elif has_batch:
        expanded_sizes, row_count = [*full_sizes[:-2], *sizes[-2:]], sizes[-2]
    elif has_stacked_heads and not is_same_size(sizes[-2], 1):
        expanded_sizes, batch_size = [*sizes[:-3], row_count // full_sizes[-2], *sizes[-2:]], 1
    else:
        return editor.reshape(operand, [1, *sizes[-2:]])
    expanded = editor(aten.expand.default, operand, editor.create_sizes(expanded_sizes))
    return editor.reshape(expanded, [batch_size, row_count, sizes[-1]])
