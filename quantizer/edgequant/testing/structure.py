"""Checks of the quantize and dequantize nodes of a converted graph, and of its lowering."""

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node

from edgequant_annotators import Activation, Annotator, Bias, SameAs, Weight
from edgequant_annotators.arguments import get_arguments

from ..backend.limits import Limits, get_rescale_constraints
from ..backend.target import Target
from ..graph import qdq
from ..graph.nodes import (
    NODE_CONFIG,
    get_constant,
    get_results,
    get_sole_user,
    is_float,
    is_op,
    source,
)
from ..scheme import Format, Scheme

# In `meta["custom"]`, the only metadata that survives export and lowering.
_INTEGER_MARK = "edgequant_is_integer_op"


def check_structure(module: GraphModule, target: Target) -> None:
    """Check every Q/DQ pair, and the schemes, shared scales and limits of each integer op."""
    for node in module.graph.nodes:
        if is_op(node, qdq.DEQUANTIZE) and is_op(source(node), qdq.QUANTIZE):
            _check_qdq_pair(node, target)
        config = node.meta.get(NODE_CONFIG)
        if config and config.is_static and not config.is_fused:
            _check_operands(node, config.annotator, config.format, target.limits)
            _check_shared_scales(node, config.annotator)
            _check_limits(node, target.limits)


def mark_integer_ops(module: GraphModule) -> None:
    """Mark the quantized ops for `check_delegation`."""
    for node in module.graph.nodes:
        config = node.meta.get(NODE_CONFIG)
        if config and config.format:
            node.meta["custom"] = node.meta.get("custom", {}) | {_INTEGER_MARK: True}


def check_delegation(lowered: ExportedProgram) -> None:
    """Check that no marked op is left to a portable float kernel, outside the delegates.

    A view needs no kernel, and partitioners refuse to make a delegate of one alone.
    """
    for node in lowered.graph.nodes:
        is_portable = getattr(node.target, "namespace", None) == "aten"
        is_view = is_portable and node.target.__name__ == "aten.view_copy.default"
        if is_portable and not is_view and node.meta.get("custom", {}).get(_INTEGER_MARK):
            assert not any(map(is_float, node.all_input_nodes)), (
                f"{node.target.__name__} is quantized but not delegated: it runs in float."
            )


def _check_qdq_pair(dequantize: Node, target: Target) -> None:
    """A runtime keeps one scale for each tensor, and takes only the schemes of its formats."""
    written, read = qdq.Grid.of(source(dequantize)), qdq.Grid.of(dequantize)
    assert written == read, f"A tensor is quantized to {written} but read as {read}."
    faults = [_find_scheme_fault(dequantize, format.activation) for format in target.formats]
    assert None in faults, f"{dequantize} fits no activation scheme of the target: {faults[0]}."


def _check_operands(node: Node, annotator: Annotator, format: Format, limits: Limits) -> None:
    role_by_operand = {value: role for _, role, value in annotator.bind_roles(node)}
    for operand in filter(is_float, node.all_input_nodes):
        role, is_quantized = role_by_operand.get(operand), is_op(operand, *qdq.ANY_DEQUANTIZE)
        assert role, f"{node.target} has a float operand that its annotator gives no role."
        if isinstance(role, Bias):
            assert is_quantized == limits.integer_bias, f"The bias of {node} has the wrong dtype."
            continue
        assert is_quantized, f"{node.target} reads '{operand}' in float."
        scheme = format.weight if isinstance(role, Weight) else format.activation
        fault = _find_scheme_fault(operand, scheme)
        assert fault is None, f"{node.target} reads '{operand}' in another scheme: {fault}."


def _find_scheme_fault(dequantize: Node, scheme: Scheme) -> str | None:
    arguments, scales = get_arguments(dequantize), _get_scales(dequantize)
    storage = (arguments["dtype"], arguments["quant_min"], arguments["quant_max"])
    if storage != (scheme.dtype, scheme.low, scheme.high):
        return f"{storage} is not {scheme}"
    dtype_info = torch.iinfo(scheme.dtype)
    if not dtype_info.min <= scheme.low < scheme.high <= dtype_info.max:
        return f"{scheme} overflows its dtype"
    if not (scales.isfinite() & (scales > 0)).all():
        return f"the scales {scales} are not positive and finite"
    if scheme.power_of_two and not (scales.frexp().mantissa == 0.5).all():
        return f"the scales {scales} are not powers of two"
    if scheme.symmetric and scheme.dtype.is_signed and arguments.get("zero_point"):
        return f"the zero point is {arguments['zero_point']} in a symmetric scheme"
    return None


def _check_shared_scales(node: Node, annotator: Annotator) -> None:
    grids_by_group: dict[str, set[qdq.Grid]] = {}
    for name, role, value in annotator.bind_roles(node):
        if isinstance(role, Activation | SameAs):
            group = role.operand if isinstance(role, SameAs) else name
            grids_by_group.setdefault(group, set()).add(qdq.Grid.of(value))
    if isinstance(annotator.output, SameAs):
        grids_by_group[annotator.output.operand].update(_get_output_grids(node))
    for name, grids in grids_by_group.items():
        assert len(grids) == 1, f"{node.target} has several scales for '{name}': {grids}."


def _check_limits(node: Node, limits: Limits) -> None:
    arguments = get_arguments(node)
    for constraint in get_rescale_constraints(node, limits):
        scales = {name: float(_get_scales(arguments[name]).max()) for name in constraint.operands}
        for grid in _get_output_grids(node):
            ratio = constraint.compute_ratio(scales, grid.scale)
            assert constraint.is_satisfied(scales, grid.scale), (
                f"{node.target} rescales by {ratio:g}, outside {constraint.bounds}."
            )


def _get_output_grids(node: Node) -> list[qdq.Grid]:
    users = (get_sole_user(result) for result in get_results(node))
    return [qdq.Grid.of(user) for user in users if user and is_op(user, qdq.QUANTIZE)]


def _get_scales(dequantize: Node) -> Tensor:
    scales = get_constant(dequantize.args[1])
    return torch.tensor(dequantize.args[1], dtype=torch.float64) if scales is None else scales
