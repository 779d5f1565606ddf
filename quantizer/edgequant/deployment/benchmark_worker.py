"""Measures one method in a process of its own: `python -m MODULE REQUEST_FILE RESPONSE_FILE`.

A fresh process has a meaningful peak memory, and a thread pool that can safely be resized.
"""

import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import psutil
import torch
from pydantic import TypeAdapter

from ..errors import EdgequantError
from ..export.program_info import MethodInfo, ValueInfo
from ..export.runtime import RuntimeMethod, get_runtime, match_memory_format
from ..utils.upstream import set_runtime_thread_count

_WARMUP_RUNS = 3
# Without a run count, the method runs for this long, within these counts.
_DEFAULT_SECONDS = 2.0
_MIN_RUNS, _MAX_RUNS = 10, 10_000


@dataclass(frozen=True)
class Request:
    """What to measure. The inputs of `method` have the shapes to run."""

    program: Path
    data_path: Path | None
    method_name: str
    method: MethodInfo
    thread_count: int
    run_count: int | None


@dataclass(frozen=True)
class Latency:
    """Statistics of the time of one call, in milliseconds."""

    min: float
    mean: float
    p50: float
    p90: float
    p99: float


@dataclass(frozen=True)
class Measurement:
    """The result of one request.

    Attributes:
        load_ms: The time to load the program and the method, with the file in the OS's cache.
        latency_ms: The time of one call, including the copies of inputs and outputs.
        runs: The number of timed calls.
        peak_memory_bytes: The largest growth of the resident set, from before loading.
    """

    load_ms: float
    latency_ms: Latency
    runs: int
    peak_memory_bytes: int


def measure_method(request: Request) -> Measurement:
    """Load and run the method of `request`. No other program may be loaded in this process."""
    get_runtime()
    set_runtime_thread_count(request.thread_count)
    inputs = [_create_input(value) for value in request.method.inputs]
    initial_memory, initial_peak = _get_memory_usage()

    start = time.perf_counter()
    method = RuntimeMethod(request.program, request.method_name, request.method, request.data_path)
    load_ms = 1000 * (time.perf_counter() - start)
    loaded_memory, _ = _get_memory_usage()
    for _ in range(_WARMUP_RUNS):
        method(*inputs)
    memory, peak = _get_memory_usage()
    # The process's peak tells nothing if the imports set it.
    peak_memory = max(loaded_memory, memory, peak if peak > initial_peak else 0)

    times = _time_calls(lambda: method.execute_unchecked(inputs), request.run_count)
    p50, p90, p99 = np.percentile(times, [50, 90, 99]).tolist()
    latency = Latency(min(times), statistics.fmean(times), p50, p90, p99)
    return Measurement(load_ms, latency, len(times), max(peak_memory - initial_memory, 0))


def _create_input(value: ValueInfo) -> object:
    """Return random floats, or zeros for integers: 0 is a valid index and position."""
    if value.shape is None:
        return value.value
    dtype = getattr(torch, value.dtype)
    if dtype.is_floating_point:
        tensor = torch.rand(value.shape, generator=torch.Generator().manual_seed(0)).to(dtype)
    else:
        tensor = torch.zeros(value.shape, dtype=dtype)
    return match_memory_format(tensor, value)


def _time_calls(function: Callable[[], object], run_count: int | None) -> list[float]:
    times: list[float] = []
    deadline = time.perf_counter() + _DEFAULT_SECONDS
    for _ in range(run_count or _MAX_RUNS):
        start = time.perf_counter()
        if run_count is None and start > deadline and len(times) >= _MIN_RUNS:
            break
        function()
        times.append(1000 * (time.perf_counter() - start))
    return times


def _get_memory_usage() -> tuple[int, int]:
    """Return the current and the peak size of this process's resident set, in bytes."""
    info = psutil.Process().memory_info()
    if sys.platform == "win32":
        return info.rss, info.peak_wset
    if sys.platform == "linux":
        # getrusage would include the peak of the parent process.
        for line in Path("/proc/self/status").read_text().splitlines():
            if line.startswith("VmHWM:"):
                return info.rss, 1024 * int(line.split()[1])
        return info.rss, 0
    import resource

    return info.rss, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def main(request_path: str, response_path: str) -> None:
    """Write the measurement for a request, or the message of its error."""
    request = TypeAdapter(Request).validate_json(Path(request_path).read_bytes())
    response: Measurement | str
    try:
        response = measure_method(request)
    except EdgequantError as error:
        response = str(error)
    Path(response_path).write_bytes(TypeAdapter(Measurement | str).dump_json(response))


if __name__ == "__main__":
    main(*sys.argv[1:])
