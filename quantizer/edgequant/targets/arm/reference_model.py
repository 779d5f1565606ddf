"""Runs TOSA delegates on the reference model."""

import os
import pickle
import subprocess
import sys
import tempfile
import weakref
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from numpy.typing import NDArray
from torch import Tensor

from ...errors import EdgequantError

if TYPE_CHECKING:
    import numpy
    from executorch.exir.lowered_backend_module import LoweredBackendModule

type Arrays = list[NDArray[numpy.generic]]

MAX_QUOTED_LOG_LINES = 5


class ReferenceModel:
    """A child process that evaluates delegates, and ends when this object is collected.

    The reference model prints to the standard output from C++, and exits on some invalid graphs.
    In a process of its own, it can do neither to the caller's.
    """

    def __init__(self) -> None:
        resources = ExitStack()
        weakref.finalize(self, resources.close)
        self._log = resources.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        self._process = subprocess.Popen(
            [sys.executable, "-P", Path(__file__).with_name("reference_worker.py")],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        )
        resources.callback(_stop_process, self._process)

    def run_delegate(self, delegate: LoweredBackendModule, *inputs: Tensor) -> list[Tensor]:
        """Return the outputs of a delegate whose `processed_bytes` are a TOSA graph."""
        program = delegate.original_module
        placeholders = {node.name: node for node in program.graph.find_nodes(op="placeholder")}
        arrays = []
        for name, tensor in zip(program.graph_signature.user_inputs, inputs, strict=True):
            dim_order = placeholders[name].meta["val"].dim_order()
            arrays.append(tensor.permute(dim_order).contiguous().numpy())
        outputs = self._evaluate_graph(delegate.processed_bytes, arrays)
        templates = [node.meta["val"] for node in program.graph.output_node().args[0]]
        return [
            _restore_layout(torch.from_numpy(array), template)
            for array, template in zip(outputs, templates, strict=True)
        ]

    def _evaluate_graph(self, graph: bytes, inputs: Arrays) -> Arrays:
        assert self._process.stdin is not None
        assert self._process.stdout is not None
        outputs: Arrays
        try:
            pickle.dump((graph, inputs), self._process.stdin)
            self._process.stdin.flush()
            status, outputs = pickle.load(self._process.stdout)
        except EOFError, OSError:
            status = f"exit code {self._process.wait()}"
        except BaseException:  # An interrupted request would leave its reply for the next one.
            self._process.kill()
            raise
        if status != "TOSA_VALID":
            self._log.seek(0)
            lines = self._log.read().decode(errors="replace").splitlines()[-MAX_QUOTED_LOG_LINES:]
            raise EdgequantError(
                "\n".join([f"The TOSA reference model rejected a delegate ({status}):", *lines])
            )
        return outputs


def _stop_process(process: subprocess.Popen[bytes]) -> None:
    with suppress(OSError), process:  # Leaving the block closes the pipes and waits.
        process.kill()


def _restore_layout(stored: Tensor, template: Tensor) -> Tensor:
    """Return the tensor with the shape, dtype and dim order of `template` that `stored` holds."""
    dim_order = template.dim_order()
    stored = stored.reshape([template.shape[axis] for axis in dim_order]).to(template.dtype)
    return stored.permute([dim_order.index(axis) for axis in range(template.dim())])
