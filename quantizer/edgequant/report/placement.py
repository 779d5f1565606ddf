"""Finds where each op runs in the lowered program."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace

from torch.fx import GraphModule, Node

from edgequant_annotators.arguments import get_op_name

from ..backend.target import Target
from ..config.recipe import FLOAT
from ..export.lowering import LoweredProgram
from ..graph.nodes import get_short_op_name, iterate_ops, source
from ..graph.provenance import get_provenance
from ..utils.terminal import suppress_stdout
from .model import CPU, CpuOpReport, OpReport, ProgramReport
from .views import Report

# The entry of `meta["custom"]` with an op's key. No other metadata survives export and lowering.
_OP_KEY = "edgequant_op"
_CPU_NAMESPACES = ("aten", "quantized_decomposed", "dim_order_ops")
# Control flow and arithmetic on sizes, which the report omits.
_IGNORED_NAMESPACES = (None, "higher_order", "executorch_prim")


def assign_op_keys(module: GraphModule) -> None:
    """Store in each op a key by which `add_placement` recognizes it after lowering."""
    nodes = [node for part in _iterate_graph_modules(module) for node in iterate_ops(part.graph)]
    keys = _create_keys((get_provenance(node).name, get_short_op_name(node)) for node in nodes)
    for node, key in zip(nodes, keys, strict=True):
        node.meta["custom"] = {_OP_KEY: key} | node.meta.get("custom", {})


def add_placement(report: Report, target: Target, lowered: LoweredProgram) -> Report:
    """Return `report` with the `program` and each op's `runs_on`, from a program with op keys."""
    keys = _create_keys((op.name, op.op) for op in report.ops)
    op_by_key = dict(zip(keys, report.ops, strict=True))
    # A fusion changes an op's key, but not the name in it.
    op_by_name = {op.name: op for op in report.ops}
    placement_by_key, cpu_nodes = _find_placements(
        lowered.graph_module, bool(lowered.info.backends)
    )
    name_counts = Counter(op.name for op in report.ops)
    placement_by_name = {
        _get_name(key): placement
        for key, placement in placement_by_key.items()
        if name_counts[_get_name(key)] == 1
    }
    ops = tuple(
        replace(op, runs_on=placement_by_key.get(key) or placement_by_name.get(op.name))
        for key, op in op_by_key.items()
    )
    cpu_ops = []
    for node in cpu_nodes:
        key = _get_key(node)
        op = op_by_key.get(key) or op_by_name.get(_get_name(key))
        cpu_ops.append(_create_cpu_op_report(node, op, target))
    delegate_count = sum(len(method.delegates) for method in lowered.info.methods.values())
    estimate = lowered.estimate
    if estimate is None and target.estimate and delegate_count:
        with suppress_stdout():
            estimate = dict(target.estimate(lowered.exported))
    program = ProgramReport(
        len(lowered.content),
        delegate_count,
        tuple(cpu_ops),
        estimate,
        lowered.info.libraries,
        lowered.ram_kib,
    )
    return replace(report, ops=ops, program=program)


def _find_placements(module: GraphModule, has_delegates: bool) -> tuple[dict[str, str], list[Node]]:
    """Return where the op with each key runs, and the nodes that run on the CPU."""
    placement_by_key: dict[str, str] = {}
    cpu_nodes = []
    delegate_count = 0
    for part in _iterate_graph_modules(module):
        for node in part.graph.nodes:
            namespace = getattr(node.target, "namespace", None)
            if get_op_name(node.target) == "executorch_call_delegate":
                delegate_count += 1
                delegate = getattr(part, str(source(node).target))
                for inner_node in delegate.original_module.graph.nodes:
                    placement_by_key.setdefault(_get_key(inner_node), f"delegate {delegate_count}")
            elif namespace in _IGNORED_NAMESPACES or "sym_size" in get_op_name(node.target):
                continue
            elif namespace in _CPU_NAMESPACES or (has_delegates and namespace == "cortex_m"):
                cpu_nodes.append(node)
                placement_by_key[_get_key(node)] = CPU
            else:
                placement_by_key.setdefault(_get_key(node), f"{namespace} kernel")
    return placement_by_key, cpu_nodes


def _create_cpu_op_report(node: Node, op: OpReport | None, target: Target) -> CpuOpReport:
    op_name = get_short_op_name(node).rpartition(".")[2]
    if "quantize" in op_name:
        reason = "it converts between float and integers"
    elif getattr(node.target, "namespace", None) == "cortex_m":
        reason = f"it is beyond the limits of {target.name}, so a CMSIS-NN kernel runs it"
    elif op is None:
        reason = "lowering added it"
    elif op.format == FLOAT:
        reason = f"it is not quantized: {op.reason}"
    else:
        reason = f"it is {op.format}, but ExecuTorch does not delegate it to {target.name}"
    return CpuOpReport(op_name, op.name if op else node.name, op.module if op else "", reason)


def _create_keys(names_and_ops: Iterable[tuple[str, str]]) -> Iterator[str]:
    """Yield a unique key for each op. The ops of a decomposition share a name, and are numbered."""
    counts: Counter[tuple[str, str]] = Counter()
    for name, op in names_and_ops:
        counts[name, op] += 1
        yield f"{name} {op} {counts[name, op]}"


def _get_name(key: str) -> str:
    return key.partition(" ")[0]


def _get_key(node: Node) -> str:
    return str(node.meta.get("custom", {}).get(_OP_KEY, ""))


def _iterate_graph_modules(module: GraphModule) -> Iterator[GraphModule]:
    """Yield `module` and the bodies of its control flow."""
    yield module
    for child in module.children():
        if isinstance(child, GraphModule):
            yield from _iterate_graph_modules(child)
