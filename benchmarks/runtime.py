"""Lowers modules for XNNPACK, and runs them on the ExecuTorch runtime."""

import statistics
import time
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import torch
from executorch.runtime import Method, Runtime
from torch import Tensor, nn

import edgequant
from edgequant.targets.host import load_kernels
from workloads import Batch

SECONDS_PER_PROGRAM = 1.0
MIN_ROUND_COUNT = 15


@dataclass
class Program:
    """A serialized program. Calling it runs `forward` and returns the last output."""

    buffer: bytes
    delegate_count: int

    @classmethod
    def from_module(cls, module: nn.Module, example: Batch) -> Program:
        """Lower `module` with the stock partitioner, the same for every quantizer."""
        lowered = edgequant.get_target("xnnpack").lower(torch.export.export(module, example))
        nodes = lowered.exported_program().graph.nodes
        delegate_count = sum("call_delegate" in str(node.target) for node in nodes)
        return cls(lowered.to_executorch().buffer, delegate_count)

    @cached_property
    def _method(self) -> Method:
        load_kernels()
        return Runtime.get().load_program(self.buffer).load_method("forward")

    def __call__(self, *inputs: Tensor) -> Tensor:
        return self._method.execute(inputs)[-1]


def measure_latencies(calls: Mapping[str, tuple[Program, Batch]]) -> dict[str, float]:
    """Return the median latency of each program in milliseconds, over interleaved runs."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    deadline, round_count = time.perf_counter() + SECONDS_PER_PROGRAM * len(calls), 0
    while round_count < MIN_ROUND_COUNT or time.perf_counter() < deadline:
        for name, (program, inputs) in calls.items():
            start = time.perf_counter()
            program(*inputs)
            times[name].append(1000 * (time.perf_counter() - start))
        round_count += 1
    return {name: statistics.median(values) for name, values in times.items()}
