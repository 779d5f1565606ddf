"""Loads a lowered program for verification, and checks that it kept its dynamic sizes."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from ..backend.target import Target
from ..errors import EdgequantError, format_cause_chain
from ..program.inputs import UNBOUNDED, format_bounds
from ..program.signature import Signature
from ..utils.terminal import suppress_stdout
from . import runtime
from .integer_io import FlatFunction, wrap_float_io
from .lowering import LoweredProgram

# Returns a function that runs the program from its initial state.
type RunnerFactory = Callable[[], FlatFunction]


def check_dynamic_sizes(lowered: LoweredProgram, signature: Signature) -> None:
    """Raise if `lowered` accepts fewer input sizes than the model's `signature` declares."""
    exported_specs = Signature(lowered.exported).inputs
    infos = lowered.info.methods[lowered.method_name].inputs
    for declared, exported, info in zip(signature.inputs, exported_specs, infos, strict=True):
        if declared is None or exported is None or info.shape is None:
            continue
        for axis, (low, high) in enumerate(declared.bounds):
            if low == high:
                continue
            actual_low, actual_high = exported.bounds[axis]
            if not info.is_dynamic:
                actual_low = actual_high = info.shape[axis]
            elif high != UNBOUNDED:
                actual_high = min(actual_high, info.shape[axis])
            # Memory is planned for one size, so a size without a maximum only has to stay dynamic.
            keeps_maximum = actual_low < actual_high if high == UNBOUNDED else actual_high >= high
            if actual_low > low or not keeps_maximum:
                raise EdgequantError(
                    f"Lowering lost a dynamic size: axis {axis} of input '{declared.name}' was "
                    f"declared as {format_bounds(low, high)}, but the program takes only "
                    f"{format_bounds(actual_low, actual_high)}."
                )


@contextmanager
def load_runner(lowered: LoweredProgram, target: Target) -> Iterator[RunnerFactory]:
    """Load `lowered`, and yield a factory of functions with the model's float inputs and outputs.

    The serialized bytes run on the ExecuTorch runtime if it has the program's backends and
    kernels. Otherwise the program runs through `target.runner`.
    """
    method = lowered.info.methods[lowered.method_name]
    missing_operators = runtime.find_missing_operators(lowered.info)
    # A device has the same ATen kernels as this runtime, while a runner may fall back to PyTorch.
    if missing := [name for name in missing_operators if name.startswith("aten::")]:
        raise EdgequantError(f"ExecuTorch has no kernel for {', '.join(missing)}.")
    is_native = not (missing_operators or runtime.find_missing_backends(lowered.info))
    data_files = list(lowered.data_files.values()) if is_native else []

    with runtime.create_data_file(data_files) as data_path:

        def load_function() -> FlatFunction:
            if is_native:
                return runtime.RuntimeMethod(
                    lowered.content, lowered.method_name, method, data_path
                )
            return load_target_runner(lowered, target)

        # Loaded at once, so that a program that does not load fails even without samples.
        unused = [load_function()]
        yield lambda: wrap_float_io(unused.pop() if unused else load_function(), method)


def load_target_runner(lowered: LoweredProgram, target: Target) -> FlatFunction:
    assert target.runner is not None
    try:
        with suppress_stdout(), runtime.translate_runtime_errors("load the program"):
            return target.runner(lowered.exported)
    except EdgequantError:
        raise
    except Exception as error:
        message = f"The runner of {target.name} cannot load the program."
        raise EdgequantError(f"{message} {format_cause_chain(error)}") from error
