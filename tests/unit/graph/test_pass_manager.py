import logging

import pytest
import torch

import edgequant
from edgequant.graph.editor import MatchFailure
from edgequant.graph.nodes import source
from edgequant.graph.pass_manager import graph_pass, run_passes
from helpers.harness import Net, find_nodes

aten = torch.ops.aten
X = torch.linspace(-1, 1, 6)


@edgequant.rewrite(aten.sin)
def replace_sin(node, editor):
    return editor(aten.cos.default, source(node))


@edgequant.rewrite(aten.cos)
def replace_cos(node, editor):
    return editor(aten.sin.default, source(node))


def count_nodes(module):
    return len(module.graph.nodes)


def export_two_sines():
    return torch.export.export(Net(lambda m, x: x.sin().sin()), (X,)).module()


def test_each_application_is_named_and_logged(caplog):
    with caplog.at_level(logging.DEBUG, logger="edgequant.passes"):
        names = run_passes(export_two_sines(), [replace_sin, count_nodes])
    assert names == ["replace_sin", "replace_sin", "count_nodes"]
    assert [x.getMessage() for x in caplog.records if x.name == "edgequant.passes"] == [
        "Applied replace_sin to sin",
        "Applied replace_sin to sin_1",
        "Ran count_nodes",
    ]


@pytest.mark.parametrize(
    ("limit", "expected"), [(0, X.sin().sin()), (1, X.cos().sin()), (2, X.cos().cos())]
)
def test_limit_leaves_a_runnable_graph(limit, expected):
    module = export_two_sines()
    assert len(run_passes(module, [replace_sin, count_nodes], limit)) == limit
    assert torch.equal(module(X), expected)


def test_match_failure_removes_the_new_nodes():
    @edgequant.rewrite(aten.sin)
    def fail_late(node, editor):
        editor(aten.cos.default, source(node))
        raise MatchFailure

    module = export_two_sines()
    assert run_passes(module, [fail_late]) == []
    assert not find_nodes(module, "cos")


def test_order_constraint_applies_only_to_passes_in_the_pipeline():
    constrained = graph_pass(runs_after=["replace_sin"])(count_nodes)
    assert run_passes(export_two_sines(), [constrained]) == ["count_nodes"]
    assert run_passes(export_two_sines(), [replace_sin, constrained])[-1] == "count_nodes"
    with pytest.raises(
        edgequant.EdgequantError, match="'count_nodes' must run after 'replace_sin'"
    ):
        run_passes(export_two_sines(), [constrained, replace_sin])


def test_rules_that_undo_each_other_raise():
    with pytest.raises(edgequant.EdgequantError, match="do not converge: 'replace_"):
        run_passes(export_two_sines(), [replace_sin, replace_cos])
