"""Creates a report from the plan and the statistics of calibration."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path, PureWindowsPath

from torch.fx import Node

from edgequant_annotators import Activation, Annotator, Bias, Weight, is_ok_for_quantization

from ..backend.target import Target
from ..config.recipe import FLOAT, Recipe, Rule
from ..graph.nodes import get_constant, get_short_op_name
from ..graph.provenance import get_module_path, get_provenance, get_source_line
from ..mixed_precision.cost import estimate_node_cost
from ..mixed_precision.search import SearchResult
from ..pipeline.trial import NodeErrorStatistics
from ..planning.config import NodeConfig, Plan
from ..planning.planner import create_plan
from ..scheme import Format
from .model import AlgorithmReport, OpReport, TrialReport
from .views import Report


def create_report(
    outcome: SearchResult, output_names: Sequence[str], min_sqnr: float | None
) -> Report:
    """Return the report of a quantization, before lowering.

    Args:
        outcome: The best trial, and the summaries of all trials.
        output_names: The name of each flat output.
        min_sqnr: The SQNR that was requested.
    """
    trial, target = outcome.trial, outcome.trial.state.target
    sqnr = trial.evaluation.sqnr
    names = {f"output {index}": name for index, name in enumerate(output_names)}
    return Report(
        target.name,
        create_op_reports(trial.plan, target, trial.node_statistics),
        outputs=sqnr | {names[key]: value for key, value in sqnr.items()},
        min_sqnr=min_sqnr,
        algorithms=tuple(AlgorithmReport(x.name, x.applied, x.detail) for x in trial.algorithms),
        trials=tuple(TrialReport(x.cost, x.sqnr) for x in outcome.trials),
        output_names={key: name for key, name in names.items() if key != name},
    )


def create_op_reports(
    plan: Plan, target: Target, node_statistics: Mapping[Node, NodeErrorStatistics] | None = None
) -> tuple[OpReport, ...]:
    """Return one report for each op of `plan`.

    Args:
        plan: The format of each op.
        target: The backend.
        node_statistics: The error and ranges of each op, if there was calibration data.
    """
    # Planning with a rule for every op shows which float ops a rule could quantize.
    forcing_recipe = Recipe(Rule(next(iter(target.presets)), node="*"))
    forced_plan: Plan = {}
    for graph in dict.fromkeys(node.graph for node in plan):
        forced_plan |= create_plan(graph, target, forcing_recipe)
    counted_operands: set[Node] = set()
    reports = []
    for node, config in plan.items():
        statistics = (node_statistics or {}).get(node, NodeErrorStatistics())
        # A shared constant counts for its first consumer.
        operands = [x for x in node.all_input_nodes if x not in counted_operands]
        counted_operands.update(operands)
        constants = {x: value for x in operands if (value := get_constant(x)) is not None}
        stored_bits = sum(
            value.numel() * (_get_quantized_bit_width(x, node, config) or 8 * value.itemsize)
            for x, value in constants.items()
        )
        report = OpReport(
            name=get_provenance(node).name,
            op=get_short_op_name(node),
            module=get_module_path(node),
            source=get_relative_location(get_source_line(node)),
            format=config.name,
            reason=config.reason,
            change=_suggest_change(node, config, forced_plan.get(node, config), target),
            stored_bytes=stored_bits // 8,
            float_bytes=sum(value.nbytes for value in constants.values()),
            sqnr=statistics.sqnr,
            error_share=statistics.error_share,
            observed_range=statistics.observed_range,
            quantized_range=statistics.quantized_range,
            cost=estimate_node_cost(node, plan, target) if target.cost else None,
        )
        reports.append(report)
    return tuple(reports)


def get_relative_location(location: str) -> str:
    """Return a `file:line` without the directories of this machine, since reports are shared.

    A library's file is relative to `site-packages`, and a file under the working directory to that
    directory. Any other file keeps only its name.
    """
    if match := re.search(r"(?:site|dist)-packages[/\\](.+)", location):
        return PureWindowsPath(match[1]).as_posix()
    path, directory = Path(location), Path.cwd()
    if path.is_relative_to(directory) and directory != directory.parent:
        return path.relative_to(directory).as_posix()
    return PureWindowsPath(location).name


def _get_quantized_bit_width(operand: Node, node: Node, config: NodeConfig) -> int | None:
    """Return the bits per element of a constant operand, or `None` if it keeps its dtype."""
    if config.format and config.format.is_float:
        return 16
    if config.format is None or config.annotator is None:
        return None
    for _, role, bound_operand in config.annotator.bind_roles(node):
        if bound_operand is operand and not isinstance(role, Bias):
            scheme = config.format.weight if isinstance(role, Weight) else config.format.activation
            return scheme.bits
    return None


def _suggest_change(node: Node, config: NodeConfig, forced: NodeConfig, target: Target) -> str:
    """Return what the user can do about an op, which a rule would give the config `forced`."""
    rule = f'add a rule with node = "{get_provenance(node).name}" and format ='
    if config.format and config.format.is_float:
        return f'For float32, {rule} "{FLOAT}".'
    if config.format and config.annotator:
        if config.is_fused or config.annotator.keeps_scale:
            return "It takes the format of its neighbours."
        if name := _find_more_precise_format(config.format, config.annotator, target):
            return f'For less error, {rule} "{name}".'
        return (
            f"{target.name} has no more precise format for it. "
            "For less error, use quantization-aware training."
        )
    if forced.format:
        return f'To quantize it, {rule} "{forced.name}".'
    if not is_ok_for_quantization(node, target.get_annotator(node)):
        return "Nothing: it cannot be quantized."
    return f"No rule changes this. Change the model, if the op matters on {target.name}."


def _find_more_precise_format(current: Format, annotator: Annotator, target: Target) -> str | None:
    """Return the narrowest format that is more precise than `current` and in no way less."""
    has_activation = any(isinstance(role, Activation) for role in annotator.roles.values())

    def get_precision(format: Format) -> tuple[int, int]:
        activation_bits = format.activation.bits if has_activation else 0
        if not annotator.has_weight:
            return activation_bits, 0
        # A dynamic scale is more precise than a static one of the same width.
        if has_activation and format.activation.dynamic:
            activation_bits += 1
        return activation_bits, format.weight.bits

    min_precision = get_precision(current)
    for precision, name in sorted((get_precision(f), name) for name, f in target.presets.items()):
        is_no_worse = all(new >= old for new, old in zip(precision, min_precision, strict=True))
        if is_no_worse and precision != min_precision:
            return name
    # Elsewhere a float op would leave the accelerator.
    return FLOAT if FLOAT in target.ladder else None
