"""Merges dynamic linears that have the same input."""

from collections import defaultdict
from collections.abc import Hashable

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from edgequant_annotators.arguments import get_arguments, get_shape, has_static_shape

from ...graph import qdq
from ...graph.editor import Editor, replace_node
from ...graph.nodes import get_clamp_bounds, get_constant, get_dtype, is_op, source
from ...graph.provenance import get_external_tag
from ...passes.optimize.deduplication import group_sibling_layers

aten = torch.ops.aten

# A linear with fewer outputs than this fraction of its inputs is left alone. It may be a low-rank
# adapter, which must stay separable from the base weights.
MIN_OUTPUT_RATIO = 1 / 4
# Slicing an output costs about this fraction of quantizing an input value.
RELATIVE_SLICE_COST = 1 / 16


def merge_sibling_linears(module: GraphModule) -> None:
    """`linear(x, A), linear(x, B)` -> slices of `linear(x, cat(A, B))`, for a dynamic `x`.

    On aarch64, KleidiAI quantizes the input again for each linear, at about 7 instructions per
    value. Other CPUs share the quantized input, so there the slices would only add copies.
    """
    for x in module.graph.find_nodes(op="call_function", target=qdq.DYNAMIC_DEQUANTIZE):
        siblings_by_format: dict[Hashable, list[Node]] = defaultdict(list)
        for user in sorted(x.users):
            if (weight_format := _get_mergeable_format(user)) is not None:
                siblings_by_format[weight_format].append(user)
        for siblings in siblings_by_format.values():
            saved_values = (len(siblings) - 1) * get_shape(x)[-1]
            sliced_values = sum(get_shape(linear)[-1] for linear in siblings)
            if saved_values > RELATIVE_SLICE_COST * sliced_values:
                _merge_linears(siblings)
    group_sibling_layers(module)


def _get_mergeable_format(node: Node) -> Hashable:
    """Return what must be equal among merged linears, or `None` if `node` cannot be."""
    if not is_op(node, aten.linear) or not has_static_shape(node):  # slices must be delegated
        return None
    if any(map(get_clamp_bounds, node.users)):  # the activation would no longer be fused
        return None
    weight, bias = get_arguments(node)["weight"], get_arguments(node)["bias"]
    if not is_op(weight, qdq.CHANNEL_DEQUANTIZE, qdq.GROUP_DEQUANTIZE):
        return None
    output_size, input_size = get_shape(weight)
    constants = [*weight.all_input_nodes, *([bias] if bias else [])]
    if output_size < MIN_OUTPUT_RATIO * input_size or (bias and get_shape(bias) != (output_size,)):
        return None
    if any(get_constant(constant) is None for constant in constants):
        return None
    arguments = get_arguments(weight).values()
    settings = tuple(get_dtype(x) if isinstance(x, Node) else x for x in arguments)
    return weight.target, settings, get_external_tag(source(weight))


def _merge_linears(linears: list[Node]) -> None:
    editor = Editor(linears[0])
    weights = [get_arguments(linear)["weight"] for linear in linears]
    merged_constants = {}
    for name, value in get_arguments(weights[0]).items():
        if isinstance(value, Node):
            parts = [get_arguments(weight)[name] for weight in weights]
            merged_constants[name] = editor.constant(
                torch.cat(list(map(_get_value, parts))), *parts
            )
    biases, bias = [get_arguments(linear)["bias"] for linear in linears], None
    if any(biases):
        template = _get_value(next(filter(None, biases)))
        values = [
            _get_value(part) if part else template.new_zeros(get_shape(linear)[-1])
            for part, linear in zip(biases, linears, strict=True)
        ]
        bias = editor.constant(torch.cat(values), *biases)
    weight = editor.copy_node(weights[0], **merged_constants)
    merged, start = editor.copy_node(linears[0], weight=weight, bias=bias), 0
    parts = []
    for linear in linears:
        end = start + get_shape(linear)[-1]
        parts.append(editor.beside(linear).narrow(merged, len(get_shape(linear)) - 1, start, end))
        start = end
    for linear, part in zip(linears, parts, strict=True):
        replace_node(linear, part)


def _get_value(constant: Node) -> Tensor:
    value = get_constant(constant)
    assert value is not None
    return value
