"""Folds constant per-channel scales and shifts into the adjacent layers."""

import torch
from torch import Tensor
from torch.fx import Node

from edgequant_annotators.arguments import get_arguments, get_shape

from ...graph.editor import Editor, replace_node
from ...graph.layers import Layer, get_channel_axis
from ...graph.masks import is_mask_value
from ...graph.nodes import (
    get_constant,
    get_dtype,
    get_results,
    get_sole_user,
    is_getitem,
    is_op,
    source,
)
from ...graph.pass_manager import rewrite

aten = torch.ops.aten

BATCH_NORM = (aten.batch_norm, aten._native_batch_norm_legit_no_training)


def get_per_channel_constant(operand: object, tensor: Node, axis: int) -> Tensor | None:
    """Return a constant as a float32 vector with one value for each channel of `tensor`.

    Args:
        operand: The other operand of a broadcasting op on `tensor`.
        tensor: The activation.
        axis: The channel axis, counted from the end.

    Returns:
        `None` if `operand` is not a constant, varies along another axis, would change the shape
        of `tensor`, or holds a mask value.
    """
    value, shape = get_constant(operand), get_shape(tensor)
    if value is None or len(shape) < max(value.dim(), -axis) or not isinstance(shape[axis], int):
        return None
    size_on_axis = value.shape[axis] if value.dim() >= -axis else 1
    if value.numel() != size_on_axis or size_on_axis not in (1, shape[axis]):
        return None
    return None if is_mask_value(operand) else value.flatten().float().expand(shape[axis])


@rewrite(*BATCH_NORM)
def fold_batch_norm(node: Node, editor: Editor) -> Node | None:
    """`batch_norm(x)` -> `x * scale + shift`, inside the layer that produces `x` if possible.

    `scale = weight / sqrt(running_var + eps)` and `shift = bias - running_mean * scale`. The layer
    must have no other consumer, and its channels must be the norm's.
    """
    arguments, x = get_arguments(node), source(node)
    if arguments.get("training"):
        return None
    values = {}
    for name in ("weight", "bias", "running_mean", "running_var"):
        if (value := get_constant(arguments[name])) is not None:
            values[name] = value.float()
        elif arguments[name] is not None:
            return None
    scale = values.get("weight", 1.0) * (values["running_var"] + arguments["eps"]).rsqrt()
    shift = values.get("bias", 0.0) - values["running_mean"] * scale
    sources, layer, rank = (
        [arguments[name] for name in values],
        Layer.from_node(x),
        x.meta["val"].dim(),
    )
    if layer and get_sole_user(x) and get_channel_axis(x) == 1 - rank:
        replacement = layer.scale_outputs(scale).shift_outputs(shift).create_node(editor, *sources)
    else:
        sizes = [1, -1] + [1] * (rank - 2)
        scale_node = editor.constant(scale.view(sizes).to(get_dtype(x)), *sources)
        shift_node = editor.constant(shift.view(sizes).to(get_dtype(x)), *sources)
        replacement = editor(aten.add.Tensor, editor(aten.mul.Tensor, x, scale_node), shift_node)
    for result in get_results(node):
        if not is_getitem(result) or result.args[1] == 0:
            replace_node(result, replacement)
    return node if replacement.users else None


@rewrite(aten.mul, aten.add, aten.sub, folds_channel_scales=True)
def fold_affine_into_producer(node: Node, editor: Editor) -> Node | None:
    """`layer(x) * s` -> a layer with `W * s` and `b * s`; `layer(x) + t` -> one with `b + t`.

    `s` and `t` are per-channel constants. A scalar `s` is left to `fold_scalar`, after conversion.
    """
    layer, operand = Layer.from_node(node.args[0]), node.args[1]
    if layer is None or not get_sole_user(layer.node) or node.kwargs:
        return None
    value = get_per_channel_constant(operand, layer.node, get_channel_axis(layer.node))
    if value is None or get_dtype(node) != get_dtype(layer.node):
        return None
    if not is_op(node, aten.mul):
        shift = value if is_op(node, aten.add) else -value
        return layer.shift_outputs(shift).create_node(editor, operand)
    if (value == value[0]).all():
        return None
    return layer.scale_outputs(value).create_node(editor, operand)


@rewrite(aten.mul)
def merge_factors(node: Node, editor: Editor) -> Node | None:
    """`(x * a) * b` -> `x * (a * b)` for constants, unless `a * b` is larger than both."""
    inner = node.args[0]
    if not (isinstance(inner, Node) and is_op(inner, aten.mul) and get_sole_user(inner)):
        return None
    first, second = get_constant(inner.args[1]), get_constant(node.args[1])
    if first is None or second is None or {get_dtype(node), get_dtype(inner)} != {torch.float32}:
        return None
    product = first.float() * second.float()
    if product.numel() > max(first.numel(), second.numel()) or not product.isfinite().all():
        return None
    factor = editor.constant(product, inner.args[1], node.args[1])
    return editor(aten.mul.Tensor, inner.args[0], factor)
