"""The result of `quantize`, which lowers, verifies and saves the quantized model."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from torch.export import ExportedProgram
from torch.fx import GraphModule

from .backend.registry import find_entry_points, get_target
from .backend.target import Target
from .config.constraints import DEFAULT_MIN_SQNR
from .config.recipe import Recipe, Rule
from .conversion.decoder import convert_to_decoder
from .errors import EdgequantError
from .evaluation.simulator import QuantizedModule
from .export.building import (
    ProgramOptions,
    export_for_device,
    export_method,
    fit_target_to_ram,
    get_device_qparams,
)
from .export.checkpoint import Checkpoint, read_checkpoint, serialize_checkpoint
from .export.external import External, tag_external_constants
from .export.firmware import FirmwareFiles, serialize_firmware_files
from .export.input_format import ImageFormat
from .export.integer_io import get_io_qparams
from .export.loading import check_dynamic_sizes, load_runner
from .export.lowering import (
    FORWARD,
    LoweredProgram,
    describe_unusual_features,
    export_module,
    lower_methods,
)
from .export.verification import MAX_SQNR_DROP_DB, VerificationCase, measure_sqnr, verify_program
from .graph.buffers import clone_mutable_buffers, copy_graph, restore_buffers, snapshot_buffers
from .graph.causal_attention import find_causal_attention
from .graph.qdq import Grid
from .mixed_precision.search import SearchResult
from .numerics.logits import LogitScores
from .program.signature import Signature
from .report import Report
from .report.builder import create_report
from .report.model import AlgorithmReport, ScaleReport
from .report.placement import add_placement, assign_op_keys
from .utils.files import PathLike, check_output_paths, write_files
from .utils.terminal import ProgressCallback, show_progress, suppress_upstream_logs


class Result:
    """A quantized model.

    Attributes:
        module: The converted `GraphModule`, which takes the model's inputs.
        recipe: The recipe that was followed, including the rules that the search added.
        sqnr: Each output's SQNR in dB on held-out samples.
        target: The backend.
        signature: The float model's inputs and outputs.
        program_options: The defaults of `save`, and the budget that its program must fit.
        constant_methods: The metadata that every saved program returns, by method name.
        companion_files: The files that `save` writes beside the program, by name.
    """

    def __init__(
        self,
        module: GraphModule,
        target: Target,
        recipe: Recipe,
        signature: Signature,
        report: Report,
        cases: Sequence[VerificationCase],
    ) -> None:
        self.module = QuantizedModule.from_module(module)
        self.target, self.recipe, self.sqnr = target, recipe, dict(report.outputs)
        self.signature, self._verification_cases = signature, cases
        self._initial_state = snapshot_buffers(self.module)
        scales = {name: ScaleReport.from_grid(grid) for name, grid in self.scales.items()}
        self._report_before_lowering = replace(report, scales=scales)
        self.constant_methods: Mapping[str, object] = {}
        self.companion_files: Mapping[str, bytes] = {}
        self._last_saved: LoweredProgram | None = None
        self.program_options = ProgramOptions()

    @classmethod
    def from_search(
        cls,
        outcome: SearchResult,
        signature: Signature,
        min_sqnr: float | None,
        cases: Sequence[VerificationCase],
        logits: LogitScores | None = None,
    ) -> Result:
        """Return the result for the best trial of `outcome`. A decoder gets its KV cache."""
        trial, module = outcome.trial, outcome.trial.module
        if find_causal_attention(module.graph):
            module = convert_to_decoder(module)
        report = replace(create_report(outcome, signature.output_names, min_sqnr), logits=logits)
        return cls(module, trial.state.target, trial.recipe, signature, report, cases)

    @classmethod
    def load_checkpoint(cls, path: PathLike, target: object = None) -> Result:
        """Read a result that `save_checkpoint` wrote.

        Args:
            path: The checkpoint.
            target: The `Target` or compile spec, if the model was not quantized for a target name.
        """
        with suppress_upstream_logs():
            checkpoint = read_checkpoint(Path(path))
            report = Report.from_json(checkpoint.report)
            if target is None and checkpoint.target is None:
                raise EdgequantError(
                    f"'{path}' was quantized for a custom target, {report.target!r}: "
                    "pass that Target or compile spec as `target`."
                )
            backend = get_target(target or checkpoint.target)
        if backend.name != report.target:
            raise EdgequantError(
                f"'{path}' was quantized for {report.target!r}, not for target={backend.name!r}."
            )
        recipe, signature = Recipe.from_toml(checkpoint.recipe), Signature(checkpoint.program)
        return cls(checkpoint.module, backend, recipe, signature, report, checkpoint.cases)

    def save_checkpoint(self, path: PathLike) -> None:
        """Write the result to the safetensors file `path`, to lower it later without quantizing.

        A recipe that TOML cannot express is stored as one rule for each op.
        """
        if self.constant_methods or self.companion_files:
            raise EdgequantError(
                "A checkpoint cannot hold a tokenizer or constant methods. Use `save` instead."
            )
        report, name = self._report_before_lowering, self.target.name
        try:
            recipe = self.recipe.to_toml()
        except EdgequantError:
            rules = dict.fromkeys(Rule(op.format, node=op.name) for op in report.ops)
            recipe = Recipe(*rules).to_toml()
        is_registered = name in find_entry_points() and get_target(name) is self.target
        target = name if is_registered else None
        with suppress_upstream_logs():
            program = export_module(self.copy_tagged_module(), self.signature)
        checkpoint = Checkpoint(
            program, self.module, target, recipe, report.to_json(), self._verification_cases
        )
        with suppress_upstream_logs():
            write_files({Path(path): serialize_checkpoint(checkpoint)})

    def replace_module(self, module: GraphModule, detail: str) -> Result:
        """Return a result for `module`, a trained copy of this one's, with its SQNR measured."""
        report, cases = self._report_before_lowering, self._verification_cases
        sqnr = measure_sqnr(module, cases)
        report = replace(
            report,
            ops=tuple(replace(op, sqnr=None) for op in report.ops),
            outputs=sqnr | {name: sqnr[x] for x, name in report.output_names.items() if x in sqnr},
            min_sqnr=None,
            algorithms=(*report.algorithms, AlgorithmReport("Training", True, detail)),
        )
        result = Result(module, self.target, self.recipe, self.signature, report, cases)
        result.program_options = self.program_options
        result.constant_methods, result.companion_files = (
            self.constant_methods,
            self.companion_files,
        )
        return result

    def lower(
        self,
        *,
        external: External | None = None,
        integer_io: bool | None = None,
        input_format: ImageFormat | None = None,
        constant_methods: Mapping[str, object] | None = None,
    ) -> LoweredProgram:
        """Return the program that `save` writes with the same arguments, without verifying it."""
        options = self.program_options.override(integer_io, input_format)
        method = export_method(
            self.copy_tagged_module(external),
            self.signature,
            self.target,
            self.recipe,
            integer_io=options.integer_io,
            input_format=options.input_format,
        )
        constants = {**self.constant_methods, **(constant_methods or {})}
        lowered = lower_methods({FORWARD: method}, self.target, constants)[FORWARD]
        max_ram_kib = options.budget.max_ram_kib
        if max_ram_kib and (target := fit_target_to_ram(self.target, lowered, max_ram_kib)):
            return lower_methods({FORWARD: method}, target, constants)[FORWARD]
        return lowered

    @property
    def scales(self) -> dict[str, Grid]:
        """The qparams of the inputs and outputs that `integer_io` makes integer."""
        return get_device_qparams(self.module, self.signature, self.target, self.recipe)

    @cached_property
    def report(self) -> Report:
        """The report of the last saved program. Before the first `save`, it lowers one."""
        try:
            with suppress_upstream_logs():
                return self.create_report(self._last_saved or self.lower())
        except EdgequantError as error:
            return replace(self.create_report(None), not_lowered=str(error))

    def create_report(self, lowered: LoweredProgram | None) -> Report:
        """Return the report, with where each op runs in `lowered` if that is given."""
        report = self._report_before_lowering
        return add_placement(report, self.target, lowered) if lowered else report

    def export(
        self,
        *,
        external: External | None = None,
        integer_io: bool | None = None,
        input_format: ImageFormat | None = None,
    ) -> ExportedProgram:
        """Export the module with its dynamic sizes, for a custom lowering. See `save`."""
        options = self.program_options.override(integer_io, input_format)
        with suppress_upstream_logs():
            return export_for_device(
                self.copy_tagged_module(external),
                self.signature,
                self.target,
                self.recipe,
                integer_io=options.integer_io,
                input_format=options.input_format,
            )

    def save(
        self,
        path: PathLike,
        *,
        external: External | None = None,
        integer_io: bool | None = None,
        input_format: ImageFormat | None = None,
        firmware: FirmwareFiles | None = None,
        constant_methods: Mapping[str, object] | None = None,
        verify: bool = True,
        progress: ProgressCallback | None = None,
    ) -> list[Path]:
        """Lower the model for the target, verify the program, and write it.

        Args:
            path: The `.pte` file.
            external: A function from a constant's name in the model to the stem of its `.ptd`
                file, or to `None` for a constant that stays in the program.
            integer_io: Whether the program takes and returns integers, with the qparams `scales`.
            input_format: An `ImageFormat`, for a program that takes uint8 NHWC pixels. Both
                default to what `quantize` was given.
            firmware: The paths of a C header, a BundleIO file and an operator list to write too.
            constant_methods: The values that further methods return, by name.
            verify: Whether to load and run the program before writing it.
            progress: As for `quantize`.

        Returns:
            The paths of the program and then of its other files. After an error, no file changed.
        """
        files = self.serialize_program(
            Path(path),
            external=external,
            integer_io=integer_io,
            input_format=input_format,
            firmware=firmware,
            constant_methods=constant_methods,
            verify=verify,
            progress=progress,
        )
        write_files(files)
        return list(files)

    def serialize_program(
        self,
        path: Path,
        *,
        external: External | None = None,
        integer_io: bool | None = None,
        input_format: ImageFormat | None = None,
        firmware: FirmwareFiles | None = None,
        constant_methods: Mapping[str, object] | None = None,
        verify: bool = True,
        progress: ProgressCallback | None = None,
    ) -> dict[Path, bytes]:
        """Return the contents of the files that `save` writes with the same arguments."""
        firmware = firmware or FirmwareFiles()
        check_output_paths([path, *firmware.paths])
        with show_progress(progress) as on_progress, suppress_upstream_logs():
            on_progress("Lowering", 0.0)
            options = self.program_options.override(integer_io, input_format)
            lowered = self.lower(
                external=external,
                integer_io=integer_io,
                input_format=input_format,
                constant_methods=constant_methods,
            )
            if excess := options.budget.find_violation(lowered):
                raise EdgequantError(
                    f"With these options, {excess}. Give `integer_io` and `input_format` to "
                    "quantize, so that its search includes them."
                )
            contents = {**lowered.data_files, **self.companion_files}
            data_files = {path.with_name(name): data for name, data in contents.items()}
            check_output_paths([path, *data_files, *firmware.paths])
            if verify:
                on_progress("Verifying", 0.0)
                self.verify_program(lowered, self.scales if options.integer_io else {})
            samples = [x for case in self._verification_cases[:1] for x in case.samples]
            data_files |= serialize_firmware_files(firmware, lowered, self.target, samples)
        self._last_saved = lowered
        vars(self).pop("report", None)
        return {path: lowered.content, **data_files}

    def copy_module(self) -> GraphModule:
        """Return a copy in the initial state, even if the user has run `module`."""
        module = clone_mutable_buffers(copy_graph(self.module))
        restore_buffers(module, self._initial_state)
        return module

    def copy_tagged_module(self, external: External | None = None) -> GraphModule:
        """Return a copy with the tags for `external`, and the keys that `create_report` reads."""
        module = self.copy_module()
        assign_op_keys(module)
        if external:
            tag_external_constants(module, external)
        return module

    def verify_program(self, lowered: LoweredProgram, io_qparams: Mapping[str, Grid]) -> None:
        """Raise unless `lowered`, whose integer I/O has `io_qparams`, is accurate."""
        sqnr, hint = self.sqnr, ""
        module_qparams = get_io_qparams(self.module, self.signature)
        if any(module_qparams[key] not in (None, grid) for key, grid in io_qparams.items()):
            # The module does not simulate this rounding, so it only has to keep `min_sqnr`.
            limit = (self._report_before_lowering.min_sqnr or DEFAULT_MIN_SQNR) + MAX_SQNR_DROP_DB
            sqnr = {name: min(value, limit) for name, value in sqnr.items()}
            hint = " `integer_io` requantizes inputs or outputs; Rule('a16w8', io='*') keeps int16."
        try:
            check_dynamic_sizes(lowered, self.signature)
            if self.target.runner is None:
                return
            with load_runner(lowered, self.target) as create_runner:
                verify_program(create_runner, self.copy_module(), self._verification_cases, sqnr)
        except EdgequantError as error:
            raise type(error)(
                f"The program failed verification, so nothing was written. "
                f"{str(error).rstrip('.')}.{describe_unusual_features(lowered.exported)}{hint} "
                "If it needs operators that only the device has, pass verify=False (--no-verify)."
            ) from error
