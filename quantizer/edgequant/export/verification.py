"""Checks a lowered program against the float model, on samples that `quantize` held out."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor
from torch.fx import GraphModule

from ..data.samples import clone_sample, count_bytes
from ..errors import EdgequantError
from ..evaluation.evaluator import CONFIDENCE_DEVIATIONS, HELD_OUT, ValidationSet, estimate_parts
from ..evaluation.simulator import QuantizedModule, Simulator
from ..graph.buffers import get_mutable_buffers, preserve_buffers
from ..graph.causal_attention import find_causal_attention
from ..graph.layers import count_multiply_adds
from ..graph.nodes import get_outputs, is_float, is_tensor
from ..graph.outputs import get_dynamic_axes, has_data_dependent_shape
from ..numerics.output_metric import OutputMetric
from ..program.inputs import Sample

_MIN_SAMPLE_COUNT, _MAX_SAMPLE_COUNT = 2, 16
# Reference models are slow, so a large model is verified on fewer samples.
_MULTIPLY_ADD_BUDGET = 10**9
_MAX_BYTES = 2**26
_DECODING_STEP_LENGTHS = (3, 1, 1, 1, 9, 1)
# The program may be this much less accurate than its simulation, beyond the sampling noise.
MAX_SQNR_DROP_DB = 3.0
# Differences above this SQNR are harmless.
_SUFFICIENT_SQNR_DB = 45.0

# A function from flat inputs to flat outputs, which keeps a stateful model's state between calls.
type Runner = Callable[..., Sequence[object]]


@dataclass(frozen=True)
class VerificationCase:
    """Samples with the float model's flat outputs.

    Attributes:
        description: What the samples are, for an error message.
        samples: The flat inputs, on the CPU.
        expected: The flat outputs of each sample.
        is_sequence: Whether the samples are consecutive steps. Otherwise each has a fresh state.
    """

    description: str
    samples: list[Sample]
    expected: list[Sample]
    is_sequence: bool


@torch.no_grad()
def create_verification_cases(
    reference: GraphModule, validation_sets: Sequence[ValidationSet]
) -> list[VerificationCase]:
    """Keep a few held-out samples, and a few at each extreme of the dynamic sizes."""
    if find_causal_attention(reference.graph):
        return [_create_decoding_case(reference, validation_sets[0])]
    multiply_adds = sum(map(count_multiply_adds, reference.graph.nodes))
    count = min(
        max(_MULTIPLY_ADD_BUDGET // max(multiply_adds, 1), _MIN_SAMPLE_COUNT), _MAX_SAMPLE_COUNT
    )
    simulator, cases = Simulator(reference), []
    for data in validation_sets:
        description, indices = next(iter(data.subsets.items()))
        is_sequence = description == HELD_OUT and bool(get_mutable_buffers(reference))
        if is_sequence:
            indices = max(data.samples.sequences, key=len)
        case = VerificationCase(description, [], [], is_sequence)
        indices = indices[: count if description == HELD_OUT else _MIN_SAMPLE_COUNT]
        for _, sample in simulator.iterate_steps(data.samples, indices):
            if (
                count_bytes(x for values in (*case.samples, *case.expected) for x in values)
                > _MAX_BYTES
            ):
                break
            case.samples.append(_move_sample(sample, torch.device("cpu")))
            case.expected.append(_move_sample(simulator.run(sample), torch.device("cpu")))
        cases.append(case)
    return cases


def _create_decoding_case(reference: GraphModule, data: ValidationSet) -> VerificationCase:
    """Feed a held-out text in steps. The float model scores it whole, without a cache."""
    tokens, position, *others = sample = data.samples[data.subsets[HELD_OUT][0]]
    assert isinstance(tokens, Tensor)
    assert isinstance(position, Tensor)
    logits, *_ = Simulator(reference).run(clone_sample(sample))
    case, start = VerificationCase("a prompt and its decoding steps", [], [], True), 0
    for length in _DECODING_STEP_LENGTHS:
        end = min(start + length, tokens.shape[1])
        if start < end:
            case.samples.append([tokens[:, start:end].clone(), position + start, *others])
            case.expected.append([logits[end - 1 : end].clone()])
        start = end
    return case


def verify_program(
    create_runner: Callable[[], Runner],
    module: GraphModule,
    cases: Sequence[VerificationCase],
    sqnr: Mapping[str, float],
) -> None:
    """Raise an `EdgequantError` if the program fails, or is clearly less accurate than reported.

    Args:
        create_runner: Loads the program, in its initial state.
        module: The converted graph. Its simulation on the same samples is the standard.
        cases: The samples.
        sqnr: The reported SQNR of each output.
    """
    module = QuantizedModule.from_module(module)
    for case in cases:
        simulated, actual = (
            list(_simulate_case(module, case)),
            list(_run_case(create_runner, module, case)),
        )
        for index, node in enumerate(get_outputs(module.graph)):
            if not is_tensor(node):
                continue
            name = f"output {index}"
            columns = (_get_column(x, index) for x in (case.expected, simulated, actual))
            triples = list(zip(*columns, strict=True))
            if has_data_dependent_shape(node):  # rounding may select other elements
                triples = [x for x in triples if len({value.shape for value in x}) == 1]
            if problem := _compare_output(
                triples, get_dynamic_axes(node), sqnr.get(name, _SUFFICIENT_SQNR_DB)
            ):
                raise EdgequantError(
                    f"On {case.description}, '{name}' of the lowered program {problem}."
                )


def measure_sqnr(module: GraphModule, cases: Sequence[VerificationCase]) -> dict[str, float]:
    """Return the lowest SQNR of each float output of a converted graph on `cases`."""
    module, sqnr = QuantizedModule.from_module(module), dict[str, float]()
    for case in cases:
        simulated = list(_simulate_case(module, case))
        for index, node in enumerate(get_outputs(module.graph)):
            if is_tensor(node) and is_float(node) and not has_data_dependent_shape(node):
                expected, actual = (_get_column(x, index) for x in (case.expected, simulated))
                metric = OutputMetric(expected, get_dynamic_axes(node))
                parts = estimate_parts(list(map(metric.measure, expected, actual, strict=True)))
                name = f"output {index}"
                sqnr[name] = min(sqnr.get(name, math.inf), *(part.sqnr for part in parts))
    return sqnr


def _get_column(outputs: Sequence[Sample], index: int) -> list[Tensor]:
    """Return one tensor output of each sample."""
    return [cast(Tensor, sample[index]) for sample in outputs]


def _compare_output(
    triples: Sequence[Sequence[Tensor]], dynamic_axes: list[int], reported_sqnr: float
) -> str | None:
    """Return what is wrong, given the float, simulated and actual value for each sample."""
    for expected, _, actual in triples:
        if expected.shape != actual.shape:
            return f"has the shape {list(actual.shape)}, not {list(expected.shape)}"
    if not any(expected.numel() for expected, _, _ in triples):
        return None
    if not triples[0][0].is_floating_point():
        errors = [sum(int((x[0] != x[i]).sum()) for x in triples) for i in (1, 2)]
        count = sum(expected.numel() for expected, _, _ in triples)
        is_wrong = errors[1] > 2 * errors[0] + 0.1 * count + 2
        return (
            f"differs from float in {errors[1]} of {count} values; the simulation in {errors[0]}"
            if is_wrong
            else None
        )
    metric = OutputMetric([expected for expected, _, _ in triples], dynamic_axes)
    estimates = (estimate_parts([metric.measure(x[0], x[i]) for x in triples]) for i in (1, 2))
    for standard, measured in zip(*estimates, strict=True):
        margin = MAX_SQNR_DROP_DB + CONFIDENCE_DEVIATIONS * max(
            standard.standard_error, measured.standard_error
        )
        if not measured.sqnr >= min(standard.sqnr, reported_sqnr, _SUFFICIENT_SQNR_DB) - margin:
            simulation = f"the simulation has {standard.sqnr:.1f} dB"
            return f"has an SQNR of {measured.sqnr:.1f} dB, where {simulation}"
    return None


@torch.no_grad()
def _simulate_case(module: GraphModule, case: VerificationCase) -> Iterator[Sample]:
    simulator = Simulator(module)
    device = next((x.device for x in module.state_dict().values()), torch.device("cpu"))
    for sequence in [case.samples] if case.is_sequence else [[x] for x in case.samples]:
        with preserve_buffers(module):
            for sample in sequence:
                yield _move_sample(simulator.run(_move_sample(sample, device)), torch.device("cpu"))


def _run_case(
    create_runner: Callable[[], Runner], module: GraphModule, case: VerificationCase
) -> Iterator[Sample]:
    is_stateful, output_count = bool(get_mutable_buffers(module)), len(get_outputs(module.graph))
    run = create_runner()
    for index, sample in enumerate(case.samples):
        if index and is_stateful and not case.is_sequence:
            run = create_runner()
        try:
            outputs = run(*clone_sample(sample))
        except RuntimeError as error:
            shapes = [list(x.shape) for x in sample if isinstance(x, Tensor)]
            raise EdgequantError(
                f"On {case.description} (shapes {shapes}), the lowered program fails: {error}"
            ) from error
        # A program returns the inputs that it mutates first.
        yield clone_sample(outputs[len(outputs) - output_count :])


def _move_sample(sample: Sequence[object], device: torch.device) -> Sample:
    return [x.detach().to(device, copy=True) if isinstance(x, Tensor) else x for x in sample]
