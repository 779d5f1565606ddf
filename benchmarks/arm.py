"""Prints edgequant's figures beside the upstream quantizers' for Ethos-U and Cortex-M.

python benchmarks/arm.py DATA [--workloads ds_cnn ...] [--targets ethos-u85-256 ...]
"""

import argparse
import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from torch import nn
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e
from torchao.quantization.pt2e.quantizer import Quantizer

import edgequant
import flows
from edgequant.backend.estimate import sum_delegate_estimates
from workloads import WORKLOADS, Workload

IMAGENET_WORKLOADS = ("mobilenetv2", "mobilenetv3", "efficientnet_b0", "deit_tiny")
TINY_WORKLOADS = ("ds_cnn", "resnet8")
TARGETS = ("ethos-u55-128", "ethos-u85-256", "cortex-m55")
UPSTREAM_FLOW = "stock"
# The TOSA reference model is slow, so it gets only the first test inputs.
REFERENCE_INPUT_COUNT = 16
# Parts of the names of ops that are no portable arithmetic.
IGNORED_OPS = ("delegate", "getitem", "quantize_per_tensor", "cortex_m", "aten.view_copy", "alloc")


@dataclass
class Measurement:
    """One flow on one target. The two last SQNRs are on the inputs that the runner got."""

    sqnr: float
    score: float
    portable_op_count: int
    delegate_count: int
    estimate: Mapping[str, float]
    simulated_sqnr: float = math.nan
    lowered_sqnr: float = math.nan

    def __str__(self) -> str:
        text = (
            f"{self.sqnr:5.1f} dB, score {self.score:5.1f}, {self.delegate_count} delegates, "
            f"{self.portable_op_count} portable ops, {self.simulated_sqnr:5.1f} / "
            f"{self.lowered_sqnr:5.1f} dB in PyTorch / lowered"
        )
        if self.delegate_count:
            text += (
                f", {self.estimate['cycles'] / 1e6:8.4f} M cycles, "
                f"SRAM {self.estimate['sram_kib']:.0f} KiB, "
                f"flash {self.estimate['flash_kib']:.0f} KiB"
            )
        return text


def create_upstream_quantizer(target: str) -> Quantizer:
    if target.startswith("cortex-m"):
        from executorch.backends.cortex_m.quantizer.quantizer import CortexMQuantizer

        return CortexMQuantizer(use_explicit_layout=True)
    from executorch.backends.arm import ethosu, quantizer

    config = quantizer.get_symmetric_quantization_config(is_per_channel=True)
    return quantizer.EthosUQuantizer(ethosu.EthosUCompileSpec(target)).set_global(config)


def quantize_workload(flow: str, target: str, workload: Workload) -> nn.Module:
    if flow != UPSTREAM_FLOW:
        return flows.quantize_with_edgequant(flow, target, workload)
    # The Cortex-M quantizer's passes fail on a graph with guards.
    graph = flows.export_module(workload.model, workload).module(check_guards=False)
    prepared = prepare_pt2e(graph, create_upstream_quantizer(target))
    flows.compute_outputs(prepared, workload.calibration)
    return convert_pt2e(prepared)


def measure_flow(flow: str, target_name: str, workload: Workload) -> Measurement:
    module, target = (
        quantize_workload(flow, target_name, workload),
        edgequant.get_target(target_name),
    )
    program = flows.export_module(module, workload)
    expected, actual = workload.expected, flows.compute_outputs(module, workload.test)
    lowered = target.lower(program).exported_program().graph_module
    op_names = [node.target.__name__ for node in lowered.graph.nodes if node.op == "call_function"]
    portable_ops = [name for name in op_names if not any(part in name for part in IGNORED_OPS)]

    is_cortex_m, runner_sqnrs = target_name.startswith("cortex-m"), []
    if is_cortex_m or flow != UPSTREAM_FLOW:
        count = len(expected) if is_cortex_m else REFERENCE_INPUT_COUNT
        runner = target.runner(program)
        runner_outputs = [runner(*batch)[0] for batch in workload.test[:count]]
        for outputs in (actual[:count], runner_outputs):
            runner_sqnrs.append(flows.compute_sqnr(expected[:count], outputs))
        if is_cortex_m:
            actual = runner_outputs
    return Measurement(
        flows.compute_sqnr(expected, actual),
        workload.score(actual),
        len(portable_ops),
        op_names.count("executorch_call_delegate"),
        sum_delegate_estimates(lowered),
        *runner_sqnrs,
    )


def print_measurements(
    loaders: Mapping[str, Callable[[], Workload]], targets: Sequence[str], flow_names: Sequence[str]
) -> None:
    """Print a line for each workload, target and flow, then the mean ratios of cycles."""
    cycle_ratios = defaultdict(list)
    for name, load_workload in loaders.items():
        workload = load_workload()
        print(f"{name}: float score {workload.score(workload.expected):.1f}", flush=True)
        for target in targets:
            if target.startswith("cortex-m") and name in IMAGENET_WORKLOADS:
                continue
            cycles = {}
            for flow in flow_names:
                measurement = measure_flow(flow, target, workload)
                cycles[flow] = measurement.estimate["cycles"]
                print(f"  {target:14} {flow:10} {measurement}", flush=True)
            upstream_cycles = cycles.pop(UPSTREAM_FLOW, None)
            if upstream_cycles and name in IMAGENET_WORKLOADS:
                for flow, count in cycles.items():
                    cycle_ratios[target, flow].append(count / upstream_cycles)
    for (target, flow), ratios in cycle_ratios.items():
        mean = statistics.geometric_mean(ratios)
        print(f"{target}, {flow}: {mean:.3f} of stock cycles, over {len(ratios)} ImageNet models")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path, help="the directory with the benchmark data")
    parser.add_argument(
        "--workloads", nargs="+", default=IMAGENET_WORKLOADS + TINY_WORKLOADS, choices=WORKLOADS
    )
    parser.add_argument("--targets", nargs="+", default=TARGETS)
    parser.add_argument(
        "--flows",
        nargs="+",
        default=(UPSTREAM_FLOW, "pt2e:int8"),
        help="stock, pt2e or quantize; the last two take an optional :preset",
    )
    args = parser.parse_args()
    loaders = {name: partial(WORKLOADS[name], args.data) for name in args.workloads}
    print_measurements(loaders, args.targets, args.flows)


if __name__ == "__main__":
    flows.run_benchmark(main)
