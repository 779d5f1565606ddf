import pytest
import torch
from torch import nn

import edgequant
from edgequant import Advice, Recipe, Rule
from edgequant.graph.nodes import get_short_op_name
from edgequant.planning.groups import Site, assign_groups
from edgequant_annotators import Activation, Annotator
from helpers.accuracy import create_mlp, create_plan
from helpers.harness import Net, apply_rewrites

XNNPACK = edgequant.get_target("xnnpack")
EXAMPLE = (torch.randn(4, 16),)


def list_formats(plan):
    return [(get_short_op_name(node), config.name) for node, config in plan.items()]


def test_planning_is_pure():
    graph = apply_rewrites(create_mlp(), EXAMPLE)
    before = graph.code, [dict(node.meta).keys() for node in graph.graph.nodes]
    first, second = (edgequant.Quantizer().plan(graph) for _ in range(2))
    assert first == second
    assert (graph.code, [node.meta.keys() for node in graph.graph.nodes]) == before


@pytest.mark.parametrize(
    ("recipe", "firm", "expected"),
    [
        (None, False, "int8-dynamic"),
        ("int8", False, "int8"),
        ("int8", True, "int8-dynamic"),
        ("float", True, "float"),
        (Recipe(Rule("int8", op="linear")), True, "int8"),
    ],
)
def test_rules_override_advice_unless_it_is_firm(recipe, firm, expected):
    advice = Advice("int8-dynamic", "the test says so", firm=firm)
    target = XNNPACK.extend("advised", advise=lambda graph: dict.fromkeys(graph.nodes, advice))
    plan = create_plan(nn.Sequential(nn.Linear(16, 4)), EXAMPLE, target, recipe)
    assert list_formats(plan) == [("linear", expected)]


def test_an_unsupported_format_falls_back_with_the_reason():
    (config,) = create_plan(nn.Sequential(nn.Linear(16, 4)), EXAMPLE, recipe="int4").values()
    assert config.name == "int8-dynamic"
    assert "32" in config.reason


def test_a_fused_clamp_takes_the_output_site():
    plan = create_plan(create_mlp(), EXAMPLE)
    first, relu, second = plan
    groups = assign_groups(plan, XNNPACK)
    assert plan[relu].is_fused
    assert Site(first) not in groups
    assert groups[Site(relu)] is groups[Site(relu, second)]


def test_a_clamp_is_not_fused_into_an_op_with_fixed_qparams():
    fixed = Annotator(torch.ops.aten.sigmoid, input=Activation, output=Activation(fixed=(0.0, 1.0)))
    target = XNNPACK.extend("fixed", [fixed])
    plan = create_plan(Net(lambda m, x: x.sigmoid().clamp(0.1, 0.6)), EXAMPLE, target)
    sigmoid, clamp = plan
    assert not plan[clamp].is_fused
    assert assign_groups(plan, target)[Site(sigmoid)].fixed == (0.0, 1.0)


def test_the_operands_and_the_result_of_a_cat_share_their_qparams():
    model = Net(lambda m, x: torch.cat([m.a(x), m.b(x)], 1), a=nn.Linear(16, 4), b=nn.Linear(16, 4))
    plan = create_plan(model, EXAMPLE)
    groups = assign_groups(plan, XNNPACK)
    assert len({groups[Site(node)] for node in plan}) == 1


@pytest.mark.parametrize("target", ["xnnpack", "tosa"])
def test_a_threshold_on_an_input_sees_it_unrounded(target):
    model = Net(lambda m, x: (m.a(x), x[:, :2].mT > 0.5), a=nn.Linear(16, 4))
    formats = dict(list_formats(create_plan(model, EXAMPLE, target)))
    assert formats.pop("linear") == "int8"
    assert set(formats.values()) == {"float"}
