"""Prints ops.md from the targets' annotators: `python docs/op_table.py > docs/ops.md`."""

from collections import defaultdict

import edgequant
from edgequant_annotators import Annotator

COLUMNS = {
    "XNNPACK": "xnnpack",
    "TOSA, VGF, U85": "tosa",
    "U55, U65": "ethos-u55-128",
    "Cortex-M": "cortex-m",
}
INTRODUCTION = """\
# Quantized ops

These ops get integer kernels. Others, such as attention, norms, softmax and recurrent layers, are
first [rewritten](architecture.md#passes) in terms of them. A number is a limit, listed below; an
op beyond it stays float, and the report says so. [`op_table.py`](op_table.py) writes this page.
"""


def format_cell(annotator: Annotator | None, limits: dict[str, int]) -> str:
    if annotator is None:
        return ""
    fused = ", ".join(sorted(name.removeprefix("aten.") for name in annotator.fuses))
    numbers = [limits.setdefault(c.reason, len(limits) + 1) for c in annotator.conditions]
    text = f"yes, fuses {fused}" if fused else "yes"
    return text + "".join(f" ({number})" for number in numbers)


def render_page() -> str:
    targets, limits = [edgequant.get_target(name) for name in COLUMNS.values()], {}
    rows = defaultdict(list)
    for op in sorted({op for target in targets for op in target.by_op}):
        cells = tuple(format_cell(target.by_op.get(op), limits) for target in targets)
        rows[cells].append(f"`{op.removeprefix('aten.')}`")
    lines = [INTRODUCTION, f"| Ops | {' | '.join(COLUMNS)} |", "|---" * (len(COLUMNS) + 1) + "|"]
    lines += [f"| {', '.join(ops)} | {' | '.join(cells)} |" for cells, ops in rows.items()]
    lines += [
        "",
        *(f"{number}. {limit[0].upper()}{limit[1:]}." for limit, number in limits.items()),
    ]
    return "\n".join(lines)


if __name__ == "__main__":
    print(render_page())
