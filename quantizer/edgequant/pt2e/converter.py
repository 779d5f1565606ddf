"""What `convert_pt2e` does with a graph that edgequant has annotated."""

import warnings
from dataclasses import dataclass

import torch
from torch.fx import GraphModule
from torchao.quantization.pt2e.quantizer.quantizer import Q_ANNOTATION_KEY

from ..backend.target import Target
from ..config.constraints import Constraints
from ..config.recipe import Recipe
from ..conversion.insert_qdq import insert_qdq
from ..conversion.state import QuantizationState
from ..data.samples import SampleStore
from ..errors import AccuracyError, AccuracyWarning, EdgequantError
from ..evaluation.evaluator import Evaluation, Evaluator
from ..graph import qdq
from ..graph.buffers import clone_mutable_buffers, copy_graph, get_mutable_buffers
from ..graph.editor import drop_unused_tensors, infer_missing_metadata
from ..graph.layers import count_multiply_adds
from ..graph.nodes import NODE_CONFIG, is_op, source
from ..graph.pass_manager import run_passes
from ..mixed_precision.optimizer import Job, optimize_graph
from ..passes.qdq import requantization
from ..pipeline.post_training import convert_state
from ..pipeline.preprocessing import SOURCE, check_float_equivalence
from ..pipeline.range_scanner import RangeScanner
from ..pipeline.sample_selection import create_validation_sets, pool_across_ranks
from ..planning.config import Plan, read_plan
from ..planning.planner import create_plan
from ..statistics.histogram import Histogram, merge_histograms
from ..utils.distributed import gather_from_all_ranks, is_distributed, wait_for_all_ranks
from .observers import GroupObserver

# Below this SQNR a model is unusable, and is refused unless the user chose its formats.
ERROR_SQNR_DB = 10.0
# The first check runs as many samples as fit this budget, within these bounds.
_MULTIPLY_ADD_BUDGET = 4 * 10**9
_MIN_CHECK_COUNT, _MAX_CHECK_COUNT = 4, 16


@dataclass(frozen=True)
class Converter:
    """Converts a calibrated graph with the settings of the `Quantizer` that annotated it."""

    target: Target
    recipe: Recipe
    qat: bool
    min_sqnr: float | None
    distributed: bool

    def __deepcopy__(self, memo: object) -> Converter:
        return self

    def __call__(self, module: GraphModule, samples: SampleStore) -> None:
        """Replace the observers of `module` with quantize and dequantize nodes, in place."""
        has_ranks = self.distributed and is_distributed()
        if has_ranks:
            wait_for_all_ranks()
        histograms = _remove_observers(module)
        if has_ranks:
            shards = gather_from_all_ranks(histograms)
            histograms = {key: merge_histograms([x[key] for x in shards]) for key in histograms}
        if not all(histogram.batch_count for histogram in histograms.values()):
            raise EdgequantError(
                "The model was not calibrated: run the prepared model on some real inputs "
                "between prepare_pt2e and convert_pt2e."
            )
        # Another quantizer's nodes are converted by now, so there is no float graph to work on.
        is_float_graph = not any(is_op(node, *qdq.ANY_DEQUANTIZE) for node in module.graph.nodes)
        if len(samples) and is_float_graph and SOURCE in module.meta:
            check_float_equivalence(module, self.target, samples[0], self.qat)
        module.meta.pop(SOURCE, None)
        plan = self._get_plan(module, samples)
        state = QuantizationState(module, self.target, plan, histograms=histograms)
        if self.qat or self.min_sqnr is None or not len(samples):
            insert_qdq(module, state)
            return

        float_graph = _copy_without_annotations(module)
        insert_qdq(module, state)
        if has_ranks:
            samples = pool_across_ranks(float_graph, samples)
        evaluation = _evaluate_quickly(float_graph, module, samples)
        if evaluation.min_sqnr < self.min_sqnr and is_float_graph:
            evaluation = self._improve_module(module, float_graph, samples, evaluation)
        self._report_accuracy(evaluation, self.min_sqnr)

    def _get_plan(self, module: GraphModule, samples: SampleStore) -> Plan:
        """Return the annotated plan, with float16 only where the observed values allow it."""
        plan = read_plan(module.graph)
        if any(config.is_half_precision for config in plan.values()):
            RangeScanner(module, record_all=True).scan_samples(
                samples, set(), lambda fraction: None
            )
            updated = create_plan(module.graph, self.target, self.recipe)
            plan |= {x: updated[x] for x, config in plan.items() if config.is_half_precision}
        return plan

    def _improve_module(
        self, module: GraphModule, float_graph: GraphModule, samples: SampleStore, plain: Evaluation
    ) -> Evaluation:
        """Run the algorithms, and the search without a recipe. Keep the more accurate result."""
        job = Job(
            self.target, self.recipe, Constraints(self.min_sqnr), search=not self.recipe.rules
        )
        reference = clone_mutable_buffers(copy_graph(float_graph))
        result, split = optimize_graph(float_graph, reference, samples, job, lambda *progress: None)
        if result.violation:
            plain = Evaluator(reference, split.validation_sets).evaluate_module(module)
            if plain.min_sqnr >= result.trial.evaluation.min_sqnr:
                return plain
        # `fuse` is the user's call. torchao would split the dequantize nodes of annotated ops.
        improved = convert_state(result.trial.state)
        run_passes(improved, [requantization.duplicate_dequantize_nodes])
        _replace_contents(module, improved)
        return result.trial.evaluation

    def _report_accuracy(self, evaluation: Evaluation, min_sqnr: float) -> None:
        if evaluation.min_sqnr >= min_sqnr:
            return
        message = (
            f"After quantization, {evaluation.describe_worst()}, below min_sqnr={min_sqnr:g}. "
            "The report of edgequant.quantize shows which layers cause the error."
        )
        if evaluation.min_sqnr < ERROR_SQNR_DB and not self.recipe.rules:
            raise AccuracyError(message)
        warnings.warn(message, AccuracyWarning, stacklevel=2)


def _remove_observers(module: GraphModule) -> dict[str, Histogram]:
    """Make `module` a float graph again. Return the histogram of each group, by its id."""
    histograms = {}
    for node in module.graph.find_nodes(op="call_module"):
        observer = module.get_submodule(str(node.target))
        if isinstance(observer, GroupObserver):
            if observer.group.is_calibrated:
                histograms[observer.group.id] = observer.get_histogram()
            node.replace_all_uses_with(source(node))
            module.graph.erase_node(node)
    drop_unused_tensors(module)
    # `move_exported_model_to_eval` leaves a dropout with the shape of its pattern's example.
    for node in module.graph.nodes:
        if is_op(node, torch.ops.aten.dropout):
            node.meta.pop("val", None)
    infer_missing_metadata(module)  # also for the nodes that another quantizer has inserted
    return histograms


def _copy_without_annotations(module: GraphModule) -> GraphModule:
    result = clone_mutable_buffers(copy_graph(module))
    for node in result.graph.nodes:
        node.meta.pop(NODE_CONFIG, None)
        node.meta.pop(Q_ANNOTATION_KEY, None)
    return result


def _evaluate_quickly(
    float_graph: GraphModule, converted: GraphModule, samples: SampleStore
) -> Evaluation:
    """Measure on a few samples; for a stateful model, at the end of as many steps as are cheap."""
    multiply_adds = sum(map(count_multiply_adds, float_graph.graph.nodes))
    affordable_count = max(_MULTIPLY_ADD_BUDGET // max(multiply_adds, 1), _MIN_CHECK_COUNT)
    if get_mutable_buffers(float_graph):
        samples = SampleStore(
            samples[index] for index in range(min(affordable_count, len(samples)))
        )
    stride = max(len(samples) // min(affordable_count, _MAX_CHECK_COUNT), 1)
    indices = range(len(samples))[::stride][:_MAX_CHECK_COUNT]
    return Evaluator(
        float_graph, create_validation_sets(float_graph, samples, indices)
    ).evaluate_module(converted)


def _replace_contents(module: GraphModule, replacement: GraphModule) -> None:
    """torchao continues with the module object that it was given, so that must change in place."""
    for name, submodule in replacement.named_children():
        setattr(module, name, submodule)
    for name, parameter in replacement.named_parameters(recurse=False, remove_duplicate=False):
        setattr(module, name, parameter)
    for name, buffer in replacement.named_buffers(recurse=False, remove_duplicate=False):
        vars(module).pop(name, None)
        module.register_buffer(name, buffer)
    module.graph = replacement.graph
    drop_unused_tensors(module)
