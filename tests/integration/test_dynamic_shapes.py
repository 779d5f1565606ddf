"""Dynamic and data-dependent shapes on the XNNPACK runtime."""

import pytest
import torch
from torch import nn
from torch.export import Dim

from edgequant.graph.nodes import NODE_CONFIG
from helpers.harness import (
    Net,
    create_batches,
    find_nodes,
    measure_backend_sqnr,
    run_pt2e,
)

BATCH, LENGTH = Dim("batch", min=1, max=4), Dim("length", min=2, max=64)
BOTH = {0: BATCH, 1: LENGTH}
CASES = {
    "first token": (lambda m, x: m.head(m.stem(x)[:, 0]), {0: BATCH}),
    "last token": (lambda m, x: m.head(m.stem(x)[:, -1]), BOTH),
    "constant slice": (lambda m, x: m.stem(x).relu()[..., 4:12], {1: LENGTH}),
    "chunks": (lambda m, x: torch.mul(*m.stem(x).chunk(2, -1)), BOTH),
    "encoder": (lambda m, x: m.encoder(x), {1: LENGTH}),
    "classifier": (lambda m, x: m.head(m.encoder(x)[:, 0].tanh()), BOTH),
}


def create_model(forward):
    encoder = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
    return Net(forward, stem=nn.Linear(16, 16), head=nn.Linear(16, 4), encoder=encoder)


@pytest.mark.parametrize("name", CASES)
def test_program_runs_at_every_size(name):
    forward, dims = CASES[name]
    model, batches = create_model(forward), create_batches((2, 16, 16))
    module = run_pt2e(model, batches, dynamic_shapes=((dims,),))
    for bound in ("min", "max"):
        sizes = [getattr(dims[axis], bound) if axis in dims else (2, 16)[axis] for axis in (0, 1)]
        batches += create_batches((*sizes, 16), count=4)
    assert measure_backend_sqnr(model, module, batches[15:], dynamic_shapes=(dims,)) > 22


def test_layers_after_a_boolean_index():
    model = create_model(lambda m, x, keep: m.head(m.stem(x)[keep].relu()))
    batches = [(torch.randn(32, 16), torch.rand(32) > 0.5) for _ in range(8)]
    assert measure_backend_sqnr(model, run_pt2e(model, batches), batches) > 30


def test_a_mean_stays_float_so_that_its_input_can_grow():
    def forward(m, x):
        y = m.conv(x).relu()
        return y.mean(2, keepdim=True), m.conv(y.mean((2, 3), keepdim=True))

    model = Net(forward, conv=nn.Conv2d(8, 8, 1))
    batches = [(torch.randn(size, 8, 6, 6),) for size in (2, 3, 4, 1) * 2]
    module = run_pt2e(model, batches, "int8", dynamic_shapes=(({0: BATCH},),))
    assert [mean.meta[NODE_CONFIG].name for mean in find_nodes(module, "mean")] == ["float"] * 2
    assert measure_backend_sqnr(model, module, batches, dynamic_shapes=({0: BATCH},)) > 30
