"""Where a graph's structure calls for dynamic layers, or for float."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch.fx import Graph, Node

from edgequant_annotators.op_categories import ADDITIVE_OPS

from ...backend.target import Advice
from ...config.recipe import FLOAT
from ...graph.layers import LAYERS, is_depthwise
from ...graph.nodes import get_constant, is_op, iterate_ops
from ...graph.provenance import get_provenance
from ...passes.decompose.gates import is_self_gated
from ...planning.regions import find_regions

aten = torch.ops.aten

DYNAMIC = "int8-dynamic"
# XNNPACK runs these ops in float, and the tensors around them have outliers.
_FLOAT_OPS = frozenset(
    (
        *("layer_norm", "rms_norm", "group_norm", "instance_norm", "linalg_vector_norm"),
        *("scaled_dot_product_attention", "softmax", "_softmax", "log_softmax"),
        *("matmul", "bmm", "einsum", "embedding", "var", "std", "a division"),
        *("rsqrt", "sqrt", "pow", "log", "log1p", "log10", "log2", "exp", "reciprocal"),
        *("lstm", "gru", "rnn_tanh", "rnn_relu"),
    )
)
# After these ops, the ranges of the channels differ too much for one scale.
_SMOOTH_ACTIVATIONS = frozenset({"gelu", "silu", "hardswish", "mish", "glu"})
# Per-feature constants that differ by this factor standardize an input.
_MIN_FEATURE_RATIO = 16


def create_advice(
    estimate_cost: Callable[[Node, str], float], alternatives: Sequence[str], graph: Graph
) -> dict[Node, Advice]:
    """Advise static int8 among ReLUs, and elsewhere dynamic layers with float between them.

    Args:
        estimate_cost: The target's cost model.
        alternatives: The formats that a layer may take if they are faster than `int8-dynamic`.
        graph: The rewritten float graph.
    """
    advice = _advise_regions(graph)
    layers = [node for node in iterate_ops(graph) if is_op(node, *LAYERS)]
    if 3 * sum(node in advice and advice[node].cautious for node in layers) > len(layers):
        reason = (
            "the network is built on smooth activations, where any static scale adds much error"
        )
        advice = dict.fromkeys(iterate_ops(graph), Advice(DYNAMIC, reason, cautious=True)) | advice
    for node in iterate_ops(graph):
        if is_op(node, aten.embedding):
            advice[node] = Advice(
                "int8", "an embedding is stored in int8, with scales for each row"
            )
        elif _standardizes_input(node):
            advice[node] = Advice(FLOAT, "it scales raw input features to one range", firm=True)
    for node in layers:
        has_dynamic_kernel = is_op(node, aten.linear) or not is_depthwise(node)
        if node in advice and advice[node].format == DYNAMIC and has_dynamic_kernel:
            fastest = min((DYNAMIC, *alternatives), key=lambda x: estimate_cost(node, x))
            if not fastest.startswith(DYNAMIC):
                reason = "quantizing its many short rows at run time would take longer"
                advice[node] = replace(advice[node], format=fastest, reason=reason)
    return advice


def _advise_regions(graph: Graph) -> dict[Node, Advice]:
    advice: dict[Node, Advice] = {}
    regions = list(find_regions(graph))
    for members, layers in regions:
        names = {get_provenance(node).op for node in members}
        names |= {"silu" for node in members if is_self_gated(node)}
        names |= {"a division" for node in members if is_op(node, aten.div)}
        causes = names & _FLOAT_OPS or names & _SMOOTH_ACTIVATIONS
        if not causes:
            continue
        cause = min(causes)
        is_firm = cause in _FLOAT_OPS
        reason = f"it is beside {cause}, where one static scale adds too much error"
        advice |= dict.fromkeys(members, Advice(FLOAT, reason, firm=is_firm, cautious=not is_firm))
        layer_advice = Advice(
            DYNAMIC, f"it is next to {cause}, whose range varies", cautious=not is_firm
        )
        advice |= {node: layer_advice for node in layers if is_firm or node not in advice}
    for members, layers in regions:
        # Between layers that must be dynamic, integers would only add two conversions.
        if layers and all(node in advice and not advice[node].cautious for node in layers):
            advice |= {x: replace(advice[x], cautious=False) for x in members if x in advice}
    return advice


def _standardizes_input(node: Node) -> bool:
    """Return whether `node` applies per-feature constants of unlike size to a model input."""
    value = get_constant(node.args[1]) if is_op(node, *ADDITIVE_OPS, aten.mul) else None
    if value is None or value.numel() == 1 or not isinstance(operand := node.args[0], Node):
        return False
    magnitudes = value.abs().float()
    is_uneven = bool(magnitudes.max() > _MIN_FEATURE_RATIO * magnitudes.median())
    return _standardizes_input(operand) or (operand.op == "placeholder" and is_uneven)
