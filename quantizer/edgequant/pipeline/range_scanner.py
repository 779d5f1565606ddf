"""Runs the float model on every batch, to find those with the largest activations."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from edgequant_annotators.arguments import Argument

from ..data.samples import SampleStore
from ..evaluation.simulator import Simulator
from ..graph.layers import LAYERS
from ..graph.masks import find_masked_tensors
from ..graph.nodes import get_constant, is_float, is_op
from ..planning.half_precision import OBSERVED_ABS_MAX
from ..statistics.histogram import flatten_in_memory_order

MAX_EXTREME_COUNT = 16
# A batch joins the samples to fit on if some activation exceeds their maximum by this factor.
_EXTREME_RATIO = 1.25
# A batch is an outlier, and is judged apart, if an input or output exceeds the median by this.
_OUTLIER_RATIO = 6.0


class RangeScanner:
    """Finds the batch with the largest magnitude of each input, output and tensor beside a layer.

    Each magnitude is also recorded in the node's metadata, for the planner. With `record_all`, that
    is done for every float tensor.
    """

    def __init__(self, module: GraphModule, record_all: bool = False) -> None:
        self.simulator, graph = Simulator(module), module.graph
        masked = find_masked_tensors(graph)
        tensors = [
            node
            for node in graph.nodes
            if is_float(node) and get_constant(node) is None and node not in masked
        ]
        ends = [x for x in tensors if x.op == "placeholder" or graph.output_node() in x.users]
        inner = [
            x for x in tensors if record_all or any(is_op(op, *LAYERS) for op in (x, *x.users))
        ]
        self.columns = {node: index for index, node in enumerate(dict.fromkeys(ends + inner))}
        self.end_count = len(ends)
        self.maxima = torch.zeros(len(self.columns))
        self.record_holders = torch.zeros(len(self.columns), dtype=torch.long)

    @torch.no_grad()
    def scan_samples(
        self, store: SampleStore, indices: set[int], on_progress: Callable[[float], object]
    ) -> dict[int, Tensor]:
        """Run all of `store`. Return the magnitudes in `indices` and in each record's batch."""
        ranges: dict[int, Tensor] = {}
        for index, magnitudes in self._iterate_magnitudes(store):
            is_record = magnitudes > self.maxima
            if index in indices or is_record.any():
                self.record_holders[is_record] = index
                self.maxima = self.maxima.maximum(magnitudes)
                kept = indices.union(self.record_holders.tolist())
                ranges = {i: x for i, x in (ranges | {index: magnitudes}).items() if i in kept}
            on_progress((index + 1) / len(store))
        for node, abs_max in zip(self.columns, self.maxima.tolist(), strict=True):
            node.meta[OBSERVED_ABS_MAX] = max(abs_max, node.meta.get(OBSERVED_ABS_MAX, 0.0))
        return ranges

    def find_extremes(self, fit_maxima: Tensor) -> list[int]:
        """Return the batches that exceed `fit_maxima` most, in descending order."""
        ratios = self.maxima / fit_maxima.clamp(min=1e-30)
        columns = ratios.argsort(descending=True, stable=True)[
            : int((ratios > _EXTREME_RATIO).sum())
        ]
        return list(dict.fromkeys(self.record_holders[columns].tolist()))[:MAX_EXTREME_COUNT]

    def is_outlier(self, magnitudes: Tensor, medians: Tensor) -> bool:
        is_large = (magnitudes > _OUTLIER_RATIO * medians) & (medians > 0)
        return bool(is_large[: self.end_count].any())

    def _iterate_magnitudes(self, store: SampleStore) -> Iterator[tuple[int, Tensor]]:
        magnitudes = [0.0] * len(self.columns)

        def record_magnitude(node: Node, value: Argument) -> Argument:
            if node in self.columns:
                low, high = (
                    map(float, flatten_in_memory_order(value, value).aminmax())
                    if value.numel()
                    else (0.0, 0.0)
                )
                magnitudes[self.columns[node]] = max(-low, high)
            return value

        for index, sample in self.simulator.iterate_steps(store, range(len(store))):
            self.simulator.run(sample, record_magnitude)
            yield index, torch.tensor(magnitudes).nan_to_num(0, 0, 0)
