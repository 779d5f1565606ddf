"""Collects tensor statistics with a forward and a backward pass for each sample."""

import logging
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from edgequant_annotators.arguments import Argument
from edgequant_annotators.eligibility import MAX_SCALAR

from ..data.samples import clone_sample
from ..evaluation.evaluator import OutputRecorder, TensorKey
from ..graph.buffers import preserve_buffers, restore_buffers
from ..graph.nodes import IS_MUTATED
from ..numerics.logits import DivergenceMetric
from ..numerics.output_metric import OutputMetric
from ..program.inputs import Sample
from .tensor_statistics import Statistic, TensorStatistics

logger = logging.getLogger("edgequant.statistics")

# PyTorch has no exception types for these, and other errors must not be taken for them.
_NO_GRADIENT_MESSAGE = re.compile(
    "derivative for .* is not implemented|no autograd formula|modified by an inplace operation"
    "|not implemented for"
)


@dataclass(frozen=True)
class FitSample:
    """The inputs of one call, and the mutable buffers before it. None means the initial state."""

    inputs: Sample
    buffers: Mapping[str, Tensor] = field(default_factory=dict)


@dataclass(frozen=True)
class StatisticsCollector:
    """Collects statistics on `samples`, with sensitivities under `metrics`."""

    samples: Sequence[FitSample]
    metrics: Mapping[TensorKey, OutputMetric | DivergenceMetric]

    def collect_statistics(
        self,
        module: GraphModule,
        requests: Mapping[Node, Statistic],
        channel_axes: Mapping[Node, int],
        on_progress: Callable[[float], object],
    ) -> dict[Node, TensorStatistics]:
        """Return the requested statistics of some float tensors of `module`.

        A tensor's statistics do not depend on which other tensors are collected with it.
        """
        statistics = {node: TensorStatistics() for node in requests}
        if not statistics:
            return {}
        recorder = OutputRecorder(module)
        with preserve_buffers(module) as initial_state:
            for index, sample in enumerate(self.samples):
                restore_buffers(module, sample.buffers or initial_state)
                values, gradients = self._compute_gradients(recorder, requests, index)
                for (node, value), gradient in zip(values.items(), gradients, strict=True):
                    value = value.detach().float()
                    if not value.sum().isfinite():
                        value = value.nan_to_num(0, 0, 0)
                    gradient = self._sanitize_gradient(gradient, value, index)
                    statistics[node].add_sample(
                        node, value, gradient, channel_axes.get(node), requests[node]
                    )
                on_progress((index + 1) / len(self.samples))
        return statistics

    @torch.enable_grad()
    def _compute_gradients(
        self, recorder: OutputRecorder, tensors: Mapping[Node, object], index: int
    ) -> tuple[dict[Node, Tensor], Sequence[Tensor | None]]:
        values: dict[Node, Tensor] = {}
        outputs: dict[Node, Tensor] = {}
        output_nodes = set(recorder.nodes.values())

        def record_value(node: Node, value: Argument) -> Argument:
            if node in tensors:
                # A view of its own keeps this tensor's gradient apart from its operand's.
                value = (
                    value.view_as(value) if value.requires_grad else value.detach().requires_grad_()
                )
                values[node] = value
            if node in output_nodes:
                outputs[node] = value
            return value

        has_mutations = any(
            IS_MUTATED in node.meta for node in recorder.simulator.module.graph.nodes
        )
        with (
            torch.autograd.graph.allow_mutation_on_saved_tensors()
            if has_mutations
            else nullcontext()
        ):
            recorder.simulator.run(clone_sample(self.samples[index].inputs), record_value)
            roots = {
                key: outputs[node]
                for key, node in recorder.nodes.items()
                if key in self.metrics and outputs[node].requires_grad
            }
            return values, self._backpropagate(roots, list(values.values()), index)

    def _backpropagate(
        self, outputs: Mapping[TensorKey, Tensor], inputs: list[Tensor], index: int
    ) -> Sequence[Tensor | None]:
        if not outputs:
            return [None] * len(inputs)
        generator = torch.Generator().manual_seed(index)
        directions = []
        for key, output in outputs.items():
            signs = _sample_signs(output, generator)
            direction = self.metrics[key].scale_direction(output.detach(), signs)
            directions.append(direction.mul_(len(self.samples) ** -0.5).to(output.dtype))
        try:
            return torch.autograd.grad(
                list(outputs.values()), inputs, directions, allow_unused=True
            )
        except RuntimeError as error:
            if not _NO_GRADIENT_MESSAGE.search(str(error)):
                raise
            if index == 0:
                logger.warning("The model has no gradient, so sensitivities are uniform: %s", error)
            return [None] * len(inputs)

    def _sanitize_gradient(self, gradient: Tensor | None, value: Tensor, index: int) -> Tensor:
        if gradient is None:  # assume that its relative error reaches the outputs unchanged
            signs = _sample_signs(value, torch.Generator().manual_seed(index))
            return signs.div(value.norm().clamp(min=1e-15) * len(self.samples) ** 0.5)
        gradient = gradient.float()
        # A tensor that builds a mask has a gradient as large as the mask, but is never quantized.
        if not gradient.norm() < MAX_SCALAR:
            gradient = gradient.where(gradient.abs() < MAX_SCALAR, 0)
        return gradient


def _sample_signs(like: Tensor, generator: torch.Generator) -> Tensor:
    bits = torch.randint(2, like.shape, generator=generator, dtype=torch.int8)
    return (2 * bits - 1).to(like.device)
