"""Chooses float16 or float32 for the ops that are not quantized to integers."""

import math
from collections.abc import Container, Mapping
from dataclasses import replace

import torch
from torch.fx import Node

from ..backend.target import Target
from ..graph.nodes import (
    NODE_CONFIG,
    accesses_mutated_tensor,
    count_elements,
    get_constant,
    get_consumers,
    get_dtype,
    is_float,
)
from ..scheme import Format
from ..utils.min_cut import BinaryEnergy
from .config import Plan

# The key of a tensor's largest magnitude on the calibration data, once that is known.
OBSERVED_ABS_MAX = "edgequant_observed_abs_max"
# float16 overflows at 65,504, and partial sums and unseen inputs need headroom.
MAX_MAGNITUDE = 65504 / 16
# Below 2^-14 float16 loses precision, which must not affect a tensor's larger values.
MIN_MAGNITUDE = 2.0**-9


def find_half_precision_format(target: Target) -> Format | None:
    return next((format for format in target.formats if format.is_float), None)


def assign_half_precision(
    plan: Plan,
    target: Target,
    format: Format,
    requested: Mapping[Node, str],
    excluded: Container[Node],
    masked: Container[Node],
) -> None:
    """Give float16, in place, to the set of float and dynamic ops with the least total cost.

    Args:
        plan: Its integer formats are final.
        target: The backend, with the cost model.
        format: Its float16 preset.
        requested: The ops that must be float16 if they can be, each with the reason.
        excluded: The ops that must stay float32.
        masked: The tensors that carry mask values.
    """
    requested = {**requested, **{x: c.reason for x, c in plan.items() if c.is_half_precision}}
    variants: dict[Node, Format] = {}
    for node, config in plan.items():
        variant = (
            format if config.format is None else _find_variant(config.format, target, torch.float16)
        )
        if variant is None or node in excluded:
            continue
        obstacle = _find_obstacle(node, variant, masked)
        if obstacle is None:
            variants[node] = variant
        elif node in requested:
            fallback = config.format and _find_variant(config.format, target, torch.float32)
            plan[node] = replace(config, format=fallback, reason=obstacle)

    energy = BinaryEnergy[Node]()
    for node, variant in variants.items():
        if node in requested or target.cost is None:
            energy.add_cost(node, -math.inf if node in requested else math.inf)
        else:
            energy.add_cost(
                node, target.cost(node, variant.name) - target.cost(node, plan[node].name)
            )
        # The consumers of a tensor share one cast.
        for tensor in (x for x in node.all_input_nodes if is_float(x) and get_constant(x) is None):
            cost = _get_cast_cost(tensor, target)
            if tensor in variants:
                energy.add_disagreement(tensor, node, cost)
            else:
                energy.add_cost(node, cost)
        for consumer in get_consumers(node):
            if consumer not in variants:
                energy.add_cost(node, _get_cast_cost(node, target))
    for node in energy.minimize():
        reason = requested.get(node) or f"{plan[node].reason}; float16 is faster than float32 here"
        plan[node] = replace(plan[node], format=variants[node], reason=reason)


def _find_variant(format: Format, target: Target, float_dtype: torch.dtype) -> Format | None:
    """Return the preset with the integer schemes of `format`, and that type of float tensors."""
    key = (format.activation, format.weight, float_dtype)
    return next((x for x in target.formats if (x.activation, x.weight, x.float_dtype) == key), None)


def supports_half_precision(node: Node, format: Format) -> bool:
    """Return whether `node` can be float16 at all, whatever its values."""
    return _find_unsupported_reason(node, format) is None


def _get_cast_cost(tensor: Node, target: Target) -> float:
    return target.cast_cost * count_elements(tensor) / max(len(get_consumers(tensor)), 1)


def _find_unsupported_reason(node: Node, format: Format) -> str | None:
    tensors = [node, *filter(is_float, node.all_input_nodes)]
    if not is_float(node) or any(get_dtype(tensor) != torch.float32 for tensor in tensors):
        return "only float32 ops are converted to float16"
    if accesses_mutated_tensor(node) or (
        "quantization_annotation" in node.meta and NODE_CONFIG not in node.meta
    ):
        return "its tensor is written in place, or another quantizer has annotated it"
    return next((c.reason for c in format.requires_of_all if not c.predicate(node)), None)


def _find_obstacle(node: Node, format: Format, masked: Container[Node]) -> str | None:
    if reason := _find_unsupported_reason(node, format):
        return reason
    if any(tensor in masked for tensor in (node, *node.all_input_nodes)):
        return "it carries mask values, which overflow float16"
    for tensor in (node, *filter(is_float, node.all_input_nodes)):
        if (abs_max := _get_abs_max(tensor)) and not MIN_MAGNITUDE <= abs_max <= MAX_MAGNITUDE:
            return f"'{tensor.name}' reaches {abs_max:.3g}, outside the safe range of float16"
    return None


def _get_abs_max(tensor: Node) -> float | None:
    value = get_constant(tensor)
    if value is None or not value.numel():
        return tensor.meta.get(OBSERVED_ABS_MAX)
    return max(abs(float(end)) for end in value.aminmax())
