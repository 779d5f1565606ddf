"""Differentiable forms of the quantize and dequantize nodes of a converted graph."""

import torch
from torch import Tensor, nn
from torch.fx import Node

from edgequant_annotators.arguments import Argument, get_arguments

from ..evaluation.simulator import Kernel, Values, call_node
from ..graph import qdq
from ..graph.layers import get_dynamic_scale_axes
from ..graph.nodes import get_constant, get_dtype, is_op, source
from ..numerics.qparams import Grid, fake_quantize_dynamic


class LatentConstant(nn.Module):
    """The float32 value behind a layer's stored weight or bias, which is what training changes.

    The parameter is in units of its channel's magnitude. Folding and equalization make magnitudes
    differ a thousandfold, and one learning rate would otherwise destroy the small weights.

    Args:
        operand: A constant, or the dequantize node of one. Its qparams stay fixed.
    """

    unit: Tensor
    step: Tensor
    offset: Tensor

    def __init__(self, operand: Node) -> None:
        super().__init__()
        self.is_quantized = qdq.is_quantized_constant(operand)
        stored = get_constant(source(operand) if self.is_quantized else operand)
        assert stored is not None
        self.stored_dtype, self.dtype = stored.dtype, get_dtype(operand)
        value = stored
        if self.is_quantized:
            arguments = get_arguments(operand)
            self.code_range = arguments["quant_min"], arguments["quant_max"]
            constants = {x: get_constant(x) for x in operand.all_input_nodes}
            value, zero, one = (
                call_node(operand, constants | {source(operand): codes}).float()
                for codes in (stored, torch.zeros_like(stored), torch.ones_like(stored))
            )
            self.register_buffer("offset", zero, persistent=False)
            self.register_buffer("step", one - zero, persistent=False)
        value = value.detach().float()
        abs_max = value.abs().amax(tuple(range(1, value.dim())), keepdim=True)
        # A power of two keeps the value exact.
        self.register_buffer("unit", abs_max.where(abs_max > 0, 1).log2().round().exp2(), False)
        self.value = nn.Parameter(value / self.unit)

    def forward(self) -> Tensor:
        value = self.value * self.unit
        if self.is_quantized:
            value = _pass_gradient(value, self.round_value() * self.step + self.offset)
        return value.to(self.dtype)

    def round_value(self) -> Tensor:
        """Return the tensor to store: the nearest codes, or else the value itself."""
        value = self.value.detach() * self.unit
        if self.is_quantized:
            value = ((value - self.offset) / self.step).double().round().clamp(*self.code_range)
        return value.to(self.stored_dtype, copy=True)


def get_training_kernel(node: Node) -> Kernel:
    """Return the function that computes `node`. The codes of an activation are floats."""
    if is_op(node, qdq.quantized.choose_qparams.tensor):
        return lambda node, values: (None, None)
    return _KERNELS.get(node.target, call_node)


def _pass_gradient(value: Tensor, rounded: Tensor) -> Tensor:
    return value + (rounded - value).detach()


def _quantize_tensor(node: Node, values: Values) -> Tensor:
    grid = Grid.of(node)
    codes = (values[source(node)].float() / grid.scale + grid.zero_point).clamp(grid.low, grid.high)
    return _pass_gradient(codes, codes.round())


def _dequantize_tensor(node: Node, values: Values) -> Argument:
    grid = Grid.of(node)
    return ((values[source(node)].float() - grid.zero_point) * grid.scale).to(get_dtype(node))


def _dequantize_dynamic(node: Node, values: Values) -> Tensor:
    value, axes = values[source(node)], get_dynamic_scale_axes(next(iter(node.users)))
    return _pass_gradient(value, fake_quantize_dynamic(value.detach(), axes))


_KERNELS: dict[object, Kernel] = {
    qdq.QUANTIZE: _quantize_tensor,
    qdq.DEQUANTIZE: _dequantize_tensor,
    qdq.DYNAMIC_QUANTIZE: lambda node, values: values[source(node)],
    qdq.DYNAMIC_DEQUANTIZE: _dequantize_dynamic,
}
