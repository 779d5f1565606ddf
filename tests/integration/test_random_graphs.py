"""`EDGEQUANT_GRAPHS=2000 pytest tests/integration/test_random_graphs.py` runs many more graphs."""

import os
import random

import pytest
import torch
from hypothesis import HealthCheck, Phase, assume, given, settings
from hypothesis import strategies as st

import edgequant
from edgequant.evaluation.simulator import QuantizedModule
from edgequant.graph.nodes import NODE_CONFIG
from edgequant.graph.provenance import get_provenance
from helpers.harness import (
    apply_rewrites,
    calibrate_and_convert,
    is_integer,
    measure_backend_sqnr,
    measure_sqnr,
    run_pt2e_without_warnings,
)
from helpers.random_graphs import (
    RandomModel,
    create_dynamic_shapes,
    create_inputs,
    create_program_strategy,
)

MIN_EQUIVALENT_DB = 70
# Above this SQNR, a few decibels depend on individual roundings.
SUFFICIENT_DB = 28


def create_settings(default_count):
    return settings(
        max_examples=int(os.environ.get("EDGEQUANT_GRAPHS", default_count)),
        derandomize=True,
        deadline=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )


def create_model(target, program, seed):
    # The portable runtime has no kernel for erfinv, even in float.
    assume(target != "xnnpack" or all(name != "erfinv" for name, *_ in program))
    torch.manual_seed(seed)
    return RandomModel(program)


def sample_recipe(graph, target, generator):
    """Return a preset or the default, with other formats for a few ops, as the search proposes."""
    recipe = edgequant.Recipe(*generator.choice([(), ("int8",), target.ladder[1:2]]))
    names = sorted({get_provenance(node).name for node in edgequant.Quantizer(target).plan(graph)})
    for name in generator.sample(names, min(len(names), generator.choice([0, 1, 3]))):
        recipe = recipe.set(generator.choice(target.ladder[1:]), node=name)
    return recipe


def measure_simulated_sqnr(model, module, batches):
    sqnr = measure_sqnr(model, QuantizedModule.from_module(module), batches)
    assert sqnr > -float("inf"), "the converted graph returns NaN"
    return min(sqnr, SUFFICIENT_DB)


def check_pt2e_flow(model, target, seed, dynamic_axes=()):
    target, batches = edgequant.get_target(target), create_inputs(8, dynamic_axes)
    shapes = create_dynamic_shapes(dynamic_axes)
    graph = apply_rewrites(model, batches[0], target, shapes)
    assert measure_sqnr(model, graph, batches[:3]) >= MIN_EQUIVALENT_DB, "a rewrite is wrong"

    recipe = sample_recipe(graph, target, random.Random(seed))
    quantizer = edgequant.Quantizer(target, recipe, min_sqnr=None)
    planned_formats = {node.name: config.name for node, config in quantizer.plan(graph).items()}
    module = calibrate_and_convert(graph, quantizer, batches)
    for node in module.graph.nodes:
        if config := node.meta.get(NODE_CONFIG):
            assert planned_formats[node.name] == config.name
            if config.is_static and not config.is_fused:
                assert any("dequantize" in str(x.target) for x in node.all_input_nodes), node
            elif config.annotator and "linear" in str(node.target):
                assert is_integer(node)

    converted_sqnr = measure_simulated_sqnr(model, module, batches[:3])
    fused_sqnr = measure_simulated_sqnr(model, quantizer.fuse(module), batches[:3])
    assert fused_sqnr >= converted_sqnr - 4, "a fusion is wrong"
    backend_sqnr = measure_backend_sqnr(model, module, batches[:3], target, shapes)
    assert backend_sqnr >= fused_sqnr - 4, "the backend disagrees with the simulation"


def check_algorithms(model, target):
    batches = create_inputs(16)
    converted = run_pt2e_without_warnings(model, batches, "int8", target)
    result = edgequant.quantize(model, batches, target, "int8", min_sqnr=None)
    baseline_sqnr = measure_simulated_sqnr(model, converted, batches)
    assert measure_sqnr(model, result.module, batches) >= baseline_sqnr - 6


@pytest.mark.parametrize("target", ["xnnpack", "tosa"])
@create_settings(16)
@given(program=create_program_strategy(), seed=st.integers(0, 999))
def test_random_graph(target, program, seed):
    model = create_model(target, program, seed)
    check_pt2e_flow(model, target, seed)
    check_algorithms(model, target)


@pytest.mark.parametrize("axes", [(0,), (2,), (0, 2)], ids=["batch", "height", "both"])
@create_settings(2)  # lowering with symbolic sizes is slow
@given(data=st.data(), seed=st.integers(0, 999))
def test_random_graph_with_dynamic_sizes(axes, data, seed):
    model = create_model("xnnpack", data.draw(create_program_strategy(axes)), seed)
    check_pt2e_flow(model, "xnnpack", seed, axes)
