"""Every float pass of every built-in target applies to some model, and keeps its result."""

import functools

import pytest
import torch

import edgequant
from edgequant.backend.registry import find_entry_points
from edgequant.graph.editor import infer_missing_metadata
from edgequant.graph.pass_manager import Rewrite, get_pass_name, run_passes
from edgequant.passes import get_rewrites
from edgequant.passes.decompose import functions, indexing, statistics
from edgequant.targets.arm import strides
from edgequant.targets.cortex_m import passes as cortex_m_passes
from helpers.harness import measure_sqnr
from helpers.rewrite_cases import CASES

MIN_EQUIVALENT_DB = 90
# `test_arm_rewrites.py` checks that it exercises every rule in these.
SEPARATELY_TESTED_MODULES = (functions, indexing, statistics, strides, cortex_m_passes)
# These never change a graph. They raise an error for one that the backend cannot run.
VALIDATING_PASS_NAMES = {"reject_dynamic_inputs"}


def run_and_list_effective_passes(module, target):
    """Run the float pipeline, and return the names of the passes that changed the graph."""
    changing_names = set()

    def record_change(graph_pass, module):
        before = str(module.graph)
        graph_pass(module)
        if str(module.graph) != before:
            changing_names.add(get_pass_name(graph_pass))

    pipeline = [
        item if isinstance(item, Rewrite) else functools.partial(record_change, item)
        for item in get_rewrites(edgequant.get_target(target))
    ]
    infer_missing_metadata(module)
    return set(run_passes(module, pipeline)) | changing_names


@pytest.mark.parametrize("name", CASES)
def test_passes_keep_the_float_result(name):
    case = CASES[name]
    model, batches = case.create_model(), case.create_batches()
    module = torch.export.export(model, batches[0], dynamic_shapes=case.dynamic_shapes).module()
    assert case.pass_names - run_and_list_effective_passes(module, case.target) == set()
    assert measure_sqnr(model, module, batches) > MIN_EQUIVALENT_DB


def test_every_pass_has_a_case():
    built_in_names = [
        name
        for name, (entry, *_) in find_entry_points().items()
        if entry.module.startswith("edgequant.")
    ]
    pipelines = [get_rewrites(edgequant.get_target(name)) for name in built_in_names]
    all_names = {get_pass_name(item) for pipeline in pipelines for item in pipeline}
    tested_names = {name for case in CASES.values() for name in case.pass_names}
    for module in SEPARATELY_TESTED_MODULES:
        tested_names |= {rule.name for rule in vars(module).values() if isinstance(rule, Rewrite)}
    assert all_names - tested_names == VALIDATING_PASS_NAMES
