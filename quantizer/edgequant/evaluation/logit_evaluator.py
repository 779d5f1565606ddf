"""Measures a language model by its next-token distributions."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch.fx import Graph, GraphModule, Node

from edgequant_annotators.arguments import get_arguments, get_shape

from ..graph.causal_attention import find_causal_attention
from ..graph.nodes import are_sizes_equal, get_outputs, is_float, is_op, is_tensor, source
from ..numerics.logits import DivergenceMetric, LogitScores, compare_logits, summarize_logits
from ..numerics.metrics import to_decibels
from .evaluator import HELD_OUT, Evaluation, Measurement, TensorKey, ValidationSet
from .simulator import Simulator


@dataclass(frozen=True)
class LogitOutput:
    """An output with next-token logits.

    Attributes:
        index: Its index among the flat outputs.
        token_input_index: That of the tokens among the inputs, if there are logits for each token.
    """

    index: int
    token_input_index: int | None


def find_logit_output(graph: Graph) -> LogitOutput | None:
    """Return the first output with one value for each row of an embedding of the inputs."""
    if find_causal_attention(graph):
        return LogitOutput(0, 0)
    inputs = list(graph.find_nodes(op="placeholder"))
    for embedding in (node for node in graph.nodes if is_op(node, torch.ops.aten.embedding)):
        arguments = get_arguments(embedding)
        tokens: Node = arguments["indices"]
        while is_op(tokens, torch.ops.aten.view, torch.ops.aten.reshape):
            tokens = source(tokens)
        vocabulary_size = get_shape(arguments["weight"])[:1]
        # An embedding of the same width could be mistaken for logits.
        if tokens not in inputs or get_shape(arguments["weight"])[1:] == vocabulary_size:
            continue
        for index, output in enumerate(get_outputs(graph)):
            shape = get_shape(output) if is_tensor(output) and is_float(output) else ()
            if are_sizes_equal(shape[-1:], vocabulary_size):
                has_all = len(shape) > 2 and are_sizes_equal(shape[:-1], get_shape(tokens))
                return LogitOutput(index, inputs.index(tokens) if has_all else None)
    return None


@dataclass(frozen=True)
class LogitEvaluation(Evaluation):
    """An evaluation whose noise ratio, which the search minimizes, is the KL divergence."""

    output: str
    scores: LogitScores

    @property
    def sqnr(self) -> dict[str, float]:
        return {self.output: self.scores.sqnr}

    @property
    def min_sqnr(self) -> float:
        return self.lower_bound

    def describe_worst(self) -> str:
        return f"the KL divergence is {self.scores.kl_divergence:.3g} on {HELD_OUT}"


class LogitEvaluator:
    """Compares the logits of graphs with those of `reference`, on held-out samples."""

    def __init__(self, reference: GraphModule, data: ValidationSet, output: LogitOutput) -> None:
        self._reference, self._data, self._output = Simulator(reference), data, output
        self._name = f"output {output.index}"
        self.metrics: Mapping[TensorKey, DivergenceMetric] = {(self._name, 0): DivergenceMetric()}

    @torch.no_grad()
    def evaluate_module(self, module: GraphModule) -> LogitEvaluation:
        """Measure `module`. The float logits are too large to keep, so they are computed again."""
        simulators: Sequence[Simulator] = (self._reference, Simulator(module))
        indices, token_index = self._data.subsets[HELD_OUT], self._output.token_input_index
        steps = [simulator.iterate_steps(self._data.samples, indices) for simulator in simulators]
        terms = []
        for (_, float_sample), (_, sample) in zip(*steps, strict=True):
            expected = simulators[0].run(float_sample)[self._output.index]
            actual = simulators[1].run(sample)[self._output.index]
            tokens = None if token_index is None else sample[token_index]
            assert tokens is None or isinstance(tokens, torch.Tensor)
            terms.append(compare_logits(expected, actual, tokens))
        scores = summarize_logits(terms)
        level = to_decibels(1.0, scores.kl_divergence)
        return LogitEvaluation(
            [Measurement(self._name, HELD_OUT, level, level)], self._name, scores
        )


def score_logits(
    reference: GraphModule, module: GraphModule, evaluation: Evaluation, data: ValidationSet
) -> LogitScores | None:
    """Return the scores of a language model, which its `evaluation` may hold already."""
    if isinstance(evaluation, LogitEvaluation):
        return evaluation.scores
    if output := find_logit_output(reference.graph):
        return LogitEvaluator(reference, data, output).evaluate_module(module).scores
    return None
