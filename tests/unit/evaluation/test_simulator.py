import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from edgequant import quantize
from edgequant.graph.qdq import Grid
from helpers.accuracy import load_backend
from helpers.harness import Net, create_batches, find_nodes, measure_backend_sqnr, measure_sqnr


def quantize_to_int16(model, data):
    return quantize(model, data, "tosa", "a16w8", min_sqnr=None, algorithms=[])


@pytest.mark.parametrize("recipe", ["int8-dynamic", "int4"])
def test_the_module_quantizes_dynamic_layers_by_row_as_the_runtime_does(recipe):
    model = nn.Sequential(nn.Linear(32, 32, bias=False)).eval()
    data = [(x * torch.tensor([[100.0], [1.0]]),) for (x,) in create_batches((2, 32))]
    result = quantize(model, data, recipe=recipe, min_sqnr=None)
    run = load_backend(result)
    for module in (result.module, copy.deepcopy(result.module)):
        assert measure_sqnr(lambda x: run(x)[1], lambda x, m=module: m(input=x)[1], data) > 42


FUNCTIONS = [F.silu, F.gelu, F.hardswish, F.softplus, F.elu, torch.sin, torch.floor]
CHAINS = [
    lambda x: F.gelu(x).tanh(),
    lambda x: F.silu(x).clamp(-0.1, 0.4),
    lambda x: F.hardswish(x).sigmoid().erf(),
]


@pytest.mark.parametrize("functions", [FUNCTIONS, CHAINS], ids=["single", "chained"])
def test_int16_lookup_tables_are_interpolated_as_on_the_backend(functions):
    model = Net(lambda m, *xs: [f(x) for f, x in zip(functions, xs, strict=True)])
    shapes = [(64, 64)] * len(functions)
    data = [tuple(100 * x for x in batch) for batch in create_batches(*shapes, count=8)]
    result = quantize_to_int16(model, data)
    run = result.target.runner(result.export())
    without_tables = measure_sqnr(result.module.forward, run, data[:1])
    assert measure_sqnr(result.module, run, data[:1]) > max(without_tables + 15, 60)


def test_a_large_weight_does_not_widen_the_table_after_it():
    layer, sizes = nn.Linear(8, 8, bias=False), torch.tensor([0.01, *[1.0] * 6, 5.0])
    layer.weight.data = sizes.diag()
    model = Net(lambda m, x: F.silu(m.layer(x)), layer=layer)
    data = [(x / sizes,) for (x,) in create_batches((512, 8))]
    module = quantize_to_int16(model, data).module
    assert Grid.of(find_nodes(module, "silu")[0].args[0]).abs_max < 12
    assert measure_backend_sqnr(model, module, data[:1], "tosa") > 35


def test_a_table_gives_up_headroom_only_where_its_segments_are_too_wide():
    def measure_headroom(abs_max):
        data = [(x.clamp(-4, 4),) for (x,) in create_batches((512, 8))]
        for (x,) in data:
            x[0, 0] = abs_max
        module = quantize_to_int16(Net(lambda m, x: F.gelu(x)), data).module
        return Grid.of(find_nodes(module, "gelu")[0].args[0]).abs_max / abs_max

    assert 0.95 < measure_headroom(400.0) < 1.2 < measure_headroom(4.0)
