"""Reachability in an FX graph."""

from collections.abc import Callable, Iterable

from torch.fx import Node


def find_reachable(
    start_nodes: Iterable[Node], get_neighbours: Callable[[Node], Iterable[Node]]
) -> set[Node]:
    """Return `start_nodes` and every node that repeated calls of `get_neighbours` lead to.

    Args:
        start_nodes: Where the search begins.
        get_neighbours: Returns the nodes to visit after a node, such as its users, its inputs or
            both. It is called once for each reached node, and returns nothing to stop there.
    """
    pending = list(dict.fromkeys(start_nodes))
    reached = set(pending)
    while pending:
        for neighbour in get_neighbours(pending.pop()):
            if neighbour not in reached:
                reached.add(neighbour)
                pending.append(neighbour)
    return reached
