"""An annotator is a value: a set of ops, a role for each operand, and conditions."""

import copy
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import Self

from torch.fx import Node

from .arguments import Argument, Op, get_arguments, get_op_name, to_list
from .roles import UNBOUNDED, Activation, Bias, Interval, Role, SameAs, Weight


@dataclass(frozen=True)
class Condition:
    """A requirement on a node.

    Attributes:
        predicate: Returns whether a node meets the requirement.
        reason: What the report says about a node that does not.
    """

    predicate: Callable[[Node], bool]
    reason: str


def _instantiate_role(role: Role | type[Activation | Weight | Bias]) -> Role:
    return role() if isinstance(role, type) else role


class Annotator:
    """How a set of ops is quantized: `Annotator(aten.mul, input=Activation, other=Activation)`.

    Args:
        ops: The ops to match, in every overload and in their in-place variants.
        output: The role of the result. `None` leaves it as it is, as for a comparison.
        roles: A role for each quantized operand, by its name in the op's schema. The schema's
            `self` is called `input`. A role's class stands for its default instance.
    """

    def __init__(
        self,
        *ops: Op,
        output: Activation | SameAs | type[Activation] | None = Activation,
        **roles: Role | type[Activation | Weight | Bias],
    ) -> None:
        self.ops = ops
        self.roles = {name: _instantiate_role(role) for name, role in roles.items()}
        self.output = None if output is None else _instantiate_role(output)
        self.conditions: tuple[Condition, ...] = ()
        # The names of the activation ops that the backend fuses into these ops.
        self.fuses: frozenset[str] = frozenset()
        for role in (*self.roles.values(), self.output):
            if isinstance(role, SameAs) and role.operand not in self.roles:
                raise ValueError(f"{self}: {role} names no operand of {sorted(self.roles)}")

    def then(self, *activations: Annotator) -> Self:
        """Return a copy for a backend that fuses any of `activations` into these ops."""
        fused = copy.copy(self)
        fused.fuses |= {name for activation in activations for name in activation.names}
        return fused

    def where(self, *conditions: Condition) -> Self:
        """Return a copy that quantizes only the nodes that meet all `conditions`."""
        restricted = copy.copy(self)
        restricted.conditions += conditions
        return restricted

    def remove_ops(self, names: Collection[str]) -> Self:
        """Return an annotator for the ops that are not in `names`, such as `aten.add`."""
        remaining_ops = tuple(op for op in self.ops if get_op_name(op) not in names)
        if remaining_ops == self.ops:
            return self
        restricted = copy.copy(self)
        restricted.ops = remaining_ops
        return restricted

    def bind_roles(self, node: Node) -> Iterator[tuple[str, Role, Argument]]:
        """Yield the name, role and value of each operand with a role, and of each list element."""
        arguments = get_arguments(node)
        for name, role in self.roles.items():
            for value in to_list(arguments.get(name)):
                yield name, role, value

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(get_op_name(op) for op in self.ops)

    @property
    def has_weight(self) -> bool:
        return any(isinstance(role, Weight) for role in self.roles.values())

    @property
    def keeps_scale(self) -> bool:
        """Whether the output shares the qparams of an operand."""
        return isinstance(self.output, SameAs)

    @property
    def has_fixed_qparams(self) -> bool:
        """Whether the backend dictates the range of an operand or of the output."""
        roles = (*self.roles.values(), self.output)
        return any(isinstance(role, Activation) and role.fixed for role in roles)

    def __repr__(self) -> str:
        return f"Annotator({', '.join(self.names)})"


def mover(*ops: Op) -> Annotator:
    """Return an annotator for `ops` whose output keeps the qparams of their `input`."""
    return Annotator(*ops, input=Activation, output=SameAs("input"))


def unary(*ops: Op, within: Interval = UNBOUNDED) -> Annotator:
    """Return an annotator for ops with one quantized `input` and their own output qparams.

    Args:
        ops: The ops to match.
        within: The input interval outside which the ops saturate or are undefined.
    """
    return Annotator(*ops, input=Activation(within))
