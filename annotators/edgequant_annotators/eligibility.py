"""Whether a node can be quantized at all, and if not, why."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch._subclasses import FakeTensor
from torch.fx import Node

from .annotator import Annotator
from .arguments import get_arguments, get_op_name, get_stored_tensor

# The square of a larger number, summed over a tensor, overflows float32 in range searches.
MAX_SCALAR = 1e15
_SIZE_TYPES = (torch.SymInt, torch.SymFloat, torch.SymBool, int, float)
# The argument that holds the value of each op that fills a tensor.
_FILL_ARGUMENTS = {
    "aten.full": "fill_value",
    "aten.full_like": "fill_value",
    "aten.new_full": "fill_value",
    "aten.fill": "value",
    "aten.scalar_tensor": "s",
}


@dataclass(frozen=True)
class Verdict:
    """Truthy if the node may be quantized. `str()` gives the reason."""

    refusal: str | None = None

    def __bool__(self) -> bool:
        return self.refusal is None

    def __str__(self) -> str:
        return self.refusal or "its inputs and output are floating-point tensors"


def is_ok_for_quantization(node: Node, annotator: Annotator | None = None) -> Verdict:
    """Check that a node's inputs and output are floating-point tensors that can be observed.

    Args:
        node: An op call with `meta["val"]`.
        annotator: Restricts the check to the values that have a role, so that an embedding's
            indices or a comparison's result may be integers. Without it, all are checked.
    """
    values = _iterate_annotated_values(node, annotator) if annotator else _iterate_all_values(node)
    for label, value in values:
        if problem := _describe_problem(value):
            return Verdict(f"{label} {problem}")
    if annotator and (missing_names := annotator.roles.keys() - get_arguments(node).keys()):
        return Verdict(f"{node.target} has no operand '{min(missing_names)}'")
    return Verdict()


def _iterate_all_values(node: Node) -> Iterator[tuple[str, object]]:
    for operand in node.all_input_nodes:
        if not isinstance(operand.meta.get("val"), _SIZE_TYPES):
            yield f"input '{operand.name}'", operand
    for name, value in get_arguments(node).items():
        if isinstance(value, float) or (isinstance(value, int) and name == "other"):
            yield f"operand '{name}'", value
    yield "its output", node


def _iterate_annotated_values(node: Node, annotator: Annotator) -> Iterator[tuple[str, object]]:
    for name, _, value in annotator.bind_roles(node):
        yield f"operand '{name}'", value
    if annotator.output:
        yield "its output", node


def _describe_problem(value: object) -> str | None:
    scalar = _get_scalar(value)
    if scalar is not None and not abs(scalar) <= MAX_SCALAR:
        return f"is the scalar {scalar:g}, too large to observe"
    if not isinstance(value, Node):
        return None
    example = value.meta.get("val")
    if example is None:
        return "has no metadata (meta['val'] is missing)"
    for element in example if isinstance(example, list | tuple) else [example]:
        if not isinstance(element, FakeTensor):
            return f"is not a floating-point tensor: it holds a {type(element).__name__}"
        if not element.is_floating_point():
            return f"is not a floating-point tensor: it holds {element.dtype}"
    return None


def _get_scalar(value: object) -> float | None:
    """Return the value of a Python number, a one-element constant or a filled tensor."""
    if isinstance(value, int | float):
        return value
    if (tensor := get_stored_tensor(value)) is not None:
        return float(tensor.detach()) if tensor.numel() == 1 else None
    if isinstance(value, Node) and (name := _FILL_ARGUMENTS.get(get_op_name(value.target))):
        return _get_scalar(get_arguments(value).get(name))
    return None
