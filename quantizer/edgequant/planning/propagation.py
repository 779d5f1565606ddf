"""Formats for ops that keep their input's qparams, such as views, from their neighbours."""

from collections.abc import Sequence
from dataclasses import replace

from torch.fx import Node

from ..backend.capabilities import Capabilities
from ..graph.nodes import get_constant, get_consumers, get_producer
from ..scheme import Format
from .config import NodeConfig, Plan

_FLOAT_CONFIG = NodeConfig(None, "it only moves values, and its neighbours are float")


def propagate_formats(plan: Plan, capabilities: Capabilities) -> None:
    """Quantize each scale-preserving op of `plan`, in place, only where that adds no rounding."""
    requested = {
        node: config
        for node, config in plan.items()
        if config.annotator and config.annotator.keeps_scale and not config.is_fused
    }
    feeds_float_op = _find_float_feeders(plan, requested)
    plan.update(dict.fromkeys(requested, _FLOAT_CONFIG))

    for node, config in requested.items():
        assert config.annotator is not None
        producers = [get_producer(operand) for _, _, operand in config.annotator.bind_roles(node)]
        computed = [x for x in producers if get_constant(x) is None and x.op != "placeholder"]
        formats = _get_static_formats(computed, plan)
        # A float op must see a model input as it was given.
        if formats is not None and (computed or node not in feeds_float_op):
            plan[node] = _match_widest_format(node, config, formats)

    for node, config in reversed(requested.items()):
        consumers = get_consumers(node)
        formats = _get_static_formats([x for x in consumers if x.op != "output"], plan)
        if not formats:
            continue
        # Values need no more bits than their consumers read, nor than their producers can write.
        producers = [get_producer(operand) for operand in node.all_input_nodes]
        has_int16_source = any(
            _can_write_int16(x, plan, requested, capabilities) for x in producers
        )
        if not plan[node].is_static or (len(formats) == len(consumers) and has_int16_source):
            plan[node] = _match_widest_format(node, config, formats)


def _find_float_feeders(plan: Plan, scale_preserving: Plan) -> set[Node]:
    """Return the scale-preserving ops whose values reach an op that is not static."""
    feeders: set[Node] = set()
    for node in reversed(scale_preserving):
        consumers = (x for x in get_consumers(node) if x in plan)
        if any(x in feeders or not plan[x].is_static for x in consumers):
            feeders.add(node)
    return feeders


def _get_static_formats(nodes: Sequence[Node], plan: Plan) -> list[Format] | None:
    """Return the format of each node, or `None` unless all are static."""
    configs = [plan.get(node, _FLOAT_CONFIG) for node in nodes]
    formats = [config.format for config in configs if config.format and config.is_static]
    return formats if len(formats) == len(nodes) else None


def _can_write_int16(
    node: Node, plan: Plan, scale_preserving: Plan, capabilities: Capabilities
) -> bool:
    while node in scale_preserving and plan[node].bits == 8:
        node = get_producer(node.all_input_nodes[0])
    bits = plan[node].bits if node in plan else 0
    return bits > 8 or (bits > 0 and capabilities.can_widen_output(node))


def _match_widest_format(
    node: Node, config: NodeConfig, neighbour_formats: Sequence[Format]
) -> NodeConfig:
    """Moving values in fewer bits than the neighbours use would cost a conversion."""
    assert config.format is not None
    widest = max(neighbour_formats, key=lambda format: format.activation.bits, default=None)
    if widest is None or widest.activation.bits <= config.format.activation.bits:
        return config
    if not all(condition.predicate(node) for condition in widest.requires_of_all):
        return config
    return replace(config, format=widest, reason=f"its neighbours are {widest.name}")
