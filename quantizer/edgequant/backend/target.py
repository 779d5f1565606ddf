"""The description of a backend, as an immutable value."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

from torch.export import ExportedProgram
from torch.fx import Graph, Node

from edgequant_annotators import Annotator, Condition
from edgequant_annotators.arguments import get_op_name

from ..graph.pass_manager import Pass, get_pass_name
from ..scheme import INT8, INT8_WEIGHT, Format
from .capabilities import Capabilities
from .limits import Limits

if TYPE_CHECKING:
    from executorch.exir import EdgeProgramManager, ExecutorchBackendConfig


@dataclass(frozen=True)
class Advice:
    """The format that the structure of the graph suggests for an op.

    Attributes:
        format: The name of a preset, or `"float"`.
        reason: What the report says about the choice.
        firm: Whether the advice also overrides a recipe, except for rules that name the op or node.
        cautious: Whether it is a conservative default, which the search may drop given data.
    """

    format: str
    reason: str
    firm: bool = False
    cautious: bool = False


@dataclass(frozen=True)
class Target:
    """A backend. If two annotators match the same op, the later one applies."""

    name: str
    annotators: Iterable[Annotator]
    # The presets. Ops with neither a rule nor advice get the first.
    formats: Iterable[Format] = (Format("int8", INT8, INT8_WEIGHT),)
    # Returns the ops that should have another format than the default.
    advise: Callable[[Graph], Mapping[Node, Advice]] = lambda graph: {}
    limits: Limits = field(default_factory=Limits)
    capabilities: Capabilities = field(default_factory=Capabilities)
    # The conditions that every quantized op must meet.
    conditions: tuple[Condition, ...] = ()
    # Float-to-float passes, which run after the canonical ones and before annotation.
    rewrites: tuple[Pass, ...] = ()
    # Passes that lowering needs for a correct program. They run in every flow, right after the
    # quantize and dequantize nodes are inserted, and cannot be disabled.
    workarounds: tuple[Pass, ...] = ()
    # Optimizations of the converted graph, which `Quantizer.fuse` runs.
    fusions: tuple[Pass, ...] = ()
    # The names of the rewrites and fusions to skip.
    disabled_passes: frozenset[str] = frozenset()
    # Entries that the partitioner expects in the `meta["custom"]` of each quantized op.
    marks: Mapping[str, Any] = field(default_factory=dict)
    # Lowers to an `EdgeProgramManager`.
    lower: Callable[[ExportedProgram], Any] | None = None
    # Lowers, and returns a function that runs the result on this machine.
    runner: Callable[[ExportedProgram], Callable[..., Any]] | None = None
    # Lowers, and returns the compiler's estimates: "cycles", "sram_kib" and "flash_kib".
    estimate: Callable[[ExportedProgram], Mapping[str, float]] | None = None
    # Format names from the fastest to the most precise, for the mixed-precision search.
    ladder: tuple[str, ...] = ()
    # The estimated cycles of an op of the float graph in a named format.
    cost: Callable[[Node, str], float] | None = None
    # The cost of converting one value between integers and float, or between two bit widths.
    conversion_cost: float = 0.0
    # The cost of converting one value between float32 and float16.
    cast_cost: float = 0.0
    description: str = ""
    # Returns the `ExecutorchBackendConfig` for `to_executorch`, such as one with a memory planner.
    backend_config: Callable[[], ExecutorchBackendConfig] | None = None
    # As `lower`, but first takes the bytes of scratch memory that a delegate should stay within.
    lower_within_scratch: Callable[[int, ExportedProgram], EdgeProgramManager] | None = None

    def __post_init__(self) -> None:
        for name in ("annotators", "formats", "rewrites", "workarounds", "fusions"):
            object.__setattr__(self, name, tuple(getattr(self, name)))

    @cached_property
    def presets(self) -> dict[str, Format]:
        return {format.name: format for format in self.formats}

    @cached_property
    def by_op(self) -> dict[str, Annotator]:
        return {name: annotator for annotator in self.annotators for name in annotator.names}

    def get_annotator(self, node: Node) -> Annotator | None:
        return self.by_op.get(get_op_name(node.target)) if node.op == "call_function" else None

    def extend(
        self,
        name: str,
        annotators: Iterable[Annotator] = (),
        *,
        rewrites: Iterable[Pass] = (),
        fusions: Iterable[Pass] = (),
        **changes: Any,
    ) -> Target:
        """Return a new target that is based on this one.

        Args:
            name: The name of the new target.
            annotators: Annotators to add. They take precedence over the existing ones.
            rewrites: Float passes to run after the existing ones.
            fusions: Passes for the converted graph to run after the existing ones.
            changes: New values of any other fields.
        """
        return dataclasses.replace(
            self,
            name=name,
            annotators=(*self.annotators, *annotators),
            rewrites=(*self.rewrites, *rewrites),
            fusions=(*self.fusions, *fusions),
            **changes,
        )

    def without(self, *annotators: Annotator) -> Target:
        """Return this target with the ops of `annotators`, and no others, left in float."""
        names = {name for annotator in annotators for name in annotator.names}
        remaining = [annotator.remove_ops(names) for annotator in self.annotators]
        return dataclasses.replace(self, annotators=[item for item in remaining if item.ops])

    def disable_passes(self, *names: str) -> Target:
        """Return this target without the named rewrites and fusions, built-in ones included.

        Args:
            names: Pass names, as the logger `edgequant.passes` shows them. An unknown name raises
                an `EdgequantError` when the target is used.
        """
        return dataclasses.replace(self, disabled_passes=self.disabled_passes.union(names))

    def omit_disabled_passes(self, passes: Iterable[Pass]) -> tuple[Pass, ...]:
        return tuple(item for item in passes if get_pass_name(item) not in self.disabled_passes)

    def __deepcopy__(self, memo: object) -> Target:
        """A target is immutable, so copies of a prepared model share it."""
        return self

    def __repr__(self) -> str:
        return f"Target({self.name!r})"
