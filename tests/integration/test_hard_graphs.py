import copy

import pytest
import torch
from torch import nn
from torch.export import Dim

import edgequant
from edgequant.graph.layers import LAYERS
from edgequant.graph.nodes import is_op
from helpers.hard_cases import CASES
from helpers.harness import (
    Net,
    calibrate_and_convert,
    create_batches,
    list_lowered_ops,
    measure_backend_sqnr,
    measure_sqnr,
    run_pt2e,
)


def run_quantize(model, data, target, dynamic_shapes=None):
    return edgequant.quantize(
        model, data, target, dynamic_shapes=dynamic_shapes, example=data[0]
    ).module


def find_float_layers(module):
    layers = [node for node in module.graph.nodes if is_op(node, *LAYERS)]
    assert layers
    return [node for node in layers if "dequantize" not in str(node.args[1].target)]


# Lowering for Arm is slow, so there `quantize` gets only the cases that need it.
RUNS = [
    (name, flow, target)
    for name, case in CASES.items()
    for flow in (run_pt2e, run_quantize)
    for target in ("xnnpack", "tosa")
    if target == "xnnpack" or case.needs_data == (flow is run_quantize)
]


# Four held-out batches cannot confirm a result near `min_sqnr`. The last assertion does.
@pytest.mark.filterwarnings("ignore:No trial exceeds min_sqnr")
@pytest.mark.parametrize(("name", "flow", "target"), RUNS)
def test_right_on_the_backend(name, flow, target):
    case = CASES[name]
    model, data = case.create_model(), [case.create_inputs() for _ in range(20)]
    before = copy.deepcopy(model.state_dict())
    module = flow(model, data[:16], target=target)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert not find_float_layers(module)
    assert measure_backend_sqnr(model, module, data[16:], target) > 20


@pytest.mark.parametrize("flow", [run_pt2e, run_quantize])
def test_dynamic_sizes(flow):
    def forward(m, x):
        y = m.a(x).relu().flatten(2).mT
        return m.b(y) * x.shape[2] ** -0.5

    model = Net(forward, a=nn.Conv2d(3, 8, 3), b=nn.Linear(8, 4))
    shapes = (({0: Dim("batch", max=4), 2: Dim("height", min=4, max=16)},),)
    data = [(torch.randn(2 + i % 3, 3, 12 - i % 7, 8),) for i in range(20)]
    module = flow(model, data[:16], target="xnnpack", dynamic_shapes=shapes)
    assert not find_float_layers(module)
    assert measure_backend_sqnr(model, module, data[16:], dynamic_shapes=shapes[0]) > 20


LOWERING_TRAPS = {
    "a long float cat": lambda m, x: torch.cat([m.a(x + i) for i in range(7)], 1).sin(),
    "a dynamic linear on an image": lambda m, x: m.linear(m.a(x)).softmax(-1),
    "a dynamic convolution after a static op": lambda m, x: m.b(m.a(x).mT).softmax(1),
    "an image with several float readers": lambda m, x: (y := m.a(x)).cumsum(1) + y.abs(),
    "a clamp to whole numbers": lambda m, x: nn.functional.hardtanh(m.a(x), 0, 1),
    "an image that one float op reads twice": lambda m, x: nn.functional.softplus(m.a(x)),
}


@pytest.mark.parametrize("name", LOWERING_TRAPS)
def test_what_xnnpack_lowers_wrongly_is_avoided(name):
    layers = {"a": nn.Conv2d(4, 4, 1), "b": nn.Conv2d(4, 4, 3), "linear": nn.Linear(6, 6)}
    model, data = Net(LOWERING_TRAPS[name], **layers), [(torch.randn(1, 4, 6, 6),)] * 2
    recipe = edgequant.Recipe().set("float", op="cat", optional=True).set("int8", op="conv2d")
    module = run_pt2e(model, data, recipe.set("int8-dynamic", module="b", op="*", optional=True))
    assert not {"aten.convolution.default", "aten.addmm.default"} & {
        *list_lowered_ops(module, data[0])
    }
    assert measure_backend_sqnr(model, module, data) > 25


ARM_TRAPS = {
    "a running sum of another": lambda m, x: x.cumsum(1).mT.cumsum(1),
    "a rare table joined with a product": lambda m, x: torch.cat([x.asinh(), x * x]).tanh(),
    "one op twice, with two ranges": lambda m, x: (x.tanh().clamp(0.5, 0.6) * 3, x.tanh()),
}


@pytest.mark.parametrize("name", ARM_TRAPS)
def test_what_arm_cannot_lower_is_avoided(name):
    model, data = Net(ARM_TRAPS[name]), create_batches((2, 6, 6))
    assert measure_backend_sqnr(model, run_pt2e(model, data, "int8", "tosa"), data[:2], "tosa") > 25


HALF_IMAGES = {
    "convolution": lambda m, x: m.a(x),
    "pool": lambda m, x: nn.functional.max_pool2d(x + x, 2),
    "mean": lambda m, x: m.a(x).mean((2, 3), keepdim=True),
    "float readers": lambda m, x: ((y := m.a(x)).softmax(-1), y.abs().flatten(1), y * x),
}


@pytest.mark.parametrize("name", HALF_IMAGES)
def test_static_images_keep_half_precision_on_the_runtime(name):
    model = Net(HALF_IMAGES[name], a=nn.Conv2d(4, 4, 1)).half()
    data = create_batches((1, 4, 6, 6), dtype=torch.float16)
    quantizer = edgequant.Quantizer("xnnpack", "int8")
    bare = calibrate_and_convert(torch.export.export(model, data[0]).module(), quantizer, data)
    assert measure_backend_sqnr(model, bare, data) > 28
    assert measure_backend_sqnr(model, quantizer.fuse(bare), data) > 28


def test_a_loop_that_cannot_be_unrolled_stays_right_and_says_why():
    def forward(m, x):
        return torch.while_loop(lambda y: y.abs().sum() < 200, lambda y: (y * 2,), (m.a(x),))[0]

    model, data = Net(forward, a=nn.Linear(8, 8)), create_batches((4, 8))
    assert (
        "while_loop could not be inlined"
        in edgequant.explain(model, example=data[0]).ops[-1].reason
    )
    assert measure_sqnr(model, run_pt2e(model, data), data[:1]) > 25
