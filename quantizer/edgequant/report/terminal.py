"""The text view of a report."""

import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence

from rich.text import Text

from ..config.recipe import FLOAT
from ..errors import escape_unprintable
from ..utils.formatting import format_sections, format_size, format_table
from .model import CpuOpReport, OpReport, ReportData

# These limits keep the default view to about 50 lines.
_MAX_OP_LINES = 12
_MAX_CPU_OP_LINES = 4


def render_text(report: ReportData, all_ops: bool = False) -> Text:
    """Return the report as text.

    Args:
        report: The report's data.
        all_ops: Whether to list every op. Otherwise a large model's ops are grouped.
    """
    cpu_ops = report.program.cpu_ops if report.program else ()
    sections = {
        "Summary": format_table(report.summary.items()),
        "Needs attention": _format_attention(report),
        "Algorithms": format_table((x.name, x.detail) for x in report.algorithms),
    }
    if all_ops or len(cpu_ops) <= _MAX_CPU_OP_LINES:
        rows = ((op.op, op.name, op.module, op.reason) for op in cpu_ops)
        sections["Left on the CPU"] = format_table(rows)
    else:
        sections["Left on the CPU"] = _format_cpu_op_groups(cpu_ops)
    if all_ops or len(report.ops) <= _MAX_OP_LINES:
        sections["Ops"] = format_table(map(_get_op_cells, report.ops), highlight=FLOAT)
    else:
        title = "Ops, by block and format (the .html, .json and .txt reports list every op)"
        sections[title] = _format_op_groups(report.ops)
    return format_sections(sections)


def _format_attention(report: ReportData) -> list[Text]:
    lines = []
    for op, finding in report.attention:
        label = (escape_unprintable(op.label), "yellow")
        lines.append(Text.assemble("  ", label, " ", escape_unprintable(finding)))
        advice = ": ".join(filter(None, (op.source, op.change)))
        lines.append(Text(f"    {escape_unprintable(advice)}", "dim"))
    return lines


def _get_op_cells(op: OpReport) -> tuple[str, ...]:
    explanation = f"{op.reason}. {op.change}" if op.format == FLOAT else op.reason
    location = op.source.rpartition("/")[2]
    return op.name, op.op, op.module, location, op.format, _format_min_sqnr([op]), explanation


def _format_cpu_op_groups(cpu_ops: Sequence[CpuOpReport]) -> list[Text]:
    groups = _group_items(cpu_ops, lambda op: (op.op, _remove_names(op.reason)))
    groups.sort(key=len, reverse=True)
    shown = groups[:_MAX_CPU_OP_LINES]
    lines = format_table((f"{len(ops):>4}", ops[0].op, ops[0].reason) for ops in shown)
    return lines + _format_remainder(len(cpu_ops) - sum(map(len, shown)))


def _format_op_groups(ops: Sequence[OpReport]) -> list[Text]:
    """Return a line for each block and format, with the deepest blocks that fit the limit."""
    for depth in range(max(op.module.count(".") for op in ops) + 1, -1, -1):
        groups = _group_by_block(ops, depth)
        if len(groups) <= _MAX_OP_LINES:
            break
    rows = []
    for group in groups:
        stored_bytes = sum(op.stored_bytes for op in group)
        # The op with the largest weights represents the group.
        main_op = max(group, key=lambda op: op.stored_bytes)
        has_one_reason = len({_remove_names(op.reason) for op in group}) == 1
        rows.append(
            (
                f"{len(group):>4}",
                _get_block_pattern(main_op.module, depth) or "(model)",
                main_op.format,
                format_size(stored_bytes) if stored_bytes else "",
                _format_min_sqnr(group),
                main_op.reason if has_one_reason else f"{main_op.reason}, and other reasons",
            )
        )
    return format_table(rows, highlight=FLOAT)


def _group_by_block(ops: Sequence[OpReport], depth: int) -> list[list[OpReport]]:
    return _group_items(ops, lambda op: (_get_block_pattern(op.module, depth), op.format))


def _get_block_pattern(module: str, depth: int) -> str:
    """Return the first `depth` names of a module path, with `*` for a block's index."""
    return ".".join(re.sub(r"\d+$", "*", name) for name in module.split(".")[:depth])


def _group_items[T](items: Iterable[T], get_key: Callable[[T], Hashable]) -> list[list[T]]:
    groups = defaultdict(list)
    for item in items:
        groups[get_key(item)].append(item)
    return list(groups.values())


def _remove_names(reason: str) -> str:
    """Return `reason` without quoted names and numbers, so that similar reasons compare equal."""
    return re.sub(r"'[^']*'|[\d.]+", "", reason)


def _format_min_sqnr(ops: Sequence[OpReport]) -> str:
    values = [op.sqnr for op in ops if op.sqnr is not None]
    return f"{min(values):.1f} dB" if values else ""


def _format_remainder(op_count: int) -> list[Text]:
    return [Text(f"  {op_count:>4}  more", "dim")] if op_count else []
