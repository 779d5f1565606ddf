import re

import pytest
import torch
from torch import nn

from edgequant_annotators import is_ok_for_quantization, linear
from helpers.harness import Net, find_nodes

FLOATS, INTEGERS = torch.randn(4, 6), torch.arange(24).view(4, 6)


def node_of(function, name, x=FLOATS, **members):
    return find_nodes(torch.export.export(Net(function, **members), (x,)).module(), name)[0]


def test_a_float_split_passes():
    assert is_ok_for_quantization(node_of(lambda m, x: x.split(2), "split"))


@pytest.mark.parametrize(
    ("function", "name", "x", "reason"),
    [
        (lambda m, x: x.argmax(1), "argmax", FLOATS, "its output.*int64"),
        (lambda m, x: x.max(1), "max", FLOATS, "its output.*int64"),
        (lambda m, x: x.split(2), "split", INTEGERS, "input.*int64"),
        (lambda m, x: x * 0.5, "mul", INTEGERS, "input.*int64"),
        (lambda m, x: x + -1e30, "add", FLOATS, "too large"),
    ],
)
def test_refusals_name_their_reason(function, name, x, reason):
    verdict = is_ok_for_quantization(node_of(function, name, x))
    assert not verdict
    assert re.search(reason, str(verdict))


def test_a_list_with_something_else_than_a_fake_tensor_is_not_float():
    node = node_of(lambda m, x: x.split(2), "split")
    node.meta["val"] = [node.meta["val"][0], torch.zeros(2)]
    assert not is_ok_for_quantization(node)


def test_missing_metadata_is_a_refusal():
    node = node_of(lambda m, x: x.relu(), "relu")
    del node.meta["val"]
    assert "metadata" in str(is_ok_for_quantization(node))


def test_an_annotator_excuses_operands_without_a_role():
    node = node_of(lambda m, x: m.table(x), "embedding", INTEGERS, table=nn.Embedding(24, 4))
    assert not is_ok_for_quantization(node)
    assert is_ok_for_quantization(node, linear.embedding)
