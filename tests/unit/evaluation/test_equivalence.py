import pytest
import torch
from torch import nn
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_qat_pt2e

import edgequant
from helpers.harness import Net, calibrate_and_convert, create_batches, run_pt2e

aten = torch.ops.aten


@edgequant.rewrite(aten.tanh)
def replace_tanh_wrongly(node, editor):
    return editor(aten.sigmoid.default, *node.args)


FAULTY = edgequant.get_target("xnnpack").extend("faulty", rewrites=[replace_tanh_wrongly])


def run_bare_flow(model, data, target):
    graph = torch.export.export(model, data[0]).module()
    return calibrate_and_convert(graph, edgequant.Quantizer(target), data)


def run_qat(model, data, target):
    quantizer = edgequant.Quantizer(target, qat=True)
    prepared = prepare_qat_pt2e(
        quantizer.preprocess(torch.export.export(model, data[0])), quantizer
    )
    prepared(*data[0])
    return convert_pt2e(prepared)


@pytest.mark.parametrize("flow", [edgequant.quantize, run_pt2e, run_bare_flow, run_qat])
def test_every_flow_names_the_pass_that_changes_the_result(flow):
    model = Net(
        lambda m, x: m.norm(m.a(x.view(2, 4, 16)).tanh() * 2),
        a=nn.Linear(16, 8),
        norm=nn.LayerNorm(8),
    )
    data = create_batches((8, 16))
    with pytest.raises(edgequant.EdgequantError, match="'replace_tanh_wrongly' changed"):
        flow(model, data, target=FAULTY)
    flow(model, data, target=FAULTY.disable_passes("replace_tanh_wrongly"))
