import pytest
import torch
from torch import nn
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_qat_pt2e

import edgequant
from helpers.harness import Net, create_batches, find_nodes, measure_backend_sqnr


def run_without_gradients(m, x):
    with torch.no_grad():
        hidden = m.a(x)
    return m.b(hidden)


@pytest.mark.parametrize(
    "forward",
    [
        lambda m, x: m.b(m.a(x).detach()),
        lambda m, x: m.b(x @ m.a.weight.detach().T),
        run_without_gradients,
    ],
)
def test_a_detached_weight_gets_no_gradient(forward):
    model, batches = Net(forward, a=nn.Linear(8, 8), b=nn.Linear(8, 4)), create_batches((64, 8))
    quantizer = edgequant.Quantizer("xnnpack", "int8", qat=True)
    graph = quantizer.preprocess(torch.export.export(model, batches[0]))
    prepared = prepare_qat_pt2e(graph, quantizer)
    for batch in batches:
        prepared(*batch).sum().backward()
    trained = [weight for weight in prepared.parameters() if weight.grad is not None]
    assert {weight.shape for weight in trained} == {(4, 8), (4,)}
    module = quantizer.fuse(convert_pt2e(prepared))
    assert not find_nodes(module, "detach")
    assert measure_backend_sqnr(model, module, batches) > 28
