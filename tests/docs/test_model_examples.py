"""Runs the examples that load pretrained models, on tiny random ones."""

import re
import runpy
import sys
from pathlib import Path

import pytest

from helpers.pretrained import save_bert, save_gpt2, save_images, save_timm_model

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def run_example(tmp_path, monkeypatch, capsys):
    def run_script(name, *arguments):
        monkeypatch.chdir(tmp_path)
        monkeypatch.syspath_prepend(EXAMPLES)
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr().out

    return run_script


def test_quickstart(run_example, tmp_path):
    save_bert(tmp_path / "model")
    output = run_example("quickstart.py", "--model", "model")
    assert float(re.search(r"output 0 +([\d.]+) dB", output)[1]) > 17
    assert re.search(r"minilm-float\.pte +forward .* ms", output)


def test_image_classifier(run_example, tmp_path):
    _, name = save_timm_model(tmp_path / "model")
    images = save_images(tmp_path / "images", 32)
    output = run_example("image_classifier.py", images, "--model", name, "--recipe", "int8-dynamic")
    assert "dB SQNR" in output
    assert {path.suffix for path in (tmp_path / "out").iterdir()} == {".pte", ".toml", ".html"}


def test_lora_adapter(run_example, tmp_path):
    save_gpt2(tmp_path / "model")
    output = run_example("lora_adapter.py", "--model", "model")
    assert int(re.search(r"at (\d+) of 32", output)[1]) >= 28
    assert (tmp_path / "out/adapter.ptd").stat().st_size > 0


def test_four_bit_training(run_example, tmp_path):
    save_bert(tmp_path / "model")
    output = run_example("four_bit_training.py", "--model", "model", "--steps", 2)
    before, after = map(float, re.findall(r"([\d.]+) dB", output))
    assert min(before, after) > 10
