"""The node builder that all passes use, and helpers that remove nodes."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg

from edgequant_annotators.arguments import (
    Argument,
    get_arguments,
    get_parameters,
    get_stored_tensor,
    to_list,
)

from ..utils.upstream import (
    FakeTensor,
    FakeTensorMode,
    enter_fake_mode,
    get_module_members,
    is_erased,
)
from . import provenance
from .nodes import Size, count_dynamic_sizes, get_owning_module, is_same_size

aten = torch.ops.aten


class MatchFailure(Exception):  # noqa: N818 - control flow, not an error
    """Raised inside a rule to leave the graph unchanged. The message is logged as the reason."""


class Editor:
    """Creates nodes with their `meta["val"]` and provenance: `editor(aten.relu.default, x)`.

    Args:
        at: New nodes are inserted right before this node.
        like: The node whose provenance they get. The default is `at`.
    """

    def __init__(self, at: Node, like: Node | None = None) -> None:
        self.at = at
        self.like = like or at
        self.new_nodes: list[Node] = []

    @classmethod
    def insert_after(cls, node: Node) -> Editor:
        """Return an editor that inserts after `node`, with its provenance."""
        position = node.next
        while position.op == "placeholder":
            position = position.next
        return cls(position, like=node)

    def __call__(self, op: Callable[..., object], *args: Argument, **kwargs: Argument) -> Node:
        with self.at.graph.inserting_before(self.at):
            node = self.at.graph.call_function(op, args, kwargs)
        provenance.copy_provenance(node, self.like)
        self.new_nodes.append(node)
        infer_metadata(node)
        return node

    def beside(self, like: Node) -> Editor:
        """Return an editor at the same position whose nodes get the provenance of `like`."""
        editor = Editor(self.at, like)
        editor.new_nodes = self.new_nodes
        return editor

    def copy_node(self, node: Node, op: Argument = None, /, **changes: Argument) -> Node:
        """Create a copy of `node`, with its provenance.

        Args:
            node: The op call to copy.
            op: An op overload to call instead, whose parameters have the same order.
            changes: New values of arguments, by schema name.
        """
        op = op or node.target
        values = (get_arguments(node) | changes).values()
        args, kwargs = [], {}
        for parameter, value in zip(get_parameters(op).values(), values, strict=True):
            if not parameter.kwarg_only:
                args.append(value)
            elif value != parameter.default_value:
                kwargs[parameter.name] = value
        return self.beside(node)(op, *args, **kwargs)

    def constant(self, value: Tensor, *sources: Argument) -> Node:
        """Store a tensor in the module, and create the node that reads it.

        Args:
            value: The tensor.
            sources: The constants that it was computed from; other values are ignored. It gets
                their parameter names and external tag, and is a parameter if the first one is.
        """
        parents = [node for node in sources if get_stored_tensor(node) is not None]
        base_path = str(parents[0].target) if parents else f"{self.like.name}_constant"
        template = get_stored_tensor(parents[0]) if parents else None
        path = _register_tensor(get_owning_module(self.at), base_path, value, template)
        with self.at.graph.inserting_before(self.at):
            node = self.at.graph.create_node("get_attr", path)
        provenance.copy_constant_provenance(node, parents)
        self.new_nodes.append(node)
        infer_metadata(node)
        return node

    def create_scalar(self, value: float, like: Node) -> Node:
        """Store a scalar with the dtype and rank of `like`, so that backends need no cast."""
        example = like.meta["val"]
        sizes = [1] * example.dim()
        return self.constant(torch.full(sizes, value, dtype=example.dtype, device=example.device))

    def create_sizes(self, sizes: Sequence[Size]) -> list[Node | int]:
        """Return `sizes` as op arguments: a dynamic size becomes a node that computes it."""
        with self.at.graph.inserting_before(self.at):
            try:
                return self.at.graph.materialize_symints(sizes)
            except AssertionError as error:
                raise MatchFailure(f"the sizes {sizes} do not follow from the inputs") from error

    def reshape(self, node: Node, sizes: Sequence[Size]) -> Node:
        """Create a reshape. A single dynamic size is written as -1, which backends delegate."""
        if any(is_same_size(size, 0) for size in sizes):
            raise MatchFailure("the tensor is empty")
        if count_dynamic_sizes(sizes) > 1:
            return self(aten.reshape.default, node, self.create_sizes(sizes))
        static_sizes = [size if isinstance(size, int) else -1 for size in sizes]
        return self(aten.reshape.default, node, static_sizes)

    def permute(self, node: Node, order: Sequence[int]) -> Node:
        # The copy is contiguous, so a later reshape lowers to a view without a clone.
        return self(aten.permute_copy.default, node, list(order))

    def narrow(self, node: Node, dim: int, start: int, end: int) -> Node:
        """Create the slice `start:end` of axis `dim`."""
        return self(aten.slice_copy.Tensor, node, dim, start, end)


def _register_tensor(
    module: GraphModule, base_path: str, value: Tensor, template: Tensor | None
) -> str:
    """Store `value` under the first free path `{base_path}_{n}`, and return that path."""
    parent_path, _, base_name = base_path.rpartition(".")
    parent_module = module.get_submodule(parent_path)
    suffix = 1
    while hasattr(parent_module, f"{base_name}_{suffix}"):
        suffix += 1
    name, value = f"{base_name}_{suffix}", value.detach().contiguous()
    if isinstance(template, nn.Parameter) and value.is_floating_point():
        parent_module.register_parameter(name, nn.Parameter(value, template.requires_grad))
    else:
        parent_module.register_buffer(name, value)
    return f"{base_path}_{suffix}"


def infer_metadata(node: Node) -> None:
    """Set `meta["val"]` from the node's operands."""
    fake_mode = _get_fake_mode(node.graph)
    if node.op == "get_attr":
        if (value := get_stored_tensor(node)) is not None:
            with fake_mode:
                node.meta["val"] = torch.empty(value.shape, dtype=value.dtype, device=value.device)
        return
    args, kwargs = map_arg((node.args, node.kwargs), lambda operand: operand.meta.get("val"))
    assert callable(node.target)
    with enter_fake_mode(fake_mode), torch.no_grad():
        node.meta["val"] = node.target(*args, **kwargs)


def infer_missing_metadata(module: GraphModule) -> None:
    """Set `meta["val"]` on the nodes that torchao creates without it."""
    for node in module.graph.nodes:
        if node.op not in ("call_function", "get_attr") or "val" in node.meta:
            continue
        if all("val" in operand.meta for operand in node.all_input_nodes):
            infer_metadata(node)


def _get_fake_mode(graph: Graph) -> FakeTensorMode:
    values = (value for node in graph.nodes for value in to_list(node.meta.get("val")))
    return next(value.fake_mode for value in values if isinstance(value, FakeTensor))


def erase_unused(node: Node) -> None:
    """Erase `node` if it has no users, and then each node that only it used."""
    pending = [node]
    while pending:
        node = pending.pop()
        if not (node.users or is_erased(node) or node.is_impure(impure_random=False)):
            pending += node.all_input_nodes
            node.graph.erase_node(node)


def replace_node(node: Node, replacement: Node) -> None:
    """Make the users of `node` read `replacement`, which may itself read `node`."""
    node.replace_all_uses_with(replacement, delete_user_cb=lambda user: user is not replacement)
    erase_unused(node)


def drop_unused_tensors(module: GraphModule) -> None:
    """Delete the parameters, buffers and submodules that the graph no longer reads."""
    used_paths = {str(node.target) for node in module.graph.nodes if node.op != "call_function"}
    _prune_members(module, "", used_paths)


def _prune_members(module: nn.Module, prefix: str, used_paths: set[str]) -> bool:
    """Delete the unused members of `module`, and return whether any member is used."""
    has_used_member = False
    for name, member in get_module_members(module).items():
        is_used = prefix + name in used_paths
        if not is_used and isinstance(member, nn.Module):
            is_used = _prune_members(member, f"{prefix}{name}.", used_paths)
        if is_used:
            has_used_member = True
        elif isinstance(member, Tensor | nn.Module):
            delattr(module, name)
    return has_used_member
