"""Common subexpression elimination, and the duplication that backends need after it."""

import itertools
from collections.abc import Hashable

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from ...graph.editor import Editor, replace_node
from ...graph.layers import LAYERS, get_dynamic_scale_axes
from ...graph.nodes import (
    IS_MUTATED,
    accesses_mutated_tensor,
    get_clamp_bounds,
    get_constant,
    is_erased,
    is_getitem,
    is_op,
    is_pure_op,
)
from ...graph.provenance import get_external_tag, get_parameter_names
from ...graph.qdq import ANY_DEQUANTIZE, DEQUANTIZE, QUANTIZE, is_quantized_constant, quantized
from ...graph.traversal import find_reachable

_SAMPLED_VALUE_COUNT = 8


def merge_duplicates(module: GraphModule) -> None:
    """Merge equal constants, and calls of the same op with the same arguments and output qparams.

    Arm's lowering also merges such calls, but ignores their qparams.
    """
    candidates_by_key: dict[Hashable, list[Node]] = {}
    for node in list(module.graph.nodes):
        if is_erased(node) or (key := _create_key(node)) is None:
            continue
        candidates = candidates_by_key.setdefault(key, [])
        original = next((other for other in candidates if _is_duplicate(node, other)), None)
        if original is None:
            candidates.append(node)
        else:
            replace_node(node, original)


def _create_key(node: Node) -> Hashable:
    """Return a key that duplicates share, or `None` if the node cannot be merged."""
    if (value := get_constant(node)) is not None:
        names, tag = get_parameter_names(node), get_external_tag(node)
        return value.shape, value.dtype, names, tag, _sample_values(value)
    if accesses_mutated_tensor(node) or node.is_impure():
        return None
    if not (is_getitem(node) or is_pure_op(node)):
        return None
    arguments = _make_hashable([node.args, list(node.kwargs.items())])
    return node.target, arguments, _get_dynamic_axes(node), _get_output_qparams(node)


def _sample_values(tensor: Tensor) -> Hashable:
    stride = max(1, tensor.numel() // _SAMPLED_VALUE_COUNT)
    return tuple(tensor.flatten()[::stride].tolist())


def _is_duplicate(node: Node, candidate: Node) -> bool:
    """Compare two nodes with the same key. For calls, the key is sufficient."""
    if is_erased(candidate):
        return False
    value, candidate_value = get_constant(node), get_constant(candidate)
    return value is None or candidate_value is None or torch.equal(value, candidate_value)


def _make_hashable(argument: object) -> Hashable:
    """The types are included because `1`, `1.0` and `True` are equal."""
    if isinstance(argument, list | tuple):
        return tuple(map(_make_hashable, argument))
    return type(argument), argument


def _get_dynamic_axes(node: Node) -> tuple[int, ...]:
    """Equal `choose_qparams` nodes differ at run time if their layers reduce over other axes."""
    if not is_op(node, quantized.choose_qparams):
        return ()
    while node.users and not is_op(node, *LAYERS):
        node = next(iter(node.users))
    return get_dynamic_scale_axes(node)


def _get_output_qparams(node: Node) -> frozenset[Hashable]:
    """Return the qparams of the quantize nodes after an op, and after its fused activation."""
    if is_op(node, DEQUANTIZE):
        return frozenset()
    qparams: set[Hashable] = set()
    for user in node.users:
        if is_op(user, QUANTIZE):
            qparams.add(user.args[1:])
        elif (bounds := get_clamp_bounds(user)) and (fused_qparams := _get_output_qparams(user)):
            qparams.add((bounds, fused_qparams))
    return frozenset(qparams)


def duplicate_shared_constants(module: GraphModule) -> None:
    """Copy a constant for each consumer that may need it with other qparams or in another layout.

    A backend stores each constant with one scale and one layout. Layer weights stay shared.
    """
    for node in list(module.graph.find_nodes(op="get_attr")):
        value = get_constant(node)
        if value is None or len(node.users) < 2:
            continue
        has_layout = value.dim() == 4 and value.numel() > 1
        first_user, *other_users = node.users
        for user in other_users:
            is_dequantized = is_op(user, *ANY_DEQUANTIZE) and user.args[0] is node
            has_other_qparams = is_dequantized and user.args != first_user.args
            consumers = user.users if is_dequantized else [user]
            is_weight = all(is_op(consumer, *LAYERS) for consumer in consumers)
            if has_other_qparams or (not is_weight and (has_layout or is_op(user, DEQUANTIZE))):
                user.replace_input_with(node, Editor(user).constant(value.clone(), node))


def group_sibling_layers(module: GraphModule) -> None:
    """Make layers with the same input adjacent. Otherwise the partitioner splits the delegate."""
    for node in list(module.graph.nodes):
        if IS_MUTATED in node.meta:
            continue
        layers = [user for user in node.users if _is_constant_layer(user) and user.args[0] is node]
        for previous, layer in itertools.pairwise(sorted(layers)):
            constants = find_reachable(layer.all_input_nodes[1:], lambda x: x.all_input_nodes)
            for constant in sorted(constants):
                if constant > previous:
                    previous.prepend(constant)
            previous.append(layer)


def _is_constant_layer(node: Node) -> bool:
    return is_op(node, *LAYERS) and all(
        get_constant(parameter) is not None or is_quantized_constant(parameter)
        for parameter in node.all_input_nodes[1:]
    )
