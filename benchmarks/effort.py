"""Measures the time and memory that the PT2E flow takes to quantize.

python benchmarks/effort.py DATA {time | growth | memory}
"""

import argparse
import resource
from collections import Counter
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

import torch
from torch import nn
from torch.fx import GraphModule
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

import edgequant
import flows
from workloads import WORKLOADS, Workload

CONVOLUTIONAL_WORKLOADS = tuple(WORKLOADS)[:5]
COMPARED_FLOWS = ("static", "pt2e:int8")


def print_time(loaders: Mapping[str, Callable[[], Workload]]) -> None:
    """Print the CPU seconds beyond the float forward passes, against the upstream quantizer."""
    batches = [(torch.randn(1, 4),) for _ in range(16)]
    for flow in COMPARED_FLOWS:  # so that no workload's time includes the imports
        flows.quantize_for_xnnpack(flow, Workload(nn.Linear(4, 4), batches, batches))
    for name, load_workload in loaders.items():
        workload = load_workload()
        run_float = partial(flows.compute_outputs, workload.model, workload.calibration)
        _, float_seconds = flows.measure_cpu_time(run_float)
        upstream_seconds, our_seconds = (
            flows.measure_cpu_time(partial(flows.quantize_for_xnnpack, flow, workload))[1]
            for flow in COMPARED_FLOWS
        )
        ratio = (our_seconds - float_seconds) / (upstream_seconds - float_seconds)
        print(
            f"{name:16} float passes {float_seconds:.1f} s, upstream {upstream_seconds:.1f} s, "
            f"edgequant {our_seconds:.1f} s: {ratio:.2f} of upstream's time beyond the float passes"
        )


def measure_stages(block_count: int) -> Counter[str]:
    """Return the CPU seconds of each stage of the flow, for a chain of conv-bn-relu blocks."""
    seconds: Counter[str] = Counter()

    def run_stage(function: Callable[..., GraphModule], argument: object) -> GraphModule:
        module, seconds[function.__name__] = flows.measure_cpu_time(partial(function, argument))
        return module

    class TimedQuantizer(edgequant.Quantizer):
        def transform_for_annotation(self, model: GraphModule) -> GraphModule:
            return run_stage(super().transform_for_annotation, model)

        def annotate(self, model: GraphModule) -> GraphModule:
            return run_stage(super().annotate, model)

    blocks = (
        nn.Sequential(nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU())
        for _ in range(block_count)
    )
    model, image = nn.Sequential(*blocks).eval(), torch.randn(1, 8, 8, 8)
    quantizer = TimedQuantizer("xnnpack", "int8")
    graph = run_stage(quantizer.preprocess, torch.export.export(model, (image,)))
    prepared = prepare_pt2e(graph, quantizer)
    prepared(image)
    run_stage(quantizer.fuse, run_stage(convert_pt2e, prepared))
    return seconds


def print_growth(block_count: int = 100) -> None:
    """Print the CPU seconds for ten times the blocks. `convert_pt2e` includes torchao's time."""
    measure_stages(2)  # so that neither measurement includes the imports
    small, large = measure_stages(block_count), measure_stages(10 * block_count)
    small["all"], large["all"] = small.total(), large.total()
    for stage, seconds in small.items():
        print(
            f"{stage:24} {block_count} blocks {seconds:5.2f} s, {10 * block_count} blocks "
            f"{large[stage]:6.2f} s: x{large[stage] / seconds:.1f}"
        )


def print_memory(load_workload: Callable[[], Workload]) -> None:
    """Print the peak memory up to lowering. The units are those of Linux."""
    from transformers import LlamaForCausalLM  # noqa: F401 - counted among the imports

    def get_peak_bytes() -> int:
        return 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss

    edgequant.Quantizer()
    import_bytes = get_peak_bytes()
    workload = load_workload()
    flows.quantize_for_xnnpack("pt2e", workload)
    peak_bytes = get_peak_bytes()
    model_bytes = sum(parameter.nbytes for parameter in workload.model.parameters())
    print(
        f"Imports {import_bytes / 1e6:.0f} MB, float model {model_bytes / 1e6:.0f} MB, peak "
        f"{peak_bytes / 1e6:.0f} MB: {(peak_bytes - import_bytes) / model_bytes:.2f} times the "
        "model above the imports"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path, help="the directory with the benchmark data")
    parser.add_argument("measure", choices=("time", "growth", "memory"))
    args = parser.parse_args()
    loaders = {name: partial(load, args.data) for name, load in WORKLOADS.items()}
    match args.measure:
        case "time":
            print_time({name: loaders[name] for name in CONVOLUTIONAL_WORKLOADS})
        case "growth":
            print_growth()
        case "memory":
            print_memory(loaders["smollm2"])


if __name__ == "__main__":
    flows.run_benchmark(main)
