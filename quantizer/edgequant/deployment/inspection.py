"""`inspect`: what a `.pte` file contains, and what an application needs to run it."""

from collections import Counter
from dataclasses import dataclass

from rich.text import Text

from ..export.program_info import MethodInfo, ProgramInfo, ValueInfo
from ..utils.files import PathLike
from ..utils.formatting import format_sections, format_size, format_table
from ..utils.terminal import suppress_upstream_logs
from .program_file import ProgramFile
from .views import Printable


@dataclass(frozen=True)
class Inspection(ProgramInfo, Printable):
    """A program's description, with its `path` and those of its `data_files` that are missing."""

    path: str
    missing_data_files: tuple[str, ...]

    def render_text(self) -> Text:
        sections = {"Program": format_table(self._get_summary_rows())}
        constants = []
        for name, method in self.methods.items():
            if method.is_constant:
                constants.append((name, ", ".join(map(_format_type, method.outputs))))
            else:
                sections[f"Method {name}"] = format_table(_get_method_rows(method))
        sections["Constant methods"] = format_table(constants)
        sections["Libraries to link"] = format_table(self._get_library_rows())
        return format_sections(sections)

    def _get_summary_rows(self) -> list[tuple[str, str]]:
        sizes = self.size_bytes
        parts = {
            "delegates": sizes.delegates,
            "delegate weights": sizes.delegate_weights,
            "constants": sizes.constants,
            "other": sizes.other,
        }
        breakdown = ", ".join(f"{name} {format_size(size)}" for name, size in parts.items() if size)
        rows = [("File", self.path), ("Size", f"{format_size(sizes.total)}: {breakdown}")]
        if self.target:
            rows.append(("Target", self.target))
        for name in self.data_files:
            rows.append(
                ("Data file", f"{name} (missing)" if name in self.missing_data_files else name)
            )
        if self.needs_data_files and not self.data_files:
            rows.append(("Data file", "needed; the program does not record its name"))
        return rows

    def _get_library_rows(self) -> list[tuple[str, ...]]:
        rows: list[tuple[str, ...]] = [("", "CMake target", "CMake option", "Android", "iOS")]
        for library in self.libraries:
            products = (library.cmake, library.cmake_option, library.android, library.ios)
            rows.append((library.component, *(product or "-" for product in products)))
        return rows


def inspect(program: PathLike) -> Inspection:
    """Describe the `.pte` file `program`, from any source, without running it."""
    with suppress_upstream_logs():
        file = ProgramFile.from_path(program)
    missing = tuple(x for x in file.info.data_files if not (file.path.parent / x).is_file())
    return Inspection(**vars(file.info), path=str(file.path), missing_data_files=missing)


def _get_method_rows(method: MethodInfo) -> list[tuple[str, str]]:
    rows = [("Input", f"{value.name}: {_format_type(value)}") for value in method.inputs]
    rows += [("Output", f"{value.name}: {_format_type(value)}") for value in method.outputs]
    backend_counts = Counter(delegate.backend for delegate in method.delegates)
    rows.append(("Delegates", _format_counts(backend_counts)))
    operators = Counter(method.operators).most_common()
    rows += [("Operator", f"{count} x {name}") for name, count in operators]
    rows.append(("Planned memory", format_size(method.planned_memory_bytes)))
    return rows


def _format_counts(counts: Counter[str]) -> str:
    return ", ".join(f"{count} x {name}" for name, count in counts.most_common()) or "none"


def _format_type(value: ValueInfo) -> str:
    if value.shape is None:
        return value.dtype if value.value is None else f"{value.dtype} {value.value!r}"
    parts = [f"{value.dtype}{list(value.shape)}"]
    if value.is_dynamic:
        parts.append("dynamic up to that shape")
    if value.dim_order and list(value.dim_order) != sorted(value.dim_order):
        parts.append(f"dim order {list(value.dim_order)}")
    if value.scale is not None:
        parts.append(f"scale {value.scale!r}, zero point {value.zero_point}")
    return ", ".join(parts)
