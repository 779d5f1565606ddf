"""Outputs whose error a whole-tensor SQNR would hide, on the real backends."""

import pytest
import torch
from torch import nn

import edgequant
from helpers.accuracy import (
    compute_centred_sqnr,
    create_mlp,
    create_mlp_with_head,
    load_backend,
    run_batches,
)
from helpers.harness import Net, create_batches

TARGETS = ["xnnpack", "tosa"]


def run_both(model, target, scales=1.0):
    data = [(x * scales,) for (x,) in create_batches((8, 16), count=32)]
    result = edgequant.quantize(model, data[:24], target)
    return run_batches(model, data[24:]), run_batches(load_backend(result), data[24:])


@pytest.mark.parametrize("target", [*TARGETS, "cortex-m55"])
def test_scores_survive_beside_coordinates(target):
    def decode(y):
        y = y.view(8, 6, 2)
        return torch.cat([y[:, :1].sigmoid(), y[:, 1:] * 500 + 200], 1)

    expected, actual = run_both(create_mlp_with_head(decode, 12), target)
    assert compute_centred_sqnr(expected[:, 0], actual[:, 0]) > 19


@pytest.mark.parametrize("target", TARGETS)
def test_a_regression_with_a_large_offset(target):
    model = create_mlp(16, 2)
    model[2].bias.data += 100
    assert compute_centred_sqnr(*run_both(model, target)) > 19


HEADS = {
    "masked": lambda y: y.masked_fill(torch.arange(300) % 5 == 0, -1e4),
    "log-probabilities": lambda y: y.log_softmax(1),
}


@pytest.mark.parametrize("name", HEADS)
def test_logits_keep_their_ranking(name):
    model, scales = create_mlp_with_head(HEADS[name], 300), torch.tensor([200.0] + [1.0] * 15)
    model.mlp[0].weight.data /= scales
    expected, actual = run_both(model, "xnnpack", scales)
    assert (expected.argmax(1) == actual.argmax(1)).float().mean() > 0.85


@pytest.mark.parametrize("target", TARGETS)
def test_a_comparison_is_judged_by_its_operand(target):
    model, scales = (
        create_mlp_with_head(lambda y: torch.lt(torch.tensor(0.1), y), 8),
        torch.tensor([100.0] + [1.0] * 15),
    )
    model.mlp[0].weight.data /= scales
    expected, actual = run_both(model, target, scales)
    assert (expected == actual).float().mean() > 0.95


def test_outputs_have_the_models_names_too():
    model = create_mlp_with_head(lambda y: {"boxes": y[:, :2] * 3, "scores": y[:, 2:].sigmoid()}, 4)
    sqnr = edgequant.quantize(model, create_batches((8, 16))).sqnr
    assert (sqnr["boxes"], sqnr["scores"]) == (sqnr["output 0"], sqnr["output 1"])


def test_a_layer_after_a_data_dependent_selection_has_a_reason_and_runs():
    model = Net(
        lambda m, x: m.head(x[m.score(x)[:, 0] > 0]), score=nn.Linear(16, 1), head=nn.Linear(16, 4)
    )
    data = create_batches((64, 16))
    result = edgequant.quantize(model, data)
    score, head = (op for op in result.report.ops if op.op == "linear")
    assert (score.format, head.format) == ("int8", "float")
    assert "size depends on the data" in head.reason
    assert result.sqnr["output 0"] > 30
    assert abs(len(load_backend(result)(*data[0])) - len(model(*data[0]))) <= 2
