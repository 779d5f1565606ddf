"""What differs on Armv8.2 and later: float16 arithmetic, and the costs of KleidiAI's kernels.

Costs are instruction counts, the mean of a Cortex-A76 and a Neoverse N2.
"""

import math
from dataclasses import replace

import torch
from torch.fx import Node

from edgequant_annotators import Condition
from edgequant_annotators.arguments import get_arguments, get_shape
from edgequant_annotators.op_categories import ADDITIVE_OPS, CLAMP_OPS, LAYOUT_OPS

from ...config.recipe import FLOAT
from ...graph.layers import LAYERS, count_accumulated_terms, get_dynamic_scale_axes, is_depthwise
from ...graph.nodes import count_elements, get_short_op_name, is_op, source
from ...graph.provenance import get_provenance
from ...passes.decompose.gates import is_self_gated
from ...scheme import FLOAT16, Format
from . import support
from .cost import count_dynamic_scales

aten = torch.ops.aten

CONVERSION_COST, CAST_COST = 1.4, 0.7
# Longer float16 sums lose the small terms.
MAX_ACCUMULATED_TERMS = 1536

_DYNAMIC_HALF = "int8-dynamic-f16"
# For each output value: in static int8, in float16 and in float32.
_ELEMENT_COSTS = {
    "sigmoid": (0.6, 3.0, 9.8),
    "tanh": (0.6, 3.0, 7.0),
    "gelu": (0.6, 2.4, 7.8),
    "hardswish": (0.6, 1.0, 1.8),
    "softmax": (10.0, 3.5, 10.0),
    "mul": (1.6, 0.55, 1.1),
    "permute_copy": (0.6, 1.0, 1.6),
    "reshape": (0.0, 0.0, 0.0),
}
_DEFAULT_ELEMENT_COSTS = (1.6, 0.55, 1.1)
# Of a depthwise convolution: for each multiply-add, and for each output value.
_DEPTHWISE_COSTS = ((0.625, 1.4), (0.47, 0.0), (0.77, 0.8))
# Of a matrix product: for each multiply-add, for each weight, and for each output value.
_PRODUCT_COSTS = {
    "int8": (0.076, 0.07, 2.2),
    "int8-dynamic": (0.074, 0.12, 1.2),
    _DYNAMIC_HALF: (0.088, 0.1, 1.8),
    "float16": (0.16, 0.2, 0.7),
    FLOAT: (0.32, 0.4, 1.2),
}
# For each input value of a dynamic layer: in KleidiAI, which serves float32 rows, and otherwise.
_KLEIDIAI_INPUT_COST, _DYNAMIC_INPUT_COST = 6.4, 1.2
_DYNAMIC_ROW_COST = 150
# KleidiAI pads each dot product to a multiple of this length.
_DYNAMIC_ALIGNMENT = 32
# So that a weight is stored in float only where that is clearly faster.
_WEIGHT_BYTE_COST = 0.5

_HALF_PRECISION_OPS = (
    *(aten.conv2d, aten.linear, aten.bmm, aten.softmax, aten.mul, aten.mean, aten.max_pool2d),
    *(aten.sigmoid, aten.tanh, aten.gelu, aten.hardswish, aten.cat, aten.slice_copy),
    *ADDITIVE_OPS,
    *CLAMP_OPS,
    *LAYOUT_OPS,
)
_NORMS = frozenset({"layer_norm", "rms_norm", "group_norm", "instance_norm"})


def _is_statistic(node: Node) -> bool:
    """Return whether `node` is part of a norm, or a square or a mean that could be."""
    is_square = is_op(node, aten.mul) and node.args[0] is node.args[1]
    is_row_mean = is_op(node, aten.mean) and len(get_shape(source(node))) != 4
    return is_square or is_row_mean or get_provenance(node).op in _NORMS


def _is_delegated(node: Node) -> bool:
    """Return whether XNNPACK runs `node`. ExecuTorch's own float16 kernels are slower."""
    if is_op(node, aten.softmax):
        return int(get_arguments(node)["dim"]) % len(get_shape(node)) == len(get_shape(node)) - 1
    annotator = next((x for x in support.ANNOTATORS if is_op(node, *x.ops)), None)
    conditions = (
        support.has_supported_rank,
        support.has_backed_sizes,
        *(annotator.conditions if annotator else ()),
    )
    return all(condition.predicate(node) for condition in conditions)


_is_ordinary_layer = Condition(
    lambda node: is_op(node, aten.linear, aten.conv2d), "XNNPACK has no float16 kernel for it"
)
HALF_PRECISION = Format(
    "float16",
    FLOAT16,
    FLOAT16,
    float_dtype=torch.float16,
    requires_of_all=(
        Condition(
            lambda node: is_op(node, *_HALF_PRECISION_OPS) and _is_delegated(node),
            "XNNPACK has no float16 kernel for it",
        ),
        Condition(lambda node: not _is_statistic(node), "the statistics of a norm need float32"),
        Condition(
            lambda node: count_accumulated_terms(node) <= MAX_ACCUMULATED_TERMS,
            f"float16 sums of more than {MAX_ACCUMULATED_TERMS} terms are inaccurate",
        ),
    ),
)
# XNNPACK's own kernels run it, and quantize an input five times faster than KleidiAI does.
DYNAMIC_HALF_PRECISION = replace(
    support.DYNAMIC,
    name=_DYNAMIC_HALF,
    float_dtype=torch.float16,
    requires_of_all=(_is_ordinary_layer,),
    fallback=support.DYNAMIC.name,
)


def estimate_cost(node: Node, format: str) -> float:
    """Return the instructions that `node` takes in the named format."""
    column = {"int8": 0, "a8w4": 0, "float16": 1}.get(format, 2)
    if is_op(node, aten.embedding):
        return count_elements(source(node)) * 3 * _WEIGHT_BYTE_COST * (format == FLOAT)
    if is_op(node, aten.bmm):
        per_product, _, per_output = _PRODUCT_COSTS["float16" if column == 1 else FLOAT]
        return count_elements(node) * (count_accumulated_terms(node) * per_product + per_output)
    if not is_op(node, *LAYERS):
        return _estimate_elementwise_cost(node, column)
    if not is_op(node, aten.linear) and is_depthwise(node):
        per_product, per_output = _DEPTHWISE_COSTS[column]
        return count_elements(node) * (count_accumulated_terms(node) * per_product + per_output)
    # A preset of a derived target costs as much as static int8.
    default = "int8-dynamic" if format == "int4" else "int8"
    return _estimate_product_cost(node, format if format in _PRODUCT_COSTS else default)


def _estimate_elementwise_cost(node: Node, column: int) -> float:
    is_fused = is_op(node, *CLAMP_OPS) and is_op(source(node), *LAYERS, aten.add)
    if is_fused or (column == 0 and is_self_gated(node)):  # one table computes the whole SiLU
        return 0.0
    size = count_elements(source(node) if is_op(node, aten.mean, aten.max_pool2d) else node)
    return size * _ELEMENT_COSTS.get(get_short_op_name(node), _DEFAULT_ELEMENT_COSTS)[column]


def _estimate_product_cost(layer: Node, format: str) -> float:
    per_product, per_weight, per_output = _PRODUCT_COSTS[format]
    weight = get_arguments(layer)["weight"]
    term_count, output_count = count_accumulated_terms(layer), count_elements(layer)
    weight_bytes = {"float16": 2, FLOAT: 4}.get(format, 1)
    cost = count_elements(weight) * (per_weight + (weight_bytes - 1) * _WEIGHT_BYTE_COST)
    if format in ("int8-dynamic", _DYNAMIC_HALF):
        uses_kleidiai = format != _DYNAMIC_HALF and len(get_dynamic_scale_axes(layer)) == 1
        sibling_count = sum(is_op(x, aten.linear) for x in source(layer).users)  # they are merged
        input_cost = (
            _KLEIDIAI_INPUT_COST / max(sibling_count, 1) if uses_kleidiai else _DYNAMIC_INPUT_COST
        )
        cost += (
            count_elements(source(layer)) * input_cost
            + count_dynamic_scales(layer) * _DYNAMIC_ROW_COST
        )
        if uses_kleidiai:
            term_count = math.ceil(term_count / _DYNAMIC_ALIGNMENT) * _DYNAMIC_ALIGNMENT
    return cost + output_count * (term_count * per_product + per_output)
