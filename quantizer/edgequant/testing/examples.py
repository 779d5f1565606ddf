"""A small call of each op."""

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from edgequant_annotators.arguments import Op, get_op_name, get_parameters

from ..utils.upstream import OpOverload

type Example = Callable[..., object]

SHAPE = (1, 8, 6, 6)


@cache
def constant(*shape: int) -> Tensor:
    """Return a fixed random tensor of this shape, for an example's weights."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))) / 4


_INDEX = torch.tensor([2, 0, 1])
_GATHER_INDEX = _INDEX.expand(1, 8, 6, 3).contiguous()

# The arguments after the input, for ops with one tensor. A key lists ops, separated by spaces.
_ARGUMENTS: dict[str, tuple[object, ...]] = {
    "adaptive_avg_pool2d": ([1, 1],),
    "amax amin mean sum": ([-1], True),
    "argmax cumsum softmax _safe_softmax log_softmax unbind unsqueeze flatten": (1,),
    "as_strided as_strided_copy": ([4, 6], [12, 1]),
    "avg_pool2d max_pool2d": ([2, 2], [2, 2]),
    "chunk split": (4, 1),
    "clamp hardtanh": (-0.5, 1.0),
    "constant_pad_nd pad": ([1, 1],),
    "expand expand_copy": ([2, 8, 6, 6],),
    "flip": ([1],),
    "gather": (3, _GATHER_INDEX),
    "index": ([None, _INDEX],),
    "index_select": (1, _INDEX),
    "permute permute_copy": ([0, 2, 3, 1],),
    "pixel_shuffle pixel_unshuffle pow": (2,),
    "remainder": (16.0,),
    "repeat": ([1, 2, 1, 1],),
    "reshape view view_copy": ([1, 8, 36],),
    "select select_copy transpose": (1, 2),
    "slice slice_copy": (1, 2, 6),
    "split_with_sizes": ([2, 6], 1),
    "squeeze": (0,),
    "unfold unfold_copy": (3, 2, 2),
    "upsample_bilinear2d": (None, False, [2.0, 2.0]),
    "upsample_nearest2d": (None, [2.0, 2.0]),
}
# For other ops, a function from the op to its example.
_CALLS: dict[str, Callable[[Example], Example]] = {
    "acos asin atanh erfinv tan": lambda op: lambda x: op(x / 3),
    "acosh log log10 log1p reciprocal remainder rsqrt": lambda op: lambda x: _call_unary(op, x + 4),
    "bmm": lambda op: lambda x, y: op(x.view(8, 6, 6), y.view(8, 6, 6)),
    "cat stack": lambda op: lambda x, y: op([x, y], 1),
    "conv1d conv_transpose1d": lambda op: lambda x: op(x.view(1, 8, 36), *_create_layer(8, 8, 3)),
    "conv2d conv_transpose2d": lambda op: lambda x: op(x, *_create_layer(8, 8, 3, 3)),
    "conv3d": lambda op: lambda x: op(x.view(1, 8, 4, 3, 3), *_create_layer(8, 8, 2, 2, 2)),
    "embedding": lambda op: lambda indices: op(constant(8, 32), indices),
    "index_put": lambda op: lambda x, y: op(x.view(8, 36), [_INDEX], y.view(8, 36)[:3]),
    "linear": lambda op: lambda x: op(x.view(9, 32), *_create_layer(16, 32)),
    "mm": lambda op: lambda x, y: op(x.view(8, 36), y.view(36, 8)),
    "where": lambda op: lambda x, y: op(_GATHER_INDEX.repeat(1, 1, 1, 2) > 0, x, y),
}


def find_example(op: Op) -> Example | None:
    """Return a call of `op`, if the kit knows the op or it takes just one or two tensors."""
    packet = op.overloadpacket if isinstance(op, OpOverload) else op
    if create_example := _look_up_op(_CALLS, packet):
        return create_example(packet)
    overloads = [getattr(packet, name) for name in packet.overloads()]
    tensor_counts = {_count_tensor_operands(overload) for overload in overloads}
    if _look_up_op(_ARGUMENTS, packet) or 1 in tensor_counts:
        return lambda x: _call_unary(packet, x)
    return (lambda x, y: packet(x, y)) if 2 in tensor_counts else None


def _look_up_op[T](entries: dict[str, T], op: object) -> T | None:
    name = get_op_name(op).removeprefix("aten.")
    return next((entry for names, entry in entries.items() if name in names.split()), None)


def _call_unary(op: Example, x: Tensor) -> object:
    return op(x, *(_look_up_op(_ARGUMENTS, op) or ()))


def _create_layer(*weight_shape: int) -> tuple[Tensor, Tensor]:
    """Return a weight and a bias."""
    return constant(*weight_shape), constant(weight_shape[0])


def _count_tensor_operands(overload: Op) -> int:
    """Return the number of required arguments if all are input tensors, and otherwise 0."""
    required = [x for x in get_parameters(overload).values() if not x.has_default_value()]
    are_inputs = all(str(x.type) == "Tensor" and not x.is_out for x in required)
    return len(required) if are_inputs else 0
