"""Checks the calibration batches, keeps a bounded sample of them, and starts the conversion."""

import heapq
import random
from collections.abc import Callable

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torchao.quantization.pt2e import ObserverBase

from ..data.samples import MAX_MEMORY_BYTES, SampleStore, clone_sample, count_bytes
from ..evaluation.evaluator import check_no_nan
from ..graph.buffers import restore_buffers, snapshot_buffers
from ..graph.outputs import find_judged_tensors
from ..pipeline.sample_selection import MAX_SAMPLE_COUNT
from ..program.inputs import Sample, check_inputs, get_input_specs

_ATTRIBUTE_NAME = "edgequant_recorder"
_MAX_STEP_COUNT = 4096
_LARGEST_SAMPLE_COUNT = 4

# Converts the graph in place, given the samples that were kept.
type Converter = Callable[[GraphModule, SampleStore], None]


class SampleCollector:
    """Keeps an even draw of the batches and the largest ones; of a sequence, the first steps."""

    def __init__(self, max_count: int, is_sequence: bool) -> None:
        self.max_count, self.is_sequence = max_count, is_sequence
        self._batch_count = 0
        self._generator = random.Random(0)
        self._reservoir: list[tuple[int, Sample]] = []
        self._largest: list[tuple[float, int, Sample]] = []

    def add_sample(self, sample: Sample) -> None:
        index, self._batch_count = self._batch_count, self._batch_count + 1
        self.max_count = min(
            self.max_count, max(MAX_MEMORY_BYTES // max(count_bytes(sample), 1), 1)
        )
        if index < self.max_count:
            self._reservoir.append((index, clone_sample(sample)))
        elif not self.is_sequence:
            entry = (index, clone_sample(sample))
            if (position := self._generator.randrange(index + 1)) < len(self._reservoir):
                entry, self._reservoir[position] = self._reservoir[position], entry
            heapq.heappush(self._largest, (_get_abs_max(entry[1]), *entry))
            if len(self._largest) > _LARGEST_SAMPLE_COUNT:
                heapq.heappop(self._largest)

    def create_store(self) -> SampleStore:
        samples = dict(self._reservoir) | {index: sample for _, index, sample in self._largest}
        return SampleStore(samples[index] for index in sorted(samples))


def _get_abs_max(sample: Sample) -> float:
    tensors = (x for x in sample if isinstance(x, Tensor) and x.is_floating_point() and x.numel())
    return max((float(x.nan_to_num(0, 0, 0).abs().max()) for x in tensors), default=0.0)


class Recorder(ObserverBase):  # type: ignore[misc]
    """Is called with the inputs at the start of the graph, and with the outputs at its end.

    It is an observer because `convert_pt2e` calls an observer's `convert`, and never the quantizer.
    """

    # Keeps its calls from being eliminated as dead code.
    _is_impure = True

    def __init__(self, module: GraphModule, converter: Converter, qat: bool) -> None:
        super().__init__(torch.uint8)
        self.input_specs, self.converter = get_input_specs(module.graph), converter
        self.initial_state = snapshot_buffers(module)
        if qat:  # one batch is enough to check the rewrites on
            self.collector = SampleCollector(1, is_sequence=True)
        elif self.initial_state:
            self.collector = SampleCollector(_MAX_STEP_COUNT, is_sequence=True)
        else:
            self.collector = SampleCollector(
                MAX_SAMPLE_COUNT - _LARGEST_SAMPLE_COUNT, is_sequence=False
            )

    def forward(self, *values: Tensor, output_names: list[str] | None = None) -> None:
        if output_names is None:
            check_inputs(self.input_specs, values)
            self.collector.add_sample(list(values))
        for name, value in zip(output_names or (), values, strict=False):
            check_no_nan(name, value)

    def calculate_qparams(self, **kwargs: object) -> tuple[float, int]:
        """Return neutral qparams, for code that reads those of all observers."""
        return 1.0, 0

    def convert(self, model: GraphModule, node: Node) -> None:
        """Remove this call. The one at the end of the graph comes last, and converts the model."""
        is_last = "output_names" in node.kwargs
        model.graph.erase_node(node)
        if is_last:
            delattr(model, _ATTRIBUTE_NAME)
            restore_buffers(model, self.initial_state)
            # Statistics need gradients, and users' random numbers must not depend on this.
            with torch.inference_mode(False), torch.random.fork_rng(devices=[]):
                self.converter(model, self.collector.create_store())


def attach_recorder(module: GraphModule, converter: Converter, qat: bool) -> None:
    """Add a `Recorder`, and its calls, to an annotated graph."""
    graph, name = module.graph, _ATTRIBUTE_NAME
    if hasattr(module, name):
        return
    module.add_module(name, Recorder(module, converter, qat))
    if placeholders := graph.find_nodes(op="placeholder"):
        with graph.inserting_after(placeholders[-1]):
            graph.call_module(name, tuple(placeholders))
    outputs = {key: tensors[0] for key, tensors in find_judged_tensors(graph).items()}
    with graph.inserting_before(graph.output_node()):
        graph.call_module(name, tuple(outputs.values()), {"output_names": list(outputs)})
    module.recompile()
