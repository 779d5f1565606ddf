"""The subcommands and their arguments. Each names its handler as "module:function"."""

import math
from argparse import ArgumentParser, ArgumentTypeError
from pathlib import Path

_MODEL_HELP = "timm:NAME, hf:NAME, or a .pt2 file from torch.export.save, which can run code"
_DATA_HELP = (
    "an .npy, .npz or .safetensors file with an array for each input, a directory of images, "
    "or for a text model a UTF-8 text file"
)


def create_parser() -> ArgumentParser:
    """Return the parser of the `edgequant` command."""
    parser = ArgumentParser(prog="edgequant", description="Quantize PyTorch models for ExecuTorch.")
    subparsers = parser.add_subparsers(dest="command", required=True)

    def add_command(name: str, module: str, description: str) -> ArgumentParser:
        command = subparsers.add_parser(name, help=description, description=description)
        command.set_defaults(handler=f"{module}:run_{name}")
        command.add_argument("--json", action="store_true", help="print the result as JSON")
        command.add_argument(
            "-v", "--verbose", action="store_true", help="show logs, also of upstream libraries"
        )
        return command

    _add_quantize_arguments(
        add_command("quantize", "models", "Quantize a model and write a .pte program.")
    )
    _add_plan_arguments(
        add_command("explain", "models", "Show each op's format and the reason. Needs no data.")
    )
    add_command("inspect", "programs", "Show what a .pte program contains and needs.").add_argument(
        "program", type=Path, help="a .pte file"
    )
    _add_evaluate_arguments(
        add_command("evaluate", "programs", "Compare a .pte program with its float model.")
    )
    _add_benchmark_arguments(
        add_command("benchmark", "programs", "Measure the latency and memory of .pte programs.")
    )
    add_command("targets", "targets", "List the targets, or describe one.").add_argument(
        "name", nargs="?", help="a target, to see its presets and ops"
    )
    return parser


def _add_plan_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("model", help=_MODEL_HELP)
    add("-t", "--target", default="xnnpack", help="see `edgequant targets` (default: xnnpack)")
    add("-r", "--recipe", help="a preset such as int8, or a .toml file (default: automatic)")
    add(
        "--report",
        type=Path,
        action="append",
        default=[],
        metavar="FILE",
        help="write the report as .html, .json or .txt; may be repeated",
    )
    add("--all-ops", action="store_true", help="print every op, without grouping")
    add(
        "--sequence-length",
        type=parse_count,
        metavar="TOKENS",
        help="the input length of an hf: text encoder (default: 128)",
    )
    add(
        "--max-context-length",
        type=parse_count,
        metavar="TOKENS",
        help="the size of the KV cache of an hf: language model (default: at most 2048)",
    )
    add(
        "--image-size",
        type=parse_count,
        metavar="PIXELS",
        help="the input height and width of a timm: model (default: its own)",
    )
    _add_import_argument(parser)


def _add_quantize_arguments(parser: ArgumentParser) -> None:
    _add_plan_arguments(parser)
    add = parser.add_argument
    add("-c", "--calibration", type=Path, required=True, metavar="DATA", help=_DATA_HELP)
    add("-o", "--output", type=Path, required=True, metavar="FILE", help="the .pte file to write")
    add(
        "--min-sqnr",
        type=parse_number,
        default=20.0,
        metavar="DB",
        help="the minimum signal-to-quantization-noise ratio of every output (default: 20)",
    )
    for flag, subject in (("program", "the program's size"), ("ram", "arena plus scratch memory")):
        add(f"--max-{flag}-kib", type=parse_number, metavar="KIB", help=f"a budget for {subject}")
    add(
        "--max-kl",
        type=parse_number,
        metavar="NATS",
        help="for a language model, the maximum KL divergence from float (default: 0.15)",
    )
    add("--search", action="store_true", help="keep the recipe's rules, and search the other ops")
    add("--save-recipe", type=Path, metavar="FILE", help="write the recipe that was used, as TOML")
    add("--integer-io", action="store_true", help="take and return integers; print their scales")
    add(
        "--external",
        type=_parse_assignment,
        action="append",
        default=[],
        metavar="GLOB=STEM",
        help="put the parameters that match in STEM.ptd, beside the program",
    )
    add(
        "--frozen",
        action="append",
        default=[],
        metavar="GLOB",
        help="parameters that the algorithms must not change",
    )
    add(
        "--no-verify",
        dest="verify",
        action="store_false",
        help="do not load and run the program before writing it",
    )
    add("--compare", action="store_true", help="print size, latency and error beside float")
    _add_image_arguments(parser)
    _add_firmware_arguments(parser)


def _add_firmware_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("microcontrollers").add_argument
    add(
        "--input-format",
        choices=["uint8-nhwc"],
        help="take a camera's pixels, and apply --mean and --std in the program",
    )
    add("--c-header", type=Path, metavar="FILE", help="write the program as a C array")
    add("--bundle", type=Path, metavar="FILE", help="write a BundleIO file with test vectors")
    add(
        "--operator-list",
        type=Path,
        metavar="FILE",
        help="write the operators for a selective build",
    )
    add = parser.add_argument_group("Vela, for ethos-u targets").add_argument
    add("--memory-mode", help="a memory mode of the Vela configuration, such as Shared_Sram")
    add("--system-config", help="a system configuration, such as Ethos_U55_Deep_Embedded")
    add("--vela-config", type=Path, metavar="FILE", help="an .ini file (default: Arm/vela.ini)")
    add(
        "--vela-flag",
        dest="vela_flags",
        action="append",
        default=[],
        metavar="FLAG",
        help="as in --vela-flag=--optimise=Size; may be repeated",
    )


def _add_evaluate_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("program", type=Path, help="a .pte file")
    add("--reference", required=True, metavar="MODEL", help=f"the float model: {_MODEL_HELP}")
    add("--data", type=Path, required=True, help=_DATA_HELP)
    add(
        "--min-sqnr",
        type=parse_number,
        metavar="DB",
        help="exit with status 1 if an output's SQNR is lower",
    )
    add("--method", default="forward", help="the method to run (default: forward)")
    _add_data_file_argument(parser)
    _add_import_argument(parser)
    _add_image_arguments(parser)


def _add_benchmark_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("programs", type=Path, nargs="+", metavar="program", help="a .pte file")
    add("--threads", type=parse_count, default=1, help="the runtime's thread count (default: 1)")
    add("--runs", type=parse_count, help="the number of timed runs (default: 2 seconds of them)")
    add("--method", help="the method to run (default: each that has inputs)")
    add(
        "--shape",
        type=_parse_shape,
        action="append",
        default=[],
        metavar="INPUT=1x32",
        help="the shape of a dynamic input (default: its maximum)",
    )
    _add_data_file_argument(parser)


def _add_import_argument(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--import",
        dest="imports",
        action="append",
        default=[],
        metavar="MODULE",
        help="import a module that defines the model's ops or output types",
    )


def _add_data_file_argument(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--ptd",
        dest="data_files",
        type=Path,
        action="append",
        default=[],
        metavar="FILE",
        help="a .ptd file of the program (default: those that edgequant wrote beside it)",
    )


def _add_image_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument_group(
        "a directory of images, for a .pt2 model",
        "Each image is resized and center-cropped to the model's input, and becomes "
        "(pixel / 255 - mean) / std.",
    ).add_argument
    add("--mean", type=parse_number, nargs="+", help="one number, or one for each of R, G and B")
    add("--std", type=parse_number, nargs="+", help="as for --mean")
    add("--crop", type=parse_number, help="the fraction of each side to keep (default: 1)")


def parse_number(text: str) -> float:
    """Return the finite number in `text`."""
    try:
        if math.isfinite(value := float(text)):
            return value
    except ValueError:
        pass
    raise ArgumentTypeError(f"expected a finite number, not {text!r}")


def parse_count(text: str) -> int:
    """Return the positive integer in `text`."""
    if not text.isdecimal() or int(text) < 1:
        raise ArgumentTypeError(f"expected a positive integer, not {text!r}")
    return int(text)


def _parse_assignment(text: str) -> tuple[str, str]:
    glob, _, stem = text.rpartition("=")
    if not (glob and stem):
        raise ArgumentTypeError(f"expected GLOB=STEM, as in '*lora*=adapter', not {text!r}")
    return glob, stem


def _parse_shape(text: str) -> tuple[str, tuple[int, ...]]:
    name, _, sizes = text.rpartition("=")
    if not name:
        raise ArgumentTypeError(f"expected INPUT=SHAPE, as in input_ids=1x32, not {text!r}")
    return name, tuple(map(parse_count, sizes.split("x")))
