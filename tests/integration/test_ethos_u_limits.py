"""Ops beyond the limits of Ethos-U: rewritten, left to CMSIS-NN, or named."""

import pytest
import torch
from executorch.backends.arm.ethosu import EthosUCompileSpec
from torch import nn

import edgequant
from edgequant.compat import arm
from helpers.harness import (
    Net,
    calibrate_and_convert,
    create_batches,
    list_lowered_ops,
    measure_backend_sqnr,
    run_pt2e,
)
from helpers.window_cases import U55_ON_CPU, U55_REWRITTEN

TARGET = "ethos-u55-128"
CONVERSIONS = {"cortex_m.quantize_per_tensor.default", "cortex_m.dequantize_per_tensor.default"}


def combine_cases(cases):
    """One model with a branch for each case compiles faster than one model for each."""
    branches = nn.ModuleList(create_model() for create_model, _ in cases.values())
    model = Net(
        lambda m, *xs: [f(x) for f, x in zip(m.branches, xs, strict=True)], branches=branches
    )
    return model, create_batches(*(shape for _, shape in cases.values()))


def test_large_strides_and_kernels_run_on_the_npu_in_the_compat_flow():
    model, batches = combine_cases(U55_REWRITTEN)
    quantizer = arm.EthosUQuantizer(EthosUCompileSpec(TARGET))
    quantizer.set_global(arm.get_symmetric_quantization_config())
    graph = torch.export.export(model, batches[0]).module()
    module = calibrate_and_convert(graph, quantizer, batches)
    op_names = set(list_lowered_ops(module, batches[0], TARGET))
    assert op_names == {"executorch_call_delegate", *CONVERSIONS}
    assert measure_backend_sqnr(model, module, batches[:2], TARGET) > 25


@pytest.mark.parametrize("recipe", ["int8", "a16w8"])
def test_other_windows_run_in_cmsis_nn_kernels(recipe):
    model, batches = combine_cases(U55_ON_CPU)
    module = run_pt2e(model, batches, recipe, TARGET)
    op_names = set(list_lowered_ops(module, batches[0], TARGET))
    assert op_names - CONVERSIONS == {
        "executorch_call_delegate",
        "alloc",
        "cortex_m.transpose.default",
        "cortex_m.quantized_transpose_conv2d_nhwc.default",
        "cortex_m.quantized_avg_pool2d_nhwc.default",
    }
    assert measure_backend_sqnr(model, module, batches[:2], TARGET) > 25


def test_a_limit_of_vela_is_named_before_compiling():
    (op,) = edgequant.explain(
        nn.Linear(70000, 1), "ethos-u85-256", example=torch.ones(1, 70000)
    ).ops
    assert (op.format, op.reason) == ("float", "Vela takes at most 65536 input channels")


def test_a_divisor_that_can_be_zero_stays_accurate():
    def normalize_rows(m, x):
        y = m.linear(x).relu()
        return y / (y.sum(-1, keepdim=True) + 1e-5)

    model, batches = Net(normalize_rows, linear=nn.Linear(16, 4)), create_batches((64, 16))
    assert (model(*batches[0]).sum(-1) == 0).any()
    module = run_pt2e(model, batches, "a16w8", "tosa")
    assert measure_backend_sqnr(model, module, batches[:4], "tosa") > 20
