"""The subcommands that take a `.pte` program: `inspect`, `evaluate` and `benchmark`."""

from argparse import Namespace

from ..deployment.benchmarking import benchmark
from ..deployment.evaluation import evaluate
from ..deployment.inspection import inspect
from ..deployment.program_file import ProgramFile
from ..deployment.reference import load_reference
from ..deployment.views import Printable
from .output import print_text
from .sources import import_modules, load_data


def run_inspect(args: Namespace) -> None:
    """Print the contents of a program."""
    _print_result(inspect(args.program), args.json)


def run_evaluate(args: Namespace) -> None:
    """Print a program's error against its float model, and fail if it is below `--min-sqnr`."""
    import_modules(args.imports)
    program = ProgramFile.from_path(args.program)
    program.check_runnable(args.data_files)
    reference = load_reference(args.reference, program.get_method(args.method))
    evaluation = evaluate(
        args.program,
        reference,
        load_data(args.data, reference, args),
        method=args.method,
        data_files=args.data_files,
    )
    _print_result(evaluation, args.json)
    if args.min_sqnr is not None:
        evaluation.check_min_sqnr(args.min_sqnr)


def run_benchmark(args: Namespace) -> None:
    """Print the load time, latency and peak memory of each program."""
    result = benchmark(
        *args.programs,
        threads=args.threads,
        runs=args.runs,
        method=args.method,
        shapes=dict(args.shape),
        data_files=args.data_files,
    )
    _print_result(result, args.json)


def _print_result(result: Printable, as_json: bool) -> None:
    if as_json:
        print(result.to_json())
    else:
        print_text(result.render_text())
