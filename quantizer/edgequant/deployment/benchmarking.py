"""`benchmark`: the load time, latency and peak memory of saved programs on this machine."""

import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from pydantic import TypeAdapter
from rich.text import Text

from ..errors import EdgequantError, create_unknown_name_error
from ..export.program_info import MethodInfo, ValueInfo
from ..utils.files import PathLike
from ..utils.formatting import format_sections, format_size, format_table
from ..utils.terminal import ProgressCallback, show_progress, suppress_upstream_logs
from . import benchmark_worker
from .benchmark_worker import Measurement, Request
from .program_file import ProgramFile
from .views import Printable

MAX_THREADS = 256

type Shapes = Mapping[str, Sequence[int]]


@dataclass(frozen=True)
class MethodBenchmark(Measurement):
    """The measurement of one method. `size_bytes` includes the program's `.ptd` files."""

    path: str
    method: str
    input_shapes: dict[str, tuple[int, ...]]
    size_bytes: int


@dataclass(frozen=True)
class Benchmark(Printable):
    """The result of `benchmark`: the thread count, and an entry for each program and method."""

    threads: int
    programs: tuple[MethodBenchmark, ...]

    def render_text(self) -> Text:
        rows = [
            ("", "Method", "Size", "Load", "p50", "p90", "p99", "Peak memory", "Runs", "Inputs")
        ]
        for entry in self.programs:
            latency = entry.latency_ms
            times = (entry.load_ms, latency.p50, latency.p90, latency.p99)
            load, p50, p90, p99 = map(format_milliseconds, times)
            size, memory = format_size(entry.size_bytes), format_size(entry.peak_memory_bytes)
            shapes = " ".join("x".join(map(str, shape)) for shape in entry.input_shapes.values())
            rows.append(
                (
                    entry.path,
                    entry.method,
                    size,
                    load,
                    p50,
                    p90,
                    p99,
                    memory,
                    str(entry.runs),
                    shapes,
                )
            )
        title = f"On this machine's ExecuTorch runtime, with threads={self.threads}"
        return format_sections({title: format_table(rows)})


def benchmark(
    *programs: PathLike,
    threads: int = 1,
    runs: int | None = None,
    method: str | None = None,
    shapes: Shapes | None = None,
    data_files: Sequence[PathLike] = (),
    progress: ProgressCallback | None = None,
) -> Benchmark:
    """Measure each program in a fresh process, on random floats and zero integers.

    Args:
        *programs: The `.pte` files.
        threads: The runtime's thread count.
        runs: The number of timed calls. By default, as many as fit in 2 seconds, and at least 10.
        method: The method to measure. By default, each that is not a constant.
        shapes: The shapes of dynamic inputs, by name. The default is the maximum shape.
        data_files: The `.ptd` files, if they are not beside the program under their saved names.
        progress: As for `quantize`.
    """
    if not programs or not 1 <= threads <= MAX_THREADS or (runs is not None and runs < 1):
        raise EdgequantError(
            f"benchmark needs a program, 1 to {MAX_THREADS} threads and at least one run, but got "
            f"{len(programs)} programs, threads={threads} and runs={runs}."
        )
    entries = []
    with suppress_upstream_logs(), show_progress(progress) as on_progress:
        files = [ProgramFile.from_path(path) for path in programs]
        for file in files:
            file.check_runnable(data_files)
        jobs = _create_jobs(files, method, shapes or {})
        for index, (file, name, info) in enumerate(jobs):
            on_progress("Benchmarking", index / len(jobs))
            with file.open_data_file(data_files) as data_path:
                measurement = _run_worker(Request(file.path, data_path, name, info, threads, runs))
            paths = [file.path, *file.find_data_paths(data_files)]
            entry = MethodBenchmark(
                **vars(measurement),
                path=str(file.path),
                method=name,
                input_shapes={x.name: x.shape for x in info.inputs if x.shape is not None},
                size_bytes=sum(path.stat().st_size for path in paths),
            )
            entries.append(entry)
    return Benchmark(threads, tuple(entries))


def format_milliseconds(milliseconds: float) -> str:
    """Return a time with at least three significant digits."""
    return f"{milliseconds:.3g} ms" if milliseconds < 100 else f"{milliseconds:.0f} ms"


def _create_jobs(
    files: Sequence[ProgramFile], method_name: str | None, shapes: Shapes
) -> list[tuple[ProgramFile, str, MethodInfo]]:
    """Return each method to measure, with `shapes` applied to its inputs."""
    jobs = []
    for file in files:
        default_names = [name for name, x in file.info.methods.items() if not x.is_constant]
        for name in [method_name] if method_name else default_names:
            method = file.get_method(name)
            inputs = tuple(_apply_shape(value, shapes.get(value.name)) for value in method.inputs)
            jobs.append((file, name, replace(method, inputs=inputs)))
    input_names = {value.name for _, _, method in jobs for value in method.inputs}
    for name in shapes.keys() - input_names:
        raise create_unknown_name_error("input", name, input_names)
    return jobs


def _apply_shape(value: ValueInfo, shape: Sequence[int] | None) -> ValueInfo:
    if shape is None or tuple(shape) == value.shape:
        return value
    max_shape = value.shape or ()
    is_within = all(0 < size <= limit for size, limit in zip(shape, max_shape, strict=False))
    if not (value.is_dynamic and len(shape) == len(max_shape) and is_within):
        limit = "at most" if value.is_dynamic else "only"
        raise EdgequantError(
            f"Input '{value.name}' takes {limit} the shape {list(max_shape)}, not {list(shape)}."
        )
    return replace(value, shape=tuple(shape))


def _run_worker(request: Request) -> Measurement:
    with tempfile.TemporaryDirectory() as directory:
        request_path, response_path = Path(directory, "request"), Path(directory, "response")
        request_path.write_bytes(TypeAdapter(Request).dump_json(request))
        command = [sys.executable, "-P", "-m", benchmark_worker.__name__]
        process = subprocess.run(
            [*command, request_path, response_path],
            capture_output=True,
            text=True,
            errors="replace",
        )
        if not response_path.exists():
            last_line = process.stderr.strip().rpartition("\n")[2]
            raise EdgequantError(
                f"The process that ran '{request.program}' exited with status "
                f"{process.returncode}: {last_line}"
            )
        response: Measurement | str = TypeAdapter(Measurement | str).validate_json(
            response_path.read_bytes()
        )
    if isinstance(response, str):
        raise EdgequantError(f"In '{request.program}': {response}")
    return response
