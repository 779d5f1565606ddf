"""Preserves the tags that send constants to an external file."""

from torch.fx import GraphModule, Node

from ...graph import provenance, qdq
from ...graph.nodes import get_constant, has_same_shape, is_op


def recover_tags(module: GraphModule) -> None:
    """Give each weight that torchao quantized the name and tag of the float weight it replaces.

    The float weight's node is no longer in the graph, but its consumer's annotation refers to it.
    """
    for node in module.graph.nodes:
        annotated_inputs = getattr(node.meta.get("quantization_annotation"), "input_qspec_map", ())
        weights = [x for x in annotated_inputs if x.op == "get_attr" and "val" in x.meta]
        for dequantize in filter(qdq.is_quantized_constant, node.all_input_nodes):
            if weight := next((x for x in weights if has_same_shape(x, dequantize)), None):
                _copy_name_and_tag(weight, dequantize)
    propagate_tags(module)


def _copy_name_and_tag(weight: Node, dequantize: Node) -> None:
    for constant in dequantize.all_input_nodes:
        if provenance.PARAMETERS not in constant.meta:
            constant.meta[provenance.PARAMETERS] = provenance.get_parameter_names(weight)
            tag = provenance.get_external_tag(constant) or provenance.get_external_tag(weight)
            provenance.set_external_tag(constant, tag)


def propagate_tags(module: GraphModule) -> None:
    """Copy each quantized constant's tag to its dequantize node, where the partitioner reads it."""
    for node in module.graph.nodes:
        if is_op(node, *qdq.ANY_DEQUANTIZE) and get_constant(codes := node.args[0]) is not None:
            provenance.set_external_tag(node, provenance.get_external_tag(codes))
