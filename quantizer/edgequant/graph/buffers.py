"""Mutable buffers: the tensors that a graph writes to and keeps between calls."""

import copy
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager

from torch import Tensor, nn
from torch.fx import GraphModule

from edgequant_annotators.arguments import get_stored_tensor

from .nodes import IS_MUTATED


def get_mutable_buffers(module: GraphModule) -> dict[str, Tensor]:
    """Return the buffers that `isolate_mutations` has marked, by attribute path."""
    nodes = (node for node in module.graph.find_nodes(op="get_attr") if IS_MUTATED in node.meta)
    return {str(n.target): value for n in nodes if (value := get_stored_tensor(n)) is not None}


def snapshot_buffers(module: GraphModule) -> dict[str, Tensor]:
    """Return copies of the mutable buffers."""
    return {name: value.detach().clone() for name, value in get_mutable_buffers(module).items()}


def restore_buffers(module: GraphModule, snapshot: Mapping[str, Tensor]) -> None:
    """Copy the values of `snapshot` into the mutable buffers."""
    for name, value in get_mutable_buffers(module).items():
        value.detach_().copy_(snapshot[name])


@contextmanager
def preserve_buffers(module: GraphModule) -> Iterator[Mapping[str, Tensor]]:
    """Yield a snapshot of the mutable buffers, and restore it on exit."""
    snapshot = snapshot_buffers(module)
    try:
        yield snapshot
    finally:
        restore_buffers(module, snapshot)


def clone_mutable_buffers(module: GraphModule, names: Iterable[str] | None = None) -> GraphModule:
    """Give `module` its own copy of each mutable buffer, or of the attributes in `names`."""
    for name in get_mutable_buffers(module) if names is None else names:
        path, _, attribute = name.rpartition(".")
        parent_module = module.get_submodule(path)
        value = getattr(parent_module, attribute)
        clone = value.detach().clone()
        if isinstance(value, nn.Parameter):
            clone = nn.Parameter(clone, requires_grad=False)
        setattr(parent_module, attribute, clone)
    return module


def copy_graph(module: GraphModule) -> GraphModule:
    """Return a copy of `module` that shares its tensors, which no pass changes in place."""
    tensors = [*module.parameters(), *module.buffers(), *map(get_stored_tensor, module.graph.nodes)]
    return copy.deepcopy(module, {id(tensor): tensor for tensor in tensors if tensor is not None})
