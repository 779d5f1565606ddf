"""Checks a batch against the inputs that a graph was exported with."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import SymInt, Tensor
from torch.fx import Graph, Node

from ..errors import EdgequantError, get_first_line
from ..graph.masks import is_mask_input
from ..graph.nodes import is_op
from ..graph.provenance import get_module_path

aten = torch.ops.aten

# One value for each flat input of a program.
type Sample = list[object]
# One entry for each flat input; `None` for an input that is not a tensor.
type InputSpecs = Sequence[InputSpec | None]

# The upper bound of a dynamic size that has none.
UNBOUNDED = 2**62
# Ops whose result holds every element of their first argument.
_VALUE_PRESERVING_OPS = (
    *(aten.view, aten.reshape, aten.flatten, aten.squeeze, aten.unsqueeze, aten.expand),
    *(aten.permute, aten.transpose, aten.t, aten.contiguous, aten.clone, aten.to, aten._to_copy),
)


@dataclass(frozen=True)
class InputSpec:
    """One tensor input of a graph.

    Attributes:
        name: The input's name in error messages.
        bounds: The minimum and maximum size of each axis.
        example: The shape at export.
        dtype: The element type.
        device: The device at export.
        is_mask: Whether the input is an additive mask, and so may contain minus infinity.
        vocabulary_size: The row count of the smallest embedding that the input indexes, if any.
    """

    name: str
    bounds: tuple[tuple[int, int], ...]
    example: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    is_mask: bool = False
    vocabulary_size: int | None = None

    @classmethod
    def from_placeholder(cls, placeholder: Node) -> InputSpec | None:
        """Return the specification of `placeholder`, or `None` if it is not a tensor."""
        value = placeholder.meta.get("val")
        if not isinstance(value, Tensor):
            return None
        return cls(
            name=placeholder.name,
            bounds=tuple(map(_get_size_bounds, value.shape)),
            example=tuple(map(_get_example_size, value.shape)),
            dtype=value.dtype,
            device=value.device,
            is_mask=is_mask_input(placeholder),
            vocabulary_size=min(_find_embedding_sizes(placeholder), default=None),
        )

    @property
    def shape(self) -> tuple[int | None, ...]:
        """The shape, with `None` for each dynamic size."""
        return tuple(low if low == high else None for low, high in self.bounds)

    def accepts_shape(self, shape: Sequence[int]) -> bool:
        """Return whether `shape` has this input's rank and lies within its bounds."""
        if len(shape) != len(self.bounds):
            return False
        return all(
            low <= size <= high for (low, high), size in zip(self.bounds, shape, strict=True)
        )

    def require_tensor(self, value: object) -> Tensor:
        """Return `value`, or raise if it is not a tensor."""
        if not isinstance(value, Tensor):
            raise EdgequantError(f"Input '{self.name}' is a {type(value).__name__}, not a tensor.")
        return value

    def check_value(self, value: object) -> None:
        """Raise unless `value` has a valid shape, dtype and elements for this input."""
        tensor = self.require_tensor(value)
        if not self.accepts_shape(tensor.shape):
            raise self.create_shape_error(tensor)
        if tensor.dtype != self.dtype:
            raise EdgequantError(
                f"Input '{self.name}' has dtype {tensor.dtype}, but the model takes {self.dtype}."
            )
        if not tensor.is_floating_point():
            self._check_indices(tensor)
        elif not tensor.sum().isfinite():
            self._check_finite(tensor)

    def create_shape_error(self, tensor: Tensor) -> EdgequantError:
        """Return the error for a `tensor` whose shape this input does not accept."""
        expected = ", ".join(format_bounds(*bounds) for bounds in self.bounds)
        message = (
            f"Input '{self.name}' has shape {list(tensor.shape)}, but the model takes [{expected}]."
        )
        rank = len(self.bounds)
        if rank >= 3 and tensor.dim() in (rank - 1, rank):
            *spatial_sizes, channel_count = tensor.shape[1 - rank :]
            if self.accepts_shape((self.example[0], channel_count, *spatial_sizes)):
                message += (
                    " The data look channels-last: move their last axis after the batch axis."
                )
        return EdgequantError(message)

    def _check_finite(self, tensor: Tensor) -> None:
        if tensor.isnan().any():
            raise EdgequantError(f"The calibration data for input '{self.name}' contain NaN.")
        if tensor.isposinf().any() or (tensor.isneginf().any() and not self.is_mask):
            raise EdgequantError(f"The calibration data for input '{self.name}' contain infinity.")

    def _check_indices(self, tensor: Tensor) -> None:
        if self.vocabulary_size is None:
            return
        indices = tensor.long()
        invalid = indices[(indices < 0) | (indices >= self.vocabulary_size)]
        if invalid.numel():
            raise EdgequantError(
                f"Input '{self.name}' contains the token id {int(invalid[0])}, which is out of "
                f"range: the model's embedding has {self.vocabulary_size} rows, for ids 0 to "
                f"{self.vocabulary_size - 1}. Check that the tokenizer belongs to this model."
            )


def get_input_specs(graph: Graph) -> list[InputSpec | None]:
    """Return one entry for each placeholder of `graph`; `None` for those that are not tensors."""
    return [InputSpec.from_placeholder(node) for node in graph.find_nodes(op="placeholder")]


def check_inputs(specs: InputSpecs, values: Sequence[object]) -> None:
    """Raise unless each of the flat `values` is valid for its entry of `specs`."""
    for spec, value in zip(specs, values, strict=True):
        if spec:
            spec.check_value(value)


def create_index_error(
    node: Node, values: Mapping[Node, object], error: IndexError
) -> EdgequantError:
    """Return the error for an index that the model computes from its inputs, and that is invalid.

    Args:
        node: The op that raised `error`.
        values: The values of its operands.
        error: PyTorch's error, which names neither the op nor the index.
    """
    reason = get_first_line(error)
    match [values[operand] for operand in node.all_input_nodes]:
        case [Tensor() as weight, Tensor() as ids] if is_op(node, aten.embedding):
            reason = (
                f"its ids are {int(ids.min())} to {int(ids.max())}, but the embedding has "
                f"{len(weight)} rows. Check the tokenizer and the sequence length"
            )
    location = get_module_path(node) or node.name
    return EdgequantError(f"The data give an index out of range at '{location}': {reason}.")


def _find_embedding_sizes(node: Node) -> Iterator[int]:
    """Yield the row count of each embedding that all elements of `node` index."""
    for user in node.users:
        if is_op(user, *_VALUE_PRESERVING_OPS) and user.args[0] is node:
            yield from _find_embedding_sizes(user)
        elif is_op(user, aten.embedding, aten.embedding_bag) and user.args[1] is node:
            row_count = user.all_input_nodes[0].meta["val"].shape[0]
            if isinstance(row_count, int):
                yield row_count


def _get_size_bounds(size: int | SymInt) -> tuple[int, int]:
    if isinstance(size, int):
        return size, size
    assert size.node.shape_env is not None
    value_range = size.node.shape_env.bound_sympy(size.node.expr)
    # Export assumes that a dynamic size is at least 2, but its graphs also run with 1.
    low = int(value_range.lower) if value_range.lower > 2 else 1
    return low, int(min(value_range.upper, UNBOUNDED))


def _get_example_size(size: int | SymInt) -> int:
    if isinstance(size, int):
        return size
    return int(size.node.hint or max(_get_size_bounds(size)[0], 2))


def format_bounds(low: int, high: int) -> str:
    """Return a range of sizes as text, as in "1 to 8"."""
    if high == UNBOUNDED:
        return "any" if low == 1 else f"{low} or more"
    return str(low) if low == high else f"{low} to {high}"
