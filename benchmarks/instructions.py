"""Prints the instruction counts of our programs and the stock quantizer's on Arm CPUs.

python benchmarks/instructions.py DATA [--target xnnpack] [--workloads resnet18 ...] [--profile]
"""

import statistics

import emulator
import flows
import xnnpack
from workloads import WORKLOADS


def main() -> None:
    parser = xnnpack.create_parser(__doc__, ("static", "dynamic", "quantize"))
    parser.add_argument("--cpus", nargs="+", default=emulator.CPUS, help="QEMU CPU models")
    parser.add_argument("--profile", action="store_true", help="list the most expensive kernels")
    args = parser.parse_args()
    gains: dict[tuple[str, str], list[float]] = {}
    for name in args.workloads:
        workload = WORKLOADS[name](args.data)
        programs, rows = xnnpack.build_programs(name, workload, args)
        for cpu in args.cpus:
            # The first call includes initialization. Both check the result on this CPU.
            batches = workload.test[:2]
            calls = {f: emulator.run_program(p.buffer, batches, cpu) for f, p in programs.items()}
            counts = {flow: calls[flow][-1].instruction_count for flow in calls}
            baseline = xnnpack.find_accurate_baseline(rows, counts)
            print(f"{name} on {cpu}: the best accurate stock choice has {baseline / 1e6:.1f} M")
            for flow, count in counts.items():
                outputs = [call.outputs[-1] for call in calls[flow]]
                sqnr = flows.compute_sqnr(flows.compute_outputs(workload.model, batches), outputs)
                gains.setdefault((flow, cpu), []).append(baseline / count)
                print(
                    f"  {flow:14} {count / 1e6:8.1f} M instructions, {baseline / count:.2f}x, "
                    f"{rows[flow].sqnr:5.1f} dB ({sqnr:.1f} dB on two emulated inputs)",
                    flush=True,
                )
                if args.profile:
                    for function, function_count in calls[flow][-1].get_profile().items():
                        print(f"    {function_count / 1e6:8.1f} M  {function}")
    for (flow, cpu), values in gains.items():
        print(f"{flow} on {cpu}: {statistics.geometric_mean(values):.2f}x, as a geometric mean")


if __name__ == "__main__":
    flows.run_benchmark(main)
