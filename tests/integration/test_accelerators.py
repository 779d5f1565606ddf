"""Whole networks on each kind of Arm target."""

import importlib.util

import pytest
import torch
import torch.nn.functional as F
from executorch.backends.arm import quantizer as upstream
from executorch.backends.arm.ethosu import EthosUCompileSpec
from torch import nn

import edgequant
from edgequant.graph.qdq import QUANTIZE, Grid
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
    run_pt2e_without_warnings,
)


def create_squeeze_excite_net():
    def forward(m, x):
        y = F.hardswish(m.depthwise(m.stem(x).relu()))
        y = y * F.hardsigmoid(m.gate(y.mean((2, 3), keepdim=True)))
        return m.head(m.project(y).amax((2, 3)))

    return Net(
        forward,
        stem=nn.Conv2d(3, 32, 3, stride=2, padding=1),
        depthwise=nn.Conv2d(32, 32, 3, padding=1, groups=32),
        gate=nn.Conv2d(32, 32, 1),
        project=nn.Conv2d(32, 16, 1),
        head=nn.Linear(16, 10),
    )


def create_transformer():
    return Net(
        lambda m, x: m.block(m.patches(x).flatten(2).mT),
        patches=nn.Conv2d(3, 32, 8, stride=8),
        block=nn.TransformerEncoderLayer(32, 2, 64, activation="gelu", batch_first=True),
    )


def create_images():
    return create_batches((1, 3, 64, 64), count=8)


def list_compute_ops(module, example, target):
    return [op for op in list_lowered_ops(module, example, target) if "quantize_per" not in op]


@pytest.mark.parametrize("target", ["ethos-u55-128", "ethos-u85-256"])
@pytest.mark.parametrize("create_model", [create_squeeze_excite_net, create_transformer])
def test_one_delegate_that_agrees_with_pytorch(create_model, target):
    model, data = create_model(), create_images()
    module = run_pt2e_without_warnings(model, data, "int8", target)
    assert list_compute_ops(module, data[0], target) == ONE_DELEGATE
    assert (
        measure_backend_sqnr(model, module, data[:2], target)
        > measure_sqnr(model, module, data[:2]) - 2
    )


@pytest.mark.parametrize("create_model", [create_squeeze_excite_net, create_transformer])
def test_fewer_cycles_than_the_upstream_quantizer(create_model):
    model, data, spec = create_model(), create_images(), EthosUCompileSpec("ethos-u85-256")
    config = upstream.get_symmetric_quantization_config(is_per_channel=True)
    graph = torch.export.export(model, data[0]).module()
    upstream_module = calibrate_and_convert(
        graph, upstream.EthosUQuantizer(spec).set_global(config), data
    )
    cycles = [
        edgequant.get_target(spec).estimate(torch.export.export(module, data[0]))["cycles"]
        for module in (run_pt2e_without_warnings(model, data, "int8", spec), upstream_module)
    ]
    assert cycles[0] < 0.8 * cycles[1]


def test_formats_mix_in_one_delegate():
    model, data = create_squeeze_excite_net(), create_images()
    recipe = edgequant.Recipe("int8").set("a16w8", module="depthwise").set("a8w4", module="gate")
    module = run_pt2e_without_warnings(model, data, recipe, "ethos-u65-256")
    dtypes = {
        Grid.of(n).dtype for n in module.graph.find_nodes(op="call_function", target=QUANTIZE)
    }
    assert dtypes == {torch.int8, torch.int16}
    assert list_compute_ops(module, data[0], "ethos-u65-256") == ONE_DELEGATE
    assert measure_backend_sqnr(model, module, data[:2], "ethos-u65-256") > 25


def test_every_configuration_of_vela_is_a_target():
    from ethosu.vela.architecture_features import Accelerator

    names = [accelerator.value for accelerator in Accelerator]
    assert [edgequant.get_target(name).name for name in names] == names


def test_vgf_is_compiled_or_names_its_extra(tmp_path):
    result = edgequant.quantize(create_squeeze_excite_net(), create_images(), "vgf")
    if importlib.util.find_spec("model_converter"):
        result.save(tmp_path / "net.pte")
        assert result.report.program.delegates == 1
    else:
        with pytest.raises(edgequant.EdgequantError, match=r"pip install .*\[vgf\]"):
            result.save(tmp_path / "net.pte")


@pytest.mark.parametrize(("preset", "base"), [("a8w6", "int8"), ("a16w6", "a16w8")])
def test_six_bit_weights_take_less_flash(preset, base):
    model, data = nn.Linear(256, 256).eval(), create_batches((1, 256), count=8)
    target = edgequant.get_target("ethos-u55-128")
    modules = [run_pt2e(model, data, name, target) for name in (preset, base)]
    sizes = [target.estimate(torch.export.export(x, data[0]))["flash_kib"] for x in modules]
    assert sizes[0] < 0.85 * sizes[1]
    assert measure_backend_sqnr(model, modules[0], data[:2], target) > 28


def test_an_int16_product_becomes_squares_on_u85():
    model = Net(lambda m, x, gate: x * gate.sigmoid())
    data = create_batches((1, 64, 64), (1, 1, 64), count=8)
    module = run_pt2e(model, data, "a16w8", "ethos-u85-256")
    assert not find_nodes(module, "mul")
    assert measure_backend_sqnr(model, module, data[:2], "ethos-u85-256") > 50
