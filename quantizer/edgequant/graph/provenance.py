"""The origin of each node in the user's model. Passes copy it to the nodes that they create."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from torch.fx import Node

from .nodes import get_short_op_name

# The keys in a node's meta, and ExecuTorch's key in `meta["custom"]`.
PROVENANCE = "edgequant_origin"
PARAMETERS = "edgequant_parameters"
TAG = "delegate_constant_tag"


@dataclass(frozen=True)
class Provenance:
    """The name and op of a node in the exported graph."""

    name: str
    op: str


def get_provenance(node: Node) -> Provenance:
    return node.meta.get(PROVENANCE) or Provenance(node.name, get_short_op_name(node))


def get_module_stack(node: Node) -> list[tuple[str, str]]:
    """Return the path and type of each module around the node, outermost first."""
    stack = (node.meta.get("nn_module_stack") or {}).values()
    return [
        (path, getattr(module_type, "__qualname__", module_type)) for path, module_type in stack
    ]


def get_module_path(node: Node) -> str:
    return next((path for path, _ in reversed(get_module_stack(node))), "")


def get_source_line(node: Node) -> str:
    """Return the innermost `file:line` of the node's stack trace that is outside torch."""
    frames = re.findall(r'File "(.+)", line (\d+)', node.meta.get("stack_trace") or "")
    user_frames = [frame for frame in frames if not re.search(r"[/\\]torch[/\\]", frame[0])]
    return ":".join((user_frames or frames)[-1]) if frames else ""


def get_parameter_names(node: Node) -> tuple[str, ...]:
    """Return the names of the model's tensors that a constant is from, the main one first."""
    own_names = (str(node.target),) if node.op == "get_attr" else ()
    return tuple(node.meta.get(PARAMETERS, own_names))


def get_external_tag(node: Node) -> str | None:
    """Return the name of the external file in which a constant is stored, if any."""
    tag: str | None = node.meta.get("custom", {}).get(TAG)
    return tag


def set_external_tag(node: Node, name: str | None) -> None:
    if name != get_external_tag(node):
        node.meta["custom"] = node.meta.get("custom", {}) | {TAG: name}


def copy_provenance(node: Node, parent: Node) -> None:
    """Give a new op the name, module stack and stack trace of the op that it replaces."""
    node.meta[PROVENANCE] = get_provenance(parent)
    for key in ("nn_module_stack", "stack_trace"):
        if key in parent.meta:
            node.meta[key] = parent.meta[key]
    if parent.op == "call_function" and "custom" in parent.meta:
        node.meta["custom"] = dict(parent.meta["custom"])


def copy_constant_provenance(node: Node, parents: Sequence[Node]) -> None:
    """Give a new constant the parameter names of `parents`, and their first external tag."""
    names = (name for parent in parents for name in get_parameter_names(parent))
    node.meta[PARAMETERS] = tuple(dict.fromkeys(names))
    set_external_tag(node, next(filter(None, map(get_external_tag, parents)), None))
