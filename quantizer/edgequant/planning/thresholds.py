"""Comparisons of model inputs that decide an output directly."""

from torch.fx import Graph, Node

from edgequant_annotators.op_categories import COMPARISON_OPS, LAYOUT_OPS, SLICE_OPS

from ..graph.nodes import get_constant, get_consumers, is_float, is_op, iterate_ops, source
from ..graph.outputs import is_data_dependent
from ..graph.traversal import find_reachable


def find_input_thresholds(graph: Graph) -> list[Node]:
    """Return the comparisons of raw inputs whose result is an output, or selects its elements."""
    comparisons = (node for node in iterate_ops(graph) if is_op(node, *COMPARISON_OPS))
    return [
        node
        for node in comparisons
        if all(map(_is_raw_input, node.all_input_nodes)) and _decides_output(node)
    ]


def _is_raw_input(node: Node) -> bool:
    while is_op(node, *LAYOUT_OPS, *SLICE_OPS):
        node = source(node)
    return is_float(node) and (node.op == "placeholder" or get_constant(node) is not None)


def _decides_output(comparison: Node) -> bool:
    reached = find_reachable([comparison], lambda x: [] if is_float(x) else get_consumers(x))
    return any(node.op == "output" or is_data_dependent(node) for node in reached)
