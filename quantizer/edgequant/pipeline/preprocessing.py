"""From the user's graph to the rewritten float graph that is planned and quantized."""

import copy
import fnmatch
from dataclasses import dataclass

from torch.export import ExportedProgram
from torch.fx import GraphModule

from edgequant_annotators.arguments import get_arguments

from .. import passes
from ..backend.target import Target
from ..config.recipe import Recipe, SelectorIndex, index_selectors
from ..errors import EdgequantError
from ..evaluation.equivalence import check_rewrites
from ..graph.buffers import copy_graph
from ..graph.editor import infer_missing_metadata
from ..graph.nodes import get_short_op_name, is_op
from ..graph.pass_manager import run_passes
from ..graph.provenance import get_module_path
from ..passes.canonicalize import training
from ..passes.canonicalize.affine import BATCH_NORM
from ..planning.config import Plan
from ..planning.planner import create_plan
from ..program.inputs import Sample

# Keys of a module's `meta`. A quantizer may serve several models, so it cannot hold these itself.
SOURCE = "edgequant_source"
_REWRITTEN_FOR = "edgequant_rewritten_for"


@dataclass(frozen=True)
class Source:
    """The user's graph before any pass, and the names that a recipe could select in it."""

    module: GraphModule
    selector_index: SelectorIndex

    def __deepcopy__(self, memo: object) -> Source:
        return self


def preprocess_program(
    program: ExportedProgram | GraphModule, target: Target, qat: bool
) -> GraphModule:
    """Return a new module that is safe to give to `prepare_pt2e` or `prepare_qat_pt2e`."""
    module = program.module() if isinstance(program, ExportedProgram) else program
    if not isinstance(module, GraphModule):
        kind = type(program).__name__
        raise EdgequantError(f"preprocess takes what torch.export.export returns, not a {kind}.")
    # Training changes weights in place, so it needs copies of them.
    module = copy.deepcopy(module) if qat else copy_graph(module)
    _record_source(module, qat)
    if not qat:
        run_passes(module, target.omit_disabled_passes(passes.BEFORE_FOLD))
    return module


def rewrite_graph(module: GraphModule, target: Target, qat: bool) -> GraphModule:
    """Apply the target's float passes in place, unless that was done already."""
    if module.meta.get(_REWRITTEN_FOR) != target.name:
        infer_missing_metadata(module)
        _record_source(module, qat)
        module.meta[_REWRITTEN_FOR] = target.name
        run_passes(module, passes.get_rewrites(target, qat=qat))
    return module


def plan_graph(module: GraphModule, target: Target, recipe: Recipe) -> Plan:
    """Return the plan of a rewritten graph, after checking that every selector matches an op."""
    if source := module.meta.get(SOURCE):
        index = index_selectors(module.graph)
        recipe.check_selectors({key: index[key] | source.selector_index[key] for key in index})
    return create_plan(module.graph, target, recipe)


def has_parameter(program: ExportedProgram, pattern: str) -> bool:
    """Return whether the glob `pattern` matches a stored tensor of `program`, or its module."""
    names = [*program.state_dict, *program.constants]
    return any(fnmatch.filter(names, glob) for glob in (pattern, f"{pattern}.*"))


def create_reference(module: GraphModule) -> GraphModule:
    """Return the user's graph of a rewritten `module`, with a state of its own."""
    reference = copy_graph(module.meta[SOURCE].module)
    run_passes(reference, passes.UNNEST)
    return reference


def check_float_equivalence(module: GraphModule, target: Target, sample: Sample, qat: bool) -> None:
    """Raise an `EdgequantError` if a pass has changed the graph's result on `sample`."""
    original, rewrites = module.meta[SOURCE].module, passes.get_rewrites(target)
    if qat:  # training has changed the weights, so both graphs are made again from the same ones
        run_passes(
            original := copy_graph(original), [training.freeze_statistics, training.drop_dropout]
        )
        run_passes(module := copy_graph(original), rewrites)
    check_rewrites(original, module, rewrites, sample)


def create_training_mode_error(kind: str, name: str) -> EdgequantError:
    return EdgequantError(
        f"{kind} at '{name}' is in training mode. Call model.eval() before exporting it, "
        "or pass qat=True to train it quantized."
    )


def _record_source(module: GraphModule, qat: bool) -> None:
    if SOURCE not in module.meta:
        if not qat:
            _check_eval_mode(module)
        module.meta[SOURCE] = Source(copy_graph(module), index_selectors(module.graph))


def _check_eval_mode(module: GraphModule) -> None:
    graphs = (x.graph for x in module.modules() if isinstance(x, GraphModule))
    for node in (node for graph in graphs for node in graph.nodes):
        arguments, name = get_arguments(node), get_module_path(node) or node.name
        rate_names = ("p",) if "dropout" in get_short_op_name(node) else ("dropout", "dropout_p")
        if arguments.get("train", True) and any(map(arguments.get, rate_names)):
            raise create_training_mode_error("Dropout", name)
        if is_op(node, *BATCH_NORM) and arguments.get("training") and arguments["running_mean"]:
            raise create_training_mode_error("Batch norm", name)
