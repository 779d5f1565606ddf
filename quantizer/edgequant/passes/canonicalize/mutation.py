"""Makes in-place ops functional where that is safe, and isolates the others."""

import itertools
from typing import cast

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from edgequant_annotators.arguments import (
    get_arguments,
    get_op_name,
    get_parameters,
    get_schema,
    get_stored_tensor,
    has_static_shape,
    to_list,
)

from ...graph.buffers import clone_mutable_buffers
from ...graph.editor import Editor, replace_node
from ...graph.nodes import (
    IS_MUTATED,
    get_constant,
    get_dtype,
    is_erased,
    is_getitem,
    is_op,
    is_pure_op,
    is_tensor,
    source,
)
from ...graph.traversal import find_reachable
from ...utils.upstream import OpOverload
from .constants import MAX_ADDED_ELEMENTS, evaluate_node, get_value_operands

aten = torch.ops.aten


def isolate_mutations(module: GraphModule) -> None:
    """Ensure that no quantize node can come between an in-place write and a later read.

    A quantize node copies its input, so the write would be lost. `x.add_(y)` becomes `x + y` if
    nothing reads `x` afterwards. Any other mutated tensor and its views are marked `IS_MUTATED`,
    which keeps them float, and each consumer reads a clone.
    """
    for node in list(module.graph.nodes):
        if get_op_name(node.target) == "auto_functionalized_v2":
            _restore_buffer_writes(node)
    for node in list(module.graph.nodes):
        if not is_erased(node) and IS_MUTATED not in node.meta:
            for operand in _get_mutated_operands(node):
                _fold_constant_writes(_get_storage_root(operand))
    nodes = list(module.graph.nodes)
    for node in nodes:
        if _get_mutated_operands(node) and IS_MUTATED not in node.meta:
            _make_functional(node)
    for node in nodes:
        if is_erased(node):
            continue
        for operand in _get_mutated_operands(node):
            if IS_MUTATED not in operand.meta:
                _isolate_tensor(_get_storage_root(operand))
    clone_mutable_buffers(module)  # calibration must not change the caller's buffers


def _restore_buffer_writes(node: Node) -> None:
    """`buffer.copy_(functionalized(op)(buffer))` -> `op(buffer)`, which copies no KV cache."""
    op, arguments = cast(OpOverload, node.args[0]), dict(node.kwargs)
    buffers = to_list(arguments.pop("_all_bases"))
    for name in get_parameters(op):
        if isinstance(index := arguments.pop(f"_{name}_base_index", None), int):
            arguments[name] = buffers[index]
    results = {cast(int, user.args[1]): user for user in node.users}
    # An argument that is a view of its buffer has further entries.
    if arguments.keys() - get_parameters(op).keys():
        return
    writes = []
    for index, buffer in enumerate(buffers, start=1):
        others = [user for user in buffer.users if user is not node]
        if buffer.op != "get_attr" or len(others) != 1 or not is_op(others[0], aten.copy_):
            return
        if others[0].args != (buffer, results.get(index)) or others[0].users:
            return
        writes.append(others[0])
    names = itertools.takewhile(arguments.__contains__, get_parameters(op))
    positional = [arguments.pop(x) for x in list(names) if not get_parameters(op)[x].kwarg_only]
    with node.graph.inserting_before(node):
        call = node.graph.call_function(op, tuple(positional), arguments)
    call.meta = node.meta | {"val": node.meta["val"][0]}
    for write in writes:
        node.graph.erase_node(write)
    for index, result in results.items():
        result.replace_all_uses_with([call, *buffers][index])
        node.graph.erase_node(result)
    node.graph.erase_node(node)


def _get_mutated_operands(node: Node) -> list[Node]:
    schema = get_schema(node.target)
    if schema is None or not schema.is_mutable:
        return []
    arguments = get_arguments(node)
    values = [
        arguments[name]
        for name, parameter in get_parameters(node.target).items()
        if parameter.alias_info and parameter.alias_info.is_write
    ]
    return [value for value in values if isinstance(value, Node)]


def _get_aliased_operand(node: Node) -> Node | None:
    """Return the operand whose storage the result of `node` may share."""
    first = node.args[0] if node.op == "call_function" and node.args else None
    if not isinstance(first, Node):
        return None
    if is_getitem(node):
        return first if _get_aliased_operand(first) else None
    if is_op(node, aten.to):
        return first if get_dtype(first) == get_dtype(node) else None
    # These may return their input, although their schemas do not say so.
    if is_op(node, aten.dropout, aten.feature_dropout, aten.type_as):
        return first
    schema = get_schema(node.target)
    return first if schema and any(result.alias_info for result in schema.returns) else None


def _get_storage_root(node: Node) -> Node:
    while operand := _get_aliased_operand(node):
        node = operand
    return node


def _find_aliases(root: Node, excluded: Node | None = None) -> list[Node]:
    """Return `root` and all its views in graph order, except `excluded` and the views of that."""

    def get_views(node: Node) -> list[Node]:
        views = [user for user in node.users if _get_aliased_operand(user) is node]
        return [view for view in views if view is not excluded]

    return sorted(find_reachable([root], get_views))


def _fold_constant_writes(root: Node) -> None:
    """Replace a tensor that is filled in place from constants, like a window mask, with its value.

    Every read of the tensor must follow the last write.
    """
    if is_erased(root) or root.op != "call_function" or not is_tensor(root):
        return
    aliases = _find_aliases(root)
    users = {user for alias in aliases for user in alias.users}
    writes = sorted(user for user in users if set(_get_mutated_operands(user)) & set(aliases))
    if not set(aliases).issuperset(writes) or not has_static_shape(root):
        return
    if any(user < writes[-1] for user in users.difference(aliases)):
        return
    nodes = sorted(find_reachable(writes, get_value_operands))
    for node in nodes:
        if (tensor := get_stored_tensor(node)) is not None:
            is_constant = not (tensor.requires_grad or _is_mutated(node))
        else:
            is_constant = node in aliases or (is_pure_op(node) and not _is_mutated(node))
        if not is_constant or not is_tensor(node) or not has_static_shape(node):
            return
    if not is_pure_op(root) or not all(map(_writes_only_values, writes)):
        return
    if root.meta["val"].numel() > MAX_ADDED_ELEMENTS or not root.meta["val"].is_contiguous():
        return
    values: dict[Node, Tensor] = {}
    for node in nodes:
        constant = get_constant(node)
        values[node] = evaluate_node(node, values) if constant is None else constant
    constant_node = Editor(root).constant(values[root])
    for write in reversed(writes):
        write.replace_all_uses_with(source(write))
        write.graph.erase_node(write)
    replace_node(root, constant_node)


def _writes_only_values(write: Node) -> bool:
    """Return whether an in-place op is deterministic, and keeps the shape of its first operand."""
    assert isinstance(write.target, OpOverload)
    excluded_tags = {torch.Tag.nondeterministic_seeded, torch.Tag.inplace_view}
    is_first_operand = _get_mutated_operands(write) == [write.args[0]]
    return is_first_operand and excluded_tags.isdisjoint(write.target.tags)


def _is_mutated(node: Node) -> bool:
    aliases = _find_aliases(_get_storage_root(node))
    return any(alias in _get_mutated_operands(user) for alias in aliases for user in alias.users)


def _make_functional(node: Node) -> None:
    """Replace an in-place op with its functional form, if no later node sees the write."""
    functional_op, operand = _get_functional_op(node), _get_aliased_operand(node)
    if functional_op is None or operand is None or is_op(node, aten.copy_):
        return
    root = _get_storage_root(operand)
    if root.op != "call_function":  # the caller sees a write to an input or a buffer
        return
    aliases = _find_aliases(root, excluded=node)
    if any(user > node for alias in aliases for user in alias.users):
        return
    editor = Editor(node)
    replacement = editor(functional_op, *node.args, **node.kwargs)
    if get_dtype(replacement) != get_dtype(node):
        replacement = editor(aten._to_copy.default, replacement, dtype=get_dtype(node))
    node.replace_all_uses_with(replacement)
    node.graph.erase_node(node)


def _get_functional_op(node: Node) -> OpOverload | None:
    """Return `aten.add.Tensor` for a call of `aten.add_.Tensor`."""
    namespace, name, overload_name = str(node.target).split(".")
    packet = getattr(getattr(torch.ops, namespace), name.removesuffix("_"), None)
    op = getattr(packet, overload_name, None)
    return None if op is node.target else op


def _isolate_tensor(root: Node) -> None:
    """Mark a mutated tensor and its views, and give each of their consumers a clone."""
    if root.op == "call_function":
        clone = Editor.insert_after(root)(aten.clone.default, root)
        replace_node(root, clone)
        root = clone
    if any(map(_is_llm_op, root.users)):
        _drop_identity_views(root)
    aliases = _find_aliases(root)
    for alias in aliases:
        alias.meta[IS_MUTATED] = True
    # ExecuTorch's LLM ops are never quantized or folded, and a clone would copy the whole cache.
    if all(map(_is_llm_op, root.users)):
        return
    for alias in filter(is_tensor, aliases):
        for user in list(alias.users):
            is_consumer = user.op == "call_function" and IS_MUTATED not in user.meta
            if is_consumer and not _get_mutated_operands(user):
                user.replace_input_with(alias, Editor(user)(aten.clone.default, alias))
    if root.op == "get_attr":
        _prevent_constant_folding(root)


def _is_llm_op(node: Node) -> bool:
    return getattr(node.target, "namespace", None) == "llama"


def _drop_identity_views(cache: Node) -> None:
    """Remove the casts and the pairs of transpositions through which export_llm reads a cache."""
    axis_orders = {cache: list(range(cache.meta["val"].dim()))}
    for view in _find_aliases(cache)[1:]:
        order = list(axis_orders.get(source(view), ()))
        if order and is_op(view, aten.transpose):
            first, second = get_arguments(view)["dim0"], get_arguments(view)["dim1"]
            order[first], order[second] = order[second], order[first]
        if order and is_op(view, aten.transpose, aten.to, aten.alias):
            axis_orders[view] = order
    for view, order in reversed(axis_orders.items()):
        for check in [user for user in view.users if "_assert_tensor_metadata" in str(user.target)]:
            cache.graph.erase_node(check)
        if view is not cache and (order == axis_orders[cache] or not view.users):
            view.replace_all_uses_with(cache)
            cache.graph.erase_node(view)


def _prevent_constant_folding(buffer: Node) -> None:
    """Read a mutated buffer through an `alias`, and copy that back at the end of the graph.

    `convert_pt2e` folds everything that reads only stored tensors, unless it sees a `copy_` into
    them, and even then it runs their direct users. Lowering removes both new nodes.
    """
    first_user = min(user for user in buffer.users if user.op == "call_function")
    view = Editor(first_user)(aten.alias.default, buffer)
    replace_node(buffer, view)
    write = Editor(buffer.graph.output_node(), like=first_user)(aten.copy_.default, buffer, view)
    view.meta[IS_MUTATED] = write.meta[IS_MUTATED] = True
