import dataclasses
import importlib
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import torch

import edgequant
from edgequant import EdgequantError, Format, get_target, rewrite
from edgequant.cli import main
from edgequant.graph import qdq
from edgequant.scheme import INT8, INT8_WEIGHT
from edgequant.testing import cases
from edgequant_annotators import Activation, Annotator, unary
from helpers.harness import Net, create_batches, measure_sqnr

aten = torch.ops.aten
XNNPACK = get_target("xnnpack")
POWER_OF_TWO = Format("int8", dataclasses.replace(INT8, power_of_two=True), INT8_WEIGHT)
PLAIN = {"ladder": (), "advise": lambda graph: {}}
PARTNER = Path(__file__).parents[2] / "examples" / "partner"


def select_case_per_annotator(name):
    """The whole kit takes minutes for each target."""
    all_cases = cases(name, presets=["int8"])
    return list({case.annotator: case for case in reversed(all_cases)}.values())


@pytest.mark.parametrize("case", select_case_per_annotator("xnnpack"), ids=str)
def test_xnnpack_conforms(case):
    case.check()


@pytest.mark.parametrize("case", select_case_per_annotator("tosa"), ids=str)
def test_tosa_conforms(case):
    case.check()


@rewrite(aten.tanh)
def replace_tanh_with_sigmoid(node, edit):
    return edit(aten.sigmoid.default, *node.args)


def rescale_one_side(module):
    node = module.graph.find_nodes(op="call_function", target=qdq.QUANTIZE)[-1]
    node.update_arg(1, node.args[1] * 1.01)


def rescale_everything(module):
    for op in (qdq.QUANTIZE, qdq.DEQUANTIZE):
        for node in module.graph.find_nodes(op="call_function", target=op):
            node.update_arg(1, node.args[1] * 1.01)


def create_faulty_target(*annotators, **changes):
    return XNNPACK.extend("faulty", annotators, **changes)


def create_doubling_runner(program):
    return lambda *inputs: program.module()(*inputs) * 2


@pytest.mark.parametrize(
    ("target", "op", "message"),
    [
        (
            create_faulty_target(Annotator(aten.add, input=Activation, rhs=Activation)),
            "add",
            "no operand 'rhs'",
        ),
        (create_faulty_target(Annotator(aten.add, input=Activation)), "add", "gives no role"),
        (create_faulty_target(unary(aten.tanh, within=(-0.5, 0.5))), "tanh", "dB SQNR"),
        (create_faulty_target(unary(aten.max_pool2d)), "max_pool2d", "runner fails"),
        (create_faulty_target(rewrites=[replace_tanh_with_sigmoid]), "tanh", "changed the float"),
        (create_faulty_target(fusions=[rescale_one_side]), "tanh", "quantized to .* but read as"),
        (
            dataclasses.replace(XNNPACK, runner=create_doubling_runner),
            "tanh",
            "On the target's runner",
        ),
        (create_faulty_target(unary(aten.erf)), "erf", "quantized but not delegated"),
        (
            create_faulty_target(formats=[POWER_OF_TWO], fusions=[rescale_everything], **PLAIN),
            "tanh",
            "not powers of two",
        ),
        (create_faulty_target(unary(aten.roll)), "roll", "pass it in `examples`"),
    ],
)
def test_the_kit_fails_a_faulty_target(target, op, message):
    case = next(case for case in cases(target) if case.op == f"aten.{op}")
    with pytest.raises(AssertionError, match=message):
        case.check()


def register_targets(directory, package, entries):
    """Write the metadata that installing a package would."""
    (info := directory / f"{package}-1.dist-info").mkdir()
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {package}\nVersion: 1\n")
    lines = (f"{name} = {value}" for name, value in entries.items())
    (info / "entry_points.txt").write_text("\n".join(["[edgequant.targets]", *lines]))


def test_a_broken_plugin_is_named_and_affects_no_other(tmp_path, monkeypatch, capsys):
    register_targets(
        tmp_path, "broken", {"crashes": "broken:T", "absent": "nowhere:T", "odd": "math:pi"}
    )
    (tmp_path / "broken.py").write_text("raise RuntimeError('no licence [/key]')")
    monkeypatch.syspath_prepend(tmp_path)
    for name, cause in {
        "crashes": "no licence",
        "absent": "nowhere",
        "odd": "not a Target",
    }.items():
        with pytest.raises(EdgequantError, match=f"package broken.*{cause}"):
            get_target(name)
    assert main(["targets"]) == 0
    lines = dict(line.split(maxsplit=1) for line in capsys.readouterr().out.splitlines())
    assert lines["crashes"].endswith("no licence [/key]")
    assert "int8-dynamic" in lines["xnnpack"]


def test_the_example_package_passes_elsewhere(tmp_path):
    copy = Path(shutil.copytree(PARTNER, tmp_path / "partner"))
    project = tomllib.loads((copy / "pyproject.toml").read_text())["project"]
    register_targets(copy, "acme_npu", project["entry-points"]["edgequant.targets"])
    command = [sys.executable, "-m", "pytest", "-q", "-k", "softsign or linear or add"]
    process = subprocess.run(command, cwd=copy, capture_output=True, text=True, check=False)
    assert "4 passed" in process.stdout, process.stdout
    assert process.returncode == 0
    assert len((copy / "acme_npu" / "__init__.py").read_text().splitlines()) < 80


@pytest.mark.parametrize(
    ("directory", "attribute", "kernel_prefix"),
    [("espressif", "ESP32", "EspNNBackend"), ("cadence", "CADENCE", "cadence::quantized_conv")],
)
def test_a_real_backend_runs_a_residual_net(
    directory, attribute, kernel_prefix, monkeypatch, tmp_path
):
    monkeypatch.syspath_prepend(PARTNER.parent / directory)
    target = getattr(importlib.import_module(f"edgequant_{directory}"), attribute)
    for case in cases(target):
        if case.op in ("aten.linear", "aten.add"):
            case.check()

    def forward(m, x):
        y = m.stem(x).relu()
        return m.head(torch.nn.functional.avg_pool2d((y + m.conv(y)).relu(), 2).flatten(1))

    stem, conv = torch.nn.Conv2d(3, 8, 3), torch.nn.Conv2d(8, 8, 3, padding=1)
    model = Net(forward, stem=stem, conv=conv, head=torch.nn.Linear(72, 4))
    batches = create_batches((1, 3, 8, 8), count=32)
    result = edgequant.quantize(model, batches, target)
    info = edgequant.inspect(result.save(tmp_path / "net.pte")[0])
    assert any(name.startswith(kernel_prefix) for name in (*info.backends, *info.operators))
    assert measure_sqnr(model, target.runner(result.export()), batches[:4]) > 25
