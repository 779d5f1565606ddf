import pytest
import torch
from torch.export import Dim

import edgequant
from edgequant import EdgequantError, Recipe, Rule
from helpers.models import Net, compute_tensor_sqnr, create_images

X = create_images(64)


def test_the_report_has_vela_figures_and_the_ops_left_on_the_cpu():
    recipe = Recipe("int8", Rule("float", module="head"))
    report = edgequant.quantize(Net(), X, "ethos-u55-128", recipe).report
    assert all(report.program.estimate[key] > 0 for key in ("cycles", "sram_kib", "flash_kib"))
    assert "cycles" in str(report)
    assert {row.runs_on for row in report.ops if row.op == "conv2d"} == {"delegate 1"}
    reasons = {op.reason for op in report.program.cpu_ops if op.module == "head"}
    assert "it is not quantized: the recipe's rule for module='head'" in reasons


def test_integer_io_leaves_nothing_on_the_cpu(tmp_path):
    recipe = Recipe("a16w8", Rule("int8", io="inputs"))
    result = edgequant.quantize(Net(), X, "ethos-u85-256", recipe)
    result.save(tmp_path / "net.pte", integer_io=True)
    assert (result.report.program.delegates, result.report.program.cpu_ops) == (1, ())
    before, after = result.scales.values()
    assert (before.dtype, after.dtype) == (torch.int8, torch.int16)
    (codes,) = result.target.runner(result.export(integer_io=True))(before.codes(X[:1]))
    assert compute_tensor_sqnr(Net()(X[:1]), codes * after.scale) > 25


def test_dynamic_shapes_are_named_as_what_tosa_lacks(tmp_path):
    result = edgequant.quantize(Net(), X, "tosa", "int8", ({0: Dim("batch", max=4)},))
    with pytest.raises(EdgequantError, match=r"(?i)dynamic"):
        result.save(tmp_path / "net.pte")
