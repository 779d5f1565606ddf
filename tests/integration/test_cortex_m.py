"""Cortex-M programs, run on ExecuTorch's Python implementations of the CMSIS-NN kernels."""

import os

import pytest
import torch
import torch.nn.functional as F
from executorch.backends.cortex_m.library import cmsis_nn
from executorch.backends.cortex_m.passes.scratch_buffer_sizes import required_cmsis_nn_buffer_sizes
from executorch.backends.cortex_m.target_config import CortexM, CortexMTargetConfig
from hypothesis import HealthCheck, Phase, given, settings
from torch import nn
from torch.export import Dim

import edgequant
from edgequant import EdgequantError
from helpers.harness import Net, create_batches, measure_sqnr, run_pt2e, run_pt2e_without_warnings
from helpers.random_graphs import RandomModel, create_inputs, create_program_strategy
from helpers.window_cases import CORTEX_M, IMAGE

# The portable kernels that only copy or clamp integers.
INTEGER_PORTABLE_OPS = {"view_copy", "slice_copy", "cat", "clamp", "alloc", "_clone_dim_order"}
BIAS_INDEX, KERNEL_SUM_INDEX = 2, 3


def lower_module(module, example, target="cortex-m"):
    return edgequant.get_target(target).lower(torch.export.export(module, example))


def find_kernels(edge, name):
    nodes = edge.exported_program().graph.nodes
    return [node for node in nodes if f"cortex_m.{name}" in getattr(node.target, "__name__", "")]


def list_portable_ops(edge):
    calls = (node for node in edge.exported_program().graph.nodes if node.op == "call_function")
    names = (node.target.__name__ for node in calls)
    return {
        name.split(".")[-2] if "." in name else name for name in names if "cortex_m" not in name
    }


def assert_cpp_kernels_accept(edge):
    """Check what the C++ kernels require, and the Python ones do not."""
    for node in edge.exported_program().graph.nodes:
        name = getattr(node.target, "__name__", "")
        if name.startswith("cortex_m.") and "quantize_per_tensor" not in name:
            tensor = node.args[0].meta["val"]
            assert tensor.dtype == torch.int8, name
            assert tensor.is_contiguous(), name
    for node in find_kernels(edge, "pad"):
        tensor, before, after = node.args[0].meta["val"], *node.args[1:3]
        assert min(*before, *after) >= 0
        # The kernel takes such a tensor for channels-last, and permutes its sizes.
        if tensor.dim() == 4 and (tensor.shape[1] == 1 or tensor.shape[2:] == (1, 1)):
            tensor = tensor.permute(0, 2, 3, 1)
        amounts = [first + last for first, last in zip(before, after, strict=True)]
        padded_sizes = [
            size for size, amount in zip(tensor.shape[::-1], amounts[::-1], strict=False) if amount
        ]
        assert 1 not in padded_sizes


@pytest.fixture(scope="module")
def residual_net():
    torch.manual_seed(0)
    model = Net(
        lambda m, x: m.head(((y := m.stem(x).relu()) + m.depthwise(y)).relu().mean((2, 3))),
        stem=nn.Conv2d(3, 8, 3, stride=2),
        depthwise=nn.Conv2d(8, 8, 3, padding=1, groups=8),
        head=nn.Linear(8, 4),
    )
    batches = create_batches((1, 3, 16, 16), count=32)
    return model, batches, edgequant.quantize(model, batches, "cortex-m", "int8", min_sqnr=None)


def test_every_core_of_executorch_is_a_target():
    names = [CortexMTargetConfig(core).target_string for core in CortexM]
    assert [edgequant.get_target(name).name for name in names] == names


@pytest.mark.parametrize(
    ("target", "has_bias", "has_kernel_sum"),
    [("cortex-m", True, True), ("cortex-m4", True, False), ("cortex-m55", False, True)],
)
def test_a_linear_has_the_bias_that_its_core_reads(residual_net, target, has_bias, has_kernel_sum):
    model, batches, result = residual_net
    edge = lower_module(result.module, batches[0], target)
    (linear,) = find_kernels(edge, "quantized_linear")
    assert (linear.args[BIAS_INDEX] is not None) == has_bias
    assert (linear.args[KERNEL_SUM_INDEX] is not None) == has_kernel_sum
    assert list_portable_ops(edge) <= {"view_copy", "alloc"}
    assert measure_sqnr(model, edge.exported_program().module(), batches[:4]) > 25


def test_the_plain_target_runs_on_every_instruction_set(residual_net, tmp_path):
    _, batches, result = residual_net
    edge = lower_module(result.module, batches[0])
    assert not find_kernels(edge, "quantized_conv2d_packed")
    kernels = find_kernels(edge, "quantized_conv2d") + find_kernels(edge, "quantized_depthwise")
    assert len(kernels) == 2
    for node in kernels + find_kernels(edge, "quantized_avg_pool2d"):
        for backend in (cmsis_nn.Backend.SCALAR, cmsis_nn.Backend.DSP, cmsis_nn.Backend.MVE):
            (required_size,) = required_cmsis_nn_buffer_sizes(node, backend)
            assert node.args[-1].args[0][0][0] >= required_size

    with_kernel_sum = edge.exported_program().module()(*batches[0])
    find_kernels(edge, "quantized_linear")[0].update_arg(KERNEL_SUM_INDEX, None)
    assert torch.equal(edge.exported_program().module()(*batches[0]), with_kernel_sum)
    assert result.save(tmp_path / "net.pte")[0].stat().st_size > 0


@pytest.mark.parametrize("name", CORTEX_M)
def test_ops_outside_the_kernels_forms_are_rewritten(name):
    create_model, shape = CORTEX_M[name]
    model, batches = create_model().eval(), create_batches(shape)
    edge = lower_module(run_pt2e(model, batches, target="cortex-m"), batches[0])
    assert list_portable_ops(edge) <= INTEGER_PORTABLE_OPS
    assert_cpp_kernels_accept(edge)
    assert measure_sqnr(model, edge.exported_program().module(), batches[:2]) > 24
    assert edge.to_executorch().buffer


def test_a_channels_last_model_keeps_its_input_layout():
    model = nn.Sequential(nn.Conv2d(4, 8, 3), nn.ReLU()).to(memory_format=torch.channels_last)
    batches = [(x.to(memory_format=torch.channels_last),) for (x,) in create_batches(IMAGE)]
    edge = lower_module(run_pt2e(model.eval(), batches, target="cortex-m"), batches[0])
    assert list_portable_ops(edge) <= INTEGER_PORTABLE_OPS
    assert_cpp_kernels_accept(edge)
    assert measure_sqnr(model, edge.exported_program().module(), batches[:2]) > 24
    plan = edge.to_executorch().executorch_program.execution_plan[0]
    assert list(plan.values[plan.inputs[0]].val.dim_order) == [0, 2, 3, 1]


def test_ops_without_a_kernel_stay_float_and_lower():
    def forward(m, x):
        y = F.max_pool2d(m.grouped(m.conv(x)), 2, 1, dilation=2)
        return F.pad(y.mean(2, keepdim=True), (0, 0, 1, 1)), m.float_conv(y)

    grouped = nn.ConvTranspose2d(4, 4, 2, groups=2)
    model = Net(forward, conv=nn.Conv2d(4, 4, 3), grouped=grouped, float_conv=nn.Conv2d(4, 4, 1))
    batches, recipe = create_batches(IMAGE), edgequant.Recipe().set("float", module="float_conv")
    edge = lower_module(run_pt2e(model, batches, recipe, "cortex-m"), batches[0])
    assert {"convolution", "max_pool2d_with_indices", "constant_pad_nd"} <= list_portable_ops(edge)
    assert_cpp_kernels_accept(edge)
    assert measure_sqnr(model, edge.exported_program().module(), batches[:2]) > 24
    assert edge.to_executorch().buffer


def test_float_ops_use_only_portable_kernels():
    model = nn.Sequential(nn.Linear(8, 8), nn.Hardswish(), nn.SiLU(), nn.Linear(8, 8)).eval()
    batches, recipe = create_batches((2, 3, 8)), edgequant.Recipe("float").set("int8", module="3")
    edge = lower_module(run_pt2e(model, batches, recipe, "cortex-m"), batches[0])
    assert list_portable_ops(edge).isdisjoint({"linear", "hardswish", "silu"})
    assert measure_sqnr(model, edge.exported_program().module(), batches[:2]) > 24


def test_dynamic_shapes_are_refused():
    with pytest.raises(EdgequantError, match=r"no dynamic shapes, and input 'input.*' has one"):
        edgequant.quantize(
            nn.Linear(4, 4), create_batches((2, 4)), "cortex-m4", None, ({0: Dim("n", max=4)},)
        )


def test_external_constants_are_refused(residual_net, tmp_path):
    with pytest.raises(EdgequantError, match="`external` is not supported on Cortex-M"):
        residual_net[2].save(tmp_path / "net.pte", external=lambda name: "weights")
    assert not list(tmp_path.iterdir())


@settings(
    max_examples=int(os.environ.get("EDGEQUANT_GRAPHS", 12)),
    derandomize=True,
    deadline=None,
    phases=[Phase.generate],
    suppress_health_check=list(HealthCheck),
)
@given(program=create_program_strategy())
def test_a_random_graph_lowers_and_agrees_with_pytorch(program):
    torch.manual_seed(0)
    model, batches = RandomModel(program), create_inputs(8)
    module = run_pt2e_without_warnings(model, batches, target="cortex-m")
    edge = lower_module(module, batches[0])
    assert_cpp_kernels_accept(edge)
    lowered_sqnr = measure_sqnr(model, edge.exported_program().module(), batches[:3])
    assert lowered_sqnr >= min(measure_sqnr(model, module, batches[:3]), 28) - 4
    assert edge.to_executorch().buffer
