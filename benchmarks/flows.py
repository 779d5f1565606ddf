"""The quantization flows that the benchmarks compare, and helpers that they share."""

import copy
import logging
import time
import warnings
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.fx import GraphModule
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e
from torchao.quantization.pt2e.quantizer import Quantizer

import edgequant
from workloads import Batch, Workload

BASELINE_FLOWS = ("float", "static", "dynamic", "torchao-int4")


def export_module(module: nn.Module, workload: Workload) -> torch.export.ExportedProgram:
    """Export `module` on the first calibration batch of `workload`."""
    return torch.export.export(module, workload.calibration[0])


def quantize_with_upstream(quantizer: Quantizer, workload: Workload) -> nn.Module:
    """Run the PT2E flow with one of ExecuTorch's own quantizers."""
    return _run_pt2e(export_module(workload.model, workload).module(), quantizer, workload)


def quantize_with_edgequant(flow: str, target: str, workload: Workload) -> nn.Module:
    """Run `flow`, which is "pt2e" or "quantize", optionally with ":PRESET" appended."""
    interface, _, preset = flow.partition(":")
    recipe = preset or None
    if interface == "quantize":
        return edgequant.quantize(workload.model, workload.calibration, target, recipe).module
    quantizer = edgequant.Quantizer(target, recipe)
    graph = quantizer.preprocess(export_module(workload.model, workload))
    return quantizer.fuse(_run_pt2e(graph, quantizer, workload))


def quantize_for_xnnpack(flow: str, workload: Workload) -> nn.Module:
    """Run `flow`, which is one of `BASELINE_FLOWS` or a flow of `quantize_with_edgequant`."""
    from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as upstream
    from torchao import quantization as torchao

    match flow:
        case "float":
            return workload.model
        case "static" | "dynamic":
            config = upstream.get_symmetric_quantization_config(
                is_per_channel=True, is_dynamic=flow == "dynamic"
            )
            return quantize_with_upstream(upstream.XNNPACKQuantizer().set_global(config), workload)
        case "torchao-int4":
            model = copy.deepcopy(workload.model)
            config = torchao.Int8DynamicActivationIntxWeightConfig(torch.int4, torchao.PerGroup(32))
            torchao.quantize_(model, config)
            return model
    return quantize_with_edgequant(flow, "xnnpack", workload)


def measure_cpu_time[T](function: Callable[[], T]) -> tuple[T, float]:
    """Return the result of `function` and the CPU seconds that it took."""
    start = time.process_time()
    return function(), time.process_time() - start


@torch.no_grad()
def compute_outputs(module: Callable[..., Tensor], batches: list[Batch]) -> list[Tensor]:
    """Return the output of `module` on each batch."""
    return [module(*batch) for batch in batches]


def compute_sqnr(expected: list[Tensor], actual: list[Tensor]) -> float:
    """Return the SQNR in dB over all values, the same measure for every quantizer."""
    signal = sum(x.double().square().sum() for x in expected)
    noise = sum((x - y).double().square().sum() for x, y in zip(expected, actual, strict=True))
    return float(10 * torch.log10(signal / noise))


def run_benchmark(main: Callable[[], None]) -> None:
    """Call `main` without gradients, warnings or logs."""
    logging.disable(logging.WARNING)
    try:
        with torch.no_grad(), warnings.catch_warnings(action="ignore"):
            main()
    finally:
        logging.disable(logging.NOTSET)


def _run_pt2e(graph: GraphModule, quantizer: Quantizer, workload: Workload) -> GraphModule:
    prepared = prepare_pt2e(graph, quantizer)
    compute_outputs(prepared, workload.calibration)
    return convert_pt2e(prepared)
