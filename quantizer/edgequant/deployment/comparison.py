"""A quantized program's size, latency and error beside those of the float model."""

import math
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from rich.text import Text
from torch.export import ExportedProgram

from ..backend.target import Target
from ..errors import EdgequantError, get_first_line
from ..export.lowering import lower_program
from ..utils.formatting import format_sections, format_size, format_table
from ..utils.terminal import show_progress
from .benchmarking import benchmark, format_milliseconds
from .program_file import ProgramFile
from .views import Printable


@dataclass(frozen=True)
class Figures:
    """One model's size, median latency on one thread, and worst output's SQNR in dB."""

    size_bytes: int
    latency_ms: float | None
    sqnr: float | None


@dataclass(frozen=True)
class Comparison(Printable):
    """The figures of both models. If there are no latencies, `not_timed` has the reason."""

    reference: Figures
    program: Figures
    not_timed: str | None = None

    def render_text(self) -> Text:
        rows = [("", "Size", "Latency", "SQNR on held-out samples")]
        for label, figures in (("float", self.reference), ("quantized", self.program)):
            latency = "-" if figures.latency_ms is None else format_milliseconds(figures.latency_ms)
            sqnr = "-" if figures.sqnr is None else f"{figures.sqnr:.1f} dB"
            rows.append((label, format_size(figures.size_bytes), latency, sqnr))
        notes = [("Not timed:", self.not_timed)] if self.not_timed else []
        title = "Beside float, on one thread of this machine"
        return format_sections({title: format_table(rows) + format_table(notes)})


def compare_with_float(
    path: Path, reference: ExportedProgram, target: Target, sqnr: Mapping[str, float]
) -> Comparison:
    """Lower the float model as well, and benchmark both programs.

    Args:
        path: The quantized program.
        reference: The float model.
        target: The backend.
        sqnr: The SQNR of each output of the quantized model.
    """
    file = ProgramFile.from_path(path)
    min_sqnr = min(sqnr.values(), default=math.inf)
    try:
        file.check_runnable()
        with tempfile.TemporaryDirectory() as directory, show_progress() as on_progress:
            on_progress("Lowering the float model", 0.0)
            float_path = Path(directory, "float.pte")
            float_path.write_bytes(lower_program(reference, target).content)
            before, after, *_ = benchmark(float_path, path, progress=on_progress).programs
    except EdgequantError as error:
        float_size = sum(tensor.nbytes for tensor in reference.state_dict.values())
        size = sum(x.stat().st_size for x in (path, *file.find_data_paths()))
        reason = get_first_line(error)
        return Comparison(Figures(float_size, None, None), Figures(size, None, min_sqnr), reason)
    return Comparison(
        Figures(before.size_bytes, before.latency_ms.p50, None),
        Figures(after.size_bytes, after.latency_ms.p50, min_sqnr),
    )
