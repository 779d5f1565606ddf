"""A graph's outputs: their names, and the float tensors by which they are judged."""

from collections.abc import Iterable

from torch import SymInt
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from edgequant_annotators.arguments import get_shape

from .nodes import get_outputs, is_float, is_tensor
from .traversal import find_reachable


def get_output_nodes(graph: Graph) -> dict[str, Node]:
    """Return the outputs that are tensors, under the keys "output 0", "output 1" and so on."""
    outputs = enumerate(get_outputs(graph))
    return {f"output {index}": node for index, node in outputs if is_tensor(node)}


def find_judged_tensors(graph: Graph) -> dict[str, list[Node]]:
    """Return the float tensors whose error decides that of each output.

    A float output stands for itself. An integer or boolean one stands for the float operands that
    it is computed from, without constants such as a threshold. An output with a data-dependent
    shape also stands for the float operands of its selection.
    """
    variable = find_reachable(graph.find_nodes(op="placeholder"), lambda node: node.users)
    selections = [node for node in graph.nodes if is_data_dependent(node)]
    judged = {}
    for name, output in get_output_nodes(graph).items():
        tensors = [output] if is_float(output) else _find_float_operands([output], variable)
        if selections:
            ancestors = find_reachable([output], lambda node: node.all_input_nodes)
            selectors = (x for op in selections if op in ancestors for x in get_selectors(op))
            tensors += _find_float_operands(selectors, variable)
        if tensors:
            judged[name] = list(dict.fromkeys(tensors))
    return judged


def _find_float_operands(results: Iterable[Node], variable: set[Node]) -> list[Node]:
    """Return the nearest float tensors before `results`, in breadth-first order."""
    queue = list(dict.fromkeys(results))
    visited = set(queue)
    for node in queue:
        if not is_float(node) and not isinstance(node.meta.get("val"), SymInt):
            operands = [x for x in node.all_input_nodes if x in variable and x not in visited]
            visited.update(operands)
            queue += operands
    return [node for node in queue if is_float(node)]


def has_data_dependent_shape(node: Node) -> bool:
    """Return whether the shape of a tensor depends on the values of the model's inputs."""
    if not is_tensor(node):
        return False
    return any(isinstance(size, SymInt) and free_unbacked_symbols(size) for size in get_shape(node))


def is_data_dependent(node: Node) -> bool:
    """Return whether `node` introduces a data-dependent size, as `x[mask]` does."""
    if node.op != "call_function" or not has_data_dependent_shape(node):
        return False
    operands = [x.meta.get("val") for x in node.all_input_nodes]
    return bool(free_unbacked_symbols(get_shape(node)) - free_unbacked_symbols(operands))


def get_selectors(selection: Node) -> list[Node]:
    """Return the integer or boolean tensors that hold the decision of a data-dependent op."""
    if not is_float(selection):
        return [selection]
    return [x for x in selection.all_input_nodes if is_tensor(x) and not is_float(x)]


def get_dynamic_axes(node: Node) -> list[int]:
    """Return the axes of a tensor whose size is not fixed at export."""
    return [axis for axis, size in enumerate(get_shape(node)) if not isinstance(size, int)]
