"""The subcommands that take a model: `quantize` and `explain`."""

import json
import warnings
from argparse import Namespace
from collections.abc import Sequence
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path

from torch.export import ExportedProgram

from .. import api
from ..backend.registry import get_target
from ..backend.target import Target
from ..config.recipe import Recipe
from ..data.file_samples import FileSamples
from ..deployment.comparison import compare_with_float
from ..errors import AccuracyWarning, EdgequantError, create_unknown_name_error
from ..export.building import add_kv_cache
from ..export.external import External
from ..export.firmware import FirmwareFiles
from ..integrations import load_model
from ..integrations.loaded_model import LoadedModel
from ..report import Report
from ..report.terminal import render_text
from ..report.views import check_report_suffix
from ..result import Result
from ..utils.files import check_output_paths, write_files
from ..utils.terminal import show_progress
from .output import print_json, print_line, print_text
from .sources import get_input_format, import_modules, load_data


def run_quantize(args: Namespace) -> None:
    """Quantize a model, and write its program, reports and recipe as one transaction."""
    stems = dict.fromkeys(stem.removesuffix(".ptd") for _, stem in args.external)
    data_paths = [args.output.parent / f"{stem}.ptd" for stem in stems]
    recipe_paths = [args.save_recipe] if args.save_recipe else []
    firmware = FirmwareFiles(
        c_header=args.c_header, bundle=args.bundle, operator_list=args.operator_list
    )
    output_paths = [args.output, *data_paths, *recipe_paths, *firmware.paths]
    _check_paths(args, output_paths, list(filter(None, [args.calibration, args.vela_config])))
    target, recipe, model = _load_inputs(args)
    if model.methods and (firmware.paths or args.compare):
        raise EdgequantError("--compare and the firmware files need a model with one method.")
    _check_companion_paths(args, model)
    target = _configure_vela(target, args)
    input_format = get_input_format(model, args)
    data = load_data(args.calibration, model, args)
    if isinstance(data, FileSamples):
        _check_paths(args, output_paths, data.paths)
    external = _create_external(args.external, model.program)

    with warnings.catch_warnings(record=True) as caught, show_progress() as progress:
        warnings.simplefilter("default", AccuracyWarning)
        result = api.quantize(
            model,
            data,
            target,
            recipe,
            min_sqnr=args.min_sqnr,
            max_program_kib=args.max_program_kib,
            max_ram_kib=args.max_ram_kib,
            integer_io=args.integer_io,
            input_format=input_format,
            max_kl=args.max_kl,
            search=args.search or None,
            frozen=args.frozen,
            distributed=False,
            progress=progress,
        )
        serialize = result.serialize_program
        if isinstance(result, Result):
            serialize = partial(result.serialize_program, firmware=firmware)
        files = serialize(args.output, external=external, verify=args.verify, progress=progress)
        report = result.report
    files |= {path: report.serialize_for_path(path) for path in args.report}
    files |= {path: result.recipe.to_toml().encode() for path in recipe_paths}
    write_files(files)

    if not args.json:
        print_text(render_text(report, args.all_ops))
        if args.integer_io:
            _print_scales(report)
        print_line(f"Wrote {', '.join(map(str, files))}")
    for warning in caught:
        if issubclass(warning.category, AccuracyWarning):
            print_line(f"edgequant: warning: {warning.message}", stderr=True)
    document = json.loads(report.to_json()) | {"files": list(map(str, files))}
    if args.compare:
        comparison = compare_with_float(
            args.output, add_kv_cache(model.program), target, report.outputs
        )
        document["comparison"] = json.loads(comparison.to_json())
        if not args.json:
            print_line("")
            print_text(comparison.render_text())
    if args.json:
        print_json(document)


def run_explain(args: Namespace) -> None:
    """Print each op's format and the reason, and write the reports."""
    _check_paths(args, [], [])
    target, recipe, model = _load_inputs(args)
    report = api.explain(model.program, target, recipe)
    write_files({path: report.serialize_for_path(path) for path in args.report})
    if args.json:
        print(report.to_json())
    else:
        print_text(render_text(report, args.all_ops))


def _check_paths(args: Namespace, outputs: list[Path], inputs: Sequence[Path]) -> None:
    """Refuse at once the outputs that would fail, or overwrite an input, after minutes of work."""
    for path in args.report:
        check_report_suffix(path)
    inputs = [Path(args.model), *inputs]
    if args.recipe and args.recipe.lower().endswith(".toml"):
        inputs.append(Path(args.recipe))
    check_output_paths([*outputs, *args.report], filter(Path.exists, inputs))


def _check_companion_paths(args: Namespace, model: LoadedModel) -> None:
    paths = [args.output.with_name(name) for name in model.companion_files]
    _check_paths(args, [args.output, *paths], [args.calibration])


def _load_inputs(args: Namespace) -> tuple[Target, Recipe | None, LoadedModel]:
    # The target comes first, since a partner's package may define ops that the model uses.
    target = get_target(args.target)
    recipe = Recipe.of(args.recipe) if args.recipe else None
    if recipe:
        recipe.check_formats(target.presets)
    import_modules(args.imports)
    return (
        target,
        recipe,
        load_model(
            args.model,
            sequence_length=args.sequence_length,
            image_size=args.image_size,
            max_context_length=args.max_context_length,
        ),
    )


def _configure_vela(target: Target, args: Namespace) -> Target:
    options = args.memory_mode, args.system_config, args.vela_config, args.vela_flags
    if not any(options):
        return target
    from ..targets.arm.vela_options import create_ethos_u_spec

    return get_target(create_ethos_u_spec(target.name, *options))


def _create_external(rules: list[tuple[str, str]], program: ExportedProgram) -> External | None:
    """Return the `external` function for the (glob, stem) pairs of `--external`."""
    names = [*program.state_dict, *program.constants]
    for glob, _ in rules:
        if not any(fnmatchcase(name, glob) for name in names):
            raise create_unknown_name_error("parameter", glob, names)

    def get_stem(name: str) -> str | None:
        return next((stem for glob, stem in reversed(rules) if fnmatchcase(name, glob)), None)

    return get_stem if rules else None


def _print_scales(report: Report) -> None:
    for name, x in report.scales.items():
        print_line(f"The {name} is {x.dtype}: scale {x.scale!r}, zero point {x.zero_point}")
