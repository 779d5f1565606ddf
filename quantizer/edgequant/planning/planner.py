"""The planner: the only code that decides formats."""

from dataclasses import replace

import torch
from torch.fx import Graph, Node

from edgequant_annotators import Activation, Annotator, Bias, Weight, is_ok_for_quantization

from ..backend.target import Advice, Target
from ..config.recipe import FLOAT, Recipe
from ..graph.masks import find_masked_tensors, is_mask_value
from ..graph.nodes import (
    NODE_CONFIG,
    accesses_mutated_tensor,
    get_clamp_bounds,
    get_constant,
    get_short_op_name,
    is_op,
    iterate_ops,
    source,
)
from ..numerics.lookup_tables import LookupTable
from ..scheme import Format
from ..utils.upstream import HigherOrderOperator
from .config import NodeConfig, Plan
from .half_precision import assign_half_precision, find_half_precision_format
from .logits import find_saturable_scores
from .propagation import propagate_formats
from .thresholds import find_input_thresholds

_MASK_REASON = "it carries mask values, which would dominate its range"
_THRESHOLD_ADVICE = Advice(
    FLOAT, "it compares a model input, and rounding would change the result", firm=True
)


def create_plan(graph: Graph, target: Target, recipe: Recipe) -> Plan:
    """Give every op of a rewritten float graph a format, or a reason to stay float.

    Args:
        graph: The graph, which is not changed.
        target: The backend.
        recipe: The user's rules. Ops that no rule matches follow the target's advice.
    """
    advice = {
        **target.advise(graph),
        **dict.fromkeys(find_input_thresholds(graph), _THRESHOLD_ADVICE),
    }
    masked = find_masked_tensors(graph)
    scores = find_saturable_scores(masked) if target.capabilities.saturates_masks else set()
    plan: Plan = {}
    requests: dict[Node, tuple[str | Format, str]] = {}
    for node in iterate_ops(graph):
        requested_format, reason = _get_requested_format(node, target, recipe, advice.get(node))
        requests[node] = (requested_format, reason)
        excluded = set() if node in scores else masked
        if obstacle := _find_obstacle(node, target, excluded):
            plan[node] = NodeConfig(None, obstacle)
        else:
            plan[node] = _resolve_format(node, target, requested_format, reason)
    _fuse_clamps(plan)
    propagate_formats(plan, target.capabilities)
    _saturate_masked_scores(plan, scores, masked)
    if half_format := find_half_precision_format(target):
        explicit = {
            x: reason
            for x, (format, reason) in requests.items()
            if format in (half_format, half_format.name)
        }
        # Only the recipe's "float" means float32. The target's advice is against integers.
        float32_ops = {x for x in plan if (rule := recipe.get_rule(x)) and rule.format == FLOAT}
        assign_half_precision(plan, target, half_format, explicit, float32_ops, masked)
    return plan


def _get_requested_format(
    node: Node, target: Target, recipe: Recipe, advice: Advice | None
) -> tuple[str | Format, str]:
    rule = recipe.get_rule(node)
    if rule is not None:
        overrides_firm_advice = rule.names_ops or rule.format == FLOAT
        if advice is None or not advice.firm or overrides_firm_advice:
            return rule.format, rule.reason or f"the recipe's rule for {rule}"
    if advice is not None:
        return advice.format, advice.reason
    return next(iter(target.presets)), f"the default on {target.name}"


def _find_obstacle(node: Node, target: Target, masked: set[Node]) -> str | None:
    """Return why `node` cannot be quantized in any format, or `None`."""
    if isinstance(node.target, HigherOrderOperator):
        return f"{node.target.name()} could not be inlined, so its body stays float"
    annotator = target.get_annotator(node)
    if not (verdict := is_ok_for_quantization(node, annotator)):
        return str(verdict)
    if annotator is None:
        return f"{target.name} has no integer kernel for {get_short_op_name(node)}"
    if "quantization_annotation" in node.meta and NODE_CONFIG not in node.meta:
        return "another quantizer has annotated it"
    if accesses_mutated_tensor(node):
        return "its tensor is written in place, and the write must not be lost"
    for name, role, operand in annotator.bind_roles(node):
        if isinstance(role, Weight | Bias) and get_constant(operand) is None:
            return f"its {name} is computed at run time"
        if not isinstance(operand, Node):
            return f"operand '{name}' is a Python number"
        if operand in masked or node in masked:
            return _MASK_REASON
        if any(isinstance(size, int) and size == 0 for size in operand.meta["val"].shape):
            return f"operand '{name}' is empty"
    conditions = (*target.conditions, *annotator.conditions)
    return next((c.reason for c in conditions if not c.predicate(node)), None)


def _resolve_format(
    node: Node, target: Target, requested_format: str | Format, reason: str
) -> NodeConfig:
    """Follow the fallbacks of `requested_format` to the first whose conditions `node` meets."""
    annotator = target.get_annotator(node)
    assert annotator is not None
    while requested_format != FLOAT:
        format = (
            target.presets[requested_format]
            if isinstance(requested_format, str)
            else requested_format
        )
        if format.is_float:  # `assign_half_precision` decides
            return NodeConfig(None, reason)
        if format.activation.dynamic and not annotator.has_weight:
            return NodeConfig(None, f"activations stay float between {format.name} layers")
        conditions = (*(format.requires if annotator.has_weight else ()), *format.requires_of_all)
        violated = next((c for c in conditions if not c.predicate(node)), None)
        if violated is None:
            is_table = format.activation.bits > 8 and target.capabilities.is_interpolated(node)
            table = create_lookup_table(node) if is_table else None
            return NodeConfig(format, reason, annotator, lookup_table=table)
        requested_format, reason = format.fallback, violated.reason
    return NodeConfig(None, reason)


def create_lookup_table(node: Node) -> LookupTable:
    """Return the function that `node` applies to its first operand."""
    op, args, kwargs = node.target, node.args[1:], node.kwargs
    assert callable(op)
    return LookupTable(lambda x: op(x, *args, **kwargs))


def _fuse_clamps(plan: Plan) -> None:
    """Quantize the output of a clamp in place of that of the op before it."""
    for node, config in plan.items():
        if not (get_clamp_bounds(node) and config.is_static):
            continue
        producer = source(node)
        producer_config = plan.get(producer)
        if not (producer_config and producer_config.is_static and len(producer.users) == 1):
            continue
        if _has_free_output_qparams(producer_config.annotator):
            reason = f"fused with {get_short_op_name(producer)}"
            plan[node] = replace(
                config, format=producer_config.format, reason=reason, is_fused=True
            )


def _has_free_output_qparams(annotator: Annotator | None) -> bool:
    output = annotator and annotator.output
    return isinstance(output, Activation) and output.fixed is None


def _saturate_masked_scores(plan: Plan, scores: set[Node], masked: set[Node]) -> None:
    """Keep masked scores in int16 or float: int8 cannot hold them and the gap below them."""
    for node in scores:
        config = plan[node]
        if config.bits > 8 or (config.bits and is_op(node, torch.ops.aten.exp)):
            tensors = (node, *node.all_input_nodes)
            names = frozenset(x.name for x in tensors if x in masked or is_mask_value(x))
            plan[node] = replace(config, saturated=names)
        elif config.bits:
            plan[node] = NodeConfig(None, _MASK_REASON)
