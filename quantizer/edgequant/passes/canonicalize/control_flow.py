"""Inlines subgraphs into the main graph, where their layers can be quantized.

The backends run no control flow that contains quantized layers. So a loop with a small static
trip count is unrolled, and a `cond` computes both branches and selects one result.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

import torch
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from edgequant_annotators.arguments import (
    Argument,
    get_op_name,
    get_schema,
    get_shape,
    get_stored_tensor,
    has_static_shape,
)

from ...graph.editor import Editor, MatchFailure, erase_unused, infer_metadata
from ...graph.layers import LAYERS
from ...graph.nodes import (
    get_dtype,
    get_outputs,
    get_owning_module,
    has_same_shape,
    is_float,
    is_getitem,
    is_op,
    is_same_size,
    is_tensor,
)
from ...utils.upstream import HigherOrderOperator

aten = torch.ops.aten

MAX_ITERATIONS = 128
# Parts of the names of ops that fail on an index out of range or on a zero divisor. A branch may
# rely on its condition to prevent that, so it cannot run unconditionally.
_FALLIBLE_OP_NAMES = (
    *("index", "gather", "scatter", "embedding", "take"),
    *("assert", "floor_divide", "remainder", "fmod"),
)


def inline_subgraphs(module: GraphModule) -> None:
    """Replace `cond`, `while_loop`, `scan`, `no_grad` and `autocast` calls with their bodies."""
    for node in list(module.graph.nodes):
        inline = _INLINERS.get(get_op_name(node.target))
        if inline is None or not isinstance(node.target, HigherOrderOperator):
            continue
        with suppress(MatchFailure):
            results, operands = inline(node, *node.args), node.all_input_nodes
            for getitem in list(node.users):
                getitem.replace_all_uses_with(results[getitem.args[1]])
                module.graph.erase_node(getitem)
            module.graph.erase_node(node)
            for operand in operands:
                erase_unused(operand)


def _get_body(reference: Node) -> GraphModule:
    """Return the subgraph that a `get_attr` node refers to, with its own subgraphs inlined."""
    body = get_owning_module(reference).get_submodule(str(reference.target))
    assert isinstance(body, GraphModule)
    inline_subgraphs(body)
    return body


def _has_layers(body: GraphModule) -> bool:
    return any(is_op(node, *LAYERS) for node in body.graph.nodes)


def _copy_body(node: Node, reference: Node, operands: Sequence[Argument]) -> list[Argument]:
    """Insert a copy of a subgraph before `node`, and return its results."""
    body = _get_body(reference)
    copies = dict(zip(body.graph.find_nodes(op="placeholder"), operands, strict=True))
    with node.graph.inserting_before(node):
        for inner in body.graph.nodes:
            if inner.op in ("placeholder", "output"):
                continue
            copies[inner] = copy = node.graph.node_copy(inner, copies.__getitem__)
            if inner.op == "get_attr":
                copy.target = f"{reference.target}.{inner.target}"
            if is_tensor(copy) and (get_schema(inner.target) or is_getitem(inner)):
                infer_metadata(copy)
    return [copies.get(result, result) for result in get_outputs(body.graph)]


def _inline_grad_mode(
    node: Node, is_enabled: bool, reference: Node, *operands: Argument
) -> list[Node]:
    return _copy_body(node, reference, operands)


def _inline_autocast(
    node: Node,
    device_type: str,
    dtype: torch.dtype,
    is_enabled: bool,
    is_cached: bool,
    reference: Node,
    *operands: Argument,
) -> list[Node]:
    """Integer kernels gain nothing from autocast, so only the results keep their dtype."""
    if not is_enabled:
        return _copy_body(node, reference, operands)
    if any(is_float(operand) and get_dtype(operand) != torch.float32 for operand in operands):
        raise MatchFailure("the body relies on autocast to unify its dtypes")
    if not _has_layers(_get_body(reference)):
        raise MatchFailure("the body has no layers")
    editor, results = Editor(node), _copy_body(node, reference, operands)
    return [
        editor(aten._to_copy.default, result, dtype=example.dtype)
        for result, example in zip(results, node.meta["val"], strict=True)
    ]


def _inline_cond(
    node: Node, condition: Argument, if_true: Node, if_false: Node, operands: Sequence[Argument]
) -> list[Node]:
    """`cond(c, f, g, x)` -> `where(c, f(x), g(x))`."""
    bodies = [_get_body(if_true), _get_body(if_false)]
    if not is_tensor(condition) or not any(map(_has_layers, bodies)):
        raise MatchFailure("the condition is not a tensor, or the branches have no layers")
    if any(map(_can_fail, bodies)):
        raise MatchFailure("a branch may rely on the condition")
    for first, second in zip(*(get_outputs(body.graph) for body in bodies), strict=True):
        are_tensors = is_tensor(first) and is_tensor(second)
        if not (are_tensors and has_static_shape(first) and has_same_shape(first, second)):
            raise MatchFailure("the results of the branches have no common static shape")
    editor = Editor(node)
    results = [_copy_body(node, reference, operands) for reference in (if_true, if_false)]
    if get_dtype(condition) != torch.bool:
        condition = editor(aten.ne.Scalar, condition, 0)
    condition = editor.reshape(condition, [])
    return [editor(aten.where.self, condition, *pair) for pair in zip(*results, strict=True)]


def _can_fail(body: GraphModule) -> bool:
    names = [get_op_name(node.target) for node in body.graph.nodes if node.op == "call_function"]
    return any(part in name for name in names for part in _FALLIBLE_OP_NAMES)


def _inline_while_loop(
    node: Node, test: Node, body: Node, state: Sequence[Argument], invariants: Sequence[Argument]
) -> list[Node]:
    """Unroll a loop whose trip count follows from constants."""
    counters = [_evaluate_counter(operand, {}) for operand in (*state, *invariants)]
    iteration_count = 0
    while True:
        (continues,) = _evaluate_counters(_get_body(test), counters)
        if continues is None or iteration_count > MAX_ITERATIONS:
            raise MatchFailure("the trip count is too large or depends on the inputs")
        if not continues:
            break
        iteration_count += 1
        counters[: len(state)] = _evaluate_counters(_get_body(body), counters)
    for _ in range(iteration_count):
        state = _copy_body(node, body, [*state, *invariants])
    return list(state)


def _evaluate_counters(body: GraphModule, operands: list[Argument]) -> list[Argument]:
    bindings = dict(zip(body.graph.find_nodes(op="placeholder"), operands, strict=True))
    return [_evaluate_counter(result, bindings) for result in get_outputs(body.graph)]


def _evaluate_counter(node: Argument, bindings: Mapping[Node, Argument]) -> Argument:
    """Return the value of a scalar that depends on no model input, else `None`."""
    if not isinstance(node, Node):
        return node
    if node.op == "placeholder":
        return bindings.get(node)
    if is_tensor(node) and not is_same_size(node.meta["val"].numel(), 1):
        return None
    if node.op == "get_attr":
        schemas = filter(None, (get_schema(user.target) for user in node.users))
        return None if any(schema.is_mutable for schema in schemas) else get_stored_tensor(node)
    if isinstance(node.target, str | HigherOrderOperator):
        return None
    values = {operand: _evaluate_counter(operand, bindings) for operand in node.all_input_nodes}
    if any(value is None for value in values.values()):
        return None
    args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
    return node.target(*args, **kwargs)


def _inline_scan(
    node: Node,
    body: Node,
    state: Sequence[Node],
    sequences: Sequence[Node],
    invariants: Sequence[Argument],
    *unused: object,
) -> list[Node]:
    """Unroll a scan over a static axis."""
    iteration_count = get_shape(sequences[0])[0]
    if not isinstance(iteration_count, int) or not 0 < iteration_count <= MAX_ITERATIONS:
        raise MatchFailure("the trip count is too large or dynamic")
    editor, outputs_by_iteration = Editor(node), []
    for index in range(iteration_count):
        elements = [editor(aten.select.int, sequence, 0, index) for sequence in sequences]
        results = _copy_body(node, body, [*state, *elements, *invariants])
        state = results[: len(state)]
        outputs_by_iteration.append(results[len(state) :])
    outputs = zip(*outputs_by_iteration, strict=True)
    return [*state, *(editor(aten.stack.default, list(elements)) for elements in outputs)]


# Each takes the call and its arguments, and returns the nodes that replace its results.
_INLINERS: dict[str, Callable[..., list[Node]]] = {
    "wrap_with_set_grad_enabled": _inline_grad_mode,
    "wrap_with_autocast": _inline_autocast,
    "cond": _inline_cond,
    "while_loop": _inline_while_loop,
    "scan": _inline_scan,
}
