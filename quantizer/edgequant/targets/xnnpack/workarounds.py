"""Passes that avoid the graphs which ExecuTorch's XNNPACK lowering compiles incorrectly."""

import math

import torch
from torch.fx import GraphModule, Node

from edgequant_annotators.arguments import get_arguments, get_shape
from edgequant_annotators.op_categories import LAYOUT_OPS

from ...graph import qdq
from ...graph.editor import Editor, replace_node
from ...graph.layers import LAYERS
from ...graph.nodes import (
    NODE_CONFIG,
    get_clamp_bounds,
    get_consumers,
    get_dtype,
    get_sole_user,
    is_op,
    source,
)
from ...graph.pass_manager import rewrite
from ...graph.qdq import Grid
from ...utils.upstream import OpOverload
from .support import is_zero_pad

aten = torch.ops.aten

MAX_CAT_INPUTS = 5


@rewrite(aten.cat)
def split_long_cat(node: Node, editor: Editor) -> Node | None:
    """`cat(a, ..., e, f, ...)` -> `cat(cat(a, ..., e), f, ...)`.

    Lowering splits a longer `cat` itself, and may take the parts of a float one for integer ops.
    """
    tensors = get_arguments(node)["tensors"]
    if len(tensors) <= MAX_CAT_INPUTS:
        return None
    head = editor.copy_node(node, tensors=tensors[:MAX_CAT_INPUTS])
    return editor.copy_node(node, tensors=[head, *tensors[MAX_CAT_INPUTS:]])


@rewrite(aten.linear)
def flatten_linear_input(node: Node, editor: Editor) -> Node | None:
    """`linear` on a 4-d tensor -> `linear` on its rows.

    Lowering may take a 4-d tensor for an image, and change its layout after a dynamic quantize.
    """
    shape = get_shape(source(node))
    if len(shape) != 4:
        return None
    rows = editor.reshape(source(node), [math.prod(shape[:-1]), shape[-1]])
    return editor.reshape(editor.copy_node(node, input=rows), get_shape(node))


def keep_float_ops(module: GraphModule) -> None:
    """`dequantize -> op -> quantize` becomes `dequantize -> op -> clone -> quantize`.

    The partitioner takes any op between those two nodes for an integer op, even one that the plan
    leaves in float. The clone hides the pattern, and lowering removes it afterwards.
    """
    for node in list(module.graph.nodes):
        config = node.meta.get(NODE_CONFIG)
        if config is None or config.annotator is not None:
            continue
        if not all(is_op(operand, qdq.DEQUANTIZE) for operand in node.all_input_nodes):
            continue
        last, user = node, get_sole_user(node)
        if user and get_clamp_bounds(user):
            last, user = user, get_sole_user(user)
        if user and is_op(user, qdq.QUANTIZE):
            user.replace_input_with(last, Editor(user, like=node)(aten.clone.default, last))


def change_layout_in_float(module: GraphModule) -> None:
    """Insert an identity clamp between a dequantized 4-d tensor and some of its float consumers.

    Lowering converts such a tensor to channels-last before the dequantize node. It then loses a
    float16 dtype, and gives all consumers the layout that the last one needs. After the clamp, it
    treats the tensor as any other float tensor.
    """
    for dequantize in module.graph.find_nodes(op="call_function", target=qdq.DEQUANTIZE):
        if len(get_shape(dequantize)) != 4 or qdq.is_quantized_constant(dequantize):
            continue
        loses_dtype = get_dtype(dequantize) != torch.float32
        for consumer in get_consumers(dequantize):
            config = consumer.meta.get(NODE_CONFIG)
            if is_op(consumer, qdq.QUANTIZE) or (config and config.is_static):
                continue
            if loses_dtype or _is_composite(consumer):
                clamp = qdq.insert_identity_clamp(dequantize, dequantize)
                consumer.replace_input_with(dequantize, clamp)


def _is_composite(node: Node) -> bool:
    """Return whether lowering may decompose an op into several that each read its input."""
    if not isinstance(node.target, OpOverload) or node.target.namespace != "aten":
        return False
    reads_input_once = is_op(node, *LAYERS, *LAYOUT_OPS, aten.slice_copy, aten.max_pool2d)
    return torch.Tag.core not in node.target.tags and not reads_input_once


@rewrite(aten.constant_pad_nd)
def quantize_pad_output(node: Node, editor: Editor) -> Node | None:
    """`dequantize -> pad` gets a Q/DQ pair after it, with the qparams of its input.

    Lowering takes every zero pad of a dequantized tensor for an integer op, and fails if no
    quantize node follows, unless a quantized convolution absorbs the pad.
    """
    user = get_sole_user(node)
    if not _is_integer_pad(node) or is_op(user, qdq.QUANTIZE) or _can_absorb_pad(user, node):
        return None
    qdq.quantize_output(node, Grid.of(source(node)))
    return node


@rewrite(aten.constant_pad_nd)
def merge_pad_into_convolution(node: Node, editor: Editor) -> Node | None:
    """`dequantize -> pad -> quantize -> dequantize -> conv2d` loses the Q/DQ pair.

    Lowering then adds the pad to the convolution's padding. With the pair, it pads in float.
    """
    quantize = get_sole_user(node)
    if not (_is_integer_pad(node) and quantize and is_op(quantize, qdq.QUANTIZE)):
        return None
    dequantize = get_sole_user(quantize)
    if dequantize is None or Grid.of(quantize) != Grid.of(source(node)):
        return None
    if not _can_absorb_pad(get_sole_user(dequantize), node):
        return None
    replace_node(dequantize, node)
    return node


def _is_integer_pad(node: Node) -> bool:
    return is_op(source(node), qdq.DEQUANTIZE) and is_zero_pad(node)


def _can_absorb_pad(consumer: Node | None, pad: Node) -> bool:
    if consumer is None or not is_op(consumer, aten.conv2d) or len(get_shape(pad)) != 4:
        return False
    is_spatial = not any(get_arguments(pad)["pad"][4:])
    return is_spatial and qdq.is_quantized_constant(get_arguments(consumer)["weight"])


@rewrite(qdq.quantized.choose_qparams)
def separate_static_from_dynamic(node: Node, editor: Editor) -> Node | None:
    """`dequantize -> layout ops -> dynamic quantize` gets an identity clamp before the last node.

    Without it, lowering takes the layout ops for integer ops.
    """
    x = origin = source(node)
    while is_op(origin, *LAYOUT_OPS):
        origin = source(origin)
    if not is_op(origin, qdq.DEQUANTIZE):
        return None
    clamp = qdq.insert_identity_clamp(x, origin)
    for user in list(x.users):
        if is_op(user, qdq.quantized.choose_qparams, qdq.DYNAMIC_QUANTIZE):
            user.replace_input_with(x, clamp)
        if is_op(user, qdq.DYNAMIC_QUANTIZE):
            # torchao expects the quantize node to be the first user of the qparams. Assigning
            # arguments moves a node to the end of that order.
            for dequantize in list(user.users):
                dequantize.args = dequantize.args
    return node


def recast_dynamic_outputs(module: GraphModule) -> None:
    """A dynamic layer with a float16 result gets a cast to float32 and back after it.

    XNNPACK gives such a layer a float32 result all the same, and then runs every later op of the
    float16 region in float32 too, up to the next cast.
    """
    cast = aten._to_copy.default
    for layer in list(module.graph.nodes):
        config = layer.meta.get(NODE_CONFIG)
        if not (config and config.is_half_precision and config.annotator):
            continue
        user = get_sole_user(layer)
        result = user if user and get_clamp_bounds(user) else layer
        if consumers := [x for x in get_consumers(result) if not is_op(x, cast)]:
            editor = Editor.insert_after(result)
            recast = editor(cast, editor(cast, result, dtype=torch.float32), dtype=torch.float16)
            for consumer in consumers:
                consumer.replace_input_with(result, recast)
