"""The mixed-precision search."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from edgequant import (
    AccuracyError,
    AccuracyWarning,
    EdgequantError,
    Recipe,
    Rule,
    get_target,
    quantize,
)
from helpers.accuracy import create_mlp, create_model_with_one_sensitive_op
from helpers.harness import Net, create_batches, find_nodes, is_integer, measure_backend_sqnr


def list_layer_formats(result):
    return [op.format for op in result.report.ops if op.op == "linear"]


def test_only_the_sensitive_ops_are_promoted_and_the_recipe_reproduces_the_program(tmp_path):
    model, data = create_model_with_one_sensitive_op(), create_batches((8, 32))
    result = quantize(model, data)
    assert list_layer_formats(result)[:3] == ["int8", "int8", "int8-dynamic"]
    assert measure_backend_sqnr(model, result.module, create_batches((8, 32))) > 20
    result.recipe.save(tmp_path / "recipe.toml")
    for repeated in (quantize(model, data), quantize(model, data, recipe=tmp_path / "recipe.toml")):
        assert torch.equal(repeated.module(*data[0]), result.module(*data[0]))


def test_a_search_keeps_the_rules_of_a_recipe():
    model, data = create_model_with_one_sensitive_op(), create_batches((8, 32))
    result = quantize(model, data, recipe=Recipe(Rule("float", module="a")), search=True)
    assert list_layer_formats(result)[:3] == ["float", "int8", "int8-dynamic"]
    assert result.sqnr["output 0"] >= 20


def test_an_unreachable_min_sqnr_is_an_error_and_with_a_recipe_a_warning():
    model, data = create_model_with_one_sensitive_op(), create_batches((8, 32))
    with pytest.raises(AccuracyError, match=r"'output 0' is \d+\.\d dB.*min_sqnr=110.*comes from"):
        quantize(model, data, min_sqnr=110)
    with pytest.warns(AccuracyWarning, match="below min_sqnr=110"):
        quantize(model, data, recipe="int8", min_sqnr=110)


def test_a_metric_is_a_constraint():
    model, data = create_model_with_one_sensitive_op(), create_batches((8, 32))
    x = torch.randn(8, 32)

    @torch.no_grad()
    def compute_score(module):
        return -float((module(x) - model(x)).abs().mean())

    unconstrained = quantize(model, data, min_sqnr=None)
    constrained = quantize(model, data, min_sqnr=None, metric=compute_score, max_drop=0.01)
    assert compute_score(unconstrained.module) < -0.01 < compute_score(constrained.module)


@pytest.mark.parametrize(("count", "copies"), [(1, 1), (1, 32), (5, 1), (3, 10)])
def test_too_few_distinct_samples_are_an_error(count, copies):
    with pytest.raises(EdgequantError, match=f"{count} distinct samples"):
        quantize(create_mlp(), create_batches((1, 16), count=count) * copies)


def test_a_small_validation_set_needs_a_margin():
    model = nn.Sequential(nn.Linear(16, 1)).eval()
    target = get_target("xnnpack").extend("int8 only", ladder=("int8",))
    small, large = create_batches((1, 16)), create_batches((256, 16))
    sqnr = [quantize(model, x, target, min_sqnr=None).sqnr["output 0"] for x in (small, large)]
    with pytest.warns(AccuracyWarning, match="sampling noise"):
        quantize(model, small, target, min_sqnr=sqnr[0] - 2)
    assert quantize(model, large, target, min_sqnr=sqnr[1] - 0.5).sqnr["output 0"] == sqnr[1]


def test_an_activation_between_dynamic_layers_is_not_quantized():
    layers = (nn.LayerNorm(32), nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 32), nn.LayerNorm(32))
    module = quantize(nn.Sequential(*layers).eval(), create_batches((8, 32))).module
    assert not is_integer(*find_nodes(module, "gelu"))


@pytest.mark.parametrize(("width", "dtype"), [(256, torch.int8), (40, torch.float32)])
def test_outliers_in_an_embedding_get_their_own_scales_or_float(width, dtype):
    embedding, head = nn.Embedding(50, width), nn.Linear(32, 8)
    embedding.weight.data[:, 0] = 500
    model = Net(lambda m, x: m.head(m.embedding(x)[:, -32:]), embedding=embedding, head=head)
    data = [(torch.randint(50, (16,)),) for _ in range(20)]
    module = quantize(model, data[:16]).module
    assert [x.dtype for x in module.state_dict().values() if x.shape == (50, width)] == [dtype]
    assert measure_backend_sqnr(model, module, data[16:]) > 30


def test_a_mask_does_not_hide_the_sources_of_the_error():
    def forward(m, x, mask):
        return m.b(F.scaled_dot_product_attention(m.a(x), x, x, attn_mask=mask))

    model = Net(forward, a=nn.Linear(8, 8), b=nn.Linear(8, 8))
    data = [(torch.randn(1, 6, 8), (torch.arange(6) < 3 + i % 3).view(1, 1, 6)) for i in range(16)]
    with pytest.raises(AccuracyError, match=r"comes from .*'[ab]'"):
        quantize(model, data, "tosa", min_sqnr=90)
