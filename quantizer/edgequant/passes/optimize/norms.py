"""Decomposes layer norm and RMS norm, and moves as much of their work as possible into linears."""

import torch
from torch.fx import GraphModule, Node

from edgequant_annotators.arguments import get_arguments, get_shape
from edgequant_annotators.op_categories import ADDITIVE_OPS, NORM_OPS

from ...graph.editor import Editor, replace_node
from ...graph.layers import Layer
from ...graph.nodes import (
    IS_MUTATED,
    are_sizes_equal,
    get_constant,
    get_consumers,
    get_dtype,
    is_erased,
    is_op,
    is_tensor,
    source,
)
from ...graph.pass_manager import rewrite
from ...graph.traversal import find_reachable
from ..canonicalize.affine import get_per_channel_constant
from ..canonicalize.movement import get_permutation, get_slice_bounds

aten = torch.ops.aten

# The largest ratio between the magnitudes in a gain that counts as uniform.
MAX_UNIFORM_GAIN_RATIO = 3.0


@rewrite(*NORM_OPS, runs_after=["center_residual_streams", "hoist_slice"])
def decompose_norm(node: Node, editor: Editor) -> Node | None:
    """`rms_norm(x)` -> `x * rsqrt(mean(x * x) + eps) * weight`.

    `layer_norm(x)` is the same on `x - mean(x)`, plus the bias.
    """
    arguments, x = get_arguments(node), source(node)
    if get_dtype(node) != torch.float32:  # the squares overflow float16
        return None
    axes = list(range(-len(arguments["normalized_shape"]), 0))
    if is_op(node, aten.layer_norm):
        x = editor(aten.sub.Tensor, x, editor(aten.mean.dim, x, axes, True))
    mean_square = editor(aten.mean.dim, editor(aten.mul.Tensor, x, x), axes, True)
    eps = torch.finfo(torch.float32).eps if arguments["eps"] is None else arguments["eps"]
    inverse_rms = editor(aten.rsqrt.default, editor(aten.add.Tensor, mean_square, eps))
    return _apply_norm_affine(editor(aten.mul.Tensor, x, inverse_rms), node, editor)


def _apply_norm_affine(x: Node, norm: Node, editor: Editor) -> Node:
    arguments = get_arguments(norm)
    for op, name in ((aten.mul.Tensor, "weight"), (aten.add.Tensor, "bias")):
        if arguments.get(name) is not None:
            x = editor(op, x, arguments[name])
    return x


@rewrite(aten.add, runs_after=["decompose_norm"])
def fold_norm_bias(node: Node, editor: Editor) -> Node | None:
    """`linear(normalized + t, W, b)` -> `linear(normalized, W, b + W @ t)`."""
    return _fold_into_consumers(node)


@rewrite(aten.mul, runs_after=["decompose_norm"], folds_channel_scales=True)
def fold_norm_gain(node: Node, editor: Editor) -> Node | None:
    """`linear(normalized * s, W, b)` -> `linear(normalized, W * s, b)`."""
    return _fold_into_consumers(node)


@rewrite(aten.mul, runs_after=["decompose_norm"], folds_channel_scales=True)
def fold_uniform_norm_gain(node: Node, editor: Editor) -> Node | None:
    """As `fold_norm_gain`, but only for a gain whose magnitudes are similar.

    A non-uniform gain has often been trained to attenuate the channels with outliers.
    """
    gain = get_constant(node.args[1])
    if gain is None or gain.abs().max() > MAX_UNIFORM_GAIN_RATIO * gain.abs().min():
        return None
    return _fold_into_consumers(node)


def _fold_into_consumers(node: Node) -> Node | None:
    """Fold a constant `mul` or `add` into the linears that are its only consumers.

    This is restricted to norms. Elsewhere the op may be what makes a tensor quantizable.
    """
    x, operand = node.args[:2]
    if not isinstance(x, Node) or get_constant(operand) is None or node.kwargs:
        return None
    if not _is_normalized(x) or get_dtype(x) != get_dtype(node):
        return None
    value, layers = get_per_channel_constant(operand, x, -1), _find_consuming_linears(node)
    if value is None or not layers:
        return None
    for layer in layers:
        folded = layer.scale_inputs(value) if is_op(node, aten.mul) else layer.shift_inputs(value)
        replace_node(layer.node, folded.create_node(Editor(layer.node), operand))
    return x


def _is_normalized(node: Node) -> bool:
    """Return whether `node` is `x * rsqrt(...)`, possibly scaled and shifted by constants."""
    while is_op(node, aten.mul, aten.add) and get_constant(node.args[1]) is not None:
        node = source(node)
    return is_op(node, aten.mul) and any(is_op(operand, aten.rsqrt) for operand in node.args)


def _find_consuming_linears(node: Node) -> list[Layer] | None:
    """Return the linears that read the rows of `node`, or `None` if any other op reads them."""
    layers: list[Layer] = []
    for user in get_consumers(node):
        if is_op(user, aten.linear) and (layer := Layer.from_node(user)):
            layers.append(layer)
        elif _moves_whole_rows(user) and (later_layers := _find_consuming_linears(user)):
            layers += later_layers
        else:
            return None
    return layers


def _moves_whole_rows(node: Node) -> bool:
    """Return whether `node` only selects or reorders rows, the vectors along the last axis."""
    if is_op(node, aten.permute_copy):
        return get_permutation(node)[-1] == len(get_shape(node)) - 1
    if is_op(node, aten.slice_copy):
        bounds = get_slice_bounds(node)
        return bounds is not None and bounds[0] != len(get_shape(node)) - 1
    return is_op(node, aten.reshape) and _has_same_row_length(node, source(node))


def _has_same_row_length(first: Node, second: Node) -> bool:
    return are_sizes_equal(get_shape(first)[-1:], get_shape(second)[-1:])


def center_residual_streams(module: GraphModule) -> None:
    """`layer_norm(a + b)` -> `rms_norm(center(a) + center(b))`, with `center(x) = x - mean(x)`.

    A layer norm ignores the mean of each row. So if nothing but layer norms reads a residual
    stream, every tensor that is added to it can be centered. That is free for a constant or a
    linear, whose weights absorb it (Ashkboos et al., SliceGPT, 2024).
    """
    visited: set[Node] = set()
    for node in list(module.graph.nodes):
        if not is_erased(node) and _is_row_norm(node) and source(node) not in visited:
            stream = find_reachable([source(node)], _get_stream_neighbours)
            visited |= stream
            _center_stream(sorted(stream))


def _is_row_norm(node: Node) -> bool:
    return is_op(node, aten.layer_norm) and len(get_arguments(node)["normalized_shape"]) == 1


def _commutes_with_centering(node: Node) -> bool:
    """Return whether centering the operands of `node` is the same as centering its result."""
    if is_op(node, *ADDITIVE_OPS):
        operands = [get_arguments(node)[name] for name in ("input", "other")]
        return all(is_tensor(x) and _has_same_row_length(node, x) for x in operands)
    if is_op(node, aten.cat):
        return all(_has_same_row_length(node, x) for x in node.all_input_nodes)
    return _moves_whole_rows(node)


def _get_stream_neighbours(node: Node) -> list[Node]:
    neighbours = [user for user in node.users if _commutes_with_centering(user)]
    if _commutes_with_centering(node):
        neighbours += filter(is_tensor, node.all_input_nodes)
    return neighbours


def _center_stream(stream: list[Node]) -> None:
    members = set(stream)
    if any(get_dtype(node) != torch.float32 or IS_MUTATED in node.meta for node in stream):
        return
    # A node that writes to the stream may also read it, as `b` does in `h + b(h)`.
    users = {user for node in stream for user in get_consumers(node)}
    norms = sorted(user for user in users if not _commutes_with_centering(user))
    for norm in norms:
        if not _is_row_norm(norm) or any(operand in members for operand in norm.args[1:]):
            return
    producers = [node for node in stream if not _commutes_with_centering(node)]
    costly_count = sum(get_constant(node) is None and not _is_linear(node) for node in producers)
    if costly_count >= len(norms):
        return
    for producer in producers:
        consumers = get_consumers(producer)
        centered = _center_rows(producer, Editor.insert_after(producer))
        for consumer in consumers:
            consumer.replace_input_with(producer, centered)
    for norm in norms:
        arguments, editor = get_arguments(norm), Editor(norm)
        shape, eps = arguments["normalized_shape"], arguments["eps"]
        normalized = editor(aten.rms_norm.default, source(norm), shape, None, eps)
        replace_node(norm, _apply_norm_affine(normalized, norm, editor))
    stream[0].graph.eliminate_dead_code()


def _is_linear(node: Node) -> bool:
    return is_op(node, aten.linear) and Layer.from_node(node) is not None


def _center_rows(node: Node, editor: Editor) -> Node:
    if (value := get_constant(node)) is not None:
        return editor.constant(value - value.mean(-1, keepdim=True), node)
    if is_op(node, aten.linear) and (layer := Layer.from_node(node)):
        bias = None if layer.bias is None else layer.bias - layer.bias.mean()
        return Layer(node, layer.weight - layer.weight.mean(0), bias).create_node(editor)
    return editor(aten.sub.Tensor, node, editor(aten.mean.dim, node, [-1], True))
