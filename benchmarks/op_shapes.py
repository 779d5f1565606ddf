"""Prints what each XNNPACK rewrite for speed gains on a layer that it applies to.

python benchmarks/op_shapes.py [PASS ...] [--recipe int8] [--cpus cortex-a76 neoverse-n2]
"""

import argparse
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import edgequant
import emulator
import flows
from edgequant.utils.upstream import set_runtime_thread_count
from runtime import Program, measure_latencies
from workloads import Workload

IMAGE = (1, 64, 28, 28)


class Function(nn.Module):
    """Calls `function` on the input, and on `weight` if there is one."""

    def __init__(self, function: Callable[..., Tensor], weight: Tensor | None = None) -> None:
        super().__init__()
        self.function = function
        self.register_buffer("weight", weight)

    def forward(self, x: Tensor) -> Tensor:
        return self.function(x) if self.weight is None else self.function(x, self.weight)


# A model factory and its input shape, by the pass that it measures.
CASES: dict[str, tuple[Callable[[], nn.Module], tuple[int, ...]]] = {
    "split_depthwise_kernel": (lambda: nn.Conv2d(64, 64, 7, padding=3, groups=64), IMAGE),
    "merge_small_groups": (lambda: nn.Conv2d(64, 64, 3, padding=1, groups=16), IMAGE),
    "stack_strided_samples": (lambda: nn.Conv1d(1, 512, 10, 5), (1, 1, 4000)),
    "decompose_conv3d": (lambda: nn.Conv3d(16, 16, 3, padding=1), (1, 16, 4, 14, 14)),
    "convert_constant_product_to_linear": (
        lambda: Function(torch.bmm, torch.randn(4, 128, 256)),
        (4, 64, 128),
    ),
    "decompose_border_padding": (
        lambda: nn.Conv2d(64, 64, 3, padding=1, padding_mode="reflect"),
        IMAGE,
    ),
    "decompose_roll": (lambda: Function(lambda x: x.roll((3, 3), (1, 2))), (1, 28, 28, 64)),
    "simplify_average_pool": (lambda: nn.AvgPool2d(3, 1, 1), IMAGE),
    "move_softmax_axis_last": (lambda: nn.Softmax(1), IMAGE),
    "decompose_vector_norm": (lambda: Function(F.normalize), IMAGE),
    "convert_sum_to_mean": (lambda: Function(lambda x: x * x.sum(-1, True)), IMAGE),
    "expand_small_power": (lambda: Function(lambda x: x**3), IMAGE),
}


def build_program(model: nn.Module, x: Tensor, quantizer: edgequant.Quantizer) -> Program:
    workload = Workload(model, [(x,)], [(x,)])
    return Program.from_module(
        quantizer.fuse(flows.quantize_with_upstream(quantizer, workload)), (x,)
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("passes", nargs="*", choices=CASES, help="the default is all of them")
    parser.add_argument("--recipe", default="int8", help="a preset, or float")
    parser.add_argument("--cpus", nargs="*", default=emulator.CPUS, help="QEMU CPU models")
    args = parser.parse_args()
    set_runtime_thread_count(1)
    target = edgequant.get_target("xnnpack")
    for name in args.passes or CASES:
        create_model, shape = CASES[name]
        model, x = create_model().eval(), torch.randn(shape)
        programs = {
            label: build_program(model, x, edgequant.Quantizer(variant, args.recipe, min_sqnr=None))
            for label, variant in (("without", target.disable_passes(name)), ("with", target))
        }
        latencies = measure_latencies({label: (p, (x,)) for label, p in programs.items()})
        figures = [f"{latencies['without']:.3f} to {latencies['with']:.3f} ms here"]
        for cpu in args.cpus:
            calls = [emulator.measure_call(p.buffer, (x,), cpu) for p in programs.values()]
            before, after = (call.instruction_count / 1e6 for call in calls)
            figures.append(f"{before:.2f} to {after:.2f} M instructions on {cpu}")
        print(f"{name}: {', '.join(figures)}", flush=True)


if __name__ == "__main__":
    flows.run_benchmark(main)
