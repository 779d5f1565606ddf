"""Graph passes as named values, and the loop that runs them."""

import itertools
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from edgequant_annotators.arguments import get_op_name

from ..errors import EdgequantError
from .editor import Editor, MatchFailure, drop_unused_tensors, erase_unused, replace_node
from .nodes import accesses_mutated_tensor, is_erased

logger = logging.getLogger("edgequant.passes")

# Rules that undo each other would loop for ever, so the number of applications is bounded.
MAX_APPLICATIONS_PER_NODE = 200

type Replacement = Callable[[Node, Editor], Node | None]
type GraphTransform = Callable[[GraphModule], object]


@dataclass(frozen=True, kw_only=True)
class PassMetadata:
    """What the pass manager knows about a pass.

    Attributes:
        name: The name in logs, in errors and in `Target.disable_passes`.
        runs_after: Names of passes that must come first, if they are in the same pipeline.
        folds_channel_scales: Whether the pass folds per-channel factors into layer weights,
            which would undo equalization.
    """

    name: str
    runs_after: tuple[str, ...] = ()
    folds_channel_scales: bool = False


@dataclass(frozen=True)
class Rewrite(PassMetadata):
    """A rule: `replacement` returns the node that replaces a call of one of `ops`, or `None`.

    A rule that edits the graph itself returns the node that it was given. With no `ops`, it
    matches every call. It is never applied to a node that reads or produces a mutated tensor.
    """

    ops: frozenset[str]
    replacement: Replacement


@dataclass(frozen=True)
class GraphPass(PassMetadata):
    """A pass that edits a whole graph in place."""

    transform: GraphTransform

    def __call__(self, module: GraphModule) -> None:
        self.transform(module)


type Pass = Rewrite | GraphTransform


def rewrite(
    *ops: object, runs_after: Sequence[str] = (), folds_channel_scales: bool = False
) -> Callable[[Replacement], Rewrite]:
    """Return a decorator that makes a function `(node, editor) -> node | None` into a rule.

    The rule has the name of the function.

    Args:
        ops: The ops to match, in any overload. With none, every call matches.
        runs_after: Names of passes that must precede this rule.
        folds_channel_scales: Whether the rule folds per-channel factors into layer weights.
    """
    return lambda replacement: Rewrite(
        frozenset(map(get_op_name, ops)),
        replacement,
        name=_get_function_name(replacement),
        runs_after=tuple(runs_after),
        folds_channel_scales=folds_channel_scales,
    )


def graph_pass(*, runs_after: Sequence[str]) -> Callable[[GraphTransform], GraphPass]:
    """Return a decorator that gives a whole-graph function an order constraint.

    A function without constraints is a pass as it is.

    Args:
        runs_after: Names of passes that must precede this one.
    """
    return lambda transform: GraphPass(
        transform, name=_get_function_name(transform), runs_after=tuple(runs_after)
    )


def get_pass_metadata(graph_pass: Pass) -> PassMetadata:
    """Return the name and the declarations of a pass. A plain function has only its `__name__`."""
    if isinstance(graph_pass, PassMetadata):
        return graph_pass
    return PassMetadata(name=_get_function_name(graph_pass))


def get_pass_name(graph_pass: Pass) -> str:
    return get_pass_metadata(graph_pass).name


def _get_function_name(function: object) -> str:
    if isinstance(function, partial):
        return _get_function_name(function.func)
    return getattr(function, "__name__", type(function).__name__)


def run_passes(module: GraphModule, passes: Iterable[Pass], limit: int | None = None) -> list[str]:
    """Apply passes to `module` in place, in order, and recompile it.

    Consecutive rules run together until none of them applies.

    Args:
        module: The graph to edit.
        passes: Rules and whole-graph passes.
        limit: The maximum number of applications, for bisecting. The graph is valid after each.

    Returns:
        A pass name for each successful application of a rule, and for each whole-graph pass.

    Raises:
        EdgequantError: If the order violates a `runs_after`, or rules do not converge.
    """
    passes = list(passes)
    check_pass_order(passes)
    applied_names = list(itertools.islice(_iterate_applications(module, passes), limit))
    module.graph.eliminate_dead_code()
    drop_unused_tensors(module)
    module.recompile()
    return applied_names


def check_pass_order(passes: Sequence[Pass]) -> None:
    """Raise an `EdgequantError` if a pass precedes one that it names in `runs_after`."""
    names = [get_pass_name(graph_pass) for graph_pass in passes]
    for index, graph_pass in enumerate(passes):
        for required_name in get_pass_metadata(graph_pass).runs_after:
            if required_name in names and names.index(required_name) > index:
                raise EdgequantError(
                    f"Pass {names[index]!r} must run after {required_name!r}, but precedes it."
                )


def _iterate_applications(module: GraphModule, passes: list[Pass]) -> Iterator[str]:
    for _, group in itertools.groupby(passes, lambda item: isinstance(item, Rewrite)):
        rules = []
        for graph_pass in group:
            if isinstance(graph_pass, Rewrite):
                rules.append(graph_pass)
            else:
                graph_pass(module)
                logger.debug("Ran %s", get_pass_name(graph_pass))
                yield get_pass_name(graph_pass)
        if rules:
            yield from _apply_until_fixed_point(module, rules)


def _apply_until_fixed_point(module: GraphModule, rules: list[Rewrite]) -> Iterator[str]:
    max_applications = MAX_APPLICATIONS_PER_NODE * (len(module.graph.nodes) + 10)
    application_count = 0
    while True:
        count_before_sweep = application_count
        for name in _sweep_graph(module, rules):
            application_count += 1
            if application_count > max_applications:
                raise EdgequantError(
                    f"Rewrite rules do not converge: {name!r} still applies after "
                    f"{max_applications} applications."
                )
            yield name
        if application_count == count_before_sweep:
            return
        drop_unused_tensors(module)


def _sweep_graph(module: GraphModule, rules: list[Rewrite]) -> Iterator[str]:
    """Visit each node in order, and each node that a rule creates right after that rule."""
    pending = list(reversed(module.graph.nodes))
    while pending:
        node = pending.pop()
        if is_erased(node) or node.op != "call_function" or "val" not in node.meta:
            continue
        if accesses_mutated_tensor(node):
            continue
        op_name = get_op_name(node.target)
        for rule in rules:
            if rule.ops and op_name not in rule.ops:
                continue
            if (new_nodes := _apply_rule(rule, node)) is not None:
                pending += reversed(new_nodes)
                logger.debug("Applied %s to %s", rule.name, node.name)
                yield rule.name
                break


def _apply_rule(rule: Rewrite, node: Node) -> list[Node] | None:
    """Return the nodes that the rule created, or `None` if it did not apply."""
    editor = Editor(node)
    try:
        replacement = rule.replacement(node, editor)
    except (MatchFailure, GuardOnDataDependentSymNode) as failure:
        logger.debug("Skipped %s at %s: %s", rule.name, node.name, failure)
        replacement = None
    if replacement is not None and replacement is not node:
        replace_node(node, replacement)
    for new_node in reversed(editor.new_nodes):
        erase_unused(new_node)
    return None if replacement is None else editor.new_nodes
