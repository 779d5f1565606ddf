import pytest
import torch
from torch import nn

import edgequant
from edgequant.backend.limits import get_rescale_constraints
from edgequant.graph.pass_manager import get_pass_name
from edgequant.passes import get_rewrites
from edgequant.passes.qdq import get_fusions
from edgequant.targets.xnnpack import XNNPACK
from edgequant_annotators import convolution, unary
from helpers.harness import Net, apply_rewrites, find_nodes

aten = torch.ops.aten


def list_names(passes):
    return [get_pass_name(item) for item in passes]


def test_without_removes_only_the_listed_ops():
    target = XNNPACK.without(unary(aten.conv1d))
    assert XNNPACK.by_op.keys() - target.by_op.keys() == {"aten.conv1d"}
    assert target.by_op["aten.conv2d"].fuses == XNNPACK.by_op["aten.conv2d"].fuses
    assert convolution.conv.names == ("aten.conv1d", "aten.conv2d")


def test_a_disabled_pass_does_not_run():
    target = XNNPACK.disable_passes("decompose_silu", "fold_scalar")
    assert find_nodes(apply_rewrites(nn.SiLU(), (torch.ones(3),), target), "silu")
    assert {*list_names(get_fusions(XNNPACK))} - {*list_names(get_fusions(target))} == {
        "fold_scalar"
    }


def test_an_unknown_pass_name_gets_a_suggestion():
    with pytest.raises(edgequant.EdgequantError, match="Did you mean 'decompose_silu'"):
        get_rewrites(XNNPACK.disable_passes("decompose_sliu"))


def test_a_target_without_rewrites_gets_the_canonical_passes():
    model = Net(lambda m, x: x.T)
    module = apply_rewrites(model, (torch.ones(2, 3),), edgequant.Target("empty", []))
    assert find_nodes(module, "permute_copy")


def test_keeping_channel_scales_omits_the_folding_passes():
    remaining = list_names(get_rewrites(XNNPACK, keep_channel_scales=True))
    omitted = {*list_names(get_rewrites(XNNPACK))} - {*remaining}
    assert omitted == {"fold_affine_into_producer", "fold_uniform_norm_gain"}


def test_rescale_constraints_bound_the_ratio_of_scales():
    program = torch.export.export(Net(lambda m, x: (x * x + x).sin()), (torch.ones(3),))
    product, addition, sine = find_nodes(program, "mul", "add", "sin")
    limits = edgequant.Limits(add_rescale=(0.25, 4.0), mul_rescale=(0.5, 2.0))

    def check_node(node, output_scale):
        constraints = get_rescale_constraints(node, limits)
        return [x.is_satisfied({"input": 2.0, "other": 0.5}, output_scale) for x in constraints]

    assert [check_node(product, scale) for scale in (0.5, 2.0, 4.0)] == [[False], [True], [False]]
    assert [check_node(addition, scale) for scale in (0.5, 4.0)] == [[False, True], [True, False]]
    assert check_node(sine, 1.0) == []
