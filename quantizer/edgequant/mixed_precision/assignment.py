"""Assigns each op the precision that minimizes `cost + price * predicted noise`.

Each op has a level: its initial format, or a higher one on the target's ladder. An op's own cost
depends on its level, a conversion on the levels of two neighbours, and a quantizer's noise on the
lowest level of the ops that share it. That function is submodular, so a minimum cut finds its exact
minimum. A bisection then finds the lowest price at which the noise is within the budget.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import torch
from torch.fx import Graph, Node

from ..backend.target import Target
from ..config.recipe import FLOAT, Recipe
from ..graph.layers import LAYERS
from ..graph.nodes import count_elements, get_consumers, is_op, source
from ..graph.provenance import get_provenance
from ..graph.traversal import find_reachable
from ..planning.config import Plan
from ..planning.planner import create_plan
from ..scheme import Format
from ..statistics.noise_model import NoiseModel
from ..utils.min_cut import BinaryEnergy
from .candidate import Candidate
from .cost import estimate_cast_cost, estimate_op_cost

# On a target without float on its ladder, a float op leaves the accelerator.
_FALLBACK_COST_FACTOR = 16
# Each level costs at least this fraction more, so that equally fast formats stay small.
_LEVEL_COST_FRACTION = 0.03
# The price is searched between these multiples of `total cost / noise budget`.
_PRICE_RANGE = (1e-4, 1e6)
_BISECTION_STEPS = 10
# If no levels are within the budget, those within this ratio of the least noise are as good.
_NOISE_TOLERANCE = 1.05

# The level of each op, by its provenance name, which is what a rule selects.
type Levels = Mapping[str, int]
# Whether the ops of this name have at least this level, or whether this quantizer is removed.
type Variable = tuple[str, int] | int


@dataclass(frozen=True)
class _Quantizer:
    """Noise that is present unless all of `names` are above `level`."""

    names: frozenset[str]
    level: int
    noise: float


class PrecisionAssigner:
    """Proposes more accurate variants of `initial`, guided by a noise model of `graph`."""

    def __init__(
        self, graph: Graph, target: Target, noise_model: NoiseModel, initial: Candidate
    ) -> None:
        self.target, self.initial = target, initial
        self.plans = [create_plan(graph, target, initial.recipe)]
        self.ops: dict[str, list[Node]] = defaultdict(list)
        for node in self.plans[0]:
            self.ops[get_provenance(node).name].append(node)
        self._has_layers = any(is_op(node, *LAYERS) for node in self.plans[0])
        # The format that each level requests for each name that it changes.
        self.requests: list[dict[str, str]] = [{}]
        for format_name in dict.fromkeys((*target.ladder, FLOAT)):
            requests = self.requests[-1] | dict.fromkeys(
                self._find_promotable(format_name), format_name
            )
            if requests != self.requests[-1]:
                self.requests.append(requests)
                self.plans.append(create_plan(graph, target, initial.with_formats(requests).recipe))
        self.costs = [self._compute_costs(level) for level in range(len(self.plans))]
        self.quantizers = list(self._list_quantizers(noise_model))

    def create_candidate(self, levels: Levels) -> Candidate:
        formats = {name: self.requests[levels[name]].get(name) for name in self.ops}
        return self.initial.with_formats(
            {name: format for name, format in formats.items() if format}
        )

    def predict_noise(self, levels: Levels) -> float:
        return sum(
            x.noise for x in self.quantizers if any(levels[name] <= x.level for name in x.names)
        )

    def assign_levels(self, noise_budget: float, pinned: Iterable[str] = ()) -> Levels:
        """Return the cheapest levels within the budget, or else near the least noise.

        The names in `pinned` keep level 0. At least one layer stays quantized, if one was: a float
        model is no result.
        """
        limits = dict.fromkeys(pinned, 0)
        levels = self._search_price(noise_budget, limits)
        max_levels = {name: self._get_max_quantized_level(name) for name in self.ops}
        quantizable = {name: level for name, level in max_levels.items() if level is not None}
        if not quantizable or any(levels[name] <= level for name, level in quantizable.items()):
            return levels
        name = min(quantizable, key=lambda x: self.predict_noise({**levels, x: quantizable[x]}))
        return self._search_price(noise_budget, {name: quantizable[name]} | limits)

    def _search_price(self, noise_budget: float, max_levels: Levels) -> Levels:
        best = self._minimize_energy(0.0, max_levels)
        if self.predict_noise(best) <= noise_budget:
            return best
        unit = max(sum(self.costs[0].values()), 1.0) / max(noise_budget, 1e-30)
        low, high = (unit * factor for factor in _PRICE_RANGE)
        best = self._minimize_energy(high, max_levels)
        if self.predict_noise(best) > noise_budget:
            noise_budget = self.predict_noise(best) * _NOISE_TOLERANCE
        for _ in range(_BISECTION_STEPS):
            price = math.sqrt(low * high)
            levels = self._minimize_energy(price, max_levels)
            if self.predict_noise(levels) <= noise_budget:
                best, high = levels, price
            else:
                low = price
        return best

    def _minimize_energy(self, price: float, max_levels: Levels) -> Levels:
        energy, level_count = BinaryEnergy[Variable](), len(self.plans)
        for name in self.ops:
            for level in range(1, level_count):
                energy.add_cost(
                    (name, level), self.costs[level][name] - self.costs[level - 1][name]
                )
                energy.add_implication((name, level), (name, max(level - 1, 1)))
                if level > max_levels.get(name, level_count):
                    energy.add_cost((name, level), math.inf)
        if level_count > 1:
            self._add_conversions(energy)
            self._add_casts(energy)
        for index, quantizer in enumerate(self.quantizers):
            if quantizer.level + 1 < level_count:
                energy.add_cost(index, -price * quantizer.noise)
                for name in sorted(quantizer.names):
                    energy.add_implication(index, (name, quantizer.level + 1))
        selected = energy.minimize()
        return {
            name: sum((name, level) in selected for level in range(1, level_count))
            for name in self.ops
        }

    def _add_conversions(self, energy: BinaryEnergy[Variable]) -> None:
        """Add the cost of each change of bit width, as a function of both ops' first promotion."""
        plans = self.plans[:2]
        for node, config in plans[0].items():
            producer = (get_provenance(node).name, 1)
            if config.is_fused:
                energy.add_disagreement(producer, (get_provenance(source(node)).name, 1))
            consumers = (
                [x for x in get_consumers(node) if x in plans[0]] if "val" in node.meta else []
            )
            for user in consumers:
                consumer = (get_provenance(user).name, 1)
                cost = self.target.conversion_cost * count_elements(node) / len(consumers)
                (c00, c01), (c10, c11) = (
                    [cost * (a[node].bits != b[user].bits) for b in plans] for a in plans
                )
                energy.add_cost(producer, c10 - c00)
                energy.add_cost(consumer, c11 - c10)
                energy.add_implication(consumer, producer, c01 + c10 - c00 - c11)

    def _add_casts(self, energy: BinaryEnergy[Variable]) -> None:
        """Add the cost of the casts around an op that leaves a float16 region at the top level."""
        level, (plan, top_plan) = len(self.plans) - 1, self.plans[-2:]
        half = {x for x in plan if plan[x].is_half_precision and not top_plan[x].is_half_precision}
        for node in sorted(half):
            for user in filter(half.__contains__, consumers := get_consumers(node)):
                cost = self.target.cast_cost * count_elements(node) / len(consumers)
                names = get_provenance(node).name, get_provenance(user).name
                energy.add_disagreement((names[0], level), (names[1], level), cost)

    def _find_promotable(self, format_name: str) -> list[str]:
        """Return the names of the ops that the named format would make more precise."""
        format, plan = self.target.presets.get(format_name), self.plans[-1]
        fixed = Recipe(*self.initial.fixed)
        allowed = set(plan) if format_name in self.target.ladder else _find_tail(plan)
        if format and format.is_float:  # the planner chooses it for other ops by itself
            allowed = {node for node in plan if is_op(node, *LAYERS)}
        return [
            name
            for name, ops in self.ops.items()
            if not any(map(fixed.get_rule, ops))
            if any(op in allowed and _is_more_precise(format, plan[op].format) for op in ops)
        ]

    def _compute_costs(self, level: int) -> dict[str, float]:
        plan, costs = self.plans[level], {}
        for name, ops in self.ops.items():
            cost = sum(
                estimate_op_cost(op, plan, self.target) + estimate_cast_cost(op, plan, self.target)
                for op in ops
            )
            if self.target.cost is None:
                cost = 1.0 + level
            if self.requests[level].get(name) == FLOAT and FLOAT not in self.target.ladder:
                cost *= _FALLBACK_COST_FACTOR
            costs[name] = (cost + 1) * (1 + _LEVEL_COST_FRACTION * level)
        return costs

    def _list_quantizers(self, noise_model: NoiseModel) -> Iterable[_Quantizer]:
        by_level = [noise_model.list_quantizers(plan) for plan in self.plans]
        for level, quantizers in enumerate(by_level):
            # Noise that the next level has too, such as a weight's, is counted there.
            remaining = set(by_level[level + 1]) if level + 1 < len(by_level) else set()
            for quantizer in quantizers:
                if quantizer not in remaining:
                    names = frozenset(get_provenance(op).name for op in quantizer.ops)
                    yield _Quantizer(names, level, quantizer.noise)

    def _get_max_quantized_level(self, name: str) -> int | None:
        """Return the highest level at which a layer of this name is not float32, if any."""
        ops = [op for op in self.ops[name] if is_op(op, *LAYERS) or not self._has_layers]
        levels = (
            level for level, plan in enumerate(self.plans) if any(plan[op].format for op in ops)
        )
        return max(levels, default=None)


def _is_more_precise(format: Format | None, other: Format | None) -> bool:
    """Return whether `format` is better for activations or weights, and worse for neither."""
    new, old = _get_precision(format), _get_precision(other)
    return new != old and new[0] >= old[0] and new[1] >= old[1]


def _get_precision(format: Format | None) -> tuple[int, int]:
    if format is None:
        return 32, 32
    return format.activation.bits + format.activation.dynamic, format.weight.bits


def _find_tail(plan: Plan) -> set[Node]:
    """Return the ops after the last layers, and those layers if they are linears."""
    layers = [node for node in plan if is_op(node, *LAYERS)]
    inputs = (operand for layer in layers for operand in layer.all_input_nodes)
    before_layers = find_reachable(inputs, lambda node: node.all_input_nodes)
    convolutions = {layer for layer in layers if not is_op(layer, torch.ops.aten.linear)}
    return plan.keys() - before_layers - convolutions
