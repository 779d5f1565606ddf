from math import inf

import pytest
import torch
import torch.nn.functional as F

from edgequant.graph.nodes import get_outputs
from edgequant.passes.decompose.value_bounds import infer_value_bounds
from helpers.harness import Net

aten = torch.ops.aten


def compute_softmax_denominator(x, max_axis):
    return (x - x.amax([max_axis], True)).exp().sum([1], True)


CASES = {
    "input": (lambda x: x + 1, (-inf, inf)),
    "softplus": (F.softplus, (0, inf)),
    "negative_beta": (lambda x: F.softplus(x, -1.0), (-inf, 0)),
    "negative_threshold": (lambda x: F.softplus(x, 1.0, -5.0), (-inf, inf)),
    "clamp": (lambda x: F.hardtanh(x, -2.0, -1.0), (-2, -1)),
    "offset": (lambda x: x.relu() + 0.5, (0.5, inf)),
    "difference": (lambda x: x.exp() - x.abs(), (-inf, inf)),
    "alpha": (lambda x: torch.add(x.exp(), x.abs(), alpha=-3), (-inf, inf)),
    "positional_alpha": (lambda x: aten.add.Scalar(x.exp(), 1, -3), (-inf, inf)),
    "square": (lambda x: x * x, (0, inf)),
    "negative_factor": (lambda x: x.sigmoid() * -2, (-inf, 0)),
    "two_negatives": (lambda x: -x.exp() * F.softplus(x, -1.0), (0, inf)),
    "sum": (lambda x: (-x.relu()).sum(1), (-inf, 0)),
    "softmax": (lambda x: compute_softmax_denominator(x, 1), (1, inf)),
    "maximum_over_another_axis": (lambda x: compute_softmax_denominator(x, 0), (0, inf)),
}


@pytest.mark.parametrize("name", CASES)
def test_bounds_are_as_expected_and_hold(name):
    function, expected = CASES[name]
    x = torch.randn(16, 16) * 4
    module = torch.export.export(Net(lambda model, x: function(x)), (x,)).module()
    low, high = infer_value_bounds(get_outputs(module.graph)[0])
    assert (low, high) == expected
    assert low <= function(x).min() <= function(x).max() <= high
