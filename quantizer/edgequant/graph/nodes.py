"""Queries about FX nodes."""

import math
import operator
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.symbolic_shapes import optimization_hint, statically_known_true

from edgequant_annotators.arguments import (
    Argument,
    Op,
    get_arguments,
    get_op_name,
    get_schema,
    get_shape,
    get_stored_tensor,
    to_list,
)
from edgequant_annotators.roles import Interval

from ..utils.upstream import OpOverload
from ..utils.upstream import is_erased as is_erased

aten = torch.ops.aten

# In the meta of every node whose tensor is written in place, through any of its views.
IS_MUTATED = "edgequant_written"
# In the meta of each annotated op: the planner's `NodeConfig`.
NODE_CONFIG = "edgequant_decision"

type Size = int | torch.SymInt


def is_op(node: object, *ops: Op) -> bool:
    """Return whether `node` calls one of `ops`. A packet matches any overload."""
    if not isinstance(node, Node):
        return False
    return node.target in ops or getattr(node.target, "overloadpacket", None) in ops


def is_pure_op(node: Node) -> bool:
    """Return whether `node` calls a deterministic op that mutates nothing."""
    schema = get_schema(node.target)
    if not isinstance(node.target, OpOverload) or schema is None or schema.is_mutable:
        return False
    return torch.Tag.nondeterministic_seeded not in node.target.tags


def source(node: Node) -> Node:
    """Return the first operand of `node`."""
    first = node.args[0]
    assert isinstance(first, Node)
    return first


def get_sole_user(node: Node) -> Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


def get_constant(node: object) -> Tensor | None:
    """Return the value of a stored tensor that is never mutated, or `None` for anything else."""
    value = get_stored_tensor(node)
    if value is None or not isinstance(node, Node) or IS_MUTATED in node.meta:
        return None
    return value.detach()


def get_scalar(operand: object) -> float | None:
    """Return the value of a Python number or a one-element constant."""
    if isinstance(operand, int | float):
        return float(operand)
    value = get_constant(operand)
    return float(value) if value is not None and value.numel() == 1 else None


def get_dtype(node: Node) -> torch.dtype:
    """Return the dtype of a node's tensor, or of its first one."""
    dtype: torch.dtype = to_list(node.meta["val"])[0].dtype
    return dtype


def accesses_mutated_tensor(node: Node) -> bool:
    """Return whether `node` reads or produces a tensor that is written in place."""
    return any(IS_MUTATED in other.meta for other in (node, *node.all_input_nodes))


def is_same_size(first: Size, second: Size) -> bool:
    """Return whether two sizes are equal for every input. Unlike `==`, this adds no guard."""
    return statically_known_true(first == second)


def are_sizes_equal(first: Sequence[Size], second: Sequence[Size]) -> bool:
    """Return whether two shapes, or parts of shapes, are equal for every input."""
    return len(first) == len(second) and all(map(is_same_size, first, second, strict=True))


def has_same_shape(first: Node, second: Node) -> bool:
    return are_sizes_equal(get_shape(first), get_shape(second))


def count_dynamic_sizes(sizes: Sequence[Size]) -> int:
    return sum(not isinstance(size, int) for size in sizes)


def count_elements(node: Node) -> int:
    """Return the number of elements in an op's results.

    A dynamic size counts as in the example inputs, and a data-dependent one as 1.
    """
    tensors = [value for value in to_list(node.meta["val"]) if isinstance(value, Tensor)]
    return sum(optimization_hint(tensor.numel(), fallback=1) for tensor in tensors)


def is_tensor(node: object) -> bool:
    return isinstance(node, Node) and isinstance(node.meta.get("val"), Tensor)


def is_float(node: object) -> bool:
    return isinstance(node, Node) and is_tensor(node) and get_dtype(node).is_floating_point


def is_getitem(node: Node) -> bool:
    """Return whether `node` selects one result of an op that has several."""
    return node.target is operator.getitem


def get_results(node: Node) -> list[Node]:
    """Return the nodes that hold an op's tensors: the op itself, or its `getitem` users."""
    return [node] if is_tensor(node) else [user for user in node.users if is_getitem(user)]


def get_producer(tensor: Node) -> Node:
    """Return the op that computes a tensor, looking through `getitem`."""
    return source(tensor) if is_getitem(tensor) else tensor


def get_consumers(node: Node) -> list[Node]:
    """Return the nodes that use the values of an op's results, and not only their sizes."""
    users = (user for result in get_results(node) for user in result.users)
    return [user for user in users if not is_op(user, aten.sym_size) and user.op != "call_module"]


def iterate_ops(graph: Graph) -> Iterator[Node]:
    """Yield the calls that compute tensors, in order."""
    for node in graph.nodes:
        if node.op != "call_function" or is_getitem(node):
            continue
        results = to_list(node.meta.get("val"))
        if "val" not in node.meta or any(isinstance(result, Tensor) for result in results):
            yield node


def get_outputs(graph: Graph) -> list[Argument]:
    """Return the flat outputs. A `None` keeps its index, as it does in the lowered program."""
    outputs = graph.output_node().args[0]
    return list(outputs) if isinstance(outputs, list | tuple) else [outputs]


def get_owning_module(node: Node) -> GraphModule:
    module = node.graph.owning_module
    assert module is not None
    return module


def get_short_op_name(node: Node) -> str:
    return get_op_name(node.target).removeprefix("aten.")


def get_clamp_bounds(node: Node) -> Interval | None:
    """Return the interval to which a `relu` or `hardtanh` clamps, or `None` for other ops."""
    if is_op(node, aten.relu):
        return (0.0, math.inf)
    if is_op(node, aten.hardtanh):
        arguments = get_arguments(node)
        return (arguments["min_val"], arguments["max_val"])
    return None
