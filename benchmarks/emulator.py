"""Runs programs on ExecuTorch's aarch64 runtime under QEMU, and counts their instructions.

`python benchmarks/emulator.py` installs the tools. The kernels are those that a phone runs, on one
thread. An instruction count is the same on any host, but it is not a time: it ignores caches and
issue width.
"""

import bisect
import importlib.metadata
import io
import os
import re
import struct
import subprocess
import tempfile
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

# Armv8.2 with dot products and float16, and Armv9 with int8 matrix multiplication.
# "cortex-a53", which has none of these, works too.
CPUS = ("cortex-a76", "neoverse-n2")
EXECUTORCH_VERSION = importlib.metadata.version("executorch")
CACHE_DIRECTORY = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
TOOL_DIRECTORY = CACHE_DIRECTORY / f"edgequant-aarch64-{EXECUTORCH_VERSION}"
SYSTEM_ROOT = Path("/usr/aarch64-linux-gnu")
# By the value of ExecuTorch's `ScalarType`.
DTYPES = {
    0: torch.uint8,
    1: torch.int8,
    2: torch.int16,
    3: torch.int32,
    4: torch.int64,
    5: torch.float16,
    6: torch.float32,
    7: torch.float64,
    11: torch.bool,
    15: torch.bfloat16,
}


@dataclass(frozen=True)
class Call:
    """One call of a method on the emulator.

    Attributes:
        outputs: The tensors that it returned.
        counts: The instruction count of each basic block, by library path and offset.
    """

    outputs: list[Tensor]
    counts: Counter[tuple[str, int]]

    @property
    def instruction_count(self) -> int:
        return self.counts.total()

    def get_profile(self, function_count: int = 12) -> dict[str, int]:
        """Return the instruction counts of the `function_count` most expensive functions."""
        totals: Counter[tuple[str, int, int]] = Counter()
        for (library, offset), count in self.counts.items():
            totals[library, *_find_function(library, offset)] += count
        return {_describe_function(*key): n for key, n in totals.most_common(function_count)}


def is_installed() -> bool:
    return (TOOL_DIRECTORY / "runner").exists() and SYSTEM_ROOT.exists()


def install_tools() -> None:
    """Download QEMU and the aarch64 runtime into `TOOL_DIRECTORY`, and build the runner."""
    script = Path(__file__).parent / "aarch64" / "build.sh"
    subprocess.run(["sh", script, TOOL_DIRECTORY, EXECUTORCH_VERSION], check=True)


def run_program(
    program: bytes, batches: Sequence[Sequence[Tensor]], cpu: str = CPUS[0], method: str = "forward"
) -> list[Call]:
    """Load a program on the emulator, and call one method on each batch in turn.

    Args:
        program: The content of a `.pte` file.
        batches: The input tensors of each call. The first call also initializes the kernels.
        cpu: A QEMU CPU model.
        method: The name of the method.

    Raises:
        RuntimeError: If the tools are not installed, or the program does not load or run.
    """
    if not is_installed():
        raise RuntimeError("The emulator is not installed: run `python benchmarks/emulator.py`.")
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "program.pte").write_bytes(program)
        Path(directory, "inputs").write_bytes(b"".join(map(_encode_tensors, batches)))
        command = [
            *(TOOL_DIRECTORY / "qemu/bin/qemu-execve-aarch64", "-L", SYSTEM_ROOT, "-cpu", cpu),
            *("-plugin", TOOL_DIRECTORY / "counter.so"),
            *(TOOL_DIRECTORY / "runner", "program.pte", method),
        ]
        process = subprocess.run(command, cwd=directory, capture_output=True, text=True)
        if process.returncode:
            raise RuntimeError(f"Exit code {process.returncode} on {cpu}: {process.stderr[-1000:]}")
        outputs = io.BytesIO(Path(directory, "outputs").read_bytes())
        libraries = _parse_memory_map(Path(directory, "memory_map").read_text())
    lines = process.stdout.splitlines()
    return [Call(_decode_tensors(outputs), _parse_counts(line, libraries)) for line in lines]


def measure_call(program: bytes, batch: Sequence[Tensor], cpu: str = CPUS[0]) -> Call:
    """Return the second call of `forward` on `batch`, which no longer includes initialization."""
    return run_program(program, [batch, batch], cpu)[-1]


def _encode_tensors(tensors: Sequence[Tensor]) -> bytes:
    scalar_types = {dtype: number for number, dtype in DTYPES.items()}
    parts = [struct.pack("<i", len(tensors))]
    for tensor in tensors:
        header = (scalar_types[tensor.dtype], tensor.dim(), *tensor.shape)
        parts.append(struct.pack(f"<{len(header)}i", *header))
        parts.append(tensor.detach().flatten().contiguous().view(torch.uint8).numpy().tobytes())
    return b"".join(parts)


def _decode_tensors(stream: io.BytesIO) -> list[Tensor]:
    def read_integers(count: int) -> tuple[int, ...]:
        return struct.unpack(f"<{count}i", stream.read(4 * count))

    tensors = []
    for _ in range(*read_integers(1)):
        scalar_type, rank = read_integers(2)
        tensor = torch.empty(read_integers(rank), dtype=DTYPES[scalar_type])
        stream.readinto(tensor.view(-1).view(torch.uint8).numpy())
        tensors.append(tensor)
    return tensors


def _parse_memory_map(text: str) -> list[tuple[int, str]]:
    """Return the load address and path of each library, by ascending address."""
    addresses: dict[str, int] = {}
    for address, path in re.findall(r"^(\w+)-\S+(?: +\S+){4} +(/.*)$", text, re.MULTILINE):
        addresses.setdefault(path, int(address, 16))
    return sorted((address, path) for path, address in addresses.items())


def _parse_counts(line: str, libraries: list[tuple[int, str]]) -> Counter[tuple[str, int]]:
    counts: Counter[tuple[str, int]] = Counter()
    for pair in line.split():
        address, count = map(int, pair.split(":"))
        index = bisect.bisect_right(libraries, address, key=lambda library: library[0])
        load_address, path = libraries[index - 1]
        counts[path, address - load_address] += count
    return counts


@cache
def _run_binutils(tool: str, *arguments: str) -> str:
    command = [f"aarch64-linux-gnu-{tool}", *arguments]
    return subprocess.run(command, capture_output=True, text=True).stdout


@cache
def _list_function_bounds(library: str) -> list[int]:
    """The libraries are stripped, but their unwind tables give each function's start and end."""
    ranges = re.findall(r"pc=(\w+)\.\.(\w+)", _run_binutils("readelf", "-wf", library))
    return sorted({0, 2**32, *(int(bound, 16) for bounds in ranges for bound in bounds)})


def _find_function(library: str, offset: int) -> tuple[int, int]:
    bounds = _list_function_bounds(library)
    index = bisect.bisect_right(bounds, offset)
    return bounds[index - 1], bounds[index]


def _describe_function(library: str, start: int, end: int) -> str:
    """Return an exported name, or else the offset and the most frequent vector instructions."""
    symbols = _run_binutils("nm", "--dynamic", "--demangle", "--defined-only", library)
    if match := re.search(rf"^{start:016x} \w (.{{1,80}})", symbols, re.MULTILINE):
        return f"{match[1]} ({start:#x})"
    bounds = (f"--start-address={start}", f"--stop-address={end}")
    listing = _run_binutils("objdump", "--disassemble", *bounds, library)
    instructions = Counter(map(".".join, re.findall(r"\t(\w+)\t\{?v\d+\.(\w+)", listing)))
    summary = " ".join(name for name, _ in instructions.most_common(4)) or "scalar"
    return f"{Path(library).name}+{start:#x} ({summary})"


if __name__ == "__main__":
    install_tools()
