"""One op of a target, quantized and checked."""

import inspect
import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import pytest
import torch
from torch import Tensor, nn
from torch.fx import GraphModule
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

from edgequant_annotators import Annotator

from ..backend.target import Target
from ..config.recipe import Recipe, Rule
from ..errors import EdgequantError, format_cause_chain
from ..graph.nodes import is_float
from ..graph.provenance import get_provenance
from ..numerics.metrics import compute_sqnr
from ..planning.config import Plan
from ..pt2e.quantizer import Quantizer
from ..utils.upstream import pytree
from . import structure
from .examples import SHAPE, Example

# Rounding to 8 bits leaves about 40 dB, and to 4 bits about 20.
MIN_SQNR_DB = 24.0
MIN_4_BIT_SQNR_DB = 12.0
# These ops are discontinuous, so a small input error can cause a large output error.
_DISCONTINUOUS_OPS = ("aten.ceil", "aten.floor", "aten.round")
MIN_AGREEMENT = 0.85
AGREEMENT_TOLERANCE = 0.1
# The magnitudes of the inputs differ, so that scales agree only where they are shared.
INPUT_MAGNITUDES = (1.0, 3.0)
EXTREME_INPUT_MAGNITUDES = (1e-6, 1e4)
# Not a power of two, and `fuse` folds it into the scales before it.
FOLDED_SCALAR = 0.3


class _ExampleModel(nn.Module):
    def __init__(self, example: Example) -> None:
        super().__init__()
        self.example = example

    def forward(self, *inputs: Tensor) -> object:
        return self.example(*inputs)


class _ScaledExampleModel(_ExampleModel):
    """The example, a nonlinearity that keeps the scalar out of the float weights, and a scalar."""

    def forward(self, *inputs: Tensor) -> object:
        return pytree.tree_map_only(
            Tensor, lambda x: x.relu() * FOLDED_SCALAR, self.example(*inputs)
        )


@dataclass(frozen=True)
class Case:
    """One op in one preset.

    Attributes:
        target: The target under test.
        annotator: The target's annotator of the op.
        op: The op's name, such as `aten.add`.
        preset: The name of the format.
        example: A function that calls the op, or `None` if the kit has none.
    """

    target: Target
    annotator: Annotator
    op: str
    preset: str
    example: Example | None

    def __str__(self) -> str:
        return f"{self.op}-{self.preset}"

    def check(self) -> None:
        """Raise `AssertionError` if the target mishandles the op.

        The test is skipped if one of the target's conditions excludes the example.
        """
        assert self.example, f"The kit cannot call {self.op}: pass it in `examples`."
        try:
            self._check_example(self.example)
        except EdgequantError as error:
            raise AssertionError(f"{self.op} cannot be quantized: {error}") from error

    def _check_example(self, example: Example) -> None:
        model = _ExampleModel(example)
        inputs = _create_inputs(example, INPUT_MAGNITUDES)
        self._check_eligibility(model, inputs)
        self._check_results(model, self._quantize_and_check(model, inputs), inputs)
        if self.annotator.has_weight or len(inputs) > 1:
            self._quantize_and_check(model, _create_inputs(example, EXTREME_INPUT_MAGNITUDES))
        if self.annotator.has_weight:
            self._quantize_and_check(_ScaledExampleModel(example), inputs)

    @property
    def _quantizer(self) -> Quantizer:
        # A rule that names nodes overrides the target's advice.
        return Quantizer(self.target, Recipe(Rule(self.preset, node="*")), min_sqnr=None)

    def _export_graph(self, model: nn.Module, inputs: Sequence[Tensor]) -> GraphModule:
        model(*inputs)  # Creates the example's constants outside the trace.
        return self._quantizer.preprocess(torch.export.export(model, tuple(inputs)))

    def _create_plan(self, model: nn.Module, inputs: Sequence[Tensor]) -> Plan:
        graph = self._quantizer.transform_for_annotation(self._export_graph(model, inputs))
        return self._quantizer.plan(graph)

    def _quantize_and_check(self, model: nn.Module, inputs: Sequence[Tensor]) -> GraphModule:
        """Return the fused module, whose structure is checked before and after `fuse`."""
        prepared = prepare_pt2e(self._export_graph(model, inputs), self._quantizer)
        prepared(*inputs)
        module = convert_pt2e(prepared)
        structure.check_structure(module, self.target)
        structure.mark_integer_ops(module)
        module = self._quantizer.fuse(module)
        structure.check_structure(module, self.target)
        return module

    def _check_eligibility(self, model: nn.Module, inputs: Sequence[Tensor]) -> None:
        """The op is quantized on floats, unless the target says why not, and never on integers."""
        short_name = self.op.removeprefix("aten.")
        plan = self._create_plan(model, inputs)
        configs = [config for node, config in plan.items() if get_provenance(node).op == short_name]
        if configs and not any(config.format for config in configs):
            reason = configs[0].reason
            if reason in self._get_declared_reasons():
                pytest.skip(f"The example does not suit {self.target.name}: {reason}.")
            raise AssertionError(f"{self.op} stays float: {reason}.")
        integer_inputs = [value.long() for value in inputs]
        try:
            model(*integer_inputs)
        except RuntimeError, TypeError:
            return  # The op takes no integers.
        for node, config in self._create_plan(model, integer_inputs).items():
            if config.is_static:
                assert any(map(is_float, node.all_input_nodes)), f"{node} quantizes integers."

    def _get_declared_reasons(self) -> set[str]:
        conditions = [*self.target.conditions, *self.annotator.conditions]
        for format in self.target.formats:
            conditions += [*format.requires, *format.requires_of_all]
        return {condition.reason for condition in conditions}

    def _check_results(
        self, model: nn.Module, module: GraphModule, inputs: Sequence[Tensor]
    ) -> None:
        expected = pytree.tree_leaves(model(*inputs))
        self._compare_outputs("In PyTorch", expected, pytree.tree_leaves(module(*inputs)))
        if self.target.runner:
            try:
                actual = self.target.runner(torch.export.export(module, tuple(inputs)))(*inputs)
            except Exception as error:
                cause = format_cause_chain(error)
                raise AssertionError(f"The target's runner fails on {self.op}: {cause}") from error
            self._compare_outputs("On the target's runner", expected, pytree.tree_leaves(actual))
        if self.target.lower:
            lowered = self.target.lower(torch.export.export(module, tuple(inputs)))
            structure.check_delegation(lowered.exported_program())

    def _compare_outputs(self, context: str, expected: list[Tensor], actual: list[Tensor]) -> None:
        expected_types = [(x.shape, x.dtype) for x in expected]
        actual_types = [(x.shape, x.dtype) for x in actual]
        assert actual_types == expected_types, (
            f"{context}, {self.op} gives {actual_types}, not {expected_types}."
        )
        reference = torch.cat([x.flatten() for x in expected])
        result = torch.cat([x.flatten() for x in actual])
        if self.op in _DISCONTINUOUS_OPS or not reference.is_floating_point():
            error = result.double() - reference.double()
            agreement = float((error.abs() < AGREEMENT_TOLERANCE).float().mean())
            assert agreement >= MIN_AGREEMENT, (
                f"{context}, only {agreement:.0%} of the results of {self.op} are correct."
            )
            return
        weight_bits = self.target.presets[self.preset].weight.bits
        minimum = (
            MIN_4_BIT_SQNR_DB if self.annotator.has_weight and weight_bits < 8 else MIN_SQNR_DB
        )
        sqnr = compute_sqnr(reference, result)
        assert sqnr >= minimum, f"{context}, {self.op} has {sqnr:.1f} dB SQNR, below {minimum:g}."


def _create_inputs(example: Example, magnitudes: Sequence[float]) -> list[Tensor]:
    generator = torch.Generator().manual_seed(0)
    inputs = []
    for name, magnitude in zip(inspect.signature(example).parameters, itertools.cycle(magnitudes)):
        if name == "indices":
            inputs.append(torch.randperm(8, generator=generator)[None])
        else:
            inputs.append((torch.rand(SHAPE, generator=generator) * 4 - 2) * magnitude)
    return inputs
