"""Exact minimization of a submodular function of boolean variables, by a minimum cut."""

import math
from collections import defaultdict
from collections.abc import Hashable

import networkx

# Capacities are integers, since a flow algorithm on floats may not terminate at a true cut.
_RESOLUTION = 2**60


class BinaryEnergy[Variable: Hashable]:
    """A sum of costs that each depend on one or two boolean variables."""

    def __init__(self) -> None:
        self._cost_if_true: dict[Variable, float] = defaultdict(float)
        self._implications: dict[tuple[Variable, Variable], float] = defaultdict(float)

    def add_cost(self, variable: Variable, cost: float) -> None:
        """Add `cost`, which may be negative or infinite, if `variable` is true."""
        self._cost_if_true[variable] += cost

    def add_implication(self, first: Variable, second: Variable, cost: float = math.inf) -> None:
        """Add a non-negative `cost` if `first` is true and `second` is false."""
        if first != second and cost > 0:
            self._implications[first, second] += cost

    def add_disagreement(self, first: Variable, second: Variable, cost: float = math.inf) -> None:
        """Add a non-negative `cost` if the two variables differ."""
        self.add_implication(first, second, cost)
        self.add_implication(second, first, cost)

    def minimize(self) -> set[Variable]:
        """Return the true variables of the least total cost; of several optima, the fewest."""
        costs = (*self._cost_if_true.values(), *self._implications.values())
        unit = max((abs(x) for x in costs if math.isfinite(x)), default=0.0) / _RESOLUTION or 1.0
        infinity = _RESOLUTION * (len(costs) + 1)
        graph: networkx.DiGraph[Hashable] = networkx.DiGraph()
        false, true = object(), object()
        graph.add_nodes_from((false, true))

        def add_edge(start: Hashable, end: Hashable, cost: float) -> None:
            graph.add_edge(
                start, end, capacity=round(cost / unit) if math.isfinite(cost) else infinity
            )

        # The cut crosses the edges from a false variable to a true one.
        for variable, cost in self._cost_if_true.items():
            if cost >= 0:
                add_edge(false, variable, cost)
            else:
                add_edge(variable, true, -cost)
        for (first, second), cost in self._implications.items():
            add_edge(second, first, cost)
        algorithm = networkx.algorithms.flow.boykov_kolmogorov
        _, (_, true_side) = networkx.minimum_cut(graph, false, true, flow_func=algorithm)
        return set(true_side) - {true}
