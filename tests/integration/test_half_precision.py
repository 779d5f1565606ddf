"""float16 regions on `xnnpack-arm64`."""

import pytest
import torch
from torch import nn

import emulator
from edgequant import Recipe, explain, quantize
from edgequant.planning.config import read_plan
from helpers.harness import Net, compute_sqnr, create_batches, measure_backend_sqnr, run_pt2e

TARGET = "xnnpack-arm64"
needs_emulator = pytest.mark.skipif(not emulator.is_installed(), reason="no aarch64 emulator")


def create_block(gain=1.0):
    """Return an inverted residual with SiLU, followed by attention over its pixels."""
    torch.manual_seed(0)

    def run_block(m, x):
        x = m.project(nn.functional.silu(m.depthwise(nn.functional.silu(m.expand(x)))))
        tokens = m.norm(x.flatten(2).transpose(1, 2))
        return m.head(nn.functional.scaled_dot_product_attention(tokens, tokens, tokens))

    model = Net(
        run_block,
        expand=nn.Conv2d(8, 32, 1),
        depthwise=nn.Conv2d(32, 32, 3, padding=1, groups=32),
        project=nn.Conv2d(32, 32, 1),
        norm=nn.LayerNorm(32),
        head=nn.Linear(32, 32),
    )
    model.depthwise.weight.data *= gain
    return model, create_batches((1, 8, 12, 12))


def get_formats(report, module):
    return {op.format for op in report.ops if op.module == module}


@pytest.fixture(scope="module")
def saved_block(tmp_path_factory):
    model, batches = create_block()
    result = quantize(model, batches, TARGET, "int8-dynamic")
    (path,) = result.save(tmp_path_factory.mktemp("half") / "block.pte")  # verifies on this CPU
    return model, batches, result, path.read_bytes()


def test_float_regions_are_float16_but_the_statistics_of_a_norm_are_not(saved_block):
    report = saved_block[2].report
    assert get_formats(report, "depthwise") == {"float16"}
    assert {op.format for op in report.ops if op.op == "softmax"} == {"float16"}
    assert {op.format for op in report.ops if op.op in ("mean", "rsqrt")} == {"float"}
    assert (report.program.delegates, report.program.cpu_ops) == (1, ())


@needs_emulator
@pytest.mark.parametrize("cpu", ["cortex-a53", *emulator.CPUS])
def test_each_cpu_is_as_accurate_as_the_simulation(saved_block, cpu):
    model, batches, result, program = saved_block
    expected = [model(*batch).detach() for batch in batches[:4]]
    simulated = compute_sqnr(expected, [result.module(*batch) for batch in batches[:4]])
    calls = emulator.run_program(program, batches[:4], cpu)
    assert compute_sqnr(expected, [call.outputs[0] for call in calls]) > simulated - 1.5 > 25


@needs_emulator
def test_it_takes_fewer_instructions_than_float32(saved_block, tmp_path):
    model, batches, _, program = saved_block
    (path,) = quantize(model, batches, "xnnpack", "int8-dynamic").save(tmp_path / "block.pte")
    half, single = (emulator.measure_call(x, batches[0]) for x in (program, path.read_bytes()))
    assert half.instruction_count < 0.8 * single.instruction_count


@needs_emulator
@pytest.mark.parametrize("size", [1, 3])
def test_a_region_after_a_dynamic_layer_runs_in_float16(size):
    model = nn.Sequential(nn.Conv2d(8, 32, size), nn.SiLU(), nn.Conv2d(32, 32, 3, groups=32)).eval()
    batches = create_batches((1, 8, 24, 24), count=4)
    result = quantize(model, batches, TARGET, "int8-dynamic-f16")
    profile = emulator.measure_call(result.lower().content, batches[0]).get_profile()
    assert any("fmla.8h" in name for name in profile)
    assert not any("fmla.4s" in name and "sdot" not in name for name in profile)


def test_values_that_could_overflow_stay_float32_in_both_flows():
    model, batches = create_block(gain=1e5)
    result = quantize(model, batches, TARGET, "float16")
    (depthwise,) = (op for op in result.report.ops if op.module == "depthwise")
    assert depthwise.format == "float"
    assert "outside the safe range of float16" in depthwise.reason
    converted = run_pt2e(model, batches, "float16", TARGET)
    assert any(config.is_half_precision for config in read_plan(converted.graph).values())
    assert measure_backend_sqnr(model, converted, batches[:2], TARGET) > 35


def test_a_long_sum_stays_float32():
    model = nn.Sequential(nn.Linear(4096, 8), nn.Linear(8, 8)).eval()
    report = explain(model, TARGET, "float16", example=torch.randn(4, 4096))
    assert [op.format for op in report.ops if op.op == "linear"] == ["float", "float16"]


def test_the_saved_recipe_reproduces_the_search():
    model, batches = create_block()
    result = quantize(model, batches, TARGET, min_sqnr=45)
    repeated = quantize(model, batches, TARGET, Recipe.from_toml(result.recipe.to_toml()))
    assert torch.equal(result.module(*batches[0]), repeated.module(*batches[0]))
    assert result.sqnr["output 0"] >= 45
