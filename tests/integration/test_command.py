import json
import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image

from edgequant import EdgequantError, Report
from edgequant.cli import main
from helpers.models import Net, compute_tensor_sqnr, create_images, run_program

X = create_images(64)


@pytest.fixture(scope="module")
def program():
    return torch.export.export(Net(), (X[:1],))


@pytest.fixture
def directory(tmp_path, monkeypatch, program):
    monkeypatch.chdir(tmp_path)
    torch.export.save(program, "net.pt2")
    np.savez("data.npz", X.numpy())
    return tmp_path


def test_quantize_writes_a_program_its_reports_and_a_recipe(directory, capsys):
    options = "--report r.json --report r.html --save-recipe r.toml --external head.*=head"
    assert main(f"quantize net.pt2 --calibration data.npz -o [b].pte {options}".split()) == 0
    assert "Wrote [b].pte, head.ptd, r.json, r.html, r.toml" in capsys.readouterr().out
    assert (
        compute_tensor_sqnr(
            Net()(X[:1]), run_program(directory / "[b].pte", X[:1], data=directory / "head.ptd")[0]
        )
        > 25
    )

    assert main(["explain", "net.pt2", "--recipe", "r.toml", "--report", "plan.json"]) == 0
    assert "body.0" in capsys.readouterr().out
    saved, planned = (
        json.loads((directory / f).read_text())["ops"] for f in ("r.json", "plan.json")
    )
    assert [op["format"] for op in saved] == [op["format"] for op in planned]


def test_a_directory_of_images_and_integer_io(directory, capsys):
    (directory / "images").mkdir()
    for seed in range(48):
        pixels = np.random.default_rng(seed).integers(0, 256, (8, 10, 3), np.uint8)
        Image.fromarray(pixels).save(directory / "images" / f"{seed}.png")
    line = "quantize net.pt2 -c images -o net.pte --integer-io"
    assert main(line.split()) == 1
    assert "needs --mean and --std" in capsys.readouterr().err
    assert main(f"{line} --mean 0 --std 1".split()) == 0
    assert "The input pixels is int8: scale 0.0039" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("no.pt2 -c data.npz", "no file 'no.pt2'"),
        ("cut.pt2 -c data.npz", "a complete program"),
        ("data.npz -c data.npz", "a complete program"),
        ("net.pt2 -c nan.npz", "NaN"),
        ("net.pt2 -c data.npz -t xnpack", "Did you mean 'xnnpack'"),
        ("net.pt2 -c data.npz -r no.toml", "no file 'no.toml'"),
        ("net.pt2 -c data.npz --report r.pdf", ".html, .json or .txt"),
        ("net.pt2 -c data.npz --report no/r.html", "no directory 'no'"),
        ("net.pt2 -c data.npz --save-recipe net.pt2", "same file"),
        ("net.pt2 -c data.npz -r r.toml --save-recipe r.toml", "same file as the input 'r.toml'"),
        ("net.pt2 -c data.npz --report a.txt --report ./a.txt", "same file as the output"),
        ("net.pt2 -c data.npz --report symlink.json", "same file as the input 'data.npz'"),
        ("net.pt2 -c data.npz --report hardlink.json", "same file as the input 'net.pt2'"),
        ("net.pt2 -c data.npz --save-recipe w.ptd --external head.*=w", "same file"),
        ("net.pt2 -c data.npz --sequence-length 8", "does not apply to a .pt2 model"),
        ("net.pt2 -c data.npz --external head.wieght=w", "Did you mean 'head.weight'"),
        ("net.pt2 -c data.npz --import no_such_module", "Cannot import"),
    ],
)
def test_bad_input_gets_one_line_and_keeps_the_output(line, message, directory, capfd):
    (directory / "cut.pt2").write_bytes((directory / "net.pt2").read_bytes()[:2000])
    (directory / "r.toml").write_text("version = 1")
    (directory / "symlink.json").symlink_to("data.npz")
    (directory / "hardlink.json").hardlink_to("net.pt2")
    np.savez("nan.npz", (X * torch.nan).numpy())
    (directory / "net.pte").write_bytes(b"old")
    assert main(f"quantize {line} -o net.pte".split()) == 1
    (error,) = capfd.readouterr().err.splitlines()
    assert message in error
    assert (directory / "net.pte").read_bytes() == b"old"


def test_a_failed_report_leaves_the_old_program(directory, monkeypatch):
    def fail_to_render(report, path):
        raise EdgequantError("The disk is full.")

    monkeypatch.setattr(Report, "serialize_for_path", fail_to_render)
    (directory / "net.pte").write_bytes(b"old")
    line = "quantize net.pt2 -c data.npz -r int8-dynamic --no-verify -o net.pte --report r.json"
    assert main(line.split()) == 1
    assert (directory / "net.pte").read_bytes() == b"old"


def test_json_is_the_only_output(directory, capsys):
    def run_json_command(line):
        assert main([*line.split(), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    assert run_json_command("explain net.pt2")["ops"][0]["op"] == "conv2d"
    assert "int8" in run_json_command("targets xnnpack")["presets"]
    assert "int8" in run_json_command("targets")["xnnpack"]["presets"]
    document = run_json_command("quantize net.pt2 -c data.npz -o net.pte --compare")
    assert document["files"] == ["net.pte"]
    figures, float_figures = document["comparison"]["program"], document["comparison"]["reference"]
    assert figures["size_bytes"] == document["program"]["bytes"] < float_figures["size_bytes"]
    assert figures["sqnr"] == document["outputs"]["output 0"]
    assert min(figures["latency_ms"], float_figures["latency_ms"]) > 0


@pytest.mark.parametrize("line", ["--help", "targets --help", "quantize --help", "evaluate -h"])
def test_help_does_not_import_torch(line):
    script = "import sys; sys.modules['torch'] = None; from edgequant.cli import main; main()"
    process = subprocess.run(
        [sys.executable, "-c", script, *line.split()], capture_output=True, check=True
    )
    assert b"usage: edgequant" in process.stdout
