"""Restricts the search's candidates, further each time that a lowered program is over budget."""

import math
from collections.abc import Iterable, Iterator

from torch.fx import Graph, Node

from edgequant_annotators.arguments import get_arguments

from ..backend.target import Target
from ..config.budget import MemoryBudget, ProgramSize
from ..config.recipe import Recipe
from ..graph.layers import LAYERS
from ..graph.nodes import count_elements, get_constant, is_float, is_op
from ..graph.provenance import get_module_path, get_provenance
from ..planning.config import Plan
from ..planning.planner import create_plan
from ..scheme import Format
from ..statistics.noise_model import NoiseModel
from .candidate import Candidate

# Each restriction aims at this fraction of the budget, so that few lowerings are needed.
_PROGRAM_AIM, _RAM_AIM = 0.985, 0.95


class MemoryLimiter:
    """Lowers the precision of weights to save flash, and keeps large tensors narrow to save RAM."""

    def __init__(self, target: Target, budget: MemoryBudget) -> None:
        self.target, self.budget = target, budget
        self.max_weight_bytes = self.max_tensor_bytes = math.inf
        # The weight bytes and the program bytes of the last program that was too large.
        self._last_sizes: tuple[float, float] | None = None

    def update_limits(self, plan: Plan, size: ProgramSize) -> None:
        """Tighten the limits by as much as `size`, the program of `plan`, exceeds the budget."""
        program_usage, ram_usage = self.budget.compute_usage(size)
        if program_usage > 1:
            sizes = sum(_count_weight_bytes(x, plan) for x in plan), size.program_kib * 1024
            # A compiler that compresses weights saves less than a byte for each byte.
            slope = 1.0
            if self._last_sizes and self._last_sizes[0] > sizes[0]:
                slope = (self._last_sizes[1] - sizes[1]) / (self._last_sizes[0] - sizes[0])
            excess = sizes[1] * (1 - _PROGRAM_AIM / program_usage)
            self.max_weight_bytes = sizes[0] - excess / min(max(slope, 0.25), 1.0)
            self._last_sizes = sizes
        if ram_usage > 1:
            peak = max((_count_tensor_bytes(x, plan[x].bits) for x in plan), default=0.0)
            self.max_tensor_bytes = min(peak, self.max_tensor_bytes) * _RAM_AIM / ram_usage

    def find_pinned_names(self, ops: Iterable[Node]) -> set[str]:
        """Return the names of the ops whose tensors are too large for 16 bits."""
        large_ops = (op for op in ops if _count_tensor_bytes(op, 16) > self.max_tensor_bytes)
        return {get_provenance(op).name for op in large_ops}

    def compress_weights(
        self, candidate: Candidate, graph: Graph, noise_model: NoiseModel
    ) -> Candidate:
        """Give narrower weights to the layers that add the least noise for each byte saved."""
        if self.max_weight_bytes == math.inf:
            return candidate
        for format in sorted(self.target.formats, key=lambda x: -x.weight.bits):
            plan = create_plan(graph, self.target, candidate.recipe)
            excess = sum(_count_weight_bytes(x, plan) for x in plan) - self.max_weight_bytes
            options = self._list_options(candidate, graph, plan, format, noise_model)
            for _, saved_bytes, name in sorted(options):
                if excess <= 0:
                    return candidate
                candidate = candidate.with_formats({name: format.name})
                excess -= saved_bytes
        return candidate

    def describe_obstacles(self, plan: Plan, size: ProgramSize) -> str:
        """Return a sentence on the largest weights or tensors, for each bound that is exceeded."""
        weights = {x: _count_weight_bytes(x, plan) for x in plan}
        tensors = {x: _count_tensor_bytes(x, plan[x].bits) for x in plan}
        subjects = (
            f"Weights take {sum(weights.values()) / 1024:.0f} KiB, most of all",
            "The largest inputs and outputs are",
        )
        usages = self.budget.compute_usage(size)
        return " ".join(
            f"{subject} those of {_describe_largest(byte_counts, plan)}."
            for subject, byte_counts, usage in zip(
                subjects, (weights, tensors), usages, strict=True
            )
            if usage > 1 and any(byte_counts.values())
        )

    def _list_options(
        self,
        candidate: Candidate,
        graph: Graph,
        plan: Plan,
        format: Format,
        noise_model: NoiseModel,
    ) -> Iterator[tuple[float, float, str]]:
        """Yield the noise for each byte saved, the bytes saved and the name of each layer."""
        fixed = Recipe(*candidate.fixed)
        layers = {
            node: get_provenance(node).name
            for node, config in plan.items()
            if is_op(node, *LAYERS) and not fixed.get_rule(node)
            if not (config.annotator and config.format)
            or config.format.activation == format.activation
        }
        recipe = candidate.with_formats(dict.fromkeys(layers.values(), format.name)).recipe
        compressed = create_plan(graph, self.target, recipe)
        for node, name in layers.items():
            saved_bytes = _count_weight_bytes(node, plan) - _count_weight_bytes(node, compressed)
            if saved_bytes > 0:
                noise = noise_model.predict_layer_noise(node, format.weight)
                yield noise / saved_bytes, saved_bytes, name


def _count_weight_bytes(node: Node, plan: Plan) -> float:
    if not is_op(node, *LAYERS) or get_constant(weight := get_arguments(node)["weight"]) is None:
        return 0.0
    format = plan[node].format
    return count_elements(weight) * (format.weight.bits if format else 32) / 8


def _count_tensor_bytes(node: Node, bits: int) -> float:
    """Return the size of the activations that an op reads and writes."""
    tensors = (x for x in (node, *node.all_input_nodes) if is_float(x) and get_constant(x) is None)
    return sum(map(count_elements, tensors)) * bits / 8


def _describe_largest(byte_counts: dict[Node, float], plan: Plan) -> str:
    return ", ".join(
        f"'{get_module_path(node) or get_provenance(node).name}' "
        f"({byte_counts[node] / 1024:.0f} KiB as {plan[node].name})"
        for node in sorted(byte_counts, key=lambda x: -byte_counts[x])[:3]
        if byte_counts[node]
    )
