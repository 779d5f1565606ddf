"""Prints the latency and accuracy of our programs and the stock quantizer's on this machine.

python benchmarks/xnnpack.py DATA [--workloads resnet18 ...] [--flows static pt2e:int8 ...]
"""

import argparse
import json
import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import flows
from edgequant.utils.upstream import set_runtime_thread_count
from runtime import Program, measure_latencies
from workloads import WORKLOADS, Workload

DEFAULT_WORKLOADS = tuple(WORKLOADS)[:9]
# A stock program counts as a baseline only with at least this SQNR.
ACCURATE_DB = 19.0


@dataclass
class Row:
    """The figures of one program. `seconds` is the CPU time of quantizing."""

    seconds: float
    delegates: int
    sqnr: float
    score: float
    megabytes: float
    milliseconds: float = math.nan

    def __str__(self) -> str:
        return (
            f"{self.sqnr:5.1f} dB, score {self.score:6.2f}, {self.milliseconds:7.2f} ms, "
            f"{self.megabytes:6.1f} MB, {self.delegates:3} delegates, built in {self.seconds:.1f} s"
        )


def create_parser(docstring: str, default_flows: Sequence[str]) -> argparse.ArgumentParser:
    """Return a parser with the arguments that `build_programs` reads."""
    parser = argparse.ArgumentParser(description=docstring.splitlines()[0])
    parser.add_argument("data", type=Path, help="the directory with the benchmark data")
    parser.add_argument("--workloads", nargs="+", default=DEFAULT_WORKLOADS, choices=WORKLOADS)
    parser.add_argument(
        "--flows",
        nargs="+",
        default=default_flows,
        help=f"{', '.join(flows.BASELINE_FLOWS)}; or pt2e or quantize, optionally with :PRESET",
    )
    parser.add_argument("--target", default="xnnpack", help="the target of pt2e and quantize")
    parser.add_argument("--keep", type=Path, help="a directory that caches programs between runs")
    return parser


def build_programs(
    name: str, workload: Workload, args: argparse.Namespace
) -> tuple[dict[str, Program], dict[str, Row]]:
    """Return the program and the figures of each flow in `args.flows`, from the cache if it can."""
    programs, rows = {}, {}
    for flow in args.flows:
        stem = f"{name}-{flow.replace(':', '-')}"
        if flow not in flows.BASELINE_FLOWS and args.target != "xnnpack":
            stem += f"-{args.target}"
        if args.keep and (args.keep / f"{stem}.json").exists():
            rows[flow] = Row(**json.loads((args.keep / f"{stem}.json").read_text()))
            programs[flow] = Program((args.keep / f"{stem}.pte").read_bytes(), rows[flow].delegates)
            continue
        programs[flow], rows[flow] = build_program(flow, workload, args.target)
        if args.keep:
            args.keep.mkdir(parents=True, exist_ok=True)
            (args.keep / f"{stem}.pte").write_bytes(programs[flow].buffer)
            (args.keep / f"{stem}.json").write_text(json.dumps(asdict(rows[flow])))
    return programs, rows


def build_program(flow: str, workload: Workload, target: str = "xnnpack") -> tuple[Program, Row]:
    """Quantize and lower a workload, and measure its accuracy on all test inputs."""

    def quantize_workload() -> nn.Module:
        if flow in flows.BASELINE_FLOWS:
            return flows.quantize_for_xnnpack(flow, workload)
        return flows.quantize_with_edgequant(flow, target, workload)

    module, seconds = flows.measure_cpu_time(quantize_workload)
    program = Program.from_module(module, workload.calibration[0])
    outputs = flows.compute_outputs(program, workload.test)
    sqnr, megabytes = flows.compute_sqnr(workload.expected, outputs), len(program.buffer) / 1e6
    return program, Row(seconds, program.delegate_count, sqnr, workload.score(outputs), megabytes)


def find_accurate_baseline(rows: Mapping[str, Row], costs: Mapping[str, float]) -> float:
    """Return the lowest cost among the stock flows that reach `ACCURATE_DB`, or NaN."""
    baselines = [flow for flow in rows if flow in flows.BASELINE_FLOWS]
    accurate_costs = [costs[flow] for flow in baselines if rows[flow].sqnr >= ACCURATE_DB]
    return min(accurate_costs, default=math.nan)


def count_multiply_adds(workload: Workload) -> float:
    with FlopCounterMode(display=False) as counter, sdpa_kernel(SDPBackend.MATH):
        workload.model(*workload.test[0])
    return counter.get_total_flops() / 2


def create_peak_workload() -> Workload:
    """Return linears that static int8 runs at this machine's peak rate of multiply-adds."""
    batches = [(torch.randn(256, 768),) for _ in range(2)]
    return Workload(nn.Sequential(*(nn.Linear(768, 768) for _ in range(8))), batches, batches)


def main() -> None:
    parser = create_parser(__doc__, ("float", "static", "dynamic", "pt2e", "quantize"))
    parser.add_argument("--threads", type=int, default=1, help="the runtime's thread count")
    parser.add_argument("--plot", type=Path, help="write an image of SQNR against latency")
    args = parser.parse_args()
    set_runtime_thread_count(args.threads)
    peak_workload = create_peak_workload()
    peak_program, _ = build_program("static", peak_workload)
    gains: dict[str, list[float]] = {}
    points = {}
    for name in args.workloads:
        workload = WORKLOADS[name](args.data)
        programs, rows = build_programs(name, workload, args)
        calls = {flow: (program, workload.test[0]) for flow, program in programs.items()}
        latencies = measure_latencies(calls | {"peak": (peak_program, peak_workload.test[0])})
        work_ratio = count_multiply_adds(workload) / count_multiply_adds(peak_workload)
        baseline = find_accurate_baseline(rows, latencies)
        print(
            f"{name}: compute bound {latencies['peak'] * work_ratio:.2f} ms, "
            f"fastest accurate stock choice {baseline:.2f} ms"
        )
        for flow, row in rows.items():
            row.milliseconds = latencies[flow]
            gains.setdefault(flow, []).append(baseline / row.milliseconds)
            print(f"  {flow:14} {row}, {gains[flow][-1]:.2f}x", flush=True)
        points[name] = {flow: (row.milliseconds, row.sqnr) for flow, row in rows.items()}
    if args.plot:
        import plot  # needs matplotlib

        plot.draw_tradeoff(points, ACCURATE_DB, args.plot)
    for flow, values in gains.items():
        mean = statistics.geometric_mean(values)
        print(f"{flow}: {mean:.2f}x the fastest accurate stock choice, as a geometric mean")


if __name__ == "__main__":
    flows.run_benchmark(main)
