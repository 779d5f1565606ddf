"""Rare samples, long sequences and unseen sizes."""

import copy

import pytest
import torch
from torch import nn
from torch.export import Dim

import edgequant
from helpers.accuracy import create_mlp, load_backend, run_batches
from helpers.harness import (
    Net,
    compute_sqnr,
    create_batches,
    measure_backend_sqnr,
    measure_sqnr,
    run_pt2e,
)


def run_quantize(*args, **kwargs):
    return edgequant.quantize(*args, **kwargs).module


@pytest.mark.parametrize("flow", [run_quantize, run_pt2e])
@pytest.mark.parametrize(("target", "count", "index"), [("xnnpack", 600, 417), ("tosa", 32, 5)])
def test_one_large_sample_counts(flow, target, count, index):
    model, data = create_mlp(), create_batches((2, 16), count=count)
    data[index][0].mul_(60)
    module = flow(model, data, target=target)
    assert measure_backend_sqnr(model, module, [data[index]], target) > 18
    assert measure_sqnr(model, module, create_batches((2, 16))) > 19


def create_integrator():
    def forward(m, x):
        m.total.add_(m.stem(x).relu())
        return m.head(m.total)

    return Net(forward, stem=nn.Linear(16, 8), head=nn.Linear(8, 4), total=torch.zeros(1, 8))


@pytest.mark.parametrize("target", ["xnnpack", "tosa"])
def test_a_state_keeps_its_accuracy_to_the_end_of_the_data(target):
    model, steps = create_integrator(), create_batches((1, 16), count=300)
    result = edgequant.quantize(copy.deepcopy(model), steps, target)
    run = load_backend(result) if target == "xnnpack" else result.module
    assert compute_sqnr([run_batches(model, steps)[-20:]], [run_batches(run, steps)[-20:]]) > 25


def test_a_marker_resets_the_state():
    def get_output_range(data):
        result = edgequant.quantize(create_integrator(), data, recipe="int8", min_sqnr=None)
        return result.scales["output 0"].abs_max

    sequences = [create_batches((1, 16), count=10) for _ in range(16)]
    marked = [item for steps in sequences for item in (edgequant.SEQUENCE_START, *steps)]
    assert (
        get_output_range(marked) < get_output_range([x for steps in sequences for x in steps]) / 5
    )


@pytest.mark.parametrize("flow", [run_quantize, run_pt2e])
def test_accuracy_holds_over_the_declared_sizes(flow):
    model = Net(
        lambda m, x: m.head(m.stem(x).relu().sum(1)), stem=nn.Linear(16, 32), head=nn.Linear(32, 4)
    )
    shapes = (({1: Dim("length", min=2, max=400)},),)
    module = flow(model, create_batches((1, 20, 16), count=24), dynamic_shapes=shapes)
    data = [(torch.randn(1, length, 16),) for length in (20, 2, 400)]
    run = edgequant.get_target("xnnpack").runner(
        torch.export.export(module, data[0], dynamic_shapes=shapes[0])
    )
    assert all(measure_sqnr(model, run, [batch]) > 19 for batch in data)
