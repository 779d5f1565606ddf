"""The layer-wise engine: runs the float and the quantized model side by side, op by op.

Each op runs on all samples before the next one does. The algorithms therefore see a layer's real
inputs, with the error of all earlier layers as they were finally quantized.
"""

import logging
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import torch
from torch.fx import Node

from edgequant_annotators import Weight
from edgequant_annotators.arguments import Argument

from ..algorithms.base import Algorithm, AlgorithmRecord, LayerContext, Statistics
from ..conversion.state import QuantizationState
from ..evaluation.simulator import Kernel, call_in_half_precision, call_node
from ..graph.layers import LAYERS
from ..graph.nodes import IS_MUTATED, count_elements, is_float, is_op, source
from ..graph.outputs import get_selectors, is_data_dependent
from ..numerics.metrics import compute_energies, to_decibels
from ..planning.groups import Site
from ..statistics.collector import FitSample

logger = logging.getLogger("edgequant.pipeline")

# The samples are limited so that one activation takes at most this much memory in each model.
MAX_ACTIVATION_BYTES = 2**29
# The SQNR of each op is measured on this many samples.
_REPORT_SAMPLE_COUNT = 4

# The values of each live node, one for each sample.
type ActivationCache = dict[Node, list[Argument]]


class LayerwiseEngine:
    """Applies the layer-wise `algorithms`, each with its record, to `state`."""

    def __init__(
        self,
        state: QuantizationState,
        algorithms: Sequence[tuple[Algorithm, AlgorithmRecord]],
        statistics: Statistics,
        frozen: Mapping[Node, str],
    ) -> None:
        self.state, self.statistics, self.frozen = state, statistics, frozen
        self.algorithms = [
            (algorithm, record) for algorithm, record in algorithms if algorithm.is_layerwise
        ]
        self.nodes = [x for x in state.module.graph.nodes if x.op not in ("call_module", "output")]
        self.layers = {x for x in state.plan if is_op(x, *LAYERS) and state.find_site(x, Weight)}
        self.last_layer = max(
            (x for x in self.layers if self.algorithms and x not in frozen), default=None
        )
        self.selectors = {
            x for op in filter(is_data_dependent, self.nodes) for x in get_selectors(op)
        }
        self.float_activations: ActivationCache = {}
        self.quantized_activations: ActivationCache = {}
        self.samples: Sequence[FitSample] = ()

    @torch.no_grad()
    def run(
        self, samples: Sequence[FitSample], on_progress: Callable[[float], object]
    ) -> dict[Node, float]:
        """Update every layer. Return the SQNR of each op's result, with all error before it."""
        self.samples = self._limit_samples(samples, self.last_layer)
        last_users = {operand: node for node in self.nodes for operand in node.all_input_nodes}
        sqnr, input_index = {}, 0
        for position, node in enumerate(self.nodes):
            if node.op == "call_function":
                expected, actual = self._run_op(node)
                if is_float(node):
                    pairs = zip(expected[:_REPORT_SAMPLE_COUNT], actual, strict=False)
                    signal, noise = zip(*(compute_energies(*pair) for pair in pairs), strict=True)
                    sqnr[node] = to_decibels(sum(signal), sum(noise))
                self._store_result(node, expected, actual)
            elif node.op == "placeholder":
                self._store_input(node, [sample.inputs[input_index] for sample in self.samples])
                input_index += 1
            else:
                value = call_node(node, {})
                self._store_input(
                    node, [x.buffers.get(str(node.target), value) for x in self.samples]
                )
            for operand in (node, *node.all_input_nodes):
                if last_users.get(operand, node) is node:
                    del self.float_activations[operand], self.quantized_activations[operand]
            if node is self.last_layer:
                self.samples = self.samples[:_REPORT_SAMPLE_COUNT]
            on_progress((position + 1) / len(self.nodes))
        return sqnr

    def _limit_samples(
        self, samples: Sequence[FitSample], last_layer: Node | None
    ) -> Sequence[FitSample]:
        if last_layer is None:
            return samples[:_REPORT_SAMPLE_COUNT]
        ops = (x for x in self.nodes if x.op == "call_function" and x < last_layer and is_float(x))
        max_bytes = 4 * max(map(count_elements, ops), default=1)
        count = max(_REPORT_SAMPLE_COUNT, MAX_ACTIVATION_BYTES // max(max_bytes, 1))
        if count < len(samples):
            logger.info(
                "The layer-wise algorithms use %d of %d samples, to bound memory.",
                count,
                len(samples),
            )
        return samples[:count]

    def _store_input(self, node: Node, values: list[Argument]) -> None:
        for cache in (self.float_activations, self.quantized_activations):
            cache[node] = [x.clone() for x in values] if IS_MUTATED in node.meta else values

    def _store_result(self, node: Node, expected: list[Argument], actual: list[Argument]) -> None:
        if node in self.selectors:  # both models select the same elements, so that shapes agree
            actual = expected
        elif group := self.state.groups.get(Site(node)):
            actual = [self.state.fake_quantize(group, value) for value in actual]
        self.float_activations[node], self.quantized_activations[node] = expected, actual

    def _run_op(self, node: Node) -> tuple[list[Argument], list[Argument]]:
        """Return the results of `node` in both models, before the quantized one is rounded."""
        count = len(self.samples)
        operands = {x: self._get_quantized_operand(Site(x, node)) for x in node.all_input_nodes}
        float_outputs: Sequence[Argument] = _LazyResults(node, self.float_activations, count)
        if node is self.last_layer:  # such as logits, which can be larger than all the rest
            count = min(count, _REPORT_SAMPLE_COUNT)
        expected = [float_outputs[index] for index in range(count)]
        if count == len(float_outputs):
            float_outputs = expected
        if node in self.layers and self.algorithms:
            if node not in self.frozen and node in self.statistics:
                inputs = operands[source(node)]
                float_inputs = self.float_activations[source(node)]
                layer = LayerContext(
                    self.state, node, inputs, float_inputs, float_outputs, self.statistics[node]
                )
                for algorithm, record in self.algorithms:
                    algorithm.update_layer(layer, record)
                return expected, layer.compute_outputs(count)
            for _, record in self.algorithms:
                record.add_skip(self.frozen.get(node, "the layer has no statistics"))
        if config := self.state.plan.get(node):
            operands |= {
                x: [value] * count for x, value in self.state.get_stored_operands(node).items()
            }
            if config.is_half_precision:
                return expected, _call_on_samples(
                    node, operands, count, partial(call_in_half_precision, config)
                )
            if config.lookup_table and (output_group := self.state.get_output_group(node)):
                input_qparams = self.state.get_qparams(self.state.groups[Site(source(node), node)])
                qparams = (input_qparams, self.state.get_qparams(output_group))
                return expected, [
                    config.lookup_table.interpolate(x, *qparams) for x in operands[source(node)]
                ]
        return expected, _call_on_samples(node, operands, count)

    def _get_quantized_operand(self, site: Site) -> list[Argument]:
        values = self.quantized_activations[site.tensor][: len(self.samples)]
        group = self.state.get_input_group(site)
        if group is None or group.kind != "activation":
            return values
        return [self.state.fake_quantize(group, value) for value in values]


class _LazyResults(Sequence[Argument]):
    """The result of `node` on each sample, computed on access and not kept."""

    def __init__(self, node: Node, operands: ActivationCache, sample_count: int) -> None:
        self.node, self.operands, self.indices = node, operands, range(sample_count)

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: int | slice) -> Argument:
        if isinstance(index, slice):
            return [self[position] for position in self.indices[index]]
        position = self.indices[index]
        return call_node(
            self.node, {x: self.operands[x][position] for x in self.node.all_input_nodes}
        )


def _call_on_samples(
    node: Node, operands: ActivationCache, sample_count: int, kernel: Kernel = call_node
) -> list[Argument]:
    inputs = node.all_input_nodes
    return [kernel(node, {x: operands[x][index] for x in inputs}) for index in range(sample_count)]
