import dataclasses
import math

import pytest
import torch
from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as stock
from executorch.exir.passes.external_constants_pass import delegate_external_constants_pass_unlifted
from torch import nn

import edgequant
from edgequant.evaluation.simulator import QuantizedModule
from edgequant.graph import provenance, qdq
from edgequant.graph.nodes import is_op
from edgequant.scheme import INT8, INT8_WEIGHT
from edgequant_annotators import Activation, Annotator
from helpers.harness import (
    ONE_DELEGATE,
    Net,
    calibrate_and_convert,
    create_batches,
    find_nodes,
    list_lowered_ops,
    measure_backend_sqnr,
    measure_sqnr,
    run_pt2e,
)

QUANTIZE = "quantized_decomposed.quantize_per_tensor"


def create_two_convolutions(function):
    return Net(function, a=nn.Conv2d(4, 4, 3, padding=1), b=nn.Conv2d(4, 4, 3, padding=1))


def run_stock_quantizer(model, data):
    config = stock.get_symmetric_quantization_config(is_per_channel=True)
    graph = torch.export.export(model, data[0]).module()
    converted = calibrate_and_convert(graph, stock.XNNPACKQuantizer().set_global(config), data)
    return edgequant.Quantizer("xnnpack").fuse(converted)


@pytest.mark.parametrize("flow", [run_pt2e, run_stock_quantizer])
@pytest.mark.parametrize(
    "function",
    [
        lambda m, x: m.b(m.a(x) * 0.3),
        lambda m, x: m.a(x * 7),
        lambda m, x: x + m.b(m.a(x).relu()) * 0.1,
        lambda m, x: m.b(m.a(x) * 0.5 * 3.0 * 0.25),
    ],
)
def test_a_scalar_mul_is_folded(flow, function):
    model, data = create_two_convolutions(function), create_batches((1, 4, 8, 8))
    module = flow(model, data)
    assert not find_nodes(module, "mul")
    assert measure_backend_sqnr(model, module, data) > 28


@pytest.mark.parametrize("flow", [run_pt2e, run_stock_quantizer])
@pytest.mark.parametrize(
    "function",
    [
        lambda m, x: m.b(m.a(x).relu() * -2.0),
        lambda m, x: x + m.a(x) * 0.0,
        lambda m, x: (m.b((y := m.a(x)) * 3.0), y),
    ],
)
def test_scalars_that_are_hard_to_fold_stay_right(flow, function):
    model, data = create_two_convolutions(function), create_batches((1, 4, 8, 8))
    assert measure_backend_sqnr(model, flow(model, data), data) > 28


@pytest.mark.parametrize(("factor", "mul_count"), [(0.3, 1), (0.25, 0), (-2.0, 1)])
def test_folding_keeps_symmetric_power_of_two_scales(factor, mul_count):
    activation = dataclasses.replace(INT8, symmetric=True, power_of_two=True)
    weight = dataclasses.replace(INT8_WEIGHT, power_of_two=True)
    target = edgequant.get_target("xnnpack").extend(
        "shifts", formats=[edgequant.Format("int8", activation, weight)]
    )
    model = create_two_convolutions(lambda m, x: m.b(m.a(x) * factor))
    module = run_pt2e(model, create_batches((1, 4, 8, 8)), "int8", target)
    nodes = [node for node in module.graph.nodes if is_op(node, *qdq.ANY_DEQUANTIZE)]
    exponents = torch.cat([qdq.get_scales(node).flatten() for node in nodes]).log2()
    assert torch.equal(exponents, exponents.round())
    assert {qdq.Grid.of(node).zero_point for node in find_nodes(module, QUANTIZE)} == {0}
    assert len(find_nodes(module, "mul")) == mul_count


def test_folding_keeps_fixed_qparams():
    annotator = Annotator(torch.ops.aten.mean, input=Activation, output=Activation(fixed=(-1, 2)))
    target = edgequant.get_target("xnnpack").extend("fixed", [annotator])
    model = create_two_convolutions(lambda m, x: m.b(m.a(x).mean(2, keepdim=True) * 0.3))
    (mean,) = find_nodes(run_pt2e(model, create_batches((1, 4, 8, 8)), "int8", target), "mean")
    assert qdq.Grid.of(*mean.users).float_range == pytest.approx((-1, 2), abs=0.02)


def test_an_infinite_scalar_stays_right():
    model = create_two_convolutions(
        lambda m, x: m.b(((m.a(x).relu() + 1) * math.inf).clamp(max=1.0) * x)
    )
    data = create_batches((1, 4, 8, 8))
    assert measure_backend_sqnr(model, run_pt2e(model, data), data) > 28


def test_fusions_leave_one_qdq_pair_for_each_tensor_and_no_float_weight():
    model = create_two_convolutions(lambda m, x: m.a(x).contiguous() + m.b(x.clone()))
    data = create_batches((1, 4, 8, 8))
    module = run_stock_quantizer(model, data)
    assert not [t for t in module.state_dict().values() if t.dim() == 4 and t.is_floating_point()]
    assert not [q for q in find_nodes(module, QUANTIZE) if "dequantize" in str(q.args[0].target)]
    assert all("val" in node.meta for node in module.graph.nodes if node.op == "call_function")
    assert measure_sqnr(model, module, data) > 28


def test_a_tag_set_before_prepare_is_on_the_quantized_weight():
    model, data = create_two_convolutions(lambda m, x: m.b(m.a(x))), create_batches((1, 4, 8, 8))
    quantizer = edgequant.Quantizer("xnnpack")
    graph = quantizer.preprocess(torch.export.export(model, data[0]))
    delegate_external_constants_pass_unlifted(
        graph, lambda n: "extra" if n.target == "b.weight" else None
    )
    module = quantizer.fuse(calibrate_and_convert(graph, quantizer, data))
    weights = [conv.args[1] for conv in find_nodes(module, "conv2d")]
    assert [
        (provenance.get_external_tag(w), provenance.get_external_tag(w.args[0])) for w in weights
    ] == [
        (None, None),
        ("extra", "extra"),
    ]


@pytest.mark.parametrize("names", ["pointwise window", "window pointwise", "pointwise linear"])
def test_dynamic_layers_on_one_input_keep_their_own_kind_of_scale(names):
    layers = {
        "pointwise": nn.Conv2d(8, 8, 1),
        "window": nn.Conv2d(8, 8, 3),
        "linear": nn.Linear(12, 12),
    }
    model = Net(lambda m, x: [getattr(m, name)(x) for name in names.split()], **layers)
    data = create_batches((2, 8, 12, 12), count=2)
    for (x,) in data:
        x[..., 0, 0] *= 10
    module = run_pt2e(model, data, "int8-dynamic")
    run = edgequant.get_target("xnnpack").runner(torch.export.export(module, data[0]))
    assert measure_sqnr(model, run, data) > 25
    assert measure_sqnr(QuantizedModule.from_module(module), run, data) > 55


@pytest.mark.parametrize("groups", [1, 8])
def test_a_convolution_reads_its_padding_as_integers(groups):
    def forward(m, x):
        x = m.a(x).relu()
        return m.b(nn.functional.pad(x, [0, 1, 2, 1])), m.a(x)

    model = Net(forward, a=nn.Conv2d(8, 8, 1), b=nn.Conv2d(8, 8, 3, 2, groups=groups))
    data = create_batches((1, 8, 9, 12))
    module = run_pt2e(model, data, "int8")
    assert any(
        conv.args[0] in find_nodes(module, "constant_pad_nd")
        for conv in find_nodes(module, "conv2d")
    )
    assert list_lowered_ops(module, data[0]) == ONE_DELEGATE
    assert measure_backend_sqnr(model, module, data) > 30
