"""Detects the batch norms that `prepare_pt2e` folds wrongly.

torchao folds them before it calls the quantizer, and the folded graph does not show which consumers
read the batch norm and which the layer. So the graph is inspected just before the fold.
"""

from collections import defaultdict
from collections.abc import Iterator

from torch.fx import GraphModule, Node

from edgequant_annotators.arguments import get_arguments

from ..errors import EdgequantError
from ..graph.layers import LAYERS, TRANSPOSED
from ..graph.nodes import is_erased, is_op, source
from ..graph.provenance import get_module_path
from ..passes.canonicalize.affine import BATCH_NORM
from ..pipeline.preprocessing import create_training_mode_error
from ..utils.upstream import call_before_batch_norm_fold

# Set on a layer: the batch norm after it, and the error if that has been folded.
_UNSAFE_FOLD = "edgequant_unsafe_fold"


def check_batch_norm_folds(module: GraphModule) -> None:
    """Raise an `EdgequantError` if torchao's fold has changed the result of `module`."""
    for node in module.graph.nodes:
        for norm, error in node.meta.pop(_UNSAFE_FOLD, ()):
            if is_erased(norm):
                raise error


def _mark_unsafe_folds(module: GraphModule) -> None:
    for norm, error in _find_unsafe_folds(module):
        source(norm).meta.setdefault(_UNSAFE_FOLD, []).append((norm, error))


def _find_unsafe_folds(module: GraphModule) -> Iterator[tuple[Node, EdgequantError]]:
    norms = [x for x in module.graph.nodes if is_op(x, *BATCH_NORM) and is_op(source(x), *LAYERS)]
    if not norms:
        return
    # A layer that is called twice may be folded if the same batch norm follows each call.
    statistics = {source(norm): [str(x.target) for x in norm.all_input_nodes[1:]] for norm in norms}
    weight_users: dict[object, list[Node]] = defaultdict(list)
    for node in module.graph.find_nodes(op="get_attr"):
        weight_users[node.target] += node.users
    for norm in norms:
        layer, arguments = source(norm), get_arguments(source(norm))
        calls = weight_users[arguments["weight"].target]
        is_shared = len(layer.users) > 1 or any(
            statistics.get(x) != statistics[layer] for x in calls
        )
        if get_arguments(norm).get("training"):
            yield norm, create_training_mode_error("Batch norm", get_module_path(norm) or norm.name)
        elif is_shared or (is_op(layer, *TRANSPOSED) and arguments["groups"] > 1):
            yield (
                norm,
                EdgequantError(
                    f"prepare_pt2e folded a batch norm into '{layer.name}' wrongly, since that "
                    "layer is shared or grouped. Pass it quantizer.preprocess(exported_program) "
                    "in place of exported_program.module()."
                ),
            )


call_before_batch_norm_fold(_mark_unsafe_folds)
