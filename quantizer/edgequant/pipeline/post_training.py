"""Runs the algorithms for one recipe: float graph -> state -> converted graph -> evaluation."""

import fnmatch
import functools
import logging
import operator
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch.fx import GraphModule, Node

from edgequant_annotators.arguments import get_arguments, get_shape
from edgequant_annotators.op_categories import CLAMP_OPS, LAYOUT_OPS

from .. import passes
from ..algorithms.base import Algorithm, AlgorithmRecord, GraphContext, Statistics
from ..algorithms.equalization.regions import find_regions
from ..backend.target import Target
from ..config.recipe import Recipe
from ..conversion.insert_qdq import insert_qdq
from ..conversion.state import QuantizationState
from ..evaluation.evaluator import Evaluator
from ..evaluation.logit_evaluator import LogitEvaluator
from ..graph.buffers import clone_mutable_buffers, copy_graph
from ..graph.causal_attention import find_causal_attention
from ..graph.layers import LAYERS, Layer
from ..graph.nodes import get_constant, is_float, is_op, source
from ..graph.pass_manager import run_passes
from ..graph.provenance import get_parameter_names
from ..passes.qdq import get_fusions
from ..planning.config import Plan
from ..planning.groups import assign_groups
from ..planning.half_precision import find_half_precision_format, supports_half_precision
from ..planning.planner import create_plan
from ..statistics.collector import FitSample, StatisticsCollector
from ..statistics.histogram import Histogram, merge_histograms
from ..statistics.noise_model import NoiseModel
from ..statistics.tensor_statistics import Statistic, TensorStatistics
from ..utils.terminal import ProgressCallback
from .engine import LayerwiseEngine
from .trial import TrialResult, summarize_nodes

logger = logging.getLogger("edgequant.algorithms")

# A window of text gives the statistics many positions, at the cost of a backward pass.
_MAX_STATISTICS_WINDOWS = 4


@dataclass(frozen=True)
class Freezing:
    """The weights that the algorithms must not change.

    Attributes:
        patterns: Globs of parameter names.
        reason: Why, for the report.
    """

    patterns: Sequence[str] = ()
    reason: str = "the layer is frozen"

    def find_frozen_layers(self, module: GraphModule) -> dict[Node, str]:
        """Return the matching layers and those that share a weight, each with the reason."""
        layers = [node for node in module.graph.nodes if is_op(node, *LAYERS)]
        weights = {node: get_arguments(node)["weight"] for node in layers}
        use_counts = Counter(weight.target for weight in weights.values())
        frozen = {}
        for node, weight in weights.items():
            if any(fnmatch.filter(get_parameter_names(weight), x) for x in self.patterns):
                frozen[node] = self.reason
            elif use_counts[weight.target] > 1 or Layer.from_node(node) is None:
                frozen[node] = "the weight is shared or computed"
        return frozen


@dataclass(frozen=True)
class PreparedGraph:
    """A copy of the float graph after each algorithm's `transform_graph`, for one recipe."""

    module: GraphModule
    recipe: Recipe
    plan: Plan
    noise_model: NoiseModel
    records: Sequence[AlgorithmRecord]


class Pipeline:
    """Quantizes one rewritten float graph with any recipe.

    A trial depends only on its recipe, and not on earlier trials, so a saved recipe reproduces it.
    Only the statistics of the unchanged graph are cached between trials.
    """

    def __init__(
        self,
        module: GraphModule,
        target: Target,
        samples: Sequence[FitSample],
        evaluator: Evaluator | LogitEvaluator,
        algorithms: Sequence[Algorithm],
        freezing: Freezing,
        progress: ProgressCallback,
    ) -> None:
        self.module, self.target, self.samples = module, target, samples
        self.evaluator, self.algorithms = evaluator, algorithms
        self.freezing, self.progress = freezing, progress
        requirements = (algorithm.required_statistics for algorithm in algorithms)
        self._required = functools.reduce(
            operator.or_, requirements, NoiseModel.REQUIRED_STATISTICS
        )
        if find_causal_attention(module.graph):
            samples = samples[:_MAX_STATISTICS_WINDOWS]
        self._collector = StatisticsCollector(samples, evaluator.metrics)
        self._base_statistics: dict[Node, TensorStatistics] = {}

    def prepare_graph(self, recipe: Recipe) -> PreparedGraph:
        """Collect the statistics for `recipe`, and let the algorithms edit the float graph."""
        base_plan = create_plan(self.module.graph, self.target, recipe)
        base = self._complete_statistics(
            self.module, base_plan, self._base_statistics, "Collecting statistics"
        )
        self._base_statistics |= base
        module = copy_graph(self.module)
        copies = dict(zip(self.module.graph.nodes, module.graph.nodes, strict=True))
        statistics = {copies[node]: value for node, value in base.items()}
        plan = {copies[node]: config for node, config in base_plan.items()}
        records = [AlgorithmRecord(algorithm.name) for algorithm in self.algorithms]
        for algorithm, record in zip(self.algorithms, records, strict=True):
            frozen = self.freezing.find_frozen_layers(module)
            context = GraphContext(module, self.target, plan, statistics, frozen)
            algorithm.transform_graph(context, record)
            if context.rescaled:
                run_passes(module, passes.get_rewrites(self.target, keep_channel_scales=True))
                plan = create_plan(module.graph, self.target, recipe)
                unchanged = {
                    x: value for x, value in statistics.items() if x not in context.rescaled
                }
                statistics = self._complete_statistics(
                    module, plan, unchanged, "Updating statistics"
                )
        return PreparedGraph(module, recipe, plan, NoiseModel(statistics, self.target), records)

    def run_trial(self, graph: PreparedGraph, stage: str) -> TrialResult:
        """Run the remaining hooks of the algorithms, then convert, fuse and evaluate."""
        statistics = graph.noise_model.statistics
        state = QuantizationState(graph.module, self.target, graph.plan)
        _fill_histograms(state, statistics)
        algorithms = list(zip(self.algorithms, graph.records, strict=True))
        for algorithm, record in algorithms:
            algorithm.update_qparams(state, statistics, record)
        engine = LayerwiseEngine(
            state, algorithms, statistics, self.freezing.find_frozen_layers(graph.module)
        )
        node_sqnr = engine.run(self.samples, partial(self.progress, stage))
        for record in graph.records:
            logger.info("%s: %s", record.name, record.detail)

        module = convert_state(state)
        run_passes(module, get_fusions(self.target))
        node_statistics = summarize_nodes(state, graph.noise_model, node_sqnr)
        evaluation = self.evaluator.evaluate_module(module)
        return TrialResult(module, graph.recipe, state, evaluation, node_statistics, graph.records)

    def _complete_statistics(
        self, module: GraphModule, plan: Plan, known: Statistics, stage: str
    ) -> dict[Node, TensorStatistics]:
        """Return the statistics of each quantized tensor, and of each layer's input and output."""
        groups = assign_groups(plan, self.target)
        tensors = {site.tensor for site, group in groups.items() if group.kind == "activation"}
        for node in plan:
            if is_op(node, *LAYERS):
                tensors |= {source(node), node}
            elif is_op(node, torch.ops.aten.embedding):
                tensors.add(node)
        tensors = {x for x in tensors if is_float(x) and get_constant(x) is None}
        axes = {
            tensor: axis
            for region in find_regions(module.graph)
            for tensor, axis in region.axes.items()
            if isinstance(get_shape(tensor)[axis], int)
        }
        requests = dict.fromkeys(tensors, self._required)
        if half_format := find_half_precision_format(self.target):
            # Any of these may become float16 in a later trial. Views and clamps add no error.
            candidates = (
                x
                for x in plan
                if not is_op(x, *LAYOUT_OPS, *CLAMP_OPS) and supports_half_precision(x, half_format)
            )
            requests |= {
                x: requests.get(x, Statistic.NONE) | Statistic.RELATIVE_SENSITIVITY
                for x in candidates
            }
        missing = {
            tensor: requests[tensor]
            for tensor in sorted(requests)
            if tensor not in known
            or (tensor in tensors and not known[tensor].histogram.batch_count)
        }
        collected = self._collector.collect_statistics(
            module, missing, axes, partial(self.progress, stage)
        )
        return {tensor: collected.get(tensor) or known[tensor] for tensor in sorted(requests)}


def convert_state(state: QuantizationState) -> GraphModule:
    """Return a converted copy of the state's float graph."""
    module = clone_mutable_buffers(copy_graph(state.module))
    insert_qdq(module, state)
    return module


def _fill_histograms(state: QuantizationState, statistics: Statistics) -> None:
    members: dict[str, dict[Node, Histogram]] = defaultdict(dict)
    for site, group in state.groups.items():
        if not group.is_calibrated:
            continue
        if (value := get_constant(site.tensor)) is None:
            members[group.id][site.tensor] = statistics[site.tensor].histogram
        else:
            members[group.id][site.tensor] = histogram = Histogram()
            histogram.add_batch(value)
    for group_id, histograms in members.items():
        state.histograms[group_id] = merge_histograms(list(histograms.values()))
