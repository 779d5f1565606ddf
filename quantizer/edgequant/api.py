"""Quantization in one call."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import nn
from torch.export import ExportedProgram

from .algorithms import Algorithm
from .backend.registry import get_target
from .config.budget import MemoryBudget, ProgramSize
from .config.constraints import DEFAULT_MAX_KL, DEFAULT_MIN_SQNR, Constraints, Metric
from .config.recipe import Recipe, RecipeLike
from .data.samples import SampleStore
from .data.stream import CalibrationData, DynamicShapes, export_model
from .errors import EdgequantError, create_unknown_name_error
from .evaluation.logit_evaluator import find_logit_output, score_logits
from .export.building import ProgramOptions
from .export.input_format import ImageFormat
from .export.verification import create_verification_cases
from .graph.causal_attention import find_causal_attention
from .integrations.loaded_model import LoadedModel
from .methods.quantization import MethodJob, MethodQuantizer
from .methods.result import MethodsResult
from .mixed_precision.optimizer import Job, check_sample_count, optimize_graph, report_accuracy
from .mixed_precision.search import BudgetCheck, SearchResult
from .pipeline import preprocessing
from .pipeline.sample_selection import pool_across_ranks
from .program.calls import Parameters
from .program.signature import Signature
from .report import Report
from .report.builder import create_op_reports
from .result import Result
from .utils.distributed import is_distributed, wait_for_all_ranks
from .utils.terminal import ProgressCallback, show_progress, suppress_upstream_logs


def quantize(
    model: nn.Module | ExportedProgram | LoadedModel | Mapping[str, nn.Module | ExportedProgram],
    calibration: object,
    target: object = "xnnpack",
    recipe: RecipeLike = None,
    dynamic_shapes: DynamicShapes = None,
    min_sqnr: float | None = DEFAULT_MIN_SQNR,
    *,
    example: object = None,
    metric: Metric | None = None,
    max_drop: float = 0.0,
    max_program_kib: float | None = None,
    max_ram_kib: float | None = None,
    integer_io: bool = False,
    input_format: ImageFormat | None = None,
    max_kl: float | None = None,
    search: bool | None = None,
    algorithms: Sequence[Algorithm] | None = None,
    frozen: Sequence[str] = (),
    distributed: bool = True,
    progress: ProgressCallback | None = None,
) -> Result | MethodsResult:
    """Quantize a model with calibration data. Neither is changed.

    Args:
        model: A module in eval mode, an exported program, or what `load_model` returns. A dict of
            models by method name gives one program with those methods.
        calibration: An iterable of tensors, input tuples or keyword dicts; or all the samples in
            one tensor, dict, `.npy`, `.npz` or `.safetensors` file. For several methods, a dict of
            those by method name, as `dynamic_shapes` and `example` are then; or a function that
            gets a dict of callables, and calls them as the application does.
        target: A target's name, a `Target` or an Arm compile spec.
        recipe: A preset, a `Recipe` or a TOML file. With none, the formats are searched for.
        dynamic_shapes: As for `torch.export.export`.
        min_sqnr: The lower bound on each output's SQNR in dB, or `None`.
        example: The inputs to export a module on. The default is the first batch.
        metric: A function from a callable model to its score, where higher is better.
        max_drop: How far `metric` may fall below the float model's score.
        max_program_kib: The upper bound on the size of the lowered program.
        max_ram_kib: The upper bound on its planned arena plus its largest scratch buffer.
        integer_io: As for `Result.save`, whose default it becomes. The budgets include its effect.
        input_format: Likewise.
        max_kl: For a language model, the upper bound on the KL divergence of its logits, in place
            of `min_sqnr`. For a decoder from `load_model`, 0.15 replaces the default `min_sqnr`.
        search: Whether to search for the formats of the ops that no selector of `recipe` matches.
            The default is to search only without a recipe.
        algorithms: The post-training algorithms, in order. The default is `DEFAULT_ALGORITHMS`.
        frozen: Globs of the parameters that the algorithms must not change.
        distributed: Whether to pool the samples of all ranks of an initialized process group.
        progress: A function that receives the current stage and its completed fraction.

    Raises:
        AccuracyError: If a search finds no model that satisfies the constraints.
        EdgequantError: If an argument is invalid.
    """
    if isinstance(model, LoadedModel) and recipe is None:
        recipe = model.default_recipe
    backend, rules = get_target(target), Recipe.of(recipe)
    rules.check_formats(backend.presets)
    constraints = Constraints(min_sqnr, metric, max_drop)
    if max_kl is not None:
        constraints = constraints.limit_divergence(max_kl)
    options = ProgramOptions(integer_io, input_format, MemoryBudget(max_program_kib, max_ram_kib))
    is_constrained = not (constraints.is_empty and options.budget.is_empty)
    search = (not rules.rules if search is None else search) and is_constrained
    patterns = [frozen] if isinstance(frozen, str) else list(frozen)
    job = Job(backend, rules, constraints, search, _check_algorithms(algorithms), patterns)
    has_ranks = distributed and is_distributed()
    if has_ranks:
        wait_for_all_ranks()
    methods = (model.methods or None) if isinstance(model, LoadedModel) else model
    if isinstance(methods, Mapping):
        if metric or input_format or not options.budget.is_empty:
            raise EdgequantError(
                "metric, input_format, max_program_kib and max_ram_kib need "
                "a model with one method."
            )

        def quantize_method(method: MethodJob) -> Result:
            has_logits = find_logit_output(method.program.graph) is not None
            result = quantize(
                method.program,
                method.store,
                backend,
                method.recipe,
                min_sqnr=min_sqnr,
                max_kl=max_kl if has_logits else None,
                search=search,
                algorithms=method.algorithms,
                frozen=method.frozen,
                distributed=False,
                progress=progress,
            )
            assert isinstance(result, Result)
            return result

        quantizer = MethodQuantizer(job, _get_program, quantize_method, has_ranks)
        with (
            suppress_upstream_logs(),
            torch.random.fork_rng(devices=[]),
            torch.inference_mode(False),
        ):
            combined = quantizer.quantize_methods(methods, calibration, example, dynamic_shapes)
        return _configure_result(combined, model, options)

    with (
        show_progress(progress) as on_progress,
        suppress_upstream_logs(),
        torch.random.fork_rng(devices=[]),
        torch.inference_mode(False),
    ):
        on_progress("Exporting", 0.0)
        # A method of a larger program comes exported, with its samples checked.
        data = None if isinstance(calibration, SampleStore) else CalibrationData(calibration)
        program = _get_program(model, example, dynamic_shapes, data)
        job = _select_accuracy_measure(job, program)
        _check_frozen_patterns(program, patterns)
        signature = Signature(program)
        if not options.budget.is_empty:
            lower = partial(_lower_trial, signature, options)
            job = replace(job, budget_check=BudgetCheck(options.budget, lower))
        store = SampleStore(data.iterate_samples(signature)) if data else calibration
        assert isinstance(store, SampleStore)
        module = preprocessing.preprocess_program(program, backend, qat=False)
        preprocessing.rewrite_graph(module, backend, qat=False)
        preprocessing.plan_graph(module, backend, rules)
        reference = preprocessing.create_reference(module)
        if has_ranks:
            store = pool_across_ranks(reference, store)
        if search and not constraints.is_empty:
            check_sample_count(store)
        preprocessing.check_float_equivalence(module, backend, store[0], qat=False)
        del module.meta[preprocessing.SOURCE]
        outcome, split = optimize_graph(module, reference, store, job, on_progress)
        cases = create_verification_cases(reference, split.validation_sets)
        logits = score_logits(
            reference, outcome.trial.module, outcome.trial.evaluation, split.validation_sets[0]
        )
        reported_sqnr = min_sqnr if job.constraints.max_kl is None else None
        result = Result.from_search(outcome, signature, reported_sqnr, cases, logits)
    report_accuracy(outcome, split, job)
    return _configure_result(result, model, options)


def explain(
    model: nn.Module | ExportedProgram,
    target: object = "xnnpack",
    recipe: RecipeLike = None,
    dynamic_shapes: DynamicShapes = None,
    *,
    example: object = None,
) -> Report:
    """Return the format that each op would get, or why it would stay float. It needs no data.

    The arguments are those of `quantize`. A module needs `example`.
    """
    backend, rules = get_target(target), Recipe.of(recipe)
    rules.check_formats(backend.presets)
    with suppress_upstream_logs():
        program = _get_program(model, example, dynamic_shapes)
    module = preprocessing.preprocess_program(program, backend, qat=False)
    preprocessing.rewrite_graph(module, backend, qat=False)
    plan = preprocessing.plan_graph(module, backend, rules)
    return Report(backend.name, create_op_reports(plan, backend))


def _lower_trial(
    signature: Signature, options: ProgramOptions, outcome: SearchResult
) -> ProgramSize:
    result = Result.from_search(outcome, signature, None, [])
    result.program_options = options
    return result.lower()


def _get_program(
    model: object,
    example: object,
    dynamic_shapes: DynamicShapes,
    data: CalibrationData | None = None,
) -> ExportedProgram:
    if isinstance(model, LoadedModel):
        model = model.program
    if isinstance(model, ExportedProgram):
        if example is not None or dynamic_shapes is not None:
            raise EdgequantError(
                "An ExportedProgram has its shapes already: give `example` and `dynamic_shapes` "
                "to torch.export.export."
            )
        return model
    if not isinstance(model, nn.Module):
        kind = type(model).__name__
        raise EdgequantError(f"The model must be an nn.Module or an ExportedProgram, not a {kind}.")
    if example is not None:
        return export_model(
            model, Parameters.from_module(model).parse_item(example), dynamic_shapes
        )
    if data is None:
        raise EdgequantError("An nn.Module needs `example`, the inputs to export it on.")
    return export_model(model, data.get_example(model, dynamic_shapes is not None), dynamic_shapes)


def _configure_result[T: (Result, MethodsResult)](
    result: T, model: object, options: ProgramOptions
) -> T:
    result.program_options = options
    if isinstance(model, LoadedModel):
        result.constant_methods = model.constant_methods
        result.companion_files = model.companion_files
    return result


def _select_accuracy_measure(job: Job, program: ExportedProgram) -> Job:
    """Judge a decoder by its KL divergence, unless the user has asked for some other SQNR."""
    constraints = job.constraints
    if constraints.max_kl is not None or not find_causal_attention(program.graph):
        return job
    if constraints.min_sqnr == DEFAULT_MIN_SQNR:
        return replace(job, constraints=constraints.limit_divergence(DEFAULT_MAX_KL))
    if constraints.min_sqnr is None:
        return replace(job, constraints=replace(constraints, max_kl=math.inf))
    return job


def _check_algorithms(algorithms: Sequence[Algorithm] | None) -> list[Algorithm] | None:
    if algorithms is None:
        return None
    items = list(algorithms) if isinstance(algorithms, list | tuple) else [algorithms]
    for item in items:
        if not isinstance(item, Algorithm):
            raise EdgequantError(
                f"`algorithms` takes values such as edgequant.algorithms.GPTQ(), not {item!r}."
            )
    return [item for item in items if isinstance(item, Algorithm)]


def _check_frozen_patterns(program: ExportedProgram, patterns: Sequence[str]) -> None:
    names = [*program.state_dict, *program.constants]
    for pattern in patterns:
        if not preprocessing.has_parameter(program, pattern):
            raise create_unknown_name_error("parameter to freeze", pattern, names)
