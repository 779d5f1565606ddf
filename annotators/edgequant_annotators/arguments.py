"""Access to a node's arguments by schema name, so that all spellings of a call look the same."""

from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload, OpOverloadPacket
from torch.fx import Node

type Op = OpOverload | OpOverloadPacket
# An op's argument: a node, a number, a list and so on. Only the op's schema gives its type.
type Argument = Any


@cache
def get_op_name(op: object) -> str:
    """Return the name without overload or in-place suffix: `aten.add` for `aten.add_.Tensor`."""
    if isinstance(op, OpOverload):
        op = op.overloadpacket
    if not isinstance(op, OpOverloadPacket):
        return getattr(op, "__name__", str(op))
    name = str(op)
    return name if name.endswith("__") else name.removesuffix("_")


def get_schema(op: object) -> torch.FunctionSchema | None:
    """Return the schema of an op overload, or `None` for any other call target."""
    return op._schema if isinstance(op, OpOverload) else None


@cache
def get_parameters(op: object) -> dict[str, torch.Argument]:
    """Return an op's parameters by name, in order. The schema's `self` is called `input`."""
    schema = get_schema(op)
    parameters = schema.arguments if schema else []
    return {_normalize_name(parameter.name): parameter for parameter in parameters}


def _normalize_name(name: str) -> str:
    return "input" if name == "self" else name


@cache
def _get_defaults(op: object) -> dict[str, Argument]:
    return {name: parameter.default_value for name, parameter in get_parameters(op).items()}


def get_arguments(node: Node) -> dict[str, Argument]:
    """Return every argument of an op call by name, with the defaults filled in."""
    if not isinstance(node.target, OpOverload):
        return {}
    defaults = _get_defaults(node.target)
    keywords = {_normalize_name(name): value for name, value in node.kwargs.items()}
    return defaults | dict(zip(defaults, node.args, strict=False)) | keywords


def to_list(operand: Argument) -> list[Argument]:
    """Return the elements of a list operand, or a single operand in a list, without `None`s."""
    elements = operand if isinstance(operand, list | tuple) else [operand]
    return [element for element in elements if element is not None]


def get_stored_tensor(node: object) -> Tensor | None:
    """Return the tensor that a `get_attr` node reads, or `None` for anything else."""
    if not isinstance(node, Node) or node.op != "get_attr":
        return None
    value: object = node.graph.owning_module
    for name in str(node.target).split("."):
        value = getattr(value, name, None)
    return value if isinstance(value, Tensor) else None


def get_shape(node: Node) -> tuple[int, ...]:
    """Return the sizes of a node's tensor. As in `torch.Size`, a dynamic one is a `SymInt`."""
    return tuple(node.meta["val"].shape)


def has_static_shape(node: Node) -> bool:
    return all(isinstance(size, int) for size in get_shape(node))
