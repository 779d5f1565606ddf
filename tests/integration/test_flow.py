"""The PT2E flow: what it refuses, what it improves, and what it leaves alone."""

import copy

import pytest
import torch
from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as upstream
from torch import nn
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e
from torchao.quantization.pt2e.quantizer.composable_quantizer import ComposableQuantizer

from edgequant import (
    AccuracyError,
    AccuracyWarning,
    EdgequantError,
    Quantizer,
    Recipe,
    Rule,
    get_target,
)
from helpers.accuracy import create_mlp
from helpers.harness import (
    ONE_DELEGATE,
    Net,
    calibrate_and_convert,
    create_batches,
    find_nodes,
    is_integer,
    list_lowered_ops,
    measure_backend_sqnr,
    measure_sqnr,
    randomize_batch_norm,
    run_pt2e,
)


def create_norm(size=3):
    return randomize_batch_norm(nn.BatchNorm2d(size))


def create_block():
    return nn.Sequential(nn.Conv2d(3, 8, 3), create_norm(8), nn.ReLU()).eval()


def create_images():
    return create_batches((2, 3, 8, 8))


def run_bare_flow(model, data, quantizer):
    return calibrate_and_convert(torch.export.export(model, data[0]).module(), quantizer, data)


def test_the_callers_model_is_unchanged():
    model = create_block()
    before = copy.deepcopy(model.state_dict())
    run_pt2e(model, create_images())
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_one_quantizer_serves_several_models_through_a_composable_one():
    quantizer, data = ComposableQuantizer([Quantizer("xnnpack")]), create_images()
    for model in (create_block(), create_block()):
        assert measure_backend_sqnr(model, run_bare_flow(model, data, quantizer), data) > 30


def test_it_composes_with_another_quantizer():
    config = upstream.get_symmetric_quantization_config(is_per_channel=True)
    other = upstream.XNNPACKQuantizer().set_operator_type(torch.ops.aten.linear.default, config)
    model = Net(
        lambda m, x: m.head(m.conv(x).flatten(1)), conv=nn.Conv2d(3, 4, 3), head=nn.Linear(144, 4)
    )
    data = create_images()
    module = run_bare_flow(model, data, ComposableQuantizer([other, Quantizer("xnnpack")]))
    assert all(map(is_integer, find_nodes(module, "conv2d", "linear")))
    assert measure_sqnr(model, module, data) > 30


FOLDS = {
    "a skip before the norm": (lambda m, x: ((y := m.conv(x)).sin(), m.norm(y).cos()), False),
    "two norms on one weight": (lambda m, x: m.norm(m.conv(x)) + m.other(m.conv(x.relu())), False),
    "a grouped transposed layer": (lambda m, x: m.norm(m.transposed(x)), False),
    "two consumers of the norm": (lambda m, x: ((y := m.norm(m.conv(x))).sin(), y.cos()), True),
    "one pair called twice": (lambda m, x: m.norm(m.conv(m.norm(m.conv(x)))), True),
}


@pytest.mark.parametrize("name", FOLDS)
def test_the_bare_flow_refuses_exactly_the_folds_that_torchao_gets_wrong(name):
    forward, is_safe = FOLDS[name]
    layers = {"conv": nn.Conv2d(3, 3, 1), "transposed": nn.ConvTranspose2d(3, 3, 2, groups=3)}
    model, data = Net(forward, norm=create_norm(), other=create_norm(), **layers), create_images()
    if is_safe:
        assert measure_sqnr(model, run_bare_flow(model, data, Quantizer()), data) > 25
    else:
        with pytest.raises((EdgequantError, RuntimeError), match=r"preprocess|size"):
            run_bare_flow(model, data, Quantizer())
        assert measure_sqnr(model, run_pt2e(model, data), data) > 25


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Quantizer("xnpack"), "Did you mean 'xnnpack'"),
        (lambda: Quantizer("xnnpack", "int8-dinamic"), "Did you mean 'int8-dynamic'"),
        (lambda: run_pt2e(create_block().train(), create_images()), "Batch norm.*training"),
        (
            lambda: run_bare_flow(create_block().train(), create_images(), Quantizer()),
            "Batch norm.*training",
        ),
        (lambda: run_pt2e(nn.Sequential(nn.Dropout()), create_images()), "Dropout.*training"),
        (
            lambda: run_pt2e(create_block(), create_images(), Recipe(Rule("float", module="9"))),
            "Unknown module",
        ),
        (lambda: run_pt2e(create_block(), [(torch.full((2, 3, 8, 8), torch.nan),)]), "NaN"),
        (
            lambda: run_pt2e(
                create_block(), [*create_images(), (torch.zeros(2, 3, 8, 8).double(),)]
            ),
            "float64",
        ),
    ],
)
def test_bad_input_names_the_cause(call, message):
    with pytest.raises(EdgequantError, match=message):
        call()


def test_converting_without_calibrating_is_an_error():
    quantizer = Quantizer()
    graph = quantizer.preprocess(torch.export.export(create_block(), create_images()[0]))
    with pytest.raises(EdgequantError, match="not calibrated"):
        convert_pt2e(prepare_pt2e(graph, quantizer))


def create_skewed_problem(scale=3000.0):
    model, scales = create_mlp(), torch.tensor([scale] + [1.0] * 15)
    model[0].weight.data /= scales
    return model, [(x * scales,) for (x,) in create_batches((8, 16))]


def test_convert_searches_when_the_plain_result_is_inaccurate():
    model, data = create_skewed_problem()
    plain = run_bare_flow(model, data, Quantizer(min_sqnr=None))
    with torch.inference_mode():
        improved = run_bare_flow(model, data, Quantizer())
    assert measure_sqnr(model, plain, data) < 10
    assert measure_backend_sqnr(model, improved, data) > 20


@pytest.mark.parametrize("target", ["xnnpack", "tosa"])
def test_convert_runs_the_algorithms_and_keeps_the_recipes_formats(target):
    model = Net(
        lambda m, x: m.b(y := m.a(x).relu()) + m.c(y),
        a=nn.Linear(8, 8),
        b=nn.Linear(8, 4),
        c=nn.Linear(8, 4),
    )
    gain = torch.logspace(-1, 2, 8)
    model.a.weight.data, model.a.bias.data = model.a.weight * gain[:, None], model.a.bias * gain
    for layer in (model.b, model.c):
        layer.weight.data /= gain
    data = create_batches((32, 8))
    plain, improved = (
        run_bare_flow(model, data, Quantizer(target, "int8", min_sqnr=x)) for x in (None, 20)
    )
    assert measure_sqnr(model, plain, data) < 15
    assert measure_backend_sqnr(model, improved, data[:2], target) > 25
    assert [
        op for op in list_lowered_ops(improved, data[0], target) if "quantize" not in op
    ] == ONE_DELEGATE


def test_convert_refuses_an_unusable_model_unless_the_recipe_was_given():
    model, data = create_skewed_problem()
    model = nn.Sequential(model[0]).eval()
    target = get_target("xnnpack").extend("int8 only", ladder=("int8",))
    with pytest.raises(AccuracyError, match=r"edgequant\.quantize"):
        run_bare_flow(model, data, Quantizer(target))
    with pytest.warns(AccuracyWarning, match="dB"):
        run_bare_flow(model, data, Quantizer(target, "int8"))
