"""Passes for quantization-aware training."""

import torch
from torch.fx import GraphModule, Node

from edgequant_annotators.arguments import get_arguments, get_op_name
from edgequant_annotators.op_categories import DROPOUT_OPS

from ...graph.editor import Editor, erase_unused, replace_node
from ...graph.nodes import is_float, is_op, source
from ...graph.pass_manager import rewrite

aten = torch.ops.aten


def freeze_statistics(module: GraphModule) -> None:
    """Make batch norms use their running statistics, so that they are folded before training."""
    for node in list(module.graph.nodes):
        if is_op(node, aten.batch_norm) and get_arguments(node)["running_mean"] is not None:
            node.update_arg(list(get_arguments(node)).index("training"), False)
        elif is_op(node, aten.add_) and str(source(node).target).endswith("num_batches_tracked"):
            counter = source(node)
            node.replace_all_uses_with(counter)
            module.graph.erase_node(node)
            erase_unused(counter)


def detach_no_grad_results(module: GraphModule) -> None:
    """Detach each result of a `torch.no_grad()` block, which inlining would make trainable."""
    for node in list(module.graph.nodes):
        if get_op_name(node.target) == "wrap_with_set_grad_enabled" and not node.args[0]:
            for result in filter(is_float, list(node.users)):
                replace_node(result, Editor.insert_after(result)(aten.detach.default, result))


@rewrite(*DROPOUT_OPS)
def drop_dropout(node: Node, editor: Editor) -> Node | None:
    """`dropout(x, train=True)` -> `x`, once training is over."""
    return source(node) if get_arguments(node)["train"] else None


# These run before the canonical passes.
PASSES = (freeze_statistics, detach_no_grad_results)
