"""Makes a rule from a function on tensors, by tracing it."""

import dataclasses
from collections.abc import Callable

from torch.fx import Node
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.node import map_arg

from edgequant_annotators.arguments import (
    Argument,
    get_arguments,
    get_op_name,
    get_parameters,
    has_static_shape,
)

from ...graph.editor import Editor, MatchFailure, replace_node
from ...graph.nodes import get_results, is_float, is_tensor
from ...graph.pass_manager import Rewrite, rewrite

type Decomposition = Callable[..., Argument]


def decomposition(*ops: object) -> Callable[[Decomposition], Rewrite]:
    """Return a decorator that makes a function of an op's arguments into a rule.

    The function gets all arguments in the order of the schema, and returns the op's result, or
    `None` to leave the op. The rule has its name, and applies to float ops with static shapes.

    Args:
        ops: The ops to decompose.
    """

    def create_rule(function: Decomposition) -> Rewrite:
        def inline_if_static(node: Node, editor: Editor) -> Node | None:
            tensors = filter(is_tensor, (*node.all_input_nodes, *get_results(node)))
            is_static = all(map(has_static_shape, tensors))
            return _inline_function(node, editor, function) if is_static else None

        return dataclasses.replace(rewrite(*ops)(inline_if_static), name=function.__name__)

    return create_rule


def _inline_function(node: Node, editor: Editor, function: Decomposition) -> Node | None:
    """Replace `node` with the ops that `function` calls."""
    inputs = node.all_input_nodes
    if not all(map(is_tensor, inputs)) or not any(map(is_float, inputs)):
        return None

    def call_function(*tensors: Argument) -> Argument:
        tensors_by_node = dict(zip(inputs, tensors, strict=True))
        result = function(*map_arg(tuple(get_arguments(node).values()), tensors_by_node.get))
        if result is None:
            raise MatchFailure("the decomposition declined")
        return result if is_tensor(node) else tuple(result)

    graph = make_fx(call_function, tracing_mode="fake")(*(x.meta["val"] for x in inputs)).graph
    copies = dict(zip(graph.find_nodes(op="placeholder"), inputs, strict=True))
    for traced in graph.nodes:
        if traced.op == "get_attr" or (traced.op == "call_function" and traced.is_impure()):
            raise MatchFailure("the decomposition has a tensor literal or a side effect")
        if traced.op == "call_function":
            args, kwargs = map_arg((traced.args, traced.kwargs), copies.__getitem__)
            copies[traced] = editor(traced.target, *args, **kwargs)
    outputs: Argument = map_arg(graph.output_node().args[0], copies.__getitem__)
    if isinstance(outputs, Node):
        return outputs
    for getitem in get_results(node):
        replace_node(getitem, outputs[getitem.args[1]])
    return node


def create_composite_decomposition(*ops: object) -> Rewrite:
    """Return a rule that expands ops which PyTorch itself defines in terms of others.

    Args:
        ops: The ops to expand. The rule is named after the first: `decompose_einsum`.
    """

    def expand_composite(node: Node, editor: Editor) -> Node | None:
        parameters = list(get_parameters(node.target).values())
        positional_count = sum(not parameter.kwarg_only for parameter in parameters)
        keywords = [parameter.name for parameter in parameters[positional_count:]]

        def call_op(*values: Argument) -> Argument:
            assert callable(node.target)
            kwargs = dict(zip(keywords, values[positional_count:], strict=True))
            return node.target(*values[:positional_count], **kwargs)

        replacement = _inline_function(node, editor, call_op)
        if any(get_op_name(new.target) == get_op_name(node.target) for new in editor.new_nodes):
            raise MatchFailure("the op is not composite")
        return replacement

    name = "decompose_" + get_op_name(ops[0]).removeprefix("aten.").lstrip("_")
    return dataclasses.replace(rewrite(*ops)(expand_composite), name=name)
