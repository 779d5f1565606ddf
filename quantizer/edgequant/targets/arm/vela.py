"""Compiles for Ethos-U, and keeps Vela's figures for each delegate. Needs the `arm` extra."""

import copy
import csv
import tempfile
from collections.abc import Callable
from pathlib import Path

from executorch.backends.arm.ethosu import EthosUCompileSpec, EthosUPartitioner
from executorch.exir import EdgeProgramManager
from executorch.exir.backend.partitioner import DelegationSpec, Partitioner, PartitionResult
from executorch.exir.lowered_backend_module import LoweredBackendModule, get_lowered_backend_modules
from torch.export import ExportedProgram

from ...backend.estimate import DelegateEstimate, set_delegate_estimate
from ...utils import upstream


class _SummarizingPartitioner(EthosUPartitioner):  # type: ignore[misc]
    """Gives each delegate an artifact directory of its own, so that no summary is overwritten."""

    def __init__(self, spec: EthosUCompileSpec, directory: Path) -> None:
        super().__init__(spec)
        self.directory = directory

    def partition(self, exported_program: ExportedProgram) -> PartitionResult:
        result = super().partition(exported_program)
        for tag in result.partition_tags:
            (self.directory / tag).mkdir(exist_ok=True)
            spec = copy.deepcopy(self.compile_spec)
            spec.dump_intermediate_artifacts_to(str(self.directory / tag))
            result.partition_tags[tag] = EthosUPartitioner(spec).delegation_spec
        return result


def compile_delegates(
    spec: EthosUCompileSpec, lower_with: Callable[[Partitioner], EdgeProgramManager]
) -> EdgeProgramManager:
    """Lower a program, and attach a `DelegateEstimate` to each delegate.

    Args:
        spec: The compile spec. If it has an artifact directory, each delegate's files go to a
            subdirectory of it.
        lower_with: Lowers the program with a partitioner.
    """
    delegation_spec: DelegationSpec = EthosUPartitioner(spec).delegation_spec
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(spec.path_for_intermediates or temporary_directory)
        directory.mkdir(parents=True, exist_ok=True)
        edge = lower_with(_SummarizingPartitioner(spec, directory))
        for delegate in get_lowered_backend_modules(edge.exported_program().graph_module):
            set_delegate_estimate(delegate, _read_estimate(delegate, spec))
            # The program file stores the compile specs, and must not name a temporary directory.
            delegate.compile_specs[:] = delegation_spec.compile_specs
    return edge


def _read_estimate(delegate: LoweredBackendModule, spec: EthosUCompileSpec) -> DelegateEstimate:
    (summary_path,) = upstream.get_arm_artifact_directory(delegate).glob("output/*_summary_*.csv")
    (summary,) = csv.DictReader(summary_path.read_text().splitlines())
    scratch_bytes = upstream.get_vela_scratch_bytes(delegate)
    # Vela's own flash and DRAM figures include the scratch in some memory modes.
    constant_bytes = len(delegate.processed_bytes)
    if delegate.named_data_store_output:
        constant_bytes += sum(map(len, delegate.named_data_store_output.buffers))
    return DelegateEstimate(
        cycles=float(summary["cycles_total"]),
        sram_bytes=round(float(summary["sram_memory_used"]) * 1024),
        flash_bytes=constant_bytes,
        unplanned_scratch_bytes=0 if spec.plan_delegate_scratch else scratch_bytes,
    )
