"""From a sensor's integers to the files that a firmware build takes."""

import json
import shutil
import subprocess

import pytest
import torch
from executorch.backends.arm.ethosu import EthosUCompileSpec, VelaExternalBlockPlacements
from executorch.devtools.bundled_program.serialize import (
    deserialize_from_flatbuffer_to_bundled_program,
)
from safetensors.torch import save_file
from torch import nn

import edgequant
from edgequant import EdgequantError, ImageFormat, Recipe, Rule
from edgequant.cli import main
from edgequant.export.building import fit_target_to_ram
from edgequant.export.lowering import lower_program
from edgequant.numerics.metrics import compute_sqnr
from edgequant.targets.arm import vela
from helpers.harness import Net, create_batches, run_pt2e

IMAGE_FORMAT = ImageFormat(mean=(0.2, 0.5, 0.7), std=(0.1, 0.25, 0.3))
PIXELS = torch.randint(256, (48, 8, 16, 3), generator=torch.Generator().manual_seed(0)).byte()
IMAGES = (PIXELS / 255 - torch.tensor(IMAGE_FORMAT.mean)) / torch.tensor(IMAGE_FORMAT.std)
IMAGES = IMAGES.permute(0, 3, 1, 2).contiguous()


def create_convolution():
    """Its padding makes a normalization that is wrong at the border visible."""
    return nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.ReLU()).eval()


def dequantize_codes(codes, grid):
    return (codes.float() - grid.zero_point) * grid.scale


@pytest.mark.parametrize(
    ("target", "recipe", "operators"),
    [
        ("ethos-u55-128", "int8", set()),
        ("ethos-u85-256", Recipe(Rule("a16w8", op="conv2d")), set()),
        (
            "cortex-m4",
            "int8",
            {"aten::bitwise_xor.Scalar_out", "dim_order_ops::_to_dim_order_copy.out"},
        ),
    ],
)
def test_pixels_reach_an_int8_output_without_float(target, recipe, operators, tmp_path):
    model, options = create_convolution(), {"integer_io": True, "input_format": IMAGE_FORMAT}
    result = edgequant.quantize(model, IMAGES, target, recipe)
    (path,) = result.save(tmp_path / "model.pte", **options)
    methods = edgequant.inspect(path).methods
    (image,), (output,) = methods["forward"].inputs, methods["forward"].outputs
    assert (image.dtype, image.shape, image.mean) == ("uint8", (1, 8, 16, 3), IMAGE_FORMAT.mean)
    assert output.dtype == "int8"
    assert methods["output0_scale"].outputs[0].value == result.scales["output 0"].scale
    names = methods["forward"].operators
    assert not any("quantize_per" in name for name in names)
    assert {
        x for x in names if not x.startswith(("cortex_m", "executorch_prim", "aten::view"))
    } == operators

    (codes,) = result.target.runner(result.export(**options))(PIXELS[:1])
    assert compute_sqnr(model(IMAGES[:1]), dequantize_codes(codes, result.scales["output 0"])) > 28


def test_xnnpack_normalizes_pixels_in_float(tmp_path):
    model = create_convolution()
    result = edgequant.quantize(model, IMAGES, "xnnpack", "int8")
    result.save(tmp_path / "model.pte", input_format=IMAGE_FORMAT)
    (output,) = result.target.runner(result.export(input_format=IMAGE_FORMAT))(PIXELS[:1])
    assert compute_sqnr(model(IMAGES[:1]), output) > 28
    with pytest.raises(EdgequantError, match=r"\[batch, 1, height, width\], and the model has 0"):
        result.export(input_format=ImageFormat([0.5], [0.5]))
    with pytest.raises(EdgequantError, match="no std of 0"):
        ImageFormat([0.5], [0])


@pytest.mark.parametrize("target", ["tosa", "xnnpack"])
def test_state_that_is_fed_back_has_one_scale(target, tmp_path):
    def run_step(m, x, state):
        state = (m.input(x) + m.recurrent(state)).tanh() * 0.5 + 0.2
        return m.head(state), state

    model = Net(
        run_step, input=nn.Linear(4, 16), recurrent=nn.Linear(16, 16), head=nn.Linear(16, 2)
    )
    batches = [(x, state.tanh()) for x, state in create_batches((1, 4), (1, 16), count=64)]
    result = edgequant.quantize(model, batches, target, "int8")
    x_grid, state_grid, _, output_state_grid = result.scales.values()
    assert state_grid == output_state_grid
    result.save(tmp_path / "model.pte", integer_io=True)

    runner, state = result.target.runner(result.export(integer_io=True)), torch.zeros(1, 16)
    state_codes = state_grid.codes(state)
    for x, _ in batches[:8]:
        state = model(x, state)[1]
        state_codes = runner(x_grid.codes(x), state_codes)[1].clone()
    assert compute_sqnr(state, dequantize_codes(state_codes, state_grid)) > 28


def run_streaming_convolution(m, x):
    window = torch.cat([m.history, x], 2)
    m.history.copy_(window[..., -2:])
    return m.conv(window)


def run_recurrent_cell(m, x):
    m.history.copy_((m.conv(x) + m.history).tanh())
    return m.history * 2 + m.conv(x)


@pytest.mark.parametrize(
    ("target", "forward", "length"),
    [
        ("ethos-u55-128", run_streaming_convolution, 3),
        ("cortex-m", run_streaming_convolution, 3),
        ("cortex-m", run_recurrent_cell, 4),
    ],
)
def test_a_state_buffer_is_stored_as_integers(target, forward, length, tmp_path):
    model = Net(forward, conv=nn.Conv1d(4, 4, 3), history=torch.zeros(1, 4, 2))
    batches = create_batches((1, 4, length), count=64)
    result = edgequant.quantize(model, batches, target, "int8")
    assert result.export().state_dict["history"].dtype == torch.int8
    runner = result.target.runner(result.export())
    expected = torch.cat([model(*batch) for batch in batches[:6]])
    assert compute_sqnr(expected, torch.cat([runner(*batch)[0] for batch in batches[:6]])) > 25
    result.save(tmp_path / "model.pte", integer_io=True)
    if forward is run_streaming_convolution:
        assert not any("quantize" in op.op for op in result.report.program.cpu_ops)


def test_memory_figures_come_from_the_one_compilation(tmp_path, monkeypatch):
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.Conv2d(8, 8, 1), nn.Conv2d(8, 2, 1)).eval()
    recipe = Recipe("int8", Rule("float", module="1"))
    placements = VelaExternalBlockPlacements(weight_data="weights")
    spec = EthosUCompileSpec("ethos-u65-256", external_block_placements=placements)
    result = edgequant.quantize(model, create_batches((1, 3, 32, 32)), spec, recipe)
    compile_delegates, calls = vela.compile_delegates, []
    monkeypatch.setattr(
        vela, "compile_delegates", lambda *x: calls.append(x) or compile_delegates(*x)
    )
    paths = result.save(tmp_path / "model.pte", verify=False)
    program = result.report.program
    assert (len(calls), program.delegates) == (1, 2)
    assert [path.name for path in paths] == ["model.pte", "weights.ptd"]
    assert b"debug_artifact_path" not in paths[0].read_bytes()

    arena_bytes = edgequant.inspect(paths[0]).methods["forward"].planned_memory_bytes
    # The first delegate's scratch holds its input and its output, and the second's is smaller.
    largest_io_bytes = 3 * 32 * 32 + 8 * 30 * 30
    assert 8 * 30 * 30 <= program.ram_kib * 1024 - arena_bytes < 2 * largest_io_bytes
    assert 0 < program.estimate["flash_kib"] * 1024 < sum(path.stat().st_size for path in paths)
    assert json.loads(result.report.to_json())["program"]["ram_kib"] == program.ram_kib
    assert result.serialize_program(paths[0], verify=False)[paths[0]] == paths[0].read_bytes()
    with pytest.raises(EdgequantError, match="external_block_placements"):
        result.save(tmp_path / "model.pte", external=lambda name: "weights")


@pytest.fixture
def run_command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.export.save(torch.export.export(create_convolution(), (IMAGES[:1].clone(),)), "model.pt2")
    save_file({"input": IMAGES}, "data.safetensors")
    command = "quantize model.pt2 -c data.safetensors -o model.pte -r int8"
    return lambda options: main(f"{command} {options}".split())


def test_the_command_writes_the_firmware_files(run_command, tmp_path):
    status = run_command(
        "-t ethos-u55-128 --input-format uint8-nhwc --mean 0.2 0.5 0.7 --std 0.1 0.25 0.3 "
        "--memory-mode Sram_Only --system-config Ethos_U55_Deep_Embedded "
        "--vela-flag=--optimise=Size --c-header 2-camera.h --bundle model.bpte "
        "--operator-list operators.txt"
    )
    assert status == 0
    content = (tmp_path / "model.pte").read_bytes()
    assert b"--memory-mode=Sram_Only" in content
    assert b"--optimise=Size" in content
    assert (tmp_path / "operators.txt").read_text() == "cortex_m::dequantize_per_tensor.out"

    bundle = deserialize_from_flatbuffer_to_bundled_program((tmp_path / "model.bpte").read_bytes())
    assert bytes(bundle.program) == content
    case = bundle.method_test_suites[0].test_cases[0]
    assert bytes(case.inputs[0].val.data) in [frame.numpy().tobytes() for frame in PIXELS]
    assert case.expected_outputs[0].val.sizes == [1, 8, 8, 16]

    header = (tmp_path / "2-camera.h").read_text()
    assert "#define MODEL_2_CAMERA_INPUT0_SHAPE {1, 8, 16, 3}" in header
    array = header.rpartition("= {")[2].partition("}")[0]
    assert bytes.fromhex(array.replace("0x", "").replace(",", "")) == content
    if compiler := shutil.which("cc"):
        (tmp_path / "main.c").write_text('#include "2-camera.h"\n')
        subprocess.run([compiler, "-std=c11", "-fsyntax-only", "main.c"], check=True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("-t ethos-u55-128 --memory-mode Shared_sram", "Did you mean 'Shared_Sram'"),
        ("-t ethos-u55-128 --vela-config absent.ini", "absent.ini"),
        ("-t cortex-m4 --memory-mode Shared_Sram", "need an ethos-u target"),
        ("--input-format uint8-nhwc", "needs --mean and --std"),
        ("--c-header model.pte", "model.pte"),
    ],
)
def test_bad_options_are_refused_before_quantizing(options, message, run_command, capsys, tmp_path):
    assert run_command(options) == 1
    assert message in capsys.readouterr().err
    assert not (tmp_path / "model.pte").exists()


def test_vela_trades_cycles_for_ram_when_the_budget_requires_it():
    model = nn.Sequential(nn.Conv2d(16, 128, 1), nn.ReLU(), nn.Conv2d(128, 16, 1)).eval()
    batches, target = (
        create_batches((1, 16, 32, 32), count=2),
        edgequant.get_target("ethos-u55-128"),
    )
    program = torch.export.export(run_pt2e(model, batches, "int8", target), batches[0])
    fastest = lower_program(program, target)
    max_ram_kib = fastest.ram_kib - 64
    assert (
        lower_program(program, fit_target_to_ram(target, fastest, max_ram_kib)).ram_kib
        <= max_ram_kib
    )
    assert fit_target_to_ram(target, fastest, fastest.arena_bytes / 1024) is None
