"""Finds the sets of tensors whose channels can be rescaled together."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch.fx import Graph, Node

from edgequant_annotators.arguments import Op, get_arguments, get_shape
from edgequant_annotators.op_categories import (
    ADDITIVE_OPS,
    POOL_OPS,
    POSITIVELY_HOMOGENEOUS_OPS,
    UPSAMPLE_OPS,
)

from ...graph.layers import LAYERS, get_channel_axis
from ...graph.nodes import (
    Size,
    accesses_mutated_tensor,
    get_constant,
    get_consumers,
    has_same_shape,
    is_float,
    is_op,
    is_same_size,
    source,
)
from ...passes.canonicalize.movement import get_permutation, get_slice_bounds

aten = torch.ops.aten
# Each key is `x * gate(x)` with this gate.
GATED_ACTIVATIONS = {
    aten.silu.default: aten.sigmoid.default,
    aten.hardswish.default: aten.hardsigmoid.default,
}
_SCALABLE_ACTIVATIONS: tuple[Op, ...] = (aten.relu, aten.leaky_relu, aten.neg, *GATED_ACTIVATIONS)
# In a product, the factor that comes from one of these is not the one to scale.
_GATE_OPS = (aten.sigmoid, aten.hardsigmoid, aten.hardtanh, aten.tanh, aten.rsqrt)

# From a tensor and its channel axis to the operands, with their axes, that scale it if scaled.
type Propagation = Callable[[Node, int], dict[Node, int]]


@dataclass
class Region:
    """Tensors that are all scaled if their sources are.

    Attributes:
        axes: The channel axis of each tensor, counted from the end.
        sources: The tensors whose op must apply the factors.
        sinks: Each tensor with a consumer that must divide by the factors.
    """

    axes: dict[Node, int] = field(default_factory=dict)
    sources: list[Node] = field(default_factory=list)
    sinks: list[tuple[Node, Node]] = field(default_factory=list)

    @property
    def boundary_ops(self) -> list[Node]:
        return [*self.sources, *(consumer for _, consumer in self.sinks)]

    @property
    def is_foldable(self) -> bool:
        """Whether the factors fold into layers, and so need no op of their own."""
        has_gate = any(node.target in GATED_ACTIVATIONS for node in self.axes)
        return (
            bool(self.sources)
            and not has_gate
            and all(is_op(x, *LAYERS) for x in self.boundary_ops)
        )

    @property
    def is_linear(self) -> bool:
        """Whether the factors may also be negative."""
        return self.is_foldable and not any(
            is_op(x, *POSITIVELY_HOMOGENEOUS_OPS) for x in self.axes
        )


def find_regions(graph: Graph) -> Iterator[Region]:
    """Yield the region of each layer's input and output."""
    assigned: set[Node] = set()
    tried_with_sums: set[Node] = set()
    for layer in (node for node in graph.nodes if is_op(node, *LAYERS)):
        for start in (source(layer), layer):
            if start in assigned or get_constant(start) is not None or not is_float(start):
                continue
            # A residual stream is one region if that is foldable, and otherwise ends at each sum.
            region = _grow_region(start, get_channel_axis(layer), assigned, _propagate_scale)
            ends_at_sum = any(is_op(op, *ADDITIVE_OPS) for op in region.boundary_ops)
            if ends_at_sum and start not in tried_with_sums:
                stream = _grow_region(
                    start, get_channel_axis(layer), assigned, _propagate_through_sums
                )
                tried_with_sums.update(stream.axes)
                region = stream if stream.is_foldable else region
            assigned.update(region.axes)
            yield region


def _grow_region(start: Node, axis: int, assigned: set[Node], propagate: Propagation) -> Region:
    region, queue = Region({start: axis}), [start]
    for tensor in queue:
        neighbours = propagate(tensor, region.axes[tensor])
        if not neighbours:
            region.sources.append(tensor)
        for consumer in get_consumers(tensor):
            axes = range(-len(get_shape(consumer)), 0) if is_float(consumer) else ()
            matches = (a for a in axes if propagate(consumer, a).get(tensor) == region.axes[tensor])
            if (consumer_axis := next(matches, None)) is None:
                region.sinks.append((tensor, consumer))
            else:
                neighbours[consumer] = consumer_axis
        for neighbour, neighbour_axis in neighbours.items():
            if (
                neighbour in assigned
                or region.axes.get(neighbour, neighbour_axis) != neighbour_axis
            ):
                return Region({start: axis})  # conflicting axes: without a source it is not scaled
            if neighbour not in region.axes:
                region.axes[neighbour] = neighbour_axis
                queue.append(neighbour)
    return region


def _propagate_through_sums(node: Node, axis: int) -> dict[Node, int]:
    addends = node.all_input_nodes
    if not is_op(node, *ADDITIVE_OPS) or len(addends) != 2:
        return _propagate_scale(node, axis)
    are_full = all(
        is_float(x) and has_same_shape(x, node) and get_constant(x) is None for x in addends
    )
    return dict.fromkeys(addends, axis) if are_full and not accesses_mutated_tensor(node) else {}


def _propagate_scale(node: Node, axis: int) -> dict[Node, int]:
    operands = node.all_input_nodes
    if not operands or accesses_mutated_tensor(node) or not is_float(operands[0]):
        return {}
    size = get_shape(node)[axis]
    if not isinstance(size, int):
        return {}
    if is_op(node, aten.mul) and len(operands) == 2:
        factors = [
            x
            for x in operands
            if is_float(x) and get_constant(x) is None and not is_op(x, *_GATE_OPS)
            if len(get_shape(x)) >= -axis and is_same_size(get_shape(x)[axis], size)
        ]
        factors.sort(key=lambda x: (not has_same_shape(x, node), not is_op(x, *LAYERS)))
        return dict.fromkeys(factors[:1], axis)
    input_axis = _get_input_axis(node, axis)
    if input_axis is None or get_constant(operands[0]) is not None:
        return {}
    return {operands[0]: input_axis}


def _get_input_axis(node: Node, axis: int) -> int | None:
    """Return the input axis that a per-channel factor on `axis` of the output moves to."""
    arguments, rank = get_arguments(node), len(get_shape(node.all_input_nodes[0]))
    if is_op(node, *_SCALABLE_ACTIVATIONS) or (is_op(node, *POOL_OPS, *UPSAMPLE_OPS) and axis < -2):
        return axis
    if is_op(node, aten.constant_pad_nd):
        axis_padding = arguments["pad"][-2 * axis - 2 :][:2]
        return None if arguments["value"] or any(axis_padding) else axis
    if is_op(node, aten.slice_copy):
        bounds = get_slice_bounds(node)
        return axis if bounds and bounds[0] - rank != axis else None
    if is_op(node, aten.permute_copy):
        return get_permutation(node)[axis] - rank
    if is_op(node, aten.mean, aten.sum) and arguments.get("dim"):
        reduced_axes = {dim % rank - rank for dim in arguments["dim"]}
        kept_axes = [a for a in range(-rank, 0) if arguments["keepdim"] or a not in reduced_axes]
        return None if kept_axes[axis] in reduced_axes else kept_axes[axis]
    if is_op(node, aten.reshape):
        shapes = get_shape(source(node)), get_shape(node)
        return next(
            (a for a in range(-rank, 0) if _is_same_axis(shapes[0], a, shapes[1], axis)), None
        )
    return None


def _is_same_axis(
    first: Sequence[Size], first_axis: int, second: Sequence[Size], second_axis: int
) -> bool:
    """Return whether axes of two contiguous shapes have the same size and the same stride."""
    strides = (math.prod(first[first_axis:][1:]), math.prod(second[second_axis:][1:]))
    return is_same_size(first[first_axis], second[second_axis]) and is_same_size(*strides)
