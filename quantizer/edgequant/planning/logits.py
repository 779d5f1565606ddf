"""The scores of a decomposed softmax, where mask values may saturate without error."""

import math

import torch
from torch.fx import Node

from edgequant_annotators.op_categories import LAYOUT_OPS
from edgequant_annotators.roles import Interval

from ..graph.nodes import get_constant, get_consumers, is_float, is_op, source

aten = torch.ops.aten
# Masked scores saturate at the ends of this range. It grows if the real scores need that.
MASKED_SCORE_RANGE: Interval = (-64.0, 64.0)
# A masked score stays this far below any real one, so that its weight rounds to 0 in int16.
MASK_GAP = 16.0
_MASK_PROPAGATING_OPS = (aten.add, aten.where, *LAYOUT_OPS)


def is_max_subtraction(node: Node) -> bool:
    """Return whether `node` is `x - max(x)`."""
    if not is_op(node, aten.sub):
        return False
    x, maximum = node.args[:2]
    return isinstance(maximum, Node) and is_op(maximum, aten.amax) and source(maximum) is x


def get_significant_score_range(bits: int) -> Interval:
    """Return the range of `x - max(x)` in which the exponential does not round to 0."""
    return (-(bits + 1.1) * math.log(2), 0.0)


def find_saturable_scores(masked: set[Node]) -> set[Node]:
    """Return the ops, among the `masked` tensors, that carry scores only to a softmax."""
    candidates: set[Node] = set()
    for node in sorted(masked, reverse=True):
        consumers = get_consumers(node)
        if is_max_subtraction(node):
            if all(is_op(consumer, aten.exp) for consumer in consumers):
                candidates |= {node, *consumers, node.all_input_nodes[1]}
        elif is_op(node, *_MASK_PROPAGATING_OPS) and candidates.issuperset(consumers):
            candidates.add(node)
    # Exclude the ops that only build the mask, and a softmax that no such scores reach.
    scores: set[Node] = set()
    for node in sorted(candidates):
        operands = [x for x in node.all_input_nodes if is_float(x) and get_constant(x) is None]
        applies_mask = is_op(node, *_MASK_PROPAGATING_OPS) and not masked.issuperset(operands)
        if applies_mask or not scores.isdisjoint(operands):
            scores.add(node)
    return scores
