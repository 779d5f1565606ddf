"""The cost model of Ethos-U, in cycles. `benchmarks/costs.py` checks it against Vela."""

from dataclasses import dataclass

import torch
from torch.fx import Node

from edgequant_annotators.arguments import get_arguments, get_shape
from edgequant_annotators.op_categories import ADDITIVE_OPS

from ...config.recipe import FLOAT
from ...graph.layers import LAYERS, count_multiply_adds, is_depthwise
from ...graph.nodes import count_elements, is_op, source
from .support import is_interpolated

aten = torch.ops.aten

# A float op runs on the CPU. This is a guess, which only has to be far above the NPU's cycles.
CPU_CYCLES_PER_OPERATION = 4.0
# Arithmetic and lookup tables run in 32 bits anyway, so int16 only adds memory traffic.
INT16_ELEMENTWISE_FACTOR = 1.1
INT16_FACTOR = 2.0

_WEIGHT_BITS = {"a8w4": 4, "a8w6": 6, "a16w6": 6}


@dataclass(frozen=True)
class CostModel:
    """Cycles for each unit of work in int8, from Vela's per-layer estimates.

    Attributes:
        multiply_add: For each one in a dense layer.
        depthwise_multiply_add: For each one in a depthwise convolution.
        matmul_multiply_add: For each one in a product of two activations.
        weight_byte: For each byte of a layer's weights, which stream from memory meanwhile.
        output: For each output element of a layer, at the least, or of a copy.
        addition: For each element of an `add` or a `sub`.
        product: For each element of a `mul`.
        table: For each element of a lookup table.
        reduction: For each input element of a sum or a maximum.
    """

    multiply_add: float
    depthwise_multiply_add: float
    matmul_multiply_add: float
    weight_byte: float
    output: float
    addition: float
    product: float
    table: float
    reduction: float

    def estimate_op_cost(self, node: Node, format_name: str) -> float:
        """Return the cycles of an op of the float graph in the named format."""
        element_count = count_elements(node)
        if is_op(node, aten.reshape):
            return 0.0
        if format_name == FLOAT:
            return (count_multiply_adds(node) + element_count) * CPU_CYCLES_PER_OPERATION
        is_int16 = format_name.startswith("a16")
        factor = INT16_FACTOR if is_int16 else 1.0
        if is_op(node, *LAYERS):
            rate = self.depthwise_multiply_add if is_depthwise(node) else self.multiply_add
            compute_cycles = max(count_multiply_adds(node) * rate, element_count * self.output)
            weight_count = count_elements(get_arguments(node)["weight"])
            weight_bytes = weight_count * _WEIGHT_BITS.get(format_name, 8) / 8
            # Not quite the maximum, so that each part has a price in the search.
            cycles = sorted((compute_cycles * factor, weight_bytes * self.weight_byte))
            return cycles[1] + cycles[0] / 10
        if is_op(node, aten.bmm, aten.mm):
            depth = get_shape(source(node))[-1]
            depth = depth if isinstance(depth, int) else 1
            return element_count * depth * self.matmul_multiply_add * factor
        if is_op(node, aten.sum, aten.amax, aten.amin):
            return count_elements(source(node)) * self.reduction * factor
        if (element_rate := self._get_elementwise_rate(node)) is not None:
            return element_count * element_rate * (INT16_ELEMENTWISE_FACTOR if is_int16 else 1.0)
        return element_count * self.output * factor

    def _get_elementwise_rate(self, node: Node) -> float | None:
        if is_op(node, *ADDITIVE_OPS):
            return self.addition
        if is_op(node, aten.mul):
            return self.product
        return self.table if is_interpolated(node) else None


# Ethos-U55-128 with its weights in flash, and Ethos-U85-256 with everything in SRAM.
U55 = CostModel(
    multiply_add=1 / 100,
    depthwise_multiply_add=1 / 13,
    matmul_multiply_add=0.82,
    weight_byte=0.9,
    output=0.5,
    addition=1.5,
    product=2.0,
    table=0.5,
    reduction=0.2,
)
U85 = CostModel(
    multiply_add=1 / 220,
    depthwise_multiply_add=1 / 26,
    matmul_multiply_add=1 / 140,
    weight_byte=0.1,
    output=0.25,
    addition=0.25,
    product=0.75,
    table=0.2,
    reduction=0.12,
)
