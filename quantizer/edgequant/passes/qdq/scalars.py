"""Removes a multiplication by a constant scalar by moving the factor into nearby weights.

A runtime requires the quantize and the dequantize node of a tensor to agree, so the factor cannot
go into a single scale. It is propagated, rescaling all qparams on its path, until layers absorb
it: upstream if nothing else reads the values there, otherwise downstream.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.fx import Node

from edgequant_annotators.arguments import Argument, get_arguments
from edgequant_annotators.op_categories import (
    ADDITIVE_OPS,
    AVERAGE_POOL_OPS,
    PERMUTE_OPS,
    POSITIVELY_HOMOGENEOUS_OPS,
    SLICE_OPS,
    UPSAMPLE_OPS,
    VIEW_OPS,
)

from ...backend.target import Target
from ...graph import qdq
from ...graph.editor import Editor, erase_unused, replace_node
from ...graph.layers import LAYERS
from ...graph.nodes import (
    IS_MUTATED,
    get_clamp_bounds,
    get_constant,
    get_consumers,
    get_dtype,
    get_scalar,
    get_sole_user,
    has_same_shape,
    is_float,
    is_op,
    source,
)
from ...graph.qdq import Grid
from .requantization import merge_qdq_pairs

aten = torch.ops.aten

# The deferred edits that move a factor, or `None` if it cannot move that way.
type Edits = list[Callable[[], object]] | None

# Unary ops with f(a * x) == a * f(x) for every a.
_LINEAR_OPS = (
    *(*VIEW_OPS, *PERMUTE_OPS, *SLICE_OPS, *AVERAGE_POOL_OPS, *UPSAMPLE_OPS),
    *(aten.transpose, aten.contiguous, aten.clone, aten.dropout, aten.mean, aten.pixel_shuffle),
)
# Factors beyond these could make a scale overflow or become subnormal.
MIN_FACTOR, MAX_FACTOR = 2.0**-40, 2.0**40


def fold_scalar(target: Target, node: Node, editor: Editor) -> Node | None:
    """`layer(x) * c` -> a layer with `W * c` and `b * c`; `layer(x * c)` -> one with `W * c`.

    Q/DQ pairs and homogeneous ops may lie between the two. A quantized weight keeps its integers
    and gets a new scale. Fixed qparams and power-of-two scales are preserved.
    """
    match = _match_scalar_product(node)
    if match is None:
        return None
    value, factor = match
    propagator = _FactorPropagator(target, factor)
    edits = propagator.scale_result(value) or propagator.scale_consumers(node)
    if not edits:
        return None
    for apply_edit in edits:
        apply_edit()
    user, operands = get_sole_user(node), node.all_input_nodes
    node.replace_all_uses_with(value)
    node.graph.erase_node(node)
    for operand in operands:
        erase_unused(operand)
    if user and is_op(user, qdq.QUANTIZE):
        merged = merge_qdq_pairs(target, user, Editor(user), have_same_values=True)
        if merged is not None and merged is not user:
            replace_node(user, merged)
    return node


def _match_scalar_product(node: Node) -> tuple[Node, float] | None:
    """Return `(x, c)` if `node` computes `x * c` for a constant scalar `c`."""
    if node.kwargs:
        return None
    is_division, is_in_place = is_op(node, aten.div, aten.div_), is_op(node, aten.mul_, aten.div_)
    first, second = node.args[:2]
    orders = [(first, second)] if is_division or is_in_place else [(first, second), (second, first)]
    for value, operand in orders:
        scalar = _evaluate_scalar(operand)
        if scalar is None or not MIN_FACTOR < abs(scalar) < MAX_FACTOR:
            continue
        if not (isinstance(value, Node) and is_float(value) and has_same_shape(value, node)):
            continue
        if get_dtype(value) == get_dtype(node) and (get_sole_user(value) or not is_in_place):
            return value, 1 / scalar if is_division else scalar
    return None


def _evaluate_scalar(operand: Argument) -> float | None:
    if qdq.is_quantized_constant(operand) and operand.meta["val"].numel() == 1:
        return float(qdq.evaluate_constant(operand))
    return get_scalar(operand)


def _combine_edits(*parts: Edits) -> Edits:
    combined = []
    for edits in parts:
        if edits is None:
            return None
        combined += edits
    return combined


@dataclass(frozen=True)
class _FactorPropagator:
    """Plans the edits that move `factor` through the graph, without changing it yet."""

    target: Target
    factor: float

    def scale_result(self, node: Argument) -> Edits:
        """Make `node` produce `factor` times its result."""
        if not isinstance(node, Node) or not get_sole_user(node):
            return None
        if IS_MUTATED in node.meta or self._has_fixed_qparams(node):
            return None
        if is_op(node, *LAYERS):
            return _combine_edits(*(self._scale_constant(node, x) for x in ("weight", "bias")))
        if is_op(node, *ADDITIVE_OPS) and node.args[0] is not node.args[1]:
            return _combine_edits(*(self._scale_operand(node, x) for x in ("input", "other")))
        if is_op(node, aten.mul) and node.args[0] is not node.args[1]:
            return self._scale_operand(node, "other") or self._scale_operand(node, "input")
        edits = _commute_with_op(node, self.factor)
        return None if edits is None else _combine_edits(edits, self.scale_result(source(node)))

    def scale_consumers(self, node: Node) -> Edits:
        """Make the consumers of `node` compensate for its result being divided by `factor`."""
        users = [x for x in get_consumers(node) if not is_op(x, qdq.quantized.choose_qparams)]
        return _combine_edits(*(self._scale_consumer(user, node) for user in users))

    def _scale_consumer(self, user: Node, operand: Node) -> Edits:
        if self._has_fixed_qparams(user):
            return None
        if is_op(user, *LAYERS) and source(user) is operand:
            return self._scale_constant(user, "weight")
        is_scalar_product = is_op(user, aten.mul) and _match_scalar_product(user) is not None
        if is_scalar_product or is_op(user, qdq.DYNAMIC_QUANTIZE, qdq.DYNAMIC_DEQUANTIZE):
            return self.scale_consumers(user)
        edits = _commute_with_op(user, 1 / self.factor)
        return None if edits is None else _combine_edits(edits, self.scale_consumers(user))

    def _has_fixed_qparams(self, node: Node) -> bool:
        annotator = self.target.get_annotator(node)
        return annotator is not None and annotator.has_fixed_qparams

    def _scale_operand(self, node: Node, name: str) -> Edits:
        return self._scale_constant(node, name) or self.scale_result(get_arguments(node)[name])

    def _scale_constant(self, node: Node, name: str) -> Edits:
        """Multiply a float or quantized constant by `factor`, for this op only."""
        operand = get_arguments(node)[name]
        if operand is None:
            return []
        if (value := get_constant(operand)) is not None and value.is_floating_point():
            scaled = value * self.factor
            if not scaled.isfinite().all():
                return None
            return [lambda: _replace_operand(node, operand, Editor(node).constant(scaled, operand))]
        if not qdq.is_quantized_constant(operand):
            return None
        if self.factor < 0 and not _can_negate_codes(operand):
            return None
        # Group scales are stored as bfloat16, where only a power of two scales them exactly.
        needs_exact_factor = is_op(operand, qdq.GROUP_DEQUANTIZE)
        needs_exact_factor |= _is_power_of_two(qdq.get_scales(operand))
        if needs_exact_factor and not _is_power_of_two(self.factor):
            return None
        return [partial(_rescale_constant, node, operand, self.factor)]


def _commute_with_op(node: Node, factor: float) -> Edits:
    """Make a unary op map `factor * x` to `factor * op(x)`."""
    if is_op(node, qdq.QUANTIZE, qdq.DEQUANTIZE):
        grid = Grid.of(node)
        scaled_grid = grid.scale_by(factor)
        if _is_power_of_two(grid.scale) and not _is_power_of_two(factor):
            return None
        if grid.zero_point == 0 and scaled_grid.zero_point != 0:  # the scheme may be symmetric
            return None
        return [partial(_set_parameters, node, scaled_grid.args)]
    if is_op(node, aten.hardtanh) and factor > 0 and (bounds := get_clamp_bounds(node)):
        largest = torch.finfo(get_dtype(node)).max
        scaled_bounds = tuple(max(-largest, min(bound * factor, largest)) for bound in bounds)
        return [partial(_set_parameters, node, scaled_bounds)]
    if is_op(node, *_LINEAR_OPS):
        return []
    return [] if factor > 0 and is_op(node, *POSITIVELY_HOMOGENEOUS_OPS, aten.relu_) else None


def _is_power_of_two(values: Tensor | float) -> bool:
    """Return whether the magnitude of every value is a power of two."""
    mantissas = torch.as_tensor(values, dtype=torch.float64).abs().frexp().mantissa
    return bool((mantissas == 0.5).all())


def _set_parameters(node: Node, parameters: tuple[Argument, ...]) -> None:
    node.args = (node.args[0], *parameters)


def _can_negate_codes(dequantize: Node) -> bool:
    """Return whether negating the stored integers negates the values, and stays in range."""
    arguments = get_arguments(dequantize)
    codes, zero_points = (
        get_constant(arguments["input"]),
        get_constant(arguments.get("zero_points")),
    )
    if arguments.get("zero_point") or (zero_points is not None and zero_points.any()):
        return False
    return codes is not None and codes.is_signed() and int(codes.min()) >= -arguments["quant_max"]


def _rescale_constant(node: Node, dequantize: Node, factor: float) -> None:
    editor, arguments = Editor(node), get_arguments(dequantize)
    codes, scales = get_constant(arguments["input"]), get_constant(arguments.get("scales"))
    changes: dict[str, Argument] = {}
    if scales is None:
        changes["scale"] = arguments["scale"] * abs(factor)
    else:
        changes["scales"] = editor.constant(scales * abs(factor), arguments["scales"])
    if factor < 0 and codes is not None:
        changes["input"] = editor.constant(-codes, arguments["input"])
    _replace_operand(node, dequantize, editor.copy_node(dequantize, **changes))


def _replace_operand(node: Node, operand: Node, replacement: Node) -> None:
    node.replace_input_with(operand, replacement)
    erase_unused(operand)
