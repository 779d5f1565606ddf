"""Checks a target's cost model against latency, instruction counts or Vela's cycles.

python benchmarks/costs.py [xnnpack | xnnpack-arm64 | ethos-u85-256 | ...]
"""

import argparse
import math
import statistics
from collections.abc import Callable

import torch
from torch import nn

import edgequant
import emulator
import flows
from edgequant.mixed_precision.cost import estimate_plan_cost
from edgequant.utils.upstream import set_runtime_thread_count
from runtime import Program, measure_latencies
from workloads import Workload

DEPTH = 6
# A block that keeps its input's shape, and that shape.
BLOCKS: dict[str, tuple[Callable[[], list[nn.Module]], tuple[int, ...]]] = {
    "3x3, 32 channels": (lambda: [nn.Conv2d(32, 32, 3, padding=1)], (1, 32, 56, 56)),
    "3x3, 256 channels": (lambda: [nn.Conv2d(256, 256, 3, padding=1)], (1, 256, 14, 14)),
    "1x1, 16 and 96": (lambda: [nn.Conv2d(16, 96, 1), nn.Conv2d(96, 16, 1)], (1, 16, 56, 56)),
    "1x1, 112 and 672": (
        lambda: [nn.Conv2d(112, 672, 1), nn.Conv2d(672, 112, 1)],
        (1, 112, 14, 14),
    ),
    "depthwise 3x3": (lambda: [nn.Conv2d(96, 96, 3, padding=1, groups=96)], (1, 96, 56, 56)),
    "depthwise 5x5": (lambda: [nn.Conv2d(480, 480, 5, padding=2, groups=480)], (1, 480, 14, 14)),
    "1x1 and hardswish": (lambda: [nn.Conv2d(64, 64, 1), nn.Hardswish()], (1, 64, 56, 56)),
    "1x1 and SiLU": (lambda: [nn.Conv2d(64, 64, 1), nn.SiLU()], (1, 64, 56, 56)),
    "1x1 and ReLU": (lambda: [nn.Conv2d(64, 64, 1), nn.ReLU()], (1, 64, 56, 56)),
    "linear, 192": (lambda: [nn.Linear(192, 192)], (197, 192)),
    "linear, 768": (lambda: [nn.Linear(768, 768)], (64, 768)),
}


def predict_cost(target: edgequant.Target, format: str, workload: Workload) -> float:
    quantizer = edgequant.Quantizer(target, format)
    graph = quantizer.preprocess(flows.export_module(workload.model, workload))
    return estimate_plan_cost(quantizer.plan(quantizer.transform_for_annotation(graph)), target)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("target", nargs="?", default="xnnpack")
    target = edgequant.get_target(parser.parse_args().target)
    set_runtime_thread_count(1)
    costs, measured, calls = {}, {}, {}
    for name, (block, shape) in BLOCKS.items():
        model = nn.Sequential(*(layer for _ in range(DEPTH) for layer in block())).eval()
        data = [(torch.randn(shape),) for _ in range(2)]
        for format in target.ladder:
            key, workload = f"{name:20} {format:13}", Workload(model, data, data)
            costs[key] = predict_cost(target, format, workload)
            module = flows.quantize_with_edgequant(f"pt2e:{format}", target.name, workload)
            if target.estimate:
                measured[key] = target.estimate(flows.export_module(module, workload))["cycles"]
            elif target.name == "xnnpack-arm64":
                program = Program.from_module(module, data[0]).buffer
                counts = (emulator.measure_call(program, data[0], cpu) for cpu in emulator.CPUS)
                measured[key] = statistics.mean(call.instruction_count for call in counts)
            else:
                calls[key] = Program.from_module(module, data[0]), data[0]
    measured |= measure_latencies(calls)
    unit = statistics.geometric_mean(measured[key] / cost for key, cost in costs.items())
    ratios = {key: unit * cost / measured[key] for key, cost in costs.items()}
    for key, ratio in ratios.items():
        print(f"{key} {measured[key]:12.3f}, predicted x{ratio:.2f}")
    factors = [math.exp(abs(math.log(ratio))) for ratio in ratios.values()]
    print(f"Off by a factor of {statistics.median(factors):.2f}, and {max(factors):.2f} at worst")


if __name__ == "__main__":
    flows.run_benchmark(main)
