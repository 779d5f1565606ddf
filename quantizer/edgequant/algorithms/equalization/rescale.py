"""Applies per-channel factors to a region, without changing the graph's result."""

from collections.abc import Container

import torch
from torch import Tensor
from torch.fx import Node

from ...graph.editor import Editor, erase_unused
from ...graph.layers import Layer, get_channel_axis
from ...graph.nodes import source
from .regions import GATED_ACTIVATIONS, Region

aten = torch.ops.aten


def get_scalable_layer(node: Node, axis: int, frozen: Container[Node]) -> Layer | None:
    """Return the layer that `node` is, if factors along `axis` may be folded into its weight."""
    layer = Layer.from_node(node)
    return layer if layer and get_channel_axis(node) == axis and node not in frozen else None


def rescale_region(region: Region, factors: Tensor, frozen: Container[Node]) -> None:
    """Multiply the region's tensors by `factors`. Its nodes keep their identity."""
    for tensor, consumer in region.sinks:
        axis = region.axes[tensor]
        if layer := get_scalable_layer(consumer, axis, frozen):
            layer.scale_inputs(1 / factors).update_node()
        else:
            consumer.replace_input_with(
                tensor, _insert_mul(Editor(consumer), tensor, 1 / factors, axis)
            )
    for tensor in region.sources:
        axis = region.axes[tensor]
        if layer := get_scalable_layer(tensor, axis, frozen):
            layer.scale_outputs(factors).update_node()
        else:
            users = list(tensor.users)
            scaled = _insert_mul(Editor(tensor.next, like=tensor), tensor, factors, axis)
            for user in users:
                user.replace_input_with(tensor, scaled)
    for node, axis in region.axes.items():
        if node.target in GATED_ACTIVATIONS and node not in region.sources:
            x, editor = source(node), Editor(node)
            gate = editor(GATED_ACTIVATIONS[node.target], _insert_mul(editor, x, 1 / factors, axis))
            node.target, node.args = aten.mul.Tensor, (x, gate)
    erase_unused(next(iter(region.axes)))


def _insert_mul(editor: Editor, x: Node, factors: Tensor, axis: int) -> Node:
    return editor(aten.mul.Tensor, x, editor.constant(factors.view(-1, *[1] * (-axis - 1))))
