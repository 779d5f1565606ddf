"""Prints the SQNR of `quantize` with the `int8` preset, without each of its algorithms in turn.

python benchmarks/ablation.py DATA [--workloads mobilenetv2 ...]
"""

import argparse
from pathlib import Path

import edgequant
import flows
from edgequant.algorithms import DEFAULT_ALGORITHMS, MinMaxRanges
from workloads import WORKLOADS

TEST_INPUT_COUNT = 64
VARIANTS = {
    "all algorithms": DEFAULT_ALGORITHMS,
    "no algorithm": (),
    "with MinMaxRanges": (MinMaxRanges(), *DEFAULT_ALGORITHMS),
    **{
        f"without {omitted.name}": [x for x in DEFAULT_ALGORITHMS if x is not omitted]
        for omitted in DEFAULT_ALGORITHMS
    },
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path, help="the directory with the benchmark data")
    parser.add_argument(
        "--workloads", nargs="+", default=("mobilenetv3", "edsr", "minilm"), choices=WORKLOADS
    )
    args = parser.parse_args()
    for name in args.workloads:
        workload = WORKLOADS[name](args.data)
        del workload.test[TEST_INPUT_COUNT:]
        for variant, algorithms in VARIANTS.items():
            result = edgequant.quantize(
                workload.model,
                workload.calibration,
                recipe="int8",
                min_sqnr=None,
                algorithms=algorithms,
            )
            outputs = flows.compute_outputs(result.module, workload.test)
            sqnr = flows.compute_sqnr(workload.expected, outputs)
            print(f"{name:16} {variant:34} {sqnr:5.1f} dB", flush=True)


if __name__ == "__main__":
    flows.run_benchmark(main)
