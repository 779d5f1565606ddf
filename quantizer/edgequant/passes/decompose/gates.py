"""Gating activations in terms of ops that have integer kernels."""

import torch
from torch.fx import Node

from edgequant_annotators.arguments import get_shape

from ...graph.editor import Editor
from ...graph.layers import Layer, get_channel_axis
from ...graph.nodes import get_sole_user, is_op, source
from ...graph.pass_manager import rewrite

aten = torch.ops.aten


@rewrite(aten.hardsigmoid)
def decompose_hardsigmoid(node: Node, editor: Editor) -> Node:
    """`hardsigmoid(x)` -> `clamp(x / 6 + 1 / 2, 0, 1)`. After a layer, all of it is fused."""
    x = source(node)
    if (layer := Layer.from_node(x)) and get_sole_user(x):
        slope = torch.full((get_shape(x)[get_channel_axis(x)],), 1 / 6, device=layer.weight.device)
        affine = layer.scale_outputs(slope).shift_outputs(slope * 3).create_node(editor)
        return editor(aten.hardtanh.default, affine, 0.0, 1.0)
    # Clamping before the addition limits the product's quantization range.
    clamped = editor(aten.hardtanh.default, editor(aten.mul.Tensor, x, 1 / 6), -0.5, 0.5)
    return editor(aten.add.Tensor, clamped, 0.5)


@rewrite(aten.silu)
def decompose_silu(node: Node, editor: Editor) -> Node:
    """`silu(x)` -> `x * sigmoid(x)`."""
    x = source(node)
    return editor(aten.mul.Tensor, x, editor(aten.sigmoid.default, x))


def is_self_gated(node: Node) -> bool:
    """Return whether `node` is `x * sigmoid(x)`."""
    gates = [operand for operand in node.all_input_nodes if is_op(operand, aten.sigmoid)]
    return is_op(node, aten.mul) and any(source(gate) in node.args for gate in gates)
