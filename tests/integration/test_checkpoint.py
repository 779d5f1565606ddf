import pickle

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.export import Dim

import edgequant
from edgequant import EdgequantError, Recipe, Result, Rule
from helpers.harness import Net as FunctionNet
from helpers.models import MaskedLinear, Net, create_images


def reload_result(result, path, monkeypatch, **options):
    result.save_checkpoint(path)
    with monkeypatch.context() as patch:
        for owner, name in ((pickle, "loads"), (pickle, "load"), (torch, "load")):
            patch.setattr(owner, name, pytest.fail)
        return Result.load_checkpoint(path, **options)


def test_a_loaded_result_saves_the_same_files(tmp_path, monkeypatch):
    images = create_images(64)
    shapes = {"pixels": {0: Dim("batch", max=6)}}
    result = edgequant.quantize(Net(), images, dynamic_shapes=shapes)
    loaded = reload_result(result, tmp_path / "net.safetensors", monkeypatch)
    assert (loaded.recipe, loaded.sqnr, loaded.scales) == (
        result.recipe,
        result.sqnr,
        result.scales,
    )
    assert torch.equal(loaded.module(images[:5]), result.module(images[:5]))

    options = {"integer_io": True, "external": lambda name: "head" if "head" in name else None}
    expected, actual = (
        x.serialize_program(tmp_path / "net.pte", **options) for x in (result, loaded)
    )
    assert actual == expected
    assert loaded.report == result.report


def test_state_and_a_custom_target_survive(tmp_path, monkeypatch):
    def accumulate_outputs(model, x):
        return {"total": model.total.mul_(0.5).add_(model.layer(x)) * 2}

    model = FunctionNet(accumulate_outputs, layer=nn.Linear(32, 4), total=torch.full((1, 4), 5.0))
    target = edgequant.get_target("xnnpack").extend("custom")
    recipe = Recipe(Rule("int8-dynamic", where=lambda node: True))
    data = torch.randn(64, 32)
    result = edgequant.quantize(model, data, target, recipe)
    expected = [result.module(x)["total"] for x in data[:2].split(1)]
    loaded = reload_result(
        result, path := tmp_path / "state.safetensors", monkeypatch, target=target
    )
    torch.testing.assert_close([loaded.module(x)["total"] for x in data[:2].split(1)], expected)
    assert Rule("int8-dynamic", node="linear") in loaded.recipe.rules
    assert loaded.save(tmp_path / "state.pte")[0].exists()
    with pytest.raises(EdgequantError, match="custom target"):
        Result.load_checkpoint(path)
    with pytest.raises(EdgequantError, match="not for target='xnnpack'"):
        Result.load_checkpoint(path, "xnnpack")


def test_another_file_is_refused(tmp_path):
    safetensors.torch.save_file(MaskedLinear().state_dict(), path := tmp_path / "weights")
    with pytest.raises(EdgequantError, match="not written by Result"):
        Result.load_checkpoint(path)
    path.write_bytes(path.read_bytes()[:-5])
    with pytest.raises(EdgequantError, match="a complete edgequant checkpoint"):
        Result.load_checkpoint(path)
