"""The planner's result."""

from dataclasses import dataclass

from torch.fx import Graph, Node

from edgequant_annotators import Activation, Annotator

from ..config.recipe import FLOAT
from ..graph.nodes import NODE_CONFIG, get_sole_user
from ..numerics.lookup_tables import LookupTable
from ..scheme import Format


@dataclass(frozen=True)
class NodeConfig:
    """How one op is quantized, and why.

    Attributes:
        format: The op's format, or `None` if it stays float.
        reason: Why it has that format, for the report.
        annotator: The roles of its operands, if it is quantized.
        is_fused: Whether the op is a clamp that its producer applies, with no rounding between.
        saturated: The names of the operands and results whose mask values may saturate.
        lookup_table: The op's function, if the backend interpolates it.
    """

    format: Format | None
    reason: str
    annotator: Annotator | None = None
    is_fused: bool = False
    saturated: frozenset[str] = frozenset()
    lookup_table: LookupTable | None = None

    @property
    def name(self) -> str:
        """The name of the format."""
        return self.format.name if self.format else FLOAT

    @property
    def bits(self) -> int:
        """The bit width of the integers that the op reads, or 0."""
        return self.format.activation.bits if self.format and self.is_static else 0

    @property
    def is_half_precision(self) -> bool:
        return self.format is not None and self.format.is_half_precision

    @property
    def accumulates_in_half_precision(self) -> bool:
        return self.format is not None and self.format.is_float

    @property
    def is_static(self) -> bool:
        """Whether the op reads and writes integers with calibrated qparams."""
        if self.format is None or self.annotator is None or self.format.activation.dynamic:
            return False
        return any(isinstance(role, Activation) for role in self.annotator.roles.values())


type Plan = dict[Node, NodeConfig]


def get_fused_activation(node: Node, plan: Plan) -> Node | None:
    """Return the clamp that follows `node` with no rounding in between, if there is one."""
    user = get_sole_user(node)
    return user if user in plan and plan[user].is_fused else None


def get_node_config(node: Node) -> NodeConfig | None:
    """Return the configuration of an op in an annotated or converted graph."""
    return node.meta.get(NODE_CONFIG)


def read_plan(graph: Graph) -> Plan:
    """Return the plan that a graph was annotated with."""
    return {node: config for node in graph.nodes if (config := get_node_config(node))}
