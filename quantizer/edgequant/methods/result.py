"""The result of quantizing several methods, which saves them as one program."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor
from torch.export import ExportedProgram

from ..config.recipe import Recipe
from ..data.samples import clone_sample
from ..errors import EdgequantError
from ..export import runtime
from ..export.building import ProgramOptions, export_method
from ..export.external import External
from ..export.integer_io import merge_grids, wrap_float_io
from ..export.loading import check_dynamic_sizes
from ..export.lowering import ExportedMethod, LoweredProgram, lower_methods
from ..graph.buffers import get_mutable_buffers
from ..graph.qdq import Grid
from ..numerics.metrics import compute_energies, to_decibels
from ..program.inputs import Sample
from ..report import Report
from ..report.model import ScaleReport
from ..result import Result
from ..utils.files import PathLike, check_output_paths, write_files
from ..utils.terminal import ProgressCallback, show_progress, suppress_upstream_logs
from .state import SharedBuffers, Step, rename_mutable_buffers, simulate_steps

# A program with shared state may be this much less accurate than its simulation, in dB.
_MAX_SQNR_DROP, _SUFFICIENT_SQNR = 6.0, 45.0

# A method's name, and "input NAME" or "output N".
type Port = tuple[str, str]


@dataclass(frozen=True)
class Replay:
    """Calls of the application from the initial state, with the float models' flat outputs."""

    steps: Sequence[Step]
    expected: Sequence[Sample]

    def measure_outputs(self, outputs: Iterator[Sample]) -> dict[Port, float]:
        """Return the SQNR of each float output, given the flat `outputs` of each step."""
        totals: dict[Port, Tensor] = {}
        for step, expected, actual in zip(self.steps, self.expected, outputs, strict=True):
            # A program returns the inputs that it mutates first.
            pairs = zip(expected, actual[len(actual) - len(expected) :], strict=True)
            for index, (x, y) in enumerate(pairs):
                if isinstance(x, Tensor) and isinstance(y, Tensor) and x.is_floating_point():
                    port = (step.method, f"output {index}")
                    totals[port] = totals.get(port, 0) + torch.tensor(compute_energies(x, y))
        return {port: to_decibels(*energies.tolist()) for port, energies in totals.items()}


class MethodsResult:
    """A quantized program with several methods.

    Attributes:
        methods: The `Result` of each method, by name.
        module: The converted `GraphModule` of each method, by name.
        recipe: The rules that were followed, each with its `method`.
        sqnr: Each output's SQNR in dB, by "METHOD.OUTPUT".
        target: The backend.
        constant_methods: As for `Result`.
        companion_files: As for `Result`.
        program_options: As for `Result`.
    """

    def __init__(
        self,
        methods: Mapping[str, Result],
        shared_buffers: SharedBuffers,
        handovers: Collection[tuple[Port, Port]],
        replay: Replay | None,
    ) -> None:
        self.methods, self._shared_buffers = dict(methods), shared_buffers
        self._handovers, self._replay = handovers, replay
        self.module = {name: result.module for name, result in methods.items()}
        self.target = next(iter(methods.values())).target
        self.recipe = Recipe(
            *(replace(rule, method=name) for name, x in methods.items() for rule in x.recipe.rules)
        )
        self.sqnr = _merge_by_method({name: result.sqnr for name, result in methods.items()})
        self.constant_methods: Mapping[str, object] = {}
        self.companion_files: Mapping[str, bytes] = {}
        self.program_options = ProgramOptions()
        self._last_saved: dict[str, LoweredProgram] | None = None

    @property
    def scales(self) -> dict[str, Grid]:
        """The qparams that `integer_io` gives, by "METHOD.input NAME" and "METHOD.output N"."""
        return _merge_by_method(self._get_io_qparams())

    @cached_property
    def replay_sqnr(self) -> dict[Port, float]:
        """Each output's SQNR when the methods read the state that the quantized ones wrote."""
        if self._replay is None:
            return {}
        modules = {name: result.copy_module() for name, result in self.methods.items()}
        outputs = simulate_steps(modules, self._shared_buffers, self._replay.steps)
        return self._replay.measure_outputs(outputs)

    @cached_property
    def report(self) -> Report:
        """The report of the last saved program. Before the first `save`, it lowers one."""
        integer_io = self.program_options.integer_io
        try:
            with suppress_upstream_logs():
                lowered = self._last_saved or self._lower_methods(None, integer_io, {})
                reports = {name: x.create_report(lowered[name]) for name, x in self.methods.items()}
        except EdgequantError as error:
            reports = {
                name: replace(result.create_report(None), not_lowered=str(error))
                for name, result in self.methods.items()
            }
        scales = {name: ScaleReport.from_grid(grid) for name, grid in self.scales.items()}
        return replace(_merge_reports(reports), scales=scales)

    def export(
        self, *, external: External | None = None, integer_io: bool | None = None
    ) -> dict[str, ExportedProgram]:
        """Export each method, for a custom lowering. See `Result.save`."""
        integer_io = self.program_options.override(integer_io, None).integer_io
        with suppress_upstream_logs():
            methods = self._export_methods(external, integer_io)
        return {name: method.program for name, method in methods.items()}

    def save(
        self,
        path: PathLike,
        *,
        external: External | None = None,
        integer_io: bool | None = None,
        constant_methods: Mapping[str, object] | None = None,
        verify: bool = True,
        progress: ProgressCallback | None = None,
    ) -> list[Path]:
        """Lower and verify all methods, and write one program. See `Result.save`."""
        files = self.serialize_program(
            Path(path),
            external=external,
            integer_io=integer_io,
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
        constant_methods: Mapping[str, object] | None = None,
        verify: bool = True,
        progress: ProgressCallback | None = None,
    ) -> dict[Path, bytes]:
        """Return the contents of the files that `save` writes with the same arguments."""
        check_output_paths([path])
        integer_io = self.program_options.override(integer_io, None).integer_io
        with show_progress(progress) as on_progress, suppress_upstream_logs():
            on_progress("Lowering", 0.0)
            lowered = self._lower_methods(external, integer_io, constant_methods or {})
            program = next(iter(lowered.values()))
            contents = {**program.data_files, **self.companion_files}
            other_files = {path.with_name(name): data for name, data in contents.items()}
            check_output_paths([path, *other_files])
            if verify:
                on_progress("Verifying", 0.0)
                self._verify_methods(lowered, integer_io)
        self._last_saved = lowered
        vars(self).pop("report", None)
        return {path: program.content, **other_files}

    def _get_io_qparams(self) -> dict[str, dict[str, Grid]]:
        """Return each method's qparams, with one grid for the two ends of each handover."""
        qparams = {name: result.scales for name, result in self.methods.items()}
        groups: list[set[Port]] = []
        for ports in map(set, self._handovers):
            merged = ports.union(*(group for group in groups if group & ports))
            groups = [*(group for group in groups if not group & ports), merged]
        for group in groups:
            if all(key in qparams[method] for method, key in group):
                grid = merge_grids([qparams[method][key] for method, key in group], self.target)
                for method, key in group:
                    qparams[method][key] = grid
        return qparams

    def _export_methods(
        self, external: External | None, integer_io: bool
    ) -> dict[str, ExportedMethod]:
        qparams, methods = self._get_io_qparams(), {}
        for name, result in self.methods.items():
            module = result.copy_tagged_module(external)
            rename_mutable_buffers(module, name, self._shared_buffers[name])
            target = self.target
            if self._shared_buffers[name]:  # each method would choose its own scale for the state
                capabilities = replace(target.capabilities, stores_integer_state=False)
                target = replace(target, capabilities=capabilities)
            methods[name] = export_method(
                module,
                result.signature,
                target,
                result.recipe,
                integer_io=integer_io,
                io_qparams=qparams[name],
            )
        return methods

    def _lower_methods(
        self, external: External | None, integer_io: bool, constant_methods: Mapping[str, object]
    ) -> dict[str, LoweredProgram]:
        has_state = any(map(get_mutable_buffers, self.module.values()))
        constants = {**self.constant_methods, **constant_methods}
        methods = self._export_methods(external, integer_io)
        return lower_methods(methods, self.target, constants, share_state=has_state)

    def _verify_methods(self, lowered: Mapping[str, LoweredProgram], integer_io: bool) -> None:
        qparams = self._get_io_qparams()
        for name, result in self.methods.items():
            try:
                if self._shared_buffers[name]:
                    check_dynamic_sizes(lowered[name], result.signature)
                else:
                    result.verify_program(lowered[name], qparams[name] if integer_io else {})
            except EdgequantError as error:
                raise type(error)(f"Method {name!r}: {error}") from error
        program = next(iter(lowered.values()))
        info = program.info
        if self._replay is None or runtime.find_missing_backends(info):
            return
        if runtime.find_missing_operators(info):
            return
        for port, sqnr in self._replay.measure_outputs(self._run_replay(program)).items():
            if not sqnr >= min(self.replay_sqnr[port], _SUFFICIENT_SQNR) - _MAX_SQNR_DROP:
                raise EdgequantError(
                    f"The program failed verification, so nothing was written. '{'.'.join(port)}' "
                    f"has an SQNR of {sqnr:.1f} dB with the shared state, where the simulation "
                    f"has {self.replay_sqnr[port]:.1f} dB."
                )

    def _run_replay(self, program: LoweredProgram) -> Iterator[Sample]:
        assert self._replay is not None
        with runtime.create_data_file(list(program.data_files.values())) as data_path:
            functions: dict[str, Callable[..., Sequence[object]]] = {}
            loaded = runtime.load_methods(program.content, program.info, self.methods, data_path)
            for name, method in loaded.items():
                functions[name] = wrap_float_io(method, program.info.methods[name])
            for step in self._replay.steps:
                yield clone_sample(functions[step.method](*clone_sample(step.sample)))


def _merge_by_method[Value](values: Mapping[str, Mapping[str, Value]]) -> dict[str, Value]:
    return {f"{name}.{key}": x for name, entries in values.items() for key, x in entries.items()}


def _merge_reports(reports: Mapping[str, Report]) -> Report:
    first = next(iter(reports.values()))
    programs = [report.program for report in reports.values() if report.program]
    program = None
    if programs:
        estimates = [x.estimate for x in programs if x.estimate]
        program = replace(
            programs[0],
            cpu_ops=tuple(op for x in programs for op in x.cpu_ops),
            estimate=_merge_estimates(estimates) if estimates else None,
            ram_kib=max(x.ram_kib or 0.0 for x in programs),
        )
    return replace(
        first,
        ops=tuple(replace(op, method=name) for name, x in reports.items() for op in x.ops),
        outputs=_merge_by_method({name: x.outputs for name, x in reports.items()}),
        output_names={
            f"{name}.{key}": f"{name}.{value}"
            for name, report in reports.items()
            for key, value in report.output_names.items()
        },
        program=program,
        algorithms=tuple(
            replace(algorithm, detail=f"{name}: {algorithm.detail}")
            for name, report in reports.items()
            for algorithm in report.algorithms
        ),
        trials=tuple(trial for report in reports.values() for trial in report.trials),
        logits=next((report.logits for report in reports.values() if report.logits), None),
    )


def _merge_estimates(estimates: Sequence[Mapping[str, float]]) -> dict[str, float]:
    """The methods run one at a time, so they share their SRAM."""
    return {
        key: (max if key == "sram_kib" else sum)([x.get(key, 0.0) for x in estimates])
        for key in estimates[0]
    }
