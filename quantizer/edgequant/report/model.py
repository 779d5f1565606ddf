"""The data of a report. `schema.py` maps it to the keys of the JSON view."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

from edgequant_annotators.roles import Interval

from ..config.recipe import FLOAT
from ..export.libraries import Library
from ..numerics.logits import LogitScores
from ..numerics.qparams import Grid
from ..utils.formatting import format_size

# The value of `OpReport.runs_on` for an op outside every delegate.
CPU = "cpu"
# An op needs attention from this fraction of the output error, or of the weights' size.
_MIN_ATTENTION_FRACTION = 0.05
_MAX_ATTENTION_OPS = 5


@dataclass(frozen=True)
class OpReport:
    """One op. The ops of a decomposition share the `name` of the original op.

    Attributes:
        name: The name that a rule's `node` selects.
        op: The ATen op.
        module: The path of the innermost module.
        source: The call's relative `file:line`.
        format: The name of the op's format.
        reason: Why it has that format.
        change: What the user can do about it.
        stored_bytes: The size of its constants, without their scales.
        float_bytes: The size of its constants before quantization.
        sqnr: Its output against the float model's, in dB, including all earlier error.
        error_share: The estimated fraction of the output error that it causes.
        observed_range: The minimum and maximum of its output in calibration.
        quantized_range: The range that its output's qparams can represent.
        runs_on: "delegate N", `CPU` or a kernel library; `None` if lowering removed it.
        cost: Its cycles, by the target's cost model.
        method: Its method, in a program that has several.
    """

    name: str
    op: str
    module: str
    source: str
    format: str
    reason: str
    change: str
    stored_bytes: int
    float_bytes: int
    sqnr: float | None = None
    error_share: float = 0.0
    observed_range: Interval | None = None
    quantized_range: Interval | None = None
    runs_on: str | None = None
    cost: float | None = None
    method: str | None = None

    @property
    def label(self) -> str:
        """The module and name, for display."""
        label = f"{self.module} ({self.name})" if self.module else self.name
        return f"{self.method}: {label}" if self.method else label


@dataclass(frozen=True)
class ScaleReport:
    """The qparams of an input or output. Its real value is `(integer - zero_point) * scale`."""

    dtype: str
    scale: float
    zero_point: int

    @classmethod
    def from_grid(cls, grid: Grid) -> ScaleReport:
        return cls(str(grid.dtype).removeprefix("torch."), grid.scale, grid.zero_point)


@dataclass(frozen=True)
class CpuOpReport:
    """An op of the lowered program that is outside every delegate."""

    op: str
    name: str
    module: str
    reason: str


@dataclass(frozen=True)
class ProgramReport:
    """The lowered program: its size, delegate count, compiler estimate and libraries to link."""

    bytes: int
    delegates: int
    cpu_ops: tuple[CpuOpReport, ...]
    estimate: Mapping[str, float] | None
    libraries: tuple[Library, ...] = ()
    # The planned arena plus the largest scratch buffer that a compiler reports.
    ram_kib: float | None = None


@dataclass(frozen=True)
class AlgorithmReport:
    """Whether an algorithm was applied, and what it did or why it was skipped."""

    name: str
    applied: bool
    detail: str


@dataclass(frozen=True)
class TrialReport:
    """One trial of the mixed-precision search: its estimated cycles and its worst output's SQNR."""

    cost: float
    sqnr: float


@dataclass(frozen=True)
class ReportData:
    """The fields of a `Report`.

    Attributes:
        target: The target's name.
        ops: Each op after rewriting, in order.
        outputs: Each output's SQNR in dB, by "output N" and by the model's name for it.
        min_sqnr: The SQNR that was requested.
        scales: The qparams of each input and output that can be integer.
        program: The lowered program, or `None`.
        not_lowered: The error of a failed lowering.
        algorithms: The algorithms, in order, including skipped ones.
        trials: The trials of the search, in order.
        output_names: The model's name for each "output N" that has one.
        logits: The scores of a language model's logits on held-out samples, or `None`.
    """

    target: str
    ops: tuple[OpReport, ...]
    outputs: Mapping[str, float] = field(default_factory=dict)
    min_sqnr: float | None = None
    scales: Mapping[str, ScaleReport] = field(default_factory=dict)
    program: ProgramReport | None = None
    not_lowered: str | None = None
    algorithms: tuple[AlgorithmReport, ...] = ()
    trials: tuple[TrialReport, ...] = ()
    output_names: Mapping[str, str] = field(default_factory=dict)
    logits: LogitScores | None = None

    @property
    def summary(self) -> dict[str, str]:
        """The main figures as text, by label."""
        format_counts = Counter(op.format for op in self.ops).most_common()
        stored_bytes = sum(op.stored_bytes for op in self.ops)
        float_bytes = sum(op.float_bytes for op in self.ops)
        lines = {
            "Target": self.target,
            "Ops": ", ".join(f"{count} {name}" for name, count in format_counts) or "none",
            "Weights": f"{format_size(stored_bytes)}, from {format_size(float_bytes)}",
        }
        return lines | self._summarize_outputs() | self._summarize_program()

    @property
    def attention(self) -> list[tuple[OpReport, str]]:
        """The ops with the largest error, then the float ops with the largest weights."""
        noisy_ops = [op for op in self.ops if op.error_share >= _MIN_ATTENTION_FRACTION]
        noisy_ops.sort(key=lambda op: -op.error_share)
        min_bytes = sum(op.stored_bytes for op in self.ops) * _MIN_ATTENTION_FRACTION
        large_ops = [op for op in self.ops if op.format == FLOAT and op.stored_bytes > min_bytes]
        large_ops.sort(key=lambda op: -op.stored_bytes)
        # Either kind may use the lines that the other leaves.
        large_ops = large_ops[: max(_MAX_ATTENTION_OPS - len(noisy_ops), 2)]
        findings = []
        for op in noisy_ops[: _MAX_ATTENTION_OPS - len(large_ops)]:
            findings.append((op, f"causes {op.error_share:.0%} of the error, in {op.format}"))
        for op in large_ops:
            findings.append((op, f"keeps {format_size(op.stored_bytes)} in float: {op.reason}"))
        return findings

    def _summarize_outputs(self) -> dict[str, str]:
        sqnr_by_label = {}
        for key, sqnr in self.outputs.items():
            if key in self.output_names:
                sqnr_by_label[f"{key.capitalize()} ({self.output_names[key]})"] = sqnr
            elif key not in self.output_names.values():
                sqnr_by_label[key[:1].upper() + key[1:]] = sqnr
        lines = {}
        shown = sorted(sqnr_by_label, key=sqnr_by_label.__getitem__)[:_MAX_ATTENTION_OPS]
        for label, sqnr in sqnr_by_label.items():
            if label in shown:
                lines[label] = f"{sqnr:.1f} dB SQNR"
                if self.min_sqnr is not None and not sqnr >= self.min_sqnr:
                    lines[label] += f", below min_sqnr={self.min_sqnr:g}"
        if hidden_count := len(sqnr_by_label) - len(shown):
            lines["Other outputs"] = f"{hidden_count}, each with a higher SQNR"
        if scores := self.logits:
            lines["KL divergence"] = f"{scores.kl_divergence:.3g}"
            lines["Top-1 agreement"] = f"{scores.top1_agreement:.1%}"
            if scores.perplexity is not None:
                lines["Perplexity"] = f"{scores.perplexity:.4g}, from {scores.float_perplexity:.4g}"
        return lines

    def _summarize_program(self) -> dict[str, str]:
        program = self.program
        if program is None:
            return {"Program": self.not_lowered.splitlines()[0]} if self.not_lowered else {}
        lines = {
            "Program": f"{format_size(program.bytes)}; delegates: {program.delegates}; "
            f"ops left on the CPU: {len(program.cpu_ops)}"
        }
        if program.ram_kib is not None:
            lines["RAM"] = f"{program.ram_kib:,.1f} KiB"
        if estimate := program.estimate:
            lines["Estimate"] = (
                f"{estimate['cycles']:,.0f} cycles, {estimate['sram_kib']:,.1f} KiB SRAM, "
                f"{estimate['flash_kib']:,.1f} KiB flash"
            )
        if program.libraries:
            lines["Link with"] = ", ".join(x.cmake or x.component for x in program.libraries)
        return lines
