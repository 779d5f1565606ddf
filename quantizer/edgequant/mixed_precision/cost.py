"""The estimated latency of a plan, in the unit of the target's cost model."""

from torch.fx import Node

from ..backend.target import Target
from ..graph.nodes import count_elements, get_constant, get_consumers, is_float
from ..planning.config import Plan


def estimate_plan_cost(plan: Plan, target: Target) -> float:
    """Return the cost of all ops, conversions and casts; 0 if the target has no cost model."""
    return sum(estimate_node_cost(node, plan, target) for node in plan)


def estimate_node_cost(node: Node, plan: Plan, target: Target) -> float:
    """Return the cost of one op, with its casts and the conversions of its result."""
    terms = (estimate_op_cost, estimate_cast_cost, _estimate_conversion_cost)
    return sum(estimate(node, plan, target) for estimate in terms)


def estimate_op_cost(node: Node, plan: Plan, target: Target) -> float:
    """Return the cost of one op by itself."""
    if target.cost is None or "val" not in node.meta or plan[node].is_fused:
        return 0.0
    return target.cost(node, plan[node].name)


def estimate_cast_cost(node: Node, plan: Plan, target: Target) -> float:
    """Return the cost of the casts around a float16 op."""
    if not plan[node].is_half_precision:
        return 0.0
    operands = [x for x in node.all_input_nodes if is_float(x) and get_constant(x) is None]
    count = sum(
        count_elements(x) / len(x.users) for x in operands if not _is_half_precision(x, plan)
    )
    if not all(_is_half_precision(x, plan) for x in get_consumers(node)):
        count += count_elements(node)
    return target.cast_cost * count


def _is_half_precision(node: Node, plan: Plan) -> bool:
    return node in plan and plan[node].is_half_precision


def _estimate_conversion_cost(node: Node, plan: Plan, target: Target) -> float:
    """Return the cost of converting an op's result to its consumers' bit widths."""
    bit_widths = {plan[x].bits for x in get_consumers(node) if x in plan} - {plan[node].bits}
    return target.conversion_cost * len(bit_widths) * count_elements(node) if bit_widths else 0.0
