"""Measures converted graphs against the user's float model, on validation samples."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from edgequant_annotators.arguments import Argument

from ..data.samples import MAX_MEMORY_BYTES, SampleStore, count_bytes
from ..errors import EdgequantError
from ..graph.outputs import find_judged_tensors, get_dynamic_axes, get_selectors, is_data_dependent
from ..graph.provenance import get_provenance
from ..numerics.metrics import SqnrEstimate, estimate_sqnr
from ..numerics.output_metric import OutputMetric
from ..program.inputs import Sample
from .simulator import Simulator

HELD_OUT = "held-out samples"
# With this confidence, in standard errors, fresh inputs are within the tolerance of `min_sqnr`.
CONFIDENCE_DEVIATIONS = 2.0
SAMPLING_TOLERANCE_DB = 1.0

# An output's name, and the index of one of its judged tensors.
type TensorKey = tuple[str, int]
# The provenance name of a data-dependent op, and the index of one of its selectors.
type SelectorKey = tuple[str, int]


@dataclass(frozen=True)
class ValidationSet:
    """Samples that are judged with one offset and one partition of each output.

    Attributes:
        samples: The data.
        subsets: The indices of each subset that must be accurate by itself, by description.
        reference_indices: Further samples, whose float outputs only help to fit the metrics.
        outlier_indices: Samples that are too large to help with that.
    """

    samples: SampleStore
    subsets: Mapping[str, Sequence[int]]
    reference_indices: Sequence[int] = ()
    outlier_indices: Sequence[int] = ()


@dataclass(frozen=True)
class Measurement:
    """The SQNR of the worst part of one output on one subset."""

    output: str
    subset: str
    sqnr: float
    # The SQNR less the margin for sampling noise.
    lower_bound: float


@dataclass(frozen=True)
class Evaluation:
    measurements: Sequence[Measurement]

    @property
    def sqnr(self) -> dict[str, float]:
        """The lowest SQNR of each output, in dB."""
        by_output: dict[str, float] = {}
        for item in self.measurements:
            by_output[item.output] = min(item.sqnr, by_output.get(item.output, math.inf))
        return by_output

    @property
    def min_sqnr(self) -> float:
        return min(self.sqnr.values(), default=math.inf)

    @property
    def lower_bound(self) -> float:
        return min((item.lower_bound for item in self.measurements), default=math.inf)

    def describe_worst(self) -> str:
        worst = min(self.measurements, key=lambda item: item.sqnr)
        return f"the SQNR of '{worst.output}' is {worst.sqnr:.1f} dB on {worst.subset}"


@dataclass
class Observation:
    """The judged tensors of one run, and the decisions of its data-dependent ops."""

    tensors: dict[TensorKey, Tensor] = field(default_factory=dict)
    selectors: dict[SelectorKey, Tensor] = field(default_factory=dict)


class OutputRecorder:
    """Runs a graph and returns its judged tensors."""

    def __init__(self, module: GraphModule) -> None:
        self.simulator = Simulator(module)
        self.nodes: dict[TensorKey, Node] = {
            (name, index): node
            for name, nodes in find_judged_tensors(module.graph).items()
            for index, node in enumerate(nodes)
        }
        self._selector_keys: dict[Node, SelectorKey] = {
            selector: (get_provenance(op).name, index)
            for op in filter(is_data_dependent, module.graph.nodes)
            for index, selector in enumerate(get_selectors(op))
        }

    @torch.no_grad()
    def record_sample(self, sample: Sample, reference: Observation | None = None) -> Observation:
        """Run `sample`. With a `reference`, select the same elements as it did, so shapes agree."""
        observation, watched = Observation(), dict.fromkeys(self.nodes.values(), torch.empty(0))

        def record_value(node: Node, value: Argument) -> Argument:
            if node in watched:
                watched[node] = value
            if key := self._selector_keys.get(node):
                value = reference.selectors.get(key, value) if reference else value
                observation.selectors[key] = value
            return value

        self.simulator.run(sample, record_value)
        observation.tensors = {key: watched[node].clone() for key, node in self.nodes.items()}
        return observation


class Evaluator:
    """Compares graphs with `reference`, the float model, on `validation_sets`."""

    def __init__(self, reference: GraphModule, validation_sets: Sequence[ValidationSet]) -> None:
        recorder = OutputRecorder(reference)
        self._baselines = [_Baseline(recorder, data) for data in validation_sets]

    @property
    def metrics(self) -> Mapping[TensorKey, OutputMetric]:
        """The metric of each judged tensor on the first validation set."""
        return self._baselines[0].metrics

    def evaluate_module(self, module: GraphModule) -> Evaluation:
        """Measure every output of `module` on every subset. Its state is left as it was."""
        recorder = OutputRecorder(module)
        return Evaluation(
            [x for baseline in self._baselines for x in baseline.measure_module(recorder)]
        )


class _Baseline:
    """The float model's results on one validation set."""

    def __init__(self, recorder: OutputRecorder, data: ValidationSet) -> None:
        self.data = data
        scored_indices = {index for indices in data.subsets.values() for index in indices}
        self.expected: dict[int, Observation] = {}
        references: list[Observation] = []
        extra_bytes = 0
        steps = recorder.simulator.iterate_steps(
            data.samples, {*scored_indices, *data.reference_indices}
        )
        for index, sample in steps:
            observation = recorder.record_sample(sample)
            for (name, _), tensor in observation.tensors.items():
                check_no_nan(name, tensor)
            if index in scored_indices:
                self.expected[index] = observation
            else:
                extra_bytes += count_bytes(observation.tensors.values())
            is_kept = index in scored_indices or extra_bytes <= MAX_MEMORY_BYTES // 4
            if is_kept and index not in data.outlier_indices:
                references.append(observation)
        self.metrics = {
            key: OutputMetric([x.tensors[key] for x in references], get_dynamic_axes(node))
            for key, node in recorder.nodes.items()
        }

    def measure_module(self, recorder: OutputRecorder) -> Iterator[Measurement]:
        energies: dict[TensorKey, dict[int, Tensor]] = defaultdict(dict)
        for index, sample in recorder.simulator.iterate_steps(self.data.samples, self.expected):
            expected = self.expected[index]
            actual = recorder.record_sample(sample, expected).tensors
            for key, metric in self.metrics.items():
                # A missing output is a failure. A rewrite may merge the further operands.
                if key in actual or key[1] == 0:
                    value = actual.get(key, torch.empty(0))
                    energies[key][index] = metric.measure(expected.tensors[key], value)
        for (name, _), by_index in energies.items():
            for subset, indices in self.data.subsets.items():
                estimates = estimate_parts([by_index[index] for index in indices])
                sqnr = min(estimate.sqnr for estimate in estimates)
                lower_bound = min(map(_subtract_margin, estimates)) if subset == HELD_OUT else sqnr
                yield Measurement(name, subset, sqnr, lower_bound)


def estimate_parts(energies: Sequence[Tensor]) -> list[SqnrEstimate]:
    """Return the SQNR of each part, from the result of `OutputMetric.measure` on each sample."""
    parts = torch.stack(list(energies)).unbind(1)
    return [estimate_sqnr(part[:, 0], part[:, 1], float(part[:, 2].sum())) for part in parts]


def _subtract_margin(estimate: SqnrEstimate) -> float:
    margin = CONFIDENCE_DEVIATIONS * estimate.standard_error - SAMPLING_TOLERANCE_DB
    return estimate.sqnr - max(margin, 0.0)


def check_no_nan(name: str, output: Tensor) -> None:
    """Raise an `EdgequantError` if an output of the float model contains NaN."""
    if output.sum().isnan() and output.isnan().any():
        raise EdgequantError(f"The float model gives NaN in {name} on the calibration data.")
