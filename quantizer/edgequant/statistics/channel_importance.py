"""How much the following layers amplify an error in each channel of a tensor. It needs no data."""

import torch
from torch import Tensor
from torch.fx import Graph, Node

from edgequant_annotators.arguments import get_arguments, get_shape
from edgequant_annotators.op_categories import ACTIVATION_OPS, ADDITIVE_OPS, POOL_OPS

from ..graph.layers import Layer, get_channel_axis
from ..graph.nodes import (
    count_elements,
    get_constant,
    get_consumers,
    is_float,
    is_op,
    is_same_size,
    iterate_ops,
)

aten = torch.ops.aten


def estimate_channel_importance(graph: Graph) -> dict[Node, Tensor]:
    """Return broadcastable weights with a mean of 1, where all consumers lead to layers."""
    importance: dict[Node, Tensor] = {}
    for tensor in reversed([node for node in iterate_ops(graph) if is_float(node)]):
        terms = [_propagate_importance(x, tensor, importance) for x in get_consumers(tensor)]
        known_terms = [term for term in terms if term is not None]
        if len(known_terms) == len(terms) and len({term.shape for term in known_terms}) == 1:
            importance[tensor] = torch.stack(known_terms).sum(0)
    return {x: weights / mean for x, weights in importance.items() if (mean := weights.mean()) > 0}


def _propagate_importance(
    consumer: Node, tensor: Node, importance: dict[Node, Tensor]
) -> Tensor | None:
    if layer := Layer.from_node(consumer):
        energy: Tensor = torch.linalg.vector_norm(layer.blocks, dim=(1, 3)).square()
        return energy.view(-1, *[1] * (-get_channel_axis(consumer) - 1))
    weights = importance.get(consumer)
    if weights is None or get_constant(tensor) is not None:
        return None
    axis, rank = -weights.dim(), len(get_shape(tensor))
    if rank < -axis or not is_same_size(get_shape(tensor)[axis], len(weights)):
        return None
    if is_op(consumer, aten.mean, aten.sum):
        arguments = get_arguments(consumer)
        reduces_later_axes = all(dim % rank > axis % rank for dim in arguments.get("dim") or [0])
        if not (arguments.get("keepdim") and reduces_later_axes):
            return None
        return weights * count_elements(consumer) / count_elements(tensor)
    is_spatial = is_op(consumer, *POOL_OPS) and axis < -2
    return (
        weights if is_spatial or is_op(consumer, *ACTIVATION_OPS, *ADDITIVE_OPS, aten.mul) else None
    )
