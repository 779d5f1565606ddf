"""The connected subgraphs between a graph's linears and convolutions."""

from collections.abc import Iterator

from torch.fx import Graph, Node

from ..graph.layers import LAYERS
from ..graph.nodes import (
    get_constant,
    get_consumers,
    get_producer,
    is_float,
    is_getitem,
    is_op,
    iterate_ops,
)
from ..graph.traversal import find_reachable


def find_regions(graph: Graph) -> Iterator[tuple[list[Node], list[Node]]]:
    """Yield each connected set of ops without a layer, and the layers adjacent to it."""
    visited: set[Node] = set()
    for start in iterate_ops(graph):
        if start in visited or is_op(start, *LAYERS):
            continue
        reached = sorted(find_reachable([start], _get_neighbours))
        members = [node for node in reached if not is_op(node, *LAYERS)]
        visited.update(members)
        yield members, [node for node in reached if is_op(node, *LAYERS)]


def _get_neighbours(node: Node) -> list[Node]:
    if is_op(node, *LAYERS):
        return []
    operands = (x for x in node.all_input_nodes if is_float(x) and get_constant(x) is None)
    consumers = get_consumers(node) if is_float(node) or any(map(is_getitem, node.users)) else []
    return [x for x in (*map(get_producer, operands), *consumers) if x.op == "call_function"]
