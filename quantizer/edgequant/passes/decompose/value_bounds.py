"""Bounds on a tensor's values that follow from the graph alone, whatever the inputs."""

import math

import torch
from torch.fx import Node
from torch.fx.node import Argument

from edgequant_annotators.arguments import get_arguments
from edgequant_annotators.op_categories import LAYOUT_OPS
from edgequant_annotators.roles import UNBOUNDED, Interval

from ...graph.nodes import IS_MUTATED, get_clamp_bounds, get_constant, is_float, is_op, source

aten = torch.ops.aten

MAX_SEARCH_DEPTH = 10
NON_NEGATIVE: Interval = (0.0, math.inf)
NON_POSITIVE: Interval = (-math.inf, 0.0)

_NON_NEGATIVE_OPS = (aten.exp, aten.sigmoid, aten.abs, aten.rsqrt, aten.sqrt)


def infer_value_bounds(operand: Argument, depth: int = MAX_SEARCH_DEPTH) -> Interval:
    """Return an interval that contains every value of `operand`, NaN aside.

    Args:
        operand: A number or a node.
        depth: How many producers to look through. Beyond that, values are unbounded.
    """
    if isinstance(operand, int | float):
        return operand, operand
    if (value := get_constant(operand)) is not None and value.numel():
        return float(value.min()), float(value.max())
    if not (isinstance(operand, Node) and is_float(operand)) or IS_MUTATED in operand.meta:
        return UNBOUNDED
    if is_op(operand, *_NON_NEGATIVE_OPS):
        return NON_NEGATIVE
    if is_op(operand, aten.softplus):
        return _infer_softplus_bounds(operand)
    if clamp_bounds := get_clamp_bounds(operand):
        return min(clamp_bounds), clamp_bounds[1]
    return _infer_from_operands(operand, depth - 1) if depth else UNBOUNDED


def _infer_softplus_bounds(node: Node) -> Interval:
    """`log(1 + exp(beta * x)) / beta` has the sign of `beta`, as `x` has above the threshold."""
    arguments = get_arguments(node)
    if arguments["threshold"] < 0:
        return UNBOUNDED
    return NON_NEGATIVE if arguments["beta"] > 0 else NON_POSITIVE


def _infer_from_operands(node: Node, depth: int) -> Interval:
    arguments = get_arguments(node)
    if is_op(node, *LAYOUT_OPS, aten.expand):
        return infer_value_bounds(source(node), depth)
    if is_op(node, aten.neg):
        low, high = infer_value_bounds(source(node), depth)
        return -high, -low
    if is_op(node, aten.sum):
        if _is_softmax_denominator(node):
            return 1.0, math.inf
        return _to_sign_interval(infer_value_bounds(source(node), depth))
    if not is_op(node, aten.add, aten.sub, aten.mul) or arguments.get("alpha", 1) != 1:
        return UNBOUNDED
    if is_op(node, aten.mul) and arguments["input"] is arguments["other"]:
        return NON_NEGATIVE
    left = infer_value_bounds(arguments["input"], depth)
    right = infer_value_bounds(arguments["other"], depth)
    if is_op(node, aten.add):
        return left[0] + right[0], left[1] + right[1]
    if is_op(node, aten.sub):
        return left[0] - right[1], left[1] - right[0]
    signs = _to_sign_interval(left), _to_sign_interval(right)
    if UNBOUNDED in signs:
        return UNBOUNDED
    return NON_NEGATIVE if signs[0] == signs[1] else NON_POSITIVE


def _to_sign_interval(bounds: Interval) -> Interval:
    if bounds[0] >= 0:
        return NON_NEGATIVE
    return NON_POSITIVE if bounds[1] <= 0 else UNBOUNDED


def _is_softmax_denominator(node: Node) -> bool:
    """Return whether `node` is `sum(exp(x - max(x)))` over the same axes, which has a term of 1."""
    terms = source(node)
    if not (is_op(terms, aten.exp) and is_op(source(terms), aten.sub)):
        return False
    x, maximum = source(terms).args[:2]
    if not (isinstance(maximum, Node) and is_op(maximum, aten.amax) and source(maximum) is x):
        return False
    arguments = get_arguments(maximum)
    return bool(arguments["keepdim"] and arguments["dim"] == get_arguments(node).get("dim"))
