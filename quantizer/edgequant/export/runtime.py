"""Runs a serialized program on the ExecuTorch runtime of this process."""

import re
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ..errors import EdgequantError, get_first_line
from ..targets.host import load_kernels
from ..utils.terminal import suppress_stderr
from ..utils.upstream import merge_ptd_files, register_llm_ops
from .program_info import MethodInfo, ProgramInfo, ValueInfo

if TYPE_CHECKING:
    from executorch.runtime import Program, Runtime

# The errors of XNNPACK, of its weight cache and of the runtime for a constant that is not found.
_MISSING_DATA = re.compile("named_data_map|load weights from cache|external", re.IGNORECASE)


def get_runtime() -> Runtime:
    """Return the runtime, with the quantized and LLM kernels registered."""
    load_kernels()
    register_llm_ops()
    from executorch.runtime import Runtime

    return Runtime.get()


def find_missing_backends(info: ProgramInfo) -> list[str]:
    """Return the backends of a program that this runtime lacks."""
    registered = get_runtime().backend_registry.registered_backend_names
    return [backend for backend in info.backends if backend not in registered]


def find_missing_operators(info: ProgramInfo) -> list[str]:
    """Return the operators of a program for which this runtime has no kernel."""
    registered = get_runtime().operator_registry.operator_names
    return [operator for operator in info.operators if operator not in registered]


@contextmanager
def create_data_file(contents: Sequence[bytes]) -> Iterator[Path | None]:
    """Yield a temporary `.ptd` file with all of `contents`: the Python runtime takes one path."""
    if not contents:
        yield None
        return
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as directory:
        path = Path(directory, "data.ptd")
        path.write_bytes(contents[0] if len(contents) == 1 else merge_ptd_files(contents))
        yield path


class RuntimeMethod:
    """A loaded method with state of its own: a function from flat inputs to flat outputs.

    Args:
        program: The `.pte` file, its bytes, or the loaded program.
        name: The method's name.
        info: The method's description.
        data_path: The `.ptd` file, if the program has one.
    """

    def __init__(
        self, program: bytes | Path | Program, name: str, info: MethodInfo, data_path: Path | None
    ) -> None:
        self._name, self._info = name, info
        runtime = get_runtime()
        with translate_runtime_errors(f"load the method '{name}'"):
            if isinstance(program, bytes | Path):
                program = runtime.load_program(program, data_path=data_path)
            self._program = program
            self._method = self._program.load_method(name)

    def __call__(self, *inputs: object) -> list[object]:
        pairs = zip(inputs, self._info.inputs, strict=True)
        arguments = [match_memory_format(value, info) for value, info in pairs]
        with translate_runtime_errors(f"run the method '{self._name}'"):
            return self.execute_unchecked(arguments)

    def execute_unchecked(self, inputs: Sequence[object]) -> list[object]:
        """Run the method without converting inputs or errors, for timing."""
        return list(self._method.execute(inputs))


def load_methods(
    content: bytes, info: ProgramInfo, names: Iterable[str], data_path: Path | None
) -> dict[str, RuntimeMethod]:
    """Load the methods `names` from one instance of a program, so that they share its state."""
    with translate_runtime_errors("load the program"):
        program = get_runtime().load_program(content, data_path=data_path)
    return {name: RuntimeMethod(program, name, info.methods[name], data_path) for name in names}


@contextmanager
def translate_runtime_errors(action: str) -> Iterator[None]:
    """Hide the runtime's log, which its errors repeat, and convert them to `EdgequantError`."""
    try:
        with suppress_stderr():
            yield
    except RuntimeError as error:
        message = f"The ExecuTorch runtime cannot {action}: {get_first_line(error).rstrip('.')}."
        if _MISSING_DATA.search(message):
            message += (
                " The program needs a .ptd file that is missing or belongs to another program."
            )
        raise EdgequantError(message) from error


def match_memory_format(value: object, info: ValueInfo) -> object:
    """Return a tensor on the CPU in the dim order of `info`, and any other value unchanged."""
    if not isinstance(value, Tensor):
        return value
    if info.dim_order == (0, 2, 3, 1) and value.dim() == 4:
        return value.cpu().contiguous(memory_format=torch.channels_last)
    # `contiguous` would keep unusual strides on axes of size 1, which the runtime rejects.
    return value.cpu().clone(memory_format=torch.contiguous_format)
