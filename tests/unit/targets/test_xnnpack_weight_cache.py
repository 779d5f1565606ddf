"""`conftest.py` enables the weight cache. The first test shows that it takes effect."""

import dataclasses

import pytest
import torch
from torch import nn

import edgequant
from edgequant.targets.xnnpack import XNNPACK
from edgequant.targets.xnnpack.weight_cache import separate_weight_cache_keys
from helpers.harness import (
    Net,
    calibrate_and_convert,
    create_batches,
    measure_backend_sqnr,
    measure_sqnr,
    run_pt2e,
)

IMAGE = (1, 8, 6, 6)


def create_model(forward, channel_count=8):
    return Net(forward, a=nn.Conv2d(8, channel_count, 3, padding=1, bias=False))


def run_bare_flow(model, batches, recipe, target=XNNPACK):
    graph = torch.export.export(model, batches[0]).module()
    return calibrate_and_convert(graph, edgequant.Quantizer(target, recipe), batches)


def test_a_reused_layer_is_wrong_without_the_workaround():
    others = [item for item in XNNPACK.workarounds if item is not separate_weight_cache_keys]
    target = dataclasses.replace(XNNPACK, workarounds=others)
    model, batches = create_model(lambda m, x: m.a(m.a(x).relu())), create_batches(IMAGE)
    assert measure_backend_sqnr(model, run_bare_flow(model, batches, "int8", target), batches) < 10


@pytest.mark.parametrize("flow", [run_bare_flow, run_pt2e])
@pytest.mark.parametrize("recipe", ["int8", "int8-dynamic"])
def test_reused_layers_are_right(flow, recipe):
    def forward(m, x):
        """Folding gives each layer other scales and another bias, but the same integers."""
        return [y for layer in m.layers for y in (layer(layer(x).relu()) * 3, layer(x * 0.3) + 1)]

    layers = [
        nn.Conv2d(8, 8, 3, padding=1, bias=False),
        nn.Conv2d(8, 8, 3, padding=1, groups=8, bias=False),
        nn.ConvTranspose2d(8, 8, 3, padding=1),
        nn.Linear(6, 6, bias=False),
    ]
    model, batches = Net(forward, layers=nn.ModuleList(layers)), create_batches(IMAGE, count=8)
    assert measure_backend_sqnr(model, flow(model, batches, recipe), batches) > 28


def test_many_calls_of_a_layer_with_one_channel_are_right():
    model = create_model(lambda m, x: [m.a(x + offset) for offset in range(-2, 3)], 1)
    batches = create_batches(IMAGE, count=8)
    assert measure_backend_sqnr(model, run_pt2e(model, batches, "int8"), batches) > 28


def test_two_loaded_programs_with_the_same_weights_are_right():
    model, batches = create_model(lambda m, x: m.a(x)), create_batches(IMAGE, count=8)
    datasets = [batches, [(x + 3,) for (x,) in batches]]
    programs = [torch.export.export(run_pt2e(model, data, "int8"), data[0]) for data in datasets]
    runners = [XNNPACK.runner(program) for program in programs]
    for runner, data in zip(runners, datasets, strict=True):
        assert measure_sqnr(model, runner, data) > 30
