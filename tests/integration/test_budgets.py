"""The search under bounds on the program's size and on its RAM."""

import numpy as np
import pytest
import torch
from torch import nn

from edgequant import AccuracyError, EdgequantError, Recipe, Rule, quantize
from edgequant.cli import main

# The weights are 64 KiB, 64 KiB and 2 KiB in int8.
INT8_KIB = 130


def create_model():
    torch.manual_seed(0)
    layers = (nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 8))
    return nn.Sequential(*layers).eval(), list(torch.randn(16, 8, 256))


def get_linear_formats(result):
    return [op.format for op in result.report.ops if op.op == "linear"]


def test_a_sufficient_budget_changes_nothing():
    result = quantize(*create_model(), max_program_kib=2 * INT8_KIB, max_ram_kib=1024)
    assert get_linear_formats(result) == ["int8"] * 3
    assert len(result.report.trials) == 1


def test_only_as_many_layers_get_4_bits_as_the_saved_program_needs(tmp_path):
    result = quantize(*create_model(), min_sqnr=10, max_program_kib=120)
    (path,) = result.save(tmp_path / "model.pte")
    assert path.stat().st_size <= 120 * 1024
    assert sorted(get_linear_formats(result)[:2]) == ["a8w4", "int8"]


def test_the_rules_of_a_recipe_are_kept():
    recipe = Recipe(Rule("int8", module="0"))
    result = quantize(
        *create_model(), recipe=recipe, search=True, min_sqnr=None, max_program_kib=120
    )
    assert get_linear_formats(result)[:2] == ["int8", "a8w4"]


def test_an_impossible_size_names_the_nearest_result_and_the_largest_weights():
    expected = r"at best, the program has 7\d\.\d KiB, above max_program_kib=20.*'0' \(32 KiB"
    with pytest.raises(AccuracyError, match=expected):
        quantize(*create_model(), min_sqnr=None, max_program_kib=20)


def test_a_conflict_with_the_accuracy_is_named():
    with pytest.raises(AccuracyError, match=r"within the memory budget.*min_sqnr=30"):
        quantize(*create_model(), min_sqnr=30, max_program_kib=90)


def test_a_recipe_that_does_not_fit_is_an_error():
    with pytest.raises(AccuracyError, match=r"no search.*of RAM, above max_ram_kib=1"):
        quantize(*create_model(), recipe="int8", max_ram_kib=1)


def test_the_budget_includes_integer_io_and_save_enforces_it(tmp_path):
    result = quantize(*create_model(), recipe="int8", integer_io=True, max_ram_kib=6)
    assert result.report.program.ram_kib <= 6
    with pytest.raises(EdgequantError, match="above max_ram_kib=6"):
        result.save(tmp_path / "model.pte", integer_io=False)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("value", [0, -1, float("nan"), "512"])
def test_an_invalid_budget_is_refused(value):
    with pytest.raises(EdgequantError, match="max_ram_kib must be a positive number"):
        quantize(*create_model(), max_ram_kib=value)


def test_the_command_takes_budgets(tmp_path, monkeypatch):
    model, data = create_model()
    monkeypatch.chdir(tmp_path)
    torch.export.save(torch.export.export(model, (data[0],)), "model.pt2")
    np.save("data.npy", torch.cat(data).numpy())
    command = "quantize model.pt2 -c data.npy -o model.pte --min-sqnr 10 --max-program-kib 120"
    assert not main(command.split())
    assert (tmp_path / "model.pte").stat().st_size <= 120 * 1024
