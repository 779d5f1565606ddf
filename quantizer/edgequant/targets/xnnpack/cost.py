"""The time that XNNPACK takes for an op, from profiles on x86-64, in int8 multiply-adds."""

import torch
from torch.fx import Node

from edgequant_annotators.arguments import get_arguments, get_shape

from ...config.recipe import FLOAT
from ...graph.layers import LAYERS, count_multiply_adds, get_dynamic_scale_axes, is_depthwise
from ...graph.nodes import count_elements, get_clamp_bounds, is_op, source
from ...passes.decompose.gates import is_self_gated

aten = torch.ops.aten

# For each value of an elementwise op: in float, and in int8 by arithmetic, table and product.
_FLOAT_ELEMENT_COST, _INT8_ELEMENT_COST, _TABLE_COST, _INT8_PRODUCT_COST = 30, 16, 4, 50
_TABLE_OPS = (aten.sigmoid, aten.tanh, aten.hardswish, aten.gelu, aten.leaky_relu, aten.elu)
# Of a layer: for each output value, weight byte, dynamic input value and dynamic row.
_OUTPUT_COST, _WEIGHT_BYTE_COST, _DYNAMIC_INPUT_COST, _DYNAMIC_ROW_COST = 36, 8, 20, 8000
# For each multiply-add.
_DYNAMIC_COST, _FLOAT_COST, _DEPTHWISE_COST = 1.05, 3.6, 18
# With fewer rows, float saves too little time to be worth weights of four times the size.
_MIN_FLOAT_ROW_COUNT = 512


def estimate_cost(node: Node, format: str) -> float:
    """Return the time of `node` in the named format. `benchmarks/costs.py` checks it."""
    size, is_static = count_elements(node), format in ("int8", "a8w4")
    if is_op(node, aten.embedding):  # no slower in float, but its weight is four times the size
        return count_elements(source(node)) * _WEIGHT_BYTE_COST if format == FLOAT else 0.0
    if not is_op(node, *LAYERS):
        return size * _get_element_cost(node, is_static)
    multiply_adds = count_multiply_adds(node)
    if not is_op(node, aten.linear) and is_depthwise(node):
        return multiply_adds * _DEPTHWISE_COST
    output_cost = size * _OUTPUT_COST
    weight_cost = count_elements(get_arguments(node)["weight"]) * _WEIGHT_BYTE_COST
    if is_static:
        return multiply_adds + output_cost + weight_cost
    row_count = count_dynamic_scales(node)
    input_cost = count_elements(source(node)) * _DYNAMIC_INPUT_COST + row_count * _DYNAMIC_ROW_COST
    dynamic_cost = multiply_adds * _DYNAMIC_COST + output_cost + weight_cost + input_cost
    if format != FLOAT:
        return dynamic_cost
    float_cost = multiply_adds * _FLOAT_COST + output_cost + 4 * weight_cost
    return float_cost if row_count >= _MIN_FLOAT_ROW_COUNT else max(float_cost, dynamic_cost)


def count_dynamic_scales(layer: Node) -> int:
    """Return how many scales a dynamic layer computes: one for each row, or one in all."""
    if len(get_dynamic_scale_axes(layer)) > 1:
        return 1
    return count_elements(layer) // int(get_shape(get_arguments(layer)["weight"])[0])


def _get_element_cost(node: Node, is_static: bool) -> int:
    if is_op(node, aten.reshape) or (get_clamp_bounds(node) and is_op(source(node), *LAYERS)):
        return 0
    if not is_static:
        return _FLOAT_ELEMENT_COST
    if is_op(node, *_TABLE_OPS) or is_self_gated(node):
        return _TABLE_COST
    return _INT8_PRODUCT_COST if is_op(node, aten.mul) else _INT8_ELEMENT_COST
