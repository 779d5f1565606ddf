"""Quantize and dequantize nodes."""

import operator
from collections.abc import Iterable

import torch
import torch.ao.quantization.fx._decomposed  # registers the ops
from torch import Tensor
from torch.fx import Node

from edgequant_annotators.arguments import Op, get_arguments

from ..numerics.qparams import Grid as Grid
from ..scheme import Scheme
from .editor import Editor
from .nodes import get_constant, get_consumers, get_dtype, is_op, source
from .provenance import get_external_tag, set_external_tag

quantized = torch.ops.quantized_decomposed

QUANTIZE = quantized.quantize_per_tensor.default
DEQUANTIZE = quantized.dequantize_per_tensor.default
DYNAMIC_QUANTIZE = quantized.quantize_per_tensor.tensor
DYNAMIC_DEQUANTIZE = quantized.dequantize_per_tensor.tensor
CHANNEL_DEQUANTIZE = quantized.dequantize_per_channel.default
GROUP_DEQUANTIZE = quantized.dequantize_per_channel_group.default
ANY_DEQUANTIZE = (DEQUANTIZE, DYNAMIC_DEQUANTIZE, CHANNEL_DEQUANTIZE, GROUP_DEQUANTIZE)


def get_out_dtype_kwargs(dtype: torch.dtype) -> dict[str, torch.dtype]:
    return {} if dtype == torch.float32 else {"out_dtype": dtype}


def insert_dequantize(editor: Editor, codes: Node, grid: Grid, dtype: torch.dtype) -> Node:
    node = editor(DEQUANTIZE, codes, *grid.args, **get_out_dtype_kwargs(dtype))
    set_external_tag(node, get_external_tag(codes))
    return node


def insert_qdq_pair(editor: Editor, value: Node, grid: Grid) -> Node:
    """Insert a Q/DQ pair on `value`, and return the DQ node. A constant is stored quantized."""
    if (constant := get_constant(value)) is not None:
        codes = editor.constant(grid.codes(constant), value)
    else:
        codes = editor(QUANTIZE, value, *grid.args)
    return insert_dequantize(editor, codes, grid, value.meta["val"].dtype)


def quantize_output(node: Node, grid: Grid) -> None:
    """Insert a Q/DQ pair between `node` and all its consumers."""
    consumers = get_consumers(node)
    dequantize = insert_qdq_pair(Editor.insert_after(node), node, grid)
    for consumer in consumers:
        consumer.replace_input_with(node, dequantize)


def get_scales(dequantize: Node) -> Tensor:
    """Return the scale or scales of a static dequantize node, at any granularity."""
    scales = list(get_arguments(dequantize).values())[1]
    constant = get_constant(scales)
    return torch.tensor(scales, dtype=torch.float64) if constant is None else constant


def insert_dynamic_qdq(editor: Editor, value: Node, scheme: Scheme) -> Node:
    """Quantize and dequantize `value` with qparams that are computed at run time."""
    code_range, min_scale = (scheme.low, scheme.high), torch.finfo(torch.float32).eps
    qparams = editor(quantized.choose_qparams.tensor, value, *code_range, min_scale, scheme.dtype)
    scale, zero_point = (editor(operator.getitem, qparams, index) for index in range(2))
    args = (scale, zero_point, *code_range, scheme.dtype)
    codes = editor(DYNAMIC_QUANTIZE, value, *args)
    return editor(DYNAMIC_DEQUANTIZE, codes, *args, **get_out_dtype_kwargs(get_dtype(value)))


def insert_identity_clamp(x: Node, dequantized: Node) -> Node:
    """Insert a clamp of `x` to the range of `dequantized`: a no-op that lowering keeps."""
    return Editor.insert_after(x)(
        torch.ops.aten.hardtanh.default, x, *Grid.of(dequantized).float_range
    )


def is_quantized_constant(node: object) -> bool:
    """Return whether `node` dequantizes a constant."""
    return (
        isinstance(node, Node)
        and is_op(node, *ANY_DEQUANTIZE)
        and get_constant(source(node)) is not None
    )


def evaluate_constant(node: Node) -> Tensor:
    """Return the result of an op whose operands are constants."""
    args, kwargs = torch.fx.node.map_arg((node.args, node.kwargs), get_constant)
    assert callable(node.target)
    result: Tensor = node.target(*args, **kwargs)
    return result


def find_common_grid(nodes: Iterable[Node], op: Op) -> Grid | None:
    """Return the one grid of `nodes`, if all of them call the quantize or dequantize `op`."""
    grids = {Grid.of(node) if is_op(node, op) else None for node in nodes}
    return grids.pop() if len(grids) == 1 else None
